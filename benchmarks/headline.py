"""sageserve beside PyTorch Geometric, through gRPC, in alternating rounds."""

from statistics import median

from benchmarks import harness
from benchmarks.traffic import Run, Workload, measure

ROUNDS = 5


def compare_with_peer() -> None:
    for shape in harness.SHAPES:
        path = harness.ensure_graph_file(shape)
        work = Workload.from_file(path)
        model = harness.create_benchmark_model(work.x.shape[1])
        with (
            harness.start_loaded_redis(shape) as redis,
            harness.start_server(redis.url, model) as server,
            harness.start_other_server(harness.ensure_peer_python(), harness.PEER_SCRIPT, "serve", path) as peer,
        ):
            for name, make, size, in_flight, our_calls, peer_calls in [
                ("one new node, 32 in flight", work.generate_new_requests, 1, 32, 8000, 1500),
                ("256 new nodes", work.generate_new_requests, 256, 2, 120, 25),
                ("256 stored ids", work.generate_stored_requests, 256, 2, 400, 25),
                ("one call at a time", work.generate_new_requests, 1, 1, 1500, 600),
            ]:
                ours = list[Run]()
                theirs = list[Run]()
                idle = list[Run]()
                for _ in range(ROUNDS):
                    ours.append(measure(server.address, "Embed", requests := make(our_calls, size), in_flight))
                    theirs.append(
                        measure(
                            peer,
                            "/Peer/Embed",
                            [rows.tobytes() for rows in work.sample_rows(peer_calls, size)],
                            in_flight,
                        )
                    )
                    idle.append(measure(peer, "/Peer/Echo", requests, in_flight))
                work.verify(model, ours[-1])
                if in_flight == 1:
                    times = {
                        side: [run.get_latency_ms(50) for run in runs]
                        for side, runs in (("ours", ours), ("pyg", theirs))
                    }
                    harness.report(
                        f"{shape}, {name}",
                        **{f"{side}_median_ms": median(values) for side, values in times.items()},
                        ratio=median(b / a for a, b in zip(*times.values())),
                        ours_p99_ms=median(run.get_latency_ms(99) for run in ours),
                    )
                    continue
                harness.report(
                    f"{shape}, {name}",
                    ours_per_s=round(size * median(run.rate for run in ours)),
                    pyg_per_s=round(size * median(run.rate for run in theirs)),
                    ratio=median(a.rate / b.rate for a, b in zip(ours, theirs)),
                    **{"share_of_no_op": median(a.rate / b.rate for a, b in zip(ours, idle))} if size == 1 else {},
                )
            harness.report(
                f"{shape}, start",
                ready_s=server.ready_seconds,
                warm_s=server.warm_seconds,
                resident_mb=harness.read_resident_megabytes(server),
            )
