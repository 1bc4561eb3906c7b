"""`Predict` with `explain`, against the reference implementation on graphs with the input actually removed."""

import copy
import json

import numpy as np
import pytest

from sageserve.errors import LimitExceededError
from sageserve.v1 import embedding_pb2
from sageserve_client import Nodes
from sageserve_model_store.layers.aggregators import AGGREGATORS
from tests.support.commands import run
from tests.support.samples import WIDTH, create_random_graph, create_random_model


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_each_effect_equals_that_of_ablating_the_input(serve, rng, aggregator):
    model = create_random_model((40, 40), aggregator, labels=["a", "b", "c"])  # no sample is truncated
    server = serve(create_random_graph(rng, 30, 60), model, kind="sqlite", warm=False)
    features, neighbors = rng.standard_normal(WIDTH).astype(np.float32), ["n1", "n2", "n3"]
    result = server.client.predict(Nodes("new", features, neighbors), explain=True)
    (explanation,) = result.explanations
    label = result.label_names.index(explanation.label)
    assert [explanation.label] == result.labels[0] and explanation.neighbors
    server.graph.update([("new", features, neighbors, None)])

    def compute_effect(graph):
        without = model.predict_probabilities(np.float32(graph.embed(model, ["new"])))
        return result.probabilities[0, label] - without[0, label]

    for name in neighbors:  # one that has no effect is not listed
        graph = copy.deepcopy(server.graph)
        graph.update(remove_nodes=[name])
        assert dict(explanation.neighbors).get(name, 0) == pytest.approx(compute_effect(graph), abs=1e-4)
    effects = {}
    for column, typical in enumerate(model.scaling.compute_typical_features()):
        graph = copy.deepcopy(server.graph)
        for node, row in graph.features.items():
            graph.features[node] = np.where(np.arange(WIDTH) == column, typical, row)
        effects[str(column)] = compute_effect(graph)
    strongest = sorted(effects, key=lambda name: -abs(effects[name]))[:5]
    assert dict(explanation.columns) == pytest.approx({name: effects[name] for name in strongest}, abs=1e-4)


def test_many_nodes_unknown_ones_and_the_command(serve, rng):
    server = serve(create_random_graph(rng, 90, 200), create_random_model(labels=["a", "b"]))
    ids = [*server.graph.features, "nobody"]
    result = server.client.predict(ids, explain=True, skip_unknown_nodes=True)
    assert [explanation.label for explanation in result.explanations] == ["".join(labels) for labels in result.labels]
    assert server.client.predict("nobody", explain=True, skip_unknown_nodes=True).explanations == [("", [], [], [])]
    printed = json.loads(run("predict", "n5", "--explain", "--json", "--server", server.address))["explanation"]
    assert printed["columns"][0]["name"] == result.explanations[5].columns[0].name
    assert "from neighbour" in run("predict", "n5", "--explain", "--server", server.address)
    with pytest.raises(Exception, match="takes 64 nodes") as raised:
        server.stub.Predict(embedding_pb2.PredictRequest(nodes=[{"id": node} for node in ids[:65]], explain=True))
    assert raised.value.code().name == LimitExceededError.status
