"""A location is a local path, or the URL of an object or a key prefix in S3 or Google Cloud Storage."""

import io
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import parse_qsl, unquote

from sageserve.errors import InvalidInputError, UnavailableError, escape_unprintable

# `Path` collapses the two slashes to one. An AWS secret key may contain slashes.
_URL_START = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://|(s3|gs|postgres|postgresql):/")
_OBJECT_URL = re.compile(
    r"(?P<scheme>s3|gs)://?(?:(?P<credentials>anonymous|[^:/@]+:[^@]+)@)?(?P<path>[\w.-]+(/[^?]*)?)(\?(?P<query>.*))?"
)
_SETTINGS = {"s3": ("endpoint_override", "scheme", "region"), "gs": ("endpoint_override", "scheme")}
_TIMEOUT_SECONDS = 10
_BUFFER_BYTES = 64 * 2**20

type Location = Path | ObjectUrl
type LocationLike = str | Path | ObjectUrl


@dataclass(frozen=True)
class ObjectUrl:
    """Has the methods of `Path` that make sense for objects. Its text has no credentials.

    A missing object raises FileNotFoundError, and any other failure raises UnavailableError.
    """

    scheme: str
    path: PurePosixPath  # BUCKET/KEY
    settings: tuple[tuple[str, str], ...] = ()
    credentials: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> ObjectUrl:
        return replace(self, path=self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def parent(self) -> ObjectUrl:
        return replace(self, path=self.path.parent)

    def with_suffix(self, suffix: str) -> ObjectUrl:
        return replace(self, path=self.path.with_suffix(suffix))

    def is_file(self) -> bool:
        with self._open_filesystem() as filesystem:
            return bool(filesystem.get_file_info(str(self.path)).is_file)

    def list_files(self) -> dict[str, float]:
        """Return the key of every object under this prefix, relative to it, with its modification time."""
        from pyarrow.fs import FileSelector

        with self._open_filesystem() as filesystem:
            entries = filesystem.get_file_info(FileSelector(str(self.path), allow_not_found=True, recursive=True))
        return {each.path.removeprefix(f"{self.path}/"): each.mtime_ns / 1e9 for each in entries if each.is_file}

    def read_bytes(self) -> bytes:
        self.download(buffer := io.BytesIO())
        return buffer.getvalue()

    def write_bytes(self, data: bytes) -> None:
        self.upload(io.BytesIO(data))

    def download(self, destination: IO[bytes]) -> None:
        with self._open_filesystem() as filesystem:
            stream = filesystem.open_input_stream(str(self.path), compression=None)
        with stream:
            while True:
                with self._open_filesystem():
                    block = stream.read(_BUFFER_BYTES)
                if not destination.write(block):
                    return

    def upload(self, source: IO[bytes]) -> None:
        """The object appears whole or not at all."""

        def copy_blocks() -> None:
            with (
                self._open_filesystem() as filesystem,
                filesystem.open_output_stream(str(self.path), compression=None) as stream,
            ):
                while block := source.read(_BUFFER_BYTES):
                    stream.write(block)
                    stream.flush()  # waits for the parts in flight, which bounds the memory

        # Arrow commits a stream that is abandoned. In a thread, no KeyboardInterrupt can abandon it half written.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(copy_blocks).result()

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._open_filesystem() as filesystem:
            filesystem.delete_file(str(self.path))

    @contextmanager
    def _open_filesystem(self) -> Iterator[Any]:
        try:
            yield _create_filesystem(self.scheme, self.path.parts[0], self.settings, self.credentials)
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such object", str(self)) from None
        except (OSError, ValueError) as error:
            cause = escape_unprintable(str(error)[:400].rstrip("."))
            raise UnavailableError(f"{self} cannot be accessed: {cause}.") from None


def is_url(value: object) -> bool:
    return isinstance(value, ObjectUrl) or bool(_URL_START.match(str(value)))


def parse_location(value: LocationLike) -> Location:
    """No error quotes a URL that is not valid, since it may contain a secret."""
    if isinstance(value, ObjectUrl):
        return value
    if not is_url(value):
        return Path(value)
    if not (match := _OBJECT_URL.fullmatch(str(value))):
        raise InvalidInputError(
            "A location is a path, s3://BUCKET/KEY or gs://BUCKET/KEY, and this URL is none of them. To read a "
            "database, run `sageserve init URL`."
        )
    scheme, credentials = match["scheme"], match["credentials"] or ""
    settings = dict(parse_qsl(match["query"] or "", keep_blank_values=True))
    if not settings.keys() <= set(_SETTINGS[scheme]) or (scheme == "gs" and ":" in credentials):
        raise InvalidInputError(
            f"After its key, a URL of {scheme}:// may have only the settings {', '.join(_SETTINGS[scheme])}. "
            "Give credentials in the environment."
        )
    if scheme == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")):
        settings.setdefault("endpoint_override", endpoint)
    if scheme == "s3" and (region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")):
        settings.setdefault("region", region)
    return ObjectUrl(scheme, PurePosixPath(match["path"]), tuple(settings.items()), credentials)


@cache
def _create_filesystem(scheme: str, bucket: str, settings: tuple[tuple[str, str], ...], credentials: str) -> Any:
    """`FileSystem.from_uri` cannot set timeouts, and its defaults retry for minutes."""
    from pyarrow import fs

    options: dict[str, Any] = dict(settings) | {"anonymous": credentials == "anonymous"}
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_TIMEOUT_SECONDS), **options)
    if ":" in credentials:
        options["access_key"], options["secret_key"] = map(unquote, credentials.split(":", 1))
    if not options.keys() & {"region", "endpoint_override"}:
        options["region"] = fs.resolve_s3_region(bucket)
    timeouts = {"connect_timeout": _TIMEOUT_SECONDS, "request_timeout": _TIMEOUT_SECONDS}
    return fs.S3FileSystem(**timeouts, **options)
