"""Small batches on the event loop: they are confirmed by the store, and never block."""

import threading

import grpc
import numba
import numpy as np
import pytest

from sageserve_client import Client, Nodes
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import END_OF_TIME
from sageserve_kernels.blocking_hook import WouldBlock, call_without_blocking
from sageserve_kernels.fair_lock import FairLock
from sageserve_search.filters import FilterAttributes, Selection
from sageserve_server.batching import BatchQueue
from tests.support.processes import is_healthy, wait_until
from tests.support.reference import assert_same_vectors
from tests.support.samples import create_random_graph, create_random_model, create_random_update, to_bare_nodes


@pytest.fixture
def batch_threads(monkeypatch):
    """The name of the thread that ran each batch. Those of the small queue's workers are `small`."""
    names, run_batch = [], BatchQueue.run_batch

    def record_thread(queue, batch):
        names.append(threading.current_thread().name)
        return run_batch(queue, batch)

    monkeypatch.setattr(BatchQueue, "run_batch", record_thread)
    return names


def wait_until_inline(server, batch_threads):
    def is_answered_inline():
        batch_threads.clear()
        server.embed(to_bare_nodes(server.graph.features)[:8])
        return "small" not in batch_threads

    wait_until(is_answered_inline)


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_a_reply_that_was_computed_before_another_writers_update_is_not_sent(serve, rng, batch_threads, kind):
    server = serve(create_random_graph(rng, 30, 90), create_random_model(), kind)
    recomputed_count = 0
    for _ in range(12):
        wait_until_inline(server, batch_threads)
        version = server.mirror.update(**create_random_update(rng, server.graph)).version
        ids = list(server.graph.features)[:8]
        batch_threads.clear()
        response = server.embed_response(to_bare_nodes(ids))
        assert response.graph_version == version
        assert_same_vectors([each.values for each in response.embeddings], server.graph.embed(server.model, ids))
        recomputed_count += len(batch_threads) == 2
    assert recomputed_count


def test_a_search_is_answered_inline_and_finds_a_node_that_another_writer_has_just_added(serve, rng, batch_threads):
    server = serve(create_random_graph(rng, 30, 90), create_random_model())
    features = rng.standard_normal((5, server.model.spec.feature_width), np.float32)
    with Client(server.address) as client:

        def is_answered_inline():
            batch_threads.clear()
            client.search(Nodes("query", features[0]), 1)
            return "search" not in batch_threads

        for index, row in enumerate(features):
            wait_until(is_answered_inline)
            server.mirror.update(nodes=[(f"added{index}", row, [], None)])
            assert client.search(Nodes("query", row), 1).ids == [[f"added{index}"]]


def test_a_stalled_store_fails_a_call_by_its_deadline_and_blocks_no_health_check(
    serve, rng, batch_threads, shared_redis
):
    server = serve(create_random_graph(rng, 30, 90), create_random_model())
    wait_until_inline(server, batch_threads)
    shared_redis.client.execute_command("CLIENT", "PAUSE", 1500)
    with pytest.raises(grpc.RpcError) as caught:
        server.embed(to_bare_nodes(server.graph.features)[:1], timeout=0.8)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert is_healthy(server.address)
    wait_until_inline(server, batch_threads)


def test_a_filter_mask_is_not_built_on_the_event_loop():
    attributes, built = FilterAttributes(Schema.create_dense(1)), []
    attributes._get_selection_mask = lambda *arguments: built.append(arguments)
    assert call_without_blocking(lambda each: attributes.get_mask(each, END_OF_TIME, []), Selection()) is None
    with pytest.raises(WouldBlock):
        call_without_blocking(lambda each: attributes.get_mask(each, END_OF_TIME, []), Selection(b"item:"))
    assert not built


def test_waiting_for_a_lock_or_for_the_compiler_is_refused():
    lock, add_one = FairLock(), numba.njit(lambda value: value + 1)
    with lock, pytest.raises(WouldBlock):
        call_without_blocking(FairLock.__enter__, lock)
    with pytest.raises(WouldBlock):
        call_without_blocking(add_one, 1)
    assert add_one(1) == call_without_blocking(add_one, 1) == 2
