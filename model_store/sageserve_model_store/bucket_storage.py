"""Model versions in object storage, with the layout of a directory.

There is no rename, lock or conditional write. Each exclusion is a write followed by a listing: of two processes that
do both, at least one sees the other's object. That needs listings to be strongly consistent, as in S3 and GCS.
"""

import random
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sageserve.errors import PreconditionError
from sageserve_kernels.atomic_files import upload_files
from sageserve_kernels.locations import ObjectUrl
from sageserve_model_store.bucket_monitor import BucketMonitor, Listing, read_listing
from sageserve_model_store.files import read_model
from sageserve_model_store.model import Model
from sageserve_model_store.storage import PROMOTED_FILE, REMOVED_PREFIX, SPEC_FILE, ModelStorage, VersionInUseError

_CLAIM_PREFIX = ".claims/"  # and VERSION.TOKEN. A claim is never deleted.
_NUMBERED_KEY = re.compile(rf"(?:{re.escape(_CLAIM_PREFIX)}|{re.escape(REMOVED_PREFIX)})?([0-9]+)(?:[./]|$)")
_MAX_CLAIM_BACKOFF_SECONDS = 0.5


class BucketStorage(ModelStorage):
    retry_seconds = 10.0

    def __init__(self, url: ObjectUrl) -> None:
        self._url = url
        self._monitor = BucketMonitor(url)

    def create(self) -> None:
        (self._url / f"{_CLAIM_PREFIX}0.created").write_bytes(b"")

    def list_versions(self) -> list[int]:
        """A version exists once its model.json does, which is written last and deleted first."""
        matches = (re.fullmatch(rf"([1-9][0-9]*)/{SPEC_FILE}", key) for key in self._monitor.get_listing().files)
        return sorted(int(match[1]) for match in matches if match)

    def has_model(self, name: str) -> bool:
        key = f"{name}/{SPEC_FILE}"
        return key in self._monitor.get_listing().files or self._monitor.call((self._url / key).is_file)

    def read_model(self, name: str) -> Model:
        return self._monitor.call(lambda: read_model(self._url / name))

    def read_file(self, name: str) -> bytes | None:
        listing = self._monitor.get_listing()
        if name == PROMOTED_FILE:
            return listing.promoted
        return (self._url / name).read_bytes() if name in listing.files else None

    def add_version(self, write_files: Callable[[Path], None]) -> int:
        with tempfile.TemporaryDirectory(prefix="sageserve-") as directory:
            write_files(Path(directory))
            version = self._claim_version()
            upload_files(Path(directory), self._url / str(version), last_name=SPEC_FILE)
        return version

    @contextmanager
    def lock_promotion(self, version: int) -> Iterator[None]:
        with self._monitor.hold_lease_now("promoting", version):
            if f"{REMOVED_PREFIX}{version}" in self._url.list_files():
                raise PreconditionError(f"Version {version} is being removed, so it cannot be promoted.")
            yield

    def remove_version(self, version: int, require_unpromoted: Callable[[], None]) -> None:
        self._require_removable(read_listing(self._url), version, require_unpromoted)
        (marker := self._url / f"{REMOVED_PREFIX}{version}").write_bytes(b"")
        try:
            self._require_removable(listing := read_listing(self._url), version, require_unpromoted)
        except PreconditionError, VersionInUseError:
            marker.unlink(missing_ok=True)
            raise
        keys = [key for key in listing.files if key.startswith(f"{version}/")]
        for key in sorted(keys, key=f"{version}/{SPEC_FILE}".__ne__):
            (self._url / key).unlink(missing_ok=True)

    def lock_in_use(self, version: int) -> AbstractContextManager[None]:
        return self._monitor.hold_lease("serving", version)

    def is_in_use(self, version: int) -> bool:
        return version in self._monitor.get_listing().list_leased_versions("serving")

    def lock_loaded(self, version: int) -> AbstractContextManager[None]:
        return self._monitor.hold_lease("loaded", version)

    def list_loaded_versions(self) -> list[int]:
        self._monitor.require_available()  # expiry must not act on an old listing
        return self._monitor.get_listing().list_leased_versions("loaded")

    def get_warning(self) -> str:
        return self._monitor.get_warning()

    def _claim_version(self) -> int:
        """Return a number that no other publisher has got or will get. A contested number is skipped."""
        keys = self._url.list_files()
        while True:
            version = max([0, *(int(match[1]) for match in map(_NUMBERED_KEY.match, keys) if match)]) + 1
            claim = f"{_CLAIM_PREFIX}{version}.{secrets.token_hex(8)}"
            (self._url / claim).write_bytes(b"")
            keys = self._url.list_files()
            if claim not in keys:
                raise PreconditionError(f"{self._url} does not list new objects at once, so it cannot hold models.")
            if [key for key in keys if key.startswith(f"{_CLAIM_PREFIX}{version}.")] == [claim]:
                return version
            time.sleep(random.uniform(0, _MAX_CLAIM_BACKOFF_SECONDS))
            keys = self._url.list_files()

    def _require_removable(self, listing: Listing, version: int, require_unpromoted: Callable[[], None]) -> None:
        """The promoted version is read after `listing`, so a promotion that has released its lease is seen."""
        require_unpromoted()
        if version in listing.list_leased_versions("promoting"):
            raise PreconditionError(f"Version {version} is being promoted, so it cannot be removed.")
        if version in listing.list_leased_versions("serving"):
            raise VersionInUseError
