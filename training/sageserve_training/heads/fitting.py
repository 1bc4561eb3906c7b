"""Adding a perceptron and trees over aggregates to a trained network."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.aggregates.layout import CATEGORY, build_layout
from sageserve_model_store.heads import trees
from sageserve_model_store.layers.steps import scale_linear_step
from sageserve_model_store.model import Model
from sageserve_model_store.spec import AGGREGATE_HEAD, INPUT_COLUMNS, TYPICAL_FEATURES
from sageserve_model_store.versions import REFITTED_ON_VALIDATION
from sageserve_tables.dataset import TRAIN, VAL, Dataset
from sageserve_training.embedder import Embedder
from sageserve_training.heads.blending import choose_blend_weights
from sageserve_training.heads.boosting import MAX_LABEL_COUNT, Ensemble, TreeFitter
from sageserve_training.heads.features import iter_feature_pages
from sageserve_training.heads.perceptron import Perceptron, fit_perceptron
from sageserve_training.heads.rows import FeatureRows
from sageserve_training.heads.selection import add_aggregates
from sageserve_training.hyperparameters import choose_encoder_preset
from sageserve_training.metrics import subsample
from sageserve_training.options import TrainOptions
from sageserve_training.tasks.task import SupervisedTask
from sageserve_training.training_graph import TrainingGraph
from sageserve_training.training_setup import create_task

_MIN_TRAINING_ROWS, _MIN_VALIDATION_ROWS = 50, 10
_MAX_ROWS, _MAX_FEATURE_VALUES = 500_000, 2**26
_MAX_TYPICAL_ROWS = 8192
_MIN_GAIN_OVER_PRIOR = 0.002  # of the held-out loss. A part with less could only make the others less confident.
_HELD_OUT_FRACTION = 0.2  # of the training rows, where the val split is not used


class _Parts(NamedTuple):
    perceptron: Perceptron | None
    ensemble: Ensemble | None


class _Blend(NamedTuple):
    """The weights of the three terms of the logits. They add up to 1."""

    vector: float
    perceptron: float
    trees: float


def fit_heads(
    data: Dataset, options: TrainOptions, network: Model, on_stage: Callable[[str], object] = lambda _: None
) -> tuple[Model, Model | None]:
    """Return the model to publish and, if that was fitted on the val split too, one that was not.

    Held-out rows choose the parts' sizes and weights, and the parts are then fitted again with those rows. With
    `epochs`, or too few val rows, the held-out rows are the last of the train split. `data` is a graph of records.
    """
    task = create_task(TrainingGraph(data), choose_encoder_preset(options, data))
    assert isinstance(task, SupervisedTask)
    if len(task.training_rows) < _MIN_TRAINING_ROWS:
        return network, None
    model = add_aggregates(network, task.graph, task.examples.take(task.training_rows))
    if not (model.spec.aggregates and model.spec.aggregates.width):
        return network, None
    uses_validation = options.epochs is None and len(task.validation_rows) >= _MIN_VALIDATION_ROWS
    fitter = _HeadFitter(model, task, VAL if uses_validation else TRAIN, on_stage)
    parts = fitter.fit_parts()
    blend = fitter.choose_blend(parts)
    if blend.vector == 1:
        return network, None
    published = fitter.assemble_model(fitter.refit_parts(parts, blend), blend)
    if not uses_validation:
        return published, None
    published.provenance[REFITTED_ON_VALIDATION] = True
    return published, fitter.assemble_model(parts, blend)


class _HeadFitter:
    def __init__(
        self, model: Model, task: SupervisedTask, held_out_split: int, on_stage: Callable[[str], object]
    ) -> None:
        assert model.spec.aggregates
        self._model, self._task, self._held_out_split, self._on_stage = model, task, held_out_split, on_stage
        self._aggregates = model.spec.aggregates
        fitting_rows, held_out_rows = self._select_rows()
        features = np.empty((len(fitting_rows) + len(held_out_rows), self._aggregates.width), np.float32)
        self._rows = FeatureRows(features, task.get_targets(np.append(fitting_rows, held_out_rows)))
        self._fitting, held_out = self._rows.split(len(fitting_rows))
        self._fill_features(self._fitting.features, fitting_rows, TRAIN)
        self._fill_features(held_out.features, held_out_rows, held_out_split)
        selected = subsample(np.arange(len(held_out_rows)), task.hyperparameters.max_validation_rows)
        self._stopping = FeatureRows(held_out.features[selected], held_out.targets[selected])
        self._stopping_examples = task.examples.take(held_out_rows[selected])
        self._tree_fitter = TreeFitter(model.spec, task, lambda: on_stage("trees"))

    def fit_parts(self) -> _Parts:
        has_trees = self._rows.targets.shape[1] <= MAX_LABEL_COUNT
        return _Parts(
            fit_perceptron(self._model.spec, self._task, self._fitting, self._stopping, self._on_stage),
            self._tree_fitter.fit(self._fitting, self._stopping) if has_trees else None,
        )

    def choose_blend(self, parts: _Parts) -> _Blend:
        model, task, (features, targets) = self._model, self._task, self._stopping
        embedder = Embedder(model, task.graph, task.graph.get_hidden_edges(self._held_out_split))
        vectors = embedder.embed(self._stopping_examples.nodes, self._stopping_examples.times)
        logits = {"vector": model.compute_network_logits(vectors, features)}
        if parts.perceptron:
            logits["perceptron"] = parts.perceptron.compute_logits(features)
        if parts.ensemble:
            logits["trees"] = trees.evaluate_trees(parts.ensemble.weights, features, targets.shape[1])

        def compute_row_losses(outputs: Floats) -> np.ndarray:
            return np.asarray(task.compute_row_losses(task.standardize(outputs), targets))

        prior_logits = np.tile(task.compute_prior_logits(), (len(targets), 1))
        max_loss = (1 - _MIN_GAIN_OVER_PRIOR) * np.mean(task.compute_row_losses(prior_logits, targets))
        logits = {
            name: each
            for name, each in logits.items()
            if name == "vector" or compute_row_losses(each).mean() < max_loss
        }
        weights = choose_blend_weights(list(logits.values()), compute_row_losses)
        # Which part is best varies between periods, so the weights move halfway to equal ones. Rows of the train
        # split overstate the layers' term, so they drop no other.
        is_retained = (weights > 0) | (self._held_out_split == TRAIN)
        weights = (weights + is_retained / is_retained.sum()) / 2
        return _Blend(**dict.fromkeys(_Blend._fields, 0.0) | dict(zip(logits, weights.tolist())))

    def refit_parts(self, parts: _Parts, blend: _Blend) -> _Parts:
        perceptron = ensemble = None
        if parts.perceptron and blend.perceptron:
            step_count = parts.perceptron.step_count
            perceptron = fit_perceptron(self._model.spec, self._task, self._rows, None, self._on_stage, step_count)
        if parts.ensemble and blend.trees:
            ensemble = self._tree_fitter.fit(self._rows, None, parts.ensemble.sizes)
        return _Parts(perceptron, ensemble)

    def assemble_model(self, parts: _Parts, blend: _Blend) -> Model:
        """The weights of the network's two terms are folded into their last steps."""
        model = self._model
        spec, weights = model.spec, model.weights | {TYPICAL_FEATURES: self._compute_typical_features()}
        if (perceptron := parts.perceptron) and blend.perceptron:
            input_count, share = len(perceptron.weights[INPUT_COLUMNS]), blend.perceptron / (1 - blend.trees)
            spec = replace(spec, aggregates=replace(self._aggregates, input_count=input_count, steps=perceptron.steps))
            weights = scale_linear_step(weights, "classifier.steps.0", 1 - share)
            weights |= scale_linear_step(
                perceptron.weights, f"{AGGREGATE_HEAD}.steps.{len(perceptron.steps) - 1}", share
            )
        if parts.ensemble and blend.trees:
            weights |= parts.ensemble.weights
            spec = replace(spec, trees=trees.TreesSpec.from_weights(weights, blend.trees))
        return Model(spec, weights, model.provenance | {"blend": blend._asdict()})

    def _select_rows(self) -> tuple[Ints, Ints]:
        """Return the rows to fit on and the held-out ones, each in order of time, and within a budget of memory."""
        task = self._task
        rows = task.training_rows
        if self._held_out_split == VAL:
            rows = np.append(rows, task.validation_rows)
        max_count = min(_MAX_ROWS, _MAX_FEATURE_VALUES // self._aggregates.width)
        rng = np.random.default_rng(task.hyperparameters.seed)
        rows = rng.permutation(rows)
        rows = rows[np.argsort(task.examples.times[rows], kind="stable")]
        is_held_out = task.examples.split[rows] == VAL
        if self._held_out_split == TRAIN:
            is_held_out = np.arange(len(rows)) >= (1 - _HELD_OUT_FRACTION) * len(rows)
        fraction = min(1, max_count / len(rows))

        def select(candidates: Ints, min_count: int) -> Ints:
            count = max(min_count, round(fraction * len(candidates)))
            return candidates[subsample(np.arange(len(candidates)), count, rng)]

        min_count = task.hyperparameters.max_validation_rows
        return select(rows[~is_held_out], min_count), select(rows[is_held_out], min_count)

    def _fill_features(self, features: Floats, rows: Ints, split: int) -> None:
        graph, examples = self._task.graph, self._task.examples.take(rows)
        pages = iter_feature_pages(self._model, graph, examples.nodes, examples.times, graph.get_hidden_edges(split))
        for page, page_features in pages:
            features[page] = page_features
            self._on_stage("aggregates")

    def _compute_typical_features(self) -> Floats:
        """Return each number's median, and each category's most frequent code, which is 0."""
        features = self._fitting.features
        with warnings.catch_warnings(action="ignore"):  # a feature may have no value at all
            medians = np.nanquantile(features[:: 1 + len(features) // _MAX_TYPICAL_ROWS], 0.5, axis=0, method="lower")
        is_category = [position.transform == CATEGORY for position in build_layout(self._model.spec).positions]
        return np.where(is_category, 0, np.nan_to_num(medians)).astype(np.float32)
