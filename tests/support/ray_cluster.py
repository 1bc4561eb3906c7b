"""A real Ray cluster of one-CPU nodes, which listens on loopback and sends nothing beyond it."""

import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.network_namespace import is_isolated
from tests.support.processes import ROOT, Process, find_free_port

# For the cluster and for its drivers. Ray reads some of these when it is imported.
_RAY_ENVIRONMENT = {
    # Otherwise Ray replaces 127.0.0.1 with the address of the route to a public DNS server, and binds every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # a head with reports disabled still sends one that says so
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a-token-for-the-tests",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process fewer to start
    "NO_GCE_CHECK": "true",  # TensorFlow's probe of Google Cloud's metadata server
    "AWS_EC2_METADATA_DISABLED": "true",
}
assert "ray" not in sys.modules
os.environ.update(_RAY_ENVIRONMENT)


class RayCluster(Process):
    def __init__(self, directory, node_count=2, cores=()):
        """With `cores`, each node is pinned to the one at its index."""
        assert is_isolated(), "run this through tests.support.network_namespace"
        self.address = f"127.0.0.1:{find_free_port()}"
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        self.home_directory = Path(self._temporary_directory.name)  # short, for the paths of Unix sockets
        # Without this file, the head asks three clouds' metadata servers where it runs, even with reports disabled.
        (self.home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {"RAY_TMPDIR": str(self.home_directory)}
        command = [sys.executable, "-m", __name__, self.address, node_count, *cores]
        environment = os.environ | self.environment | {"HOME": str(self.home_directory)}
        super().__init__(command, Path(directory, "ray.log"), env=environment, cwd=ROOT, start_new_session=True)

    def is_ready(self):
        return (self.home_directory / "ready").exists()

    def list_processes(self):
        import ray  # noqa: F401, since psutil comes with it
        import psutil  # isort: skip

        return psutil.Process(self.process.pid).children(recursive=True)

    def find_workers(self, name):
        """Return the processes that are running a task or an actor. Ray puts its `name` in their titles."""
        workers = []
        for process in self.list_processes():
            with suppress(OSError):
                if name.encode() in Path(f"/proc/{process.pid}/cmdline").read_bytes():
                    workers.append(process)
        return workers

    def kill(self):
        processes = self.list_processes() if self.process.poll() is None else []
        super().kill()
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        self._temporary_directory.cleanup()


def run_nodes(address, node_count, cores):
    """`ray start` adds no second node to a cluster that is confined to loopback, so this uses Ray's test utility."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    settings = {"node_ip_address": "127.0.0.1", "object_store_memory": 300 * 2**20}
    port = int(address.partition(":")[2])
    head_settings = {"gcs_server_port": port, "include_dashboard": False, "no_monitor": True}
    for index in range(node_count):
        if cores:
            os.sched_setaffinity(0, [cores[index]])
        cluster.add_node(**settings, **({} if index else head_settings))
    (Path.home() / "ready").touch()
    signal.pause()


if __name__ == "__main__":
    run_nodes(sys.argv[1], int(sys.argv[2]), list(map(int, sys.argv[3:])))
