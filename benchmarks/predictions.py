"""The rate of `export --predictions` beside that of `export`, on a graph of payments in Redis."""

import json
import shutil

from benchmarks import harness, typed_graphs
from tests.support.processes import Redis


def benchmark_prediction_export(divisor: int = 8) -> None:
    """`divisor` divides the graph's million nodes. The times include the start of each process."""
    tables = typed_graphs.ensure_payment_tables(divisor)
    directory = tables.with_name("prediction-export")
    models = directory / "models"
    if not models.exists():
        harness.time_command("train", tables, "--models", models, "--epochs", 1)
    shutil.rmtree(directory / "redis", ignore_errors=True)
    with Redis(directory / "redis") as redis:
        harness.time_command("load", tables, "--store", redis.url)
        for name, *options in ["vectors.parquet"], ["scores.parquet", "--predictions"], ["scores.csv", "--predictions"]:
            arguments = "export", directory / name, *options, "--store", redis.url, "--models", models, "--json"
            seconds, peak, output = min(harness.time_command(*arguments) for _ in range(2))
            row_count = json.loads(output)["nodes"]
            harness.report(
                f"export to {name}", rows=row_count, seconds=seconds, per_s=round(row_count / seconds), peak_mb=peak
            )
