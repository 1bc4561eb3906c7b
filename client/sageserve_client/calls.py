"""The client's I/O-free core. Each method is a generator that yields calls and is sent their responses."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sageserve.packed import CLIENT_MESSAGES as MESSAGES
from sageserve.packed import SERVER_MESSAGES
from sageserve_client import results
from sageserve_client.nodes import NodesLike, as_nodes
from sageserve_client.packed_nodes import PackedNodes

Result = TypeVar("Result")
EncodedNodes: TypeAlias = list[dict[str, Any]] | PackedNodes  # the fields of each message, or its bytes


class Call(NamedTuple):
    method: str
    request: Any


class PipelinedCalls(NamedTuple):
    """Calls that are sent concurrently. `on_outcome` receives each response or error, in order."""

    calls: Iterator[Call]
    on_outcome: Callable[[Any], object]


Exchange: TypeAlias = Generator[Call | PipelinedCalls, Any, Result]


@dataclass
class Session:
    chunk_size: int | None  # None disables chunking
    typed: bool = False  # set once GetInfo has reported a schema


def info(session: Session) -> Exchange[results.Info]:
    """The graph, the promoted model and the server's limits."""
    graph = yield Call("GetInfo", MESSAGES.GetInfoRequest())
    model = graph.model
    return results.Info(
        node_count=graph.node_count,
        edge_count=graph.edge_count,
        directed=graph.directed,
        feature_width=graph.feature_width,
        feature_names=list(graph.feature_names),
        graph_version=graph.graph_version,
        model_version=model.version,
        model_id=model.id,
        dimension=model.dimension,
        aggregator=model.aggregator,
        fanouts=list(model.fanouts),
        label_names=list(model.label_names),
        multi_label=model.multi_label,
        limits=dict(sorted(graph.limits.items())),
        kinds=list(graph.kinds),
        unfinished_loads=list(graph.unfinished_loads),
        schema=results.Schema.from_message(graph.schema) if graph.HasField("schema") else None,
        predicts_number=model.predicts_number,
        recommends=model.recommends,
        keep=model.keep,
        event_kinds=list(model.event_kinds),
    )


def encode_nodes(session: Session, nodes: NodesLike) -> Exchange[EncodedNodes]:
    nodes = as_nodes(nodes)
    if not session.typed and nodes.has_named_features:
        # Fetch the feature order on every call, since the graph may have been replaced.
        graph = yield from info(session)
        if graph.schema is None:
            return nodes.encode_fields(graph)
        session.typed = True
    return (nodes.pack_raw_rows() if session.typed else None) or nodes.encode_fields()


def create_call(method: str, fields: dict[str, Any]) -> Call:
    """A field's value may be `PackedNodes`."""
    packed = {name: value.messages for name, value in fields.items() if type(value) is PackedNodes}
    others = {name: value for name, value in fields.items() if name not in packed} if packed else fields
    request = getattr(MESSAGES, f"{method}Request")(**others)
    if packed:  # the server's messages hold nodes as bytes
        request.MergeFromString(getattr(SERVER_MESSAGES, f"{method}Request")(**packed).SerializeToString())
    return Call(method, request)
