"""`serve --keep` removes what is old, and never most of a graph or a node that is still in use."""

import time
from dataclasses import replace

import numpy as np
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_client import Link, Nodes
from sageserve_graph_store.expiry import Expiry, ExpiryPlan
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.schema import Column, Kind, Relation, Schema
from sageserve_graph_store.timestamps import DAY, SECOND, format_duration, parse_duration
from sageserve_model_store.versions import ModelStore
from tests.support.commands import run, run_json
from tests.support.processes import wait_until
from tests.support.record_samples import SCHEMA, create_record_model
from tests.support.samples import create_random_graph, create_random_model

DATED_SCHEMA = replace(SCHEMA, counted_time=False)
CARD_SCHEMA = Schema(
    tuple(Kind(name, (Column("x", "number"),), timed=True, time_column="at") for name in ("owner", "card", "payment")),
    (
        Relation("card.owner", "card", "owner", timed=True, key_column="owner"),
        Relation("payment.card", "payment", "card", timed=True, key_column="card"),
        Relation("payment.previous", "payment", "payment", timed=True, key_column="previous"),
        Relation("visits", "owner", "card", timed=True),
    ),
    counted_time=True,
)


def create_plan(expiry):
    list(expiry.fill_plan(plan := ExpiryPlan(expiry.compute_cutoff())))
    return plan


def list_ids(store):
    return {node.decode() for page in store.scan() for node in page}


def list_warnings(caplog, event):
    return [record.fields["reason"] for record in caplog.records if record.msg == event]


def add_orders(client, steps):
    client.update(Nodes([f"order:{step}" for step in steps], {"at": list(steps), "Amount": list(steps)}))


@pytest.fixture
def card_graph(store_settings, store, cleanup):
    store.create(GraphHeader(CARD_SCHEMA))
    client = cleanup.enter_context(api.StoreClient(store_settings))
    client.update(Nodes(["owner:active", "owner:idle", "owner:visitor"], {"x": [1] * 3, "at": [1] * 3}))
    client.update(Nodes(["card:active", "card:idle"], {"owner": ["active", "idle"], "at": [2, 2]}))
    rows = {"card": ["idle", "active", "active"], "previous": [None, "1", "2"], "at": [3, 4, 1000]}
    client.update(Nodes(["payment:1", "payment:2", "payment:3"], rows))
    client.update(edges=[Link("owner:visitor", "card:active", None, "visits", 990)])
    return client


def test_only_the_last_90_days_are_kept(serve_records):
    server = serve_records(schema=DATED_SCHEMA, keep="90d")
    client, now = server.client, time.time()
    ages = [1, *range(1000, 1009)]
    client.update(
        Nodes(
            [f"item:{age}" for age in ages] + ["order:old"], [{"price": 1}] * 10 + [{"buyer": "gone", "at": now - 1e8}]
        ),
        edges=[Link("user:1", f"item:{age}", 2, "views", now - age * 86_400) for age in ages]
        + [Link("user:1", "item:1001", None, "likes")],
    )
    with api.LocalClient(server.store_settings, server.models) as other:
        expiry = Expiry(server.store, "90d")
        plan = create_plan(expiry)
        assert [sum(expiry.execute_plan(plan)) for _ in range(2)] == [11, 0]  # as two servers would
        samples = other.embed("user:1", explain=True).samples[0]
    neighbors = {sample.relation: sample.neighbor_ids for sample in samples if sample.hop == 1}
    assert (neighbors["views"], neighbors["likes"]) == (["item:1"], ["item:1001"])
    assert client.get_nodes(["order:old", "user:gone"], skip_unknown_nodes=True) == [None, None]
    assert not check_graph(server.store).problems


def test_an_old_node_stays_with_its_keys_while_a_retained_event_links_to_it(card_graph, store):
    expiry = Expiry(store, "100")
    plan = create_plan(expiry)
    assert sum(expiry.execute_plan(plan)) == plan.expired_count == 3
    # payment:2 is retained by payment:3, but does not retain payment:1 in turn, or a chain would never expire.
    assert list_ids(store) == {"owner:active", "owner:visitor", "card:active", "payment:2", "payment:3"}
    assert card_graph.info().edge_count == 5


def test_a_link_that_arrives_after_planning_retains_its_target(card_graph, store):
    expiry = Expiry(store, "100")
    plan = create_plan(expiry)
    card_graph.update(Nodes("payment:4", {"card": "idle", "at": 1001}))
    assert sum(expiry.execute_plan(plan)) == 1
    assert {"card:idle", "owner:idle"} <= list_ids(store)


def test_under_an_endless_stream_the_graph_levels_off(serve_records):
    client = serve_records(model=create_record_model(keep=50 * SECOND), keep="50", allow_mass_expiry=True).client
    for start in range(1, 600, 100):
        steps = range(start, start + 100)
        client.update(Nodes([f"order:{step}" for step in steps], {"at": list(steps), "buyer": list(steps)}))
    wait_until(lambda: (client.info().node_count, client.info().edge_count) == (2 * 51, 51))


def test_a_minority_expires_by_default_and_wrong_counters_remove_nothing(serve_records, caplog):
    client = serve_records(model=create_record_model(keep=10 * SECOND), keep="80").client
    steps = list(range(1, 101))
    client.update(Nodes([f"order:{step}" for step in steps], {"at": steps, "Amount": steps}))
    wait_until(lambda: client.info().node_count == 81)
    client.update(Nodes("order:typo", {"at": 20250204, "Amount": 1}))
    client.update(Nodes("order:110", {"at": 110, "Amount": 1}))
    wait_until(lambda: client.info().node_count == 73)
    client.update(Nodes("order:second-typo", {"at": 20250205, "Amount": 1}))  # which confirms the first
    (record,) = wait_until(lambda: [record for record in caplog.records if record.msg == "expiry_refused"])
    assert "72 of the graph's 74" in record.fields["reason"] and client.info().node_count == 74


def test_a_graph_of_old_data_is_not_emptied(serve_records, caplog):
    client = serve_records(schema=DATED_SCHEMA, model=create_record_model(keep=20 * SECOND), keep="20s").client
    client.update(Nodes([f"order:{day}" for day in range(1, 10)], {"at": [f"2020-01-0{day}" for day in range(1, 10)]}))
    wait_until(lambda: any(record.msg == "expiry_refused" for record in caplog.records))
    assert (client.info().node_count, client.info().schema.newest_time) == (9, "2020-01-09T00:00:00Z")
    assert "from the graph's clock, which is at 2020-01-09" in list_warnings(caplog, "expiry_limited_by_model")[0]


def test_history_that_a_promoted_or_pinned_model_reads_does_not_expire(serve_records, caplog, monkeypatch):
    server = serve_records("memory", keep="60")
    client, models = server.client, ModelStore(server.models)
    add_orders(client, range(1, 101))
    (reason,) = wait_until(lambda: list_warnings(caplog, "expiry_limited_by_model"))
    assert "`keep` is 60, but model version 1 reads all history" in reason and "Train a model with `keep` 60" in reason

    models.promote(models.publish(create_record_model(keep=80 * SECOND)))
    wait_until(lambda: client.info().keep == 80)
    time.sleep(1.5)
    assert client.info().node_count == 100, "version 1 is still pinned"
    monkeypatch.setattr("sageserve_server.models._PINNED_IDLE_SECONDS", 0)
    wait_until(lambda: client.info().node_count == 81)
    _, reason = list_warnings(caplog, "expiry_limited_by_model")
    assert "`keep` is 60, but model version 2 reads 80 of history" in reason

    with models.lock_loaded(1):  # as another worker that has pinned it does
        add_orders(client, range(101, 111))
        time.sleep(1.5)
        assert client.info().node_count == 91
    wait_until(lambda: client.info().node_count == 81)
    assert run_json("models", "show", 2, "--models", server.models)["keep"] == 80
    assert "all history" in run("models", "show", 1, "--models", server.models)


def test_a_pass_stops_when_a_model_that_reads_more_is_promoted(serve_records, monkeypatch, caplog):
    server = serve_records("memory", model=create_record_model(keep=60 * SECOND), keep="60")
    fill_plan, models = Expiry.fill_plan, ModelStore(server.models)

    def fill_plan_and_promote(expiry, plan):
        yield from fill_plan(expiry, plan)
        if plan.expired_count:
            models.promote(models.publish(create_record_model()))

    monkeypatch.setattr(Expiry, "fill_plan", fill_plan_and_promote)
    add_orders(server.client, range(1, 101))
    wait_until(lambda: list_warnings(caplog, "expiry_limited_by_model"))
    assert server.client.info().node_count == 100


@pytest.mark.parametrize(
    ("text", "counted", "expected"),
    [
        ("30m", False, 1800 * SECOND),
        ("30 min", False, 1800 * SECOND),
        ("90D", False, 90 * DAY),
        ("90", True, 90 * SECOND),
    ],
)
def test_a_duration_is_parsed(text, counted, expected):
    assert parse_duration(text, "keep", counted) == expected
    assert parse_duration(format_duration(expected, counted), "keep", counted) == expected


@pytest.mark.parametrize(("text", "message"), [("6M", "minutes or months"), ("90", "Add a unit"), ("6mo", "expected")])
def test_an_ambiguous_duration_is_refused_for_keep_and_for_half_life(serve_records, tmp_path, text, message):
    with pytest.raises(InvalidInputError, match=message):
        serve_records("memory", schema=DATED_SCHEMA, keep=text)
    edges = {"source": ["a"], "target": ["b"], "time": ["2024-01-01"]}
    with pytest.raises(InvalidInputError, match=message):
        api.load(api.Graph.from_tables(None, edges, half_life=text), tmp_path / "graph.sqlite")


def test_keep_needs_times(serve):
    with pytest.raises(PreconditionError, match="`keep` needs a graph with times"):
        serve(create_random_graph(np.random.default_rng(0)), create_random_model(), keep="1s")
