"""From target nodes to their states, using only the cache.

Because samples are stable, a stored node's state at a level is a function of the graph, and is cached. A plan walks
the targets' sampled trees down to states that are known to be current, validates the rest by when their inputs last
changed, and computes only those that are stale or that the overlay changes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.state_tier import StateTier
from sageserve_engine.model_runner import ModelRunner
from sageserve_engine.planner import validity
from sageserve_engine.planner.first_layer import FirstLayer, Leaves, find_all_inputs
from sageserve_engine.planner.plan_chunk import plan_chunk
from sageserve_engine.planner.resolution import Resolution
from sageserve_engine.planner.schedule import Work
from sageserve_engine.segment_reduce import Rows, gather
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.mutation import Mutation
from sageserve_graph_store.resolver.resolve import create_resolver_settings
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Floats, Ints, Records
from sageserve_kernels.packed_arguments import PackedArguments
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_model_store.layers.summaries import Samples

_NO_DESCRIPTIONS = np.empty(0, np.int16), np.empty(0), np.empty(0, np.float32)  # the last fields of `Samples`


class Stage(NamedTuple):
    """The visits at one level, with their fields of `Level` and of `Samples`."""

    scopes: Ints
    nodes: Ints
    cutoffs: Ints
    members: np.ndarray
    children: Ints  # for each member, its visit in the next stage; empty at level 1
    kinds: Ints
    offsets: Ints
    sides: np.ndarray
    edge_values: np.ndarray
    weights: Floats

    @property
    def samples(self) -> Samples:
        return Samples(self.kinds, self.offsets, self.sides, self.edge_values, self.weights)


class CopiedLeaves(NamedTuple):
    inputs: NodeInputs
    rows: Ints  # for each member at level 1


class PlanOptions(NamedTuple):
    max_members: int
    whole_trees: bool = False  # whether even visits that are known to be current are expanded
    keeps_stages: bool = False
    keeps_resolution: bool = False
    first_row: int = 0  # the mutation's rows from here on are the targets
    as_of: int = NO_TIME


class Plan:
    """Its user holds the state tier's lock throughout, and the graph tier's until `run`."""

    stages: Sequence[Stage] = ()  # from the top down, as far as there are visits; only if they are kept or needed
    resolution: Resolution | None = None  # if it is kept, the graph has records, or anything is unknown or missing
    copied_leaves: CopiedLeaves | None = None
    _first_layer: FirstLayer | None = None

    def __init__(
        self,
        tier: GraphTier,
        states: StateTier,
        runner: ModelRunner,
        tables: PackedArguments,
        head: Head,
        top_level: int,
    ) -> None:
        """`tables` is the first argument of `plan_chunk`."""
        self._tier = tier
        self._tables = tier.tables
        self._packed_tables = tables
        self._states = states.levels
        self._runner = runner
        self.top_level = top_level
        self._head = head
        self._has_single_sample = runner.model.spec.has_single_sample

    @property
    def has_keep(self) -> bool:
        return self._runner.model.spec.keep > 0

    def build(self, mutation: Mutation, fetched: PackedArguments, options: PlanOptions) -> None:
        tier, ids, features = self._tier, mutation.ids, mutation.features
        max_members, whole_trees, keeps_stages, keeps_resolution, first_row, as_of = options
        has_records, head = tier.stores_records, self._head
        resolutions, input_hashes, self.is_stored, self._encodings, plan = plan_chunk(
            *(self._packed_tables, (ids.buffer, ids.starts, ids.ends), mutation[1:6], fetched),
            create_resolver_settings(self._runner.binding.schema, head, as_of),
            (first_row, head.node_count, -1 if has_records else len(features), self.top_level, max_members),
            (whole_trees, keeps_stages or not self._has_single_sample, keeps_resolution or has_records),
        )
        stages, work, self._references, counts, (self.is_complete, self.is_too_large, self.depends_on_time) = plan
        if resolutions:
            self.resolution = Resolution(resolutions[0], mutation, input_hashes, has_records)
            self._request_inputs = self.resolution.request_inputs
        else:
            self._request_inputs = NodeInputs(features, input_hashes)
        # The last is the number of states that the cache cannot supply.
        self.visit_count, self.member_count, self.computed_count = counts
        self._work = list(map(Work._make, work))
        if stages:
            self.stages = list(map(Stage._make, stages))

    def copy_inputs(self) -> None:
        """Copy what the first layer reads from the graph tier, so that `run` needs none of it."""
        lowest = self._work[-1]
        if len(self._references) or lowest.insertions.size:
            leaves = Leaves(self._select_samples(-1), lowest.inputs, self._references)
            found = self._encodings[0] if self._encodings else None
            self._first_layer = FirstLayer(
                self._runner, self._tier, self._states, leaves, lowest.insertions, self._request_inputs, found
            )

    def run(self) -> Floats:
        """Return the targets' states."""
        below, sequence = None, self._head.sequence
        for index in range(len(self._work) - 1, -1, -1):
            number, work = self.top_level - index, self._work[index]
            states = self._states[number]
            if below is None:
                results = self._first_layer.run(sequence) if self._first_layer else states.values[:0]
            elif len(work.visits):
                results = self._runner.compute_level(number, below, self._select_samples(index), work.inputs)
            else:
                results = states.values[:0]
            if len(work.cache_writes):
                validity.store_states(self._tables, states, work.cache_writes, results, sequence)
                if below is None and self._first_layer:
                    self._first_layer.store_partial_sums(work.cache_writes)
            below = Rows(states.values, results)
        assert below
        every_target_was_computed = len(below.scratch) == len(work.references)
        return below.scratch if every_target_was_computed else gather(below, work.references)

    def copy_leaves(self, misses: Records) -> None:
        """Copy the raw values of whole trees, whether or not any state needs them, unless that adds to `misses`."""
        assert self.resolution
        stage, has_records = self.stages[-1], self._tier.stores_records
        members = stage.members.astype(np.int64)
        references = find_all_inputs(self.resolution.packed, has_records, stage.scopes, stage.offsets, members)
        if not misses[0]["node"]:
            references, rows = np.unique(references, return_inverse=True)
            self.copied_leaves = CopiedLeaves(self._tier.copy_inputs(references, self._request_inputs), rows)

    def _select_samples(self, index: int) -> Samples:
        """Return the samples of the visits whose states are computed."""
        work = self._work[index]
        if self._has_single_sample:
            return Samples(np.zeros(len(work.visits), np.int64), work.offsets, *_NO_DESCRIPTIONS)
        stage = self.stages[index]
        return stage.samples.take(work.visits) if len(work.visits) < len(stage.kinds) else stage.samples
