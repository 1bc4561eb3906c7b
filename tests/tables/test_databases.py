"""`table`, `query` and `database` in graph.toml, on a real PostgreSQL and on SQLite."""

import gc
import sqlite3
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
from adbc_driver_postgresql import dbapi
from hypothesis import given, settings
from hypothesis import strategies as st

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve_tables.config import parse_config
from sageserve_tables.databases.urls import parse_database_url
from sageserve_tables.readers.table import BLOCK_BYTES
from sageserve_tables.readers.table_files import open_table
from tests.support.postgresql import execute_sql
from tests.support.processes import wait_until
from tests.support.record_datasets import extract_contents, read_tables, write_tables

SHOP = """
CREATE TABLE users (id integer, age numeric(4, 1), country char(5), joined date, is_member boolean);
INSERT INTO users VALUES (1, 30.5, 'NA', '2024-01-01', true), (2, NULL, 'DE', '2024-01-02', false),
    (3, 41, 'DE', NULL, NULL);
CREATE TABLE "Buys" (user_id integer, item text, "time" timestamp, quantity integer);
INSERT INTO "Buys" VALUES (1, 'x', '2024-02-01 10:00:00', 1), (2, 'y', '2024-02-02 10:00:00', 2),
    (3, 'y', '2024-02-03 10:00:00', 0);
"""
LAYOUT = """
[nodes.user]
{users}
[edges.buys]
{buys}
source = "user"
target = "item"
source_column = "user_id"
target_column = "item"
where = "quantity > 0 -- not returns"
[tasks.churn]
{labels}
kind = "user"
where = "id < 3"
"""
LABELS_QUERY = "SELECT id, '2024-03-01' AS time, CASE WHEN id = 1 THEN 'a' ELSE 'b' END AS label FROM users; "


@pytest.fixture(params=["postgresql", "sqlite"])
def create_database(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("postgresql").create_database
    return lambda script: create_sqlite(tmp_path / "my shop?.sqlite", script)


def create_sqlite(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return str(path)


def open_source(url, **section):
    config = parse_config({"database": url, "nodes": {"row": section}}, Path())
    return open_table(config.nodes[0].file[0], bool)


def read_columns(url, **section):
    table = open_source(url, **section)
    batches = list(table.batches())
    return {
        name: [value for batch in batches for value in batch.columns[index].to_pylist()]
        for index, name in enumerate(table.names)
    }


def test_nodes_edges_and_labels_equal_those_of_the_same_rows_in_files(tmp_path, create_database, monkeypatch):
    users = {"id": [1, 2, 3], "age": [30.5, None, 41], "country": ["NA", "DE", "DE"]}
    users |= {"joined": ["2024-01-01", "2024-01-02", None], "is_member": [True, False, None]}
    buys = {"user_id": [1, 2, 3], "item": list("xyy"), "time": [f"2024-02-0{day} 10:00:00" for day in (1, 2, 3)]}
    labels = {"id": [1, 2, 3], "time": "2024-03-01", "label": list("abb")}
    layout = LAYOUT.format(**{name: f'file = "{name}.csv"' for name in ("users", "buys", "labels")})
    files = write_tables(tmp_path / "files", layout, users=users, buys=buys | {"quantity": [1, 2, 0]}, labels=labels)
    expected = read_tables(files)

    layout = LAYOUT.format(users='table = "users"', buys='table = "buys"', labels=f'query = "{LABELS_QUERY}"')
    directory = write_tables(tmp_path / "database", layout)
    with pytest.raises(InvalidInputError, match="SAGESERVE_DATABASE"):
        read_tables(directory)
    monkeypatch.setenv("SAGESERVE_DATABASE", create_database(SHOP))
    actual = read_tables(directory)
    assert actual.schema == expected.schema and extract_contents(actual) == extract_contents(expected)
    assert actual.examples.nodes.tolist() == expected.examples.nodes.tolist() and len(actual.examples.nodes) == 2


def test_postgresql_types(postgresql):
    cases = {
        "1.50::numeric": "1.50",
        "12345678901234567890::numeric(20)": "12345678901234567890",
        "2.5::price": "2.50",
        "12.5::money": "12.50",
        "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
        "'low'::level": "low",
        "'{low,high}'::level[]": ["low", "high"],
        """'{"a": 1}'::json""": '{"a": 1}',
        """'"word"'::jsonb""": "word",
        "'null'::jsonb": None,
        "'{{1,2},{3,4}}'::int[]": [1, 2, 3, 4],
        "'{1.5,2}'::numeric[]": ["1.5", "2"],
        """'{"a b",ü}'::text[]""": ["a b", "ü"],
        "'2024-05-31 14:00'::timestamp": datetime(2024, 5, 31, 14),
        "'2024-05-31 14:00+02'::timestamptz": datetime(2024, 5, 31, 12, tzinfo=UTC),
        "'2024-05-31 23:00Z'::timestamptz::date": date(2024, 5, 31),
        "'infinity'::timestamptz": None,
        "'-infinity'::date": None,
        "'1 day 1.5 s'::interval": 86401.5,
        "'01:00:30'::time": 3630,
        "'ab'::char(5)": "ab",
        "'10.0.0.0/8'::cidr": "10.0.0.0/8",
        "'[1,3)'::int4range": "[1,3)",
        "'\\xff00'::bytea": "ff00",
        "repeat('a', 65)::bytea": None,
        "(1, 'a')::pair": "(1,a)",
        "NULL": None,
    }
    url = postgresql.create_database(
        "CREATE TYPE level AS ENUM ('low', 'high'); CREATE DOMAIN price AS numeric(9, 2);"
        "CREATE TYPE pair AS (x int, y text)"
    )
    query = "SELECT " + ", ".join(f'{value} AS "Value {index}"' for index, value in enumerate(cases))
    assert dict(zip(cases, (value for (value,) in read_columns(url, query=query).values()))) == cases
    schema = read_tables(api.Graph.from_layout({"database": url, "nodes": {"row": {"query": query}}})).schema
    types = {list(cases)[int(column.name.split()[1])]: column.type for column in schema.kinds[0].columns}
    assert [types[value] for value in ("1.50::numeric", "'1 day 1.5 s'::interval", "'{1.5,2}'::numeric[]")] == [
        "number",
        "number",
        "vector",
    ]


def test_table_names_may_have_a_schema_and_any_letter_case(postgresql):
    tables = ["orders", '"Orders"', '"Sales"."Order Lines"', '"a.b"', '"x""; --"']
    script = "".join(f"CREATE VIEW {table} AS SELECT {index} AS id;" for index, table in enumerate(tables))
    url = postgresql.create_database(f'CREATE SCHEMA "Sales"; {script}')
    names = {"orders": 0, "public.orders": 0, "Orders": 1, '"Orders"': 1, "a.b": 3, 'x"; --': 4}
    for name, index in (names | dict.fromkeys(("sales.order lines", '"Sales"."Order Lines"'), 2)).items():
        assert read_columns(url, table=name) == {"id": [index]}
    with pytest.raises(InvalidInputError, match=r'could be "public"\."Orders" or "public"\."orders"'):
        open_source(url, table="ORDERS")
    with pytest.raises(InvalidInputError, match=r'no table "Order Lines".*"Sales.Order Lines"'):
        open_source(url, table="Order Lines")


def test_sqlite_cells_of_another_type_after_the_first_batch(tmp_path):
    script = """
    CREATE TABLE t (id, late_real, late_text, late_value, flag BOOLEAN, day DATETIME, data);
    WITH RECURSIVE r(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM r WHERE i < 70000)
    INSERT INTO t SELECT i, 1, 1, NULL, 1, 2460462.0, NULL FROM r;
    INSERT INTO t VALUES (9007199254740993, 2.5, 'A7', 'x', 0, '2024-06-01', x'ff00'), (0, 1, 1, 1, 1, 1717156800, 1);
    """
    columns = read_columns(create_sqlite(tmp_path / "t.db", script), table="t")
    assert len(columns["id"]) == 70_002
    assert {name: [values[0], *values[-2:]] for name, values in columns.items()} == {
        "id": [1, 2**53 + 1, 0],
        "late_real": [1, 2.5, 1],
        "late_text": ["1", "A7", "1"],
        "late_value": [None, "x", "1"],
        "flag": [True, False, True],
        "day": ["2024-05-31T12:00:00.000Z", "2024-06-01", "2024-05-31T12:00:00.000Z"],
        "data": [None, "ff00", "1"],
    }


def test_batches_are_bounded_and_the_copy_is_deleted(create_database, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(write_tables(tmp_path / "temporary")))
    numbers = "WITH RECURSIVE r(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM r WHERE i < 3000)"
    table = open_source(create_database(SHOP), query=f"{numbers} SELECT i, '{'x' * 10_000}' AS body FROM r")
    sizes = [(len(batch.rows), batch.columns[1].nbytes) for batch in table.batches()]
    assert sum(rows for rows, _ in sizes) == 3000 and max(size for _, size in sizes) < 2 * BLOCK_BYTES
    del table
    gc.collect()
    assert not list((tmp_path / "temporary").iterdir())


def test_all_tables_come_from_one_snapshot_and_no_transaction_stays_open(postgresql):
    url = postgresql.create_database("CREATE TABLE a AS SELECT 1 AS id; CREATE TABLE b AS SELECT 1 AS id")
    sections = {"a": {"query": "SELECT id FROM a, pg_advisory_xact_lock(1)"}, "b": {"table": "b"}}
    config = parse_config({"database": url, "nodes": sections}, Path())
    with ThreadPoolExecutor() as executor, dbapi.connect(url, autocommit=True) as writer, writer.cursor() as cursor:
        cursor.executescript("SELECT pg_advisory_lock(1)")
        first = executor.submit(open_table, config.nodes[0].file[0], bool)
        wait_until(lambda: cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        cursor.executescript("INSERT INTO b VALUES (2)")
        cursor.executescript("SELECT pg_advisory_unlock(1)")
        first.result()
        readers = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'sageserve'"
        wait_until(lambda: not cursor.execute(readers).fetchall())
    assert [batch.columns[0].to_pylist() for batch in open_table(config.nodes[1].file[0], bool).batches()] == [[1]]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"query": "SELECT nope FROM users"}, r"the query of \[nodes.row\] in .* cannot be read: .*nope"),
        ({"table": "users", "where": "nope > 0"}, "table users in .* cannot be read: .*nope"),
        ({"query": "DELETE FROM users RETURNING id"}, "cannot be read"),
        ({"query": "SELECT 1) AS a; COMMIT; DELETE FROM users; SELECT * FROM (SELECT 1"}, "cannot be read"),
        ({"table": "users", "query": "SELECT 1"}, "only one of"),
        ({"table": "users", "database": "x"}, "Move it above"),
    ],
)
def test_invalid_sources_are_refused_and_change_nothing(create_database, section, message):
    url = create_database(SHOP)
    with pytest.raises(InvalidInputError, match=message):
        open_source(url, **section)
    assert read_columns(url, table="users")["id"] == [1, 2, 3]
    assert read_columns(url, table="users", where="id > 3")["id"] == []


def test_a_function_cannot_write_and_a_late_error_is_reported(postgresql):
    url = postgresql.create_database("CREATE SEQUENCE counter")
    with pytest.raises(InvalidInputError, match="read-only transaction"):
        open_source(url, query="SELECT nextval('counter')")
    with pytest.raises(InvalidInputError, match="division by zero"):
        open_source(url, query="SELECT 1 / (2000000 - i) FROM generate_series(1, 2000000) i")


def test_the_variable_supplies_the_password_and_does_not_redirect_database(postgresql, monkeypatch):
    url, other = (postgresql.create_database(f"CREATE TABLE t AS SELECT {number} AS id") for number in (1, 2))
    public = parse_database_url(url, Path(), "").public
    with pytest.raises(InvalidInputError, match="no password supplied"):
        open_source(public, table="t")
    monkeypatch.setenv("SAGESERVE_DATABASE", url)
    assert read_columns(public, table="t") == {"id": [1]}
    assert read_columns(other, table="t") == {"id": [2]}


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://test:hunter2@{address}/postgres",
        "postgresql+psycopg://test@{address}/postgres?password=hunter2",
        "postgresql://test:a@hunter2@{address}/postgres",
        "postgresql://test:1/hunter2@{address}/postgres",
        "postgresql://test:hunter2%@{address}/postgres",
        "postgresql://test:hunter2 a@{address}/postgres",
        "postgresql://test@{address}/postgres?password=a&hunter2",
        "postgresql:/test:hunter2@{address}",
        "mysql://test:hunter2@{address}/shop",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_errors_do_not_show_the_password(postgresql, template):
    with pytest.raises(InvalidInputError) as raised:
        open_source(template.format(address=f"127.0.0.1:{postgresql.port}"), table="t")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@settings(derandomize=True, database=None)
@given(st.text(":/@?&=%#[] a1", max_size=4), st.text(":/@?&=%#[] a1", max_size=4))
def test_no_password_reaches_the_public_url(prefix, suffix):
    try:
        shown = repr(parse_database_url(f"postgresql://user:{prefix}hunter2{suffix}@127.0.0.1/shop", Path(), "It"))
    except InvalidInputError as error:
        shown = str(error)
    assert "hunter2" not in shown


def test_text_in_another_encoding_is_converted(postgresql):
    execute_sql(postgresql.get_url(), "CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    assert read_columns(postgresql.get_url("latin"), query="SELECT chr(252) AS größe") == {"größe": ["ü"]}
