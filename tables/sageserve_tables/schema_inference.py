"""Inferring from the tables alone which are kinds of node, which are edges, and which columns link them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from sageserve.errors import InvalidInputError
from sageserve_tables.config import CompositeLink, EdgeSection, GraphConfig, NodeSection
from sageserve_tables.declared_tables import DeclaredTable
from sageserve_tables.inference import names, sections, times
from sageserve_tables.inference.candidates import Candidate
from sageserve_tables.inference.links import LinkFinder
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.file_discovery import list_table_parts
from sageserve_tables.readers.table_files import ChangeLogError, get_suffix


def infer_config(
    sources: Sequence[Path | DeclaredTable], options: DataOptions, trusts_names: bool = False
) -> GraphConfig:
    """Infer from a sample of each table, and verify ids and keys by scanning its rows.

    With `trusts_names`, a conventional name makes an id or a link whatever the values are, so that loading reports
    the rows at fault.
    """
    config = GraphConfig()
    tables = _open_tables(sources, options, config, trusts_names)
    finder = LinkFinder(tables, options, trusts_names)
    finder.assign_ids_and_links()
    task_keys = {table: key for table in tables if (key := sections.find_task_key(table, finder))}
    if len(task_keys) == len(tables):
        task_keys = {}
    _assign_times(tables, finder, options)
    inherited_times = sections.find_inherited_times([table for table in tables if table not in task_keys], finder)
    for table in tables:
        if task_key := task_keys.get(table):
            config.tasks.append(sections.create_task_section(table, task_key))
            continue
        section: NodeSection | EdgeSection
        if edge_keys := sections.find_edge_keys(table, finder, options):
            config.edges.append(section := sections.create_edge_section(table, edge_keys, finder, len(tables) == 1))
        else:
            config.nodes.append(section := sections.create_node_section(table))
        section.ignore = [*section.ignore, *(header.raw_name for header in table.ignored)]
        has_time_option = options.time_column and table.find_column(options.time_column)
        if table.table.has_header and not has_time_option and any(other.time for other in tables):
            section.time = _choose_time_setting(table, trusts_names)
            if isinstance(section, NodeSection):
                section.time = inherited_times.get(table, section.time)
                _ignore_later_columns(section, table, finder.notes[table])
        config.notes[str(table.source.files[0].path)] = finder.notes[table]
    if any(not nodes.name and (len(config.nodes) > 1 or nodes.links) for nodes in config.nodes):
        _rename_kind(config, "", "node")
    return config


def _open_tables(
    sources: Sequence[Path | DeclaredTable], options: DataOptions, config: GraphConfig, trusts_names: bool
) -> list[Candidate]:
    """Files with one name and the same columns, such as orders_2023 and orders_2024, are parts of one table."""
    declared = [_declare_file(source) if isinstance(source, Path) else source for source in sources]
    kinds = {names.singularize(names.infer_table_name(source.name)) for source in declared}
    by_kind = defaultdict[tuple[str, bool], list[Candidate]](list)
    for source, original in zip(declared, sources):
        table = Candidate(source, kinds, options) if trusts_names else _open_unless_skipped(source, kinds, options)
        if isinstance(table, str):
            config.notes.setdefault("", []).append(f"Skipped {source.files[0].path.name}: {table}")
            continue
        namesakes = by_kind[table.kind, "edges" in table.words]
        first_part = next((other for other in namesakes if other.table.names == table.table.names), None)
        if first_part and isinstance(original, Path):
            first_part.source.files.extend(source.files)
        else:
            if namesakes:
                table.name, table.kind = (f"{name or 'node'}_{len(namesakes) + 1}" for name in (table.name, table.kind))
            namesakes.append(table)
    if not (tables := [table for namesakes in by_kind.values() for table in namesakes]):
        raise InvalidInputError(" ".join(["No table is left.", *config.notes.get("", [])[:8]]))
    return tables


def _open_unless_skipped(source: DeclaredTable, kinds: Collection[str], options: DataOptions) -> Candidate | str:
    """Return the table, or the reason to skip it. Notes and metadata share the suffixes .txt and .json with tables."""
    suffix = get_suffix(source.files[0].path) if source.files[0].path.is_file() else ""
    try:
        table = Candidate(source, kinds, options)
    except ChangeLogError:
        return "it is a log of changes, which `sageserve apply` reads."
    except InvalidInputError as error:
        if suffix not in (".txt", ".json"):
            raise
        return f"it cannot be read as a table. {str(error).replace(str(source.files[0].path), 'The file')}"
    if table.row_count == 1 and suffix in (".txt", ".json"):
        return "it has a single line or object."
    return table if table.row_count else "it has no rows."


def _declare_file(path: Path) -> DeclaredTable:
    name = path.name.lower().removesuffix(".gz").removesuffix(".zip")
    return DeclaredTable(name.removesuffix(get_suffix(path)) if path.is_file() else name, list_table_parts(path, ""))


def _assign_times(tables: list[Candidate], finder: LinkFinder, options: DataOptions) -> None:
    """A graph has dates or counters, so beside dates a column of small numbers called `time` is a duration."""
    for table in tables:
        named = table.find_column(options.time_column) if options.time_column else None
        is_referenced = finder.is_referenced(table) and not table.has_row_versions
        table.time = named or times.choose_time(table, is_referenced)
        if not (table.time or finder.trusts_names):
            table.time = times.find_unreadable_time(table, is_referenced)
    counted = [table for table in tables if table.time and times.is_counter(table, table.time)]
    if any(table.time and table not in counted for table in tables):
        for table in counted:
            table.time = None


def _choose_time_setting(table: Candidate, trusts_names: bool) -> str | None:
    """Return "" if the table has dates or counters, and none of them is its time."""
    if table.time:
        return table.time.header.raw_name
    is_rejected = times.choose_time(table, is_referenced=True) or (times.list_date_columns(table) and not trusts_names)
    return "" if is_rejected else None


def _ignore_later_columns(section: NodeSection, table: Candidate, notes: list[str]) -> None:
    keys = {part for key in (table.id, *table.links) for part in key}
    if later := [column.header.raw_name for column in times.list_later_columns(table) if column not in keys]:
        section.ignore = [*section.ignore, *later]
        notes.append(f"Ignored, as not yet known when a row is created: {', '.join(later)}")


def _rename_kind(config: GraphConfig, old: str, new: str) -> None:
    for nodes in config.nodes:
        nodes.name = new if nodes.name == old else nodes.name
        for name, link in nodes.links.items():
            if nodes.link_targets[name] == old:
                nodes.links[name] = new if isinstance(link, str) else CompositeLink(new, link.columns)
    for task in config.tasks:
        task.kind = new if task.kind == old else task.kind
