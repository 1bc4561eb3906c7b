"""The response kernel against the protobuf library."""

import numpy as np
import pytest

from sageserve.limits import Limits
from sageserve.v1.embedding_pb2 import Embedding, EmbedResponse, Node, Prediction, PredictResponse
from sageserve_graph_store.timestamps import DAY, NO_TIME, SECOND, as_instant, as_text
from sageserve_kernels.ids import Ids
from sageserve_server.codec.requests import decode_nodes
from sageserve_server.codec.rows import NO_LABELS, create_labels, find_shared_time, write_rows

NO_TIMES = np.empty(0, np.int64)


@pytest.mark.parametrize("width", [1, 29, 31, 32, 4095, 4096])  # either side of each longer length prefix
def test_written_embeddings_parse_to_what_was_given(rng, width):
    ids = ["", "é" * 256, *("x" * length for length in range(1, 135))]
    vectors, unknown = rng.standard_normal((len(ids), width), np.float32), rng.random(len(ids)) < 0.2
    skipped = {int(node): ["y" * int(rng.integers(300))] for node in rng.permutation(len(ids))[:40]}
    extra_fields = {node: Embedding(skipped_neighbor_ids=names).SerializeToString() for node, names in skipped.items()}
    encoded_ids = Ids.from_list([name.encode() for name in ids])
    encoded, offsets = write_rows(encoded_ids, vectors, unknown, extra_fields, NO_TIMES)
    for node, name in enumerate(ids):
        values = () if unknown[node] else vectors[node].tolist()
        expected = Embedding(id=name, values=values, skipped_neighbor_ids=skipped.get(node))
        assert EmbedResponse.FromString(encoded[offsets[node] : offsets[node + 1]]).embeddings == [expected]


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("is_number", [False, True])
def test_written_predictions_parse_to_what_was_given(rng, is_counted, is_number):
    names, count = ("", "é" * 100, "yes"), 3000
    bounds = (-(10**15), 10**15) if is_counted else map(as_instant, ("1800-01-01", "2150-01-01"))
    times = rng.integers(*bounds, count) // rng.choice([1, 1, 10**5, 10**14] if is_counted else [1], count)
    times -= times % rng.choice([1, 1000, SECOND, 10 * SECOND, DAY], count)
    times[:4] = 0, 0, as_instant("2000-02-29"), as_instant("1999-12-31T23:59:59.999999")
    values, unknown = rng.random((count, 1 if is_number else 3), np.float32), rng.random(count) < 0.1
    labels = NO_LABELS if is_number else create_labels(values > 0.5, names)
    ids = Ids.from_list([b"%d" % row for row in range(count)])
    encoded, offsets = write_rows(ids, values, unknown, {}, times, is_counted, labels, is_number)
    for row, written in enumerate(PredictResponse.FromString(encoded[: offsets[-1]]).predictions):
        fields = {"probabilities": values[row], "labels": np.array(names)[: values.shape[1]][values[row] > 0.5]}
        fields = {"number": values[row, 0]} if is_number else fields
        fields["as_of"] = as_text(int(times[row]), is_counted)
        assert written == Prediction(id=str(row), **({} if unknown[row] else fields))
    assert row == count - 1


def test_a_shared_time_ignores_unknown_rows():
    times, unknown = np.array([5, 7, 5, 6]), np.array([False, True, False, False])
    assert [find_shared_time(times, unknown, *span) for span in [(0, 3), (0, 4), (1, 2)]] == [5, NO_TIME, NO_TIME]


def test_the_kernels_read_every_field_of_a_node():
    """A field added to `Node` in the .proto would otherwise be silently ignored."""
    numbers = {field.name: field.number for field in Node.DESCRIPTOR.fields}
    assert numbers == {
        "id": 1,
        "features": 2,
        "neighbor_ids": 3,
        "neighbor_weights": 4,
        "values": 5,
        "time": 6,
        "links": 7,
    }, "add the new field to the request decoder"
    sent = Node(id="a", features=[1, 2], neighbor_ids=["b"], neighbor_weights=[3])
    nodes = decode_nodes([sent.SerializeToString()], Limits(), "max_nodes")
    assert sent == Node(
        id=nodes.ids.get(0),
        features=nodes.features,
        neighbor_ids=nodes.neighbors.tolist(),
        neighbor_weights=nodes.weights,
    )
    cells = [{"name": "n", "number": 0}, {"name": "t", "text": "x"}, {"name": "f", "flag": False}, {"name": "m"}]
    sent = Node(
        values=cells, time="7", links=[{"relation": "r", "neighbor_ids": ["b"], "weights": [2], "times": ["5"]}]
    )
    (details,) = decode_nodes([sent.SerializeToString()], Limits(), "max_nodes").details
    assert details == ({"n": 0, "t": "x", "f": False, "m": None}, "7", [("r", [b"b"], [2], ["5"])])
