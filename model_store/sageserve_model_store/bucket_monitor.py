"""A server's view of a model store in object storage, and the leases that take the place of its file locks."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from sageserve.errors import UnavailableError
from sageserve_kernels.daemon_thread import run_in_daemon_thread
from sageserve_kernels.locations import ObjectUrl
from sageserve_model_store.storage import PROMOTED_FILE

POLL_INTERVAL_SECONDS = 2.0
MAX_LISTING_AGE_SECONDS = 15.0  # after this the bucket counts as unavailable, even if no request has failed yet
LEASE_SECONDS = 120.0
_RENEWALS_PER_LEASE = 4
_ABANDONED_LEASE_SECONDS = 24 * 3600
_RELEASE_TIMEOUT_SECONDS = 2.0
_LEASE_KEY = re.compile(r"\.leases/(\w+)\.([0-9]+)\.\w+")

type LeaseKind = Literal["serving", "loaded", "promoting"]


class Listing(NamedTuple):
    files: dict[str, float]  # modification times, by key
    promoted: bytes | None
    read_at: float  # on the monotonic clock

    def list_leased_versions(self, kind: LeaseKind) -> list[int]:
        matches = (_LEASE_KEY.fullmatch(key) for key, at in self.files.items() if at > time.time() - LEASE_SECONDS)
        return sorted({int(match[2]) for match in matches if match and match[1] == kind})


def read_listing(url: ObjectUrl) -> Listing:
    files = url.list_files()
    promoted = (url / PROMOTED_FILE).read_bytes() if PROMOTED_FILE in files else None
    return Listing(files, promoted, time.monotonic())


class BucketMonitor:
    """While it holds a lease, a thread renews it and polls the bucket, and `get_listing` makes no request."""

    def __init__(self, url: ObjectUrl) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._leases: set[str] = set()
        self._leases_changed = threading.Event()
        self._thread: threading.Thread | None = None
        self._listing: Listing | None = None
        self._read_error = self._write_error = ""

    def get_listing(self) -> Listing:
        if not (self._thread and self._listing):
            self._listing = read_listing(self._url)
        return self._listing

    def get_warning(self) -> str:
        if error := self._get_read_error():
            return f"{error} The loaded versions are still served."
        return self._write_error and f"{self._write_error} So other processes cannot see which versions are served."

    def require_available(self) -> None:
        if error := self._get_read_error():
            raise UnavailableError(error)

    def call[Result](self, request: Callable[[], Result]) -> Result:
        """Return `request()`, but raise as soon as the bucket is unavailable, so that a server's thread is freed."""
        if not self._thread:
            return request()
        self.require_available()
        future = run_in_daemon_thread(request)
        while not wait([future], 0.1).done:
            self.require_available()
        return future.result()

    @contextmanager
    def hold_lease(self, kind: LeaseKind, version: int) -> Iterator[None]:
        """The thread writes the lease, so this neither blocks nor fails."""
        key = _create_lease_key(kind, version)
        with self._lock:
            self._leases.add(key)
            self._leases_changed.set()
            if not (thread := self._thread):
                self._thread = thread = threading.Thread(target=self._poll, daemon=True)
                thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._leases.remove(key)
                self._leases_changed.set()
            if not self._leases:  # the process may be about to exit
                thread.join(_RELEASE_TIMEOUT_SECONDS)

    @contextmanager
    def hold_lease_now(self, kind: LeaseKind, version: int) -> Iterator[None]:
        """The lease is written before the block starts, and is not renewed."""
        (lease := self._url / _create_lease_key(kind, version)).write_bytes(b"")
        try:
            yield
        finally:
            with suppress(UnavailableError):  # it expires
                lease.unlink(missing_ok=True)

    def _get_read_error(self) -> str:
        if not (self._thread and self._listing):
            return ""
        is_late = time.monotonic() > self._listing.read_at + MAX_LISTING_AGE_SECONDS
        return self._read_error or (f"{self._url} does not answer." if is_late else "")

    def _poll(self) -> None:
        renewed_at: dict[str, float] = {}
        while True:
            with self._lock:
                self._leases_changed.clear()
                leases = set(self._leases)
            if leases:
                try:
                    self._listing, self._read_error = read_listing(self._url), ""
                except (UnavailableError, FileNotFoundError) as error:
                    self._read_error = str(error)
            if not self._read_error:
                self._write_leases(leases, renewed_at)
            with self._lock:
                if not (leases or self._leases):
                    self._thread = None
                    return
            self._leases_changed.wait(POLL_INTERVAL_SECONDS)

    def _write_leases(self, leases: set[str], renewed_at: dict[str, float]) -> None:
        """Renew `leases`, and delete the other keys of `renewed_at` and the leases that dead processes left."""
        files = self._listing.files if self._listing else {}
        abandoned_before = time.time() - _ABANDONED_LEASE_SECONDS
        abandoned = {key for key, at in files.items() if at < abandoned_before and _LEASE_KEY.fullmatch(key)}
        try:
            for key in leases:
                if key not in renewed_at or time.monotonic() > renewed_at[key] + LEASE_SECONDS / _RENEWALS_PER_LEASE:
                    (self._url / key).write_bytes(b"")
                    renewed_at[key] = time.monotonic()
            for key in (renewed_at.keys() | abandoned) - leases:
                renewed_at.pop(key, None)
                (self._url / key).unlink(missing_ok=True)
            self._write_error = ""
        except UnavailableError, FileNotFoundError:
            self._write_error = f"Leases cannot be written to {self._url}."


def _create_lease_key(kind: LeaseKind, version: int) -> str:
    return f".leases/{kind}.{version}.{secrets.token_hex(8)}"
