"""Groups the read-only calls of a batch by method and options, and passes each group to its handler."""

from sageserve.errors import DeadlineExceededError, PreconditionError, UnavailableError
from sageserve_server.batching import Call, Outcomes, sanitize_error
from sageserve_server.handlers.context import ReadContext
from sageserve_server.handlers.embed import handle_embed
from sageserve_server.handlers.get_info import handle_get_info
from sageserve_server.handlers.get_nodes import handle_get_nodes
from sageserve_server.handlers.predict import handle_predict
from sageserve_server.handlers.score_links import handle_score_links
from sageserve_server.handlers.search import decode_search_options, handle_search

# These take a list of calls, and yield one serialized response for each.
_BATCH_HANDLERS = {"Embed": handle_embed, "Predict": handle_predict, "Search": handle_search}
# These take one call, and return its response message.
_SINGLE_CALL_HANDLERS = {"ScoreLinks": handle_score_links, "GetNodes": handle_get_nodes, "GetInfo": handle_get_info}


class ReadDispatcher:
    def __init__(self, context: ReadContext) -> None:
        self.context = context

    def handle_batch(self, calls: list[Call]) -> Outcomes:
        groups: dict[object, list[Call]] = {}
        for call in calls:
            request = call.request
            if call.method in _SINGLE_CALL_HANDLERS or not call.size or request.context_nodes or request.context_edges:
                groups[call] = [call]
            else:
                options = request.model_version, request.skip_unknown_neighbors, request.skip_unknown_nodes
                method_options = decode_search_options(request) if call.method == "Search" else request.explain
                groups.setdefault((call.method, method_options, request.as_of, *options), []).append(call)
        for group in groups.values():
            yield from self._handle_group(group)

    def _handle_group(self, calls: list[Call]) -> Outcomes:
        try:
            if handle_call := _SINGLE_CALL_HANDLERS.get(calls[0].method):
                return [(calls[0], handle_call(self.context, calls[0]).SerializeToString())]
            return list(zip(calls, _BATCH_HANDLERS[calls[0].method](self.context, calls)))
        except Exception as error:
            public_error = sanitize_error(error)
        if len(calls) == 1 or isinstance(public_error, UnavailableError | PreconditionError | DeadlineExceededError):
            return [(call, public_error) for call in calls]
        # Bisect to isolate the invalid calls, so that the others succeed.
        halves = calls[: len(calls) // 2], calls[len(calls) // 2 :]
        return [outcome for half in halves for outcome in self._handle_group(half)]
