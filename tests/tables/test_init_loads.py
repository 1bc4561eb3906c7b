"""What `init` writes loads: an unambiguous column is read as a clean one, and another is ignored with its cause."""

import tomllib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve_tables.readers import profiles, text_files
from tests.support.record_datasets import extract_contents, read_tables, write_tables

ROW_COUNT = 60
PRICES = (np.arange(ROW_COUNT) - 5) * 41.25
TIMES = pd.Series(pd.date_range("2024-01-01 08:00", periods=ROW_COUNT, freq="149h"))
AMOUNT_FORMATS = ["${:.2f}", "£{:,.2f}", "{:.2f} €", "USD {:.2f}", "{:,.2f} EUR", "{:.2f} kg", "{:.2f}kg", "{:,.2f}"]
TIME_FORMATS = ["%d %b %Y %H:%M", "%B %d, %Y at %I:%M %p", "%d-%b-%Y %H:%M:%S", "%a, %d %b %Y %H:%M:%S GMT"]


def replace_last(cells, value):
    return [*cells[:-1], value]


UNREADABLE_COLUMNS = {
    "ragged": ([str([0.5] * (1 + index % 3)) for index in range(ROW_COUNT)], "values; the first row has"),
    "long": (replace_last(["some words of text"] * ROW_COUNT, "word " * 220_000), "the limit is 1,048,575"),
    "currencies": (replace_last([f"${price}" for price in PRICES], "€5"), 'is not in "$"'),
    "units": (replace_last([f"{price} kg" for price in PRICES], "500 g"), 'is not in "kg"'),
    "no unit": (replace_last([f"{price} kg" for price in PRICES], "500"), 'is not in "kg"'),
    "share [%]": ([f"{price}%" for price in PRICES], "is not a plain number"),
    "typo": (replace_last(PRICES.tolist(), "lots"), '"lots"'),
    "infinite": (replace_last(PRICES.tolist(), "1e300"), "is infinite or beyond"),
    "born": (["01/02/1990", "03/04/1991"] * (ROW_COUNT // 2), "the day or the month first"),
    "birthday": (replace_last(["1 May 1990"] * ROW_COUNT, "31 April 1990"), "is not a date"),
}


def init_and_load(directory):
    text = api.init(directory).read_text()
    return text, api.load(directory, directory / ".graph.db", watcher=api.QUIET).summary


def read_sales(directory, **columns):
    api.init(write_tables(directory, sales={"id": range(ROW_COUNT), "price": PRICES, "sold_at": TIMES} | columns))
    return extract_contents(read_tables(directory))


@pytest.fixture(scope="module")
def clean_sales(tmp_path_factory):
    return read_sales(tmp_path_factory.mktemp("clean"))


@pytest.mark.parametrize("amount_format", AMOUNT_FORMATS)
def test_amounts_in_one_unit_are_read_as_plain_numbers(tmp_path, clean_sales, amount_format):
    assert read_sales(tmp_path, price=list(map(amount_format.format, PRICES))) == clean_sales


@pytest.mark.parametrize("time_format", TIME_FORMATS)
def test_english_month_names_are_read_as_iso_times(tmp_path, clean_sales, time_format):
    assert read_sales(tmp_path, sold_at=TIMES.dt.strftime(time_format)) == clean_sales


def test_amounts_with_decimal_commas_are_read_from_a_semicolon_file(tmp_path, clean_sales):
    prices = [f"{price:,.2f} €".translate(str.maketrans(",.", ".,")) for price in PRICES]
    sales = pd.DataFrame({"id": range(ROW_COUNT), "price": prices, "sold_at": TIMES})
    sales.to_csv(tmp_path / "sales.csv", sep=";", index=False)
    api.init(tmp_path)
    assert extract_contents(read_tables(tmp_path)) == clean_sales


@pytest.mark.parametrize("cells", [["36 months", "60 months"], ["12A", "14A"], ["1 Main", "2 High"]])
def test_a_few_codes_that_start_with_digits_stay_categories(tmp_path, cells):
    write_tables(tmp_path, sales={"id": range(ROW_COUNT), "term": cells * (ROW_COUNT // 2)})
    assert "As category: term" in api.init(tmp_path).read_text()


@pytest.mark.parametrize("name", UNREADABLE_COLUMNS)
def test_an_unreadable_column_is_ignored_with_its_cause(tmp_path, name):
    cells, cause = UNREADABLE_COLUMNS[name]
    write_tables(tmp_path, sales={"id": range(ROW_COUNT), name: cells, "price": PRICES})
    text, summary = init_and_load(tmp_path)
    assert tomllib.loads(text)["nodes"]["sale"]["ignore"] == [name]
    (note,) = (line for line in text.splitlines() if line.startswith(f'# Ignored "{name}"'))
    assert cause in note
    assert str(tmp_path) not in note
    assert (summary.nodes, summary.columns_left) == (ROW_COUNT, [f"sale.{name}"])


def test_rows_after_the_sample_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "_MAX_SAMPLE_ROWS", 10)
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 256)
    ids, ones = list(range(ROW_COUNT)), [1] * ROW_COUNT
    write_tables(
        tmp_path,
        nodes={"id": ids, "price": PRICES, "size": replace_last(ids, "large")},
        follows={"source": ids, "target": ids[::-1], "weight": replace_last(ones, -1)},
        likes={"source": ids, "target": ids[::-1], "weight": replace_last(ones, 2)},
    )
    config = tomllib.loads(init_and_load(tmp_path)[0])
    assert [section["ignore"] for section in config["nodes"].values()] == [["size"]]
    assert (config["edges"]["follows"]["ignore"], config["edges"]["likes"]["repeats"]) == (["weight"], "sum")


@pytest.mark.parametrize("cell", [b"\xff", [b"\xff"], [[1.5]]])
def test_a_binary_or_nested_parquet_column_is_ignored(tmp_path, cell):
    pq.write_table(
        pa.table({"id": range(ROW_COUNT), "price": PRICES, "content": [cell] * ROW_COUNT}), tmp_path / "sales.parquet"
    )
    assert init_and_load(tmp_path)[1].columns_left == ["sale.content"]


@pytest.mark.parametrize("last_source", ["", "unknown"])
def test_a_few_dangling_edges_are_dropped_with_a_comment(tmp_path, last_source):
    ids = [f"n{index}" for index in range(ROW_COUNT)]
    edges = {"source": replace_last(ids, last_source), "target": np.roll(ids, 1)}
    text, summary = init_and_load(write_tables(tmp_path, nodes={"id": ids, "price": PRICES}, edges=edges))
    assert tomllib.loads(text)["drop_dangling"]
    assert "or an id with no row: 1." in text
    assert (summary.edges, summary.dangling_edges) == (ROW_COUNT - 1, 1)


def test_many_blank_ends_are_refused(tmp_path):
    write_tables(tmp_path, nodes={"id": ["a", "b"], "x": [1, 2]}, edges={"source": ["a", ""], "target": ["b", "a"]})
    with pytest.raises(InvalidInputError, match="row 3: an id is empty"):
        api.init(tmp_path)


def test_nothing_is_written_if_the_time_cannot_be_read(tmp_path):
    write_tables(tmp_path, sales={"id": range(ROW_COUNT), "timestamp": replace_last(TIMES.tolist(), "soon")})
    with pytest.raises(InvalidInputError, match='row 61: "soon" in column "timestamp"'):
        api.init(tmp_path)
    assert not (tmp_path / "graph.toml").exists()


def create_messy_columns(rng):
    """Return some feature columns, each in a random format and with a few cells of another column."""
    columns = [
        *(cells for cells, _ in UNREADABLE_COLUMNS.values()),
        *(list(map(amount_format.format, PRICES)) for amount_format in AMOUNT_FORMATS),
        *((TIMES - pd.Timedelta(days=900)).dt.strftime(time_format).tolist() for time_format in TIME_FORMATS),
        *(
            rng.choice(words, ROW_COUNT).tolist()
            for words in (["yes", "no"], ["a;b", "c"], ["1:26.5", "59"], ["", "-"])
        ),
    ]
    messy = {}
    for index in rng.choice(len(columns), 5, replace=False):
        cells = messy[f"field_{index}"] = list(columns[index])
        for row_index in rng.choice(ROW_COUNT, rng.integers(4)):
            cells[row_index] = ["", "N/A", columns[rng.integers(len(columns))][0]][rng.integers(3)]
    return messy


@pytest.mark.parametrize("seed", range(12))
def test_generated_messy_tables_load_and_no_column_is_dropped_silently(tmp_path, seed):
    rng = np.random.default_rng(seed)
    user_ids = [f"u{index}" for index in range(ROW_COUNT)]
    orders = {"id": range(ROW_COUNT), "user_id": rng.choice(user_ids, ROW_COUNT)}
    orders["created_at"] = TIMES.dt.strftime(TIME_FORMATS[seed % len(TIME_FORMATS)])
    tables = {"users": {"id": user_ids} | create_messy_columns(rng), "orders": orders | create_messy_columns(rng)}
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(tmp_path / f"{name}.csv", sep=",;\t"[seed % 3], index=False)
    text, summary = init_and_load(tmp_path)
    assert (summary.nodes, summary.edges >= ROW_COUNT) == (2 * ROW_COUNT, True)
    notes = [line for line in text.splitlines() if line.startswith(("# Ignored", "# Left out"))]
    assert all(any(column.partition(".")[2] in note for note in notes) for column in summary.columns_left)


def test_an_ambiguous_time_stops_init_until_its_column_is_ignored(tmp_path):
    days = ["01/02/2024", "03/04/2024"] * (ROW_COUNT // 2)
    pd.DataFrame({"id": range(ROW_COUNT), "price": PRICES, "time": days}).to_csv(tmp_path / "orders.csv", index=False)
    with pytest.raises(InvalidInputError, match="`ignore_columns`"):
        api.init(tmp_path)
    (section,) = tomllib.loads(api.init(tmp_path, ignore_columns="time").read_text())["nodes"].values()
    assert section["ignore"] == ["time"]
    assert not read_tables(tmp_path).schema.timed
