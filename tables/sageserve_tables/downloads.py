"""Copying tables from object storage to a temporary directory, since the readers make several passes over a file."""

import re
import shutil
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath

from sageserve.errors import InvalidInputError, quote
from sageserve_kernels.atomic_files import INCOMPLETE_MARKER
from sageserve_kernels.locations import ObjectUrl

_THREAD_COUNT = 4


class Download:
    """Copies the object, the prefix or the glob `url`. The copies are deleted when this is garbage-collected."""

    def __init__(self, url: ObjectUrl) -> None:
        matches, keys = _find_objects(url)
        directory = tempfile.mkdtemp(prefix="sageserve-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        self._url = url
        self._root = Path(directory, url.scheme)
        self.paths = [self._root / match for match in matches]  # files and directories
        executor = ThreadPoolExecutor(_THREAD_COUNT)
        try:
            list(executor.map(self._download_object, keys))
        finally:
            executor.shutdown(cancel_futures=True)

    def get_url(self, path: Path) -> ObjectUrl:
        return replace(self._url, path=PurePosixPath(path.relative_to(self._root)))

    def _download_object(self, key: PurePosixPath) -> None:
        if ".." in key.parts:
            raise InvalidInputError(f"The key {quote(str(key))} contains .., and so cannot be copied to a file.")
        (path := self._root / key).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            self.get_url(path).download(file)


def _find_objects(url: ObjectUrl) -> tuple[list[PurePosixPath], list[PurePosixPath]]:
    """Return the objects or prefixes that `url` matches, and all the objects in them, as BUCKET/KEY."""
    if url.is_file():
        return [url.path], [url.path]
    prefix = url
    while re.search(r"[*\[]", str(prefix.path)):
        prefix = prefix.parent
    matches_by_key = {}
    keys = [prefix.path / name.lstrip("/") for name in prefix.list_files()]
    for key in keys:
        if match := next((each for each in (key, *key.parents) if each == url.path or each.full_match(url.path)), None):
            matches_by_key[key] = match
    if not matches_by_key:
        raise InvalidInputError(f"No object matches {url}.")
    matches = sorted(set(matches_by_key.values()))
    for key in (key for key in keys if key.name.startswith(INCOMPLETE_MARKER)):
        if any(other.is_relative_to(key.parent) for other in matches_by_key):
            raise InvalidInputError(f"{url.scheme}://{key.parent} is incomplete: it is being written, or that failed.")
    return matches, list(matches_by_key)
