"""`init` finds ids and keys by their values and times by their type, and what it writes loads."""

import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve_tables.config_writer import format_config
from sageserve_tables.declared_tables import DeclaredTable, ForeignKey
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import profiles, table_files
from sageserve_tables.readers.table_files import TableFile
from sageserve_tables.schema_inference import infer_config
from tests.support.commands import write_files
from tests.support.record_datasets import write_tables

DAYS = pd.Series(pd.date_range("2024-01-01 08:00", periods=400, freq="7h"))


def init_and_load(directory, **tables):
    """Return the graph.toml that `init` writes, and the summary of loading it."""
    config = tomllib.loads(api.init(write_tables(directory, **tables)).read_text())
    return config, api.load(directory, directory / ".graph.db", watcher=api.QUIET).summary


def create_codes(rng, count, prefix=""):
    return np.array([f"{prefix}{number:x}z" for number in rng.choice(10**7, count, replace=False)])


def write_archive(path, **members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name.replace("_", "."), content)


def test_keys_are_found_by_their_values_and_skipped_files_are_named(tmp_path, rng):
    ports, planes = create_codes(rng, 50), create_codes(rng, 90)
    trips = {"month": rng.integers(1, 13, 400), "from_port": rng.choice(ports[:3], 400), "ends": rng.choice(ports, 400)}
    trips |= {"tail": rng.choice(planes, 400), "time_hour": DAYS}
    write_archive(tmp_path / "trips.zip", trips_csv=pd.DataFrame(trips).to_csv(index=False), README_txt="x")
    write_archive(tmp_path / "two.zip", a_csv="a,b\n1,2\n", b_csv="a,b\n1,2\n")
    write_files(tmp_path, sheet_xlsx="x", notes_txt="Two words\nand then some more\n", about_json='{"a": {"b": 1}}')
    write_files(tmp_path, changes_jsonl='{"op": "delete", "id": 1}\n')
    config, summary = init_and_load(
        tmp_path,
        ports={"faa": ports, "height": rng.random(50)},
        planes={"tail": planes[:60], "seats": rng.integers(9, size=60)},
        weather={"site": ports[:3].repeat(100), "degrees": rng.random(300), "time_hour": DAYS[:300]},
        empty={"a": [], "b": []},
    )
    links = {"from_port": "port", "ends": "port", "tail": "plane"}
    assert config["nodes"] == {
        "port": {"file": "ports.csv", "id": "faa"},
        "plane": {"file": "planes.csv", "id": "tail"},
        "trip": {"file": "trips.zip", "id": "", "time": "time_hour", "links": links},
        "weather": {"file": "weather.csv", "id": "", "time": "time_hour", "links": {"site": "port"}},
    }
    assert summary.relations["trip.tail"] == 400 and summary.blank_nodes == len(set(trips["tail"]) - set(planes[:60]))
    text = (tmp_path / "graph.toml").read_text()
    for cause in "two.zip: it has 2 files", "sheet.xlsx: its suffix", "empty.csv: it has no rows":
        assert f"# Skipped {cause}" in text
    assert all(f"# Skipped {name}: it " in text for name in ("notes.txt", "about.json", "changes.jsonl"))


def test_integers_that_are_ids_by_chance_are_not_keys(tmp_path, rng):
    sparse = rng.choice(10**6, 200, replace=False)
    by_chance = {
        "month": rng.integers(1, 13, 2000),
        "boxes": rng.integers(1, 60, 2000),
        "quantity": rng.integers(1, 101, 2000),
        "status_id": rng.integers(1, 40, 2000),
        "finish": rng.choice([*map(str, range(1, 40)), "D"], 2000),
    }
    keys = {"buyer": rng.integers(1, 101, 2000), "sold_by": rng.choice(sparse, 2000)}
    config, _ = init_and_load(
        tmp_path,
        users={"id": range(1, 101), "height": rng.random(100)},
        shops={"id": sparse, "area": rng.random(200)},
        sales={"id": range(5000, 7000), **by_chance, **keys},
    )
    assert config["nodes"]["sale"]["links"] == {"buyer": "user", "sold_by": "shop"}


@pytest.mark.parametrize(
    ("columns", "time", "ignored"),
    [
        ({"InvoiceDate": DAYS}, "InvoiceDate", []),
        ({"transaction_timestamp": DAYS.dt.as_unit("s").astype("int64")}, "transaction_timestamp", []),
        ({"shipped_at": DAYS + pd.Timedelta("2D"), "bought": DAYS}, "bought", ["shipped_at"]),
        ({"date": DAYS + pd.Timedelta("9D"), "created_at": DAYS}, "created_at", ["date"]),
        ({"b": DAYS + pd.Timedelta("2h"), "a": DAYS}, "a", ["b"]),
        ({"dob": DAYS - pd.Timedelta("9000D"), "seen": DAYS}, "seen", []),
        ({"date": DAYS.dt.date, "timestamp": DAYS}, "timestamp", []),
        ({"account_created": np.tile(DAYS[:20] - pd.Timedelta("99D"), 20), "created": DAYS}, "created", []),
        ({"updated_at": DAYS}, "updated_at", []),
    ],
)
def test_the_time_is_when_the_row_was_created_and_later_dates_are_ignored(tmp_path, columns, time, ignored):
    config, _ = init_and_load(
        tmp_path,
        accounts={"id": range(20), "joined": DAYS[:20] - pd.Timedelta("99D"), "last_login": DAYS[380:].to_numpy()},
        sales={"id": range(400), "account_id": [*range(20)] * 20, **columns},
    )
    sale, account = config["nodes"]["sale"], config["nodes"]["account"]
    assert (sale["time"], sale.get("ignore", [])) == (time, ignored)
    assert (account["time"], account["ignore"]) == ("", ["last_login"])


def test_composite_keys_inherited_times_and_label_tables_are_found(tmp_path):
    lines = pd.DataFrame({"order_id": np.arange(40).repeat(2), "line_number": [1, 2] * 40, "price": 1.5})
    config, summary = init_and_load(
        tmp_path,
        orders={"id": range(40), "placed": DAYS[:40]},
        lines=lines,
        refunds=lines[::3].rename(columns={"price": "fee"}).assign(id=range(27)),
        labels={"order_id": range(40), "date": "2025-01-01", "label": ["a", "b"] * 20},
    )
    assert config["nodes"]["line"]["id"] == ["order_id", "line_number"]
    assert config["nodes"]["refund"]["links"]["line"] == {"kind": "line", "columns": ["order_id", "line_number"]}
    assert config["nodes"]["refund"]["time"].endswith(".placed")
    task = {"file": "labels.csv", "kind": "order", "id": "order_id", "time": "date", "label": "label"}
    assert config["tasks"] == {"labels": task} and summary.relations["refund.line"] == 27


def test_a_key_that_is_unique_by_chance_or_numbers_its_group_is_not_the_whole_id(tmp_path, rng):
    orders = create_codes(rng, 40)
    config, _ = init_and_load(
        tmp_path,
        shop_orders={"order_id": orders, "total": rng.random(40)},
        shop_reviews={"review_id": create_codes(rng, 30), "order_id": orders[:30], "stars": 4},
        items={"order_id": [*orders.repeat(2), orders[0]], "item_id": [1, 2] * 40 + [3], "price": 1.5, "tax": 0.5},
    )
    ids = {kind: section["id"] for kind, section in config["nodes"].items()}
    assert ids == {"shop_order": "order_id", "shop_review": "review_id", "item": ["order_id", "item_id"]}
    assert config["nodes"]["item"]["links"] == config["nodes"]["shop_review"]["links"] == {"order_id": "shop_order"}


def test_rows_past_the_sample_decide_on_ids_and_keys(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(profiles, "_MAX_SAMPLE_ROWS", 64)
    monkeypatch.setattr(table_files, "BLOCK_BYTES", 1)
    codes = create_codes(rng, 300)
    pd.DataFrame({"code": codes, "size": rng.random(300)}).to_parquet(tmp_path / "parts.parquet")
    uses = {"id": [*range(299), 0], "what": rng.choice(codes[200:], 300), "cost": rng.random(300)}
    pd.DataFrame(uses).to_parquet(tmp_path / "uses.parquet")
    config, summary = init_and_load(tmp_path)
    assert config["nodes"]["use_row"] == {"file": "uses.parquet", "id": "", "links": {"id": "use", "what": "part"}}
    assert summary.kinds == {"part": 300, "use_row": 300, "use": 299}


def test_files_with_one_name_and_the_same_columns_are_one_table(tmp_path):
    rows = {"shop": ["a", "b"] * 20, "total": np.arange(40) / 7, "sold_on": DAYS[:40]}
    config, summary = init_and_load(tmp_path, sales_2023=rows, sales_2024=rows)
    assert config["nodes"]["sale"]["file"] == ["sales_2023.csv", "sales_2024.csv"] and summary.nodes == 80


def test_a_directory_with_no_tables_is_refused_with_the_reasons(tmp_path):
    (tmp_path / "a.zip").write_text("not an archive")
    with pytest.raises(InvalidInputError, match=r"Skipped a\.zip: it cannot be read as a \.zip archive"):
        api.init(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"InvoiceDate": DAYS[:40].dt.strftime("%d janv. %Y")},
            '"01 janv. 2024" in column "InvoiceDate" is not a time',
        ),
        ({"InvoiceDate": 45_000 + np.arange(40)}, "could be a spreadsheet's dates"),
        ({"created_at": 45_000 + np.arange(40)}, "could be a spreadsheet's dates"),
        ({"id": ["", *range(39)], "total": ["$", *np.arange(39) / 7]}, "a row of units"),
        ({"time": 45_000.25 + np.arange(40)}, "could be a spreadsheet's dates"),
        ({"split": ["train"] * 39 + ["trian"]}, 'the split is "trian"'),
        ({"id": [*(f"s{index}" for index in range(39)), "Total"], "shop": ["a"] * 39 + [""]}, "a row of totals"),
    ],
)
def test_what_cannot_be_read_is_refused_instead_of_being_taken_for_a_feature(tmp_path, changes, message):
    with pytest.raises(InvalidInputError, match=message):
        init_and_load(tmp_path, sales={"id": range(40), "total": np.arange(40) / 7} | changes)


def test_users_are_the_source_of_edges_in_any_column_order(tmp_path):
    config, _ = init_and_load(tmp_path, buys={"item_id": [1, 2, 2], "user_id": [5, 5, 6]})
    assert (config["edges"]["buys"]["source"], config["edges"]["buys"]["source_column"]) == ("user", "user_id")


def test_declared_keys_are_taken_as_given():
    def declare(name, columns, primary_key, *foreign_keys):
        return DeclaredTable(name, [TableFile(Path(name), contents=pa.table(columns))], primary_key, foreign_keys)

    to_people, to_seats = ForeignKey(("who",), "people", ("n",)), ForeignKey(("b", "a"), "seats", ("seat", "hall"))
    tables = [
        declare("people", {"n": [1, 2], "age": [30, 40]}, ("n",)),
        declare("seats", {"hall": [1, 1], "seat": [1, 2], "cost": [2.5, 3]}, ("hall", "seat")),
        declare("bookings", {"who": [1, 2], "a": [1, 1], "b": [2, 1]}, ("who", "a", "b"), to_people, to_seats),
    ]
    config = tomllib.loads(format_config(infer_config(tables, DataOptions()), lambda files: {"table": "t"}))
    assert [section["id"] for section in config["nodes"].values()] == ["n", ["hall", "seat"]]
    ends = {"source": "people", "target": "seat", "source_column": "who", "target_column": ["a", "b"]}
    assert config["edges"] == {"bookings": {"table": "t", **ends}}


def generate_schema(rng):
    """Return tables by name, and the kind that each (table, key column) refers to."""
    spell = rng.choice([str, str.upper, lambda name: name.title().replace("_", "")])
    tables, ids, keys = {}, {}, {}
    for index, name in enumerate(rng.choice(["shop", "card", "agent", "depot", "claim", "visit"], 4, replace=False)):
        count = int(rng.integers(60, 300))
        style = rng.choice(["consecutive", "sparse", "text", "none"][: 3 + (index > 1)])
        columns = {
            "month": rng.integers(1, 13, count),
            "amount": rng.random(count),
            "tone": rng.choice(["a", "b"], count),
        }
        for parent, (parent_style, parent_ids) in ids.items():
            if parent == [*ids][-1] or rng.random() < 0.4:
                is_named = parent_style == "consecutive" or rng.random() < 0.5
                column = f"{parent}_id" if is_named else f"via_{'pqrs'[[*ids].index(parent)]}"
                values = pd.Series(rng.choice(parent_ids, count))
                columns[column] = values.mask(rng.random(count) < rng.choice([0, 0.1]))
                keys[name, spell(column)] = parent
        for column in rng.choice(["created_at", "seen", "closed_on", "birth_date"], rng.integers(3), replace=False):
            columns[column] = DAYS.sample(count, random_state=rng).to_numpy()
        row_count = count
        if style != "none":
            own_ids = {
                "consecutive": np.arange(1, count + 1),
                "sparse": rng.choice(10**7, count, replace=False),
                "text": create_codes(rng, count, name[0]),
            }[style]
            id_name = rng.choice(["id", f"{name}_id", *["tag"] * (style == "text")])
            columns, ids[name] = {id_name: own_ids, **columns}, (style, own_ids)
            row_count -= int(rng.choice([0, count // 10]))  # so that some keys name no row
        tables[name] = pd.DataFrame(columns)[:row_count].rename(columns=spell)
    return tables, keys


@pytest.mark.parametrize("seed", range(12))
def test_what_init_writes_loads_with_the_generated_keys(tmp_path, seed):
    rng = np.random.default_rng(seed)
    tables, keys = generate_schema(rng)
    for name, table in tables.items():
        if (suffix := rng.choice(["csv", "csv.zip", "csv.gz", "parquet"])) == "parquet":
            table.to_parquet(tmp_path / f"{name}s.parquet")
        else:
            table.to_csv(tmp_path / f"{name}s.{suffix}", index=bool(rng.integers(2)))
    config, summary = init_and_load(tmp_path)
    sections = config["nodes"].items()
    assert {(name, key): kind for name, each in sections for key, kind in each.get("links", {}).items()} == keys
    assert summary.nodes - summary.blank_nodes == sum(map(len, tables.values()))
    assert summary.edges == sum(tables[name][key].count() for name, key in keys)
