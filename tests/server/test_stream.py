"""The Stream RPC, through the stubs and through both clients."""

import asyncio
import itertools
import queue
import threading

import grpc
import numpy as np
import pytest
from google.rpc import error_details_pb2, status_pb2

from sageserve import api
from sageserve.errors import InvalidInputError, NotFoundError, OverloadedError, PermissionDeniedError, UnavailableError
from sageserve.v1.embedding_pb2 import StreamRequest
from sageserve_client import AsyncClient, Client, Nodes, streamed
from sageserve_server.settings import AccessSettings
from tests.support.processes import wait_until
from tests.support.reference import assert_same_vectors
from tests.support.samples import WIDTH, create_random_features, create_random_graph, create_random_model

NAMES = tuple(f"f{column}" for column in range(WIDTH))


def stream_blocking(server, items):
    return list(server.client.stream(items))


def stream_with_asyncio(server, items):
    async def collect():
        async with AsyncClient(server.address) as client:
            return [result async for result in client.stream(items)]

    return asyncio.run(collect())


def stream_in_process(server, items):
    with api.LocalClient(server.store_settings, server.models.directory) as client:
        return list(client.stream(items))


@pytest.fixture
def server(serve, rng):
    return serve(create_random_graph(rng), create_random_model(labels=["a", "b"]), names=NAMES)


@pytest.mark.parametrize("run", [stream_blocking, stream_with_asyncio, stream_in_process])
def test_replies_come_in_order_and_reads_see_earlier_updates(server, rng, run):
    items, expected = [], []
    for number in range(300):  # far more than is in flight at once
        row = create_random_features(rng)
        server.graph.update([(f"x{number}", row, [], None)])
        items += [streamed.update(Nodes(f"x{number}", dict(zip(NAMES, row)))), streamed.embed(f"x{number}")]
        expected.append(server.graph.embed(server.model, [f"x{number}"])[0])
    items += [streamed.embed("nobody"), streamed.embed(Nodes("y", {"f0": 1})), streamed.predict(["x1", "x2"])]
    items += [streamed.update(remove_nodes="x0", erase=True), streamed.update(Nodes("x0", np.ones(WIDTH)))]
    results = run(server, items)
    assert {result.nodes_added for result in results[:600:2]} == {1}
    assert_same_vectors([result.vectors[0] for result in results[1:600:2]], expected)
    unknown, misnamed, predicted, erased, added_again = results[600:]
    assert (type(unknown), type(misnamed), predicted.node_ids) == (NotFoundError, InvalidInputError, ["x1", "x2"])
    assert (erased.nodes_removed, added_again.nodes_added) == (1, 1)


@pytest.mark.parametrize("explain", [False, True])
def test_a_read_sees_no_later_update(server, rng, explain):
    items, expected = [], []
    for _ in range(60):
        ids = [f"n{index}" for index in range(rng.choice([1, 40]))]  # a large read has a queue of its own
        expected.append(server.graph.embed(server.model, ids))
        row = create_random_features(rng)
        server.graph.update([("n0", row, [], None)])
        items += [streamed.embed(ids, explain=explain), streamed.update(Nodes("n0", row))]
    for result, vectors in zip(stream_blocking(server, items)[::2], expected):
        assert_same_vectors(result.vectors, vectors)


@pytest.mark.parametrize("run", [stream_blocking, stream_with_asyncio])
def test_an_exception_in_the_callers_iterator_propagates(server, run):
    with pytest.raises(ZeroDivisionError):
        run(server, (streamed.embed(f"n{1 // number}") for number in (1, 0)))


def test_an_error_is_a_google_status_and_does_not_end_the_stream(server):
    items = (
        StreamRequest(),
        StreamRequest(embed={"nodes": [{"id": "?"}]}),
        StreamRequest(embed={"nodes": [{"id": "n1"}]}),
    )
    empty, unknown, answered = server.stub.Stream(iter(items))
    status, info = status_pb2.Status.FromString(unknown.error.SerializeToString()), error_details_pb2.ErrorInfo()
    assert status.details[0].Unpack(info) and info.reason == "NODE_NOT_FOUND"
    assert (empty.error.code, answered.embed.embeddings[0].id) == (grpc.StatusCode.INVALID_ARGUMENT.value[0], "n1")


def test_tokens_hold_for_each_item(serve, rng):
    server = serve(create_random_graph(rng), create_random_model(), access=AccessSettings(read_token="r" * 16))
    with pytest.raises(grpc.RpcError) as raised:
        list(server.stub.Stream(iter([StreamRequest(embed={"nodes": [{"id": "n1"}]})])))
    assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with Client(server.address, token="r" * 16) as client:
        denied, answered = client.stream([streamed.update(remove_nodes="n1"), streamed.embed("n1")])
    assert isinstance(denied, PermissionDeniedError) and answered.node_ids == ["n1"]


def test_a_stream_of_large_items_gets_backpressure_and_is_not_rejected(server):
    results = list(server.client.stream(streamed.embed(["n1"] * 40) for _ in range(400)))
    assert [result.vectors.shape for result in results] == [(40, 8)] * 400


def test_a_stream_past_the_limit_is_refused_until_another_ends(serve, rng):
    server = serve(create_random_graph(rng), create_random_model(), max_streams=1)
    waiting = queue.SimpleQueue()
    waiting.put(streamed.embed("n1"))
    first = server.client.stream(iter(waiting.get, None))
    assert next(first).node_ids == ["n1"]
    with pytest.raises(OverloadedError, match="max_streams"):
        stream_blocking(server, [streamed.update(remove_nodes="n2")])
    waiting.put(None)
    assert not list(first)
    (second,) = wait_until(lambda: stream_blocking(server, [streamed.embed("n2")]), ignoring=[OverloadedError])
    assert second.node_ids == ["n2"]


def test_an_idle_stream_ends_at_shutdown(serve, rng):
    server = serve(create_random_graph(rng), create_random_model(), drain_seconds=600)
    waiting = queue.SimpleQueue()
    waiting.put(streamed.embed("n1"))
    with Client(server.address) as client:
        results = client.stream(iter(waiting.get, None))
        assert next(results).node_ids == ["n1"]
        (stopping := threading.Thread(target=server.__exit__)).start()
        with pytest.raises(UnavailableError, match="stopping"):
            next(results)
    waiting.put(None)
    stopping.join()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_slow_caller_gets_the_reply_to_every_update_that_a_stopping_server_did(serve, rng, asynchronous):
    server = serve(create_random_graph(rng), create_random_model())
    before, results = server.client.info().node_count, []
    items = (streamed.update(Nodes(f"x{number}", np.ones(WIDTH))) for number in itertools.count())
    stopping = threading.Thread(target=server.__exit__)

    async def take_slowly():
        async with AsyncClient(server.address) as client:
            async for result in client.stream(items):
                results.append(result)
                if len(results) == 20:
                    stopping.start()
                    await asyncio.to_thread(stopping.join, 2)

    with Client(server.address) as client, pytest.raises(UnavailableError):
        if asynchronous:
            asyncio.run(take_slowly())
        for result in client.stream(items):
            results.append(result)
            if len(results) == 20:
                stopping.start()
                stopping.join(2)
    stopping.join()
    assert server.mirror.store.ensure_applied().node_count == before + len(results)
