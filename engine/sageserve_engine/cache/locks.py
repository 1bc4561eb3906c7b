"""The locks of a graph tier. Between processes they are file locks, which the kernel frees when their holder dies."""

import fcntl
import struct
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO

from sageserve_kernels.blocking_hook import WouldBlock, is_blocking_allowed
from sageserve_kernels.fair_lock import FairLock

# Each lock is one byte of the file. A writer locks the turnstile first, so that new readers cannot starve it.
_TURNSTILE, _TABLES, _WRITERS, _PRELOADING = range(4)


class TierLocks:
    """With no `file`, the tier is private to this process."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        self._tables = FairLock()
        self._writer_lock = threading.RLock()
        self._writer_depth = 0
        self._preload_lock = threading.Lock()

    def lock_shared(self) -> AbstractContextManager[None]:
        return self._lock_file_shared() if self._file else self._tables

    @contextmanager
    def _lock_file_shared(self) -> Iterator[None]:
        with self._tables:
            try:
                self._set(fcntl.F_RDLCK, _TURNSTILE, _TABLES, is_blocking_allowed())
            except BlockingIOError, PermissionError:
                raise WouldBlock from None
            try:
                self._set(fcntl.F_UNLCK, _TURNSTILE)
                yield
            finally:
                self._set(fcntl.F_UNLCK, _TABLES)

    @contextmanager
    def lock_exclusive(self) -> Iterator[None]:
        with self.lock_writers(), self._tables:
            self._set(fcntl.F_WRLCK, _TURNSTILE)
            try:
                self._set(fcntl.F_WRLCK, _TABLES)
                yield
            finally:
                self._set(fcntl.F_UNLCK, _TURNSTILE, _TABLES)

    @contextmanager
    def lock_writers(self) -> Iterator[None]:
        """Exclude other writers, but not readers. The lock is reentrant."""
        with self._writer_lock:
            if not self._writer_depth:
                self._set(fcntl.F_WRLCK, _WRITERS)
            self._writer_depth += 1
            try:
                yield
            finally:
                self._writer_depth -= 1
                if not self._writer_depth:
                    self._set(fcntl.F_UNLCK, _WRITERS)

    @contextmanager
    def try_lock_preload(self) -> Iterator[bool]:
        """Yield whether the lock was acquired, without waiting for another thread or process that is preloading."""
        is_acquired = False
        with ExitStack() as locks:
            if self._preload_lock.acquire(blocking=False):
                locks.callback(self._preload_lock.release)
                with suppress(BlockingIOError, PermissionError):
                    self._set(fcntl.F_WRLCK, _PRELOADING, wait=False)
                    locks.callback(self._set, fcntl.F_UNLCK, _PRELOADING)
                    is_acquired = True
            yield is_acquired

    def _set(self, mode: int, first: int, last: int | None = None, wait: bool = True) -> None:
        if self._file:
            count = 1 if last is None else last - first + 1
            # Open file description locks, since POSIX locks report a false deadlock between waiting threads.
            command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
            fcntl.fcntl(self._file, command, struct.pack("hhqqi4x", mode, 0, first, count, 0))
