"""Running the command line in this process, which spares each test the imports."""

import json
from pathlib import Path

from click.testing import CliRunner

from sageserve_cli.main import sageserve


def run(*words, exit_code=0):
    result = CliRunner().invoke(sageserve, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


def run_json(*words, **options):
    return json.loads(run(*words, "--json", **options))


def run_lines(*words):
    return [json.loads(line) for line in run(*words, "--json").splitlines()]


def write_files(directory, **files):
    """`nodes_csv="..."` writes nodes.csv."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name.replace("_", ".")).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory
