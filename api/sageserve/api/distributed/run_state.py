"""The state of a training run that outlives its workers. Its process imports no TensorFlow."""

from pathlib import Path

from sageserve.errors import SageServeError
from sageserve_kernels.atomic_files import write_atomically


class RunState:
    """An actor on the driver's node. It holds the checkpoint, so that the nodes need no shared file system."""

    def __init__(self, checkpoint_path: Path) -> None:
        self._checkpoint_path = checkpoint_path
        self._progress: list[tuple[int, str]] = []
        self._error: SageServeError | None = None

    def read_checkpoint(self) -> bytes | None:
        return self._checkpoint_path.read_bytes() if self._checkpoint_path.exists() else None

    def write_checkpoint(self, contents: bytes) -> None:
        with write_atomically(self._checkpoint_path) as temporary_path:
            temporary_path.write_bytes(contents)

    def add_progress(self, example_count: int, status: str) -> None:
        self._progress.append((example_count, status))

    def pop_progress(self) -> list[tuple[int, str]]:
        progress, self._progress = self._progress, []
        return progress

    def set_error(self, error: SageServeError) -> None:
        self._error = self._error or error

    def get_errors(self) -> list[SageServeError]:
        return [self._error] if self._error else []
