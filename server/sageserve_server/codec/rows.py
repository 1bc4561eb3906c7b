"""Serializes `Embedding` and `Prediction` messages directly from arrays, without a Python object for each."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.time_text import MAX_TIME_BYTES, write_time
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Flags, Floats, Ints
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import inlined, kernel
from sageserve_server.codec.wire import FIXED32, LENGTH_DELIMITED, copy_bytes

_ROWS = 1  # the response's field
_ID, _VALUES, _LABELS, _NUMBER, _AS_OF = 1, 2, 7, 12, 13
_MAX_HEADER_BYTES = 6
_NO_BYTES = np.frombuffer(b"", np.uint8)


class Labels(NamedTuple):
    is_predicted: Flags  # (row_count, label_count)
    text: Bytes  # label i is `text[starts[i]:ends[i]]`
    starts: Ints
    ends: Ints


@lru_cache(maxsize=8)
def _pack_names(names: tuple[str, ...]) -> tuple[Bytes, Ints, Ints]:
    packed = Ids.from_list([name.encode() for name in names])
    return packed.buffer, packed.starts, packed.ends


def create_labels(is_predicted: Flags, names: tuple[str, ...]) -> Labels:
    return Labels(np.ascontiguousarray(is_predicted), *_pack_names(names))


NO_LABELS = create_labels(np.empty((0, 0), np.bool_), ())


def write_rows(
    ids: Ids,
    values: Floats,
    unknown: Flags,
    extra_fields: dict[int, bytes],
    times: Ints,
    is_counted: bool = False,
    labels: Labels = NO_LABELS,
    is_number: bool = False,
) -> tuple[memoryview, list[int]]:
    """Return a response's serialized `embeddings` or `predictions`, and the N + 1 byte offsets of its messages.

    `values` is (N, width): vectors, probabilities, or with `is_number` one number each. `times` is (N,) or empty.
    `extra_fields` maps a row index to further fields, already serialized. An unknown row has only those and its id.
    """
    extra_buffer, extra_lengths = _NO_BYTES, np.zeros(len(values), np.int64)
    if extra_fields:
        extra_lengths[list(extra_fields)] = list(map(len, extra_fields.values()))
        extra_buffer = np.frombuffer(b"".join(map(extra_fields.__getitem__, sorted(extra_fields))), np.uint8)
    value_bytes = np.ascontiguousarray(values, np.float32).view(np.uint8)
    encoded, offsets = _write_rows(
        *(ids.buffer, ids.starts, ids.ends, value_bytes, is_number, unknown),
        *(extra_buffer, extra_lengths, times, is_counted, labels),
    )
    return encoded.data, offsets.tolist()


@kernel
def _write_rows(
    id_buffer: Bytes,
    starts: Ints,
    ends: Ints,
    values: Bytes,
    is_number: bool,
    unknown: Flags,
    extra_fields: Bytes,
    extra_lengths: Ints,
    times: Ints,
    is_counted: bool,
    labels: Labels,
) -> tuple[Bytes, Ints]:
    capacity = values.size + len(extra_fields) + len(times) * (_MAX_HEADER_BYTES + MAX_TIME_BYTES)
    for row in range(len(values)):
        capacity += ends[row] - starts[row] + 3 * _MAX_HEADER_BYTES + _measure_labels(labels, row)
    out = np.empty(capacity, np.uint8)
    offsets = np.zeros(len(values) + 1, np.int64)
    time_text, last_time, time_length = np.empty(MAX_TIME_BYTES, np.uint8), NO_TIME, 0
    offset = extra_offset = 0
    for row in range(len(values)):
        node_id, is_known = id_buffer[starts[row] : ends[row]], not unknown[row]
        has_time = is_known and len(times) > 0
        if has_time and times[row] != last_time:
            last_time, time_length = times[row], write_time(time_text, 0, times[row], is_counted)
        length = _measure_field(len(node_id)) + extra_lengths[row] + has_time * _measure_field(time_length)
        if is_known:
            length += 1 + values.shape[1] if is_number else _measure_field(values.shape[1])
            length += _measure_labels(labels, row)
        offset = _write_field(out, _write_field_header(out, offset, _ROWS, length), _ID, node_id)
        if is_known and is_number:
            out[offset] = _NUMBER << 3 | FIXED32
            offset += 1 + copy_bytes(values[row], out[offset + 1 :])
        elif is_known:
            offset = _write_field(out, offset, _VALUES, values[row])
        for label in range(len(labels.starts) if is_known else 0):
            if labels.is_predicted[row, label]:
                offset = _write_field(out, offset, _LABELS, labels.text[labels.starts[label] : labels.ends[label]])
        if has_time:
            offset = _write_field(out, offset, _AS_OF, time_text[:time_length])
        offset += copy_bytes(extra_fields[extra_offset : extra_offset + extra_lengths[row]], out[offset:])
        offsets[row + 1] = offset
        extra_offset = extra_offset + extra_lengths[row]
    return out, offsets


@kernel
def find_shared_time(times: Ints, unknown: Flags, start: int, end: int) -> int:
    """Return the time of all the known rows from `start` to `end`, or NO_TIME if they differ or there are none."""
    shared = NO_TIME
    for row in range(start, end):
        if not unknown[row]:
            if shared != NO_TIME and times[row] != shared:
                return NO_TIME
            shared = times[row]
    return shared


@inlined
def _measure_labels(labels: Labels, row: int) -> int:
    size = 0
    for label in range(len(labels.starts)):
        if labels.is_predicted[row, label]:
            size += _measure_field(labels.ends[label] - labels.starts[label])
    return size


@inlined
def _measure_field(length: int) -> int:
    """Return the size of a length-delimited field whose value has `length` bytes."""
    size = 2 + length
    while length >= 0x80:
        length, size = length >> 7, size + 1
    return size


@inlined
def _write_field(out: Bytes, offset: int, field_number: int, value: Bytes) -> int:
    """Write a length-delimited field at `offset`, and return the offset after it."""
    offset = _write_field_header(out, offset, field_number, len(value))
    return offset + copy_bytes(value, out[offset:])


@inlined
def _write_field_header(out: Bytes, offset: int, field_number: int, length: int) -> int:
    """Write a length-delimited field's tag and `length` at `offset`, and return the offset after them."""
    out[offset] = field_number << 3 | LENGTH_DELIMITED
    while length >= 0x80:
        offset += 1
        out[offset] = length & 0x7F | 0x80
        length = length >> 7
    out[offset + 1] = length
    return offset + 2
