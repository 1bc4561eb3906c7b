"""Training speed beside PyTorch Geometric, and accuracy on real graphs."""

import json
import shutil
import subprocess
import sys
import time
from itertools import islice
from statistics import mean, median

import numpy as np
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.breadth import list_real_graphs, read_graph
from sageserve_kernels.allocator import configure_for_training


def time_training_steps(path: str, options: str) -> None:
    from sageserve_tables.dataset import Dataset, Edges, Labels
    from sageserve_training.options import TrainOptions
    from sageserve_training.trainer import Trainer

    with np.load(path) as arrays:
        x = arrays["x"]
        y = arrays["y"]
        edges = np.ascontiguousarray(arrays["edge_index"].T, np.int32)
    labels = Labels(tuple(map(str, range(y.max() + 1))), np.ones(len(y), np.bool_), y)
    data = Dataset.create_dense(
        [b"%d" % row for row in range(len(x))],
        x,
        Edges.from_pairs(edges),
        labels=labels,
        split=np.zeros(len(x), np.int8),
    )
    for settings in json.loads(options):
        trainer = Trainer(data, TrainOptions(**{"aggregator": "mean", "epochs": 1} | settings))
        configure_for_training()  # as the command does
        steps = 10 if settings.get("aggregator", "mean") not in ("mean", "selfmean", "gcn") else 45
        times = [time.perf_counter() for _ in islice(trainer.run_epoch(0), steps)]
        assert trainer.step.experimental_get_tracing_count() == 1
        print(trainer.examples_per_step * (len(times) - 5) / (times[-1] - times[4]), flush=True)


def measure_training_rates(shape: str, *options: dict[str, object]) -> list[float]:
    command = [
        *harness.BOTH_CORES,
        sys.executable,
        "-m",
        "benchmarks.training",
        harness.ensure_graph_file(shape),
        json.dumps(options),
    ]
    return list(map(float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split()))


def benchmark_speed() -> None:
    """The peer's model has no dropout and no normalising, so neither has ours here."""
    for shape in harness.SHAPES:
        pairs = [
            (
                *measure_training_rates(shape, {"dropout": 0, "normalize": "none"}),
                harness.run_peer("train", harness.ensure_graph_file(shape))["nodes_per_s"],
            )
            for _ in range(3)
        ]
        ours, peer = map(median, zip(*pairs))
        harness.report(f"{shape}, training", per_s=round(ours), pyg_per_s=peer, ratio=median(a / b for a, b in pairs))


def benchmark_variants() -> None:
    options: list[dict[str, object]] = [
        {"aggregator": name} for name in ("mean", "selfmean", "gcn", "meanpool", "maxpool", "lstm")
    ]
    options += [{"objective": name} for name in ("contrastive", "paper")]
    for shape in harness.SHAPES:
        rates = {
            str(*option.values()): round(rate) for option, rate in zip(options, measure_training_rates(shape, *options))
        }
        harness.report(f"{shape}, training with the defaults, nodes/s", **rates)


def benchmark_memory() -> None:
    """The peak of `train`, less its peak on the demo's tiny graph, against the bytes of the graph's arrays."""
    shutil.rmtree(models := harness.WORK_DIRECTORY / "trained", ignore_errors=True)
    tiny = harness.ROOT / "cli/sageserve_cli/demo_data/graph"
    floor = min(harness.time_command("train", tiny, "--models", models, "--epochs", 1)[1] for _ in range(2))
    for shape in harness.SHAPES:
        seconds, peak, _ = harness.time_command(
            "train", path := harness.ensure_graph_file(shape), "--models", models, "--epochs", 1
        )
        arrays = path.stat().st_size / 1e6
        harness.report(
            f"{shape}, one epoch", seconds=seconds, peak_mb=peak, floor_mb=floor, times_arrays=(peak - floor) / arrays
        )


def benchmark_accuracy() -> None:
    """Default options and three seeds, through the command line. Two labels are scored by ROC AUC."""
    for directory in list_real_graphs():
        for name, options in ("supervised", ()), ("unsupervised", ("--unsupervised",)):
            shutil.rmtree(models := harness.WORK_DIRECTORY / "trained", ignore_errors=True)
            scores, seconds = [], []
            for seed in range(3):
                seconds.append(
                    harness.time_command("train", directory, "--models", models, "--seed", seed, *options)[0]
                )
                scores.append(
                    json.loads(harness.time_command("evaluate", directory, "--models", models, "--json")[2])["scores"]
                )
            metric = "roc_auc" if _count_labels(directory) == 2 else "accuracy"
            each = [round(score["model"][metric], 4) for score in scores]
            harness.report(
                f"{directory.name}, {name}",
                mean=mean(each),
                seeds=each,
                features_only=scores[0]["features_only"][metric],
                train_s=mean(seconds),
            )


def benchmark_alignment() -> None:
    """A classifier fitted on version 1's vectors of the train nodes, tried on later versions' test nodes."""
    from sklearn.linear_model import LogisticRegression

    from sageserve_model_store.versions import ModelStore
    from sageserve_tables.dataset import TEST, TRAIN
    from sageserve_training.embedder import Embedder
    from sageserve_training.training_graph import TrainingGraph

    directory = next(directory for directory in list_real_graphs() if directory.name == "cora")
    shutil.rmtree(models := harness.WORK_DIRECTORY / "aligned", ignore_errors=True)
    for options in ("--seed", 0), ("--seed", 1, "--align-to", 1), ("--seed", 1):
        harness.time_command("train", directory, "--models", models, *options)
    data = read_graph(directory)
    vectors = [
        Embedder(ModelStore(models).load(n), TrainingGraph(data)).embed(np.arange(len(data.ids))) for n in (1, 2, 3)
    ]
    labels = data.node_labels.values
    train = data.split == TRAIN
    test = data.split == TEST
    classifier = LogisticRegression(max_iter=1000).fit(vectors[0][train], labels[train])
    scores = (float(classifier.score(each[test], labels[test])) for each in vectors)
    harness.report("cora, alignment", **dict(zip(("version_1", "aligned", "not_aligned"), scores)))


def _count_labels(directory: object) -> int:
    return len(pq.read_table(f"{directory}/nodes.parquet", columns=["label"])[0].unique())


if __name__ == "__main__":
    time_training_steps(*sys.argv[1:])
