"""A schema with one of everything, and random models, nodes and updates for it."""

from dataclasses import replace

import numpy as np

from sageserve_client import Link, Nodes
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.schema import Column, Kind, Relation, Schema
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.layer import LayerSpec
from sageserve_model_store.layers.steps import StepSpec
from sageserve_model_store.model import Model
from sageserve_model_store.spec import ColumnSpec, KindSpec, ModelSpec, SideSpec
from sageserve_model_store.versions import ModelStore
from sageserve_server.settings import ServerSettings
from tests.support.record_reference import SECOND, RecordReference, compute_tokens
from tests.support.reference import assert_same_vectors
from tests.support.samples import choose_some
from tests.support.serving import Background

ITEM_COLUMNS = Column("price", "number"), Column("colour", "category"), Column("tags", "list"), Column("about", "text")
SCHEMA = Schema(
    (
        Kind("user", implicit=True),
        Kind("item", (*ITEM_COLUMNS, Column("shape", "vector", 3), Column("in_stock", "flag"))),
        Kind("order", (Column("Amount", "number"),), timed=True, time_column="at", unused=("label",)),
    ),
    (
        Relation("order.buyer", "order", "user", timed=True, key_column="buyer"),
        Relation("order.item", "order", "item", timed=True, key_column="item"),
        Relation("likes", "user", "item"),
        Relation("views", "user", "item", timed=True),
        Relation("follows", "user", "user", directed=True),
        Relation("similar", "item", "item"),
    ),
    counted_time=True,
)
WORDS = ["red", "green", "blue", "old", "new", "unseen"]


def create_record_model(schema=SCHEMA, fanouts=(3, 2), aggregator="mean", seed=0, summarized=True, **head):
    rng, dim = np.random.default_rng(seed), 8
    kinds = tuple(
        KindSpec(
            kind.name,
            tuple(map(_create_column_spec, kind.columns)),
            tuple(_create_side_spec(schema, side, summarized) for side in sides if side.sampled),
        )
        for kind, sides in zip(schema.kinds, schema.sides_by_kind)
    )
    known = [
        ("item", {"colour": word, "tags": [word], "about": word}, f"item:{at}") for at, word in enumerate(WORDS[:-1])
    ]
    known += [("user", {}, f"user:{number}") for number in range(8)]
    vocabulary = {
        token for kind, values, node in known for token, _ in compute_tokens(kind, ITEM_COLUMNS, node, values)
    }
    hidden_width = 6 if "pool" in aggregator or aggregator == "lstm" else 0
    spec = ModelSpec(
        0,
        tuple(
            LayerSpec(aggregator, dim, dim, fanout, hidden_width, relu=False, steps=(StepSpec("tanh"),))
            for fanout in reversed(fanouts)
        ),
        kinds=kinds,
        encoder=(StepSpec("linear", dim),),
        after_tokens=(StepSpec("tanh"),),
        token_count=len(vocabulary),
        half_life=schema.half_life,
        age_unit=SECOND,
        age_step=0.6,
        **{"classifier": ClassifierSpec(("no", "yes"), False, 0, (StepSpec("linear", 2),))} | head,
    )
    weights = {
        name: np.float32(rng.standard_normal(shape) / max(1, shape[0]) ** 0.5)
        for name, shape in spec.compute_shapes().items()
    }
    return Model(spec, weights | {"vocabulary": np.array(sorted(vocabulary), np.uint64)})


def _create_column_spec(column):
    steps = {"number": 2, "flag": 1}.get(column.type, 0)
    median = 0.7 if column.type == "number" else None
    return ColumnSpec(column.name, column.type, column.width or steps, steps > 0, flags_missing=True, median=median)


def _create_side_spec(schema, side, summarized):
    relation = schema.relations[side.relation]
    spec = SideSpec(side.name, schema.kinds[side.neighbor].name, schema.symmetric[side.relation], relation.timed)
    return replace(spec, summarized=True, windows=(1,) * relation.timed) if summarized else spec


def list_stored(graph, kind):
    return [node for node in graph.values if node.startswith(f"{kind}:")]


def create_random_item(rng):
    values = {
        "price": float(rng.standard_normal()),
        "colour": str(rng.choice(WORDS)),
        "tags": rng.choice(WORDS, 2).tolist(),
        "about": ", ".join(rng.choice(WORDS, 3)).title(),
        "shape": np.float32(rng.standard_normal(3)),
        "in_stock": bool(rng.integers(2)),
    }
    return {
        name: value if rng.random() < 0.85 else None
        for name, value in values.items()
        if rng.random() < 0.8 or name == "price"
    }


def create_random_time(rng):
    """Few enough that many edges tie."""
    return int(rng.integers(1, 40)) if rng.random() < 0.8 else None


def create_random_weight(rng):
    return float(np.float32(10 ** rng.uniform(-1, 1))) if rng.random() < 0.3 else None


def create_random_row(rng, graph):
    """A new node or a stored one, of any kind, with some of its values, keys and links."""
    kind = str(rng.choice(["user", "item", "order"]))
    is_new = rng.random() < 0.5 or not list_stored(graph, kind)
    node = f"{kind}:new{rng.integers(10**6)}" if is_new else choose_some(rng, list_stored(graph, kind), 1, 1)[0]
    users, items = [*list_stored(graph, "user"), f"user:stranger{rng.integers(10**6)}"], list_stored(graph, "item")
    if kind == "order":
        buyer, item = (choose_some(rng, ids, 1, 1)[0].partition(":")[2] for ids in (users, items))
        values = {"Amount": float(rng.standard_normal()), "buyer": buyer, "item": item if rng.random() < 0.9 else None}
        return (
            node,
            {k: v for k, v in values.items() if k == "Amount" or rng.random() < 0.8},
            create_random_time(rng),
            [],
        )
    choices = (
        [("likes", items), ("views", items), ("follows", users)]
        if kind == "user"
        else [("likes", users), ("views", users), ("similar", items)]
    )
    links = []
    for name, ids in choices:
        weighted, timed = rng.random() < 0.3, name == "views"
        for other in dict.fromkeys(choose_some(rng, ids, 4, int(name == "likes"))):
            links.append(
                (
                    name,
                    other,
                    (create_random_weight(rng) or 1.0) if weighted else None,
                    create_random_time(rng) if timed else None,
                )
            )
    return node, create_random_item(rng) if kind == "item" and (is_new or rng.random() < 0.5) else None, None, links


def create_random_link(rng, graph):
    relation = SCHEMA.relations[rng.integers(2, 6)]
    source, target = (
        choose_some(rng, list_stored(graph, kind), 1, 1)[0] for kind in (relation.source, relation.target)
    )
    return source, target, create_random_weight(rng), relation.name, create_random_time(rng) if relation.timed else None


def create_random_edits(rng, graph):
    removed = (
        choose_some(rng, graph.values, 2)
        if rng.random() < 0.3 and len(list_stored(graph, "item")) > 8 < len(list_stored(graph, "user"))
        else []
    )
    left = graph.copy().update(remove_nodes=removed)
    cuts = [(source, target, None, name, None) for name, source, target in choose_some(rng, graph.edges, 3)]
    edges = [create_random_link(rng, left) for _ in range(rng.integers(1, 5))]
    return {"nodes": [create_random_row(rng, left)], "edges": edges, "remove_nodes": removed, "remove_edges": cuts}


def as_nodes(nodes):
    names = sorted({link[0] for *_, links in nodes for link in links})

    def column(part, blank=None):
        return {
            name: [[link[part] or blank for link in links if link[0] == name] for *_, links in nodes] for name in names
        }

    # A list of weights is for all of a relation's neighbours, or for none.
    weights = {name: [own if all(own) else [] for own in lists] for name, lists in column(2).items()}
    by_relation = {"neighbors": column(1), "weights": weights, "neighbor_times": column(3, "")} if names else {}
    return Nodes(
        [node[0] for node in nodes], [node[1] or {} for node in nodes], times=[node[2] for node in nodes], **by_relation
    )


def to_client_arguments(nodes, edges, remove_nodes, remove_edges):
    """An update's arguments, from the form that the reference takes."""
    return {
        "nodes": as_nodes(nodes) if nodes else None,
        "edges": [Link(*edge) for edge in edges],
        "remove_nodes": remove_nodes,
        "remove_edges": [Link(*edge) for edge in remove_edges],
    }


class RecordServer(Background):
    """A real server, and the reference graph that is changed with it."""

    def __init__(self, store, store_settings, models, schema=SCHEMA, model=None, **settings):
        store.create(GraphHeader(schema))
        self.store, self.graph, self.model = store, RecordReference(schema), model or create_record_model(schema)
        self.store_settings, self.models = store_settings, models
        ModelStore(models).publish(self.model)
        super().__init__(ServerSettings(store_settings, models, port=0, **settings))

    def update(self, nodes=(), edges=(), remove_nodes=(), remove_edges=()):
        result = self.client.update(**to_client_arguments(nodes, edges, remove_nodes, remove_edges))
        self.graph.update(nodes, edges, remove_nodes, remove_edges)
        return result

    def fill(self, rng, size=14):
        items = [(f"item:{number}", create_random_item(rng), None, []) for number in range(size)]
        self.update(items + [(f"user:{number}", None, None, []) for number in range(size)])
        self.update(edges=[create_random_link(rng, self.graph) for _ in range(12 * size)])
        for _ in range(2 * size):
            self.update([create_random_row(rng, self.graph)])
        return self

    def assert_stored_vectors_are_right(self):
        ids = list(self.graph.values)
        assert_same_vectors(self.client.embed(ids).vectors, self.graph.embed(self.model, ids))
