"""Drift metrics from real servers, the command that prints them, and the files in deploy/ that read them."""

import json
import random
import re
import threading
import urllib.request
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from prometheus_client import start_http_server
from prometheus_client.parser import text_string_to_metric_families

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import UnavailableError
from sageserve.v1 import embedding_pb2
from sageserve_client import Client, Nodes
from sageserve_graph_store.opening import StoreSettings
from sageserve_model_store.drift.reference import DRIFT_REFERENCE
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from sageserve_server.drift.sampler import CallSampler
from sageserve_server.metrics import Metrics
from sageserve_server.ports import reserve_port
from sageserve_server.server import run_server
from sageserve_server.settings import ServerSettings
from tests.support.commands import run, run_json
from tests.support.processes import ROOT, Server, find_free_port, wait_until
from tests.support.record_datasets import write_tables
from tests.support.serving import Caller

LAYOUT = '[nodes.payment]\nfile = "payments.csv"\ntime = "time"\nlinks = { card = "card" }\n'
FEATURES = [f"f{index}" for index in range(120)]


def generate_payments(rng, count):
    return pd.DataFrame(
        {
            "amount": rng.lognormal(3, 1, count).round(2),
            "age": np.where(rng.random(count) < 0.1, np.nan, rng.integers(18, 80, count)),
            "channel": rng.choice(["webshop", "tablet", "kiosk"], count, p=[0.6, 0.3, 0.1]),
            "country": rng.choice(["Norway", "Perú"], count),
            "card": rng.integers(300, size=count),
        }
    )


def to_nodes(payments):
    return Nodes([f"payment:new{index}" for index in range(len(payments))], payments)


@pytest.fixture(scope="module")
def payments(tmp_path_factory):
    """A loaded graph of events, and a trained model."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("payments")
    table = generate_payments(rng, 3000).assign(id=range(3000), time=pd.date_range("2024", periods=3000, freq="h"))
    write_tables(directory, LAYOUT, payments=table.assign(label=np.where(table.amount > 60, "fraud", "ok")))
    model = api.train(directory, directory / "models", dim=8, fanouts=[2, 2], epochs=1, watcher=QUIET).model
    api.load(directory, directory / "graph.db", watcher=QUIET)
    settings = ServerSettings(StoreSettings(str(directory / "graph.db")), directory / "models", port=0)
    return SimpleNamespace(table=table, model=model, settings=settings)


@pytest.fixture
def monitor(cleanup):
    """Start a server with metrics in this process. Return its address and its metrics port."""

    def start(settings):
        metrics, stop, ports = Metrics(settings), threading.Event(), []
        listener = start_http_server(0, "127.0.0.1", metrics.registry)[0]
        (thread := threading.Thread(target=run_server, args=(settings, stop, ports.append, metrics))).start()
        for callback in listener.server_close, listener.shutdown, thread.join, stop.set:
            cleanup.callback(callback)
        return f"127.0.0.1:{wait_until(lambda: ports)[0]}", listener.server_port

    return start


def wait_for_report(port, row_count, *options):
    """Return the columns by name, worst first, and the scores, once `row_count` rows have been counted."""

    def read_report():
        report = run_json("drift", "--metrics-port", port, *options)
        return report if report["columns"] and report["columns"][0]["sample_size"] >= 0.95 * row_count else None

    report = wait_until(read_report)
    return {row["column"]: row for row in report["columns"]}, {row["score"]: row for row in report["scores"]}


def scrape(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()


def test_rows_like_those_of_training_show_no_drift(payments, monitor, rng):
    address, port = monitor(payments.settings)
    assert "no recent calls" in run("drift", "--metrics-port", port)
    with Client(address) as client:
        result = client.predict(to_nodes(rows := generate_payments(rng, 800)))
    columns, scores = wait_for_report(port, 800)
    assert set(columns) == {"amount", "age", "channel", "country"}
    assert all(row["drift"] < 0.05 and row["unseen_ratio"] < 0.01 for row in columns.values())
    # The client splits the rows into calls, whose weights have decayed for slightly different times.
    assert columns["age"]["missing_ratio"] == pytest.approx(rows.age.isna().mean(), 0.002)
    assert columns["age"]["training_missing_ratio"] == pytest.approx(payments.table.age[:2400].isna().mean())
    fraud = result.probabilities[:, result.label_names.index("fraud")]
    assert scores["probability"]["drift"] < 0.1 and scores["probability"]["mean"] == pytest.approx(fraud.mean(), 0.002)
    assert scores["probability"]["quantiles"]["0.75"] / np.sort(fraud)[598] > 0.979
    assert scores["probability"]["quantiles"]["0.75"] / np.sort(fraud)[601] < 1.021


def test_workers_report_changed_columns_and_the_deployed_queries_match(payments, rng, tmp_path):
    rows, port = generate_payments(rng, 600), find_free_port()
    rows["amount"] *= 100
    rows.loc[:299, "age"] = np.nan
    rows.loc[:149, "channel"] = "smartwatch"
    rows["country"] = rows.country.str.upper()  # which the model reads as the same values
    options = "--workers", 2, "--metrics-port", port
    with Server(tmp_path, payments.settings.store.url, payments.settings.models, *options) as server:
        wait_until(lambda: "workers_ready" in server.log.read_text())
        for start in range(0, 600, 50):
            with Client(server.address) as client:  # each connection may reach either worker
                client.predict(to_nodes(rows[start : start + 50]))
        columns, scores = wait_for_report(port, 600)
        printed, text = run("drift", "--metrics-port", port), scrape(port)
        assert server.stop() == 0
    assert list(columns) == ["amount", "channel", "age", "country"] and columns["country"]["drift"] < 0.05
    assert columns["channel"]["unseen_ratio"] == pytest.approx(0.25, abs=0.01)
    assert columns["age"]["missing_ratio"] == pytest.approx(rows.age.isna().mean(), abs=0.01)
    is_outside = rows.amount > payments.table.amount[:2400].max()
    assert columns["amount"]["unseen_ratio"] == pytest.approx(is_outside.mean(), abs=0.01)
    assert scores["probability"]["drift"] > 1 and printed.index("payment.amount") < printed.index("payment.country")
    assert not re.search("smartwatch|webshop|norway|fraud", text + printed, re.IGNORECASE)

    labels = {
        sample.name: set(sample.labels) for each in text_string_to_metric_families(text) for sample in each.samples
    }
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    groups = yaml.safe_load((ROOT / "deploy/prometheus-alerts.yaml").read_text())["groups"]
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    queries += [rule["expr"] for group in groups for rule in group["rules"]]
    assert len(queries) > 20
    for query in queries:
        names = set(re.findall(r"\b[a-z]+_\w+", query)) - {"model_version", "histogram_quantile", "label_values"}
        assert names and names <= labels.keys(), query
        named_labels = re.findall(r"(?:by|ignoring) \((.*?)\)", query) + re.findall(r"(\w+)(?:=~?|!=)\"", query)
        exported_labels = {"job", "__name__"}.union(*map(labels.get, names))
        assert set(re.findall(r"\w+", " ".join(named_labels))) <= exported_labels, query
    assert set(re.findall(r"sageserve_\w+", (ROOT / "docs/monitoring.md").read_text())) <= labels.keys()


def test_stored_ids_and_partial_rows_count_as_the_model_reads_them(payments, monitor):
    address, port = monitor(payments.settings)
    stored = payments.table[payments.table.age.isna()][:100]
    ids = [f"payment:{number}" for number in stored.id]
    with Client(address) as client:
        client.predict([*ids[:60], "payment:nobody"], skip_unknown_nodes=True)
        client.embed(Nodes(ids[60:], [{"channel": "new"}] * 40))
        client.embed("card:1")
    columns, scores = wait_for_report(port, 100)
    assert columns["age"]["missing_ratio"] == pytest.approx(1) and columns["amount"]["missing_ratio"] == 0
    assert columns["channel"]["unseen_ratio"] == pytest.approx(0.4, abs=0.01)
    assert scores["probability"]["sample_size"] == 60


def test_each_version_has_its_own_metrics_and_needs_no_reference(payments, monitor, rng, tmp_path):
    models, model = ModelStore(tmp_path), payments.model
    for provenance in model.provenance, {}, {DRIFT_REFERENCE: "damaged"}:
        models.publish(Model(model.spec, model.weights, provenance))
    address, port = monitor(replace(payments.settings, models=tmp_path))
    with Client(address) as client:
        for version in 1, 2, 3:
            rows = generate_payments(rng, 100).assign(**{"channel": "new", "age": None} if version > 1 else {})
            client.predict(to_nodes(rows), model_version=version)
    assert wait_for_report(port, 100, "--model-version", 1)[0]["channel"]["unseen_ratio"] == 0
    for version in 2, 3:
        columns, scores = wait_for_report(port, 100, "--model-version", version)
        assert set(list(columns)[:2]) == {"age", "channel"} and columns["amount"]["unseen_ratio"] is None
        assert (columns["age"]["missing_ratio"], columns["channel"]["unseen_ratio"]) == (1, 1)
        assert columns["age"]["drift"] is scores["probability"]["drift"] is None and scores["probability"]["quantiles"]


def test_old_traffic_is_forgotten(payments, monitor, rng):
    address, port = monitor(replace(payments.settings, drift_half_life_seconds=0.2))
    with Client(address) as client:

        def send_and_read(age):
            client.embed(to_nodes(generate_payments(rng, 20).assign(age=age)))
            columns = run_json("drift", "--metrics-port", port)["columns"]
            return {round(row["missing_ratio"], 1) for row in columns if row["column"] == "age"}

        wait_until(lambda: send_and_read(None) == {1})
        wait_until(lambda: send_and_read(30) == {0})
    wait_until(lambda: "sageserve_column_missing_ratio{" not in scrape(port))


def test_a_dense_graph_through_a_stream_and_every_scoring_method(monitor, rng, tmp_path, cleanup):
    nodes = pd.DataFrame(rng.standard_normal((900, len(FEATURES))), columns=FEATURES)
    nodes = nodes.assign(id=[f"n{index}" for index in range(900)], label=nodes[FEATURES[:3]].idxmax(axis=1))
    (tmp_path / "data").mkdir()
    nodes.to_csv(tmp_path / "data/nodes.csv", index=False)
    pd.DataFrame({"source": nodes.id, "target": np.roll(nodes.id, 1)}).to_csv(tmp_path / "data/edges.csv", index=False)
    api.train(tmp_path / "data", tmp_path / "models", dim=8, fanouts=[2], epochs=1, watcher=QUIET)
    nodes[nodes.columns[::-1]].to_csv(tmp_path / "data/nodes.csv", index=False)  # the graph has another order
    api.load(tmp_path / "data", tmp_path / "graph.db", watcher=QUIET)
    address, port = monitor(ServerSettings(StoreSettings(str(tmp_path / "graph.db")), tmp_path / "models", port=0))
    features = rng.standard_normal((300, len(FEATURES))) + 3 * (np.array(FEATURES[::-1]) == "f110")
    items = [embedding_pb2.StreamRequest(predict={"nodes": [{"features": row}]}) for row in features.tolist()]
    cleanup.callback((caller := Caller(address)).close)
    assert all(reply.HasField("predict") for reply in caller.stub.Stream(iter(items)))
    with Client(address) as client:
        matches = client.search(nodes.id[:50].tolist(), 1)
        links = client.score_links("n1", ["n2", "nobody", "n3"], skip_unknown_nodes=True)
    wait_until(lambda: 'score="link"' in scrape(port))
    columns, scores = wait_for_report(port, 351)
    worst, second, *_ = columns.values()
    assert worst["column"] == "f110" and worst["drift"] > 2 and second["drift"] < 0.2 and len(columns) == 100
    assert None not in (scores["top_probability"]["drift"], scores["label"]["drift"])
    assert scores["best_match"]["mean"] == pytest.approx(np.mean(matches.scores), 1e-4)
    assert scores["link"]["mean"] == pytest.approx(np.nanmean(links.scores), 1e-4)


def test_the_sample_of_a_burst_is_bounded_and_uniform(monkeypatch):
    monkeypatch.setattr("sageserve_server.drift.sampler.random", random.Random(0))
    sampler, shares, totals = CallSampler(lambda: 1), [], []
    for _ in range(10):
        for nodes in [[b"early"] * 256] * 100 + [[b"late"]] * 76_800:
            request = SimpleNamespace(nodes=nodes, model_version=0)
            sampler.observe_outcomes([(SimpleNamespace(method="Embed", size=len(nodes), request=request), b"")])
        samples, weight = sampler.take_samples()
        assert len(samples) <= 1024
        shares.append(np.mean([sample.node == b"early" for sample in samples]))
        totals.append(weight * len(samples))
    assert np.mean(shares) == pytest.approx(0.25, abs=0.04) and np.mean(totals) == pytest.approx(102_400, rel=0.1)


def test_a_port_with_no_metrics_is_reported():
    with reserve_port("127.0.0.1", 0, shared=False) as closed, pytest.raises(UnavailableError, match="--metrics-port"):
        run("drift", "--metrics-port", closed.getsockname()[1])
