"""malloc tuning. By default glibc returns large freed arrays to the OS, so each reallocation causes page faults."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def configure_for_serving() -> None:
    """Retain enough freed memory for a server's batches. Use two arenas, or each thread would retain that much."""
    _set_malloc_options({_M_MMAP_THRESHOLD: 8 * 2**20, _M_TRIM_THRESHOLD: 48 * 2**20, _M_ARENA_MAX: 2})


def configure_for_training() -> None:
    """Disable mmap allocations, since training tensors exceed glibc's maximum mmap threshold."""
    _set_malloc_options({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def _set_malloc_options(settings: dict[int, int]) -> None:
    with suppress(AttributeError):  # not glibc
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)
