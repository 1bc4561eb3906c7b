"""Atomic, durable writes of a file or a directory, on disk or in object storage."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sageserve.errors import InvalidInputError
from sageserve_kernels.locations import Location, ObjectUrl

INCOMPLETE_MARKER = "_INCOMPLETE."  # starts the name of an object that exists while its directory is uploaded


def write_atomically(path: Location) -> AbstractContextManager[Path]:
    """Yield a local temporary path for a file or directory. If the block succeeds, it becomes `path`."""
    return _write_and_upload(path) if isinstance(path, ObjectUrl) else _write_and_rename(path)


def upload_files(directory: Path, url: ObjectUrl, last_name: str = "") -> None:
    """Upload every file under `directory`. The one with the relative path `last_name` comes last."""
    names = [path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()]
    for name in sorted(names, key=last_name.__eq__):
        with (directory / name).open("rb") as file:
            (url / name).upload(file)


@contextmanager
def _write_and_upload(url: ObjectUrl) -> Iterator[Path]:
    url.is_file()  # fails before the work if the endpoint or the credentials are wrong
    with tempfile.TemporaryDirectory(prefix="sageserve-") as directory:
        yield (path := Path(directory, "output"))
        if path.is_file():
            with path.open("rb") as file:
                return url.upload(file)
        # Each of two writers lists after it has written its marker, so at least one sees the other's.
        marker = url / f"{INCOMPLETE_MARKER}{secrets.token_hex(8)}"
        marker.write_bytes(b"")
        if list(url.list_files()) != [marker.name]:
            marker.unlink()
            raise InvalidInputError(f"{url} is not empty. Give a new prefix.")
        upload_files(path, url)
        marker.unlink()


@contextmanager
def _write_and_rename(path: Path) -> Iterator[Path]:
    if not path.parent.is_dir():
        raise InvalidInputError(f"The directory {path.parent} does not exist.")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _flush_to_disk(written)
        partial.replace(path)
        _flush_to_disk(path.parent)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
