"""Finding the node, edge and feature files that `data`, `nodes` and `edges` select."""

import glob
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from sageserve.errors import InvalidInputError
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.table_files import TABLE_SUFFIXES, TableFile, get_suffix

_NON_TABLE_SUFFIXES = (".md", ".log", ".crc", ".ini", ".db")  # files that may be among a table's parts


class GraphFiles(NamedTuple):
    nodes: list[TableFile]
    edges: list[TableFile]
    features: Path | None = None  # a .npy matrix
    archive: Path | None = None  # a whole graph in one of the array formats, instead of the other files


def find_files(options: DataOptions) -> GraphFiles:
    """Return the files that the options name, or else those in `data` that have conventional names."""
    if options.tables:
        return GraphFiles(*options.tables)
    nodes = _expand_patterns(options.nodes)
    edges = _expand_patterns(options.edges)
    features_path = options.features
    if not (data := options.data):
        return GraphFiles(nodes, edges, features_path)
    if not data.exists():
        raise InvalidInputError(f"{data} does not exist.")
    files = sorted(path for path in data.iterdir() if path.name[0] not in ".~") if data.is_dir() else [data]
    node_tables, edge_tables = _select_tables(files, "nodes", ".content"), _select_tables(files, "edges", ".cites")
    if not node_tables and not nodes:
        paper = _get_only_path([path for path in files if path.name.endswith("-G.json")])
        if archive := paper or _get_only_path([path for path in files if path.suffix.lower() == ".npz"]):
            return GraphFiles([], [], archive=archive)
        if data.is_file() and not edge_tables:
            node_tables = [TableFile(data)]
    if data.is_file() and get_suffix(data) == ".content":
        edge_tables = _select_tables(
            sorted(data.parent.glob(f"{glob.escape(data.name.split('.')[0])}.*")), "edges", ".cites"
        )
    features_path = features_path or _get_only_path(
        [path for path in files if re.fullmatch(r"(.*feat.*|nodes|x)\.npy", path.name.lower())]
    )
    return GraphFiles(nodes or node_tables, edges or edge_tables, features_path)


def _expand_patterns(patterns: tuple[str, ...]) -> list[TableFile]:
    table_files: list[TableFile] = []
    for pattern in patterns:
        prefixed = None if Path(pattern).exists() or glob.glob(pattern) else re.fullmatch(r"([\w:-]+)=(.+)", pattern)
        kind, pattern = (prefixed[1].lower(), prefixed[2]) if prefixed else ("", pattern)
        paths = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))
        if not paths:
            raise InvalidInputError(f"No file matches {pattern}.")
        table_files += [file for path in paths for file in list_table_parts(Path(path), kind)]
    return table_files


def _select_tables(files: list[Path], word: str, linqs_suffix: str) -> list[TableFile]:
    """`nodes.user.csv` holds the kind `user`, `edges.user.item.csv` links two kinds, and
    `edges.user.buys.item.csv` also names the relation.
    """
    table_files: list[TableFile] = []
    for path in files:
        name = path.name.lower().removesuffix(".gz").removesuffix(".zip")
        is_table = get_suffix(path) in TABLE_SUFFIXES
        stem = name.removesuffix(get_suffix(path)) if is_table else name
        dotted = re.fullmatch(rf"{word}(\.[a-z]\w*)*", stem)
        if path.is_dir() and not dotted:
            continue
        if path.is_dir() or get_suffix(path) == linqs_suffix or (is_table and word in re.findall("[a-z]+", stem)):
            kinds = stem.split(".")[1:] if dotted and get_suffix(path) != linqs_suffix else []
            relation = kinds.pop(1) if word == "edges" and len(kinds) == 3 else ""
            parts = list_table_parts(path, ":".join(kinds) if len(kinds) == (1 if word == "nodes" else 2) else "")
            table_files += [part._replace(relation=relation) for part in parts]
    return table_files


def list_table_parts(path: Path, kind: str) -> list[TableFile]:
    """Return the file itself, or every file under a directory, as Spark and Hive write a table."""
    if not path.is_dir():
        return [TableFile(path, kind)]
    parts: list[TableFile] = []
    for part in sorted(path.rglob("*")):
        *directories, _ = components = part.relative_to(path).parts
        if part.is_dir() or any(component[0] in "._~" for component in components):  # such as _SUCCESS
            continue
        if get_suffix(part) in TABLE_SUFFIXES:
            pairs = (unquote(directory).partition("=") for directory in directories if "=" in directory)
            partition = tuple((name, value.replace("__HIVE_DEFAULT_PARTITION__", "")) for name, _, value in pairs)
            parts.append(TableFile(part, kind, partition))
        elif get_suffix(part) not in _NON_TABLE_SUFFIXES and not part.stem.upper().startswith(("README", "LICEN")):
            raise InvalidInputError(f"{part} may be part of a table. Give it a suffix such as .csv, or move it away.")
    if not parts:
        raise InvalidInputError(f"{path} holds no table files.")
    return parts


def _get_only_path(paths: list[Path]) -> Path | None:
    if len(paths) > 1:
        raise InvalidInputError(f"Both {paths[0]} and {paths[1]} could be meant. Name the one to read.")
    return paths[0] if paths else None
