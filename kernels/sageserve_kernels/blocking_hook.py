"""A thread-local hook that tells a scheduler when the current task is about to block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Listener(threading.local):
    notify: Callable[[], None] | None = None
    must_not_block = False


class WouldBlock(BaseException):
    """Like a cancellation, it passes the handlers of ordinary errors."""


_LISTENER = _Listener()


def notify_blocking_operation() -> None:
    """Call before waiting for the store, and between the steps of a long job. Raises if the job is cancelled."""
    require_blocking_allowed()
    yield_to_scheduler()


def yield_to_scheduler() -> None:
    """Call between the steps of a job that may be short enough to run without blocking."""
    if _LISTENER.notify:
        _LISTENER.notify()


def is_blocking_allowed() -> bool:
    return not _LISTENER.must_not_block


def require_blocking_allowed() -> None:
    """Call before waiting for a lock."""
    if _LISTENER.must_not_block:
        raise WouldBlock


def call_without_blocking[Argument, Result](function: Callable[[Argument], Result], argument: Argument) -> Result:
    """Raise WouldBlock where `function` would wait for a lock, or would call `notify_blocking_operation`."""
    _LISTENER.must_not_block = True
    try:
        return function(argument)
    finally:
        _LISTENER.must_not_block = False


@contextmanager
def listen_for_blocking_operations(notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` whenever this thread calls `notify_blocking_operation` within the block."""
    _LISTENER.notify = notify
    try:
        yield
    finally:
        _LISTENER.notify = None
