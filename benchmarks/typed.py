"""Typed graphs of a million nodes: new rows beside PyTorch Geometric, a timed stream, and recommendations."""

import asyncio
import itertools
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import grpc
import numpy as np
import pandas as pd
import safetensors.numpy
import uvloop

from benchmarks import harness, streams, typed_graphs
from benchmarks.traffic import SERVICE, Workload, measure
from sageserve.packed import CLIENT_MESSAGES as MESSAGES
from sageserve_client import Client, Nodes, UnavailableError
from sageserve_model_store.ranking.ranker import NEAREST_CANDIDATES
from sageserve_model_store.versions import ModelStore
from tests.support.processes import Redis, Server, wait_until

ROUNDS = 3
_PEER_SCRIPT = harness.PEER_SCRIPT.with_name("hetero_peer.py")
_ROW_JOBS = ("256 new rows", 256, 2, 40), ("one new row, 32 in flight", 1, 32, 1500), ("one call at a time", 1, 1, 500)
_NEW_IDS = itertools.count(time.time_ns())


def compare_with_peer() -> None:
    tables = typed_graphs.ensure_payment_tables()
    rng = np.random.default_rng(1)
    _import_peer_model()
    for model in "peer", "default":
        with _serve_tables(tables, "payments", model) as server, _start_peer(tables) as peer:
            for name, size, in_flight, calls in _ROW_JOBS:
                rates = []
                for _ in range(ROUNDS):
                    ours = [serialize_request("Embed", nodes=generate_payments(rng, size)) for _ in range(calls)]
                    theirs = [rng.choice(typed_graphs.PAYMENTS, size, replace=False).tobytes() for _ in range(calls)]
                    our_rate = measure(server.address, "Embed", ours, in_flight).rate
                    rates.append((size * our_rate, size * measure(peer, "/Peer/Embed", theirs, in_flight).rate))
                _report_pairs(f"typed, the {model} model, {name}", "ours_per_s", "pyg_per_s", rates)
            if model == "default":
                _report_client_overhead(server.address, rng)


def benchmark_timed_stream() -> None:
    """Each event is scored and then stored, with the default model."""
    tables = typed_graphs.ensure_payment_tables()
    rng = np.random.default_rng(2)
    with _serve_tables(tables, "payments", "default") as server, _start_peer(tables) as peer:
        with Client(server.address) as client:
            newest = np.datetime64(client.info().schema.newest_time.removesuffix("Z"), "s")
        times = (newest + np.timedelta64(seconds, "s") for seconds in itertools.count(1))

        def generate_events(count: int) -> list[tuple[bytes, bytes]]:
            rows = generate_payments(rng, count, at=np.array(list(itertools.islice(times, count))))
            return [
                (serialize_request("Predict", nodes=[row]), serialize_request("UpdateGraph", upsert_nodes=[row]))
                for row in rows
            ]

        for callers in 32, 128:
            rates = []
            for _ in range(ROUNDS):
                our_rate = uvloop.run(_score_and_store(server.address, events := generate_events(3000), callers))
                rates.append((our_rate, measure(peer, "/Peer/Echo", [score for score, _ in events], callers).rate))
            _report_pairs(f"timed stream, {callers} callers", "events_per_s", "no_op_calls_per_s", rates)
        rates = []
        for _ in range(ROUNDS):
            reads, updates = zip(*generate_events(3000))
            items = zip(streams.as_items("predict", reads), streams.as_items("update", updates))
            run = uvloop.run(streams.stream(server.address, streams.STREAM, [*itertools.chain.from_iterable(items)]))
            rates.append((run.rate / 2, uvloop.run(_score_and_store(server.address, generate_events(3000), 32))))
        _report_pairs("timed stream, one stream", "events_per_s", "from_32_callers_per_s", rates)


def benchmark_timed_hub() -> None:
    """A lone Predict for a new and for a stored payment, of merchants with a million and with a thousand."""
    rng, counts = np.random.default_rng(4), (1_000_000, 1000)
    tables = harness.WORK_DIRECTORY / "hub-tables"
    shutil.copytree(typed_graphs.ensure_payment_tables(), tables, dirs_exist_ok=True)
    merchants = rng.permutation(np.repeat([0, 1], counts))
    columns = typed_graphs.generate_payment_columns(rng, len(merchants)) | {"merchant": merchants}
    numbers = np.arange(len(merchants))
    pd.DataFrame(
        columns | {"id": numbers, "at": typed_graphs.START + numbers.astype("m8[s]"), "fraud": False}
    ).to_parquet(tables / "payments.parquet")
    with _serve_tables(typed_graphs.ensure_payment_tables(), "payments", "default", tables) as server:
        for merchant, count in enumerate(counts):
            new = generate_payments(rng, 500, merchant=np.full(500, merchant))
            stored = [{"id": f"payment:{number}"} for number in rng.choice(numbers[merchants == merchant], 500)]
            latencies = {
                name: measure(server.address, "Predict", [serialize_request("Predict", nodes=[row]) for row in rows], 1)
                for name, rows in (("new_ms", new), ("stored_ms", stored))
            }
            harness.report(
                f"a key with {count:,} events", **{name: run.get_latency_ms(50) for name, run in latencies.items()}
            )


def _start_peer(tables: Path) -> AbstractContextManager[str]:
    return harness.start_other_server(
        harness.ensure_peer_python(), _PEER_SCRIPT, "serve", tables.with_name("graph.npz")
    )


def _import_peer_model() -> None:
    """The import is checked against the peer's outputs on a small graph of the same shape."""
    if (models := harness.WORK_DIRECTORY / "models-payments-peer").exists():
        return
    tables = typed_graphs.ensure_payment_tables(400)
    weights, outputs, checkpoint = map(tables.with_name, ("weights.npz", "outputs.npz", "model.safetensors"))
    command = harness.ensure_peer_python(), _PEER_SCRIPT, "export", tables.with_name("graph.npz"), weights, outputs
    subprocess.run(command, check=True)
    safetensors.numpy.save_file(dict(np.load(weights)), checkpoint)
    options = "--data", tables, "--outputs", outputs, "--fanouts", "25,10", "--models", models
    harness.time_command("import-model", checkpoint, *options)


def _report_client_overhead(address: str, rng: np.random.Generator) -> None:
    """256 rows from a data frame through `Client`, beside a call that is already packed and never unpacked."""
    pairs = []
    with Client(address) as client:
        for _ in range(ROUNDS):
            frames = [pd.DataFrame(typed_graphs.generate_payment_columns(rng, 256)) for _ in range(20)]
            started_at = time.perf_counter()
            for frame in frames:
                client.predict(Nodes([f"payment:{next(_NEW_IDS)}" for _ in range(len(frame))], frame))
            milliseconds = 1000 * (time.perf_counter() - started_at) / len(frames)
            packed = [serialize_request("Predict", nodes=generate_payments(rng, 256)) for _ in frames]
            pairs.append((milliseconds, 1000 / measure(address, "Predict", packed, 1).rate))
    _report_pairs("typed, Predict for 256 rows", "client_ms", "packed_ms", pairs)


def benchmark_recommendations() -> None:
    rng = np.random.default_rng(3)

    def generate_users(count: int) -> Nodes:
        tastes = rng.integers(100, size=(count, 2)).repeat(5, axis=1).ravel()
        items = [
            [f"item:{item}" for item in user_items]
            for user_items in typed_graphs.sample_liked_items(rng, tastes).reshape(count, -1)
        ]
        return Nodes([f"user:new{next(_NEW_IDS)}" for _ in items], neighbors=items)

    def generate_searches(count: int) -> list[bytes]:
        users = generate_users(count).encode_fields()
        return [serialize_request("Search", nodes=[user], k=20, exclude_neighbors=True) for user in users]

    with _serve_tables(typed_graphs.ensure_rating_tables(), "ratings", "default") as server:
        started_at = time.perf_counter()
        with Client(server.address) as client:
            wait_until(lambda: client.search("user:1"), 1200, [UnavailableError])
            harness.report(
                "recommendations, index",
                seconds=time.perf_counter() - started_at,
                mb=harness.read_resident_megabytes(server),
            )
            _report_recall(client, generate_users(100))
        for name, in_flight in ("one call at a time", 1), ("32 in flight", 32):
            pairs = []
            for _ in range(ROUNDS):
                searches = generate_searches(1000)
                embeds = [serialize_request("Embed", nodes=[user]) for user in generate_users(1000).encode_fields()]
                runs = [
                    measure(server.address, *calls, in_flight) for calls in (("Search", searches), ("Embed", embeds))
                ]
                search, embed = (run.get_latency_ms(50) if in_flight == 1 else run.rate for run in runs)
                pairs.append((search, embed))
            unit = "median_ms" if in_flight == 1 else "per_s"
            _report_pairs(f"a new user's top 20, {name}", f"search_{unit}", f"embed_{unit}", pairs)
        _compare_search_with_peer(server, generate_searches)


def _compare_search_with_peer(server: Server, generate_searches: Callable[[int], list[bytes]]) -> None:
    """A lone top 20, beside the peer's lone call on the arXiv shape."""
    path = harness.ensure_graph_file("arxiv")
    work = Workload.from_file(path)
    with harness.start_other_server(harness.ensure_peer_python(), harness.PEER_SCRIPT, "serve", path) as peer:
        pairs = [
            (
                measure(server.address, "Search", generate_searches(600), 1).get_latency_ms(50),
                measure(peer, "/Peer/Embed", [row.tobytes() for row in work.sample_rows(600, 1)], 1).get_latency_ms(50),
            )
            for _ in range(ROUNDS)
        ]
    _report_pairs("a new user's top 20, beside PyG's lone call", "search_median_ms", "pyg_median_ms", pairs)


def _report_recall(client: Client, users: Nodes) -> None:
    """Against the same search with exact dot products, whose candidates `score_links` ranks. A tie counts as a hit."""
    items = client.embed([f"item:{number}" for number in range(typed_graphs.ITEMS)]).vectors
    dots = client.embed(users).vectors @ items.T
    recalls = {}
    for k in 10, 100, 1000:
        hits = []
        for row, found_scores in enumerate(client.search(users, k).scores):
            count = max(k, NEAREST_CANDIDATES)
            nearest = [f"item:{number}" for number in np.argpartition(-dots[row], count)[:count]]
            user = Nodes(users.ids[row], neighbors=users.neighbors[row])
            hits.append(np.mean(found_scores >= np.sort(client.score_links(user, nearest).scores)[-k] - 1e-5))
        recalls[f"at_{k}"] = float(np.mean(hits))
    harness.report("recommendations, recall", **recalls)


def ensure_model(tables: Path, graph: str, model: str) -> Path:
    if not (models := harness.WORK_DIRECTORY / f"models-{graph}-{model}").exists():
        seconds, peak, _ = harness.time_command("train", tables, "--models", models)
        harness.report(f"{graph}, training the {model} model", seconds=seconds, peak_mb=peak)
    return models


@contextmanager
def _serve_tables(tables: Path, graph: str, model: str, served_tables: Path | None = None) -> Iterator[Server]:
    """The graph and the model are made once, and kept between runs. The model is trained on `tables`."""
    models = ensure_model(tables, graph, model)
    graph = served_tables.name if served_tables else graph
    with Redis(harness.WORK_DIRECTORY / f"redis-{graph}", prefix=harness.CALLER_CORE) as redis:
        harness.time_command("load", served_tables or tables, "--store", redis.url, "--once")
        with harness.start_server(redis.url, ModelStore(models).load()) as server:
            harness.report(f"{graph}, start", warm_s=server.warm_seconds, mb=harness.read_resident_megabytes(server))
            yield server


def generate_payments(rng: np.random.Generator, count: int, **columns: np.ndarray) -> list[dict[str, Any]]:
    return Nodes(
        [f"payment:{next(_NEW_IDS)}" for _ in range(count)], typed_graphs.generate_payment_columns(rng, count) | columns
    ).encode_fields()


def serialize_request(method: str, **fields: Any) -> bytes:
    return bytes(getattr(MESSAGES, f"{method}Request")(**fields).SerializeToString())


async def _score_and_store(address: str, events: list[tuple[bytes, bytes]], callers: int) -> float:
    async with grpc.aio.insecure_channel(address) as channel:
        predict, update = (channel.unary_unary(SERVICE + method) for method in ("Predict", "UpdateGraph"))
        pending = iter(events)
        started_at = time.perf_counter()

        async def run_caller() -> None:
            for score, store in pending:
                await predict(score)
                await update(store)

        await asyncio.gather(*(run_caller() for _ in range(callers)))
        return len(events) / (time.perf_counter() - started_at)


def _report_pairs(name: str, first: str, second: str, pairs: list[tuple[float, float]]) -> None:
    firsts, seconds = zip(*pairs)
    harness.report(name, **{first: median(firsts), second: median(seconds)}, ratio=median(a / b for a, b in pairs))
