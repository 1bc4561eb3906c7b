"""Fresh random samples in every step, for a model with a single untimed sample and no learned encoder."""

import numpy as np

from sageserve_kernels.arrays import Floats, allocate_aligned
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_model_store.model import Model
from sageserve_training.architecture import can_average_inputs
from sageserve_training.samplers.batch import NO_INDICES, Batch, KindInputs, KindRuns, Seeds, create_dropout_masks
from sageserve_training.samplers.random_kernels import Block, compute_masked_means, deduplicate_nodes, sample_neighbors
from sageserve_training.scaling import scale_features
from sageserve_training.training_graph import TrainingGraph

_MASK_POOL_SIZE = 4096


class RandomSampler:
    """Each level's nodes are a prefix of the level below, so row i is the same node in all. Not thread-safe."""

    caches_validation_batches = False  # they hold dense features, and are cheap to sample again

    def __init__(
        self, graph: TrainingGraph, model: Model, input_dropout: float = 0.0, scaled_features: Floats | None = None
    ) -> None:
        self._graph = graph
        self._spec = model.spec
        self._input_dropout = input_dropout
        self._features = (
            scale_features(model.scaling, graph.data.features) if scaled_features is None else scaled_features
        )
        self._positions = np.full(len(self._features), -1, np.int32)

    def create_batch(self, seeds: Seeds, rng: np.random.Generator | None = None) -> Batch:
        is_training = rng is not None
        rng = rng or np.random.default_rng(0)
        adjacency = self._graph.get_adjacency(seeds.split)
        masks = create_dropout_masks(rng, _MASK_POOL_SIZE + self._features.shape[1], self._input_dropout * is_training)
        nodes = seeds.nodes.astype(np.int32)
        input_means = np.empty((0, 0), np.float32)
        layers = []
        for index, layer in reversed(list(enumerate(self._spec.layers))):
            self_count = AGGREGATORS[layer.aggregator].self_count
            block = sample_neighbors(adjacency, nodes, layer.fanout or 0, self_count, rng, is_training)
            own = np.arange(len(nodes), dtype=np.int32)
            summaries = np.empty((len(nodes), 0), np.float32)
            if index == 0 and can_average_inputs(self._spec):
                input_means = self._compute_means(block, masks, rng)
                layers.append((KindRuns(own, NO_INDICES, NO_INDICES, summaries),))
            else:
                nodes = deduplicate_nodes(nodes, block.members, self._positions)
                layers.append((KindRuns(own, own.repeat(np.diff(block.offsets)), block.members, summaries),))
        inputs = KindInputs(self._compute_means(Block(np.arange(len(nodes) + 1), nodes), masks, rng))
        return Batch(
            NO_INDICES, (inputs,), input_means, tuple(layers[::-1]), np.arange(len(seeds.nodes), dtype=np.int32)
        )

    def _compute_means(self, block: Block, masks: Floats, rng: np.random.Generator) -> Floats:
        # TensorFlow shares the memory of an aligned array, and copies any other.
        means = allocate_aligned((len(block.offsets) - 1, self._features.shape[1]), np.float32, np.empty)
        compute_masked_means(self._features, block, masks, rng, means)
        return means
