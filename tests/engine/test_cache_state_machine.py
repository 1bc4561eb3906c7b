"""Seeded runs of whatever can happen to a cache, against the reference.

Several workers share one graph tier, with several models on it. Most steps only read, so that evictions pile up
in long quiet stretches, and batches mix stored, new and changed nodes.
"""

import os
import time

import numpy as np
import pytest

from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.cache.memory import SharedMemory
from sageserve_engine.engine import Engine
from sageserve_kernels.system_memory import create_shared_file
from tests.support.deployment import IS_STRESS_RUN
from tests.support.engines import create_test_engine, embed_nodes
from tests.support.reference import assert_same_vectors
from tests.support.samples import (
    MirroredStore,
    choose_some,
    create_random_features,
    create_random_graph,
    create_random_model,
    create_random_node,
    create_random_update,
    to_bare_nodes,
)


class Machine:
    def __init__(self, store, seed, cache_bytes, cleanup):
        self.rng = rng = np.random.default_rng(seed)
        self.weighted, self.mirror = seed % 3 == 2, MirroredStore(store, directed=seed % 4 == 3)
        self.graph = self.mirror.graph
        self.mirror.update(**create_random_graph(rng, 200, 700, self.weighted))
        cleanup.callback(os.close, descriptor := create_shared_file())
        self.workers = [GraphCache(store, cache_bytes, SharedMemory(descriptor), workers=2) for _ in range(2)]
        models = (
            create_random_model((2, 2, 2)),
            create_random_model((6, 3), "maxpool"),
            create_random_model((2, 7), "selfmean", dim=32),
        )
        self.engines = [Engine(worker, model) for worker in self.workers for model in models]

    def step(self):
        steps = {
            self.read_a_node_and_one_beside_it: 10,
            self.read_a_mixed_batch: 4,
            self.read_stored_nodes: 3,
            self.change_edges: 0.6,
            self.change_anything: 0.3,
            self.warm: 0.1,
            self.crash_during_write: 0.03,
        }
        chances = np.array(list(steps.values()))
        self.rng.choice(list(steps), p=chances / chances.sum())()

    def check(self, nodes):
        engine = self.rng.choice(self.engines)
        answer = embed_nodes(engine, nodes, chunk_size=int(self.rng.choice([2, 256])))
        assert_same_vectors(answer.vectors, [self.graph.embed_new(engine.model, node) for node in nodes])

    def read_a_node_and_one_beside_it(self):
        (stored,) = choose_some(self.rng, self.graph.features, 1, 1)
        self.check(
            [
                *to_bare_nodes([stored]),
                ("new", create_random_features(self.rng), self.graph.sample(stored, 2)[-1:], None),
            ]
        )

    def read_a_mixed_batch(self):
        self.check([create_random_node(self.rng, self.graph, self.weighted) for _ in range(4)])

    def read_stored_nodes(self):
        self.check(to_bare_nodes(map(str, self.rng.choice(sorted(self.graph.features), 6))))

    def change_edges(self):
        change = create_random_update(self.rng, self.graph, self.weighted)
        edges = [edge for edge in change["edges"] if set(edge[:2]) <= set(self.graph.features)]
        self.mirror.update(edges=edges, remove_edges=[*change["remove_edges"], ("n0", "n1")])

    def change_anything(self):
        self.mirror.update(**create_random_update(self.rng, self.graph, self.weighted))

    def warm(self):
        list(self.rng.choice(self.engines).warm())

    def crash_during_write(self):
        worker = self.rng.choice(self.workers)
        worker.synchronize(time.monotonic())
        with pytest.raises(ZeroDivisionError), worker.tier.begin_change(worker.sync.position.head):
            worker.tier.tables.features[:] = 7
            raise ZeroDivisionError


@pytest.mark.parametrize("cache_bytes", [30_000, 60_000, 10**6])
@pytest.mark.parametrize("seed", range(40 if IS_STRESS_RUN else 4))
def test_any_run_of_reads_evictions_and_changes_agrees_with_the_reference(
    settings_for, open_store, cleanup, seed, cache_bytes
):
    machine = Machine(open_store(settings_for("memory")), seed, cache_bytes, cleanup)
    for _ in range(400):
        machine.step()
    assert sum(worker.reused_states for worker in machine.workers) > 100
    assert sum(worker.used_bytes for worker in machine.workers) <= cache_bytes


def test_one_batch_that_reaches_a_state_twice_after_its_member_was_read_again(settings_for, open_store, rng):
    mirror, model = MirroredStore(open_store(settings_for("memory"))), create_random_model((2, 2, 2))
    mirror.update(**create_random_graph(rng, 1500, 4000))
    engine, ids = create_test_engine(mirror.store, model, 100_000), sorted(mirror.graph.features)
    expected = dict(zip(ids, mirror.graph.embed(model, ids)))
    for _ in range(1500):
        (stored,) = choose_some(rng, ids, 1, 1)
        beside = ("new", create_random_features(rng), mirror.graph.sample(stored, 2)[-1:], None)
        assert_same_vectors(embed_nodes(engine, [*to_bare_nodes([stored]), beside]).vectors[0], expected[stored])
    assert engine.graph.tier.counters["last_eviction"] > 0
