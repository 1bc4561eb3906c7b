"""From raw features to the first layer's inputs: input j is (features[column[j]] - center[j]) * scale[j]."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sageserve_kernels.arrays import Floats
from sageserve_model_store.layers.ops import NUMPY, Weights

# "unit_length" divides the inputs by their norm, and "clip" limits each to [-1, 1].
AfterScaling = Literal["none", "unit_length", "clip"]


class Scaling:
    def __init__(self, weights: Weights, after: AfterScaling, feature_width: int) -> None:
        self.weights = {name: weights[name] for name in ("scaling.column", "scaling.center", "scaling.scale")}
        self.after = after
        self._feature_width = feature_width
        columns, self.center, self.scale = self.weights.values()
        self.input_width = len(columns)
        self._columns = columns.astype(np.intp)
        self._in_order = np.array_equal(self._columns, np.arange(feature_width))
        # Whether the mean of some nodes' inputs is the scaling of their features' mean, column for column.
        self.is_affine = self._in_order and after == "none"

    @property
    def used_columns(self) -> NDArray[np.intp]:
        return np.unique(self._columns)

    def compute_typical_features(self) -> Floats:
        """Return the raw values on which the inputs are centred, or at which each feature's middle ramp starts."""
        if self.after == "clip":
            return self._find_middle_ramp_starts()
        totals = np.bincount(self._columns, self.center, self._feature_width)
        input_counts = np.bincount(self._columns, minlength=self._feature_width)
        return (totals / np.maximum(input_counts, 1)).astype(np.float32)

    def _find_middle_ramp_starts(self) -> Floats:
        """Ramps start at values that occurred in training, so a flag is 0 here, and not 0.5."""
        typical = np.zeros(self._feature_width, np.float32)
        for column in self.used_columns:
            own = self._columns == column
            starts = self.center[own] - 1 / self.scale[own]
            typical[column] = np.quantile(starts, 0.5, method="lower")
        return typical

    def apply(self, features: Floats) -> Floats:
        inputs: Floats = (features if self._in_order else features.take(self._columns, axis=1)) - self.center
        inputs *= self.scale
        if self.after == "clip":
            return inputs.clip(-1, 1, out=inputs)
        return NUMPY.normalize(inputs) if self.after == "unit_length" else inputs


def create_scaling_weights(columns: np.ndarray, center: np.ndarray, scale: np.ndarray) -> dict[str, Floats]:
    parts = {"column": columns, "center": center, "scale": scale}
    return {f"scaling.{name}": np.array(values, np.float32) for name, values in parts.items()}


def unscaled(width: int) -> dict[str, Floats]:
    """Return the scaling weights that leave features as they are."""
    return create_scaling_weights(np.arange(width), np.zeros(width), np.ones(width))
