"""Converts a JSON request to protobuf's wire format, by protobuf's JSON mapping.

`json_format` makes several Python calls for each number, which costs more than embedding the node. This checks whole
lists at once, for the field types that the API uses. The tests compare the two.
"""

import codecs
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from google.protobuf.descriptor import FieldDescriptor

from sageserve.errors import InvalidInputError, LimitExceededError, format_list, quote
from sageserve.v1 import embedding_pb2

# An empty object is 3 bytes of JSON and over 100 in memory. Real requests average over 16 bytes for each.
_MIN_BYTES_PER_CONTAINER = 16
_MIN_CONTAINER_LIMIT = 2**16
_QUOTED_NUMBER = re.compile(r"-?\d{1,400}(\.\d+)?([eE][+-]?\d+)?|NaN|-?Infinity", re.ASCII)
_JSON_TYPE_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_ERRORS_BY_EXIT_CODE = {3: InvalidInputError, 4: LimitExceededError}


class _FieldError(Exception):
    """A value that does not fit its field. Each enclosing value prepends to `path`."""

    path = ""


class _Field(NamedTuple):
    name: str
    plain_type: type | None  # a JSON value of this type needs no conversion
    convert: Callable[[Any], Any]
    is_in_oneof: bool


def convert_request(type_name: str, body: bytes, max_message_bytes: int) -> bytes:
    """Return the serialized message of type `type_name`. An empty `body` is an empty message."""
    max_containers = max(max_message_bytes // _MIN_BYTES_PER_CONTAINER, _MIN_CONTAINER_LIMIT)
    if len(body) > max_containers and (count := body.count(b"{") + body.count(b"[")) > max_containers:
        raise LimitExceededError(
            f"The request has {count:,} JSON objects and arrays; the limit is {max_containers:,}, "
            f"one for each {_MIN_BYTES_PER_CONTAINER} bytes of `max_message_bytes`."
        )
    try:
        document = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8) or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInputError(f"The request body is not valid JSON in UTF-8 ({error}).") from None
    message_type = getattr(embedding_pb2, type_name)
    try:
        fields = _convert_message(_list_fields(message_type.DESCRIPTOR), document)
    except _FieldError as error:
        raise InvalidInputError(f"{error.path.removeprefix('.') or 'The request body'} {error}.") from None
    return message_type(**fields).SerializeToString()  # type: ignore[no-any-return]


def convert_request_in_subprocess(type_name: str, body: bytes, max_message_bytes: int) -> bytes:
    """Like `convert_request`, for a `body` whose parsing would hold this process's interpreter lock for too long."""
    command = [sys.executable, "-P", "-m", __name__, type_name, str(max_message_bytes)]
    # In a session of its own, so that Ctrl-C lets it finish while the server drains.
    result = subprocess.run(command, input=body, capture_output=True, start_new_session=True)
    if error_type := _ERRORS_BY_EXIT_CODE.get(result.returncode):
        raise error_type(result.stdout.decode())
    result.check_returncode()
    return result.stdout


@cache
def _list_fields(descriptor: Any) -> dict[str, _Field]:
    """Return a message type's fields, under both their lowerCamelCase and their original names."""
    fields = {}
    convert: Callable[[Any], Any]
    for field in descriptor.fields:
        if field.message_type:
            plain_type, convert = None, partial(_convert_message, _list_fields(field.message_type))
        else:
            plain_type, convert = _SCALAR_CONVERSIONS[field.type]
        if field.is_repeated:
            plain_type, convert = None, partial(_convert_array, plain_type, convert)
        is_in_oneof = field.containing_oneof is not None and len(field.containing_oneof.fields) > 1
        fields[field.json_name] = fields[field.name] = _Field(field.name, plain_type, convert, is_in_oneof)
    return fields


def _convert_message(fields: dict[str, _Field], document: Any) -> dict[str, Any]:
    if type(document) is not dict:
        _reject_type("an object", document)
    converted = {}
    oneof_key = None  # no message has two oneofs
    for key, value in document.items():
        if not (field := fields.get(key)):
            names = list(dict.fromkeys(known.name for known in fields.values()))
            raise _FieldError(f"has no field {quote(key)}; its fields are {format_list(names, 20, str) or 'none'}")
        if value is None:
            continue
        name, plain_type, convert, is_in_oneof = field
        if is_in_oneof:
            if oneof_key:
                raise _FieldError(f"has both {oneof_key} and {key}; expected one of them")
            oneof_key = key
        if name in converted:
            raise _FieldError(f"has {name} under both of its names")
        try:
            converted[name] = value if type(value) is plain_type else convert(value)
        except _FieldError as error:
            error.path = f".{key}{error.path}"
            raise
    return converted


def _convert_array(plain_type: type | None, convert: Callable[[Any], Any], items: Any) -> Any:
    if type(items) is not list:
        _reject_type("an array", items)
    if plain_type and set(map(type, items)) == {plain_type}:
        return items
    for index, item in enumerate(items):
        if type(item) is not plain_type:
            try:
                items[index] = convert(item)
            except _FieldError as error:
                error.path = f"[{index}]{error.path}"
                raise
    return items


def _convert_float(value: Any) -> float:
    if type(value) is not int and not (type(value) is str and _QUOTED_NUMBER.fullmatch(value)):
        _reject_type("a number", value)
    try:
        return float(value)
    except OverflowError:
        raise _FieldError("is out of range for a floating-point number") from None


def _convert_integer(bit_count: int, value: Any) -> int:
    if type(value) is str and _QUOTED_NUMBER.fullmatch(value):
        value = int(value) if value.lstrip("-").isdigit() else float(value)
    if type(value) not in (int, float):
        _reject_type("an integer", value)
    if not (value.is_integer() and -(2 ** (bit_count - 1)) <= value < 2 ** (bit_count - 1)):
        raise _FieldError(f"is not a {bit_count}-bit integer")
    return int(value)


def _reject_type(expected: str, value: Any) -> None:
    raise _FieldError(f"is {_JSON_TYPE_NAMES.get(type(value), 'a number')}; expected {expected}")


_SCALAR_CONVERSIONS: dict[int, tuple[type | None, Callable[[Any], Any]]] = {
    FieldDescriptor.TYPE_STRING: (str, partial(_reject_type, "a string")),
    FieldDescriptor.TYPE_BOOL: (bool, partial(_reject_type, "true or false")),
    FieldDescriptor.TYPE_FLOAT: (float, _convert_float),
    FieldDescriptor.TYPE_DOUBLE: (float, _convert_float),
    FieldDescriptor.TYPE_INT32: (None, partial(_convert_integer, 32)),
    FieldDescriptor.TYPE_INT64: (None, partial(_convert_integer, 64)),
}


def _convert_standard_input(type_name: str, max_message_bytes: str) -> None:
    try:
        sys.stdout.buffer.write(convert_request(type_name, sys.stdin.buffer.read(), int(max_message_bytes)))
    except InvalidInputError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(next(code for code, error_type in _ERRORS_BY_EXIT_CODE.items() if type(error) is error_type))


if __name__ == "__main__":
    _convert_standard_input(*sys.argv[1:])
