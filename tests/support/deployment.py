"""A graph and a model, served by real processes."""

import os
from contextlib import closing

import grpc
import numpy as np

from sageserve_graph_store.opening import StoreSettings
from sageserve_model_store.versions import ModelStore
from sageserve_server.settings import ServerSettings
from tests.support.processes import Server, wait_until
from tests.support.reference import assert_same_vectors
from tests.support.samples import (
    MirroredStore,
    create_random_graph,
    create_random_model,
    create_random_update,
    to_bare_nodes,
)
from tests.support.serving import Background, Caller

# `make stress` sets this, for the long form of the fault tests.
IS_STRESS_RUN = bool(os.environ.get("STRESS"))


class Deployment:
    def __init__(self, directory, cleanup, url, graph_name="default", nodes=80):
        self.directory, self.cleanup, self.url, self.rng = directory, cleanup, url, np.random.default_rng(0)
        self.settings, self.model, self.models = (
            StoreSettings(url, graph_name),
            create_random_model(labels="ab"),
            ModelStore(directory / "models"),
        )
        if not self.models.list_versions():
            self.models.publish(self.model)
        self.store = cleanup.enter_context(closing(self.settings.open()))
        self.mirror = MirroredStore(self.store)
        self.mirror.update(**create_random_graph(self.rng, nodes, 3 * nodes))

    @property
    def graph(self):
        return self.mirror.graph

    def start(self, *options, **popen):
        """Start a server process. Return it and a caller for it."""
        server = Server(
            self.directory, self.url, self.models.directory, "--graph", self.settings.graph, *options, **popen
        )
        return self.cleanup.enter_context(server), self.cleanup.enter_context(closing(Caller(server.address)))

    def start_in_process(self, **settings):
        """Start a server in this process, which is faster, and return a caller for it."""
        return self.cleanup.enter_context(
            Background(ServerSettings(self.settings, self.models.directory, port=0, **settings))
        )

    def change(self, caller):
        """Send a random update, with one request id, until it is acknowledged."""
        change, request_id = create_random_update(self.rng, self.graph), str(self.rng.integers(2**60))
        retry_until_available(lambda: caller.send(**change, request_id=request_id))
        self.graph.update(**change)

    def assert_served(self, caller):
        ids = sorted(self.graph.features)
        assert_same_vectors(
            retry_until_available(lambda: caller.embed(to_bare_nodes(ids))), self.graph.embed(self.model, ids)
        )


def retry_until_available(call):
    """Retry `call` on the statuses that a client may retry."""

    def attempt():
        try:
            return [call()]
        except grpc.RpcError as error:
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise

    return wait_until(attempt)[0]


def get_status(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"
