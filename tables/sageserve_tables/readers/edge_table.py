"""One table of edges: the roles of its columns, and its rows as chunks."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator

import pyarrow as pa

from sageserve.errors import InvalidInputError
from sageserve_tables.config import EdgeSection
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.chunks import EdgeChunk
from sageserve_tables.readers.composite_columns import get_last_name
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.id_cells import add_kind_prefix, read_ids
from sageserve_tables.readers.table import Batch, translate_read_errors
from sageserve_tables.readers.table_files import TableFile, open_table


class EdgeTable(ABC):
    """Finds the endpoints and the weight. A subclass defines how ids are read, and can add other roles."""

    def __init__(self, section: EdgeSection, file: TableFile, kinds: Collection[str], options: DataOptions) -> None:
        """A column that is named after one of `kinds` can be an endpoint."""
        self.section = section
        source_column, target_column = map(get_last_name, (section.source_column, section.target_column))

        def find_endpoints(names: list[str]) -> tuple[Header, Header] | None:
            columns = headers.parse_headers(names)
            named = find_endpoint_columns(columns, kinds, source_column, target_column)
            return named or self._guess_endpoints(columns)

        self.table = table = open_table(
            file, lambda names: bool(names) and not names[0].isdecimal() and bool(find_endpoints(names))
        )
        self._columns = columns = headers.parse_headers(table.names)
        endpoints = find_endpoints(table.names)
        if endpoints is None and (table.has_header or section.source_column or section.target_column):
            raise InvalidInputError(
                f"{table.file} has no header with the columns {source_column or 'source'} and "
                f"{target_column or 'target'}. Name them with `source_column` and `target_column`."
            )
        self.endpoints = endpoints or (columns[0], columns[1])
        for pattern in section.ignore:
            headers.require_matches(columns, pattern, "ignore", table.file)
        ignored = headers.match_patterns(columns, [*section.ignore, *(options.ignore_columns or "").split(",")])
        self._unassigned = [header for header in columns if header not in (*self.endpoints, *ignored)]
        conventional = headers.find_conventional(self._unassigned, headers.WEIGHTS)
        self.weight = self._resolve_role(
            section.weight, "the weight", None if section.repeats == "count" else conventional
        )

    @property
    def used_columns(self) -> dict[str, str]:
        return {role: headers.format_headers([header]) for role, header in self._get_roles().items() if header}

    @property
    def unused_columns(self) -> list[str]:
        used = self._get_roles().values()
        return [header.raw_name or "(unnamed)" for header in self._columns if header not in used]

    def read_chunks(self) -> Iterator[EdgeChunk]:
        numbers = cells.NumberReader(self.table.file, self.table.delimiter)
        with translate_read_errors(self.table.file):
            for batch in self.table.batches():
                yield self._read_chunk(batch, numbers)

    def _read_chunk(self, batch: Batch, numbers: cells.NumberReader) -> EdgeChunk:
        sources, targets = self._read_endpoint_ids(batch, 0), self._read_endpoint_ids(batch, 1)
        weights = numbers.read_column(batch, self.weight) if self.weight else None
        return EdgeChunk(self.table.file, batch.rows, sources, targets, weights)

    @abstractmethod
    def _read_endpoint_ids(self, batch: Batch, endpoint_index: int) -> pa.Array:
        """Return the sources (0) or the targets (1), with their kind prefix."""

    def _guess_endpoints(self, columns: list[Header]) -> tuple[Header, Header] | None:
        return None

    def _get_roles(self) -> dict[str, Header | None]:
        return {"source": self.endpoints[0], "target": self.endpoints[1], "weight": self.weight}

    def _resolve_role(self, name: str | None, role: str, default: Header | None) -> Header | None:
        """A `name` of None selects `default`, and an empty one selects no column."""
        if name is None:
            return default
        return headers.get_header(self._columns, name, role, self.table.file) if name else None


class DenseEdgeTable(EdgeTable):
    """Untimed edges of one relation, whose ids are used exactly as written."""

    def __init__(self, file: TableFile, kinds: Collection[str], options: DataOptions) -> None:
        section = EdgeSection(
            source_column=options.source_column,
            target_column=options.target_column,
            weight=options.weight_column or None,
        )
        super().__init__(section, file, kinds, options)
        self._kinds = split_endpoint_kinds(file) or [find_endpoint_kind(header, kinds) for header in self.endpoints]

    def _read_endpoint_ids(self, batch: Batch, endpoint_index: int) -> pa.Array:
        ids = read_ids(self.table, batch.columns[self.endpoints[endpoint_index].column_index], batch.rows)
        return add_kind_prefix(self._kinds[endpoint_index], ids)


def split_endpoint_kinds(file: TableFile) -> tuple[str, str] | None:
    """Return the source and target kinds that the file's name or option declares."""
    if not file.kind:
        return None
    if len(kinds := file.kind.split(":")) != 2:
        raise InvalidInputError(f"`edges` {file.kind}={file.path} needs two kinds, as in user:item={file.path}.")
    return kinds[0], kinds[1]


def find_endpoint_columns(
    columns: list[Header], kinds: Collection[str], source_column: str | None, target_column: str | None
) -> tuple[Header, Header] | None:
    source, target = (
        headers.find_header(columns, name) if name else headers.find_conventional(columns, conventional_names)
        for name, conventional_names in ((source_column, headers.SOURCES), (target_column, headers.TARGETS))
    )
    if source and target:
        return source, target
    by_kind = [header for header in columns if find_endpoint_kind(header, kinds)]
    return (by_kind[0], by_kind[1]) if len(by_kind) == 2 and not source_column else None


def find_endpoint_kind(header: Header, kinds: Collection[str]) -> str:
    return header.space or next((kind for kind in kinds if header.key in (kind, f"{kind}_id", f"{kind}id")), "")
