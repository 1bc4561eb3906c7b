"""The names of a graph's keys. docs/storage.md describes what they hold."""

import re
import secrets
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from sageserve_kernels.arrays import Hashes, Ints
from sageserve_kernels.ids import Ids

_KEY_PREFIX = re.compile(rb"sageserve:[^:]+:\{(?P<tag>[^}]*)\}:(?:(?P<generation>g[0-9a-f]{6}):)?")


class GraphKeys(NamedTuple):
    slot: int
    meta: bytes
    log: bytes
    receipts: bytes
    receipt_order: bytes
    write_lease: bytes
    building: bytes  # holds the generation of the replacement in progress

    @classmethod
    def from_graph_name(cls, graph: str, staged_generation: str = "") -> GraphKeys:
        """`staged_generation` names a replacement that has not been switched in yet."""
        prefix = _build_prefix(graph, "meta", staged_generation)
        suffixes = b"meta", b"log", b"receipts", b"receipt_order", b"turn", b"building"
        return cls(key_slot(prefix), *(prefix + suffix for suffix in suffixes))


class Partition(NamedTuple):
    """The keys of one partition of the nodes. The hash tag comes first, so braces in an id have no effect."""

    slot: int
    state: bytes
    ids: bytes
    # Prefixes, to which a node id is appended.
    features: bytes
    incoming: bytes
    outgoing: bytes


class Layout:
    def __init__(self, graph: str, partition_count: int, generation: str = "") -> None:
        prefixes = [_build_prefix(graph, tag, generation) for tag in _compute_hash_tags(partition_count)]
        suffixes = b"state", b"ids", b"f:", b"in:", b"out:"
        self.partitions = [
            Partition(key_slot(prefix), *(prefix + suffix for suffix in suffixes)) for prefix in prefixes
        ]

    def compute_partition_indices(self, hashes: Hashes) -> Ints:
        """Return the partition index for each id hash."""
        return (hashes % np.uint64(len(self.partitions))).astype(np.int64)

    def get_partitions(self, ids: Sequence[bytes]) -> list[Partition]:
        if len(self.partitions) == 1 or not ids:
            return self.partitions * len(ids)
        return [
            self.partitions[index]
            for index in self.compute_partition_indices(Ids.from_list(list(ids)).compute_hashes()).tolist()
        ]

    def group_by_partition(self, ids: Sequence[bytes]) -> dict[Partition, Sequence[int]]:
        """Return the indices into `ids` of each partition's nodes."""
        if len(self.partitions) == 1:
            return {self.partitions[0]: range(len(ids))} if ids else {}
        groups: dict[Partition, list[int]] = {}
        for id_index, partition in enumerate(self.get_partitions(ids)):
            groups.setdefault(partition, []).append(id_index)
        return dict(groups)


def create_generation() -> str:
    return f"g{secrets.token_hex(3)}"


def parse_tag_and_generation(key: bytes) -> tuple[str, str]:
    parts = _KEY_PREFIX.match(key)
    assert parts
    return parts["tag"].decode(), (parts["generation"] or b"").decode()


def _build_prefix(graph: str, tag: int | str, generation: str) -> bytes:
    suffix = f"{generation}:" if generation else ""
    return f"sageserve:{graph}:{{{tag}}}:{suffix}".encode()


@cache
def _compute_hash_tags(partition_count: int) -> list[int]:
    """Return the first integer that hashes into each of `partition_count` equal slot ranges, to balance shards."""
    tags: dict[int, int] = {}
    for tag in count():
        tags.setdefault(key_slot(b"%d" % tag) * partition_count // REDIS_CLUSTER_HASH_SLOTS, tag)
        if len(tags) == partition_count:
            break
    return [tags[index] for index in range(partition_count)]
