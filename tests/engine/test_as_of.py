"""Answers as of a time, against the reference: vectors, history windows, pages and concurrent writes."""

import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from sageserve.errors import InvalidInputError
from sageserve.limits import Limits
from sageserve.packed import CLIENT_MESSAGES
from sageserve_engine import model_cache
from sageserve_engine.engine import create_engine
from sageserve_engine.planner import first_layer
from sageserve_engine.request import Request
from sageserve_model_store.aggregates.windows import OWN_ANCHOR, WINDOW_LENGTH, WindowSpec
from sageserve_server.codec.requests import decode_nodes
from tests.engine.test_engine_reference import Meddling
from tests.support.record_reference import FUTURE, SECOND
from tests.support.record_samples import SCHEMA, as_nodes, create_random_edits, create_random_row, create_record_model
from tests.support.reference import assert_same_vectors, compute_siphash13
from tests.support.samples import choose_some

USER, ITEM, ORDER = range(3)
TIMED_ITEMS = replace(SCHEMA, kinds=(SCHEMA.kinds[0], replace(SCHEMA.kinds[1], timed=True), SCHEMA.kinds[2]))
# The orders and the views of an order's buyer, the orders of its item, and the orders and the views of an item itself.
WINDOWS = (
    *(WindowSpec(ORDER, 0, 0), WindowSpec(ORDER, 0, 2), WindowSpec(ORDER, 1, 0)),
    *(WindowSpec(ITEM, OWN_ANCHOR, 0), WindowSpec(ITEM, OWN_ANCHOR, 2)),
)


class WindowDigests:
    """Replaces the summary encoder. For each window, it gives a checksum of its members, times and keys in order."""

    width = len(WINDOWS)

    def summarize(self, windows):
        hashes, keys = windows.rows.hashes[windows.members].tolist(), windows.keys[windows.members].tolist()
        members = list(zip(hashes, windows.times.tolist(), (tuple(filter(None, row)) for row in keys)))
        digests = [compute_digest(members[start:end]) for start, end in pairwise(windows.offsets)]
        return np.array(digests)[windows.indices]


def compute_digest(members):
    return float(hash(tuple(members)) % 2**50)


def compute_expected_digests(graph, model, node, as_of):
    def describe(member, time):
        keys = (graph.sample(member, name, 1) for name in ("order.buyer", "order.item") if member.startswith("order"))
        return compute_siphash13(member.encode()), time, tuple(compute_siphash13(k[0][0].encode()) for k in keys if k)

    kind = [kind.name for kind in model.spec.kinds].index(graph.get_kind(node).name)
    listed = (
        graph.list_window(model, node, each, WINDOW_LENGTH, as_of) if each.kind == kind else [] for each in WINDOWS
    )
    return [compute_digest([describe(*member) for member in members]) for members in listed]


def create_window_engine(store, model, cache_bytes=10**7):
    engine = create_engine(store, model, cache_bytes)
    cache = engine._cache
    cache.summary_encoder = WindowDigests()
    cache.window_gatherer._specs = np.array([(each.kind, each.key, each.side) for each in WINDOWS])
    return engine


def create_request(nodes, as_of=None, **options):
    messages = [CLIENT_MESSAGES.Node(**fields).SerializeToString() for fields in as_nodes(nodes).encode_fields()]
    batch = decode_nodes(messages, Limits(), "max_sampled_nodes")
    return Request(batch, as_of="" if as_of is None else str(as_of), predicts=True, **options)


def create_row(rng, graph):
    node, values, time, links = create_random_row(rng, graph)
    if values and graph.get_kind(node).timed and rng.random() < 0.7:
        time = FUTURE if rng.random() < 0.1 else int(rng.integers(1, 40))
    return node, values, time, links


def assert_right_answer(answer, graph, model, nodes, as_of):
    as_of = as_of and as_of * SECOND
    for index, node in enumerate(nodes):
        if answer.unknown_nodes[index]:
            continue
        is_bare = node[1:] == (None, None, [])
        inserted = graph if is_bare else graph.copy().update([node], as_of=as_of)
        assert answer.times[index] == inserted.get_time(model, node[0], as_of)
        assert_same_vectors(answer.vectors[index : index + 1], inserted.embed(model, [node[0]], as_of))
        assert answer.summaries[index].tolist() == compute_expected_digests(inserted, model, node[0], as_of)


@pytest.mark.parametrize(
    ("kind", "schema", "options", "cache_bytes"),
    [
        ("redis", SCHEMA, {"event_kinds": ("order",)}, 10**7),
        ("sqlite", TIMED_ITEMS, {"event_kinds": ("order", "item"), "fanouts": (2, 2, 1)}, 10**7),
        ("memory", replace(TIMED_ITEMS, half_life=5 * SECOND), {"event_kinds": ("order",)}, 10**7),
        ("memory", TIMED_ITEMS, {"event_kinds": ("order",), "keep": 12 * SECOND}, 10**7),
        ("memory", TIMED_ITEMS, {"fanouts": (2, 1), "keep": 20 * SECOND}, 70_000),
    ],
)
def test_every_time_agrees_with_the_reference(serve_records, rng, monkeypatch, kind, schema, options, cache_bytes):
    monkeypatch.setattr(model_cache, "SPARE_TIMED_MEMBERS", 1)  # so that pages are needed
    model = create_record_model(schema, **options)
    server = serve_records(kind, schema=schema, model=model).fill(rng, 12)
    graph, engine = server.graph, create_window_engine(server.store, model, cache_bytes)
    sum(engine.warm())
    for _ in range(30):
        server.update([create_row(rng, graph)])
        nodes = [create_row(rng, graph) for _ in range(3)]
        nodes += [(node, None, None, []) for node in choose_some(rng, graph.values, 6, 3)]
        for as_of in None, int(rng.choice([*range(1, 45), 2 * FUTURE])):
            assert_right_answer(engine.embed(create_request(nodes, as_of)), graph, model, nodes, as_of)
        server.update(**create_random_edits(rng, graph))


@pytest.mark.parametrize(
    ("schema", "first_relation", "options"),
    [
        (SCHEMA, 0, {"event_kinds": ("order",)}),
        (TIMED_ITEMS, 0, {"aggregator": "selfmean"}),
        (replace(SCHEMA, half_life=5 * SECOND), 0, {"aggregator": "gcn"}),
        (SCHEMA, 2, {}),  # a model that reads no keys
    ],
)
def test_a_new_node_enters_its_neighbours_partial_sums(
    serve_records, rng, monkeypatch, schema, first_relation, options
):
    model_schema = replace(schema, relations=schema.relations[first_relation:])
    model = create_record_model(model_schema, summarized=False, **options)
    server = serve_records("memory", schema=schema, model=model).fill(rng, 12)
    graph, engine = server.graph, create_engine(server.store, model, 10**7)
    inserted_counts, add_messages = [], first_layer.add_messages
    monkeypatch.setattr(
        first_layer, "add_messages", lambda *args: inserted_counts.append(len(args[2])) or add_messages(*args)
    )
    for _ in range(20):
        server.update([create_row(rng, graph)])
        engine.graph.synchronize(time.monotonic())
        sum(engine.warm())
        nodes = [create_row(rng, graph) for _ in range(12)]
        for as_of in None, 2 * FUTURE:
            answer = engine.embed(replace(create_request(nodes, as_of), predicts=False))
            for vector, node in zip(answer.vectors, nodes):
                inserted = graph.copy().update([node], as_of=as_of and as_of * SECOND)
                assert_same_vectors(vector[None], inserted.embed(model, [node[0]], as_of and as_of * SECOND))
    assert sum(inserted_counts) > 10


@pytest.mark.parametrize("chunk_size", [4, 256])
def test_pages_and_windows_reflect_one_version_while_the_graph_moves(serve_records, rng, monkeypatch, chunk_size):
    monkeypatch.setattr(model_cache, "SPARE_TIMED_MEMBERS", 0)
    model = create_record_model(TIMED_ITEMS, event_kinds=("order",))
    server = serve_records("sqlite", schema=TIMED_ITEMS, model=model).fill(rng, 10)
    versions = {server.client.info().graph_version: server.graph.copy()}

    def write_concurrently():
        server.update([create_row(rng, server.graph)])
        version = server.update(**create_random_edits(rng, server.graph)).graph_version
        versions[version] = server.graph.copy()

    for as_of in None, 20, None, 30:
        engine = create_window_engine(Meddling(server.store, write_concurrently, rng), model)
        nodes = [(node, None, None, []) for node in choose_some(rng, server.graph.values, 24, 20)]
        answer = engine.embed(create_request(nodes, as_of, skip_unknown_nodes=True, chunk_size=chunk_size))
        assert_right_answer(answer, versions[answer.head.version], model, nodes, as_of)
    assert len(versions) > 12


def test_a_past_event_of_a_hub_reads_one_page_and_keeps_the_vector_that_it_had_on_arrival(serve_records, monkeypatch):
    model = create_record_model(event_kinds=("order",))
    server = serve_records("redis", model=model)
    orders = [(f"order:{index}", {"Amount": index / 999, "buyer": "hub"}, 1 + index // 3, []) for index in range(1500)]
    server.update(orders[:700])
    engine = create_window_engine(server.store, model)
    engine.graph.require_depth(WINDOW_LENGTH)
    on_arrival = engine.embed(create_request(orders[700:701]))
    server.update(orders[700:])
    sum(engine.warm())

    member_counts, read = [], server.store.read

    def count_members(query):
        member_counts.extend(map(len, (reply := read(query)).samples))
        return reply

    monkeypatch.setattr(server.store, "read", count_members)
    nodes = [("order:700", None, None, [])]
    stored = engine.embed(create_request(nodes))
    assert_same_vectors(stored.vectors, on_arrival.vectors)
    assert stored.summaries.tolist() == on_arrival.summaries.tolist()
    assert WINDOW_LENGTH <= sum(member_counts) < 1.1 * WINDOW_LENGTH
    assert_right_answer(stored, server.graph, model, nodes, None)


def test_a_time_in_the_future_changes_no_other_nodes_answer(serve_records, rng):
    server = serve_records("memory").fill(rng)
    ids = list(server.graph.values)
    engine, request = (
        create_window_engine(server.store, server.model),
        create_request([(i, None, None, []) for i in ids]),
    )
    before = engine.embed(request)
    server.update([("order:wrong", {"Amount": 1.0, "buyer": "1", "item": "1"}, 99_000_000, [])])
    after = engine.embed(request)
    assert_same_vectors(after.vectors, before.vectors)
    assert (after.times == before.times).all() and (after.summaries == before.summaries).all()


@pytest.mark.parametrize(
    ("node", "as_of", "message"),
    [
        (("user:1", None, 5, []), None, r"nodes\[0\].*`time` would have no effect.*set `as_of`"),
        (("item:1", {"price": 1}, 5, [("likes", "user:1", None, None)]), None, "set `as_of`"),
        (("user:1", None, None, []), "2024-05-31", "`as_of`, is not a counter"),
    ],
)
def test_a_time_that_cannot_apply_is_refused(serve_records, rng, node, as_of, message):
    server = serve_records("memory").fill(rng, 4)
    with pytest.raises(InvalidInputError, match=message):
        create_engine(server.store, server.model).embed(create_request([node], as_of))
