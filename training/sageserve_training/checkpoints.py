"""Saving and restoring the state of a training run."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Floats
from sageserve_kernels.atomic_files import write_atomically
from sageserve_tables.dataset import Dataset
from sageserve_training.options import TrainOptions


@dataclass
class LossHistory:
    """Its fields are keys of a model's provenance."""

    train_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best_epoch: int = 0
    best_loss: float | None = None


class Checkpoint:
    def __init__(self, path: Path, data: Dataset, options: TrainOptions, variables: list[Any]) -> None:
        self.path = path
        self._fingerprint = compute_fingerprint(data, options)
        self._variables = variables

    def save(self, history: LossHistory, best_weights: dict[str, Floats]) -> None:
        state = {f"state.{index}": np.asarray(variable.numpy()) for index, variable in enumerate(self._variables)}
        metadata = {"run": self._fingerprint, "history": json.dumps(asdict(history))}
        with write_atomically(self.path) as temporary_path:
            safetensors.numpy.save_file(state | best_weights, temporary_path, metadata)

    def restore(self) -> tuple[LossHistory, dict[str, Floats]]:
        """Assign the variables, and return the history and the best weights."""
        metadata = read_checkpoint_metadata(self.path, self._fingerprint)
        tensors = safetensors.numpy.load_file(self.path)
        for index, variable in enumerate(self._variables):
            variable.assign(tensors.pop(f"state.{index}"))
        return LossHistory(**json.loads(metadata["history"])), tensors


def read_checkpoint_metadata(path: Path, fingerprint: str) -> dict[str, str]:
    """Raise unless the file is a checkpoint of the run that has this `fingerprint`."""
    try:
        with safe_open(path, "numpy") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except SafetensorError:
        raise InvalidInputError(f"{path} is not a training checkpoint. Name another file with `checkpoint`.") from None
    if metadata.get("run") != fingerprint:
        raise InvalidInputError(f"{path} is from other data or other options. Delete it to restart training.")
    return metadata


def compute_fingerprint(data: Dataset, options: TrainOptions) -> str:
    """The result does not depend on the order of the edges, which can differ between two reads."""
    edges, examples = data.edges, data.examples
    edge_hashes = data.hashes[edges.sources] * data.hashes[edges.targets]
    edge_hashes *= (2 * (edges.times + edges.relations) + 1).view(np.uint64)
    arrays = [data.hashes, data.split, data.features, edge_hashes.sum(keepdims=True)]
    arrays += [np.bincount(ends, edges.weights).astype(np.float32) for ends in (edges.sources, edges.targets)]
    if examples:
        arrays += [examples.nodes, examples.times, examples.split]
        arrays.append(examples.labels.values if examples.labels else np.asarray(examples.numbers))
    digest = hashlib.sha256(repr((options, data.schema, data.recommend)).encode())
    digest.update(data.records.text)
    digest.update(data.earlier_rows.records.text if data.earlier_rows else b"")
    digest.update(str(data.keep or "").encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).ravel().data)
    return digest.hexdigest()
