"""The positions of a summary, and their names. `own_rows.py` and `kernels.py` write them in this order."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from sageserve_model_store.aggregates.spec import (
    AGE_RANKS,
    COMPARED_LEVELS,
    MATCHED_VALUE_COUNT,
    MEAN_RANKS,
    FieldSpec,
    RowSpec,
    WindowAggregates,
)
from sageserve_model_store.aggregates.windows import OWN_ANCHOR, WindowSpec
from sageserve_model_store.spec import KindSpec, ModelSpec

# How a position becomes a feature as of the time T.
PLAIN = 0
CATEGORY = 1  # also unchanged
AGE = 2  # T minus the value
REFERENCE = 3  # the time to which the following positions are decayed; its feature is 0
DECAYED = 4  # the value, decayed from the reference time to T
RELATIVE_AGE = 5  # T minus the reference time, divided by the value
RATE = 6  # the value, divided by T minus the reference time plus the previous position's value, if it has one

NO_WINDOW = -1


class Position(NamedTuple):
    factor: str  # the name of its quantity, or "" for a reference time
    transform: int = PLAIN
    half_life: float = 0.0
    window: int = NO_WINDOW


class Layout(NamedTuple):
    positions: list[Position]
    kind_starts: list[int]  # for each kind, the first position of its own row
    window_starts: list[int]


def build_layout(spec: ModelSpec) -> Layout:
    if not (aggregates := spec.aggregates):
        return Layout([], [], [])
    blocks = [list(_iter_own_positions(*each)) for each in zip(spec.kinds, aggregates.rows, strict=True)]
    for index, (window, contents) in enumerate(zip(spec.windows, aggregates.windows, strict=True)):
        positions = _iter_window_positions(spec, window, contents, aggregates.rows)
        blocks.append([position._replace(window=index) for position in positions])
    starts = list(accumulate(map(len, blocks[:-1]), initial=0))
    return Layout([each for block in blocks for each in block], starts[: len(spec.kinds)], starts[len(spec.kinds) :])


def get_anchor_kind(spec: ModelSpec, window: WindowSpec) -> int:
    return window.kind if window.key == OWN_ANCHOR else get_neighbor_kind(spec, window.kind, window.key)


def get_member_kind(spec: ModelSpec, window: WindowSpec) -> int:
    return get_neighbor_kind(spec, get_anchor_kind(spec, window), window.side)


def get_neighbor_kind(spec: ModelSpec, kind: int, side: int) -> int:
    return [each.name for each in spec.kinds].index(spec.kinds[kind].sides[side].neighbor)


def compute_field_offsets(fields: tuple[FieldSpec, ...]) -> list[int]:
    """Return the index of each field's first value in a decoded row, and then the row's width."""
    return list(accumulate((field.width for field in fields), initial=0))


def list_matched_fields(fields: tuple[FieldSpec, ...]) -> list[int]:
    """Return the indices of the fields that are averaged over the members that share a key with the node."""
    indices = [
        index for index, field in enumerate(fields) if field.type in ("number", "flag") and field.aggregated_count
    ]
    return indices[:MATCHED_VALUE_COUNT]


def _iter_own_positions(kind: KindSpec, row: RowSpec) -> Iterator[Position]:
    if not row.is_predicted:
        return
    for field in row.fields:
        yield from [Position(field.name, {"category": CATEGORY, "date": AGE}.get(field.type, PLAIN))] * field.width
    for key in row.keys:
        yield Position(_describe_side(kind, key.side), CATEGORY)
    if row.reads_calendar:
        yield from (Position("time of day"), Position("day of the week"))


def _iter_window_positions(
    spec: ModelSpec, window: WindowSpec, contents: WindowAggregates, rows: tuple[RowSpec, ...]
) -> Iterator[Position]:
    kind, member_kind = spec.kinds[window.kind], get_member_kind(spec, window)
    anchor = spec.kinds[get_anchor_kind(spec, window)]
    owner = "" if window.key == OWN_ANCHOR else f" of the {_describe_side(kind, window.key)}"
    last = f"the last {_describe_side(anchor, window.side)}{owner}"
    recent = f"recent {_describe_side(anchor, window.side, is_plural=True)}{owner}"

    def repeat(factor: str, transform: int, levels: Iterable[int] = range(len(contents.half_lives))) -> list[Position]:
        return [Position(factor, transform, contents.half_lives[level]) for level in levels]

    yield Position("", REFERENCE)
    yield Position(f"time since the first of the {recent}", AGE)
    yield from [Position(f"gaps between {recent}")] * 2
    yield from [Position(f"number of {recent}")] * 2
    yield from (Position(f"times of {recent}" if rank else f"time since {last}", AGE) for rank in AGE_RANKS)
    yield from repeat(f"number of {recent}", DECAYED) * 2
    if contents.reads_cadence:
        yield from [Position(f"regularity of {recent}")] * 2
        relative_age = f"time since {last}, relative to earlier gaps"
        yield from (Position(relative_age, transform) for transform in (RELATIVE_AGE, RELATIVE_AGE, RATE))
        yield from repeat(f"number of {recent}", DECAYED)
    fields = rows[member_kind].fields
    for field in fields:
        is_quantity = field.type in ("number", "vector")
        total = f"total {field.name} of {recent}" if is_quantity else f"number of {recent} by {field.name}"
        mean = f"mean {field.name} of {recent}" if is_quantity else f"share of {recent} by {field.name}"
        by_rank = [Position(f"{field.name} of {last}" if rank == 1 else mean) for rank in MEAN_RANKS]
        yield from [*by_rank, *repeat(total, DECAYED), *repeat(mean, PLAIN)] * field.aggregated_count
    for side in contents.counted_keys:
        counted = _describe_side(spec.kinds[member_kind], side, is_plural=True)
        yield from repeat(f"number of distinct {counted} among {recent}", DECAYED)
    for side, _ in contents.matched_keys:
        condition = f"with this {_describe_side(kind, side)}"
        yield Position(f"time since {last} {condition}", AGE)
        yield from repeat(f"number of {recent} {condition}", DECAYED, COMPARED_LEVELS)
        yield from repeat(f"share of {recent} {condition}", PLAIN, COMPARED_LEVELS)
        yield from (
            Position(f"mean {fields[index].name} of {recent} {condition}") for index in list_matched_fields(fields)
        )
    for _, index in contents.compared_fields:
        width = 1 if fields[index].type == "category" else 2 + len(COMPARED_LEVELS)
        yield from [Position(f"{fields[index].name} compared with {recent}")] * width


def _describe_side(kind: KindSpec, index: int, is_plural: bool = False) -> str:
    """Return the neighbours' kind, with the relation's name if several sides lead to that kind."""
    side = kind.sides[index]
    noun = side.neighbor or "neighbour"
    noun = _pluralize(noun) if is_plural else noun
    return noun if sum(each.neighbor == side.neighbor for each in kind.sides) == 1 else f"{noun} ({side.name})"


def _pluralize(noun: str) -> str:
    if noun.endswith(("ss", "x", "ch", "sh")):
        return f"{noun}es"
    if noun.endswith("y") and noun[-2:-1] not in "aeou":
        return f"{noun[:-1]}ies"
    return noun if noun.endswith("s") else f"{noun}s"
