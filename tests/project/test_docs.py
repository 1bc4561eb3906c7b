"""The docs' own code, and the examples."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sageserve import errors
from sageserve_cli.demo import DEMO_DATA
from sageserve_cli.main import sageserve
from sageserve_graph_store.opening import StoreSettings
from sageserve_model_store.versions import ModelStore
from sageserve_server.settings import ServerSettings
from tests.support.commands import run, write_files
from tests.support.datasets import create_communities, write_dataset
from tests.support.processes import ROOT, find_free_port
from tests.support.reference import assert_same_vectors
from tests.support.samples import WIDTH, create_random_graph
from tests.support.serving import Background

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, languages):
    return re.findall(rf"```({languages})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_and_the_api_page_against_the_demo(tmp_path, capsys):
    store = StoreSettings(str(tmp_path / "graph.sqlite"))
    run("load", DEMO_DATA / "graph", "--store", store.url)
    with Background(ServerSettings(store, DEMO_DATA / "models", port=0)) as server:
        ((_, session_text),) = extract_code_blocks("README.md", "pycon")
        example = doctest.DocTestParser().get_doctest(
            session_text.replace("127.0.0.1:50051", server.address), {}, "", "", 0
        )
        assert doctest.DocTestRunner().run(example).failed == 0, capsys.readouterr().out
        ((_, code),) = extract_code_blocks("docs/api.md", "python")
        exec(code.replace("127.0.0.1:50051", server.address), {})
    assert '"brotli") is not in the graph' in capsys.readouterr().out


def test_your_own_graph_from_first_step_to_last(tmp_path, rng):
    ids = ["ann", "bob", "cy", *(f"p{index}" for index in range(97))]
    nodes = [
        f"{node},{['honest', 'fraud'][index % 2]},{rng.integers(80)},{index % 2 * 50 + rng.random():.2f}"
        for index, node in enumerate(ids)
    ]
    edges = [f"{ids[index]},{ids[index - 2]}" for index in range(100)]
    write_files(
        tmp_path / "data",
        nodes_csv="\n".join(["id,label,age,spend", *nodes]),
        edges_csv="\n".join(["source,target", *edges]),
    )
    address = f"127.0.0.1:{(port := find_free_port())}"
    steps = [
        code if kind == "sh" else f"python - <<'END'\n{code}END\n"
        for kind, code in extract_code_blocks("docs/your-own-graph.md", "sh|python")
    ]
    script = "set -e; trap 'kill $!' EXIT\n" + "".join(steps).replace("127.0.0.1:50051", address)
    settings = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SAGESERVE_PORT": str(port),
        "SAGESERVE_SERVER": address,
    }
    result = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert "Wrote 101 vectors of model version 2" in result.stdout and (tmp_path / "report.html").exists()


def test_the_recipe_for_a_hand_written_tensorflow_model(serve, rng, tmp_path, monkeypatch):
    import tensorflow as tf

    monkeypatch.chdir(tmp_path)
    kernels = [tf.Variable(rng.standard_normal(shape, np.float32)) for shape in ((2 * WIDTH, 7), (14, 3))]
    exec(extract_code_blocks("docs/importing.md", "python")[0][1], {"kernels": kernels})
    server = serve(create_random_graph(rng, 60, 25), ModelStore("sageserve-data/models").load())
    ids = list(server.graph.features)
    links = np.float32([[other in server.graph.sources[node] for other in ids] for node in ids])
    assert links.sum(axis=1).max() <= 10
    means, states = (
        links / links.sum(axis=1, keepdims=True).clip(min=1),
        tf.stack([server.graph.features[n] for n in ids]),
    )
    states = tf.nn.relu(tf.concat([means @ states, states], 1) @ kernels[0])
    assert_same_vectors(server.client.embed(ids).vectors, tf.concat([means @ states, states], 1) @ kernels[1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_options_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (path := page.parent / (target or page.name)).exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower().replace("'", ""), anchor
    commands = [*sageserve.commands.values(), *sageserve.commands["models"].commands.values()]
    known = {name for command in commands for p in command.params for name in p.opts + p.secondary_opts}
    other_programs = {"--constraint", "--rm", "--detach", "--volumes", "--profile", "--help"}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)) <= known | other_programs


def test_the_api_page_lists_every_error():
    text = (ROOT / "docs/api.md").read_text()
    error_types = {
        kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.SageServeError)
    }
    for kind in error_types - {errors.SageServeError, errors.DeadlineExceededError}:
        assert f"`{kind.status}` | `{kind.reason}` | `{kind.__name__}`" in text


def run_example(name, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / "examples" / name, *arguments], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_labelling_a_new_account():
    assert re.search(r"ann: honest .*\nbob: fraud", run_example("label_new_account.py"))


def test_classifying_unseen_nodes_served_from_redis(tmp_path, shared_redis):
    data = create_communities(400)
    table = pq.read_table(write_dataset(data, tmp_path) / "nodes.parquet", columns=["id", "label", "split"])
    pq.write_table(table.append_column("features", pa.array(list(data.features))), tmp_path / "nodes.parquet")
    served, features_only = map(
        float, re.findall(r"Accuracy.*: (.*)", run_example("classify_unseen.py", tmp_path, shared_redis.url))
    )
    assert served > 0.85 and served > features_only


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_from_data_in_memory_to_an_answer(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((_, code),) = extract_code_blocks(page, "python")
    exec(code, names := {})
    names["client"].close()
    assert names["vector"].shape == (256,) if page == "README.md" else len(names["similar"]) == 6
