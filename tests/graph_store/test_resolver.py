"""The compiled resolver, through the writer, against an oracle in plain Python."""

from dataclasses import replace

import numpy as np
import pytest

from sageserve.errors import NotFoundError
from sageserve.limits import Limits
from sageserve_graph_store import records
from sageserve_graph_store.backends.memory import MemoryStore
from sageserve_graph_store.edits import Edits, Link, Row
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.mutation_types import ADD_WEIGHT, ADD_WEIGHT_IF_NEWER, RAISE_WEIGHT
from sageserve_graph_store.reader import read_links
from sageserve_graph_store.resolver import resolve
from sageserve_graph_store.schema import Column, Kind, Relation, Schema
from sageserve_graph_store.store import Query
from sageserve_graph_store.timestamps import SECOND
from sageserve_graph_store.update import Update
from sageserve_graph_store.writer import GraphWriter
from tests.support.resolver_oracle import OracleGraph

COLUMNS = tuple(Column(name, "category") for name in "abcdef")
SCHEMA = Schema(
    (
        Kind("user", implicit=True),
        Kind("item", COLUMNS[:2]),
        Kind("order", COLUMNS, timed=True),
        Kind("line", COLUMNS[:1], timed=True, time_from="order"),
    ),
    (
        Relation("order.buyer", "order", "user", timed=True, key_column="buyer"),
        Relation("order.items", "order", "item", timed=True, key_column="items", key_separators=";"),
        Relation("line.order", "line", "order", timed=True, key_column="order"),
        Relation("item.maker", "item", "user", key_column="maker"),
        Relation("views", "user", "item", timed=True),
        Relation("follows", "user", "user", directed=True),
        Relation("similar", "item", "item"),
        Relation("related", "order", "order", timed=True),
        Relation("buys", "user", "item", timed=True, repeats="sum"),
        Relation("meets", "user", "user", repeats="count"),
    ),
)
IDS = {kind.name: [f"{kind.name}:{number}".encode() for number in range(5)] for kind in SCHEMA.kinds}


def choose(rng, items):
    return items[rng.integers(len(items))]


def create_time(rng):
    if rng.random() < 0.01:  # far ahead as a counter, and the last also as a date
        return choose(rng, [500, 600, 10**4, 10**6, 4 * 10**9]) * SECOND
    return int(rng.integers(1, 30)) if rng.random() < 0.7 else None


def create_link(rng):
    relation = SCHEMA.relations[number := int(rng.integers(4, 10))]
    endpoints = choose(rng, IDS[relation.source]), choose(rng, IDS[relation.target])
    return Link(
        number, *endpoints, choose(rng, [None, None, 1.0, 0.5, 4.0]), create_time(rng) if relation.timed else None
    )


def create_row(rng):
    kind = SCHEMA.kinds[number := int(rng.integers(4))]
    node, time = choose(rng, IDS[kind.name]), create_time(rng) if kind.timed else None
    if rng.random() < 0.15:
        return Row(node, number, time=time)
    share = choose(rng, [0.4, 1])
    columns = [column for column in range(len(kind.columns)) if rng.random() < share]
    cells = b"".join(records.pack_cell(column, b"x" * rng.integers(7)) for column in columns)
    keys = {
        key: list(
            {choose(rng, IDS[SCHEMA.relations[key].target]): 0 for _ in range(rng.integers(3 if key == 1 else 2))}
        )
        for key in SCHEMA.list_key_relations(kind.name)
        if rng.random() < share
    }
    links = [Link(key, node, target) for key, targets in keys.items() for target in targets]
    links += [link for link in (create_link(rng) for _ in range(6)) if node in link[1:3]]
    return Row(node, number, columns, cells, time, keys, links)


def create_edits(rng):
    removed = [choose(rng, choose(rng, list(IDS.values()))) for _ in range(choose(rng, [0, 0, 1, 2]))]
    return Edits(
        [create_row(rng) for _ in range(rng.integers(5))],
        [create_link(rng) for _ in range(rng.integers(4))],
        removed,
        [create_link(rng) for _ in range(rng.integers(3))],
        [create_time(rng) for _ in removed],
        create_time(rng) if rng.random() < 0.2 else None,
        accumulation=choose(rng, [ADD_WEIGHT, ADD_WEIGHT_IF_NEWER, RAISE_WEIGHT]),
    )


def create_store(schema):
    store = MemoryStore()
    store.create(GraphHeader(schema))
    return store


@pytest.mark.parametrize("seed", range(12))
def test_batches_of_updates_give_the_oracles_records_edges_and_counts(seed):
    schema = replace(SCHEMA, counted_time=seed % 2 == 1)
    if seed >= 8:
        schema = replace(schema, kinds=tuple(replace(kind, implicit=True) for kind in schema.kinds))
    rng, store, oracle = np.random.default_rng(seed), create_store(schema), OracleGraph(schema)
    writer = GraphWriter(store, Limits())
    for _ in range(60):
        updates = [Update(edits=create_edits(rng), skip_unknown=rng.random() < 0.8) for _ in range(rng.integers(1, 6))]
        for update, outcome in zip(updates, writer.write_together(updates)):
            expected = oracle.apply(update.edits, update.skip_unknown)
            assert (None if isinstance(outcome, NotFoundError) else outcome[1:]) == expected
        ids = sorted(node for page in store.scan() for node in page)
        assert ids == sorted(oracle.times) and store.ensure_applied().clock_state == (oracle.clock, oracle.future_time)
        assert store.read(Query(features=ids)).features == list(map(oracle.encode_record, ids))
        assert {link[:3]: link[3:] for page in read_links(store, SCHEMA, ids) for link in page} == oracle.edges
    assert oracle.edges and not check_graph(store).problems
    assert len(resolve._resolve.signatures) == 1, "another signature would be compiled during a call"


def test_one_row_given_twice_in_an_update_keeps_only_its_later_key():
    store = create_store(SCHEMA)
    rows = [Row(b"order:1", 2, (), b"", 5, {0: [user]}, [Link(0, b"order:1", user)]) for user in IDS["user"][:2]]
    GraphWriter(store, Limits()).write(Update(edits=Edits(rows)))
    assert [link.target for page in read_links(store, SCHEMA, IDS["user"]) for link in page] == [b"user:1"]


def test_many_merges_into_one_large_record_outgrow_the_first_workspace():
    store, large = create_store(SCHEMA), records.pack_cell(0, b"x" * 5000)
    rows = [
        Row(b"item:1", 1, [0], large),
        *(Row(b"item:1", 1, [1], records.pack_cell(1, b"%d" % n)) for n in range(50)),
    ]
    GraphWriter(store, Limits()).write(Update(edits=Edits(rows)))
    assert store.read(Query(features=[b"item:1"])).features[0].endswith(large + records.pack_cell(1, b"49"))


def test_an_update_may_change_the_keys_of_many_rows_and_of_one_row_many_times():
    writer = GraphWriter(create_store(SCHEMA), Limits())

    def write_keys(pairs):
        rows = [Row(order, 2, (), b"", None, {0: [user]}, [Link(0, order, user)]) for order, user in pairs]
        counts = writer.write(Update(edits=Edits(rows))).counts
        return counts.edges_removed, counts.edges_added

    orders = [b"order:%d" % index for index in range(2000)]
    assert write_keys((order, b"user:ann") for order in orders) == (0, 2000)
    assert write_keys((order, b"user:bob") for order in orders) == (2000, 2000)
    assert write_keys((b"order:0", b"user:%d" % index) for index in range(2000)) == (2000, 2000)
