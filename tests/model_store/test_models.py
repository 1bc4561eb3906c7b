"""The model store, and other libraries' checkpoints."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from sageserve.errors import InvalidInputError, ModelError, PreconditionError
from sageserve_model_store import versions
from sageserve_model_store.model import Model, ModelSpec
from sageserve_model_store.versions import ModelStore
from tests.support.commands import run, run_json
from tests.support.samples import create_random_model

CHECKPOINTS = Path(__file__).parents[1] / "fixtures/checkpoints"
IMPORTS = {
    "pyg-mean": "pyg --aggregator mean",
    "pyg-mean-3-layers": "pyg --aggregator mean --fanouts 10,10,10",
    "pyg-mean-normalize": "pyg --aggregator mean --normalize",
    "pyg-max": "pyg --aggregator max --fanouts all",
    "pyg-max-project": "pyg --aggregator max",
    "dgl-mean": "dgl --aggregator mean --fanouts all,10",
    "dgl-gcn": "dgl --aggregator gcn",
    "dgl-pool": "dgl --aggregator pool",
}


def import_model(path, models, options, *check):
    return run("import-model", path, "--models", models, "--from", *options.split(), *(check or ["--unchecked"]))


def list_check_options(outputs):
    return "--data", CHECKPOINTS, "--outputs", outputs


@pytest.mark.parametrize("name", IMPORTS)
def test_an_imported_checkpoint_gives_its_librarys_own_vectors(serve, tmp_path, name):
    import_model(
        CHECKPOINTS / f"{name}.safetensors",
        tmp_path / "imported",
        IMPORTS[name],
        *list_check_options(CHECKPOINTS / f"{name}.npy"),
    )
    nodes, edges = (
        np.loadtxt(CHECKPOINTS / f"{table}.csv", str, delimiter=",", skiprows=1) for table in ("nodes", "edges")
    )
    graph = {"nodes": [(row[0], row[1:].astype(float), [], None) for row in nodes], "edges": edges.tolist()}
    vectors = serve(graph, ModelStore(tmp_path / "imported").load()).client.embed(nodes[:, 0]).vectors
    np.testing.assert_allclose(vectors, np.load(CHECKPOINTS / f"{name}.npy"), atol=1e-4)


def test_any_key_prefix_will_do_and_each_hops_fanout_is_printed(tmp_path):
    tensors = safetensors.numpy.load_file(CHECKPOINTS / "pyg-mean.safetensors")
    renamed = {
        key.replace("convs.0", "module.net.conv9").replace("convs.1", "module.net.conv10"): value
        for key, value in tensors.items()
    }
    safetensors.numpy.save_file(renamed, tmp_path / "renamed.safetensors")
    for path in CHECKPOINTS / "pyg-mean.safetensors", tmp_path / "renamed.safetensors":
        assert "hop 1 (layer 2): 25 neighbours\n  hop 2 (layer 1): 10" in import_model(
            path, tmp_path, IMPORTS["pyg-mean"]
        )
    assert ModelStore(tmp_path).load(1).id == ModelStore(tmp_path).load(2).id


def test_what_cannot_be_imported_faithfully_is_refused(tmp_path):
    tensors = safetensors.numpy.load_file(CHECKPOINTS / "pyg-mean.safetensors")
    safetensors.numpy.save_file(tensors | {"norms.0.running_mean": np.zeros(16, "f")}, tmp_path / "normed.safetensors")
    (tmp_path / "model.pt").write_bytes(b"PK\x03\x04" + bytes(100))
    for path, options, pattern in [
        (tmp_path / "normed.safetensors", "pyg --aggregator mean", '"norms.0.running_mean"'),
        (tmp_path / "model.pt", "pyg --aggregator mean", r"import torch, safetensors.torch\n.*save_file"),
        (CHECKPOINTS / "pyg-mean.safetensors", "dgl --aggregator mean", "--from"),
        (CHECKPOINTS / "dgl-gcn.safetensors", "dgl --aggregator mean", "--aggregator mean"),
        (CHECKPOINTS / "dgl-pool.safetensors", "dgl --aggregator mean", "--aggregator mean"),
        (CHECKPOINTS / "pyg-mean.safetensors", "pyg --aggregator mean --fanouts 5,0", "--fanouts"),
        (CHECKPOINTS / "pyg-mean.safetensors", "pyg --aggregator mean --fanouts 5,5,5", "--fanouts has 3 hops"),
    ]:
        with pytest.raises(InvalidInputError, match=pattern):
            import_model(path, tmp_path / "models", options)
    assert not (tmp_path / "models").exists()


def test_versions_are_listed_promoted_and_removed_and_numbers_are_never_reused(tmp_path):
    store, where = ModelStore(tmp_path), ("--models", tmp_path)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(store.publish, (create_random_model(seed=seed) for seed in range(4)))) == [1, 2, 3, 4]
    with pytest.raises(PreconditionError, match="Promote another"):
        run("models", "remove", 1, *where)
    run("models", "promote", 3, *where)
    for version in 1, 4:
        run("models", "remove", version, *where)
    assert store.publish(create_random_model()) == 5
    assert [(row["version"], row["promoted"]) for row in run_json("models", "list", *where)] == [
        (2, False),
        (3, True),
        (5, False),
    ]
    assert "3 (promoted)" in run("models", "list", *where)
    assert create_random_model().id in run("models", "show", 5, *where)


def test_a_publish_that_fails_leaves_no_version(tmp_path, monkeypatch):
    store, write = ModelStore(tmp_path), versions.write_model
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(versions, "write_model", lambda *arguments: write(*arguments) or 1 / 0)
        store.publish(create_random_model())
    assert (store.list_versions(), store.publish(create_random_model())) == ([], 1)
    assert sorted(path.name for path in (tmp_path / "1").iterdir()) == ["model.json", "weights.safetensors"]


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"format": 99}, "Upgrade"),
        ({"after_scaling": "clip"}, "no longer matches"),
        ({"layers": 3}, "damaged"),
        ({"layers": []}, "no layers"),
    ],
)
def test_a_changed_description_is_refused(tmp_path, change, pattern):
    path = tmp_path / str(ModelStore(tmp_path).publish(create_random_model())) / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=pattern):
        ModelStore(tmp_path).load()


def test_a_field_added_to_the_spec_leaves_stored_ids_as_they_are():
    @dataclass(frozen=True)
    class Later(ModelSpec):
        added: int = 0

    model = create_random_model()
    later = Later(*(getattr(model.spec, field.name) for field in fields(model.spec)))
    assert Model(later, model.weights).id == model.id


@pytest.mark.parametrize("model_format", [1, 2, 3, 4])
def test_a_stored_model_keeps_its_id(model_format):
    directory = CHECKPOINTS.with_name(f"format-{model_format}") / "models"
    stored = json.loads((directory / "1/model.json").read_text())
    assert (stored["format"], ModelStore(directory).load().id) == (model_format, stored["id"])


@pytest.mark.parametrize(
    ("unused", "options", "has_refunds", "expected"),
    [
        (["id", "label"], {}, True, ("payment",)),
        (["id", "Is Fraud"], {"label_column": "is fraud"}, True, ("payment",)),
        (["id", "outcome"], {}, False, ("payment",)),
        (["id", "outcome"], {}, True, ()),
        (["id", "label"], {"task": "disputes"}, False, ()),
    ],
)
def test_a_format_3_model_has_event_kinds_unless_its_labels_may_be_later(
    tmp_path, unused, options, has_refunds, expected
):
    directory = shutil.copytree(
        Path(__file__).parents[2] / "cli/sageserve_cli/demo_data/payments/models/1", tmp_path / "1"
    )
    stored = json.loads((directory / "model.json").read_text())
    schema = stored["provenance"]["schema"]
    schema["kinds"][0]["unused"], stored["provenance"]["columns"] = unused, options
    if has_refunds:
        schema["kinds"].append(schema["kinds"][0] | {"name": "refund"})
        schema["relations"].append(
            schema["relations"][0] | {"name": "refunds", "source": "refund", "target": "payment"}
        )
    (directory / "model.json").write_text(json.dumps(stored))
    model = ModelStore(tmp_path).load()
    assert (stored["format"], model.id, model.spec.event_kinds) == (3, stored["id"], expected)
