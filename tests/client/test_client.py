import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import grpc
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sageserve_client
from sageserve import errors
from sageserve.limits import Limits
from sageserve.packed import CLIENT_MESSAGES, SERVICE
from sageserve_client import (
    AsyncClient,
    Client,
    InvalidInputError,
    Nodes,
    NotFoundError,
    OverloadedError,
    UnavailableError,
    channel,
)
from sageserve_client.nodes import encode_edges
from tests.support.checks import assert_store_matches
from tests.support.commands import run
from tests.support.forwarder import Forwarder
from tests.support.processes import Redis, find_free_port, wait_until
from tests.support.reference import assert_same_vectors
from tests.support.samples import WIDTH, create_random_graph, create_random_model

ONES = np.ones(WIDTH)


@pytest.fixture
def server(serve, rng):
    return serve(create_random_graph(rng), create_random_model(labels="ab"), names=tuple("abcde"))


def test_arrays_in_and_out(server, rng):
    features, neighbors = rng.standard_normal((WIDTH, 2)).T, [np.array(["n1", "n2"]), []]
    result = server.client.embed(Nodes(["x", 7], features, neighbors, [[2, 0.5], []]))
    nodes = ("x", features[0], ["n1", "n2"], [2, 0.5]), ("7", features[1], [], None)
    assert_same_vectors(result.vectors, [server.graph.embed_new(server.model, node) for node in nodes])
    assert (result.vectors.dtype, result.model_version, result.model_id) == (np.float32, 1, server.model.id)
    assert_same_vectors(server.client.embed(Nodes("x", features[0], ["n1", "n2"], [2, 0.5])).vectors, result.vectors[0])
    assert_same_vectors(server.client.embed("n12").vectors, server.graph.embed(server.model, ["n12"]))


def test_features_by_name(server):
    expected = server.client.embed(Nodes(features=[[1, 2, 3, 4, 5]] * 2)).vectors
    by_name = {"E": 5, "a": 1, "b": 2, "c": 3, "d": 4}
    assert_same_vectors(server.client.embed(Nodes(features=by_name)).vectors, expected[0])
    assert_same_vectors(server.client.embed(Nodes(features={k: [v, v] for k, v in by_name.items()})).vectors, expected)
    for features, message in ({"a": 1}, '"b".* is missing'), (by_name | {"f": 0}, '"f" is not one'):
        with pytest.raises(InvalidInputError, match=message):
            server.client.embed(Nodes(features=features))


@pytest.mark.parametrize(
    "nodes",
    [
        Nodes(1.0),
        Nodes("\udcff"),
        Nodes(["a", "b"], ONES),
        Nodes("a", [[1], [1, 2]]),
        Nodes("a", ["one"]),
        Nodes("a", []),
        Nodes(),
        [],
    ],
)
def test_invalid_nodes_are_rejected(server, nodes):
    with pytest.raises(InvalidInputError):
        server.client.embed(nodes)


def test_a_large_read_is_split_and_stays_with_one_model(server):
    ids = [f"n{index % 60}" for index in range(25_000)]
    assert_same_vectors(server.client.embed(ids).vectors[-60:], server.graph.embed(server.model, ids[-60:]))
    with pytest.raises(NotFoundError, match=r'from node 256: nodes\[44\] \("gone"\)'):
        server.client.embed([*ids[:300], "gone"])

    with create_client_that_promotes_midway(server) as client:
        assert_same_vectors(client.embed(ids[:60]).vectors, server.graph.embed(server.model, ids[:60]))


def test_the_async_client_matches_the_blocking_client(server):
    async def call_every_method():
        async with AsyncClient(server.address) as client:
            await client.update(
                Nodes("x", ONES, ["n1"]), edges=[("x", "n2", 3.0)], remove_nodes="n3", remove_edges=[("n0", "n1")]
            )
            with pytest.raises(NotFoundError):
                await client.embed("n3")
            calls = client.embed("x"), client.predict("x"), client.search("x"), client.score_links("x", "n1")
            return await asyncio.gather(*calls, client.get_nodes("x"), client.info())

    embedded, predicted, matches, scored, (stored,), info = asyncio.run(call_every_method())
    server.graph.update([("x", ONES, ["n1"], None)], [("x", "n2", 3.0)], ["n3"], [("n0", "n1")])
    assert_same_vectors(embedded.vectors, server.graph.embed(server.model, ["x"]))
    assert (predicted.labels, matches.ids) == (server.client.predict("x").labels, server.client.search("x").ids)
    assert scored.scores == pytest.approx(server.client.score_links("x", "n1").scores)
    assert (dict(zip(stored.neighbors, stored.weights)), info) == ({"n1": 1, "n2": 3}, server.client.info())


def test_no_server_is_a_typed_error():
    with (
        Client(f"127.0.0.1:{find_free_port()}", retries=1) as client,
        pytest.raises(UnavailableError, match="sageserve serve"),
    ):
        client.info()


def test_the_client_exports_every_error_and_imports_nothing_heavy():
    error_types = {name: error_type for name, error_type in vars(errors).items() if name.endswith("Error")}
    assert set(error_types) <= set(sageserve_client.__all__)
    assert len({error_type.reason for error_type in error_types.values()}) == len(error_types)
    assert all(hasattr(sageserve_client, name) for name in sageserve_client.__all__)
    program = "import sys, sageserve_client; print({'numba', 'redis', 'pyarrow', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_rows_keep_their_width_when_all_are_unknown_and_large_pages_are_split(server):
    assert np.isnan(server.client.embed("gone", skip_unknown_nodes=True).vectors).sum() == 8
    assert server.client.predict("gone", skip_unknown_nodes=True).probabilities.shape == (1, 2)
    assert len(server.client.get_nodes(["n1"] * 300, neighbor_limit=5000)) == 300


def test_calls_to_localhost_bypass_the_http_proxy(serve, rng, monkeypatch):
    port = serve(create_random_graph(rng), create_random_model()).address.rpartition(":")[2]
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{find_free_port()}")
    for host in "127.0.0.1", "localhost":
        with Client(f"{host}:{port}", retries=0) as client:
            assert client.info().node_count == 60
        assert run("health", "--server", f"{host}:{port}") == "SERVING\n"


def test_a_rejection_by_grpcs_own_queue_is_an_overload_and_is_retried():
    calls = []

    def reject(request, context):
        calls.append(request)
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Too many pending requests for this server")

    methods = {"GetInfo": grpc.unary_unary_rpc_method_handler(reject)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(SERVICE.full_name, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with Client(f"127.0.0.1:{port}", retries=1) as client, pytest.raises(OverloadedError):
        client.info()
    server.stop(0)
    assert len(calls) == 2


def test_edges_may_be_an_array_or_mixed_tuples():
    assert encode_edges(np.array([[1, 2]])) == [{"source_id": "1", "target_id": "2"}]
    assert [edge.get("weight") for edge in encode_edges([("a", 1), ("a", "b", 2), ("a", "c", None)])] == [None, 2, None]
    for edges in ["ab"], [("a", "b", "heavy")], [("a", "b", [1, 2])], [("a", 1.5)]:
        with pytest.raises(InvalidInputError):
            encode_edges(edges)


def test_a_message_past_the_limit_names_it(serve, rng):
    client = serve(create_random_graph(rng), create_random_model(), limits=Limits(max_message_bytes=2000)).client
    with pytest.raises(errors.LimitExceededError, match="`max_message_bytes`"):
        client.embed(["n1" * 50] * 50)


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table, dict], ids=["pandas", "arrow", "mapping"])
def test_tables_are_read_by_their_columns(server, table):
    edges = table({"Target": ["n2", "n3"], "source": ["n58", "n59"], "weight": [2.0, float("nan")]})
    features = table({name: [index, 0] for index, name in reversed(list(enumerate("abcde")))})
    server.client.update(
        Nodes(table({"id": ["x", "y"]}), features),
        edges=edges,
        remove_nodes=table({"id": ["n4", "n5"]}),
        remove_edges=table({"source": ["n0"], "target": ["n1"]}),
    )
    nodes = [("x", np.arange(5), [], None), ("y", np.zeros(5), [], None)]
    server.graph.update(nodes, [("n58", "n2", 2.0), ("n59", "n3")], ["n4", "n5"], [("n0", "n1")])
    assert_store_matches(server.mirror.store, server.graph)


@pytest.mark.parametrize(
    "arguments",
    [
        {"remove_nodes": pd.DataFrame({"n1": ["n2"]})},
        {"remove_nodes": {"n1": True}},
        {"remove_nodes": b"n1"},
        {"edges": pd.DataFrame({"n1": ["n2"], "n2": ["n3"]})},
        {"edges": {("n1", "n2"): 2.0}},
        {"edges": [{"n1": "n2", "n2": "n3"}]},
        {"remove_edges": [{"n1", "n2"}]},
        {"nodes": pd.DataFrame({"id": ["n1"], "a": [1]})},
        {"nodes": Nodes({"n1", "n2"}, [ONES, -ONES])},
        {"nodes": Nodes("n1", neighbors={"n2": 2.0})},
        {"nodes": Nodes("n1", neighbors={"n2", "n3"}, weights=[1, 2])},
    ],
)
def test_inputs_that_iteration_would_misread_are_rejected(server, arguments):
    with pytest.raises(InvalidInputError):
        server.client.update(**arguments)
    assert_store_matches(server.mirror.store, server.graph)


@pytest.mark.parametrize("recorded", [True, False], ids=["stored by 0.2.0", "stored by 0.1.0"])
def test_only_a_real_kind_of_node_may_leave_out_the_other_kinds_features(serve, recorded):
    def create_client(kinds, names, nodes):
        model = create_random_model(width=3)
        return serve({"nodes": nodes}, model, names=names, kinds=kinds if recorded else None).client

    client = create_client((), ("driver:age", "stats:trips", "stats:rating"), [("driver:1", [1, 2, 3], [], None)])
    with pytest.raises(InvalidInputError, match='"stats:trips", which the graph has, is missing'):
        client.embed(Nodes("driver:2", {"driver:age": 30}))

    client = create_client(
        ("item", "user"),
        ("item:p", "item:q", "user:age"),
        [("item:1", [1, 2, 0], [], None), ("user:1", [0, 0, 3], [], None)],
    )
    assert_same_vectors(
        client.embed(Nodes("user:2", {"user:age": 30})).vectors, client.embed(Nodes("user:2", [0, 0, 30])).vectors
    )
    for nodes in Nodes("item:2", {"user:age": 30}), Nodes("item:2", {"item:p": 1}), Nodes("x", {}):
        with pytest.raises(InvalidInputError, match="is missing"):
            client.embed(nodes)


def test_a_chunked_search_stays_with_its_model_across_a_promotion(server):
    ids = [f"n{index}" for index in range(30)]
    expected = server.client.search(ids).ids

    with create_client_that_promotes_midway(server) as client:
        assert client.search(ids).ids == expected


def test_a_token_is_sent_unencrypted_only_to_localhost_unless_insecure():
    for address in "localhost:1", "ipv4:127.0.0.1:1,127.0.0.2:1", "[::1]:1", "unix:/run/s":
        Client(address, token="t").close()
    # Nothing connects until a call is made, and none is.
    for address in "server.invalid:1", "ipv4:127.0.0.1:1,192.0.2.1:1", "127.0.0.1.invalid:1":
        with pytest.raises(InvalidInputError, match="in the clear"):
            Client(address, token="t")
        Client(address, token="t", insecure=True).close()
        Client(address, token="t", tls=True).close()


def test_the_client_leaves_a_server_that_hangs_or_is_not_serving(deploy, shared_redis, tmp_path, cleanup, monkeypatch):
    monkeypatch.setattr(channel, "_KEEPALIVE_MILLISECONDS", 1100)
    healthy_deployment, own_redis = deploy(shared_redis.url), cleanup.enter_context(Redis(tmp_path / "redis"))
    hung, _ = healthy_deployment.start()
    unhealthy = deploy(own_redis.url).start_in_process()
    with Client(
        f"ipv4:{healthy_deployment.start_in_process().address},{hung.address},{unhealthy.address}", retries=0
    ) as client:
        wait_until(lambda: len({client.embed("n1").graph_version for _ in range(6)}) == 2)
        hung.signal(signal.SIGSTOP)
        own_redis.client.flushall()
        wait_until(lambda: [client.embed("n1") for _ in range(12)], ignoring=[errors.SageServeError])
    with Client(unhealthy.address, retries=0) as client, pytest.raises(errors.GraphMissingError):
        client.embed("n1")


def test_max_connection_age_makes_a_client_follow_its_address_to_a_new_server(serve, rng, cleanup):
    first, second = (
        serve(create_random_graph(rng), create_random_model(seed=seed), max_connection_age_seconds=0.3)
        for seed in (0, 1)
    )
    address = cleanup.enter_context(Forwarder(int(first.address.rpartition(":")[2])))
    with Client(f"127.0.0.1:{address.port}") as client:
        assert client.embed("n1").model_id == first.model.id
        address.target = int(second.address.rpartition(":")[2])
        wait_until(lambda: client.embed("n1").model_id == second.model.id)


def create_client_that_promotes_midway(server):
    """Return a client that promotes another model after its first call."""

    class PromotedMidway(Client):
        def _call(self, call):
            response = super()._call(call)
            if len(server.models.list_versions()) == 1:
                server.models.promote(server.models.publish(create_random_model(seed=1)))
                wait_until(lambda: server.info().model.version == 2)
            return response

    return PromotedMidway(server.address, chunk_size=10)


def test_a_table_is_packed_into_the_same_messages_as_its_rows(rng):
    times = pd.to_datetime(rng.integers(10**9, size=12) * 10**6 + [0, 250_000] * 6, unit="us")
    frame = pd.DataFrame(
        {
            "number": [np.nan, -0.0, np.inf, *rng.random(9)],
            "whole": range(-2, 10),
            "large": [2**53, *range(11)],
            "nullable": pd.array([None, *range(11)], "Int64"),
            "flag": [True, False, None] * 4,
            "text": ["", None, "é", "x" * 200, "y" * 20_000, "\0"] * 2,
            "category": pd.Categorical(["a", "b", None] * 4),
            "mixed": [1, "a", 2.5, Decimal("1.50"), ["b", 2], date(2024, 1, 1)] * 2,
            "naive": [pd.NaT, *times[1:]],
            "aware": times.tz_localize("UTC").tz_convert("Asia/Kolkata"),
            "vector": list(rng.random((12, 3))),
        }
    )
    arrays = {"vector": rng.random((12, 2)), "at": times.to_numpy("datetime64[ns]"), "é" * 70: np.arange(12)}
    ids = ["", *(f"order:{row}" for row in range(11))]
    for nodes in (
        Nodes(ids, frame, times=frame.naive),
        Nodes(None, pa.table(frame.drop(columns="mixed")), times=[1, 2.5, "3", None] * 3),
        Nodes(range(12), arrays),
    ):
        packed = nodes.pack_raw_rows()
        expected = [CLIENT_MESSAGES.Node(**fields) for fields in nodes.encode_fields()]
        assert list(map(CLIENT_MESSAGES.Node.FromString, packed.messages)) == expected
        assert packed.ids == [node.id for node in expected]
    for nodes in Nodes("order:1", arrays), Nodes(ids[1:], frame), Nodes(ids, frame, [["a"]] * 12), Nodes(ids):
        assert nodes.pack_raw_rows() is None
    with pytest.raises(InvalidInputError, match="holds a dict"):
        Nodes(ids, {"a": [{}] * 12}).pack_raw_rows()
