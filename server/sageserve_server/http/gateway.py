"""The HTTP listener. A request becomes the same `Call` as a gRPC one, and goes through the same queues."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from aiohttp import web
from google.protobuf import json_format

from sageserve.errors import (
    DeadlineExceededError,
    InvalidInputError,
    LimitExceededError,
    OverloadedError,
    PreconditionError,
    SageServeError,
    UnavailableError,
    quote,
)
from sageserve.packed import UNARY_METHODS
from sageserve_server.access import AccessControl
from sageserve_server.batching import sanitize_error
from sageserve_server.codec.statuses import build_status
from sageserve_server.http.browser_guard import reject_browser_request
from sageserve_server.http.conversion import JsonConverter
from sageserve_server.ports import format_address
from sageserve_server.service import Service
from sageserve_server.settings import ServerSettings

_METHODS_BY_PATH = {f"/v1/{method.name}": method for method in UNARY_METHODS}
# As google/rpc/code.proto maps them.
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "POST"}, 429: {"Retry-After": "1"}}
_TIMEOUT_UNIT_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_BODY_IDLE_TIMEOUT_SECONDS = 20
_MIN_BUFFER_BYTES = 128 * 2**20
_JSON = "application/json"


class _CallContext(NamedTuple):
    """What `Service` reads of a gRPC context."""

    authorization: str

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return [("authorization", self.authorization)]


class _RefusedRequestError(Exception):
    """An error for which HTTP has a more specific status than gRPC."""

    def __init__(self, http_status: int, error: SageServeError) -> None:
        self.http_status, self.error = http_status, error


class HttpGateway:
    def __init__(
        self,
        service: Service,
        access: AccessControl,
        settings: ServerSettings,
        get_health_error: Callable[[], SageServeError | None],
    ) -> None:
        self._service = service
        self._access = access
        self._settings = settings
        self._get_health_error = get_health_error
        self._converter = JsonConverter(settings.limits.max_message_bytes)
        self._buffered_bytes = 0  # of the bodies that are being received or converted
        self._max_buffered_bytes = max(_MIN_BUFFER_BYTES, 2 * settings.limits.max_message_bytes)
        application = web.Application()
        application.router.add_get("/health", self._handle_health_check)
        application.router.add_route("*", "/{path:.*}", self._handle_request)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=620,  # seconds; just above that of cloud load balancers, which must close first
            shutdown_timeout=settings.drain_seconds,
        )

    async def start(self, port: int) -> int:
        """Start listening, and return the port."""
        await self._runner.setup()
        host, is_shared = self._settings.host, self._settings.workers > 1
        site = web.TCPSite(
            self._runner, host, port, ssl_context=self._access.ssl_context, backlog=1024, reuse_port=is_shared
        )
        try:
            await site.start()
        except OSError:
            raise PreconditionError(
                f"Cannot listen on {format_address(host, port)}. Choose another `http_port`."
            ) from None
        return site.port

    async def stop(self) -> None:
        """Stop listening, and wait up to `drain_seconds` for the calls in progress."""
        try:
            async with asyncio.timeout(self._settings.drain_seconds):  # aiohttp applies its own timeout twice
                await self._runner.cleanup()
        except TimeoutError:
            pass
        self._converter.close()

    async def _handle_health_check(self, _: web.Request) -> web.Response:
        if self._get_health_error():  # its message names the store, and this needs no token
            return web.json_response({"status": "NOT_SERVING"}, status=503)
        return web.json_response({"status": "SERVING"})

    async def _handle_request(self, request: web.Request) -> web.Response:
        if not (method := _METHODS_BY_PATH.get(request.path)):
            message = f"The path is {quote(request.path)}; expected one of {', '.join(_METHODS_BY_PATH)}."
            return _create_error_response(InvalidInputError(message), 404)
        arrived_at, status = time.monotonic(), "CANCELLED"
        try:
            body = await self._run_call(method, request, arrived_at)
            status = "OK"
            return web.Response(body=body, content_type=_JSON)
        except _RefusedRequestError as refusal:
            status = refusal.error.status
            return _create_error_response(refusal.error, refusal.http_status)
        except Exception as error:
            status = (public_error := sanitize_error(error)).status
            return _create_error_response(public_error, _HTTP_STATUSES.get(status, 500))
        finally:
            self._service.record_call(method.name, status, arrived_at)

    async def _run_call(self, method: Any, request: web.Request, arrived_at: float) -> bytes:
        if not self._access.needs_token:
            try:
                reject_browser_request(request, self._settings.access)
            except PreconditionError as error:
                raise _RefusedRequestError(403, error) from None
        context = _CallContext(request.headers.get("Authorization", ""))
        self._service.admit_call(method.name, request.content_length or 0, context)
        _check_request_format(method.name, request)
        timeout_seconds = _parse_timeout(request.headers.get("Grpc-Timeout"))
        try:
            async with asyncio.timeout(timeout_seconds):
                raw = await self._read_message(method.input_type.name, request)
                deadline = math.inf if timeout_seconds is None else arrived_at + timeout_seconds
                self._service.submit(call := self._service.parse_call(method.name, raw, context, deadline))
                outcome = await call.future
        except TimeoutError:
            raise DeadlineExceededError("The call exceeded its Grpc-Timeout, or its body stopped arriving.") from None
        if not isinstance(outcome, bytes):
            raise sanitize_error(outcome)  # a copy, since the calls of a batch share their error
        return await self._converter.convert_response(method.output_type.name, outcome)

    async def _read_message(self, type_name: str, request: web.Request) -> bytes:
        """Receive the body, and return it in protobuf's wire format."""
        self._check_body_size(request.content_length or 0)
        chunks, size = [], 0
        try:
            while not request.content.at_eof():
                chunks.append(chunk := request.content.read_nowait() or await _receive_chunk(request))
                size += len(chunk)
                self._buffered_bytes += len(chunk)
                self._check_body_size(size)
                if self._buffered_bytes > self._max_buffered_bytes:
                    raise OverloadedError(
                        f"The server is overloaded, with {self._buffered_bytes:,} bytes of JSON waiting. "
                        "Nothing was done; back off and try again."
                    )
            return await self._converter.convert_request(type_name, chunks)
        except web.RequestPayloadError:
            raise InvalidInputError("The request body is truncated, or its chunked encoding is malformed.") from None
        except ConnectionError:
            raise UnavailableError("The connection closed before the request body arrived.") from None
        finally:
            self._buffered_bytes -= size

    def _check_body_size(self, size: int) -> None:
        try:
            self._settings.limits.enforce("max_message_bytes", size, "The request has at least {} bytes")
        except LimitExceededError as error:
            raise _RefusedRequestError(413, error) from None


async def _receive_chunk(request: web.Request) -> bytes:
    async with asyncio.timeout(_BODY_IDLE_TIMEOUT_SECONDS):
        return await request.content.readany()


def _check_request_format(method: str, request: web.Request) -> None:
    if request.method == "GET" and method == "GetInfo":
        return
    if request.method != "POST":
        raise _RefusedRequestError(405, InvalidInputError(f"The HTTP method is {request.method}; expected POST."))
    # An HTML form cannot send this type, and a script needs the server's consent (CORS), which is never given.
    if request.content_type != _JSON or request.headers.get("Content-Encoding", "identity") != "identity":
        message = f"Expected an uncompressed body with the header `Content-Type: {_JSON}`."
        raise _RefusedRequestError(415, InvalidInputError(message))


def _parse_timeout(header: str | None) -> float | None:
    """Return the seconds of a timeout that is written as gRPC writes it."""
    if header is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,8})([HMSmun])", header)):
        raise InvalidInputError(f"Grpc-Timeout is {quote(header)}; expected a form such as 5S, or 250m (milliseconds).")
    return int(match[1]) * _TIMEOUT_UNIT_SECONDS[match[2]]


def _create_error_response(error: SageServeError, http_status: int) -> web.Response:
    document = json_format.MessageToDict(build_status(error.status, error.reason, str(error)))
    return web.json_response(document, status=http_status, headers=_ERROR_HEADERS.get(http_status))
