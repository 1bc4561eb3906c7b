"""The JSON converters against protobuf's own `json_format`."""

import json

import numpy as np
import pytest
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from sageserve.errors import InvalidInputError, LimitExceededError
from sageserve.packed import UNARY_METHODS
from sageserve.v1 import embedding_pb2
from sageserve_server.http.json_requests import convert_request, convert_request_in_subprocess
from sageserve_server.http.json_responses import convert_response
from tests.server.test_malformed_requests import VALUES, fill

MAX_BYTES = 2**20
ALL_VALUES = VALUES | {FieldDescriptor.TYPE_FLOAT: [0.0, 0.1, -1.5, 1 / 3, 1e-9, float("nan"), float("-inf")]}


@pytest.mark.parametrize("method", UNARY_METHODS, ids=lambda method: method.name)
def test_generated_messages_convert_as_json_format_does(method, rng):
    for index in range(150):
        request = fill(getattr(embedding_pb2, method.input_type.name)(), rng, ALL_VALUES)
        body = json_format.MessageToJson(request, index % 2 == 0, always_print_fields_with_no_presence=index % 3 == 0)
        assert convert_request(method.input_type.name, body.encode(), MAX_BYTES) == request.SerializeToString()
        response = fill(getattr(embedding_pb2, method.output_type.name)(), rng, ALL_VALUES)
        converted = convert_response(method.output_type.name, response.SerializeToString())
        assert json.loads(converted) == json_format.MessageToDict(response)


def test_floats_of_every_magnitude_are_exact(rng):
    numbers = rng.integers(2**32, size=100_000).astype(np.uint32).view(np.float32)
    numbers = numbers[np.isfinite(numbers)]
    raw = embedding_pb2.ScoreLinksResponse(scores=numbers.tolist()).SerializeToString()
    np.testing.assert_array_equal(
        np.float32(json.loads(convert_response("ScoreLinksResponse", raw))["scores"]), numbers
    )


def test_the_other_spellings_that_the_mapping_allows():
    body = '{"k": "3", "new_items": 1e0, "modelVersion": 2, "asOf": null, "nodes": [{"features": [1, "2.5", "NaN"]}]}'
    expected = json_format.Parse(body, embedding_pb2.SearchRequest()).SerializeToString()
    assert convert_request("SearchRequest", body.encode("utf-8-sig"), MAX_BYTES) == expected
    assert convert_request_in_subprocess("SearchRequest", body.encode(), MAX_BYTES) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"[]", "The request body is an array; expected an object"),
        (b'{"nodes": ["n1"]}', "nodes[0] is a string; expected an object"),
        (b'{"excludeIds": "n1"}', "excludeIds is a string; expected an array"),
        (b'{"nodes": [{}, {"id": 7}]}', "nodes[1].id is a number; expected a string"),
        (b'{"nodes": [{"features": [1, null]}]}', "nodes[0].features[1] is null; expected a number"),
        (b'{"nodes": [{"features": [true]}]}', "features[0] is a boolean"),
        (b'{"nodes": [{"features": [1%s]}]}' % (b"0" * 400), "out of range"),
        (b'{"nodes": [{"values": [{"number": 1, "text": "a"}]}]}', "has both number and text"),
        (b'{"nodes": [{"neighbours": []}]}', 'nodes[0] has no field "neighbours"; its fields are id, features'),
        (b'{"asOf": "1", "as_of": "2"}', "under both of its names"),
        (b'{"k": 2147483648}', "k is not a 32-bit integer"),
        (b'{"k": 1.5}', "k is not a 32-bit integer"),
        (b'{"k": "NaN"}', "k is not a 32-bit integer"),
        (b'{"excludeNeighbors": "false"}', "expected true or false"),
        (b'{"kind": "\\ud800"}', "not valid JSON"),
        (b'{"kind": "\xe9"}', "not valid JSON"),
        (b"[" * 60_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_field(body, message):
    with pytest.raises(InvalidInputError) as raised:
        convert_request("SearchRequest", body, MAX_BYTES)
    assert message in str(raised.value)


def test_errors_keep_their_type_across_the_subprocess():
    with pytest.raises(InvalidInputError, match="k is a boolean"):
        convert_request_in_subprocess("SearchRequest", b'{"k": true}', MAX_BYTES)
    with pytest.raises(LimitExceededError, match="100,003 JSON objects"):
        convert_request_in_subprocess("SearchRequest", b'{"nodes": [%s{}]}' % (b"{}," * 100_000), MAX_BYTES)
