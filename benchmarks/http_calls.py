"""Lone and batched calls as JSON over HTTP, beside the same calls over gRPC."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from statistics import median

import aiohttp
import uvloop
from google.protobuf import json_format

from benchmarks import harness
from benchmarks.pressure import HEALTH, prepare_workload
from benchmarks.traffic import Run, measure, run_concurrently, send
from sageserve.v1.embedding_pb2 import EmbedRequest, EmbedResponse
from tests.support.processes import find_free_port

ROUNDS = 3
SCALE = float(os.environ.get("BENCH_SCALE", 1))
# A name, nodes per call, calls in flight and calls per round.
_CASES = ("a lone call", 1, 1, 1000), ("one new node", 1, 32, 3000), ("256 new nodes", 256, 2, 20)


def _convert_to_json(requests: Sequence[bytes]) -> list[bytes]:
    return [json.dumps(json_format.MessageToDict(EmbedRequest.FromString(raw))).encode() for raw in requests]


async def _post_all(port: int, bodies: Sequence[bytes], in_flight: int) -> Run:
    """Like `traffic.send`. The sample is the last call's JSON."""
    run, pending = Run(), iter(bodies)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers={"Content-Type": "application/json"}) as http:

        async def run_caller() -> None:
            for body in pending:
                sent_at = time.perf_counter()
                async with http.post("/v1/Embed", data=body, raise_for_status=True) as response:
                    run.samples = [(body, await response.read())]
                run.latencies.append(time.perf_counter() - sent_at)

        started_at = time.perf_counter()
        await asyncio.gather(*(run_caller() for _ in range(in_flight)))
        run.seconds = time.perf_counter() - started_at
    return run


def _parse_sample(run: Run) -> Run:
    messages = map(json_format.Parse, run.samples[0], (EmbedRequest(), EmbedResponse()), strict=True)
    return Run(samples=[tuple(message.SerializeToString() for message in messages)])


def benchmark_http() -> None:
    shape, port = harness.SHAPES[-1], find_free_port()
    with (
        prepare_workload(shape) as (work, model, redis),
        harness.start_server(redis.url, model, "--http-port", port) as server,
    ):
        for name, size, in_flight, calls in _CASES:
            call_count = max(2, round(calls * SCALE))
            runs: dict[str, list[Run]] = {"grpc": [], "http": []}
            for _ in range(ROUNDS):
                requests = work.generate_new_requests(2 * call_count, size)
                bodies = _convert_to_json(requests[call_count:])
                runs["grpc"].append(measure(server.address, "Embed", requests[:call_count], in_flight))
                runs["http"].append(uvloop.run(_post_all(port, bodies, in_flight)))
            work.verify(model, _parse_sample(runs["http"][-1]))
            harness.report(
                f"{shape}, http, {name}",
                **{f"{kind}_per_s": round(size * median(run.rate for run in runs[kind])) for kind in runs},
                **{f"{kind}_p50_ms": median(run.get_latency_ms(50) for run in runs[kind]) for kind in runs},
            )
        (body,) = _convert_to_json(work.generate_new_requests(1, round(10_000 * SCALE)))
        large, checks = run_concurrently(
            _post_all(port, [body] * 3, 1),
            lambda task: send(server.address, HEALTH, [b""] * 10_000, 1, per_second=100, until=task),
        )
        harness.report(
            f"{shape}, http, the largest call",
            body_mb=len(body) / 1e6,
            seconds=median(large.latencies),
            health_p99_ms=checks.get_latency_ms(99),
            health_max_ms=checks.get_latency_ms(100),
        )
