"""Rebuilds the demo's graphs and models. Needs TensorFlow.

usage: python scripts/build_demo.py [payments] [modules]

The payments are those of examples/make_payments.py. The modules come from the standard library of the Python that
runs this: a node is a public module, its features are the hashed words of its docstrings, and an edge is an import.
"""

import ast
import importlib.util
import json
import pkgutil
import re
import shutil
import subprocess
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sageserve import api
from sageserve.api.datasets import read_dataset
from sageserve.api.watching import QUIET
from sageserve_cli.demo import DEMO_DATA, PAYMENTS_DATA
from sageserve_model_store.versions import ModelStore
from sageserve_tables.options import DataOptions
from sageserve_training.fitting import fit
from sageserve_training.options import TrainOptions

UNSEEN = "smtplib"
WIDTH = 1024
EXCLUDED_MODULES = {"antigravity", "this", "idlelib", "turtledemo", "lib2to3", "pydoc_data", "test", "distutils"}
# Model-labelled. Modules that are not listed have no label.
TOPICS = {
    "networking": "asyncio ftplib http imaplib ipaddress nntplib poplib selectors socket socketserver ssl telnetlib "
    "urllib webbrowser wsgiref xmlrpc asyncore asynchat smtpd cgi",
    "text and formats": "base64 codecs configparser csv difflib email html json mailbox mimetypes plistlib quopri re "
    "string textwrap tomllib uu xml shlex gettext locale",
    "files and archives": "bz2 dbm filecmp fileinput fnmatch glob gzip io lzma pathlib shelve shutil sqlite3 stat "
    "tarfile tempfile zipfile zipapp ntpath posixpath genericpath",
    "numbers and data": "bisect calendar collections copy datetime decimal enum fractions graphlib heapq numbers "
    "operator random statistics dataclasses functools zoneinfo",
    "processes": "concurrent multiprocessing os platform pty queue sched signal subprocess threading tty pipes getpass",
    "developer tools": "ast bdb cProfile code codeop compileall dis doctest inspect modulefinder pdb profile pstats "
    "py_compile pyclbr pydoc symtable timeit token tokenize trace traceback tracemalloc unittest importlib "
    "pkgutil runpy",
}


def iter_source_files(name: str) -> Iterator[Path]:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations:
        for directory in spec.submodule_search_locations:
            yield from (path for path in sorted(Path(directory).rglob("*.py")) if "test" not in path.parts)
    elif (path := Path(pkgutil.__file__).with_name(f"{name}.py")).exists():
        yield path


def read_module(name: str) -> tuple[np.ndarray, set[str]]:
    """Return the hashed word features of the module's docstrings, and the modules that it imports."""
    words: list[str] = []
    imports: set[str] = set()
    for node in (node for path in iter_source_files(name) for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            words += re.findall("[a-z]{3,}", (ast.get_docstring(node) or "").lower())
        elif isinstance(node, ast.Import):
            imports.update(alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imports.add(node.module.split(".")[0])
    counts = np.bincount([zlib.crc32(word.encode()) % WIDTH for word in words], minlength=WIDTH)
    # Only the commonest, so that a long module does not fill every bucket.
    return (counts > max(0, np.sort(counts)[-120])).astype(np.float32), imports


def build_modules() -> None:
    names = sorted(
        n for n in sys.stdlib_module_names if n[0] != "_" and n not in EXCLUDED_MODULES and any(iter_source_files(n))
    )
    modules = {name: read_module(name) for name in names}
    edges = sorted(
        {tuple(sorted((a, b))) for a, (_, imports) in modules.items() for b in imports & modules.keys() if a != b}
    )
    topics = {name: topic for topic, listed in TOPICS.items() for name in listed.split()}
    stored = [name for name in names if name != UNSEEN]

    for directory in "graph", "models":
        shutil.rmtree(DEMO_DATA / directory, ignore_errors=True)
    (graph := DEMO_DATA / "graph").mkdir(parents=True)
    columns = {"id": stored, "label": [topics.get(name) for name in stored], "split": ["train"] * len(stored)}
    nodes = pa.table(columns | {"features": [modules[name][0] for name in stored]})
    # With names of their own, these features can never be mistaken for another graph's.
    metadata = {"sageserve": json.dumps({"feature_names": [f"demo word {bucket}" for bucket in range(WIDTH)]})}
    pq.write_table(nodes.replace_schema_metadata(metadata), graph / "nodes.parquet", compression="zstd")
    (graph / "edges.csv").write_text(
        "source,target\n" + "".join(f"{a},{b}\n" for a, b in edges if UNSEEN not in (a, b))
    )
    neighbors = [a if b == UNSEEN else b for a, b in edges if UNSEEN in (a, b)]
    unseen = {"id": UNSEEN, "neighbors": neighbors, "features": modules[UNSEEN][0].astype(int).tolist()}
    (DEMO_DATA / "unseen.json").write_text(json.dumps(unseen, separators=(",", ":")) + "\n")

    dataset = read_dataset(DataOptions(graph), QUIET, with_labels=True)
    model = fit(dataset, TrainOptions(dim=32, epochs=150, learning_rate=0.005))
    ModelStore(DEMO_DATA / "models").publish(model)


def build_payments() -> None:
    shutil.rmtree(PAYMENTS_DATA, ignore_errors=True)
    generator = Path(__file__).parents[1] / "examples/make_payments.py"
    subprocess.run([sys.executable, generator, PAYMENTS_DATA / "graph"], check=True)
    api.train(PAYMENTS_DATA / "graph", PAYMENTS_DATA / "models", dim=32)


def main(parts: list[str]) -> None:
    builders = {"payments": build_payments, "modules": build_modules}
    if not set(parts) <= builders.keys():
        sys.exit(__doc__)
    for part in parts or builders:
        builders[part]()


if __name__ == "__main__":
    main(sys.argv[1:])
