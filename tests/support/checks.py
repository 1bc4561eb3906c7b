"""Comparing a store with the reference graph."""

import numpy as np

from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.reader import read_nodes
from sageserve_graph_store.snapshot import count_edges


def assert_store_matches(store, graph):
    head, edge_count = count_edges(store)
    ids = sorted({node for page in store.scan() for node in page})
    assert [node.decode() for node in ids] == sorted(graph.features, key=str.encode)
    assert (head.node_count, edge_count) == (len(graph.features), graph.edge_count)
    for node, (row, (stored,)) in zip(
        map(bytes.decode, ids), read_nodes(store, store.read_header().schema, ids, 0, 10**6)[1]
    ):
        neighbors = graph.sample(node, None)
        assert row == graph.features[node].tobytes()
        assert [neighbor.decode() for neighbor in stored.ids] == neighbors
        assert stored.weights.tolist() == np.float32([graph.sources[node][other] for other in neighbors]).tolist()
    report = check_graph(store)
    assert report.counts_checked and not report.problems, report
