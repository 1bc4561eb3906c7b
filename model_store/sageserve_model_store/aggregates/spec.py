"""What a model's summaries contain. Kinds and sides are indices into the model's."""

from dataclasses import dataclass

from sageserve_graph_store.schema import ColumnType
from sageserve_model_store.layers.steps import StepSpec

HALF_LIFE_COUNT = 5
COMPARED_LEVELS = (0, 2, 4)  # the indices of the half-lives at which a window is compared with the node's own row
# A member's rank is the number of later distinct times in its window.
AGE_RANKS = (0, 1, 2, 5, 24)  # the age of each is a feature
MEAN_RANKS = (1, 3, 10)  # and so is the mean of the members below each
MATCHED_VALUE_COUNT = 2  # of the members' numbers, that are also averaged over those that share a key with the node
KNOT_COUNT = 17
MAX_CATEGORIES = 255  # that have a code of their own; all others share the next code


@dataclass(frozen=True)
class FieldSpec:
    """A column, as numbers. A category is one code, and a list or a text has one flag for each of `tokens`."""

    name: str
    type: ColumnType
    width: int = 1
    tokens: tuple[int, ...] = ()  # most frequent first
    aggregated_count: int = 0  # how many of its numbers, or of a category's first codes, windows aggregate


@dataclass(frozen=True)
class KeySpec:
    """A single-valued key, as a category."""

    side: int
    hashes: tuple[int, ...] = ()  # of the ids that have a code


@dataclass(frozen=True)
class RowSpec:
    """What summaries read from the rows of one kind."""

    fields: tuple[FieldSpec, ...] = ()
    keys: tuple[KeySpec, ...] = ()
    is_predicted: bool = False  # whether a summary has the fields and the keys of the node's own row
    reads_calendar: bool = False  # and also the time of day and the weekday of its time


@dataclass(frozen=True)
class WindowAggregates:
    """The aggregates of one window, besides those of its members' fields."""

    half_lives: tuple[float, ...]  # in microseconds
    counted_keys: tuple[int, ...] = ()  # sides of the members' kind, whose distinct values are counted
    matched_keys: tuple[tuple[int, int], ...] = ()  # a side of the node's kind, and one of the members' kind
    compared_fields: tuple[tuple[int, int], ...] = ()  # a field of the node's kind, and one of the members' kind
    reads_cadence: bool = False  # whether it describes how regular the gaps between its members are


@dataclass(frozen=True)
class AggregateSpec:
    rows: tuple[RowSpec, ...]  # for each of the model's kinds
    windows: tuple[WindowAggregates, ...]  # for each of the model's windows
    width: int = 0  # of a summary
    # The network reads this many features, as quantiles. `steps` map them to a term of its logits.
    input_count: int = 0
    steps: tuple[StepSpec, ...] = ()
