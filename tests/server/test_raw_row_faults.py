"""A typed, timed graph that is written on a stream, while its server or its store is killed."""

from contextlib import suppress

from sageserve.errors import UnavailableError
from sageserve_client import Client, streamed
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.opening import StoreSettings
from tests.support.deployment import IS_STRESS_RUN
from tests.support.processes import Redis, Server, wait_until
from tests.support.record_samples import RecordServer, create_random_edits, to_client_arguments

UPDATES_A_STREAM = 150  # more than the server reads ahead, so that a kill leaves some undone


def test_a_broken_stream_that_is_sent_again_applies_each_update_once(tmp_path, cleanup, open_store, rng):
    redis = cleanup.enter_context(Redis(tmp_path / "redis"))
    settings, models = StoreSettings(redis.url), tmp_path / "models"
    reader = cleanup.enter_context(RecordServer(open_store(settings), settings, models)).fill(rng)
    writer = cleanup.enter_context(Server(tmp_path, redis.url, models))
    client = cleanup.enter_context(Client(writer.address, timeout_seconds=120))

    for number, victim in enumerate([writer, redis] * (20 if IS_STRESS_RUN else 1)):
        items = []
        for step in range(UPDATES_A_STREAM):
            change = create_random_edits(rng, reader.graph)
            reader.graph.update(**change)
            items.append(streamed.update(**to_client_arguments(**change), request_id=f"{number}-{step}"))

        results = client.stream(items)
        acknowledged = [next(results).graph_version for _ in range(rng.integers(1, 10))]
        victim.kill()
        with suppress(UnavailableError):
            list(results)
        victim.restart()
        wait_until(client.info, ignoring=[UnavailableError])

        again = wait_until(lambda items=items: list(client.stream(items)), ignoring=[UnavailableError])
        versions = [result.graph_version for result in again]
        assert versions[: len(acknowledged)] == acknowledged
        wait_until(lambda: reader.assert_stored_vectors_are_right() or True, ignoring=[UnavailableError])

    report = check_graph(reader.store)
    assert (report.nodes, report.edges) == (len(reader.graph.values), len(reader.graph.edges))
    assert not report.problems
