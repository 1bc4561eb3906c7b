"""The blocking client and the asyncio client."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from sageserve.errors import InvalidInputError, SageServeError
from sageserve.packed import CLIENT_MESSAGES, SERVICE, UNARY_METHODS
from sageserve_client import calls, exchanges, streams
from sageserve_client.calls import Call, Exchange, PipelinedCalls, Session
from sageserve_client.channel import build_channel_options, is_local
from sageserve_client.failures import RetryState
from sageserve_client.streamed import Item

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_GET_INFO = Call("GetInfo", CLIENT_MESSAGES.GetInfoRequest())
_CHUNKS_IN_FLIGHT = 3  # one being sent, one being computed, and one being received


class _Connection:
    _grpc: Any

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        timeout_seconds: float = 30.0,
        retries: int = 3,
        chunk_size: int = 256,
        token: str | None = None,
        tls: bool = False,
        tls_ca: Path | str | None = None,
        tls_cert: Path | str | None = None,
        tls_key: Path | str | None = None,
        insecure: bool = False,
    ) -> None:
        """`timeout_seconds` is for each chunk of a read, retries included. Any of the TLS files implies `tls`.

        `insecure` lets a token go to another machine without TLS.
        """
        if chunk_size < 1 or bool(tls_cert) != bool(tls_key):
            raise InvalidInputError("chunk_size must be 1 or more, and a client certificate needs its key.")
        if token and not (token.strip().isascii() and token.strip().isprintable()):
            raise InvalidInputError("A token is printable ASCII text.")
        self._address = address
        self._timeout_seconds = timeout_seconds
        self._retries = retries
        self._session = Session(chunk_size)
        self._metadata = (("authorization", f"Bearer {token.strip()}"),) if token else None
        self._credentials = None
        if tls or tls_ca or tls_cert:
            files = [Path(path).read_bytes() if path else None for path in (tls_ca, tls_key, tls_cert)]
            self._credentials = grpc.ssl_channel_credentials(*files)
        elif token and not (insecure or is_local(address)):
            raise InvalidInputError(
                f"The token would travel to {address} in the clear. Use `tls`, or set `insecure` if something else "
                "encrypts the connection."
            )
        self._channels: list[Any] = []
        self._healthy_server_methods = self._open_channel(healthy_only=True)
        # Used only if no server is healthy, to get the error from any of them. It connects lazily.
        self._any_server_methods = self._open_channel(healthy_only=False)

    def _open_channel(self, healthy_only: bool) -> dict[str, Any]:
        """Open a channel, and return its callables by method name."""
        options = build_channel_options(self._address, healthy_only)
        if self._credentials:
            channel = self._grpc.secure_channel(self._address, self._credentials, options)
        else:
            channel = self._grpc.insecure_channel(self._address, options)
        self._channels.append(channel)
        return {
            method.name: (channel.unary_unary if method in UNARY_METHODS else channel.stream_stream)(
                f"/{SERVICE.full_name}/{method.name}",
                getattr(CLIENT_MESSAGES, method.input_type.name).SerializeToString,
                getattr(CLIENT_MESSAGES, method.output_type.name).FromString,
            )
            for method in SERVICE.methods
        }

    def _open_stream(self, requests: Any) -> Any:
        return self._healthy_server_methods["Stream"](requests, metadata=self._metadata)

    def _create_retry_state(self) -> RetryState:
        return RetryState(self._address, self._timeout_seconds, self._retries)

    def _send(self, call: Call, retry_state: RetryState, as_future: bool = False) -> Any:
        methods = self._any_server_methods if retry_state.are_all_unhealthy else self._healthy_server_methods
        send = methods[call.method].future if as_future else methods[call.method]
        return send(call.request, timeout=retry_state.remaining_seconds, metadata=self._metadata)


def _raise_if_error(outcome: Any) -> Any:
    if isinstance(outcome, SageServeError):
        raise outcome
    return outcome


def _resume(exchange: Exchange[Any], outcome: Any) -> Call | PipelinedCalls:
    return exchange.throw(outcome) if isinstance(outcome, SageServeError) else exchange.send(outcome)


def _make_blocking(
    start: Callable[Concatenate[Session, Arguments], Exchange[Result]],
) -> Callable[Concatenate["BlockingClient", Arguments], Result]:
    @wraps(start)
    def run_exchange(self: "BlockingClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        exchange = start(self._session, *args, **kwargs)
        outcome = None
        try:
            while True:
                step = _resume(exchange, outcome)
                outcome = self._call(step) if isinstance(step, Call) else self._call_pipelined(step)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    return run_exchange


def _make_async(
    start: Callable[Concatenate[Session, Arguments], Exchange[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    @wraps(start)
    async def run_exchange(self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        exchange = start(self._session, *args, **kwargs)
        outcome = None
        try:
            while True:
                step = _resume(exchange, outcome)
                outcome = await (self._call(step) if isinstance(step, Call) else self._call_pipelined(step))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    return run_exchange


class BlockingClient(ABC):
    """The methods of a synchronous client, independent of its transport."""

    _session: Session
    embed = _make_blocking(exchanges.embed)
    predict = _make_blocking(exchanges.predict)
    search = _make_blocking(exchanges.search)
    score_links = _make_blocking(exchanges.score_links)
    get_nodes = _make_blocking(exchanges.get_nodes)
    update = _make_blocking(exchanges.update)
    info = _make_blocking(calls.info)

    def stream(self, items: Iterable[Item]) -> Iterator[Any]:
        """Run the items one by one, since there is no connection to stream over."""
        for item in items:
            try:
                yield _make_blocking(item)(self)
            except SageServeError as error:
                yield error

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _call(self, call: Call) -> Any:
        """Return the response or the error. Errors are returned, not raised."""

    def _call_pipelined(self, pipelined: PipelinedCalls) -> Any:
        for call in pipelined.calls:
            pipelined.on_outcome(self._call(call))


class Client(_Connection, BlockingClient):
    """A connection to sageserve. Threads may share it."""

    _grpc = grpc

    def stream(self, items: Iterable[Item]) -> Iterator[Any]:
        """Yield the result of each `sageserve_client.streamed` item in order, or its error if it fails."""
        return streams.run_blocking(self._open_stream, items, _raise_if_error(self._call(_GET_INFO)), self._address)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _call(self, call: Call) -> Any:
        return self._call_with_retries(call, self._create_retry_state())

    def _call_pipelined(self, pipelined: PipelinedCalls) -> Any:
        def start(call: Call) -> tuple[Call, RetryState, grpc.Future]:
            retry_state = self._create_retry_state()
            return call, retry_state, self._send(call, retry_state, as_future=True)

        in_flight = deque(map(start, islice(pipelined.calls, _CHUNKS_IN_FLIGHT)))
        try:
            while in_flight:
                outcome = self._call_with_retries(*in_flight.popleft())
                in_flight.extend(map(start, islice(pipelined.calls, 1)))
                pipelined.on_outcome(outcome)
        finally:
            for *_, future in in_flight:
                future.cancel()

    def _call_with_retries(self, call: Call, retry_state: RetryState, first_attempt: grpc.Future | None = None) -> Any:
        try:
            while True:
                try:
                    return first_attempt.result() if first_attempt else self._send(call, retry_state)
                except grpc.RpcError as failure:
                    first_attempt = None
                    time.sleep(retry_state.compute_backoff(failure))
        except SageServeError as error:
            return error


class AsyncClient(_Connection):
    """The asyncio version of `Client`. Create it inside the event loop that will use it."""

    _grpc = grpc.aio
    embed = _make_async(exchanges.embed)
    predict = _make_async(exchanges.predict)
    search = _make_async(exchanges.search)
    score_links = _make_async(exchanges.score_links)
    get_nodes = _make_async(exchanges.get_nodes)
    update = _make_async(exchanges.update)
    info = _make_async(calls.info)

    async def stream(self, items: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Any]:
        graph_info = _raise_if_error(await self._call(_GET_INFO))
        async with aclosing(streams.run_async(self._open_stream, items, graph_info, self._address)) as results:
            async for result in results:
                yield result

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, call: Call) -> Any:
        retry_state = self._create_retry_state()
        try:
            while True:
                try:
                    return await self._send(call, retry_state)
                except grpc.RpcError as failure:
                    await asyncio.sleep(retry_state.compute_backoff(failure))
        except SageServeError as error:
            return error

    async def _call_pipelined(self, pipelined: PipelinedCalls) -> Any:
        tasks = map(asyncio.create_task, map(self._call, pipelined.calls))
        in_flight = deque(islice(tasks, _CHUNKS_IN_FLIGHT))
        try:
            while in_flight:
                outcome = await in_flight.popleft()
                in_flight.extend(islice(tasks, 1))
                pipelined.on_outcome(outcome)
        finally:
            for task in in_flight:
                task.cancel()
