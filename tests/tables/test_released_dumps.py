"""Dumps that a release has written keep loading, and dump again with the same content."""

import pyarrow.parquet as pq
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve_model_store.versions import ModelStore
from tests.support.commands import write_files
from tests.support.datasets import BLOCK_DUMP, DUMPS
from tests.support.samples import create_random_model


def read_rows(directory):
    return {path.name: sorted(map(repr, pq.read_table(path).to_pylist())) for path in directory.iterdir()}


@pytest.mark.parametrize(("name", "counts"), [("dense", (3, 2)), ("blocks", (2, 0)), ("records", (5, 4))])
def test_a_released_dump_loads_merges_and_dumps_again(tmp_path, store_settings, name, counts):
    for load_index in range(2):  # a bulk load, and then updates
        summary = api.load(DUMPS / name, store_settings, watcher=api.QUIET).summary
        assert (summary.nodes, summary.edges) == counts
        api.dump(directory := tmp_path / f"dump{load_index}", store_settings, watcher=api.QUIET)
        assert read_rows(directory) == read_rows(DUMPS / name)


def test_a_graph_with_feature_blocks_takes_tables_of_several_kinds_but_cannot_be_created_from_them(tmp_path):
    files = {"nodes_user_csv": "id,age\n2,40\n", "nodes_item_csv": "id,price\n2,3\n", "edges_user_item_csv": "2,1\n"}
    graph = api.Graph.from_files(write_files(tmp_path / "more", **files), typed=False)
    store, models = tmp_path / "g.db", tmp_path / "models"
    api.load(BLOCK_DUMP, store, watcher=api.QUIET)
    api.load(graph, store, watcher=api.QUIET)
    with pytest.raises(InvalidInputError, match=r"several kinds of node .* Omit `plain`"):
        api.load(graph, store, replace=True, watcher=api.QUIET)

    api.dump(tmp_path / "dump", store, watcher=api.QUIET)
    api.load(tmp_path / "dump", store, replace=True, watcher=api.QUIET)
    assert api.list_graphs(store)[0].kinds == ("item", "user")
    ModelStore(models).publish(create_random_model(width=2))
    with api.LocalClient(store, models) as client:
        user, item = client.get_nodes(["user:2", "item:2"])
        assert len(client.embed(["user:2", "item:1"]).vectors) == 2
    assert (user.features.tolist(), user.neighbors, item.features.tolist()) == ([0, 40], ["item:1"], [3, 0])
