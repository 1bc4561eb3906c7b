"""A recommender's second stage: repeats, trends, friends and new items, from training to a live answer."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError, ModelError
from sageserve_client import Link, Nodes
from sageserve_graph_store.timestamps import SECOND
from sageserve_model_store.versions import ModelStore
from sageserve_search import popularity
from sageserve_search.filters import Mask
from sageserve_training.ranking.baselines import fit_ease
from sageserve_training.ranking.catalog import Catalog
from sageserve_training.ranking.interactions import Interactions
from sageserve_training.training_graph import TrainingGraph
from tests.support.fault_runs import run_with_faults
from tests.support.record_datasets import FAULTS, read_tables, write_tables

SHOP = """
[nodes.item]
file = "items.csv"

[edges.bought]
file = "purchases.csv"
source = "user"
target = "item"

[tasks.next]
recommend = "bought"
"""
START, DAYS, USERS, ITEMS = datetime(2024, 1, 1, tzinfo=UTC), 100, 240, 160
END = START + timedelta(DAYS)


def write_shop(directory):
    """A purchase is one of the user's four favourites, or the item that is in fashion for a few days."""
    rng = np.random.default_rng(0)
    favourites = rng.integers(ITEMS // 4, size=(USERS, 4)) * 4 + np.arange(USERS)[:, None] % 4
    users, days = rng.integers(USERS, size=7000), rng.uniform(0, DAYS, 7000)
    fashions = rng.permutation(ITEMS)[(days + rng.uniform(0, 12, len(days))).astype(int) // 3]
    items = np.where(rng.random(len(days)) < 0.5, favourites[users, rng.integers(4, size=len(days))], fashions)
    return write_tables(
        directory,
        SHOP,
        items={"id": range(ITEMS), "aisle": [f"aisle{item % 4}" for item in range(ITEMS)]},
        purchases={"user_id": users, "item_id": items, "time": START + pd.to_timedelta(days, "D").round("s")},
    )


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    directory = write_shop(tmp_path_factory.mktemp("shop"))
    api.train(directory, directory / "models", dim=32, watcher=QUIET)
    return directory


@pytest.fixture
def client(shop, tmp_path):
    api.load(shop, tmp_path / "g.db", watcher=QUIET)
    with api.LocalClient(tmp_path / "g.db", shop / "models") as client:
        yield client


def get_rank(client, user, item):
    return client.search(user, ITEMS + 1).ids[0].index(item)


def test_the_trees_are_kept_where_they_win_and_evaluate_counts_repeats(shop):
    report = ModelStore(shop / "models").load().provenance["ranker"]
    assert report["kept"] and report["tree_ndcg"] > report["dot_ndcg"]
    result = api.evaluate(shop, shop / "models", watcher=QUIET).result
    ndcg = {name: scores["ndcg@20"] for name, scores in result.ranking["known_users"].items()}
    assert list(ndcg) == ["model", "popularity", "recent_popularity", "own_history", "item_knn", "ease"]
    assert max(ndcg, key=ndcg.get) == "model" and ndcg["recent_popularity"] > 1.5 * ndcg["popularity"]
    assert ndcg["own_history"] > 0.3 and any("a repeat is a hit" in remark for remark in result.remarks)


def test_search_score_links_and_export_give_the_scores_that_training_computes(shop, client, tmp_path):
    model, data = ModelStore(shop / "models").load(), read_tables(shop)
    interactions = Interactions(TrainingGraph(data), "bought")
    holdout = interactions.hold_out_period(time := int(END.timestamp()) * SECOND, time)
    nodes = np.array([data.ids.index(b"user:%d" % number) for number in range(6)])
    catalog = Catalog(model, interactions, holdout, interactions.items)
    api.export(tmp_path / "top.parquet", tmp_path / "g.db", shop / "models", top_k=5, as_of=END, watcher=QUIET)
    exported = pd.read_parquet(tmp_path / "top.parquet")
    for node, (user, items) in zip(nodes, catalog.iter_candidates(holdout, nodes, np.ones(ITEMS, np.bool_))):
        name, ids = data.ids[node].decode(), [data.ids[item].decode() for item in items.keys]
        scores = client.score_links(name, ids, as_of=END).scores
        assert scores == pytest.approx(catalog.ranker.compute_scores(user, items), abs=1e-4)
        assert client.score_links(ids, [name] * len(ids), as_of=END).scores == pytest.approx(scores, abs=1e-5)
        assert client.search(name, 10, as_of=END).scores[0] == pytest.approx(np.sort(scores)[::-1][:10], abs=1e-5)
        others, top = client.search(name, 5, exclude_neighbors=True, as_of=END), exported[exported.id == name]
        assert top.match.tolist() == others.ids[0] and top.score.tolist() == pytest.approx(others.scores[0], abs=1e-5)


def test_a_past_time_sees_the_fashion_of_that_time(shop, client):
    purchases = pd.read_csv(shop / "purchases.csv", parse_dates=["time"])
    for day in 30, 70, DAYS:
        time = START + timedelta(day)
        recent = purchases[purchases.time.between(time - timedelta(5), time)].item_id.value_counts()
        ids = [f"item:{item}" for item in range(ITEMS)]
        assert client.score_links("user:", ids, as_of=time).scores.argmax() in recent.index[:4]
    assert int(client.search("user:", 1).ids[0][0].removeprefix("item:")) in recent.index[:4]


def test_a_purchase_changes_the_next_answer_as_if_it_were_stored(client):
    item = client.search("user:1", ITEMS, exclude_neighbors=True).ids[0][60]
    ranks = [get_rank(client, "user:1", item)]
    for _ in range(2):
        purchase = Nodes("user:1", neighbors=[item], neighbor_times=[END])
        expected = client.embed(purchase).vectors
        client.update(purchase)
        assert client.embed("user:1").vectors == pytest.approx(expected, abs=1e-5)
        ranks.append(get_rank(client, "user:1", item))
    assert ranks[0] > ranks[1] >= ranks[2] and ranks[2] < 15


def test_an_item_that_starts_to_sell_rises_with_no_retraining(client):
    client.update(Nodes("item:launch", {"aisle": "aisle0"}))
    assert "item:launch" not in client.search("user:1", 10).ids[0] + client.search("user:", 10).ids[0]
    client.update(edges=[Link(f"user:{user}", "item:launch", time=END) for user in range(100, 180)])
    assert "item:launch" in client.search("user:1", 10).ids[0]
    assert client.search("user:", 1).ids == [["item:launch"]]
    assert "item:launch" not in client.search("user:", 10, where={"aisle": "aisle1"}).ids[0]


def test_reserved_matches_go_to_the_new_items_whose_columns_suit_the_user(client):
    new_ids = [f"item:new{number}" for number in range(8)]
    user = Nodes("user:new", neighbors=["item:1", "item:5", "item:9", "item:13"])
    plain = client.search(user, 6, new_items=2).ids[0]  # there are none yet
    assert plain == client.search(user, 6).ids[0]
    client.update(Nodes(new_ids, {"aisle": [f"aisle{number % 4}" for number in range(8)]}))
    feed = client.search(user, 6, new_items=2)
    assert set(feed.ids[0]) == {*plain[:4], "item:new1", "item:new5"} and (np.diff(feed.scores[0]) <= 0).all()
    assert set(client.search(user, 2, new_items=2, where={"aisle": "aisle2"}).ids[0]) == {"item:new2", "item:new6"}
    client.update(edges=[Link(f"user:{number}", "item:new1", time=START) for number in range(10)])
    assert "item:new1" not in client.search(user, 2, new_items=2).ids[0]
    with pytest.raises(InvalidInputError, match="`new_items` is 3; expected 0 to k"):
        client.search(user, 2, new_items=3)


def test_a_model_that_reads_counts_is_refused_by_a_graph_without_them(shop, tmp_path):
    (tmp_path / "graph.toml").write_text(SHOP.partition("[tasks")[0].replace('file = "', f'file = "{shop}/'))
    api.load(tmp_path, tmp_path / "g.db", watcher=QUIET)
    with pytest.raises(ModelError, match="keeps only the latest occurrence"):
        api.export(tmp_path / "out.parquet", tmp_path / "g.db", shop / "models", watcher=QUIET)


def test_counts_and_ranker_scores_survive_redelivery_removals_and_kills(shop, tmp_path, cleanup, rng):
    users, items = [f"user:{number}" for number in range(6)], [f"item:{number}" for number in range(ITEMS)]

    def choose_time():
        return END + timedelta(int(rng.integers(-20, 5)))

    def create_update():
        pairs = list(zip(rng.choice(users, 3).tolist(), rng.choice(items[:30], 3).tolist()))
        if rng.random() < 0.15:
            return {"remove_edges": pairs}
        return {"edges": [Link(*pair, time=choose_time()) for pair in pairs]}

    def assert_same_answers(client, reference):
        for user in *users, Nodes("user:new", neighbors=items[:4]):
            for as_of in None, choose_time():
                actual, expected = (each.score_links(user, items, as_of=as_of) for each in (client, reference))
                assert actual.scores == pytest.approx(expected.scores, abs=1e-4)
                feed = client.search(user, 10, as_of=as_of)
                feed_indices = list(map(items.index, feed.ids[0]))
                assert feed.scores[0] == pytest.approx(expected.scores[feed_indices], abs=1e-4)

    run_with_faults(tmp_path, cleanup, rng, shop, shop / "models", create_update, assert_same_answers)


def serve_fault(name, directory):
    api.train(FAULTS / name, directory / "models", watcher=QUIET)
    api.load(FAULTS / name, directory / "g.db", watcher=QUIET)
    return api.LocalClient(directory / "g.db", directory / "models")


def list_groups(ids):
    return [int(item.removeprefix("item:")) // 25 for item in ids]


def test_repeat_purchases_are_ranked_as_well_as_by_their_counts(tmp_path):
    buys, holdout = (pd.read_csv(FAULTS / f"repeat-purchases/{name}.csv") for name in ("buys", "holdout"))
    relevant = holdout.groupby("user_id").item_id.agg(set)
    discounts = 1 / np.log2(np.arange(2, 22))

    def compute_ndcg(feeds):
        gains = [sum(d for d, item in zip(discounts, feed) if item in own) for feed, own in zip(feeds, relevant)]
        return np.mean(gains / discounts.cumsum()[relevant.map(len).to_numpy() - 1])

    with serve_fault("repeat-purchases", tmp_path) as client:
        feeds = client.search([f"user:{user}" for user in relevant.index], 20).ids
    feeds = [[int(item.removeprefix("item:")) for item in feed] for feed in feeds]
    by_count = [buys[buys.user_id == user].item_id.value_counts().index for user in relevant.index]
    # Each user has five equally likely favourites. Their order alone gives NDCG a standard deviation of 0.006.
    assert [set(feed[:5]) for feed in feeds] == [set(items[:5]) for items in by_count]
    assert compute_ndcg(feeds) > compute_ndcg(by_count) - 0.025 > 0.7


def test_a_new_users_weights_decide_the_ranking(tmp_path):
    items = [f"item:{number}" for number in (0, 1, 2, 25, 26, 27)]
    with serve_fault("weights-at-serving", tmp_path) as client:
        for weights, group in ([5, 5, 5, 1, 1, 1], 0), ([1, 1, 1, 5, 5, 5], 1):
            feed = client.search(Nodes("user:new", neighbors=items, weights=weights), 10, exclude_neighbors=True)
            # The user has items of both groups, so the lighter one's most popular may also appear.
            groups = list_groups(feed.ids[0])
            assert groups[:3] == [group] * 3 and groups.count(group) >= 7


def test_highly_rated_items_outrank_those_that_are_as_often_rated_low(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (user, group * 25 + item, rating)
        for user in range(300)
        for group, rating in zip(rng.permutation(4), (5, 1))
        for item in rng.choice(25, 6, replace=False)
    ]
    layout = SHOP.partition('"items.csv"')[2]
    write_tables(tmp_path, layout, purchases=pd.DataFrame(rows, columns=["user_id", "item_id", "weight"]))
    api.train(tmp_path, tmp_path / "models", dim=32, watcher=QUIET)
    api.load(tmp_path, tmp_path / "g.db", watcher=QUIET)
    with api.LocalClient(tmp_path / "g.db", tmp_path / "models") as client:
        feeds = client.search([f"user:{user}" for user in range(300)], 10, exclude_neighbors=True).ids
    favourite_groups = np.array([item // 25 for _, item, _ in rows[::12]])
    assert np.mean(np.array(list(map(list_groups, feeds))) == favourite_groups[:, None]) > 0.95


def test_a_new_user_with_only_friends_gets_their_items(tmp_path):
    with serve_fault("friends-only-user", tmp_path) as client:
        user = Nodes("user:new", neighbors=["user:0", "user:4", "user:8", "user:12"])
        feed = client.search(user, 20)
        assert list_groups(feed.ids[0]).count(0) >= 18
        assert client.score_links(user, feed.ids[0]).scores == pytest.approx(feed.scores[0], abs=1e-5)


def test_heavy_tailed_weights_rank_as_well_as_none(tmp_path):
    rng = np.random.default_rng(0)
    users = np.arange(600).repeat(12)
    items = (rng.random(len(users)) ** 2 * 30).astype(int) * 10 + (users + (rng.random(len(users)) < 0.3)) % 10
    plays = pd.DataFrame({"user_id": users, "item_id": items, "plays": np.ceil(rng.lognormal(5, 2, len(users)))})
    ndcg = []
    for name, setting in ("plain", ""), ("weighted", 'weight = "plays"\n'):
        layout = SHOP.partition('"items.csv"')[2].replace("\n[tasks", f"{setting}[tasks")
        directory = write_tables(tmp_path / name, layout, purchases=plays.drop_duplicates(["user_id", "item_id"]))
        api.train(directory, directory / "models", dim=32, watcher=QUIET)
        ranking = api.evaluate(directory, directory / "models", watcher=QUIET).result.ranking
        ndcg.append(np.mean([ranking[group]["model"]["ndcg@20"] for group in ("known_users", "new_users")]))
    assert ndcg[1] > 0.95 * ndcg[0]


@pytest.mark.parametrize("shape", [(30, 12), (12, 30)])
def test_ease_matches_its_closed_form(rng, shape):
    interactions = np.float32(rng.random(shape) < 0.4)
    interactions[0] = interactions[:, 0] = 0
    inverse = np.linalg.inv(np.float64(interactions.T @ interactions) + 300 * np.eye(shape[1]))
    expected = interactions @ (np.eye(shape[1]) - inverse / np.diag(inverse))
    scores = fit_ease(scipy.sparse.csr_array(interactions))(np.arange(shape[0]))
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_the_popularity_index_agrees_with_a_full_sort(rng, monkeypatch):
    monkeypatch.setattr(popularity, "_TOP_SLOT_COUNT", 8)
    index, keys = popularity.PopularityIndex(), np.full(60, -np.inf)
    for _ in range(300):
        slots = rng.choice(60, rng.integers(1, 6), replace=False)
        keys[slots] = np.where(rng.random(len(slots)) < 0.2, -np.inf, rng.random(len(slots)))
        index.set_keys(slots, keys[slots])
        allowed = rng.random(60) < rng.choice([0.2, 1])
        expected = [slot for slot in np.argsort(-keys) if allowed[slot] and keys[slot] > -np.inf][:5]
        assert index.find_top_slots(5, None if allowed.all() else Mask(allowed)).tolist() == expected
