"""The few operations that layers need beyond `@`, `+` and `*`, so that their maths is written once."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

type Tensor = Any  # a NumPy array in serving, a TensorFlow tensor in training
type Weights = Mapping[str, Tensor]

# Normalising leaves a shorter vector as it is, so zero stays zero and has finite gradients.
MIN_NORM = 1e-10
# Abramowitz and Stegun's formula 7.1.26 for erf, rescaled to the normal tail. Its error is below 1e-7.
_TAIL_SCALE = 0.3275911 / 2**0.5
_TAIL_POLYNOMIAL = [term / 2 for term in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)]


def get_weight_group(weights: Weights, group: str) -> Weights:
    return {name.removeprefix(f"{group}."): value for name, value in weights.items() if name.startswith(f"{group}.")}


class Ops(Protocol):
    def relu(self, values: Tensor) -> Tensor:
        """May overwrite `values`."""

    def tanh(self, values: Tensor) -> Tensor: ...

    def sigmoid(self, values: Tensor) -> Tensor: ...

    def elu(self, values: Tensor) -> Tensor:
        """May overwrite `values`."""

    def gelu(self, values: Tensor) -> Tensor:
        """May overwrite `values`."""

    def maximum(self, first: Tensor, second: Tensor) -> Tensor: ...

    def normalize(self, rows: Tensor) -> Tensor: ...

    def compute_row_means(self, rows: Tensor) -> Tensor:
        """Return (row_count, 1)."""

    def concatenate(self, blocks: Sequence[Tensor]) -> Tensor:
        """Concatenate along the columns."""

    def split(self, rows: Tensor, parts: int) -> Sequence[Tensor]:
        """Split into `parts` blocks of equal width."""

    def reshape_rows(self, rows: Tensor, width: int) -> Tensor:
        """Concatenate consecutive rows into rows of `width` values."""


class Neighbors(Protocol):
    """The messages of each node's sample. A node with no neighbours reduces to zeros."""

    def mean(self) -> Tensor: ...

    def max(self) -> Tensor: ...

    def steps(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Every node's first message, then second and so on, each with a column that is 1 where it has one."""


class ReducedNeighbors(NamedTuple):
    """A mean that has already been taken. It serves only the aggregators that are linear."""

    means: Tensor


class NumpyOps:
    def relu(self, values: Tensor) -> Tensor:
        # Against a row, because NumPy's loop for a scalar is several times slower.
        return np.maximum(values, np.zeros(values.shape[-1], values.dtype), out=values)

    def tanh(self, values: Tensor) -> Tensor:
        return np.tanh(values)

    def sigmoid(self, values: Tensor) -> Tensor:
        with np.errstate(over="ignore"):  # an infinity gives 0, which is right
            np.exp(result := np.negative(values), out=result)
        result += 1
        return np.divide(1, result, out=result)

    def elu(self, values: Tensor) -> Tensor:
        below_zero = np.minimum(values, np.zeros(values.shape[-1], values.dtype))
        return np.maximum(values, np.expm1(below_zero, out=below_zero), out=values)

    def gelu(self, values: Tensor) -> Tensor:
        """relu(x) - |x| Q(|x|), where Q is the normal distribution's tail."""
        sizes = np.abs(values)
        t = 1 / (1 + _TAIL_SCALE * sizes)
        tail = _TAIL_POLYNOMIAL[0] * t
        for coefficient in _TAIL_POLYNOMIAL[1:]:
            tail += coefficient
            tail *= t
        tail *= sizes
        tail *= np.exp(np.multiply(sizes, -0.5 * sizes, out=sizes), out=sizes)
        return np.subtract(self.relu(values), tail, out=tail)

    def maximum(self, first: Tensor, second: Tensor) -> Tensor:
        return np.maximum(first, second)

    def compute_row_means(self, rows: Tensor) -> Tensor:
        # As a product, which is several times faster than NumPy's mean.
        return rows @ np.full((rows.shape[1], 1), 1 / rows.shape[1], rows.dtype)

    def concatenate(self, blocks: Sequence[Tensor]) -> Tensor:
        return np.concatenate(blocks, axis=1)

    def split(self, rows: Tensor, parts: int) -> Sequence[Tensor]:
        return list(rows.reshape(len(rows), parts, rows.shape[1] // parts).swapaxes(0, 1))

    def reshape_rows(self, rows: Tensor, width: int) -> Tensor:
        return rows.reshape(-1, width)

    def normalize(self, rows: Tensor) -> Tensor:
        with np.errstate(over="ignore"):
            squares = np.vecdot(rows, rows)
        if not squares.max(initial=0) < np.inf:  # float32 squares overflow long before the values do
            squares = np.vecdot(rows, rows, dtype=np.float64)
        squares[squares < MIN_NORM**2] = 1
        return rows * (squares**-0.5).astype(rows.dtype)[:, None]


NUMPY = NumpyOps()
