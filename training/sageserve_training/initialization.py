"""Initial values of the trainable weights."""

import numpy as np
import scipy.sparse
from sklearn.utils.extmath import randomized_svd

from sageserve_graph_store.adjacency import Adjacency
from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.spec import TOKENS, ModelSpec
from sageserve_training.samplers.random_kernels import deduplicate_nodes, sample_neighbors

_MAX_SMOOTHED_VALUES = 2**24
_SMOOTHING_HOPS = 3
_SMOOTHING_FANOUT = 25
_SPECTRAL_NOISE_GAIN = 0.05  # of the random initialization that is added, to break symmetry and avoid dead units
_TOKEN_STANDARD_DEVIATION = 0.05
_IDENTITY_NOISE_GAIN = 0.1
_SUMMARY_GAIN = 0.3


def initialize_glorot(spec: ModelSpec, rng: np.random.Generator) -> dict[str, Floats]:
    """Return Glorot-uniform matrices, zero biases, and ones for the scales of norms."""
    shapes = {name: shape for name, shape in spec.compute_shapes().items() if not name.startswith("scaling.")}
    bounds = {name: np.sqrt(6 / sum(shape)) if len(shape) == 2 else 0 for name, shape in shapes.items()}
    weights = {name: rng.uniform(-bound, bound, shapes[name]).astype(np.float32) for name, bound in bounds.items()}
    return weights | {name: np.ones(shapes[name], np.float32) for name in weights if name.endswith(".scale")}


def initialize_near_identity(spec: ModelSpec, rng: np.random.Generator) -> dict[str, Floats]:
    """Return random weights in which each hidden layer is near the identity, so further hops start with no effect."""
    weights = {}
    shapes = {name: shape for name, shape in spec.compute_shapes().items() if not name.startswith("scaling.")}
    for name, shape in shapes.items():
        group, _, matrix = name.rpartition(".")
        fan = sum(shape)
        if matrix in ("self", "neighbor"):  # the two are blocks of one linear map
            fan = shape[1] + sum(shapes.get(f"{group}.{block}", (0,))[0] for block in ("self", "neighbor"))
        if name == TOKENS:
            values = _TOKEN_STANDARD_DEVIATION * rng.standard_normal(shape)
        elif len(shape) == 2:
            gain = _SUMMARY_GAIN if matrix == "summaries" else 1
            values = rng.uniform(-1, 1, shape) * np.sqrt(6 / max(1, fan)) * gain
        else:
            values = np.full(shape, matrix == "scale")
        weights[name] = values.astype(np.float32)
    for index, layer in enumerate(spec.layers[:-1]):
        for group in (spec.get_group_name(f"layers.{index}", kind) for kind in range(len(spec.kinds))):
            if f"{group}.self" in weights:
                for name in weights.keys() & {f"{group}.self", f"{group}.neighbor"}:
                    weights[name] *= np.float32(_IDENTITY_NOISE_GAIN)
                if not layer.has_residual:
                    weights[f"{group}.self"] += np.eye(layer.output_width, dtype=np.float32)
    return weights


def initialize_spectral(spec: ModelSpec, rng: np.random.Generator, directions: Floats) -> dict[str, Floats]:
    """Return weights for linear aggregators that smooth the inputs over the graph and project them on `directions`.

    Each value passes a ReLU without loss, as its positive part and its negative part.
    """
    weights = initialize_glorot(spec, rng)
    identity = np.eye(directions.shape[1])
    input_basis: np.ndarray = directions
    for index, layer in enumerate(spec.layers):
        if layer.relu:
            output_basis = np.hstack([identity, -identity])
        else:
            output_basis = np.linalg.qr(rng.standard_normal((layer.output_width, len(identity))))[0].T
        matrix = input_basis @ output_basis
        input_basis = output_basis.T
        for name in weights.keys() & {f"layers.{index}.self", f"layers.{index}.neighbor"}:
            weights[name] *= _SPECTRAL_NOISE_GAIN
            weights[name][: matrix.shape[0], : matrix.shape[1]] += matrix
    return weights


def compute_principal_directions(inputs: Floats, graph: Adjacency, rows: Ints, max_count: int) -> Floats:
    """Return (input_width, up to `max_count`): the principal directions of `rows`, after smoothing over the graph."""
    rng = np.random.default_rng(0)
    nodes = rows[:: 1 + len(rows) * inputs.shape[1] // _MAX_SMOOTHED_VALUES].astype(np.int32)
    positions = np.full(len(inputs), -1, np.int32)
    hops = []
    for _ in range(_SMOOTHING_HOPS):
        if len(nodes) * inputs.shape[1] > _MAX_SMOOTHED_VALUES:
            break
        offsets, members = sample_neighbors(graph, nodes, _SMOOTHING_FANOUT, 1, rng, False)
        nodes = deduplicate_nodes(nodes, members, positions)
        sizes = np.diff(offsets)
        hops.append(scipy.sparse.csr_array((np.float32(1 / sizes).repeat(sizes), members, offsets)))
    smoothed = inputs[nodes]
    for means in reversed(hops):
        smoothed = means @ smoothed
    smoothed -= smoothed.mean(axis=0)
    return np.ascontiguousarray(randomized_svd(smoothed, max_count, n_iter=3, random_state=0)[2].T)
