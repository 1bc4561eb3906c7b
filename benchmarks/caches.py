"""Speed against the size of the cache, beside PyTorch Geometric; restarts and rollouts; and five million nodes."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean, median
from typing import NamedTuple

from benchmarks import harness
from benchmarks.pressure import prepare_workload
from benchmarks.traffic import Workload, measure, run_concurrently, send
from sageserve_client import Client
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from tests.support.processes import Server, wait_until
from tests.support.samples import create_random_model

ROUNDS = 3
# A shape, its cache size or None for the default, and the number of workers that share it and the core.
TABLE = [
    ("million", None, 1),
    ("million", "800MB", 1),
    ("million", "1GB", 4),
    ("million", "100MB", 1),
    ("reddit", "1GB", 1),
]
CURVES = {
    "million": "50MB 200MB 400MB 550MB 650MB 700MB 750MB 1.5GB".split(),  # noqa: SIM905
    "reddit": "100MB 300MB 500MB 650MB 800MB 1.2GB 1.5GB".split(),  # noqa: SIM905
}


class Testbed(NamedTuple):
    shape: str
    work: Workload
    model: Model
    store: str
    peer: str

    @contextmanager
    def start_server(self, size: str | None, workers: int = 1) -> Iterator[Server]:
        options = ["--workers", workers, *(["--cache-size", size] if size else [])]
        with harness.start_server(self.store, self.model, *options) as server:
            started_at = time.perf_counter()
            while time.perf_counter() < started_at + 6:  # lets an undersized cache learn the access frequencies
                self.measure_rate(server, workers, calls=40)
            yield server

    def measure_rate(self, server: Server, workers: int = 1, calls: int = 120, model: Model | None = None) -> float:
        connections = 1 if workers == 1 else 4 * workers  # a connection stays with one worker
        run = measure(
            server.address,
            "Embed",
            self.work.generate_new_requests(calls, 256),
            max(2, connections),
            connections=connections,
        )
        self.work.verify(model or self.model, run)
        return 256 * run.rate

    def estimate_calls_per_second(self, server: Server, workers: int) -> int:
        """Return the call count that makes a round take about a second at this cache size."""
        return max(20, round(self.measure_rate(server, workers, calls=20) / 256))

    def compare_with_peer(self, server: Server, workers: int = 1) -> dict[str, float]:
        pairs = []
        calls = self.estimate_calls_per_second(server, workers)
        for _ in range(ROUNDS):
            theirs = measure(self.peer, "/Peer/Embed", [rows.tobytes() for rows in self.work.sample_rows(40, 256)], 2)
            pairs.append((self.measure_rate(server, workers, calls), 256 * theirs.rate))
        ours, peer = map(median, zip(*pairs))
        return {"per_s": round(ours), "pyg_per_s": round(peer), "ratio": median(a / b for a, b in pairs)}

    def measure_share_under_updates(self, server: Server, workers: int) -> dict[str, float]:
        """1,000 edge changes a second, in calls of ten."""
        shares = []
        connections = 1 if workers == 1 else 4 * workers
        calls = self.estimate_calls_per_second(server, workers)
        for _ in range(ROUNDS):
            quiet = self.measure_rate(server, workers, calls)
            changes = self.work.generate_edge_changes(3000, 10)
            added, removals = changes[:1500], changes[1500:]
            busy, written = run_concurrently(
                send(
                    server.address,
                    "Embed",
                    self.work.generate_new_requests(calls, 256),
                    max(2, connections),
                    connections=connections,
                ),
                lambda task, added=added: send(server.address, "UpdateGraph", added, 32, per_second=100, until=task),
            )
            measure(server.address, "UpdateGraph", removals[: len(written.latencies)], 32)
            shares.append(256 * busy.rate / quiet)
        return {"share_under_updates": median(shares), "changes_per_s": round(10 * written.rate)}


@contextmanager
def start_testbed(shape: str) -> Iterator[Testbed]:
    with (
        prepare_workload(shape) as (work, model, redis),
        harness.start_other_server(
            harness.ensure_peer_python(), harness.PEER_SCRIPT, "serve", harness.ensure_graph_file(shape)
        ) as peer,
    ):
        yield Testbed(shape, work, model, redis.url, peer)


def benchmark_cache_sizes() -> None:
    only = os.environ.get("BENCH_ROWS")
    rows = [TABLE[int(number)] for number in only.split()] if only else TABLE
    for shape in dict.fromkeys(row[0] for row in rows):
        with start_testbed(shape) as testbed:
            for _, size, workers in (row for row in rows if row[0] == shape):
                with testbed.start_server(size, workers) as server:
                    harness.report(
                        f"{shape}, cache {size or 'default'}, {workers} workers",
                        **testbed.compare_with_peer(server, workers),
                        **testbed.measure_share_under_updates(server, workers),
                        warm_s=server.warm_seconds,
                        memory_mb=round(harness.read_total_pss_megabytes(server)),
                    )


def benchmark_cache_curve() -> None:
    for shape, sizes in CURVES.items():
        with start_testbed(shape) as testbed:
            for size in sizes:
                with testbed.start_server(size) as server:
                    figures = testbed.compare_with_peer(server)
                    harness.report(
                        f"{shape}, curve, {size}",
                        **figures,
                        peak_mb=round(harness.read_resident_megabytes(server, "VmHWM")),
                    )


def benchmark_rollout() -> None:
    """The share of the full rate in each second of a restart, and after a promotion, under calls that never pause."""
    with start_testbed("million") as testbed:
        started_at = time.perf_counter()
        with harness.start_server(testbed.store, testbed.model, warm=False) as server:
            timeline = _measure_rate_timeline(testbed, server, started_at, 32)
            wait_until(lambda: " warmed " in server.log.read_text(), 600)
            full = median(testbed.measure_rate(server, calls=60) for _ in range(9))
            reached = _find_time_to_full_rate(timeline, full)
            harness.report("million, restart under load", full_per_s=round(full), full_speed_after_s=reached)

            memory_before = harness.read_resident_megabytes(server)
            versions = ModelStore(harness.WORK_DIRECTORY / "models")
            versions.promote(versions.publish(successor := create_random_model((25, 10), width=128, dim=256, seed=1)))
            started_at = time.perf_counter()
            with Client(server.address) as client:
                while client.info().model_version == 1:
                    measure(server.address, "Embed", testbed.work.generate_new_requests(20, 256), 2)
            switched = time.perf_counter() - started_at
            timeline = _measure_rate_timeline(testbed._replace(model=successor), server, started_at, 20)
            harness.report(
                "million, rollout under load",
                switched_after_s=switched,
                full_speed_after_s=_find_time_to_full_rate(timeline, full),
                added_mb=round(harness.read_resident_megabytes(server) - memory_before),
            )


def _measure_rate_timeline(
    testbed: Testbed, server: Server, started_at: float, seconds: float
) -> list[tuple[float, float]]:
    timeline = []
    while (now := time.perf_counter() - started_at) < seconds:
        timeline.append((now, testbed.measure_rate(server, calls=40)))
    print("  seconds: nodes/s  " + ", ".join(f"{elapsed:.0f}: {rate:,.0f}" for elapsed, rate in timeline[::2]))
    return timeline


def _find_time_to_full_rate(timeline: list[tuple[float, float]], full: float) -> float:
    """Return the first time at which the mean of three consecutive rates exceeds 90% of `full`."""
    for start, (elapsed, _) in enumerate(timeline):
        if fmean(rate for _, rate in timeline[start : start + 3]) > 0.9 * full:
            return elapsed
    return float("inf")


def benchmark_large_export() -> None:
    with start_testbed("million") as testbed:
        _export(testbed, None, "100MB")


def benchmark_five_million() -> None:
    with harness.start_empty_redis("five-million") as redis:
        seconds, peak, _ = harness.time_command("load", harness.ensure_graph_file("five-million"), "--store", redis.url)
        in_redis = redis.client.info("memory")["used_memory"] / 1e6
        harness.report("five-million, load", seconds=seconds, peak_mb=round(peak), redis_mb=round(in_redis))
    with start_testbed("five-million") as testbed:
        with testbed.start_server("4GB") as server:
            figures = testbed.compare_with_peer(server)
            peak = harness.read_resident_megabytes(server, "VmHWM")
            harness.report("five-million, cache 4GB", **figures, warm_s=server.warm_seconds, peak_mb=round(peak))
        _export(testbed, "4GB")


def _export(testbed: Testbed, *sizes: str | None) -> None:
    shutil.rmtree(models := harness.WORK_DIRECTORY / "models", ignore_errors=True)
    ModelStore(models).publish(testbed.model)
    peer = harness.run_peer("infer", harness.ensure_graph_file(testbed.shape))["batch_256"]
    for size in sizes:
        options = ["--store", testbed.store, "--models", models, *(["--cache-size", size] if size else [])]
        seconds, peak, _ = harness.time_command("export", out := harness.WORK_DIRECTORY / "out.parquet", *options)
        out.unlink()
        rate = len(testbed.work.x) / seconds
        figures = {"seconds": seconds, "per_s": round(rate), "pyg_per_s": peer, "ratio": rate / peer}
        harness.report(f"{testbed.shape}, export, cache {size or 'default'}", **figures, peak_mb=round(peak))
