"""Ranking a relation's targets, for users and items that the model never saw."""

import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError, ModelError
from sageserve_client import Link, Nodes
from sageserve_graph_store.schema import Schema
from sageserve_model_store.versions import ModelStore
from sageserve_search import vector_index
from sageserve_search.dirty_nodes import DirtyNodeTracker
from sageserve_search.filters import Selection
from sageserve_search.vector_index import VectorIndex
from tests.support.processes import wait_until
from tests.support.record_datasets import FAULTS, write_ratings
from tests.support.record_samples import create_random_edits


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = write_ratings(tmp_path_factory.mktemp("films"))
    api.train(directory, directory / "models", watcher=QUIET)
    return directory


@pytest.fixture
def client(directory, tmp_path):
    api.load(directory, tmp_path / "g.db", watcher=QUIET)
    with api.LocalClient(tmp_path / "g.db", directory / "models") as client:
        yield client


def create_user(*films):
    return Nodes("user:new", neighbors=[f"film:{film}" for film in films])


def list_genres(ids):
    return [int(node.removeprefix("film:")) % 4 for node in ids]


def test_a_new_user_gets_films_of_their_genre_by_the_score_of_score_links(client):
    matches = client.search(create_user(1, 5, 9, 21, 41), 10, exclude_neighbors=True, exclude="film:13")
    (ids,), (scores,) = matches.ids, matches.scores
    assert list_genres(ids) == [1] * 10 and not {"film:1", "film:5", "film:13"} & set(ids)
    everything = client.score_links(create_user(1, 5, 9, 21, 41), [f"film:{film}" for film in range(200)]).scores
    everything[[1, 5, 9, 21, 41, 13]] = -np.inf
    assert scores == pytest.approx(np.sort(everything)[::-1][:10], abs=1e-5)
    with pytest.raises(InvalidInputError, match='ranks only ids that start with "film:"'):
        client.search("user:1", kind="user")


def test_a_user_with_no_films_gets_popular_ones(client):
    matches = client.search("user:", 10).ids[0]
    degrees = [node.degree for node in client.get_nodes([f"film:{film}" for film in range(200)])]
    assert min(node.degree for node in client.get_nodes(matches)) > np.median(degrees)


def test_one_more_click_changes_the_next_answer_and_a_new_film_is_found_by_its_columns(client):
    client.update(create_user(2))
    first = client.search("user:new", 5, exclude_neighbors=True).ids[0]
    client.update(Nodes("film:1002", {"genre": "fun", "in_stock": False}), edges=[Link("user:new", first[0])])
    assert first[0] not in client.search("user:new", 5, exclude_neighbors=True).ids[0]
    client.update(remove_nodes="user:new")
    ranks = [client.search(create_user(*films), 201).ids[0].index("film:1002") for films in ((2, 6, 10), (1, 5, 9))]
    assert ranks[0] < 40 and ranks[1] >= 50  # a genre has 50 films


def test_filters_keep_to_categories_and_flags_and_follow_updates(client):
    assert set(client.search(create_user(0), 2, where={"in_stock": True}).ids[0]) == {"film:99", "film:199"}
    assert set(list_genres(client.search(create_user(0), 70, where={"Genre": ["love", "fun"]}).ids[0])) == {1, 2}
    client.update(Nodes(["film:1", "film:2"], {"genre": ["Mélo", "ME\u0301LO"]}))
    assert set(client.search(create_user(0), 5, where={"genre": "mélo"}).ids[0]) == {"film:1", "film:2"}
    assert set(list_genres(client.search(create_user(0), 50, where={"genre": "WAR"}).ids[0])) == {0}
    client.update(Nodes(["film:99", "film:4"], {"in_stock": [False, True]}))
    assert client.search(create_user(0), 5, where={"in_stock": True, "genre": ["war", "fear"]}).ids == [
        ["film:4", "film:199"]
    ]
    with pytest.raises(InvalidInputError, match=r'not a category or a flag \("genre", "in_stock"'):
        client.search(create_user(0), where={"price": 1})


def test_evaluate_sets_the_model_beside_the_baselines_and_says_when_one_wins(directory):
    result = api.evaluate(directory, directory / "models", watcher=QUIET).result
    assert list(result.ranking) == ["known_users", "new_users", "new_items"]
    new_users = {way: scores["ndcg@20"] for way, scores in result.ranking["new_users"].items()}
    assert new_users["model"] > 1.5 * new_users["popularity"]
    beaten = [group for group, ways in result.ranking.items() if max(ways, key=lambda w: ways[w]["ndcg@20"]) != "model"]
    assert len(beaten) == sum("beats the model" in remark for remark in result.remarks)


def test_with_times_the_next_links_are_ranked_and_a_version_is_searched_before_promotion(tmp_path):
    directory = write_ratings(tmp_path, timed=True)
    for fanouts in (50,), (10, 3):
        api.train(directory, tmp_path / "m", fanouts=fanouts, dim=32, learning_rate=0.01, epochs=4, watcher=QUIET)
        ways = api.evaluate(directory, tmp_path / "m", watcher=QUIET).result.ranking["known_users"]
        assert ways["model"]["recall@20"] > 1.3 * ways["popularity"]["recall@20"]
    api.load(directory, tmp_path / "g.db", watcher=QUIET)
    with api.LocalClient(tmp_path / "g.db", tmp_path / "m") as client:
        assert client.search("user:1", model_version=2).model_version == 2 > client.info().model_version


def train_and_search(name, directory, users, k):
    api.train(FAULTS / name, directory / "models", watcher=QUIET)
    api.load(FAULTS / name, directory / "graph.sqlite", watcher=QUIET)
    with api.LocalClient(directory / "graph.sqlite", directory / "models") as client:
        return client.search([f"user:{user}" for user in users], k, exclude_neighbors=True).ids


def test_an_item_that_evaluation_holds_out_is_recommended_like_any_other(tmp_path):
    users = pd.read_csv(FAULTS / "held-out-item/buys.csv").user_id.unique()
    counts = Counter(item for feed in train_and_search("held-out-item", tmp_path, users, 8) for item in feed)
    others = [counts[f"item:{number}"] for number in range(660, 679)]  # which are as likely to be bought
    assert counts["item:679"] > max(min(others), np.median(others) / 2) > 0


def test_the_published_model_knows_the_newest_links_and_evaluate_scores_one_that_does_not(tmp_path):
    feeds = train_and_search("recent-bestseller", tmp_path, range(0, 400, 20), 5)
    assert all("item:launch" in feed for feed in feeds)
    versions = ModelStore(tmp_path / "models")
    published, holdout = versions.load(1), versions.load_for_evaluation(1)
    assert holdout.spec.token_count == published.spec.token_count - 1  # it has no vector for the new item
    ModelStore(tmp_path / "holdout").publish(holdout)
    results = [
        api.evaluate(FAULTS / "recent-bestseller", tmp_path / name, watcher=QUIET) for name in ("models", "holdout")
    ]
    assert results[0].result.ranking == results[1].result.ranking
    shutil.rmtree(tmp_path / "models/1/holdout")
    with pytest.raises(ModelError, match="fitted on this split"):
        api.evaluate(FAULTS / "recent-bestseller", tmp_path / "models", watcher=QUIET)


def test_export_writes_each_users_top_k(directory, client, tmp_path):
    exported = api.export(tmp_path / "top.parquet", tmp_path / "g.db", directory / "models", top_k=3, watcher=QUIET)
    top = pd.read_parquet(tmp_path / "top.parquet")
    assert exported.nodes == 300 and len(top) == 900
    assert top[top.id == "user:7"].match.tolist() == client.search("user:7", 3, exclude_neighbors=True).ids[0]


def test_an_approximate_index_keeps_its_recall_by_dot_product_and_under_a_narrow_filter(rng, monkeypatch):
    monkeypatch.setattr(vector_index, "EXACT_UP_TO", 500)
    vectors = np.float32(rng.standard_normal((6000, 16)) * rng.lognormal(0, 0.5, (6000, 1)))
    ids = [b"%s:%d" % (b"rare" if number % 100 == 0 else b"usual", number) for number in range(6000)]
    index, queries = (
        VectorIndex(6000, 16, 10**9, by_dot=True, schema=Schema.create_dense(16)),
        np.float32(rng.standard_normal((1100, 16))),
    )
    index.train([vectors])
    index.put(ids, vectors)
    index.tune(queries[100:])
    for k, prefix, allowed in (10, b"", 1), (100, b"", 1), (1000, b"", 1), (20, b"rare", 100):
        best = np.argsort(-queries[:100] @ vectors[::allowed].T)[:, :k] * allowed
        matches = [set(index.find_nearest(query, k, Selection(prefix))[0]) for query in queries[:100]]
        assert set(map(len, matches)) == {k}
        assert np.mean([ids[number] in own for row, own in zip(best, matches) for number in row]) > 0.96


def test_upkeep_reaches_every_vector_that_a_change_moves_and_few_others(serve_records, rng):
    server = serve_records("memory").fill(rng)
    graph, store = server.graph, server.store
    for _ in range(15):
        ids, head = list(graph.values), store.ensure_applied()
        before = server.client.embed(ids).vectors
        server.update(**create_random_edits(rng, graph) | {"remove_nodes": []})
        moved = np.abs(server.client.embed(ids).vectors - before).max(axis=1) > 1e-5
        tracker, (entry,) = DirtyNodeTracker(), store.log_after(head.sequence)[1]
        tracker.record_change(entry.head, entry.change, False)
        assert {node.encode() for node in np.array(ids)[moved]} <= tracker.find_dirty_nodes(
            store, store.read_header(), 2, 3, 10**6
        )
    head, tracker = store.ensure_applied(), DirtyNodeTracker()
    server.update([("user:far", None, None, [("follows", "user:away", None, None)])])
    tracker.record_change(*store.log_after(head.sequence)[1][0][1:], False)
    assert tracker.find_dirty_nodes(store, store.read_header(), 2, 3, 10**6) == {b"user:far", b"user:away"}
    wait_until(lambda: server.client.search("user:far").index_lag_seconds == 0)
