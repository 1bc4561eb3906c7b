"""In-process clients. They have the methods of `Client`, and call the server's handlers without gRPC."""

import math
import time
import weakref
from abc import abstractmethod
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from sageserve.api.defaults import DEFAULT_MODELS, DEFAULT_STORE
from sageserve.api.store_settings import StoreLike, as_store
from sageserve.errors import PreconditionError, SageServeError
from sageserve.limits import Limits
from sageserve.packed import CLIENT_MESSAGES, SERVER_MESSAGES
from sageserve_client import calls
from sageserve_client.clients import BlockingClient
from sageserve_graph_store.retention import trim_log
from sageserve_kernels.locations import LocationLike, parse_location
from sageserve_server.batching import BatchHandler, Call, count_items
from sageserve_server.codec import requests
from sageserve_server.graph_info import GraphInfo
from sageserve_server.handlers.update_graph import UpdateHandler
from sageserve_server.settings import ServerSettings


class _InProcessClient(BlockingClient):
    def __init__(self, limits: Limits) -> None:
        self._session = calls.Session(chunk_size=256)
        self._limits = limits
        self._resources = ExitStack()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    @abstractmethod
    def _get_handler(self, method: str) -> BatchHandler: ...

    def _call(self, call: calls.Call) -> Any:
        if self._closed:
            return PreconditionError("This client has been closed.")
        raw = call.request.SerializeToString()
        method = call.method
        never_cancelled: Any = Future()
        try:
            request = requests.parse_request(getattr(SERVER_MESSAGES, f"{method}Request"), raw, self._limits)
            server_call = Call(
                method, request, raw, count_items(method, request), time.monotonic(), math.inf, never_cancelled
            )
            ((_, outcome),) = self._get_handler(method)([server_call])
        except SageServeError as error:
            return error
        if isinstance(outcome, SageServeError):
            return outcome
        return getattr(CLIENT_MESSAGES, f"{method}Response").FromString(outcome)


class LocalClient(_InProcessClient):
    """Has every method of `Client`, and opens no port. It follows updates and promotions as a server does."""

    def __init__(
        self,
        store: StoreLike = DEFAULT_STORE,
        models: LocationLike = DEFAULT_MODELS,
        *,
        graph: str | None = None,
        cache_size: int | None = None,
        warm: bool = True,
    ) -> None:
        """`cache_size` is in bytes. With `warm`, the cache fills in the background."""
        from sageserve_server.components import start_components

        settings = ServerSettings(as_store(store, graph), parse_location(models), cache_bytes=cache_size, warm=warm)
        super().__init__(settings.limits)
        self._components = self._resources.enter_context(start_components(settings, None, lambda version: None))
        # Re-running a notebook cell drops the old client without closing it. Release its threads and cache then.
        weakref.finalize(self, self._resources.close)

    def _get_handler(self, method: str) -> BatchHandler:
        return self._components.updates.handle_batch if method == "UpdateGraph" else self._components.reads.handle_batch


class StoreClient(_InProcessClient):
    """Has `update`, and `info` about the graph. It needs no model."""

    def __init__(self, store: StoreLike = DEFAULT_STORE, *, graph: str | None = None) -> None:
        super().__init__(Limits())
        with ExitStack() as resources:
            graph_store = resources.enter_context(as_store(store, graph).opened())
            trim_log(graph_store)
            self._resources = resources.pop_all()
        self._updates = UpdateHandler(graph_store, self._limits)
        self._graph_info = GraphInfo(graph_store)

    def _get_handler(self, method: str) -> BatchHandler:
        if method == "GetInfo":
            return lambda batch: [(call, self._graph_info.build_response().SerializeToString()) for call in batch]
        if method != "UpdateGraph":
            raise PreconditionError(f"{method} needs a model. Use `LocalClient`.")
        return self._updates.handle_batch
