"""Small graphs that can be learned."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sageserve_tables.dataset import TEST, TRAIN, VAL, Dataset, Edges, Labels
from tests.support.reference import ReferenceGraph

DUMPS = Path(__file__).parents[1] / "fixtures/dumps"  # written by a release, and never regenerated
# A dense graph with a block of features for each kind: item:1 has the price 9, and user:1 the age 30.
BLOCK_DUMP = DUMPS / "blocks"


def create_communities(count=300, width=40, classes=3, seed=0, signal=0.25):
    """Most edges stay within a class, and a node's own features say little about it. The last five are isolated."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    features = rng.standard_normal((count, width)) + signal * rng.standard_normal((classes, width))[labels]
    pairs = np.sort(rng.integers(count - 5, size=(count * 16, 2)), axis=1)
    pairs = pairs[
        (pairs[:, 0] != pairs[:, 1]) & ((labels[pairs[:, 0]] == labels[pairs[:, 1]]) | (rng.random(len(pairs)) < 0.03))
    ]
    return Dataset.create_dense(
        [b"n%d" % index for index in range(count)],
        features.astype(np.float32),
        Edges.from_pairs(np.unique(pairs, axis=0)),
        labels=Labels(tuple("abcdefg"[:classes]), np.ones(count, np.bool_), labels),
        split=rng.choice([TRAIN, VAL, TEST], count, p=[0.6, 0.15, 0.25]).astype(np.int8),
    )


def replace_dense(data, **changes):
    """Rebuild a dense data set, with `changes` to the arguments of `Dataset.create_dense`."""
    arguments = {name: getattr(data, name) for name in ("ids", "features", "edges", "directed", "split")}
    return Dataset.create_dense(**arguments | {"labels": data.node_labels} | changes)


def as_update_arguments(data):
    ids = [node.decode() for node in data.ids]
    weights = (
        [()] * len(data.edges) if data.edges.explicit_weights is None else data.edges.explicit_weights[:, None].tolist()
    )
    edges = [(ids[source], ids[target], *weight) for (source, target), weight in zip(data.edges.endpoints, weights)]
    return {"nodes": [(node, row, [], None) for node, row in zip(ids, data.features)], "edges": edges}


def as_reference(data):
    return ReferenceGraph(data.directed).update(**as_update_arguments(data))


def write_dataset(data, directory):
    directory.mkdir(parents=True, exist_ok=True)
    ids, labels = (
        np.array([node.decode() for node in data.ids]),
        np.array(data.node_labels.names)[data.node_labels.values],
    )
    split = np.array(["train", "val", "test"])[data.split]
    features = {f"f{index}": column for index, column in enumerate(data.features.T)}
    pq.write_table(pa.table({"id": ids, "label": labels, "split": split, **features}), directory / "nodes.parquet")
    pq.write_table(
        pa.table({"source": ids[data.edges.sources], "target": ids[data.edges.targets]}), directory / "edges.parquet"
    )
    return directory
