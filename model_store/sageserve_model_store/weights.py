"""Validating and hashing a model's weights."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from sageserve.errors import ModelError, quote
from sageserve_model_store.layers.aggregators import Shapes


def check_weights(weights: Mapping[str, np.ndarray], expected: Shapes, dtypes: Mapping[str, Any]) -> None:
    """A weight that is not in `dtypes` must be float32."""
    if mismatched_names := sorted(expected.keys() ^ weights.keys()):
        problem = "lacks" if mismatched_names[0] in expected else "has no use for"
        raise ModelError(f"The model {problem} the weight {quote(mismatched_names[0])}.")
    for name, shape in expected.items():
        weight, dtype = weights[name], np.dtype(dtypes.get(name, np.float32))
        if weight.shape != shape or weight.dtype != dtype:
            raise ModelError(f"The weight {name} is {weight.dtype} {weight.shape}; expected {dtype} {shape}.")
        if not np.isfinite(weight).all():
            raise ModelError(f"The weight {name} holds NaN or infinity.")


def compute_content_id(fields: dict[str, Any], weights: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()[:32]
