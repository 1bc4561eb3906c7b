"""Encodes the engine's answer for a batch as one serialized response per call. `sizes` has each call's node count."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from sageserve.limits import Limits
from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve_engine.attribution import Reasons
from sageserve_engine.request import Answer, Request
from sageserve_graph_store.timestamps import NO_TIME, as_text
from sageserve_kernels.arrays import Floats
from sageserve_kernels.blocking_hook import notify_blocking_operation
from sageserve_server.codec.rows import NO_LABELS, Labels, create_labels, find_shared_time, write_rows
from sageserve_server.models import ServedModel

if TYPE_CHECKING:
    from sageserve_search.query import SearchResult

_format_time = lru_cache(maxsize=256)(as_text)


def build_version_fields(served: ServedModel, answer: Answer) -> dict[str, Any]:
    return {"model_version": served.version, "model_id": served.engine.model.id, "graph_version": answer.head.version}


def build_time_fields(served: ServedModel, answer: Answer, start: int, end: int) -> dict[str, Any]:
    """Return the response's fields for the time that the nodes from `start` to `end` share, if they do."""
    if not len(answer.times) or (time := find_shared_time(answer.times, answer.unknown_nodes, start, end)) == NO_TIME:
        return {}
    return {"as_of": _format_time(time, _has_counted_time(served)), "is_as_of_clock": time == answer.head.clock + 1}


def encode_embeddings(
    served: ServedModel, request: Request, answer: Answer, sizes: list[int], limits: Limits
) -> Iterator[bytes]:
    extra_fields = {
        node: MESSAGES.Embedding(**fields).SerializeToString()
        for node, fields in _build_skip_fields(request, answer).items()
    }
    explained_bytes = 0
    for node, samples in answer.neighborhoods.items():
        explained = MESSAGES.Embedding(samples=[sample._asdict() for sample in samples()]).SerializeToString()
        extra_fields[node] = extra_fields.get(node, b"") + explained
        explained_bytes += len(explained)
        limits.enforce("max_message_bytes", explained_bytes, "The explanations take at least {} bytes")
    common = _create_response(
        MESSAGES.EmbedResponse, **build_version_fields(served, answer), dimension=answer.vectors.shape[1]
    )
    return _encode_rows(served, request, answer, sizes, common, answer.vectors, extra_fields)


def encode_predictions(served: ServedModel, request: Request, answer: Answer, sizes: list[int]) -> Iterator[bytes]:
    model = served.engine.model
    outputs = model.predict(answer.vectors, answer.summaries, answer.times)
    is_number = model.spec.predicts_number
    label_names = () if is_number else model.require_classifier().labels
    labels = NO_LABELS if is_number else create_labels(model.decide(outputs), label_names)
    node_fields = _build_skip_fields(request, answer)
    for node in answer.trees:
        notify_blocking_operation()
        node_fields[node] |= _build_explanation_fields(
            served.engine.explain_prediction(answer, node), label_names or ("",)
        )
    extra_fields = {node: MESSAGES.Prediction(**fields).SerializeToString() for node, fields in node_fields.items()}
    common = _create_response(MESSAGES.PredictResponse, **build_version_fields(served, answer), label_names=label_names)
    return _encode_rows(served, request, answer, sizes, common, outputs, extra_fields, labels, is_number)


@lru_cache(maxsize=16)
def _create_response(message_type: Any, **fields: Any) -> Any:
    """The result is shared, and must not be modified."""
    return message_type(**fields)


def _encode_rows(
    served: ServedModel,
    request: Request,
    answer: Answer,
    sizes: list[int],
    common: Any,
    values: Floats,
    extra_fields: dict[int, bytes],
    labels: Labels = NO_LABELS,
    is_number: bool = False,
) -> Iterator[bytes]:
    """Yield each call's rows, followed by the response message `common`. Protobuf parsers merge the two."""
    is_timed = len(answer.times) > 0
    encoded, offsets = write_rows(
        *(request.nodes.ids, values, answer.unknown_nodes, extra_fields),
        *(answer.times, is_timed and _has_counted_time(served), labels, is_number),
    )
    common_fields = common.SerializeToString()
    for start, end in pairwise(accumulate(sizes, initial=0)):
        shared = type(common)(**build_time_fields(served, answer, start, end)).SerializeToString() if is_timed else b""
        yield b"".join((encoded[offsets[start] : offsets[end]], common_fields, shared))


def encode_matches(served: ServedModel, request: Request, result: SearchResult, sizes: list[int]) -> Iterator[bytes]:
    ids, answer = request.nodes.ids.tolist(), result.answer
    common_fields = build_version_fields(served, answer)
    node_fields = _build_skip_fields(request, answer)
    for node, time in enumerate(answer.times[: len(ids)].tolist()):
        if not answer.unknown_nodes[node]:
            node_fields[node]["as_of"] = _format_time(time, _has_counted_time(served))
    for start, end in pairwise(accumulate(sizes, initial=0)):
        response = MESSAGES.SearchResponse(
            index_lag_seconds=result.index_lag_seconds, **common_fields, **build_time_fields(served, answer, start, end)
        )
        for node in range(start, end):
            add_match = response.results.add(id=ids[node], **node_fields[node]).matches.add
            for match, score in result.matches[node]:
                add_match(id=match, score=score)
        yield response.SerializeToString()


def _has_counted_time(served: ServedModel) -> bool:
    return served.engine.graph.header.schema.counted_time


def _build_skip_fields(request: Request, answer: Answer) -> defaultdict[int, dict[str, Any]]:
    """Return, by node index, the response fields that report unknown nodes and skipped neighbours."""
    node_fields: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    if request.skip_unknown_nodes:
        for node in np.flatnonzero(answer.unknown_nodes).tolist():
            node_fields[node]["unknown"] = True
    for node, neighbors in answer.unknown_neighbors.items():
        node_fields[node] |= {"skipped_neighbor_ids": neighbors, "skipped_neighbor_count": len(neighbors)}
    return node_fields


def _build_explanation_fields(reasons: Reasons, label_names: tuple[str, ...]) -> dict[str, Any]:
    return {
        "explained_label": label_names[reasons.label],
        "columns": [{"name": name, "effect": effect} for name, effect in reasons.columns],
        "neighbors": [{"name": name, "effect": effect} for name, effect in reasons.neighbors],
        "relations": [{"name": name, "effect": effect} for name, effect in reasons.relations],
    }
