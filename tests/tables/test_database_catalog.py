"""`sageserve init` on a database."""

import tomllib

import pytest

from sageserve import api
from sageserve.errors import InvalidInputError
from tests.support.commands import run, run_json
from tests.support.postgresql import execute_sql
from tests.support.record_datasets import extract_contents, read_tables
from tests.tables.test_databases import create_sqlite

# No name of a key column says what it refers to, so only the catalog can.
SHOP = """
CREATE TABLE "Customers" ("Code" text PRIMARY KEY, age integer, sponsor text REFERENCES "Customers");
CREATE TABLE products (sku integer PRIMARY KEY, price numeric(6, 2));
CREATE TABLE orders (number integer PRIMARY KEY, buyer text REFERENCES "Customers" ("Code"), placed timestamp);
CREATE TABLE lines (
    position integer, parent integer REFERENCES ORDERS (NUMBER), article integer REFERENCES products, quantity integer,
    PRIMARY KEY (parent, position)
);
CREATE TABLE refunds (id integer PRIMARY KEY, b integer, a integer, amount real, FOREIGN KEY (a, b) REFERENCES lines);
CREATE TABLE wishes (who text REFERENCES "Customers", what integer REFERENCES products, PRIMARY KEY (who, what));
CREATE TABLE coupons (id integer PRIMARY KEY);
CREATE TABLE alembic_version (version_num text PRIMARY KEY);
CREATE VIEW big_orders AS SELECT * FROM orders;
INSERT INTO "Customers" VALUES ('ann', 30, NULL), ('bob', 40, 'ann');
INSERT INTO products VALUES (7, 1.5), (8, 2);
INSERT INTO orders VALUES (1, 'ann', '2024-01-01 10:00:00'), (2, 'bob', '2024-01-02 10:00:00');
INSERT INTO lines VALUES (1, 1, 7, 1), (2, 1, 8, 3), (1, 2, 7, 2);
INSERT INTO refunds VALUES (1, 2, 1, 0.5);
INSERT INTO wishes VALUES ('ann', 8), ('bob', 8);
INSERT INTO alembic_version VALUES ('abc');
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["postgresql", "sqlite"])
def create_database(request):
    if request.param == "postgresql":
        return request.getfixturevalue("postgresql").create_database
    return lambda script: create_sqlite("shop.sqlite", script)


def list_links(directory):
    return {(relation, *sorted(ends)) for relation, *ends, _ in extract_contents(read_tables(directory))[1]}


def test_declared_keys_give_a_graph_that_loads(create_database, tmp_path, monkeypatch):
    output = run("init", url := create_database(SHOP))
    text = (tmp_path / "graph.toml").read_text()
    assert "s3cr3t" not in text + output
    assert all(f": {table}\n" in text for table in ("coupons", "alembic_version", "big_orders"))
    config = tomllib.loads(text)
    assert config["nodes"]["line"]["id"] == ["parent", "position"] and config["nodes"]["order"]["time"] == "placed"
    assert [section["table"] for section in config["edges"].values()] == ["wishes"]
    monkeypatch.setenv("SAGESERVE_DATABASE", url)
    assert run_json("load", ".")["nodes"] == 10
    links = list_links(tmp_path)
    assert len(links) == 12 and {link[1:] for link in links} >= {
        ("customer:ann", "customer:bob"),
        ("customer:bob", "order:2"),
        ("line:1|2", "order:1"),
        ("line:1|2", "product:8"),
        ("line:1|2", "refund:1"),
        ("customer:ann", "product:8"),
    }
    with pytest.raises(InvalidInputError, match="--overwrite"):
        run("init", url)


def test_tables_selects_tables_and_views(create_database, tmp_path, monkeypatch):
    monkeypatch.setenv("SAGESERVE_DATABASE", create_database(SHOP))
    run("init", "--tables", "cust*,big_orders", "--output-directory", "graph")
    config = tomllib.loads((tmp_path / "graph/graph.toml").read_text())
    assert "database" not in config
    assert {section["table"] for section in config["nodes"].values()} == {"Customers", "big_orders"}
    with pytest.raises(InvalidInputError, match='No table matches "nope", for --tables'):
        run("init", "--tables", "nope")


def test_tables_with_no_declared_keys_are_inferred(create_database, tmp_path, monkeypatch):
    url = create_database("""
    CREATE TABLE users (user_id integer, age integer); INSERT INTO users VALUES (1, 30), (2, 40);
    CREATE TABLE posts (id integer, user_id integer, size real); INSERT INTO posts VALUES (5, 1, 0.5), (6, 1, 2);
    """)
    monkeypatch.setenv("SAGESERVE_DATABASE", url)
    api.init(url)
    assert list_links(tmp_path) == {("post.user_id", "post:5", "user:1"), ("post.user_id", "post:6", "user:1")}


def test_schemas_partitions_enums_and_a_user_who_may_only_select(postgresql, tmp_path, monkeypatch):
    url = postgresql.create_database("""
    CREATE SCHEMA sales; CREATE TYPE tier AS ENUM ('10', '20');
    CREATE TABLE accounts (id uuid PRIMARY KEY, tier tier);
    CREATE TABLE sales.accounts (id integer PRIMARY KEY, owner uuid REFERENCES accounts, size real)
        PARTITION BY RANGE (id);
    CREATE TABLE sales.accounts_low PARTITION OF sales.accounts DEFAULT;
    CREATE TABLE salaries AS SELECT 1 AS id;
    INSERT INTO accounts VALUES (gen_random_uuid(), '10'), (gen_random_uuid(), '20');
    INSERT INTO sales.accounts SELECT row_number() OVER (), id, 1.5 FROM accounts;
    """)
    execute_sql(url, "CREATE ROLE reader LOGIN PASSWORD 'hunter2'; GRANT USAGE ON SCHEMA sales TO reader")
    execute_sql(url, "GRANT SELECT ON accounts, sales.accounts TO reader")
    text = api.init(f"postgresql://reader:hunter2@{url.rpartition('@')[2]}").read_text()
    assert "may not read them: salaries" in text and "accounts_low" not in text and "hunter2" not in text
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    schema = read_tables(tmp_path).schema
    columns = {column.name: column.type for kind in schema.kinds for column in kind.columns}
    assert columns == {"tier": "category", "size": "number"} and len(list_links(tmp_path)) == 2


def test_a_timestamp_may_be_a_key_and_a_log_of_changes_is_left_out(postgresql, tmp_path, monkeypatch):
    url = postgresql.create_database("""
    CREATE TABLE ticks (at timestamptz PRIMARY KEY, price real); INSERT INTO ticks VALUES ('2024-01-01', 1.5);
    CREATE TABLE notes (id integer PRIMARY KEY, at timestamptz REFERENCES ticks);
    INSERT INTO notes VALUES (1, '2024-01-01');
    CREATE TABLE audit AS SELECT 1 AS id, 'delete' AS operation;
    CREATE TABLE no_columns ();
    """)
    monkeypatch.setenv("SAGESERVE_DATABASE", url)
    assert "logs of changes: audit" in api.init().read_text() and len(list_links(tmp_path)) == 1


def test_sqlite_keys_that_name_nothing_or_are_violated(tmp_path):
    (directory := tmp_path / "data").mkdir()
    script = """
    CREATE TABLE users (id INTEGER PRIMARY KEY, age); INSERT INTO users VALUES (1, 30), (2, '');
    CREATE TABLE posts (id INTEGER PRIMARY KEY, author REFERENCES users, a REFERENCES gone, b REFERENCES users(gone));
    INSERT INTO posts VALUES (1, 1, 1, 1), (2, '2', 1, 1), (3, 99, 1, 1);
    CREATE VIRTUAL TABLE search USING fts5(body); INSERT INTO search VALUES ('a');
    """
    path = api.init(create_sqlite(directory / "blog.db", script))
    config = tomllib.loads(path.read_text())
    assert (path.parent, config["database"], sorted(config["nodes"])) == (directory, "blog.db", ["post", "user"])
    assert list_links(directory) >= {("post.author", "post:1", "user:1"), ("post.author", "post:2", "user:2")}
    with pytest.raises(InvalidInputError, match="sageserve init"):
        api.load(directory / "blog.db")
