"""The command line, from files to vectors."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from sageserve.errors import InvalidInputError, ModelError, NotFoundError, UnavailableError
from sageserve_cli.main import sageserve
from sageserve_engine.engine import Engine
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from sageserve_server.settings import ServerSettings
from sageserve_tables.codecs import dense
from tests.support.checks import assert_store_matches
from tests.support.commands import run, run_json, run_lines, write_files
from tests.support.datasets import BLOCK_DUMP, create_communities, replace_dense, write_dataset
from tests.support.processes import SAGESERVE, Process, find_free_port, wait_until
from tests.support.reference import ReferenceGraph, assert_same_vectors
from tests.support.samples import MirroredStore, create_random_graph, create_random_model
from tests.support.serving import Background

NODES, EDGES = "id,p,q\na,1,2\nb,3,4\nc,5,6\n", "source,target\na,b\nb,c\n"


def to_store_flags(settings):
    return "--store", settings.url, "--graph", settings.graph


def create_small_graph():
    return ReferenceGraph().update([(n, f, [], None) for n, f in zip("abc", [[1, 2], [3, 4], [5, 6]])], ["ab", "bc"])


def test_load_can_be_repeated_adds_by_feature_name_and_never_deletes(store_settings, store, tmp_path):
    first, graph = write_files(tmp_path / "1", nodes_csv=NODES, edges_csv=EDGES), create_small_graph()
    for _ in range(2):
        assert "3 nodes with 2 features, and 2 undirected edges" in run("load", first, *to_store_flags(store_settings))
        assert_store_matches(store, graph)
    run(
        "load",
        write_files(tmp_path / "2", nodes_csv="Q,id,P\n8,d,7\n", edges_csv="d,a\n"),
        *to_store_flags(store_settings),
    )
    run(
        "load",
        "--edges",
        write_files(tmp_path / "3", e_csv="source,target,weight\nc,d,2\n") / "e.csv",
        *to_store_flags(store_settings),
    )
    assert_store_matches(store, graph.update([("d", [7, 8], ["a", "c"], [None, 2])]))
    for files, options, words in [
        ({"nodes_csv": "id,p,r\ne,1,2\n"}, (), '"r" is not one that the stored graph has'),
        ({"nodes_csv": "id,p\ne,1\n"}, (), '"q".* is missing'),
        ({"nodes_csv": "id,p,q\ne,1,2\n", "edges_csv": "e,z\n"}, (), "row 1"),
        ({"nodes_csv": NODES}, ["--directed"], "undirected"),
        ({"nodes_csv": "id,p\nd,1\ne,\n"}, ["--replace", "--plain"], "empty"),
    ]:
        with pytest.raises(InvalidInputError, match=words):
            run("load", write_files(tmp_path / words[1:3], **files), *to_store_flags(store_settings), *options)
    assert run_json("load", first, *to_store_flags(store_settings))["files"] == [
        f"{first}/nodes.csv",
        f"{first}/edges.csv",
    ]
    assert not run_json("load", first, *to_store_flags(store_settings), "--once")["loaded"]
    assert_store_matches(store, graph)
    run("load", first, *to_store_flags(store_settings), "--replace")
    assert_store_matches(store, create_small_graph())


def test_an_interrupted_load_is_finished_by_running_it_again(settings_for, open_store, tmp_path, monkeypatch):
    settings, directory = settings_for("redis"), write_files(tmp_path, nodes_csv=NODES, edges_csv=EDGES)
    generate_bulk_batches = dense.generate_bulk_batches

    def generate_one_batch_and_crash(staged):
        yield next(generate_bulk_batches(staged))
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dense, "generate_bulk_batches", generate_one_batch_and_crash)
        run("load", directory, *to_store_flags(settings), "--once")
    assert run_json("load", directory, *to_store_flags(settings), "--once")["loaded"]
    assert_store_matches(open_store(settings), create_small_graph())


def test_a_later_file_may_hold_just_one_kind_of_node(settings_for, open_store, tmp_path):
    settings = settings_for("sqlite")
    write_files(tmp_path, more_csv="id,age\n2,40\n", e_csv="2,1\n")
    run("load", BLOCK_DUMP, *to_store_flags(settings))
    run(
        "load",
        "--nodes",
        f"user={tmp_path}/more.csv",
        "--edges",
        f"user:item={tmp_path}/e.csv",
        *to_store_flags(settings),
    )
    nodes = [("user:1", [0, 30], [], None), ("item:1", [9, 0], [], None), ("user:2", [0, 40], ["item:1"], None)]
    assert_store_matches(open_store(settings), ReferenceGraph().update(nodes))


@pytest.mark.parametrize(("directed", "names"), [(False, ()), (True, ("id", "label", "x", "y", "z"))])
def test_a_dump_loads_back_into_any_store(settings_for, open_store, tmp_path, rng, directed, names):
    origin, copy = settings_for("sqlite"), settings_for("cluster")
    mirror = MirroredStore(open_store(origin), directed, names=names)
    mirror.update(**create_random_graph(rng, 700, 3000, weighted=directed))
    mirror.update(nodes=[(node, np.ones(5), ["n1"], None) for node in (" 007", "NA", 'a,"b"\n')])
    assert run_json("dump", tmp_path / "dump", *to_store_flags(origin))["edges"] == mirror.graph.edge_count
    run("load", tmp_path / "dump", *to_store_flags(copy))
    assert_store_matches(loaded := open_store(copy), mirror.graph)
    assert replace(loaded.read_header(), uid="", generation="") == replace(mirror.store.read_header(), uid="", kinds=())
    assert "sound: 703 nodes" in run("check", *to_store_flags(copy))
    loaded.discard_ends([(b"NA", b"n1")], outgoing=False)
    assert "missing other end" in run("check", *to_store_flags(copy), exit_code=1)
    assert "were dropped: 1." in run("check", *to_store_flags(copy), "--repair", exit_code=1)
    assert "sound" in run("check", *to_store_flags(copy))
    with pytest.raises(InvalidInputError, match="not empty"):
        run("dump", tmp_path / "dump", *to_store_flags(origin))


def test_export_equals_embed_in_either_format_and_shards_cover_each_node_once(
    deploy, shared_redis, tmp_path, monkeypatch
):
    site = deploy(shared_redis.url, nodes=1200)
    where = *to_store_flags(site.settings), "--models", site.models.directory
    run("export", tmp_path / "all.parquet", *where)
    table = pq.read_table(tmp_path / "all.parquet")
    ids = table["id"].to_pylist()
    assert sorted(ids) == sorted(site.graph.features)
    assert_same_vectors(table["embedding"].to_pylist(), site.start_in_process().client.embed(ids).vectors)
    about = json.loads(table.schema.metadata[b"sageserve"])
    assert (about["model_version"], about["model_id"], about["graph_version"]) == (
        1,
        site.model.id,
        site.store.ensure_applied().version,
    )

    shards = []
    for shard in range(3):
        run("export", tmp_path / f"{shard}.npy", *where, "--shard", f"{shard}/3", "--cache-size", "300KB")
        shards.append(json.loads((tmp_path / f"{shard}.ids.json").read_text())["ids"])
        assert_same_vectors(np.load(tmp_path / f"{shard}.npy"), site.graph.embed(site.model, shards[-1]))
    assert sorted(node for shard in shards for node in shard) == sorted(ids) and min(map(len, shards)) > 300

    before = sorted(tmp_path.iterdir())
    monkeypatch.setattr(Engine, "embed", lambda *_: 1 / 0)
    for name in "all.parquet", "new.npy":
        with pytest.raises(ZeroDivisionError):
            run("export", tmp_path / name, *where)
    assert sorted(tmp_path.iterdir()) == before and pq.read_table(tmp_path / "all.parquet") == table


def test_a_model_matches_a_graphs_features_by_name(serve, rng):
    model, graph = create_random_model(), create_random_graph(rng)
    named = Model(replace(model.spec, feature_names=tuple("abcde")), model.weights)
    shuffled = graph | {
        "nodes": [(node, features[[2, 0, 1, 4, 3]], [], None) for node, features, _, _ in graph["nodes"]]
    }
    assert_same_vectors(
        serve(shuffled, named, names=tuple("cabed")).client.embed("n1").vectors,
        ReferenceGraph().update(**graph).embed(model, ["n1"]),
    )
    with pytest.raises(ModelError, match='"e" is not one that the graph has'):
        serve(graph, named, names=tuple("abcdx"))
    with pytest.raises(ModelError, match="`directed`"):
        serve(graph, Model(replace(model.spec, directed=False), model.weights), directed=True)


def test_commands_that_call_a_server(serve, tmp_path, monkeypatch):
    graph = {
        "nodes": [(node, features, [], None) for node, features in create_small_graph().features.items()],
        "edges": ["ab", "bc"],
    }
    server = serve(graph, create_random_model(width=2, labels="uv"), names=("p", "q"))
    monkeypatch.setenv("SAGESERVE_SERVER", server.address)

    def run_embed(*words):
        return [line["embedding"] for line in run_lines("embed", *words)]

    x, y = ("x", [7, 8], ["a", "c"], None), ("y", [0, 1], [], None)
    expected = [server.graph.embed_new(server.model, node) for node in (x, y)]
    assert_same_vectors(run_embed("--id", "b", "--id", "a"), server.graph.embed(server.model, "ba"))
    for features in "7,8", "q=8, p=7":
        assert_same_vectors(run_embed("--id", "x", "--features", features, "--neighbors", "a\nc"), expected[0])
    repeated = "--features", "q=8", "--features", "p=7", "--neighbors", "a", "--neighbors", "c"
    assert_same_vectors(run_embed("--id", "x", *repeated), expected[0])
    write_files(tmp_path, new_csv="id,q,p,neighbors\nx,8,7,a;c\ny,1,0,\n", links_csv="x,a\nc,x\ny,x\n")
    assert_same_vectors(run_embed(tmp_path / "new.csv"), expected)
    run("embed", tmp_path / "new.csv", "--out", tmp_path / "new.npy")
    assert_same_vectors(np.load(tmp_path / "new.npy"), expected)
    together = server.graph.copy().update([x, y], ["xy"]).embed(server.model, "xy")
    assert_same_vectors(run_embed(tmp_path / "new.csv", "--edges", tmp_path / "links.csv"), together)
    assert run_json("embed", "--id", "a", "--explain")["samples"][0] == {
        "hop": 1,
        "node_id": "a",
        "neighbor_ids": ["b"],
        "relation": "edges",
    }

    assert run_json("predict", "--id", "a")["labels"] == server.client.predict("a").labels[0]
    assert [match["id"] for match in run_json("search", "--id", "a", "--exclude-neighbors")["matches"]] == ["c"]
    assert run_lines("score-links", "--id", "a", "--targets", "a,b")[0]["score"] == pytest.approx(1)
    assert run_json("get-nodes", "b")["degree"] == run_json("info")["edge_count"] == 2
    assert all(
        run(*words)
        for words in [("predict", "--id", "a"), ("search", "--id", "a"), ("get-nodes", "a"), ["info"], ["health"]]
    )
    for words, kind, advice in [
        (["--id", "z"], NotFoundError, "Give its --features, or set --skip-unknown-nodes.$"),
        (["--id", "a", "--neighbors", "z"], NotFoundError, "set --skip-unknown-neighbors"),
        (["--features", "1,two"], InvalidInputError, "expected 0.5,1"),
        (["--features", "p=1,r=2"], InvalidInputError, '"p", "q"'),
        (["new.csv"], InvalidInputError, "no file new.csv"),
        ([], InvalidInputError, "Give either"),
    ]:
        with pytest.raises(kind, match=advice):
            run("embed", *words)
    with pytest.raises(UnavailableError):
        run("health", "--server", f"127.0.0.1:{find_free_port()}")


def test_train_evaluate_and_predict_agree_and_a_live_store_trains_too(settings_for, tmp_path, cleanup):
    data, settings, models = create_communities(400), settings_for("redis"), ("--models", tmp_path / "models")
    data = replace_dense(data, labels=data.node_labels._replace(names=("<script>", "b", "c")))
    directory, small = (
        write_dataset(data, tmp_path / "data"),
        ("--dim", 16, "--epochs", 40, "--learning-rate", 0.01, *models),
    )
    run("load", directory, *to_store_flags(settings))
    assert "version 1" in run("train", directory, *small)
    scores = run_json("evaluate", directory, *models, "--report", tmp_path / "report.html")["scores"]["model"]
    client = cleanup.enter_context(Background(ServerSettings(settings, models[1], port=0))).client
    unseen = np.flatnonzero(data.split == 2)
    predicted = client.predict([f"n{row}" for row in unseen]).labels
    assert (
        np.mean([labels == [data.node_labels.names[row % 3]] for labels, row in zip(predicted, unseen)])
        == scores["accuracy"]
        > 0.8
    )
    page = (tmp_path / "report.html").read_text()
    assert (page.count("<polyline"), page.count("<circle"), f"{scores['macro_f1']:.3f}" in page) == (
        3,  # two learning curves, and the reliability diagram
        len(unseen),
        True,
    )
    assert not re.search("<script|src=|href=", page)

    pq.write_table(
        pq.read_table(directory / "nodes.parquet", columns=["id", "label", "split"]),
        labels := tmp_path / "labels.parquet",
    )
    assert "models promote 2" in run(
        "train", labels, "--from-store", *to_store_flags(settings), *small, "--align-to", 1, "--seed", 3
    )
    assert ModelStore(models[1]).load(2).provenance["alignment_cosine"] > 0.8
    assert re.search(
        r"version 2 .*\n.*\nModel +(0.[89]|1.0)",
        run("evaluate", labels, "--from-store", *to_store_flags(settings), *models),
    )


def test_evaluating_and_aligning_read_the_columns_that_training_did(tmp_path):
    rows = "".join(f"{n},{'ab'[n % 2]},{'xyz'[n % 3]},{('train', 'test')[n < 9]},{n % 3},{n}\n" for n in range(60))
    edges = "".join(f"{n},{n + 3}\n" for n in range(57))
    data = write_files(tmp_path / "data", nodes_csv=f"id,label,kind,fold,p,q\n{rows}", edges_csv=edges)
    models = "--models", tmp_path / "models"
    small = *models, "--dim", 4, "--epochs", 1
    run("train", data, *small, "--label-column", "kind", "--split-column", "fold", "--feature-columns", "p")
    result = run_json("evaluate", data, *models)
    assert (result["classifier"], result["nodes"]) == ("own", 9)
    assert run_json("evaluate", data, *models, "--label-column", "label")["classifier"] == "linear probe"
    run("train", data, *small, "--align-to", 1)
    assert ModelStore(models[1]).load(2).spec.classifier.labels == ("x", "y", "z")


def test_a_model_for_another_graph_is_promoted_only_on_purpose(tmp_path):
    models = ModelStore(tmp_path)
    for model in create_random_model(), create_random_model(seed=1), create_random_model(width=3):
        models.publish(model)
    run("models", "promote", 2, "--models", tmp_path)
    with pytest.raises(ModelError, match="--new-graph"):
        run("models", "promote", 3, "--models", tmp_path)
    assert models.get_promoted_version() == 2
    run("models", "promote", 3, "--new-graph", "--models", tmp_path)
    (tmp_path / "3/model.json").write_text("")
    run("models", "promote", 1, "--models", tmp_path)
    assert models.get_promoted_version() == 1


def test_the_demo_works_without_tensorflow_and_train_says_how_to_get_it(tmp_path):
    blocked = "import sys; sys.modules['tensorflow'] = None; from sageserve_cli.main import main; main()"
    demo = subprocess.run(
        [sys.executable, "-c", blocked, "demo"], capture_output=True, text=True, cwd=tmp_path, check=True
    )
    assert "networking" in demo.stdout and "the vector is unchanged" in demo.stdout
    assert (re.sub("Compiling.*\n", "", demo.stderr), list(tmp_path.iterdir())) == ("", [])
    train = subprocess.run([sys.executable, "-c", blocked, "train", "."], capture_output=True, text=True, cwd=tmp_path)
    assert (train.returncode, train.stderr.count("\n"), 'pip install ".[train]"' in train.stderr) == (1, 1, True)


def test_the_demo_can_stay_up(tmp_path):
    with Process([SAGESERVE, "demo", "--serve", "--port", port := find_free_port()], tmp_path / "log") as demo:
        wait_until(lambda: "Still serving" in demo.log.read_text())
        assert run_json("get-nodes", "smtplib", "--server", f"127.0.0.1:{port}")["degree"] > 5


def test_help_imports_nothing_heavy_and_every_option_has_a_variable():
    program = "import sys, sageserve_cli.main; print({'numpy', 'grpc', 'numba', 'redis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
    commands = [*sageserve.commands.values(), *sageserve.commands["models"].commands.values()]
    options = [
        parameter for command in commands for parameter in command.params if parameter.param_type_name == "option"
    ]
    assert len(options) > 100
    assert all(option.help for option in options)
    assert {option.opts[0] for option in options if not option.envvar} == {"--id", "--ids-file", "--edges", "--drop"}
    for option in (option for option in options if option.envvar):
        assert option.envvar == "SAGESERVE" + option.opts[0][1:].upper().replace("-", "_")


@pytest.mark.parametrize("task", [("--predict", "number", "--label-column", "f0"), ("--recommend", "edges")])
def test_a_task_is_trained_for_a_graph_that_was_loaded_with_default_options(settings_for, tmp_path, task):
    directory, settings = write_dataset(create_communities(200), tmp_path / "data"), settings_for("sqlite")
    models = "--models", tmp_path / "models"
    run("load", directory, "--feature-columns", "f1*", *to_store_flags(settings))
    run("train", directory, *task, "--dim", 8, "--epochs", 2, "--feature-columns", "f1*", *models)
    assert run_json("evaluate", directory, *models)["nodes"] > 0
    assert run_json("export", tmp_path / "vectors.npy", *to_store_flags(settings), *models)["nodes"] == 200
