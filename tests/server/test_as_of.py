"""Answers as of a time, through a real server, both clients and the commands."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve.v1.embedding_pb2 import EmbedRequest, Node
from sageserve_client import AsyncClient, Client, Link, Nodes, streamed
from sageserve_graph_store.timestamps import SECOND
from sageserve_search.vector_index import VectorIndex
from tests.support.commands import run, run_json, run_lines
from tests.support.processes import wait_until
from tests.support.record_samples import SCHEMA, create_record_model
from tests.support.reference import assert_same_vectors
from tests.support.samples import create_random_graph, create_random_model

ITEMS, USERS = [f"item:{number}" for number in range(12)], [f"user:{number}" for number in range(5)]


def add_events(client, steps):
    """Add one order and one view at each step. No pair is viewed twice in 60 steps."""
    steps = list(steps)
    rows = {"at": steps, "Amount": np.sin(steps), "buyer": [n % 5 for n in steps], "item": [n * 7 % 12 for n in steps]}
    views = [Link(USERS[step % 5], ITEMS[step % 12], None, "views", step) for step in steps]
    client.update(Nodes([f"order:{step}" for step in steps], rows), edges=views)


@pytest.fixture
def start_server(serve_records):
    def start(last_step, kind="memory", **spec):
        server = serve_records(kind, model=create_record_model(**spec))
        server.client.update(Nodes(ITEMS, {"price": np.cos(range(12))}))
        add_events(server.client, range(1, last_step + 1))
        return server

    return start


def test_every_read_as_of_a_time_equals_that_of_a_graph_that_ends_before_it(start_server):
    past, present = (start_server(last_step).client for last_step in (19, 40))
    ids = [*USERS, *ITEMS, "order:7"]
    expected, as_of = past.embed(ids), present.embed(ids, as_of=20)
    assert (set(expected.as_of), as_of.as_of) == ({"19.000001"}, ["20"] * len(ids))
    assert_same_vectors(as_of.vectors, expected.vectors)
    assert not np.allclose(present.embed(ids).vectors, expected.vectors, atol=1e-3)

    predicted = present.predict(ids, as_of="20")
    assert_same_vectors(predicted.probabilities, past.predict(ids).probabilities)
    assert set(predicted.to_frame().as_of) == {"20"}
    scored = present.score_links("user:1", ITEMS, as_of=20.0)
    np.testing.assert_allclose(scored.scores, past.score_links("user:1", ITEMS).scores, atol=1e-5)
    assert scored.as_of == ["20"] * len(ITEMS)
    for options in {}, {"kind": "order"}, {"kind": "item", "exclude_neighbors": True}:
        matches, expected = present.search("user:1", 60, as_of=20, **options), past.search("user:1", 60, **options)
        assert matches.as_of == ["20"] and matches.ids[0] and set(matches.ids[0]) == set(expected.ids[0])
        np.testing.assert_allclose(matches.scores[0], expected.scores[0], atol=1e-5)


def test_replies_give_each_nodes_time_and_the_shared_one(start_server):
    server = start_server(20, event_kinds=("order",))

    def embed(*ids):
        response = server.stub.Embed(EmbedRequest(nodes=[Node(id=node) for node in ids], skip_unknown_nodes=True))
        return response.as_of, response.is_as_of_clock, [row.as_of for row in response.embeddings]

    assert embed("order:3", "user:1", "order:none") == ("", False, ["3", "20.000001", ""])
    assert embed("order:none", "order:3") == ("3", False, ["", "3"])
    assert embed("item:1", "user:1") == ("20.000001", True, ["20.000001"] * 2)
    assert server.client.predict(["order:none", "order:3"], skip_unknown_nodes=True).as_of == ["", "3"]
    assert server.client.score_links("order:3", "user:1").as_of == []
    matches = server.client.search("order:3", 10, kind="order")
    assert (matches.as_of, sorted(matches.ids[0])) == (["3"], ["order:1", "order:2"])
    assert server.client.info().event_kinds == ["order"]


def test_concurrent_calls_and_stream_items_keep_their_own_times(start_server):
    client, times = start_server(30).client, [None, 5, 10, 25] * 10
    expected = {time: client.embed("user:1", as_of=time) for time in times}
    with ThreadPoolExecutor(16) as pool:
        concurrent = list(pool.map(lambda time: client.embed("user:1", as_of=time), times))
    for results in concurrent, list(client.stream(streamed.embed("user:1", as_of=time) for time in times)):
        for time, result in zip(times, results, strict=True):
            assert result.as_of == expected[time].as_of
            assert_same_vectors(result.vectors, expected[time].vectors)


def test_a_split_read_uses_one_time_while_the_clock_moves(start_server, cleanup, monkeypatch):
    server = start_server(20, event_kinds=("order",))
    client = cleanup.enter_context(Client(server.address, chunk_size=2))
    expected, steps, call_pipelined = server.client.embed(USERS), iter(range(21, 30)), client._call_pipelined

    def update_and_call(pipelined):
        add_events(server.client, [next(steps)])
        return call_pipelined(pipelined)

    monkeypatch.setattr(client, "_call_pipelined", update_and_call)
    result = client.embed(USERS)
    assert result.as_of == ["20.000001"] * 5
    assert_same_vectors(result.vectors, expected.vectors)
    assert client.predict([*USERS, "order:3"], as_of=9).as_of == ["9"] * 6
    assert client.embed([*USERS[:2], "order:3"]).as_of == ["22.000001", "22.000001", "3"]


def test_dates_may_be_datetimes_numbers_or_text_in_every_client(serve_records):
    server = serve_records("sqlite", schema=replace(SCHEMA, counted_time=False))
    server.client.update(Nodes("order:1", {"at": "2024-05-01", "buyer": "ann"}))
    aware = datetime(2024, 6, 1, 2, tzinfo=timezone(timedelta(hours=2)))

    async def embed_async():
        async with AsyncClient(server.address) as client:
            return await client.embed("user:ann", as_of=aware)

    values = aware, aware.timestamp(), "2024-06-01", np.datetime64("2024-06-01T00", "ns"), pd.Timestamp("2024-06-01")
    results = [server.client.embed("user:ann", as_of=value) for value in values]
    with api.LocalClient(server.store_settings, server.models) as local:
        results += [local.embed("user:ann", as_of=aware), asyncio.run(embed_async())]
    assert {time for result in results for time in result.as_of} == {"2024-06-01T00:00:00Z"}
    for value in "yesterday", 7, pd.NaT:
        with pytest.raises(InvalidInputError, match="`as_of`"):
            server.client.predict("user:ann", as_of=value)


def test_a_graph_with_no_times_gives_none_and_refuses_one(serve, rng, tmp_path):
    server = serve(create_random_graph(rng), create_random_model(), "sqlite")
    result = server.client.embed("n1")
    assert result.as_of == [] and list(result.to_columns()) == ["id", "embedding"]
    with pytest.raises(InvalidInputError, match="`as_of` needs a graph with times"):
        server.client.embed("n1", as_of=5)
    with pytest.raises(InvalidInputError, match="`as_of` needs a graph with times"):
        api.export(tmp_path / "out.parquet", server.store_settings, server.models.directory, as_of=5)


def record_indexed_vectors(monkeypatch):
    indexed, put = {}, VectorIndex.put

    def record_and_put(index, ids, vectors, *arguments):
        indexed.update(zip(map(bytes.decode, ids), vectors))
        put(index, ids, vectors, *arguments)

    monkeypatch.setattr(VectorIndex, "put", record_and_put)
    return indexed


@pytest.mark.parametrize("cause", ["stored_future_rows", "new_future_rows", "keep"])
def test_the_index_follows_vectors_that_only_the_clock_changes(start_server, monkeypatch, cause):
    monkeypatch.setattr("sageserve_search.live_index._FULL_SWEEP_NODE_SHARE", 10)
    indexed = record_indexed_vectors(monkeypatch)
    client = start_server(20, keep=100 * SECOND * (cause == "keep")).client

    def wait_for_index():
        wait_until(lambda: client.search("user:1").index_lag_seconds == 0)
        return client.embed(ITEMS).vectors

    if cause == "new_future_rows":
        wait_for_index()
    if cause != "keep":
        add_events(client, [150])
    before = wait_for_index()
    assert "order:150" not in client.search("user:0", 100).ids[0]
    for step in 110, 160:
        client.update(Nodes(f"order:unlinked-{step}", {"at": step, "Amount": 1}))
    after = wait_for_index()
    assert not np.allclose(before, after, atol=1e-3)
    assert_same_vectors(np.array([indexed[item] for item in ITEMS]), after)
    assert cause == "keep" or "order:150" in client.search("user:0", 100).ids[0]


def test_the_commands_take_and_give_the_time(start_server, tmp_path):
    past, server = start_server(19), start_server(40, "sqlite")
    for words in ["embed"], ["predict"], ["search"], ["score-links", "--targets", "item:1"]:
        words = [*words, "user:1", "--server", server.address]
        assert run_lines(*words, "--as-of", 20)[0]["as_of"] == "20"
        assert ('"as_of": "40.000001"' if words[0] == "embed" else "as of 40.000001") in run(*words)

    store = "--store", server.store_settings.url, "--graph", server.store_settings.graph, "--models", server.models
    out = tmp_path / "vectors.parquet"
    assert run_json("export", out, *store, "--as-of", 20)["as_of"] == "20"
    vectors = pd.read_parquet(out)
    assert set(vectors.id) == {*USERS, *ITEMS, *(f"order:{step}" for step in range(1, 20))}
    assert_same_vectors(np.stack(vectors.embedding), past.client.embed(vectors.id).vectors)

    run("export", out := tmp_path / "top.parquet", *store, "--top-k", 30, "--as-of", 20)
    top, expected = pd.read_parquet(out), past.client.search(USERS, 30, exclude_neighbors=True)
    assert set(top.id) == set(vectors.id)
    assert [set(top[top.id == user].match) for user in USERS] == list(map(set, expected.ids))
