"""Running a model with NumPy, one level at a time, on rows in the form in which the cache holds them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite.binding import get_host_cpu_features

from sageserve_engine.request import TreeLevel
from sageserve_engine.segment_reduce import NO_VALUES, GatheredNeighbors, Rows, gather
from sageserve_graph_store.records import HEAD
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Floats, Ints, select_runs, sort_unique
from sageserve_kernels.ids import Ids
from sageserve_model_store.encoders.encoder import Encoder
from sageserve_model_store.encoders.inputs import NodeInputs, add_token_vectors, decode_kinds
from sageserve_model_store.layer import Layer
from sageserve_model_store.layers.ops import NUMPY, ReducedNeighbors
from sageserve_model_store.layers.summaries import OWN, Samples, build_runs
from sageserve_model_store.model import Model, create_layer
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_model_store.spec import TOKENS

# Caching projected features saves a state's products, and is faster unless it makes rows this many times as long to
# read. A server recomputes states often, and without AVX-512 their products take twice as long.
_MAX_PROJECTION_RATIO = 2
_MAX_SERVING_PROJECTION_RATIO = _MAX_PROJECTION_RATIO if get_host_cpu_features().get("avx512f") else 3


class _RowFormat:
    """The layout of all that a layer reads of one node: its own part and then its message, unless they are the same."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        probe = np.zeros((1, layer.spec.input_width + layer.spec.carried_width), np.float32)
        own, message = layer.compute_own(probe), layer.compute_message(probe)
        self._message_is_in_own = own is not None and np.shares_memory(own, message)
        start = 0 if own is None or self._message_is_in_own else own.shape[1]
        self.own = None if own is None else slice(0, own.shape[1])
        self.message = slice(start, start + message.shape[1])
        self.width: int = self.to_rows(probe).shape[1]
        aggregator = layer.aggregator
        self._reads_own_and_mean = aggregator.linear and aggregator.self_count < 2

    def to_rows(self, states: Floats) -> Floats:
        if self._message_is_in_own:
            return states
        if self.layer.projects_both:
            return self.layer.project_both(states)  # type: ignore[no-any-return]
        message: Floats = self.layer.compute_message(states)
        return np.concatenate([self.layer.compute_own(states), message], axis=1) if self.own else message

    def gather_neighbors(
        self, below: Rows, offsets: Ints, references: Ints, multipliers: Floats = NO_VALUES
    ) -> GatheredNeighbors:
        self_count, run_count = self.layer.aggregator.self_count, self.layer.run_count
        return GatheredNeighbors(
            below, self.message, offsets, references, self_count, NO_VALUES, multipliers, run_count
        )

    def update(self, neighbors: GatheredNeighbors, summaries: Floats | None = None) -> Floats:
        """Return the layer's states."""
        if self.own and self._reads_own_and_mean:
            own, means = neighbors.gather_own_and_mean(self.own)
            return self.layer.update(own, ReducedNeighbors(means), summaries)  # type: ignore[no-any-return]
        return self.layer.update(self.own and neighbors.gather_own(self.own), neighbors, summaries)  # type: ignore[no-any-return]


class Averages(NamedTuple):
    """Scaled features: the nodes' own, and the means of their samples."""

    own: Floats | None
    means: Floats


class ModelRunner:
    """Level 0 is the encoded inputs, and level n is the result of the first n layers."""

    def __init__(self, model: Model, schema: Schema, max_fanout: int) -> None:
        """`max_fanout` is the fanout of a layer that takes all neighbours."""
        self.model = model
        self.binding = SchemaBinding(model, schema, max_fanout)
        spec, weights = model.spec, model.weights
        self.depth = len(spec.layers)
        kinds = range(len(spec.kinds))
        self._encoders = [Encoder(spec, kind, weights, NUMPY) for kind in kinds]
        self._formats = [
            [_RowFormat(create_layer(spec, index, kind, weights)) for kind in kinds] for index in range(self.depth)
        ]
        scaling = self.binding.scaling
        has_learned_encoder = bool(spec.encoder or spec.after_tokens or spec.token_count)
        first_layer = self._formats[0][0].layer
        is_linear = first_layer.aggregator.linear and spec.has_single_sample and not has_learned_encoder
        # Whether the first layer may reduce its sample before any product, and even before scaling.
        self.mean_first = is_linear and scaling is not None
        self.scales_after_mean = self.mean_first and scaling is not None and scaling.is_affine
        self._cached_input_formats = self._formats[0]
        if self.mean_first:
            self._cached_input_formats = [_RowFormat(create_layer(spec, 0, 0, weights, project_first=True))]
        hidden_widths = [formats[0].width for formats in self._formats[1:]]
        self.row_widths = [self._cached_input_formats[0].width, *hidden_widths, spec.dimension]
        # By kind, the side on which a state at level 1 can be updated for a new member: see planner/insertion.py.
        self.insertion_sides: dict[int, int] = {}
        if first_layer.aggregator.linear and self.depth > 1 and not first_layer.reads_input:
            self.insertion_sides = dict(zip(*np.argwhere(self.binding.sides[0]["takes_insertions"]).T.tolist()))
        self._side_tables = [
            [sides[number, : len(kind.sides)] for number, kind in enumerate(spec.kinds)] for sides in self.binding.sides
        ]
        self._summary_widths = [kind.summary_width for kind in spec.kinds]

    def should_cache_inputs(self, serving: bool) -> bool:
        """Whether rows of level 0 save enough time to justify their memory."""
        first = self.model.spec.layers[0]
        max_ratio = _MAX_SERVING_PROJECTION_RATIO if serving else _MAX_PROJECTION_RATIO
        return first.output_width < max_ratio * first.input_width or not self.scales_after_mean

    def encode(self, nodes: NodeInputs, cached: bool = False, binding: SchemaBinding | None = None) -> Floats:
        """Return rows of level 0, in the format that is `cached`, or else in the one that is cheapest to compute."""
        binding = binding or self.binding
        formats = self._get_formats(0, cached)
        if len(formats) == 1:
            return formats[0].to_rows(self._encode_kind(binding, 0, nodes))
        rows = np.empty((len(nodes.hashes), formats[0].width), np.float32)
        for kind, indices in group_by_kind(binding.kinds[decode_kinds(nodes.values)]):
            if len(indices) == len(rows):
                return np.ascontiguousarray(formats[kind].to_rows(self._encode_kind(binding, kind, nodes)))
            rows[indices] = formats[kind].to_rows(self._encode_kind(binding, kind, nodes.take(indices)))
        return rows

    def compute_level(
        self, level: int, below: Rows, samples: Samples, references: Ints, cached: bool = False
    ) -> Floats:
        """Return rows of `level` for the nodes of `samples`, whose members' rows in `below` are `references`."""
        formats = self._get_formats(level - 1, cached)
        if self.model.spec.has_single_sample:
            neighbors = formats[0].gather_neighbors(below, samples.offsets, references)
            return self._to_rows(level, 0, formats[0].update(neighbors))
        rows = np.empty((len(samples.kinds), self.row_widths[level]), np.float32)
        for kind, indices in group_by_kind(samples.kinds):
            if formats[kind].layer.run_count:
                neighbors, summaries = self._read_sides(level, kind, formats[kind], below, samples, indices, references)
                states = formats[kind].update(neighbors, summaries)
            else:
                own = gather(below, references[samples.offsets[indices]], formats[kind].own)
                states = formats[kind].layer.update(own, ReducedNeighbors(None))
            if len(indices) == len(rows):
                return np.ascontiguousarray(self._to_rows(level, kind, states))
            rows[indices] = self._to_rows(level, kind, states)
        return rows

    def forward_tree(self, levels: Sequence[TreeLevel], rows: Floats, first_level: int = 1) -> Floats:
        """Run the layers from `first_level` up, on rows that are not in the cache."""
        for number, level in enumerate(levels, first_level):
            rows = self.compute_level(number, Rows(rows, rows[:0]), level.samples, level.inputs)
        return rows

    def embed_blank_node(self, kind: int) -> Floats:
        """Return the vector of a node that has no values, no links and no id vector."""
        spec, first = self.model.spec, np.zeros(1, np.int64)
        record = HEAD.pack(NO_TIME, self.binding.schema.kind_numbers[spec.kinds[kind].name])
        values = np.zeros((1, spec.feature_width), np.float32) if spec.feature_width else Ids.from_list([record])
        samples = Samples(first + kind, np.arange(2), np.full(1, OWN, np.int16), np.zeros(1), np.ones(1, np.float32))
        encoded = self.encode(NodeInputs(values, np.zeros(1, np.uint64)))
        return np.asarray(self.forward_tree([TreeLevel(samples, first, first)] * self.depth, encoded)[0])

    def average_features(self, raw: Rows, offsets: Ints, references: Ints) -> Averages:
        """Only where `scales_after_mean`."""
        row_format = self._formats[0][0]
        scaling = self.binding.scaling
        assert scaling
        self_count = row_format.layer.aggregator.self_count
        neighbors = GatheredNeighbors(raw, row_format.message, offsets, references, self_count, scaling.center)
        means = neighbors.mean()
        means *= scaling.scale
        if not row_format.own:
            return Averages(None, means)
        own = neighbors.gather_own(row_format.own)
        own *= scaling.scale
        return Averages(own, means)

    def project_averages(self, averages: Averages) -> Floats:
        """Return rows of level 1."""
        return self._to_rows(1, 0, self._formats[0][0].layer.update(averages.own, ReducedNeighbors(averages.means)))

    def compute_partial_sums(
        self, kind: int, below: Rows, samples: Samples, nodes: Ints, references: Ints
    ) -> tuple[Floats, Floats]:
        """Return the partial sums of these `nodes` of `samples`, from cached rows, and a new member's weights."""
        row_format, side = self._cached_input_formats[kind], self.insertion_sides[kind]
        layer = row_format.layer
        if self.model.spec.has_single_sample:
            offsets, members = select_runs(samples.offsets, nodes)
            neighbors = row_format.gather_neighbors(below, offsets, references[members])
        else:
            neighbors, _ = self._read_sides(1, kind, row_format, below, samples, nodes, references)
        own = row_format.own and neighbors.gather_own(row_format.own)
        neighbors = neighbors.add_zero_members(side, self.binding.sides[0, kind, side]["fanout"])
        member_counts = np.diff(neighbors.offsets)[side :: layer.run_count] - 1 + layer.aggregator.self_count
        return layer.convolve(own, neighbors), (1 / member_counts).astype(np.float32)

    def project_new_members(self, kind: int, encoded: Floats, references: Ints) -> tuple[Floats, Ints, int]:
        """Return the last arguments of `add_messages`, for new members whose cached rows are `encoded[~references]`."""
        row_format = self._cached_input_formats[kind]
        if self.mean_first:  # so the rows are projected already
            return encoded, references, row_format.message.start
        distinct = sort_unique(references)
        messages = gather(Rows(encoded, encoded), distinct, row_format.message)
        projected = row_format.layer.project_messages(messages, self.insertion_sides[kind])
        return projected, ~distinct.searchsorted(references), 0

    def activate_first_layer(self, kind: int, sums: Floats) -> Floats:
        """Return rows of level 1."""
        return self._to_rows(1, kind, self._cached_input_formats[kind].layer.activate(sums))

    def _read_sides(
        self,
        level: int,
        kind: int,
        row_format: _RowFormat,
        below: Rows,
        samples: Samples,
        nodes: Ints,
        references: Ints,
    ) -> tuple[GatheredNeighbors, Floats]:
        """Return the runs and the summaries of those `nodes` of `samples` that are of this kind."""
        spec, layer = self.model.spec, row_format.layer
        shape = layer.run_count, self._summary_widths[kind]
        runs = build_runs(samples, nodes, self._side_tables[level - 1][kind], *shape, spec.age_unit, spec.age_step)
        neighbors = row_format.gather_neighbors(below, runs.offsets, references[runs.members], runs.multipliers)
        return neighbors, runs.summaries

    def _encode_kind(self, binding: SchemaBinding, kind: int, nodes: NodeInputs) -> Floats:
        numbers, tokens = binding.read_inputs(kind, nodes)

        def add_tokens(values: Floats) -> Floats:
            add_token_vectors(values, tokens, self.model.weights[TOKENS])
            return values

        states: Floats = self._encoders[kind](numbers, add_tokens)
        padding = self.model.spec.state_widths[0] - states.shape[1]
        return np.pad(states, ((0, 0), (0, padding))) if padding else states

    def _get_formats(self, level: int, cached: bool) -> list[_RowFormat]:
        return self._cached_input_formats if level == 0 and cached else self._formats[level]

    def _to_rows(self, level: int, kind: int, states: Floats) -> Floats:
        return states if level == self.depth else self._formats[level][kind].to_rows(states)


def group_by_kind(kinds: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each kind that occurs, with its indices."""
    for kind, count in enumerate(np.bincount(kinds).tolist()):
        if count:
            yield kind, np.arange(count) if count == len(kinds) else (kinds == kind).nonzero()[0]
