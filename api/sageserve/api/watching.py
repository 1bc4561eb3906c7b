"""Progress bars and notes for long-running operations."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sageserve_kernels.progress import Advance, Progress, discard_progress

_REDRAW_SECONDS = 1.0


@contextmanager
def show_progress_bar(task: str, total: int | None) -> Iterator[Advance]:
    """Show a bar after a delay. If the output is not a terminal, it is redrawn only every five seconds."""
    in_notebook = "ipykernel" in sys.modules
    # Where a notebook lacks widgets, this falls back to text, which a notebook redraws too.
    from tqdm.auto import tqdm

    refresh = {"delay": 1, "leave": False} if in_notebook or sys.stderr.isatty() else {"delay": 5, "mininterval": 5}
    with tqdm(desc=task, total=total, unit="", unit_scale=True, miniters=0, **refresh) as bar:
        update_lock, finished = threading.Lock(), threading.Event()

        def advance(amount: int, status: str = "") -> None:
            with update_lock:
                bar.set_postfix_str(status, refresh=False)
                bar.update(amount)

        def redraw_until_finished() -> None:
            """Keep the elapsed time current during a step that reports no progress, such as one long query."""
            while not finished.wait(_REDRAW_SECONDS):
                with update_lock:
                    bar.update(0)

        (redrawing := threading.Thread(target=redraw_until_finished, daemon=True)).start()
        try:
            yield advance
        finally:
            finished.set()
            redrawing.join()


@dataclass(frozen=True)
class Watcher:
    progress: Progress
    note: Callable[[str], object]  # receives messages on what was read and chosen


VISIBLE = Watcher(show_progress_bar, lambda note: print(note, file=sys.stderr))
QUIET = Watcher(discard_progress, lambda note: None)
