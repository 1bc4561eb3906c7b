"""The graph's clock, which a time in the future does not move."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sageserve import api
from sageserve.api.changes import apply
from sageserve.limits import Limits
from sageserve_graph_store import clock as clock_module
from sageserve_graph_store import records
from sageserve_graph_store.backends.memory import MemoryStore
from sageserve_graph_store.change_log import NO_CHANGE, Entry, Head
from sageserve_graph_store.edits import Edits, Row
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.mutation import MutationBuilder
from sageserve_graph_store.resolver.resolve import resolve_mutation
from sageserve_graph_store.resolver.stored_state import StoredState
from sageserve_graph_store.schema import Column, Kind, Relation, Schema
from sageserve_graph_store.store import Query
from sageserve_graph_store.timestamps import NO_TIME, SECOND, as_instant
from sageserve_graph_store.update import Update
from sageserve_graph_store.writer import GraphWriter
from tests.support.record_datasets import write_tables

DATES = Schema(
    (Kind("order", (Column("amount", "number"),), timed=True),), (Relation("related", "order", "order", timed=True),)
)
COUNTERS = replace(DATES, counted_time=True)
ORDERS = '[nodes.order]\nfile = "orders.csv"\ntime = "at"\nlinks = { buyer = "user" }'
YEAR_2099 = as_instant("2099-01-01")


def create_row(name, time):
    return Row(f"order:{name}".encode(), 0, (), time=time)


def create_store(schema):
    store = MemoryStore()
    store.create(GraphHeader(schema))
    return store


def write_times(store, *times):
    """Write one new row for each of `times`, and return the clock after each."""
    clocks = []
    for each in times:
        GraphWriter(store, Limits()).write(Update(edits=Edits([create_row(store.ensure_applied().sequence, each)])))
        clocks.append(store.ensure_applied().clock)
    return clocks


def test_a_future_date_moves_the_clock_only_once_it_has_passed(monkeypatch):
    now = as_instant("2025-01-01")
    monkeypatch.setattr(clock_module, "time_ns", lambda: now * 1000)
    store, soon, later = create_store(DATES), now + 60 * SECOND, now + 600 * SECOND
    assert write_times(store, YEAR_2099, soon, later, YEAR_2099 + 1, None) == [NO_TIME, soon, soon, soon, soon + 1]
    now = later
    assert write_times(store, soon, None) == [later, later + 1]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([10, 110, 220, 441], [10, 110, 220, 220]),
        ([10, 9000, 9000, 11, 5], [10, 10, 10, 11, 11]),
        ([10, 9000, 500, 501], [10, 10, 500, 501]),
        ([10, 500, 9000, 502], [10, 10, 500, 502]),
        ([10, 500, 501], [10, 10, 501]),
        ([1000, 2500, 1900], [1000, 1000, 1900]),
    ],
)
def test_a_counter_that_is_far_ahead_needs_a_second_to_confirm_it(steps, expected):
    assert write_times(create_store(COUNTERS), *(step * SECOND for step in steps)) == [n * SECOND for n in expected]


def test_each_private_row_has_its_own_clock_and_as_of_gives_the_default_time():
    builder, head = MutationBuilder(COUNTERS), Head.create_first("")._replace(clock=10 * SECOND)
    builder.add(Edits([create_row("context", 20 * SECOND)]))
    rows = [create_row(name, step and step * SECOND) for name, step in [("a", 30), ("b", 9000), ("c", 5), ("d", None)]]
    builder.add(Edits([*rows, Row(b"order:context", 0)]), skip_unknown=True, is_private=True)
    mutation = builder.build()
    stored = StoredState(mutation.ids)
    stored.exists = np.zeros(len(stored.hashes), np.bool_)
    delta = resolve_mutation(COUNTERS, mutation, stored, head)
    assert (delta.row_states["clock"][1:] - 20 * SECOND).tolist() == [10 * SECOND, 0, 0, 1, 0]
    assert delta.clock == 20 * SECOND and delta.uses_clock
    delta = resolve_mutation(COUNTERS, mutation, stored, head, as_of=7 * SECOND)
    assert delta.row_states["key_time"][4] == 7 * SECOND - 1 and not delta.uses_clock


@pytest.mark.parametrize("clock", [NO_TIME, -5, 0, as_instant("2024-01-01"), YEAR_2099])
@pytest.mark.parametrize("future_time", [NO_TIME, -2, YEAR_2099 + 1])
def test_a_head_is_decoded_as_it_was_encoded(clock, future_time):
    head = Head.create_first("uid").create_next(3)._replace(clock=clock, future_time=future_time)
    assert Head.decode(head.encode()) == head


def test_an_earlier_releases_future_date_is_not_the_clock_and_its_head_still_commits(store):
    store.create(GraphHeader(DATES))
    first = store.ensure_applied()
    encoded = first.create_next(0).encode() + f" {YEAR_2099}".encode()
    assert store.commit(Entry(first, legacy := Head.decode(encoded), NO_CHANGE), {})
    assert legacy.encode() == encoded and store.ensure_applied() == legacy
    assert time.time() - 600 < legacy.clock / SECOND <= time.time()
    assert write_times(store, None) == [legacy.clock + 1]


@pytest.mark.parametrize("mode", ["first", "merge", "replace"])
@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([9000000, 5000, 7, 400, 5001], 5001 * SECOND),
        (["2099-01-01", "2024-03-01", "2098-01-01", "2024-01-01"], as_instant("2024-03-01")),
    ],
)
def test_a_load_gives_one_clock_in_any_order_and_a_dump_keeps_it(
    tmp_path, settings_for, open_store, mode, times, expected
):
    def load(name, settings, times, **options):
        (directory := tmp_path / name).mkdir()
        orders = {"id": [f"{name}{index}" for index in range(len(times))], "buyer": ["ann"] * len(times), "at": times}
        api.load(write_tables(directory, ORDERS, orders=orders), settings, watcher=api.QUIET, **options)

    for name, ordered in ("forward", times), ("backward", times[::-1]):
        settings = replace(settings_for("sqlite"), graph=name)
        if mode != "first":
            load(f"{name}-base", settings, [min(times)])
        load(name, settings, [*ordered, None], replace=mode == "replace", models=tmp_path / "models")
        assert open_store(settings).ensure_applied().clock == expected + 1

    store = open_store(settings)
    GraphWriter(store, Limits()).write(Update(edits=Edits(clock=expected + SECOND)))
    api.dump(tmp_path / "dump", settings, watcher=api.QUIET)
    api.load(tmp_path / "dump", restored := replace(settings, graph="restored"), watcher=api.QUIET)
    assert open_store(restored).ensure_applied().clock_state == store.ensure_applied().clock_state


def test_a_row_dated_2099_does_not_make_later_updates_late(settings_for, open_store):
    directory, settings = Path(__file__).parents[1] / "fixtures/faults/future-timestamp", settings_for("sqlite")
    api.load(directory, settings, watcher=api.QUIET)
    with api.StoreClient(settings) as client:
        counts = apply(client, directory / "changes.jsonl", watcher=api.QUIET).counts
        assert client.info().schema.newest_time == "2024-06-01T09:00:00Z"
    (record,) = open_store(settings).read(Query(features=[b"order:3"])).features
    assert records.decode_time(record) == as_instant("2024-06-01T09:00:00Z") and not counts["nodes_late"]
