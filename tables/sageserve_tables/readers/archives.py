"""Reading a .zip archive that contains one table."""

import shutil
import tempfile
import zipfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO

from sageserve.errors import InvalidInputError, format_list

DOCUMENT_PREFIXES = ("readme", "licen", "notice", "changelog", "citation", "requirements")
_MAX_COMPRESSION_RATIO = 100
_MIN_SIZE_LIMIT_BYTES = 2**28


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def get_table_name(path: Path) -> str:
    """Return the name of the one table in an archive, and for any other file its own."""
    if is_archive(path):
        with suppress(InvalidInputError):
            return PurePosixPath(find_member(path).filename).name
    return path.name


def find_member(path: Path) -> zipfile.ZipInfo:
    """Return the archive's one file, apart from hidden files and documents."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if _is_data_file(member)]
    except (zipfile.BadZipFile, OSError) as error:
        raise InvalidInputError(f"{path} cannot be read as a .zip archive: {error}.") from None
    if len(members) != 1:
        names = format_list([member.filename for member in members], 4)
        raise InvalidInputError(f"{path} has {len(members):,} files ({names}); expected one table. Unzip it first.")
    return members[0]


def get_readable_path(path: Path) -> Path:
    """Return a temporary copy of the table in an archive, and for any other file `path` itself."""
    if not is_archive(path):
        return path
    status = path.stat()
    return Path(_extract_member(path.resolve(), status.st_size, status.st_mtime_ns).name)


def _is_data_file(member: zipfile.ZipInfo) -> bool:
    parts = PurePosixPath(member.filename).parts
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
    return not (member.is_dir() or is_hidden or parts[-1].lower().startswith(DOCUMENT_PREFIXES))


@lru_cache(maxsize=32)
def _extract_member(path: Path, size: int, modification_time: int) -> IO[bytes]:
    """`size` and `modification_time` invalidate the cache. The copy is deleted on eviction, or at exit."""
    member = find_member(path)
    if member.file_size > (max_bytes := max(_MIN_SIZE_LIMIT_BYTES, _MAX_COMPRESSION_RATIO * size)):
        raise InvalidInputError(f"{path} unzips to more than {max_bytes:,} bytes. Unzip it first.")
    suffix = PurePosixPath(member.filename).suffix[:16]
    copy = tempfile.NamedTemporaryFile(prefix="sageserve-", suffix=suffix)  # noqa: SIM115 (the cache owns it)
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            shutil.copyfileobj(stream, copy)
    except (zipfile.BadZipFile, RuntimeError) as error:  # the latter for a password or an unknown compression
        copy.close()
        raise InvalidInputError(f"{path} cannot be unzipped: {error}.") from None
    copy.flush()
    return copy
