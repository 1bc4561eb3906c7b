"""Memory for the cache. Address space is reserved up front, and becomes resident only when it is touched."""

import ctypes
import math
import mmap
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sageserve.errors import PreconditionError

_HUGE_PAGE = 2 * 2**20
_MADV_COLLAPSE, _MAP_FIXED = 25, 0x10  # Linux's
_SMALL_PAGE_PREFIX_BYTES = _HUGE_PAGE  # of each array, so that a small graph does not pay for whole huge pages


class Region:
    """A zero-filled array whose pages can be released."""

    def __init__(
        self, mapping: mmap.mmap, shape: tuple[int, ...], dtype: DTypeLike, file_backed: bool, offset: int = 0
    ) -> None:
        self._mapping = mapping
        self._offset = offset
        self._size = _compute_size(shape, dtype)
        self._file_backed = file_backed
        self.array: NDArray[Any] = np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape)

    def release_from(self, index: int) -> None:
        """Release the pages after `array[:index]`, whose values are then undefined."""
        start = _align_to_page(self.array[:index].nbytes)
        if start < self._size:
            with suppress(OSError, AttributeError):  # not every system can
                advice = mmap.MADV_REMOVE if self._file_backed else mmap.MADV_DONTNEED
                self._mapping.madvise(advice, self._offset + start, self._size - start)

    def use_huge_pages(self, index: int) -> None:
        """Moves `array[:index]` to huge pages, which shared memory does not get otherwise. Needs Linux 6.1."""
        for start in range(0, self.array[:index].nbytes - _HUGE_PAGE + 1, _HUGE_PAGE):
            with suppress(OSError):
                self._mapping.madvise(_MADV_COLLAPSE, self._offset + start, _HUGE_PAGE)


class PrivateMemory:
    def reserve(self, shape: tuple[int, ...], dtype: DTypeLike) -> Region:
        size = _compute_size(shape, dtype)
        mapping = _reserve_address_space(size)
        if size > _SMALL_PAGE_PREFIX_BYTES:
            with suppress(OSError, AttributeError):  # huge pages make random reads faster, where there are any
                mapping.madvise(mmap.MADV_HUGEPAGE, _SMALL_PAGE_PREFIX_BYTES)
        return Region(mapping, shape, dtype, file_backed=False)


class DiskMemory(PrivateMemory):
    """Memory-mapped temporary files, which the operating system's page cache holds as far as it can."""

    def reserve(self, shape: tuple[int, ...], dtype: DTypeLike) -> Region:
        with tempfile.TemporaryFile() as file:
            file.truncate(size := _compute_size(shape, dtype))
            return Region(mmap.mmap(file.fileno(), size), shape, dtype, file_backed=True)


class SharedMemory(PrivateMemory):
    """Processes that make the same reservations, in the same order, get the same arrays."""

    def __init__(self, descriptor: int) -> None:
        # Reopened, because locks belong to an open file description, which must not be shared with other processes.
        self.file = Path(f"/proc/self/fd/{descriptor}").open("r+b")  # noqa: SIM115
        self._reserved_bytes = 0

    def reserve(self, shape: tuple[int, ...], dtype: DTypeLike) -> Region:
        size = -(-_compute_size(shape, dtype) // _HUGE_PAGE) * _HUGE_PAGE
        # A huge page needs an aligned address, which Python cannot ask for. So the file is mapped into a larger range.
        mapping = _reserve_address_space(size + _HUGE_PAGE)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        offset = -address % _HUGE_PAGE
        _map_file_at(address + offset, size, self.file.fileno(), self._reserved_bytes)
        self._reserved_bytes += size
        return Region(mapping, shape, dtype, file_backed=True, offset=offset)


def _reserve_address_space(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise PreconditionError(
            f"The cache cannot reserve {size:,} bytes of address space ({error.strerror}). It reserves up to 20 times "
            "`cache_size`, and touches only what it uses. Lower `cache_size`, or raise `ulimit -v`."
        ) from None


def _map_file_at(address: int, size: int, descriptor: int, position: int) -> None:
    map_file = ctypes.CDLL(None, use_errno=True).mmap
    map_file.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    map_file.restype = ctypes.c_void_p
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if map_file(address, size, access, flags, descriptor, position) != address:
        raise OSError(ctypes.get_errno(), "The shared cache could not be mapped")


def _compute_size(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return _align_to_page(max(1, math.prod(shape) * np.dtype(dtype).itemsize))


def _align_to_page(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
