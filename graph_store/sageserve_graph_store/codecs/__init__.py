"""The two encodings of nodes and edges in a store. No other module knows a graph format."""

from functools import lru_cache

from sageserve_graph_store.codecs.base import StorageCodec
from sageserve_graph_store.codecs.dense import DenseCodec
from sageserve_graph_store.codecs.record import RecordCodec
from sageserve_graph_store.schema import Schema


@lru_cache(maxsize=8)
def get_codec(schema: Schema) -> StorageCodec:
    return DenseCodec(schema) if schema.is_dense else RecordCodec(schema)
