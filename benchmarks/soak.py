"""Ten minutes of mixed calls, with memory watched: on a plain graph, and on an endless stream of timed rows."""

import time
from collections.abc import Sequence

import numpy as np

from benchmarks import harness
from benchmarks.traffic import Workload, measure, run_concurrently, send
from sageserve import api
from sageserve_client import Client, Nodes, streamed
from sageserve_graph_store.change_log import Retention
from sageserve_model_store.versions import ModelStore
from tests.support.processes import wait_until
from tests.support.record_datasets import PAYMENTS, create_payments, write_tables
from tests.support.reference import assert_same_vectors
from tests.support.samples import create_random_model

SECONDS = 600
_EVENTS_PER_STREAM = 2000
_RETAINED_EVENTS = 20_000
# Redis grows until it holds the maximum number of request ids. That must happen by the middle of the run.
_MIN_EVENTS = 2 * Retention().request_ids


def run_soak() -> None:
    rng = np.random.default_rng(0)
    edges = np.unique(np.sort(rng.integers(15_000, size=(120_000, 2))), axis=0)
    np.savez(
        path := harness.WORK_DIRECTORY / "soak.npz",
        x=rng.standard_normal((15_000, 64), np.float32),
        edge_index=edges[edges[:, 0] != edges[:, 1]].T,
    )
    work = Workload.from_file(path)
    models = [create_random_model((25, 10), width=64, dim=128, seed=seed) for seed in (0, 1)]
    with harness.start_empty_redis("soak") as redis:
        harness.time_command("load", path, "--store", redis.url)
        with (
            harness.start_server(redis.url, models[0], "--cache-size", "100MB", "--metrics-port", 0) as server,
            Client(server.address) as client,
        ):
            versions = ModelStore(harness.WORK_DIRECTORY / "models")
            memory = []
            calls = 0
            end = time.monotonic() + SECONDS
            versions.publish(models[1])
            while time.monotonic() < end:
                if len(memory) % 8 == 0:
                    versions.promote(3 - versions.get_promoted_version())
                changes = work.generate_edge_changes(600, 5)
                nodes = Nodes(*work.generate_node_columns(100))
                client.update(nodes)
                runs = run_concurrently(
                    send(server.address, "Embed", work.generate_new_requests(2000, 1), 32),
                    lambda _: send(server.address, "Embed", work.generate_new_requests(5, 1000), 1),
                    lambda _, changes=changes: send(server.address, "UpdateGraph", changes[:300], 4),
                    lambda _: send(server.address, "Search", work.generate_new_requests(50, 1), 1),
                )
                runs.append(measure(server.address, "UpdateGraph", changes[300:], 4))
                client.update(remove_nodes=nodes.ids)
                calls += sum(len(run.latencies) for run in runs)
                memory.append(harness.read_resident_megabytes(server))
            expected_version = versions.get_promoted_version()
            wait_until(lambda: client.info().model_version == expected_version)
            work.verify(
                models[expected_version - 1], measure(server.address, "Embed", work.generate_new_requests(2, 1), 1)
            )
            fifths = _compute_medians_by_fifth(memory)
            harness.report(
                "soak",
                calls=calls,
                promotions=server.log.read_text().count("model_switched"),
                resident_mb_by_fifth=fifths,
            )
            assert fifths[-1] < 1.15 * fifths[1], "memory grew"


def run_typed_soak() -> None:
    """Payments are scored and stored on streams, by two workers that share a cache and remove the oldest."""
    rows = create_payments(_EVENTS_PER_STREAM).assign(time=np.arange(_EVENTS_PER_STREAM))
    tables = write_tables(harness.WORK_DIRECTORY / "soak-tables", PAYMENTS, payments=rows)
    models = harness.WORK_DIRECTORY / "soak-models"
    harness.time_command("train", tables, "--models", models, "--keep", _RETAINED_EVENTS)
    options = "--workers", 2, "--keep", _RETAINED_EVENTS, "--cache-size", "100MB"
    with harness.start_empty_redis("soak") as redis:
        harness.time_command("load", tables, "--store", redis.url)
        with (
            harness.start_server(redis.url, ModelStore(models).load(), *options, cores=harness.BOTH_CORES) as server,
            Client(server.address) as client,
        ):
            memory = []
            in_redis = []
            nodes = []
            end = time.monotonic() + SECONDS
            events = len(rows)
            while time.monotonic() < end or events < _MIN_EVENTS:
                arriving = [_create_payment(number) for number in range(events, events + _EVENTS_PER_STREAM)]
                with Client(server.address) as caller:  # a new connection, which either worker may take
                    items = (item(row) for row in arriving for item in (streamed.predict, streamed.update))
                    errors = [result for result in caller.stream(items) if isinstance(result, Exception)]
                assert not errors, errors[0]
                events += len(arriving)
                memory.append(harness.read_total_pss_megabytes(server))
                in_redis.append(redis.client.info("memory")["used_memory"] / 1e6)
                nodes.append(client.info().node_count)
            _assert_agrees_with_a_cold_engine(client, redis.url, events)
    levels = {
        "server_mb": _compute_medians_by_fifth(memory),
        "redis_mb": _compute_medians_by_fifth(in_redis),
        "nodes": _compute_medians_by_fifth(nodes),
    }
    harness.report("typed soak, by fifth", events=events, **levels)
    for name, fifths in levels.items():
        assert fifths[-1] < 1.15 * fifths[2], f"{name} grew"


def _create_payment(number: int) -> Nodes:
    """Cards come and go, so that their nodes must expire too."""
    values = {"time": number, "card": f"c{number // 50}-{number % 7}", "shop": f"s{number % 20}", "amount": number % 90}
    return Nodes(f"payment:{number}", values)


def _assert_agrees_with_a_cold_engine(client: Client, store: str, events: int) -> None:
    newest = [f"payment:{number}" for number in range(events - 200, events)]
    with api.LocalClient(store, harness.WORK_DIRECTORY / "models") as cold:
        assert_same_vectors(client.embed(newest).vectors, cold.embed(newest).vectors)


def _compute_medians_by_fifth(readings: Sequence[float]) -> list[int]:
    return [round(float(np.median(part))) for part in np.array_split(np.array(readings), 5)]
