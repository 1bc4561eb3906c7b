"""Scoring a model on held-out rows, each as the service would have seen it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_graph_store import timestamps
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_model_store.heads.classifier import decide
from sageserve_model_store.layers.ops import NUMPY
from sageserve_model_store.model import Model
from sageserve_tables.dataset import TEST, TRAIN, Dataset, Examples, Labels, has_times
from sageserve_training import baselines, metrics
from sageserve_training.embedder import Embedder
from sageserve_training.evaluation_result import Evaluation
from sageserve_training.heads.features import iter_feature_pages
from sageserve_training.link_evaluation import evaluate_held_out_links, score_links_of_held_out_nodes
from sageserve_training.metrics import Scores, subsample
from sageserve_training.probability_metrics import find_thresholds, measure_calibration
from sageserve_training.ranking.evaluation import evaluate_ranking
from sageserve_training.training_graph import TrainingGraph, mask_held_out_nodes, mask_incident_edges

EDGE_COUNTS = (0, 1, 3)
_MAX_PROBE_ROWS = 20_000
_MAX_SCORED_NODES = 50_000
_MAX_RARE_FRACTION = 0.4
_PERIOD_COUNT = 6


def evaluate(
    model: Model, data: Dataset, split: int = TEST, on_stage: Callable[[str], object] = lambda _: None
) -> Evaluation:
    graph, examples = TrainingGraph(data), data.examples
    if model.spec.recommends:
        return evaluate_ranking(model, graph, split, on_stage)
    # Unsupervised training holds out nodes if they are dense vectors, and otherwise links.
    holds_out_nodes = data.schema.is_dense
    if examples is None and not holds_out_nodes:
        return evaluate_held_out_links(model, graph, split)
    if holds_out_nodes and not (data.split == split).any():
        raise InvalidInputError("No node is in that split, so there is nothing to score. Check the split column.")
    on_stage("embedding")
    required_splits = [split] if model.spec.classifier else [TRAIN, split]  # a probe needs training rows
    if examples and (not holds_out_nodes or np.isin(required_splits, examples.split).all()):
        result = _ExampleScorer(model, graph, examples, split, on_stage).score_examples()
    else:
        nodes = subsample(np.flatnonzero((data.split == split) & data.embeddable), _MAX_SCORED_NODES)
        result = Evaluation.from_vectors(len(nodes), Embedder(model, graph).embed(nodes))
    # A subgraph of labelled examples has the neighbourhood of only one endpoint of each edge.
    if holds_out_nodes and not (data.is_subgraph and examples):
        on_stage("held-out links")
        result.link_auc, result.unseen_end_share = score_links_of_held_out_nodes(model, graph, split)
    return result


def find_rarer_training_label(data: Dataset) -> str | None:
    """Return the rarer label of the train split, or on a tie the later name. None unless the split has two labels.

    For a window's boolean target it is always true, which is the outcome that the task asks about.
    """
    examples = data.examples
    if examples is None or examples.labels is None or examples.labels.multi_label:
        return None
    names, known, values = examples.labels
    if data.horizon and names == ("false", "true"):
        return "true"
    classes, counts = np.unique(values[known & (examples.split == TRAIN)], return_counts=True)
    return names[classes[int(counts[1] <= counts[0])]] if len(classes) == 2 else None


class _ExampleScorer:
    """Scores the labels or the numbers of one split, for the model and for the baseline."""

    def __init__(
        self, model: Model, graph: TrainingGraph, examples: Examples, split: int, on_stage: Callable[[str], object]
    ) -> None:
        self._model, self._graph, self._examples, self._split, self._on_stage = model, graph, examples, split, on_stage
        data = self._data = graph.data
        self._rows = np.flatnonzero(examples.split == split)
        if not len(self._rows):
            raise InvalidInputError(
                "No labelled row is in that split, so there is nothing to score. Check the split column."
            )
        self._training_rows = baselines.select_training_rows(data, examples)
        if examples.labels and not len(self._training_rows):
            self._examples = examples._replace(labels=_add_model_labels(examples.labels, model))
        self._class_weights: Sequence[float] = ()  # the model's, for each of the data's labels
        # A dense graph is scored with every edge. Otherwise the untimed nodes of later splits are hidden.
        hidden_nodes = mask_held_out_nodes(data, split) & (data.times == timestamps.NO_TIME)
        self._hidden_edges = None if data.schema.is_dense else mask_incident_edges(data, hidden_nodes)
        self._embedder = Embedder(model, graph, self._hidden_edges)
        if not self._embedder.mask_supported_nodes(examples.nodes[self._rows]).all():
            raise InvalidInputError("The labels are of a kind of node that the model was not trained on.")
        self._result = Evaluation.from_vectors(len(self._rows), self._embed_rows(self._rows))

    def score_examples(self) -> Evaluation:
        result, examples, rows, schema = self._result, self._examples, self._rows, self._data.schema
        ids = [self._data.ids[node].decode() for node in examples.nodes[rows].tolist()]
        result.predictions = {"id": ids, "time": [None] * len(rows)}
        predict, fit_baseline, score = self._prepare_labels() if examples.labels else self._prepare_numbers()
        if self._model.spec.aggregates and result.classifier == "own":
            by_part = {part: self._arrange_outputs(outputs) for part, outputs in self._predict_by_part().items()}
        else:
            by_part = {"model": predict(result.vectors)}
        predictions = by_part["model"]
        self._record_predictions(predictions)
        result.scores |= {part: score(rows, outputs, self._class_weights) for part, outputs in by_part.items()}
        if len(self._training_rows):
            self._on_stage("baseline")
            result.scores["features_only"] = score(rows, self._predict_with_baseline(fit_baseline), ())

        if has_times(times := examples.times[rows]):
            counted = schema.counted_time
            result.predictions["time"] = times / timestamps.SECOND if counted else times.astype("datetime64[us]")
            result.by_period = [
                {"from": timestamps.as_text(start, counted), "rows": len(each)}
                | score(rows[each], predictions[each], self._class_weights)
                for start, each in _split_into_periods(times)
            ]
        elif schema.timed:
            result.remarks.append("These labels have no times, so each saw the whole graph, including any later rows.")
        if schema.is_dense and (self._data.split != self._split).any():
            self._on_stage("nodes with few edges")
            self._score_with_few_edges(predict, score)
        return result

    def _predict_with_baseline(self, fit_baseline: _BaselineFitter) -> Floats:
        training_count = len(self._training_rows)
        nodes, times, *_ = self._examples.take(np.append(self._training_rows, self._rows))
        inputs, categories = baselines.build_input_matrix(self._data, nodes, times, training_count)
        return fit_baseline(inputs[:training_count], categories)(inputs[training_count:])

    def _embed_rows(self, rows: Ints) -> Floats:
        return self._embedder.embed(self._examples.nodes[rows], self._examples.times[rows])

    def _predict_by_part(self) -> dict[str, Floats]:
        """Return the outputs of a model that reads aggregates and, if it has trees, those of its two parts."""
        model, examples = self._model, self._examples.take(self._rows)
        assert self._hidden_edges is not None
        self._on_stage("aggregates")
        shape = len(self._rows), len(model.require_classifier().labels)
        outputs = defaultdict[str, Floats](lambda: np.empty(shape, np.float32))
        for page, features in iter_feature_pages(
            model, self._graph, examples.nodes, examples.times, self._hidden_edges
        ):
            vectors = self._result.vectors[page]
            outputs["model"][page] = model.predict_from_features(vectors, features)
            if model.spec.trees:
                outputs["network"][page] = model.activate(model.compute_network_logits(vectors, features))
                outputs["trees"][page] = model.activate(model.compute_tree_logits(features))
        return outputs

    def _arrange_outputs(self, outputs: Floats) -> Floats:
        """Return the model's numbers, or its probabilities with a column for each of the data's labels."""
        if not (labels := self._examples.labels):
            return outputs[:, 0]
        probabilities = np.zeros((len(outputs), len(labels.names)), np.float32)
        probabilities[:, [labels.names.index(label) for label in self._model.require_classifier().labels]] = outputs
        return probabilities

    def _prepare_labels(self) -> tuple[_Predictor, _BaselineFitter, _Scorer]:
        model, labels, training_rows = self._model, self._examples.labels, self._training_rows
        assert labels
        names, multi_label, head = labels.names, labels.multi_label, model.spec.classifier
        positive_label = model.provenance.get("positive_label")
        positive_label = positive_label if positive_label in names else find_rarer_training_label(self._data)
        self._result.positive_label = positive_label if len(names) == 2 else None
        positive = names.index(self._result.positive_label) if self._result.positive_label is not None else None

        has_head = head and not model.spec.predicts_number and head.multi_label == multi_label
        if head and has_head and set(head.labels) <= set(names):
            self._result.classifier = "own"
            if weights := dict(zip(head.labels, head.class_weights)):
                self._class_weights = [weights.get(name, 1.0) for name in names]

            def predict(vectors: Floats) -> Floats:
                return self._arrange_outputs(model.predict_probabilities(vectors))
        elif not len(training_rows):
            raise InvalidInputError(
                "The model does not predict these labels, and no labelled row is in the train split to fit a probe "
                "on. Check `label_column`."
            )
        else:
            self._on_stage("linear probe")
            self._result.classifier = "linear probe"
            probe_rows = subsample(training_rows, _MAX_PROBE_ROWS)
            unit_vectors = NUMPY.normalize(self._embed_rows(probe_rows))
            probe = baselines.fit_probe(unit_vectors, metrics.encode_one_hot(labels, probe_rows), multi_label)

            def predict(vectors: Floats) -> Floats:
                return probe(NUMPY.normalize(vectors))

        def fit_baseline(inputs: Floats, categories: Sequence[int]) -> _Predictor:
            truth = metrics.encode_one_hot(labels, training_rows)
            return baselines.fit_label_baseline(inputs, truth, multi_label, categories)

        def score(rows: Ints, probabilities: Floats, class_weights: Sequence[float]) -> Scores:
            truth = metrics.encode_one_hot(labels, rows)
            return metrics.score_labels(truth, probabilities, multi_label, positive, class_weights)

        return predict, fit_baseline, score

    def _prepare_numbers(self) -> tuple[_Predictor, _BaselineFitter, _Scorer]:
        numbers = self._examples.numbers
        assert numbers is not None
        if not self._model.spec.predicts_number:
            raise InvalidInputError("These labels are numbers, and this model does not predict one. Check `task`.")
        self._result.classifier = "own"
        loss = self._model.provenance.get("options", {}).get("loss", "absolute")
        return (
            self._model.predict_numbers,
            lambda inputs, categories: baselines.fit_number_baseline(
                inputs, numbers[self._training_rows], categories, loss
            ),
            lambda rows, predictions, _: metrics.score_numbers(numbers[rows], predictions),
        )

    def _record_predictions(self, predictions: Floats) -> None:
        result, labels = self._result, self._examples.labels
        if labels is None:
            result.predictions |= {"label": np.asarray(self._examples.numbers)[self._rows], "prediction": predictions}
            return
        names = labels.names

        def decode_labels(flags: Flags) -> list[Any]:
            return [list(compress(names, row)) if labels.multi_label else names[row.argmax()] for row in flags]

        truth = metrics.encode_one_hot(labels, self._rows)
        result.node_labels = [names[row.argmax()] if row.any() else "" for row in truth]
        result.predictions["label"] = decode_labels(truth)
        result.predictions["prediction"] = decode_labels(decide(predictions, labels.multi_label, self._class_weights))
        column = None if result.positive_label is None else names.index(result.positive_label)
        if result.classifier == "own":
            result.calibration = measure_calibration(truth, predictions, labels.multi_label, column)
        if column is not None:
            result.predictions["probability"] = predictions[:, column]
            result.predictions["positive_label"] = [result.positive_label] * len(truth)
            if truth[:, column].any():
                result.thresholds = find_thresholds(truth[:, column], predictions[:, column])
            if truth[:, column].mean() < _MAX_RARE_FRACTION:
                result.precision_at_recall = {recall: each["precision"] for recall, each in result.thresholds.items()}

    def _score_with_few_edges(self, predict: _Predictor, score: _Scorer) -> None:
        """Score each node as a new one, with only a few edges to nodes outside its split."""
        data, rows = self._data, subsample(self._rows, _MAX_SCORED_NODES)
        nodes, is_in_split = self._examples.nodes[rows], data.split == self._split
        adjacency = data.build_adjacency()
        neighbors = [adjacency.neighbors[adjacency.offsets[node] : adjacency.offsets[node + 1]] for node in nodes]
        neighbors = [each[~is_in_split[each]] for each in neighbors]
        embedder = Embedder(self._model, self._graph, mask_incident_edges(data, is_in_split))
        for count in EDGE_COUNTS:
            vectors = embedder.embed_with_links(nodes, [each[:count] for each in neighbors])
            self._result.scores[f"{count}_edges"] = score(rows, predict(vectors), self._class_weights)


type _Predictor = Callable[[Floats], Floats]
type _BaselineFitter = Callable[[Floats, Sequence[int]], _Predictor]  # takes the inputs and their categorical columns
# Takes rows of the examples, the predictions for them, and the class weights by which labels are decided.
type _Scorer = Callable[[Ints, Floats, Sequence[float]], Scores]


def _add_model_labels(labels: Labels, model: Model) -> Labels:
    """A short period's rows may lack some of the model's labels, or have only one each. Other labels are unchanged."""
    head = model.spec.classifier
    if not head or set(head.labels).isdisjoint(labels.names):
        return labels
    names = labels.names + tuple(name for name in head.labels if name not in labels.names)
    if not (head.multi_label or labels.multi_label):
        return labels._replace(names=names)
    flags = metrics.encode_one_hot(labels, np.arange(len(labels.known)))
    return Labels(names, labels.known, np.pad(flags, [(0, 0), (0, len(names) - len(labels.names))]))


def _split_into_periods(times: Ints) -> list[tuple[int, Ints]]:
    """Return the start time and the indices of each period. The periods have about equally many rows."""
    starts = np.unique(np.quantile(times, np.arange(_PERIOD_COUNT) / _PERIOD_COUNT, method="lower"))
    periods = np.searchsorted(starts, times, "right") - 1
    return [(int(start), np.flatnonzero(periods == period)) for period, start in enumerate(starts)]
