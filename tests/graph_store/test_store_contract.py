"""One suite for every store."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from sageserve.errors import GraphMissingError, InvalidInputError, NotFoundError, RequestIdReusedError
from sageserve.limits import Limits
from sageserve_graph_store import sampling_priority
from sageserve_graph_store.change_log import Retention
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.snapshot import count_edges
from sageserve_graph_store.store import Query
from sageserve_graph_store.writer import GraphWriter
from sageserve_kernels.ids import Ids
from tests.support import reference
from tests.support.checks import assert_store_matches
from tests.support.samples import (
    WIDTH,
    MirroredStore,
    as_update,
    create_random_features,
    create_random_graph,
    create_random_update,
)

ONES = np.ones(WIDTH)


@pytest.fixture(params=["sqlite", "redis", "cluster", "memory"])
def store_settings(request, settings_for):
    return settings_for(request.param)


@pytest.mark.parametrize("directed", [False, True])
def test_random_updates_match_the_reference_graph(store, rng, directed):
    mirror = MirroredStore(store, directed)
    mirror.update(**create_random_graph(rng))
    for step in range(60):
        mirror.update(**create_random_update(rng, mirror.graph, weighted=step > 20))
    assert_store_matches(store, mirror.graph)


@pytest.mark.parametrize("directed", [False, True])
def test_updates_committed_together_equal_the_same_in_order(store, rng, directed):
    mirror = MirroredStore(store, directed)
    mirror.update(**create_random_graph(rng, 25, 150, weighted=True))
    for _ in range(8):
        updates = []
        for _ in range(10):
            updates.append(as_update(**(change := create_random_update(rng, mirror.graph, weighted=True))))
            mirror.graph.update(**change)
        updates.insert(4, as_update(nodes=[("lost", ONES, ["nobody"], None)], remove_nodes=["n1"]))
        outcomes = mirror.writer.write_together(updates)
        assert isinstance(outcomes.pop(4), NotFoundError)
        assert len({receipt.version for receipt in outcomes}) == 1
        assert_store_matches(store, mirror.graph)


def test_a_refused_update_changes_nothing(store, rng):
    mirror = MirroredStore(store)
    before = mirror.update(**create_random_graph(rng)).version
    good = {"nodes": [("fine", ONES, ["n1"], None)], "remove_nodes": ["n2"]}
    with pytest.raises(NotFoundError, match=r'upsert_edges\[1\] links to "n2"'):
        mirror.writer.write(as_update(**good, edges=[("n1", "n3"), ("n1", "n2")]))
    with pytest.raises(InvalidInputError, match=r"upsert_edges\[0\].weight is 0"):
        mirror.writer.write(as_update(**good, edges=[("n1", "n3", 0.0)]))
    assert store.ensure_applied().version == before
    assert_store_matches(store, mirror.graph)


def test_a_request_id_applies_once_and_is_tied_to_its_content(store, rng):
    mirror = MirroredStore(store)
    mirror.update(**create_random_graph(rng))
    add = as_update(nodes=[("x", ONES, ["ghost"], None)], skip_unknown=True, request_id=b"r 1", fingerprint="a")
    first, again = mirror.writer.write_together([add, add])
    mirror.update(remove_nodes=["x"])
    late = GraphWriter(store, Limits()).write(add)
    assert (first.version, list(first.skipped_links)) == (late.version, late.skipped_links) == (again.version, [0])
    assert_store_matches(store, mirror.graph)
    with pytest.raises(RequestIdReusedError):
        mirror.writer.write(replace(add, fingerprint="b"))


def test_the_log_and_the_request_ids_are_bounded(store_settings, open_store, rng):
    mirror = MirroredStore(open_store(replace(store_settings, retention=Retention(5, 20_000, 3))))
    for number in range(12):
        mirror.writer.write(as_update(nodes=[(f"x{number}", ONES, [], None)], request_id=b"%d" % number))
    assert [entry.head.sequence for entry in mirror.store.log_after(0)[1]] == [8, 9, 10, 11, 12]
    receipts = mirror.store.read(Query(receipts=compute_receipt_keys(range(12)))).receipts
    assert [bool(receipt) for receipt in receipts] == [False] * 9 + [True] * 3
    for _ in range(4):
        mirror.update(**create_random_graph(rng, 200, 300))
    assert len(mirror.store.log_after(0)[1]) <= 2


def test_graphs_in_one_store_are_isolated(store_settings, open_store, rng):
    names = store_settings.graph, f"{store_settings.graph}-b", f"{store_settings.graph}.b"
    mirrors = [MirroredStore(open_store(replace(store_settings, graph=name))) for name in names]
    for mirror in mirrors:
        mirror.update(**create_random_graph(rng))
    mirrors[0].store.drop()
    with pytest.raises(GraphMissingError, match="sageserve load"):
        mirrors[0].store.read_header()
    mirrors[0] = MirroredStore(mirrors[0].store)
    mirrors[0].update(nodes=[("n1", ONES, [], None)])
    for mirror in mirrors:
        assert_store_matches(mirror.store, mirror.graph)


def test_creating_again_keeps_the_first_header(store):
    first = store.create(GraphHeader.create_dense(3, ("a", "b", "é"), directed=True))
    assert store.create(GraphHeader.create_dense(4)) == first == store.read_header()


@pytest.mark.parametrize("directed", [False, True])
def test_hubs_are_removed_with_all_their_edges(store, directed):
    mirror, leaves = MirroredStore(store, directed), [f"leaf{index}" for index in range(9000)]
    mirror.update(
        nodes=[(leaf, ONES, [], None) for leaf in leaves]
        + [("hub", ONES, leaves, None), ("other", ONES, ["hub"], None)]
    )
    mirror.update(edges=[("hub", leaf) for leaf in leaves[:4500]] + [("leaf1", "leaf2")])
    mirror.update(remove_nodes=["hub", "other", "leaf7"], nodes=[("hub", ONES, ["leaf3"], None)])
    assert count_edges(store)[1] == 2
    assert_store_matches(store, mirror.graph)


def test_concurrent_writers_lose_nothing_and_leave_no_edge_to_a_removed_node(store_settings, open_store, rng):
    mirror = MirroredStore(open_store(store_settings))
    mirror.update(**create_random_graph(rng, 40, 0))

    def add_linked_nodes(number):
        writer = GraphWriter(open_store(store_settings), Limits())
        for index in range(20):
            writer.write(as_update(nodes=[(f"w{number}-{index}", ONES, [f"n{index}", "n39"], None)], skip_unknown=True))

    def remove():
        for index in range(20):
            mirror.update(remove_nodes=[f"n{index}"])

    with ThreadPoolExecutor() as pool:
        for task in [pool.submit(remove), *(pool.submit(add_linked_nodes, number) for number in range(3))]:
            task.result()
    mirror.graph.update([(f"w{number}-{index}", ONES, ["n39"], None) for number in range(3) for index in range(20)])
    assert_store_matches(mirror.store, mirror.graph)


@pytest.mark.parametrize("directed", [False, True])
def test_check_finds_a_missing_half_edge_and_repair_removes_the_other(store, rng, directed):
    mirror = MirroredStore(store, directed)
    mirror.update(**create_random_graph(rng))
    mirror.update(nodes=[("x", create_random_features(rng), ["n1"], None)])
    store.discard_ends([(b"x", b"n1")], outgoing=False)
    report = check_graph(store)
    if directed and not store.location.startswith("redis"):  # one row stores both half-edges there
        assert report.problems == {"wrong_counts": 1}
    else:
        assert report.problems == {"missing_other_end": 1, "wrong_counts": 1}
    check_graph(store, repair=True)
    assert_store_matches(store, mirror.graph.update(remove_edges=[("n1", "x")]))
    mirror.update(**create_random_update(rng, mirror.graph))
    assert_store_matches(store, mirror.graph)


def test_ids_hash_as_siphash_1_3_does():
    ids = [b"x" * length + "é".encode() for length in range(20)]
    program = f"print([hash(text) % 2**64 for text in {ids}])"
    builtin_hashes = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "0"})
    assert str(Ids.from_list(ids).compute_hashes().tolist()) == builtin_hashes.decode().strip()
    assert Ids.from_list([b"", *ids]).compute_hashes().tolist() == [
        reference.compute_siphash13(text) for text in [b"", *ids]
    ]


def test_any_weight_reads_back_exactly(rng):
    weights = rng.integers(1, 0x7F800000, 100_000, np.uint32).view(np.float32)
    node_hashes, neighbors = rng.integers(2**64, size=(2, len(weights)), dtype=np.uint64)
    scores = sampling_priority.compute_scores(node_hashes, neighbors, weights)
    assert scores.max() < 2**52
    np.testing.assert_array_equal(sampling_priority.decode_weights(node_hashes, neighbors, scores), weights)


def test_weights_bias_the_sample_in_proportion():
    node_hashes = Ids.from_list([b"%d" % number for number in range(20_000)]).compute_hashes()
    light, heavy = (
        sampling_priority.compute_scores(
            node_hashes,
            Ids.from_list([name]).compute_hashes().repeat(len(node_hashes)),
            np.full(len(node_hashes), weight, np.float32),
        )
        for name, weight in ((b"a", 1), (b"b", 3))
    )
    assert np.mean(heavy < light) == pytest.approx(0.75, abs=0.01)


def test_long_receipts_count_as_several_request_ids(store_settings, open_store):
    mirror = MirroredStore(open_store(replace(store_settings, retention=Retention(request_ids=12))))
    for number in range(4):
        mirror.writer.write(as_update(edges=[("a", "b")] * 300, skip_unknown=True, request_id=b"%d" % number))
    receipts = mirror.store.read(Query(receipts=compute_receipt_keys([0, 2, 3]))).receipts
    assert [bool(receipt) for receipt in receipts] == [False, True, True]


def test_repairing_a_valid_graph_changes_nothing_and_does_not_block_reads(store_settings, open_store, rng):
    mirror, reader = MirroredStore(open_store(store_settings)), open_store(store_settings)
    mirror.update(**create_random_graph(rng))
    report = check_graph(mirror.store, repair=True, progress=lambda _: reader.ensure_applied(verify=True))
    assert not report.problems and not reader.ensure_applied().weighted
    assert_store_matches(reader, mirror.graph)


def test_an_sqlite_file_that_is_replaced_is_opened_again(settings_for, open_store, tmp_path, rng):
    old = MirroredStore(open_store(settings := settings_for("sqlite")))
    old.update(**create_random_graph(rng))
    for path in tmp_path.glob("graph.sqlite*"):
        path.unlink()
    with pytest.raises(GraphMissingError):
        old.update(nodes=[("x", ONES, [], None)])
    new = MirroredStore(open_store(settings))
    new.update(nodes=[("y", ONES, [], None)])
    old.update(nodes=[("x", ONES, [], None)])
    assert_store_matches(new.store, new.graph.update([("x", ONES, [], None)]))


def compute_receipt_keys(request_ids):
    return [as_update(request_id=b"%d" % number).result_key for number in request_ids]


def test_a_sample_can_begin_at_a_score(store, rng):
    MirroredStore(store).update(**create_random_graph(rng, 20, 150))
    ids = [node for page in store.scan() for node in page]
    ids = [node for node, degree in zip(ids, store.read(Query(degrees=ids)).degrees) if degree]
    full_replies = [store.read(Query(samples=[node], depth=100, with_scores=True)) for node in ids]
    starts = [int(rng.integers(len(full_reply.scores))) for full_reply in full_replies]
    min_scores = [full_reply.scores[start] for full_reply, start in zip(full_replies, starts)]
    reply = store.read(Query(samples=ids, depth=3, skip=1, lowest_scores=min_scores, with_scores=True))
    assert reply.samples == [
        full_reply.samples[0][start + 1 : start + 4] for full_reply, start in zip(full_replies, starts)
    ]
    assert reply.scores == [
        score for full_reply, start in zip(full_replies, starts) for score in full_reply.scores[start + 1 : start + 4]
    ]
