"""State that the read handlers share, and the conversion of calls to an engine request."""

import math
import time
from collections.abc import Sequence

from sageserve_engine.request import NODES_PER_CHUNK, Request
from sageserve_graph_store.store import GraphStore
from sageserve_server.batching import Call
from sageserve_server.codec import requests
from sageserve_server.graph_info import GraphInfo
from sageserve_server.models import ServedModels
from sageserve_server.settings import ServerSettings

SMALL_CALL_NODES = 32
# For a short time after a small call, large calls use smaller chunks, so that they release the cache more often.
_NODES_PER_REDUCED_CHUNK = 48
_REDUCED_CHUNK_SECONDS = 0.1


class ReadContext:
    def __init__(self, store: GraphStore, models: ServedModels, settings: ServerSettings) -> None:
        self.store = store
        self.models = models
        self.settings = settings
        self.limits = settings.limits
        self.graph_info = GraphInfo(store)
        self._last_write_at = 0.0
        self._last_small_call_at = 0.0

    def record_write(self) -> None:
        """Make later reads see this process's own update, regardless of `max_staleness_seconds`."""
        self._last_write_at = time.monotonic()

    def compute_fresh_since(self, call: Call) -> float:
        """Return a monotonic time. The response must reflect every update that was acknowledged before it."""
        if call.is_probed:
            return -math.inf
        return max(call.arrived_at - self.settings.max_staleness_seconds, min(call.arrived_at, self._last_write_at))

    def build_batch_request(self, calls: list[Call]) -> Request:
        """Build one request from the nodes of `calls`, which must have the same options."""
        nodes = [node for call in calls for node in call.request.nodes]
        return self.build_request(calls[-1], nodes, all(call.size <= SMALL_CALL_NODES for call in calls))

    def build_request(self, call: Call, nodes: Sequence[bytes], is_small: bool, compared_nodes: int = 0) -> Request:
        """Build the engine request for the serialized `nodes`, with the context and options of `call`."""
        self.limits.enforce("max_nodes", len(nodes), "The request has {} nodes")
        if is_small:
            self._last_small_call_at = call.arrived_at
        has_recent_small_call = time.monotonic() < self._last_small_call_at + _REDUCED_CHUNK_SECONDS
        should_reduce_chunks = has_recent_small_call and len(nodes) > NODES_PER_CHUNK
        message = call.request
        return Request(
            nodes=requests.decode_nodes(nodes, self.limits, "max_sampled_nodes"),
            context_nodes=requests.decode_nodes(message.context_nodes, self.limits, "max_update_items"),
            context_edges=requests.decode_edges(message.context_edges),
            skip_unknown_neighbors=message.skip_unknown_neighbors,
            skip_unknown_nodes=message.skip_unknown_nodes,
            as_of=message.as_of,
            predicts=call.method == "Predict",
            explain=call.method == "Embed" and message.explain,
            with_trees=call.method == "Predict" and message.explain,
            compared_nodes=compared_nodes,
            chunk_size=_NODES_PER_REDUCED_CHUNK if should_reduce_chunks else NODES_PER_CHUNK,
        )
