"""The Predict RPC."""

from collections.abc import Iterator
from itertools import repeat

from sageserve.errors import InvalidInputError, LimitExceededError
from sageserve_engine.request import Answer, Request
from sageserve_graph_store.schema import format_names
from sageserve_model_store.model import Model
from sageserve_server.batching import Call
from sageserve_server.codec import responses
from sageserve_server.handlers.context import ReadContext

_MAX_EXPLAINED_NODES = 64


def handle_predict(context: ReadContext, calls: list[Call]) -> Iterator[bytes]:
    served = context.models.get(calls[0].request.model_version)
    served.engine.model.require_classifier()
    if calls[0].request.explain and calls[0].size > _MAX_EXPLAINED_NODES:
        raise LimitExceededError(f"With `explain`, a call takes {_MAX_EXPLAINED_NODES} nodes, not {calls[0].size:,}.")
    request = context.build_batch_request(calls)
    answer = served.engine.embed(request, context.compute_fresh_since(calls[-1]))
    _require_labelled_kinds(served.engine.model, request, answer)
    return responses.encode_predictions(served, request, answer, [call.size for call in calls])


def _require_labelled_kinds(model: Model, request: Request, answer: Answer) -> None:
    """Reject nodes of kinds that the classifier was not trained on. Its output for them would be meaningless."""
    if not any(kinds := model.spec.labelled_kinds):
        return
    prefixes = tuple(f"{kind}:".encode() for kind in kinds)
    if all(map(bytes.startswith, ids := request.nodes.ids.tolist(), repeat(prefixes))):
        return
    for index, node_id in enumerate(ids):
        if node_id and not node_id.startswith(prefixes) and not answer.unknown_nodes[index]:
            name = request.nodes.describe("nodes", index)
            raise InvalidInputError(
                f"{name} is not of a kind that this model predicts for ({format_names(list(kinds))})."
            )
