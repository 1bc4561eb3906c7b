"""Rotating a new model's vectors to match those of an earlier model."""

from dataclasses import replace

import numpy as np
from scipy.linalg import orthogonal_procrustes

from sageserve.errors import InvalidInputError
from sageserve_model_store.layers.steps import StepSpec
from sageserve_model_store.model import Model
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_tables.dataset import TRAIN, Dataset
from sageserve_training.embedder import Embedder
from sageserve_training.hyperparameters import get_dimension
from sageserve_training.options import TrainOptions
from sageserve_training.training_graph import TrainingGraph, mask_held_out_nodes

_MAX_ANCHORS = 50_000
_HEAD_INPUT_MATRICES = {"classifier.direct", "classifier.hidden", "classifier.steps.0.weight"}


def require_alignable(reference: Model, data: Dataset, options: TrainOptions) -> None:
    SchemaBinding(reference, data.schema)
    if (dimension := get_dimension(data, options)) != reference.spec.dimension:
        raise InvalidInputError(
            f"`align_to` needs `dim` {reference.spec.dimension}, the length of that version's vectors; "
            f"`dim` is {dimension}."
        )


def align_model(model: Model, reference: Model, data: Dataset) -> Model:
    """Fit an orthogonal map on the training nodes, and fold it into the last layer and the classifier.

    The map preserves lengths and angles, so the model's own similarities and predictions do not change.
    """
    graph = TrainingGraph(data)
    embedders = [Embedder(each, graph, graph.get_hidden_edges(TRAIN)) for each in (model, reference)]
    nodes = np.flatnonzero(~mask_held_out_nodes(data, TRAIN) & data.embeddable)
    nodes = np.random.default_rng(0).permutation(nodes[embedders[1].mask_supported_nodes(nodes)])[:_MAX_ANCHORS]
    new, old = (embedders.pop(0).embed(nodes, data.times[nodes]).astype(np.float64) for _ in range(2))
    rotation = orthogonal_procrustes(new, old)[0]
    lengths = np.linalg.norm(new, axis=1) * np.linalg.norm(old, axis=1)
    cosine = float(np.mean(np.vecdot(new @ rotation, old) / np.maximum(lengths, 1e-30)))
    provenance = model.provenance | {"aligned_to": reference.id, "alignment_cosine": cosine}
    return replace(_rotate_outputs(model, rotation), provenance=provenance)


def _rotate_outputs(model: Model, rotation: np.ndarray) -> Model:
    spec, weights = model.spec, dict(model.weights)
    *hidden_layers, last = spec.layers
    groups = [spec.get_group_name(f"layers.{len(hidden_layers)}", kind) for kind in range(len(spec.kinds))]
    if last.steps or last.relu:  # these do not commute with a rotation, so it becomes a final step
        steps = last.all_steps
        for step in (f"{group}.steps.{len(steps)}" for group in groups):
            weights[f"{step}.weight"] = rotation.astype(np.float32)
            weights[f"{step}.bias"] = np.zeros(len(rotation), np.float32)
        last = replace(last, steps=(*steps, StepSpec("linear", len(rotation))), relu=False, normalize="none")
    else:
        names = {f"{group}.{name}" for group in groups for name in ("self", "neighbor", "summaries", "bias")}
        weights |= {name: (weights[name] @ rotation).astype(np.float32) for name in weights.keys() & names}
    weights |= {name: (rotation.T @ weights[name]).astype(np.float32) for name in weights.keys() & _HEAD_INPUT_MATRICES}
    return Model(replace(spec, layers=(*hidden_layers, last)), weights)
