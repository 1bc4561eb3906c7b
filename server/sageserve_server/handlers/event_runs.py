"""The rule for which consecutive items of a stream can run out of order: all their updates, and then all their reads.

A read of a new event is answered as of the event's own time, so it cannot see a new event that is no earlier. Such an
update can therefore be committed before the read, unless it creates a node that one of the read's keys names.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from sageserve.errors import SageServeError
from sageserve.limits import Limits
from sageserve_graph_store.edits import Row
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_graph_store.update import Update
from sageserve_server.batching import Call
from sageserve_server.codec import requests


@dataclass(eq=False, slots=True, kw_only=True)
class EventRunCall(Call):
    """Asks the update handler to commit the updates of the longest run at the start of `items`."""

    items: list[Call]
    # The handler sets these, the first of them last.
    is_finished: bool = False
    length: int = 0  # or 0 if there is no run
    update_outcomes: dict[Call, bytes | SageServeError] = field(default_factory=dict)
    model_version: int = 0  # the one for which the run is valid


def list_candidates(calls: Iterable[Call]) -> list[Call]:
    """Return the first calls that have nothing but nodes, or none if no update among those follows a read."""
    candidates = list(takewhile(_has_only_nodes, calls))
    return candidates if has_update_after_read(candidates) else []


def has_update_after_read(calls: Sequence[Call]) -> bool:
    return any(not is_update(first) and is_update(second) for first, second in pairwise(calls))


def is_update(call: Call) -> bool:
    return call.method == "UpdateGraph"


def _has_only_nodes(call: Call) -> bool:
    request = call.request
    if is_update(call):
        return 0 < call.size == len(request.upsert_nodes) and not (request.erase or request.remove_node_times)
    return call.size > 0 and not (request.as_of or request.context_nodes or request.context_edges)


def _get_node_messages(call: Call) -> tuple[bytes, ...]:
    return tuple(call.request.upsert_nodes if is_update(call) else call.request.nodes)


@dataclass(frozen=True)
class EventModel:
    """What the rule needs of the served model and its graph."""

    version: int
    event_kinds: Collection[str]
    header: GraphHeader


class EventRun:
    """The longest run at the start of `candidates`, provided that none of its ids is stored."""

    def __init__(
        self, candidates: list[Call], model: EventModel, limits: Limits, decode_update: Callable[[Call], Update]
    ) -> None:
        self._model = model
        self._limits = limits
        self._decode_update = decode_update
        self._is_event_kind = [kind.name in model.event_kinds and kind.timed for kind in model.header.schema.kinds]
        self._updates: dict[Call, Update] = {}
        self._update_calls = {_get_node_messages(call): call for call in reversed(candidates) if is_update(call)}
        self._rows: dict[bytes, Row] = {}
        self._first_indices: dict[bytes, int] = {}  # by id: the first item that has it
        self._written_ids: set[bytes] = set()
        self._request_ids: set[str] = set()
        # Of all the reads so far.
        self._key_targets: set[bytes] = set()
        self._latest_read_time = NO_TIME
        self.items: list[Call] = []
        for call in candidates:
            if not self._accept_item(call):
                break
            self.items.append(call)

    def list_ids(self) -> list[bytes]:
        return [node for node, index in self._first_indices.items() if index < len(self.items)]

    def get_updates(self) -> dict[Call, Update]:
        return {call: self._updates[call] for call in self.items if is_update(call)}

    def truncate_before(self, stored_ids: Collection[bytes]) -> None:
        """End the run before the first item that has one of these ids."""
        del self.items[min(self._first_indices[node] for node in stored_ids) :]

    def _accept_item(self, call: Call) -> bool:
        try:
            rows = self._parse_rows(call)
        except SageServeError:
            return False
        if is_update(call):
            request_id = call.request.request_id
            if request_id and request_id in self._request_ids:
                return False
            self._request_ids.add(request_id)
            return all(map(self._accept_written_row, rows))
        return call.request.model_version in (0, self._model.version) and all(map(self._accept_read_row, rows))

    def _parse_rows(self, call: Call) -> Sequence[Row]:
        """A read usually has the same nodes as an update, and then shares its parsed rows."""
        source = call if is_update(call) else self._update_calls.get(_get_node_messages(call))
        if source is None:
            update = Update(requests.decode_nodes(call.request.nodes, self._limits, "max_update_items"))
        elif source in self._updates:
            update = self._updates[source]
        else:
            update = self._updates[source] = self._decode_update(source)
        return update.parse(self._model.header, self._limits).rows

    def _accept_read_row(self, row: Row) -> bool:
        if row.id in self._written_ids and row == Row(row.id, row.kind):
            row = self._rows[row.id]
        if (time := self._get_event_time(row)) is None:
            return False
        self._latest_read_time = max(self._latest_read_time, time)
        self._key_targets.update(*row.keys.values())
        return True

    def _accept_written_row(self, row: Row) -> bool:
        time = self._get_event_time(row)
        if time is None or time < self._latest_read_time or row.id in self._key_targets or row.id in self._written_ids:
            return False
        self._written_ids.add(row.id)
        return True

    def _get_event_time(self, row: Row) -> int | None:
        """Return None unless the row is an event with values, a time and no links but keys, as the run first had it."""
        self._first_indices.setdefault(row.id, len(self.items))
        is_event = self._is_event_kind[row.kind] and row.columns is not None
        has_only_keys = len(row.links) == sum(map(len, row.keys.values()))
        return row.time if is_event and has_only_keys and self._rows.setdefault(row.id, row) == row else None
