"""The guides to fraud and to recommending, their examples, and the demo's payments."""

import importlib
import re

import pytest

from sageserve import api
from sageserve_cli.demo import PAYMENTS_DATA
from sageserve_graph_store.opening import StoreSettings
from sageserve_server.settings import ServerSettings
from tests.project.test_docs import extract_code_blocks, run_example
from tests.support.commands import run
from tests.support.processes import ROOT
from tests.support.serving import Background


@pytest.fixture
def examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def run_guide(page, tables, models, tmp_path):
    """Run a guide's Python against a server on `tables`, and return its variables."""
    ((_, layout),) = extract_code_blocks(page, "toml")
    assert layout == (tables / "graph.toml").read_text()
    store = StoreSettings(str(tmp_path / "graph.sqlite"))
    run("load", tables, "--store", store.url)
    code = "".join(block for _, block in extract_code_blocks(page, "python"))
    with Background(ServerSettings(store, models, port=0)) as server:
        exec(code.replace("127.0.0.1:50051", server.address), names := {})
        names["client"].close()
    return names


def test_the_payments_example_catches_a_repeated_card_and_a_bad_shop():
    assert re.findall(r": (\w+) \(risk", run_example("score_payments.py")) == ["fine", "fraud", "fraud"]


def test_the_fraud_guide_prints_what_it_shows(tmp_path, capsys):
    run_guide("docs/fraud.md", PAYMENTS_DATA / "graph", PAYMENTS_DATA / "models", tmp_path)
    ((_, shown),) = extract_code_blocks("docs/fraud.md", "text")
    assert re.findall("payment:.*\n", capsys.readouterr().out) == [shown]


def test_the_demo_bundles_the_payments_of_the_example(examples_on_path, tmp_path):
    importlib.import_module("make_payments").write_payments(tmp_path)
    for name in "payments.csv", "graph.toml":
        assert (tmp_path / name).read_bytes() == (PAYMENTS_DATA / "graph" / name).read_bytes()


def test_the_demo_gives_each_fraud_its_reason_as_the_readme_shows():
    printed = run("demo")
    assert re.findall(r"Predict +(\w+) \(risk", printed) == ["fine", "fraud", "fraud"]
    assert re.findall(r"Reason +(\S+)", printed) == ["card:c7", "shop:s3"]
    ((_, shown),) = extract_code_blocks("README.md", "text")
    assert shown in printed


def test_the_shop_example_serves_a_new_user_and_a_new_item():
    printed = run_example("recommend_new_item.py")
    numbers = [int(number) for number in re.findall(r"item:garden-(\d+)", printed)]
    assert len(numbers) == 5
    assert not any(number % 5 == 0 or number in (1, 2, 7) for number in numbers)  # sold out, or already chosen
    gardener_rank, musician_rank = map(int, re.findall(r"ranks (\d+)", printed))
    assert gardener_rank <= 37 < musician_rank  # each has 37 items of their own category left


def test_the_recommending_guide(examples_on_path, tmp_path):
    importlib.import_module("recommend_new_item").write_shop(tmp_path)
    api.train(tmp_path, tmp_path / "models", watcher=api.QUIET)
    names = run_guide("docs/recommending.md", tmp_path, tmp_path / "models", tmp_path)
    assert [item.split("-")[0] for item in names["feed"]] == ["item:garden"] * 5
    assert names["feed"][0] not in names["next_feed"]
    assert "item:trowel" in names["ranking"] and "item:trowel" in names["mixed_feed"]
