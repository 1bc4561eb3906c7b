"""Numbered model versions, one of which is promoted, in a directory or in object storage."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from sageserve.errors import ModelError, ModelNotFoundError, PreconditionError
from sageserve_kernels.atomic_files import write_atomically
from sageserve_kernels.locations import LocationLike, parse_location
from sageserve_model_store.bucket_storage import BucketStorage
from sageserve_model_store.directory_storage import DirectoryStorage
from sageserve_model_store.files import write_model
from sageserve_model_store.model import Model
from sageserve_model_store.storage import PROMOTED_FILE, ModelStorage, VersionInUseError

_HOLDOUT_DIRECTORY = "holdout"
_HISTORY_FILE = "promoted-before"
_MAX_HISTORY_LENGTH = 16


REFITTED_ON_VALIDATION = "refitted_on_validation"  # a key of a model's provenance


class ModelStore:
    """A reader sees a version whole or not at all, and needs no write access."""

    def __init__(self, directory: LocationLike) -> None:
        self.directory = location = parse_location(directory)
        self.storage: ModelStorage = (
            DirectoryStorage(location) if isinstance(location, Path) else BucketStorage(location)
        )

    def list_versions(self) -> list[int]:
        return self.storage.list_versions()

    def get_promoted_version(self) -> int:
        """Return the version to serve: the first, until another is promoted."""
        if (text := self.storage.read_file(PROMOTED_FILE)) is not None:
            if not text.strip().isdigit():
                raise ModelError(
                    f"{self.directory / PROMOTED_FILE} is damaged. Run `sageserve models promote VERSION`."
                )
            return int(text)
        if versions := self.list_versions():
            return versions[0]
        raise ModelNotFoundError(f"There is no model in {self.directory}. Run `sageserve train DATA` first.")

    def load(self, version: int | None = None) -> Model:
        return self.storage.read_model(str(self._require_version(version or self.get_promoted_version())))

    def load_for_evaluation(self, version: int, scores_validation: bool = False) -> Model:
        """Return weights that never saw the test data or, if `scores_validation`, the val data."""
        model = self.load(version)
        saw_validation = scores_validation and model.provenance.get(REFITTED_ON_VALIDATION)
        if not (saw_validation or model.provenance.get("refitted_on_all_data")):
            return model
        if not self.storage.has_model(name := f"{version}/{_HOLDOUT_DIRECTORY}"):
            raise ModelError(
                f"Model version {version} was fitted on this split, and {self.directory / name} is missing."
            )
        return self.storage.read_model(name)

    def list_previously_promoted(self) -> list[int]:
        """Return the existing versions that were promoted before the current one, most recent first."""
        words = (self.storage.read_file(_HISTORY_FILE) or b"").split()
        existing = set(self.list_versions())
        return [int(word) for word in words if word.isdigit() and int(word) in existing]

    def publish(self, model: Model, holdout_model: Model | None = None) -> int:
        """`holdout_model` is for `load_for_evaluation`, where `model` was fitted on held-out data too."""

        def write_files(directory: Path) -> None:
            write_model(model, directory)
            if holdout_model:
                (directory / _HOLDOUT_DIRECTORY).mkdir()
                write_model(holdout_model, directory / _HOLDOUT_DIRECTORY)

        return self.storage.add_version(write_files)

    def promote(self, version: int) -> None:
        self.load(version)
        with self.storage.lock_promotion(version), write_atomically(self.directory / PROMOTED_FILE) as temporary_path:
            self._require_version(version)
            history = self.list_previously_promoted()
            with suppress(ModelError):  # the marker is damaged
                history.insert(0, self.get_promoted_version())
            with write_atomically(self.directory / _HISTORY_FILE) as temporary_history:
                others = [other for other in dict.fromkeys(history) if other != version]
                temporary_history.write_text("".join(f"{other}\n" for other in others[:_MAX_HISTORY_LENGTH]))
            temporary_path.write_text(f"{version}\n")

    def remove(self, version: int) -> None:
        def require_unpromoted() -> None:
            if version == self.get_promoted_version():
                raise PreconditionError(f"Version {version} is the one being served. Promote another first.")

        try:
            self.storage.remove_version(self._require_version(version), require_unpromoted)
        except VersionInUseError:
            raise PreconditionError(
                f"A server is still serving version {version}. It is warming "
                f"version {self.get_promoted_version()}, or has refused it; see its log."
            ) from None

    def lock_in_use(self, version: int) -> AbstractContextManager[None]:
        """Prevent the version's removal, until the block ends or the process dies."""
        return self.storage.lock_in_use(self._require_lockable(version))

    def is_in_use(self, version: int) -> bool:
        """Whether a running server serves the version from this store."""
        return self.storage.is_in_use(self._require_version(version))

    def lock_loaded(self, version: int) -> AbstractContextManager[None]:
        """Put the version in `list_loaded_versions`, until the block ends or the process dies. It can be removed."""
        return self.storage.lock_loaded(self._require_lockable(version))

    def list_loaded_versions(self) -> list[int]:
        """Return the versions that any running server has loaded from this store, pinned ones included."""
        return self.storage.list_loaded_versions()

    def _require_lockable(self, version: int) -> int:
        """A file lock needs its file. A lease does not, and taking one must not wait for the bucket."""
        return self._require_version(version) if isinstance(self.directory, Path) else version

    def _require_version(self, version: int) -> int:
        if not self.storage.has_model(str(version)):
            known = ", ".join(map(str, self.list_versions()[-20:])) or "none"
            raise ModelNotFoundError(f"There is no model version {version}. Versions: {known}.")
        return version
