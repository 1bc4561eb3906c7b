"""A short lease that prevents writer starvation. While it is held, commit.lua rejects other writers."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sageserve.errors import UnavailableError
from sageserve_graph_store.backends.redis.keyspace import Keyspace, allow_oom

_LEASE_MILLISECONDS = 1500


class WriteLease:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._instance_id = secrets.token_hex(8)

    def get_writer_id(self) -> str:
        """Return an id that is unique to this store instance and the calling thread."""
        return f"{self._instance_id}-{threading.get_ident()}"

    @contextmanager
    def acquire(self) -> Iterator[None]:
        key, writer_id = self._keyspace.keys.write_lease, self.get_writer_id()
        deadline = time.monotonic() + 2 * _LEASE_MILLISECONDS / 1000
        # Only fairness depends on the lease, so it is safe to proceed without it after the deadline.
        while time.monotonic() < deadline:
            if self._keyspace.call(*allow_oom("SET", key, writer_id, "NX", "PX", _LEASE_MILLISECONDS)):
                break
            time.sleep(0.001)
        is_reachable = True
        try:
            yield
        except UnavailableError:
            is_reachable = False  # the lease expires by itself
            raise
        finally:
            if is_reachable:
                self._keyspace.delete_if_equal(key, writer_id)
