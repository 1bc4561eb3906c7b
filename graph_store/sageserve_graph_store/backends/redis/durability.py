"""Checks that Redis will keep an acknowledged write through a restart and a failover."""

import math
import time
from typing import NamedTuple

from sageserve.errors import PreconditionError, SageServeError, UnavailableError
from sageserve_graph_store.backends.redis.keyspace import allow_oom
from sageserve_graph_store.backends.redis.shards import RoutedCommand, Shards

_MASTER_CACHE_SECONDS = 0.5
_REPLICA_WAIT_MILLISECONDS = 1000
# A master whose replica has just disconnected may be in a failover that it has not detected yet.
_REPLICA_GRACE_SECONDS = 15


class _Master(NamedTuple):
    slot: int
    key: bytes  # one of the graph's hashes on this master
    required_replicas: int
    has_append_only_file: bool
    refuses_wait: bool


class Durability:
    """In all methods, `hash_key_by_slot` maps each slot that the graph uses to one of its hashes."""

    def __init__(self, shards: Shards, wait_replicas: int | None, allow_data_loss: bool) -> None:
        self._shards = shards
        self._wait_replicas = wait_replicas
        self._allow_data_loss = allow_data_loss
        self._replica_seen_at: dict[str, float] = {}  # by the master's run id
        self._masters: list[_Master] = []
        self._inspected_keys: dict[int, bytes] = {}
        self._inspected_at = -math.inf

    def inspect_masters(self, hash_key_by_slot: dict[int, bytes]) -> list[_Master]:
        now = time.monotonic()
        if now > self._inspected_at + _MASTER_CACHE_SECONDS or hash_key_by_slot != self._inspected_keys:
            slots = self._shards.select_slot_per_shard(list(hash_key_by_slot))
            self._masters = [self._inspect_master(slot, hash_key_by_slot[slot]) for slot in slots]
            self._inspected_keys = hash_key_by_slot
            self._inspected_at = now
        return self._masters

    def require(self, hash_key_by_slot: dict[int, bytes]) -> None:
        """Raise, before anything is written, if a write could be lost or could not be confirmed."""
        masters = self.inspect_masters(hash_key_by_slot)
        if not (self._allow_data_loss or all(master.has_append_only_file for master in masters)):
            problem = (
                "has no append-only file, so a restart would lose updates and empty its replicas too. Run "
                "`CONFIG SET appendonly yes` and put the same in its configuration file. On a managed service, turn on "
                "AOF persistence, or set `allow_data_loss` if the service makes writes durable in another way."
            )
        elif any(master.refuses_wait for master in masters):
            problem = (
                "refuses WAIT, which confirms that a replica has an update. Nothing was written. Add +wait to the "
                "user's ACL, or set `wait_replicas` to 0 if the service does not support the command."
            )
        else:
            return
        self._inspected_at = -math.inf
        raise PreconditionError(f"Redis at {self._shards.location} {problem}")

    def wait_for_replicas(self, hash_key_by_slot: dict[int, bytes]) -> None:
        # A master that refuses WAIT has gained its first replica since `require`, which will reject the next write.
        masters = [
            master
            for master in self.inspect_masters(hash_key_by_slot)
            if master.required_replicas and not master.refuses_wait
        ]
        commands: list[RoutedCommand] = []
        for master in masters:
            # WAIT covers only writes up to its connection's last one, so issue a write first.
            commands.append((master.slot, allow_oom("HINCRBY", master.key, "confirmations", 1)))
            commands.append((master.slot, ("WAIT", master.required_replicas, _REPLICA_WAIT_MILLISECONDS)))
        remedy = "It is applied, but a failover could lose it; send it again with the same request_id."
        try:
            replies = self._shards.run(commands) if commands else []
        except SageServeError as error:
            raise UnavailableError(f"No replica confirmed the update. {remedy} {error}") from error
        for master, confirmed_count in zip(masters, replies[1::2]):
            if confirmed_count < master.required_replicas:
                raise UnavailableError(
                    f"The update reached {confirmed_count} of the {master.required_replicas} replicas that "
                    f"`wait_replicas` asks for. {remedy}"
                )

    def _inspect_master(self, slot: int, key: bytes) -> _Master:
        info = read_server_info(self._shards, slot)
        if info.get("loading") == "1":  # it reports no append-only file until it has read that file
            raise UnavailableError(f"Redis at {self._shards.location} is loading its data after a restart. Try again.")
        now = time.monotonic()
        run_id = info.get("run_id", "")
        if any(name.startswith("slave") and "state=online" in value for name, value in info.items()):
            self._replica_seen_at[run_id] = now
        replicated = now < self._replica_seen_at.get(run_id, -math.inf) + _REPLICA_GRACE_SECONDS
        required_replicas = int(replicated) if self._wait_replicas is None else self._wait_replicas
        refuses_wait = required_replicas > 0 and not self._shards.is_allowed(slot, "WAIT", 0, 1)
        return _Master(slot, key, required_replicas, info.get("aof_enabled") == "1", refuses_wait)


def read_server_info(shards: Shards, slot: int) -> dict[str, str]:
    lines = shards.call(slot, "INFO").decode().splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)
