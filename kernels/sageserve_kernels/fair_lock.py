"""A lock that prevents starvation by a busy thread."""

import threading

from sageserve_kernels.blocking_hook import require_blocking_allowed


class FairLock:
    """A thread that releases and reacquires the lock queues behind a thread that is already waiting."""

    def __init__(self) -> None:
        self._turnstile = threading.Lock()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[FairLock], tuple[()]]:
        """A pickled copy is a new, unlocked lock."""
        return FairLock, ()

    def __enter__(self) -> None:
        if not self._turnstile.locked() and self._lock.acquire(False):
            return
        require_blocking_allowed()
        with self._turnstile:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
