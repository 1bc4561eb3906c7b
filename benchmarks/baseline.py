"""The server one would write with no cache: both hops from Redis, in pipelines, on every call.

usage: python -m benchmarks.baseline REDIS_URL MODELS PORT
"""

import sys
from itertools import chain, islice
from typing import Any

import grpc
import numpy as np
import redis
import scipy.sparse
import uvloop

from sageserve.packed import CLIENT_MESSAGES as MESSAGES
from sageserve.packed import SERVICE
from sageserve_graph_store import sampling_priority
from sageserve_graph_store.backends.redis.layout import Layout
from sageserve_kernels.ids import Ids
from sageserve_model_store.versions import ModelStore


def aggregate_means(samples: list[list[int]], rows: np.ndarray) -> Any:
    counts = np.array([len(sample) for sample in samples])
    shares = np.float32(1 / counts.clip(min=1)).repeat(counts)
    neighbor_rows = np.fromiter(chain(*samples), np.int64)
    return (
        scipy.sparse.csr_array((shares, neighbor_rows, np.append(0, counts.cumsum())), (len(samples), len(rows))) @ rows
    )


def compute_scores(node_ids: list[bytes], neighbors: list[bytes]) -> list[int]:
    return sampling_priority.compute_scores(
        Ids.from_list(node_ids).compute_hashes(),
        Ids.from_list(neighbors).compute_hashes(),
        np.ones(len(node_ids), np.float32),
    ).tolist()


def sample_first_hops(ids: list[bytes], listed: list[list[bytes]]) -> list[list[bytes]]:
    """Return each new node's 25 neighbours with the lowest priority."""
    flat = iter(compute_scores([node for node, names in zip(ids, listed) for _ in names], list(chain(*listed))))
    return [[name for _, name in sorted(zip(islice(flat, len(names)), names))[:25]] for names in listed]


async def serve(url: str, models: str, port: str) -> None:
    client = redis.from_url(url)
    keys = Layout("default", 1).partitions[0]
    w = ModelStore(models).load().weights

    async def embed(raw: bytes, _: Any) -> bytes:
        nodes = MESSAGES.EmbedRequest.FromString(raw).nodes
        ids = [node.id.encode() for node in nodes]
        first_hop = sample_first_hops(ids, [list({name.encode() for name in node.neighbor_ids}) for node in nodes])
        inner = list(set(chain(*first_hop)))
        pipeline = client.pipeline(transaction=False)
        for name in inner:
            pipeline.zrange(keys.incoming + name, 0, 9)
        stored = dict(zip(inner, pipeline.execute()))

        # The new node enters a neighbour's sample if that is not full, or if it outranks the last entry.
        pairs = [(name, node) for node, sample in zip(ids, first_hop) for name in sample]
        node_ids = [name for name, _ in pairs]
        new_scores = compute_scores(node_ids, [node for _, node in pairs])
        cutoff_scores = compute_scores(node_ids, [(stored[name] or [name])[-1] for name in node_ids])
        states = [(node, sample[:10]) for node, sample in zip(ids, first_hop)]
        state_indices: dict[object, int] = {}
        neighbor_states = []
        for (name, node), score, cutoff in zip(pairs, new_scores, cutoff_scores):
            enters = len(stored[name]) < 10 or score < cutoff
            if (key := (name, node) if enters else name) not in state_indices:
                state_indices[key] = len(states)
                states.append((name, [*stored[name][:9], node] if enters else stored[name]))
            neighbor_states.append(state_indices[key])

        names = list(dict.fromkeys(chain(inner, *stored.values())))
        for start in range(0, len(names), 1000):
            pipeline.mget([keys.features + name for name in names[start : start + 1000]])
        x = np.frombuffer(b"".join(chain((node.features for node in nodes), *pipeline.execute())), np.float32)
        x = x.reshape(len(nodes) + len(names), -1)
        row = {name: index for index, name in enumerate(ids + names)}
        h = x[[row[name] for name, _ in states]] @ w["layers.0.self"] + w["layers.0.bias"]
        h += aggregate_means([[row[name] for name in sample] for _, sample in states], x) @ w["layers.0.neighbor"]
        h = np.maximum(h, 0)
        remaining = iter(neighbor_states)
        out = h[: len(nodes)] @ w["layers.1.self"] + w["layers.1.bias"]
        out += (
            aggregate_means([list(islice(remaining, len(sample))) for sample in first_hop], h) @ w["layers.1.neighbor"]
        )
        return MESSAGES.EmbedResponse(embeddings=[{"values": vector.tobytes()} for vector in out]).SerializeToString()

    handler = grpc.method_handlers_generic_handler(
        SERVICE.full_name, {"Embed": grpc.unary_unary_rpc_method_handler(embed)}
    )
    server = grpc.aio.server(handlers=[handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
