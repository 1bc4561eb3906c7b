"""Labels from a window, against a reference that scans the events for each node and cutoff."""

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError, LimitExceededError
from sageserve_tables.dataset import TEST, TRAIN, VAL
from sageserve_tables.label_windows import examples as window_examples
from sageserve_tables.label_windows import targets
from sageserve_training.hyperparameters import choose_encoder_preset
from sageserve_training.options import TrainOptions
from tests.support.record_datasets import read_tables, write_tables

START = pd.Timestamp("2020-01-01")
CHURN = {"kind": "customer", "events": "order", "target": "count(*) = 0", "horizon": "30d"}
LAYOUT = """
[nodes.order]
file = "orders.csv"
time = "time"
links = { customer = "customer" }
ignore = ["refunded"]

[tasks.churn]
kind = "customer"
events = "order"
where = "NOT refunded"
target = "count(*) = 0"
horizon = "30d"
"""


def create_orders(count=600, seed=0):
    """Times are whole days, so that many fall exactly on the ends of windows."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": np.arange(count),
            "customer": (rng.random(count) ** 2 * 60).astype(int),
            "time": START + pd.to_timedelta(rng.integers(300, size=count), "D"),
            "amount": rng.integers(1, 100, count),
            "refunded": rng.random(count) < 0.2,
            "channel": rng.choice(["web", "app", "store"], count),
        }
    )


def create_graph(orders, **task):
    section = {"file": orders, "time": "time", "links": {"customer": "customer"}}
    return api.Graph.from_layout({"nodes": {"order": section}, "tasks": {"churn": CHURN | task}})


def extract_examples(data):
    """Return each example's target by its node's number and its cutoff."""
    nodes, times, _, labels, numbers, _ = data.examples
    values = np.array(labels.names)[labels.values] if labels else numbers
    numbers = [int(data.ids[node].partition(b":")[2]) for node in nodes]
    cutoffs = times // 10**6 if data.schema.counted_time else pd.to_datetime(times, unit="us")
    assert len(set(zip(numbers, cutoffs))) == len(nodes)
    return dict(zip(zip(numbers, cutoffs), values.tolist()))


def compute_expected(orders, cutoffs, horizon, compute_target):
    results = {}
    for cutoff in cutoffs:
        window = orders[(orders.time >= cutoff) & (orders.time < cutoff + horizon)]
        for customer in orders.customer[orders.time < cutoff].unique().tolist():
            results[customer, cutoff] = compute_target(window[window.customer == customer])
    return {key: value for key, value in results.items() if value is not None}


def list_cutoffs(examples):
    return sorted({cutoff for _, cutoff in examples})


def is_churned(window):
    return str(window.empty).lower()


def test_a_file_gives_the_labels_of_every_closed_window_even_from_an_ignored_column(tmp_path):
    orders = create_orders()
    examples = extract_examples(read_tables(write_tables(tmp_path, LAYOUT, orders=orders)))
    cutoffs = [orders.time.max() - pd.Timedelta(days=30 * count) for count in range(1, 10)]
    assert examples == compute_expected(orders[~orders.refunded], cutoffs, pd.Timedelta(days=30), is_churned)


@pytest.mark.parametrize(
    "task, compute_target",
    [
        ({"target": "sum(amount)"}, lambda rows: None if rows.empty else rows.amount.sum()),
        ({"target": "coalesce(sum(amount), 0)", "every": "11d"}, lambda rows: rows.amount.sum()),
        ({"target": "count(*) / count(*)", "every": "45d"}, lambda rows: None if rows.empty else 1),
        ({"target": "min(channel)", "every": "1mo"}, lambda rows: None if rows.empty else rows.channel.min()),
        ({"target": "least(count(*), 2)", "predict": "label"}, lambda rows: str(min(len(rows), 2))),
        ({"target": "count(*) FILTER (time < cutoff)"}, lambda rows: 0),
    ],
)
def test_targets_equal_the_reference_and_no_window_overlaps_a_later_split(task, compute_target, monkeypatch):
    monkeypatch.setattr(targets, "_ROWS_PER_QUERY", 200)
    orders = create_orders(seed=1)
    data = read_tables(create_graph(orders, **task))
    examples = extract_examples(data)
    assert examples == compute_expected(orders, list_cutoffs(examples), pd.Timedelta(days=30), compute_target)
    train, val, test = (data.examples.times[data.examples.split == split] for split in (TRAIN, VAL, TEST))
    assert train.max() + data.horizon <= val.min() and val.max() + data.horizon <= test.min()
    assert test.max() + data.horizon <= data.newest_time
    if task.get("every") == "1mo":
        assert list_cutoffs(examples) == list(pd.date_range("2020-02-01", "2020-09-01", freq="MS"))


def test_a_list_target_is_multi_label_and_a_number_defaults_to_the_squared_loss():
    labels = read_tables(create_graph(create_orders(), target="list(DISTINCT channel)")).examples.labels
    assert labels.multi_label and labels.names == ("app", "store", "web")
    data = read_tables(create_graph(create_orders(), target="sum(amount)"))
    assert choose_encoder_preset(TrainOptions(), data).loss == "squared"
    assert choose_encoder_preset(TrainOptions(loss="absolute"), data).loss == "absolute"


@pytest.mark.parametrize("kind, target_kind", [("user", "item"), ("item", "item"), ("user", "user")])
def test_each_row_of_a_relation_with_counted_times_is_an_event(rng, kind, target_kind):
    rows = pd.DataFrame({name: rng.integers(size, size=500) for name, size in [("a", 20), ("b", 9), ("time", 100)]})
    rows = rows[rows.a != rows.b].assign(stars=lambda each: each.a % 5 - 2)
    edges = {"file": rows, "source": "user", "target": target_kind, "source_column": "a", "target_column": "b"}
    task = {"kind": kind, "events": "rated", "target": "coalesce(sum(stars), 0)", "horizon": 10}
    layout = {"edges": {"rated": edges | {"time": "time", "weight": ""}}, "tasks": {"stars": task}}
    examples = extract_examples(read_tables(api.Graph.from_layout(layout)))
    columns = [column for column, each in [("a", "user"), ("b", target_kind)] if each == kind]
    events = pd.concat([rows.assign(customer=rows[column]) for column in columns])
    assert examples == compute_expected(events, range(9, 90, 10), 10, lambda window: window.stars.sum())


@pytest.mark.parametrize(
    "wrong_times",
    [["2099-01-01"], ["2024-06-01"], ["2020-11-20"], ["2025-01-01"] * 40, pd.date_range("2021", "2025", 25)],
)
def test_wrong_late_dates_change_no_label(wrong_times):
    orders = create_orders()
    wrong = orders[: len(wrong_times)].assign(id=lambda rows: rows.id + 1000, time=pd.to_datetime(wrong_times))
    expected = extract_examples(read_tables(create_graph(orders)))
    assert extract_examples(read_tables(create_graph(pd.concat([orders, wrong])))) == expected


def test_a_wrong_early_date_and_a_gap_add_no_empty_windows():
    orders = create_orders()
    orders.loc[0, "time"] = pd.Timestamp("1975-01-01")
    orders.loc[orders.time > "2020-05-01", "time"] += pd.Timedelta(days=400)
    cutoffs = list_cutoffs(extract_examples(read_tables(create_graph(orders))))
    assert cutoffs[-1] == orders.time.max() - pd.Timedelta(days=30)
    assert all(orders.time.between(each, each + pd.Timedelta(days=30), "left").any() for each in cutoffs)


def test_an_event_with_several_rows_counts_once_at_its_first_time_with_its_latest_values():
    orders = create_orders()
    early = orders[orders.time < "2020-08-01"]
    updates = early.assign(time=early.time + pd.Timedelta(days=40), amount=1000)
    examples = extract_examples(read_tables(create_graph(pd.concat([updates, orders, orders]), target="sum(amount)")))
    orders.loc[early.index, "amount"] = 1000
    assert examples == extract_examples(read_tables(create_graph(orders, target="sum(amount)")))


def test_one_of_several_keys_must_be_named():
    orders = create_orders().assign(payer=lambda rows: rows.id % 7)
    graph = create_graph(orders)
    graph.layout["nodes"]["order"]["links"]["payer"] = "customer"
    with pytest.raises(InvalidInputError, match=r"several keys.*order\.payer"):
        read_tables(graph)
    graph.layout["tasks"]["churn"]["events"] = "order.payer"
    assert {customer for customer, _ in extract_examples(read_tables(graph))} == set(range(7))


@pytest.mark.parametrize(
    "task, message",
    [
        ({"kind": "user"}, "`kind` is .user.; expected one of"),
        ({"events": "orders"}, "expected a timed kind that links to .customer.*has .order"),
        ({"horizon": ""}, "needs `horizon`"),
        ({"horizon": 30}, "Add a unit"),
        ({"horizon": "2y"}, "no window closes"),
        ({"horizon": "120d"}, "three windows that do not overlap"),
        ({"every": "1s"}, "cutoffs; the limit is 1,000,000"),
        ({"label": "churned"}, "`label` is for a table of labels"),
        ({"recommend": "order.customer"}, "needs either"),
        ({"target": "amount"}, "`target` is .amount., which fails"),
        ({"target": "sum(price)"}, "which fails.*The columns are .id., .customer"),
        ({"target": "max(time)"}, "of the type timestamp"),
        ({"target": "max(amount) FILTER (amount < 0)"}, "NULL in every window"),
        ({"where": "price > 1"}, "`where` is .price > 1., which fails"),
        ({"where": "amount < 0"}, "selects no event"),
        ({"target": "count(*); SELECT 1"}, "which fails"),
        ({"target": "count(*) + (SELECT count(*) FROM '{file}')"}, "which fails.*(disabled|Permission)"),
        ({"where": "amount IN (SELECT amount FROM read_csv('{file}'))"}, "which fails.*(disabled|Permission)"),
    ],
)
def test_an_invalid_task_is_rejected_with_its_cause(task, message, tmp_path):
    (file := tmp_path / "private.csv").write_text("amount\n1\n")
    task = {key: value.format(file=file) if isinstance(value, str) else value for key, value in task.items()}
    with pytest.raises(InvalidInputError, match=message):
        read_tables(create_graph(create_orders(200), **task))


def test_too_many_examples_are_refused(monkeypatch):
    monkeypatch.setattr(window_examples, "MAX_EXAMPLES", 100)
    with pytest.raises(LimitExceededError, match="examples; the limit is 100"):
        read_tables(create_graph(create_orders()))


def test_a_window_task_is_refused_with_from_store(tmp_path):
    directory = write_tables(tmp_path / "data", LAYOUT, orders=create_orders())
    api.load(directory, tmp_path / "graph.db", watcher=api.QUIET)
    with pytest.raises(InvalidInputError, match="Labels from a window need every event's raw row"):
        api.train(directory, tmp_path / "models", from_store=tmp_path / "graph.db", watcher=api.QUIET)
