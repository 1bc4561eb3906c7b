"""From summaries to the features that trees read as of a time, and from those to the network's inputs."""

import numpy as np
from numpy.typing import NDArray

from sageserve_kernels.arrays import Doubles, Floats, Ints, Records
from sageserve_kernels.jit import kernel
from sageserve_model_store.aggregates.kernels import MIN_EXPONENT
from sageserve_model_store.aggregates.layout import AGE, DECAYED, RATE, REFERENCE, RELATIVE_AGE, build_layout
from sageserve_model_store.spec import ModelSpec

TYPICAL_MARKER = np.inf  # in a summary, stands for the feature's typical value
_TRANSFORM = np.dtype([("code", "i8"), ("half_life", "f8")])
_MAX_FEATURE = 1e37
_INPUT_RANGE = 12**0.5  # gives uniform quantiles a variance of 1


def build_transforms(spec: ModelSpec) -> Records:
    return np.array([(each.transform, each.half_life) for each in build_layout(spec).positions], _TRANSFORM)


@kernel
def compute_features(summaries: Doubles, times: Ints, transforms: Records, typical: Floats) -> Floats:
    """Return (node_count, width), as of `times` in microseconds. With no `times`, ages count from 1970."""
    features = np.empty(summaries.shape, np.float32)
    for node in range(len(summaries)):
        time = times[node] if len(times) else 0
        elapsed = 0.0
        for index, transform in enumerate(transforms):
            value = summaries[node, index]
            if transform.code == REFERENCE:
                elapsed = time - value if value < time else 0.0
                value = 0.0
            elif value == TYPICAL_MARKER:
                value = typical[index]
            elif transform.code == AGE:
                value = time - value
            elif transform.code == RELATIVE_AGE:
                value = elapsed / value
            elif transform.code == RATE:
                value /= elapsed + np.fmax(summaries[node, index - 1], 0.0)
            elif transform.code == DECAYED:
                exponent = -elapsed / transform.half_life
                value *= np.exp2(exponent) if exponent >= MIN_EXPONENT else 0.0
            features[node, index] = np.sign(value) * _MAX_FEATURE if abs(value) > _MAX_FEATURE else value
    return features


@kernel
def encode_quantiles(features: Floats, columns: NDArray[np.int32], knots: Floats) -> Floats:
    """Return (node_count, len(columns)): each feature's rank among its row of `knots`, centred. NaN becomes 0.

    A row of equal knots is one category's code, and gives a flag for it.
    """
    inputs = np.empty((len(features), len(columns)), np.float32)
    last = knots.shape[1] - 1
    for node in range(len(features)):
        for index, column in enumerate(columns):
            value = features[node, column]
            if knots[index, 0] == knots[index, last]:
                inputs[node, index] = value == knots[index, 0]
                continue
            lower_count = equal_count = 0
            for knot in range(last + 1):
                lower_count += knots[index, knot] < value
                equal_count += knots[index, knot] == value
            if np.isnan(value):
                rank = last / 2
            elif equal_count:
                rank = lower_count + (equal_count - 1) / 2
            elif 0 < lower_count <= last:
                low, high = knots[index, lower_count - 1], knots[index, lower_count]
                rank = lower_count - 1 + (value - low) / (high - low)
            else:
                rank = min(lower_count, last)
            inputs[node, index] = (rank / last - 0.5) * _INPUT_RANGE
    return inputs
