"""Imports live PyG modules with `import_torch`, and prints each one's largest error. It runs where PyTorch is."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

MODELS = {
    "plain": {},
    "max, batch norm, cat": {"aggr": "max", "norm": "batch_norm", "jk": "cat"},
    "gelu, layer norm, max": {"act": "gelu", "norm": "layer_norm", "norm_kwargs": {"mode": "node"}, "jk": "max"},
    "elu first, projected": {"act": "elu", "norm": "batch_norm", "act_first": True, "project": True},
}


def main(*package_directories: str) -> None:
    sys.path += package_directories  # behind the peer's own packages, so that PyTorch keeps its NumPy
    from sageserve import api

    torch.manual_seed(0)
    data = Data(x=torch.randn(2000, 32), edge_index=torch.randint(2000, (2, 8000)))
    errors = {}
    data.edge_index = data.edge_index[:, data.edge_index[0] != data.edge_index[1]].unique(dim=1)
    for name, options in MODELS.items():
        module = GraphSAGE(32, 64, 3, 16, **options)
        module(data.x, data.edge_index)  # moves the batch norms' statistics
        with tempfile.TemporaryDirectory() as directory:
            store, models = Path(directory, "graph.sqlite"), Path(directory, "models")
            api.import_torch(module, data, models, fanouts=[None], watcher=api.QUIET)
            api.load(api.Graph.from_pyg(data), store, watcher=api.QUIET)
            with api.LocalClient(store, models) as client:
                served = client.embed(range(2000)).vectors
        errors[name] = float(np.abs(served - module.eval()(data.x, data.edge_index).detach().numpy()).max())
    print(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
