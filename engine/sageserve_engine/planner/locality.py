"""An order of stored nodes in which neighbouring ones read nearly the same history, so that a chunk reads it once."""

import numpy as np

from sageserve_engine.cache import samples
from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.tables import Tables
from sageserve_kernels.arrays import Ints, Records
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import kernel
from sageserve_model_store.schema_binding import SchemaBinding


def compute_locality_keys(tier: GraphTier, binding: SchemaBinding, ids: list[bytes]) -> Ints:
    """Return (2, len(ids)) keys for `np.lexsort`. The caller holds the tier's lock. An uncached node has zeros."""
    packed = Ids.from_list(ids)
    kinds = binding.kinds[np.fromiter(map(binding.schema.get_kind, ids), np.int64, len(ids))]
    return _find_largest_anchors(tier.tables, binding.sides[-1], tier.find(packed, packed.compute_hashes()), kinds)


@kernel
def _find_largest_anchors(tables: Tables, sides: Records, slots: Ints, kinds: Ints) -> Ints:
    """Of the nodes that each node's keys name, find the one with the most members. `sides` is by [kind, side].

    Return (2, node_count): the score of the edge to it, which is in order of time, and its slot.
    """
    keys = np.zeros((2, len(slots)), np.int64)
    for index, slot in enumerate(slots):
        max_length = 0
        for side in sides[kinds[index], : sides.shape[1] * (slot > 0 and kinds[index] >= 0)]:
            adjacency = side.adjacency_index
            is_own_key = side.fanout > 0 and side.is_key and side.number % 2 == 1
            if is_own_key and samples.get_usable_length(tables, slot, adjacency, 1):
                anchor = samples.get_member(tables, slot, adjacency, 0)
                for anchor_side in sides[side.neighbor]:
                    length = tables.samples[anchor, anchor_side.adjacency_index].length
                    if anchor_side.number == side.number - 1 and length > max_length:
                        max_length = length
                        keys[0, index], keys[1, index] = samples.get_score(tables, slot, adjacency, 0), anchor
    return keys
