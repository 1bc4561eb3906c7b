"""The client's methods, as generators that the blocking, asyncio and streaming clients share."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve.packed import CLIENT_MESSAGES as MESSAGES
from sageserve_client import results
from sageserve_client.calls import Call, Exchange, Session, create_call, encode_nodes
from sageserve_client.chunked_read import ChunkedRead, MatrixBuilder, ReadOptions
from sageserve_client.columns import as_ids, as_list, require_order
from sageserve_client.nodes import Edge, Id, Nodes, NodesLike, encode_edges, format_times
from sageserve_client.values import as_text, decode_value

_EXPLAINED_NODES_PER_CHUNK = 16


def embed(
    session: Session, nodes: NodesLike, *, explain: bool = False, **options: Unpack[ReadOptions]
) -> Exchange[results.Embeddings]:
    """The vector of each node. Nothing is written."""
    read = yield from ChunkedRead.create(session, "Embed", {"nodes": nodes}, {"explain": explain}, options)
    vectors = MatrixBuilder(read.node_count)
    samples = list[list[results.Sample]]()

    def collect(response: Any) -> None:
        vectors.extend([row.values for row in response.embeddings], response.dimension)
        if explain:
            for row in response.embeddings:
                samples.append(
                    [
                        results.Sample(sample.hop, sample.node_id, list(sample.neighbor_ids), sample.relation)
                        for sample in row.samples
                    ]
                )

    yield from read.send("embeddings", collect)
    return results.Embeddings(*read.get_node_read_fields(), vectors.matrix, samples, as_of=read.list_times())


def predict(
    session: Session, nodes: NodesLike, *, explain: bool = False, **options: Unpack[ReadOptions]
) -> Exchange[results.Predictions]:
    """Labels from the model's own classifier. `explain` adds the columns and neighbours that moved each most."""
    read = yield from ChunkedRead.create(session, "Predict", {"nodes": nodes}, {"explain": explain}, options)
    probabilities = MatrixBuilder(read.node_count)
    labels = list[list[str]]()
    explanations = []

    numbers: list[float] = []

    def collect(response: Any) -> None:
        rows = list(response.predictions)
        if not response.label_names:
            numbers.extend([row.number if row.HasField("number") else np.nan for row in rows])
        probabilities.extend([row.probabilities for row in rows], len(response.label_names))
        labels.extend([row.labels[:] for row in rows])
        if explain:
            for row in response.predictions:
                explanations.append(
                    results.Explanation(
                        row.explained_label, *map(_decode_reasons, (row.columns, row.neighbors, row.relations))
                    )
                )

    yield from read.send("predictions", collect, _EXPLAINED_NODES_PER_CHUNK if explain else None)
    label_names = list(read.last_response.label_names)
    return results.Predictions(
        *read.get_node_read_fields(),
        labels,
        label_names,
        probabilities.matrix,
        explanations,
        None if label_names else np.array(numbers, np.float32),
        as_of=read.list_times(),
    )


def search(
    session: Session,
    nodes: NodesLike,
    k: int = 10,
    *,
    exclude_neighbors: bool = False,
    id_prefix: str = "",
    kind: str = "",
    exclude: Id | Iterable[Id] = (),
    where: Mapping[str, Any] | None = None,
    new_items: int = 0,
    **options: Unpack[ReadOptions],
) -> Exchange[results.Matches]:
    """The `k` stored nodes that are most similar to each node or, for a recommender, that suit it best.

    `where` maps columns of categories or flags to the value, or the values, that a match must have. A recommender
    reserves `new_items` of the matches for items that it was not trained on.
    """
    if k < 1:  # on the wire, 0 stands for the default
        raise InvalidInputError(f"k is {k}; ask for one match or more.")
    settings = {
        "k": k,
        "exclude_neighbors": exclude_neighbors,
        "id_prefix": id_prefix,
        "kind": kind,
        "new_items": new_items,
        "exclude_ids": as_ids(exclude, "exclude"),
        "filters": [
            {"column": name, "values": list(map(as_text, as_list(values, name)))}
            for name, values in (where or {}).items()
        ],
    }
    read = yield from ChunkedRead.create(session, "Search", {"nodes": nodes}, settings, options)
    responses: list[Any] = []
    yield from read.send("results", responses.append, max(1, (session.chunk_size or 0) // (1 + k // 4)))
    rows = [row for response in responses for row in response.results]
    ids = [[match.id for match in row.matches] for row in rows]
    scores = [np.array([match.score for match in row.matches], np.float32) for row in rows]
    lag_seconds = max(response.index_lag_seconds for response in responses)
    return results.Matches(*read.get_node_read_fields(), ids, scores, lag_seconds, as_of=read.list_times())


def score_links(
    session: Session, nodes: NodesLike, targets: NodesLike, **options: Unpack[ReadOptions]
) -> Exchange[results.LinkScores]:
    """The score of each node with its target, or of a single node with every target, as `search` gives it."""
    read = yield from ChunkedRead.create(session, "ScoreLinks", {"targets": targets, "nodes": nodes}, {}, options)
    scores: list[results.Floats] = []
    yield from read.send(None, lambda response: scores.append(np.frombuffer(response.scores, "<f4")))
    ids = read.get_ids("nodes"), read.get_ids("targets")
    return results.LinkScores(*read.get_versions(), *ids, np.concatenate(scores), as_of=read.list_times())


def get_nodes(
    session: Session,
    ids: Id | Iterable[Id],
    *,
    neighbor_limit: int = 100,
    neighbor_offset: int = 0,
    skip_unknown_nodes: bool = False,
) -> Exchange[list[results.StoredNode | None]]:
    """Stored nodes, each with a page of its neighbours. One that is skipped is None."""
    id_list = as_ids(ids)
    nodes = list[results.StoredNode | None]()
    paging = {"neighbor_limit": neighbor_limit, "neighbor_offset": neighbor_offset}
    size = max(1, (session.chunk_size or 0) // (1 + max(neighbor_limit, 0) // 1000))
    for start in range(0, max(1, len(id_list)), size):
        chunk = id_list[start : start + size]
        response = yield Call(
            "GetNodes", MESSAGES.GetNodesRequest(ids=chunk, skip_unknown_nodes=skip_unknown_nodes, **paging)
        )
        nodes += [None if node.unknown else _decode_stored_node(node) for node in response.nodes]
    return nodes


def update(
    session: Session,
    nodes: Nodes | None = None,
    *,
    edges: Iterable[Edge] = (),
    remove_nodes: Id | Iterable[Id] = (),
    remove_node_times: Any = (),
    remove_edges: Iterable[Edge] = (),
    skip_unknown: bool = False,
    erase: bool = False,
    request_id: str | None = None,
) -> Exchange[results.Updated]:
    """Removes, then upserts, all or nothing. Give a `request_id` to make your own retries exact too.

    `remove_node_times` has a time for each of `remove_nodes`, and a node that is newer than its time stays.
    With `erase`, the store afterwards holds no byte of anything that has been removed.
    """
    if removal_times := format_times(remove_node_times):
        require_order(remove_nodes, "remove_nodes")
    fields = {
        "upsert_nodes": (yield from encode_nodes(session, nodes)) if nodes is not None else (),
        "upsert_edges": encode_edges(edges),
        "remove_node_ids": as_ids(remove_nodes, "remove_nodes"),
        "remove_node_times": removal_times,
        "remove_edges": encode_edges(remove_edges),
        "skip_unknown": skip_unknown,
        "erase": erase,
        "request_id": request_id or secrets.token_urlsafe(12),
    }
    response = yield create_call("UpdateGraph", fields)
    skipped_edges = [(edge.source_id, edge.target_id) for edge in response.skipped_edges]
    counts = {name: getattr(response, name) for name in results.COUNTS}
    return results.Updated(response.graph_version, list(response.skipped_node_ids), skipped_edges, **counts)


def _decode_reasons(messages: Iterable[Any]) -> list[results.Reason]:
    return [results.Reason(reason.name, reason.effect) for reason in messages]


def _decode_stored_node(node: Any) -> results.StoredNode:
    def decode_floats(data: bytes) -> results.Floats:
        return np.frombuffer(bytearray(data), "<f4")

    links = {
        link.relation: results.Neighbors(
            list(link.neighbor_ids), decode_floats(link.weights), list(link.times), link.degree
        )
        for link in node.links
    }
    base_fields = (
        node.id,
        decode_floats(node.features),
        node.degree,
        list(node.neighbor_ids),
        decode_floats(node.neighbor_weights),
    )
    return results.StoredNode(
        *base_fields, {value.name: decode_value(value) for value in node.values}, node.time, links
    )
