"""Progress bars."""

import threading

from sageserve.api.watching import show_progress_bar
from tests.support.processes import wait_until


def test_a_bar_is_drawn_during_a_step_that_reports_no_progress(capsys):
    threads_before = set(threading.enumerate())
    with show_progress_bar("Checking rows", 10) as advance:
        advance(4, "merging")
        output = wait_until(lambda: capsys.readouterr().err)
    assert "Checking rows" in output and "40%" in output and "merging" in output
    assert not any("redraw" in thread.name for thread in set(threading.enumerate()) - threads_before)
