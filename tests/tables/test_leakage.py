"""Timed labels are refused while a linked table has a date column that is not declared as its time, or as not."""

import pandas as pd
import pytest

from sageserve import api
from sageserve.api.data import as_graph
from sageserve.api.datasets import read_dataset
from sageserve.errors import InvalidInputError
from sageserve_tables.leakage import require_declared_times
from tests.support.record_datasets import write_tables

DAYS = pd.date_range("2024-01-01", periods=40)
LABELS = {"id": [0, 1, 2, 3] * 10, "time": DAYS, "label": ["stay", "stay", "leave", "leave"] * 10}
TASK = '[tasks.churn]\nfile = "labels.csv"\nkind = "customer"\n'
INVOICES = TASK + '[nodes.invoice]\nfile = "invoices.csv"\nlinks = { customer_id = "customer" }\n'
PURCHASES = TASK + '[edges.buys]\nfile = "invoices.csv"\nsource = "customer"\ntarget = "product"\n'


def write_invoices(directory, layout, **dates):
    invoices = {"customer_id": LABELS["id"], "product_id": range(40), "total": range(40), **dates}
    return write_tables(directory, layout, invoices=invoices, labels=LABELS)


def check(data):
    require_declared_times(read_dataset(as_graph(data), api.QUIET, with_labels=True))


@pytest.mark.parametrize("layout", [INVOICES, PURCHASES], ids=["kind", "relation"])
@pytest.mark.parametrize(
    ("column", "cells"),
    [("InvoiceDate", DAYS), ("sold", DAYS.strftime("%d.%m.%Y")), ("unix_time", DAYS.as_unit("s").astype("int64"))],
)
def test_a_date_column_must_be_named_or_declined(tmp_path, layout, column, cells):
    for undeclared in layout, f'{layout}ignore = ["{column}"]':
        with pytest.raises(InvalidInputError, match=f'time = "{column}", or time = ""'):
            check(write_invoices(tmp_path, undeclared, **{column: cells}))
    for time in column, "":
        check(api.Graph.from_files(write_invoices(tmp_path, layout, **{column: cells}), time_column=time))
        check(write_invoices(tmp_path, f'{layout}time = "{time}"', **{column: cells}))


def test_a_date_that_precedes_every_link_to_its_row_needs_no_declaration(tmp_path):
    layout = INVOICES.replace(" }", ', product_id = "product" }') + '[nodes.product]\nfile = "products.csv"'
    write_invoices(tmp_path, layout, time=DAYS, lead_time=range(40))
    check(write_tables(tmp_path, products={"id": range(40), "released": DAYS}))
    with pytest.raises(InvalidInputError, match=r'the kind "product" has none.*"recalled"'):
        check(write_tables(tmp_path, products={"id": range(40), "released": DAYS, "recalled": DAYS.shift(1)}))


@pytest.mark.parametrize("layout", [INVOICES, PURCHASES], ids=["kind", "relation"])
def test_training_from_files_or_from_a_store_is_refused_until_the_time_is_declared(tmp_path, layout):
    data, store = write_invoices(tmp_path / "data", layout, InvoiceDate=DAYS), tmp_path / "graph.sqlite"
    api.load(data, store, watcher=api.QUIET)
    labels = api.Graph.from_files(nodes=f"customer={data / 'labels.csv'}")
    for arguments in {"data": data}, {"data": labels, "from_store": store}:
        with pytest.raises(InvalidInputError, match="InvoiceDate"):
            api.train(models=tmp_path / "models", watcher=api.QUIET, **arguments)
    assert not (tmp_path / "models").exists()
    declared = write_tables(
        tmp_path / "more",
        f'{layout}time = ""',
        labels=LABELS,
        invoices={"id": [41], "customer_id": [0], "product_id": [0]},
    )
    api.load(declared, store, watcher=api.QUIET)
    assert api.train(labels, tmp_path / "models", from_store=store, epochs=1, watcher=api.QUIET).version == 1
