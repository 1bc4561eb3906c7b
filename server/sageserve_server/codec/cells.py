"""Scans the values and times of serialized `Node` messages into a table of cells."""

import numpy as np

from sageserve_graph_store import cell_table
from sageserve_graph_store.cell_table import CELL, CellTable
from sageserve_kernels.arrays import Bytes, Ints, Records
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import helper, inlined, kernel, read_word
from sageserve_server.codec.values import decode_value
from sageserve_server.codec.wire import FIXED64, LENGTH_DELIMITED, VARINT, read_field

_VALUES, _TIME, _LINKS = 5, 6, 7  # of a `Node`
_NAME, _NUMBER, _TEXT, _FLAG, _ITEMS, _VECTOR = range(1, 7)  # of a `Value`
_NUMBERS = 1  # of a `Vector`
_MAX_CELL_COUNT = 2**20  # which bounds the table's memory, since an empty cell takes two bytes on the wire


def scan_cells(messages: Ids) -> CellTable | None:
    """Return None if a node has links, or is not encoded as libraries do. Its top-level fields must be well formed."""
    is_regular, offsets, cells, name_spans, time_spans = _scan_cells(messages.buffer, messages.starts, messages.ends)
    return CellTable(offsets, cells, Ids(messages.text, *name_spans), time_spans, decode_value) if is_regular else None


@kernel
def _scan_cells(buffer: Bytes, starts: Ints, ends: Ints) -> tuple[bool, Ints, Records, Ints, Ints]:
    """Return whether all are regular, the (N + 1,) cell offsets, the cells, and the spans of their names and times."""
    offsets, time_spans = np.zeros(len(starts) + 1, np.int64), np.zeros((2, len(starts)), np.int64)
    is_regular = _count_cells(buffer, starts, ends, offsets, time_spans) and offsets[-1] <= _MAX_CELL_COUNT
    cell_count = offsets[-1] if is_regular else 0
    cells, name_spans = np.zeros(cell_count, CELL), np.zeros((2, cell_count), np.int64)
    word = np.empty(1, np.uint64)
    number = word.view(np.float64)
    index = 0
    for node in range(len(starts) if is_regular else 0):
        offset = starts[node]
        while offset < ends[node]:
            field_number, _, start, offset = read_field(buffer, offset, ends[node])
            if field_number == _VALUES:
                cell = cells[index]
                cell.encoded_start, cell.encoded_end = start, offset
                is_regular &= _scan_value(buffer, cell, name_spans, index)
                if cell.type == cell_table.NUMBER:
                    word[0] = read_word(buffer, cell.start)
                    cell.number = number[0]
                index += 1
    return is_regular, offsets, cells, name_spans, time_spans


@inlined
def _count_cells(buffer: Bytes, starts: Ints, ends: Ints, offsets: Ints, time_spans: Ints) -> bool:
    """Fill `offsets` and `time_spans`, and return whether the nodes are regular."""
    for node in range(len(starts)):
        offset, offsets[node + 1] = starts[node], offsets[node]
        while offset < ends[node]:
            field_number, wire_type, start, offset = read_field(buffer, offset, ends[node])
            if field_number == _LINKS or (_VALUES <= field_number <= _TIME and wire_type != LENGTH_DELIMITED):
                return False
            if field_number == _TIME:
                if time_spans[1, node]:
                    return False
                time_spans[0, node], time_spans[1, node] = start, offset
            offsets[node + 1] += field_number == _VALUES
    return True


@helper
def _scan_value(buffer: Bytes, cell: Records, name_spans: Ints, index: int) -> bool:
    """Set the cell's type and spans. Return whether it has at most a name and then one value."""
    offset, end = cell.encoded_start, cell.encoded_end
    if offset < end and buffer[offset] == _NAME << 3 | LENGTH_DELIMITED:
        _, _, name_spans[0, index], offset = read_field(buffer, offset, end)
        name_spans[1, index] = offset
    if offset >= end:
        return bool(offset == end)
    field_number, wire_type, cell.start, cell.end = read_field(buffer, offset, end)
    if cell.end != end or not _NUMBER <= field_number <= _VECTOR:
        return False
    cell.type = cell_table.OPAQUE
    if field_number == _NUMBER and wire_type == FIXED64:
        cell.type = cell_table.NUMBER
    elif field_number == _FLAG and wire_type == VARINT and cell.start + 1 == end:
        cell.type, cell.number = cell_table.FLAG, buffer[cell.start] != 0
    elif field_number == _TEXT and wire_type == LENGTH_DELIMITED:
        high_bits = 0
        for byte in buffer[cell.start : end]:
            high_bits |= byte
        if high_bits < 0x80:
            cell.type = cell_table.ASCII_TEXT if cell.start < end else cell_table.MISSING
    elif field_number == _VECTOR and wire_type == LENGTH_DELIMITED:
        field_number, wire_type, start, stop = read_field(buffer, cell.start, end)
        if field_number == _NUMBERS and wire_type == LENGTH_DELIMITED and stop == end and (end - start) % 4 == 0:
            cell.type, cell.start = cell_table.VECTOR, start
    return True
