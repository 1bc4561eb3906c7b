"""The cost of the drift metrics: the rate of Predict with them, relative to a server with only the other metrics."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import harness, typed_graphs
from benchmarks.pressure import prepare_workload
from benchmarks.traffic import measure
from benchmarks.typed import generate_payments, serialize_request
from sageserve_graph_store.schema import Schema
from sageserve_model_store.drift.reference import DRIFT_REFERENCE, encode_references
from sageserve_model_store.drift.values import Group, read_columns
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from tests.support.commands import run_json
from tests.support.processes import Server, find_free_port

ROUNDS = 9
SCALE = float(os.environ.get("BENCH_SCALE", 1))
type Generator = Callable[[int, int], list[bytes]]  # from the counts of calls and of nodes per call to requests


def benchmark_drift_metrics() -> None:
    shape = harness.SHAPES[-1]
    with prepare_workload(shape) as (work, model, redis):
        inputs = NodeInputs(work.x[:10_000], np.zeros(10_000, np.uint64))
        values = read_columns(model, Schema.create_dense(work.x.shape[1]), model.spec.kinds[0], inputs)
        model.provenance[DRIFT_REFERENCE] = encode_references({Group(False, ""): values})
        generators = {"new": work.generate_new_requests, "stored": work.generate_stored_requests}
        _compare_servers(shape, redis.url, model, generators, batch_call_count=60)

    divisor, rng = round(8 / SCALE), np.random.default_rng(0)
    tables = typed_graphs.ensure_payment_tables(divisor)
    if not (models := tables.with_name("drift-models")).exists():
        harness.time_command("train", tables, "--models", models, "--epochs", 1)

    def generate_rows(call_count: int, size: int) -> list[bytes]:
        columns = (typed_graphs.generate_payment_columns(rng, size, divisor) for _ in range(call_count))
        return [serialize_request("Predict", nodes=generate_payments(rng, size, **each)) for each in columns]

    with harness.start_empty_redis() as redis:
        harness.time_command("load", tables, "--store", redis.url)
        _compare_servers("payments", redis.url, ModelStore(models).load(), {"new": generate_rows}, batch_call_count=20)


def _compare_servers(
    name: str, store: str, model: Model, generators: dict[str, Generator], batch_call_count: int
) -> None:
    """The servers alternate. `cpu_ratio` also counts the background work that is done between a server's rounds."""
    ports = find_free_port(), find_free_port()
    with ExitStack() as stack:
        servers = [
            stack.enter_context(
                harness.start_server(store, model, "--metrics-port", port, "--drift-half-life", seconds)
            )
            for port, seconds in zip(ports, (0, 3600))
        ]
        for source, generate in generators.items():
            for size, in_flight, call_count in (1, 32, 2000), (256, 2, batch_call_count):
                cpu_starts, rates = list(map(_read_cpu_ticks, servers)), []
                for _ in range(ROUNDS):
                    requests = generate(max(2, round(call_count * SCALE)), size)
                    rates.append([measure(server.address, "Predict", requests, in_flight).rate for server in servers])
                ticks_without, ticks_with = (_read_cpu_ticks(each) - start for each, start in zip(servers, cpu_starts))
                harness.report(
                    f"{name}, drift metrics, {size} {source} a call",
                    per_s=round(size * median(rate for _, rate in rates)),
                    rate_ratio=median(with_drift / without for without, with_drift in rates),
                    cpu_ratio=ticks_with / ticks_without,
                )
        assert run_json("drift", "--metrics-port", ports[1])["columns"][0]["drift"] is not None


def _read_cpu_ticks(server: Server) -> int:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])  # user and system time
