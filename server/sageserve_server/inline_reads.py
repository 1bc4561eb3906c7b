"""Answering small, cached batches on the event loop, while the store is asked whether the cache is current.

The replies are sent once the store confirms the cache's version. A batch that would block, or that the store does not
confirm in time, goes to the worker threads instead.
"""

import asyncio
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from sageserve.errors import SageServeError
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.store import HeadProbe
from sageserve_kernels.blocking_hook import WouldBlock, call_without_blocking
from sageserve_server.batching import BatchQueue, Call, Outcomes
from sageserve_server.handlers.context import ReadContext
from sageserve_server.metrics import Metrics

# After a batch goes to the threads, later ones do too for this long, since the cause is likely to recur.
_BACKOFF_SECONDS = 0.02
# After a batch that took longer than this, the event loop stays free for this many times as long.
_MAX_BATCH_SECONDS, _SLOW_BACKOFF_RATIO = 0.015, 50
_PROBE_TIMEOUT_SECONDS = 0.03
_RECONNECT_SECONDS = 1.0


class _Unconfirmed(NamedTuple):
    calls: list[Call]
    outcomes: Outcomes | None  # None if the batch has gone to the threads
    encoded_head: bytes  # the cache's, before the batch was computed
    sent_at: float


class InlineReader:
    """Used only on the event loop."""

    def __init__(self, queue: BatchQueue, max_nodes: int, context: ReadContext, metrics: Metrics | None) -> None:
        """It is offered each batch of `queue`. A batch of `max_nodes` should take a few milliseconds."""
        queue.try_inline = self.try_batch
        self._queue = queue
        self._max_nodes = max_nodes
        self._context = context
        self._graph = context.models.graph
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._probe: HeadProbe | None = None
        self._unconfirmed: deque[_Unconfirmed] = deque()
        self._resume_at = self._connect_at = 0.0
        self._is_closed = False

    def try_batch(self, calls: list[Call]) -> bool:
        """Return whether it has taken the calls."""
        if not (probe := self._probe) or (now := time.monotonic()) < self._resume_at:
            return False
        if sum([call.size for call in calls]) > self._max_nodes:
            return False
        if not self._context.models.promoted.engine.is_warm:  # so a small batch may compute many states
            return False
        encoded_head = self._graph.get_encoded_head()
        if needs_probe := not self._graph.is_current_since(self._context.compute_fresh_since(calls[-1])):
            try:
                probe.send()
            except OSError:
                self._disconnect()
                return False
        outcomes = self._compute(calls)
        if (finished_at := time.monotonic()) > now + _MAX_BATCH_SECONDS:
            self._resume_at = finished_at + _SLOW_BACKOFF_RATIO * (finished_at - now)
        if needs_probe:
            self._unconfirmed.append(_Unconfirmed(calls, outcomes, encoded_head, now))
            self._receive()  # the reply has often arrived by now
        elif outcomes is not None:
            self._queue.deliver_outcomes(calls, outcomes)
        return outcomes is not None

    def check_connection(self) -> None:
        """Call this periodically. It drops a connection that does not answer, and opens one in the background."""
        now = time.monotonic()
        if self._unconfirmed:
            self._receive()
        if self._unconfirmed and self._unconfirmed[0].sent_at < now - _PROBE_TIMEOUT_SECONDS:
            self._disconnect()
        if not self._probe and now > self._connect_at:
            self._connect_at = float("inf")
            threading.Thread(target=self._connect, daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._disconnect()

    def _compute(self, calls: list[Call]) -> Outcomes | None:
        for call in calls:
            call.is_probed = True
        try:
            return call_without_blocking(self._queue.run_batch, calls)
        except WouldBlock:
            self._resume_at = time.monotonic() + _BACKOFF_SECONDS
            return None
        finally:
            for call in calls:
                call.is_probed = False

    def _receive(self) -> None:
        assert self._probe
        try:
            heads = self._probe.receive()
        except OSError:
            return self._disconnect()
        for head in heads:
            calls, outcomes, expected_head, sent_at = self._unconfirmed.popleft()
            if self._metrics:
                self._metrics.store_seconds("log_after").observe(time.monotonic() - sent_at)
            if outcomes is None:
                continue
            if head == expected_head:
                self._queue.deliver_outcomes(calls, outcomes)
                continue
            self._resume_at = max(self._resume_at, time.monotonic() + _BACKOFF_SECONDS)
            self._queue.send_to_threads(calls)
            if expected_head and Head.decode(head).sequence <= Head.decode(expected_head).sequence:
                return self._disconnect()  # it may lead to a master that has been replaced

    def _connect(self) -> None:
        """Runs on a thread."""
        probe, delay_seconds = None, _RECONNECT_SECONDS
        with suppress(SageServeError):
            probe = self._context.store.open_head_probe()
            delay_seconds = delay_seconds if probe else float("inf")
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._set_probe, probe, delay_seconds)

    def _set_probe(self, probe: HeadProbe | None, delay_seconds: float) -> None:
        self._probe, self._connect_at = probe, time.monotonic() + delay_seconds
        if probe:
            self._loop.add_reader(probe.fileno(), self._receive)
        if self._is_closed:
            self._disconnect()

    def _disconnect(self) -> None:
        if probe := self._probe:
            self._probe = None
            self._loop.remove_reader(probe.fileno())
            probe.close()
        while self._unconfirmed:
            if (batch := self._unconfirmed.popleft()).outcomes is not None:
                self._queue.send_to_threads(batch.calls)
