"""What training does so that one seed gives one model on a GPU."""

import numpy as np
import pytest
import tensorflow as tf

from sageserve_training import fitting
from sageserve_training.samplers.batch import KindRuns
from sageserve_training.tensorflow_ops import GatheredNeighbors


@pytest.mark.parametrize("devices", [[], ["GPU:0"]])
def test_op_determinism_is_enabled_only_with_a_gpu(devices, monkeypatch):
    calls = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: devices)
    monkeypatch.setattr(tf.config.experimental, "enable_op_determinism", lambda: calls.append(True))
    fitting.configure_determinism()
    assert len(calls) == len(devices)


def test_a_weighted_mean_and_its_gradient_are_computed_on_the_cpu(rng):
    messages, upstream = rng.standard_normal((4, 2), np.float32), rng.standard_normal((3, 2), np.float32)
    runs = KindRuns(np.int32([0, 1, 2]), np.int32([0, 0, 2]), np.int32([1, 3, 1]), None, np.float32([0.5, 1.5, 1]))
    shares = np.float32([[0, 0.25, 0, 0.75], [0, 0, 0, 0], [0, 1, 0, 0]])

    @tf.function(input_signature=[tf.TensorSpec((None, 2))], autograph=False)
    def compute_means(values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            means = GatheredNeighbors(values, runs, 1, 2, is_weighted=True).mean()
        return means, tape.gradient(means, values, tf.constant(upstream))

    means, gradient = compute_means(messages)
    assert means.numpy() == pytest.approx(shares @ messages) and gradient.numpy() == pytest.approx(shares.T @ upstream)
    operations = compute_means.get_concrete_function().graph.get_operations()
    assert ["CPU" in each.device for each in operations if each.type == "SparseTensorDenseMatMul"] == [True, True]
