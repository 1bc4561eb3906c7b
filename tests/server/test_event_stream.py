"""A stream that alternates reads and updates of events commits runs of them together, and gives the same replies."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest

from sageserve.errors import StoreFullError
from sageserve.v1.embedding_pb2 import Node, StreamRequest, UpdateGraphRequest
from sageserve_client import Nodes
from sageserve_graph_store.schema import Relation
from tests.support.record_samples import SCHEMA, create_record_model

# An order may also name another order, so that a key can name a node that a later update creates.
EVENT_SCHEMA = replace(
    SCHEMA, relations=(*SCHEMA.relations, Relation("order.parent", "order", "order", timed=True, key_column="parent"))
)
IMPLICIT_SCHEMA = replace(EVENT_SCHEMA, kinds=tuple(replace(kind, implicit=True) for kind in EVENT_SCHEMA.kinds))
ITEMS = [f"item:{number}" for number in range(4)]


@pytest.fixture
def start_server(serve_records):
    def start(kind="memory", event_kinds=("order",), schema=EVENT_SCHEMA):
        server = serve_records(kind, schema=schema, model=create_record_model(schema, event_kinds=event_kinds))
        server.client.update(Nodes(ITEMS, {"price": np.cos(range(len(ITEMS)))}))
        return server

    return start


def create_order(number, time, amount=1.0, **keys):
    keys = {"buyer": number % 3, "item": number % len(ITEMS)} | keys
    values = [{"name": "Amount", "number": amount}, *({"name": name, "text": str(key)} for name, key in keys.items())]
    return Node(id=f"order:{number}", values=values, time=str(time))


def create_event_items(node):
    return [StreamRequest(predict={"nodes": [node]}), StreamRequest(update={"upsert_nodes": [node]})]


def generate_mixed_items(rng, event_count):
    """Yield mostly ordinary events, and among them every case that must end a run."""
    time = 10
    for number in range(event_count):
        time += int(rng.integers(3))  # so a third of them tie
        earlier = int(rng.integers(max(0, number - 4), number + 1))
        keys, nodes, read_options, update_options = {}, [], {}, {}
        own_number, own_time = number, time
        case = rng.integers(36)
        match case:
            case 0 | 1:
                own_time -= int(rng.integers(1, 6))
            case 2:
                own_number = earlier
            case 3:
                own_number = int(rng.integers(number + 1))
            case 4 | 5:
                keys = {"parent": number + int(rng.integers(1, 3))}
                read_options["skip_unknown_neighbors"] = update_options["skip_unknown"] = bool(case == 4)
            case 6 | 7:
                keys = {"parent": earlier}
            case 8:
                keys = {"item": "unknown"}
            case 9:
                keys = {"no_such_column": 1}
            case 10:
                keys = {"buyer": f"new{number // 8}"}
            case 11:
                own_time = ""
            case 12:
                read_options["as_of"] = str(time + 5)
            case 13:
                update_options["request_id"] = f"request{number // 16}"
            case 14:
                nodes = [create_order(1000 + number, time + int(rng.integers(-1, 3)), parent=number)]
            case 15:
                yield StreamRequest(embed={"nodes": [{"id": f"user:{number % 3}"}], "skip_unknown_nodes": True})
            case 16:
                item = {"id": str(rng.choice(ITEMS)), "values": [{"name": "price", "number": rng.standard_normal()}]}
                yield StreamRequest(update={"upsert_nodes": [item]})
            case 17:
                yield StreamRequest(update={"remove_node_ids": [f"order:{earlier}"]})
            case 18:
                yield StreamRequest()
            case 19 | 20:
                yield StreamRequest(embed={"nodes": [{"id": f"order:{earlier}"}], "explain": True})
            case 21:  # a read of an event that a later update stores with other values
                yield StreamRequest(embed={"nodes": [create_order(number + 1, time, buyer="other")]})
            case 22:  # a stored event, at a time before its own
                yield StreamRequest(embed={"nodes": [create_order(earlier, 1)]})
        nodes.insert(0, create_order(own_number, own_time, float(rng.standard_normal()), **keys))
        read = StreamRequest(**{str(rng.choice(["embed", "predict"])): {"nodes": nodes, **read_options}})
        update = StreamRequest(update={"upsert_nodes": nodes, **update_options})
        yield from {23: [update, read], 24: [read], 25: [update], 26: [read, update] * 2}.get(case, [read, update])


def extract_numbers_and_version(response):
    """Remove from `response` what need not be identical, and return it."""
    if (field := response.WhichOneof("reply")) == "error":
        return [], None
    reply, numbers = getattr(response, field), []
    for row in reply.embeddings if field == "embed" else reply.predictions if field == "predict" else ():
        numbers += getattr(row, name := "values" if field == "embed" else "probabilities")
        row.ClearField(name)
    sequence = int(reply.graph_version.partition("-")[0])
    reply.ClearField("graph_version")
    return numbers, sequence


def call_in_turn(server, items):
    return [next(server.stub.Stream(iter([item]))) for item in items]


def assert_same_replies(actual, expected):
    """Return the sequence numbers of the versions of `actual`."""
    sequences = []
    for index, (response, expected_response) in enumerate(zip(actual, expected, strict=True)):
        numbers, sequence = extract_numbers_and_version(response)
        expected_numbers, _ = extract_numbers_and_version(expected_response)
        assert response == expected_response, index
        np.testing.assert_allclose(numbers, expected_numbers, atol=2e-5, err_msg=f"item {index}")
        sequences += [sequence] * (sequence is not None)
    return sequences


@pytest.mark.parametrize(
    ("kind", "seed", "schema"),
    [
        ("memory", 0, EVENT_SCHEMA),
        ("redis", 1, EVENT_SCHEMA),
        ("sqlite", 2, EVENT_SCHEMA),
        ("memory", 3, IMPLICIT_SCHEMA),
    ],
)
def test_a_random_stream_gives_the_replies_of_its_items_in_turn(start_server, kind, seed, schema):
    items = list(generate_mixed_items(np.random.default_rng(seed), 300))
    streamed, in_turn = start_server(kind, schema=schema), start_server(schema=schema)
    assert_same_replies(streamed.stub.Stream(iter(items)), call_in_turn(in_turn, items))
    assert streamed.store.ensure_applied().sequence < 0.8 * in_turn.store.ensure_applied().sequence
    stored = StreamRequest(
        embed={"nodes": [{"id": f"order:{number}"} for number in range(300)], "skip_unknown_nodes": True}
    )
    assert_same_replies(call_in_turn(streamed, [stored]), call_in_turn(in_turn, [stored]))


@pytest.mark.parametrize("event_kinds", [("order",), ()])
def test_events_share_commits_only_if_the_model_answers_them_at_their_own_times(start_server, event_kinds):
    items = [item for number in range(150) for item in create_event_items(create_order(number, 10 + number // 2))]
    streamed, in_turn = start_server("redis", event_kinds), start_server("memory", event_kinds)
    sequences = assert_same_replies(streamed.stub.Stream(iter(items)), call_in_turn(in_turn, items))
    assert sequences == sorted(sequences)
    assert sequences[-1] < 50 if event_kinds else sequences[-1] == 151


def test_versions_do_not_decrease_while_another_writer_moves_the_graph(start_server):
    server, stopping = start_server(), threading.Event()
    items = [item for number in range(200) for item in create_event_items(create_order(number, 10 + number))]
    for item in items[::6]:  # reads in another queue, which finish at other versions
        item.predict.explain = True

    def write_until_stopped():
        for number in itertools.takewhile(lambda _: not stopping.is_set(), range(20_000)):
            server.stub.UpdateGraph(UpdateGraphRequest(upsert_nodes=[{"id": f"user:other{number}"}]))

    (writer := threading.Thread(target=write_until_stopped)).start()
    try:
        sequences = [extract_numbers_and_version(response)[1] for response in server.stub.Stream(iter(items))]
    finally:
        stopping.set()
        writer.join()
    assert sequences == sorted(sequences)


def test_reads_are_answered_when_the_store_refuses_their_run(start_server, monkeypatch):
    server = start_server()
    items = [item for number in range(40) for item in create_event_items(create_order(number, 10 + number))]

    def refuse_commit(*_):
        raise StoreFullError("full")

    monkeypatch.setattr(server.store, "commit", refuse_commit)
    assert [response.WhichOneof("reply") for response in server.stub.Stream(iter(items))] == ["predict", "error"] * 40
