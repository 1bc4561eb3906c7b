"""Blocking calls that must not delay the exit of the process, as an executor's threads would."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_daemon_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    future = Future[Result]()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future
