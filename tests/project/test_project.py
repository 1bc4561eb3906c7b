"""Rules about the code itself."""

import ast
import re
import subprocess
import sys

import pytest

from sageserve.v1 import embedding_pb2
from tests.support.processes import ROOT

# Each may import only those before it, less the exceptions below.
ORDER = ["protos", "client", "kernels", "graph_store", "tables", "model_store", "engine", "search", "training"]
ORDER += ["server", "api", "cli"]
NEVER = {
    "kernels": {"client"},
    "graph_store": {"client"},
    "model_store": {"client", "tables"},
    "engine": {"client", "tables"},
    "search": {"client", "tables"},
    "server": {"client", "tables", "training"},
}
ONLY_IN = {
    "tensorflow": {"training"},
    "keras": {"training"},
    "lightgbm": {"training"},
    "grpc": {"protos", "client", "server", "cli"},
    "redis": {"graph_store"},
    "faiss": {"search"},
    "click": {"cli"},
    "ray": {"api"},
}


def iter_imports(directory):
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                yield "sageserve_api" if name.startswith("sageserve.api") else name.split(".")[0], path


@pytest.mark.parametrize("directory", ORDER)
def test_imports_point_one_way(directory):
    allowed = set(ORDER[: ORDER.index(directory) + 1]) - NEVER.get(directory, set())
    for name, path in iter_imports(directory):
        if name.startswith("sageserve"):
            assert (name.removeprefix("sageserve_") if "_" in name else "protos") in allowed, f"{path} imports {name}"
        assert directory in ONLY_IN.get(name, [directory]), f"{path} imports {name}"


def test_evaluating_needs_no_tensorflow():
    program = "import sys, sageserve_training.report, sageserve_training.alignment; print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("directory", ORDER[:-1])
def test_only_the_command_line_spells_settings_as_flags(directory):
    for path in (ROOT / directory).rglob("*.py"):
        without_commands = re.sub("`sageserve [^`]*`", "", path.read_text())
        assert not re.findall(r"(?<![\w-])--[a-z]+", without_commands), path


def test_the_stubs_are_not_stale(tmp_path):
    compiler = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", f"--python_out={tmp_path}"]
    subprocess.run([*compiler, "sageserve/v1/embedding.proto"], cwd=ROOT, check=True)
    describe = "import embedding_pb2; print(embedding_pb2.DESCRIPTOR.serialized_pb.hex())"
    fresh = subprocess.check_output([sys.executable, "-c", describe], cwd=tmp_path / "sageserve/v1", text=True)
    assert embedding_pb2.DESCRIPTOR.serialized_pb.hex() == fresh.strip(), "run `make stubs`"


def test_the_client_imports_only_grpc_protobuf_and_numpy():
    allowed = {"grpc", "google", "numpy", "sageserve", "sageserve_client", "hatchling", *sys.stdlib_module_names}
    for directory in "client", "protos":
        assert {name for name, _ in iter_imports(directory)} <= allowed | {"pandas"}  # only for to_frame
    program = "import sys, sageserve_client; print([n for n in sys.modules if n.startswith(('google.rpc', 'pandas'))])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
