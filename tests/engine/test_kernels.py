"""Each kernel of the cache and the planner, beside the same thing in plain NumPy or Python."""

import subprocess
import sys

import numba
import numpy as np
import pytest

from sageserve_engine.cache import nodes, samples
from sageserve_engine.cache.budget import GraphShape, allocate_graph_budget, allocate_level_rows
from sageserve_engine.cache.graph_tier import GraphTier, ReadSamples
from sageserve_engine.cache.memory import PrivateMemory
from sageserve_engine.cache.samples import HalfEdgeEdits
from sageserve_engine.cache.state_tier import STATE, StateTier
from sageserve_engine.planner import expand, first_layer, overlay, schedule, validity
from sageserve_engine.planner.first_layer import find_encodings, has_encodings
from sageserve_engine.planner.level import OVERLAID, Level
from sageserve_engine.planner.misses import create_miss_list
from sageserve_engine.planner.overlay import NO_PAGES, Overlay
from sageserve_engine.planner.schedule import Work
from sageserve_engine.segment_reduce import GatheredNeighbors, Rows
from sageserve_graph_store import sampling_priority
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.resolver.workspace import EDGE_DELTA, FIRST_PRIVATE, NODE_DELTA, STORED, UNKNOWN
from sageserve_graph_store.sampling_priority import NO_SCORE
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import compute_offsets, get_lengths
from sageserve_kernels.ids import Ids
from sageserve_kernels.system_memory import compute_default_budget, get_memory_limit
from sageserve_model_store.layers.summaries import SIDE

NONE = np.empty(0, np.int64)
index_delta, find_inputs = (numba.njit(helper.py_func) for helper in (overlay.index_delta, first_layer.find_inputs))
# Only kernels can call these, so they are compiled again for Python.
expand_level, list_child_visits, compute_change_stamps, list_work = (
    numba.njit(helper.py_func)
    for helper in (expand.expand_level, expand.list_child_visits, schedule.compute_change_stamps, schedule.list_work)
)


def create_tier(budget_bytes=10**6, relation_count=1):
    tier = GraphTier(budget_bytes, PrivateMemory())
    with tier.begin_change(Head(5, "t", "u")):
        tier.reset(GraphShape(1, 0, 3, 5, relation_count))
    tier.counters["sample_depth"] = 6
    return tier


def add(tier, names, exists=True):
    ids = Ids.from_list(names)
    return tier.add(ids, ids.compute_hashes(), np.full(len(names), exists))


def find(tier, names):
    return tier.find(Ids.from_list(names), Ids.from_list(names).compute_hashes())


def put_samples(tier, listed, depth, relation=0):
    members = np.array([member for sample in listed.values() for member in sample], np.int64)
    offsets = compute_offsets(get_lengths(list(listed.values())))
    tier.put_samples(ReadSamples(np.full(len(listed), relation), np.array(list(listed)), offsets, members, NONE, depth))


def get_cached_sample(tier, slot, relation=0):
    record = tier.tables.samples[slot, relation]
    return tier.tables.arena[record["start"] : record["start"] + record["length"]].tolist()


def score(tier, owner, member, weight=1):
    hashes = tier.tables.nodes["hash"]
    return int(sampling_priority.compute_scores(hashes[[owner]], hashes[[member]], np.float32([weight]))[0])


def test_the_index_agrees_with_a_dict_through_growth_and_removals(rng):
    tier, slots = create_tier(), {}
    everyone = [rng.bytes(rng.integers(1, 30)) for _ in range(1500)]
    for _ in range(20):
        names = [everyone[at] for at in rng.integers(1500, size=150)]
        slots |= zip(names, add(tier, names).tolist())
        gone = {everyone[at] for at in rng.integers(1500, size=80)} & slots.keys()
        nodes.evict(tier.tables, np.array([slots.pop(name) for name in gone], np.int64))
        assert find(tier, everyone).tolist() == [slots.get(name, 0) for name in everyone]
        assert tier.get_ids(np.array(list(slots.values()))) == list(slots)
    assert tier.counters["existing"] == len(slots) == len(set(slots.values()))
    assert add(tier, [b"absent"], exists=False) == -find(tier, [b"absent"])


def test_two_ids_with_one_hash_are_two_nodes():
    names = [b"ab", b"ac", b"abc", b"12345678a", b"12345678b", b"12345679a"]
    tier, ids, hashes = create_tier(), Ids.from_list(names), np.zeros(6, np.uint64)
    slots = tier.add(ids, hashes, np.ones(6, np.bool_))
    assert len(set(slots)) == 6 and (tier.find(ids, hashes) == slots).all()


@pytest.mark.parametrize("budget_bytes", range(30_000, 38_000, 1000))
def test_a_full_tier_stays_within_its_limit_keeps_what_is_used_most_and_never_mixes_nodes_up(rng, budget_bytes):
    tier, popular = create_tier(budget_bytes), [b"popular%d" % number for number in range(10)]
    hits = []
    for round_number in range(300):
        tier.advance_tick()
        names = [b"%d" % number * int(rng.integers(1, 4)) for number in range(round_number * 8, round_number * 8 + 8)]
        names += popular if round_number < 10 or round_number % 8 == 0 else []
        hits += (find(tier, popular) > 0).tolist() if round_number and len(names) > 8 else []
        slots = add(tier, names)
        tier.put_features(slots, np.float32([[len(name), name[0], name[-1]] for name in names]))
        put_samples(tier, {slots[0]: slots[1 : rng.integers(1, 8)].tolist()}, 10)
        assert slots.all() and tier.used_bytes <= tier.counters["limit_bytes"]
    held = tier.list_slots_by_use()
    # Eviction compares a few candidates, all of which may be in use. Without use counts, no popular node would stay.
    assert np.mean(hits) > 0.95 and len(set(tier.get_ids(held[:10])) & set(popular)) >= 9 and len(held) < 300
    for name, row in zip(tier.get_ids(held), tier.tables.nodes["feature_row"][held]):
        assert not row or tier.tables.features[row].tolist() == [len(name), name[0], name[-1]]


@pytest.mark.parametrize("weights", [[1], [0.5, 1, 20]])
def test_an_edited_sample_is_the_start_of_the_sorted_neighbours_in_its_own_relation(rng, weights):
    tier = create_tier(relation_count=2)
    owner, *others = add(tier, [b"%d" % number for number in range(12)]).tolist()
    edges = [{}, {}]
    for sequence in range(6, 400):
        relation = int(rng.integers(2))
        own, record = edges[relation], tier.tables.samples[owner, relation]
        if not own:
            put_samples(tier, {owner: []}, 6, relation)
        before, neighbors = (
            get_cached_sample(tier, owner, relation),
            rng.choice(others, rng.integers(1, 4), replace=False),
        )
        weights_or_zero = np.float32(rng.choice([0, 0, *weights], len(neighbors)))
        scores = np.array(
            [score(tier, owner, member, weight or 1) for member, weight in zip(neighbors, weights_or_zero)]
        )
        where = np.full(len(weights_or_zero), owner), np.full(len(weights_or_zero), relation)
        edits = HalfEdgeEdits(
            *where, neighbors, tier.tables.nodes["hash"][neighbors], np.where(weights_or_zero, scores, NO_SCORE)
        )
        samples.apply_edits(tier.tables, edits, sequence)
        edges[relation] = own = {m: w for m, w in (own | dict(zip(neighbors.tolist(), weights_or_zero))).items() if w}

        held, whole = get_cached_sample(tier, owner, relation), sorted(own, key=lambda m: score(tier, owner, m, own[m]))
        assert held == (whole if record["complete"] else whole[: len(held)]) and len(held) <= 6
        assert tier.tables.nodes["edited"][owner] == sequence and (held == before or record["changed"] == sequence)
        if not held:
            edges[relation] = {}


@pytest.fixture
def small_graph(rng):
    """A tier of 30 nodes with their features and whole samples, and those samples."""
    tier = create_tier()
    slots = add(tier, [b"%d" % number for number in range(30)])
    tier.put_features(slots, rng.standard_normal((30, 3), np.float32))
    chosen = {
        slot: rng.choice(slots[slots != slot], rng.integers(7), replace=False).tolist() for slot in slots.tolist()
    }
    listed = {slot: sorted(members, key=lambda m, slot=slot: score(tier, slot, m)) for slot, members in chosen.items()}
    put_samples(tier, listed, 10)
    return tier, listed


SIDES = np.zeros((1, 1), SIDE)
SIDES["fanout"] = 3


def expand_all(tier, overlay, scopes, visited, states=None):
    """Return the level, and the slots whose samples must be read. With no `states`, every visit is expanded."""
    settings = 1, 0, 10**6, False, states is None
    states = create_states(tier).levels[1] if states is None else states
    misses = create_miss_list()
    fields, *_ = expand_level(tier.tables, states, overlay, misses, SIDES, scopes, visited, 0 * visited, settings)
    return Level(scopes, visited, *fields), misses["node"][1 : 1 + misses["node"][0]]


def create_overlay(tier, links=()):
    """`links` are (scope, source, target), between stored nodes whose names are their slots."""
    edges = np.zeros(len(links), EDGE_DELTA)
    edges[["scope", "source", "target"]] = list(links) or 0
    edges[["weight", "time", "old_status", "exists"]] = 1, NO_TIME, UNKNOWN, True
    hashes, settings = tier.tables.nodes["hash"][:31].copy(), (tier.slot_capacity, 40, 0, 0, False)
    arguments = np.empty(0, NODE_DELTA), edges, np.arange(31), hashes, np.zeros(1, np.int64), np.ones(2, np.bool_)
    return Overlay(*index_delta(*arguments, settings)[0], hashes, False, NONE, *NO_PAGES)


def split_runs(offsets, items):
    return [run.tolist() for run in np.split(items, offsets[1:-1])]


def create_states(tier, rows=100):
    states = StateTier([2, 2], [0, 1], [], tier.slot_capacity, 10**6, PrivateMemory())
    states.resize(2 * rows * (8 + STATE.itemsize), 10**6, 0)
    advance_epochs(states)
    return states


def advance_epochs(tier):
    for states in tier.levels:
        states.counters["epoch"] += 1


def test_expanding_merges_a_scopes_own_links_and_descending_lists_each_visit_once(small_graph, rng):
    tier, listed = small_graph
    sources, targets = rng.integers(1, 31, size=(2, 60))
    link_scopes = FIRST_PRIVATE + targets
    overlay = create_overlay(tier, {link for link in zip(link_scopes, sources, targets) if link[1] != link[2]})
    scopes, visited = np.append(link_scopes, link_scopes), np.append(targets, sources)
    level, _ = expand_all(tier, overlay, scopes, visited)
    for scope, node, members, overlaid in zip(
        scopes, visited, split_runs(level.offsets, level.members), level.overlaid
    ):
        added = {
            *sources[(link_scopes == scope) & (targets == node)],
            *targets[(link_scopes == scope) & (sources == node)],
        }
        sample = sorted({*listed[node], *added} - {node}, key=lambda member, node=node: score(tier, node, member))[:3]
        assert members == [node, *sample] and (overlaid or sample == listed[node][:3])
    no_sides = np.empty(0, np.int16)
    (child_scopes, child_nodes, _), children = list_child_visits(
        SIDES, scopes, 0 * scopes, level.offsets, level.members, no_sides
    )
    assert len(set(zip(child_scopes, child_nodes))) == len(child_nodes)
    assert (child_nodes[children] == level.members).all()
    assert (child_scopes[children] == scopes.repeat(np.diff(level.offsets))).all()


def test_a_sample_that_lost_a_member_or_is_too_short_must_be_read(small_graph):
    tier, listed = small_graph
    nodes.evict(tier.tables, np.array([1]))
    put_samples(tier, {2: [3, 4]}, 2)
    _, unread = expand_all(tier, create_overlay(tier), np.full(29, STORED), np.arange(2, 31))
    assert unread.tolist() == [slot for slot in range(2, 31) if slot == 2 or 1 in listed[slot][:3]]


def test_a_state_is_current_while_nothing_that_it_was_made_from_has_a_later_stamp(small_graph, rng):
    tier, listed = small_graph
    tables, states = tier.tables, create_states(tier).levels[1]
    overlay, scopes, visited = create_overlay(tier), np.full(60, STORED), np.tile(np.arange(1, 31), 2)

    def plan():
        level, _ = expand_all(tier, overlay, scopes, visited)
        changed = compute_change_stamps(tables, states, overlay, 1, level, NONE, NONE)
        return level, changed, Work(*list_work(tables, 1, level, np.zeros(60, np.int64), NONE, changed, np.arange(60)))

    def find_current():
        return expand_all(tier, overlay, scopes, visited, states)[0].rows[:30] > 0

    level, _, work = plan()
    assert work.references.tolist() == 2 * [~result for result in range(30)]
    assert split_runs(work.offsets, work.inputs) == [[slot, *listed[slot][:3]] for slot in range(1, 31)]
    assert (
        find_inputs(tables, overlay, create_miss_list(), False, scopes, *work[1:4])
        == tables.nodes["feature_row"][work.inputs]
    ).all()
    validity.store_states(tables, states, work.cache_writes, results := rng.standard_normal((30, 2), np.float32), 5)
    assert (states.values[plan()[0].rows[:30]] == results).all() and find_current().all()

    tier.counters["sequence"] = tables.nodes["edited"][7] = 6
    assert np.flatnonzero(~find_current()).tolist() == [6]
    tier.counters["sequence"] = tier.counters["last_node_change"] = 7
    tables.samples["changed"][9] = tables.nodes["features_changed"][4] = 7
    assert not find_current().any()
    level, changed, work = plan()
    stale = [slot in (4, 9) or 4 in listed[slot][:3] for slot in range(1, 31)]
    assert (level.rows[:30] == 0).tolist() == (changed[:30] == 7).tolist() == stale and OVERLAID not in changed
    assert work.cache_writes["slot"].tolist() == (1 + np.flatnonzero(stale)).tolist()


def test_each_missing_encoding_is_listed_once_and_a_full_level_takes_only_the_more_used(small_graph, rng):
    tier, _ = small_graph
    tables, tier_of_states = tier.tables, create_states(tier, rows=5)
    states, slots = tier_of_states.levels[0], np.array([1, 2, 1, 3, 4, 5, 6, 2])
    raw = np.append(tables.nodes["feature_row"][slots[:-1]], ~0)  # the request gives the last one other features
    offsets = np.array([0, 3, 6, 8])
    tables.nodes["uses"][1:7] = 5
    hashes = np.zeros(1, np.uint64)
    references, missing, _, keepers = find_encodings(tables, states, slots, raw, hashes, True)
    assert (missing[~references] == raw).all() and len(missing) == 7 and keepers["slot"].tolist() == [1, 2, 3, 4, 5, 6]
    validity.store_states(tables, states, keepers, encoded := rng.standard_normal((7, 2), np.float32), 5)
    assert has_encodings(tables, states, offsets, slots, raw).tolist() == [True, True, False]
    again, _, _, keepers = find_encodings(tables, states, slots, raw, hashes, True)
    assert (states.values[again[:6]] == encoded[~references[:6]]).all() and keepers["slot"].tolist() == [6]
    for uses, admitted in (5, False), (50, True):
        advance_epochs(tier_of_states)
        tables.nodes["uses"][6] = uses
        validity.store_states(tables, states, keepers, encoded, 5)
        assert has_encodings(tables, states, offsets, slots, raw)[2] == admitted


@pytest.mark.parametrize("self_count", [0, 1])
def test_gathering_reduces_rows_from_both_tables(rng, self_count):
    cached, scratch, center = (rng.standard_normal(shape, np.float32) for shape in ((9, 40), (4, 40), 35))
    offsets, references = compute_offsets(np.array([1, 5, 2, 1, 9])), rng.integers(-4, 9, size=18)
    rows = np.concatenate([cached, scratch[::-1]])[references, 5:]
    samples_of = [run[1 - self_count :] for run in np.split(rows, offsets[1:-1])]
    gathered = GatheredNeighbors(Rows(cached, scratch), slice(5, 40), offsets, references, self_count)
    for actual, reduce in [
        (gathered.mean(), lambda run: run.mean(axis=0)),
        (gathered.max(), lambda run: run.max(axis=0)),
        (gathered._replace(center=center).mean(), lambda run: run.mean(axis=0) - center),
    ]:
        np.testing.assert_allclose(actual, [reduce(run) if len(run) else np.zeros(35) for run in samples_of], atol=1e-6)


def test_a_node_with_several_runs_has_one_own_row(rng):
    cached = rng.standard_normal((9, 6), np.float32)
    offsets, references = np.array([0, 3, 4, 6, 9]), np.array([1, 5, 6, 1, 2, 7, 2, 8, 3])
    gathered = GatheredNeighbors(Rows(cached, cached[:0]), slice(2, 6), offsets, references, 0, run_count=2)
    own, means = gathered.gather_own_and_mean(slice(0, 2))
    np.testing.assert_array_equal(own, cached[[1, 2], :2])
    np.testing.assert_array_equal(gathered.gather_own(slice(0, 2)), own)
    expected = [cached[[5, 6], 2:].mean(axis=0), np.zeros(4), cached[7, 2:], cached[[8, 3], 2:].mean(axis=0)]
    np.testing.assert_allclose(means, expected, atol=1e-6)


def test_more_memory_never_gives_the_graph_or_any_level_less():
    shape, budgets = GraphShape(10**6, 14 * 10**6, 128, 7), np.geomspace(10**7, 10**10, 200).astype(int).tolist()
    limits = [allocate_graph_budget(budget, shape).limit_bytes for budget in budgets]
    rows = np.array([allocate_level_rows(budget, 10**6, [2088, 1064, 1064], [1], [2, 0]) for budget in budgets])
    assert (np.diff(limits) > 0).all() and (np.diff(rows, axis=0) >= -1).all()
    assert (rows @ [2088, 1064, 1064] <= budgets).all()


@pytest.mark.parametrize(
    ("membership", "file", "content"),
    [
        ("0::/pod/box", "pod/memory.max", "123456\n"),
        ("0::/", "memory.max", "123456\n"),
        ("0::/slice/unit", "slice/memory.high", "123456\n"),
        ("4:memory:/docker/1", "memory/memory.limit_in_bytes", "123456\n"),
        ("4:memory:/ecs/1/2", "memory/memory.stat", "cache 5\nhierarchical_memory_limit 123456\ntotal_rss 7\n"),
    ],
)
def test_the_default_size_follows_a_containers_limit(tmp_path, membership, file, content):
    assert 0 < compute_default_budget(4) <= compute_default_budget() < get_memory_limit() <= get_memory_limit(tmp_path)
    for name, text in ("proc/self/cgroup", membership), (f"sys/fs/cgroup/{file}", content):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert get_memory_limit(tmp_path) == 123456


@pytest.mark.parametrize("edit", [("first: int\n    second: int", "second: int\n    first: int"), ("'i4'", "'i8'")])
def test_a_cached_kernel_is_not_reused_after_an_imported_type_changes(tmp_path, edit):
    types = """
from typing import NamedTuple
import numpy as np
CELL = np.dtype('i4')
class Pair(NamedTuple):
    first: int
    second: int
"""
    (tmp_path / "sageserve_probe.py").write_text("""
import numpy as np
from sageserve_kernels.jit import kernel
from sageserve_probe_types import CELL, Pair
@kernel
def get_first(pair):
    return pair.first, np.zeros(1, CELL).itemsize
print(get_first(Pair(first=1, second=2)))
""")
    outputs = []
    for source in types, types.replace(*edit):
        (tmp_path / "sageserve_probe_types.py").write_text(source)
        outputs.append(subprocess.check_output([sys.executable, "-B", "sageserve_probe.py"], cwd=tmp_path, text=True))
    assert outputs == ["(1, 4)\n", "(1, 8)\n" if "i8" in edit[1] else "(1, 4)\n"]
