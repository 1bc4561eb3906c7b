"""PyTorch Geometric on a typed graph: its heterogeneous C++ sampler, and a SAGEConv for each relation.

usage: hetero_peer.py serve GRAPH.npz PORT
       hetero_peer.py export GRAPH.npz WEIGHTS.npz OUTPUTS.npz

The model is what `to_hetero` makes of a linear encoder and two mean layers of width 256, less the rows that it would
waste. It reads each node's numbers from an array, and so parses no raw values.
"""

import sys

import numpy as np
import pyg_lib
import scipy.sparse as sp
import torch
from pyg_peer import FANOUTS, WIDTH, serve_function
from torch import Tensor
from torch_geometric.nn import SAGEConv


class HeteroSage:
    def __init__(self, path: str) -> None:
        edges = dict[tuple[str, str, str], np.ndarray]()
        arrays = dict(np.load(path))
        self.x = {kind: torch.from_numpy(arrays.pop(kind)) for kind in list(arrays) if "." not in kind}
        sizes = {kind: len(values) for kind, values in self.x.items()}
        for name, endpoints in arrays.items():
            source, relation, target = name.split(".")
            if source == target:
                edges[source, relation, target] = np.concatenate([endpoints, endpoints[::-1]], axis=1)
            else:
                edges[source, relation, target] = endpoints
                edges[target, f"rev_{relation}", source] = endpoints[::-1]
        self.starts, self.neighbors = {}, {}
        for key, (sources, targets) in edges.items():
            matrix = sp.csr_matrix((np.ones(len(sources), bool), (targets, sources)), (sizes[key[2]], sizes[key[0]]))
            self.starts[key], self.neighbors[key] = (
                torch.from_numpy(a).long() for a in (matrix.indptr, matrix.indices)
            )
        torch.manual_seed(0)
        self.encoders = {kind: torch.nn.Linear(values.shape[1], WIDTH) for kind, values in self.x.items()}
        self.layers = [{key: SAGEConv((WIDTH, WIDTH), WIDTH) for key in edges} for _ in FANOUTS]

    def export(self, weights_path: str, outputs_path: str) -> None:
        """Save the state dict under the names that `to_hetero` gives, and every payment's output with no sampling."""
        modules = {f"encoder.{kind}": module for kind, module in self.encoders.items()}
        for index, layer in enumerate(self.layers):
            modules |= {f"convs.{index}.{'__'.join(key)}": conv for key, conv in layer.items()}
        weights = {
            f"{prefix}.{name}": value for prefix, each in modules.items() for name, value in each.state_dict().items()
        }
        np.savez(weights_path, **{name: value.numpy() for name, value in weights.items()})
        np.savez(outputs_path, payment=self(torch.arange(len(self.x["payment"])), [-1, -1]).numpy())

    def __call__(self, seeds: Tensor, fanouts: list[int] = FANOUTS) -> Tensor:
        rows, columns, nodes, _, per_hop, edges_per_hop = pyg_lib.sampler.hetero_neighbor_sample(
            self.starts,
            self.neighbors,
            {"payment": seeds},
            dict.fromkeys(self.starts, fanouts),
            csc=True,
            return_edge_id=False,
        )
        h = {kind: self.encoders[kind](self.x[kind].index_select(0, rows)).relu() for kind, rows in nodes.items()}
        for hops, layer in zip((2, 1), self.layers):
            above: dict[str, Tensor] = {}
            for key, conv in layer.items():
                source, _, target = key
                if count := sum(per_hop[target][:hops]):
                    edges = torch.stack([rows[key], columns[key]])[:, : sum(edges_per_hop[key][:hops])]
                    above[target] = conv((h[source], h[target][:count]), edges) + above.get(target, 0)
            h = {kind: values.relu() for kind, values in above.items()} if hops > 1 else above
        return h["payment"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if sys.argv[1] == "export":
        HeteroSage(sys.argv[2]).export(*sys.argv[3:])
    else:
        serve_function(HeteroSage(sys.argv[2]), sys.argv[3])
