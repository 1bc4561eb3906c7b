"""One model's part of the cache: its runner, bound to the graph's schema, and its state tier."""

from sageserve.limits import Limits
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.cache.samples import SPARE_MEMBERS, SPARE_TIMED_MEMBERS
from sageserve_engine.cache.state_tier import PARTIAL_SUMS, StateTier
from sageserve_engine.cache.tables import Tables
from sageserve_engine.model_runner import ModelRunner
from sageserve_engine.planner.misses import create_miss_list
from sageserve_engine.planner.plan import Plan
from sageserve_engine.planner.plan_chunk import BindingTables
from sageserve_engine.planner.windows import WindowGatherer
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.resolver.workspace import get_schema_tables
from sageserve_kernels.packed_arguments import pack_arguments
from sageserve_model_store.aggregates.encoder import SummaryEncoder
from sageserve_model_store.aggregates.windows import WINDOW_LENGTH
from sageserve_model_store.model import Model
from sageserve_model_store.ranking.activity import MAX_USER_LINKS, ActivityReader

# A tuple's length is part of its Numba type. Padding it lets models of up to three layers share one compiled planner.
_MIN_PACKED_LEVELS = 5


class ModelCache:
    def __init__(self, graph: GraphCache, model: Model, limits: Limits, caches_outputs: bool) -> None:
        self.graph = graph
        self.model = model
        self.header = graph.header
        # One above the limit, so that a node which exceeds it is detected.
        max_fanout = limits.max_neighbors + 1
        self.runner = runner = ModelRunner(model, self.header.schema, max_fanout)
        self.summary_encoder = SummaryEncoder(model, runner.binding)
        self.window_gatherer = WindowGatherer(runner.binding)
        self.activity_reader = ActivityReader(model.spec.ranker, runner.binding) if model.spec.ranker else None
        self.samples_all_neighbors = None in model.spec.fanouts
        self.misses = create_miss_list()  # the state tier's lock guards it
        self._packed_for: Tables | None = None
        depth = max(WINDOW_LENGTH * bool(model.spec.windows), *(fanout or max_fanout for fanout in model.spec.fanouts))
        depth = max(depth, MAX_USER_LINKS * bool(model.spec.ranker))
        graph.require_depth(depth + (SPARE_TIMED_MEMBERS if self.header.schema.timed else SPARE_MEMBERS))
        # A hidden state saves the most work. If the first layer has a product for each member, so does level 0.
        essential = list(range(1 if runner.mean_first else 0, runner.depth))
        optional = [runner.depth] if caches_outputs else []
        if runner.mean_first and runner.should_cache_inputs(serving=caches_outputs):
            optional.append(0)
        self.cached_levels = sorted(essential + optional)
        if 0 in self.cached_levels and caches_outputs and runner.insertion_sides:
            optional.append(PARTIAL_SUMS % (runner.depth + 2))
        self.states = StateTier(
            [*runner.row_widths, model.spec.layers[0].output_width],
            essential,
            optional,
            graph.tier.slot_capacity,
            graph.budget_bytes,
            graph.state_memory,
        )

    def create_plan(self, head: Head, level: int | None = None) -> Plan:
        """Return an empty plan for states at `level`, by default the top one. The caller holds both tiers' locks."""
        tier = self.graph.tier
        if self._packed_for is not tier.tables:
            levels = self.states.levels
            levels += (levels[PARTIAL_SUMS],) * (_MIN_PACKED_LEVELS - len(levels))
            self._packed = pack_arguments((tier.tables, levels, self.misses, self._build_binding_tables()))
            self._packed_for = tier.tables
        return Plan(tier, self.states, self.runner, self._packed, head, level or self.runner.depth)

    def _build_binding_tables(self) -> BindingTables:
        binding, schema, spec = self.runner.binding, self.header.schema, self.model.spec
        schema_kinds, relations = get_schema_tables(schema)
        return BindingTables(
            schema_kinds=schema_kinds,
            relations=relations,
            kinds=binding.kinds,
            source_sides=binding.source_sides,
            side_is_used=binding.side_is_used,
            sides=binding.sides,
            kind_times=binding.kind_times,
            half_life=schema.half_life,
            keep=spec.keep,
            is_timed=schema.timed,
            has_records=not schema.is_dense,
            describes_members=not spec.has_single_sample,
            always_encodes=not self.runner.mean_first,
        )
