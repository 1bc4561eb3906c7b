"""Real Redis and sageserve processes on loopback."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import grpc
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc
from redis.backoff import NoBackoff
from redis.retry import Retry

ROOT = Path(__file__).parents[2]
SAGESERVE = str(Path(sys.executable).with_name("sageserve"))
HANG_TIMEOUT_SECONDS = 600  # well above a first compile with bounds checks, on a loaded machine
_ALLOCATED_PORTS = set()


def find_free_port():
    """Return a port below the ephemeral range, so that it is still free when a process restarts."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = 11_000 + worker % 8 * 2500 + random.SystemRandom().randrange(2500)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _ALLOCATED_PORTS:
                _ALLOCATED_PORTS.add(port)
                return port


def wait_until(condition, seconds=HANG_TIMEOUT_SECONDS, ignoring=()):
    """Poll `condition` and return its first truthy result. The timeout only stops a hang, and asserts no speed."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(*ignoring):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Process:
    def __init__(self, command, log, **options):
        self.command, self.log, self._options = [str(word) for word in command], Path(log), options
        self.spawn()

    def spawn(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self._options)

    def is_ready(self):
        return True

    def ready(self):
        def check():
            assert self.process.poll() is None, self.log.read_text()
            return self.is_ready()

        wait_until(check, ignoring=(redis.RedisError, grpc.RpcError))
        return self

    def signal(self, signal_number):
        self.process.send_signal(signal_number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.spawn()
        return self.ready()

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.process.wait(HANG_TIMEOUT_SECONDS)

    def __enter__(self):
        try:
            return self.ready()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()


class Redis(Process):
    """Runs with the shipped configuration. REDIS_SERVER names another binary, such as Valkey's."""

    def __init__(self, directory, *options, password=None, prefix=()):
        self.directory, self.port = Path(directory), find_free_port()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0), protocol=2)
        auth_options = ["--requirepass", password] if password else []
        address_options = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.directory]
        command = [*prefix, find_redis_binary(), self._write_configuration(), *address_options, *auth_options, *options]
        super().__init__(command, self.directory / "redis.log")

    def _write_configuration(self):
        return shutil.copy(ROOT / "deploy/redis.conf", self.directory)  # a copy, since a failover rewrites it

    def is_ready(self):
        return self.client.ping()


class Sentinel(Redis):
    def __init__(self, directory, master):
        self._master = master
        super().__init__(directory, "--sentinel")
        self.url = f"redis+sentinel://127.0.0.1:{self.port}/main"

    def _write_configuration(self):
        lines = [
            f"monitor main 127.0.0.1 {self._master.port} 1",
            "down-after-milliseconds main 1200",
            "failover-timeout main 10000",
        ]
        (path := self.directory / "sentinel.conf").write_text("".join(f"sentinel {line}\n" for line in lines))
        return path


class Cluster:
    def __init__(self, directory, shards=3, replicas=False, node_timeout_ms=15_000, prefix=()):
        options = [
            "--cluster-enabled",
            "yes",
            "--cluster-node-timeout",
            node_timeout_ms,
            "--repl-diskless-sync-delay",
            0,
        ]
        self.nodes = [
            Redis(Path(directory) / str(index), *options, "--cluster-port", find_free_port(), prefix=prefix)
            for index in range(shards * (1 + replicas))
        ]
        self.masters, self.replicas = self.nodes[:shards], self.nodes[shards:]
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)

    def __enter__(self):
        try:
            self._create_cluster()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _create_cluster(self):
        for index, node in enumerate(self.nodes):
            node.ready().client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            node.id = node.client.execute_command("CLUSTER", "MYID").decode()
        for index, node in enumerate(self.masters):
            first, after = (16384 * part // len(self.masters) for part in (index, index + 1))
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, after - 1)
        for index, node in enumerate(self.nodes):
            for other in self.nodes[:index]:
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, other.command[-1])
        for master, replica in zip(self.masters, self.replicas):
            follow = ("CLUSTER", "REPLICATE", master.id)
            wait_until(lambda r=replica, f=follow: r.client.execute_command(*f), ignoring=[redis.ResponseError])
        for replica in self.replicas:
            wait_until(lambda r=replica: r.client.info("replication")["master_link_status"] == "up")
        self.wait_until_healthy()

    def wait_until_healthy(self):
        def is_node_healthy(node):
            cluster_nodes = node.client.execute_command("CLUSTER", "NODES").decode()
            state = node.client.execute_command("CLUSTER", "INFO")
            return b"cluster_state:ok" in state and cluster_nodes.count("slave") == len(self.replicas)

        wait_until(lambda: all(map(is_node_healthy, self.nodes)), ignoring=[redis.RedisError])

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()


class Server(Process):
    """`sageserve serve`, as an operator runs it."""

    def __init__(self, directory, store, models, *options, port=None, prefix=(), credentials=None, **popen):
        self.port, self._credentials = port or find_free_port(), credentials
        self.address = f"127.0.0.1:{self.port}"
        command = [*prefix, SAGESERVE, "serve", "--store", store, "--models", models, "--port", self.port, *options]
        super().__init__(command, Path(directory) / f"server-{self.port}.log", **popen)

    def is_ready(self):
        return is_healthy(self.address, self._credentials)


def is_healthy(address, credentials=None):
    options = [("grpc.use_local_subchannel_pool", 1)]
    channel = (
        grpc.secure_channel(address, credentials, options) if credentials else grpc.insecure_channel(address, options)
    )
    with channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5).status
    return status == health_pb2.HealthCheckResponse.SERVING


def find_redis_binary():
    binary = shutil.which(os.environ.get("REDIS_SERVER", "redis-server"))
    assert binary, "redis-server is not installed; `make test` installs it"
    return binary
