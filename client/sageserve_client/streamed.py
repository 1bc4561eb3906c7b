"""The items of a stream. Each takes the arguments of the client's method of the same name."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeAlias

from sageserve.errors import InvalidInputError, SageServeError
from sageserve.packed import CLIENT_MESSAGES as MESSAGES
from sageserve.packed import STREAMED_FIELDS
from sageserve_client import exchanges
from sageserve_client.calls import Call, Exchange, Session
from sageserve_client.failures import decode_error

Arguments = ParamSpec("Arguments")
Item: TypeAlias = Callable[[Session], Exchange[Any]]


def _as_item(start: Callable[Concatenate[Session, Arguments], Exchange[Any]]) -> Callable[Arguments, Item]:
    @wraps(start)
    def create_item(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Item:
        return lambda session: start(session, *args, **kwargs)

    return create_item


embed = _as_item(exchanges.embed)
predict = _as_item(exchanges.predict)
update = _as_item(exchanges.update)


class PendingItem:
    """A started item: its `request` to send, or the `error` that it raised before sending."""

    def __init__(self, item: Item, graph_info: Any) -> None:
        """`graph_info` is a GetInfo response, used to order named features."""
        self.request = self.error = None
        if not callable(item):
            raise InvalidInputError("A stream takes what `streamed.embed`, `.predict` and `.update` return.")
        self._exchange = item(Session(chunk_size=None, typed=graph_info.HasField("schema")))
        try:
            call = next(self._exchange)
            while isinstance(call, Call) and call.method == "GetInfo":
                call = self._exchange.send(graph_info)
            assert isinstance(call, Call)
            self.request = MESSAGES.StreamRequest(**{STREAMED_FIELDS[call.method]: call.request})
        except SageServeError as error:
            self.error = error

    def decode_result(self, response: Any) -> Any:
        if (field := response.WhichOneof("reply")) == "error":
            return decode_error(response.error)
        try:
            self._exchange.send(getattr(response, field))
        except StopIteration as end:
            return end.value
