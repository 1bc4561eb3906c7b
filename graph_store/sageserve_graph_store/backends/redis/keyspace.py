"""Commands on one graph's keys: its meta hash, and scans of its partitions."""

from collections.abc import Iterator
from typing import Any

from sageserve_graph_store.backends.redis.layout import GraphKeys, Partition
from sageserve_graph_store.backends.redis.shards import Command, Shards
from sageserve_graph_store.store import SCAN_PAGE

_ALLOW_OOM_SCRIPT = "#!lua flags=allow-oom\nreturn redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"
_DELETE_IF_EQUAL_SCRIPT = """#!lua flags=allow-oom
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"""
_KEYS_PER_SCAN = 2000
_PAGES_PER_SCAN = 16


def allow_oom(command: str, key: bytes, *values: object) -> Command:
    """Wrap a small write so that it runs when Redis is out of memory, as removals and repairs must."""
    return "EVAL", _ALLOW_OOM_SCRIPT, 1, key, command, *values


class Keyspace:
    def __init__(self, shards: Shards, graph: str, staged_generation: str = "") -> None:
        self.shards = shards
        self.graph = graph
        self.keys = GraphKeys.from_graph_name(graph, staged_generation)

    def call(self, *command: Any) -> Any:
        """Run a command on the shard that holds the meta hash and the log."""
        return self.shards.call(self.keys.slot, *command)

    def read_meta(self, *fields: str) -> list[Any]:
        return list(self.call("HMGET", self.keys.meta, *fields))

    def set_meta(self, *fields_and_values: object) -> None:
        self.call(*allow_oom("HSET", self.keys.meta, *fields_and_values))

    def delete_if_equal(self, key: bytes, value: str) -> None:
        self.call("EVAL", _DELETE_IF_EQUAL_SCRIPT, 1, key, value)

    def scan_node_ids(self, partition: Partition) -> Iterator[list[bytes]]:
        # Several pages per round trip, since on a busy server each round trip waits behind other reads.
        for ids in self._iter_cursor_pages(
            partition.slot, ("SSCAN", partition.ids), ("COUNT", _PAGES_PER_SCAN * SCAN_PAGE)
        ):
            yield from (ids[start : start + SCAN_PAGE] for start in range(0, len(ids), SCAN_PAGE))

    def scan_keys(self, slot: int, pattern: bytes) -> Iterator[list[bytes]]:
        """Yield pages of the keys that match `pattern`, on the shard that holds `slot`."""
        return self._iter_cursor_pages(slot, ("SCAN",), ("MATCH", pattern, "COUNT", _KEYS_PER_SCAN))

    def list_graph_names(self) -> list[str]:
        """Scan one shard only, since the meta hashes of all graphs share a slot."""
        pages = self.scan_keys(self.keys.slot, GraphKeys.from_graph_name("*").meta)
        return sorted(
            {key.split(b":")[1].decode() for page in pages for key in page if self.call("HEXISTS", key, "head")}
        )

    def _iter_cursor_pages(self, slot: int, command: Command, options: Command) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, page = self.shards.call(slot, *command, cursor or 0, *options)
            if page:
                yield page
