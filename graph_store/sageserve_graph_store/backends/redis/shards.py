"""Sends pipelines to the servers that hold a graph, and translates their errors."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import hiredis
import redis
from redis import exceptions
from redis.cluster import ClusterNode, RedisCluster

from sageserve.errors import PreconditionError, SageServeError, StoreFullError, UnavailableError
from sageserve_graph_store.backends.redis.scripts import convert_to_eval

Command = tuple[Any, ...]
RoutedCommand = tuple[int, Command]  # with the Cluster slot of its keys
SLOTS_ON_EVERY_SHARD = range(0, 16384, 16)
REQUIRED_ACL = "~sageserve:* +@read +@write +@scripting -@dangerous +info +select +wait +command +asking +cluster|slots"
_BYTES_PER_SEND = 2**18
_SENTINEL_POLL_SECONDS = 0.2
_SENTINEL_BACKOFF_SECONDS = 30  # after a failed poll, so that a Sentinel outage does not slow every call


class _PinnedConnections(threading.local):
    connections: dict[redis.ConnectionPool, Any] | None = None


class Shards:
    """One Redis at one address. No command is resent after a connection error."""

    partitions_for_new_graphs: ClassVar[int] = 1
    allows_cross_slot_scripts = True

    def __init__(self, client: Any, location: str) -> None:
        self.location = location
        self._client = client
        self._pinned = _PinnedConnections()

    def run(self, commands: Sequence[RoutedCommand]) -> list[Any]:
        return self._run_checked(commands, check_role=False)

    def run_on_master(self, commands: Sequence[RoutedCommand]) -> list[Any]:
        """Like `run`, but fail on a replica, which would answer reads regardless of its lag."""
        return self._run_checked(commands, check_role=True)

    def call(self, slot: int, *command: Any) -> Any:
        return self.run([(slot, command)])[0]

    def is_allowed(self, slot: int, *command: Any) -> bool:
        """Run a command that has no effect. Return False if the server lacks it, or its ACL refuses it."""
        try:
            self.call(slot, *command)
        except SageServeError as error:
            if type(error.__cause__) not in (exceptions.ResponseError, exceptions.NoPermissionError):
                raise
            self.call(slot, "INFO", "server")  # raises if it refuses every command, as while a script blocks it
            return False
        return True

    def select_slot_per_shard(self, slots: Sequence[int] = SLOTS_ON_EVERY_SHARD) -> list[int]:
        """Return one of `slots` for each shard that holds any of them."""
        return [slots[0]]

    @contextmanager
    def pin_master(self) -> Iterator[None]:
        """Reuse this thread's connections within the block, since a new connection could reach another master."""
        if self._pinned.connections is not None:
            yield
            return
        self._follow_failover()
        connections = self._pinned.connections = {}
        try:
            yield
        finally:
            self._pinned.connections = None
            for pool, connection in connections.items():
                pool.release(connection)

    def get_pool(self, slot: int) -> redis.ConnectionPool:
        return self._client.connection_pool  # type: ignore[no-any-return]

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _follow_failover(self) -> None:
        """With a single address, a failover is detected only from the replies."""

    def _run_checked(self, commands: Sequence[RoutedCommand], check_role: bool) -> list[Any]:
        pool = self._client.connection_pool
        pipeline = [command for _, command in commands]
        if check_role:
            pipeline.append(("HELLO",))  # gives the role, and needs no permission
        with translate_errors(self.location), self.pin_master():
            (replies,) = self._send_pipelines({pool: pipeline})
            hello = replies.pop() if check_role else None
            try:
                if is_replica(hello):
                    raise exceptions.ReadOnlyError
                return _raise_first_error(replies)
            except exceptions.ReadOnlyError:
                # The address may by now lead to the new master, which only a new connection reaches.
                self._get_connection(pool).disconnect()
                pool.disconnect(inuse_connections=False)
                raise

    def _get_connection(self, pool: redis.ConnectionPool) -> Any:
        pinned = self._pinned.connections
        assert pinned is not None
        if pool not in pinned:
            pinned[pool] = pool.get_connection()
        return pinned[pool]

    def _send_pipelines(self, pipelines: dict[redis.ConnectionPool, list[Command]]) -> list[list[Any]]:
        """Send all pipelines before reading a reply, so that shards work in parallel. Return errors as replies."""
        connections = [self._get_connection(pool) for pool in pipelines]
        try:
            for connection, commands in zip(connections, pipelines.values()):
                connection.send_packed_command(_split_for_sending(pack_commands(commands)), check_health=False)
            replies = [
                _read_replies(connection, len(sent)) for connection, sent in zip(connections, pipelines.values())
            ]
        except BaseException:
            for connection in connections:
                connection.disconnect()  # its unread replies must not reach the next user
            raise
        for (pool, commands), received in zip(pipelines.items(), replies):
            if exceptions.NoScriptError in map(type, received):
                self._resend_uncached_scripts(pool, commands, received)
        return replies

    def _resend_uncached_scripts(self, pool: redis.ConnectionPool, commands: list[Command], replies: list[Any]) -> None:
        """Replace each NOSCRIPT reply, which means that the script did not run, by that of the whole script."""
        indices = [index for index, reply in enumerate(replies) if type(reply) is exceptions.NoScriptError]
        (resent,) = self._send_pipelines({pool: [convert_to_eval(commands[index]) for index in indices]})
        for index, reply in zip(indices, resent):
            replies[index] = reply


class SentinelShards(Shards):
    _next_poll_at = 0.0

    def _follow_failover(self) -> None:
        """Poll Sentinel, because a demoted master keeps answering for some seconds."""
        if (now := time.monotonic()) < self._next_poll_at:
            return
        self._next_poll_at = now + _SENTINEL_BACKOFF_SECONDS
        with suppress(exceptions.RedisError):
            self._client.connection_pool.get_master_address()  # the pool drops its connections to any other
            self._next_poll_at = now + _SENTINEL_POLL_SECONDS


class ClusterShards(Shards):
    partitions_for_new_graphs = 64
    allows_cross_slot_scripts = False

    def __init__(self, client: RedisCluster, location: str, timeout_seconds: float) -> None:
        super().__init__(client, location)
        self._timeout_seconds = timeout_seconds
        self._pools: dict[int, redis.ConnectionPool] = {}
        self._slotless_nodes: dict[tuple[str, int], ClusterNode] = {}

    def run(self, commands: Sequence[RoutedCommand]) -> list[Any]:
        with translate_errors(self.location), self.pin_master():
            try:
                return self._run_with_redirections(commands)
            except exceptions.ConnectionError, exceptions.TimeoutError, exceptions.RedisClusterException:
                self._refresh_topology()  # so that the next call finds a promoted replica
                raise

    def run_on_master(self, commands: Sequence[RoutedCommand]) -> list[Any]:
        return self.run(commands)  # a Cluster's replicas redirect

    def select_slot_per_shard(self, slots: Sequence[int] = SLOTS_ON_EVERY_SHARD) -> list[int]:
        with translate_errors(self.location):
            return list({self._pools.get(slot) or self._resolve_pool(slot): slot for slot in slots}.values())

    def get_pool(self, slot: int) -> redis.ConnectionPool:
        return self._resolve_pool(slot)

    def close(self) -> None:
        self._client.disconnect_connection_pools()
        for node in self._slotless_nodes.values():
            self._client.get_redis_connection(node).connection_pool.disconnect()

    def _run_with_redirections(self, commands: Sequence[RoutedCommand]) -> list[Any]:
        indices_by_pool: dict[redis.ConnectionPool, list[int]] = {}
        for position, (slot, _) in enumerate(commands):
            indices_by_pool.setdefault(self._pools.get(slot) or self._resolve_pool(slot), []).append(position)
        replies: list[Any] = [None] * len(commands)
        pipelines = {pool: [commands[position][1] for position in sent] for pool, sent in indices_by_pool.items()}
        for sent, received in zip(indices_by_pool.values(), self._send_pipelines(pipelines)):
            for position, reply in zip(sent, received):
                replies[position] = reply
        redirected = [index for index, reply in enumerate(replies) if isinstance(reply, _REDIRECTIONS)]
        if any(isinstance(replies[index], exceptions.MovedError) for index in redirected):
            self._refresh_topology()
        deadline = time.monotonic() + self._timeout_seconds
        for index in redirected:
            replies[index] = self._follow_redirection(*commands[index], replies[index], deadline)
        return _raise_first_error(replies)

    def _follow_redirection(self, slot: int, command: Command, reply: Any, deadline: float) -> Any:
        """Resend a command that was redirected, and so not executed, because its slot is migrating."""
        if command[0] == "MGET" and len(command) > 2:  # its keys may be split between the two shards
            return [values[0] for values in self._run_with_redirections([(slot, ("MGET", key)) for key in command[1:]])]
        command = convert_to_eval(command)  # ASKING would not cover a second attempt
        while isinstance(reply, _REDIRECTIONS) and time.monotonic() < deadline:
            target = self._find_node(reply.host, reply.port) if isinstance(reply, exceptions.AskError) else None
            if target is None:
                time.sleep(0.005)
                self._refresh_topology()
            pool = self._client.get_redis_connection(target).connection_pool if target else self._resolve_pool(slot)
            pipeline = [("ASKING",), command] if type(reply) is exceptions.AskError else [command]
            reply = self._send_pipelines({pool: pipeline})[0][-1]
        return reply

    def _find_node(self, host: str, port: int) -> Any:
        """CLUSTER SLOTS omits a shard that is importing its first slot, so the client library does not know it."""
        known = self._client.get_node(host, port)
        return known or self._slotless_nodes.setdefault((host, port), ClusterNode(host, port))

    def _resolve_pool(self, slot: int) -> redis.ConnectionPool:
        node = self._client.nodes_manager.get_node_from_slot(slot)
        self._pools[slot] = pool = self._client.get_redis_connection(node).connection_pool
        return pool  # type: ignore[no-any-return]

    def _refresh_topology(self) -> None:
        with suppress(exceptions.RedisError, exceptions.RedisClusterException):
            self._client.nodes_manager.initialize()
        self._pools = {}


_REDIRECTIONS = (exceptions.AskError, exceptions.TryAgainError)  # MovedError is an AskError
_TRANSIENT_ERRORS = (exceptions.ReadOnlyError, exceptions.ClusterDownError, *_REDIRECTIONS)


@contextmanager
def translate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.RedisError, exceptions.RedisClusterException) as error:
        cause: BaseException | None = error
        while isinstance(cause, exceptions.RedisClusterException):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, exceptions.AuthenticationError):
            raise PreconditionError(f"Redis at {location} refused the user or password in `store`.") from error
        if isinstance(cause, exceptions.NoPermissionError):
            raise PreconditionError(
                f"Redis at {location} took the password, and its ACL refused a command: {str(cause)[:120]}. "
                f"The user in `store` needs these rules: {REQUIRED_ACL}"
            ) from error
        if isinstance(error, exceptions.ReadOnlyError):
            raise UnavailableError(f"Redis at {location} has become a replica. Try again.") from error
        if isinstance(error, exceptions.OutOfMemoryError):
            raise StoreFullError(
                "Redis is out of memory, so the update was refused whole. Raise its maxmemory, or remove some data."
            ) from error
        if isinstance(error, exceptions.ResponseError) and not isinstance(error, _TRANSIENT_ERRORS):
            # Only the first words, because Redis goes on to quote the command's arguments.
            raise UnavailableError(
                f"Redis at {location} refused a command: {str(error).split(',')[0][:120]}"
            ) from error
        # Sentinel's own message spells out its connections, settings included.
        detail = type(error).__name__ if isinstance(error, redis.sentinel.MasterNotFoundError) else str(error)[:200]
        raise UnavailableError(
            f"Redis at {location} is not answering ({detail.rstrip('.')}). Check that it is running, and `store`."
        ) from error


def pack_commands(commands: Sequence[Command]) -> bytes:
    return b"".join(map(hiredis.pack_command, commands))


def _split_for_sending(packed: bytes) -> list[memoryview]:
    """A socket's timeout covers a whole `sendall`, so a long one would fail even while Redis makes progress."""
    view = memoryview(packed)
    return [view[start : start + _BYTES_PER_SEND] for start in range(0, len(packed), _BYTES_PER_SEND)]


def is_replica(hello: object) -> bool:
    """`hello` is the reply to HELLO."""
    return isinstance(hello, list) and hello[hello.index(b"role") + 1] != b"master"


def _read_replies(connection: Any, count: int) -> list[Any]:
    """Parse `count` replies as the elements of one array, since the library takes microseconds for each reply."""
    connection._parser._reader.feed(b"*%d\r\n" % count)  # the library has no public accessor
    return connection.read_response()  # type: ignore[no-any-return]


def _raise_first_error(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
