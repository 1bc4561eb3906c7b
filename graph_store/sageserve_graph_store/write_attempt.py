"""One attempt to resolve updates at one version of the graph, and to commit them if it is still the newest."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from sageserve.errors import RequestIdReusedError, SageServeError, quote
from sageserve_graph_store.change_log import Entry, Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.counts import Counts
from sageserve_graph_store.edits import Edits
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.mutation import Mutation, MutationBuilder
from sageserve_graph_store.resolver.resolve import Delta, resolve_mutation
from sageserve_graph_store.resolver.skipped import FieldNames, create_unknown_node_error, list_skipped
from sageserve_graph_store.resolver.stored_state import ReadRequests, StoredState
from sageserve_graph_store.resolver.workspace import READ_EDGE
from sageserve_graph_store.store import NO_PRECONDITION, GraphStore, Precondition, Query, Reply
from sageserve_graph_store.update import Update, UpdateResult
from sageserve_kernels.arrays import Flags, Hashes, Ints
from sageserve_kernels.ids import Ids

Outcome = UpdateResult | SageServeError
_NO_REQUESTS = np.empty((0, 4), np.int32)
_FIELD_NAMES = FieldNames("upsert_nodes", "upsert_edges", "skip_unknown")
_MAX_ASSUMED_EDGES = 128  # of more, one is often stored, and a refused commit costs more than a read


class WriterCache(Protocol):
    """What a process knows of the graph. A look-up returns None unless the cache is at the version `head`."""

    def get_head(self) -> Head:
        """Return the newest version that the process has seen."""

    def find_nodes(self, head: Head, ids: Ids, hashes: Hashes) -> tuple[Flags, Flags] | None:
        """Return which ids are known to exist, and which are not known either to exist or to be absent."""

    def read(self, head: Head, query: Query) -> Reply | None:
        """Answer the query's records, whole samples with scores, and `ends`, or return None if any is not cached."""

    def record_commit(self, entry: Entry) -> None: ...


class ConflictError(Exception):
    """The head has moved, or a precondition does not hold. Nothing was written."""


class NodesExistError(Exception):
    """Some of the ids that were required to be new are stored. Nothing was written."""

    def __init__(self, ids: Sequence[bytes]) -> None:
        super().__init__()
        self.ids = frozenset(ids)


class WriteAttempt:
    """An optimistic attempt has not read `head` from the store, and leaves what it can for the commit to check."""

    def __init__(
        self, store: GraphStore, cache: WriterCache | None, header: GraphHeader, head: Head, is_optimistic: bool
    ) -> None:
        self._store = store
        self._cache = cache
        self._header = header
        self._codec = get_codec(header.schema)
        self._head = head
        self._is_optimistic = is_optimistic
        self._precondition = NO_PRECONDITION

    def commit(
        self, pending: dict[Update, Edits], outcomes: dict[Update, Outcome], new_ids: list[bytes]
    ) -> tuple[Head, GraphHeader]:
        """Add the pending updates' outcomes, and return the resulting version and header."""
        header, head = self._header, self._head
        mutation, delta = self._resolve(pending, outcomes, new_ids)
        successor = head.create_next(head.node_count)
        stored_results = {}
        is_changed = False
        node_count = head.node_count
        for index, (update, (*values, unknown_count)) in enumerate(zip(pending, delta.outcomes.tolist())):
            if unknown_count and not update.skip_unknown:
                outcomes[update] = create_unknown_node_error(header.schema, mutation, delta, index, _FIELD_NAMES)
                continue
            skipped = list_skipped(mutation, delta, index) if unknown_count else ([], [])
            counts = Counts(*values)
            outcomes[update] = result = UpdateResult(successor.version, *skipped, counts)
            is_changed = True
            node_count += counts.nodes_added - counts.nodes_removed
            if update.request_id:
                stored_results[update.result_key] = result.encode(update.fingerprint)
        if not is_changed:
            if not self._precondition.holds_in(self._store):
                raise ConflictError
            self.verify_head()
            return head, header

        change = self._codec.encode_change(delta)
        is_weighted = head.weighted or bool(np.count_nonzero(change.weights != 1))
        successor = Head(*successor[:3], node_count, is_weighted, delta.clock, delta.future_time)
        entry, migrated = Entry(head, successor, change), header.migrate_before_write()
        if not self._store.commit(entry, stored_results, migrated, self._precondition):
            raise ConflictError
        if self._cache:
            self._cache.record_commit(entry)
        return successor, migrated or header

    def verify_head(self) -> None:
        if self._store.ensure_applied() != self._head:
            raise ConflictError

    def _resolve(
        self, pending: dict[Update, Edits], outcomes: dict[Update, Outcome], new_ids: list[bytes]
    ) -> tuple[Mutation, Delta]:
        """Updates that have been applied before move from `pending` to `outcomes`."""
        schema, head = self._header.schema, self._head
        builder = MutationBuilder(schema)
        for update, edits in pending.items():
            builder.add(edits, update.skip_unknown, update.counted)
        mutation = builder.build()
        stored = StoredState(mutation.ids.concatenate(Ids.from_list(new_ids)) if new_ids else mutation.ids)
        new_names = stored.canonical[len(mutation.ids.starts) :]
        guessed = self._set_existence(stored, mutation, new_names)
        _require_new(stored, new_names)
        result = resolve_mutation(schema, mutation, stored, head)

        requests, provisional = result if isinstance(result, ReadRequests) else (_NO_REQUESTS, result)
        identified = [update for update in pending if update.request_id]
        keys = [update.result_key for update in identified]
        guessed_ids, guesses = (stored.list_ids(guessed), stored.exists[guessed].tolist()) if len(guessed) else ([], [])
        # An edge that is added and then removed must not reach the log, if it was never stored.
        adds_only = not len(requests) or np.count_nonzero(provisional.edges["exists"]) == len(provisional.edges)
        if self._is_optimistic:
            has_removals = any(edits.remove_links for edits in pending.values())
            expects_new_edges = len(requests) <= _MAX_ASSUMED_EDGES and not has_removals
            if not len(requests) or (adds_only and expects_new_edges and set(requests[:, 0].tolist()) == {READ_EDGE}):
                ends = stored.list_half_edge_names(requests, self._codec)
                self._precondition = Precondition(guessed_ids, guesses, ends, keys)
                return mutation, provisional
            self._precondition, keys = Precondition(receipts=keys), []

        reply = stored.read(requests, self._codec, self._read, head.weighted, guessed_ids, keys)
        if any(reply.receipts):
            for update, stored_result in zip(identified, reply.receipts):
                if stored_result:
                    outcomes[update] = _replay(update, stored_result)
                    del pending[update]
            return self._resolve(pending, outcomes, new_ids)
        if adds_only and reply.ends.count(None) == len(requests) and reply.exists == guesses:
            return mutation, provisional
        stored.exists[guessed] = reply.exists
        _require_new(stored, new_names)
        while isinstance(result := resolve_mutation(schema, mutation, stored, head), ReadRequests):
            stored.read(result.rows, self._codec, self._read, head.weighted)
        return mutation, result

    def _set_existence(self, stored: StoredState, mutation: Mutation, new_names: np.ndarray) -> Ints:
        """Set `stored.exists` from the cache, and return the names for which it is a guess."""
        name_count = len(stored.hashes)
        cached = self._cache and self._cache.find_nodes(self._head, stored.ids, stored.hashes)
        stored.exists, is_guessed = cached or (np.zeros(name_count, np.bool_), np.ones(name_count, np.bool_))
        (guessed,) = is_guessed.nonzero()
        if not len(guessed):
            return guessed
        # The guess is that only nodes with values are new.
        is_guessed[new_names] = False
        if len(mutation.rows):
            is_guessed[stored.canonical[mutation.rows["node"][mutation.rows["has_values"]]]] = False
        stored.exists |= is_guessed
        return guessed.compress(stored.canonical[guessed] == guessed)

    def _read(self, query: Query) -> Reply:
        if not (query.exists or query.receipts):
            if not (query.features or query.samples or query.ends):
                return Reply()
            if reply := self._cache and self._cache.read(self._head, query):
                return reply
        if self._is_optimistic and (query.features or query.samples):
            self.verify_head()  # a graph that has replaced this one would be decoded with the wrong schema
        return self._store.read(query)


def _require_new(stored: StoredState, names: np.ndarray) -> None:
    if len(names) and len(existing := names[stored.exists[names]]):
        raise NodesExistError(stored.list_ids(existing))


def _replay(update: Update, stored_result: bytes) -> Outcome:
    fingerprint, result = UpdateResult.decode(stored_result)
    if fingerprint != update.fingerprint:
        return RequestIdReusedError(
            f"The request_id {quote(update.request_id)} was used for a different update. Give each update its own."
        )
    return result
