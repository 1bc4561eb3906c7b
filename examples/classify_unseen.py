"""Train without a graph's test nodes, send each to Embed as a new node, and classify the vectors.

usage: python examples/classify_unseen.py DATA [REDIS_URL]

DATA holds nodes.parquet (id, label, split, features) and edges.parquet (source, target).
The graph named "example" in that Redis is replaced.
"""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from commands import run_sageserve, start_server
from sklearn.linear_model import LogisticRegression

from sageserve_client import AsyncClient, Client, Nodes


async def embed_one_by_one(address: str, nodes: list[Nodes]) -> list[np.ndarray]:
    in_flight = asyncio.Semaphore(32)
    async with AsyncClient(address) as client:

        async def embed(node: Nodes) -> np.ndarray:
            async with in_flight:
                return (await client.embed(node)).vectors[0]

        return await asyncio.gather(*map(embed, nodes))


def main(data: str, store: str = "redis://127.0.0.1:6379") -> None:
    nodes, edges = (pq.read_table(f"{data}/{name}.parquet") for name in ("nodes", "edges"))
    seen = nodes.filter(pc.field("split") != "test")
    unseen = nodes.filter(pc.field("split") == "test").to_pydict()
    stored = set(seen["id"].to_pylist())
    neighbors = defaultdict(list)
    for source, target in zip(edges["source"].to_pylist(), edges["target"].to_pylist()):
        if target in stored:
            neighbors[source].append(target)
        if source in stored:
            neighbors[target].append(source)
    new = [Nodes(node, features, neighbors[node]) for node, features in zip(unseen["id"], unseen["features"])]

    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(seen, Path(directory, "nodes.parquet"))
        pq.write_table(edges, Path(directory, "edges.parquet"))
        graph = ("--store", store, "--graph", "example")
        models = ("--models", f"{directory}/models")
        run_sageserve("train", directory, "--drop-dangling", *models)
        run_sageserve("load", directory, "--drop-dangling", "--replace", *graph)
        with start_server(*graph, *models) as address, Client(address) as client:
            known = client.embed(seen["id"].to_pylist()).vectors
            started_at = time.perf_counter()
            vectors = asyncio.run(embed_one_by_one(address, new))
            seconds = time.perf_counter() - started_at

    for name, train_rows, test_rows in [
        ("served vectors", known, vectors),
        ("features alone", seen["features"].to_pylist(), unseen["features"]),
    ]:
        classifier = LogisticRegression(max_iter=1000).fit(train_rows, seen["label"].to_pylist())
        print(f"Accuracy on {len(new):,} unseen nodes, {name}: {classifier.score(test_rows, unseen['label']):.3f}")
    print(f"{len(new) / seconds:,.0f} calls a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
