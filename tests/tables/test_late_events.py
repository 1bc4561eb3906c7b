"""Rows and removals that arrive late, twice or in part."""

import itertools
import json

import pytest

from sageserve import api
from sageserve.errors import InvalidInputError, UnavailableError
from sageserve_client import Link, Nodes
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.writer import GraphWriter
from tests.support.commands import run_lines
from tests.support.record_datasets import write_tables

ORDERS = '[nodes.order]\nfile = "orders.csv"\ntime = "at"\nlinks = { buyer = "user" }'


def load_orders(directory, settings, **columns):
    return api.load(write_tables(directory, ORDERS, orders=columns), settings, watcher=api.QUIET).summary


def apply_lines(server, directory, *lines):
    (directory / "changes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return run_lines("apply", directory / "changes.jsonl", "--server", server.address)[-1]


def test_partial_rows_merge_to_the_same_node_in_every_order(serve_records):
    server = serve_records("memory")
    server.client.update(Nodes(["item:1", "item:2"], {"price": [1, 2]}))
    rows = [
        {"at": 1, "Amount": 1, "buyer": "ann", "item": 1},
        {"at": 2, "buyer": "bob", "item": 2},
        {"at": 3, "item": None},
        {"at": 4, "Amount": 4},
    ]
    for index, order in enumerate(itertools.permutations(rows)):
        for row in *order, order[0]:
            server.client.update(Nodes(f"order:{index}", row))
        (node,) = server.client.get_nodes(f"order:{index}")
        assert (node.values, node.time) == ({"Amount": 4, "buyer": "bob"}, "4")
        assert (node.links["order.buyer"].times, node.links["order.item"].ids) == (["4"], [])
    assert not check_graph(server.store).problems


def test_the_reply_counts_what_was_ignored_as_late(serve_records):
    client = serve_records("memory").client
    client.update(Nodes("item:1", {"price": 1}))
    client.update(Nodes("order:1", {"at": 5, "Amount": 5}), edges=[Link("user:1", "item:1", None, "views", 5)])
    filled = client.update(Nodes("order:1", {"at": 4, "buyer": "ann"}))
    assert (filled.nodes_changed, filled.nodes_late) == (1, 0)
    late = client.update(Nodes("order:1", {"at": 3, "Amount": 3}), edges=[Link("user:1", "item:1", None, "views", 3)])
    assert (late.nodes_changed, late.edges_changed, late.nodes_late, late.edges_late) == (0, 0, 1, 1)
    with pytest.raises(InvalidInputError, match="2 remove_node_times for 1 remove_node_ids"):
        client.update(remove_nodes="order:1", remove_node_times=[1, 2])


@pytest.mark.parametrize("source", ["file", "dump"])
def test_loading_older_rows_changes_no_key_and_is_counted(serve_records, tmp_path, source):
    server = serve_records("sqlite")
    settings = server.store_settings
    older = {"id": [1, 2], "at": [1, 1], "buyer": ["bob", "bob"], "Amount": [1, 1]}
    if source == "dump":
        load_orders(tmp_path / "older", settings, **older)
        api.dump(tmp_path / "dump", settings, watcher=api.QUIET)
        server.client.update(remove_nodes=["order:1", "order:2"])
    load_orders(tmp_path / "newer", settings, id=[1], at=[2], buyer=["ann"], Amount=[2])
    server.client.update(Nodes("order:2", {"at": 3, "Amount": 3}))
    if source == "dump":
        summary = api.load(tmp_path / "dump", settings, watcher=api.QUIET).summary
    else:
        summary = load_orders(tmp_path / "older", settings, **older)
    first, second = server.client.get_nodes(["order:1", "order:2"])
    assert (first.values, second.values) == ({"Amount": 2, "buyer": "ann"}, {"Amount": 3, "buyer": "bob"})
    assert (second.links["order.buyer"].times, summary.nodes_late) == (["3"], 2)


def test_a_dump_keeps_which_fields_a_late_row_may_still_fill(serve_records, tmp_path, settings_for):
    server, restored = serve_records("sqlite"), settings_for("redis")
    server.client.update(Nodes("order:1", {"at": 5, "Amount": None}))
    api.dump(tmp_path / "dump", server.store_settings, watcher=api.QUIET)
    api.load(tmp_path / "dump", restored, watcher=api.QUIET)
    with api.LocalClient(restored, server.models) as client:
        client.update(Nodes("order:1", {"at": 1, "Amount": 1, "buyer": "ann"}))
        assert client.get_nodes("order:1")[0].values == {"buyer": "ann"}


def test_apply_ignores_an_older_delete_and_keeps_a_key_beside_values(serve_records, tmp_path):
    server = serve_records("memory")
    view = {"source": "user:ann", "target": "item:1", "relation": "views"}
    counts = apply_lines(
        server,
        tmp_path,
        {"id": "item:1", "price": 1},
        {"id": "order:1", "values": {"Amount": 5}, "buyer": "ann", "at": 30},
        view | {"time": 30},
        {"op": "delete", "id": "order:1", "at": 10},
        {"op": "delete", "id": "order:1", "values": {"AT": 11}},
        {"op": "delete", "id": "order:1", "timestamp": 12},
        view | {"op": "delete", "time": 10},
    )
    assert [counts[name] for name in ("nodes_removed", "edges_removed", "nodes_late", "edges_late")] == [0, 0, 3, 1]
    assert server.client.get_nodes("order:1")[0].values == {"Amount": 5, "buyer": "ann"}
    deletes = [view | {"time": 30}, {"id": "order:1", "at": 30}, {"id": "item:1", "time": "2024-01-01"}]
    counts = apply_lines(server, tmp_path, *(line | {"op": "delete"} for line in deletes))
    assert (counts["nodes_removed"], counts["edges_removed"]) == (2, 1)
    with pytest.raises(InvalidInputError, match="twice, with different values"):
        apply_lines(server, tmp_path, {"id": "order:2", "values": {"buyer": "ann"}, "buyer": "bob"})


def test_after_an_interrupted_load_only_the_same_rows_may_reuse_their_numbers(settings_for, tmp_path, monkeypatch):
    settings = settings_for("sqlite")
    api.load(api.Graph.from_tables({"shop": {"id": [1], "size": [2]}}), settings, watcher=api.QUIET)
    monday = {"at": [1, 2], "buyer": ["ann", "bob"], "Amount": [1, 2]}
    write = GraphWriter.write

    def write_and_fail(writer, update):
        write(writer, update)
        raise UnavailableError("Connection lost.")

    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="stopped part-way"):
        patch.setattr(GraphWriter, "write", write_and_fail)
        load_orders(tmp_path / "data", settings, **monday)
    with pytest.raises(InvalidInputError, match="would overwrite the stored ones"):
        load_orders(tmp_path / "data", settings, **monday | {"Amount": [3, 4]})
    load_orders(tmp_path / "data", settings, **monday)
    assert not api.check(settings, watcher=api.QUIET).problems
    with pytest.raises(InvalidInputError, match="would overwrite the stored ones"):
        load_orders(tmp_path / "data", settings, **monday)
