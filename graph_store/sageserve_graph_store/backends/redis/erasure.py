"""Deleting the copies of removed data: in the log, in old receipts, and in other generations."""

from importlib.resources import files

from sageserve_graph_store.backends.redis.keyspace import Keyspace
from sageserve_graph_store.backends.redis.replacement import mark_swept, sweep_dead_generations
from sageserve_graph_store.change_log import HASHED_KEY, Head

_DELETE_LOG_SCRIPT = (files(__package__) / "delete_log.lua").read_bytes()


def delete_log(keyspace: Keyspace, last: Head) -> None:
    """Delete the entries up to and including `last`, unless the graph has been replaced."""
    keyspace.call("EVAL", _DELETE_LOG_SCRIPT, 2, keyspace.keys.meta, keyspace.keys.log, last.graph_uid, last.sequence)


def delete_unhashed_receipts(keyspace: Keyspace) -> None:
    """Delete the receipts that release 0.1.0 stored under plain request ids. They precede all hashed ones."""
    keys = keyspace.call("LRANGE", keyspace.keys.receipt_order, 0, -1)
    unhashed_indices = [index for index, key in enumerate(keys) if key and not key.startswith(HASHED_KEY)]
    if unhashed_indices:
        keyspace.call("HDEL", keyspace.keys.receipts, *keys[: unhashed_indices[-1] + 1])
        keyspace.call("LTRIM", keyspace.keys.receipt_order, unhashed_indices[-1] + 1, -1)


def delete_other_generations(keyspace: Keyspace) -> None:
    """Cancel any replacement in progress, and delete its keys and those that a killed one left."""
    was_building = keyspace.call("UNLINK", keyspace.keys.building)
    if was_building or not keyspace.read_meta("swept")[0]:  # a sweep scans every key of the server
        sweep_dead_generations(keyspace)
        mark_swept(keyspace)
