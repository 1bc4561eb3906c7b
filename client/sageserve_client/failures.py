"""Translates gRPC errors to sageserve's, and decides which to retry."""

import random
import time
from typing import Any

import grpc
from google.protobuf import wrappers_pb2

from sageserve import errors
from sageserve.packed import CLIENT_MESSAGES

_BY_REASON = {
    error_type.reason: error_type
    for error_type in vars(errors).values()
    if isinstance(error_type, type) and hasattr(error_type, "reason")
}
# For failures that come from gRPC itself, and so carry no reason.
_BY_STATUS = {
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
    grpc.StatusCode.CANCELLED: errors.UnavailableError,  # from a stopping server, for a call that it has not started
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceededError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.OverloadedError,  # gRPC has a queue of its own, before ours
}
_BACKOFF_SECONDS = (0.05, 0.2, 0.8)


def translate_error(failure: grpc.RpcError, address: str) -> errors.SageServeError:
    if error_type := _BY_REASON.get(_get_failure_reason(failure)):
        return error_type(failure.details())  # type: ignore[no-any-return]
    error_type = _BY_STATUS.get(failure.code(), errors.SageServeError)
    if error_type is errors.UnavailableError:
        return error_type(
            f"No answer from {address}. Check that `sageserve serve` runs there, and the TLS settings "
            f"({failure.details()})."
        )
    # gRPC gives an oversized request and a full queue the same code, and no trailers.
    if error_type is errors.OverloadedError and "larger than max" in failure.details():
        return errors.LimitExceededError(f"{failure.details()}. Send less in one call, or raise `max_message_bytes`.")
    return error_type(f"{address}: {failure.details()}.")


def decode_error(status: Any) -> errors.SageServeError:
    return _BY_REASON.get(_get_status_reason(status), errors.SageServeError)(status.message)  # type: ignore[no-any-return]


def _get_failure_reason(failure: grpc.RpcError) -> str:
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    return _get_status_reason(CLIENT_MESSAGES.Status.FromString(trailers.get("grpc-status-details-bin", b"")))


def _get_status_reason(status: Any) -> str:
    """Return the reason in the status's google.rpc.ErrorInfo. Parse it directly, to avoid that dependency."""
    for detail in status.details:
        if detail.type_url.endswith("/google.rpc.ErrorInfo"):
            return wrappers_pb2.StringValue.FromString(detail.value).value  # the reason is field 1, as in StringValue
    return ""


class RetryState:
    """The attempts of one call, within one deadline. All calls are idempotent, since updates carry a request id."""

    def __init__(self, address: str, timeout_seconds: float, retries: int) -> None:
        self._address = address
        self._deadline = time.monotonic() + timeout_seconds
        self._retries = retries
        self._failure_count = 0
        self.are_all_unhealthy = False

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def compute_backoff(self, failure: grpc.RpcError) -> float:
        """Return the seconds to wait before retrying. Raise the translated error if the call should not be retried."""
        error = translate_error(failure, self._address)
        # gRPC reports a call that client-side health checking rejected only through this text.
        if not self.are_all_unhealthy and not _get_failure_reason(failure) and "backend unhealthy" in failure.details():
            self.are_all_unhealthy = True
            return 0
        backoff_seconds = _BACKOFF_SECONDS[min(self._failure_count, len(_BACKOFF_SECONDS) - 1)] * random.uniform(
            0.7, 1.3
        )
        self._failure_count += 1
        is_transient = isinstance(error, errors.UnavailableError | errors.OverloadedError)
        if not is_transient or self._failure_count > self._retries or self.remaining_seconds < backoff_seconds + 0.5:
            raise error from None
        return backoff_seconds
