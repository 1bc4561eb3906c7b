"""The Stream RPC. Its items use the same queues as unary calls, and their responses are written in order."""

import asyncio
import math
import time
from collections import deque
from typing import Any, Protocol

import grpc

from sageserve.errors import SageServeError, UnavailableError
from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve.packed import STREAMED_FIELDS
from sageserve_server.batching import Call, sanitize_error
from sageserve_server.codec import requests, statuses
from sageserve_server.handlers.stream_order import StreamSequencer

# Backpressure: at any of these limits the stream is not read, so one stream cannot fill a queue.
_MAX_PENDING_ITEMS = 128
_MAX_PENDING_NODES = 1024
_MAX_PENDING_BYTES = 8 * 2**20
# Ending a stream fails the client's writes, and some clients then discard unread responses.
_SHUTDOWN_GRACE_SECONDS = 0.5


class CallScheduler(Protocol):
    def parse_call(self, method: str, raw: bytes, context: Any, deadline: float) -> Call: ...

    def submit(self, call: Call) -> None: ...

    def record_call(self, method: str, status: str, arrived: float) -> None: ...


class StreamHandler:
    def __init__(self, service: CallScheduler, context: Any) -> None:
        self._service = service
        self._context = context
        remaining = context.time_remaining()
        self._deadline = math.inf if remaining is None else time.monotonic() + remaining
        self._pending_calls: deque[Call] = deque()
        self._pending_nodes = self._pending_bytes = 0
        self._sequencer = StreamSequencer(service.submit)
        self._has_work, self._has_capacity = asyncio.Event(), asyncio.Event()
        self._reader_task = asyncio.create_task(self._read_requests())
        self._reader_task.add_done_callback(lambda _: self._has_work.set())

    async def run(self) -> None:
        try:
            while self._pending_calls or not self._reader_task.done():
                if self._pending_calls:
                    await self._write_response(self._pending_calls[0])
                else:
                    self._has_work.clear()
                    await self._has_work.wait()
            if self._reader_task.cancelled():
                await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
                shutdown_error = UnavailableError(
                    "The server is stopping. The items that it has not answered were not done."
                )
                statuses.set_error_status(self._context, shutdown_error)
            else:
                self._reader_task.result()
        finally:
            self._reader_task.cancel()
            self._sequencer.cancel()
            for call in reversed(self._pending_calls):  # so that no update is applied after one that was dropped
                call.future.cancel()

    def stop_reading(self) -> None:
        self._reader_task.cancel()

    async def _read_requests(self) -> None:
        while (raw := await self._context.read()) is not grpc.aio.EOF:
            call = self._parse_item(raw)
            if not call.future.done():
                self._sequencer.append(call)
            self._pending_calls.append(call)
            self._pending_nodes += call.size
            self._pending_bytes += len(call.raw)
            self._has_work.set()
            while (
                len(self._pending_calls) >= _MAX_PENDING_ITEMS
                or self._pending_nodes >= _MAX_PENDING_NODES
                or self._pending_bytes >= _MAX_PENDING_BYTES
            ):
                self._has_capacity.clear()
                await self._has_capacity.wait()

    def _parse_item(self, raw: bytes) -> Call:
        """Return the item as a call. The future of a rejected item already holds its error."""
        method = "Stream"
        try:
            method, item = requests.parse_stream_item(raw)
            return self._service.parse_call(method, item, self._context, self._deadline)
        except SageServeError as error:
            rejected = Call(method, None, b"", 0, time.monotonic(), self._deadline, asyncio.Future())
            rejected.future.set_result(sanitize_error(error))
            return rejected

    async def _write_response(self, call: Call) -> None:
        outcome = await call.future
        if isinstance(outcome, bytes):
            status = "OK"
            response_fields = {STREAMED_FIELDS[call.method]: outcome}
        else:
            status = outcome.status
            response_fields = {"error": statuses.serialize_error(outcome)}
        self._service.record_call(call.method, status, call.arrived_at)
        await self._context.write(MESSAGES.StreamResponse(**response_fields).SerializeToString())
        self._pending_calls.popleft()
        self._sequencer.discard(call)
        self._pending_nodes -= call.size
        self._pending_bytes -= len(call.raw)
        self._has_capacity.set()
