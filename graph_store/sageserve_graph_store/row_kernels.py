"""The kernels that turn a table of cells into a mutation's rows, with no Python work for a plain cell."""

from typing import NamedTuple

import numpy as np

from sageserve_graph_store import plain_cells
from sageserve_graph_store.cell_table import MISSING, OPAQUE
from sageserve_graph_store.mutation_types import LINK, ROW
from sageserve_graph_store.records import LENGTH_BITS
from sageserve_graph_store.time_text import count_digits, write_digits
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Ints, Records
from sageserve_kernels.ids import has_same_bytes
from sageserve_kernels.jit import helper, inlined, kernel

# What a name stands for in a kind. From NUMBER on they are stored columns. LIST_KEY and OTHER have no plain values.
UNKNOWN_NAME, UNUSED, TIME, KEY, LIST_KEY, NUMBER, FLAG, DATE, TEXT, VECTOR, OTHER = range(11)
ROLE = np.dtype([(name, "i8") for name in ("type", "index", "width", "target_kind")])  # a column's or relation's index
KIND = np.dtype([(name, "i8") for name in ("prefix_start", "prefix_end", "column_count", "timed", "implicit")])

# How a cell is converted. The results of the row parser's functions are spans of another buffer.
BLANK, COPY, DOUBLE, DIGITS, PARSED = range(5)
CONVERSION = np.dtype(
    [
        *((name, "i4") for name in ("method", "row", "role", "index", "target_kind", "name")),
        *((name, "i4") for name in ("first_result", "result_count")),
        ("number", "f8"),
    ]
)
ROW_SUMMARY = np.dtype([(name, "i8") for name in ("kind", "time", "link_count")])


class Tables(NamedTuple):
    """A batch's nodes and cells, and the schema's kinds."""

    text: Bytes
    id_text: Bytes
    id_starts: Ints
    id_ends: Ints
    offsets: Ints
    cells: Records
    prefixes: Bytes
    kinds: Records


@kernel
def classify_cells(
    tables: Tables, time_spans: Ints, name_codes: Ints, roles: Records, settings: tuple[bool, bool, int]
) -> tuple[bool, Records, Records, Ints]:
    """Return whether the batch is regular, each ROW_SUMMARY, each cell's CONVERSION, and the cells that are PARSED.

    `name_codes` has each cell's column in `roles`, which is (kind_count, name_count). A row's `time` may be NO_TIME.
    """
    is_counted, ids_required, max_id_bytes = settings
    summaries: Records = np.zeros(len(tables.id_starts), ROW_SUMMARY)
    conversions = np.zeros(len(tables.cells), CONVERSION)
    parsed, parsed_count = np.empty(len(conversions), np.int64), 0
    last_rows = np.full(roles.shape[1], -1)
    for row, summary in enumerate(summaries):
        kind = summary.kind = _find_kind(tables, row)
        id_length = tables.id_ends[row] - tables.id_starts[row]
        if kind < 0 or not _get_prefix_length(tables, kind) + ids_required <= id_length <= max_id_bytes:
            return False, summaries, conversions, parsed
        summary.time = NO_TIME
        has_own_time = time_spans[0, row] < time_spans[1, row]
        if has_own_time:
            start, end = time_spans[0, row], time_spans[1, row]
            summary.time = plain_cells.read_plain_time_text(tables.text, start, end, is_counted)
            has_values = tables.offsets[row] < tables.offsets[row + 1]
            if summary.time == NO_TIME or not (has_values and tables.kinds[kind].timed):
                return False, summaries, conversions, parsed
        for index in range(tables.offsets[row], tables.offsets[row + 1]):
            role, conversion = roles[kind, name_codes[index]], conversions[index]
            if role.type == UNKNOWN_NAME or last_rows[name_codes[index]] == row:
                return False, summaries, conversions, parsed
            last_rows[name_codes[index]] = conversion.row = row
            conversion.role = UNUSED if role.type == TIME and has_own_time else role.type
            conversion.index, conversion.target_kind, conversion.name = role.index, role.target_kind, name_codes[index]
            conversion.method = _choose_method(tables, tables.cells[index], role, conversion, summary, settings)
            if conversion.method == PARSED:
                parsed[parsed_count] = index
                parsed_count += 1
            elif role.type == KEY and conversion.method != BLANK:
                summary.link_count += 1
    return True, summaries, conversions, parsed[:parsed_count]


@inlined
def _get_prefix_length(tables: Tables, kind: int) -> int:
    return int(tables.kinds[kind].prefix_end - tables.kinds[kind].prefix_start)


@helper
def _has_prefix(tables: Tables, kind: int, text: Bytes, start: int, end: int) -> bool:
    length = _get_prefix_length(tables, kind)
    return length <= end - start and has_same_bytes(
        text, start, tables.prefixes, tables.kinds[kind].prefix_start, length
    )


@inlined
def _find_kind(tables: Tables, row: int) -> int:
    for kind in range(len(tables.kinds)):
        if _has_prefix(tables, kind, tables.id_text, tables.id_starts[row], tables.id_ends[row]):
            return kind
    return -1


@helper
def _choose_method(
    tables: Tables,
    cell: Records,
    role: Records,
    conversion: Records,
    summary: Records,
    settings: tuple[bool, bool, int],
) -> int:
    is_counted, _, max_id_bytes = settings
    text, conversion.number = tables.text, cell.number
    if cell.type == MISSING or (conversion.role == UNUSED and cell.type != OPAQUE):
        return BLANK
    if conversion.role == TIME:
        summary.time = plain_cells.read_plain_time(text, cell, is_counted)
        return PARSED if summary.time == NO_TIME else BLANK
    if role.type == DATE:
        conversion.number = time = plain_cells.read_plain_time(text, cell, False)
        return PARSED if time == NO_TIME else DOUBLE
    if role.type == NUMBER or role.type == FLAG:
        is_plain = plain_cells.is_plain_number(cell) if role.type == NUMBER else plain_cells.is_plain_flag(cell)
        return DOUBLE if is_plain else PARSED
    if role.type == VECTOR:
        return COPY if plain_cells.is_plain_vector(text, cell, role.width) else PARSED
    if role.type == TEXT:
        return (
            COPY if plain_cells.is_plain_text(text, cell) else DIGITS if plain_cells.is_whole_number(cell) else PARSED
        )
    if role.type == KEY:
        prefix_length, length = _get_prefix_length(tables, role.target_kind), cell.end - cell.start
        if prefix_length + max(length, plain_cells.MAX_WHOLE_NUMBER_DIGITS) > max_id_bytes:
            return PARSED
        if plain_cells.is_plain_key(text, cell):
            is_prefix = length == prefix_length and _has_prefix(tables, role.target_kind, text, cell.start, cell.end)
            return PARSED if is_prefix else COPY
        return DIGITS if plain_cells.is_whole_number(cell) else PARSED
    return PARSED


@kernel
def encode_rows(
    tables: Tables,
    summaries: Records,
    conversions: Records,
    results: Bytes,
    result_offsets: Ints,
    indices: Ints,
    settings: tuple[int, int, int, int, bool],
) -> tuple[Bytes, Ints, Records, Records, Ints, Bytes]:
    """Return the ids with their offsets, the rows, the links, the fields and the cells of the nodes at `indices`.

    Result i of the PARSED cells is `results[result_offsets[i]:result_offsets[i + 1]]`: a packed cell or a key's id.
    `settings` has the numbers of names, links, fields and cell bytes that precede these, and whether they are private.
    """
    first_name, first_link, first_field, first_byte, is_private = settings
    link_count, cell_count, byte_count = _measure_rows(tables, summaries, conversions, result_offsets, indices)
    id_text, id_offsets = np.empty(byte_count, np.uint8), np.zeros(len(indices) + link_count + 1, np.int64)
    rows, links = np.zeros(len(indices), ROW), np.zeros(link_count, LINK)
    fields, packed = np.empty(cell_count, np.int64), np.zeros(byte_count, np.uint8)
    max_column_count = 0
    for kind in tables.kinds:
        max_column_count = max(max_column_count, kind.column_count)
    cell_by_column = np.full(max_column_count, -1)
    double = np.empty(1, np.float64)
    double_bytes = double.view(np.uint8)
    name = link = field = offset = 0
    for position, source in enumerate(indices):
        row, summary = rows[position], summaries[source]
        first_cell, end_cell = tables.offsets[source], tables.offsets[source + 1]
        id_start, id_end = tables.id_starts[source], tables.id_ends[source]
        id_offsets[name + 1] = _append(id_text, id_offsets[name], tables.id_text, id_start, id_end)
        row.node, row.kind, row.time, row.has_values = (
            first_name + name,
            summary.kind,
            summary.time,
            first_cell < end_cell,
        )
        is_prefix = id_end - id_start == _get_prefix_length(tables, summary.kind)
        row.may_create = row.has_values or (tables.kinds[summary.kind].implicit != 0 and (is_prefix or not is_private))
        name += 1

        row.columns_start, row.cells_start = first_field + field, first_byte + offset
        for index in range(first_cell, end_cell):
            if conversions[index].role >= NUMBER:
                fields[field], cell_by_column[conversions[index].index] = conversions[index].index, index
                field += 1
        for column in range(tables.kinds[summary.kind].column_count if row.has_values else 0):
            index, cell_by_column[column] = cell_by_column[column], -1
            if index < 0 or conversions[index].method == BLANK:
                continue
            conversion = conversions[index]
            if conversion.method == PARSED:
                offset = _append_result(packed, offset, results, result_offsets, conversion.first_result)
                continue
            if conversion.method == DOUBLE:
                double[0] = conversion.number
                length = _append(packed, offset + 4, double_bytes, 0, 8) - offset - 4
            else:
                length = _append_text(packed, offset + 4, tables, index, conversion.method) - offset - 4
            for byte in range(4):
                packed[offset + byte] = (column << LENGTH_BITS | length) >> 8 * byte & 0xFF
            offset += 4 + length + -length % 4

        row.keys_start, row.cells_end, row.links_start = first_field + field, first_byte + offset, first_link + link
        for index in range(first_cell, end_cell):
            conversion = conversions[index]
            if conversion.role != KEY and conversion.role != LIST_KEY:
                continue
            fields[field] = conversion.index
            field += 1
            for item in range(conversion.result_count if conversion.method == PARSED else conversion.method != BLANK):
                if conversion.method == PARSED:
                    result = conversion.first_result + item
                    id_offsets[name + 1] = _append_result(id_text, id_offsets[name], results, result_offsets, result)
                else:
                    id_offsets[name + 1] = _append_key(id_text, id_offsets[name], tables, index, conversion)
                links[link].time, links[link].relation = NO_TIME, conversion.index
                links[link].source, links[link].target = row.node, first_name + name
                name, link = name + 1, link + 1
        row.keys_end, row.links_end = first_field + field, first_link + link
    return id_text[: id_offsets[name]], id_offsets, rows, links, fields[:field], packed[:offset]


@helper
def _measure_rows(
    tables: Tables, summaries: Records, conversions: Records, result_offsets: Ints, indices: Ints
) -> tuple[int, int, int]:
    """Return the numbers of links and of cells, and a bound on the bytes of the ids and of the packed cells."""
    link_count = cell_count = byte_count = 0
    for source in indices:
        link_count += summaries[source].link_count
        byte_count += tables.id_ends[source] - tables.id_starts[source]
        for index in range(tables.offsets[source], tables.offsets[source + 1]):
            conversion, cell = conversions[index], tables.cells[index]
            last_result = conversion.first_result + conversion.result_count
            cell_count += 1
            byte_count += 8 + max(cell.end - cell.start, plain_cells.MAX_WHOLE_NUMBER_DIGITS)
            byte_count += _get_prefix_length(tables, conversion.target_kind)
            byte_count += result_offsets[last_result] - result_offsets[conversion.first_result]
    return link_count, cell_count, byte_count


@inlined
def _append(out: Bytes, offset: int, source: Bytes, start: int, end: int) -> int:
    """Copy `source[start:end]` to `out[offset]`, and return the offset after it."""
    for index in range(end - start):
        out[offset + index] = source[start + index]
    return offset + end - start


@inlined
def _append_result(out: Bytes, offset: int, results: Bytes, result_offsets: Ints, index: int) -> int:
    return _append(out, offset, results, result_offsets[index], result_offsets[index + 1])


@helper
def _append_text(out: Bytes, offset: int, tables: Tables, index: int, method: int) -> int:
    cell = tables.cells[index]
    if method == DIGITS:
        return write_digits(out, offset, int(cell.number), count_digits(int(cell.number)))
    return _append(out, offset, tables.text, cell.start, cell.end)


@helper
def _append_key(out: Bytes, offset: int, tables: Tables, index: int, conversion: Records) -> int:
    cell, kind = tables.cells[index], tables.kinds[conversion.target_kind]
    if conversion.method == DIGITS or not _has_prefix(
        tables, conversion.target_kind, tables.text, cell.start, cell.end
    ):
        offset = _append(out, offset, tables.prefixes, kind.prefix_start, kind.prefix_end)
    return _append_text(out, offset, tables, index, conversion.method)
