"""Parsing column names, and finding columns by name."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from sageserve.errors import InvalidInputError, format_list, quote

IDS = ("id", "~id", "node_id", "nodeid", "node", "_id", "vertex", "vertex_id")
LABELS = ("label", "labels", "class", "y", "target", "class_label", "category", "~label")
SPLITS = ("split", "subset", "set")
MASKS = ("train_mask", "val_mask", "test_mask")
NEIGHBORS = ("neighbors", "neighbours", "neighbor_ids", "neighbour_ids")
_ENDPOINT_SUFFIXES = ("", "_id", "id", "_node", "node", "_node_id", "nodeid", "_nodeid", "_vertex", "_vertex_id")
SOURCES = (*(word + suffix for suffix in _ENDPOINT_SUFFIXES for word in ("source", "src", "from")), "~from", "start_id")
TARGETS = (*(word + suffix for suffix in _ENDPOINT_SUFFIXES for word in ("target", "dst", "to")), "~to", "end_id")
SOURCES += ("start_node", "startnode", "start_node_id", "startnodeid", "startid", "node1", "node_1", "u")
TARGETS += ("end_node", "endnode", "end_node_id", "endnodeid", "endid", "destination", "dest", "node2", "node_2", "v")
TIMES = ("timestamp", "ts", "created_at", "createdat", "datetime", "event_time", "date", "time")
RELATIONS = ("~label", "relation", "edge_type")
WEIGHTS = ("weight", "weights", "edge_weight")
NUMBER_TYPES = ("int", "long", "float", "double", "short", "byte", "bool", "boolean")
_OTHER_TYPES = ("string", "char", "date", "datetime", "time", "localdatetime", "point", "duration", "ignore", "type")
_TYPE_SUFFIX = re.compile(
    rf"(.*?):({'|'.join((*NUMBER_TYPES, *_OTHER_TYPES, 'id', 'start_id', 'end_id', 'label'))})"
    r"(\[\])?(?:\((.*)\))?(?:\{.*\})?"
)
_INDEX = re.compile(r"|index|idx|level_0|unnamed: \d+|__index_level_\d+__|\.\.\.\d+|row|#")


class Header(NamedTuple):
    """`name` is `raw_name` in lower case, without the type and the id space that Neo4j and Neptune append."""

    column_index: int
    raw_name: str
    name: str
    type: str = ""
    is_list: bool = False
    space: str = ""

    @property
    def is_index(self) -> bool:
        return not self.type and bool(_INDEX.fullmatch(self.name))

    @property
    def is_id(self) -> bool:
        return (
            self.type == "id"
            or self.key in IDS
            or self.key.endswith("_id")
            or bool(re.search("[a-z]I[Dd]$", self.raw_name))
        )

    @property
    def key(self) -> str:
        """The form that is compared with conventional names."""
        return (
            self.type if self.type in ("id", "start_id", "end_id") else re.sub(r"[\s-]+", "_", self.name or self.type)
        )


def parse_headers(names: list[str]) -> list[Header]:
    headers = []
    for column_index, raw_name in enumerate(names):
        name = " ".join(raw_name.lower().split())
        if match := _TYPE_SUFFIX.fullmatch(name):
            headers.append(Header(column_index, raw_name, match[1], match[2], bool(match[3]), match[4] or ""))
        else:
            headers.append(Header(column_index, raw_name, name))
    return headers


def find_conventional(headers: list[Header], names: Collection[str]) -> Header | None:
    return next((header for name in names for header in headers if header.key == name), None)


def find_header(headers: list[Header], name: str) -> Header | None:
    expected = " ".join(name.lower().split())
    return next((header for header in headers if expected in (header.name, header.raw_name.lower())), None)


def match_patterns(headers: list[Header], patterns: Collection[str]) -> list[Header]:
    """Return the columns that match any of `patterns`, which are names with optional wildcards."""
    expected = [" ".join(pattern.lower().split()) for pattern in patterns if pattern.strip()]
    return [h for h in headers if any(p in (h.name, h.raw_name.lower()) or fnmatchcase(h.name, p) for p in expected)]


def get_header(headers: list[Header], name: str, option: str, file: str) -> Header:
    if header := find_header(headers, name):
        return header
    raise InvalidInputError(f"{file} has no column {quote(name)} for {option}. It has {format_headers(headers)}.")


def format_headers(headers: list[Header], max_count: int = 8) -> str:
    return format_list([header.raw_name for header in headers], max_count)


def require_matches(headers: list[Header], pattern: str, role: str, file: str) -> list[Header]:
    """Return the columns that match `pattern`. Raise if there are none."""
    return match_patterns(headers, [pattern]) or [get_header(headers, pattern, role, file)]


def find_id_column(names: list[str], kind: str, id_column: str | None) -> Header | None:
    """With a `kind`, `id_column` may be meant for another table, so conventional names are tried as well."""
    headers = parse_headers(names)
    if id_column and ((header := find_header(headers, id_column)) or not kind):
        return header
    if header := find_conventional(headers, [*IDS, *([f"{kind}_id", f"{kind}id", kind] if kind else ())]):
        return header
    candidates = [header for header in headers if header.is_id]
    return candidates[0] if len(candidates) == 1 else None
