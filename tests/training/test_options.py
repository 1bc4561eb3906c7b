"""Every option and every task works on a dense graph and on one with several kinds."""

import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sageserve import api
from sageserve.api import QUIET
from sageserve.api.datasets import read_dataset
from sageserve.errors import InvalidInputError
from sageserve_engine.engine import create_engine
from sageserve_engine.request import Request
from sageserve_graph_store.batches import NodeBatch
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_training.evaluation import evaluate
from sageserve_training.options import TrainOptions
from tests.support.datasets import create_communities, replace_dense
from tests.support.processes import ROOT
from tests.support.record_datasets import write_tables
from tests.support.reference import assert_same_vectors
from tests.training.helpers import embed_in_tensorflow, embed_served, replace_labels_with_numbers

SMALL = {"dim": 16, "fanouts": (4, 3), "batch_size": 64, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def papers_directory(tmp_path_factory):
    """A paper's label is the group of its authors, and citations stay within a group. Authorship has times."""
    rng, papers = np.random.default_rng(0), np.arange(300)
    authored = papers.repeat(2)
    cited = (papers + 3 * rng.integers(1, 100, size=300)) % 300
    return write_tables(
        tmp_path_factory.mktemp("papers"),
        nodes__paper={"id": papers, "pages": rng.random(300), "label": np.array(list("abc"))[papers % 3]},
        edges__author__paper={
            "source": 3 * rng.integers(10, size=600) + authored % 3,
            "target": authored,
            "time": rng.permutation(600),
        },
        edges__paper__paper={"source": papers, "target": cited},
    )


@pytest.fixture(scope="module")
def graphs(papers_directory):
    papers = read_dataset(api.Graph.from_files(papers_directory), QUIET, with_labels=True)
    return {"dense": create_communities(400), "kinds": papers}


@pytest.fixture(params=["dense", "kinds"])
def data(request, graphs):
    return graphs[request.param]


def fit(data, **options):
    from sageserve_training import fitting

    return fitting.fit(data, TrainOptions(**SMALL | options))


def create_trainer(data, **options):
    from sageserve_training.trainer import Trainer

    return Trainer(data, TrainOptions(**SMALL | options))


def embed_through_engine(model, data):
    return create_engine(data.open_store(), model).embed(Request(NodeBatch.from_lists(data.ids))).vectors


def predict_through_engine(model, data):
    answer = create_engine(data.open_store(), model).embed(Request(NodeBatch.from_lists(data.ids), predicts=True))
    return model.predict(answer.vectors, answer.summaries, answer.times)


def list_step_names(model):
    return [[step.name for step in layer.all_steps] for layer in model.spec.layers]


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_each_aggregator_trains_and_is_served_as_tensorflow_computes_it(data, aggregator):
    trainer = create_trainer(data, aggregator=aggregator, fanouts=(3, 2))
    losses = [loss for epoch in range(4) for loss in trainer.run_epoch(epoch)]
    assert np.mean(losses[-4:]) < np.mean(losses[:4])
    model = trainer.export_model()
    assert [layer.aggregator for layer in model.spec.layers] == [aggregator] * 2
    assert_same_vectors(embed_through_engine(model, data), embed_in_tensorflow(trainer, data))


@pytest.mark.parametrize(
    ("graph", "options", "aggregator", "steps"),
    [
        ("dense", {}, "selfmean", [["relu"], ["unit_length"]]),
        ("dense", {"layer_norm": True, "normalize": "none"}, "selfmean", [["layer_norm", "relu"], []]),
        ("kinds", {}, "mean", [["layer_norm", "relu"]] * 2),
        ("kinds", {"objective": "contrastive"}, "mean", [["layer_norm", "relu"], ["unit_length"]]),
        ("kinds", {"layer_norm": False, "normalize": "final"}, "mean", [["relu"], ["relu", "unit_length"]]),
    ],
)
def test_options_that_are_not_set_take_the_presets_default(graphs, graph, options, aggregator, steps):
    model = create_trainer(graphs[graph], **options).export_model()
    assert (model.spec.layers[0].aggregator, list_step_names(model)) == (aggregator, steps)


def test_residuals_and_norms_train_and_are_served(data):
    model = fit(data, residual=True, layer_norm=True, normalize="every", epochs=15)
    first, last = list_step_names(model)
    assert "residual" in last and first[-3:] == ["layer_norm", "relu", "unit_length"]
    assert evaluate(model, data).scores["model"]["accuracy"] > 0.85
    assert np.linalg.norm(embed_through_engine(model, data), axis=1) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("objective", ["contrastive", "paper"])
def test_each_objective_separates_communities_with_short_and_long_walks(data, objective):
    def measure_separation(model):
        """Return the ROC AUC of cosines, for telling whether two nodes have the same label."""
        vectors, labels = embed_served(model, data)[data.examples.nodes], data.examples.labels.values
        return roc_auc_score((labels[:, None] == labels).ravel(), (vectors @ vectors.T).ravel())

    unlabelled = replace(data, examples=None)
    untrained = create_trainer(unlabelled, objective=objective).export_model()
    models = [fit(unlabelled, objective=objective, walk_length=length, epochs=40) for length in (1, 3)]
    assert models[0].id != models[1].id
    separations = list(map(measure_separation, [untrained, *models]))
    assert min(separations[1:]) > separations[0] + 0.05


def test_options_of_other_tasks_are_ignored_or_refused_by_name(data):
    assert fit(data, walk_length=3, epochs=1).id == fit(data, epochs=1).id
    with pytest.raises(InvalidInputError, match="`objective` paper does not apply to `recommend`"):
        fit(replace(data, recommend=data.schema.relations[0].name), objective="paper")


@pytest.mark.parametrize("unsupervised", [False, True])
def test_a_model_with_several_kinds_is_aligned_and_keeps_its_similarities(papers_directory, tmp_path, unsupervised):
    options = SMALL | {"epochs": 10, "unsupervised": unsupervised, "watcher": QUIET}
    old, new, aligned = (
        api.train(papers_directory, tmp_path, **options, **extra).model
        for extra in ({}, {"seed": 1}, {"seed": 1, "align_to": 1})
    )
    data = read_dataset(api.Graph.from_files(papers_directory), QUIET, with_labels=True)
    old_vectors, new_vectors, aligned_vectors = (embed_through_engine(model, data) for model in (old, new, aligned))
    assert np.linalg.norm(aligned_vectors - old_vectors) < 0.7 * np.linalg.norm(new_vectors - old_vectors)
    np.testing.assert_allclose(aligned_vectors @ aligned_vectors.T, new_vectors @ new_vectors.T, atol=1e-3)
    if not unsupervised:
        np.testing.assert_allclose(predict_through_engine(aligned, data), predict_through_engine(new, data), atol=1e-4)
    with pytest.raises(InvalidInputError, match="`align_to` needs `dim` 16"):
        api.train(papers_directory, tmp_path, align_to=1, watcher=QUIET)


def test_a_dense_graph_learns_a_number():
    data = create_communities(600)
    numbers = 1e6 + 100.0 * data.examples.labels.values
    data = replace_labels_with_numbers(data, numbers)
    model = fit(data, dim=32)
    scores = evaluate(model, data).scores
    assert scores["model"]["mae"] < 20 < 40 < scores["features_only"]["mae"]
    assert np.abs(model.predict_numbers(embed_through_engine(model, data)) - numbers).mean() < 20


@pytest.mark.parametrize(
    "options", [{}, {"aggregator": "gcn", "epochs": 6}, {"residual": True, "normalize": "final", "epochs": 3}]
)
def test_a_dense_graph_learns_to_recommend_its_edges(options):
    data = replace_dense(create_communities(1200, classes=7), labels=None, split=None)
    data = replace(data, recommend="edges")
    model = fit(data, **{"fanouts": (20,), "dim": 16} | options)
    assert model.spec.recommends == "edges"
    assert model.spec.token_count > 0.9 * len(data.ids)  # the train split has only 80% of the nodes
    vectors = embed_through_engine(model, data)
    assert_same_vectors(embed_served(model, data), vectors)
    vectors = vectors[:-5]  # the last nodes are isolated
    best_matches = np.argsort(-vectors @ vectors.T, axis=1)[:, :10]
    assert np.mean(best_matches % 7 == np.arange(len(vectors))[:, None] % 7) > 0.6
    assert evaluate(model, data).ranking["known_users"]["model"]["recall@20"] > 0.03


def test_training_imports_neither_the_engines_cache_nor_its_planner():
    paths = list((ROOT / "training").rglob("*.py"))
    private = re.compile(r"sageserve_engine(\.| import .*\b)(cache|planner|model_cache|executor|chunk_runner)\b")
    assert paths and not [path for path in paths if private.search(path.read_text())]
