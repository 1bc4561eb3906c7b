"""Importing the models that people build around SAGEConv, with no word on their architecture."""

import numpy as np
import pytest
import safetensors.numpy
import scipy.special

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve_model_store.versions import ModelStore
from tests.model_store.test_models import CHECKPOINTS, IMPORTS
from tests.support.commands import run
from tests.support.deployment import IS_STRESS_RUN
from tests.support.reference import assert_same_vectors
from tests.support.samples import create_random_features

WIDER = sorted(path.stem for path in CHECKPOINTS.glob("wider/*.npy") if "refuse" not in path.stem)
NODES, EDGES = (np.loadtxt(CHECKPOINTS / f"{name}.csv", str, delimiter=",", skiprows=1) for name in ("nodes", "edges"))
GRAPH = {"nodes": [(row[0], row[1:].astype(float), [], None) for row in NODES], "edges": EDGES.tolist()}


def import_checkpoint(name, models, *options):
    checked = "--data", CHECKPOINTS, "--outputs", CHECKPOINTS / f"{name}.npy"
    return run("import-model", CHECKPOINTS / f"{name}.safetensors", "--models", models, *checked, *options)


@pytest.mark.parametrize("name", [*IMPORTS, *(f"wider/{name}" for name in WIDER)])
def test_the_form_is_found_and_served(serve, tmp_path, name):
    import_checkpoint(name, tmp_path, "--fanouts", "all")
    client, outputs = serve(GRAPH, ModelStore(tmp_path).load(), "sqlite").client, np.load(CHECKPOINTS / f"{name}.npy")
    if "classifier" in name:
        np.testing.assert_allclose(
            client.predict(NODES[:, 0]).probabilities, scipy.special.softmax(outputs, 1), atol=1e-4
        )
    else:
        np.testing.assert_allclose(client.embed(NODES[:, 0]).vectors, outputs, atol=1e-4)


def test_labels_pins_and_what_is_printed(tmp_path):
    printed = import_checkpoint("wider/classifier-batch-norm", tmp_path, "--labels", "a,b,c,d", "--fanouts", "2,2")
    assert "layer 2: mean 16, affine, relu\n  head: linear 4, 4 labels" in printed
    model = ModelStore(tmp_path).load()
    assert (model.spec.dimension, model.spec.classifier.labels) == (16, tuple("abcd"))
    assert model.provenance["moved_by_sampling"]["most"] > 0.01 and "Sampling moves" in printed
    with pytest.raises(InvalidInputError, match="--labels must be 4"):
        import_checkpoint("wider/classifier-batch-norm", tmp_path, "--labels", "a,b")
    with pytest.raises(InvalidInputError, match="% away from"):
        import_checkpoint(
            "wider/elu", tmp_path, "--activation", "tanh", "--aggregator", "mean", "--undirected", "--no-normalize"
        )
    assert ModelStore(tmp_path).list_versions() == [1]


def test_a_model_that_looks_at_the_whole_graph_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match=r"(?s)% away from --outputs.*PairNorm.*numpy.save"):
        import_checkpoint("wider/refuse-pair-norm", tmp_path)
    with pytest.raises(InvalidInputError, match=r"(?s)--unchecked.*numpy.save"):
        run("import-model", CHECKPOINTS / "wider/elu.safetensors", "--models", tmp_path)
    assert not ModelStore(tmp_path).list_versions()


class RandomNetwork:
    """A random model as PyTorch would hold and run it, written with no part of the product."""

    ACTIVATIONS = (
        lambda x: np.maximum(x, 0),
        lambda x: np.where(x > 0, x, 0.2 * x),
        lambda x: np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1),
        lambda x: x * scipy.special.ndtr(x),
        np.tanh,
    )

    def __init__(self, rng, x, links):
        self._rng, self.state_dict = rng, {}
        act, norm = (
            self.ACTIVATIONS[rng.integers(5)],
            rng.choice([None, self._apply_batch_norm, self._apply_layer_norm]),
        )
        jumping, names = rng.choice(["none", "cat", "max"]), rng.choice([["lin_l", "lin_r"], ["fc_neigh", "fc_self"]])
        by_max, residual, self_loops, last_activation = rng.random(4) < 0.4
        links = links | (np.eye(len(x), dtype=bool) & self_loops)
        for index in range(rng.integers(3)):
            x = act(self._apply_linear(f"encoder.{index}", x, 8))
        outputs, depth = [], rng.integers(2, 4)
        for index in range(depth):
            reduce = np.max if by_max and names[0] == "lin_l" else np.mean
            reduced = np.array([reduce(x[row], axis=0) if row.any() else 0 * x[0] for row in links])
            h = self._apply_linear(f"convs.{index}.{names[0]}", reduced, 8)
            h += self._apply_linear(f"convs.{index}.{names[1]}", x, 8, bias=False)
            if index < depth - 1 or last_activation:
                h = act(norm(f"norms.{index}", h) if norm else h)
            outputs.append(x := h + x if residual and h.shape == x.shape else h)
        x = {"none": x, "cat": np.hstack(outputs), "max": np.max(outputs, axis=0)}[jumping]
        for index in range(rng.integers(3)):
            x = self._apply_linear(f"mlp.{index}", act(x) if index else x, 6)
        self.outputs = x

    def _create_weight(self, key, *shape):
        self.state_dict[key] = (self._rng.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32)
        return self.state_dict[key]

    def _apply_linear(self, name, x, width, bias=True):
        return x @ self._create_weight(f"{name}.weight", width, x.shape[1]).T + (
            self._create_weight(f"{name}.bias", width) if bias else 0
        )

    def _apply_affine(self, name, x):
        scale = self._create_weight(f"{name}.weight", 8)
        scale += 1
        return x * scale + self._create_weight(f"{name}.bias", 8)

    def _apply_batch_norm(self, name, x):
        variance = self.state_dict[f"{name}.running_var"] = self._rng.uniform(0.5, 2, 8).astype(np.float32)
        return self._apply_affine(name, (x - self._create_weight(f"{name}.running_mean", 8)) / np.sqrt(variance + 1e-5))

    def _apply_layer_norm(self, name, x):
        return self._apply_affine(name, (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5))


@pytest.mark.parametrize("seed", range(60 if IS_STRESS_RUN else 8))
def test_any_combination_is_found_and_keeps_the_promises(serve, tmp_path, seed):
    rng = np.random.default_rng(seed)
    x, links, directed = (
        np.float32([create_random_features(rng) for _ in range(40)]),
        rng.random((40, 40)) < 0.06,
        seed % 4 == 3,
    )
    np.fill_diagonal(links, False)
    network = RandomNetwork(rng, x, links if directed else links | links.T)
    edges = np.argwhere(links)[:, ::-1]
    safetensors.numpy.save_file(network.state_dict, file := tmp_path / "model.safetensors")
    graph = api.Graph.from_arrays(x, edges)
    api.import_model(file, tmp_path, data=graph, outputs=network.outputs, fanouts=[None], watcher=api.QUIET)

    model, ids = ModelStore(tmp_path).load(), list(map(str, range(40)))
    stored = {"nodes": [(node, row, [], None) for node, row in zip(ids, x)], "edges": edges.astype(str).tolist()}
    server = serve(stored, model, "sqlite", directed)
    assert_same_vectors(server.client.embed(ids).vectors, network.outputs, 1e-4)
    new = "new", create_random_features(rng), ["1", "2", "3"], None
    before_storing = server.embed([new])
    server.update(nodes=[new])
    assert_same_vectors(server.client.embed("new").vectors, before_storing)
    assert_same_vectors(server.client.embed([*ids, "new"]).vectors, server.graph.embed(model, [*ids, "new"]), 1e-4)


def test_dgls_gcn_on_a_graph_with_self_loops(serve, tmp_path):
    """DGL adds the node to the sum of its neighbours, among which the loop has put it already."""
    weights = safetensors.numpy.load_file(file := CHECKPOINTS / "dgl-gcn.safetensors")
    rows = {node: row for row, node in enumerate(NODES[:, 0])}
    sources, targets = np.vectorize(rows.get)(EDGES.T)
    counts = 2 * np.eye(len(rows))
    counts[sources, targets] = counts[targets, sources] = 1
    outputs = NODES[:, 1:].astype(float)
    for index, name in enumerate(sorted(key.removesuffix(".bias") for key in weights if key.endswith(".bias"))):
        means = counts @ (np.maximum(outputs, 0) if index else outputs) / counts.sum(axis=1, keepdims=True)
        outputs = means @ weights[f"{name}.fc_neigh.weight"].T + weights[f"{name}.bias"]
    api.import_model(file, tmp_path, data=CHECKPOINTS, outputs=outputs, fanouts=[None], watcher=api.QUIET)
    client = serve(GRAPH, ModelStore(tmp_path).load(), "sqlite").client
    np.testing.assert_allclose(client.embed(NODES[:, 0]).vectors, outputs, atol=1e-4)
