"""Runs a stream: one task sends the caller's items, while the caller consumes the responses in order."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import grpc

from sageserve.errors import SageServeError, UnavailableError
from sageserve_client.failures import translate_error
from sageserve_client.streamed import Item, PendingItem

_MAX_PENDING_ITEMS = 512
# A started item, an exception from the caller's iterator, or None at its end.
QueueEntry = PendingItem | Exception | None


def run_blocking(
    open_call: Callable[[Any], Any], items: Iterable[Item], graph_info: Any, address: str
) -> Iterator[Any]:
    sent = queue.SimpleQueue[QueueEntry]()
    capacity = threading.Semaphore(_MAX_PENDING_ITEMS)
    abandoned = threading.Event()

    def generate_requests() -> Iterator[Any]:
        """gRPC runs this on a thread of its own."""
        try:
            for item in items:
                capacity.acquire()
                if abandoned.is_set():
                    return
                sent.put(pending := PendingItem(item, graph_info))
                if pending.request is not None:
                    yield pending.request
            sent.put(None)
        except Exception as error:
            sent.put(error)

    def report_failure(finished_call: Any) -> None:
        if finished_call.code() != grpc.StatusCode.OK:
            sent.put(finished_call)

    call = open_call(generate_requests())
    call.add_done_callback(report_failure)
    try:
        while pending := sent.get():
            if isinstance(pending, Exception):
                raise pending
            yield pending.error or pending.decode_result(next(call))
            capacity.release()
    except grpc.RpcError as failure:
        raise _translate_stream_error(failure, address) from None
    finally:
        abandoned.set()
        capacity.release()
        call.cancel()


async def run_async(
    open_call: Callable[[Any], Any], items: Iterable[Item] | AsyncIterable[Item], graph_info: Any, address: str
) -> AsyncGenerator[Any, None]:
    sent = asyncio.Queue[QueueEntry](_MAX_PENDING_ITEMS)

    async def generate_requests() -> AsyncIterator[Any]:
        try:
            async for item in items if isinstance(items, AsyncIterable) else _as_async(items):
                await sent.put(pending := PendingItem(item, graph_info))
                if pending.request is not None:
                    yield pending.request
            await sent.put(None)
        except Exception as error:
            await sent.put(error)

    async def receive() -> None:
        """Read responses eagerly, since gRPC discards unread ones when a write fails."""
        try:
            while (reply := await call.read()) is not grpc.aio.EOF:
                replies.put_nowait(reply)
        except grpc.RpcError as failure:
            replies.put_nowait(error := _translate_stream_error(failure, address))
            await sent.put(error)

    call = open_call(generate_requests())
    replies = asyncio.Queue[Any]()
    receiver_task = asyncio.create_task(receive())
    try:
        while pending := await sent.get():
            if isinstance(pending, Exception):
                raise pending
            if pending.error:
                yield pending.error
            elif isinstance(reply := await replies.get(), Exception):
                raise reply
            else:
                yield pending.decode_result(reply)
    finally:
        receiver_task.cancel()
        call.cancel()


def _translate_stream_error(failure: grpc.RpcError, address: str) -> SageServeError:
    error = translate_error(failure, address)
    return UnavailableError(f"The stream broke. {error}") if type(error) is SageServeError else error


async def _as_async(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item
