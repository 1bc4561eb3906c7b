"""Measuring the distributions from which a server reports drift."""

import numpy as np

from sageserve_model_store.drift.reference import encode_references
from sageserve_model_store.drift.values import PREDICTIONS, Group, Values, read_columns, read_predictions
from sageserve_model_store.model import Model
from sageserve_model_store.spec import KindSpec
from sageserve_tables.dataset import TEST, TRAIN, VAL, Dataset, Examples
from sageserve_training.example_logits import compute_example_logits
from sageserve_training.metrics import subsample
from sageserve_training.training_graph import TrainingGraph, get_node_inputs, mask_held_out_nodes

_MAX_ROWS_PER_KIND, _MAX_VALUES_PER_KIND = 10_000, 2**21
_MIN_SCORED_ROWS, _MAX_SCORED_ROWS = 100, 1000


def measure_drift_reference(model: Model, data: Dataset) -> str:
    """Return the value of `DRIFT_REFERENCE` for `model`, which must be the one that is published. No label is read."""
    values_by_group = {
        Group(False, kind.name): values
        for kind in model.spec.kinds
        if (kind.columns or data.schema.is_dense) and (values := _read_training_rows(model, data, kind))
    }
    if model.spec.classifier and data.examples:
        examples, hidden_edges = _select_scored_examples(data.examples), np.zeros(len(data.edges), np.bool_)
        logits = compute_example_logits(model, TrainingGraph(data), examples, hidden_edges)
        values_by_group[PREDICTIONS] = read_predictions(model, model.activate(logits))
    return encode_references(values_by_group)


def _read_training_rows(model: Model, data: Dataset, kind: KindSpec) -> Values | None:
    """Read the kind's training examples as of their times or, if it has none, its nodes that were not held out."""
    kind_index, examples = data.schema.kind_numbers[kind.name], data.examples
    width = sum(column.width or 1 for column in data.schema.kinds[kind_index].columns)
    max_rows = min(_MAX_ROWS_PER_KIND, max(_MAX_VALUES_PER_KIND // width, _MIN_SCORED_ROWS))
    if examples and (is_selected := (examples.split == TRAIN) & (data.kinds[examples.nodes] == kind_index)).any():
        rows = subsample(np.flatnonzero(is_selected), max_rows)
        nodes, times = examples.nodes[rows], examples.times[rows] if data.schema.timed else None
    else:
        is_selected = (data.kinds == kind_index) & ~mask_held_out_nodes(data, TRAIN)
        nodes, times = subsample(np.flatnonzero(is_selected), max_rows), None
    if not len(nodes):
        return None
    return read_columns(model, data.schema, kind, get_node_inputs(data, nodes, times, is_own=True))


def _select_scored_examples(examples: Examples) -> Examples:
    """Prefer rows that the model was not fitted on, since it is more confident on the others than it is in service."""
    for splits in [TEST], [TEST, VAL], [TEST, VAL, TRAIN]:
        if len(rows := np.flatnonzero(np.isin(examples.split, splits))) >= _MIN_SCORED_ROWS:
            break
    return examples.take(subsample(rows, _MAX_SCORED_ROWS))
