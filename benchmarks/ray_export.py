"""`export --ray`: two one-core workers against one, and the memory and the rate of a task on a large graph."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

from benchmarks import graphs, harness
from sageserve import api
from sageserve.api.watching import Watcher
from sageserve_model_store.versions import ModelStore
from tests.support.network_namespace import PREFIX, is_isolated
from tests.support.processes import Redis
from tests.support.ray_cluster import RayCluster

_MODELS, _OUTPUT = harness.WORK_DIRECTORY / "ray-models", harness.WORK_DIRECTORY / "ray-output"
_CACHED_SHARE = 1 / 3  # of the features. Ray is for graphs that no worker's cache holds.


class _StopExport(Exception):
    pass


def run_isolated(part: str, benchmark: Callable[[], None]) -> Callable[[], None]:
    """Return a function that runs `benchmark` in a network namespace, as the tests of Ray do."""

    def run_part() -> None:
        with harness.use_both_cores():
            if is_isolated():
                return benchmark()
            subprocess.run([*PREFIX, sys.executable, "-m", "benchmarks", part], check=True)

    return run_part


def benchmark_scaling(shape: str = "arxiv-third") -> None:
    """The times are of the whole command. Each worker has one core, and Redis and the driver use the same two."""
    node_count, _, width, _ = graphs.SHAPES[shape]
    seconds = {}
    with _start_redis(shape) as redis:
        options = "--store", redis.url, "--models", _MODELS, "--cache-size", int(_CACHED_SHARE * 4 * width * node_count)
        harness.time_command("export", _OUTPUT.with_suffix(".parquet"), *options)  # compiles the kernels
        for worker_count in 1, 2:
            with _start_ray(worker_count) as cluster:
                redis_seconds = _read_cpu_seconds(redis)
                seconds[worker_count], _, _ = harness.time_command(
                    "export", _OUTPUT, *options, "--ray", cluster.address
                )
                harness.report(
                    f"{shape}, export on Ray, workers {worker_count}",
                    seconds=seconds[worker_count],
                    per_s=round(node_count / seconds[worker_count]),
                    speedup=seconds[1] / seconds[worker_count],
                    redis_cpu_s=_read_cpu_seconds(redis) - redis_seconds,
                )


def benchmark_task_memory(shape: str = "five-million", part_count: int = 2) -> None:
    """Start the whole export with one worker and the default cache, and stop it after `part_count` parts."""
    events: list[tuple[float, float, int]] = []  # the time, Redis's CPU seconds and the nodes, from the first task on
    figures: dict[str, Any] = {}

    def record_part(node_count: int, _: str = "") -> None:
        events.append((time.perf_counter(), _read_cpu_seconds(redis), node_count))
        if len(events) > part_count:
            workers = cluster.find_workers("ray::export_part") + cluster.find_workers("ray::IDLE")
            figures["task_peak_mb"] = round(max(map(_read_peak_megabytes, workers)))
            raise _StopExport

    def start_stage(name: str, _: int | None) -> Any:
        if name == "Listing nodes":
            figures["listed_per_s"] = time.perf_counter()
            return nullcontext(lambda *_: None)
        figures["listed_per_s"] = round(graphs.SHAPES[shape][0] / (time.perf_counter() - figures["listed_per_s"]))
        record_part(0)
        return nullcontext(record_part)

    with _start_redis(shape) as redis, _start_ray(1) as cluster, suppress(_StopExport):
        api.export(_OUTPUT, redis.url, _MODELS, ray=cluster.address, workers=1, watcher=Watcher(start_stage, print))
    (start, redis_start, _), (end, redis_end, node_count) = events[-2:]  # the last part, which starts no process
    figures |= {
        "per_s": round(node_count / (end - start)),
        "redis_us_per_node": 1e6 * (redis_end - redis_start) / node_count,
    }
    harness.report(f"{shape}, a task of an export on Ray", **figures)


@contextmanager
def _start_redis(shape: str) -> Iterator[Redis]:
    shutil.rmtree(_MODELS, ignore_errors=True)
    ModelStore(_MODELS).publish(harness.create_benchmark_model(graphs.SHAPES[shape][2]))
    with harness.start_loaded_redis(shape) as redis:
        os.sched_setaffinity(redis.process.pid, harness.CORES)
        yield redis


@contextmanager
def _start_ray(worker_count: int) -> Iterator[RayCluster]:
    shutil.rmtree(_OUTPUT, ignore_errors=True)
    with RayCluster(harness.WORK_DIRECTORY, worker_count, harness.CORES[:worker_count]) as cluster:
        os.environ.update(cluster.environment)
        yield cluster
    shutil.rmtree(_OUTPUT)


def _read_cpu_seconds(redis: Redis) -> float:
    usage = redis.client.info("cpu")
    return float(usage["used_cpu_sys"] + usage["used_cpu_user"])


def _read_peak_megabytes(worker: Any) -> float:
    return harness.read_resident_megabytes(SimpleNamespace(process=worker), "VmHWM")
