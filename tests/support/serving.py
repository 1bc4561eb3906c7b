"""A server in this process, with its store, reference graph and clients."""

from contextlib import ExitStack

import grpc
import numpy as np

from sageserve.v1 import embedding_pb2, embedding_pb2_grpc
from sageserve_client import Client
from sageserve_model_store.versions import ModelStore
from sageserve_server.server import BackgroundServer
from sageserve_server.settings import ServerSettings
from tests.support.processes import HANG_TIMEOUT_SECONDS
from tests.support.samples import MirroredStore, create_update_request, to_edge_message, to_node_message


class Caller:
    """Calls through the generated stubs, as a program in any language would."""

    def __init__(self, address):
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 200),
            ("grpc.initial_reconnect_backoff_ms", 100),
        ]
        self.channel = grpc.insecure_channel(address, options)
        self.stub = embedding_pb2_grpc.EmbeddingServiceStub(self.channel)

    def embed_response(self, nodes, context=(), context_edges=(), timeout=HANG_TIMEOUT_SECONDS, **options):
        request = embedding_pb2.EmbedRequest(
            nodes=map(to_node_message, nodes),
            context_nodes=map(to_node_message, context),
            context_edges=map(to_edge_message, context_edges),
            **options,
        )
        return self.stub.Embed(request, timeout=timeout)

    def embed(self, nodes, **options):
        return extract_vectors(self.embed_response(nodes, **options))

    def send(self, timeout=HANG_TIMEOUT_SECONDS, **change):
        return self.stub.UpdateGraph(create_update_request(**change), timeout=timeout)

    def info(self):
        return self.stub.GetInfo(embedding_pb2.GetInfoRequest(), timeout=HANG_TIMEOUT_SECONDS)

    def close(self):
        self.channel.close()


class Background(Caller):
    def __init__(self, settings):
        self._stack = ExitStack()
        self.address = self._stack.enter_context(BackgroundServer(settings))
        super().__init__(self.address)
        self.client = self._stack.enter_context(Client(self.address, timeout_seconds=HANG_TIMEOUT_SECONDS))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._stack.close()


class InProcess(Background):
    def __init__(self, store, store_settings, models, graph, model, directed, names, kinds, settings):
        self.model, self.models = model, ModelStore(models)
        self.models.publish(model)
        self.store_settings = store_settings
        self.mirror = MirroredStore(store, directed, model.spec.feature_width, names, kinds)
        self.mirror.update(**graph)
        self.graph = self.mirror.graph
        super().__init__(ServerSettings(store_settings, models, port=0, **settings))

    def update(self, **change):
        response = self.send(**change)
        self.graph.update(**change)
        return response


def extract_vectors(response):
    return np.array([embedding.values for embedding in response.embeddings], np.float32)
