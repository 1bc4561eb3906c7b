"""The Search RPC."""

import time
from collections.abc import Iterator
from typing import Any

from sageserve_kernels.blocking_hook import notify_blocking_operation
from sageserve_server.batching import Call
from sageserve_server.codec import responses
from sageserve_server.handlers.context import ReadContext

_DEFAULT_K = 10
_INDEX_BUILD_TIMEOUT_SECONDS = 10


def handle_search(context: ReadContext, calls: list[Call]) -> Iterator[bytes]:
    last_call = calls[-1]
    served = context.models.get(last_call.request.model_version)
    if not (served.index and served.index.is_built):
        notify_blocking_operation()
    from sageserve_search.query import Search, SearchOptions  # imports Faiss, which only searches need

    request = context.build_batch_request(calls)
    options = SearchOptions(*decode_search_options(last_call.request))
    search = Search(served.engine, request, options, context.compute_fresh_since(last_call), context.limits)
    index = context.models.ensure_index(served)
    call_deadline = min(call.deadline for call in calls)
    wait_deadline = min(call_deadline - 0.1, time.monotonic() + _INDEX_BUILD_TIMEOUT_SECONDS)
    if not index.is_built:
        notify_blocking_operation()
        index.wait_until_built(lambda: time.monotonic() > wait_deadline or all(call.future.done() for call in calls))
    return responses.encode_matches(served, request, search.run(index), [call.size for call in calls])


def decode_search_options(message: Any) -> tuple[Any, ...]:
    """Return the fields of `SearchOptions`, in order, as a hashable tuple. Calls with equal tuples can be batched."""
    excluded_ids = tuple(node_id.encode() for node_id in message.exclude_ids)
    filters = tuple((condition.column, tuple(condition.values)) for condition in message.filters)
    k = message.k or _DEFAULT_K
    prefix = message.id_prefix.encode()
    return k, message.exclude_neighbors, prefix, message.kind, excluded_ids, filters, message.new_items
