"""Dynamic batching: a worker thread takes the queued calls, up to a batch size.

Calls are delayed only while the CPU is saturated, to amortize the fixed cost of a batch. Apart from the short batches
of inline_reads.py, the event loop runs only gRPC, so health checks never wait for the engine or the store.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from sageserve.errors import DeadlineExceededError, OverloadedError, SageServeError
from sageserve_kernels import blocking_hook
from sageserve_server import logs
from sageserve_server.metrics import Metrics

_MAX_QUEUED_BYTES = 128 * 2**20
_MAX_CALLS_WITHOUT_DELAY = 2
_WINDOW_SECONDS = 0.02
_SATURATED_CPU_SHARE = 0.95  # of one core, the limit for one interpreter
_MAX_DELAY_MILLISECONDS = 14


@dataclass(eq=False, slots=True)
class Call:
    method: str
    request: Any
    raw: bytes
    size: int  # number of nodes, or of items in an update
    arrived_at: float
    deadline: float
    future: asyncio.Future[bytes | SageServeError]
    is_probed: bool = False  # whether its freshness is checked after it is answered

    def is_awaited(self, now: float) -> bool:
        """Return whether the call is neither past its deadline nor cancelled nor answered."""
        return self.deadline > now and not self.future.done()


def count_items(method: str, request: Any) -> int:
    match method:
        case "UpdateGraph":
            lists = request.upsert_nodes, request.upsert_edges, request.remove_node_ids, request.remove_edges
            return sum(map(len, lists))
        case "ScoreLinks":
            return len(request.nodes) + len(request.targets)
        case "GetNodes":
            return len(request.ids)
        case "GetInfo":
            return 1
    return len(request.nodes)


Outcomes = Iterable[tuple[Call, bytes | SageServeError]]
BatchHandler = Callable[[list[Call]], Outcomes]


class AdaptiveBatchDelay:
    """The wait for more calls. It grows by 1 ms after each window of CPU saturation, and otherwise shrinks."""

    def __init__(self) -> None:
        # Whether the CPU is saturated by batches of one or two calls. The event loop accepts no call while it runs a
        # batch, so more may be waiting in gRPC, and only a batch on a thread reveals them.
        self.may_have_backlog = False
        self._delay_milliseconds = self._peak_call_count = 0
        self._window_started_at, self._window_cpu_start = time.monotonic(), time.process_time()

    def get_delay_seconds(self, first_call: Call, batch_size: int) -> float:
        should_delay = (
            2 * first_call.size <= batch_size and first_call.arrived_at < self._window_started_at + 2 * _WINDOW_SECONDS
        )
        return self._delay_milliseconds / 1000 if should_delay else 0

    def record_batch(self, call_count: int) -> None:
        self._peak_call_count = max(self._peak_call_count, call_count)
        if (now := time.monotonic()) < self._window_started_at + _WINDOW_SECONDS:
            return
        cpu_time = time.process_time()
        is_saturated = cpu_time - self._window_cpu_start > _SATURATED_CPU_SHARE * (now - self._window_started_at)
        self.may_have_backlog = is_saturated and self._peak_call_count <= _MAX_CALLS_WITHOUT_DELAY
        if self._peak_call_count <= _MAX_CALLS_WITHOUT_DELAY:
            self._delay_milliseconds = 0
        elif is_saturated:
            self._delay_milliseconds = min(self._delay_milliseconds + 1, _MAX_DELAY_MILLISECONDS)
        else:
            self._delay_milliseconds = max(self._delay_milliseconds - 1, 0)
        self._window_started_at = now
        self._window_cpu_start = cpu_time
        self._peak_call_count = 0


class BatchQueue:
    """A call queue with a leader/followers thread pool.

    Only the leader takes batches. It gives up leadership before a blocking operation, so that another thread can take
    the next batch.
    """

    def __init__(
        self,
        name: str,
        handler: BatchHandler,
        thread_count: int,
        batch_size: int,
        max_queue: int,
        metrics: Metrics | None,
    ) -> None:
        self.calls: set[Call] = set()  # queued or running; accessed only on the event loop
        self.try_inline: Callable[[list[Call]], bool] = lambda _: False  # returns whether it has taken the calls
        self.observe_outcomes: Callable[[Outcomes], None] | None = None  # called on the event loop
        self._name = name
        self._handler = handler
        self._batch_size = batch_size
        self._max_queue = max_queue
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._arrivals: list[Call] = []
        self._queue: queue.SimpleQueue[list[Call] | None] = queue.SimpleQueue()
        self._dequeued: list[Call] = []  # not yet in a batch
        self._queued_bytes = 0
        self._delay = AdaptiveBatchDelay()
        self._leader_lock = threading.Lock()
        self._threads = [threading.Thread(target=self._run_worker, name=name, daemon=True) for _ in range(thread_count)]
        for thread in self._threads:
            thread.start()

    def check_capacity(self) -> None:
        if len(self.calls) >= self._max_queue or self._queued_bytes > _MAX_QUEUED_BYTES:
            raise OverloadedError(
                f"The server is overloaded, with {len(self.calls):,} such calls waiting (`max_queue`). "
                "Nothing was done; back off and try again."
            )

    def submit(self, call: Call) -> None:
        self.calls.add(call)
        self._queued_bytes += len(call.raw)
        # Flush once per event loop iteration, to avoid waking a thread for every call.
        self._arrivals.append(call)
        if len(self._arrivals) > 1:
            return
        if delay_seconds := self._delay.get_delay_seconds(call, self._batch_size):
            self._loop.call_later(delay_seconds, self._flush_arrivals)
        else:
            self._loop.call_soon(self._flush_arrivals)

    def send_to_threads(self, calls: list[Call]) -> None:
        self._queue.put(calls)

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)

    def _flush_arrivals(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        if self._delay.may_have_backlog or not self.try_inline(arrivals):
            self._queue.put(arrivals)

    def _run_worker(self) -> None:
        is_leader = False

        def release_leadership() -> None:
            nonlocal is_leader
            if is_leader:
                is_leader = False
                self._leader_lock.release()

        def on_blocking_operation(batch: list[Call]) -> None:
            release_leadership()
            now = time.monotonic()
            if not any(call.is_awaited(now) for call in batch):
                raise DeadlineExceededError("The call exceeded its deadline, or was cancelled.")

        while True:
            is_leader = is_leader or self._leader_lock.acquire()
            if (batch := self._take_batch()) is None:
                return release_leadership()

            with blocking_hook.listen_for_blocking_operations(partial(on_blocking_operation, batch)):
                outcomes = self.run_batch(batch)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.deliver_outcomes, batch, outcomes)
            del batch, outcomes  # an idle thread must not keep a large request alive

    def _take_batch(self) -> list[Call] | None:
        while not self._dequeued or not self._queue.empty():
            if (arrivals := self._queue.get()) is None:
                return None
            self._dequeued += arrivals
        count = 1
        size = self._dequeued[0].size
        while count < len(self._dequeued) and (size := size + self._dequeued[count].size) <= self._batch_size:
            count += 1
        batch, self._dequeued = self._dequeued[:count], self._dequeued[count:]
        return batch

    def run_batch(self, batch: list[Call]) -> Outcomes:
        now = time.monotonic()
        awaited = [call for call in batch if call.is_awaited(now)]
        if self._metrics and awaited:
            self._metrics.queue_seconds(self._name).observe(now - awaited[0].arrived_at)
            self._metrics.batch_calls(self._name).observe(len(awaited))

        try:
            return list(self._handler(awaited)) if awaited else []
        except Exception as error:
            public_error = sanitize_error(error)
            return [(call, public_error) for call in awaited]

    def deliver_outcomes(self, batch: list[Call], outcomes: Outcomes) -> None:
        self._delay.record_batch(len(self.calls))
        for call, outcome in outcomes:
            if not call.future.done():
                call.future.set_result(outcome)
        for call in batch:
            self.calls.remove(call)
            self._queued_bytes -= len(call.raw)
        if self.observe_outcomes:
            self.observe_outcomes(outcomes)


def sanitize_error(error: Exception) -> SageServeError:
    """Return a copy of `error` for the caller, without its traceback. Unexpected errors are logged and masked."""
    if isinstance(error, SageServeError):
        return type(error)(str(error))
    logs.log_internal_error(error)
    return SageServeError("Internal server error. The server's log gives its location.")
