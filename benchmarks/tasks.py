"""Scores on real typed tasks, with default options and three seeds. BENCH_TASKS is the directory that holds them."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow.csv

from benchmarks import harness
from sageserve_client import Client, Nodes, UnavailableError
from sageserve_model_store.versions import ModelStore
from tests.support.processes import wait_until

SEEDS, K = 3, 20
_LABELLED: list[tuple[str, tuple[str, ...]]] = [
    (name, ()) for name in ("acm", "payments", "retail-invoices", "retail-lines", "flights")
]
_LABELLED += [("f1", ("--task", task)) for task in ("dnf", "top3", "position")]
_METRICS = "accuracy", "roc_auc", "pr_auc", "mae"


def benchmark_label_tasks() -> None:
    for name, options in _LABELLED:
        directory = Path(os.environ["BENCH_TASKS"], name)
        scores = []
        seconds = []
        for seed in range(SEEDS):
            models, train_seconds = _train_model(directory, seed, *options)
            scores.append(
                json.loads(harness.time_command("evaluate", directory, "--models", models, "--json")[2])["scores"]
            )
            seconds.append(train_seconds)
        figures = {
            f"{side} {metric}": mean(seed_scores[side][metric] for seed_scores in scores)
            for side in ("model", "network", "trees", "features_only")
            for metric in _METRICS
            if all(metric in seed_scores.get(side, {}) for seed_scores in scores)
        }
        figures |= {
            f"lowest {metric}": min(seed_scores["model"][metric] for seed_scores in scores)
            for metric in ("roc_auc", "pr_auc")
            if metric in scores[0]["model"]
        }
        harness.report(" ".join([name, *options[1:]]), **figures, train_s=mean(seconds), longest_train_s=max(seconds))


def benchmark_movielens() -> None:
    """Through `Search`, for MovieLens users who are not in the graph."""
    directory = Path(os.environ["BENCH_TASKS"], "movielens")
    shown, relevant = dict[int, list[str]](), dict[int, set[str]]()
    for row in pyarrow.csv.read_csv(directory / "held-out/new_users.csv").to_pylist():
        film = f"movie:{row['movieId']}"
        if row["part"] == "shown":
            shown.setdefault(row["userId"], []).append(film)
        else:
            relevant.setdefault(row["userId"], set()).add(film)
    ids = [f"user:new{user}" for user in relevant]
    queries = {
        name: Nodes(ids, neighbors=[shown[user][:max_shown] for user in relevant])
        for name, max_shown in (("four_fifths", None), ("five", 5))
    }
    _score_recommender(directory, queries, list(relevant.values()), exclude_neighbors=True)


def benchmark_next_items() -> None:
    """Through `Search`, for a shop's stored customers. A repeat purchase is a hit."""
    directory = Path(os.environ["BENCH_TASKS"], "retail-next-items")
    relevant = dict[str, set[str]]()
    for row in pyarrow.csv.read_csv(directory / "held-out/next.csv.gz").to_pylist():
        relevant.setdefault(f"user:{row['user_id']}", set()).add(f"item:{row['item_id']}")
    _score_recommender(directory, {"customers": Nodes(list(relevant))}, list(relevant.values()), False)


def _score_recommender(
    directory: Path, queries: dict[str, Nodes], relevant: list[set[str]], exclude_neighbors: bool
) -> None:
    """Each of `queries` has a user for each of `relevant`."""
    scores: dict[str, list[float]] = {name: [] for name in queries}
    with harness.start_empty_redis() as redis:
        harness.time_command("load", directory, "--store", redis.url)
        for seed in range(SEEDS):
            models, seconds = _train_model(directory, seed)
            with harness.start_server(redis.url, ModelStore(models).load()) as server, Client(server.address) as client:
                for name, users in queries.items():
                    search = partial(client.search, users, K, exclude_neighbors=exclude_neighbors)
                    matches = wait_until(search, 60, [UnavailableError]).ids
                    scores[name].append(mean(map(_compute_ndcg, matches, relevant, strict=True)))
    figures = {name: mean(seed_scores) for name, seed_scores in scores.items()}
    figures |= {f"lowest {name}": min(seed_scores) for name, seed_scores in scores.items()}
    harness.report(f"{directory.name}, NDCG@20", **figures, train_s=seconds)


def _compute_ndcg(ranked: list[str], relevant: set[str]) -> float:
    gains = 1 / np.log2(np.arange(2, K + 2))
    return float(sum(gain for gain, film in zip(gains, ranked) if film in relevant) / gains[: len(relevant)].sum())


def _train_model(directory: Path, seed: int, *options: str) -> tuple[Path, float]:
    shutil.rmtree(models := harness.WORK_DIRECTORY / "trained", ignore_errors=True)
    return models, harness.time_command("train", directory, "--models", models, "--seed", seed, *options)[0]
