"""Serving under pressure: a changing graph, a cold or small cache, large calls, overload, and metrics."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks import harness
from benchmarks.traffic import Workload, measure, run_concurrently, send
from sageserve_model_store.model import Model
from tests.support.processes import Redis, find_free_port

HEALTH = "/grpc.health.v1.Health/Check"
# A name, nodes per call, calls in flight and calls per round.
SINGLE, BATCH = ("one new node", 1, 32, 8000), ("256 new nodes", 256, 2, 200)


@contextmanager
def prepare_workload(shape: str) -> Iterator[tuple[Workload, Model, Redis]]:
    work = Workload.from_file(harness.ensure_graph_file(shape))
    with harness.start_loaded_redis(shape) as redis:
        yield work, harness.create_benchmark_model(work.x.shape[1]), redis


def benchmark_under_updates() -> None:
    for shape in harness.SHAPES:
        with prepare_workload(shape) as (work, model, redis), harness.start_server(redis.url, model) as server:
            for (name, size, in_flight, calls), edges_per_call in ((w, n) for w in (SINGLE, BATCH) for n in (10, 1)):
                shares = []
                for _ in range(3):
                    quiet = measure(server.address, "Embed", work.generate_new_requests(calls, size), in_flight)
                    changes = work.generate_edge_changes(20_000 // edges_per_call, edges_per_call)
                    added, removals = changes[: len(changes) // 2], changes[len(changes) // 2 :]
                    writes = partial(send, server.address, "UpdateGraph", added, 32, per_second=1000 / edges_per_call)
                    busy, written = run_concurrently(
                        send(server.address, "Embed", work.generate_new_requests(calls, size), in_flight),
                        lambda task, writes=writes: writes(until=task),
                    )
                    measure(server.address, "UpdateGraph", removals[: len(written.latencies)], 32)
                    shares.append(busy.rate / quiet.rate)
                harness.report(
                    f"{shape}, {name}, under updates of {edges_per_call}",
                    share_of_quiet=median(shares),
                    changes_per_s=round(written.rate * edges_per_call),
                )
            work.verify(model, measure(server.address, "Embed", work.generate_new_requests(2, 1), 1))


def benchmark_cold_and_small_caches() -> None:
    """A cold server's figure is for its first 5,000 nodes. The small cache is a tenth of the graph's bytes in Redis."""
    for shape in harness.SHAPES:
        with prepare_workload(shape) as (work, model, redis):
            tenth = redis.client.info("memory")["used_memory"] // 10
            for name, size, in_flight, _ in SINGLE, BATCH:

                def measure_rate(
                    address: str, nodes: int, size: int = size, in_flight: int = in_flight, model: Model = model
                ) -> float:
                    run = measure(address, "Embed", work.generate_new_requests(nodes // size, size), in_flight)
                    work.verify(model, run)
                    return run.rate * size

                with harness.start_server(redis.url, model, warm=False) as server:
                    cold = measure_rate(server.address, 5000)
                with (
                    harness.start_server(redis.url, model, "--cache-size", tenth) as server,
                    harness.start_other_server(
                        sys.executable, "-m", "benchmarks.baseline", redis.url, harness.WORK_DIRECTORY / "models"
                    ) as baseline,
                ):
                    measure_rate(server.address, 4000)
                    pairs = [(measure_rate(server.address, 2600), measure_rate(baseline, 1600)) for _ in range(3)]
                    resident = harness.read_resident_megabytes(server, "VmHWM")
                small, uncached = map(median, zip(*pairs))
                harness.report(
                    f"{shape}, {name}, cold and small cache",
                    baseline_per_s=round(uncached),
                    cold_per_s=round(cold),
                    cold_ratio=cold / uncached,
                    small_per_s=round(small),
                    small_ratio=median(a / b for a, b in pairs),
                    cache_mb=round(tenth / 1e6),
                    peak_mb_beside_cache=round(resident - tenth / 1e6),
                )


def benchmark_stalls() -> None:
    with prepare_workload(harness.SHAPES[0]) as (work, model, redis):
        for name, options, calls in ("4,096-node calls", (), 25), ("cache misses", ("--no-warm",), 1):
            with harness.start_server(redis.url, model, *options, warm=not options) as server:
                small = work.generate_stored_requests(1, 1) * 10_000
                measure(server.address, "Embed", small[:5], 1)
                probes = [
                    lambda task, method=method, requests=requests: send(
                        server.address, method, requests, 1, per_second=200, until=task
                    )
                    for method, requests in (("Embed", small), (HEALTH, [b""] * 10_000))
                ]
                _, embeds, checks = run_concurrently(
                    send(server.address, "Embed", work.generate_new_requests(calls, 4096), 1), *probes
                )
                figures = {
                    f"{kind}_p{p}_ms": run.get_latency_ms(p)
                    for kind, run in (("embed", embeds), ("health", checks))
                    for p in (50, 99)
                }
                harness.report(f"small calls beside {name}", **figures)


def benchmark_overload() -> None:
    """Offer five times the peak rate, in an open loop."""
    with prepare_workload(harness.SHAPES[0]) as (work, model, redis), harness.start_server(redis.url, model) as server:
        for size, in_flight, calls in (256, 2, 100), (32, 8, 600), (1, 32, 4000):
            requests = work.generate_new_requests(calls, size)
            peak = measure(server.address, "Embed", requests * 3, in_flight).rate
            flood = send(
                server.address,
                "Embed",
                requests * (40 if size > 1 else 8),
                200 if size > 32 else 2000,
                per_second=5 * peak,
                allow_refusals=True,
            )
            run, checks = run_concurrently(
                flood, lambda task: send(server.address, HEALTH, [b""] * 10_000, 1, per_second=20, until=task)
            )
            offered = (len(run.latencies) + run.refused.total()) / run.seconds / peak
            harness.report(
                f"overload, {size} a call",
                offered=offered,
                share_of_peak=run.rate / peak,
                refused=dict(run.refused),
                health_p99_ms=checks.get_latency_ms(99),
            )


def benchmark_workers_and_metrics() -> None:
    with prepare_workload(harness.SHAPES[-1]) as (work, model, redis):
        for label, first, second, cores in [
            ("metrics on", (), ("--metrics-port", find_free_port()), harness.SERVER_CORE),
            ("two workers", (), ("--workers", 2), harness.BOTH_CORES),
        ]:
            with (
                harness.start_server(redis.url, model, *first, cores=cores) as plain,
                harness.start_server(redis.url, model, *second, cores=cores) as other,
            ):
                for name, size, in_flight, calls in SINGLE, BATCH:
                    connections = 8 if label == "two workers" else 1
                    rates = [
                        [
                            measure(
                                server.address,
                                "Embed",
                                work.generate_new_requests(calls // 2, size),
                                max(in_flight, connections),
                                connections=connections,
                            ).rate
                            for server in (plain, other)
                        ]
                        for _ in range(7)
                    ]
                    harness.report(
                        f"{label}, {name}",
                        per_s=round(size * median(b for _, b in rates)),
                        ratio=median(b / a for a, b in rates),
                    )
