"""Detecting whether data is read as dense rows or as records, and for records, what each table is for."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pyarrow.parquet as pq
from msgspec import structs

from sageserve.errors import InvalidInputError, quote
from sageserve_tables.codecs.record_dump import RECORDS_FILE
from sageserve_tables.config import EdgeSection, GraphConfig, NodeSection, parse_config, parse_top_level, read_config
from sageserve_tables.inference.listing import list_tables
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import headers
from sageserve_tables.readers.edge_table import split_endpoint_kinds
from sageserve_tables.readers.file_discovery import GraphFiles, find_files
from sageserve_tables.readers.record_nodes import RecordNodeTable
from sageserve_tables.readers.relation_table import RelationTable
from sageserve_tables.readers.table_files import METADATA_KEY, TableFile, get_suffix, open_table
from sageserve_tables.readers.time_cells import AmbiguousTimeError
from sageserve_tables.schema_inference import infer_config


def detect_config(options: DataOptions) -> GraphConfig | None:
    """Return None for data that is read as dense rows: one table of numbers, and edges with no type and no time."""
    if options.typed is False or options.opener:
        _reject_record_options(options, "Arrays")
        return None
    if declared := _read_declared_config(options):
        return declared if declared.dump else _apply_options(declared, options)
    files = find_files(options)
    if files.archive or files.features or any(map(_is_dense_only, files.nodes)):
        _reject_record_options(options, "Files in this format")
        return None
    has_no_edge_files = not (options.nodes or options.edges or files.edges)
    if options.data and has_no_edge_files and (inferred := _infer_from_contents(options.data, files, options)):
        return _apply_options(inferred, options)
    if not (files.nodes or files.edges):
        return None
    config = _apply_options(_infer_from_file_names(files, options), options)
    return config if _requests_records(options) or _needs_records(config, options) else None


def declares_records(options: DataOptions) -> bool:
    """Whether an option, a graph.toml or a dump selects records, whatever the cells contain."""
    return _requests_records(options) or _read_declared_config(options, download=False) is not None


def apply_config_options(options: DataOptions) -> DataOptions:
    """Fill in the options that the top level of a graph.toml sets. They apply to any format."""
    config: GraphConfig | None
    if options.layout is not None:
        config = parse_top_level(options.layout)
    else:
        config = read_config(options.data, download=False) if options.data else None
    if not config:
        return options
    return replace(
        options,
        directed=config.directed if options.directed is None else options.directed,
        drop_dangling=options.drop_dangling or config.drop_dangling,
        half_life=options.half_life or config.half_life,
        keep=options.keep or config.keep,
    )


def _requests_records(options: DataOptions) -> bool:
    return bool(options.typed or options.half_life or options.time_column)


def _reject_record_options(options: DataOptions, subject: str) -> None:
    if options.typed is not False and _requests_records(options):
        raise InvalidInputError(
            f"{subject} can be read only as one vector of features, and this needs columns. Give tables."
        )


def _read_declared_config(options: DataOptions, download: bool = True) -> GraphConfig | None:
    if options.layout is not None:
        return parse_config(options.layout, Path(), download)
    if not options.data or options.nodes or options.edges:
        return None
    if (config := read_config(options.data, download)) and config.has_tables:
        return config
    return GraphConfig(dump=options.data) if (options.data / RECORDS_FILE).is_file() else None


def _is_dense_only(file: TableFile) -> bool:
    """Whether it is a LINQS file, or the dump of a dense graph."""
    if get_suffix(file.path) == ".content":
        return True
    if file.contents is not None or file.path.suffix.lower() != ".parquet":
        return False
    try:
        return METADATA_KEY in (pq.read_metadata(file.path).metadata or {})
    except OSError, ValueError:
        return False  # the reader reports the error


def _infer_from_contents(path: Path, files: GraphFiles, options: DataOptions) -> GraphConfig | None:
    """For tables without conventional names. Return None if the conventionally named node tables suffice."""
    tables, _ = list_tables(path)
    if not tables or (files.nodes and path.is_dir() and len(tables) == len({file.path for file in files.nodes})):
        return None
    try:
        config = infer_config(tables, options, trusts_names=True)
    except InvalidInputError:
        if files.nodes:
            return None
        raise
    return config if config.edges or not files.nodes else None


def _infer_from_file_names(files: GraphFiles, options: DataOptions) -> GraphConfig:
    by_kind = sorted(((_find_kind(file, options), file) for file in files.nodes), key=lambda pair: pair[0])
    nodes = [NodeSection(kind, [file for _, file in group]) for kind, group in groupby(by_kind, lambda pair: pair[0])]
    if len(nodes) > 1 and not nodes[0].name:
        raise InvalidInputError(f"{nodes[0].file[0].path} has no kind, and others do. Use `nodes` KIND=FILE.")
    edges = []
    for file in files.edges:
        source, target = split_endpoint_kinds(file) or (None, None)
        edges.append(EdgeSection(file.relation, [file], source=source, target=target, directed=file.directed))
    return GraphConfig(nodes, edges)


def _find_kind(file: TableFile, options: DataOptions) -> str:
    """Return the kind in the file's name, or else the id space in a Neo4j header."""
    if file.kind or file.contents is not None:
        return file.kind

    def has_id_space(names: list[str]) -> bool:
        return any(":id(" in name.lower() for name in names)

    if not has_id_space(open_table(file, has_id_space).names):
        return ""
    id_header = RecordNodeTable(NodeSection(id=options.id_column), file, options).id
    return id_header.space if id_header else ""


def _apply_options(config: GraphConfig, options: DataOptions) -> GraphConfig:
    """Update `config` in place. With several kinds, a column option applies to the kinds that have the column."""
    _require_named_columns([file for section in (*config.nodes, *config.edges) for file in section.file], options)
    labels = options.label_column.split(",") if options.label_column else None
    overrides = {"id": options.id_column, "label": labels, "split": options.split_column}
    for nodes in config.nodes:
        if options.predict == "number" and not nodes.predict:
            nodes.predict = "number"
        if not (nodes.file and any(overrides.values())):
            continue
        names = _list_column_names(nodes) if len(config.nodes) > 1 else None
        for key, value in overrides.items():
            first_name = value[0] if isinstance(value, list) else value
            if first_name and (names is None or first_name.lower() in names):
                setattr(nodes, key, value)
            elif first_name and key == "label":
                nodes.label = ""
    if labels and config.nodes and not any(nodes.label for nodes in config.nodes):
        raise InvalidInputError(f"No table of nodes has the column {labels[0]}, for `label_column`.")
    for edges in config.edges:
        edges.source_column = edges.source_column or options.source_column
        edges.target_column = edges.target_column or options.target_column
        edges.weight = edges.weight if edges.weight is not None else options.weight_column
    config.half_life = options.half_life or config.half_life
    return config


def _list_column_names(section: NodeSection) -> set[str]:
    table = RecordNodeTable(structs.replace(section, label="", split=""), section.file[0], DataOptions())
    return {name.lower() for profile in table.profiles for name in (profile.name, profile.header.raw_name)}


def _require_named_columns(files: list[TableFile], options: DataOptions) -> None:
    """A misspelt name would drop the times, or keep a column that leaks the label."""
    ignored = None if options.may_lack_ignored else options.ignore_columns
    for option, patterns in ("time_column", options.time_column), ("ignore_columns", ignored):
        for pattern in filter(str.strip, (patterns or "").split(",")):
            if not any(_has_column(file, pattern) for file in files):
                raise InvalidInputError(f"No table has the column {quote(pattern)}, for `{option}`.")


def _has_column(file: TableFile, pattern: str) -> bool:
    def has_match(names: list[str]) -> bool:
        return bool(headers.match_patterns(headers.parse_headers(names), [pattern]))

    return has_match(open_table(file, has_match).names)


def _needs_records(config: GraphConfig, options: DataOptions) -> bool:
    if not config.nodes or config.nodes[0].name:
        return True
    try:
        tables = [RecordNodeTable(config.nodes[0], file, options) for file in config.nodes[0].file]
    except AmbiguousTimeError:
        raise  # the dense reader would silently ignore the column
    except InvalidInputError:
        return False  # the dense reader reports the error
    if not all(table.id for table in tables):
        return False
    return any(table.needs_records for table in tables) or any(
        RelationTable(edges, file, [""], options).needs_records for edges in config.edges for file in edges.file
    )
