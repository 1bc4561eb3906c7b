"""Records in the graph tier. Their length varies, so each is a block in the arena, as a sample is.

A node with a record also has a feature row of one value, which carries its stamp and its place in the eviction order.
"""

import numpy as np

from sageserve_engine.cache import arena
from sageserve_engine.cache.tables import PREFETCH_DISTANCE, Tables
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Ints, Records
from sageserve_kernels.jit import inlined, kernel, prefetch, read_word

UNREAD = NO_TIME - 1  # in place of the time of a record that is not cached
_WORDS_PER_CACHE_LINE = 16


@kernel
def put(tables: Tables, slots: Ints, text: Bytes, starts: Ints, ends: Ints) -> None:
    record_index = tables.samples.shape[1] - 1
    for index, slot in enumerate(slots):
        length = ends[index] - starts[index]
        if slot > 0 and arena.reserve(tables, slot, record_index, length // 4, 0):
            block = tables.samples[slot, record_index]
            block.length = length // 4
            source = text[starts[index] : ends[index]]
            target = tables.arena_bytes[4 * np.int64(block.start) :]
            for byte in range(length):
                target[byte] = source[byte]


@inlined
def get_time(tables: Tables, slot: int) -> int:
    """Return the time of a node's record, in microseconds, or UNREAD."""
    block = tables.samples[slot, tables.samples.shape[1] - 1]
    if not block.length:
        return UNREAD
    return int(np.uint64(read_word(tables.arena_bytes, 4 * int(np.int64(block.start)))).view(np.int64))


@inlined
def _get_record_block(tables: Tables, row: int) -> Records:
    """Return the descriptor of the record behind a feature row. Its length is 0 if the record was evicted."""
    return tables.samples[tables.row_owners[row], tables.samples.shape[1] - 1]


@kernel
def copy(tables: Tables, references: Ints, text: Bytes, starts: Ints, ends: Ints) -> tuple[Bytes, Ints]:
    """Return concatenated records and byte offsets. A reference is a feature row, or ~i for span i of `text`."""
    offsets = np.zeros(len(references) + 1, np.int64)
    block_starts, last = np.zeros(len(references), np.int64), len(references) - 1
    for index, row in enumerate(references):
        prefetch(tables.row_owners, references[min(index + 2 * PREFETCH_DISTANCE, last)])
        owner = tables.row_owners[max(0, references[min(index + PREFETCH_DISTANCE, last)])]
        prefetch(tables.samples, (np.int64(owner) + 1) * tables.samples.shape[1] - 1)
        if row > 0:
            descriptor = _get_record_block(tables, row)
            block_starts[index], offsets[index + 1] = descriptor.start, offsets[index] + 4 * descriptor.length
        else:
            offsets[index + 1] = offsets[index] + ends[~row] - starts[~row]
    copied = np.empty(offsets[-1], np.uint8)
    for index, row in enumerate(references):
        ahead = block_starts[min(index + PREFETCH_DISTANCE, last)]
        prefetch(tables.arena, ahead)
        prefetch(tables.arena, ahead + _WORDS_PER_CACHE_LINE)
        target = copied[offsets[index] : offsets[index + 1]]
        if row > 0:
            block = tables.arena_bytes[4 * block_starts[index] :]
            for byte in range(len(target)):
                target[byte] = block[byte]
        else:
            request_record = text[starts[~row] :]
            for byte in range(len(target)):
                target[byte] = request_record[byte]
    return copied, offsets
