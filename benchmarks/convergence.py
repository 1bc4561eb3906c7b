"""How long training takes to reach an accuracy: beside PyTorch Geometric, and within a memory budget."""

import json
import shutil
import subprocess
import sys
import time
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness

_LEVEL_BELOW_BEST = 0.005
_CHECKED_NODES = 8192
_SCORING_BATCHES = 16


def benchmark_time_to_accuracy() -> None:
    """Start-up counts on both sides. Our checks on the validation nodes count too, and the peer's do not."""
    for shape in harness.SHAPES:
        path = harness.ensure_graph_file(f"{shape}-labelled")
        started_at = time.time()
        theirs = [(timestamp - started_at, accuracy) for timestamp, accuracy in harness.run_peer("learn", path)]
        level = max(accuracy for _, accuracy in theirs) - _LEVEL_BELOW_BEST
        started_at = time.time()
        output = subprocess.check_output([*harness.BOTH_CORES, sys.executable, "-m", "benchmarks.convergence", path])
        ours = [(timestamp - started_at, accuracy) for timestamp, accuracy in json.loads(output.splitlines()[-1])]
        our_s, pyg_s = (
            next((timestamp for timestamp, value in curve if value >= level), np.inf) for curve in (ours, theirs)
        )
        harness.report(
            f"{shape}, time to accuracy",
            level=level,
            ours_s=our_s,
            pyg_s=pyg_s,
            ratio=pyg_s / our_s,
            our_first_check_s=ours[0][0],
            our_last_check_s=ours[-1][0],
            our_last_accuracy=ours[-1][1],
        )


def benchmark_memory_budget() -> None:
    """Five million nodes in Redis, a tenth of them labelled: in parts within 2.5 GB, and read whole."""
    shape = "five-million-labelled"
    labels = harness.WORK_DIRECTORY / "labels.parquet"
    with np.load(harness.ensure_graph_file(shape)) as arrays:
        ids = np.flatnonzero(np.random.default_rng(0).random(len(arrays["y"])) < 0.1)
        pq.write_table(pa.table({"id": ids, "label": arrays["y"][ids]}), labels)
    with harness.start_loaded_redis(shape) as redis:
        for name, memory in ("in parts", "2.5GB"), ("whole", "20GB"):
            shutil.rmtree(models := harness.WORK_DIRECTORY / "trained", ignore_errors=True)
            source = labels, "--from-store", "--store", redis.url, "--models", models
            seconds, peak, _ = harness.time_command("train", *source, "--memory", memory)
            # In the same budget for both models, so on the same rows.
            _, scoring_peak, output = harness.time_command("evaluate", *source, "--memory", "4GB", "--json")
            scored = json.loads(output)
            harness.report(
                f"five million, training {name}",
                seconds=seconds,
                peak_mb=peak,
                accuracy=scored["scores"]["model"]["accuracy"],
                scored=scored["nodes"],
                scoring_peak_mb=scoring_peak,
            )


def _train_and_score_each_check(path: str) -> None:
    """Runs `sageserve train` with its defaults, and afterwards scores the model as it stood at each check."""
    from sageserve.api import training
    from sageserve_cli.main import sageserve

    checks = list[tuple[float, Any]]()
    datasets = list[Any]()
    import_fitting = training._import_fitting

    def import_and_watch() -> Any:
        fitting, device = import_fitting()

        class Watched(fitting.Trainer):  # type: ignore[name-defined, misc]
            def __init__(self, data: Any, *args: Any, **kwargs: Any) -> None:
                datasets.append((data, self))
                super().__init__(data, *args, **kwargs)

            def compute_validation_loss(self) -> Any:
                loss = super().compute_validation_loss()
                checks.append((time.time(), self.export_model()))
                return loss

        fitting.Trainer = Watched  # type: ignore[attr-defined]
        return fitting, device

    training._import_fitting = import_and_watch
    sageserve(["train", path, "--models", str(harness.WORK_DIRECTORY / "trained")], standalone_mode=False)

    from sageserve_tables.dataset import UNUSED, VAL
    from sageserve_training.samplers.batch import Seeds

    ((data, trainer),) = datasets
    rows = np.flatnonzero(data.split == VAL)[:_CHECKED_NODES]
    correct_counts = np.zeros(len(checks))
    for batch_rows in np.array_split(rows, _SCORING_BATCHES):
        batch = trainer.sampler.create_batch(Seeds(batch_rows, None, UNUSED))
        for check_index, (_, model) in enumerate(checks):
            value = model.predict_probabilities(trainer.network.embed(model.weights, batch).numpy()).argmax(axis=1)
            correct_counts[check_index] += (value == data.node_labels.values[batch_rows]).sum()
    print(
        json.dumps([(timestamp, count / len(rows)) for (timestamp, _), count in zip(checks, correct_counts.tolist())])
    )


if __name__ == "__main__":
    _train_and_score_each_check(sys.argv[1])
