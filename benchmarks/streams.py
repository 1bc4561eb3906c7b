"""The stream, beside our own unary calls and the peer's stream."""

import asyncio
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import grpc
import uvloop

from benchmarks import harness
from benchmarks.pressure import prepare_workload
from benchmarks.traffic import SERVICE, Run, measure, run_concurrently, send
from sageserve.packed import SERVER_MESSAGES as MESSAGES

ROUNDS = 3
STREAM = SERVICE + "Stream"


async def stream(address: str, method: str, items: Sequence[bytes], per_second: float = 0, until: Any = None) -> Run:
    async with grpc.aio.insecure_channel(address) as channel:
        await channel.channel_ready()
        call = channel.stream_stream(method)()
        run = Run()
        started_at = time.perf_counter()

        async def write() -> None:
            for index, item in enumerate(items):
                if per_second:
                    await asyncio.sleep(started_at + index / per_second - time.perf_counter())
                if until and until.done():
                    break
                await call.write(item)
            await call.done_writing()

        writer_task = asyncio.create_task(write())
        while (reply := await call.read()) is not grpc.aio.EOF:
            assert method != STREAM or not MESSAGES.StreamResponse.FromString(reply).error, reply
            run.latencies.append(0)
            run.samples = [(items[len(run.latencies) - 1], reply)]
        await writer_task
        run.seconds = time.perf_counter() - started_at
    return run


def as_items(field: str, requests: Sequence[bytes]) -> list[bytes]:
    return [MESSAGES.StreamRequest(**{field: request}).SerializeToString() for request in requests]


def benchmark_streams() -> None:
    for shape in harness.SHAPES:
        with (
            prepare_workload(shape) as (work, model, redis),
            harness.start_server(redis.url, model) as server,
            harness.start_other_server(
                harness.ensure_peer_python(), harness.PEER_SCRIPT, "serve", harness.ensure_graph_file(shape)
            ) as peer,
        ):
            rates = []
            stored = []
            shares = []
            for _ in range(ROUNDS):
                ours = uvloop.run(
                    stream(server.address, STREAM, as_items("embed", work.generate_new_requests(8000, 1)))
                )
                unary = measure(server.address, "Embed", work.generate_new_requests(6000, 1), 32)
                theirs = uvloop.run(
                    stream(peer, "/Peer/Stream", [rows.tobytes() for rows in work.sample_rows(1500, 1)])
                )
                rates.append((ours.rate, ours.rate / unary.rate, ours.rate / theirs.rate))
                ((item, reply),) = ours.samples
                sample = MESSAGES.StreamRequest.FromString(item).embed, MESSAGES.StreamResponse.FromString(reply).embed
                work.verify(model, Run(samples=[sample]))
                stored.append(
                    _measure_score_and_store(
                        server.address, work.generate_new_requests(2000, 1), work.generate_new_requests(2000, 1)
                    )
                )
                shares.append(_measure_share_under_streamed_updates(server.address, work))
            per_s, to_unary, to_peer = map(median, zip(*rates))
            harness.report(
                f"{shape}, stream",
                per_s=round(per_s),
                to_unary=to_unary,
                to_pyg=to_peer,
                scoring_and_storing_to_unary=median(stored),
                share_under_updates=median(shares),
            )


def _measure_score_and_store(address: str, stream_requests: list[bytes], unary_requests: list[bytes]) -> float:
    """Each event is scored and then stored. The unary calls have 32 events in flight."""

    def to_update(request: bytes) -> bytes:
        nodes = MESSAGES.EmbedRequest.FromString(request).nodes
        return bytes(MESSAGES.UpdateGraphRequest(upsert_nodes=nodes).SerializeToString())

    async def time_unary_calls() -> float:
        async with grpc.aio.insecure_channel(address) as channel:
            predict, update = (channel.unary_unary(SERVICE + name) for name in ("Predict", "UpdateGraph"))
            pending = iter([(request, to_update(request)) for request in unary_requests])
            started_at = time.perf_counter()

            async def run_caller() -> None:
                for read, write in pending:
                    await predict(read)
                    await update(write)

            await asyncio.gather(*(run_caller() for _ in range(32)))
            return time.perf_counter() - started_at

    pairs = zip(as_items("predict", stream_requests), as_items("update", list(map(to_update, stream_requests))))
    streamed = uvloop.run(stream(address, STREAM, [item for pair in pairs for item in pair]))
    ratio = uvloop.run(time_unary_calls()) / streamed.seconds
    nodes = [MESSAGES.EmbedRequest.FromString(request).nodes[0] for request in stream_requests + unary_requests]
    removal = MESSAGES.UpdateGraphRequest(remove_node_ids=[MESSAGES.Node.FromString(node).id for node in nodes])
    measure(address, "UpdateGraph", [removal.SerializeToString()], 1)
    return ratio


def _measure_share_under_streamed_updates(address: str, work: Any) -> float:
    """Return the rate of single unary reads under 1,000 streamed edge updates per second, relative to none."""
    quiet = measure(address, "Embed", work.generate_new_requests(6000, 1), 32)
    changes = work.generate_edge_changes(12_000, 1)
    added = as_items("update", changes[:6000])
    removals = changes[6000:]
    busy, written = run_concurrently(
        send(address, "Embed", work.generate_new_requests(6000, 1), 32),
        lambda task: stream(address, STREAM, added, 1000, task),
    )
    measure(address, "UpdateGraph", removals[: len(written.latencies)], 32)
    return busy.rate / quiet.rate
