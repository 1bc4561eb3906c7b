"""The one exception tree. Each class carries its gRPC status and a stable reason.

A message names a setting in backticks, as in `cache_size`. Only the command line spells it as a flag.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

ERROR_DOMAIN = "sageserve"
_MAX_QUOTE_BYTES = 60


class SageServeError(Exception):
    """Anything that sageserve refuses or cannot do."""

    status: ClassVar[str] = "INTERNAL"
    reason: ClassVar[str] = "INTERNAL"


class InvalidInputError(SageServeError):
    """A request, file or option is wrong in itself."""

    status = "INVALID_ARGUMENT"
    reason = "INVALID_INPUT"


class LimitExceededError(InvalidInputError):
    """A request is larger than a stated limit. Sending it again will not help."""

    reason = "LIMIT_EXCEEDED"


class RequestIdReusedError(InvalidInputError):
    """A request id came back with other content."""

    reason = "REQUEST_ID_REUSED"


class NotFoundError(SageServeError):
    """A request names a node that the graph does not hold."""

    status = "NOT_FOUND"
    reason = "NODE_NOT_FOUND"


class ModelNotFoundError(NotFoundError):
    """There is no such model version."""

    reason = "MODEL_NOT_FOUND"


class PreconditionError(SageServeError):
    """The store, the model or their settings must change before this can work."""

    status = "FAILED_PRECONDITION"
    reason = "PRECONDITION_FAILED"


class GraphMissingError(PreconditionError):
    """The store holds no graph of that name."""

    reason = "GRAPH_MISSING"


class ModelError(PreconditionError):
    """A model is corrupt, or does not fit the graph."""

    reason = "MODEL_UNUSABLE"


class UnavailableError(SageServeError):
    """The server or its store cannot answer now. The outcome of an update is unknown."""

    status = "UNAVAILABLE"
    reason = "UNAVAILABLE"


class OverloadedError(SageServeError):
    """The server's queue is full. Nothing was done."""

    status = "RESOURCE_EXHAUSTED"
    reason = "OVERLOADED"


class StoreFullError(SageServeError):
    """The store is out of memory or disk. Nothing was written."""

    status = "RESOURCE_EXHAUSTED"
    reason = "STORE_FULL"


class DataLossError(SageServeError):
    """Part of the store lost writes that it had acknowledged."""

    status = "DATA_LOSS"
    reason = "STORE_DAMAGED"


class DeadlineExceededError(SageServeError):
    """The call ran out of time. The outcome of an update is unknown."""

    status = "DEADLINE_EXCEEDED"
    reason = "DEADLINE_EXCEEDED"


class UnauthenticatedError(SageServeError):
    """The call carried no token that the server knows."""

    status = "UNAUTHENTICATED"
    reason = "UNAUTHENTICATED"


class PermissionDeniedError(SageServeError):
    """The call's token may only read."""

    status = "PERMISSION_DENIED"
    reason = "READ_ONLY_TOKEN"


def quote(text: str | bytes) -> str:
    """Format user text for an error message: quoted, truncated and on one line."""
    data = text if isinstance(text, bytes) else text.encode(errors="replace")
    shown = data[:_MAX_QUOTE_BYTES].decode(errors="ignore")
    if len(data) > _MAX_QUOTE_BYTES:
        shown += "..."
    return '"' + escape_unprintable(shown).replace('"', '\\"') + '"'


def format_list(items: Sequence[Any], max_items: int = 8, format_item: Callable[[Any], str] = quote) -> str:
    """Format the first `max_items` of `items` for a message, followed by the number omitted."""
    shown = ", ".join(map(format_item, items[:max_items]))
    return f"{shown} and {len(items) - max_items:,} more" if len(items) > max_items else shown


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that user text cannot inject a line or a terminal command."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
