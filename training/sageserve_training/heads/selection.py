"""Choosing a model's windows and aggregates, from its training examples alone."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from sageserve_graph_store.schema import normalize_column_name
from sageserve_kernels.arrays import Ints, select_runs
from sageserve_model_store.aggregates.layout import build_layout, get_anchor_kind, get_member_kind, get_neighbor_kind
from sageserve_model_store.aggregates.spec import HALF_LIFE_COUNT, AggregateSpec, KeySpec, RowSpec, WindowAggregates
from sageserve_model_store.aggregates.windows import OWN_ANCHOR, Windows, WindowSpec
from sageserve_model_store.encoders.inputs import decode_kinds
from sageserve_model_store.model import Model
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_model_store.spec import TYPICAL_FEATURES, ModelSpec
from sageserve_tables.dataset import TRAIN, Examples
from sageserve_training.heads.features import resolve_times
from sageserve_training.heads.fields import find_frequent_values, fit_fields
from sageserve_training.metrics import subsample
from sageserve_training.samplers.windows import WindowSampler, is_single_key
from sageserve_training.training_graph import TrainingGraph

_MAX_WINDOWS = 24
_MAX_SAMPLED_WINDOWS = 16_384
_MAX_OWN_ROWS = 50_000
_MIN_FILLED_FRACTION = 0.002  # of the sampled examples, that have any member in a window
_MAX_CHANNELS, _MIN_CHANNELS_PER_WINDOW, _MAX_CHANNELS_PER_WINDOW = 96, 4, 24
_MAX_KEYS_PER_WINDOW, _MAX_COMPARISONS_PER_WINDOW = 4, 12
_SHORT_GAP_QUANTILE, _LONG_AGE_QUANTILE = 0.5, 0.9


def add_aggregates(model: Model, graph: TrainingGraph, examples: Examples) -> Model:
    """Return `model` with summaries that suit `examples`. Nothing reads them yet, and the typical features are 0."""
    data = graph.data
    binding = SchemaBinding(model, data.schema)
    predicted_kinds = np.unique(binding.kinds[data.kinds[examples.nodes]]).tolist()

    def sample_windows(windows: list[WindowSpec], max_count: int) -> tuple[Windows, Ints]:
        rows = subsample(np.arange(len(examples.nodes)), max_count)
        sampled_model = replace(model, spec=replace(model.spec, windows=tuple(windows)))
        sampler = WindowSampler(graph, SchemaBinding(sampled_model, data.schema))
        sample = sampler.sample(examples.nodes[rows], examples.times[rows], graph.get_hidden_edges(TRAIN))
        return sample, resolve_times(data, examples.times[rows])

    candidates = [window for kind in predicted_kinds for window in _iter_candidates(binding, kind)]
    sample, times = sample_windows(candidates, 1 + _MAX_SAMPLED_WINDOWS // max(4, len(candidates)))
    filled_fractions = (sample.indices > 0).mean(axis=0)
    columns = np.sort(np.argsort(-filled_fractions, kind="stable")[:_MAX_WINDOWS])
    columns = columns[filled_fractions[columns] >= _MIN_FILLED_FRACTION]
    spec = replace(model.spec, windows=tuple(candidates[column] for column in columns))

    own_sample = sample_windows([], _MAX_OWN_ROWS)[0]
    rows = tuple(
        _fit_row(spec, binding, kind, own_sample if kind in predicted_kinds else sample, kind in predicted_kinds)
        for kind in range(len(spec.kinds))
    )
    contents = tuple(
        _choose_window_aggregates(spec, binding, window, rows, _fit_half_lives(sample, times, column))
        for column, window in zip(columns, spec.windows)
    )
    aggregates = AggregateSpec(rows, contents)
    width = len(build_layout(replace(spec, aggregates=aggregates)).positions)
    spec = replace(spec, aggregates=replace(aggregates, width=width))
    return Model(spec, model.weights | {TYPICAL_FEATURES: np.zeros(width, np.float32)}, model.provenance)


def _iter_candidates(binding: SchemaBinding, kind: int) -> Iterator[WindowSpec]:
    """Yield each timed side of the kind itself, and of each kind that one of its single-valued keys names."""
    spec, schema = binding.model.spec, binding.schema
    for key in OWN_ANCHOR, *_list_keys(binding, kind):
        anchor_kind = kind if key == OWN_ANCHOR else get_neighbor_kind(spec, kind, key)
        for index, side in enumerate(binding.sides[0][anchor_kind]):
            is_own_key = side["number"] % 2 and schema.relations[side["number"] // 2].key_column
            if side["timed"] and not is_own_key:
                yield WindowSpec(kind, key, index)


def _list_keys(binding: SchemaBinding, kind: int) -> list[int]:
    sides = binding.sides[0][kind]
    return [index for index, side in enumerate(sides) if is_single_key(binding.schema, side["number"])]


def _fit_row(spec: ModelSpec, binding: SchemaBinding, kind: int, sample: Windows, is_predicted: bool) -> RowSpec:
    is_member = any(get_member_kind(spec, window) == kind for window in spec.windows)
    if not (is_member or is_predicted):
        return RowSpec()
    rows = np.flatnonzero(binding.kinds[decode_kinds(sample.rows.values)] == kind)
    rows = subsample(rows[np.unique(sample.rows.hashes[rows], return_index=True)[1]], _MAX_OWN_ROWS)
    stored = binding.schema.kinds[binding.schema.kind_numbers[spec.kinds[kind].name]]
    channel_count = np.clip(
        _MAX_CHANNELS // max(1, len(spec.windows)), _MIN_CHANNELS_PER_WINDOW, _MAX_CHANNELS_PER_WINDOW
    )
    fields = fit_fields(spec.kinds[kind], stored, sample.rows.take(rows), int(channel_count) * is_member, is_predicted)
    if not is_predicted:
        return RowSpec(fields)
    keys = [
        KeySpec(side, find_frequent_values(sample.keys[rows, side][sample.keys[rows, side] > 0])[0])
        for side in _list_keys(binding, kind)
    ]
    reads_calendar = stored.timed and not binding.schema.counted_time
    return RowSpec(fields, tuple(key for key in keys if key.hashes), True, reads_calendar)


def _fit_half_lives(sample: Windows, times: Ints, column: int) -> tuple[float, ...]:
    """Return a geometric series from a short gap between a window's members to a high age of its oldest member."""
    offsets, positions = select_runs(sample.offsets, sample.indices[:, column])
    owners = np.arange(len(times)).repeat(np.diff(offsets))
    ages = times[owners] - sample.times[positions]
    ages = ages[np.lexsort((ages, owners))]
    is_last = np.diff(owners, append=-1) != 0
    gaps = np.diff(ages)[~is_last[:-1]]
    long_age = max(1.0, np.quantile(ages[is_last], _LONG_AGE_QUANTILE))
    short_gap = np.quantile(gaps[gaps > 0], _SHORT_GAP_QUANTILE) if gaps.any() else long_age
    return tuple(np.geomspace(min(short_gap, long_age / 2**HALF_LIFE_COUNT), long_age, HALF_LIFE_COUNT).tolist())


def _choose_window_aggregates(
    spec: ModelSpec,
    binding: SchemaBinding,
    window: WindowSpec,
    rows: tuple[RowSpec, ...],
    half_lives: tuple[float, ...],
) -> WindowAggregates:
    """Members are compared with the node by each key to a common kind, and by each column that both have."""
    member_kind, sides = get_member_kind(spec, window), binding.sides[0]
    relation = sides[get_anchor_kind(spec, window), window.side]["number"] // 2
    member_keys = [
        key for key in _list_keys(binding, member_kind) if sides[member_kind, key]["number"] // 2 != relation
    ]
    matched_keys = [
        (own, other)
        for own, other in product(_list_keys(binding, window.kind), member_keys)
        if own != window.key
        and get_neighbor_kind(spec, window.kind, own) == get_neighbor_kind(spec, member_kind, other)
    ]
    compared_fields = [
        (own_index, index)
        for (own_index, own), (index, field) in product(
            enumerate(rows[window.kind].fields), enumerate(rows[member_kind].fields)
        )
        if normalize_column_name(own.name) == normalize_column_name(field.name)
        and own.type == field.type
        and (
            (own.type == "number" and field.aggregated_count) or (own.type == "category" and member_kind == window.kind)
        )
    ]
    return WindowAggregates(
        half_lives,
        tuple(member_keys[:_MAX_KEYS_PER_WINDOW]),
        tuple(matched_keys[:_MAX_KEYS_PER_WINDOW]),
        tuple(compared_fields[:_MAX_COMPARISONS_PER_WINDOW]),
        reads_cadence=window.key == OWN_ANCHOR,
    )
