import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from sageserve.errors import InvalidInputError
from sageserve_model_store.layers.ops import NUMPY
from sageserve_model_store.layers.steps import STEPS, LayerInput, Steps, StepSpec, compute_step_shapes
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from sageserve_tables.dataset import TEST, TRAIN, Dataset, Edges, Labels
from sageserve_training import hyperparameters
from sageserve_training.alignment import align_model
from sageserve_training.evaluation import evaluate
from sageserve_training.initialization import initialize_glorot
from sageserve_training.options import TrainOptions
from sageserve_training.samplers.random_kernels import sample_neighbors
from sageserve_training.scaling import fit_scaling
from tests.support.commands import run
from tests.support.datasets import as_reference, create_communities, replace_dense, write_dataset
from tests.support.processes import SAGESERVE, Server
from tests.support.reference import assert_same_vectors
from tests.support.samples import AGGREGATORS, to_bare_nodes
from tests.support.serving import Caller
from tests.training.helpers import embed_in_tensorflow, embed_served

SMALL = TrainOptions(aggregator="mean", dim=16, fanouts=(4, 3), batch_size=64, learning_rate=0.01)


# Imported on use, so that a worker which runs none of these tests never loads TensorFlow.
def fit(data, checkpoint=None, progress=lambda _: None, **options):
    from sageserve_training import fitting

    return fitting.fit(data, replace(SMALL, **options), checkpoint, progress)


def run_trainer(data, epochs=2, **options):
    from sageserve_training.trainer import Trainer

    trainer = Trainer(data, replace(SMALL, **options))
    assert np.isfinite([loss for epoch in range(epochs) for loss in trainer.run_epoch(epoch)]).all()
    return trainer


def as_word_counts(data):
    return replace_dense(data, features=(np.tile(data.features, 3) > 1).astype(np.float32))


def as_weighted_and_directed(data):
    weights = np.random.default_rng(0).uniform(0.1, 10, len(data.edges)).astype(np.float32)
    return replace_dense(data, directed=True, edges=Edges.from_pairs(data.edges.endpoints, weights))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (as_weighted_and_directed, {"fanouts": (3,), "normalize": "none"}),
        (as_word_counts, {"fanouts": (3, 2, 2), "normalize": "every", "dim": 300}),
        (lambda data: replace_dense(data, features=data.features[:, :4].copy()), {"objective": "contrastive"}),
    ],
)
def test_trainer_engine_and_reference_agree_for_every_depth_and_scaling(change, options):
    data = change(create_communities(120))
    trainer = run_trainer(data, **options)
    expected = as_reference(data).embed(trainer.export_model(), [node.decode() for node in data.ids])
    assert_same_vectors(embed_in_tensorflow(trainer, data), expected)
    assert_same_vectors(embed_served(trainer.export_model(), data), expected)
    assert trainer.step.experimental_get_tracing_count() == 1


def test_each_aggregator_is_served_by_a_new_process_as_it_was_trained(tmp_path):
    data, models = create_communities(120), ModelStore(tmp_path / "models")
    trainers = [run_trainer(data, aggregator=aggregator) for aggregator in AGGREGATORS]
    trainers += [run_trainer(data, aggregator=name, residual=True, layer_norm=True) for name in ("mean", "gcn")]
    versions = [models.publish(trainer.export_model()) for trainer in trainers]
    run("load", write_dataset(data, tmp_path / "data"), "--store", tmp_path / "graph.sqlite")
    ids = [node.decode() for node in data.ids]
    with Server(tmp_path, tmp_path / "graph.sqlite", models.directory) as server:
        for version, trainer in zip(versions, trainers):
            vectors = Caller(server.address).embed(to_bare_nodes(ids), model_version=version)
            assert_same_vectors(vectors, embed_in_tensorflow(trainer, data))
            assert_same_vectors(vectors, as_reference(data).embed(trainer.export_model(), ids))


@pytest.mark.parametrize("options", [{"aggregator": "maxpool"}, {"objective": "contrastive", "dropout": 0.95}])
def test_isolated_zero_nodes_give_finite_gradients(options):
    data = as_word_counts(create_communities(120))
    data.features[::2] = 0
    trainer = run_trainer(data.filter_edges(np.arange(len(data.edges)) < 20), normalize="every", **options)
    assert np.isfinite(embed_served(trainer.export_model(), data)).all()


def test_a_model_beats_the_features_alone_stops_early_and_reports_few_edges():
    data = create_communities(600)
    data = replace_dense(data, labels=data.node_labels._replace(known=np.arange(600) % 3 > 0))
    model = fit(data)
    result = evaluate(model, data)
    accuracy = {name: scores["accuracy"] for name, scores in result.scores.items()}
    assert accuracy["model"] > 0.9 > accuracy["features_only"] > 0.4
    assert accuracy["0_edges"] < accuracy["3_edges"] < accuracy["model"]
    losses = model.provenance["validation_loss"]
    assert model.provenance["best_epoch"] < len(losses) < 200
    assert losses[model.provenance["best_epoch"] - 1] == pytest.approx(min(losses), rel=2e-3)


def test_multi_label_and_class_weights():
    data = create_communities(600, classes=4, signal=0.5)
    classes = data.node_labels.values
    rare = (classes == 0) & (np.arange(600) % 20 == 0)
    data = replace_dense(
        data,
        labels=Labels(
            ("even", "low", "rare"), data.node_labels.known, np.stack([classes % 2 == 0, classes < 2, rare], 1)
        ),
    )
    unweighted, weighted = (fit(data, epochs=15, class_weights=flag) for flag in (False, True))
    assert evaluate(unweighted, data).scores["model"]["micro_f1"] > 0.9
    recalls = [
        model.decide(model.predict_probabilities(embed_served(model, data)))[rare, 2].mean()
        for model in (unweighted, weighted)
    ]
    assert recalls[0] < 0.2 and recalls[1] > 0.6


@pytest.mark.parametrize("options", [{"objective": "contrastive"}, {"objective": "paper", "walk_length": 3}])
def test_unsupervised_training_separates_two_communities(options):
    data = create_communities(400, classes=2)
    result = evaluate(fit(replace_dense(data, labels=None), epochs=25, **options), data)
    assert result.classifier == "linear probe" and result.scores["model"]["accuracy"] > 0.9
    assert result.link_auc["model"] > 0.6 and not result.collapsed


@pytest.mark.parametrize(("aggregator", "dim"), [("selfmean", 16), ("gcn", 7)])
def test_on_wide_features_the_untrained_model_already_separates_communities(rng, aggregator, dim):
    from sageserve_training.trainer import Trainer

    data = as_word_counts(create_communities(400, signal=0.5))
    model = Trainer(data, replace(SMALL, objective="contrastive", aggregator=aggregator, dim=dim)).export_model()
    labels, gaps = data.node_labels.values, []
    for each in model, Model(model.spec, model.weights | initialize_glorot(model.spec, rng)):
        cosines, alike = (vectors := embed_served(each, data)) @ vectors.T, labels[:, None] == labels
        gaps.append(cosines[alike].mean() - cosines[~alike].mean())
    assert gaps[0] > 0.4 > gaps[1]


def test_constant_features_are_reported_as_collapsed():
    data = replace_dense(create_communities(200), features=np.ones((200, 6), np.float32))
    assert evaluate(fit(data, objective="contrastive", epochs=2), data).collapsed


def test_held_out_links_do_not_leak_in_either_direction():
    features = np.random.default_rng(0).standard_normal((2000, 40)).astype(np.float32)
    data = Dataset.create_dense(
        [b"%d" % index for index in range(2000)],
        features,
        Edges.from_pairs(np.arange(2000, dtype=np.int32).reshape(-1, 2)),
    )
    model = fit(data, objective="contrastive", epochs=5, batch_size=256)
    assert evaluate(model, data).link_auc["model"] == pytest.approx(0.5, abs=0.13)
    pairs = embed_served(model, data).reshape(1000, 2, -1)
    assert np.vecdot(pairs[:, 0], pairs[:, 1]).mean() > 0.5  # so a leak would have shown


@pytest.mark.parametrize(("epochs", "objective"), [(3, "contrastive"), (3, "supervised"), (None, "supervised")])
def test_held_out_nodes_have_no_effect_on_weights_or_scaling(epochs, objective):
    data, rng = as_word_counts(create_communities(150)) if epochs else create_communities(150), np.random.default_rng(1)
    hidden = data.split == TEST if epochs is None else data.split != TRAIN  # stopping early does look at val
    features = np.where(hidden[:, None], 1e3 * rng.standard_normal(data.features.shape), data.features).astype(
        np.float32
    )
    edges = np.concatenate(
        [
            data.keep_edges_among(~hidden).edges.endpoints,
            [(node, np.flatnonzero(~hidden)[0]) for node in np.flatnonzero(hidden)],
        ]
    )
    labels = Labels(
        (*data.node_labels.names, "new"), data.node_labels.known, np.where(hidden, 3, data.node_labels.values)
    )
    other = replace_dense(data, features=features, edges=Edges.from_pairs(edges), labels=labels)
    assert fit(data, epochs=epochs, objective=objective).id == fit(other, epochs=epochs, objective=objective).id


def test_typical_features_are_values_that_training_saw(rng):
    flag, amount = rng.random(1001) < 0.1, np.append(np.arange(1000), 1e9)
    usual_flag, usual_amount = fit_scaling(np.float32([flag, amount]).T, np.arange(1001)).compute_typical_features()
    assert usual_flag == 0 and 450 < usual_amount < 550


@pytest.mark.parametrize("width", [4, 40])
def test_a_column_that_was_constant_in_training_does_no_harm(width):
    data = create_communities(100, width)
    data.features[:, 0] = 7
    model = run_trainer(data).export_model()
    perturbed = replace_dense(data, features=data.features.copy())
    perturbed.features[-1, 0] = 1e6
    assert_same_vectors(embed_served(model, perturbed), embed_served(model, data))


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path):
    data, checkpoint, epochs = as_word_counts(create_communities(150)), tmp_path / "checkpoint", []

    def raise_interrupt(step):
        if step.epoch == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(data, checkpoint, raise_interrupt, epochs=5)
    with pytest.raises(InvalidInputError, match="other data or other options"):
        fit(data, checkpoint, epochs=5, seed=1)
    assert fit(data, checkpoint, lambda step: epochs.append(step.epoch), epochs=5).id == fit(data, epochs=5).id
    assert min(epochs) > 1


def test_one_seed_gives_one_model_in_two_processes(tmp_path):
    directory = write_dataset(create_communities(200), tmp_path / "data")
    with_all_cores = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}
    for hash_seed in "12":
        command = [SAGESERVE, "train", directory, "--epochs", "3", "--seed", "7", "--dim", "32"]
        result = subprocess.run(
            command, cwd=tmp_path, env=with_all_cores | {"PYTHONHASHSEED": hash_seed}, capture_output=True, text=True
        )
        assert result.returncode == 0 and "cuda" not in result.stderr.lower(), result.stderr
    models = ModelStore(tmp_path / "sageserve-data/models")
    assert models.load(1).id == models.load(2).id


@pytest.mark.parametrize("residual", [False, True])
def test_alignment_makes_versions_comparable_and_changes_no_prediction(residual):
    data = create_communities(400)
    first, second = fit(data, epochs=12), fit(data, epochs=12, seed=1, residual=residual)
    rotated = align_model(second, first, data)
    old, new, aligned = (embed_served(model, data) for model in (first, second, rotated))
    assert np.vecdot(old, aligned).mean() > 0.9 > 0.6 > np.vecdot(old, new).mean()
    np.testing.assert_allclose(rotated.predict_probabilities(aligned), second.predict_probabilities(new), atol=1e-4)


def test_with_no_split_a_fifth_is_held_out_by_id():
    data = replace_dense(create_communities(2000), split=None)
    assert np.bincount(data.split) / 2000 == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    assert (replace_dense(data, ids=data.ids[::-1], split=None).split == data.split[::-1]).all()


def test_training_samples_are_fresh_without_replacement_in_random_order_and_follow_weights(rng):
    ids, edges = [b"%d" % index for index in range(7)], np.int32([(leaf, 0) for leaf in range(1, 7)])
    star, hubs = (
        Dataset.create_dense(ids, np.zeros((7, 1), np.float32), Edges.from_pairs(edges)),
        np.zeros(12_000, np.int32),
    )
    for fanout in 3, 6:
        drawn = sample_neighbors(star.build_adjacency(), hubs, fanout, 0, rng, True).members.reshape(-1, fanout)
        assert all(len(set(row)) == fanout for row in drawn.tolist())
        for column in drawn.T:
            assert np.bincount(column)[1:] / len(hubs) == pytest.approx([1 / 6] * 6, abs=0.015)
    heavy = replace_dense(star, edges=Edges.from_pairs(edges, np.float32([5, 1, 1, 1, 1, 1]))).build_adjacency()
    assert np.mean(sample_neighbors(heavy, hubs, 2, 0, rng, True).members[::2] == 1) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("change", "options", "pattern"),
    [
        ({"labels": None}, {}, "`unsupervised`"),
        ({"split": np.full(300, TEST, np.int8)}, {}, "train split"),
        ({"edges": Edges.from_pairs(np.empty((0, 2)))}, {"objective": "paper"}, "needs edges"),
        ({"edges": Edges.from_pairs(np.empty((0, 2)))}, {}, "`from_store`"),
        ({}, {"aggregator": "sum"}, "`aggregator`"),
        ({}, {"fanouts": (None, 5)}, "`fanouts`"),
    ],
)
def test_what_cannot_be_trained_is_refused(change, options, pattern):
    with pytest.raises(InvalidInputError, match=pattern):
        fit(replace_dense(create_communities(), **change), **options)


@pytest.mark.parametrize("name", STEPS)
def test_each_step_is_the_same_in_numpy_and_tensorflow(name, rng):
    import tensorflow as tf

    from sageserve_training.tensorflow_ops import TENSORFLOW

    specs = [StepSpec(name, slope=0.1)]
    weights = {key: rng.standard_normal(shape, np.float32) for key, shape in compute_step_shapes(specs, 6).items()}
    values, *taken = 3 * rng.standard_normal((3, 50, 6), np.float32)
    in_tensorflow = Steps(specs, weights, TENSORFLOW)(tf.identity(values.copy()), LayerInput(*map(tf.constant, taken)))
    assert_same_vectors(Steps(specs, weights, NUMPY)(values, LayerInput(*taken)), in_tensorflow.numpy())


def test_with_many_labels_one_short_epoch_learns_more_than_the_preset_for_few(monkeypatch):
    from sageserve_training.trainer import Trainer

    data, options = create_communities(1500, width=100, classes=7, signal=0.05), TrainOptions(dim=32, batch_size=16)
    losses = []
    for many in 25_000, 500:
        monkeypatch.setattr(hyperparameters, "MANY_LABELS", many)
        trainer = Trainer(data, options)
        assert len(list(trainer.run_epoch(1))) == 50
        losses.append(trainer.compute_validation_loss())
    assert losses[1] < 0.95 * losses[0], losses
