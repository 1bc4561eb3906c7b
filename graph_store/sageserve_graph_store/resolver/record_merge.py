"""Writing new records, and merging a row's cells into a stored one. records.py describes the layout.

A *field* is a column c, numbered 2c, or a key relation r, numbered 2r + 1. Each field of a timed row keeps the value
from the newest row that gave it, so that partial rows merge to one result in any order. A record whose fields were all
written at its own time stores nothing more. Any other ends with a cell that holds, for each distinct time, an int64
time, a uint16 length in bytes and a little-endian mask of fields. A field in no mask has never been written.
"""

import numpy as np

from sageserve_graph_store.records import FIELD_TIMES_COLUMN, HEAD, LENGTH_BITS, MAX_CELL_BYTES
from sageserve_graph_store.resolver.workspace import (
    NONE,
    READ_RECORD,
    Workspace,
    begin_node_change,
    request_read,
    update_clock,
)
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Flags, Ints
from sageserve_kernels.jit import helper, inlined

_HEAD_BYTES = HEAD.size
_GROUP_HEADER_BYTES = 10
_AFTER_ANY_TIME = 2**62


@helper
def _read_integer(text: Bytes, offset: int, byte_count: int) -> int:
    value = np.int64(0)
    for byte in range(byte_count):
        value |= np.int64(text[offset + byte]) << 8 * byte
    return int(value)


@helper
def _write_integer(text: Bytes, offset: int, byte_count: int, value: int) -> None:
    for byte in range(byte_count):
        text[offset + byte] = value >> 8 * byte & 0xFF


@inlined
def _read_cell(text: Bytes, offset: int) -> tuple[int, int]:
    """Return the cell's column, and its size in bytes with its header and padding."""
    word = _read_integer(text, offset, 4)
    return word >> LENGTH_BITS, 4 + ((word & MAX_CELL_BYTES) + 3) // 4 * 4


@helper
def _allocate_text(workspace: Workspace, size: int) -> int:
    """Return the offset of `size` more bytes, or -1 if the workspace has overflowed."""
    counters = workspace.counters[0]
    counters.overflowed |= counters.text_length + size > len(workspace.text)
    if counters.overflowed:
        return -1
    counters.text_length += size
    return int(counters.text_length - size)


@helper
def append_bytes(workspace: Workspace, source: Bytes, start: int, end: int) -> None:
    offset = _allocate_text(workspace, end - start)
    for byte in range(end - start if offset >= 0 else 0):
        workspace.text[offset + byte] = source[start + byte]


@helper
def begin_record(workspace: Workspace, kind: int, time: int) -> int:
    """Append a record's header, and return its offset."""
    update_clock(workspace, time)
    start = _allocate_text(workspace, _HEAD_BYTES)
    if start >= 0:
        _write_integer(workspace.text, start, 8, time)
        _write_integer(workspace.text, start + 8, 4, kind)
    return start


@inlined
def finish_record(workspace: Workspace, name: int, start: int) -> None:
    begin_node_change(workspace, name)
    workspace.nodes[name].start, workspace.nodes[name].end = start, workspace.counters[0].text_length


@helper
def require_record(workspace: Workspace, name: int) -> bool:
    """Return whether the record of a node that exists is known, and request it if it is not."""
    node = workspace.nodes[name]
    if node.start == NONE and not node.is_requested:
        node.is_requested = True
        request_read(workspace, READ_RECORD, name, 0, 0)
    return bool(node.start >= 0)


@inlined
def get_record_time(workspace: Workspace, name: int) -> int:
    return _read_integer(workspace.text, workspace.nodes[name].start, 8) if require_record(workspace, name) else NO_TIME


@helper
def append_merged_cells(workspace: Workspace, name: int, cells: Bytes, is_replaced: Flags) -> None:
    """Append the node's cells, with the columns that are `is_replaced` taken from `cells`, and no field times.

    `is_replaced` has one flag for each of the kind's columns.
    """
    node = workspace.nodes[name]
    old, old_end, new = node.start + _HEAD_BYTES, node.end, 0
    while old < old_end or new < len(cells):
        old_column, old_size = _read_cell(workspace.text, old) if old < old_end else (_AFTER_ANY_TIME, 0)
        new_column, new_size = _read_cell(cells, new) if new < len(cells) else (_AFTER_ANY_TIME, 0)
        if old_column <= new_column:
            if old_column < len(is_replaced) and not is_replaced[old_column]:
                append_bytes(workspace, workspace.text, old, old + old_size)
            old += old_size
        else:
            if new_column < len(is_replaced) and is_replaced[new_column]:
                append_bytes(workspace, cells, new, new + new_size)
            new += new_size


@helper
def fill_field_times(workspace: Workspace, kind: int, time: int, field_times: Ints) -> None:
    """Set the time of each of the kind's fields to `time`, and all other entries to NO_TIME."""
    for field in range(len(field_times)):
        index = field // 2
        if field % 2 == 0:
            is_field = index < workspace.kinds[kind].column_count
        else:
            relations = workspace.relations
            is_field = index < len(relations) and relations[index].is_key and relations[index].source == kind
        field_times[field] = time if is_field else NO_TIME


@helper
def decode_field_times(workspace: Workspace, name: int, kind: int, field_times: Ints) -> None:
    """Set `field_times[field]` to when the node's field was last written, or to NO_TIME."""
    node, text = workspace.nodes[name], workspace.text
    offset = node.start + _HEAD_BYTES
    while offset < node.end and _read_cell(text, offset)[0] != FIELD_TIMES_COLUMN:
        offset += _read_cell(text, offset)[1]
    if offset >= node.end or not workspace.kinds[kind].field_count:
        fill_field_times(workspace, kind, get_record_time(workspace, name), field_times)
        return
    fill_field_times(workspace, kind, NO_TIME, field_times)
    end = offset + 4 + (_read_integer(text, offset, 4) & MAX_CELL_BYTES)
    offset += 4
    while offset < end:
        time, mask_bytes = _read_integer(text, offset, 8), _read_integer(text, offset + 8, 2)
        offset += _GROUP_HEADER_BYTES
        for field in range(min(8 * mask_bytes, len(field_times))):
            if text[offset + field // 8] >> field % 8 & 1:
                field_times[field] = time
        offset += mask_bytes


@helper
def append_field_times(workspace: Workspace, kind: int, row_time: int, field_times: Ints) -> None:
    """Append the record's last cell, unless every field was written at `row_time`."""
    current_count = 0
    for time in field_times:
        current_count += time == row_time
    if current_count == workspace.kinds[kind].field_count or not workspace.kinds[kind].field_count:
        return
    start = _allocate_text(workspace, 4)
    previous = NO_TIME
    while True:
        time, last_field = _AFTER_ANY_TIME, -1
        for field in range(len(field_times)):
            if previous < field_times[field] <= time:
                time, last_field = field_times[field], field
        if last_field < 0 and previous != NO_TIME:
            break
        previous = time = time if last_field >= 0 else row_time
        mask_bytes = (last_field + 8) // 8
        offset = _allocate_text(workspace, _GROUP_HEADER_BYTES + mask_bytes)
        if offset < 0:
            return
        _write_integer(workspace.text, offset, 8, time)
        _write_integer(workspace.text, offset + 8, 2, mask_bytes)
        for byte in range(mask_bytes):
            mask = 0
            for field in range(8 * byte, min(8 * byte + 8, len(field_times))):
                mask |= (field_times[field] == time) << field % 8
            workspace.text[offset + _GROUP_HEADER_BYTES + byte] = mask
    length = workspace.counters[0].text_length - start - 4
    padding = _allocate_text(workspace, -length % 4)
    if length > MAX_CELL_BYTES:  # thousands of distinct times. Every field then counts as written at `row_time`.
        workspace.counters[0].text_length = start
    elif padding >= 0:
        _write_integer(workspace.text, padding, -length % 4, 0)
        _write_integer(workspace.text, start, 4, FIELD_TIMES_COLUMN << LENGTH_BITS | length)
