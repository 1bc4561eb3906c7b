"""Embed, UpdateGraph and GetInfo through gRPC."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from sageserve.limits import Limits
from sageserve.v1 import embedding_pb2
from sageserve_model_store.model import Model
from tests.support.processes import is_healthy
from tests.support.reference import ReferenceGraph, assert_same_vectors
from tests.support.samples import (
    WIDTH,
    create_random_features,
    create_random_graph,
    create_random_model,
    create_random_node,
    create_random_update,
    to_bare_nodes,
)
from tests.support.serving import extract_vectors

ONES = np.ones(WIDTH)


def get_error_text(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    info = ErrorInfo()
    Status.FromString(dict(caught.value.trailing_metadata())["grpc-status-details-bin"]).details[0].Unpack(info)
    return f"{caught.value.code().name} {info.reason} {caught.value.details()}"


@pytest.mark.parametrize(("kind", "fanouts"), [("sqlite", (3,)), ("redis", (3, 2)), ("cluster", (2, 2, 2))])
def test_a_new_node_is_embedded_as_if_inserted_with_a_cache_that_evicts(serve, rng, kind, fanouts):
    server = serve(
        create_random_graph(rng, 1500, 5000, weighted=True), create_random_model(fanouts), kind, cache_bytes=300_000
    )
    for _ in range(12):
        node, version = create_random_node(rng, server.graph, weighted=True), server.info().graph_version
        before = server.embed_response([node])
        assert before.graph_version == server.info().graph_version == version
        server.update(nodes=[node])
        ids = [node[0], *map(str, rng.choice(sorted(server.graph.features), 60))]
        assert_same_vectors(server.embed(to_bare_nodes(ids)), expected := server.graph.embed(server.model, ids))
        assert_same_vectors(extract_vectors(before), expected[0])
        server.update(**create_random_update(rng, server.graph, weighted=True))


def test_a_whole_unseen_graph_as_context(serve, rng):
    server, unseen = (
        serve({"nodes": [("stored", ONES, [], None)]}, create_random_model()),
        create_random_graph(rng, 600, 2000),
    )
    ids = [node[0] for node in unseen["nodes"]]
    vectors = server.embed(to_bare_nodes(ids), context=unseen["nodes"], context_edges=unseen["edges"])
    assert_same_vectors(vectors, ReferenceGraph().update(**unseen).embed(server.model, ids))
    assert server.info().node_count == 1


def test_the_context_may_link_to_a_single_new_node(serve, rng):
    server, node, friend = (
        serve(create_random_graph(rng), create_random_model()),
        ("x", ONES, ["n1"], None),
        ("y", -ONES, ["x"], None),
    )
    expected = server.graph.copy().update([friend, node]).embed(server.model, ["x"])
    assert_same_vectors(server.embed([node], context=[friend]), expected)


def test_unknown_nodes_and_neighbours_can_be_skipped_and_are_reported(serve, rng):
    server = serve(create_random_graph(rng), create_random_model())
    nodes = [("x", ONES, ["gone", "n1", "lost"], None), *to_bare_nodes(["gone", "n2"])]
    response = server.embed_response(nodes, skip_unknown_neighbors=True, skip_unknown_nodes=True)
    new, gone, stored = response.embeddings
    assert (new.skipped_neighbor_count, new.skipped_neighbor_ids) == (2, ["gone", "lost"])
    assert (gone.unknown, gone.values, new.unknown, stored.unknown) == (True, [], False, False)
    assert_same_vectors(new.values, server.graph.embed_new(server.model, ("x", ONES, ["n1"], None)))

    response = server.send(nodes=nodes, edges=[("n3", "early"), ("n3", "x")], skip_unknown=True)
    assert response.skipped_node_ids == ["gone"]
    assert [(e.source_id, e.target_id) for e in response.skipped_edges] == [
        ("gone", "x"),
        ("lost", "x"),
        ("n3", "early"),
    ]
    assert server.client.get_nodes("x")[0].degree == 2


def test_bad_reads_get_the_right_status_and_reason(serve, rng):
    limits = Limits(max_nodes=20, max_neighbors=4, max_id_bytes=12, max_update_items=30, max_sampled_nodes=12 * 15)
    server = serve(create_random_graph(rng), create_random_model(), limits=limits)
    invalid, limit = "INVALID_ARGUMENT INVALID_INPUT", "INVALID_ARGUMENT LIMIT_EXCEEDED"
    for nodes, options, start, fragment in [
        ([], {}, invalid, "no nodes"),
        ([("", None, [], None)], {}, invalid, "empty id"),
        (
            [*to_bare_nodes(["n1"]), ("p17", [1], [], None)],
            {},
            invalid,
            'nodes[1] ("p17") has 1 features; this graph has 5.',
        ),
        ([("", ONES * np.nan, [], None)], {}, invalid, "NaN"),
        ([("", ONES * 1e30, [], None)], {}, invalid, "beyond"),
        (to_bare_nodes(["n1", "who"]), {}, "NOT_FOUND NODE_NOT_FOUND", 'nodes[1] ("who") is not in the graph'),
        ([("x", ONES, ["n1", "who"], None)], {}, "NOT_FOUND", 'links to "who"'),
        (to_bare_nodes(["n1"]), {"context_edges": [("n1", "who")]}, "NOT_FOUND", 'context_edges[0] links to "who"'),
        (to_bare_nodes(["n1"]), {"model_version": 9}, "NOT_FOUND MODEL_NOT_FOUND", "no model version 9"),
        (to_bare_nodes(["n1"] * 21), {}, limit, "`max_nodes`"),
        (to_bare_nodes(["n1"] * 16), {}, limit, "`max_sampled_nodes`"),
        ([("x", ONES, ["n1"] * 5, None)], {}, limit, "`max_neighbors`"),
        (to_bare_nodes(["x" * 13]), {}, limit, "`max_id_bytes`"),
        (to_bare_nodes(["n1"]), {"context_edges": [("n1", "n2")] * 31}, limit, "`max_update_items`"),
    ]:
        error_text = get_error_text(server.embed, nodes, **options)
        assert error_text.startswith(start) and fragment in error_text, error_text
    assert "`max_update_items`" in get_error_text(server.send, remove_nodes=["x"] * 31)
    assert get_error_text(server.send).startswith(invalid)
    assert dict(server.info().limits) == vars(limits) | {"max_queue": 1024, "max_streams": 1024}


def test_a_model_that_overflows_gives_an_error_and_not_infinity(serve, rng):
    model = create_random_model()
    huge = Model(model.spec, model.weights | {"scaling.scale": np.full(WIDTH, 1e25, np.float32)})
    assert "overflows" in get_error_text(serve(create_random_graph(rng), huge).embed, [("", ONES * 1e19, [], None)])


def test_one_bad_call_never_fails_others_in_its_batch(serve, rng):
    server = serve(create_random_graph(rng), create_random_model())
    nodes = [
        ("bad", ONES, ["nobody"], None) if index % 5 == 0 else (f"x{index}", create_random_features(rng), ["n1"], None)
        for index in range(200)
    ]

    def embed_or_get_error(node):
        return get_error_text(server.embed, [node]) if node[0] == "bad" else server.embed([node])

    with ThreadPoolExecutor(32) as pool:
        for node, result in zip(nodes, pool.map(embed_or_get_error, nodes)):
            if node[0] == "bad":
                assert 'nodes[0] ("bad") links to "nobody"' in result
            else:
                assert_same_vectors(result, server.graph.embed_new(server.model, node))


def test_a_request_id_makes_a_retry_exact(serve, rng):
    server, add = (
        serve(create_random_graph(rng), create_random_model()),
        {"nodes": [("x", ONES, ["n1"], None)], "request_id": "once"},
    )
    first = server.send(**add)
    server.update(remove_nodes=["x"])
    assert server.send(**add) == first
    assert server.info().node_count == 60
    assert "REQUEST_ID_REUSED" in get_error_text(server.send, remove_nodes=["n1"], request_id="once")


def test_floats_may_arrive_unpacked_or_split_beside_unknown_fields(serve, rng):
    server, values = serve(create_random_graph(rng), create_random_model()), create_random_features(rng)
    node = (
        b"\x12\x08" + values[:2].tobytes() + b"\x1a\x02n1" + b"".join(b"\x15" + value.tobytes() for value in values[2:])
    )
    node += b"\x0a\x01y\x0a\x01x" + b"\xf8\x01\x96\x01" + b"\xfa\x01\x01?"
    raw = b"\x0a" + bytes([len(node)]) + node
    call = server.channel.unary_unary("/sageserve.v1.EmbeddingService/Embed")
    assert embedding_pb2.EmbedResponse.FromString(call(raw)) == server.embed_response([("x", values, ["n1"], None)])


def test_health_reflection_and_info(serve, rng):
    names = tuple("abcde")
    server = serve(create_random_graph(rng), create_random_model((4, 2), labels="xy"), names=names)
    assert is_healthy(server.address)
    reflected = ProtoReflectionDescriptorDatabase(server.channel)
    assert "sageserve.v1.EmbeddingService" in reflected.get_services()
    assert reflected.FindFileContainingSymbol("sageserve.v1.Node").name == "sageserve/v1/embedding.proto"
    info = server.info()
    assert (info.node_count, info.edge_count, tuple(info.feature_names)) == (60, server.graph.edge_count, names)
    assert (info.model.version, info.model.id, info.model.fanouts, info.model.label_names) == (
        1,
        server.model.id,
        [4, 2],
        ["x", "y"],
    )
