"""Everything else that users call: other models, stores and graphs, the clients, search, export and the commands."""

import asyncio
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.pressure import prepare_workload
from benchmarks.traffic import Workload, measure
from sageserve.api.datasets import read_dataset
from sageserve.api.watching import QUIET
from sageserve.packed import CLIENT_MESSAGES as MESSAGES
from sageserve_client import AsyncClient, Client, Nodes, UnavailableError
from sageserve_graph_store.schema import Schema
from sageserve_model_store.layers.ops import NUMPY
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from sageserve_search.filters import Selection
from sageserve_search.vector_index import TUNING_QUERIES, VectorIndex, sample_ids
from sageserve_tables.dataset import Dataset
from sageserve_tables.options import DataOptions
from tests.support.processes import Cluster, wait_until


def list_real_graphs() -> list[Path]:
    """Return the directories under BENCH_DATA that hold nodes.parquet and edges.parquet."""
    matches_found = sorted(path.parent for path in Path(os.environ.get("BENCH_DATA", "data")).glob("*/nodes.parquet"))
    if not matches_found:
        print("Set BENCH_DATA to a directory of graphs to measure on real ones.")
    return matches_found


def read_graph(directory: Path) -> Dataset:
    return read_dataset(DataOptions(directory, typed=False), QUIET, with_labels=True)


def measure_rates(name: str, store: str, work: Workload, model: Model, *options: object, scale: float = 1) -> None:
    with harness.start_server(store, model, *options) as server:
        single = measure(server.address, "Embed", work.generate_new_requests(int(6000 * scale), 1), 32)
        batch = measure(server.address, "Embed", work.generate_new_requests(int(100 * scale), 256), 2)
        work.verify(model, batch)
        harness.report(
            name,
            single_per_s=round(single.rate),
            batch_per_s=round(256 * batch.rate),
            warm_s=server.warm_seconds,
            resident_mb=round(harness.read_resident_megabytes(server)),
        )


def benchmark_models() -> None:
    with prepare_workload("arxiv") as (work, _, redis):
        for aggregator in "mean", "selfmean", "gcn", "max", "meanpool", "maxpool", "lstm":
            measure_rates(
                f"arxiv, {aggregator}",
                redis.url,
                work,
                harness.create_benchmark_model(128, aggregator=aggregator),
                scale=0.5,
            )
        for fanouts in (25,), (25, 10, 10):
            measure_rates(
                f"arxiv, K = {len(fanouts)}", redis.url, work, harness.create_benchmark_model(128, fanouts), scale=0.5
            )


def benchmark_stores() -> None:
    path, model = harness.ensure_graph_file("arxiv"), harness.create_benchmark_model(128)
    shutil.rmtree(directory := harness.WORK_DIRECTORY / "stores", ignore_errors=True)
    with Cluster(directory, prefix=harness.CALLER_CORE) as cluster:
        for name, url in ("SQLite", str(directory / "graph.sqlite")), ("Cluster", cluster.url):
            harness.report(f"arxiv, {name}, load", seconds=harness.time_command("load", path, "--store", url)[0])
            measure_rates(f"arxiv, {name}", url, work := Workload.from_file(path), model)
            with harness.start_server(url, model, "--no-warm", warm=False) as server:
                updates = measure(server.address, "UpdateGraph", work.generate_edge_changes(6000, 1), 32)
                harness.report(f"arxiv, {name}, single edges", per_s=round(updates.rate))


def benchmark_graphs() -> None:
    for directory in list_real_graphs():
        with harness.start_empty_redis() as redis:
            data = read_graph(directory)
            harness.time_command("load", directory, "--store", redis.url)
            work = Workload(data.features, data.edges.endpoints.T, [node.decode() for node in data.ids])
            measure_rates(
                directory.name, redis.url, work, harness.create_benchmark_model(data.features.shape[1]), scale=0.5
            )


def measure_median_ms(call: Callable[[int], object], count: int) -> float:
    times = []
    for index in range(count):
        started_at = time.perf_counter()
        call(index)
        times.append(time.perf_counter() - started_at)
    return 1000 * median(times)


def benchmark_clients() -> None:
    with (
        prepare_workload("arxiv") as (work, model, redis),
        harness.start_server(redis.url, model) as server,
        Client(server.address) as client,
    ):
        for size, count in (1, 300), (10_000, 3):
            new = [Nodes(*work.generate_node_columns(size)) for _ in range(count)]
            ids = [work.ids[rows].tolist() for rows in work.sample_rows(count, size)]
            calls = {
                "embed_new": lambda index, new=new: client.embed(new[index]),
                "embed_stored": lambda index, ids=ids: client.embed(ids[index]),
                "predict": lambda index, new=new: client.predict(new[index]),
                "score_links": lambda index, ids=ids: client.score_links(ids[index], ids[index - 1]),
                "get_nodes": lambda index, ids=ids: client.get_nodes(ids[index]),
                "update": lambda index, new=new: client.update(new[index]),
                "remove": lambda index, new=new: client.update(remove_nodes=new[index].ids),
                "info": lambda index: client.info(),
            }
            harness.report(
                f"client, {size:,} a call, ms",
                **{name: measure_median_ms(call, count) for name, call in calls.items()},
            )

        ratios = []
        for rows in work.sample_rows(9, 10_000):
            ids = work.ids[rows].tolist()
            chunks = ([{"id": node} for node in ids[start : start + 256]] for start in range(0, len(ids), 256))
            packed = [MESSAGES.EmbedRequest(nodes=nodes).SerializeToString() for nodes in chunks]
            client.embed(ids)  # so that neither side is the one to check states that the updates above have touched
            prepacked_seconds = measure(server.address, "Embed", packed, 3).seconds
            ratios.append(measure_median_ms(lambda _, ids=ids: client.embed(ids), 1) / 1000 / prepacked_seconds)
        harness.report("client, 10,000 stored ids", to_prepacked_calls=median(ratios))

        async def measure_async_rate() -> float:
            pending = iter([Nodes(*work.generate_node_columns(1)) for _ in range(6000)])
            started_at = time.perf_counter()
            async with AsyncClient(server.address) as concurrent:

                async def run_caller() -> None:
                    for nodes in pending:
                        await concurrent.embed(nodes)

                await asyncio.gather(*(run_caller() for _ in range(32)))
            return 6000 / (time.perf_counter() - started_at)

        harness.report("async client, 32 in flight", per_s=round(asyncio.run(measure_async_rate())))


def benchmark_search() -> None:
    path = harness.ensure_graph_file("structured")
    models = harness.WORK_DIRECTORY / "structured-models"
    if not ModelStore(models).list_versions():
        harness.time_command("train", path, "--models", models, "--unsupervised", "--epochs", 2)
    work = Workload.from_file(path)
    with (
        harness.start_loaded_redis("structured") as redis,
        harness.start_server(redis.url, ModelStore(models).load()) as server,
        Client(server.address) as client,
    ):
        before = harness.read_resident_megabytes(server)
        started_at = time.perf_counter()
        wait_until(lambda: client.search("0"), 600, [UnavailableError])
        build_seconds = time.perf_counter() - started_at
        added_mb = harness.read_resident_megabytes(server) - before
        units = NUMPY.normalize(client.embed(work.ids).vectors)
        queries = work.sample_rows(1, 500)[0]
        exact = list[np.ndarray]()
        matches_found = list[list[str]]()
        exact_ms = measure_median_ms(
            lambda query_index: exact.append(np.argpartition(-(units @ units[queries[query_index]]), 11)[:11]), 500
        )
        search_ms = measure_median_ms(
            lambda query_index: matches_found.append(client.search(int(queries[query_index])).ids[0]), 500
        )
        recall = np.mean([len(set(map(str, best)) & set(matches)) / 10 for best, matches in zip(exact, matches_found)])
        index_ms, index_recall = _measure_index(units, queries, exact)
        harness.report("search, the index alone", recall_at_10=index_recall, ms=index_ms, ratio=exact_ms / index_ms)
        delays = []
        for number, template in enumerate(client.get_nodes(queries[:20], neighbor_limit=10)):
            # With no more neighbours than the smallest fanout, a copy with no id has nearly the same vector.
            node = Nodes(
                [f"late{number}"],
                template.features + work.rng.standard_normal(len(template.features)),
                [template.neighbors],
            )
            anonymous_node = Nodes(None, node.features, node.neighbors)
            started_at = time.perf_counter()
            client.update(node)
            wait_until(
                lambda node=node, anonymous_node=anonymous_node: node.ids[0] in client.search(anonymous_node).ids[0], 10
            )
            delays.append(time.perf_counter() - started_at)
            client.update(remove_nodes=node.ids)
        started_at = time.perf_counter()
        wait_until(lambda: client.search("0").index_lag_seconds == 0, 600)
        harness.report(
            "search",
            recall_at_10=float(recall),
            search_ms=search_ms,
            exact_ms=exact_ms,
            ratio=exact_ms / search_ms,
            slowest_to_find_s=max(delays),
            sweep_s=time.perf_counter() - started_at,
            build_s=build_seconds,
            index_mb=round(added_mb),
        )


def _measure_index(units: np.ndarray, queries: np.ndarray, exact: list[np.ndarray]) -> tuple[float, float]:
    """Return the index's median milliseconds and recall, measured in this process like the exact search."""
    ids = [b"%d" % row for row in range(len(units))]
    index = VectorIndex(len(units), units.shape[1], 10**10, by_dot=False, schema=Schema.create_dense(units.shape[1]))
    matches_found = list[list[bytes]]()
    index.train([units[list(map(int, index.sample_training_ids(ids)))]])
    index.put(ids, units)
    index.tune(units[list(map(int, sample_ids(ids, TUNING_QUERIES)))])
    unfiltered = Selection()
    milliseconds = measure_median_ms(
        lambda query_index: matches_found.append(index.find_nearest(units[queries[query_index]], 11, unfiltered)[0]),
        500,
    )
    return milliseconds, float(
        np.mean([(len(set(best) & set(map(int, f))) - 1) / 10 for best, f in zip(exact, matches_found)])
    )


def benchmark_export() -> None:
    for shape in harness.SHAPES:
        with prepare_workload(shape) as (work, model, redis):
            shutil.rmtree(models := harness.WORK_DIRECTORY / "models", ignore_errors=True)
            ModelStore(models).publish(model)
            seconds, peak, _ = harness.time_command(
                "export", harness.WORK_DIRECTORY / "out.parquet", "--store", redis.url, "--models", models
            )
        ours = len(work.x) / seconds
        peer = harness.run_peer("infer", harness.ensure_graph_file(shape))["batch_256"]
        harness.report(
            f"{shape}, export",
            seconds=seconds,
            per_s=round(ours),
            pyg_per_s=peer,
            ratio=ours / peer,
            peak_mb=round(peak),
        )


def benchmark_commands() -> None:
    """Each command's seconds and peak memory, from Parquet tables. BENCH_SHAPES=arxiv10 is the ten-fold graph."""
    for shape in harness.SHAPES[-1:]:
        shutil.rmtree(directory := harness.WORK_DIRECTORY / "commands", ignore_errors=True)
        directory.mkdir()
        with np.load(harness.ensure_graph_file(shape)) as arrays:
            x, edges = arrays["x"], arrays["edge_index"]
            features = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
            pq.write_table(
                pa.table({"id": np.arange(len(x)), "label": arrays["y"], "features": features}),
                directory / "nodes.parquet",
                65_536,
            )
            pq.write_table(pa.table({"source": edges[0], "target": edges[1]}), directory / "edges.parquet")
        with harness.start_empty_redis() as redis:
            store = ("--store", redis.url)
            models = ("--models", directory / "models")
            for arguments in [
                ("load", directory, *store),
                ("train", directory, *models, "--epochs", 1),
                ("evaluate", directory, *models),
                ("export", directory / "out.parquet", *store, *models, "--cache-size", "10GB"),
                ("check", *store),
                ("dump", directory / "dump", *store),
            ]:
                seconds, peak, _ = harness.time_command(*arguments)
                harness.report(f"{shape}, {arguments[0]} command", seconds=seconds, peak_mb=round(peak))
            harness.report(f"{shape}, in Redis", mb=round(redis.client.info("memory")["used_memory"] / 1e6))
            measure_rates(
                f"{shape}, served",
                redis.url,
                Workload(x, edges),
                harness.create_benchmark_model(x.shape[1]),
                "--cache-size",
                "10GB",
            )
