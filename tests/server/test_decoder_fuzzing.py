"""The compiled request decoder against protobuf's parser: both refuse a message, or both read the same values."""

import os
import random
from collections import Counter
from itertools import pairwise

import numba
import numpy as np
import pytest
from google.protobuf.message import DecodeError

from sageserve.errors import InvalidInputError
from sageserve.limits import Limits
from sageserve.packed import SERVER_MESSAGES, STREAMED_FIELDS
from sageserve.v1 import embedding_pb2
from sageserve.v1.embedding_pb2 import EmbedRequest, Node, StreamRequest
from sageserve_graph_store import cell_table
from sageserve_graph_store.batch_parser import MIN_BATCH_SIZE
from sageserve_server.codec import requests
from tests.support.deployment import IS_STRESS_RUN
from tests.support.wire_fuzzing import WireFuzzer

CASE_COUNT = 400_000 if IS_STRESS_RUN else 5000
SEED = int(os.environ.get("FUZZ_SEED", 0))
PLAIN_NODE = Node(id="a", values=[{"name": "n", "number": 1}]).SerializeToString()


def generate_messages(descriptor, count):
    generator = random.Random(SEED)
    for _ in range(count):
        yield WireFuzzer(generator, generator.choice([0.01, 0.03, 0.1, 0.3])).generate_message(descriptor)


def describe(value):
    """Return a form that compares types, NaN and the sign of zero. Empty text is a missing cell."""
    return repr(
        value.tolist() if isinstance(value, np.ndarray) else None if isinstance(value, str) and not value else value
    )


def read_with_protobuf(message):
    node = Node.FromString(message)
    values = []
    for cell in node.values:
        value = getattr(cell, field) if (field := cell.WhichOneof("value")) else None
        value = list(value.items) if field == "items" else list(value.numbers) if field == "vector" else value
        values.append((cell.name, describe(value)))
    links = [(k.relation, [n.encode() for n in k.neighbor_ids], list(k.weights), list(k.times)) for k in node.links]
    ids = [text.encode() for text in (node.id, *node.neighbor_ids)]
    return ids, repr(list(node.features)), repr(list(node.neighbor_weights)), values, node.time, repr(links)


def read_cell(table, index):
    cell, text = table.cells[index], table.names.text
    match cell["type"]:
        case cell_table.MISSING:
            return None
        case cell_table.NUMBER:
            return float(cell["number"])
        case cell_table.FLAG:
            return bool(cell["number"])
        case cell_table.ASCII_TEXT:
            return text[cell["start"] : cell["end"]].decode("ascii")
        case cell_table.VECTOR:
            return np.frombuffer(text[cell["start"] : cell["end"]], np.float32)
    return next(table.decode_values(np.array([index])))


def read_with_kernels(messages, paths):
    """Where there is a table of cells, read only that, as the batch parser does."""
    nodes = requests.decode_nodes(messages, Limits(), "max_sampled_nodes")
    if table := nodes.cells:
        details = [
            (
                [(table.names.get(cell).decode(), describe(read_cell(table, cell))) for cell in range(*span)],
                table.names.text[slice(*table.time_spans[:, index])].decode(),
                "[]",
            )
            for index, span in enumerate(pairwise(table.offsets.tolist()))
        ]
    else:
        details = [
            ([(name, describe(value)) for name, value in each.values.items()], each.time, repr(list(each.links)))
            for each in nodes.details
        ] or [([], "", "[]")] * nodes.size
    paths["cells" if table else "nodes"] += 1
    neighbors = nodes.neighbors.tolist()
    return [
        (
            [nodes.ids.get(index), *neighbors[slice(*nodes.neighbor_offsets[index : index + 2])]],
            repr(nodes.features[slice(*nodes.feature_offsets[index : index + 2])].tolist()),
            repr(nodes.weights[slice(*nodes.weight_offsets[index : index + 2])].tolist()),
            *details[index],
        )
        for index in range(nodes.size)
    ]


def test_nodes_decode_as_protobuf_decodes_them():
    assert numba.config.BOUNDSCHECK
    paths = Counter()
    for index, message in enumerate(generate_messages(Node.DESCRIPTOR, CASE_COUNT)):
        # Alone, last in a batch, where an overrun leaves the buffer, and first, where it enters the next node.
        others = [PLAIN_NODE] * MIN_BATCH_SIZE
        messages = [[message], [*others, message], [message, *others]][index % 3]
        try:
            expected = list(map(read_with_protobuf, messages))
        except DecodeError:
            expected = None
            paths["refused"] += 1
        if expected and any(len(dict(values)) < len(values) for *_, values, _, _ in expected):
            continue  # a column that is given twice is an error of its own
        try:
            actual = read_with_kernels(messages, paths)
        except InvalidInputError, UnicodeDecodeError:  # the batch parser handles the second, for names and times
            actual = None
        assert actual == expected, message.hex()
    assert min(paths[path] for path in ("cells", "nodes", "refused")) > CASE_COUNT / 20, paths


def test_stream_items_decode_as_protobuf_decodes_them():
    compared_count = 0
    for raw in generate_messages(StreamRequest.DESCRIPTOR, CASE_COUNT // 4):
        requests._count_fields(np.frombuffer(raw, np.uint8))  # it must stay within bounds
        try:
            expected = StreamRequest.FromString(raw)
        except DecodeError:
            continue  # its fault may be in a node, which is decoded later
        if not expected.WhichOneof("call"):
            with pytest.raises(InvalidInputError):
                requests.parse_stream_item(raw)
            continue
        method, item = requests.parse_stream_item(raw)
        parsed = requests.parse_request(getattr(SERVER_MESSAGES, f"{method}Request"), item, Limits())
        actual = getattr(embedding_pb2, f"{method}Request").FromString(parsed.SerializeToString())
        assert STREAMED_FIELDS[method] == expected.WhichOneof("call"), raw.hex()
        expected_item = getattr(expected, STREAMED_FIELDS[method])
        assert actual.SerializeToString() == expected_item.SerializeToString(), raw.hex()
        compared_count += 1
    assert compared_count > CASE_COUNT / 16


def test_the_parts_of_a_stream_item_are_merged_until_another_call_replaces_them():
    parts = [
        {"embed": {"as_of": "1"}},
        {"predict": {}},
        {"embed": {"nodes": [{"id": "a"}]}},
        {"embed": {"explain": True}},
    ]
    method, item = requests.parse_stream_item(b"".join(StreamRequest(**part).SerializeToString() for part in parts))
    assert (method, EmbedRequest.FromString(item)) == ("Embed", EmbedRequest(nodes=[{"id": "a"}], explain=True))


def test_an_unknown_group_is_skipped_with_the_known_field_numbers_in_it():
    start, end, hidden = b"\x4b", b"\x4c", Node(id="hidden", neighbor_ids=["b"]).SerializeToString()
    nodes = requests.decode_nodes([PLAIN_NODE + 2 * start + hidden + 2 * end], Limits(), "max_nodes")
    assert (nodes.ids.tolist(), nodes.neighbors.tolist()) == ([b"a"], [])


def test_unknown_groups_do_not_hide_items_from_the_count_before_parsing():
    with pytest.raises(InvalidInputError, match="`max_nodes`"):
        requests.parse_request(SERVER_MESSAGES.EmbedRequest, b"\x4b\x4c" + b"\x0a\x00" * 10**6, Limits())
