"""A request's nodes and context, validated against the graph's schema once for all of its chunks."""

from collections.abc import Sequence

from sageserve.errors import InvalidInputError
from sageserve.limits import Limits
from sageserve_engine.request import Request
from sageserve_graph_store.batch_parser import parse_row_batch
from sageserve_graph_store.batches import NodeBatch
from sageserve_graph_store.dense_parser import DenseParser
from sageserve_graph_store.edits import Edits, Row, RowBatch
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.mutation import Mutation, MutationBuilder, create_private_mutation
from sageserve_graph_store.row_parser import get_parser, parse_as_of
from sageserve_kernels.arrays import Ints


class ParsedRequest:
    """Raises for whatever is wrong regardless of what the graph holds."""

    def __init__(self, request: Request, header: GraphHeader, limits: Limits, event_kinds: tuple[str, ...]) -> None:
        self.request = request
        self._schema = header.schema
        self._limits = limits
        self._parser = parser = get_parser(header)
        self._nodes: NodeBatch | Sequence[Row]
        if isinstance(parser, DenseParser):  # whose nodes stay columnar
            self._nodes = parser.validate_nodes(request.nodes, "nodes", limits, ids_required=False)
        else:
            self._nodes = parse_row_batch(header, request.nodes, "nodes", limits, ids_required=False)
            if not isinstance(self._nodes, RowBatch):  # in which every time is that of a row
                self._reject_unused_times(self._nodes, event_kinds)
        self.context = self._parse_context() if request.has_context else None
        self.as_of = parse_as_of(request.as_of, header)

    def list_rows(self) -> Sequence[Row]:
        if isinstance(self._nodes, NodeBatch):
            return self._parser.parse_rows(self._nodes, "nodes", self._limits, ids_required=False)
        return self._nodes

    def build_mutation(self, indices: Ints) -> Mutation:
        """Return a shared group for the context, if there is one, and a private group of the nodes at `indices`."""
        if isinstance(self._nodes, RowBatch) and not self.context:
            return create_private_mutation(self._nodes.take(indices))
        builder = MutationBuilder(self._schema)
        if self.context:
            builder.add(self.context, self.request.skip_unknown_neighbors, is_counted=False)
        nodes = self._nodes
        if isinstance(nodes, NodeBatch):
            return builder.build_with_dense_nodes(nodes if len(indices) == nodes.size else nodes.take(indices))
        rows = nodes.take(indices) if isinstance(nodes, RowBatch) else [nodes[index] for index in indices.tolist()]
        builder.add(Edits(rows), True, is_counted=False, is_private=True)
        return builder.build()

    def _reject_unused_times(self, rows: Sequence[Row], event_kinds: tuple[str, ...]) -> None:
        schema = self._schema
        for index, row in enumerate(rows):
            kind = schema.kinds[row.kind]
            if row.time is None or (kind.timed and (row.columns is not None or kind.name in event_kinds)):
                continue
            if not any(link.time is None and schema.relations[link.relation].timed for link in row.links):
                raise InvalidInputError(
                    f"{self.request.nodes.describe('nodes', index)}: its `time` would have no effect, since it is not "
                    "the time of a row or of a link. To answer as of that time, set `as_of`."
                )

    def _parse_context(self) -> Edits:
        request = self.request
        rows = self._parser.parse_rows(request.context_nodes, "context_nodes", self._limits)
        context = Edits(rows, self._parser.parse_links(request.context_edges, "context_edges"))
        if request.nodes.size - request.compared_nodes == 1 and (own := self.list_rows()[0]).columns is not None:
            named = {*(row.id for row in rows), *(node for link in context.list_links() for node in link[1:3])}
            if own.id in named:
                # A lone node's values and keys are upserted with the context, so that the context may link to it.
                return context._replace(
                    rows=[*rows, own._replace(links=[k for k in own.links if k.relation in own.keys])]
                )
        return context
