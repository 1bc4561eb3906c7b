"""Answering one request at one version of the graph, in chunks that let other calls run between them."""

import time
from collections import deque
from contextlib import ExitStack
from functools import cache

import numpy as np

from sageserve.errors import UnavailableError
from sageserve.limits import Limits
from sageserve_engine.chunk_runner import ChunkAnswer, ChunkRunner
from sageserve_engine.model_cache import ModelCache
from sageserve_engine.planner.outcomes import TooLarge
from sageserve_engine.planner.read_set import ReadSet, WriteSet
from sageserve_engine.planner.visibility import get_default_time
from sageserve_engine.request import Answer, Request
from sageserve_graph_store.change_log import Head
from sageserve_kernels.arrays import Ints
from sageserve_kernels.blocking_hook import notify_blocking_operation

_ROUNDS_BEFORE_PINNING = 4
_MAX_ROUNDS = 200
_EMPTY = np.empty(0, np.int64)


def execute_request(cache: ModelCache, request: Request, limits: Limits) -> Answer:
    runner = ChunkRunner(cache, request, limits)
    indices = np.arange(request.nodes.size)
    if len(indices) > request.chunk_size:
        size = request.chunk_size
        return _ChunkedRequest(cache, runner).run(
            [indices[start : start + size] for start in range(0, len(indices), size)]
        )
    if isinstance(outcome := runner.answer(indices), TooLarge):
        return _ChunkedRequest(cache, runner).run(_split(indices, outcome))
    return outcome.answer


class _ChunkedRequest:
    """Chunks are answered at whatever version the cache has. Those that later entries alter are then answered again."""

    def __init__(self, cache: ModelCache, runner: ChunkRunner) -> None:
        self._runner = runner
        self._sync = cache.graph.sync
        self._is_directed = cache.header.directed
        self._first_position = self._sync.position
        self._read_sets: list[ReadSet] = []
        self._answer = runner.create_empty_answer(runner.request.nodes.size, self._first_position.head)
        self._follows_clock = np.zeros(len(self._answer.times), np.bool_)

    def run(self, chunks: list[Ints]) -> Answer:
        size = self._runner.request.chunk_size
        with ExitStack() as pinning:
            for round_number in range(_MAX_ROUNDS):
                if round_number == _ROUNDS_BEFORE_PINNING:
                    pinning.enter_context(self._sync.pin_version())
                self._answer_chunks(deque(chunks), is_recomputing=round_number > 0)
                if not len(stale := self._take_stale()):
                    # The clock may have moved since a chunk was answered, without changing what that chunk read.
                    times, present = self._answer.times, get_default_time(self._answer.head.clock)
                    np.maximum(times, present, out=times, where=self._follows_clock)
                    return self._answer
                chunks = [stale[start : start + size] for start in range(0, len(stale), size)]
        raise UnavailableError("The graph kept changing under this call. Try again, with fewer nodes.")

    def _answer_chunks(self, pending: deque[Ints], is_recomputing: bool) -> None:
        while pending:
            indices = pending.popleft()
            notify_blocking_operation()
            if isinstance(outcome := self._runner.answer(indices, is_recomputing), TooLarge):
                pending.extendleft(reversed(_split(indices, outcome)))
            else:
                self._merge(indices, outcome)

    def _merge(self, indices: Ints, chunk: ChunkAnswer) -> None:
        assert chunk.read_set
        self._read_sets.append(chunk.read_set)
        self._answer = self._answer.merge(indices, chunk.answer)
        if len(self._follows_clock):
            self._follows_clock[indices] = chunk.follows_clock

    def _take_stale(self) -> Ints:
        """Return the nodes whose vectors are from an earlier version, and may differ at the answer's."""
        head = self._answer.head
        earlier = [read_set for read_set in self._read_sets if read_set.head != head]
        if not earlier:
            return _EMPTY
        if self._sync.position.head.sequence < head.sequence:  # another process moved the tier
            self._sync.synchronize(time.monotonic())

        @cache
        def get_writes_since(first: Head) -> WriteSet | None:
            entries = self._first_position.list_entries(first, head)
            return WriteSet.from_entries(first, entries, self._is_directed) if entries else None

        stale = np.concatenate([read_set.take_stale(get_writes_since(read_set.head)) for read_set in earlier])
        for read_set in earlier:
            read_set.head = head
        self._read_sets = [read_set for read_set in self._read_sets if read_set.has_current_vectors]
        return np.sort(stale)


def _split(indices: Ints, outcome: TooLarge) -> list[Ints]:
    return np.array_split(indices, min(outcome.parts, len(indices)))
