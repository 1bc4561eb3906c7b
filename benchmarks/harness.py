"""The benchmark harness: a graph in Redis, models, and servers pinned to one core."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from benchmarks import graphs
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from tests.support.processes import ROOT, SAGESERVE, Process, Redis, Server, find_free_port, wait_until
from tests.support.samples import create_random_model

WORK_DIRECTORY = Path(os.environ.get("BENCH_FOLDER", ROOT / ".bench"))
CORES = sorted(os.sched_getaffinity(0))[:2]
# Each server has the first core. Its callers and Redis share the second.
SERVER_CORE, CALLER_CORE = (["taskset", "-c", str(core)] for core in CORES)
BOTH_CORES = ["taskset", "-c", ",".join(map(str, CORES))]
PEER_SCRIPT = Path(__file__).with_name("peer") / "pyg_peer.py"
_PEER_PACKAGES = "python=3.11 pyg-lib=*=cpu* pytorch_geometric grpcio uvloop pandas pyarrow scikit-learn"
SHAPES = os.environ.get("BENCH_SHAPES", "reddit arxiv").split()


def report(name: str, **figures: Any) -> None:
    """Print a result, and save it under `name` in results.json."""
    figures = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in figures.items()}
    print(f"{name}: " + ", ".join(f"{key} {value}" for key, value in figures.items()), flush=True)
    path = WORK_DIRECTORY / "results.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {name: figures}, indent=1))


def ensure_environment(name: str, packages: str) -> str:
    """Return the Python of a conda environment, which is created once and kept between runs."""
    if not (python := WORK_DIRECTORY / name / "bin/python").exists():
        subprocess.run(
            ["micromamba", "create", "-y", "-p", WORK_DIRECTORY / name, "-c", "conda-forge", *packages.split()],
            check=True,
        )
    return str(python)


def ensure_peer_python() -> str:
    return os.environ.get("PEER_PYTHON") or ensure_environment("peer", _PEER_PACKAGES)


def run_peer(*arguments: object, cores: Sequence[str] = BOTH_CORES) -> Any:
    return json.loads(subprocess.check_output([*cores, ensure_peer_python(), PEER_SCRIPT, *map(str, arguments)]))


def ensure_graph_file(shape: str) -> Path:
    if not (path := WORK_DIRECTORY / f"{shape}.npz").exists():
        if shape.endswith("-labelled"):
            arrays = graphs.generate_labelled(shape.removesuffix("-labelled"))
        else:
            arrays = graphs.generate_structured() if shape == "structured" else graphs.generate(shape)
        np.savez(path, **arrays)
    return path


def time_command(*arguments: object) -> tuple[float, float, str]:
    """Run a sageserve command on both cores. Return its seconds, peak megabytes and output."""
    started_at = time.perf_counter()
    # Through GNU time, because a direct child would inherit this process's own peak.
    command = ["time", "-f", "%M", "-o", WORK_DIRECTORY / "peak", *BOTH_CORES, SAGESERVE, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return time.perf_counter() - started_at, int((WORK_DIRECTORY / "peak").read_text()) * 1024 / 1e6, result.stdout


def read_resident_megabytes(process: Process, field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{process.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def read_total_pss_megabytes(process: Process) -> float:
    """Return the proportional set size of `process` and its children, which counts shared memory once."""
    pid = process.process.pid
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    lines = [
        line
        for process_id in [pid, *children]
        for line in Path(f"/proc/{process_id}/smaps_rollup").read_text().splitlines()
    ]
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


@contextmanager
def use_both_cores() -> Iterator[None]:
    os.sched_setaffinity(0, CORES)
    yield
    os.sched_setaffinity(0, CORES[1:])


def start_empty_redis(name: str = "scratch") -> Redis:
    shutil.rmtree(WORK_DIRECTORY / f"redis-{name}", ignore_errors=True)
    return Redis(WORK_DIRECTORY / f"redis-{name}", prefix=CALLER_CORE)


def create_benchmark_model(width: int, fanouts: tuple[int, ...] = (25, 10), aggregator: str = "mean") -> Model:
    return create_random_model(fanouts, aggregator, width, dim=256, labels=[str(label) for label in range(40)])


@contextmanager
def start_loaded_redis(shape: str) -> Iterator[Redis]:
    """Yield a Redis that holds the graph. It is loaded once, and kept between runs."""
    with Redis(WORK_DIRECTORY / f"redis-{shape}", prefix=CALLER_CORE) as redis:
        time_command("load", ensure_graph_file(shape), "--store", redis.url, "--once")
        yield redis


@contextmanager
def start_server(
    store: str, model: Model, *options: object, warm: bool = True, cores: Sequence[str] = SERVER_CORE
) -> Iterator[Server]:
    shutil.rmtree(models := WORK_DIRECTORY / "models", ignore_errors=True)
    ModelStore(models).publish(model)
    started_at = time.perf_counter()
    with Server(WORK_DIRECTORY, store, models, *options, prefix=cores) as server:
        server.ready_seconds = time.perf_counter() - started_at
        workers = int(options[options.index("--workers") + 1]) if "--workers" in options else 1
        wait_until(lambda: not warm or server.log.read_text().count(" warmed ") >= workers, 1200)
        server.warm_seconds = time.perf_counter() - started_at
        yield server
        server.stop()
    server.log.unlink()


@contextmanager
def start_other_server(*command: object) -> Iterator[str]:
    """Run `command` on the server core, with a free port as its last argument, and yield the address."""
    address = f"127.0.0.1:{(port := find_free_port())}"
    with ExitStack() as stack:
        stack.enter_context(Process([*SERVER_CORE, *command, port], WORK_DIRECTORY / "other.log", cwd=ROOT))
        channel = stack.enter_context(grpc.insecure_channel(address, [("grpc.max_reconnect_backoff_ms", 200)]))
        grpc.channel_ready_future(channel).result(300)
        yield address
