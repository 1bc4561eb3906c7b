"""A model's architecture. It refers to a graph's kinds, columns and relations by name."""

from dataclasses import dataclass
from functools import cached_property

from sageserve_graph_store.schema import DENSE_RELATION, ColumnType
from sageserve_model_store.aggregates.spec import KNOT_COUNT, AggregateSpec
from sageserve_model_store.aggregates.windows import WindowSpec
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.heads.trees import TreesSpec
from sageserve_model_store.layer import LayerSpec
from sageserve_model_store.layers.aggregators import Shapes
from sageserve_model_store.layers.steps import StepSpec, compute_output_width, compute_step_shapes
from sageserve_model_store.layers.summaries import get_summary_width
from sageserve_model_store.ranking.spec import RankerSpec
from sageserve_model_store.scaling import AfterScaling

VOCABULARY = "vocabulary"  # the sorted hashes of the tokens that have a row in TOKENS
TOKENS = "tokens"
TYPICAL_FEATURES = "aggregates.typical"  # for each position of a summary, its feature's median or most frequent code
INPUT_COLUMNS, INPUT_KNOTS = "aggregates.columns", "aggregates.knots"  # the network's features, and their quantiles
AGGREGATE_HEAD = "aggregate_head"


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    type: ColumnType
    width: int = 0  # its number of inputs: a vector's length, or the ramps between a number's quantiles
    clipped: bool = False  # to [-1, 1]
    unit_length: bool = False
    flags_missing: bool = False  # with one more input
    median: float | None = None  # the value of a missing cell. With None, its inputs are zero.


@dataclass(frozen=True)
class SideSpec:
    """One relation direction from which a kind samples neighbours."""

    name: str  # as in the graph's schema
    neighbor: str  # a kind
    symmetric: bool = False
    timed: bool = False
    max_fanout: int = 0  # if not 0, a cap on the layers' fanouts
    summarized: bool = False  # whether its degree and its edges' ages are inputs
    windows: tuple[int, ...] = ()  # prefix lengths of the sample, each of which is aggregated besides the whole
    weight_exponent: float = 0.0  # a mean weighs each member by its edge's weight to this power


@dataclass(frozen=True)
class KindSpec:
    name: str
    columns: tuple[ColumnSpec, ...] = ()
    sides: tuple[SideSpec, ...] = ()

    @property
    def input_width(self) -> int:
        """A kind with no numbers has one input of zero, since TensorFlow cannot multiply by an empty matrix."""
        return max(1, sum(column.width + column.flags_missing for column in self.columns))

    @property
    def run_count(self) -> int:
        """The number of aggregates for each node: one for each side, and one for each window."""
        return sum(1 + len(side.windows) for side in self.sides)

    @property
    def is_weighted(self) -> bool:
        return any(side.weight_exponent for side in self.sides)

    @property
    def summary_width(self) -> int:
        return sum(get_summary_width(side.timed) for side in self.sides if side.summarized)


DENSE_KINDS = (KindSpec("", sides=(SideSpec(DENSE_RELATION, ""),)),)


@dataclass(frozen=True)
class ModelSpec:
    # The length of a dense schema's vector. With 0, the inputs are the columns of `kinds`.
    feature_width: int
    layers: tuple[LayerSpec, ...]
    # These three apply to that vector. No names match any, and so does `directed=None`.
    feature_names: tuple[str, ...] = ()
    directed: bool | None = None
    after_scaling: AfterScaling = "none"
    classifier: ClassifierSpec | None = None
    # A node's scaled inputs go through `encoder`, gain the sum of its tokens' vectors, and go through `after_tokens`.
    encoder: tuple[StepSpec, ...] = ()
    after_tokens: tuple[StepSpec, ...] = ()
    token_count: int = 0
    folds_text: bool = False  # whether tokens ignore letter case and Unicode normalization form
    kinds: tuple[KindSpec, ...] = DENSE_KINDS
    half_life: int = 0  # in microseconds
    # An age is encoded as log2(1 + age / age_unit) / age_step.
    age_unit: float = 1.0
    age_step: float = 1.0
    predicts_number: bool = False  # as the classifier's one output
    labelled_kinds: tuple[str, ...] = ()
    recommends: str = ""  # a relation, whose targets it ranks by the dot product
    # The number of inputs that the scaling makes from the vector, if an encoder follows and it is not `feature_width`.
    scaled_width: int = 0
    # The kinds whose rows were labelled at their own times. A node of one that has a time is answered as of it.
    event_kinds: tuple[str, ...] = ()
    keep: int = 0  # in microseconds: if not 0, the model reads no history that is older than this
    windows: tuple[WindowSpec, ...] = ()
    aggregates: AggregateSpec | None = None  # what the head reads besides the vector
    trees: TreesSpec | None = None
    ranker: RankerSpec | None = None  # the second stage of a recommender

    @property
    def dimension(self) -> int:
        return self.layers[-1].state_width

    @property
    def fanouts(self) -> tuple[int | None, ...]:
        """First hop first, which is last layer first."""
        return tuple(layer.fanout for layer in reversed(self.layers))

    @cached_property
    def input_widths(self) -> tuple[int, ...]:
        """For each kind, the number of scaled inputs that its encoder takes."""
        if not self.feature_width:
            return tuple(kind.input_width for kind in self.kinds)
        changes_width = any(step.width for step in self.encoder + self.after_tokens)
        return ((self.scaled_width or self.feature_width) if changes_width else self.layers[0].input_width,)

    @cached_property
    def state_widths(self) -> tuple[int, ...]:
        """By level. A kind whose encoding is shorter than the longest is padded with zeros."""
        encoded = max(compute_output_width(self.encoder + self.after_tokens, width) for width in self.input_widths)
        return encoded, *(layer.state_width for layer in self.layers)

    @cached_property
    def has_single_sample(self) -> bool:
        """Whether every node aggregates exactly one sample, whole, and needs neither its scores nor its times."""
        kind, *others = self.kinds
        return not others and kind.run_count == 1 and not kind.summary_width and not kind.is_weighted

    def get_group_name(self, prefix: str, kind: int) -> str:
        """Return the prefix of one kind's weights, such as layers.0.2, or layers.0 if there is only one kind."""
        return f"{prefix}.{kind}" if len(self.kinds) > 1 else prefix

    def compute_shapes(self) -> Shapes:
        """Return the shape of every weight but the vocabulary."""
        groups: dict[str, Shapes] = {}
        scaling_names = ("column", "center", "scale") if self.feature_width else ("center", "scale")
        for number, (kind, width) in enumerate(zip(self.kinds, self.input_widths)):
            own = {
                f"layers.{index}": layer.compute_shapes(kind.run_count, kind.summary_width)
                for index, layer in enumerate(self.layers)
            }
            own["scaling"] = dict.fromkeys(scaling_names, (width,))
            own["encoder"] = compute_step_shapes(self.encoder, width)
            own["after_tokens"] = compute_step_shapes(self.after_tokens, compute_output_width(self.encoder, width))
            groups |= {self.get_group_name(prefix, number): shapes for prefix, shapes in own.items()}
        if self.classifier:
            groups["classifier"] = self.classifier.compute_shapes(self.dimension)
        if aggregates := self.aggregates:
            groups[AGGREGATE_HEAD] = compute_step_shapes(aggregates.steps, aggregates.input_count)
        shapes = {f"{group}.{name}": shape for group, listed in groups.items() for name, shape in listed.items()}
        if aggregates:
            shapes[TYPICAL_FEATURES] = (aggregates.width,)
        if aggregates and aggregates.steps:
            shapes |= {INPUT_COLUMNS: (aggregates.input_count,), INPUT_KNOTS: (aggregates.input_count, KNOT_COUNT)}
        if self.trees:
            shapes |= self.trees.compute_shapes()
        if self.token_count:
            shapes[TOKENS] = self.token_count, compute_output_width(self.encoder, self.input_widths[0])
        return shapes
