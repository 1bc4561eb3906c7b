"""Data-parallel training with Ray Train, which places the workers and restarts them if one fails."""

import tempfile
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.tensorflow import TensorflowTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sageserve.api.distributed.cluster import MAX_RETRIES, SharedValue, count_resources, resolve_store_path, share_value
from sageserve.api.distributed.run_state import RunState
from sageserve.errors import InvalidInputError, PreconditionError, UnavailableError
from sageserve_graph_store.opening import StoreSettings
from sageserve_kernels.allocator import configure_for_training
from sageserve_kernels.daemon_thread import run_in_daemon_thread
from sageserve_tables.dataset import Dataset
from sageserve_tables.subgraphs.reader import SubgraphReader
from sageserve_training import fitting
from sageserve_training.checkpoints import compute_fingerprint, read_checkpoint_metadata
from sageserve_training.options import TrainOptions
from sageserve_training.worker_group import MultiWorkerGroup

_PROGRESS_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class TrainingJob:
    """The driver reads `data` once, so every worker and every retry builds the same model from a changing graph."""

    data: Dataset  # the whole graph, or the first subgraph
    subgraphs: SubgraphReader | None
    options: TrainOptions


class _RayWorkerGroup(MultiWorkerGroup):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self._state = state

    def upload_checkpoint(self, path: Path) -> None:
        ray.get(self._state.write_checkpoint.remote(path.read_bytes()))


def choose_scaling(worker_count: int | None) -> ScalingConfig:
    """Each worker reserves one CPU, and one GPU if the cluster has enough. The default is a worker for each node."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]  # type: ignore[no-untyped-call]
    worker_count = worker_count or max(1, len(nodes))
    if worker_count > (cpu_count := count_resources("CPU")):
        raise PreconditionError(f"`workers` is {worker_count}, but the Ray cluster has {cpu_count} CPUs.")
    uses_gpu = count_resources("GPU") >= worker_count
    resources = {"CPU": 1, "GPU": 1} if uses_gpu else {"CPU": 1}
    return ScalingConfig(
        num_workers=worker_count, use_gpu=uses_gpu, resources_per_worker=resources, placement_strategy="SPREAD"
    )


def fit_on_ray(
    job: TrainingJob,
    store: StoreSettings,
    scaling: ScalingConfig,
    checkpoint_path: Path | None,
    advance: Callable[[int, str], object],
) -> fitting.FittedNetwork:
    if checkpoint_path and checkpoint_path.exists():
        read_checkpoint_metadata(checkpoint_path, compute_fingerprint(job.data, job.options))  # fail before any start
    with tempfile.TemporaryDirectory(prefix="sageserve-") as directory:
        placement = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        state: Any = (
            ray.remote(RunState)
            .options(num_cpus=0, scheduling_strategy=placement)
            .remote((checkpoint_path or Path(directory, "checkpoint")).absolute())
        )
        shared_job = share_value((job, resolve_store_path(store)))
        trainer = TensorflowTrainer(
            lambda: _run_worker(shared_job, state),
            scaling_config=scaling,
            run_config=RunConfig(storage_path=directory, failure_config=FailureConfig(max_failures=MAX_RETRIES)),
        )
        try:
            run: Future[Any] = run_in_daemon_thread(trainer.fit)  # `return_value` is not in the declared type
            while not wait([run], _PROGRESS_INTERVAL_SECONDS).done:
                for example_count, status in ray.get(state.pop_progress.remote()):
                    advance(example_count, status)
            for error in ray.get(state.get_errors.remote()):
                raise error
            result: fitting.FittedNetwork = run.result().return_value
            return result
        except TrainingFailedError as error:
            cause = str(error).strip().splitlines()[-1]
            raise UnavailableError(f"Training failed on Ray, after {MAX_RETRIES} retries: {cause}") from error
        finally:
            ray.kill(state)  # after an interrupt, the workers then fail at their next checkpoint


def _run_worker(shared_job: SharedValue[tuple[TrainingJob, StoreSettings]], state: Any) -> Any:
    """Return the first worker's result. Ray Train calls this again in new processes after a failure."""
    if ray.get(state.get_errors.remote()):
        return None
    try:
        return _fit_network(*shared_job.load(), state)
    except (InvalidInputError, PreconditionError) as error:
        # A retry cannot succeed, but only a failure releases the workers that wait for this one's gradients.
        ray.get(state.set_error.remote(error))
        raise


def _fit_network(job: TrainingJob, store: StoreSettings, state: Any) -> fitting.FittedNetwork | None:
    group = _RayWorkerGroup(state)
    fitting.configure_determinism()

    def report_progress(step: fitting.Progress) -> None:
        if group.rank == 0:
            state.add_progress.remote(step.example_count, step.describe())

    with tempfile.TemporaryDirectory(prefix="sageserve-") as directory, store.opened() as opened:
        checkpoint_path = Path(directory, "checkpoint")
        if (contents := ray.get(state.read_checkpoint.remote())) is not None:
            checkpoint_path.write_bytes(contents)
        subgraphs = job.subgraphs and job.subgraphs.with_store(opened)
        result = fitting.fit_network(
            job.data, job.options, checkpoint_path, report_progress, configure_for_training, subgraphs, group
        )
    return None if group.rank else result
