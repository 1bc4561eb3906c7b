"""A uniform sample of the nodes of answered calls. This is the only part of monitoring that runs on the event loop."""

import math
import random
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from sageserve.packed import CLIENT_MESSAGES
from sageserve_server.batching import Call, Outcomes

_MAX_SAMPLE_COUNT = 1024
_MAX_SAMPLE_BYTES = 2**21
_SAMPLED_METHODS = frozenset({"Embed", "Predict", "Search", "ScoreLinks"})


class Sample(NamedTuple):
    version: int
    method: str
    node: bytes | None  # a serialized `Node`, unless this is a pair of ScoreLinks
    score: bytes | float | None  # packed float32 probabilities, or one number


class CallSampler:
    """Keeps each node with the probability 1 / `_weight`. When the sample is full, the weight doubles."""

    def __init__(self, get_promoted_version: Callable[[], int]) -> None:
        self._get_promoted_version = get_promoted_version
        self._lock = threading.Lock()
        self._samples: list[Sample] = []
        self._byte_count = 0
        self._weight = 1
        self._skip_count = 0  # nodes to pass over before the next sample

    def observe_outcomes(self, outcomes: Outcomes) -> None:
        with self._lock:
            for call, outcome in outcomes:
                if call.method in _SAMPLED_METHODS and isinstance(outcome, bytes):
                    if self._skip_count < call.size:
                        self._sample_call(call, outcome)
                    self._skip_count -= call.size

    def take_samples(self) -> tuple[list[Sample], int]:
        """Return the samples since the last call, and the number of nodes that each represents."""
        with self._lock:
            samples, weight = self._samples, self._weight
            self._samples, self._byte_count = [], 0
            # Start from a weight that suits the same traffic, since each doubling discards work.
            self._weight = max(1, weight // 2) if 4 * len(samples) > _MAX_SAMPLE_COUNT else 1
            self._skip_count = self._draw_skip_count()
        return samples, weight

    def _sample_call(self, call: Call, outcome: bytes) -> None:
        nodes, response = call.request.nodes, None
        if call.method == "Embed":  # whose response is large, and has no score
            version = call.request.model_version or self._get_promoted_version()
        else:
            response = getattr(CLIENT_MESSAGES, f"{call.method}Response").FromString(outcome)
            version = response.model_version
        link_scores = memoryview(response.scores).cast("f") if response and call.method == "ScoreLinks" else ()
        while (index := self._skip_count) < call.size:
            if index < len(nodes):
                sample = Sample(version, call.method, nodes[index], _get_node_score(call.method, response, index))
            else:
                sample = Sample(version, call.method, None, link_scores[index - len(nodes)])
            self._samples.append(sample)
            self._byte_count += _count_bytes(sample)
            if len(self._samples) > _MAX_SAMPLE_COUNT or self._byte_count > _MAX_SAMPLE_BYTES:
                self._samples = [each for each in self._samples if random.getrandbits(1)]
                self._byte_count = sum(map(_count_bytes, self._samples))
                self._weight *= 2
            self._skip_count += 1 + self._draw_skip_count()

    def _draw_skip_count(self) -> int:
        """The count is geometric, so periodic traffic cannot bias the sample."""
        return int(random.expovariate(-math.log1p(-1 / self._weight))) if self._weight > 1 else 0


def _count_bytes(sample: Sample) -> int:
    return len(sample.node or b"") + (len(sample.score) if isinstance(sample.score, bytes) else 0)


def _get_node_score(method: str, response: Any, index: int) -> bytes | float | None:
    if method == "Predict":
        prediction = response.predictions[index]
        return prediction.number if prediction.HasField("number") else prediction.probabilities or None
    if method == "Search" and (matches := response.results[index].matches):
        return float(matches[0].score)
    return None
