"""Redis servers that a single test may reconfigure or stop."""

import pytest
import redis

from tests.support.processes import Redis, wait_until


@pytest.fixture
def own_redis(tmp_path, cleanup):
    return cleanup.enter_context(Redis(tmp_path / "redis", "--repl-diskless-sync-delay", 0))


@pytest.fixture
def replica(own_redis, tmp_path, cleanup):
    follower = cleanup.enter_context(Redis(tmp_path / "replica", "--replicaof", "127.0.0.1", own_redis.port))
    # The replica reports its link as up before the master has begun streaming to it.
    own_redis.client.set("probe", 1)
    wait_until(lambda: follower.client.exists("probe"), ignoring=[redis.RedisError])
    own_redis.client.delete("probe")
    wait_until(lambda: not follower.client.exists("probe"))
    return follower
