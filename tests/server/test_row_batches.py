"""The kernels that parse batches of raw rows, against the row parser."""

import cProfile
import pstats
from dataclasses import replace

import numpy as np
import pytest

from sageserve.errors import InvalidInputError
from sageserve.limits import Limits
from sageserve.packed import CLIENT_MESSAGES
from sageserve_client.values import encode_value
from sageserve_graph_store import row_kernels
from sageserve_graph_store.batch_parser import MIN_BATCH_SIZE, parse_row_batch
from sageserve_graph_store.edits import Edits, Link, Row, RowBatch
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.keys import NULL_TOKENS
from sageserve_graph_store.mutation import MutationBuilder
from sageserve_graph_store.records import NO_NUMBER
from sageserve_graph_store.row_parser import get_parser
from sageserve_graph_store.schema import Column, Kind, Relation, Schema
from sageserve_server.codec.requests import decode_nodes

COLUMN_TYPES = "number", "flag", "date", "category", "text", "list"
COLUMNS = *(Column(name, name) for name in COLUMN_TYPES), Column("vector", "vector", 2)
SCHEMA = Schema(
    (
        Kind("user", implicit=True),
        Kind("item", COLUMNS[:2]),
        Kind("order", COLUMNS, timed=True, time_column="at", unused=("label",)),
    ),
    (
        Relation("order.buyer", "order", "user", timed=True, key_column="buyer"),
        Relation("order.seller", "order", "user", timed=True, key_column="seller", integer_keys=True),
        Relation("order.items", "order", "item", timed=True, key_column="items", key_separators=";"),
    ),
)
UNNAMED = Schema(
    (Kind("", COLUMNS, timed=True, time_column="at"),), (Relation("buyer", "", "", timed=True, key_column="buyer"),)
)
NAMES = [*COLUMN_TYPES, "vector", "at", "label", "buyer", "seller", "items"]
PLAIN_ROW = {
    "buyer": "ann",
    "number": 2.5,
    "flag": True,
    "date": "1990-02-03",
    "category": 7,
    "text": "a b",
    "vector": np.float32([1, 2]),
    "at": "2024-05-31T14:00:00.25+02:00",
    "label": 1,
    "seller": 12,
    "list": None,
}
VALUES = [
    *(None, True, False, 0.0, -0.0, 1, 100, -3, 0.5, 1e-7, 1e15 - 1, 1e15, 1e16, 2**53 + 1, 1e20, 1.1e20, np.inf),
    *(999_999_999, 10**9, 1_717_164_000.1234565, 1_899_999_999, 2_024_053_114, 1_717_164_000_123, 5e12, 20240531),
    *("", " ", "a", " a", "a\n", "\x1fa", "a b", "é", " a", "a;b", "['a', 'b']", "x" * 507, "x" * 508, "1:26.5"),
    *(
        "7",
        "007",
        "7.0",
        "7.00",
        "-7.0",
        ".0",
        "a.0",
        "1e+05",
        "1E+12",
        "12e3",
        "a.b+c",
        "user:",
        "user:a",
        "user:user:a",
    ),
    *("true", "N", "1717164000", "1717164000123", "0", "1_0", "1" * 15, "1" * 30),
    *(spell(token) for token in sorted(NULL_TOKENS | NO_NUMBER) for spell in (str, str.upper, str.title)),
    *("2024-02-29", "2023-02-29", "2024-13-01", "2024-00-10", "1900-01-01", "2100-12-31", "1799-01-01", "2024-05-3x"),
    *(
        f"2024-05-31{rest}"
        for rest in (
            *("T14:00:00", " 23:59:59Z", "T24:00:00", "T14:60:00", "T14:00:60", "T14:00", "t14:00:00", "T14-00-00"),
            *("T14:00:00.5", "T14:00:00.1234569", "T14:00:00.", "T14:00:00.Z", "T14:00:00.5x", "T14:00:00 UTC", "T"),
            *("T14:00:00-23:59", "T14:00:00.000001+05:30", "T14:00:00+24:00", "T14:00:00+0530", "T14:00:00ZZ"),
        )
    ),
    *([], ["a", "", "7.0"], ["1", "2"]),
    *map(np.float32, ([], [1], [1, -2], [1, np.nan], [np.nan] * 2, [7e19, 0], [-1e20, 1], [1.4e20, 1], [np.inf, 1])),
]


def serialize_node(node, values=(), time=""):
    cells = [encode_value(name, value) for name, value in dict(values).items()]
    return CLIENT_MESSAGES.Node(id=node, values=cells, time=time).SerializeToString()


def build_mutation(schema, rows, is_private):
    """Return the arrays of a mutation in which other rows and links come before and after `rows`."""
    builder, other = MutationBuilder(schema), f"{schema.kinds[-1].prefix}other".encode()
    if not is_private:
        builder.add(Edits([Row(other, len(schema.kinds) - 1, [0], bytes(12), 5, {0: []})], [Link(0, other, other)]))
    builder.add(Edits(rows, () if is_private else [Link(0, other, other)]), is_private=is_private)
    ids, *arrays = builder.build()
    return ids.tolist(), *(array.tobytes() for array in arrays)


def assert_parsers_agree(schema, messages, ids_required=True, limits=Limits()):  # noqa: B008
    """Return whether kernels parsed the batch."""
    header = GraphHeader(schema)
    try:
        nodes = decode_nodes(messages, limits, "max_nodes")
    except InvalidInputError:
        return False
    try:
        expected = get_parser(header).parse_rows(nodes, "nodes", limits, ids_required)
    except InvalidInputError as error:
        with pytest.raises(type(error)) as raised:
            parse_row_batch(header, nodes, "nodes", limits, ids_required)
        assert str(raised.value) == str(error)
        return False
    rows = parse_row_batch(header, nodes, "nodes", limits, ids_required)
    assert list(rows) == expected and Edits(rows).size == Edits(expected).size
    for is_private in False, True:
        assert build_mutation(schema, rows, is_private) == build_mutation(schema, expected, is_private), messages
    if isinstance(rows, RowBatch):
        taken = rows.take(np.array([3, 1]))
        assert build_mutation(schema, taken, True) == build_mutation(schema, [expected[3], expected[1]], True)
    return isinstance(rows, RowBatch)


@pytest.mark.parametrize("schema", [SCHEMA, replace(SCHEMA, counted_time=True), UNNAMED])
def test_every_value_in_every_column_gives_the_row_parsers_result_or_error(schema):
    node, batch_count = f"{schema.kinds[-1].prefix}1", 0
    for value in VALUES:
        messages = [serialize_node(node, {name: value}) for name in NAMES]
        messages += [serialize_node(node, {"at": "bad"}, value)] if isinstance(value, str) else []
        batch_count += sum(assert_parsers_agree(schema, [message] * MIN_BATCH_SIZE) for message in messages)
    assert batch_count > 4 * len(VALUES)


@pytest.mark.parametrize("ids_required", [False, True])
def test_random_batches_give_the_row_parsers_result_or_error(rng, ids_required):
    def create_node():
        node = rng.choice(
            ["order:1", "item:1", "user:1", "order:", "user:", "", "x"], p=[0.84, 0.05, 0.05, *[0.015] * 4]
        )
        names = {"item:1": NAMES[:2], "user:1": []}.get(node, NAMES)
        values = {str(name): PLAIN_ROW.get(name, "1;2") for name in rng.permutation(names) if rng.random() < 0.8}
        for name in "category", "text", "list", "label", "seller", " Buyer", "ORDER:at", "unknown":
            if rng.random() < (0.2 if name in values else 0.005):
                values[name] = VALUES[rng.integers(len(VALUES))]
        return serialize_node(node, values, "2024-01-01" if rng.random() < 0.1 else "")

    batches = [[create_node() for _ in range(5)] for _ in range(400)]
    limits = [Limits(), Limits(), Limits(max_neighbors=3), Limits(max_id_bytes=8)] * 100
    assert sum(assert_parsers_agree(SCHEMA, batch, ids_required, each) for batch, each in zip(batches, limits)) > 40
    for schema, node in (SCHEMA, ""), (SCHEMA, "order:"), (UNNAMED, ""):
        messages = [serialize_node(node, {"text": "a", "buyer": "b"})] * MIN_BATCH_SIZE
        assert assert_parsers_agree(schema, messages, ids_required) != ids_required
    assert assert_parsers_agree(SCHEMA, [serialize_node(f"{kind}:1") for kind in ("user", "item", "order") * 11])
    assert len(row_kernels.classify_cells.signatures) == len(row_kernels.encode_rows.signatures) == 1


def test_corrupted_messages_give_the_row_parsers_result_or_error(rng):
    valid, batch_count = serialize_node("order:1", PLAIN_ROW | {"list": ["a"]}, "2024-01-01"), 0
    for _ in range(3000):
        corrupted = bytearray(valid)
        for offset in rng.integers(len(valid), size=rng.integers(1, 3)):
            corrupted[offset] = rng.integers(rng.choice([64, 256]))
        batch_count += assert_parsers_agree(SCHEMA, [valid] * (MIN_BATCH_SIZE - 1) + [bytes(corrupted)])
    assert batch_count > 100
    assert not assert_parsers_agree(SCHEMA, [serialize_node("order:1", {"label": 1}) * 2] * MIN_BATCH_SIZE)


def test_plain_rows_take_no_python_call_each():
    header = GraphHeader(SCHEMA)

    def count_calls(row_count):
        messages = [serialize_node(f"order:{row}", PLAIN_ROW) for row in range(row_count)]
        with cProfile.Profile() as profile:
            rows = parse_row_batch(header, decode_nodes(messages, Limits(), "max_nodes"), "nodes", Limits())
            build_mutation(SCHEMA, rows, True)
        return pstats.Stats(profile).total_calls

    count_calls(MIN_BATCH_SIZE)
    assert count_calls(256) <= count_calls(MIN_BATCH_SIZE) + 10
