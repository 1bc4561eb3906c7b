"""The examples that the parts of a head are fitted on."""

from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Floats


class FeatureRows(NamedTuple):
    features: Floats  # (row_count, the width of a summary)
    targets: np.ndarray  # (row_count, label_count), from `SupervisedTask.get_targets`

    def split(self, first_count: int) -> tuple[FeatureRows, FeatureRows]:
        first, second = slice(first_count), slice(first_count, None)
        return FeatureRows(self.features[first], self.targets[first]), FeatureRows(
            self.features[second], self.targets[second]
        )
