"""Generates requests, sends them, and verifies a sample of the responses."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np
import scipy.sparse
import uvloop

from sageserve.packed import CLIENT_MESSAGES as MESSAGES
from sageserve.v1 import embedding_pb2
from sageserve_model_store.model import Model
from tests.support.reference import ReferenceGraph, assert_same_vectors

SERVICE = "/sageserve.v1.EmbeddingService/"
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
_NEW_IDS = itertools.count()


class Workload:
    """A new node's degree follows the graph's, capped at 100, and its neighbours are drawn by degree."""

    def __init__(self, x: np.ndarray, edge_index: np.ndarray, ids: Sequence[str] = ()) -> None:
        self.x = x
        self._endpoints = edge_index.ravel().astype(np.int32)
        self.rng = np.random.default_rng(1)
        self.ids = np.array(ids or list(map(str, range(len(x)))), object)
        self._rows = {node: row for row, node in enumerate(self.ids)}
        both = self._endpoints, edge_index[::-1].ravel().astype(np.int32)
        self._adjacency = scipy.sparse.csr_array((np.ones(len(self._endpoints), np.bool_), both), (len(x), len(x)))
        self._degrees = np.diff(self._adjacency.indptr).clip(max=100)

    @classmethod
    def from_file(cls, path: Any) -> Workload:
        with np.load(path) as arrays:
            return cls(arrays["x"], arrays["edge_index"])

    def generate_node_columns(self, count: int) -> tuple[list[str], np.ndarray, list[list[str]]]:
        """Return the ids, features and neighbours of `count` nodes that have never been sent."""
        bounds = np.append(0, self.rng.choice(self._degrees, count).cumsum()).tolist()
        drawn = self.ids[self._endpoints[self.rng.integers(len(self._endpoints), size=bounds[-1])]].tolist()
        features = self.x[self.rng.integers(len(self.x), size=count)] + self.rng.random((count, 1), np.float32)
        return (
            [f"new{next(_NEW_IDS)}" for _ in range(count)],
            features,
            [drawn[a:b] for a, b in itertools.pairwise(bounds)],
        )

    def generate_new_requests(self, calls: int, size: int) -> list[bytes]:
        ids, features, neighbors = self.generate_node_columns(calls * size)
        nodes = [
            {"id": n, "features": row.tobytes(), "neighbor_ids": neighbor_ids}
            for n, row, neighbor_ids in zip(ids, features, neighbors)
        ]
        return [
            MESSAGES.EmbedRequest(nodes=nodes[start : start + size]).SerializeToString()
            for start in range(0, len(nodes), size)
        ]

    def sample_rows(self, calls: int, size: int) -> list[np.ndarray]:
        return [self.rng.choice(len(self.x), size, replace=False) for _ in range(calls)]

    def generate_stored_requests(self, calls: int, size: int) -> list[bytes]:
        batches = ([{"id": node} for node in self.ids[rows]] for rows in self.sample_rows(calls, size))
        return [MESSAGES.EmbedRequest(nodes=nodes).SerializeToString() for nodes in batches]

    def generate_edge_changes(self, calls: int, size: int) -> list[bytes]:
        """The first half of the calls adds edges that the graph lacks, and the second removes them again."""
        pairs = self._endpoints[self.rng.integers(len(self._endpoints), size=(calls * size, 2))]
        pairs = pairs[~self._adjacency[pairs[:, 0], pairs[:, 1]]][: calls // 2 * size]
        groups = [
            [{"source_id": a, "target_id": b} for a, b in group] for group in self.ids[pairs].reshape(-1, size, 2)
        ]
        return [
            MESSAGES.UpdateGraphRequest(
                **{kind: edges}, request_id=f"r{time.time_ns()}-{next(_NEW_IDS)}"
            ).SerializeToString()
            for kind in ("upsert_edges", "remove_edges")
            for edges in groups
        ]

    def verify(self, model: Model, run: Run) -> None:
        """Compare the first node of each sampled response with the float64 reference."""
        assert run.samples
        for raw_request, raw_response in run.samples:
            node = embedding_pb2.EmbedRequest.FromString(raw_request).nodes[0]
            graph = ReferenceGraph()
            graph.features = _LazyDict(lambda name: self.x[self._rows[name]], self._rows)
            graph.sources = _LazyDict(lambda name: dict.fromkeys(self._get_neighbors(name), 1.0), self._rows)
            graph.update([(node.id, node.features or None, list(node.neighbor_ids), None)])
            answer = embedding_pb2.EmbedResponse.FromString(raw_response).embeddings[0]
            assert_same_vectors(answer.values, graph.embed(model, [node.id]))

    def _get_neighbors(self, name: str) -> np.ndarray:
        row = self._rows[name]
        starts = self._adjacency.indptr
        return self.ids[self._adjacency.indices[starts[row] : starts[row + 1]]]


class _LazyDict(dict[str, Any]):
    def __init__(self, make: Callable[[str], Any], known: dict[str, int]) -> None:
        self._make, self._known = make, known

    def __missing__(self, key: str) -> Any:
        return self.setdefault(key, self._make(key))

    def __contains__(self, key: object) -> bool:
        return key in self._known or super().__contains__(key)


@dataclass
class Run:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)  # of the calls that succeeded
    refused: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[bytes, bytes]] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def get_latency_ms(self, percentile: float) -> float:
        return float(np.percentile(self.latencies, percentile)) * 1000


async def send(
    address: str,
    method: str,
    requests: Sequence[bytes],
    in_flight: int,
    *,
    connections: int = 1,
    per_second: float | None = None,
    until: asyncio.Future[Any] | None = None,
    allow_refusals: bool = False,
) -> Run:
    """Keeps `in_flight` calls going, or starts them at `per_second`, until the requests run out or `until` is done."""
    channels = [grpc.aio.insecure_channel(address, _OPTIONS) for _ in range(connections)]
    await asyncio.gather(*(channel.channel_ready() for channel in channels))
    run = Run()
    pending = enumerate(requests)
    started_at = time.perf_counter()

    async def run_caller(channel: Any) -> None:
        call = channel.unary_unary(method if method[0] == "/" else SERVICE + method)
        for index, request in pending:
            if per_second:
                await asyncio.sleep(started_at + index / per_second - time.perf_counter())
            if until and until.done():
                return
            sent = time.perf_counter()
            try:
                response = await call(request)
            except grpc.RpcError as error:
                if not allow_refusals:
                    raise
                run.refused[error.code().name] += 1
                continue
            run.latencies.append(time.perf_counter() - sent)
            if index in (0, len(requests) - 1):
                run.samples.append((request, response))

    await asyncio.gather(*(run_caller(channels[number % connections]) for number in range(in_flight)))
    run.seconds = time.perf_counter() - started_at
    await asyncio.gather(*(channel.close() for channel in channels))
    return run


def measure(address: str, method: str, requests: Sequence[bytes], in_flight: int, **options: Any) -> Run:
    return uvloop.run(send(address, method, requests, in_flight, **options))


def run_concurrently(main: Coroutine[Any, Any, Run], *others: Callable[[Any], Coroutine[Any, Any, Run]]) -> list[Run]:
    """Run `main` concurrently with each of `others`, which are passed the task of `main`."""

    async def gather_runs() -> list[Run]:
        task = asyncio.create_task(main)
        return list(await asyncio.gather(task, *(other(task) for other in others)))

    return uvloop.run(gather_runs())
