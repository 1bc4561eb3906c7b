"""Compiles or loads the kernels before the port opens, so that no call waits for the compiler.

On a first start, the planner takes half of that time. A second process meanwhile compiles the kernels that need no
model, and this one finds them in Numba's cache.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from sageserve.limits import Limits
from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.engine import Engine
from sageserve_engine.request import Request
from sageserve_engine.warmup import compile_layer_kernels
from sageserve_graph_store.backends.memory import MemoryStore
from sageserve_graph_store.batch_parser import MIN_BATCH_SIZE, parse_row_batch
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.edits import Edits
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.mutation import MutationBuilder
from sageserve_graph_store.resolver.resolve import Delta, resolve_mutation
from sageserve_graph_store.resolver.stored_state import StoredState
from sageserve_kernels.jit import listen_for_first_compile
from sageserve_server.codec import requests
from sageserve_server.codec.rows import find_shared_time, write_rows

_EMPTY_CACHE_BYTES = 2**20


def compile_kernels(engine: Engine) -> None:
    """Decode, embed and encode a node with no neighbours. Nothing is written to the store."""
    header = engine.graph.header
    with _compile_in_second_process(header):
        answer = engine.compile_kernels()
        if header.schema.is_dense:
            node = MESSAGES.Node(features=np.zeros(header.feature_width, np.float32).tobytes())
            engine.embed(Request(requests.decode_nodes([node.SerializeToString()], Limits(), "max_nodes")))
        if engine.model.spec.classifier:
            engine.model.predict(answer.vectors, answer.summaries, answer.times)
        elif engine.ranker:
            engine.ranker.compile_kernels()
    _compile_graph_kernels(engine.graph)


@contextmanager
def _compile_in_second_process(header: GraphHeader) -> Iterator[None]:
    """Start the process at the block's first miss in Numba's cache. If it fails, this one compiles everything."""

    def start_process() -> None:
        if (os.process_cpu_count() or 1) == 1:
            return
        with tempfile.TemporaryFile("w+", encoding="utf-8") as header_file:
            header_file.write(header.encode())
            header_file.seek(0)
            command = [sys.executable, "-P", "-m", __name__]
            stack.enter_context(subprocess.Popen(command, stdin=header_file, stderr=subprocess.DEVNULL))

    with ExitStack() as stack, listen_for_first_compile(start_process):
        yield


def _compile_graph_kernels(graph: GraphCache) -> None:
    """Run the kernels that decode requests, write to the graph and encode replies."""
    header = graph.header
    node = MESSAGES.Node(id=f"{header.schema.kinds[0].prefix}0", values=[{}])
    nodes = requests.decode_nodes([node.SerializeToString()] * MIN_BATCH_SIZE, Limits(), "max_nodes")
    if not header.schema.is_dense:
        MutationBuilder(header.schema).add(Edits(parse_row_batch(header, nodes, "nodes", Limits())))
    vectors, is_unknown = np.zeros((nodes.size, 1), np.float32), np.zeros(nodes.size, np.bool_)
    times = np.zeros(nodes.size, np.int64)
    write_rows(nodes.ids, vectors, is_unknown, {}, times)
    find_shared_time(times, is_unknown, 0, 1)

    # Reads resolve inside the planner's kernel, and updates in one of their own.
    mutation = MutationBuilder(header.schema).build()
    stored = StoredState(mutation.ids)
    stored.exists = np.empty(0, np.bool_)
    delta = resolve_mutation(header.schema, mutation, stored, graph.position.head)
    assert isinstance(delta, Delta)
    get_codec(header.schema).encode_change(delta)


def _compile_for_empty_graph(header: GraphHeader) -> None:
    store = MemoryStore()
    store.create(header)
    graph = GraphCache(store, _EMPTY_CACHE_BYTES)
    graph.compile_kernels()
    compile_layer_kernels(graph.tier)
    _compile_graph_kernels(graph)


if __name__ == "__main__":
    _compile_for_empty_graph(GraphHeader.decode(sys.stdin.read()))
