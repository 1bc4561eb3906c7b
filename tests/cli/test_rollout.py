"""Neither `load --replace` nor `models promote` leaves a model and a graph that do not fit each other."""

from dataclasses import replace

import pytest

from sageserve import api
from sageserve.errors import InvalidInputError, ModelError
from sageserve_client import Nodes
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.schema import Column
from sageserve_model_store.versions import ModelStore
from sageserve_server.settings import ServerSettings
from tests.support.commands import run
from tests.support.record_datasets import write_tables
from tests.support.record_samples import create_record_model
from tests.support.serving import Background

LAYOUT = '[nodes.item]\nfile = "items.csv"\nlinks = { shop = "shop" }\n'
ITEMS = {"id": range(40), "shop": ["s1", "s2"] * 20, "size": ["S", "38", "40", "L"] * 10, "price": range(40)}


@pytest.fixture
def deployment(tmp_path, monkeypatch):
    """A graph and a model in the default locations."""
    monkeypatch.chdir(tmp_path)
    run("load", write_tables(tmp_path / "data", LAYOUT, items=ITEMS))
    settings, versions = StoreSettings("sageserve-data/graph.sqlite"), ModelStore("sageserve-data/models")
    with settings.opened() as store:
        schema = store.read_header().schema
    versions.publish(create_model(schema))
    return ServerSettings(settings, versions.directory, port=0), versions, schema


def create_model(schema, **changed_columns):
    item = schema.kinds[0]
    columns = {column.name: column for column in item.columns} | {
        name: Column(name, type_) for name, type_ in changed_columns.items()
    }
    schema = replace(schema, kinds=(replace(item, columns=tuple(columns.values())), *schema.kinds[1:]))
    return replace(create_record_model(schema), provenance={"schema": schema.to_json()})


@pytest.mark.parametrize("size", [[38, 40] * 20, [None] * 40, [f"size{index}" for index in range(40)]])
def test_a_replacement_keeps_the_types_that_were_inferred_before(deployment, tmp_path, size):
    with Background(deployment[0]) as server:
        run("load", write_tables(tmp_path / "data", items=ITEMS | {"size": size}), "--replace", "--models", "elsewhere")
        assert server.client.info().schema.kinds["item"].columns["size"] == "category"
        assert server.client.embed(Nodes("item:new", {"size": "L"})).vectors.shape == (1, 8)


def test_a_replacement_whose_cells_no_longer_fit_their_type_is_refused_unless_declared(deployment, tmp_path):
    data = write_tables(tmp_path / "data", items=ITEMS | {"price": ["low", "high"] * 20})
    with pytest.raises(
        InvalidInputError, match='"price" is a number in the stored graph, and now looks like a category'
    ):
        run("load", data, "--replace")
    run("load", write_tables(data, LAYOUT + 'categories = ["price"]'), "--replace")
    run("load", write_tables(data, LAYOUT, items=ITEMS), "--replace", "--new-graph")
    with api.StoreClient() as client:
        assert client.info().schema.kinds["item"].columns["price"] == "number"


def test_one_blank_cell_does_not_turn_a_plain_graph_into_a_typed_one(tmp_path):
    store = "--store", tmp_path / "graph.sqlite"
    run("load", write_tables(tmp_path / "data", nodes={"id": [1, 2], "x": [1, 2], "z": [1, 2]}), *store)
    data = write_tables(tmp_path / "data", nodes={"id": [1, 2], "x": [1, None], "z": [1, 2]})
    with pytest.raises(InvalidInputError, match="would now be read as typed"):
        run("load", data, *store, "--replace")
    run("load", data, *store, "--replace", "--typed")


def test_a_replacement_that_a_running_server_could_not_serve_is_refused(deployment, tmp_path):
    settings, versions, schema = deployment
    data = write_tables(tmp_path / "data", LAYOUT + 'categories = ["price"]')
    with Background(settings) as server:
        with pytest.raises(ModelError, match=r'serving model version 1.*"price".*--new-graph'):
            run("load", data, "--replace")
        assert server.client.embed("item:1").model_version == 1
        versions.publish(create_model(schema, price="category"))
        run("load", data, "--replace")
    run("models", "promote", 2, "--store", settings.store.url)


def test_a_version_that_does_not_fit_the_stored_graph_is_not_promoted(deployment):
    _, versions, schema = deployment
    versions.publish(create_model(schema, weight="number"))
    with pytest.raises(ModelError, match=r'does not fit the stored graph.*"weight"'):
        run("models", "promote", 2)
    assert versions.get_promoted_version() == 1


def test_with_no_store_a_conflict_is_refused_and_a_new_server_falls_back(deployment, tmp_path, monkeypatch, caplog):
    settings, versions, schema = deployment
    settings = replace(
        settings, store=StoreSettings(str(tmp_path / settings.store.url)), models=tmp_path / versions.directory
    )
    versions.publish(create_model(schema, price="category"))
    versions.publish(create_model(schema, weight="number"))
    monkeypatch.chdir(tmp_path / "data")
    with pytest.raises(ModelError, match='"price" is a number'):
        run("models", "promote", 2, "--models", settings.models)
    run("models", "promote", 3, "--models", settings.models)
    run("models", "promote", 2, "--models", settings.models, "--new-graph")
    with Background(settings) as server:
        assert server.client.embed("item:1").model_version == 1
    assert "model_refused" in [record.msg for record in caplog.records]
