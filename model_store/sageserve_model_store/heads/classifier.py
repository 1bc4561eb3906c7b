"""The head that turns embeddings into labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sageserve_kernels.arrays import Floats
from sageserve_model_store.heads.calibration import Calibration
from sageserve_model_store.layers.aggregators import Shapes
from sageserve_model_store.layers.ops import Ops, Tensor, Weights, get_weight_group
from sageserve_model_store.layers.steps import Steps, StepSpec, compute_step_shapes


@dataclass(frozen=True)
class ClassifierSpec:
    """logits = embedding @ direct + relu(embedding @ hidden + hidden_bias) @ output + bias, or else its `steps`."""

    labels: tuple[str, ...]
    multi_label: bool
    hidden_width: int
    steps: tuple[StepSpec, ...] | None = None  # replaces the formula above
    calibration: Calibration | None = None

    @property
    def class_weights(self) -> tuple[float, ...]:
        return self.calibration.class_weights if self.calibration else ()

    def compute_shapes(self, width: int) -> Shapes:
        if self.steps is not None:
            return compute_step_shapes(self.steps, width)
        return {
            "direct": (width, len(self.labels)),
            "hidden": (width, self.hidden_width),
            "hidden_bias": (self.hidden_width,),
            "output": (self.hidden_width, len(self.labels)),
            "bias": (len(self.labels),),
        }


def compute_logits(spec: ClassifierSpec, model_weights: Weights, embeddings: Tensor, ops: Ops) -> Tensor:
    """May overwrite `embeddings`."""
    weights = get_weight_group(model_weights, "classifier")
    if spec.steps is not None:
        return Steps(spec.steps, weights, ops)(embeddings)
    hidden = ops.relu(embeddings @ weights["hidden"] + weights["hidden_bias"])
    return embeddings @ weights["direct"] + hidden @ weights["output"] + weights["bias"]


def apply_class_weights(probabilities: Floats, multi_label: bool, class_weights: Sequence[float]) -> Floats:
    """Return the scores by which labels are predicted. Unless `multi_label`, they are not normalized."""
    if not class_weights:
        return probabilities
    weighted = probabilities * np.array(class_weights, np.float32)
    return weighted / (weighted + (1 - probabilities)) if multi_label else weighted


def decide(probabilities: Floats, multi_label: bool, class_weights: Sequence[float] = ()) -> NDArray[np.bool_]:
    scores = apply_class_weights(probabilities, multi_label, class_weights)
    if multi_label:
        return scores >= 0.5
    return np.asarray(scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1]))
