"""The user's options for a training run."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from sageserve.errors import InvalidInputError, quote
from sageserve_model_store.layers.aggregators import AGGREGATORS

Objective = Literal["supervised", "contrastive", "paper"]
Loss = Literal["squared", "absolute"]
NormalizedLayers = Literal["every", "final", "none"]


@dataclass(frozen=True)
class TrainOptions:
    """An option that is None, or empty `fanouts`, takes its value from the preset."""

    objective: Objective = "supervised"
    aggregator: str | None = None
    fanouts: tuple[int, ...] = ()
    dim: int | None = None
    normalize: NormalizedLayers | None = None
    epochs: int | None = None  # None stops early, by the validation loss
    batch_size: int | None = None
    learning_rate: float | None = None
    dropout: float | None = None
    class_weights: bool = False
    loss: Loss | None = None  # of a number
    residual: bool = False
    layer_norm: bool | None = None
    walk_length: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.aggregator not in (None, *AGGREGATORS):
            raise InvalidInputError(
                f"`aggregator` is {quote(str(self.aggregator))}; expected one of {', '.join(AGGREGATORS)}."
            )
        if not all(fanout and fanout >= 1 for fanout in self.fanouts):
            raise InvalidInputError(
                "`fanouts` needs a number of 1 or more for each hop, as in 25,10. Only imported models take all."
            )
        for name in "dim", "batch_size", "walk_length", "epochs":
            if (value := getattr(self, name)) is not None and value < 1:
                raise InvalidInputError(f"`{name}` is {value}; expected 1 or more.")
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise InvalidInputError(f"`dropout` is {self.dropout}; expected at least 0, and less than 1.")
        if self.learning_rate is not None and not self.learning_rate > 0:
            raise InvalidInputError(f"`learning_rate` is {self.learning_rate}; expected more than 0.")
        if self.normalize not in (None, *get_args(NormalizedLayers)):
            raise InvalidInputError(f"`normalize` is {quote(str(self.normalize))}; expected every, final or none.")
        if self.loss not in (None, *get_args(Loss)):
            raise InvalidInputError(f"`loss` is {quote(str(self.loss))}; expected squared or absolute.")
        if self.objective not in get_args(Objective):
            raise InvalidInputError(f"`objective` is {quote(self.objective)}; expected contrastive or paper.")

    @property
    def overrides(self) -> dict[str, Any]:
        """The options that override the preset."""
        return {name: value for name, value in vars(self).items() if value not in (None, ())}
