"""The write path, the same for every store: validate at one version, then commit if it is still the newest."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sageserve.errors import SageServeError, StoreFullError, UnavailableError
from sageserve.limits import Limits
from sageserve_graph_store.backoff import AttemptBackoff
from sageserve_graph_store.change_log import NO_CHANGE, Entry, Head
from sageserve_graph_store.edits import Edits
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.store import GraphStore
from sageserve_graph_store.update import Update, UpdateResult
from sageserve_graph_store.write_attempt import ConflictError, Outcome, WriteAttempt, WriterCache

_CONTENTION_SECONDS = 30


class GraphWriter:
    """Any number of writers and threads may share a graph."""

    def __init__(self, store: GraphStore, limits: Limits, cache: WriterCache | None = None) -> None:
        self._store = store
        self._limits = limits
        self._cache = cache
        self._header: GraphHeader | None = None
        self._head: Head | None = None  # the last that it has read or committed
        self._optimistic_backoff = AttemptBackoff()

    def write(self, update: Update) -> UpdateResult:
        (outcome,) = self.write_together([update])
        if isinstance(outcome, SageServeError):
            raise outcome
        return outcome

    def write_together(self, updates: Sequence[Update]) -> list[Outcome]:
        """Commit the updates as one entry, in order. One that is refused fails alone."""
        try:
            with self._store.require_durability():
                return [outcome for batch in _split_at_repeats(updates) for outcome in self._commit(batch, [])]
        except StoreFullError as error:
            # Removals among them can still go through.
            return [error] if len(updates) == 1 else [self.write_together([update])[0] for update in updates]

    def write_if_new(self, updates: Sequence[Update], new_ids: list[bytes]) -> list[Outcome]:
        """As `write_together`, but raise `NodesExistError` if any of `new_ids` is stored. No request id may repeat."""
        with self._store.require_durability():
            return self._commit(updates, new_ids)

    def _commit(self, updates: Sequence[Update], new_ids: list[bytes]) -> list[Outcome]:
        if (known := self._get_known_head()) and self._optimistic_backoff.should_attempt():
            try:
                outcomes = self._attempt(updates, new_ids, known)
            except ConflictError, StoreFullError:  # a full store must still replay the results of repeated requests
                self._optimistic_backoff.record_attempt(False)
            else:
                self._optimistic_backoff.record_attempt(True)
                return outcomes
        deadline = time.monotonic() + _CONTENTION_SECONDS
        with suppress(ConflictError):
            return self._attempt(updates, new_ids, None)
        while time.monotonic() < deadline:
            with self._store.acquire_write_lease(), suppress(ConflictError):
                return self._attempt(updates, new_ids, None)
        raise UnavailableError("Other writers kept this update waiting. It was not applied; try again.")

    def _get_known_head(self) -> Head | None:
        own, cached = self._head, self._cache.get_head() if self._cache else None
        return own if cached is None or (own and own.sequence > cached.sequence) else cached

    def _attempt(self, updates: Sequence[Update], new_ids: list[bytes], known: Head | None) -> list[Outcome]:
        """With a `known` head, the attempt is optimistic."""
        head = self._head = self._store.ensure_applied(known)
        header = self._header
        if header is None or header.uid != head.graph_uid:
            header = self._header = self._store.read_header()
            if header.uid != head.graph_uid:
                raise ConflictError
        outcomes: dict[Update, Outcome] = {}
        pending: dict[Update, Edits] = {}
        for update in updates:
            try:
                pending[update] = update.parse(header, self._limits)
            except SageServeError as error:
                outcomes[update] = error
        attempt = WriteAttempt(self._store, self._cache, header, head, is_optimistic=known is not None)
        if pending:
            self._head, self._header = attempt.commit(pending, outcomes, new_ids)
        elif known:
            attempt.verify_head()  # the updates may fit a newer schema
        return [outcomes[update] for update in updates]


def grow_schema(store: GraphStore, required: Schema) -> Schema:
    """Adds to the stored schema whatever it lacks, in one entry of the log, and returns the result."""
    while True:
        with store.require_durability(), store.acquire_write_lease():
            head, header = store.ensure_applied(), store.read_header()
            if (grown := header.schema.merge(required)) == header.schema:
                return grown
            header = header.replace_schema(grown)
            successor = head.create_next(head.node_count)._replace(graph_uid=header.uid)
            if store.commit(Entry(head, successor, NO_CHANGE), {}, header):
                return grown


def _split_at_repeats(updates: Sequence[Update]) -> Iterator[list[Update]]:
    """Yield batches in which no update or request id occurs twice, so that a repeat finds the first one's result."""
    batch: dict[bytes | Update, Update] = {}
    for update in updates:
        if (update.request_id or update) in batch:
            yield list(batch.values())
            batch = {}
        batch[update.request_id or update] = update
    yield list(batch.values())
