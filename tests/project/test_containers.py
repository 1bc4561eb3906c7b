"""The containers' own commands, run as plain processes. Only addresses and mounted paths are substituted."""

import json
import os
import re
import subprocess
from contextlib import closing

import pytest
import yaml

from sageserve_cli.demo import DEMO_DATA
from sageserve_client import Client
from tests.support.datasets import create_communities, write_dataset
from tests.support.processes import ROOT, SAGESERVE, Cluster, Process, find_free_port, find_redis_binary, is_healthy

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


class Host:
    def __init__(self, directory, cleanup):
        self.directory, self.cleanup, self.redis_port = directory, cleanup, find_free_port()
        self.substitutions = {
            "redis://redis:6379": f"redis://127.0.0.1:{self.redis_port}",
            "^/demo": str(DEMO_DATA),
            "^/data$": str(directory / "data"),
            "^/models$": str(directory / "models"),
            "^/etc/redis.conf": str(ROOT / "deploy/redis.conf"),
            "^0.0.0.0$": "127.0.0.1",
            "^9090$": "0",
        }

    def translate(self, word):
        for pattern, replacement in self.substitutions.items():
            word = re.sub(pattern, replacement, word)
        return word

    def build_environment(self, overrides):
        image = dict(re.findall(r"(SAGESERVE_\w+)=(\S+)", DOCKERFILE))
        return os.environ | {name: self.translate(value) for name, value in (image | overrides).items()}

    def run(self, service, *command):
        words = map(self.translate, command or COMPOSE[service]["command"])
        return subprocess.check_output(
            [SAGESERVE, *words], env=self.build_environment(COMPOSE[service]["environment"]), text=True
        )

    def start_redis(self):
        command = [
            find_redis_binary(),
            *map(self.translate, COMPOSE["redis"]["command"][1:]),
            "--port",
            self.redis_port,
            "--bind",
            "127.0.0.1",
        ]
        return self.cleanup.enter_context(Process(command, self.directory / "redis.log", cwd=self.directory))

    def serve(self, command, environment, **client_options):
        address = f"127.0.0.1:{(port := find_free_port())}"
        environment = self.build_environment(environment | {"SAGESERVE_PORT": str(port), "SAGESERVE_SERVER": address})
        server = Process([SAGESERVE, *map(self.translate, command)], self.directory / f"{port}.log", env=environment)
        server.is_ready = lambda: is_healthy(address)
        self.cleanup.enter_context(server)
        health_check = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", DOCKERFILE)[1])
        subprocess.run([SAGESERVE, *health_check[1:]], env=environment, check=True)
        return self.cleanup.enter_context(closing(Client(address, **client_options)))

    def start_service(self, service):
        return self.serve(COMPOSE[service]["command"], COMPOSE[service]["environment"])


@pytest.fixture
def host(tmp_path, cleanup):
    return Host(tmp_path, cleanup)


def test_the_demo_keeps_changes_over_a_restart_and_stays_apart_from_the_users_graph(host):
    redis = host.start_redis()
    host.run("demo-load")
    demo = host.start_service("demo")
    assert demo.embed("json").vectors.shape == (1, 32)
    demo.update(remove_nodes="json")
    redis.restart()

    write_dataset(create_communities(100), host.directory / "data")
    host.run("train")
    host.run("train", "load", "/data")
    assert "Left" in host.run("demo-load")
    own = host.start_service("server")
    assert (own.info().node_count, own.embed("n1").vectors.shape) == (100, (1, 256))
    assert demo.get_nodes(["json", "n1"], skip_unknown_nodes=True) == [None, None]


def test_the_cluster_profile_and_the_kubernetes_example(host):
    cluster = Cluster(host.directory / "cluster")
    host.cleanup.callback(cluster.__exit__)
    for number, node in enumerate(cluster.nodes, 11):
        host.substitutions[f"172.30.51.{number}:6379"] = f"127.0.0.1:{node.ready().port}"
    host.substitutions["^/create-cluster.sh"] = str(ROOT / "deploy/create-cluster.sh")
    for _ in range(2):
        subprocess.run(list(map(host.translate, COMPOSE["cluster-create"]["command"])), check=True, timeout=120)
    host.run("cluster-load")
    host.start_service("cluster-server-1").update(remove_nodes="json")

    pod = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    secret = COMPOSE["cluster-server-2"]["environment"] | {"SAGESERVE_READ_TOKEN": "t" * 16}
    assert host.serve(pod["containers"][0]["args"], secret, token="t" * 16).info().node_count == 173


def test_only_loopback_is_published_and_the_image_has_no_default_store(host):
    assert "ports" not in COMPOSE["redis"]
    assert all(port.startswith("127.0.0.1:") for service in COMPOSE.values() for port in service.get("ports", ()))
    result = subprocess.run(
        [SAGESERVE, "serve"], env=host.build_environment({}), capture_output=True, text=True, cwd=host.directory
    )
    assert (result.returncode, "Set --store" in result.stderr) == (1, True)


def test_a_bare_directory_name_is_mounted_and_no_image_reads_the_clones_own_files():
    (data,) = [volume for volume in COMPOSE["train"]["volumes"] if "SAGESERVE_DATA" in str(volume)]
    assert data["type"] == "bind"
    servers = [service for service in COMPOSE.values() if service.get("command", [""])[0] == "redis-server"]
    assert servers and not [volume for server in servers for volume in server["volumes"] if volume.startswith(".")]
