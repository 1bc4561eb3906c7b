"""A Redis that is slow, or that pauses, fails a server's calls but not a long job."""

from contextlib import closing

from sageserve import api
from sageserve_graph_store.backends.redis.connection import connect
from sageserve_graph_store.opening import SERVER_TIMEOUT_SECONDS
from tests.support.commands import run
from tests.support.datasets import create_communities, write_dataset
from tests.support.deployment import get_status
from tests.support.forwarder import Forwarder


def pause_writes(redis, seconds):
    redis.client.execute_command("CLIENT", "PAUSE", round(1000 * seconds), "WRITE")


def test_a_pipeline_may_take_longer_than_the_timeout_while_it_makes_progress(own_redis):
    """It takes eight seconds to send, and the sockets' buffers hold about one second of it."""
    commands = [(0, ("SET", f"key{index}", bytes(2**20))) for index in range(64)]
    with (
        Forwarder(own_redis.port, bytes_per_second=8 * 2**20) as slow,
        closing(connect(f"redis://127.0.0.1:{slow.port}", timeout_seconds=5)) as shards,
    ):
        assert shards.run(commands) == [b"OK"] * 64


def test_by_default_a_load_outlasts_a_pause(own_redis, tmp_path):
    write_dataset(create_communities(100), tmp_path / "data")
    run("load", tmp_path / "data", "--store", own_redis.url)  # so that the second reaches its first write at once
    pause_writes(own_redis, SERVER_TIMEOUT_SECONDS + 2)
    run("load", tmp_path / "data", "--store", own_redis.url, "--graph", "second")
    assert [graph.node_count for graph in api.list_graphs(own_redis.url)] == [100, 100]


def test_by_default_a_server_does_not_wait_as_long(own_redis, deploy):
    server = deploy(own_redis.url).start_in_process()
    pause_writes(own_redis, 50)
    assert get_status(server.send, remove_nodes=["n9"]) == "UNAVAILABLE"
    own_redis.client.execute_command("CLIENT", "UNPAUSE")
