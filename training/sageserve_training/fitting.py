"""A whole training run: epochs, early stopping and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Floats
from sageserve_model_store.model import Model
from sageserve_tables.dataset import Dataset
from sageserve_tables.subgraphs.reader import SubgraphReader
from sageserve_training.checkpoints import Checkpoint, LossHistory
from sageserve_training.evaluation import find_rarer_training_label
from sageserve_training.options import TrainOptions
from sageserve_training.trainer import Trainer
from sageserve_training.worker_group import SINGLE_WORKER, WorkerGroup

_MIN_IMPROVEMENT = 1e-3  # of the validation loss, relative
_MIN_IMPROVEMENT_OVER_CLOSED_FORM = 0.02  # above the noise of a few validation users
_EPOCHS_TO_MATCH_CLOSED_FORM = 3
_STEPS_WITHOUT_VALIDATION = 200
_CHECKPOINT_INTERVAL_SECONDS = 10


@dataclass
class Progress:
    epoch: int
    epoch_count: int | None
    example_count: int  # in this step
    loss: float

    def describe(self) -> str:
        total = f" of {self.epoch_count}" if self.epoch_count else ""
        return f"epoch {self.epoch}{total}, loss {self.loss:.3f}"


class FittedNetwork(NamedTuple):
    model: Model
    holdout_model: Model | None  # a recommender's first fit, which held links out


def get_device_type() -> str:
    return "GPU" if tf.config.list_physical_devices("GPU") else "CPU"


def configure_determinism() -> None:
    """Without this, GPU kernels add floats in a varying order, and one seed gives different models.

    The setting applies to the whole process. The CPU kernels in use are deterministic without it.
    """
    if get_device_type() == "GPU":
        tf.config.experimental.enable_op_determinism()


def fit_network(
    data: Dataset,
    options: TrainOptions,
    checkpoint_path: Path | None,
    on_progress: Callable[[Progress], object],
    before_first_step: Callable[[], object],
    subgraphs: SubgraphReader | None,
    group: WorkerGroup = SINGLE_WORKER,
) -> FittedNetwork:
    """Run `fit` and, for a recommender, `refit_on_all_links`."""
    model = fit(data, options, checkpoint_path, on_progress, before_first_step, subgraphs, group)
    if not data.recommend:
        return FittedNetwork(model, None)
    return FittedNetwork(refit_on_all_links(data, options, model, on_progress, group), model)


def fit(
    data: Dataset,
    options: TrainOptions,
    checkpoint_path: Path | None = None,
    on_progress: Callable[[Progress], object] = lambda _: None,
    before_first_step: Callable[[], object] = lambda: None,
    subgraphs: SubgraphReader | None = None,
    group: WorkerGroup = SINGLE_WORKER,
) -> Model:
    """Resume from `checkpoint_path` if it exists, and keep it up to date. The result is the same either way.

    With `subgraphs`, `data` is the first of them. Every worker of `group` must call this with equal arguments.
    """
    trainer = Trainer(data, options, subgraphs, group=group)
    history, best_weights = LossHistory(), dict[str, Floats]()
    checkpoint = Checkpoint(checkpoint_path, data, options, trainer.optimizer.state) if checkpoint_path else None
    if checkpoint and checkpoint.path.exists():
        history, best_weights = checkpoint.restore()
    before_first_step()
    stops_early = options.epochs is None and trainer.has_validation
    epoch_count = options.epochs or (
        trainer.max_epochs if stops_early else math.ceil(_STEPS_WITHOUT_VALIDATION / trainer.steps_per_epoch)
    )
    if stops_early and trainer.task.is_fitted_initially and not best_weights:
        history.best_loss = trainer.compute_validation_loss() * (1 - _MIN_IMPROVEMENT_OVER_CLOSED_FORM)
        best_weights = trainer.export_model().weights

    last_save_time = -math.inf
    for epoch in range(len(history.train_loss) + 1, epoch_count + 1):
        if stops_early and (epoch - history.best_epoch > trainer.early_stopping_epochs or _trails_closed_form(history)):
            break
        history.train_loss.append(_run_epoch(trainer, epoch, None if stops_early else epoch_count, on_progress))
        if trainer.has_validation:
            history.validation_loss.append(trainer.compute_validation_loss())
        best_loss = math.inf if history.best_loss is None else history.best_loss
        if not stops_early or history.validation_loss[-1] < best_loss * (1 - _MIN_IMPROVEMENT):
            history.best_epoch = epoch
            history.best_loss = history.validation_loss[-1] if trainer.has_validation else None
            best_weights = trainer.export_model().weights
        if checkpoint and group.rank == 0 and time.monotonic() > last_save_time + _CHECKPOINT_INTERVAL_SECONDS:
            checkpoint.save(history, best_weights)
            group.upload_checkpoint(checkpoint.path)
            last_save_time = time.monotonic()

    spec = trainer.network.spec
    provenance: dict[str, Any] = {"options": asdict(trainer.hyperparameters), "training_nodes": trainer.example_count}
    provenance |= asdict(history)
    if group.size > 1:
        provenance["workers"] = group.size
    if spec.classifier and (label := find_rarer_training_label(data)) in spec.classifier.labels:
        provenance["positive_label"] = label
    return Model(spec, best_weights, provenance)


def refit_on_all_links(
    data: Dataset,
    options: TrainOptions,
    holdout_model: Model,
    on_progress: Callable[[Progress], object],
    group: WorkerGroup = SINGLE_WORKER,
) -> Model:
    """Train a recommender again with nothing held out, for the number of epochs that `holdout_model` kept."""
    trainer = Trainer(data, options, holds_out_links=False, group=group)
    epoch_count = holdout_model.provenance["best_epoch"]
    for epoch in range(1, epoch_count + 1):
        _run_epoch(trainer, epoch, epoch_count, on_progress)
    return replace(trainer.export_model(), provenance=holdout_model.provenance | {"refitted_on_all_data": True})


def _trails_closed_form(history: LossHistory) -> bool:
    """Whether the first epochs have left the model worse than its closed-form start."""
    if history.best_epoch or history.best_loss is None or len(history.validation_loss) < _EPOCHS_TO_MATCH_CLOSED_FORM:
        return False
    return history.validation_loss[-1] > history.best_loss / (1 - _MIN_IMPROVEMENT_OVER_CLOSED_FORM)


def _run_epoch(
    trainer: Trainer, epoch: int, epoch_count: int | None, on_progress: Callable[[Progress], object]
) -> float:
    """Return the mean loss of the epoch's steps."""
    losses = []
    for loss in trainer.run_epoch(epoch):
        losses.append(loss)
        on_progress(Progress(epoch, epoch_count, trainer.examples_per_step, loss))
        if not math.isfinite(loss):
            raise InvalidInputError(f"Training diverged in epoch {epoch}. Lower `learning_rate`.")
    return float(np.mean(losses))
