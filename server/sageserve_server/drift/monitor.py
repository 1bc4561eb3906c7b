"""Turns samples of calls into counts, on a background thread with a bounded share of the CPU."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from sageserve.errors import ModelError
from sageserve_model_store.drift.histograms import count_values
from sageserve_model_store.drift.reference import Reference, decode_references
from sageserve_model_store.drift.values import PREDICTIONS, Group, Values, read_columns, read_predictions, read_scores
from sageserve_model_store.model import Model
from sageserve_server import logs
from sageserve_server.drift.rows import read_sampled_rows
from sageserve_server.drift.sampler import CallSampler, Sample
from sageserve_server.drift.state import DriftState, GroupState, merge_states
from sageserve_server.models import ServedModels

_CPU_SHARE = 0.005  # of one core
_MAX_PAUSE_SECONDS = 10
_MAX_VALUES_PER_PASS = 2**19  # in dense rows, which may be wide even if the sampled ids are short
_SCORE_NAMES = {"Search": "best_match", "ScoreLinks": "link"}


class DriftMonitor:
    def __init__(self, models: ServedModels, half_life_seconds: float, publish: Callable[[DriftState], None]) -> None:
        self.sampler = CallSampler(lambda: models.promoted.version)
        self._models = models
        self._half_life_seconds = half_life_seconds
        self._publish = publish
        self._references = WeakKeyDictionary[Model, dict[Group, Reference]]()
        self._state: DriftState = {}
        self._next_pass_at = 0.0

    def run_pass_if_due(self) -> None:
        if time.monotonic() < self._next_pass_at:
            return
        cpu_start = time.thread_time()
        try:
            if added := self._count_samples(*self.sampler.take_samples()):
                self._state = merge_states([self._state, added], self._half_life_seconds)
                self._publish(self._state)
        finally:
            pause_seconds = min((time.thread_time() - cpu_start) / _CPU_SHARE, _MAX_PAUSE_SECONDS)
            self._next_pass_at = time.monotonic() + pause_seconds

    def _count_samples(self, samples: list[Sample], weight: float) -> DriftState:
        max_count = max(64, _MAX_VALUES_PER_PASS // max(1, self._models.graph.header.feature_width))
        if len(samples) > max_count:
            samples, weight = random.sample(samples, max_count), weight * len(samples) / max_count
        samples_by_version = defaultdict[int, list[Sample]](list)
        for sample in samples:
            samples_by_version[sample.version].append(sample)
        state: DriftState = {}
        for version, own_samples in samples_by_version.items():
            if not (served := self._models.find_loaded(version)):
                continue
            served.engine.check_binding()
            references = self._get_references(model := served.engine.model, version)
            for group, values in self._iter_values(model, own_samples):
                bins, training = references.get(group, (None, None))
                recent = count_values(values, bins, group.is_scores).scale(weight)
                columns = np.append(values.number_columns, values.token_columns)
                state[version, group] = GroupState(
                    values.names, values.types, columns, training, recent, time.monotonic()
                )
        return state

    def _iter_values(self, model: Model, samples: list[Sample]) -> Iterator[tuple[Group, Values]]:
        graph = self._models.graph
        header = graph.header
        rows = read_sampled_rows(graph.store, header, [sample.node for sample in samples if sample.node is not None])
        for kind in model.spec.kinds:
            if kind.name in rows and (kind.columns or header.schema.is_dense):
                yield Group(False, kind.name), read_columns(model, header.schema, kind, rows[kind.name])
        for method in {sample.method for sample in samples if sample.score is not None}:
            scores = [sample.score for sample in samples if sample.method == method and sample.score is not None]
            outputs = np.array(
                [np.frombuffer(score, np.float32) if isinstance(score, bytes) else [score] for score in scores],
                np.float32,
            )
            if not len(outputs := outputs[np.isfinite(outputs).all(axis=1)]):  # a pair with an unknown node has NaN
                continue
            if method == PREDICTIONS.name:
                yield PREDICTIONS, read_predictions(model, outputs)
            else:
                yield Group(True, method), read_scores(_SCORE_NAMES[method], outputs[:, 0])

    def _get_references(self, model: Model, version: int) -> dict[Group, Reference]:
        if model not in self._references:
            self._references[model] = {}
            try:
                self._references[model] = decode_references(model)
            except ModelError as error:
                logs.warning("drift_reference_unusable", model_version=version, reason=str(error))
        return self._references[model]
