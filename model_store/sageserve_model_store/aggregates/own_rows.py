"""The kernel that writes a node's own columns and keys to its summary, in the order of `layout.py`."""

import numpy as np

from sageserve_graph_store.timestamps import DAY, NO_TIME
from sageserve_kernels.arrays import Bytes, Doubles, Floats, Hashes, Ints, Records
from sageserve_kernels.jit import kernel, read_word

# The own row of one kind. Its keys are `first_key:end_key` of a table of KEY.
OWN_ROW = np.dtype(
    [("start", "i8"), ("value_count", "i8"), ("first_key", "i8"), ("end_key", "i8"), ("reads_calendar", "i8")]
)
KEY = np.dtype([("side", "i8"), ("first_hash", "i8"), ("end_hash", "i8")])


@kernel
def write_own_rows(
    summaries: Doubles,
    own_rows: Ints,
    kinds: Ints,
    values: Floats,
    keys: Hashes,
    text: Bytes,
    record_starts: Ints,
    row_table: Records,
    key_table: Records,
    key_hashes: Hashes,
) -> None:
    """`kinds`, `values`, `keys` and `record_starts` are by row, and `row_table` is by kind."""
    for node, row in enumerate(own_rows):
        if kinds[row] < 0:
            continue
        own = row_table[kinds[row]]
        output = summaries[node, own.start :]
        for index in range(own.value_count):
            output[index] = values[row, index]
        position = own.value_count
        for key in key_table[own.first_key : own.end_key]:
            index = key.first_hash
            while index < key.end_hash and key_hashes[index] != keys[row, key.side]:
                index += 1
            output[position] = index - key.first_hash if keys[row, key.side] else np.nan
            position += 1
        time = int(np.uint64(read_word(text, record_starts[row])).view(np.int64))
        if own.reads_calendar and time != NO_TIME:
            output[position] = time % DAY * 24 / DAY
            output[position + 1] = (time // DAY + 3) % 7  # Monday is 0
