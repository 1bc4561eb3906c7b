"""The content of a graph.toml: what each table is for. A setting that is None is found by conventional names."""

import glob
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store.schema import Repeats, format_names
from sageserve_kernels.locations import ObjectUrl, parse_location
from sageserve_tables.databases.snapshot import Selection, Snapshot
from sageserve_tables.databases.urls import DATABASE_VARIABLE, select_database
from sageserve_tables.downloads import Download
from sageserve_tables.readers.file_discovery import list_table_parts
from sageserve_tables.readers.in_memory import as_arrow
from sageserve_tables.readers.table import translate_read_errors
from sageserve_tables.readers.table_files import TableFile

CONFIG_FILE = "graph.toml"


KeyColumns = Annotated[list[str], msgspec.Meta(min_length=2)]  # of a composite key


class CompositeLink(msgspec.Struct, forbid_unknown_fields=True):
    kind: str
    columns: KeyColumns  # in the order of the kind's `id`


class _Section(msgspec.Struct):
    name: str = ""  # the NAME in [GROUP.NAME]
    file: list[TableFile] = []
    where: str = ""
    # Instead of `file`. Parsing converts them to an item of `file`.
    table: str = ""
    query: str = ""


class NodeSection(_Section):
    id: str | KeyColumns | None = None  # empty to number the rows
    label: str | list[str] | None = None
    split: str | None = None
    time: str | None = None  # a column, KEY.COLUMN for that of a linked row, or empty for none
    predict: Literal["label", "number"] | None = None
    links: dict[str, str | CompositeLink] = {}  # by key column, or by the name of a composite key
    ignore: list[str] = []
    categories: list[str] = []
    text: list[str] = []
    numbers: list[str] = []
    lists: list[str] = []
    dates: list[str] = []

    @property
    def link_targets(self) -> dict[str, str]:
        return {name: link if isinstance(link, str) else link.kind for name, link in self.links.items()}


class EdgeSection(_Section):
    """If `name` is empty, the relation is named after its kinds."""

    source: str | None = None
    target: str | None = None
    source_column: str | KeyColumns | None = None
    target_column: str | KeyColumns | None = None
    relation_column: str | None = None
    weight: str | None = None
    time: str | None = None
    directed: bool | None = None
    repeats: Repeats | None = None
    ignore: list[str] = []


class TaskSection(_Section):
    kind: str | None = None
    id: str | KeyColumns | None = None
    time: str | None = None
    label: str | list[str] | None = None
    split: str | None = None
    predict: Literal["label", "number"] | None = None
    recommend: str | None = None
    # For labels from a window. `where` then selects among the events.
    events: str = ""
    target: str = ""
    horizon: str | int | float = ""
    every: str | int | float = ""


class _TopLevel(msgspec.Struct):
    nodes: dict[str, Any] = {}
    edges: dict[str, Any] = {}
    tasks: dict[str, Any] = {}
    half_life: str | int | float | None = None
    keep: str | int | float | None = None
    directed: bool | None = None
    drop_dangling: bool = False
    database: str | None = None


@dataclass
class GraphConfig:
    nodes: list[NodeSection] = field(default_factory=list)
    edges: list[EdgeSection] = field(default_factory=list)
    tasks: list[TaskSection] = field(default_factory=list)
    half_life: str | None = None
    directed: bool | None = None
    drop_dangling: bool = False
    keep: str | None = None
    dump: Path | None = None  # the directory of a dump of records, instead of all the above
    # What inference reports about each table, by the path of its first file, and under "" about all of them.
    notes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def has_tables(self) -> bool:
        return bool(self.nodes or self.edges)

    def add_note(self, section: _Section, note: str) -> None:
        self.notes.setdefault(str(section.file[0].path), []).append(note)


def read_config(path: Path, download: bool = True) -> GraphConfig | None:
    """`path` is a TOML file, or a directory that may have a graph.toml."""
    if not (path := path if path.suffix == ".toml" else path / CONFIG_FILE).is_file():
        return None
    try:
        with translate_read_errors(path):
            return parse_config(tomllib.loads(path.read_text("utf-8-sig")), path.parent, download)
    except (tomllib.TOMLDecodeError, InvalidInputError) as error:
        raise InvalidInputError(f"{path}: {error}") from None


def parse_config(content: Mapping[str, Any], directory: Path, download: bool = True) -> GraphConfig:
    """File patterns are relative to `directory`. Without `download`, files in object storage cannot be opened."""
    config = parse_top_level(content)
    resolver = _SourceResolver(directory, content.get("database"), download)
    config.nodes = _parse_sections(NodeSection, "nodes", content.get("nodes", {}), resolver)
    config.edges = _parse_sections(EdgeSection, "edges", content.get("edges", {}), resolver)
    config.tasks = _parse_sections(TaskSection, "tasks", content.get("tasks", {}), resolver)
    if (config.nodes or config.tasks) and not any(section.file for section in config.nodes) and not config.edges:
        raise InvalidInputError("It names no tables. Add a [nodes.KIND] or an [edges.RELATION] with a file.")
    for edges in config.edges:
        if not edges.file:
            raise InvalidInputError(f"[edges.{edges.name}] needs a file, a table or a query.")
        if edges.repeats == "count" and edges.weight:
            raise InvalidInputError(f'[edges.{edges.name}] has a `weight`, which repeats = "count" ignores. Use "sum".')
    for task in config.tasks:
        _validate_task(task)
    return config


def _validate_task(task: TaskSection) -> None:
    title = f"[tasks.{task.name}]"
    is_window = bool(task.events or task.target or task.horizon or task.every)
    if sum(map(bool, (task.file, task.recommend, is_window))) != 1:
        raise InvalidInputError(f"{title} needs either a file of labels, or recommend, or events with a target.")
    if not is_window:
        return
    for key in (key for key in ("kind", "events", "target", "horizon") if not getattr(task, key)):
        raise InvalidInputError(f"{title} takes its labels from a window, and so needs `{key}`.")
    for key in (key for key in ("id", "time", "label", "split") if getattr(task, key)):
        raise InvalidInputError(f"{title} takes its labels from a window, and `{key}` is for a table of labels.")


def parse_top_level(content: Mapping[str, Any]) -> GraphConfig:
    """Return the settings that precede the sections, with no sections."""
    _reject_unknown_keys(content, _TopLevel.__struct_fields__, "The top level")
    if isinstance(content.get("database"), Path):
        content = {**content, "database": str(content["database"])}
    top_level = _convert(content, _TopLevel, "the top level")
    half_life, keep = (None if value is None else str(value) for value in (top_level.half_life, top_level.keep))
    return GraphConfig(
        half_life=half_life, directed=top_level.directed, drop_dangling=top_level.drop_dangling, keep=keep
    )


class _SourceResolver:
    """Converts a section's `file`, `table` or `query` to its parts. All tables of the database share one snapshot."""

    def __init__(self, directory: Path, database: str | Path | None, download: bool) -> None:
        self._download = download
        self._directory = directory
        self._database = str(database or "")

    def resolve_source(self, section: _Section, file: Any, title: str) -> list[TableFile]:
        files = _resolve_files(file, self._directory, title, self._download)
        if sum(map(bool, (files, section.table, section.query))) > 1:
            raise InvalidInputError(f"{title} may have only one of `file`, `table` and `query`.")
        if section.table or section.query:
            name = f"table {section.table}" if section.table else f"the query of {title}"
            selection = Selection(name, section.table, section.query, section.where)
            return [TableFile(Path(name), database_table=self._snapshot.add_table(selection))]
        if section.where and not files and not (isinstance(section, TaskSection) and section.target):
            raise InvalidInputError(f"{title} has `where`, and no file whose rows it could select.")
        return [file._replace(where=section.where) for file in files]

    @cached_property
    def _snapshot(self) -> Snapshot:
        if not (url := select_database(self._database, self._directory)):
            raise InvalidInputError(
                f"`table` and `query` need a database. Set `database` above the first section, or {DATABASE_VARIABLE}."
            )
        return Snapshot(url)


def _parse_sections[Section: _Section](
    section_type: type[Section], group: str, tables: Mapping[str, Any], resolver: _SourceResolver
) -> list[Section]:
    sections = []
    defaults = section_type()
    for name, table in tables.items():
        if not isinstance(table, Mapping):
            raise InvalidInputError(f"Each section needs a name, as in [{group}.NAME].")
        title = f"[{group}.{name}]"
        if "database" in table:
            raise InvalidInputError(f"{title} has `database`. Move it above the first section.")
        _reject_unknown_keys(table, section_type.__struct_fields__[1:], title)
        values = {key: _normalize_names(value, getattr(defaults, key)) for key, value in table.items() if key != "file"}
        section = _convert(values | {"name": name}, section_type, title)
        section.file = resolver.resolve_source(section, table.get("file", []), title)
        sections.append(section)
    return sections


def _reject_unknown_keys(table: Mapping[str, Any], valid_keys: tuple[str, ...], title: str) -> None:
    """Unlike msgspec's own check, this lists the valid keys."""
    for key in (key for key in table if key not in valid_keys):
        raise InvalidInputError(
            f"{title} has the key {quote(str(key))}; its keys are {format_names(list(valid_keys))}."
        )


def _convert[Target](values: Mapping[str, Any], target_type: type[Target], title: str) -> Target:
    try:
        return msgspec.convert(values, target_type)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"In {title}: {str(error).replace('`$.', '`')}.") from None


def _normalize_names(value: Any, default: Any) -> Any:
    """One name is the same as a list of one. In a file with no header, a column's name is its number."""
    names = [str(name) if type(name) is int else name for name in (value if isinstance(value, list) else [value])]
    return names if isinstance(default, list) or len(names) != 1 else names[0]


def _resolve_files(value: Any, directory: Path, title: str, download: bool) -> list[TableFile]:
    """`value` is a path, a URL, a glob, a table in memory, or a list of them."""
    if isinstance(value, list):
        return [file for item in value for file in _resolve_files(item, directory, title, download)]
    if not isinstance(value, str | Path):
        return [TableFile(Path(title), contents=as_arrow(value, "file"))]
    if isinstance(url := parse_location(value), ObjectUrl):
        if not download:
            return [TableFile(Path(title))]
        copy = Download(url)
        return [file._replace(download=copy) for path in copy.paths for file in list_table_parts(path, "")]
    paths = [value] if (directory / value).exists() else sorted(glob.glob(str(value), root_dir=directory))
    if not paths:
        raise InvalidInputError(f"No file matches {quote(str(value))}, which {title} names.")
    return [file for path in paths for file in list_table_parts(directory / path, "")]
