"""Finding the tables in a directory, and the reason why each other file is not one."""

import re
from collections.abc import Iterator
from pathlib import Path

from sageserve.errors import InvalidInputError
from sageserve_tables.readers import archives
from sageserve_tables.readers.table_files import TABLE_SUFFIXES, get_suffix

_LABEL_DIRECTORY = re.compile(r"labels?|tasks?", re.IGNORECASE)
_PART_NAME = re.compile(r"part[-._]\d.*|[^=]+=.*")  # as Spark and Hive write a table
_WHOLE_GRAPH_SUFFIXES = (".content", ".cites", ".npz", ".npy")


def list_tables(data: Path) -> tuple[list[Path], list[str]]:
    """Return the tables, and a sentence for each other file. Hidden files and TOML files have none."""
    tables, skipped = [], []
    for path in _list_visible(data) if data.is_dir() else [data]:
        if cause := _explain_skip(path):
            skipped.append(f"Skipped {path.relative_to(data).as_posix() if data.is_dir() else path.name}: {cause}")
        else:
            tables.append(path)
    return tables, skipped


def _list_visible(directory: Path, is_top_level: bool = True) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if is_top_level and path.is_dir() and _LABEL_DIRECTORY.fullmatch(path.name) and not _has_parts(path):
            yield from _list_visible(path, is_top_level=False)
        elif path.name[0] != "." and path.suffix != ".toml":
            yield path


def _has_parts(directory: Path) -> bool:
    names = [path.name for path in directory.iterdir() if path.name[0] not in "._"]
    return bool(names) and all(map(_PART_NAME.fullmatch, names))


def _explain_skip(path: Path) -> str:
    if path.name[0] in "~_":
        return f"its name starts with {path.name[0]}, as those of temporary files do."
    if path.name.lower().startswith(archives.DOCUMENT_PREFIXES) and get_suffix(path) in ("", ".txt", ".md", ".cff"):
        return "it is a document."
    if path.is_dir():
        is_table = re.match(r"(nodes|edges)(\.|$)", path.name) or _has_parts(path)
        return "" if is_table else "it is a directory. If it is a table in parts, name it as a section's file."
    if archives.is_archive(path):
        try:
            archives.find_member(path)
        except InvalidInputError as error:
            return str(error).replace(str(path), "it", 1)
    if get_suffix(path) in _WHOLE_GRAPH_SUFFIXES:
        return "it is in a graph format, which `sageserve load` reads with no graph.toml."
    if get_suffix(path) not in TABLE_SUFFIXES:
        return "its suffix is not that of a table. Save a table as .csv, .tsv, .jsonl or .parquet."
    return ""
