"""Converts a serialized response to the JSON that `json_format` gives, without a Python call for each number."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from numpy.typing import NDArray

from sageserve.packed import CLIENT_MESSAGES
from sageserve.v1 import embedding_pb2
from sageserve_kernels.arrays import Floats
from sageserve_kernels.jit import kernel

_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # those that float64 holds exactly


def convert_response(type_name: str, raw: bytes) -> bytes:
    """Return the JSON of `raw`, which is a message of type `type_name` that this server serialized."""
    converters = _list_converters(getattr(embedding_pb2, type_name).DESCRIPTOR)
    document = _convert_message(converters, getattr(CLIENT_MESSAGES, type_name).FromString(raw))
    return b"".join(_iter_json_parts(document))


def compile_kernel() -> None:
    _convert_packed_floats(bytes(4))


@cache
def _list_converters(descriptor: Any) -> dict[int, tuple[str, Callable[[Any], Any]]]:
    """Return each field's JSON name and converter, by its number."""
    return {field.number: (field.json_name, _create_converter(field)) for field in descriptor.fields}


def _create_converter(field: Any) -> Callable[[Any], Any]:
    if field.message_type and field.message_type.GetOptions().map_entry:
        convert_value = _create_converter(field.message_type.fields_by_name["value"])
        return lambda entries: {key: convert_value(entries[key]) for key in sorted(entries)}
    if field.is_repeated and field.type == FieldDescriptor.TYPE_FLOAT:
        return _convert_packed_floats
    if field.message_type:
        convert: Callable[[Any], Any] = partial(_convert_message, _list_converters(field.message_type))
    else:
        convert = _SCALAR_CONVERTERS[field.type]
    return (lambda items: list(map(convert, items))) if field.is_repeated else convert


def _convert_message(converters: dict[int, tuple[str, Callable[[Any], Any]]], message: Any) -> dict[str, Any]:
    document = {}
    for field, value in message.ListFields():
        name, convert = converters[field.number]
        document[name] = convert(value)
    return document


def _iter_json_parts(document: dict[str, Any]) -> Iterator[bytes]:
    """Encode each item of an array separately, since encoding holds the interpreter lock and a large join does not."""
    encode = msgspec.json.encode
    yield b"{"
    for field_index, (name, value) in enumerate(document.items()):
        yield b"%b%b:" % (b"," if field_index else b"", encode(name))
        if isinstance(value, list):  # which is not empty, or the document would omit it
            for index, item in enumerate(value):
                yield from (b"," if index else b"[", encode(item))
            yield b"]"
        else:
            yield encode(value)
    yield b"}"


def _convert_packed_floats(packed: bytes) -> msgspec.Raw:
    numbers = _shorten_floats(np.frombuffer(packed, np.float32)).tolist()
    values = numbers if math.isfinite(sum(numbers)) else list(map(_convert_double, numbers))
    return msgspec.Raw(msgspec.json.encode(values))


def _convert_float(number: float) -> float | str:
    return _convert_double(_shorten_floats(np.frombuffer(np.float32(number).tobytes(), np.float32)).item())


def _convert_double(number: float) -> float | str:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


_SCALAR_CONVERTERS: dict[int, Callable[[Any], Any]] = {
    FieldDescriptor.TYPE_STRING: str,
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_FLOAT: _convert_float,
    FieldDescriptor.TYPE_DOUBLE: _convert_double,
    FieldDescriptor.TYPE_INT32: int,
    FieldDescriptor.TYPE_INT64: str,
}


@kernel
def _shorten_floats(numbers: Floats) -> NDArray[np.float64]:
    """Return, for (N,) float32 `numbers`, the float64 of 6 to 9 significant digits that rounds to each.

    So float32(0.1) prints as 0.1. Magnitudes below 1e-14 or from 1e6 up keep all their digits.
    """
    shortened = np.empty(len(numbers), np.float64)
    for index in range(len(numbers)):
        exact = shortened[index] = np.float64(numbers[index])
        if 1e-14 <= abs(exact) < 1e6:
            min_decimals = 5 - math.floor(math.log10(abs(exact)))
            for decimals in range(max(min_decimals, 0), min(min_decimals + 4, len(_POWERS_OF_TEN))):
                rounded = np.rint(exact * _POWERS_OF_TEN[decimals]) / _POWERS_OF_TEN[decimals]
                if np.float32(rounded) == numbers[index]:
                    shortened[index] = rounded
                    break
    return shortened
