"""The part of each call that runs on the event loop: authorize, parse, enqueue, and send the response or error."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from sageserve.errors import OverloadedError, SageServeError, UnavailableError
from sageserve.packed import SERVER_MESSAGES, SERVICE, UNARY_METHODS
from sageserve_engine.request import NODES_PER_CHUNK
from sageserve_server.access import AccessControl
from sageserve_server.batching import BatchQueue, Call, Outcomes, count_items, sanitize_error
from sageserve_server.codec import requests
from sageserve_server.codec.statuses import set_error_status
from sageserve_server.handlers.context import SMALL_CALL_NODES
from sageserve_server.handlers.dispatch import ReadDispatcher
from sageserve_server.handlers.stream import StreamHandler
from sageserve_server.handlers.update_graph import UpdateHandler
from sageserve_server.inline_reads import InlineReader
from sageserve_server.metrics import Metrics
from sageserve_server.settings import ServerSettings

_SMALL_CALL_BYTES = 2**18
_MAX_INLINE_NODES, _MAX_INLINE_SEARCHES = 64, 2
_MAX_ITEMS_PER_COMMIT = 5000
_REQUEST_TYPES = {method.name: getattr(SERVER_MESSAGES, method.input_type.name) for method in UNARY_METHODS}


class Service:
    def __init__(
        self,
        reads: ReadDispatcher,
        updates: UpdateHandler,
        access: AccessControl,
        settings: ServerSettings,
        metrics: Metrics | None,
    ) -> None:
        self._access = access
        self._limits = settings.limits
        self._metrics = metrics
        self._create_future = asyncio.get_running_loop().create_future
        self._streams: set[StreamHandler] = set()
        self._max_streams = settings.max_streams
        max_queue = settings.max_queue
        # Separate queues, so that a small read never waits behind a large one, a search, an explanation or a write.
        self._small_reads = BatchQueue("small", reads.handle_batch, 4, NODES_PER_CHUNK, max_queue, metrics)
        self._large_reads = BatchQueue(
            "large", reads.handle_batch, 2, NODES_PER_CHUNK, max(2, max_queue // 16), metrics
        )
        self._searches = BatchQueue("search", reads.handle_batch, 2, SMALL_CALL_NODES, max_queue, metrics)
        self._updates = BatchQueue("update", updates.handle_batch, 1, _MAX_ITEMS_PER_COMMIT, max_queue, metrics)
        self._explanations = BatchQueue("explain", reads.handle_batch, 1, 0, max_queue, metrics)
        self._erasures = BatchQueue("erase", updates.handle_batch, 1, _MAX_ITEMS_PER_COMMIT, max_queue, metrics)
        self.inline_readers = (
            InlineReader(self._small_reads, _MAX_INLINE_NODES, reads.context, metrics),
            InlineReader(self._searches, _MAX_INLINE_SEARCHES, reads.context, metrics),
        )
        self._queues = (
            self._small_reads,
            self._large_reads,
            self._searches,
            self._updates,
            self._explanations,
            self._erasures,
        )

    def observe_reads(self, observe_outcomes: Callable[[Outcomes], None]) -> None:
        """Pass each batch of answered reads to `observe_outcomes`, whichever protocol they came by."""
        for queue in self._small_reads, self._large_reads, self._searches, self._explanations:
            queue.observe_outcomes = observe_outcomes

    def create_rpc_handler(self) -> grpc.GenericRpcHandler:
        methods = {
            method.name: grpc.unary_unary_rpc_method_handler(self._create_unary_handler(method.name))
            for method in UNARY_METHODS
        }
        methods["Stream"] = grpc.stream_stream_rpc_method_handler(self._handle_stream)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    def admit_call(self, method: str, byte_count: int, context: Any) -> None:
        """Raise if a call is unauthorized or its queue is full. This precedes parsing, so shedding load is cheap."""
        self._authorize(context, is_write=method == "UpdateGraph")
        self._select_queue_before_parsing(method, byte_count).check_capacity()

    def parse_call(self, method: str, raw: bytes, context: Any, deadline: float) -> Call:
        """Authorize and parse a call. Raise if it is invalid or its queue is full."""
        arrived_at = time.monotonic()
        self.admit_call(method, len(raw), context)
        request = requests.parse_request(_REQUEST_TYPES[method], raw, self._limits)
        return Call(method, request, raw, count_items(method, request), arrived_at, deadline, self._create_future())

    def submit(self, call: Call) -> None:
        queue = self._select_queue(call)
        queue.check_capacity()
        queue.submit(call)

    def record_call(self, method: str, status: str, arrived_at: float) -> None:
        if self._metrics:
            self._metrics.call_seconds(method, status).observe(time.monotonic() - arrived_at)

    def stop_streams(self) -> None:
        """Make each stream answer its pending items and end, so that open streams do not delay a shutdown."""
        for stream in self._streams:
            stream.stop_reading()

    def fail_expiring_calls(self, within_seconds: float, error: UnavailableError) -> None:
        """Fail the calls within `within_seconds` of their deadline, while their clients can still receive `error`."""
        cutoff = time.monotonic() + within_seconds
        for queue in self._queues:
            for call in queue.calls:
                if call.deadline < cutoff and not call.future.done():
                    call.future.set_result(error)

    def close(self) -> None:
        for reader in self.inline_readers:
            reader.close()
        for queue in self._queues:
            queue.close()

    def _create_unary_handler(self, method: str) -> Callable[[bytes, Any], Awaitable[bytes]]:
        async def handle(raw: bytes, context: Any) -> bytes:
            arrived_at = time.monotonic()
            remaining = context.time_remaining()
            status = "CANCELLED"
            deadline = math.inf if remaining is None else arrived_at + remaining
            try:
                try:
                    call = self.parse_call(method, raw, context, deadline)
                    self.submit(call)
                    outcome = await call.future
                except Exception as error:
                    outcome = sanitize_error(error)
                if isinstance(outcome, bytes):
                    status = "OK"
                    return outcome
                status = outcome.status
                set_error_status(context, outcome)
                return b""
            finally:
                if self._metrics:
                    expired = status == "CANCELLED" and time.monotonic() > deadline - 0.01
                    self.record_call(method, "DEADLINE_EXCEEDED" if expired else status, arrived_at)

        return handle

    async def _handle_stream(self, _: object, context: Any) -> None:
        try:
            self._authorize(context, is_write=False)
            if len(self._streams) >= self._max_streams:
                raise OverloadedError(
                    f"The server has as many open streams as it takes, {self._max_streams:,} (`max_streams`). "
                    "Nothing was done; share a stream, or try again."
                )
        except SageServeError as error:
            return set_error_status(context, error)
        stream = StreamHandler(self, context)
        self._streams.add(stream)
        try:
            await stream.run()
        finally:
            self._streams.remove(stream)

    def _authorize(self, context: Any, is_write: bool) -> None:
        if self._access.needs_token:
            self._access.authorize(context.invocation_metadata(), is_write)

    def _select_queue_before_parsing(self, method: str, byte_count: int) -> BatchQueue:
        if method == "UpdateGraph":
            return self._updates
        if method == "Search":
            return self._searches
        return self._small_reads if byte_count <= _SMALL_CALL_BYTES else self._large_reads

    def _select_queue(self, call: Call) -> BatchQueue:
        if call.method == "UpdateGraph" and call.request.erase:
            return self._erasures
        if call.method == "Predict" and call.request.explain:
            return self._explanations
        queue = self._select_queue_before_parsing(call.method, len(call.raw))
        return self._large_reads if queue is self._small_reads and call.size > SMALL_CALL_NODES else queue
