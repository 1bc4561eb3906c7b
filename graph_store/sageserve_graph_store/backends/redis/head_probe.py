"""Asking Redis for a graph's newest version, on a non-blocking socket of its own."""

import ssl

import hiredis
import redis

from sageserve_graph_store.backends.redis.shards import is_replica, pack_commands

_READ_BYTES = 2**16


class RedisHeadProbe:
    """A `HeadProbe`."""

    def __init__(self, pool: redis.ConnectionPool, meta_key: bytes) -> None:
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._connection.connect()
        self._socket = self._connection._sock  # the library has no public accessor
        self._socket.setblocking(False)
        self._request = pack_commands([("HGET", meta_key, "head"), ("HELLO",)])
        self._reader = hiredis.Reader()
        self._replies: list[object] = []

    def fileno(self) -> int:
        return int(self._socket.fileno())

    def send(self) -> None:
        self._socket.sendall(self._request)

    def receive(self) -> list[bytes]:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError, ssl.SSLWantReadError:
            return []
        if not data:
            raise ConnectionResetError
        self._reader.feed(data)
        heads = []
        while (reply := self._reader.gets()) is not False:
            self._replies.append(reply)
            if len(self._replies) == 2:
                (head, hello), self._replies = self._replies, []
                if not isinstance(head, bytes) or is_replica(hello):
                    raise ConnectionAbortedError
                heads.append(head)
        return heads

    def close(self) -> None:
        self._connection.disconnect()
