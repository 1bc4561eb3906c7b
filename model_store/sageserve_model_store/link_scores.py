"""The similarity of two nodes, by the measure that their model was trained for."""

import numpy as np

from sageserve_kernels.arrays import Flags, Floats, Hashes
from sageserve_model_store.encoders import inputs
from sageserve_model_store.layers.ops import NUMPY
from sageserve_model_store.model import Model
from sageserve_model_store.spec import VOCABULARY


def get_recommended_relation(model: Model) -> str:
    return model.spec.recommends


def mask_learned_ids(model: Model, kind_name: str, hashes: Hashes) -> Flags:
    """Return which nodes of one kind the model has an id vector for. `hashes` are those of their ids."""
    is_learned = np.zeros(len(hashes), np.bool_)
    if model.spec.token_count:
        tokens = inputs.create_id_tokens(inputs.compute_salt(kind_name), hashes)
        is_learned[inputs.lookup_tokens(tokens, model.weights[VOCABULARY]).owners] = True
    return is_learned


def compute_link_scores(model: Model, sources: Floats, targets: Floats) -> Floats:
    """Score row by row, or one source against every target. In a recommender, length encodes popularity."""
    if get_recommended_relation(model):
        return np.asarray(np.vecdot(sources, targets))
    with np.errstate(invalid="ignore"):
        return np.asarray(np.vecdot(NUMPY.normalize(sources), NUMPY.normalize(targets)).clip(-1, 1))
