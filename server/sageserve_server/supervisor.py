"""Running `sageserve serve`: one process, or several workers on one port that are replaced when they die."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from prometheus_client import CollectorRegistry
from threadpoolctl import threadpool_limits

from sageserve.errors import InvalidInputError, ModelNotFoundError, SageServeError, UnavailableError
from sageserve_kernels.allocator import configure_for_serving
from sageserve_kernels.system_memory import compute_default_budget, create_shared_file
from sageserve_model_store.versions import ModelStore
from sageserve_server import logs, metrics
from sageserve_server.access import AccessControl
from sageserve_server.ports import format_address, reserve_port
from sageserve_server.settings import ServerSettings

_RESTART_DELAY_SECONDS = 1.0


def serve(settings: ServerSettings) -> None:
    """Serves until SIGTERM or SIGINT, and then drains."""
    stop = _prepare_process(settings)
    access = AccessControl(settings.access)
    access.check_exposure(settings.host, "`host`")
    access.check_token_exposure(settings.host)
    if settings.metrics_port is not None:
        access.check_exposure(settings.metrics_host, "`metrics_host`")
    if settings.http_port and settings.http_port == settings.port:
        raise InvalidInputError(f"`http_port` and `port` are both {settings.port}; expected different ports.")
    if settings.workers > 1:
        return _supervise(settings, stop)
    server_metrics = None
    if settings.metrics_port is not None:
        _serve_metrics(settings, (server_metrics := metrics.Metrics(settings)).registry)
    _run_server(settings, stop, lambda report: None, server_metrics)


class _WorkerReady(NamedTuple):
    port: int


class _VersionServed(NamedTuple):
    version: int


class _Supervisor:
    """Runs the workers. Each sends `_VersionServed` at every model switch, `_WorkerReady` once, or a fatal error."""

    def __init__(self, settings: ServerSettings, metrics_directory: str) -> None:
        # Fixed here, since processes share the graph tier only if they agree on its size.
        self._settings = replace(settings, cache_bytes=settings.cache_bytes or compute_default_budget(settings.workers))
        self._metrics_directory = metrics_directory
        self._shared_cache = create_shared_file()
        self._workers: dict[Connection, BaseProcess] = {}
        self._in_use = ExitStack()

    def start(self) -> list[int | None]:
        """Start the workers, and return their process ids once all are ready."""
        for connection in [self._spawn_worker() for _ in range(self._settings.workers)]:
            while not isinstance(report := self._receive_report(connection), _WorkerReady):
                if not isinstance(report, _VersionServed):
                    raise report or UnavailableError("A worker died while starting.")
        return [worker.pid for worker in self._workers.values()]

    def watch(self, stop: threading.Event) -> None:
        while not stop.is_set():
            readable = wait(list(self._workers), 0.1)
            for connection in [connection for connection in self._workers if connection in readable]:
                report = self._receive_report(connection)
                if isinstance(report, SageServeError):
                    logs.warning("worker_failed", worker=self._workers[connection].pid, reason=str(report))
                elif report is None and not stop.is_set():
                    self._replace_worker(connection, stop)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.terminate()
        deadline = time.monotonic() + self._settings.drain_seconds + 5
        for worker in self._workers.values():
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
        self._in_use.close()

    def _receive_report(self, connection: Connection) -> _WorkerReady | _VersionServed | SageServeError | None:
        """Return the worker's next message, or None if it has died."""
        try:
            report: _WorkerReady | _VersionServed | SageServeError = connection.recv()
        except EOFError, ConnectionError:
            return None
        if isinstance(report, _VersionServed) and report.version != self._settings.fallback_version:
            self._settings = replace(self._settings, fallback_version=report.version)
            self._in_use.close()
            with suppress(ModelNotFoundError):  # prevents its removal even while no worker is alive
                self._in_use.enter_context(ModelStore(self._settings.models).lock_in_use(report.version))
        return report

    def _replace_worker(self, connection: Connection, stop: threading.Event) -> None:
        dead_worker = self._workers.pop(connection)
        connection.close()
        dead_worker.join()
        logs.warning("worker_died", worker=dead_worker.pid, exit_code=dead_worker.exitcode)
        metrics.remove_worker_metrics(self._metrics_directory, dead_worker.pid or 0)
        if not stop.wait(_RESTART_DELAY_SECONDS):
            self._spawn_worker()

    def _spawn_worker(self) -> Connection:
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        parent_end, child_end = context.Pipe()
        worker = context.Process(
            target=_run_worker, args=(replace(self._settings, shared_cache=self._shared_cache), child_end)
        )
        worker.start()
        child_end.close()
        self._workers[parent_end] = worker
        if self._shared_cache is not None:
            reduction.send_handle(parent_end, self._shared_cache, worker.pid)
        return parent_end


def _supervise(settings: ServerSettings, stop: threading.Event) -> None:
    with ExitStack() as reservations, tempfile.TemporaryDirectory() as metrics_directory:
        for name in "port", "http_port":
            if (port := getattr(settings, name)) is not None:
                reserved = reservations.enter_context(reserve_port(settings.host, port, shared=True, setting=name))
                settings = replace(settings, **{name: reserved.getsockname()[1]})
        if settings.metrics_port is not None:
            os.environ[metrics.MULTIPROCESS_DIRECTORY_VARIABLE] = metrics_directory
            _serve_metrics(settings, metrics.create_multiprocess_registry(metrics_directory, settings))
        with closing(_Supervisor(settings, metrics_directory)) as supervisor:
            pids = supervisor.start()
            logs.info("workers_ready", address=format_address(settings.host, settings.port), pids=pids)
            supervisor.watch(stop)


def _run_worker(settings: ServerSettings, supervisor: Connection) -> None:
    stop = _prepare_process(settings)
    if settings.shared_cache is not None:
        settings = replace(settings, shared_cache=reduction.recv_handle(supervisor))  # valid in this process

    def stop_with_supervisor() -> None:
        wait([supervisor])  # the supervisor sends nothing more, so this returns when it exits
        stop.set()

    threading.Thread(target=stop_with_supervisor, daemon=True).start()
    try:
        _run_server(
            settings, stop, supervisor.send, None if settings.metrics_port is None else metrics.Metrics(settings)
        )
    except SageServeError as error:
        supervisor.send(error)
        sys.exit(1)


def _run_server(
    settings: ServerSettings,
    stop: threading.Event,
    report: Callable[[object], None],
    server_metrics: metrics.Metrics | None,
) -> None:
    from sageserve_server import server  # imported late, since the supervisor does not need the engine

    def on_ready(port: int) -> None:
        gc.freeze()  # otherwise each full collection traverses Numba's many objects and stalls calls
        report(_WorkerReady(port))

    # The matrix products are small, so additional cores are better used by additional workers.
    with threadpool_limits(1):
        server.run_server(settings, stop, on_ready, server_metrics, lambda version: report(_VersionServed(version)))


def _prepare_process(settings: ServerSettings) -> threading.Event:
    logs.configure(settings.log_format)
    sys.setswitchinterval(0.001)
    configure_for_serving()
    gc.set_threshold(10_000)  # the default repeatedly traverses the objects of calls in flight
    stop = threading.Event()
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda *_: stop.set())
    return stop


def _serve_metrics(settings: ServerSettings, registry: CollectorRegistry) -> None:
    port = metrics.start_metrics_server(registry, settings.metrics_host, settings.metrics_port or 0)
    logs.info("metrics", address=format_address(settings.metrics_host, port))
