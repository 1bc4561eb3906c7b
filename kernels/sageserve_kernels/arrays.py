"""The array types that pass between packages, and helpers for laying them out."""

import math
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sageserve_kernels.jit import allocating_helper

type Bytes = NDArray[np.uint8]
type Flags = NDArray[np.bool_]
type Doubles = NDArray[np.float64]
type Floats = NDArray[np.float32]
type Hashes = NDArray[np.uint64]
type Ints = NDArray[np.int64]
type Records = Any  # a structured array, whose fields kernels read as attributes


def compute_offsets(counts: NDArray[Any]) -> Ints:
    """Return the (N + 1,) start offsets of runs with the (N,) lengths `counts`. The last element is the total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=offsets[1:], dtype=np.int64)
    return offsets


def sort_unique(values: NDArray[Any]) -> NDArray[Any]:
    """Return the same as `np.unique`, whose hash table is several times slower than this sort."""
    values = np.sort(values)
    return np.append(values[:1], values[1:][values[1:] != values[:-1]])


def get_lengths(items: list[Any] | tuple[Sized, ...]) -> Ints:
    return np.fromiter(map(len, items), np.int64, len(items))


def select_runs(offsets: Ints, runs: Ints) -> tuple[Ints, Ints]:
    """Return the offsets of the selected `runs` once concatenated, and the indices of their items in the source."""
    counts = offsets[runs + 1] - offsets[runs]
    new_offsets = compute_offsets(counts)
    return new_offsets, np.arange(new_offsets[-1]) + np.repeat(offsets[runs] - new_offsets[:-1], counts)


@allocating_helper
def grow_array(values: np.ndarray, length: int, capacity: int) -> np.ndarray:
    """Return an array of `capacity` elements that begins with the first `length` values."""
    grown = np.empty(capacity, values.dtype)
    for index in range(length):
        grown[index] = values[index]
    return grown


def allocate_aligned(
    shape: tuple[int, ...], dtype: DTypeLike, allocate: Callable[..., Bytes] = np.zeros
) -> NDArray[Any]:
    """Return an array that is aligned to a 64-byte cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = allocate(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def create_padded_dtype(record_bytes: int, fields: list[tuple[str, str]]) -> np.dtype:
    """Return a structured type of `record_bytes`. If that divides 64, no record of an aligned array spans two lines."""
    names, formats = zip(*fields)
    return np.dtype({"names": names, "formats": formats, "itemsize": record_bytes}, align=True)
