"""One graph and one model, stored as dense rows and as records, give the same counts, samples and vectors."""

from dataclasses import replace

import numpy as np
import pytest

from sageserve.limits import Limits
from sageserve_engine.engine import create_engine
from sageserve_engine.request import Request
from sageserve_graph_store.backends.memory import MemoryStore
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.writer import GraphWriter
from sageserve_kernels.ids import Ids
from sageserve_model_store.encoders.inputs import compute_id_tokens, compute_salt
from sageserve_model_store.layer import LayerSpec
from sageserve_model_store.layers.steps import StepSpec
from sageserve_model_store.model import Model
from sageserve_model_store.spec import ColumnSpec, KindSpec, ModelSpec, SideSpec
from tests.support.reference import assert_same_vectors
from tests.support.samples import as_update, to_node_batch

WIDTH = 4


def create_models(rng, aggregator, side, has_tokens):
    """Return the same model for a dense vector, and for a record's vector column."""
    layers = tuple(LayerSpec(aggregator, WIDTH, WIDTH, fanout, 3 * ("pool" in aggregator), False) for fanout in (2, 3))
    tokens = compute_id_tokens(compute_salt(""), Ids.from_list([b"n1", b"n2", b"new"]).compute_hashes())
    encoder = {"encoder": (StepSpec("linear", WIDTH),), "token_count": 3} if has_tokens else {}
    spec = ModelSpec(0, layers, kinds=(KindSpec("", (ColumnSpec("features", "vector", WIDTH),), (side,)),), **encoder)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in spec.compute_shapes().items()}
    weights |= {"vocabulary": np.sort(tokens)} if has_tokens else {}
    dense_spec = replace(spec, feature_width=WIDTH, kinds=(KindSpec("", sides=(side,)),))
    return Model(dense_spec, weights | {"scaling.column": np.arange(WIDTH, dtype=np.float32)}), Model(spec, weights)


def create_node(rng, name, names):
    neighbors = rng.choice(names, rng.integers(6)).tolist()
    weights = rng.choice([0.5, 1, 4], len(neighbors)).tolist() if rng.random() < 0.3 else None
    return name, rng.standard_normal(WIDTH, np.float32), neighbors, weights


@pytest.mark.parametrize(
    ("aggregator", "directed", "side_options", "has_tokens"),
    [
        ("mean", False, {}, False),
        ("selfmaxpool", True, {}, True),
        ("gcn", False, {"summarized": True, "windows": (1,)}, True),
    ],
)
def test_both_codecs_give_the_same_counts_samples_and_vectors(rng, aggregator, directed, side_options, has_tokens):
    dense = Schema.create_dense(WIDTH, directed=directed)
    stores = MemoryStore(), MemoryStore()
    for store, schema in zip(stores, (dense, replace(dense, is_dense=False))):
        store.create(GraphHeader(schema))
    models = create_models(rng, aggregator, SideSpec("edges", "", not directed, **side_options), has_tokens)
    engines = [create_engine(store, model, 10**7) for store, model in zip(stores, models)]
    names = [f"n{number}" for number in range(15)]
    for _ in range(20):
        nodes = [create_node(rng, name, names) for name in rng.choice(names, 6, replace=False).tolist()]
        edges, removed_edges = (list(map(tuple, rng.choice(names, (8, 2)).tolist())) for _ in range(2))
        update = as_update(nodes, edges, rng.choice(names, rng.integers(2)).tolist(), removed_edges, skip_unknown=True)
        first, second = (GraphWriter(store, Limits()).write(update) for store in stores)
        assert first[1:] == second[1:]

        nodes = [create_node(rng, name, names) for name in ("new", "n1")] + [(name, None, [], None) for name in names]
        request = Request(to_node_batch(nodes), skip_unknown_neighbors=True, skip_unknown_nodes=True, explain=True)
        first, second = (engine.embed(request) for engine in engines)
        assert_same_vectors(first.vectors, second.vectors)
        assert first.unknown_neighbors == second.unknown_neighbors
        assert [list(each()) for each in first.neighborhoods.values()] == [
            list(each()) for each in second.neighborhoods.values()
        ]
