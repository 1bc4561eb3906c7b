"""Model versions in a directory. Every change is a rename, and servers hold file locks on the versions they use."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from sageserve_kernels.atomic_files import write_atomically
from sageserve_model_store.files import read_model
from sageserve_model_store.model import Model
from sageserve_model_store.storage import REMOVED_PREFIX, SPEC_FILE, ModelStorage, VersionInUseError


class DirectoryStorage(ModelStorage):
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def create(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)

    def list_versions(self) -> list[int]:
        return sorted(int(path.name) for path in self._directory.glob("[1-9]*") if path.name.isdecimal())

    def has_model(self, name: str) -> bool:
        return (self._directory / name).is_dir()

    def read_model(self, name: str) -> Model:
        return read_model(self._directory / name)

    def read_file(self, name: str) -> bytes | None:
        return path.read_bytes() if (path := self._directory / name).exists() else None

    def add_version(self, write_files: Callable[[Path], None]) -> int:
        self.create()
        with _lock_path(self._directory, fcntl.LOCK_EX):
            removed = [int(path.suffix[1:]) for path in self._directory.glob(f"{REMOVED_PREFIX}*")]
            version = max([0, *self.list_versions(), *removed]) + 1
            with write_atomically(self._directory / str(version)) as temporary_path:
                temporary_path.mkdir()
                write_files(temporary_path)
        return version

    def lock_promotion(self, version: int) -> AbstractContextManager[None]:
        return _lock_path(self._directory, fcntl.LOCK_EX)

    def remove_version(self, version: int, require_unpromoted: Callable[[], None]) -> None:
        directory = self._directory / str(version)
        with _lock_path(self._directory, fcntl.LOCK_EX):
            require_unpromoted()
            try:
                with _lock_path(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    (self._directory / f"{REMOVED_PREFIX}{version}").touch()
                    shutil.rmtree(directory.rename(self._directory / f".removing.{version}"))
            except BlockingIOError:
                raise VersionInUseError from None

    def lock_in_use(self, version: int) -> AbstractContextManager[None]:
        return _lock_path(self._directory / str(version), fcntl.LOCK_SH)

    def is_in_use(self, version: int) -> bool:
        return _is_locked(self._directory / str(version))

    def lock_loaded(self, version: int) -> AbstractContextManager[None]:
        return _lock_path(self._directory / str(version) / SPEC_FILE, fcntl.LOCK_SH)

    def list_loaded_versions(self) -> list[int]:
        # Serializes the probes, which would otherwise take each other for servers.
        with suppress(FileNotFoundError), _lock_path(self._directory, fcntl.LOCK_EX):
            return [each for each in self.list_versions() if _is_locked(self._directory / str(each) / SPEC_FILE)]
        return []


def _is_locked(path: Path) -> bool:
    try:
        with suppress(FileNotFoundError), _lock_path(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            pass
    except BlockingIOError:
        return True
    return False


@contextmanager
def _lock_path(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
