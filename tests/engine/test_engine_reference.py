"""The engine against the plain reference, on random graphs and random updates."""

import gc
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numba import typeof
from numba.core.runtime import _nrt_python, rtsys

from sageserve.errors import LimitExceededError
from sageserve.limits import Limits
from sageserve_engine.cache.tables import ROWS, SLOTS
from sageserve_engine.engine import Engine
from sageserve_engine.planner import plan
from sageserve_graph_store.store import Query
from sageserve_kernels import blocking_hook
from sageserve_model_store.model import Model
from sageserve_model_store.scaling import create_scaling_weights
from tests.support.engines import create_test_engine, embed_nodes
from tests.support.reference import assert_same_vectors
from tests.support.samples import (
    AGGREGATORS,
    WIDTH,
    MirroredStore,
    choose_some,
    create_random_features,
    create_random_graph,
    create_random_model,
    create_random_node,
    create_random_update,
    create_random_weights,
    to_bare_nodes,
)

# Room for about a hundred nodes, half of their features and a dozen states, so everything is evicted all the time.
TINY_CACHE = 22_000


def follow_random_updates(mirror, engine, rng, weighted, rounds=25):
    graph, model = mirror.graph, engine.model
    for _ in range(rounds):
        stored = [str(node) for node in rng.choice(sorted(graph.features), 12)]
        assert_same_vectors(embed_nodes(engine, to_bare_nodes(stored)).vectors, graph.embed(model, stored))
        nodes = [create_random_node(rng, graph, weighted) for _ in range(6)]
        assert_same_vectors(embed_nodes(engine, nodes).vectors, [graph.embed_new(model, node) for node in nodes])

        context = [create_random_node(rng, graph, weighted) for _ in range(3)]
        with_context = graph.copy().update(context)
        named = [node[0] for node in context]
        edges = [
            (named[0], other, *create_random_weights(rng, 1, weighted))
            for other in choose_some(rng, with_context.features, 3)
        ]
        nodes = to_bare_nodes(named) + [create_random_node(rng, with_context, weighted, named * 5) for _ in range(3)]
        expected = [graph.embed_new(model, node, context, edges) for node in nodes]
        assert_same_vectors(embed_nodes(engine, nodes, context, edges).vectors, expected)
        for _ in range(rng.integers(1, 3)):
            mirror.update(**create_random_update(rng, graph, weighted))


@pytest.mark.parametrize("cache", ["whole graph", "smallest"])
@pytest.mark.parametrize("fanouts", [(3,), (3, 2), (2, 2, 2)])
@pytest.mark.parametrize(("directed", "weighted"), [(False, False), (False, True), (True, False), (True, True)])
def test_every_depth_and_kind_of_graph(settings_for, open_store, fanouts, directed, weighted, cache):
    rng, model = np.random.default_rng([len(fanouts), directed, weighted]), create_random_model(fanouts)
    mirror = MirroredStore(open_store(settings_for("sqlite")), directed)
    mirror.update(**create_random_graph(rng, 300, 1200, weighted))
    engine = create_test_engine(mirror.store, model, TINY_CACHE if cache == "smallest" else 10**7)
    if cache == "whole graph":
        list(engine.warm())
    follow_random_updates(mirror, engine, rng, weighted)
    assert engine.graph.holds_graph == (cache == "whole graph")
    assert engine.graph.used_bytes <= engine.graph.budget_bytes


def test_models_of_up_to_three_layers_share_one_compiled_planner(settings_for, open_store, rng, monkeypatch):
    argument_types, plan_chunk = set(), plan.plan_chunk

    def record_types(*arguments):
        argument_types.add(tuple(map(typeof, arguments)))
        return plan_chunk(*arguments)

    monkeypatch.setattr(plan, "plan_chunk", record_types)
    mirror = MirroredStore(open_store(settings_for("sqlite")))
    mirror.update(**create_random_graph(rng))
    for fanouts in (3,), (3, 2), (2, 2, 2):
        embed_nodes(create_test_engine(mirror.store, create_random_model(fanouts)), to_bare_nodes(["n1"]))
    assert len(argument_types) == 1


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("normalize", ["none", "before_activation", "after_activation"])
def test_every_aggregator(settings_for, open_store, rng, aggregator, normalize):
    model = create_random_model((4, 3), aggregator, normalize=normalize)
    mirror = MirroredStore(open_store(settings_for("sqlite")))
    mirror.update(**create_random_graph(rng, 300, 900))
    follow_random_updates(mirror, create_test_engine(mirror.store, model), rng, weighted=False, rounds=3)
    follow_random_updates(mirror, create_test_engine(mirror.store, model, TINY_CACHE), rng, weighted=False, rounds=3)


def test_every_store_and_a_graph_that_becomes_weighted(store, rng):
    mirror = MirroredStore(store)
    mirror.update(**create_random_graph(rng))
    engine = create_test_engine(store, create_random_model(), 10**6)
    follow_random_updates(mirror, engine, rng, weighted=False, rounds=8)
    follow_random_updates(mirror, engine, rng, weighted=True, rounds=8)


def test_all_neighbours_within_the_limit(settings_for, open_store, rng):
    mirror, model = MirroredStore(open_store(settings_for("redis"))), create_random_model((None, None))
    mirror.update(**create_random_graph(rng, 400, 1500))
    mirror.update(edges=[("n0", f"n{index}") for index in range(400)])
    follow_random_updates(mirror, create_test_engine(mirror.store, model, 10**8), rng, weighted=False, rounds=3)
    mirror.update(nodes=[("hub", create_random_features(rng), list(mirror.graph.features), None)])
    with pytest.raises(LimitExceededError, match="`max_neighbors`"):
        embed_nodes(create_test_engine(mirror.store, model, 10**8, Limits(max_neighbors=100)), to_bare_nodes(["hub"]))
    with pytest.raises(LimitExceededError, match="`max_sampled_nodes`"):
        embed_nodes(
            create_test_engine(mirror.store, model, 10**8, Limits(max_sampled_nodes=500)), to_bare_nodes(["hub"])
        )


class Meddling:
    """A store on which something happens just before, or just after, half of its first reads."""

    def __init__(self, store, write_concurrently, rng):
        self._store, self._meddle, self._moments = store, write_concurrently, iter(rng.integers(4, size=60))

    def __getattr__(self, name):
        return getattr(self._store, name)

    def read(self, query):
        moment = next(self._moments, None)
        if moment == 0:
            self._meddle()
        reply = self._store.read(query)
        if moment == 1:
            self._meddle()
        return reply


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cache", ["whole graph", "small"])
def test_a_call_in_many_chunks_reflects_one_version_while_the_graph_moves(
    settings_for, open_store, rng, weighted, cache
):
    mirror, model = MirroredStore(open_store(settings_for("sqlite"))), create_random_model()
    first = mirror.update(**create_random_graph(rng, 400, 1000, weighted)).version
    history = {first: mirror.graph.copy()}

    def write_concurrently():
        version = mirror.update(**create_random_update(rng, mirror.graph, weighted)).version
        history[version] = mirror.graph.copy()

    for _ in range(6):
        engine = create_test_engine(
            Meddling(mirror.store, write_concurrently, rng), model, TINY_CACHE if cache == "small" else 10**7
        )
        nodes = [create_random_node(rng, mirror.graph, weighted) for _ in range(40)]
        answer = embed_nodes(engine, nodes, skip_unknown_neighbors=True, skip_unknown_nodes=True, chunk_size=8)
        graph = history[answer.head.version]
        for (node, features, neighbors, weights), vector, unknown in zip(nodes, answer.vectors, answer.unknown_nodes):
            assert unknown == (features is None and node not in graph.features)
            known_indices = [index for index, neighbor in enumerate(neighbors) if neighbor in graph.features]
            known = (
                node,
                features,
                [neighbors[index] for index in known_indices],
                weights and [weights[index] for index in known_indices],
            )
            if not unknown:
                assert_same_vectors(vector, graph.embed_new(model, known))
    assert len(history) > 20


def test_a_warm_cache_answers_without_the_store_and_recomputes_only_what_changed(settings_for, open_store, rng):
    mirror, model = MirroredStore(open_store(settings_for("redis"))), create_random_model()
    mirror.update(**create_random_graph(rng, 300, 900))
    engine = create_test_engine(mirror.store, model)
    list(engine.warm())
    reads, computed = engine.graph.store_reads, engine.graph.computed_states
    mirror.update(nodes=[("late", create_random_features(rng), ["n299"], None)])
    embed_nodes(engine, to_bare_nodes(mirror.graph.features))
    assert engine.graph.computed_states - computed == 4  # the two nodes, at two levels
    embed_nodes(engine, [("unseen", create_random_features(rng), ["n1", "late"], None)])
    assert engine.graph.store_reads == reads


def test_a_state_outlasts_its_members_features_until_a_node_changes(settings_for, open_store, rng):
    mirror, model = MirroredStore(open_store(settings_for("sqlite")), width=400), create_random_model((3,), width=400)
    graph = create_random_graph(rng, 400, 2000)
    mirror.update(
        nodes=[(node[0], create_random_features(rng, 400), [], None) for node in graph["nodes"]], edges=graph["edges"]
    )
    engine, ids = create_test_engine(mirror.store, model, 200_000), [f"n{index}" for index in range(50)]
    for node in ids:
        embed_nodes(engine, to_bare_nodes([node]))
    assert engine.graph.tier.get_capacity(ROWS) < 70
    reads = engine.graph.store_reads
    mirror.update(edges=[("n398", "n399")])
    assert_same_vectors(embed_nodes(engine, to_bare_nodes(ids)).vectors, mirror.graph.embed(model, ids))
    assert engine.graph.store_reads == reads
    mirror.update(nodes=[(f"n{index}", create_random_features(rng, 400), [], None) for index in range(50, 400)])
    assert_same_vectors(embed_nodes(engine, to_bare_nodes(ids)).vectors, mirror.graph.embed(model, ids))


def test_a_large_call_tells_its_scheduler_between_chunks_and_can_be_stopped_there(settings_for, open_store, rng):
    mirror, model = MirroredStore(open_store(settings_for("sqlite"))), create_random_model()
    mirror.update(**create_random_graph(rng, 512, 1500))
    engine, ids = create_test_engine(mirror.store, model), list(mirror.graph.features)
    list(engine.warm())
    for chunk_size, expected_turns in (512, 0), (256, 2), (48, 11):
        turns = []
        with blocking_hook.listen_for_blocking_operations(partial(turns.append, chunk_size)):
            assert_same_vectors(
                embed_nodes(engine, to_bare_nodes(ids), chunk_size=chunk_size).vectors, mirror.graph.embed(model, ids)
            )
        assert len(turns) == expected_turns
    with blocking_hook.listen_for_blocking_operations(lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        embed_nodes(engine, to_bare_nodes(ids))


def test_a_graph_that_outgrows_the_cache_is_still_served_from_the_same_cache(settings_for, open_store, rng):
    mirror, model = MirroredStore(open_store(settings_for("sqlite"))), create_random_model()
    mirror.update(**create_random_graph(rng))
    engine = create_test_engine(mirror.store, model, 60_000)
    list(engine.warm())
    assert engine.graph.format_required_cache_size() is None
    for round_number in range(6):
        new = [
            (f"r{round_number}-{i}", create_random_features(rng), choose_some(rng, mirror.graph.features, 3), None)
            for i in range(130)
        ]
        mirror.update(nodes=new)
        follow_random_updates(mirror, engine, rng, weighted=False, rounds=1)
        assert engine.graph.used_bytes <= 60_000
    assert engine.is_warm and engine.graph.format_required_cache_size() == "1MB"


def test_a_node_removed_between_planning_and_reading_stays_removed(settings_for, open_store, rng):
    mirror, model = MirroredStore(open_store(settings_for("sqlite"))), create_random_model()
    mirror.update(**create_random_graph(rng, 20, 60))
    engine = create_test_engine(mirror.store, model)
    embed_nodes(engine, to_bare_nodes(["n1"]))
    mirror.update(remove_nodes=["n1"])
    engine.graph.synchronize(time.monotonic())
    engine.graph.sync.fetch(Query(samples=[b"n1"], depth=5), engine.graph.header)
    for node in ["n1", *mirror.graph.features]:
        assert embed_nodes(engine, to_bare_nodes([node]), skip_unknown_nodes=True).unknown_nodes[0] == (node == "n1")


@pytest.mark.parametrize("aggregator", ["mean", "gcn"])
@pytest.mark.parametrize("scaling", ["none", "clip", "unit_length", "reordered"])
def test_every_size_of_cache_and_every_scaling_gives_the_same_vectors(
    settings_for, open_store, rng, scaling, aggregator
):
    """The sizes span raw features only, some nodes' encodings kept, and everything kept."""
    mirror, plain = MirroredStore(open_store(settings_for("memory"))), create_random_model(aggregator=aggregator)
    graph = create_random_graph(rng, 300, 900)
    mirror.update(
        nodes=[(node, features + 10_000, [], None) for node, features, _, _ in graph["nodes"]], edges=graph["edges"]
    )
    columns = rng.permutation(WIDTH) if scaling == "reordered" else np.arange(WIDTH)
    weights = plain.weights | create_scaling_weights(columns, np.full(WIDTH, 10_000), rng.uniform(0.5, 2, WIDTH))
    model = Model(replace(plain.spec, after_scaling=scaling.replace("reordered", "none")), weights)
    encoded_shares = set()
    for size in range(50_000, 200_000, 15_000):
        engine = create_test_engine(mirror.store, model, size)
        list(engine.warm())
        encoded_shares.add(min(1, engine._cache.states.get_capacity(0) / 300))
        nodes = [create_random_node(rng, mirror.graph, weighted=False) for _ in range(20)]
        nodes = [(node, None if values is None else values + 10_000, to, None) for node, values, to, _ in nodes]
        assert_same_vectors(embed_nodes(engine, nodes).vectors, [mirror.graph.embed_new(model, node) for node in nodes])
    assert {0, 1} < encoded_shares


@pytest.mark.parametrize("aggregator", ["mean", "selfmean", "gcn", "selfgcn"])
def test_a_neighbour_that_a_new_node_enters_needs_none_of_its_members(settings_for, open_store, rng, aggregator):
    mirror, model = MirroredStore(open_store(settings_for("memory"))), create_random_model(aggregator=aggregator)
    mirror.update(**create_random_graph(rng, 60, 150))
    engine = create_test_engine(mirror.store, model, 10**7)
    list(engine.warm())
    tier = engine.graph.tier
    for node in (node for _ in range(40) if (node := create_random_node(rng, mirror.graph, weighted=False))[2]):
        if node[0] in mirror.graph.features:
            continue
        uses_before = int(tier.tables.nodes["uses"][: tier.count(SLOTS) + 1].sum())
        assert_same_vectors(embed_nodes(engine, [node]).vectors, [mirror.graph.embed_new(model, node)])
        # One use to find each neighbour, one for its state, and one for its features.
        assert int(tier.tables.nodes["uses"][: tier.count(SLOTS) + 1].sum()) - uses_before <= 3 * len(node[2])


def test_another_model_adds_states_and_reads_nothing(settings_for, open_store, rng):
    mirror = MirroredStore(open_store(settings_for("sqlite")))
    mirror.update(**create_random_graph(rng, 300, 900))
    first = create_test_engine(mirror.store, create_random_model())
    list(first.warm())
    graph, ids = first.graph, list(mirror.graph.features)
    before = graph.store_reads, graph.tier.used_bytes
    second = Engine(graph, create_random_model((2, 3), "max", seed=1))
    list(second.warm())
    assert_same_vectors(embed_nodes(second, to_bare_nodes(ids)).vectors, mirror.graph.embed(second.model, ids))
    assert (graph.store_reads, graph.tier.used_bytes) == before


def test_calls_release_every_array_that_their_kernels_allocate(settings_for, open_store, rng):
    mirror = MirroredStore(open_store(settings_for("memory")))
    mirror.update(**create_random_graph(rng, 60, 150))

    def count_leaked_arrays():
        for explain in False, True:
            engine = create_test_engine(mirror.store, create_random_model(), 10**7)  # cold, so that plans have misses
            for _ in range(5):
                embed_nodes(engine, [create_random_node(rng, mirror.graph, weighted=False)], explain=explain)
        del engine
        gc.collect()
        statistics = rtsys.get_allocation_stats()
        return statistics.mi_alloc - statistics.mi_free

    _nrt_python.memsys_enable_stats()
    try:
        assert count_leaked_arrays() == count_leaked_arrays()
    finally:
        _nrt_python.memsys_disable_stats()
