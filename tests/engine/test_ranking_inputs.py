"""Weighted means, and the links that a ranker reads, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from sageserve_engine import model_cache
from sageserve_engine.engine import create_engine
from sageserve_model_store.ranking import activity
from sageserve_model_store.ranking.spec import RankerSpec
from tests.engine.test_as_of import ITEM, TIMED_ITEMS, USER, create_request, create_row
from tests.engine.test_engine_reference import Meddling
from tests.support.record_reference import SECOND, View
from tests.support.record_samples import SCHEMA, create_random_edits, create_record_model
from tests.support.reference import assert_same_vectors
from tests.support.samples import choose_some

HALF_LIFE = 2.0 * SECOND


@pytest.fixture(autouse=True)
def shorten_samples(monkeypatch):
    """So that samples are full, and pages are needed."""
    monkeypatch.setattr(model_cache, "SPARE_TIMED_MEMBERS", 1)
    monkeypatch.setattr(model_cache, "MAX_USER_LINKS", 6)
    monkeypatch.setattr(activity, "MAX_USER_LINKS", 6)
    monkeypatch.setattr(activity, "MAX_ITEM_LINKS", 5)


def set_repeats(schema):
    relations = (replace(each, repeats="sum") if each.name in ("likes", "views") else each for each in schema.relations)
    return replace(schema, relations=tuple(relations))


def create_recommender(schema, relation, **options):
    model = create_record_model(schema, classifier=None, recommends=relation, **options)
    kinds = list(model.spec.kinds)
    user_side, item_side = ([side.name for side in kinds[kind].sides].index(relation) for kind in (USER, ITEM))
    sides = (replace(side, weight_exponent=0.7) if side.name == relation else side for side in kinds[USER].sides)
    kinds[USER] = replace(kinds[USER], sides=tuple(sides))
    ranker = RankerSpec(USER, user_side, ITEM, item_side, HALF_LIFE * (relation == "views"))
    return replace(model, spec=replace(model.spec, kinds=tuple(kinds), ranker=ranker))


def create_ranked_request(nodes, as_of, **options):
    return replace(create_request(nodes, as_of, **options), predicts=False, ranked_nodes=99, user_nodes=99)


def compute_expected_activity(sample, weights, fanout, is_timed):
    expected = np.full(9, np.nan)
    expected[activity.LINK_COUNT] = len(sample)
    if sample and weights:
        expected[[activity.MEAN_WEIGHT, activity.MAX_WEIGHT]] = np.mean(weights), max(weights)
    if not is_timed and len(sample) == fanout:
        expected[activity.LINK_COUNT] = max(fanout, fanout / (1 - np.exp(-sample[-1][1])) - 1)
    if is_timed and sample:
        times = np.array([time for _, time in sample])
        expected[activity.NEWEST_TIME : activity.MEAN_WEIGHT] = max(times), min(times), 1 + np.sum(np.diff(times) != 0)
        expected[activity.SHORT_COUNT :] = [np.sum(2 ** ((times - max(times)) / HALF_LIFE / n)) for n in (1, 4, 16)]
    return expected


def assert_right_inputs(answer, graph, model, nodes, as_of):
    as_of, relation, is_timed = as_of and as_of * SECOND, model.spec.recommends, bool(model.spec.ranker.half_life)
    for index, node in enumerate(nodes):
        if answer.unknown_nodes[index]:
            continue
        inserted = graph if node[1:] == (None, None, []) else graph.copy().update([node], as_of=as_of)
        name, kind = node[0], graph.get_kind(node[0]).name
        assert_same_vectors(answer.vectors[index : index + 1], inserted.embed(model, [name], as_of))
        assert (index in answer.links) == (kind == "user")
        view = View(name if name in inserted.times else None, inserted.get_time(model, name, as_of), 0)
        for role, role_kind, fanout in (activity.AS_USER, "user", 6), (activity.AS_ITEM, "item", 5):
            if kind != role_kind:
                assert np.isnan(answer.summaries[index, role]).all()
                continue
            sample = inserted.sample(name, relation, fanout, view)
            weights = [inserted.neighbors(name, relation)[other][0] for other, _ in sample]
            expected = compute_expected_activity(sample, weights * (is_timed or kind == "user"), fanout, is_timed)
            np.testing.assert_allclose(answer.summaries[index, role], expected, 1e-5)
            if links := answer.links.get(index):
                listed = dict(zip(map(bytes.decode, links.items), links.weights.tolist()))
                assert listed == pytest.approx(dict(zip((other for other, _ in sample), weights)))
                friends = inserted.sample(name, "follows", model.spec.fanouts[0], view)
                assert list(links.friends) == [friend.encode() for friend, _ in friends]


@pytest.mark.parametrize(
    ("kind", "schema", "relation", "options", "cache_bytes"),
    [
        ("redis", set_repeats(SCHEMA), "views", {}, 10**7),
        ("sqlite", TIMED_ITEMS, "views", {"aggregator": "selfmean"}, 10**7),
        ("memory", replace(set_repeats(SCHEMA), half_life=5 * SECOND), "views", {"aggregator": "meanpool"}, 70_000),
        ("memory", set_repeats(SCHEMA), "likes", {}, 10**7),
        ("memory", TIMED_ITEMS, "likes", {}, 70_000),
    ],
)
def test_weights_and_links_agree_with_the_reference(serve_records, rng, kind, schema, relation, options, cache_bytes):
    model = create_recommender(schema, relation, **options)
    server = serve_records(kind, schema=schema, model=model).fill(rng, 10)
    graph, engine = server.graph, create_engine(server.store, model, cache_bytes)
    sum(engine.warm())
    for _ in range(20):
        server.update([create_row(rng, graph)])
        nodes = [create_row(rng, graph) for _ in range(3)]
        nodes += [(node, None, None, []) for node in choose_some(rng, graph.values, 8, 5)]
        for as_of in None, int(rng.integers(1, 45)):
            assert_right_inputs(engine.embed(create_ranked_request(nodes, as_of)), graph, model, nodes, as_of)
        server.update(**create_random_edits(rng, graph))


@pytest.mark.parametrize("relation", ["views", "likes"])
def test_chunks_read_their_links_at_one_version_while_the_graph_moves(serve_records, rng, relation):
    schema = set_repeats(SCHEMA)
    model = create_recommender(schema, relation, fanouts=(1,))
    server = serve_records("sqlite", schema=schema, model=model).fill(rng, 10)
    versions = {server.client.info().graph_version: server.graph.copy()}

    def write_concurrently():
        version = server.update(**create_random_edits(rng, server.graph)).graph_version
        versions[version] = server.graph.copy()

    for as_of in None, 20, None, 30:
        engine = create_engine(Meddling(server.store, write_concurrently, rng), model, 10**7)
        nodes = [(node, None, None, []) for node in choose_some(rng, server.graph.values, 24, 20)]
        answer = engine.embed(create_ranked_request(nodes, as_of, skip_unknown_nodes=True, chunk_size=4))
        assert_right_inputs(answer, versions[answer.head.version], model, nodes, as_of)
    assert len(versions) > 12
