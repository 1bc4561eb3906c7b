"""The connection to a Ray cluster, and the values that a driver shares with its workers."""

import logging
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError

from sageserve.errors import SageServeError, UnavailableError, quote
from sageserve_graph_store.opening import StoreSettings

MAX_RETRIES = 5  # of an export's task, or of a training run
_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def connect(address: str) -> Iterator[None]:
    """A process that has already called `ray.init` keeps its connection, and `address` is not used."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its notices there, as when a worker dies
            _join_cluster(address)
            stack.callback(ray.shutdown)
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, SageServeError | OSError):
                raise error.cause from None
            raise
        except RayError as error:
            raise UnavailableError(f"The job failed on Ray: {str(error).strip().splitlines()[0]}") from error


def _join_cluster(address: str) -> None:
    terminate_handler = signal.getsignal(signal.SIGTERM)
    try:
        if (head := urlsplit(f"//{address}")).port:  # Ray itself would retry a wrong address for many minutes
            socket.create_connection((head.hostname, head.port), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RayError, ValueError) as error:
        raise UnavailableError(
            f"Cannot join a Ray cluster at `ray` {quote(address)}: {str(error).strip().splitlines()[0]}"
        ) from None
    finally:
        if terminate_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, terminate_handler)  # which `ray.init` replaces


def count_resources(name: str) -> int:
    return int(ray.cluster_resources().get(name, 0))


def resolve_store_path(store: StoreSettings) -> StoreSettings:
    """A worker has another working directory than the driver."""
    return store if "://" in store.url else replace(store, url=str(Path(store.url).absolute()))


class SharedValue[Value]:
    """A value in Ray's object store, as bytes. Ray's own format gives read-only arrays, which kernels do not take."""

    def __init__(self, pickled_value: bytes) -> None:
        self._reference = ray.put(pickled_value)
        self.key: str = self._reference.hex()

    def load(self) -> Value:
        value: Value = pickle.loads(ray.get(self._reference))
        return value


def share_value[Value](value: Value) -> SharedValue[Value]:
    return SharedValue(pickle.dumps(value))
