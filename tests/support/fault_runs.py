"""A seeded run of updates, reads and kills against a server on Redis, compared with an SQLite store with no faults."""

import time
from concurrent.futures import ThreadPoolExecutor

from sageserve import api
from sageserve.errors import UnavailableError
from sageserve_client import Client
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.opening import StoreSettings
from tests.support.deployment import IS_STRESS_RUN
from tests.support.processes import Redis, Server, wait_until

_UPDATES_PER_ROUND = 25


def run_with_faults(directory, cleanup, rng, tables, models, create_update, assert_same_answers):
    """`create_update()` returns arguments of `update`. `assert_same_answers(client, reference)` reads from both.

    The server's cache is warm and follows the log. The reference reads each round's graph into a new cache.
    """
    redis, reference_store = cleanup.enter_context(Redis(directory / "redis")), directory / "reference.sqlite"
    for store in redis.url, reference_store:
        api.load(tables, store, watcher=api.QUIET)
    server = cleanup.enter_context(Server(directory, redis.url, models))
    client = cleanup.enter_context(Client(server.address, timeout_seconds=120))
    pool = cleanup.enter_context(ThreadPoolExecutor(1))

    def send_updates(updates, acknowledged):
        for update in updates:
            wait_until(lambda update=update: client.update(**update), ignoring=[UnavailableError])
            acknowledged.append(update)

    for number, victim in enumerate([None, redis, None, server] * (15 if IS_STRESS_RUN else 1)):
        updates = [create_update() | {"request_id": f"{number}-{step}"} for step in range(_UPDATES_PER_ROUND)]
        acknowledged = []
        sending = pool.submit(send_updates, updates + updates[-5:], acknowledged)  # some are delivered twice
        if victim:
            wait_until(lambda acknowledged=acknowledged, sending=sending: acknowledged or sending.done())
            time.sleep(rng.random() * 0.005)
            victim.restart()
        sending.result()
        with api.LocalClient(reference_store, models) as reference:
            for update in updates:
                reference.update(**update)
        with api.LocalClient(reference_store, models) as reference:
            assert_same_answers(client, reference)
    reports = []
    for url in redis.url, str(reference_store):
        with StoreSettings(url).opened() as store:
            reports.append(check_graph(store))
    assert [(report.nodes, report.edges, report.problems) for report in reports] == [
        (reports[1].nodes, reports[1].edges, {})
    ] * 2
