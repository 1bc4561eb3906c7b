"""Runs one gRPC server and its optional HTTP listener, from startup to graceful shutdown."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Any

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from sageserve.errors import PreconditionError
from sageserve.packed import SERVICE
from sageserve_kernels.jit import listen_for_first_compile
from sageserve_server import logs
from sageserve_server.access import AccessControl
from sageserve_server.components import start_components
from sageserve_server.health import HealthMonitor
from sageserve_server.metrics import Metrics
from sageserve_server.ports import format_address, reserve_port
from sageserve_server.service import Service
from sageserve_server.settings import ServerSettings

if TYPE_CHECKING:
    from sageserve_server.http.gateway import HttpGateway

_HEALTH_POLL_SECONDS = 0.04
_STALL_SECONDS = 0.15
_SERVING, _NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


def run_server(
    settings: ServerSettings,
    stop: threading.Event,
    on_ready: Callable[[int], None],
    metrics: Metrics | None = None,
    on_switch: Callable[[int], object] = lambda _: None,
) -> None:
    """Serve until `stop` is set, then drain. `on_ready` receives the port, and `on_switch` each version served."""
    access = AccessControl(settings.access)
    access.check_exposure(settings.host, "`host`")
    access.check_token_exposure(settings.host)
    if settings.workers == 1:
        reserve_port(settings.host, settings.port, shared=False).close()
        if settings.http_port:
            reserve_port(settings.host, settings.http_port, shared=False, setting="http_port").close()
    with (
        listen_for_first_compile(lambda: logs.info("compiling_kernels")),
        start_components(settings, metrics, on_switch) as components,
    ):

        async def serve() -> None:
            with closing(Service(components.reads, components.updates, access, settings, metrics)) as service:
                if components.drift:
                    service.observe_reads(components.drift.sampler.observe_outcomes)
                gateway = await _start_http_gateway(settings, service, access, components.health)
                server, health_servicer, port = await _start_grpc_server(settings, service, access)
                logs.info(
                    "serving",
                    address=format_address(settings.host, port),
                    model_version=components.models.promoted.version,
                )
                on_ready(port)
                await _update_health_until_stopped(service, components.health, health_servicer, stop)
                logs.info("draining")
                for reader in service.inline_readers:
                    reader.close()  # since nothing would time its probes out
                await health_servicer.enter_graceful_shutdown()
                service.stop_streams()
                await asyncio.gather(server.stop(settings.drain_seconds), *([gateway.stop()] if gateway else []))

        uvloop.run(serve())


async def _start_http_gateway(
    settings: ServerSettings, service: Service, access: AccessControl, monitor: HealthMonitor
) -> HttpGateway | None:
    if settings.http_port is None:
        return None
    from sageserve_server.http.gateway import HttpGateway  # imports aiohttp, which only this setting needs

    gateway = HttpGateway(service, access, settings, monitor.get_health_error)
    logs.info("http", address=format_address(settings.host, await gateway.start(settings.http_port)))
    return gateway


async def _start_grpc_server(settings: ServerSettings, service: Service, access: AccessControl) -> tuple[Any, Any, int]:
    options = {
        "grpc.so_reuseport": int(settings.workers > 1),
        "grpc.max_receive_message_length": settings.limits.max_message_bytes,
        "grpc.enable_channelz": 0,
        # Clients resolve the host name again only when a connection ends. This lets them discover new servers.
        "grpc.max_connection_age_ms": round(1000 * settings.max_connection_age_seconds),
        "grpc.http2.min_ping_interval_without_data_ms": 1000,  # clients ping to notice a server that hangs
        "grpc.keepalive_permit_without_calls": 1,
    }
    interceptors = []
    if settings.trace:
        from sageserve_server.tracing import create_interceptor

        interceptors.append(create_interceptor())
    server = grpc.aio.server(
        handlers=[service.create_rpc_handler()], interceptors=interceptors, options=list(options.items())
    )
    health_servicer = health.aio.HealthServicer()
    for name in SERVICE.full_name, "liveness":  # liveness does not depend on the store
        await health_servicer.set(name, _SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    address = format_address(settings.host, settings.port)
    try:
        port = (
            server.add_secure_port(address, access.credentials)
            if access.credentials
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise PreconditionError(f"Cannot listen on {address}. Choose another `port`.") from None
    await server.start()
    return server, health_servicer, port


async def _update_health_until_stopped(
    service: Service, monitor: HealthMonitor, health_servicer: Any, stop: threading.Event
) -> None:
    healthy = True
    while not stop.is_set():
        for reader in service.inline_readers:
            reader.check_connection()
        await asyncio.sleep(_HEALTH_POLL_SECONDS)
        if monitor.stalled_seconds > _STALL_SECONDS:
            service.fail_expiring_calls(3 * _HEALTH_POLL_SECONDS, monitor.create_stall_error())
        if healthy != ((error := monitor.get_health_error()) is None):
            healthy = not healthy
            for name in ("", SERVICE.full_name):
                await health_servicer.set(name, _SERVING if healthy else _NOT_SERVING)
            if healthy:
                logs.info("recovered")
            else:
                logs.warning("not_serving", reason=str(error))


class BackgroundServer:
    """A server on a thread of this process, for as long as a `with` block lasts."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._stop = threading.Event()
        self._port: Future[int] = Future()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> str:
        """Return the server's address once it is listening."""
        self._thread.start()
        return format_address(self._settings.host, self._port.result())

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            run_server(self._settings, self._stop, self._port.set_result)
        except Exception as error:
            self._port.set_exception(error)
