"""Summaries of users' and items' links in the recommended relation. They do not depend on the time T."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Doubles, Floats, Ints, Records
from sageserve_kernels.jit import inlined, kernel
from sageserve_model_store.layers.summaries import Samples, estimate_degree
from sageserve_model_store.ranking.spec import RankerSpec
from sageserve_model_store.schema_binding import SchemaBinding

MAX_USER_LINKS, MAX_ITEM_LINKS = 1024, 256
MAX_REFERENCE_ITEMS = 256  # of a user's items, with which a candidate is compared
HALF_LIFE_FACTORS = np.array([1.0, 4.0, 16.0])

# The columns of one role's activity. Times are in microseconds, and the decayed counts are as of NEWEST_TIME.
LINK_COUNT, NEWEST_TIME, OLDEST_TIME, TIME_COUNT, MEAN_WEIGHT, MAX_WEIGHT, SHORT_COUNT, MEDIUM_COUNT, LONG_COUNT = (
    range(9)
)
_ROLE_WIDTH = 9
# A node's summary has its activity as a user, and then as an item. A role that its kind does not have is NaN.
AS_USER, AS_ITEM = slice(0, _ROLE_WIDTH), slice(_ROLE_WIDTH, 2 * _ROLE_WIDTH)
SUMMARY_WIDTH = 2 * _ROLE_WIDTH


class UserLinks[Key](NamedTuple):
    """A user's items, the strongest first, and the other users that it is linked to."""

    items: Sequence[Key]
    weights: Floats
    times: Doubles  # in microseconds; zeros if the relation has none
    friends: Sequence[Key]

    @property
    def reference_items(self) -> Sequence[Key]:
        return self.items[:MAX_REFERENCE_ITEMS]


class ActivityReader:
    """Reads `Samples` that were drawn with `sides`."""

    def __init__(self, spec: RankerSpec, binding: SchemaBinding) -> None:
        self.spec = spec
        # A table of [kind, side].
        self.sides: Records = binding.sides[-1].copy()
        user_side, item_side = self.sides[spec.user_kind, spec.user_side], self.sides[spec.item_kind, spec.item_side]
        self._is_weighted = bool(user_side["reads_weights"])
        item_side["fanout"], user_side["fanout"] = MAX_ITEM_LINKS, MAX_USER_LINKS
        item_side["reads_weights"] |= self._is_weighted and item_side["timed"]  # others cost a logarithm each
        user_sides = self.sides[spec.user_kind]
        self._is_friend_side = (user_sides["neighbor"] == spec.user_kind) & (user_sides["fanout"] > 0)
        self._is_friend_side[spec.user_side] = False

    def summarize(self, samples: Samples) -> Doubles:
        """Return (node_count, SUMMARY_WIDTH)."""
        spec = self.spec
        roles = spec.user_kind, spec.user_side, spec.item_kind, spec.item_side
        return _summarize_roles(samples, self.sides, roles, spec.half_life)

    def list_links[Key](self, samples: Samples, node: int, get_keys: Callable[[Ints], Sequence[Key]]) -> UserLinks[Key]:
        """`node` is a user's index in `samples`. `get_keys` identifies members by their positions there."""
        spec, start, sides = self.spec, samples.offsets[node] + 1, samples.get_sides(node)
        items = start + (sides == spec.user_side).nonzero()[0]
        weights = samples.weights[items] if self._is_weighted else np.ones(len(items), np.float32)
        times, strengths = np.zeros(len(items)), weights
        if spec.half_life and len(items):
            times = samples.edge_values[items]
            strengths = weights / (2 * HALF_LIFE_FACTORS[1] * spec.half_life + times.max() - times)
        order = (-strengths).argsort(kind="stable")
        keys = get_keys(np.concatenate([items[order], start + self._is_friend_side[sides].nonzero()[0]]))
        return UserLinks(keys[: len(items)], weights[order], times[order], keys[len(items) :])


def compute_popularity_keys(spec: RankerSpec, summaries: Doubles) -> Doubles:
    """Return values whose order is that of the items' current popularity at any time, and -inf for no links."""
    activity = summaries[:, AS_ITEM]
    keys = activity[:, LINK_COUNT]
    if spec.half_life:
        keys = activity[:, NEWEST_TIME] + HALF_LIFE_FACTORS[1] * spec.half_life * np.log2(activity[:, MEDIUM_COUNT])
    return np.where(activity[:, LINK_COUNT] > 0, keys, -np.inf)


@kernel
def _summarize_roles(samples: Samples, sides: Records, roles: tuple[int, int, int, int], half_life: float) -> Doubles:
    """`roles` are the users' kind and side, and then the items'. `half_life` is in microseconds, or 0."""
    summaries = np.full((len(samples.kinds), SUMMARY_WIDTH), np.nan)
    for node, kind in enumerate(samples.kinds):
        for role in range(2):
            if kind != roles[2 * role]:
                continue
            side, start, node_end = roles[2 * role + 1], samples.offsets[node] + 1, samples.offsets[node + 1]
            while start < node_end and samples.sides[start] != side:
                start += 1
            end = start
            while end < node_end and samples.sides[end] == side:
                end += 1
            out = summaries[node, role * _ROLE_WIDTH :]
            out[LINK_COUNT] = estimate_degree(sides[kind, side], samples.edge_values[start:end])
            if start < end and sides[kind, side].reads_weights:
                _summarize_weights(samples.weights[start:end], out)
            if start < end and half_life:
                _summarize_times(samples.edge_values[start:end], half_life, out)
    return summaries


@inlined
def _summarize_weights(weights: Floats, out: Doubles) -> None:
    total = largest = 0.0
    for weight in weights:
        total, largest = total + weight, max(largest, weight)
    out[MEAN_WEIGHT], out[MAX_WEIGHT] = total / len(weights), largest


@inlined
def _summarize_times(times: Doubles, half_life: float, out: Doubles) -> None:
    newest = oldest = times[0]
    time_count = 1
    for rank in range(1, len(times)):
        newest, oldest = max(newest, times[rank]), min(oldest, times[rank])
        time_count += times[rank] != times[rank - 1]
    short = medium = long = 0.0
    for time in times:  # each half-life is four times the one before, so one exponential gives all three
        decay = np.exp2((time - newest) / (16 * half_life))
        fourth_power = decay * decay * decay * decay
        long, medium = long + decay, medium + fourth_power
        short += fourth_power * fourth_power * fourth_power * fourth_power
    out[NEWEST_TIME], out[OLDEST_TIME], out[TIME_COUNT] = newest, oldest, time_count
    out[SHORT_COUNT], out[MEDIUM_COUNT], out[LONG_COUNT] = short, medium, long
