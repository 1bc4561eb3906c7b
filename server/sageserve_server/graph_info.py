"""The graph's fields of a GetInfo response. They need no model."""

from functools import lru_cache, partial
from typing import Any

from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve_graph_store import timestamps
from sageserve_graph_store.block_kinds import find_block_kinds
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.schema import Kind, Schema
from sageserve_graph_store.snapshot import count_edges
from sageserve_graph_store.store import GraphStore


class GraphInfo:
    def __init__(self, store: GraphStore) -> None:
        self._store = store
        self._find_kinds = lru_cache(maxsize=1)(partial(find_block_kinds, store))

    def build_response(self) -> Any:
        header = self._store.read_header()
        head, edge_count = count_edges(self._store)
        return MESSAGES.GetInfoResponse(
            node_count=head.node_count,
            edge_count=edge_count,
            feature_width=header.feature_width,
            graph_version=head.version,
            feature_names=header.feature_names,
            directed=header.is_directed,
            schema=None if header.schema.is_dense else _encode_schema(header.schema, head),
            kinds=self._find_kinds(header),
            unfinished_loads=self._store.list_unfinished_loads(),
        )


def _encode_schema(schema: Schema, head: Head) -> dict[str, Any]:
    def encode_columns(kind: Kind) -> list[dict[str, Any]]:
        keys = [
            relation.key_column for relation in schema.relations if relation.key_column and relation.source == kind.name
        ]
        other_roles = {*keys, kind.time_column, *(column.name for column in kind.columns)}
        keys += [name for name in schema.list_key_parts(kind) if name not in other_roles]
        return [
            *({"name": column.name, "type": column.type, "width": column.width} for column in kind.columns),
            *({"name": name, "type": "key"} for name in keys),
            *([{"name": kind.time_column, "type": "time"}] if kind.time_column else []),
        ]

    return {
        "kinds": [
            {
                "name": kind.name,
                "columns": encode_columns(kind),
                "timed": kind.timed,
                "implicit": kind.implicit,
                "id_columns": [part.name for part in kind.id_parts],
            }
            for kind in schema.kinds
        ],
        "relations": [
            {
                "name": relation.name,
                "source_kind": relation.source,
                "target_kind": relation.target,
                "directed": relation.directed,
                "timed": relation.timed,
                "key_column": relation.key_column,
                "key_columns": [part.name for part in relation.key_parts],
            }
            for relation in schema.relations
        ],
        "newest_time": "" if head.clock == timestamps.NO_TIME else timestamps.as_text(head.clock, schema.counted_time),
        "half_life": schema.half_life / timestamps.SECOND,
    }
