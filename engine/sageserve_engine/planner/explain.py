"""The sampled neighbourhood behind a vector."""

from collections.abc import Iterator
from itertools import chain, compress

import numpy as np

from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.planner.chunk import Chunk
from sageserve_engine.planner.plan import Plan
from sageserve_engine.planner.windows import GatheredWindows
from sageserve_engine.request import SampledNeighbors, Tree, TreeLevel
from sageserve_kernels.arrays import select_runs
from sageserve_kernels.ids import Ids
from sageserve_model_store.spec import KindSpec


class Explanation:
    """The whole trees of one plan. They stay arrays until a target's samples are requested, which saves memory."""

    def __init__(
        self, tier: GraphTier, chunk: Chunk, plan: Plan, kinds: tuple[KindSpec, ...], history: GatheredWindows | None
    ) -> None:
        self._history = history
        self._stages = plan.stages
        self._numbers = np.unique(np.concatenate([stage.members for stage in plan.stages]))
        self._ids = Ids.from_list(chunk.get_ids(tier, self._numbers))
        self._leaves = plan.copied_leaves
        self._kinds = kinds

    def iter_samples(self, target: int) -> Iterator[SampledNeighbors]:
        visits = [target]
        for hop, level in enumerate(self._stages, 1):
            children, samples = level.children, level.samples
            runs = [slice(level.offsets[visit], level.offsets[visit + 1]) for visit in visits]
            for visit, run in zip(visits, runs):
                node_id, *neighbor_ids = self._ids.take(self._numbers.searchsorted(level.members[run])).tolist()
                sides = samples.get_sides(visit)
                for index, side in enumerate(self._kinds[samples.kinds[visit]].sides):
                    yield SampledNeighbors(hop, node_id, list(compress(neighbor_ids, sides == index)), side.name)
            visits = list(dict.fromkeys(chain.from_iterable(children[run].tolist() for run in runs)))

    def build_tree(self, target: int) -> Tree:
        """Only if the plan has copied its leaves."""
        assert self._leaves
        levels = []
        visits = np.array([target])
        for level in self._stages:
            samples, below = level.samples, self._leaves.rows if level is self._stages[-1] else level.children
            offsets, members = select_runs(level.offsets, visits)
            own_samples = samples.take_members(samples.kinds[visits], offsets, members)
            visits, inputs = np.unique(below[members], return_inverse=True)
            levels.append(TreeLevel(own_samples, self._numbers.searchsorted(level.members[members]), inputs))
        return Tree(
            levels[::-1],
            self._leaves.inputs.take(visits),
            self._ids,
            self._history and self._history.take(target),
        )
