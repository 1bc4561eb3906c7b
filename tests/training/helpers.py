"""Embedding all nodes of a data set, in training's network and as the server does."""

from dataclasses import replace

import numpy as np

from sageserve_tables.dataset import UNUSED
from sageserve_training.embedder import Embedder
from sageserve_training.samplers.batch import Seeds
from sageserve_training.training_graph import TrainingGraph


def embed_served(model, data):
    return Embedder(model, TrainingGraph(data)).embed(np.arange(len(data.ids)))


def embed_in_tensorflow(trainer, data):
    batch = trainer.sampler.create_batch(Seeds(np.arange(len(data.ids)), None, UNUSED))
    return trainer.network.embed(trainer.optimizer.get_average(batch.token_rows), batch).numpy()


def replace_labels_with_numbers(data, numbers):
    """Replace the labels of a dense data set in which every node has one."""
    return replace(data, examples=data.examples._replace(labels=None, numbers=numbers))
