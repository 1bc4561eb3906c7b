"""`repeats` in graph.toml."""

from contextlib import closing

import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.reader import read_links
from tests.support.record_datasets import FAULTS, read_tables, write_tables

TASK = '[tasks.next]\nrecommend = "buys"\n'
# The pair (a, x) occurs twice on one day, and once more later.
ROWS = [("a", "x", 1, 2), ("a", "x", 1, 0.5), ("b", "x", 2, 1), ("a", "x", 3, 4)]


def write_purchases(directory, rows, settings):
    users, items, days, quantities = zip(*rows)
    buys = {"user_id": users, "item_id": items, "time": [f"2024-01-0{day}" for day in days], "quantity": quantities}
    return write_tables(
        directory, f'[edges.buys]\nfile = "buys.csv"\nsource = "user"\ntarget = "item"\n{settings}', buys=buys
    )


def read_weights(path):
    with closing(StoreSettings(str(path)).open()) as store:
        pages = read_links(store, store.read_header().schema, [b"item:x"])
        return {link.source.decode(): link.weight for page in pages for link in page}


@pytest.mark.parametrize(
    ("settings", "running_totals"),
    [
        ('repeats = "count"', [2, 3]),
        ('repeats = "sum"\nweight = "quantity"', [2.5, 6.5]),
        ('repeats = "count"\ntime = ""', [3]),
        (TASK, [2, 3]),
        ('repeats = "latest"\n' + TASK, [1, 1]),
        ('weight = "quantity"\n' + TASK, [2, 4]),
        ("", [1, 1]),
    ],
)
def test_training_has_the_running_totals_and_the_store_the_last(tmp_path, settings, running_totals):
    directory = write_purchases(tmp_path / "shop", ROWS, settings)
    data = read_tables(directory)
    assert data.edges.weights[data.edges.sources == data.ids.index(b"user:a")].tolist() == running_totals
    for _ in range(2):  # a second load changes nothing
        api.load(directory, tmp_path / "g.db", watcher=QUIET)
        assert read_weights(tmp_path / "g.db") == {"user:a": running_totals[-1], "user:b": 1}
    api.dump(tmp_path / "dump", tmp_path / "g.db", watcher=QUIET)
    for _ in range(2):
        api.load(tmp_path / "dump", tmp_path / "restored.db", watcher=QUIET)
        assert read_weights(tmp_path / "restored.db") == read_weights(tmp_path / "g.db")


@pytest.mark.parametrize("first_row", [0, len(ROWS)])
def test_a_later_load_adds_only_the_occurrences_after_a_pairs_stored_time(tmp_path, first_row):
    api.load(write_purchases(tmp_path / "first", ROWS, TASK), tmp_path / "g.db", watcher=QUIET)
    rows = [*ROWS, ("a", "x", 4, 1), ("a", "x", 5, 1), ("c", "x", 5, 1)][first_row:]
    api.load(write_purchases(tmp_path / "second", rows, TASK), tmp_path / "g.db", watcher=QUIET)
    assert read_weights(tmp_path / "g.db") == {"user:a": 5, "user:b": 1, "user:c": 1}


def test_rows_that_are_only_duplicated_are_no_repeats(tmp_path):
    data = read_tables(write_purchases(tmp_path, ROWS[:3] * 2, TASK))
    assert data.schema.relations[0].repeats == "latest" and data.edges.weights.tolist() == [1, 1]


def test_quantities_of_one_pair_are_refused_with_the_setting_that_adds_them_up(tmp_path):
    with pytest.raises(InvalidInputError, match=r'different weights.*repeats = "sum"'):
        read_tables(FAULTS / "repeat-quantities")
    layout = (FAULTS / "repeat-quantities/graph.toml").read_text() + 'repeats = "sum"\n'
    (tmp_path / "graph.toml").write_text(layout.replace("buys.csv", str(FAULTS / "repeat-quantities/buys.csv")))
    api.load(tmp_path, tmp_path / "g.db", watcher=QUIET)
    assert read_weights(tmp_path / "g.db") == {"user:a": 4, "user:b": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('repeats = "count"\nweight = "quantity"', 'ignores. Use "sum"'),
        ('repeats = "mean"', "'mean'.*repeats"),
        ('repeats = "count"', '`repeats` is "count", but .* has "latest" for "buys"'),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_and_changes_nothing(tmp_path, settings, message):
    api.load(write_purchases(tmp_path / "first", ROWS, ""), tmp_path / "g.db", watcher=QUIET)
    with pytest.raises(InvalidInputError, match=message):
        api.load(write_purchases(tmp_path / "second", ROWS, settings), tmp_path / "g.db", watcher=QUIET)
    assert read_weights(tmp_path / "g.db") == {"user:a": 1, "user:b": 1}
