"""The Embed RPC."""

from collections.abc import Iterator

from sageserve_server.batching import Call
from sageserve_server.codec import responses
from sageserve_server.handlers.context import ReadContext


def handle_embed(context: ReadContext, calls: list[Call]) -> Iterator[bytes]:
    served = context.models.get(calls[0].request.model_version)
    request = context.build_batch_request(calls)
    answer = served.engine.embed(request, context.compute_fresh_since(calls[-1]))
    return responses.encode_embeddings(served, request, answer, [call.size for call in calls], context.limits)
