"""The engine's request and answer types."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sageserve.errors import InvalidInputError, LimitExceededError
from sageserve.limits import Limits
from sageserve_graph_store.batches import NO_EDGES, NO_NODES, EdgeBatch, NodeBatch
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.validation import check_edges
from sageserve_kernels.arrays import Flags, Floats, Hashes, Ints
from sageserve_kernels.ids import Ids
from sageserve_model_store.aggregates.windows import Windows
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_model_store.layers.summaries import Samples
from sageserve_model_store.ranking.activity import UserLinks

NODES_PER_CHUNK = 256
_MAX_DERIVED_NODES_PER_NODE = 32


class SampledNeighbors(NamedTuple):
    hop: int
    node_id: bytes
    neighbor_ids: list[bytes]
    relation: str = ""


class TreeLevel(NamedTuple):
    """State i is computed from the members in `samples.offsets[i : i + 2]`: its own node, and then its samples."""

    samples: Samples
    nodes: Ints  # for each member, its index in the tree's ids
    inputs: Ints  # for each member, its state one level down


class History(NamedTuple):
    """All that one node's summary was computed from."""

    windows: Windows
    anchors: Hashes  # for each window


class Tree(NamedTuple):
    """All that one vector was computed from."""

    levels: list[TreeLevel]  # from the first layer up to the node itself
    inputs: NodeInputs  # of the states at level 0
    ids: Ids
    history: History | None  # if the model has summaries


@dataclass(eq=False, slots=True)
class Request:
    nodes: NodeBatch
    context_nodes: NodeBatch = NO_NODES
    context_edges: EdgeBatch = NO_EDGES
    skip_unknown_neighbors: bool = False
    skip_unknown_nodes: bool = False
    as_of: str = ""  # a time, written as a node's is
    predicts: bool = False  # whether the answer needs `summaries`
    explain: bool = False
    with_trees: bool = False
    # The number of trailing nodes that are only there to be compared with the ones before them.
    compared_nodes: int = 0
    # The number of trailing nodes that the server has added. They count towards a limit of their own.
    derived_nodes: int = 0
    # For a model with a ranker: the number of leading nodes that get `summaries`, and of those that get `links`.
    ranked_nodes: int = 0
    user_nodes: int = 0
    # The number of nodes that are answered under one hold of the cache's locks.
    chunk_size: int = NODES_PER_CHUNK

    @property
    def has_context(self) -> bool:
        return bool(self.context_nodes.size or self.context_edges.sources)

    def check(self, limits: Limits) -> None:
        """Raise for whatever is wrong regardless of what the graph holds."""
        if not self.nodes.size:
            raise InvalidInputError("The request has no nodes. Give at least one.")
        limits.enforce("max_nodes", self.nodes.size - self.derived_nodes, "The request has {} nodes")
        if self.derived_nodes > _MAX_DERIVED_NODES_PER_NODE * limits.max_nodes:
            raise LimitExceededError(
                f"Ranking for these nodes reads {self.derived_nodes:,} others; the limit is "
                f"{_MAX_DERIVED_NODES_PER_NODE} times {limits.max_nodes:,} (`max_nodes`). Send fewer nodes."
            )
        if self.has_context:
            context = self.context_nodes
            items = context.size + len(context.neighbors.starts) + len(self.context_edges.sources)
            limits.enforce("max_update_items", items, "The context has {} nodes and edges")
            check_edges(self.context_edges, "context_edges", limits)


class StoredPage(NamedTuple):
    """Some stored nodes, with their rows of an `Answer`."""

    ids: list[bytes]
    vectors: Floats
    summaries: np.ndarray


class Answer(NamedTuple):
    vectors: Floats  # zeros for an unknown node
    head: Head
    times: Ints  # the time, in microseconds, as of which each node was answered; empty if the graph has no times
    summaries: np.ndarray  # float64 (node_count, summary_width): what a head or a ranker reads besides vector and time
    unknown_nodes: Flags
    stored_nodes: Flags  # as against new ones
    unknown_neighbors: dict[int, list[bytes]]  # by node
    neighborhoods: dict[int, Callable[[], Iterable[SampledNeighbors]]]  # by node, if they are explained
    trees: dict[int, Callable[[], Tree]]  # by node, if they are asked for
    links: dict[int, UserLinks[bytes]]  # by node, for those of `user_nodes` that are of the users' kind

    def merge(self, indices: Ints, part: Answer) -> Answer:
        """Overwrite the nodes at `indices` with those of `part`, and return the result at the version of `part`."""
        self.vectors[indices], self.summaries[indices] = part.vectors, part.summaries
        self.unknown_nodes[indices], self.stored_nodes[indices] = part.unknown_nodes, part.stored_nodes
        if len(self.times):
            self.times[indices] = part.times
        for name in "unknown_neighbors", "neighborhoods", "trees", "links":
            entries = getattr(self, name)
            for index in indices.tolist() if entries else ():
                entries.pop(index, None)
            entries.update({int(indices[index]): entry for index, entry in getattr(part, name).items()})
        return self._replace(head=part.head)
