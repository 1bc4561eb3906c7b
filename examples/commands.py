"""Helpers that run sageserve's commands, as you would in a shell."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SAGESERVE = Path(sys.executable).with_name("sageserve")


def run_sageserve(*arguments: object) -> None:
    subprocess.run([SAGESERVE, *map(str, arguments)], check=True)


@contextmanager
def start_server(*options: object) -> Iterator[str]:
    """Serve on a free port, and yield the address."""
    command = [str(word) for word in (SAGESERVE, "serve", "--port", 0, "--log-format", "json", *options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if not line.startswith("{"):
                    sys.exit(line)
                if (event := json.loads(line))["event"] == "serving":
                    yield event["address"]
                    return
        finally:
            process.terminate()
