"""The promises across two server processes and a Cluster."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.support.checks import assert_store_matches
from tests.support.deployment import IS_STRESS_RUN, get_status
from tests.support.processes import Cluster
from tests.support.reference import assert_same_vectors
from tests.support.samples import WIDTH, create_random_update, to_bare_nodes
from tests.support.serving import extract_vectors


def test_any_sequence_of_calls_agrees_with_the_model_of_the_graph(deploy, shared_cluster):
    deployment = deploy(shared_cluster.url, nodes=10)
    callers = st.sampled_from([deployment.start()[1], deployment.start("--cache-size", "200KB", "--no-warm")[1]])
    ids = st.sampled_from([f"n{index}" for index in range(12)] + ["{x}"])
    features = st.integers(0, 9).map(lambda seed: np.random.default_rng(seed).standard_normal(WIDTH))
    nodes = st.tuples(ids, st.none() | features, st.lists(ids, max_size=5), st.none())
    edges = st.lists(st.tuples(ids, ids) | st.tuples(ids, ids, st.sampled_from([0.125, 1.0, 50.0])), max_size=4)

    def has_only_known_nodes(change):
        alive = set(deployment.graph.features) - set(change.get("remove_nodes", ()))
        alive |= {node[0] for node in change["nodes"] if node[1] is not None}
        named = [name for node in change["nodes"] for name in (node[0], *node[2])]
        return alive.issuperset(named + [name for edge in change.get("edges", ()) for name in edge[:2]])

    class Calls(RuleBasedStateMachine):
        @rule(
            caller=callers,
            upserts=st.lists(nodes, min_size=1, max_size=3),
            links=edges,
            gone=st.lists(ids, max_size=1),
            cuts=edges,
        )
        def update(self, caller, upserts, links, gone, cuts):
            change = {"nodes": upserts, "edges": links, "remove_nodes": gone, "remove_edges": [cut[:2] for cut in cuts]}
            assert get_status(caller.send, **change) == ("OK" if has_only_known_nodes(change) else "NOT_FOUND")
            if has_only_known_nodes(change):
                deployment.graph.update(**change)

        @rule(caller=callers, node=nodes)
        def embed(self, caller, node):
            if has_only_known_nodes({"nodes": [node]}):
                assert_same_vectors(caller.embed([node]), deployment.graph.embed_new(deployment.model, node))
            else:
                assert get_status(caller.embed, [node]) == "NOT_FOUND"

        @rule(caller=callers)
        def embed_everything(self, caller):
            if deployment.graph.features:
                deployment.assert_served(caller)
            assert (caller.info().node_count, caller.info().edge_count) == (
                len(deployment.graph.features),
                deployment.graph.edge_count,
            )

    options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(
        Calls, settings=settings(max_examples=300 if IS_STRESS_RUN else 8, stateful_step_count=30, **options)
    )
    assert_store_matches(deployment.store, deployment.graph)


def test_concurrent_reads_are_fresh_and_of_one_version(deploy, shared_cluster):
    deployment = deploy(shared_cluster.url, nodes=400)
    callers = [deployment.start_in_process(), deployment.start_in_process(cache_bytes=250_000)]
    ids, acknowledged, reads, done = [f"n{index}" for index in range(300)], [], [], threading.Event()
    start = deployment.store.ensure_applied().sequence

    def write(number):
        rng = np.random.default_rng(number)
        for _ in range(400 if IS_STRESS_RUN else 40):
            change = create_random_update(rng, deployment.graph)
            # One writer at a time has each sequence number, since each server is sent one update at a time.
            version = callers[number].send(**change, skip_unknown=True).graph_version
            acknowledged.append((int(version.split("-")[0]), change))

    def read(number):
        while not done.is_set():
            newest = max((sequence for sequence, _ in acknowledged), default=0)
            response = callers[number].embed_response(to_bare_nodes(ids), skip_unknown_nodes=True)
            sequence = int(response.graph_version.split("-")[0])
            assert sequence >= newest
            reads.append((sequence, response))
            time.sleep(0.02)

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read, number) for number in (0, 1)]
        try:
            list(pool.map(write, (0, 1)))
        finally:
            done.set()
        [reader.result() for reader in readers]

    graph, history = deployment.graph, {start: deployment.graph.copy()}
    for sequence, change in sorted(acknowledged, key=lambda pair: pair[0]):
        history[sequence] = apply_skipping(graph, change).copy()
    assert len({sequence for sequence, _ in reads}) > 3
    for sequence, response in reads[:: 1 + len(reads) // (200 if IS_STRESS_RUN else 20)]:
        known = [row for row in response.embeddings if not row.unknown]
        assert [row.id for row in known] == [node for node in ids if node in history[sequence].features]
        expected = history[sequence].embed(deployment.model, [row.id for row in known])
        assert_same_vectors(extract_vectors(type(response)(embeddings=known)), expected)
    assert_store_matches(deployment.store, graph)


def apply_skipping(graph, change):
    graph.update(
        [(n, f, [], None) for n, f, _, _ in change["nodes"]], (), change["remove_nodes"], change["remove_edges"]
    )
    listed = [(neighbor, node) for node, _, neighbors, _ in change["nodes"] for neighbor in neighbors]
    return graph.update(edges=[edge for edge in listed + change["edges"] if set(edge[:2]) <= set(graph.features)])


def test_no_acknowledged_update_is_lost_and_none_half_applied_through_kill_9(deploy, tmp_path, cleanup):
    cluster = cleanup.enter_context(Cluster(tmp_path / "cluster"))
    deployment = deploy(cluster.url)
    servers, callers = zip(deployment.start(), deployment.start())
    done, rng, sent = threading.Event(), np.random.default_rng(1), [0]

    def write_until_done():
        while not done.is_set():
            deployment.change(callers[sent[0] % 2])
            sent[0] += 1
            if sent[0] % 10 == 0:
                deployment.assert_served(callers[rng.integers(2)])

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write_until_done)
        try:
            victims = [*servers, *cluster.nodes]
            for victim in rng.choice(victims, 200) if IS_STRESS_RUN else victims[1:4]:
                goal = sent[0] + 3
                while sent[0] < goal and not writer.done():
                    time.sleep(0.005)
                time.sleep(rng.random() * 0.02)
                victim.restart()
        finally:
            done.set()
        writer.result()
    cluster.wait_until_healthy()
    for caller in callers:
        deployment.assert_served(caller)
    assert_store_matches(deployment.store, deployment.graph)
