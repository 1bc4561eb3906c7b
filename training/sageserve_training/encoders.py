"""Fitting the fixed part of a model's encoders, which is the scaling and the vocabulary, on the training rows."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.schema import Column, Kind
from sageserve_kernels.arrays import Flags, Floats, Hashes, Ints
from sageserve_model_store.encoders import inputs
from sageserve_model_store.encoders.inputs import FROM_ID, Tokens
from sageserve_model_store.encoders.raw_inputs import decode_raw_inputs
from sageserve_model_store.scaling import Scaling
from sageserve_model_store.spec import VOCABULARY, ColumnSpec, ModelSpec
from sageserve_tables.dataset import END_OF_TIME, Dataset
from sageserve_training.scaling import MIN_SPREAD, fit_scaling
from sageserve_training.training_graph import get_row_inputs

_MAX_ROWS_PER_KIND = 200_000
_MAX_VALUES_PER_KIND = 2**25
_MAX_RAMPS_PER_COLUMN, _MAX_RAMPS_PER_KIND = 16, 192
_MIN_MISSING_FRACTION = 0.01  # below this, training cannot learn what a missing cell means, so it is imputed
_MIN_TOKEN_COUNT = 3
_MAX_TOKENS_PER_COLUMN = 20_000
_MAX_TOKENS = 100_000


class InputEncoding(NamedTuple):
    scaling: Scaling | None  # of a dense feature vector
    columns: tuple[tuple[ColumnSpec, ...], ...] = ((),)  # for each kind
    column_scalings: tuple[tuple[Floats, Floats], ...] = ()  # for each kind with columns: the centre and the scale
    vocabulary: Hashes = np.empty(0, np.uint64)

    def get_weights(self, spec: ModelSpec) -> dict[str, np.ndarray]:
        """Return the weights that training does not change."""
        weights: dict[str, np.ndarray] = dict(self.scaling.weights) if self.scaling else {}
        for kind, (center, scale) in enumerate(self.column_scalings):
            group = spec.get_group_name("scaling", kind)
            weights |= {f"{group}.center": center, f"{group}.scale": scale}
        return weights | ({VOCABULARY: self.vocabulary} if len(self.vocabulary) else {})


class _KindEncoding(NamedTuple):
    columns: tuple[ColumnSpec, ...]
    center: Floats
    scale: Floats
    tokens: Hashes
    token_counts: Ints


def fit_encoding(
    data: Dataset, training_nodes: Flags, nodes_with_ids: Ints, end_time: int = END_OF_TIME
) -> InputEncoding:
    """Fit on the rows of `training_nodes` up to `end_time`. `nodes_with_ids` are the nodes whose ids become tokens."""
    id_tokens = _compute_id_tokens(data, nodes_with_ids)
    if data.schema.is_dense:
        scaling = fit_scaling(data.features, np.flatnonzero(training_nodes))
        return InputEncoding(scaling, vocabulary=np.unique(id_tokens))
    kinds = [_fit_kind(data, kind, training_nodes, end_time) for kind in range(len(data.schema.kinds))]
    tokens = np.concatenate([kind.tokens for kind in kinds])
    by_frequency = np.argsort(-np.concatenate([kind.token_counts for kind in kinds]), kind="stable")
    vocabulary = np.unique(np.append(tokens[by_frequency[:_MAX_TOKENS]], id_tokens))
    scalings = tuple((kind.center, kind.scale) for kind in kinds)
    return InputEncoding(None, tuple(kind.columns for kind in kinds), scalings, vocabulary)


def read_raw_inputs(
    data: Dataset, kind: Kind, nodes: Ints, rows: Ints | None = None
) -> tuple[list[np.ndarray], Tokens]:
    """Apply `decode_raw_inputs` to `rows`, which are from `Dataset.find_rows`, or None for the latest rows."""
    return decode_raw_inputs(kind, get_row_inputs(data, nodes, rows), data.schema.counted_time)


def _fit_kind(data: Dataset, kind_index: int, training_nodes: Flags, end_time: int) -> _KindEncoding:
    kind = data.schema.kinds[kind_index]
    row_nodes = np.arange(len(data.ids)).repeat(np.diff(data.row_index.offsets))
    is_training = (training_nodes & (data.kinds == kind_index))[row_nodes] & (data.row_index.times <= end_time)
    rows = np.flatnonzero(is_training)
    row_width = max(1, sum(column.width or 1 for column in kind.columns))
    if len(rows) > (max_rows := min(_MAX_ROWS_PER_KIND, _MAX_VALUES_PER_KIND // row_width)):
        rows = np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))
    blocks, tokens = read_raw_inputs(data, kind, row_nodes[rows], rows)
    number_count = sum(column.type in ("number", "date") for column in kind.columns)
    ramp_count = max(2, min(_MAX_RAMPS_PER_COLUMN, _MAX_RAMPS_PER_KIND // max(1, number_count)))
    columns = []
    centers = [np.empty(0)]
    scales = [np.empty(0)]
    for column, block in zip(kind.columns, blocks):
        present = block[~np.isnan(block[:, 0])]
        if len(present):
            spec, center, scale = _fit_column(column, present, 1 - len(present) / len(block), ramp_count)
            columns.append(spec)
            centers.append(np.append(center, np.zeros(int(spec.flags_missing))))
            scales.append(np.append(scale, np.zeros(int(spec.flags_missing))))
    frequent = [
        _find_frequent_tokens(tokens.values[tokens.columns == column])
        for column in np.unique(tokens.columns)
        if column != FROM_ID
    ]
    values = np.concatenate([np.empty(0, np.uint64), *(values for values, _ in frequent)])
    counts = np.concatenate([np.empty(0, np.int64), *(counts for _, counts in frequent)])
    center, scale = (np.concatenate(parts).astype(np.float32) for parts in (centers, scales))
    if not len(center):
        center = scale = np.zeros(1, np.float32)
    return _KindEncoding(tuple(columns), center, scale, values, counts)


def _compute_id_tokens(data: Dataset, nodes: Ints) -> Hashes:
    tokens = np.empty(len(nodes), np.uint64)
    for kind in np.unique(data.kinds[nodes]).tolist():
        is_of_kind = data.kinds[nodes] == kind
        salt = inputs.compute_salt(data.schema.kinds[kind].name)
        tokens[is_of_kind] = inputs.compute_id_tokens(salt, data.hashes[nodes[is_of_kind]])
    return tokens


def _fit_column(
    column: Column, present: np.ndarray, missing_fraction: float, ramp_count: int
) -> tuple[ColumnSpec, np.ndarray, np.ndarray]:
    """Return the column's spec, and the centre and the scale of each of its inputs."""
    has_missing = missing_fraction > 0
    if column.type == "vector":
        scaling = fit_scaling(present.astype(np.float32), np.arange(len(present)), allows_ramps=False)
        is_word_counts = scaling.after == "unit_length"
        # Word counts are normalized. Other vectors are scaled to a similar norm, so that no column dominates.
        scale = scaling.scale if is_word_counts else scaling.scale * min(1, 4 / column.width**0.5)
        spec = ColumnSpec(column.name, "vector", column.width, False, is_word_counts, has_missing)
        return spec, scaling.center, scale
    knots = np.empty(0)
    median = None
    if column.type in ("number", "flag", "date"):
        # Each input ramps from -1 to 1 between two quantiles, which bounds the effect of outliers.
        knots = np.unique(np.quantile(present, np.linspace(0, 1, ramp_count + 1), method="nearest"))
        if missing_fraction < _MIN_MISSING_FRACTION:
            median = float(np.quantile(present, 0.5, method="lower"))
    spans = np.array([(a, b) for a, b in pairwise(knots.astype(np.float64)) if b - a > MIN_SPREAD]).reshape(-1, 2)
    spec = ColumnSpec(column.name, column.type, len(spans), clipped=True, flags_missing=has_missing, median=median)
    return spec, spans.mean(axis=1), 2 / (spans[:, 1] - spans[:, 0])


def _find_frequent_tokens(tokens: np.ndarray) -> tuple[Hashes, Ints]:
    values, counts = np.unique(tokens, return_counts=True)
    frequent = np.argsort(-counts, kind="stable")[:_MAX_TOKENS_PER_COLUMN]
    frequent = frequent[counts[frequent] >= _MIN_TOKEN_COUNT]
    return values[frequent], counts[frequent]
