"""What every store provides. Validation and sampling rules live above this, written once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from sageserve.errors import GraphMissingError, PreconditionError
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import Entry, Head
from sageserve_graph_store.header import GraphHeader

Pair = tuple[bytes, bytes]
SCAN_PAGE = 512
LOG_PAGE = 256


@dataclass(frozen=True)
class Query:
    """Reads that share one round trip. They are not atomic: the log shows what changed meanwhile."""

    exists: Sequence[bytes] = ()
    features: Sequence[bytes] = ()
    degrees: Sequence[bytes] = ()
    samples: Sequence[bytes] = ()  # for each, `depth` neighbours in priority order, after `skip` of them
    depth: int = 1
    skip: int = 0
    with_scores: bool = False
    lowest_scores: Sequence[int] = ()  # if given, each sample begins at its first member with at least this score
    ends: Sequence[Pair] = ()  # (owner, neighbour)
    # Makes `samples` and `ends` read the outgoing sets. For directed dense graphs only.
    outgoing: bool = False
    receipts: Sequence[bytes] = ()


@dataclass
class Reply:
    exists: list[bool] = field(default_factory=list)
    features: list[bytes | None] = field(default_factory=list)  # little-endian float32, or a record
    degrees: list[int] = field(default_factory=list)
    samples: list[list[bytes]] = field(default_factory=list)
    scores: list[int] = field(default_factory=list)  # of all the samples, concatenated
    ends: list[int | None] = field(default_factory=list)  # the score, where the half-edge exists
    receipts: list[bytes | None] = field(default_factory=list)


class Precondition(NamedTuple):
    """What a writer has assumed of the graph, and has not read."""

    ids: Sequence[bytes] = ()
    exists: Sequence[bool] = ()  # for each of `ids`
    ends: Sequence[Pair] = ()  # half-edges that are not stored
    receipts: Sequence[bytes] = ()  # keys under which no result is stored

    def matches(self, reply: Reply) -> bool:
        return (
            reply.exists == list(self.exists) and reply.ends.count(None) == len(self.ends) and not any(reply.receipts)
        )

    def holds_in(self, store: GraphReader) -> bool:
        return not any(self) or self.matches(store.read(Query(self.ids, ends=self.ends, receipts=self.receipts)))


NO_PRECONDITION = Precondition()


class HeadProbe(Protocol):
    """Asks for the newest version without blocking. A method raises an OSError if the probe can no longer be used."""

    def fileno(self) -> int:
        """Return the descriptor that becomes readable when a reply arrives."""

    def send(self) -> None: ...

    def receive(self) -> list[bytes]:
        """Return the encoded heads that have arrived, one for each `send`, in order."""

    def close(self) -> None: ...


class GraphReader(Protocol):
    """All that the engine needs. Safe to use from several threads."""

    def read_header(self) -> GraphHeader: ...

    def log_after(self, sequence: int) -> tuple[Head, list[Entry]]:
        """The newest version, and the first entries after `sequence` that the log still holds."""

    def ensure_applied(self, known: Head | None = None, verify: bool = False) -> Head:
        """Finishes the newest entry if its writer has not, and returns a version that `read` reflects in full.

        Costs nothing when `known` is such a version already. `verify` looks at every shard in any case.
        """

    def read(self, query: Query) -> Reply: ...

    def count_half_edges(self) -> int:
        """Return the number of half-edges, by the store's own counters."""

    def pin_master(self) -> AbstractContextManager[None]:
        """This thread's calls in the block all reach the same copy of the store, or fail. None straddles a failover."""

    def scan(self) -> Iterator[list[bytes]]:
        """Pages of ids. A node that exists throughout appears at least once."""


class GraphStore(GraphReader, Protocol):
    location: str  # for messages, so with no password

    def create(self, header: GraphHeader) -> GraphHeader:
        """Creates the graph unless it exists, and returns the header that is stored."""

    def drop(self) -> None: ...

    def open_head_probe(self) -> HeadProbe | None:
        """Return None if the store is not behind a socket."""

    def build_replacement(self, header: GraphHeader, over: Head | None = None) -> AbstractContextManager[GraphStore]:
        """Yield an empty graph, which atomically replaces this one if the block succeeds.

        Of two that are built at once, the later one continues and the earlier one fails. It also fails if `over` is
        given, and this graph is no longer at that version.
        """

    def fill(self, batches: Iterable[BulkLoadBatch]) -> None:
        """Only for a replacement that is still empty."""

    def begin_load(self, name: str) -> None:
        """Records a load as unfinished, until `finish_load`."""

    def finish_load(self, name: str) -> None: ...

    def list_unfinished_loads(self) -> list[str]: ...

    def has_finished_load(self) -> bool:
        """Whether any load has run to its end."""

    def commit(
        self,
        entry: Entry,
        receipts: dict[bytes, bytes],
        header: GraphHeader | None = None,
        precondition: Precondition = NO_PRECONDITION,
    ) -> bool:
        """Append and apply the entry. A `header` replaces the stored one in the same step.

        Return False if the head has moved, `precondition` does not hold, or another writer holds the lease.
        """

    def delete_log(self, last: Head) -> None:
        """Deletes the entries up to this one, which must have been applied, unless the graph has been replaced."""

    def erase_deleted_data(self) -> None:
        """Overwrite deleted data, and delete the update results that are not under a hashed key.

        It also deletes any unfinished replacement, which may hold a copy of what was removed.
        """

    def list_graph_names(self) -> list[str]:
        """Return the names of all the graphs in this file or Redis database."""

    def acquire_write_lease(self) -> AbstractContextManager[None]:
        """Block other writers briefly, so that one whose commits keep conflicting succeeds."""

    def require_durability(self) -> AbstractContextManager[None]:
        """Refuses a store that would lose the block's commits, and afterwards waits until they are safe."""

    def begin_repair(self) -> str | None:
        """Refuses writes until `finish_repair`, and restores from the log what a shard has lost.

        Returns what could not be restored, if anything.
        """

    def discard_ends(self, ends: Sequence[Pair], outgoing: bool) -> None:
        """Delete these half-edges, outside the log. For repairs."""

    def finish_repair(self) -> None:
        """Recompute the counters, and leave a gap in the log so that every server drops its cache."""

    def close(self) -> None: ...


def create_missing_graph_error(graph: str, location: str) -> GraphMissingError:
    return GraphMissingError(
        f'There is no graph named "{graph}" in {location}. Check `store` and `graph`, or run `sageserve load DATA`.'
    )


class SupersededError(PreconditionError):
    """A replacement was cancelled."""


def create_superseded_error() -> SupersededError:
    return SupersededError(
        "Another load of this graph, or an erasure, began after this load and cancelled it. It changed nothing."
    )
