"""The learned part of one kind's encoder, for NumPy and TensorFlow alike."""

from collections.abc import Callable

from sageserve_model_store.layers.ops import Ops, Tensor, Weights, get_weight_group
from sageserve_model_store.layers.steps import Steps
from sageserve_model_store.spec import ModelSpec


class Encoder:
    def __init__(self, spec: ModelSpec, kind: int, weights: Weights, ops: Ops) -> None:
        self._has_tokens = spec.token_count > 0
        self._before_tokens, self._after_tokens = (
            Steps(steps, get_weight_group(weights, spec.get_group_name(prefix, kind)), ops)
            for prefix, steps in (("encoder", spec.encoder), ("after_tokens", spec.after_tokens))
        )

    def __call__(self, inputs: Tensor, add_tokens: Callable[[Tensor], Tensor]) -> Tensor:
        """`inputs` are (node_count, input_width), and may be overwritten. `add_tokens` adds the token vectors."""
        values = self._before_tokens(inputs)
        return self._after_tokens(add_tokens(values) if self._has_tokens else values)
