"""Fields of the meta hash that record which loads are unfinished, and whether any has finished."""

from sageserve_graph_store.backends.redis.keyspace import Keyspace

_UNFINISHED_PREFIX = "load:"  # followed by the load's name


def mark_started(keyspace: Keyspace, name: str) -> None:
    keyspace.set_meta(_UNFINISHED_PREFIX + name, 1)


def mark_finished(keyspace: Keyspace, name: str) -> None:
    keyspace.set_meta("loaded", 1)
    keyspace.call("HDEL", keyspace.keys.meta, _UNFINISHED_PREFIX + name)


def list_unfinished(keyspace: Keyspace) -> list[str]:
    fields = sorted(field.decode() for field in keyspace.call("HKEYS", keyspace.keys.meta))
    return [field.removeprefix(_UNFINISHED_PREFIX) for field in fields if field.startswith(_UNFINISHED_PREFIX)]


def has_any_finished(keyspace: Keyspace) -> bool:
    return bool(keyspace.read_meta("loaded")[0])
