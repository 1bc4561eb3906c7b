"""The inputs of the first layer. They are copied out of the graph tier, so that no product runs under its lock."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.nodes import gather_hashes
from sageserve_engine.cache.state_tier import PARTIAL_SUMS, States, find_row
from sageserve_engine.cache.tables import PREFETCH_DISTANCE, Tables, record_use
from sageserve_engine.model_runner import Averages, ModelRunner, group_by_kind
from sageserve_engine.planner import validity
from sageserve_engine.planner.insertion import add_messages, store_partial_sums
from sageserve_engine.planner.misses import MISSING_RECORD, add_miss
from sageserve_engine.planner.overlay import Overlay, find_input_row
from sageserve_engine.planner.validity import CACHE_WRITE
from sageserve_engine.segment_reduce import Rows
from sageserve_kernels.arrays import Flags, Floats, Hashes, Ints, Records, select_runs
from sageserve_kernels.jit import allocating_helper, inlined, kernel, prefetch
from sageserve_kernels.packed_arguments import PackedArguments
from sageserve_kernels.pair_table import create_pair_table, find_pair, pack_pair
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_model_store.layers.summaries import Samples

type FoundEncodings = tuple[Ints, Ints, Hashes, Records]  # the result of `find_encodings`


class Leaves(NamedTuple):
    """The members from which the states at level 1 are computed."""

    samples: Samples
    nodes: Ints
    references: Ints  # to their raw values: a row of the graph tier, or ~i for the request's row i

    def take(self, states: Ints) -> Leaves:
        offsets, members = select_runs(self.samples.offsets, states)
        samples = self.samples.take_members(self.samples.kinds[states], offsets, members)
        return Leaves(samples, self.nodes[members], self.references[members])


class FirstLayer:
    """Created under the graph tier's lock, and run after it is released."""

    def __init__(
        self,
        runner: ModelRunner,
        tier: GraphTier,
        levels: tuple[States, ...],
        leaves: Leaves,
        insertions: Ints,
        request_inputs: NodeInputs,
        found: FoundEncodings | None,
    ) -> None:
        """`insertions` are as in `Work`, and `found` is from `find_leaf_encodings`."""
        self._runner = runner
        self._levels = levels
        self._states = states = levels[0]
        self._count = len(leaves.samples.kinds)
        self._insertions = insertions
        self._parts: list[tuple[Ints | None, Samples, Encodings | Averages]] = []
        if found:
            self._parts.append((None, leaves.samples, Encodings(runner, tier, states, found, request_inputs, True)))
            return
        # Which states are computed from rows that are cached at level 0.
        if states.counters[0]["capacity"]:
            uses_cache = has_encodings(tier.tables, states, leaves.samples.offsets, leaves.nodes, leaves.references)
        else:
            uses_cache = np.zeros(self._count, np.bool_)
        cached_count = np.count_nonzero(uses_cache)
        for cached, count in (True, cached_count), (False, self._count - cached_count):
            if not count:
                continue
            indices = np.flatnonzero(uses_cache == cached) if count < self._count else None
            samples, nodes, references = leaves if indices is None else leaves.take(indices)
            if cached or not runner.scales_after_mean:
                found = find_encodings(tier.tables, states, nodes, references, request_inputs.hashes, cached)
                self._parts.append((indices, samples, Encodings(runner, tier, states, found, request_inputs, cached)))
            else:  # which needs one product for a state, and none for its members
                raw = Rows(tier.tables.features, request_inputs.values)
                self._parts.append((indices, samples, runner.average_features(raw, samples.offsets, references)))

    def run(self, sequence: int) -> Floats:
        """Return the states at level 1."""
        if len(self._parts) == 1:
            return self._run_part(*self._parts[0][1:], sequence)
        results = [self._run_part(samples, inputs, sequence) for _, samples, inputs in self._parts]
        merged = np.empty((self._count, results[0].shape[1]), np.float32)
        for (indices, _, _), result in zip(self._parts, results):
            merged[indices] = result
        return merged

    def store_partial_sums(self, cache_writes: Records) -> None:
        """After `run`, and after the states of `cache_writes` have been stored."""
        if not self._levels[PARTIAL_SUMS].counters[0]["capacity"]:
            return
        _, samples, encodings = self._parts[0]
        assert isinstance(encodings, Encodings)
        for kind, indices in group_by_kind(samples.kinds[cache_writes["index"]]):
            if kind in self._runner.insertion_sides:
                nodes = cache_writes["index"][indices]
                partials = self._runner.compute_partial_sums(kind, self._below, samples, nodes, encodings.references)
                store_partial_sums(self._levels[1], self._levels[PARTIAL_SUMS], cache_writes[indices], *partials)

    def _run_part(self, samples: Samples, inputs: Encodings | Averages, sequence: int) -> Floats:
        runner = self._runner
        if isinstance(inputs, Averages):
            return runner.project_averages(inputs)
        self._below = below = Rows(self._states.values, inputs.compute(sequence))
        results = runner.compute_level(1, below, samples, inputs.references, inputs.cached)
        if not self._insertions.size:
            return results
        rows, _, kinds = self._insertions
        references = inputs.references[-len(rows) :]
        merged = np.empty((len(results) + len(rows), results.shape[1]), np.float32)
        merged[: len(results)], inserted = results, merged[len(results) :]
        span = slice(0, 0)
        while span.stop < len(kinds):
            kind = kinds.item(span.stop)
            span = slice(span.stop, bisect_right(kinds, kind))
            # NumPy skips the assignment if the layer's steps have worked in place.
            inserted[span] = self._insert_members(kind, rows[span], references[span], inserted[span])
        return merged

    def _insert_members(self, kind: int, rows: Ints, references: Ints, buffer: Floats) -> Floats:
        """Return the states of one kind in `rows`, each with the new member that its reference names."""
        partial_sums = self._levels[PARTIAL_SUMS].values
        shape = len(rows), partial_sums.shape[1]
        sums = buffer if buffer.shape == shape else np.empty(shape, np.float32)
        messages = self._runner.project_new_members(kind, self._below.scratch, references)
        add_messages(self._levels[1].records, partial_sums, rows, *messages, sums)
        return self._runner.activate_first_layer(kind, sums)


class Encodings:
    """Some nodes' rows at level 0. With `cached`, they are looked up in the state tier, and stored there."""

    def __init__(
        self,
        runner: ModelRunner,
        tier: GraphTier,
        states: States,
        found: FoundEncodings,
        request_inputs: NodeInputs,
        cached: bool,
    ) -> None:
        self._runner = runner
        self._tables = tier.tables
        self._states = states
        self.cached = cached
        self.references, missing, hashes, self._cache_writes = found
        self._missing = tier.copy_inputs(missing, request_inputs, hashes)

    def compute(self, sequence: int) -> Floats:
        """Encode the distinct nodes that the state tier lacks. `sequence` is the graph tier's at creation."""
        encoded = self._runner.encode(self._missing, self.cached)
        if len(self._cache_writes):
            validity.store_states(self._tables, self._states, self._cache_writes, encoded, sequence)
        return encoded


def compile_rare_kernels(tier: GraphTier, states: States) -> None:
    """Run, on empty inputs, the kernels that only some models and some cache sizes reach."""
    empty = np.empty(0, np.int64)
    has_encodings(tier.tables, states, np.zeros(1, np.int64), empty, empty)
    *_, cache_writes = find_encodings(tier.tables, states, empty, empty, np.empty(0, np.uint64), True)
    tier.copy_inputs(empty, tier.create_empty_inputs())
    validity.store_states(tier.tables, states, cache_writes, states.values[:0], 0)


@kernel
def find_all_inputs(resolution: PackedArguments, has_records: bool, scopes: Ints, offsets: Ints, inputs: Ints) -> Ints:
    """As `find_inputs`, for every visit of a level."""
    tables, misses, overlay, _, _ = resolution.values
    return find_inputs(tables, overlay, misses, has_records, scopes, np.arange(len(scopes)), offsets, inputs)


@allocating_helper
def find_inputs(
    tables: Tables,
    overlay: Overlay,
    misses: Records,
    has_records: bool,
    scopes: Ints,
    visits: Ints,
    offsets: Ints,
    inputs: Ints,
) -> Ints:
    """Return `Leaves.references` for the nodes in `inputs`, of which `visits[i]` has `offsets[i]:offsets[i + 1]`."""
    references = np.empty(len(inputs), np.int64)
    for result, visit in enumerate(visits):
        scope = scopes[visit]
        for index in range(offsets[result], offsets[result + 1]):
            prefetch(tables.nodes, inputs[min(index + PREFETCH_DISTANCE, len(inputs) - 1)])
            if has_records:
                prefetch(
                    tables.samples,
                    (inputs[min(index + PREFETCH_DISTANCE, len(inputs) - 1)] + 1) * tables.samples.shape[1] - 1,
                )
            references[index] = find_input(tables, overlay, misses, has_records, scope, inputs[index])
    return references


@inlined
def find_input(tables: Tables, overlay: Overlay, misses: Records, has_records: bool, scope: int, node: int) -> int:
    """Return the reference to one node's raw values, and add a miss if they are not cached."""
    if node >= len(tables.nodes) or overlay.views[scope].replaces_inputs:
        request_row = find_input_row(overlay, scope, node)
        if request_row >= 0:
            return ~request_row
    record_use(tables, node)
    row = int(tables.nodes[node].feature_row)
    if not row or (has_records and not tables.samples[node, tables.samples.shape[1] - 1].length):
        add_miss(misses, MISSING_RECORD, node, 0)
    return row


@kernel
def has_encodings(tables: Tables, states: States, offsets: Ints, nodes: Ints, raw_references: Ints) -> Flags:
    """Return, for each run in `offsets`, whether its stored nodes all have rows at level 0, or could get them."""
    have = np.ones(len(offsets) - 1, np.bool_)
    if states.counters[0].filled < states.counters[0].capacity:
        return have
    for state in range(len(have)):
        for index in range(offsets[state], offsets[state + 1]):
            node = nodes[index]
            if raw_references[index] > 0 and not find_row(states, node, tables.nodes[node].slot_generation):
                have[state] = False
                break
    return have


@allocating_helper
def find_leaf_encodings(
    tables: Tables, states: States, leaves: tuple[Ints, Ints, Ints], request_hashes: Hashes, cached: bool
) -> FoundEncodings:
    """`leaves` are the members at level 1, their raw references, and `Work.insertions`, whose new nodes come last."""
    members, raw_references, insertions = leaves
    count = len(members) + insertions.shape[1]
    nodes, references = np.zeros(count, np.int64), np.empty(count, np.int64)
    for index, member in enumerate(members):
        nodes[index], references[index] = member, raw_references[index]
    for index in range(insertions.shape[1]):
        references[len(members) + index] = insertions[1, index]
    return find_encodings(tables, states, nodes, references, request_hashes, cached)


@kernel
def find_encodings(
    tables: Tables, states: States, nodes: Ints, raw_references: Ints, request_hashes: Hashes, cached: bool
) -> FoundEncodings:
    """Return each node's reference to its encoding, and the distinct misses' references, hashes and cache writes."""
    count, slot_count = len(nodes), len(tables.nodes)
    references = np.zeros(count, np.int64)
    missing_count = count
    for index in range(count if cached else 0):
        prefetch(states.row_of, nodes[min(index + 2 * PREFETCH_DISTANCE, count - 1)])
        near = nodes[min(index + PREFETCH_DISTANCE, count - 1)]
        if near < slot_count:
            prefetch(states.records, np.int64(states.row_of[near]))
        if raw_references[index] > 0:
            references[index] = validity.find_current_encoding(tables, states, nodes[index])
            missing_count -= references[index] > 0

    missing = np.empty(missing_count, np.int64)
    cache_writes = np.empty(missing_count, CACHE_WRITE)
    listed = create_pair_table(missing_count)
    result_indices = np.empty(len(listed), np.int32)
    result_count = write_count = 0
    for index, raw in enumerate(raw_references):
        if references[index]:
            continue
        from_request = int(raw < 0)
        row = max(raw, ~raw)
        entry = find_pair(listed, from_request, row)
        if not listed[entry]:
            listed[entry] = pack_pair(from_request, row)
            result_indices[entry] = result_count
            missing[result_count] = raw
            if cached and not from_request:
                node = nodes[index]
                validity.record_cache_write(
                    cache_writes[write_count], tables, result_count, node, tables.nodes[node].features_changed, 0
                )
                write_count += 1
            result_count += 1
        references[index] = ~result_indices[entry]
    missing = missing[:result_count]
    return references, missing, gather_hashes(tables, missing, request_hashes), cache_writes[:write_count]
