"""Reading protobuf's wire format in kernels."""

import numpy as np

from sageserve_kernels.arrays import Bytes
from sageserve_kernels.jit import inlined

VARINT, FIXED64, LENGTH_DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
_MAX_HEADER_VARINT_BYTES = 5  # of a tag or a length, as in protobuf's parser
_MAX_FIELD_NUMBER = 2**29 - 1


@inlined
def _read_varint(buffer: Bytes, offset: int, end: int) -> tuple[int, int]:
    """Return the value and the offset after it. That offset exceeds `end` if the varint is truncated."""
    value = shift = 0
    while offset < end and shift < 70:
        value |= (np.int64(buffer[offset]) & 0x7F) << min(shift, 63)  # type: ignore[assignment]
        offset, shift = offset + 1, shift + 7
        if buffer[offset - 1] < 0x80:
            return value, offset
    return 0, end + 1


@inlined
def read_field(buffer: Bytes, offset: int, end: int) -> tuple[int, int, int, int]:
    """Return a field's number, wire type, and its value's start and stop offsets. If malformed, stop exceeds `end`.

    The tags that start and end a group are returned as fields with empty values.
    """
    if (
        offset + 1 < end
        and buffer[offset] & 0x87 == LENGTH_DELIMITED
        and buffer[offset] > 7
        and buffer[offset + 1] < 0x80
    ):  # a short string
        return buffer[offset] >> 3, LENGTH_DELIMITED, offset + 2, offset + 2 + buffer[offset + 1]
    tag, start = _read_varint(buffer, offset, end)
    field_number = tag >> 3
    wire_type = tag & 7
    stop = end + 1
    if start - offset > _MAX_HEADER_VARINT_BYTES or not 0 < field_number <= _MAX_FIELD_NUMBER:
        return field_number, wire_type, start, stop
    if wire_type == VARINT:
        stop = _read_varint(buffer, start, end)[1]
    elif wire_type == LENGTH_DELIMITED:
        max_start = start + _MAX_HEADER_VARINT_BYTES
        length, start = _read_varint(buffer, start, end)
        stop = start + length if start <= max_start else end + 1
    elif wire_type in (FIXED32, FIXED64):
        stop = start + (4 if wire_type == FIXED32 else 8)
    elif wire_type in (START_GROUP, END_GROUP):
        stop = start
    return field_number, wire_type, start, stop


@inlined
def copy_bytes(source: Bytes, target: Bytes) -> int:
    for offset in range(len(source)):
        target[offset] = source[offset]
    return len(source)
