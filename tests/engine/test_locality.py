"""The order in which an export answers stored nodes."""

from itertools import groupby

from sageserve_engine.engine import create_engine
from tests.support.record_samples import create_record_model


def test_events_are_grouped_by_their_busiest_key_and_then_sorted_by_time(serve_records, rng):
    model, times = create_record_model(), (1 + rng.permutation(60)).tolist()
    server = serve_records("memory", model=model)
    server.update([(f"item:{number}", {"price": 1.0}, None, []) for number in range(3)])
    # Each item has twenty orders, and each buyer three.
    server.update([(f"order:{time}", {"buyer": f"{time % 20}", "item": f"{time % 3}"}, time, []) for time in times])
    engine = create_engine(server.store, model, 10**7)
    sum(engine.warm())
    ids = [b"order:%d" % time for time in times]
    ordered = engine.sort_by_locality([*ids, b"order:unknown"])
    assert ordered[0] == b"order:unknown" and sorted(ordered[1:]) == sorted(ids)
    ordered_times = [int(node.partition(b":")[2]) for node in ordered[1:]]
    groups = [list(group) for _, group in groupby(ordered_times, lambda time: time % 3)]
    assert len(groups) == 3 and all(group == sorted(group, reverse=True) for group in groups)
