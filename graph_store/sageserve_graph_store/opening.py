"""Choosing a store by its URL."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sageserve.errors import GraphMissingError, InvalidInputError, quote
from sageserve_graph_store.change_log import Retention
from sageserve_graph_store.store import GraphStore

# A server must fail its calls and its health check quickly. A load or an export must outlast a fork or a slow fsync.
SERVER_TIMEOUT_SECONDS, _JOB_TIMEOUT_SECONDS = 5.0, 60.0
_MAX_NAMES_SHOWN = 20
# A mistyped URL must not become the name of an SQLite file, which would expose its password.
_MISTYPED_URL = re.compile(
    r"""
      \s*(rediss?|unix|valkey)(\+\w+)?(:|//).*  # a scheme, without the whole of its ://
    | [^/]*:.*@.*                               # a password before a host
    | [^/]*:\d+(/\d+)?                          # a host and a port
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class StoreSettings:
    url: str = field(repr=False)  # may hold a password
    graph: str = "default"
    timeout_seconds: float | None = None  # for Redis to make any progress; the default is shorter in a server
    wait_replicas: int | None = None  # None waits for one replica of each master that has any
    retention: Retention = Retention()  # noqa: RUF009
    allow_data_loss: bool = False

    @contextmanager
    def opened(self) -> Iterator[GraphStore]:
        """Close the store after the block. If the graph is missing, the error lists those that exist."""
        with closing(self.open()) as store:
            try:
                yield store
            except GraphMissingError as error:
                if names := store.list_graph_names():
                    raise GraphMissingError(f"{error} It holds: {', '.join(names[:_MAX_NAMES_SHOWN])}.") from None
                raise

    def open(self) -> GraphStore:
        # The name becomes part of keys and of table names, where SQLite ignores letter case.
        if not re.fullmatch(r"[a-z0-9_.-]{1,64}", self.graph):
            raise InvalidInputError(
                f"`graph` is {quote(self.graph)}; use up to 64 lower-case letters, digits and the marks . - _"
            )
        if "://" in self.url:
            from sageserve_graph_store.backends.redis.connection import connect
            from sageserve_graph_store.backends.redis.durability import Durability
            from sageserve_graph_store.backends.redis.keyspace import Keyspace
            from sageserve_graph_store.backends.redis.store import RedisStore

            shards = connect(self.url, self.timeout_seconds or _JOB_TIMEOUT_SECONDS)
            durability = Durability(shards, self.wait_replicas, self.allow_data_loss)
            return RedisStore(Keyspace(shards, self.graph), self.retention, durability)
        if _MISTYPED_URL.fullmatch(self.url):
            raise InvalidInputError(
                "`store` looks like an address, and is not a URL. Write it as redis://[:PASSWORD@]HOST:PORT, "
                "or start a file's path with ./"
            )
        if self.wait_replicas:
            raise InvalidInputError("`wait_replicas` needs a Redis store; an SQLite file has no replicas.")
        from sageserve_graph_store.backends.sqlite import SqliteStore

        return SqliteStore(Path(self.url), self.graph, self.retention)
