"""Processes that share a graph tier, and are killed at any moment."""

import os
import subprocess
import sys
import time
from itertools import count

import numpy as np

from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.memory import SharedMemory
from sageserve_engine.engine import Engine
from sageserve_graph_store.opening import StoreSettings
from sageserve_kernels.system_memory import create_shared_file
from tests.support.deployment import IS_STRESS_RUN
from tests.support.engines import embed_nodes
from tests.support.processes import ROOT
from tests.support.reference import assert_same_vectors
from tests.support.samples import (
    MirroredStore,
    choose_some,
    create_random_graph,
    create_random_model,
    create_random_update,
    to_bare_nodes,
)

CACHE_BYTES = 60_000  # too small, so that every call writes to the tier


def create_shared_engine(settings, descriptor):
    return Engine(GraphCache(settings.open(), CACHE_BYTES, SharedMemory(descriptor), workers=2), create_random_model())


def run_until_killed(url, graph, descriptor, stop_in_write):
    """Says when it is under way. With `stop_in_write`, that is in the middle of a write, where it then stays."""
    engine, rng = create_shared_engine(StoreSettings(url, graph), int(descriptor)), np.random.default_rng()

    def stop(tier, *_):
        tier.tables.features[:] = 7
        print(flush=True)
        time.sleep(120)

    for number in count():
        embed_nodes(engine, to_bare_nodes(f"n{index}" for index in rng.integers(600, size=8)), skip_unknown_nodes=True)
        if number == 10 and stop_in_write == "True":
            GraphTier.put_features = stop
        elif number == 10:
            print(flush=True)
        elif number > 100_000:
            return


def test_a_worker_killed_at_any_moment_wedges_nobody_and_causes_no_wrong_vector(settings_for, open_store, cleanup, rng):
    mirror = MirroredStore(open_store(settings := settings_for("redis")))
    mirror.update(**create_random_graph(rng, 600, 2000))
    cleanup.callback(os.close, descriptor := create_shared_file())
    survivor = create_shared_engine(settings, descriptor)

    def check():
        mirror.update(**create_random_update(rng, mirror.graph))
        ids = choose_some(rng, mirror.graph.features, 12, 12)
        assert_same_vectors(
            embed_nodes(survivor, to_bare_nodes(ids), chunk_size=4).vectors, mirror.graph.embed(survivor.model, ids)
        )

    check()
    for kill in range(100 if IS_STRESS_RUN else 3):
        in_write, resets = kill % 3 == 0, survivor.graph.tier.counters["resets"]
        command = [sys.executable, "-m", __name__, settings.url, settings.graph, str(descriptor), str(in_write)]
        with subprocess.Popen(command, pass_fds=[descriptor], stdout=subprocess.PIPE, cwd=ROOT) as worker:
            try:
                assert worker.stdout.readline()
                for _ in range(0 if in_write else 30):
                    check()
                assert survivor.graph.tier.counters["resets"] == resets
                time.sleep(rng.random() * 0.005)
            finally:
                worker.kill()
        for _ in range(5):
            check()
        assert not in_write or survivor.graph.tier.counters["resets"] == resets + 1


if __name__ == "__main__":
    run_until_killed(*sys.argv[1:])
