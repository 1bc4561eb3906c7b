"""A lock that lets one connection at a time write to an SQLite file or checkpoint it.

SQLite lets a checkpoint overlap another connection's write. Up to 3.51.2 that can corrupt a database in WAL mode
(the "WAL-reset bug"; fixed in 3.51.3, 3.50.7 and 3.44.6). An automatic checkpoint runs within COMMIT, so holding this
lock until COMMIT returns rules the overlap out. Every version takes it, since processes that share a file may differ.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sageserve.errors import PreconditionError, UnavailableError

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.0002, 0.005


@contextmanager
def acquire_write_lock(database: Path, timeout_seconds: float) -> Iterator[None]:
    # A separate file, since closing any descriptor of the database would release SQLite's own locks on it.
    path = f"{database.resolve()}-lock"
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    except OSError as error:
        raise PreconditionError(f"Cannot use {database} as an SQLite store: {path}: {error.strerror}.") from error
    try:
        deadline = time.monotonic() + timeout_seconds
        poll_seconds = _MIN_POLL_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise UnavailableError(f"Another writer has held {database} for {timeout_seconds:g} s. Try again.")
            time.sleep(poll_seconds)
            poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may still hold a copy of the descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
