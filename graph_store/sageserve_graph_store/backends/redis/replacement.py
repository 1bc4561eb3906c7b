"""Replacing a graph atomically: a new generation of keys is built beside the live one, and then switched in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files

from redis.crc import key_slot

from sageserve.errors import SageServeError
from sageserve_graph_store.backends.redis.keyspace import Keyspace, allow_oom
from sageserve_graph_store.backends.redis.layout import GraphKeys, parse_tag_and_generation
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import create_superseded_error

_SWITCH_SCRIPT = (files(__package__) / "switch.lua").read_bytes()
_MARK_SWEPT_SCRIPT = """#!lua flags=allow-oom
if redis.call('HEXISTS', KEYS[1], 'head') == 1 and redis.call('EXISTS', KEYS[2]) == 0 then
  redis.call('HSET', KEYS[1], 'swept', 1)
end"""


@contextmanager
def stage_generation(
    keyspace: Keyspace, generation: str, expected_head: Head | None, wait_for_replicas: Callable[[], None]
) -> Iterator[None]:
    """Switch to `generation` when the block succeeds, and delete the generation that is no longer live.

    Raise `SupersededError` if a later replacement or an erasure began, or the head is no longer `expected_head`.
    """
    keys = keyspace.keys
    is_switched = False
    keyspace.call(*allow_oom("SET", keys.building, generation))
    try:
        keyspace.call("HDEL", keys.meta, "swept")
        sweep_dead_generations(keyspace)  # frees the memory of a killed or superseded load
        yield
        with keyspace.shards.pin_master():
            is_switched = _switch_generation(keyspace, generation, expected_head)
            if not is_switched:
                raise create_superseded_error()
            wait_for_replicas()
    except SageServeError:
        if not is_switched and keyspace.call("GET", keys.building) != generation.encode():
            raise create_superseded_error() from None
        raise
    finally:
        with suppress(SageServeError):  # the next replacement sweeps too
            keyspace.delete_if_equal(keys.building, generation)
            if not (is_switched and expected_head and not expected_head.sequence):  # an empty graph leaves no keys
                sweep_dead_generations(keyspace)
            mark_swept(keyspace)


def sweep_dead_generations(keyspace: Keyspace) -> None:
    """Delete the keys of every generation except the live one and the one being built."""
    for slot in keyspace.shards.select_slot_per_shard():
        for page in keyspace.scan_keys(slot, f"sageserve:{keyspace.graph}:{{*}}:*".encode()):
            # Read after the scan, so that a generation that began meanwhile is not treated as dead.
            live_generations = _read_live_generations(keyspace)
            dead_keys_by_tag: dict[str, list[bytes]] = {}
            for key in page:
                tag, generation = parse_tag_and_generation(key)
                if generation not in live_generations and key not in keyspace.keys:
                    dead_keys_by_tag.setdefault(tag, []).append(key)
            if dead_keys_by_tag:
                keyspace.shards.run([(key_slot(keys[0]), ("UNLINK", *keys)) for keys in dead_keys_by_tag.values()])


def mark_swept(keyspace: Keyspace) -> None:
    """Record that no other generation has keys. A replacement clears the mark before it writes any."""
    keyspace.call("EVAL", _MARK_SWEPT_SCRIPT, 2, keyspace.keys.meta, keyspace.keys.building)


def _switch_generation(keyspace: Keyspace, generation: str, expected_head: Head | None) -> bool:
    live, staged = keyspace.keys, GraphKeys.from_graph_name(keyspace.graph, generation)
    keys = live.building, staged.meta, staged.log, live.meta, live.log, live.receipts, live.receipt_order
    encoded_head = expected_head.encode() if expected_head else ""
    return bool(keyspace.call("EVAL", _SWITCH_SCRIPT, len(keys), *keys, generation, encoded_head) == b"switched")


def _read_live_generations(keyspace: Keyspace) -> set[str]:
    # In this order, because a switch moves a generation from `building` to the header.
    building = keyspace.call("GET", keyspace.keys.building)
    (header,) = keyspace.read_meta("header")
    generations = {building.decode()} if building else set()
    if header:
        generations.add(GraphHeader.decode(header).generation)
    return generations
