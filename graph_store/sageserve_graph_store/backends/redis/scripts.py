"""The Lua scripts that every update runs. They are called by their SHA-1, and sent whole only if Redis lacks them."""

import hashlib
from importlib.resources import files
from typing import Any

_SOURCES: dict[bytes, bytes] = {}


def _register_script(body: bytes, allows_oom: bool) -> bytes:
    """Return the SHA-1 of `body`, preceded by step.lua. When out of memory, Redis refuses a script with no flags."""
    source = b"\n".join([b"#!lua flags=allow-oom" if allows_oom else b"#!lua", _read_script("step.lua"), body])
    digest = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    _SOURCES[digest] = source
    return digest


def _read_script(name: str) -> bytes:
    return (files(__package__) / name).read_bytes()


def convert_to_eval(command: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return an EVALSHA as the equivalent EVAL, which also caches the script. Other commands are unchanged."""
    return ("EVAL", _SOURCES[command[1]], *command[2:]) if command[0] == "EVALSHA" else command


STEP = _register_script(b"return apply_step(1, #KEYS, 1)", allows_oom=True)
COMMIT = _register_script(_read_script("commit.lua"), allows_oom=True)
COMMIT_UNLESS_FULL = _register_script(_read_script("commit.lua"), allows_oom=False)
