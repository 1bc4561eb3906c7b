"""The payments shape at its own size and at ten times that, with one model and default settings."""

import shutil

import numpy as np

from benchmarks import harness, typed, typed_graphs
from benchmarks.traffic import measure
from sageserve_model_store.versions import ModelStore

# A name, the method, the rows in a call, the calls in flight, and the number of calls.
_JOBS = (
    ("embed_256", "Embed", 256, 2, 60),
    ("predict_256", "Predict", 256, 2, 40),
    ("predict_1", "Predict", 1, 32, 3000),
    ("lone_predict", "Predict", 1, 1, 500),
    ("update_256", "UpdateGraph", 256, 2, 40),
)


def benchmark_sizes() -> None:
    model = ModelStore(typed.ensure_model(typed_graphs.ensure_payment_tables(), "payments", "default")).load()
    rng = np.random.default_rng(5)
    for divisor in 1, 0.1:
        name, tables = f"payments times {1 / divisor:g}", typed_graphs.ensure_payment_tables(divisor)
        with harness.start_empty_redis() as redis:
            seconds, peak, _ = harness.time_command("load", tables, "--store", redis.url)
            redis_megabytes = redis.client.info("memory")["used_memory"] / 1e6
            harness.report(f"{name}, load", seconds=seconds, peak_mb=peak, redis_mb=redis_megabytes)
            with harness.start_server(redis.url, model) as server:
                rates = {}
                for job, method, size, in_flight, call_count in _JOBS:
                    field = "upsert_nodes" if method == "UpdateGraph" else "nodes"
                    all_columns = (typed_graphs.generate_payment_columns(rng, size, divisor) for _ in range(call_count))
                    requests = [
                        typed.serialize_request(method, **{field: typed.generate_payments(rng, size, **columns)})
                        for columns in all_columns
                    ]
                    rates[f"{job}_per_s"] = size * measure(server.address, method, requests, in_flight).rate
                megabytes = harness.read_resident_megabytes(server)
                harness.report(name, warm_s=server.warm_seconds, resident_mb=megabytes, **rates)
        shutil.rmtree(harness.WORK_DIRECTORY / "redis-scratch")
