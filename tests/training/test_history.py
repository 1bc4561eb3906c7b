"""The trees and the rows that training samples as of a time."""

from dataclasses import replace
from time import process_time

import numpy as np
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.api.datasets import read_dataset
from sageserve_graph_store.records import decode_values
from sageserve_graph_store.timestamps import SECOND
from sageserve_model_store.layers.summaries import SIDE
from sageserve_training.samplers.history import History
from sageserve_training.samplers.visibility import create_views
from sageserve_training.training_graph import get_row_inputs
from tests.support.row_replay import LAST_TIME, Replay, create_tables, to_graph

FANOUT = 3


def sample_trees(history, nodes, times, keep=0, depth=2):
    data = history.data
    sides = np.zeros((len(data.schema.kinds), max(map(len, data.schema.sides_by_kind))), SIDE)
    sides["adjacency_index"] = range(sides.shape[1])
    for kind, kind_sides in enumerate(data.schema.sides_by_kind):
        sides["fanout"][kind, : len(kind_sides)] = FANOUT
    kinds, hidden = np.arange(len(sides)), np.zeros(len(data.edges), np.bool_)
    return history.sample(nodes, times * SECOND, kinds, [sides] * depth, hidden, keep=keep * SECOND)


def to_nested_lists(data, trees):
    """Return each seed's tree: a list of (side, subtree), whose leaves are (id, cells)."""
    records = get_row_inputs(data, trees.leaves, trees.leaf_rows).values.tolist()
    subtrees = [
        (data.ids[node].decode(), decode_values(record, data.schema.kinds[data.kinds[node]]))
        for node, record in zip(trees.leaves, records)
    ]
    for samples, members in trees.levels:
        pairs = [(side, subtrees[member]) for side, member in zip(samples.sides.tolist(), members)]
        subtrees = [pairs[start:end] for start, end in zip(samples.offsets, samples.offsets[1:])]
    return subtrees


def build_expected_tree(schema, replay, node, depth):
    if not depth:
        return node, replay.get_cells(node)
    members = [(-1, node)] + [
        (index, member)
        for index, side in enumerate(schema.sides_by_kind[schema.get_kind(node.encode())])
        for member in replay.sample_side(node, schema.relations[side.relation].name, side.number % 2, FANOUT)
    ]
    return [(index, build_expected_tree(schema, replay, member, depth - 1)) for index, member in members]


@pytest.mark.parametrize("seed", range(8))
def test_a_sample_has_the_rows_and_edges_of_a_replay_up_to_its_time(seed):
    tables = create_tables(np.random.default_rng(seed))
    data = read_dataset(to_graph(tables), QUIET, with_labels=False)
    nodes = np.arange(len(data.ids)).repeat(LAST_TIME + 1)
    times = np.tile(np.arange(1, LAST_TIME + 2), len(data.ids))
    for keep, sees_own_row in (0, False), (0, True), (2, seed % 2 == 0):
        data = replace(data, labels_own_rows=sees_own_row)
        trees = to_nested_lists(data, sample_trees(History(data), nodes, times, keep))
        for node, time, tree in zip(nodes, times, trees):
            node_id = data.ids[node].decode()
            replay = Replay(tables, node_id, time, keep, sees_own_row)
            assert tree == build_expected_tree(data.schema, replay, node_id, 2), (node_id, time, keep, sees_own_row)


@pytest.mark.parametrize(("keep", "item_count"), [(0, 10**9), (1, 10**9), (0, 1)])
def test_a_key_with_many_events_costs_no_more_than_one_with_few(keep, item_count):
    """With `keep`, or with one repeated pair, a sample is never full, so its length does not end the search."""

    def measure_seconds(event_count):
        times = np.arange(event_count)
        edges = {"source": ["hub"] * event_count, "target": (times % item_count).astype(str), "time": times}
        data = read_dataset(api.Graph.from_tables(None, edges), QUIET, with_labels=False)
        history, nodes = History(data), np.full(900, data.ids.index(b"hub"))
        durations = []
        for _ in range(5):
            start = process_time()
            sample_trees(history, nodes, event_count - np.arange(900), keep, depth=1)
            durations.append(process_time() - start)
        return min(durations)

    assert measure_seconds(100_000) < 10 * measure_seconds(1000)


def test_keep_counts_back_from_the_clock_for_a_seed_with_no_time():
    edges = {"source": ["a"] * 4, "target": ["b", "c", "d", "e"], "time": [10, 20, 21, 9_000_000]}
    data = read_dataset(api.Graph.from_tables(None, edges), QUIET, with_labels=False)
    assert create_views(data, np.array([0]), None, 5 * SECOND)["min_time"].tolist() == [16 * SECOND + 1]
