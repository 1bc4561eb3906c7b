"""Preparing an engine: compiling its kernels, and precomputing states level by level, for the most used nodes first."""

from collections.abc import Iterator

import numpy as np

from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.model_cache import ModelCache
from sageserve_engine.planner.chunk import pack_no_reads
from sageserve_engine.planner.first_layer import Encodings, find_encodings
from sageserve_engine.planner.plan import PlanOptions
from sageserve_engine.segment_reduce import Rows, gather
from sageserve_graph_store.batches import NodeBatch, NodeDetails
from sageserve_graph_store.mutation import create_bare_mutation
from sageserve_kernels.arrays import Ints
from sageserve_model_store.encoders.inputs import add_token_vectors, decode_kinds, lookup_tokens, read_inputs
from sageserve_model_store.layers.summaries import SIDE, Samples, build_runs
from sageserve_model_store.schema_binding import bind_columns
from sageserve_model_store.spec import KindSpec

_NODES_PER_PAGE = 512
_MAX_MEMBERS_PER_PAGE = 500_000


def warm_states(cache: ModelCache) -> Iterator[int]:
    """Fill the state tier from the graph tier, and yield the number of nodes in each page."""
    tier = cache.graph.tier
    with tier.locks.lock_shared():
        resets = tier.counters["resets"]
        slots = tier.list_slots_by_use()
    for level in cache.cached_levels:
        # In order of slot, which makes most memory reads sequential.
        chosen = np.sort(slots[: cache.states.get_capacity(level)])
        for start in range(0, len(chosen), _NODES_PER_PAGE):
            page = chosen[start : start + _NODES_PER_PAGE]
            if not _warm_page(cache, level, page, resets):
                return
            yield len(page)


def _warm_page(cache: ModelCache, level: int, slots: Ints, resets: int) -> bool:
    """Skip a page that needs the store. Return False if the tier has been reset, which invalidates `slots`."""
    tier = cache.graph.tier
    with cache.states.lock, np.errstate(all="ignore"):
        with tier.locks.lock_shared():
            head = cache.graph.sync.get_usable_head()
            if head is None or head.graph_uid != cache.header.uid or tier.counters["resets"] != resets:
                return False
            slots = slots[tier.tables.nodes["exists"][slots] & (tier.list_feature_rows(slots) > 0)]
            graph_kinds = _read_kinds(cache, slots)
            kinds = cache.runner.binding.kinds[graph_kinds]
            # An event is answered as of its own time, when it has none of the states that it has now.
            is_used = (kinds >= 0) & ~(cache.runner.binding.kind_times[1][kinds] & (level > 0))
            if level == 0:
                encodings = _prepare_encodings(cache, slots[is_used])
            else:
                plan, features = cache.create_plan(head, level), tier.tables.features[:0]
                mutation = create_bare_mutation(tier.copy_ids(slots[is_used]), graph_kinds[is_used], features)
                plan.build(mutation, pack_no_reads(), PlanOptions(_MAX_MEMBERS_PER_PAGE))
                if not plan.is_complete:
                    return True
                plan.copy_inputs()
        if level == 0:
            encodings.compute(head.sequence)
        else:
            plan.run()
    return True


def _read_kinds(cache: ModelCache, slots: Ints) -> Ints:
    if len(cache.header.schema.kinds) == 1:
        return np.zeros(len(slots), np.int64)
    tier = cache.graph.tier
    records = tier.copy_inputs(tier.list_feature_rows(slots), tier.create_empty_inputs()).values
    return decode_kinds(records)


def _prepare_encodings(cache: ModelCache, slots: Ints) -> Encodings:
    tier = cache.graph.tier
    states, no_inputs = cache.states.levels[0], tier.create_empty_inputs()
    found = find_encodings(tier.tables, states, slots, tier.list_feature_rows(slots), no_inputs.hashes, True)
    return Encodings(cache.runner, tier, states, found, no_inputs, True)


def compile_layer_kernels(tier: GraphTier) -> None:
    """Run, on empty inputs, the kernels that encode and reduce rows. Their types do not depend on the model."""
    indices, floats, rows = np.empty(0, np.int64), np.empty(0, np.float32), np.empty((0, 0), np.float32)
    gather(Rows(rows, rows), indices)
    if tier.stores_records:
        kind = tier.codec.schema.kinds[0]
        binding = bind_columns(KindSpec(kind.name, ()), kind, floats, floats, counted_time=False, folds_text=True)
        _, tokens = read_inputs(binding, no_inputs := tier.copy_inputs(indices, tier.create_empty_inputs()))
        decode_kinds(no_inputs.values)
        add_token_vectors(rows, lookup_tokens(tokens, np.empty(0, np.uint64)), rows)
        samples = Samples(indices, indices, np.empty(0, np.int16), np.empty(0), floats)
        build_runs(samples, indices, np.empty(0, SIDE), 0, 0, 1.0, 1.0)


def create_warmup_nodes(cache: ModelCache) -> NodeBatch:
    """Return two new nodes with no ids and no neighbours, of a kind that the model has."""
    header = cache.header
    kind = header.schema.kinds[int(cache.runner.binding.kinds.argmax())]
    nodes = NodeBatch.from_lists([kind.prefix.encode()] * 2, np.zeros((2, header.feature_width), np.float32))
    return nodes if header.feature_width else nodes._replace(details=[NodeDetails({"": None})] * 2)
