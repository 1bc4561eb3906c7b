"""Loading and updating, beside plain ZADDs; memory in Redis; and hubs."""

import io
import os
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import harness
from benchmarks.pressure import prepare_workload
from benchmarks.traffic import Workload, measure
from sageserve_client import Client, Nodes
from sageserve_tables.options import DataOptions
from sageserve_tables.staging import StagedGraph
from tests.support.processes import ROOT, Redis

_FIRST_RELEASE = "0a7e258"


def measure_plain_zadd(redis: Redis, edges: np.ndarray) -> float:
    """Both ends of each edge, through redis-py's pipeline."""
    pairs = edges.T.tolist()
    scores = np.random.default_rng(0).random(edges.shape[1]).tolist()
    started_at = time.perf_counter()
    pipeline = redis.client.pipeline(transaction=False)
    for index, ((a, b), score) in enumerate(zip(pairs, scores), 1):
        pipeline.zadd(f"plain:{a}", {b: score}).zadd(f"plain:{b}", {a: score})
        if index % 5000 == 0 or index == len(pairs):
            pipeline.execute()
    return len(pairs) / (time.perf_counter() - started_at)


def measure_zadd_rate(shape: str) -> float:
    """On the graph's first million edges at most. Its sets stay small, which favours the baseline."""
    with harness.start_empty_redis() as redis, harness.use_both_cores():
        return measure_plain_zadd(redis, np.load(harness.ensure_graph_file(shape))["edge_index"][:, :1_000_000])


def benchmark_load() -> None:
    for shape in harness.SHAPES:
        path = harness.ensure_graph_file(shape)
        plain = measure_zadd_rate(shape)
        with harness.use_both_cores():
            started_at = time.perf_counter()
            with StagedGraph(DataOptions(path)) as staged:
                staged.read()
            validation_seconds = time.perf_counter() - started_at
            edges = staged.summary.edges
        first_release_seconds = _time_first_release_load(path)
        with harness.start_empty_redis(shape) as redis:
            seconds, peak, _ = harness.time_command("load", path, "--store", redis.url)
            sets = redis.client.keys("sageserve:*:in:*")
            pipeline = redis.client.pipeline(transaction=False)
            for key in sets:
                pipeline.memory_usage(key, samples=0)
            harness.report(
                f"{shape}, load",
                seconds=seconds,
                edges_per_s=round(edges / seconds),
                times_the_first_release=first_release_seconds / seconds,
                share_of_plain_zadd=edges / seconds / plain,
                checking_share=validation_seconds / seconds,
                peak_mb=round(peak),
                bytes_per_edge_end=sum(pipeline.execute()) / (2 * edges),
                redis_mb=round(redis.client.info("memory")["used_memory"] / 1e6),
                redis=redis.client.info("server")["redis_version"],
            )


def _time_first_release_load(path: Path) -> float:
    if not (directory := harness.WORK_DIRECTORY / "first-release").exists():
        archive = subprocess.check_output(["git", "archive", "--format=zip", _FIRST_RELEASE], cwd=ROOT)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(directory)
    # With -S, since Python would otherwise find today's packages first.
    packages = [*map(str, directory.glob("*/")), sysconfig.get_path("purelib")]
    command = [*harness.BOTH_CORES, sys.executable, "-S", "-c", "from sageserve_cli.main import main; main()", "load"]
    for data in ROOT / "tests/fixtures/checkpoints", path:  # the first compiles its kernels
        with harness.start_empty_redis() as redis:
            started_at = time.perf_counter()
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(packages)}
            subprocess.run([*command, data, "--store", redis.url], env=environment, capture_output=True, check=True)
            seconds = time.perf_counter() - started_at
    return seconds


def benchmark_updates() -> None:
    for shape in harness.SHAPES:
        plain = measure_zadd_rate(shape)
        with (
            prepare_workload(shape) as (work, model, redis),
            harness.start_server(redis.url, model) as server,
            harness.start_other_server(
                harness.ensure_peer_python(), harness.PEER_SCRIPT, "serve", harness.ensure_graph_file("arxiv")
            ) as peer,
        ):
            batches = median(_add_and_remove(server.address, work, 100, 1000, 2) for _ in range(3))
            pairs = [
                (
                    _add_and_remove(server.address, work, 10_000, 1, 32),
                    measure(peer, "/Peer/Echo", [b""] * 8000, 32).rate,
                )
                for _ in range(3)
            ]
            harness.report(
                f"{shape}, UpdateGraph",
                batched_edges_per_s=round(1000 * batches),
                share_of_plain_zadd=1000 * batches / plain,
                single_edges_per_s=round(median(a for a, _ in pairs)),
                share_of_no_op=median(a / b for a, b in pairs),
            )


def _add_and_remove(address: str, work: Workload, calls: int, size: int, in_flight: int) -> float:
    """The rate of the calls that add. The removals put the graph back as it was."""
    changes = work.generate_edge_changes(calls, size)
    added = measure(address, "UpdateGraph", changes[: calls // 2], in_flight)
    measure(address, "UpdateGraph", changes[calls // 2 :], in_flight)
    return added.rate


def benchmark_hubs() -> None:
    count = 1_000_000
    edges = np.concatenate(
        [[np.zeros(count, int), np.arange(2, count + 2)], [np.ones(100, int), np.arange(2, 102)]], axis=1
    )
    np.savez(path := harness.WORK_DIRECTORY / "star.npz", x=np.ones((count + 2, 16), np.float32), edge_index=edges)
    with harness.start_empty_redis() as redis:
        harness.time_command("load", path, "--store", redis.url)
        with (
            harness.start_server(redis.url, harness.create_benchmark_model(16), "--no-warm", warm=False) as server,
            Client(server.address, timeout_seconds=300) as client,
        ):
            client.embed("500")
            times: dict[str, list[float]] = {"0": [], "1": []}
            for node in "01" * 300:
                started_at = time.perf_counter()
                client.embed(Nodes(node, np.random.default_rng().random(16)))  # so that it is computed each time
                times[node].append(1000 * (time.perf_counter() - started_at))
            redis.client.config_set("slowlog-log-slower-than", 1000)
            redis.client.config_set("slowlog-max-len", 100_000)
            redis.client.slowlog_reset()
            started_at = time.perf_counter()
            client.update(remove_nodes="0")
            seconds = time.perf_counter() - started_at
            assert client.info().edge_count == 100
            slowest_command_ms = max(entry["duration"] for entry in redis.client.slowlog_get(100_000)) / 1000
            harness.report(
                "a million-neighbour hub",
                hub_ms=median(times["0"]),
                degree_100_ms=median(times["1"]),
                removal_s=seconds,
                longest_redis_command_ms=slowest_command_ms,
            )
