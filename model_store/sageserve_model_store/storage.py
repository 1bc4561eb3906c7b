"""What the model store needs from the place that holds its files."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from sageserve_model_store.model import Model

SPEC_FILE = "model.json"
PROMOTED_FILE = "promoted"
REMOVED_PREFIX = ".removed."  # and a version. Its number is never used again, since callers may have its vectors.


class VersionInUseError(Exception):
    """A server serves the version, so it cannot be removed."""


class ModelStorage(ABC):
    """Names are relative to the model store's root."""

    retry_seconds = 0.0  # how long a server waits before it loads a version again that it has refused

    @abstractmethod
    def create(self) -> None:
        """Raise if versions cannot be added."""

    @abstractmethod
    def list_versions(self) -> list[int]: ...

    @abstractmethod
    def has_model(self, name: str) -> bool: ...

    @abstractmethod
    def read_model(self, name: str) -> Model: ...

    @abstractmethod
    def read_file(self, name: str) -> bytes | None:
        """Return None if it does not exist."""

    @abstractmethod
    def add_version(self, write_files: Callable[[Path], None]) -> int:
        """`write_files` fills a local directory, which appears whole or not at all. Return its new number."""

    @abstractmethod
    def lock_promotion(self, version: int) -> AbstractContextManager[None]:
        """The block promotes `version`. That and a concurrent removal of it cannot both succeed."""

    @abstractmethod
    def remove_version(self, version: int, require_unpromoted: Callable[[], None]) -> None:
        """Raise VersionInUseError if a server serves it."""

    @abstractmethod
    def lock_in_use(self, version: int) -> AbstractContextManager[None]: ...

    @abstractmethod
    def is_in_use(self, version: int) -> bool: ...

    @abstractmethod
    def lock_loaded(self, version: int) -> AbstractContextManager[None]: ...

    @abstractmethod
    def list_loaded_versions(self) -> list[int]: ...

    def get_warning(self) -> str:
        """Return what a running server should log about this storage, or ""."""
        return ""
