"""The arrays of the graph tier, as kernels see them.

Every cached node has a slot, and one with its features has a row. Slot 0 and row 0 mean "none".
Ids and samples have any length, and live in the arena.

A field that ends in `changed`, `edited` or `change` is a stamp: a sequence number of the log, at or after the last
time that something changed. Reading or evicting a node is no change. planner/validity.py is what reads stamps.
"""

from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Bytes, Floats, Records, create_padded_dtype
from sageserve_kernels.jit import inlined

# One cache line, which has all that finding a node and validating its states read from the graph tier.
NODE = create_padded_dtype(
    64,
    [
        ("hash", "u8"),  # of its id
        ("slot_generation", "i8"),  # the clock when it got the slot, or VACANT
        ("features_changed", "i8"),
        ("edited", "i8"),  # any of its edges
        ("id_prefix", "u8"),  # its id's first bytes, so that a short id is compared without a read from the arena
        ("id_start", "u4"),  # in the arena; in a vacant slot, the next vacant one
        ("id_length", "i4"),
        ("feature_row", "i4"),
        ("touched", "u2"),  # the tick at which it was last used
        ("uses", "u1"),  # a decaying use count
        ("exists", "?"),  # the tier also remembers that an id is not in the graph
    ],
)
# The first neighbours of a node in one relation, in priority order.
SAMPLE = create_padded_dtype(
    32,
    [
        ("changed", "i8"),  # the part that is held
        ("written", "i8"),  # the clock when all its members were last known to be cached
        ("start", "u4"),  # in the arena: the members' slots, their scores if it is `scored`, and perhaps more
        ("length", "i4"),
        ("complete", "?"),  # whether it holds every neighbour
        ("scored", "?"),
        ("weights_offset", "u1"),  # the words for each member that precede the weights, or 0 if none are stored
    ],
)
COUNTERS = np.dtype(
    [
        ("sequence", "i8"),  # the version of the graph that the tier holds
        ("last_node_change", "i8"),  # of any node's features, or a removal; a new node is not one
        ("last_removal_change", "i8"),
        ("clock", "i8"),  # counts allocations and evictions of slots
        ("last_eviction", "i8"),  # by the clock
        ("tick", "i8"),  # counts reads from the store
        ("uses_counted", "i8"),
        ("resets", "i8"),
        ("existing", "i8"),  # the number of slots whose nodes exist
        ("sample_depth", "i8"),  # the most members that any model needs of a sample, with some to spare
        ("preloaded_depth", "i8"),
        ("bucket_bits", "i8"),
        ("bucket_multiplier", "u8"),  # secret, so that ids cannot be crafted to collide
        ("limit_bytes", "i8"),
        ("expected_bytes", "i8"),  # what the whole graph was expected to take
        ("spare_bytes", "i8"),  # the part of the limit that is not yet granted to any resource
        ("arena_end", "i8"),
        ("arena_live", "i8"),  # words in blocks that are in use
        ("gap_start", "i8"),
        ("gap_end", "i8"),
    ]
)
# Slots, feature rows and the arena's words each grow until the budget is used, and then evict within that resource.
SLOTS, ROWS, WORDS = range(3)
RESOURCE = np.dtype(
    [
        ("count", "i8"),  # the high-water mark
        ("granted", "i8"),  # reserved from the budget
        ("max_count", "i8"),  # how many were reserved
        ("unit_bytes", "i8"),
        ("first_vacant", "i8"),
        ("cursor", "i8"),  # where eviction looks next
        ("exhausted_at", "i8"),  # the last tick at which nothing could be evicted
    ]
)
VACANT = 2**62
PREFETCH_DISTANCE = 12  # the number of iterations by which a loop prefetches ahead
TICKS = 2**16 - 1
_MAX_USES = 255
_USES_PER_DECAY = 16  # for each slot


class Tables(NamedTuple):
    counters: Records  # one record
    resources: Records
    buckets: np.ndarray  # slots by the hash of their ids, with linear probing
    nodes: Records
    samples: Records  # [slot, adjacency index]; with records, each slot's last entry describes its record
    arena: np.ndarray  # int32 words
    arena_bytes: Bytes  # the same memory
    features: Floats
    row_owners: np.ndarray  # each row's slot; of a vacant row, minus the next vacant one


@inlined
def record_use(tables: Tables, slot: int) -> None:
    """Record a use. Readers in several processes may race here, which affects only eviction."""
    node = tables.nodes[slot]
    node.touched = tables.counters[0].tick
    node.uses = min(node.uses + 1, _MAX_USES)


@inlined
def count_uses(tables: Tables, count: int) -> None:
    """Record `count` uses, and periodically halve every node's use count, so that it decays."""
    counters, slot_count = tables.counters[0], tables.resources[SLOTS].count
    counters.uses_counted += count
    if counters.uses_counted > _USES_PER_DECAY * slot_count:
        counters.uses_counted = 0
        for slot in range(slot_count + 1):
            tables.nodes[slot].uses >>= 1


@inlined
def grow(tables: Tables, resource_type: int, amount: int) -> bool:
    """Adds to a resource's count, if the limit allows."""
    counters = tables.counters[0]
    resource = tables.resources[resource_type]
    beyond_grant = max(0, resource.count + amount - resource.granted)
    if beyond_grant * resource.unit_bytes > counters.spare_bytes or resource.count + amount > resource.max_count:
        return False
    counters.spare_bytes -= beyond_grant * resource.unit_bytes
    resource.granted += beyond_grant
    resource.count += amount
    return True
