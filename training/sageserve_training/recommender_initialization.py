"""A recommender's initial weights, in closed form.

A user's vector is the mean of their items' vectors, which come from a shrunken SVD of the interaction matrix. That is
a low-rank ridge regression of items on items, and ranks about as well as the full one. Each category or word counts as
one more user, who has the items that contain it. Each item's columns are then regressed onto its vector, so that a new
item starts near similar ones. With few users this is hard to improve on, and gradient steps are kept only if they do.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse
from sklearn.linear_model import Ridge
from sklearn.utils.extmath import randomized_svd

from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.encoders.inputs import FROM_ID, Tokens
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_model_store.layers.summaries import DEGREE_STEPS, get_summary_width
from sageserve_model_store.model import Model
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_model_store.spec import TOKENS
from sageserve_tables.dataset import Dataset
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.training_graph import get_node_inputs

_ACTIVITY_DAMPING = 0.25  # so that the most active users do not dominate the SVD
_COLUMN_SHRINKAGE = 1.0
_MAX_REGRESSED_ITEMS = 50_000
_MAX_DIRECT_SOLVER_SIZE = 5000  # of the items or of their inputs, whichever are fewer
_TOP_SCORE = 6.0  # of the median user, which suits a softmax
_NOISE_GAIN = 0.02  # of the random initialization that is added


def has_closed_form(hyperparameters: Hyperparameters) -> bool:
    """The closed form needs one layer, with a self matrix and an aggregator that has no weights."""
    aggregator = AGGREGATORS[hyperparameters.aggregator]
    return len(hyperparameters.fanouts) == 1 and aggregator.has_self_term and not aggregator.compute_shapes(1, 1)


def initialize_recommender(
    model: Model, data: Dataset, edges: Ints, hyperparameters: Hyperparameters, noise_gain: float = _NOISE_GAIN
) -> Model:
    """`edges` are the indices of the training interactions in `data.edges`. A pair has the weight of its latest."""
    spec, dim = model.spec, hyperparameters.dim
    is_symmetric = data.schema.symmetric[data.edges.relations[edges[0]]]
    edges = edges[np.argsort(-data.edges.times[edges], kind="stable")]
    pairs = data.edges.sources[edges].astype(np.int64) * len(data.ids) + data.edges.targets[edges]
    edges = edges[np.unique(pairs, return_index=True)[1]]
    sources, targets = data.edges.sources[edges], data.edges.targets[edges]
    exponent = max((side.weight_exponent for kind in spec.kinds for side in kind.sides), default=0)
    strengths = data.edges.weights[edges] ** exponent
    strengths /= strengths.mean()
    if is_symmetric:
        sources, targets, strengths = np.append(sources, targets), np.append(targets, sources), np.tile(strengths, 2)
    users, rows = np.unique(sources, return_inverse=True)
    items, columns = np.unique(targets, return_inverse=True)
    interactions = scipy.sparse.csr_array((strengths, (rows, columns)), (len(users), len(items)))
    user_kind, item_kind = int(data.kinds[users[0]]), int(data.kinds[items[0]])
    numbers, tokens = SchemaBinding(model, data.schema).read_inputs(item_kind, get_node_inputs(data, items))
    vectors = _compute_item_vectors(interactions, _build_bags(tokens, len(items))[1], hyperparameters)
    user_vectors = (interactions @ vectors) / interactions.sum(axis=1)[:, None]
    mean_item = (interactions.sum(axis=0) @ vectors) / interactions.sum()
    top_score = np.median((user_vectors[:256] @ vectors.T).max(axis=1))
    vectors *= np.sqrt(_TOP_SCORE / top_score)
    mean_item *= np.sqrt(_TOP_SCORE / top_score)

    weights = {
        name: value * np.float32(noise_gain) if value.ndim == 2 or name.endswith(".bias") else value.copy()
        for name, value in model.weights.items()
    }
    _fit_item_encoder(weights, spec.get_group_name("encoder", item_kind), numbers, tokens, vectors)
    identity = np.eye(dim, dtype=np.float32)
    if not spec.layers[0].has_residual:
        weights[f"{spec.get_group_name('layers.0', item_kind)}.self"] += identity
    group = spec.get_group_name("layers.0", user_kind)
    item_side_name = f"rev_{spec.recommends}" if user_kind == item_kind and not is_symmetric else spec.recommends
    run_count = summary_offset = 0
    for side in spec.kinds[user_kind].sides:
        run_count += 1 + len(side.windows)
        if side.name == item_side_name:
            weights[f"{group}.neighbor"][(run_count - 1) * dim : run_count * dim] += identity
            # A prior of `prior_item_count` mean items, whose weight falls as the user's degree grows.
            prior = hyperparameters.prior_item_count / np.maximum(2.0 ** np.arange(DEGREE_STEPS + 1) - 1, 1)
            weights[f"{group}.bias"] += np.float32(prior[0]) * mean_item
            degree_rows = slice(summary_offset, summary_offset + DEGREE_STEPS)
            weights[f"{group}.summaries"][degree_rows] += np.outer(np.diff(prior), mean_item)
        summary_offset += side.summarized * get_summary_width(side.timed)
    return replace(model, weights=weights)


def _build_bags(tokens: Tokens, item_count: int) -> tuple[Ints, scipy.sparse.csr_array]:
    """Return the distinct rows of the tokens that are not ids, and their sparse (items, tokens) weights."""
    is_column = tokens.columns != FROM_ID
    token_rows, indices = np.unique(tokens.values[is_column], return_inverse=True)
    entries = tokens.weights[is_column], (tokens.owners[is_column], indices)
    return token_rows, scipy.sparse.csr_array(entries, (item_count, len(token_rows)))


def _damp_rows(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    return scipy.sparse.diags_array(matrix.sum(axis=1) ** -_ACTIVITY_DAMPING) @ matrix


def _compute_item_vectors(
    interactions: scipy.sparse.csr_array, bags: scipy.sparse.csr_array, hyperparameters: Hyperparameters
) -> Floats:
    damped = _damp_rows(interactions)
    shrinkage = hyperparameters.svd_shrinkage * np.square(damped.data).sum() / min(damped.shape)
    damped = scipy.sparse.vstack([damped, _damp_rows(bags.T.tocsr().sign())], "csr")
    _, values, directions = randomized_svd(damped, min(hyperparameters.dim, *damped.shape), n_iter=5, random_state=0)
    vectors = np.zeros((damped.shape[1], hyperparameters.dim), np.float32)
    vectors[:, : len(values)] = directions.T * np.sqrt(values**2 / (values**2 + shrinkage))
    return vectors


def _fit_item_encoder(weights: dict[str, Floats], group: str, numbers: Floats, tokens: Tokens, vectors: Floats) -> None:
    """Regress `vectors` on the items' columns, and store each residual as the vector of the item's id."""
    is_id = tokens.columns == FROM_ID
    token_rows, bags = _build_bags(tokens, len(vectors))
    columns = scipy.sparse.hstack(
        [np.ones((len(vectors), 1), np.float32), scipy.sparse.csr_array(numbers), bags], "csr"
    )
    rows = np.random.default_rng(0).permutation(len(vectors))[:_MAX_REGRESSED_ITEMS]
    # The iterative solver takes the targets one at a time, which is far slower unless the direct one is too large.
    solver = "cholesky" if min(len(rows), columns.shape[1]) <= _MAX_DIRECT_SOLVER_SIZE else "sparse_cg"
    ridge = Ridge(_COLUMN_SHRINKAGE, fit_intercept=False, solver=solver, max_iter=50)
    coefficients = ridge.fit(columns[rows].astype(np.float64), vectors[rows]).coef_.reshape(vectors.shape[1], -1).T
    bias, number_weights, token_vectors = np.split(coefficients, [1, 1 + numbers.shape[1]])
    weights[f"{group}.steps.0.bias"][:] = bias[0]
    weights[f"{group}.steps.0.weight"][:] = number_weights
    weights[TOKENS][token_rows] = token_vectors
    weights[TOKENS][tokens.values[is_id]] = (vectors - columns @ coefficients.astype(np.float32))[tokens.owners[is_id]]
