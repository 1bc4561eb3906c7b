"""Inferring a graph.toml from a database's catalog: its tables, their keys and their types."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sageserve.errors import InvalidInputError, format_list, quote
from sageserve_tables.config import GraphConfig
from sageserve_tables.config_writer import format_config
from sageserve_tables.databases.snapshot import Selection, Snapshot, open_session
from sageserve_tables.databases.urls import DATABASE_VARIABLE, DatabaseUrl
from sageserve_tables.declared_tables import DeclaredTable, ForeignKey
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.record_nodes import RecordNodeTable
from sageserve_tables.readers.table_files import ChangeLogError, TableFile, open_table
from sageserve_tables.schema_inference import infer_config

if TYPE_CHECKING:
    from sageserve_tables.databases.session import CatalogTable

# Where Rails, Alembic, Django, Flyway, Liquibase, Prisma, Knex and Entity Framework record their migrations.
_MIGRATION_TABLES = (
    *("schema_migrations", "ar_internal_metadata", "alembic_version", "django_migrations", "flyway_schema_history"),
    *("databasechangelog*", "_prisma_migrations", "knex_migrations*", "__efmigrationshistory"),
)


class _Selected(NamedTuple):
    tables: list[CatalogTable]
    omitted: dict[str, list[str]]  # table names, by reason


def format_database_config(
    url: DatabaseUrl, patterns: list[str], database_setting: str | None, options: DataOptions
) -> str:
    """Return the text of a graph.toml for the tables that match `patterns`, or for all if there is no pattern."""
    snapshot = Snapshot(url)
    with open_session(url) as session:
        tables, omitted = _select_tables(session.read_catalog(), patterns)
        names = [table.name.short_name for table in tables]
        copies = [snapshot.add_table(Selection(f"table {name}", name)) for name in names]
        snapshot.copy_tables(session)
    declared = {}
    for table, copy in zip(tables, copies):
        file = TableFile(Path(copy.selection.title), database_table=copy)
        if reason := _find_reason_to_omit(file):
            omitted.setdefault(reason, []).append(table.name.short_name)
        else:
            declared[table.name.short_name] = table, [file]
    if not declared:
        raise InvalidInputError(f"{url.public} has no table with rows that this user may read.")
    config = infer_config(
        [
            DeclaredTable(name, files, table.primary_key or None, _select_keys(table.foreign_keys, declared.keys()))
            for name, (table, files) in declared.items()
        ],
        options,
    )
    _declare_enums(config, {table.name.short_name: table.enum_columns for table in tables})
    comments = [f"Left out, since {reason}: {', '.join(names)}" for reason, names in omitted.items()]
    if database_setting and url.has_password:
        comments.append(f"The password is not saved. Set PGPASSWORD, or set {DATABASE_VARIABLE} to the whole URL.")
    settings = {"database": database_setting} if database_setting else {}
    return format_config(config, lambda files: {"table": _get_table_name(files)}, settings, comments)


def _select_tables(catalog: list[CatalogTable], patterns: list[str]) -> _Selected:
    def matches(table: CatalogTable, pattern: str) -> bool:
        names = table.name.name, f"{table.name.schema}.{table.name.name}"
        return any(fnmatchcase(name.casefold(), pattern.casefold()) for name in names)

    for pattern in (pattern for pattern in patterns if not any(matches(table, pattern) for table in catalog)):
        names = format_list([table.name.short_name for table in catalog], 20) or "none"
        raise InvalidInputError(f"No table matches {quote(pattern)}, for `tables`. The tables are {names}.")
    selected = _Selected([], {})
    has_only_views = all(table.is_view for table in catalog if table.is_readable)
    for table in catalog:
        if patterns and not any(matches(table, pattern) for pattern in patterns):
            continue
        reason = ""
        if not table.is_readable:
            reason = "this user may not read them"
        elif table.is_view and not (patterns or has_only_views):
            reason = "they are views"
        elif not patterns and any(matches(table, pattern) for pattern in _MIGRATION_TABLES):
            reason = "they record migrations"
        if reason:
            selected.omitted.setdefault(reason, []).append(table.name.short_name)
        else:
            selected.tables.append(table)
    return selected


def _find_reason_to_omit(file: TableFile) -> str:
    try:
        return "" if next(open_table(file, bool).batches(), None) else "they have no rows"
    except ChangeLogError:
        return "they are logs of changes"


def _select_keys(keys: list[ForeignKey], table_names: Collection[str]) -> tuple[ForeignKey, ...]:
    return tuple(key for key in dict.fromkeys(keys) if key.table in table_names)


def _declare_enums(config: GraphConfig, enums_by_table: dict[str, list[str]]) -> None:
    """An enum is a category, even if its labels look like numbers or sentences."""
    for section in (section for section in config.nodes if section.file):
        table = RecordNodeTable(section, section.file[0], DataOptions())
        table.infer_kind(None)
        enums = enums_by_table[_get_table_name(section.file)]
        section.categories = section.categories + [
            header.raw_name
            for column, header in table.columns.items()
            if header.raw_name in enums and column.type not in ("category", "flag")
        ]


def _get_table_name(files: list[TableFile]) -> str:
    assert files[0].database_table
    return files[0].database_table.selection.table
