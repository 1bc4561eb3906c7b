"""Parsing a batch of raw rows with kernels. The row parser converts the cells that are not plain, and words errors."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, overload

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve.limits import Limits
from sageserve_graph_store import row_kernels
from sageserve_graph_store.batches import NodeBatch
from sageserve_graph_store.cell_table import CELL, CellTable
from sageserve_graph_store.edits import EncodedRows, Row, RowBatch
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.row_kernels import KEY, LIST_KEY, TIME, UNUSED, Tables
from sageserve_graph_store.row_parser import KEY_ROLE, STORED_ROLE, TIME_ROLE, RecordParser, get_parser
from sageserve_graph_store.schema import normalize_column_name
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Ints, Records, compute_offsets, get_lengths
from sageserve_kernels.ids import Ids

# The row parser is faster for fewer nodes than these: with values, and with only ids.
MIN_BATCH_SIZE, _MIN_BARE_BATCH_SIZE = 4, 32
_MAX_NAME_BYTES = 2**17  # of the distinct names, which are a key of a cache
_COLUMN_ROLES = {
    "number": row_kernels.NUMBER,
    "flag": row_kernels.FLAG,
    "date": row_kernels.DATE,
    "category": row_kernels.TEXT,
    "text": row_kernels.TEXT,
    "vector": row_kernels.VECTOR,
}
_NO_INDICES = np.empty(0, np.int64)


def parse_row_batch(
    header: GraphHeader, nodes: NodeBatch, field: str, limits: Limits, ids_required: bool = True
) -> Sequence[Row]:
    """Like the parser's `parse_rows`, but return a `RowBatch` if the nodes are regular rows of a graph of records.

    A regular row is valid, and has only an id, values and a time. If it has a time, it is of a timed kind and has
    values. With `ids_required`, its id is more than its kind's prefix.
    """
    parser = get_parser(header)

    def parse_rows() -> list[Row]:
        return parser.parse_rows(nodes, field, limits, ids_required)

    if (nodes.cells or nodes.size >= _MIN_BARE_BATCH_SIZE) and isinstance(parser, RecordParser):
        try:
            if batch := _get_batch_parser(parser).parse(nodes, limits, ids_required, parse_rows):
                return batch
        except InvalidInputError, ValueError:
            pass  # the row parser finds the first error, and describes its row
    return parse_rows()


class _ConvertedRows(RowBatch):
    def __init__(
        self,
        arrays: tuple[Tables, Records, Records, np.ndarray, Ints],
        parse_rows: Callable[[], list[Row]],
        indices: Ints,
    ) -> None:
        """`arrays` are the first arguments of `encode_rows`."""
        self._arrays = arrays
        self._parse_rows = parse_rows
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self._rows[index]

    @cached_property
    def _rows(self) -> list[Row]:
        return list(map(self._parse_rows().__getitem__, self._indices.tolist()))

    def count_links(self) -> int:
        return int(self._arrays[1]["link_count"][self._indices].sum())

    def take(self, indices: Ints) -> RowBatch:
        return _ConvertedRows(self._arrays, self._parse_rows, self._indices[indices])

    def encode(self, first_indices: tuple[int, int, int, int], is_private: bool) -> EncodedRows:
        arrays = row_kernels.encode_rows(*self._arrays, self._indices, (*first_indices, is_private))
        return EncodedRows(Ids(arrays[0].tobytes(), arrays[1][:-1], arrays[1][1:]), *arrays[2:])


class _BatchParser:
    def __init__(self, parser: RecordParser) -> None:
        self._parser = parser
        self._schema = schema = parser.schema
        prefixes = Ids.from_list([kind.prefix.encode() for kind in schema.kinds])
        self._prefixes = prefixes.buffer
        self._kinds = np.array(
            [
                (start, end, len(kind.columns), kind.timed, kind.name in schema.featureless_kinds)
                for start, end, kind in zip(prefixes.starts, prefixes.ends, schema.kinds)
            ],
            row_kernels.KIND,
        )
        self._get_roles = lru_cache(maxsize=32)(self._build_roles)

    def parse(
        self, nodes: NodeBatch, limits: Limits, ids_required: bool, parse_rows: Callable[[], list[Row]]
    ) -> RowBatch | None:
        """Return None, or raise, unless every row is regular."""
        if len(nodes.features) or len(nodes.neighbors.starts) or (nodes.details and not nodes.cells):
            return None
        table = nodes.cells or _create_empty_table(nodes.size)
        names, name_codes = _encode_names(table.names) if nodes.cells else ((), _NO_INDICES)
        ids = nodes.ids if ids_required else self._fill_missing_ids(nodes.ids, table, names)
        if ids is None or sum(map(len, names)) > _MAX_NAME_BYTES:
            return None
        roles, converters = self._get_roles(names)
        tables = Tables(
            table.names.buffer,
            ids.buffer,
            ids.starts,
            ids.ends,
            table.offsets,
            table.cells,
            self._prefixes,
            self._kinds,
        )
        settings = self._schema.counted_time, ids_required, limits.max_id_bytes
        is_regular, summaries, conversions, parsed = row_kernels.classify_cells(
            tables, table.time_spans, name_codes, roles, settings
        )
        if not is_regular:
            return None
        results = self._parse_cells(table, summaries, conversions, parsed, converters, limits) if len(parsed) else []
        if summaries["link_count"].max() > limits.max_neighbors:
            return None
        result_arrays = np.frombuffer(b"".join(results), np.uint8), compute_offsets(get_lengths(results))
        return _ConvertedRows((tables, summaries, conversions, *result_arrays), parse_rows, np.arange(nodes.size))

    def _fill_missing_ids(self, ids: Ids, table: CellTable, names: tuple[bytes, ...]) -> Ids | None:
        """Give nodes with no id the prefix of their kind. That is known only if each of them has all the `names`."""
        if not (is_missing := ids.starts == ids.ends).any():
            return ids
        if (np.diff(table.offsets)[is_missing] != len(names)).any():
            return None
        prefix = self._parser.infer_prefix(map(bytes.decode, names))
        end = len(ids.text) + len(prefix)
        return Ids(
            ids.text + prefix, np.where(is_missing, len(ids.text), ids.starts), np.where(is_missing, end, ids.ends)
        )

    def _build_roles(self, names: tuple[bytes, ...]) -> tuple[Records, list[list[Any]]]:
        """Return each name's ROLE in each kind, and the function that converts its values."""
        roles = np.zeros((len(self._schema.kinds), len(names)), row_kernels.ROLE)
        converters: list[list[Any]] = [[None] * len(names) for _ in self._schema.kinds]
        for kind in range(len(self._schema.kinds)):
            taken = set()
            # These stay unknown, since only the row parser joins the cells of a composite key.
            key_parts = set(map(normalize_column_name, self._schema.list_key_parts(self._schema.kinds[kind])))
            for code, name in enumerate(names):
                if normalize_column_name(name.decode()) in key_parts:
                    continue
                # A second spelling of a column stays unknown, since one row could give both.
                if (found := self._parser.find_role(kind, name.decode())) and found[:2] not in taken:
                    role, index, converters[kind][code] = found
                    roles[kind, code] = self._describe_role(kind, role, index)
                    taken |= {(role, index)} if roles[kind, code]["type"] != UNUSED else set()
        return roles, converters

    def _describe_role(self, kind: int, role: int, index: int) -> tuple[int, int, int, int]:
        if role == STORED_ROLE:
            column = self._schema.kinds[kind].columns[index]
            return _COLUMN_ROLES.get(column.type, row_kernels.OTHER), index, column.width, 0
        if role == KEY_ROLE:
            relation = self._schema.relations[index]
            return LIST_KEY if relation.key_separators else KEY, index, 0, self._schema.kind_numbers[relation.target]
        if role == TIME_ROLE:
            return TIME if self._schema.kinds[kind].timed else row_kernels.UNKNOWN_NAME, 0, 0, 0
        return UNUSED, 0, 0, 0

    def _parse_cells(
        self,
        table: CellTable,
        summaries: Records,
        conversions: Records,
        parsed: Ints,
        converters: list[list[Any]],
        limits: Limits,
    ) -> list[bytes]:
        """Convert the cells at `parsed`, and update `summaries` and `conversions`. Return the cells and keys' ids."""
        results: list[bytes] = []
        ends = []
        selected = conversions[parsed]
        columns = selected["row"], summaries["kind"][selected["row"]], selected["role"], selected["name"]
        for value, row, kind, role, name in zip(table.decode_values(parsed), *(each.tolist() for each in columns)):
            if role == TIME:
                time = self._parser.parse_time(value, "")
                summaries["time"][row] = NO_TIME if time is None else time
            elif role in (KEY, LIST_KEY):
                results += (targets := converters[kind][name](value))
                limits.enforce("max_id_bytes", max(map(len, targets), default=0), "A key has {} bytes")
                summaries["link_count"][row] += len(targets)
            elif role != UNUSED:
                results.append(converters[kind][name](value))
            ends.append(len(results))
        conversions["first_result"][parsed[1:]] = ends[:-1]
        conversions["result_count"][parsed] = np.diff(ends, prepend=0)
        return results


_get_batch_parser = lru_cache(maxsize=8)(_BatchParser)


def _create_empty_table(node_count: int) -> CellTable:
    offsets, time_spans = np.zeros(node_count + 1, np.int64), np.zeros((2, node_count), np.int64)
    return CellTable(offsets, np.empty(0, CELL), Ids(b"", _NO_INDICES, _NO_INDICES), time_spans, bytes.decode)


def _encode_names(names: Ids) -> tuple[tuple[bytes, ...], Ints]:
    """Return the distinct names, and each cell's index among them."""
    first = names.find_first_occurrences(names.compute_hashes())
    (distinct,) = (first == np.arange(len(first))).nonzero()
    return tuple(names.take(distinct).tolist()), distinct.searchsorted(first)
