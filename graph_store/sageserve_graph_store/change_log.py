"""The change log: a chain of entries, each of which makes one version of the graph."""

import secrets
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from sageserve_graph_store import sampling_priority
from sageserve_graph_store.clock import MAX_DATE_SKEW, ClockState
from sageserve_graph_store.timestamps import NO_TIME, SECOND
from sageserve_kernels.arrays import Bytes, Flags, Floats, Hashes, Ints, compute_offsets
from sageserve_kernels.ids import Ids

# A stored result that lists many skipped items counts as one more request id for each so many bytes.
RECEIPT_BYTES = 256
HASHED_KEY = b"\xff"  # begins the key of a receipt, and no request id, since those are UTF-8
_RANDOM_DIGITS = 16
_DTYPE_NAMES: dict[np.dtype, str] = {
    np.dtype(code): name for code, name in {"u1": "U8", "<i8": "I64", "<f4": "F32", "?": "BOOL"}.items()
}


class Retention(NamedTuple):
    """How much a store remembers. A reader that falls further behind drops its cache."""

    log_entries: int = 50_000
    log_bytes: int = 32 * 2**20
    request_ids: int = 200_000


class Head(NamedTuple):
    """One version of the graph."""

    sequence: int
    # Random, because a store that is restored or reloaded uses its sequence numbers again. The time follows.
    token: str
    graph_uid: str
    node_count: int = 0
    weighted: bool = False  # whether any edge has ever had a weight other than 1
    clock: int = NO_TIME  # the newest stored time that was not in the future when it was written
    future_time: int = NO_TIME  # the earliest one that was, until the clock reaches it
    # Whether a release before format 4 stored it, with `future_time` in place of the clock.
    is_legacy: bool = False

    @classmethod
    def create_first(cls, graph_uid: str) -> Head:
        return cls(0, secrets.token_hex(8), graph_uid)

    def create_next(self, node_count: int, weighted: bool = False) -> Head:
        token = f"{secrets.token_hex(_RANDOM_DIGITS // 2)}{int(time.time()):x}"
        weighted = self.weighted or weighted
        return Head(self.sequence + 1, token, self.graph_uid, node_count, weighted, self.clock, self.future_time)

    @property
    def clock_state(self) -> ClockState:
        return ClockState(self.clock, self.future_time)

    @property
    def version(self) -> str:
        return f"{self.sequence}-{self.token}"

    @property
    def made_at(self) -> int:
        """In Unix time, or 0 for a version that the first release made."""
        return int(self.token[_RANDOM_DIGITS:] or "0", 16)

    def encode(self) -> bytes:
        """Return exactly the bytes that it was decoded from, since a commit compares them."""
        text = f"{self.sequence} {self.token} {self.graph_uid} {self.node_count} {self.weighted:d}"
        if self.is_legacy:
            text += f" {self.future_time}"
        elif self.future_time != NO_TIME:
            text += f" {self.clock if self.clock != NO_TIME else '-'} {self.future_time:x}"
        elif self.clock != NO_TIME:
            text += f" {self.clock} -" if self._is_clock_in_future() else f" {self.clock}"
        return text.encode()

    @classmethod
    def decode(cls, text: bytes) -> Head:
        sequence, token, graph_uid, node_count, weighted, *times = text.decode().split()
        state = [NO_TIME if time == "-" else int(time, base) for time, base in zip(times, (10, 16))] if times else ()
        head = cls(int(sequence), token, graph_uid, int(node_count), weighted == "1", *state)
        if len(times) == 1 and head._is_clock_in_future():
            return head._replace(clock=head.made_at * SECOND, future_time=head.clock, is_legacy=True)
        return head

    def _is_clock_in_future(self) -> bool:
        """Never true of a counter, since the largest is a time in 2001."""
        made_at = self.made_at
        return made_at > 0 and self.clock > (made_at + 1) * SECOND + MAX_DATE_SKEW


class HalfEdges(NamedTuple):
    """Each owner samples from its neighbour. Both are indices into a change's ids."""

    owners: Ints
    neighbors: Ints
    scores: Ints


@dataclass(frozen=True, eq=False)
class Change:
    """Removals, then node upserts, then edge upserts. Each sets a final value, so a replay is harmless."""

    ids: list[bytes]  # the arrays below hold indices into this
    removed_nodes: Ints
    removed_edges: Ints  # rows of (source, target)
    nodes: Ints
    created: Flags  # which of `nodes` start with no edges
    features: Floats
    edges: Ints
    weights: Floats
    # Only the record codec sets these, and its edges join tagged ids.
    records: Bytes = field(default_factory=lambda: _EMPTY["records"])
    record_lengths: Ints = field(default_factory=lambda: _EMPTY["record_lengths"])
    times: Ints = field(default_factory=lambda: _EMPTY["times"])
    scores: Ints = field(default_factory=lambda: _EMPTY["scores"])  # of each edge's two half-edges, the target's first
    # By `directed`. A writer needs them for the store, and again for its cache.
    _added_half_edges: dict[bool, HalfEdges] = field(default_factory=dict, init=False, repr=False)

    @property
    def has_upserts(self) -> bool:
        return bool(len(self.nodes) or len(self.edges))

    def list_rows(self) -> list[bytes]:
        """Return the stored bytes for each of `nodes`."""
        if not len(self.record_lengths):
            return list(map(bytes, self.features))
        offsets = compute_offsets(self.record_lengths)
        return Ids(self.records.tobytes(), offsets[:-1], offsets[1:]).tolist()

    @cached_property
    def packed_ids(self) -> Ids:
        return Ids.from_list(self.ids)

    @cached_property
    def hashes(self) -> Hashes:
        return self.packed_ids.compute_hashes()

    def list_added_half_edges(self, directed: bool) -> HalfEdges:
        if len(self.scores):
            return HalfEdges(self.edges[:, ::-1].ravel(), self.edges.ravel(), self.scores)
        if directed not in self._added_half_edges:
            self._added_half_edges[directed] = self._list_half_edges(self.edges, self.weights, directed)
        return self._added_half_edges[directed]

    def list_removed_half_edges(self, directed: bool) -> HalfEdges:
        """Their scores are those of weight 1."""
        return self._list_half_edges(self.removed_edges, np.ones(len(self.removed_edges), np.float32), directed)

    def _list_half_edges(self, edges: Ints, weights: Floats, directed: bool) -> HalfEdges:
        if directed:
            owners, neighbors = edges[:, 1].copy(), edges[:, 0].copy()
        else:
            owners = edges[:, ::-1].ravel()
            neighbors = edges.ravel()
            weights = weights.repeat(2)
        return HalfEdges(
            owners, neighbors, sampling_priority.compute_scores(self.hashes[owners], self.hashes[neighbors], weights)
        )

    def encode(self) -> bytes:
        """The keys are part of the stored format, so they are independent of the attributes' names."""
        ids = self.packed_ids
        arrays: dict[str, np.ndarray] = {
            "ids": ids.buffer,
            "id_lengths": ids.ends - ids.starts,
            "removed_nodes": self.removed_nodes,
            "removed_edges": self.removed_edges,
            "nodes": self.nodes,
            "created": self.created,
            "features": self.features,
            "edges": self.edges,
            "weights": self.weights,
            "records": self.records,
            "record_lengths": self.record_lengths,
            "times": self.times,
            "scores": self.scores,
        }
        return _serialize_arrays({name: array for name, array in arrays.items() if array.size})

    @classmethod
    def decode(cls, data: bytes) -> Change:
        arrays = _EMPTY | safetensors.numpy.load(data)
        offsets = compute_offsets(arrays["id_lengths"])
        return cls(
            ids=Ids(arrays["ids"].tobytes(), offsets[:-1], offsets[1:]).tolist(),
            removed_nodes=arrays["removed_nodes"],
            removed_edges=arrays["removed_edges"],
            nodes=arrays["nodes"],
            created=arrays["created"],
            features=arrays["features"],
            edges=arrays["edges"],
            weights=arrays["weights"],
            records=arrays["records"],
            record_lengths=arrays["record_lengths"],
            times=arrays["times"],
            scores=arrays["scores"],
        )


def _serialize_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    """Return a safetensors blob. For a small entry, `safetensors.numpy.save` takes several times as long."""
    descriptors = []
    end = 0
    for name, array in arrays.items():
        start, end = end, end + array.nbytes
        dtype, shape = _DTYPE_NAMES[array.dtype], list(array.shape)
        descriptors.append(f'"{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{start},{end}]}}')
    header = f"{{{','.join(descriptors)}}}".encode()
    return b"".join([len(header).to_bytes(8, "little"), header, *[array.tobytes() for array in arrays.values()]])


# Empty arrays are left out of an entry, which is most of them in a small update.
_EMPTY: dict[str, np.ndarray] = {
    "ids": np.empty(0, np.uint8),
    "id_lengths": np.empty(0, np.int64),
    "removed_nodes": np.empty(0, np.int64),
    "removed_edges": np.empty((0, 2), np.int64),
    "nodes": np.empty(0, np.int64),
    "created": np.empty(0, np.bool_),
    "features": np.empty((0, 0), np.float32),
    "edges": np.empty((0, 2), np.int64),
    "weights": np.empty(0, np.float32),
    "records": np.empty(0, np.uint8),
    "record_lengths": np.empty(0, np.int64),
    "times": np.empty(0, np.int64),
    "scores": np.empty(0, np.int64),
}
NO_CHANGE = Change.decode(safetensors.numpy.save({}))


class Entry(NamedTuple):
    previous: Head
    head: Head
    change: Change

    @classmethod
    def decode(cls, previous: bytes, head: bytes, change: bytes) -> Entry:
        return cls(Head.decode(previous), Head.decode(head), Change.decode(change))
