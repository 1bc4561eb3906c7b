"""Progress reporting for long-running work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol


class Advance(Protocol):
    def __call__(self, amount: int, status: str = "", /) -> object:
        """Add `amount` completed units, with an optional short `status` text."""


# Called with the task's description, and its total number of units if known.
type Progress = Callable[[str, int | None], AbstractContextManager[Advance]]


def discard_progress(task: str, total: int | None) -> AbstractContextManager[Advance]:
    return nullcontext(lambda amount, status="": None)
