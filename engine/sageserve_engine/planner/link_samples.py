"""The links that a recommender's second stage reads, from the graph tier and the overlay."""

from typing import Any, NamedTuple

import numpy as np

from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.state_tier import States
from sageserve_engine.planner.expand import expand_level
from sageserve_engine.planner.read_set import SampleReads, get_stored_hashes
from sageserve_engine.planner.resolution import Resolution
from sageserve_kernels.arrays import Records
from sageserve_kernels.jit import kernel
from sageserve_kernels.packed_arguments import PackedArguments
from sageserve_model_store.layers.summaries import Samples

_NO_MEMBER_LIMIT = 2**62  # the fanouts bound each sample


class LinkSamples(NamedTuple):
    """Of a plan's first targets."""

    samples: Samples
    members: np.ndarray  # node numbers
    depends_on_time: bool

    def list_reads(self, tier: GraphTier, target_count: int) -> SampleReads:
        hashes, anchors = get_stored_hashes(tier, self.members), np.zeros((target_count, 1), np.uint64)
        anchors[: len(self.samples.kinds), 0] = hashes[self.samples.offsets[:-1]]
        return SampleReads(anchors, hashes, hashes[:0], self.depends_on_time)


def sample_links(states: States, resolution: Resolution, count: int, sides: Records, half_life: int) -> LinkSamples:
    """Sample the first `count` targets. The result is incomplete if it has added to the miss list."""
    fields, members, depends_on_time = _expand_targets(resolution.packed, states[:], sides, count, half_life)
    return LinkSamples(Samples._make(fields), members, depends_on_time)


@kernel
def _expand_targets(
    resolution: PackedArguments, states: tuple[Any, ...], sides: Records, count: int, half_life: int
) -> tuple[tuple[Any, ...], np.ndarray, bool]:
    """Return the fields of `LinkSamples`, with those of `Samples` as a tuple. No state is read."""
    tables, misses, overlay, (scopes, nodes, kinds), _ = resolution.values
    settings = 0, half_life, _NO_MEMBER_LIMIT, True, True
    level, descriptions, depends_on_time = expand_level(
        tables, States(*states), overlay, misses, sides, scopes[:count], nodes[:count], kinds[:count], settings
    )
    return (kinds[:count], level[3]) + descriptions, level[4], depends_on_time  # noqa: RUF005
