"""The map from a classifier's logits to calibrated ones."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sageserve_kernels.arrays import Floats


@dataclass(frozen=True)
class Calibration:
    """calibrated logits = logits * scales + biases. Each field has a value for each label."""

    scales: tuple[float, ...]
    biases: tuple[float, ...]
    # Those of training, if it had any. The predicted label is the most probable one after this weighting.
    class_weights: tuple[float, ...] = ()

    def calibrate_logits(self, logits: Floats) -> Floats:
        scales, biases = self._coefficients
        return np.asarray(logits * scales + biases)

    @cached_property
    def _coefficients(self) -> Floats:
        return np.array([self.scales, self.biases], np.float32)
