"""A real S3-compatible server on loopback."""

import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path

from pyarrow.fs import S3FileSystem

from tests.support.processes import Process, find_free_port, wait_until

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
REGION = "us-east-1"


def find_weed_binary():
    binary = shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "seaweedfs/bin"))
    assert binary, "The tests need SeaweedFS. Run scripts/install-seaweedfs.sh."
    return binary


class SeaweedFS(Process):
    """Has one bucket, and requires keys. Every port is on loopback, and telemetry is off."""

    def __init__(self):
        self._directory = directory = Path(tempfile.mkdtemp(prefix="weed-"))  # short enough for a socket's path
        self._prefix_numbers = itertools.count()
        identity = {"name": "test", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
        services = "master", "volume", "filer", "s3"
        options = {f"{service}.{port}": find_free_port() for service in services for port in ("port", "port.grpc")}
        self.port = options["s3.port"]
        # Its own processes talk through these, whose paths no option sets.
        self._sockets = [Path(f"/tmp/seaweedfs-{name}-grpc-{options[f'{name}.port.grpc']}.sock") for name in services]
        options |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1", "s3.port.iceberg": 0}
        options |= {f"{service}.localSocket": directory / f"{service}.sock" for service in ("filer", "s3")}
        options |= {"dir": directory, "s3": "true", "s3.config": directory / "s3.json", "master.telemetry": "false"}
        options |= {
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "master.peers": "none",
            "master.electionTimeout": "200ms",
        }
        command = [find_weed_binary(), "server", *(f"-{name}={value}" for name, value in options.items())]
        super().__init__(command, directory / "weed.log", cwd=directory)

    def ready(self):
        super().ready()
        wait_until(self._create_bucket, ignoring=(OSError,))
        return self

    def create_url(self, port=None):
        """Return a URL with a new key prefix, in which `{}` stands for the rest of the key."""
        settings = f"endpoint_override=127.0.0.1:{port or self.port}&scheme=http&region={REGION}"
        return f"s3://{ACCESS_KEY}:{SECRET_KEY}@bucket/test{next(self._prefix_numbers)}/{{}}?{settings}"

    def _create_bucket(self):
        assert self.process.poll() is None, self.log.read_text()
        endpoint = {"endpoint_override": f"127.0.0.1:{self.port}", "scheme": "http", "region": REGION}
        filesystem = S3FileSystem(access_key=ACCESS_KEY, secret_key=SECRET_KEY, allow_bucket_creation=True, **endpoint)
        filesystem.create_dir("bucket")
        with filesystem.open_output_stream("bucket/ready") as stream:
            stream.write(bytes(2**16))
        return True

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._directory)
        for path in self._sockets:
            path.unlink(missing_ok=True)
