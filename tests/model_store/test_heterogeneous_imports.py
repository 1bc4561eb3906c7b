"""Checkpoints with a convolution for each type of edge."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from sageserve import api
from sageserve.errors import InvalidInputError
from tests.support.commands import run

CHECKPOINT = Path(__file__).parents[1] / "fixtures/checkpoints/wider/hetero"
EDGE_TYPE = re.compile(r"(\w+?)__(\w+)__(\w+)")


def import_renamed(directory, rename):
    tensors = safetensors.numpy.load_file(CHECKPOINT.with_suffix(".safetensors"))
    safetensors.numpy.save_file({rename(key): value for key, value in tensors.items()}, directory / "model.safetensors")
    checked = "--data", CHECKPOINT, "--outputs", CHECKPOINT.with_suffix(".npz")
    run("import-model", directory / "model.safetensors", "--models", directory / "models", *checked)


def as_dgl(key):
    key = EDGE_TYPE.sub(r"mods.\2", key).replace("lin_l.weight", "fc_neigh.weight")
    return key.replace("lin_l.bias", "fc_self.bias").replace("lin_r", "fc_self")


@pytest.mark.parametrize(
    "rename",
    [str, lambda key: EDGE_TYPE.sub(r"convs.<\1___\2___\3>", key), as_dgl],
    ids=["to_hetero", "HeteroConv", "HeteroGraphConv"],
)
def test_it_serves_its_librarys_own_vectors(tmp_path, rename):
    import_renamed(tmp_path, rename)
    run("load", CHECKPOINT, "--store", store := tmp_path / "graph.sqlite")
    with api.LocalClient(store, tmp_path / "models") as client:
        for kind, expected in np.load(CHECKPOINT.with_suffix(".npz")).items():
            vectors = client.embed([f"{kind}:{number}" for number in range(len(expected))]).vectors
            np.testing.assert_allclose(vectors, expected, atol=1e-4)


def test_a_type_of_edge_that_the_data_lacks_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match=r'"user__rents__item" is none of the data.s relations'):
        import_renamed(tmp_path, lambda key: key.replace("__buys__", "__rents__"))
