"""Reading a change log's lines as they arrive, and recording how many have been applied."""

import gzip
import hashlib
import json
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from sageserve.errors import InvalidInputError
from sageserve_kernels.atomic_files import write_atomically
from sageserve_tables.readers.table import translate_read_errors

STANDARD_INPUT = Path("-")
_READ_BYTES = 2**20
_MAX_LINE_BYTES = 2**26


def read_line_groups(file: Path) -> Iterator[list[bytes]]:
    """Yield the complete lines of each read, so that a line from a pipe never waits for the next one."""
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    source: Any = nullcontext(sys.stdin.buffer) if file == STANDARD_INPUT else opener(file, "rb")
    with translate_read_errors(file), source as stream:
        unfinished = bytearray()
        while block := stream.read1(_READ_BYTES):
            complete, newline, remainder = block.rpartition(b"\n")
            if newline:
                yield bytes(unfinished + complete).split(b"\n")
                unfinished.clear()
            unfinished += remainder
            if len(unfinished) > _MAX_LINE_BYTES:
                raise InvalidInputError(f"A line is longer than {_MAX_LINE_BYTES:,} bytes. Give one change a line.")
        if unfinished:
            yield [bytes(unfinished)]


class Checkpoint:
    """The number of applied lines and their hash. The hash prevents skipping the lines of another input.

    It also records the update in flight. A resumed run sends that with the same request id, so it applies only once.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._digest = hashlib.sha256()
        self._nonce = secrets.token_hex(8)  # distinguishes the request ids of two runs over the same lines
        self.lines = 0

    def skip_applied(self, groups: Iterator[list[bytes]]) -> Iterator[list[bytes]]:
        if self._path and self._path.exists():
            yield from self._resume(self._path, groups)
        else:
            self.advance([])  # so that a path which cannot be written fails before anything is applied
        yield from groups

    def _resume(self, path: Path, groups: Iterator[list[bytes]]) -> Iterator[list[bytes]]:
        """Skip the lines that `path` records. Yield those that were in flight, and the rest of their last group."""
        try:
            saved = json.loads(path.read_bytes())
            count = int(saved["lines"])
            digest = saved["sha256"]
            pending_count, self._nonce = int(saved.get("pending_lines", 0)), str(saved.get("nonce", self._nonce))
        except ValueError, KeyError, TypeError:
            raise InvalidInputError(f"{path} is not a checkpoint of `sageserve apply`.") from None
        remainder: list[bytes] = []
        while self.lines < count and (group := next(groups, None)):
            missing_count = count - self.lines
            self._add_to_digest(group[:missing_count])
            remainder = group[missing_count:]
        if (self.lines, self._digest.hexdigest()) != (count, digest):
            raise InvalidInputError(
                f"The input does not begin with the {count:,} lines that {path} says were applied. "
                "Give another `checkpoint` for another input."
            )
        while len(remainder) < pending_count and (group := next(groups, None)):
            remainder += group
        yield remainder[:pending_count]
        yield remainder[pending_count:]

    def begin_update(self, lines: list[bytes], options: object) -> str:
        """Record that the next `lines` are about to be sent with these `options`, and return their request id."""
        self._save(len(lines))
        digest = self._digest.copy()
        digest.update(b"\n".join(map(bytes.strip, lines)) + repr(options).encode())
        return f"{self._nonce}-{digest.hexdigest()[:24]}"

    def advance(self, lines: Iterable[bytes]) -> None:
        self._add_to_digest(lines)
        self._save(0)

    def _save(self, pending_count: int) -> None:
        if self._path:
            fields = {"lines": self.lines, "sha256": self._digest.hexdigest()}
            with write_atomically(self._path) as temporary_path:
                pending = {"pending_lines": pending_count, "nonce": self._nonce}
                temporary_path.write_text(json.dumps(fields | pending) + "\n")

    def _add_to_digest(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            self._digest.update(line.strip() + b"\n")
            self.lines += 1
