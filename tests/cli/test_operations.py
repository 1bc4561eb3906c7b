"""Removing, erasing, listing graphs and applying changes."""

import gzip
import json
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest

from sageserve.errors import GraphMissingError, InvalidInputError, NotFoundError
from sageserve_client import Nodes
from sageserve_graph_store import retention
from sageserve_graph_store.change_log import NO_CHANGE, Entry
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.reader import read_links
from sageserve_graph_store.store import Query
from sageserve_graph_store.update import UpdateResult
from sageserve_tables.change_feed.checkpoint import Checkpoint
from tests.support.checks import assert_store_matches
from tests.support.commands import run, write_files
from tests.support.datasets import BLOCK_DUMP
from tests.support.processes import SAGESERVE, Redis
from tests.support.record_samples import SCHEMA
from tests.support.reference import assert_same_vectors
from tests.support.samples import WIDTH, MirroredStore, create_random_graph, create_random_model, create_random_update
from tests.support.serving import InProcess

NAMES = tuple(f"f{column}" for column in range(WIDTH))


def to_store_flags(settings):
    return "--store", settings.url, "--graph", settings.graph


@pytest.fixture
def mirror(store, rng):
    mirror = MirroredStore(store, False, WIDTH, NAMES)
    mirror.update(**create_random_graph(rng, 20, 30))
    return mirror


def test_replies_count_what_an_update_did(serve):
    row = np.ones(WIDTH)
    client = serve({"nodes": [(node, row, [], None) for node in "abc"]}, create_random_model()).client

    def count_changes(*nodes, **change):
        return {name: count for name, count in vars(client.update(*nodes, **change)).items() if count in range(1, 9)}

    assert count_changes(Nodes(["a", "d"], [row, row]), edges=[("a", "b"), ("b", "a"), ("a", "a"), ("c", "d")]) == {
        "nodes_added": 1,
        "nodes_changed": 1,
        "edges_added": 2,
    }
    assert count_changes(edges=[("b", "a", 2), ("c", "d")]) == {"edges_changed": 1}
    for _ in range(2):  # a retry is told the same
        removal = {"remove_nodes": ["c", "typo"], "remove_edges": [("d", "c"), ("a", "d")], "request_id": "r"}
        assert count_changes(**removal) == {"nodes_removed": 1, "edges_removed": 1}
    assert count_changes(remove_nodes="c") == {}


def test_removing_on_the_store(mirror, store_settings, tmp_path):
    source, target = next(
        (a, b) for a in mirror.graph.sources for b in mirror.graph.sources[a] if not {a, b} & {"n1", "n2", "n3"}
    )
    write_files(tmp_path, gone_csv=f"Source;Target\n{source};{target}\n", ids_txt="\ufeffn3\r\n\r\ntypo\r\n")
    words = "n1", "--id", "n2", "--ids-file", tmp_path / "ids.txt", "--edges", tmp_path / "gone.csv"
    printed = run("remove", *words, *to_store_flags(store_settings))
    assert "Removed 3 of 4 nodes. The other 1 were not" in printed and "Removed 1 of 1 edges." in printed
    mirror.graph.update(remove_nodes=["n1", "n2", "n3"], remove_edges=[(source, target)])
    assert_store_matches(mirror.store, mirror.graph)


def test_ids_are_given_the_same_way_in_every_command(serve, rng, tmp_path):
    server = serve(create_random_graph(rng), create_random_model(labels=["a", "b"]))
    write_files(tmp_path, ids_csv="name,ID\nx,n1\ny,n2\n")
    for command in "embed", "predict", "search", "get-nodes":
        ways = ("n1", "n2"), ("--id", "n1", "--id", "n2"), ("--ids-file", tmp_path / "ids.csv")
        for way in ways:
            lines = run(command, *way, "--json", "--server", server.address).splitlines()
            assert [json.loads(line)["id"] for line in lines] == ["n1", "n2"]
    with pytest.raises(InvalidInputError, match="Both a store and a server"):
        run("remove", "n1", "--server", server.address, "--graph", "other")


def read_store_bytes(settings, redis):
    if redis is None:
        return b"".join(path.read_bytes() for path in settings.parent.glob("graph.sqlite*"))
    redis.client.config_set("rdbcompression", "no")
    redis.client.save()
    return (redis.directory / "dump.rdb").read_bytes()


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("through_a_server", [False, True])
def test_erasing_leaves_no_byte(kind, directed, through_a_server, tmp_path, cleanup, open_store, rng):
    redis = cleanup.enter_context(Redis(tmp_path / "redis")) if kind == "redis" else None
    where = StoreSettings(redis.url if redis else str(tmp_path / "graph.sqlite"))
    model, graph = create_random_model(), create_random_graph(rng)
    server = cleanup.enter_context(
        InProcess(open_store(where), where, tmp_path / "models", graph, model, directed, (), None, {})
    )
    secret, features = "ann@example.org", rng.standard_normal(WIDTH).astype(np.float32)
    server.client.update(Nodes(secret, features, ["n1", "n2"]), edges=[(secret, "n3")], request_id=f"sign-up-{secret}")
    store = server.mirror.store
    head = store.ensure_applied()  # and a receipt as the first release stored it
    nothing = NO_CHANGE
    assert store.commit(
        Entry(head, head.create_next(head.node_count), nothing), {secret.encode(): UpdateResult("1-a").encode("f")}
    )
    retained = server.client.update(remove_nodes="nobody", request_id="kept")
    ids = list(server.graph.features)
    server.client.embed([secret, *ids])
    traces = secret.encode(), features.tobytes()
    assert all(trace in read_store_bytes(tmp_path / "graph.sqlite", redis) for trace in traces)

    run("remove", secret, "--erase", *(("--server", server.address) if through_a_server else to_store_flags(where)))
    assert not any(trace in read_store_bytes(tmp_path / "graph.sqlite", redis) for trace in traces)
    with pytest.raises(NotFoundError):
        server.client.embed(secret)
    assert server.client.update(remove_nodes="nobody", request_id="kept") == retained
    server.update(**create_random_update(rng, server.graph))
    ids = list(server.graph.features)
    assert_same_vectors(server.client.embed(ids).vectors, server.graph.embed(model, ids))
    assert_store_matches(store, server.graph)


def test_log_entries_age_out_within_a_day(mirror, rng, monkeypatch):
    start_time = time.time()

    def format_hour(hour):
        monkeypatch.setattr(time, "time", lambda: start_time + 3600 * hour)
        retention.trim_log(mirror.store)
        return [entry.head.sequence for entry in mirror.store.log_after(0)[1]]

    assert format_hour(20) == [1]
    mirror.update(**create_random_update(rng, mirror.graph))
    assert (format_hour(22), format_hour(23.5), format_hour(43.5)) == ([1, 2], [2], [])
    mirror.update(**create_random_update(rng, mirror.graph))
    assert_store_matches(mirror.store, mirror.graph)


def test_listing_and_dropping_graphs(mirror, store_settings, open_store, rng):
    other = replace(store_settings, graph=f"{store_settings.graph}.other")
    MirroredStore(open_store(other), True).update(**create_random_graph(rng, 5, 0))
    listed = {graph["name"]: graph for graph in json.loads(run("graphs", "--store", other.url, "--json"))}
    assert (listed[other.graph]["node_count"], listed[other.graph]["directed"]) == (5, True)
    assert listed[store_settings.graph]["feature_names"] == list(NAMES)
    assert "with 5 nodes" in run("graphs", "--store", other.url, "--drop", other.graph)
    assert other.graph not in run("graphs", "--store", other.url)
    with pytest.raises(GraphMissingError, match=r"It holds: .*test"):
        run("check", *to_store_flags(other))
    assert_store_matches(mirror.store, mirror.graph)


def generate_change_lines(rng, graph, count):
    """Changes to a few nodes, so that the order matters. The reference takes them one at a time."""
    for _ in range(count):
        node, other = (f"n{number}" for number in rng.integers(6, size=2))
        row, choice = rng.standard_normal(WIDTH).astype(np.float32), rng.integers(4)
        if choice == 0:
            graph.update(remove_nodes=[node])
            yield {"op": "delete", "id": node}
        elif choice == 1:
            graph.update(remove_edges=[(node, other)])
            yield {"op": "D", "source": node, "target": other, "id": "n7"}
        elif choice == 2:
            graph.update([(node, row, [], None)])
            named = dict(zip(NAMES, row.tolist()))
            yield {"id": node, "at": "noon", **rng.choice([named, {"features": named}, {"features": row.tolist()}])}
        else:
            weight = rng.choice([None, 2.0])
            if {node, other} <= graph.features.keys():
                graph.update(edges=[(node, other, weight) if weight else (node, other)])
            yield {"op": "upsert", "source": node, "target": other, "weight": weight}


def as_text(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def test_applying_a_file_equals_one_update_for_each_line(mirror, store_settings, rng, tmp_path):
    (file := tmp_path / "changes.jsonl").write_text(
        "\ufeff" + as_text(generate_change_lines(rng, mirror.graph, 150)) + "\n"
    )
    printed = run("apply", file, "--skip-unknown", "--json", *to_store_flags(store_settings))
    assert json.loads(printed.splitlines()[-1])["lines_applied"] == 151
    assert_store_matches(mirror.store, mirror.graph)
    with pytest.raises(InvalidInputError, match="sageserve apply"):
        run("load", "--edges", file, *to_store_flags(store_settings))


def test_apply_stops_at_the_line_at_fault_and_resumes(serve, rng, tmp_path):
    server = serve(create_random_graph(rng), create_random_model(), kind="sqlite")
    lines = [{"id": f"x{n}", "features": [n] * WIDTH, "neighbors": ["late" if n == 7 else "n1"]} for n in range(12)]
    (file := tmp_path / "changes.jsonl").write_text(as_text([*lines, {"id": "x", "features": [1]}]))
    words = "apply", file, "--server", server.address, "--checkpoint", tmp_path / "done.json"
    with pytest.raises(InvalidInputError, match=f"Line 13: .*{WIDTH} numbers.*Nothing was applied"):
        run(*words)
    assert_store_matches(server.mirror.store, server.graph)

    file.write_text(as_text(lines))
    with pytest.raises(NotFoundError, match=r'Line 8: .*"late".* The 7 lines before'):
        run(*words)
    server.client.update(Nodes("late", np.ones(WIDTH)), remove_nodes="x0")
    assert json.loads(run(*words, "--json").splitlines()[-1])["nodes_added"] == 5
    assert server.client.get_nodes("x0", skip_unknown_nodes=True) == [None]
    file.write_text(as_text(lines[::-1]))
    with pytest.raises(InvalidInputError, match="does not begin with the 12 lines"):
        run(*words)


def test_apply_counts_a_repeat_once_if_it_dies_before_its_checkpoint(serve_records, tmp_path, monkeypatch):
    relations = tuple(replace(each, repeats="count") if each.name == "likes" else each for each in SCHEMA.relations)
    server = serve_records("sqlite", schema=replace(SCHEMA, relations=relations))
    server.update([("item:1", {"price": 1.0}, None, [])])
    line = {"source": "user:1", "target": "item:1", "relation": "likes"}
    (file := tmp_path / "changes.jsonl").write_text(as_text([line] * 3))
    words = "apply", file, "--server", server.address, "--checkpoint", tmp_path / "done.json"
    advance = Checkpoint.advance
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Checkpoint, "advance", lambda self, lines: advance(self, lines) if lines == [] else 1 / 0)
        run(*words)
    file.write_text(as_text([line] * 5))
    run(*words)
    ((link,),) = read_links(server.store, SCHEMA, [b"item:1"])
    assert link.weight == 5


def test_a_line_from_a_pipe_is_applied_without_waiting_for_the_next(serve, rng):
    server = serve(create_random_graph(rng), create_random_model(), kind="sqlite")
    command = [SAGESERVE, "apply", "-", "--json", *to_store_flags(server.store_settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for count, node in enumerate(["n1", "n2"], 1):
            print(json.dumps({"op": "delete", "id": node}), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline()) == {"lines_applied": count}
            assert server.client.get_nodes(node, skip_unknown_nodes=True) == [None]
        process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"op": "delete", "id": "n1", "neighbors": ["n2"]}', "would delete the node whole"),
        ("a.jsonl", '{"op": "delete", "id": "n1", "source": null, "target": null}', "needs a source"),
        ("a.jsonl", '{"source": "n1", "target": "n2", "weight": 1' + "0" * 400 + "}", "A weight must be"),
        ("a.jsonl", '{"op": "merge", "id": "n1"}', "use upsert or delete"),
        ("a.jsonl", '{"id": "n1", "f0": 1}', "is missing"),
        ("a.jsonl.gz", gzip.compress(b'{"op": "delete", "id": "n1"}')[:20], "a.jsonl.gz cannot be read"),
    ],
)
def test_a_doubtful_line_is_refused(settings_for, open_store, rng, tmp_path, name, content, cause):
    mirror = MirroredStore(open_store(where := settings_for("sqlite")), False, WIDTH, NAMES)
    mirror.update(**create_random_graph(rng))
    write_files(tmp_path, **{name: content})
    with pytest.raises(InvalidInputError, match=cause):
        run("apply", tmp_path / name, *to_store_flags(where))
    assert_store_matches(mirror.store, mirror.graph)


def test_a_line_may_name_features_as_its_kinds_table_does(settings_for, open_store, tmp_path):
    where = settings_for("sqlite")
    run("load", BLOCK_DUMP, *to_store_flags(where))
    lines = {"id": "user:1", "age": 31, "neighbors": ["item:1"]}, {"id": "item:1", "features": {"Price": 7}}
    run("apply", write_files(tmp_path, a_jsonl=as_text(lines)) / "a.jsonl", *to_store_flags(where))
    rows = open_store(where).read(Query(features=[b"user:1", b"item:1"])).features
    assert [np.frombuffer(row, np.float32).tolist() for row in rows] == [[0, 31], [7, 0]]
