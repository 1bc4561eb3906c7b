"""Errors as gRPC statuses, with a stable reason."""

from functools import lru_cache
from typing import Any

import grpc
from google.rpc.code_pb2 import Code
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status
from grpc_status import rpc_status

from sageserve.errors import ERROR_DOMAIN, SageServeError

_MAX_MESSAGE_BYTES = 600


def set_error_status(context: Any, error: SageServeError) -> None:
    """Make the RPC end with the status of `error`."""
    status = _build_grpc_status(error.status, error.reason, str(error))
    context.set_code(status.code)
    context.set_details(status.details)
    context.set_trailing_metadata(status.trailing_metadata)


def serialize_error(error: SageServeError) -> bytes:
    return bytes(build_status(error.status, error.reason, str(error)).SerializeToString())


@lru_cache(maxsize=8)  # an overloaded server sends the same status repeatedly
def _build_grpc_status(code_name: str, reason: str, message: str) -> grpc.Status:
    return rpc_status.to_status(build_status(code_name, reason, message))


def build_status(code_name: str, reason: str, message: str) -> Status:
    status = Status(code=Code.Value(code_name), message=message.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))
    status.details.add().Pack(ErrorInfo(reason=reason, domain=ERROR_DOMAIN))
    return status
