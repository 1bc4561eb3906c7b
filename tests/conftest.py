import gc
import itertools
import os
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path

# Before Numba is imported, here or in a server: tests run kernels with bounds checks, cached apart from the others.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/numba")
# Each core runs one test worker, so additional library threads would only contend.
for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS":
    os.environ[name] = "1"
# Tests start about a hundred processes, and each would compile the whole source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(100_000)  # as the command line does
for name in [name for name in os.environ if name.startswith(("SAGESERVE_", "PG", "AWS_")) or name.endswith("_proxy")]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # otherwise the S3 client asks a cloud's metadata address

import numpy as np  # noqa: E402
import pytest  # noqa: E402

from sageserve_graph_store.backends.memory import MemoryStore  # noqa: E402
from sageserve_graph_store.opening import StoreSettings  # noqa: E402
from tests.support.deployment import Deployment  # noqa: E402
from tests.support.postgresql import PostgreSQL  # noqa: E402
from tests.support.processes import Cluster, Redis  # noqa: E402
from tests.support.record_samples import RecordServer  # noqa: E402
from tests.support.seaweedfs import SeaweedFS  # noqa: E402
from tests.support.serving import InProcess  # noqa: E402

_GRAPH_NUMBERS = itertools.count()


class InMemorySettings(StoreSettings):
    """Opening the same settings again gives the same store."""

    @cache  # noqa: B019
    def open(self):
        return MemoryStore(self.retention)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgresql():
    """`postgresql.create_database(script, tables)` returns the URL of a new database."""
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    """`s3.create_url().format(key)` is a URL under a new prefix."""
    with SeaweedFS() as server:
        yield server


@pytest.fixture
def settings_for(request, tmp_path):
    """A factory of settings for a uniquely named graph, in a store of the given kind."""

    def create_settings(kind, **changes):
        if kind == "memory":
            return replace(InMemorySettings("", f"test{next(_GRAPH_NUMBERS)}", timeout_seconds=30), **changes)
        url = str(tmp_path / "graph.sqlite") if kind == "sqlite" else request.getfixturevalue(f"shared_{kind}").url
        return replace(StoreSettings(url, f"test{next(_GRAPH_NUMBERS)}", timeout_seconds=30), **changes)

    return create_settings


@pytest.fixture(params=["sqlite", "redis", "cluster"])
def store_settings(request, settings_for):
    return settings_for(request.param)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def open_store(cleanup):
    return lambda settings: cleanup.enter_context(closing(settings.open()))


@pytest.fixture
def store(store_settings, open_store):
    return open_store(store_settings)


@pytest.fixture
def serve(tmp_path, cleanup, settings_for, open_store):
    """Starts a real gRPC server on a free port, over a graph and a model."""

    def start(graph, model, kind="redis", directed=False, names=(), kinds=None, **settings):
        store_settings, models = settings_for(kind), tmp_path / f"models{next(_GRAPH_NUMBERS)}"
        store = open_store(store_settings)
        served = InProcess(store, store_settings, models, graph, model, directed, names, kinds, settings)
        return cleanup.enter_context(served)

    return start


@pytest.fixture
def deploy(tmp_path, cleanup):
    return lambda url, **options: Deployment(tmp_path, cleanup, url, f"test{next(_GRAPH_NUMBERS)}", **options)


@pytest.fixture
def serve_records(tmp_path, cleanup, settings_for, open_store):
    """Starts a real gRPC server over an empty graph of records."""

    def start(kind="redis", **settings):
        store_settings, models = settings_for(kind), tmp_path / f"models{next(_GRAPH_NUMBERS)}"
        return cleanup.enter_context(RecordServer(open_store(store_settings), store_settings, models, **settings))

    return start
