"""The features that a server would have computed for a data set's nodes."""

from collections.abc import Iterator

import numpy as np

from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_model_store.aggregates.encoder import SummaryEncoder
from sageserve_model_store.model import Model
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_tables.dataset import Dataset
from sageserve_training.samplers.windows import WindowSampler
from sageserve_training.training_graph import TrainingGraph

_NODES_PER_PAGE = 512


def iter_feature_pages(
    model: Model, graph: TrainingGraph, nodes: Ints, times: Ints, hidden_edges: Flags
) -> Iterator[tuple[Ints, Floats]]:
    """Yield indices into `nodes` with their features. Pages are in order of time, so their windows share rows."""
    binding = SchemaBinding(model, graph.data.schema)
    sampler, encoder = WindowSampler(graph, binding), SummaryEncoder(model, binding)
    order = np.argsort(times, kind="stable")
    for start in range(0, len(order), _NODES_PER_PAGE):
        page = order[start : start + _NODES_PER_PAGE]
        summaries = encoder.summarize(sampler.sample(nodes[page], times[page], hidden_edges))
        yield page, model.compute_features(summaries, resolve_times(graph.data, times[page]))


def resolve_times(data: Dataset, times: Ints) -> Ints:
    """An example with no time is answered just after the newest time, or at 0 if the graph has none."""
    return np.where(times == NO_TIME, 0 if data.newest_time == NO_TIME else data.newest_time + 1, times)
