"""The Prometheus gauges of drift, computed when they are scraped. They hold no value of any column."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from heapq import nlargest

import numpy as np
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sageserve_kernels.arrays import Doubles
from sageserve_model_store.drift.histograms import Counts
from sageserve_model_store.drift.statistics import compute_drift, estimate_quantiles
from sageserve_server.drift.severity import compute_severity
from sageserve_server.drift.state import DriftState, GroupState, merge_states

_MIN_ROWS = 0.5  # a group with less weight has had no recent calls
_MIN_SAMPLE_SIZE_FOR_DRIFT = 30
_MAX_COLUMNS_PER_KIND = 100
_QUANTILE_LEVELS = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
_KIND, _METHOD = ["model_version", "kind"], ["model_version", "method"]
_COLUMN, _SCORE = [*_KIND, "column", "type"], [*_METHOD, "score"]
_GAUGES = {
    "column_sample_size": ("The effective number of recent rows behind a kind's column metrics.", _KIND),
    "column_drift": ("The population stability index of a column, against training.", _COLUMN),
    "column_missing_ratio": ("The share of recent rows in which a column is missing.", _COLUMN),
    "column_training_missing_ratio": ("The share of training rows in which a column is missing.", _COLUMN),
    "column_unseen_ratio": ("The share of recent values outside the model's vocabulary or training range.", _COLUMN),
    "column_training_unseen_ratio": ("The share of training values outside the model's vocabulary.", _COLUMN),
    "score_sample_size": ("The effective number of recent scores behind a method's score metrics.", _METHOD),
    "score_drift": ("The population stability index of a score, against held-out rows.", _SCORE),
    "score_mean": ("The mean of recent scores.", _SCORE),
    "score_training_mean": ("The mean score of held-out rows.", _SCORE),
    "score_quantile": ("Quantiles of recent scores.", [*_SCORE, "quantile"]),
    "score_training_quantile": ("Quantiles of the scores of held-out rows.", [*_SCORE, "quantile"]),
}

type _Measurement = tuple[str, list[str], float]  # a gauge, its labels after the first two, and the value


class DriftCollector(Collector):
    def __init__(self, list_states: Callable[[], Iterable[DriftState]], half_life_seconds: float) -> None:
        self._list_states = list_states
        self._half_life_seconds = half_life_seconds

    def collect(self) -> Iterable[GaugeMetricFamily]:
        gauges = {
            name: GaugeMetricFamily(f"sageserve_{name}", description, labels=labels)
            for name, (description, labels) in _GAUGES.items()
        }
        for (version, group), state in merge_states(self._list_states(), self._half_life_seconds).items():
            recent = state.get_counts_at(time.monotonic(), self._half_life_seconds)
            if recent.rows.item() < _MIN_ROWS:
                continue
            drift = np.full(len(state.names), np.nan)
            if state.training and recent.sample_size >= _MIN_SAMPLE_SIZE_FOR_DRIFT:
                drift = compute_drift(recent, state.training, state.histogram_columns)
            measure = _measure_scores if group.is_scores else _measure_columns
            for name, labels, value in measure(state, recent, drift):
                if not math.isnan(value):
                    gauges[name].add_metric([str(version), group.name, *labels], float(value))
        return gauges.values()


def _measure_columns(state: GroupState, recent: Counts, drift: Doubles) -> Iterator[_Measurement]:
    yield "column_sample_size", [], recent.sample_size
    arrays = {"drift": drift}
    for prefix, counts in ("", recent), ("training_", state.training):
        if counts:
            arrays[f"{prefix}missing_ratio"] = counts.missing / counts.rows
            arrays[f"{prefix}unseen_ratio"] = counts.unseen / np.where(counts.checked > 0, counts.checked, np.nan)
    columns = [
        {name: value for name, value in zip(arrays, values) if not math.isnan(value)}
        for values in np.transpose(list(arrays.values())).tolist()
    ]
    for index in nlargest(_MAX_COLUMNS_PER_KIND, range(len(columns)), lambda each: compute_severity(columns[each])):
        for name, value in columns[index].items():
            yield f"column_{name}", [state.names[index], state.types[index]], value


def _measure_scores(state: GroupState, recent: Counts, drift: Doubles) -> Iterator[_Measurement]:
    yield "score_sample_size", [], recent.sample_size
    for name, value in zip(state.names, drift):
        yield "score_drift", [name], value
    for prefix, counts in ("score", recent), ("score_training", state.training):
        if counts:
            yield f"{prefix}_mean", [state.names[0]], counts.sketch[1].sum() / counts.sketch[0].sum()
            for level, value in zip(_QUANTILE_LEVELS, estimate_quantiles(counts.sketch, _QUANTILE_LEVELS)):
                yield f"{prefix}_quantile", [state.names[0], str(level)], value
