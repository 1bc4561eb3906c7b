"""Generated requests, broken in their values or their bytes, never give INTERNAL or UNKNOWN and change nothing."""

import asyncio
import json
import re
import resource
import socket
from collections import Counter
from itertools import chain

import grpc
import pytest
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from sageserve.packed import SERVICE, UNARY_METHODS
from sageserve.v1 import embedding_pb2
from tests.support.aggregate_samples import add_random_aggregates
from tests.support.checks import assert_store_matches
from tests.support.http_calls import request_json
from tests.support.processes import find_free_port
from tests.support.record_samples import create_record_model
from tests.support.samples import WIDTH, create_random_graph, create_random_model

VALUES = {
    FieldDescriptor.TYPE_STRING: ["", "n1", "n2", "n3", "n1", "nobody", "\0", "😀" * 120, "x" * 600, "{}", "%s\n"],
    FieldDescriptor.TYPE_FLOAT: [0.0, 1.0, 1.0, 2.0, 0.5, -1.0, 1e-45, 1e20, 3e38, float("nan"), float("inf")],
    FieldDescriptor.TYPE_DOUBLE: [0.0, 1.0, -1.0, 5e-324, 1e300, float("nan"), float("inf")],
    FieldDescriptor.TYPE_BOOL: [False, True],
    FieldDescriptor.TYPE_INT32: [0, 0, 1, 3, -1, 2**31 - 1, -(2**31)],
    FieldDescriptor.TYPE_INT64: [0, 0, 0, 0, 1, -1, 2**63 - 1],
}
_TYPED_FIELDS = {"values", "time", "links", "relation", "kind", "filters"}
TYPED_TEXTS = [
    *["", "", "", "item:1", "item:2", "user:1", "user:2", "order:9", "order:", "shop:1", "\0", "x" * 600],
    *["price", "colour", "tags", "shape", "Amount", "buyer", "item", "at", "likes", "views", "rev_follows"],
    *["1", "7", "-1", "1e999", "2024-01-01", "9999-99-99"],
]

TIMES = [
    *["", "5", "20", "39"] * 8,
    *[
        "0",
        "-1",
        "0.000001",
        "1e9",
        "9" * 12,
        "-" + "9" * 12,
        str(2**63 // 10**6),
        str(-(2**63)),
        "1e999",
        "nan",
        "inf",
    ],
    *[" 7 ", "٣", "\0", "2024-01-01", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.999999Z", "9" * 5000],
]
JSON_VALUES = [None, True, 0, -1, 1.5, 2**64, 10**400, "", "1", "NaN", "\ud800", [], [[]], [None], {}, {"": {}}]


def fill(message, rng, values):
    for field in message.DESCRIPTOR.fields:
        if rng.random() < (0.1 if field.number == 1 else 0.6):
            continue
        if field.name == "limits":
            message.limits["max_nodes"] = 2**40
            continue
        pool = values.get(field.type)
        if field.name in _TYPED_FIELDS and values is VALUES and rng.random() < 0.9:
            continue  # a dense graph refuses these at once
        if field.name == "features" and rng.random() < 0.8:
            message.features.extend([1.0] * (WIDTH - 1) + [pool[rng.integers(len(pool))]])
        elif not field.is_repeated and not pool:
            fill(getattr(message, field.name), rng, values)
        elif not field.is_repeated:
            setattr(message, field.name, pool[rng.integers(len(pool))])
        for _ in range(rng.integers(1, 3) if field.is_repeated and field.name != "features" else 0):
            getattr(message, field.name).append(pool[rng.integers(len(pool))]) if pool else fill(
                getattr(message, field.name).add(), rng, values
            )
    return message


def corrupt_bytes(raw, rng):
    data = bytearray(raw)
    for _ in range(rng.integers(1, 4)):
        offset = rng.integers(len(data) + 1)
        data[offset : offset + rng.integers(3)] = rng.choice(
            [b"", b"\xff", b"\x80" * 11, b"\x7f", rng.bytes(1), rng.bytes(2)]
        )
    return bytes(data)


def generate_requests(rng, count, values):
    # A valid update would be applied, so each begins with an invalid item.
    poison = embedding_pb2.UpdateGraphRequest(
        upsert_edges=[{"source_id": "n1", "target_id": "n2", "weight": -1}]
    ).SerializeToString()
    for index in range(count):
        method = UNARY_METHODS[index % len(UNARY_METHODS)]
        raw = fill(getattr(embedding_pb2, method.input_type.name)(), rng, values).SerializeToString()
        yield (
            method.name,
            poison * (method.name == "UpdateGraph") + (corrupt_bytes(raw, rng) if rng.random() < 0.5 else raw),
        )


def count_statuses(server, requests):
    statuses = Counter()

    async def send_some(channel):
        for method, raw in requests:
            call = channel.unary_unary(f"/{SERVICE.full_name}/{method}")(raw)
            statuses[status := (await call.code()).name] += 1
            assert status in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"), (method, raw)
            details = (await call.details()).encode()
            escaped = len(details) + 2 * sum(not 32 <= byte < 127 for byte in details)
            assert escaped + sum(len(value) * 4 / 3 for _, value in await call.trailing_metadata()) < 2000

    async def send_all():
        async with grpc.aio.insecure_channel(server.address) as channel:
            await asyncio.gather(*(send_some(channel) for _ in range(16)))

    asyncio.run(send_all())
    return statuses


def test_malformed_requests_to_a_typed_graph(serve_records, rng):
    server = serve_records("memory").fill(rng)
    statuses = count_statuses(server, generate_requests(rng, 5000, VALUES | {FieldDescriptor.TYPE_STRING: TYPED_TEXTS}))
    assert statuses.total() == 5000 and statuses["OK"] > 100
    server.assert_stored_vectors_are_right()


def test_ten_thousand_malformed_requests(serve, rng):
    server = serve(create_random_graph(rng), create_random_model(labels="ab"))
    before = server.info()
    statuses = count_statuses(server, generate_requests(rng, 10_000, VALUES))
    assert statuses.total() == 10_000 and min(statuses["OK"], statuses["NOT_FOUND"]) > 100
    assert server.info() == before
    assert_store_matches(server.mirror.store, server.graph)


def generate_timed_requests(rng, count):
    """Reads that are valid but for their times, their values or their counts, so that they reach the model."""

    def choose(*options):
        return options[rng.integers(len(options))]

    def generate_node():
        amount = {"name": "Amount", "number": choose(1.0, 0.0, -1e20, 1e20, 5e-324, float("nan"), 1e21)}
        keys = [{"name": name, "text": choose("1", "2", "", "new")} for name in ("buyer", "item")]
        views = {"relation": "views", "neighbor_ids": ["item:1", "item:2"], "times": [choose(*TIMES), "3"]}
        return choose(
            {"id": choose("user:1", "item:1", "order:9")},
            {"id": "order:9", "values": [amount, *keys], "time": choose(*TIMES)},
            {"id": choose("user:1", "user:new"), "links": [views]},
        )

    for index in range(count):
        method = ("Embed", "Predict", "Search", "ScoreLinks")[index % 4]
        fields = {"nodes": [generate_node() for _ in range(choose(1, 1, 2))], "as_of": choose(*TIMES)}
        fields |= {"skip_unknown_neighbors": True, "skip_unknown_nodes": choose(True, False)}
        if method == "Search":
            fields |= {"k": choose(0, 1, 3, 1000), "new_items": choose(0, 1, 1, 3, 4, 1000, -1, 2**31 - 1)}
        else:
            fields |= {"targets": [generate_node()]} if method == "ScoreLinks" else {"explain": rng.random() < 0.1}
        yield method, getattr(embedding_pb2, f"{method}Request")(**fields).SerializeToString()


def test_extreme_times_and_values_reach_the_aggregates(serve_records, rng):
    server = serve_records("memory", model=add_random_aggregates(create_record_model())).fill(rng)
    before = server.info()
    statuses = count_statuses(server, generate_timed_requests(rng, 2000))
    assert min(statuses["OK"], statuses["INVALID_ARGUMENT"]) > 200
    statuses = count_statuses(server, generate_requests(rng, 1400, VALUES | {FieldDescriptor.TYPE_STRING: TYPED_TEXTS}))
    assert statuses["OK"] > 30 and server.info() == before


def test_extreme_times_and_new_items_reach_a_recommender(serve_records, rng):
    server = serve_records("memory", model=create_record_model(recommends="views", classifier=None)).fill(rng)
    searches = [(method, raw) for method, raw in generate_timed_requests(rng, 3200) if method == "Search"]
    reserving = (request for request in searches if embedding_pb2.SearchRequest.FromString(request[1]).new_items)
    server.client.search("user:1")  # which builds the index
    assert count_statuses(server, reserving)["OK"] > 30


def mutate_json(document, rng):
    """Replace a few of the values, at any depth, with values of other types."""
    if rng.random() < 0.04:
        return JSON_VALUES[rng.integers(len(JSON_VALUES))]
    if isinstance(document, dict):
        return {key: mutate_json(value, rng) for key, value in document.items()}
    return [mutate_json(item, rng) for item in document] if isinstance(document, list) else document


def test_malformed_json_over_http(serve_records, rng):
    port, statuses = find_free_port(), Counter()
    server = serve_records("memory", model=add_random_aggregates(create_record_model()), http_port=port).fill(rng)
    before = server.info()
    generated = generate_requests(rng, 1400, VALUES | {FieldDescriptor.TYPE_STRING: TYPED_TEXTS})
    for method, raw in chain(generated, generate_timed_requests(rng, 600)):
        try:
            document = json_format.MessageToDict(getattr(embedding_pb2, f"{method}Request").FromString(raw))
        except DecodeError:
            body = raw
        else:
            document = mutate_json(document, rng)
            if method == "UpdateGraph" and isinstance(document, dict):
                document["upsertEdges"] = [{"sourceId": "user:1", "targetId": "item:1", "weight": -1}]
            body = json.dumps(document).encode()
            body = corrupt_bytes(body, rng) if method != "UpdateGraph" and rng.random() < 0.2 else body
        status, response = request_json(port, f"/v1/{method}", body)
        statuses[status] += 1
        assert status == 200 or (status in (400, 404) and len(response["message"].encode()) <= 600), (method, body)
    assert min(statuses[200], statuses[400]) > 100 and server.info() == before


def test_malformed_http_framing(serve, rng):
    port = find_free_port()
    server = serve(create_random_graph(rng), create_random_model(), "memory", http_port=port)
    head = b"POST /v1/UpdateGraph HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    removal = b'{"removeNodeIds": ["n1"]}'
    for raw in [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",  # a gRPC client on the wrong port
        head + b"Content-Length: -1\r\n\r\n" + removal,
        head + b"Content-Length: 99999999999\r\n\r\n" + removal,
        head + b"Content-Length: 100\r\n\r\n" + removal,
        head + b"Transfer-Encoding: chunked\r\n\r\n19\r\n" + removal + b"\r\nzz\r\n",
        head + b"Transfer-Encoding: chunked\r\n\r\n19\r\n" + removal + b"\r\n",
        head + b"X: " + b"x" * 10_000 + b"\r\n\r\n",
        head + b"Grpc-Timeout: \xff\r\nContent-Length: 25\r\n\r\n" + removal,
        b"POST /v1/\xff%00 HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ]:
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            connection.sendall(raw)
            connection.shutdown(socket.SHUT_WR)
            assert re.match(rb"$|HTTP/1\.[01] 4", connection.recv(100)), raw
    assert request_json(port, "/v1/GetInfo")[1]["nodeCount"] == "60" and server.info().node_count == 60


def test_huge_requests_are_refused_under_a_cap_on_memory(deploy, shared_redis):
    server, caller = deploy(shared_redis.url).start("--cache-size", "10MB")
    with open(f"/proc/{server.process.pid}/status") as status:
        used = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (used + 700 * 2**20,) * 2)
    many_neighbors, many_values, many_links = (
        b"\x0a\x80\x80\x80\x1e" + empty_field * (30 * 2**20) for empty_field in (b"\x1a\x00", b"\x2a\x00", b"\x3a\x00")
    )
    many_linked_ids, many_items = (
        embedding_pb2.EmbedRequest(nodes=[node]).SerializeToString()
        for node in ({"links": [{"neighbor_ids": [""] * 2**18}] * 8}, {"values": [{"items": {"items": [""] * 2**21}}]})
    )
    nodes_with_empty_links = (b"\x0a\x80\x80\x08" + b"\x3a\x00" * 2**16) * 400
    for method, raw, fragment in [
        ("Embed", b"\x0a\x00" * 30_000_000, "`max_nodes`"),
        ("Embed", many_neighbors, "`max_sampled_nodes`"),
        ("Embed", many_values, "31,457,280 `values` and `links`"),
        ("Embed", many_links, "31,457,280 `values` and `links`"),
        ("Embed", many_linked_ids, "2,097,160 `values` and `links`"),
        ("Embed", many_items, "2,097,153 `values` and `links`"),
        ("UpdateGraph", nodes_with_empty_links, "at least 200,001 neighbours"),
        ("UpdateGraph", b"\x12\x00" * 30_000_000, "`max_update_items`"),
        ("UpdateGraph", many_neighbors, "`max_update_items`"),
        ("Embed", bytes(65 * 2**20), "larger than max"),
    ]:
        with pytest.raises(grpc.RpcError) as raised:
            caller.channel.unary_unary(f"/{SERVICE.full_name}/{method}")(raw, timeout=60)
        assert fragment in raised.value.details()
    assert caller.info().node_count == 80
