"""The logits that a server would have computed for a data set's examples."""

import numpy as np

from sageserve_kernels.arrays import Flags, Floats
from sageserve_model_store.model import Model
from sageserve_tables.dataset import Examples
from sageserve_training.embedder import Embedder
from sageserve_training.heads.features import iter_feature_pages
from sageserve_training.training_graph import TrainingGraph


def compute_example_logits(model: Model, graph: TrainingGraph, examples: Examples, hidden_edges: Flags) -> Floats:
    """Return (example_count, label_count), before calibration."""
    nodes, times = examples.nodes, examples.times
    logits = np.empty((len(nodes), len(model.require_classifier().labels)), np.float32)
    if not len(nodes):
        return logits
    vectors = Embedder(model, graph, hidden_edges).embed(nodes, times)
    if not model.spec.aggregates:
        return model.compute_blended_logits(vectors, vectors[:, :0])
    for page, features in iter_feature_pages(model, graph, nodes, times, hidden_edges):
        logits[page] = model.compute_blended_logits(vectors[page], features)
    return logits
