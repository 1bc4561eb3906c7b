"""The directory or key prefix of a partitioned export. Parquet readers skip its files that start with _ or a dot."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from sageserve.errors import InvalidInputError, PreconditionError, SageServeError
from sageserve_kernels.atomic_files import INCOMPLETE_MARKER, write_atomically
from sageserve_kernels.locations import Location
from sageserve_tables.writing import write_batches

SUCCESS_MARKER = "_SUCCESS"
_PART_OR_TEMPORARY_FILE = re.compile(r"\.?part-\d+\.parquet(\.\w+\.partial)?")


class ExportDirectory:
    def __init__(self, location: Location) -> None:
        self._location = location.absolute() if isinstance(location, Path) else location
        self._marker = self._location / f"{INCOMPLETE_MARKER}{secrets.token_hex(8)}"

    def require_empty(self) -> None:
        """Parts of two exports in one directory would repeat nodes."""
        if self._location.is_file() or self._list_names() - {self._marker.name}:
            raise InvalidInputError(
                f"With `ray`, the output is a new or empty directory, and {self._location} is not. Name another, or "
                "delete it."
            )

    @contextmanager
    def open_for_parts(self) -> Iterator[None]:
        """If the block fails, delete what the export has written, so that it can be run again."""
        if isinstance(self._location, Path):
            self._location.mkdir(parents=True, exist_ok=True)
        self._marker.write_bytes(b"")
        try:
            self.require_empty()  # after the marker is written, so that one of two concurrent exports sees the other
        except InvalidInputError:
            self._marker.unlink()
            raise
        try:
            yield
        except BaseException:
            with suppress(OSError, SageServeError):
                self._delete_files(keep=set())
            raise

    def require_visible(self) -> None:
        if not self._marker.is_file():
            raise PreconditionError(
                f"A Ray worker does not see the driver's directory {self._location}. Export to a file system that all "
                "nodes share, or to object storage."
            )

    def write_part(
        self, part_index: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]
    ) -> None:
        write_batches(self._location / _format_part_name(part_index), schema, batches, lambda: metadata)

    def mark_complete(self, part_count: int, manifest: dict[str, Any]) -> None:
        expected = set(map(_format_part_name, range(part_count)))
        if missing := expected - self._list_names():
            raise PreconditionError(f"{self._location / min(missing)} was written, and is no longer there.")
        self._delete_files(keep=expected)
        with write_atomically(self._location / SUCCESS_MARKER) as temporary_path:
            temporary_path.write_text(json.dumps(manifest) + "\n")

    def _delete_files(self, keep: set[str]) -> None:
        """A task that is killed leaves a temporary file."""
        for name in self._list_names() - keep:
            if _PART_OR_TEMPORARY_FILE.fullmatch(name):
                (self._location / name).unlink(missing_ok=True)
        self._marker.unlink(missing_ok=True)

    def _list_names(self) -> set[str]:
        if isinstance(self._location, Path):
            return {path.name for path in self._location.iterdir()} if self._location.exists() else set()
        return set(self._location.list_files())


def _format_part_name(part_index: int) -> str:
    return f"part-{part_index:06}.parquet"
