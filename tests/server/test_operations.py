"""Rollouts, overload, shutdown, workers and metrics."""

import http.server
import json
import os
import re
import signal
import socket
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sageserve.limits import Limits
from sageserve.v1 import embedding_pb2
from sageserve_client import Client, LimitExceededError, ModelError, ModelNotFoundError, PreconditionError
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.engine import Engine
from sageserve_graph_store.backends.sqlite import SqliteStore
from sageserve_model_store.versions import ModelStore
from tests.support.deployment import get_status
from tests.support.processes import SAGESERVE, Redis, find_free_port, is_healthy, wait_until
from tests.support.reference import assert_same_vectors
from tests.support.samples import create_random_graph, create_random_model, to_bare_nodes
from tests.support.serving import Caller, extract_vectors

ONE_NODE = embedding_pb2.EmbedRequest(nodes=[{"id": "n1"}])


def test_only_a_promotion_switches_models_and_no_call_fails_meanwhile(serve, rng):
    server, second = serve(create_random_graph(rng), create_random_model()), create_random_model(seed=1)
    expected = {version: server.graph.embed(model, ["n1"]) for version, model in ((1, server.model), (2, second))}

    def get_served_version(**options):
        response = server.embed_response(to_bare_nodes(["n1"]), **options)
        assert_same_vectors(extract_vectors(response), expected[response.model_version])
        return response.model_version

    assert server.models.publish(second) == 2
    assert (get_served_version(), get_served_version(model_version=2)) == (1, 2)
    for version, other in (2, 1), (1, 2):
        server.models.promote(version)
        wait_until(lambda version=version: get_served_version() == version)
        assert get_served_version(model_version=other) == other
    server.models.remove(2)
    wait_until(lambda: get_status(get_served_version, model_version=2) == "NOT_FOUND")


def test_a_promotion_and_a_rollback_do_not_wait_for_the_graph_to_be_preloaded(serve, rng, monkeypatch):
    may_finish, read_whole_graph = threading.Event(), GraphCache._read_whole_graph

    def read_slowly(self, threads):
        while not may_finish.wait(0.01):
            yield 0
        yield from read_whole_graph(self, threads)

    monkeypatch.setattr(GraphCache, "_read_whole_graph", read_slowly)
    server, second = serve(create_random_graph(rng), create_random_model()), create_random_model(seed=1)
    assert server.models.publish(second) == 2
    for version, model in (2, second), (1, server.model):
        server.models.promote(version)
        wait_until(lambda version=version: server.client.embed("n1").model_version == version)
        assert_same_vectors(server.client.embed("n1").vectors, server.graph.embed(model, ["n1"]))
    may_finish.set()


def test_a_version_that_is_rolled_back_during_its_warmup_is_never_served(serve, rng, monkeypatch, caplog):
    caplog.set_level("INFO")
    server, warm = serve(create_random_graph(rng), create_random_model()), Engine.warm
    wait_until(lambda: "warmed" in caplog.messages)
    withdrawn, rolled_back = create_random_model(seed=1), threading.Event()

    def roll_back_and_warm(self, threads):
        if self.model.id == withdrawn.id:
            server.models.promote(1)
            rolled_back.set()
        yield from warm(self, threads)

    monkeypatch.setattr(Engine, "warm", roll_back_and_warm)
    server.models.promote(server.models.publish(withdrawn))
    wait_until(rolled_back.is_set)
    wait_until(lambda: caplog.messages.count("warmed") == 2)
    server.models.promote(server.models.publish(create_random_model(seed=2)))
    wait_until(lambda: "model_switched" in caplog.messages)
    assert next(each.fields["model_version"] for each in caplog.records if each.message == "model_switched") == 3


def test_a_corrupt_or_incompatible_version_is_rejected_and_the_current_one_is_still_served(serve, rng, caplog):
    server = serve(create_random_graph(rng), create_random_model())
    incompatible, corrupt = (
        server.models.publish(create_random_model(width=3)),
        server.models.publish(create_random_model(seed=1)),
    )
    weights = server.models.directory / str(corrupt) / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ModelError, match="damaged"):
        server.models.promote(corrupt)
    for version in incompatible, corrupt:
        caplog.clear()
        (server.models.directory / "promoted").write_text(str(version))
        wait_until(lambda: "model_refused" in caplog.messages)
        assert server.client.embed("n1").model_version == 1
        with pytest.raises(ModelError):
            server.client.embed("n1", model_version=version)
    with pytest.raises(ModelNotFoundError):
        server.client.embed("n1", model_version=-1)


def test_a_full_queue_sheds_load_and_abandoned_calls_are_not_computed(serve, rng, monkeypatch):
    server = serve(create_random_graph(rng), create_random_model(), max_queue=10, warm=False)
    gate, computed, embed = threading.Event(), [], Engine.embed

    def run_blocked(self, request, *arguments):
        computed.append(request.nodes.size)
        gate.wait(60)
        return embed(self, request, *arguments)

    monkeypatch.setattr(Engine, "embed", run_blocked)
    first = server.stub.Embed.future(ONE_NODE)
    wait_until(lambda: computed)
    expired = [server.stub.Embed.future(ONE_NODE, timeout=0.5) for _ in range(3)]
    assert {call.code() for call in expired} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    calls = [server.stub.Embed.future(ONE_NODE) for _ in range(30)]
    wait_until(lambda: sum(call.done() for call in calls) >= 24)
    assert is_healthy(server.address)
    waiting = [call for call in calls if not call.done()]
    assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    waiting.pop().cancel()
    assert is_healthy(server.address) and server.send(remove_nodes=["nobody"])
    gate.set()
    assert all(call.result() for call in [first, *waiting])
    assert sum(computed) == 1 + len(waiting)


def test_a_bug_gives_internal_and_none_of_its_text(serve, rng, monkeypatch, caplog):
    server = serve(create_random_graph(rng), create_random_model(), warm=False)
    monkeypatch.setattr(Engine, "embed", lambda *_: int("private"))
    with pytest.raises(grpc.RpcError) as raised:
        server.embed(to_bare_nodes(["n1"]))
    assert raised.value.code() == grpc.StatusCode.INTERNAL
    assert caplog.records[0].fields["type"] == "ValueError"
    assert "private" not in raised.value.details() + str(caplog.records[0].fields)


def test_sigterm_drains_and_a_serving_process_has_no_tensorflow(deploy, tmp_path, cleanup):
    store = cleanup.enter_context(Redis(tmp_path / "redis"))
    server, caller = deploy(store.url).start("--log-format", "json", "--store-timeout", 60)
    assert caller.stub.Embed(ONE_NODE)
    assert not re.search(
        "tensorflow|lightgbm|faiss|duckdb|sklearn", Path(f"/proc/{server.process.pid}/maps").read_text()
    )
    store.signal(signal.SIGSTOP)
    in_flight = caller.stub.Embed.future(ONE_NODE)
    wait_until(lambda: not is_healthy(server.address))
    server.signal(signal.SIGTERM)
    wait_until(lambda: "draining" in server.log.read_text())
    store.signal(signal.SIGCONT)
    assert len(in_flight.result().embeddings) == 1
    assert server.process.wait(60) == 0
    assert {"serving", "not_serving", "draining"} <= {
        json.loads(line)["event"] for line in server.log.read_text().splitlines()
    }


def fetch_metrics(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name.removeprefix("sageserve_"), *sample.labels.values()): sample.value
        for f in families
        for sample in f.samples
    }


def test_workers_share_a_port_and_their_metrics_and_a_dead_one_is_replaced(deploy, shared_redis, tmp_path):
    deployment, metrics_port = deploy(shared_redis.url), find_free_port()
    server, _ = deployment.start("--workers", 2, "--metrics-port", metrics_port)
    pids = json.loads(wait_until(lambda: re.search(r"pids=(.*)", server.log.read_text()))[1])

    def call_over_new_connections():
        for _ in range(12):
            with closing(Caller(server.address)) as caller:
                deployment.change(caller)
                deployment.assert_served(caller)
                assert get_status(caller.embed, to_bare_nodes(["nobody"])) == "NOT_FOUND"

    call_over_new_connections()
    for workers in "1", "2":
        command = [*server.command[: server.command.index("--workers")], "--workers", workers]
        taken = subprocess.run(command, capture_output=True, text=True)
        assert (taken.returncode, "Choose another --port" in taken.stderr) == (1, True)
    os.kill(pids[0], signal.SIGKILL)
    wait_until(lambda: server.log.read_text().count(" serving ") == 3)
    call_over_new_connections()

    samples = wait_until(lambda: (values := fetch_metrics(metrics_port)).get(("cache_hits_total",)) and values)
    calls = {key[1:]: value for key, value in samples.items() if key[0] == "call_seconds_count"}
    assert calls == {("Embed", "OK"): 24, ("Embed", "NOT_FOUND"): 24, ("UpdateGraph", "OK"): 24}
    assert samples["model_version",] == 1 and samples["cache_bytes",] > 0 and ("log_lag_seconds",) in samples
    assert samples["batch_calls_sum", "update"] == samples["queue_wait_seconds_count", "update"] == 24
    assert samples["store_seconds_count", "commit"] >= 24
    assert server.stop() == 0
    assert not Path(f"/proc/{pids[1]}").exists()


def test_the_client_balances_over_the_addresses_behind_a_name_and_retries(deploy, shared_redis):
    deployment = deploy(shared_redis.url)
    first = deployment.start_in_process()
    deployment.models = ModelStore(deployment.directory / "other models")
    deployment.models.publish(create_random_model(seed=5))
    second = deployment.start_in_process()
    with Client(f"ipv4:{first.address},{second.address}") as client:
        seen = set()
        wait_until(lambda: seen.add(client.embed("n1").model_id) or len(seen) == 2)
        with ThreadPoolExecutor(1) as pool:
            stopping = pool.submit(second.__exit__)
            versions = [client.update(edges=[("n1", f"n{index}")]).graph_version for index in range(2, 50)]
            stopping.result()
    assert [int(version.split("-")[0]) for version in versions] == list(range(2, 50))


def test_traces_reach_a_collector(deploy, shared_redis, cleanup):
    bodies = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    collector = http.server.HTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    cleanup.callback(collector.shutdown)
    otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    _, caller = deploy(shared_redis.url).start("--trace", env=os.environ | otel)
    caller.stub.Embed(ONE_NODE, metadata=[("traceparent", f"00-{'ab' * 16}-{'cd' * 8}-01")])
    assert get_status(caller.embed, to_bare_nodes(["nobody"])) == "NOT_FOUND"
    wait_until(lambda: b"EmbeddingService/Embed" in (sent := b"".join(bodies)) and b"\xab" * 16 in sent)


def test_a_startup_error_is_one_line(deploy, shared_redis, tmp_path):
    deployment = deploy(shared_redis.url)
    deployment.models = ModelStore(tmp_path / "narrow")
    deployment.models.publish(create_random_model(width=3))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, fragment in [
            (["--store", f"redis://127.0.0.1:{find_free_port()}"], "is not answering"),
            (["--graph", "other"], "sageserve load"),
            (["--models", "nowhere"], "sageserve train"),
            (["--models", "narrow"], "takes 3 features; this graph has 5"),
            (["--metrics-port", taken.getsockname()[1]], "--metrics-port"),
        ]:
            base_options = [
                "--store",
                deployment.url,
                "--graph",
                deployment.settings.graph,
                "--models",
                "models",
                "--port",
                0,
            ]
            result = subprocess.run(
                [SAGESERVE, "serve", *map(str, base_options + options)], capture_output=True, text=True, cwd=tmp_path
            )
            assert (result.returncode, result.stderr.count("\n"), fragment in result.stderr) == (1, 1, True), (
                result.stderr
            )


def test_a_replacement_worker_serves_the_version_in_use_which_cannot_be_removed(deploy, shared_redis):
    deployment = deploy(shared_redis.url)
    server, _ = deployment.start("--workers", 2)
    pids = json.loads(wait_until(lambda: re.search(r"pids=(.*)", server.log.read_text()))[1])
    deployment.models.promote(deployment.models.publish(create_random_model(width=3)))
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(PreconditionError, match="still serving version 1"):
        deployment.models.remove(1)
    wait_until(lambda: server.log.read_text().count(" serving ") == 4)
    with closing(Caller(server.address)) as caller:
        deployment.assert_served(caller)
    log = server.log.read_text()
    assert log.count("worker_died") == 2 and "takes 3 features" in log


def test_a_cancelled_search_stops(serve, rng, monkeypatch):
    graph = create_random_graph(rng, 3000, 0)
    server = serve(graph | {"edges": [("n0", node[0]) for node in graph["nodes"]]}, create_random_model(), "sqlite")
    assert server.client.search("n0", exclude_neighbors=True).ids == [[]]
    gone, reads, read = threading.Event(), [], SqliteStore.read

    def run_blocked(self, query):
        if query.ends:
            reads.append(query)
            gone.wait(60)
        return read(self, query)

    monkeypatch.setattr(SqliteStore, "read", run_blocked)
    call = server.stub.Search.future(embedding_pb2.SearchRequest(nodes=[{"id": "n0"}], exclude_neighbors=True))
    wait_until(lambda: reads)
    call.cancel()
    assert is_healthy(server.address) and server.client.search("n1").ids
    gone.set()
    for _ in range(3):
        server.client.search("n1")
    assert len(reads) == 1


def test_explanations_past_the_size_of_a_message_are_refused(serve, rng):
    client = serve(create_random_graph(rng), create_random_model(), limits=Limits(max_message_bytes=5000)).client
    assert client.embed(["n1"] * 10, explain=True).samples[9]
    with pytest.raises(LimitExceededError, match="The explanations take"):
        client.embed(["n1"] * 200, explain=True)
