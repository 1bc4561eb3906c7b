"""The ScoreLinks RPC."""

from typing import Any

from sageserve.errors import InvalidInputError
from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve_search.scoring import PairScorer
from sageserve_server.batching import Call
from sageserve_server.codec import responses
from sageserve_server.handlers.context import SMALL_CALL_NODES, ReadContext


def handle_score_links(context: ReadContext, call: Call) -> Any:
    sources, targets = call.request.nodes, call.request.targets
    if not targets or len(sources) not in (1, len(targets)):
        raise InvalidInputError(
            f"The request has {len(sources)} nodes and {len(targets)} targets. Give one or more targets, "
            "and either one node for each or a single node."
        )
    served = context.models.get(call.request.model_version)
    request = context.build_request(call, [*sources, *targets], call.size <= SMALL_CALL_NODES, len(targets))
    scorer = PairScorer(served.engine, request, context.compute_fresh_since(call))
    scores, answer = scorer.score_pairs(len(sources)), scorer.answer
    return MESSAGES.ScoreLinksResponse(
        scores=scores.tobytes(),
        **responses.build_version_fields(served, answer),
        **responses.build_time_fields(served, answer, 0, request.nodes.size),
    )
