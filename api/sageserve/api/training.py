"""Training a model, and scoring one."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypedDict, Unpack

import pyarrow as pa

from sageserve.api.data import GraphLike, as_graph
from sageserve.api.datasets import apply_keep, apply_training_options, get_options_to_record, read_dataset
from sageserve.api.defaults import DEFAULT_MODELS
from sageserve.api.distributed import check_ray_options
from sageserve.api.published import Published
from sageserve.api.store_settings import StoreLike, as_store
from sageserve.api.stored_datasets import StoredData
from sageserve.api.watching import VISIBLE, Watcher
from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_graph_store.store import GraphStore
from sageserve_kernels.atomic_files import write_atomically
from sageserve_kernels.locations import LocationLike, parse_location
from sageserve_model_store.aggregates.windows import WINDOW_LENGTH
from sageserve_model_store.drift.reference import DRIFT_REFERENCE
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from sageserve_tables.dataset import TEST, VAL
from sageserve_tables.leakage import require_declared_times
from sageserve_tables.subgraphs.memory_estimates import compute_default_worker_memory
from sageserve_tables.writing import write_table
from sageserve_training import evaluation, report
from sageserve_training.alignment import align_model, require_alignable
from sageserve_training.calibration import calibrate_models
from sageserve_training.drift_reference import measure_drift_reference
from sageserve_training.evaluation_result import Evaluation
from sageserve_training.hyperparameters import get_default_fanouts
from sageserve_training.options import TrainOptions
from sageserve_training.scored_examples import prepare_test_split, record_label_period


class Training(TypedDict, total=False):
    """The options of `sageserve train`. One that is omitted or None takes the preset's default."""

    aggregator: str
    fanouts: Sequence[int | None]
    dim: int
    normalize: Literal["every", "final", "none"]
    epochs: int | None
    batch_size: int
    learning_rate: float | None
    dropout: float
    class_weights: bool
    loss: Literal["squared", "absolute"]
    residual: bool
    layer_norm: bool
    walk_length: int
    seed: int


@dataclass(frozen=True)
class Evaluated:
    version: int
    model: Model = field(repr=False)
    result: Evaluation

    def to_frame(self) -> Any:
        """Return the scores as a pandas data frame, with a row for each model or baseline."""
        import pandas

        if self.result.ranking:
            rows = {
                (group, name): row for group, rankers in self.result.ranking.items() for name, row in rankers.items()
            }
            return pandas.DataFrame.from_dict(rows, orient="index")
        frame = pandas.DataFrame.from_dict(self.result.scores, orient="index")
        return frame.join(pandas.Series(self.result.link_auc, name="link_auc", dtype=float), how="outer")

    def write_report(self, path: str | Path) -> None:
        """Write the scores, the learning curves and a map of the embeddings, as one HTML file."""
        with write_atomically(parse_location(path)) as temporary_path:
            temporary_path.write_text(report.render_page(self.model, self.version, self.result), "utf-8")

    def write_predictions(self, path: str | Path) -> None:
        """Write a .parquet or .csv file with a row for each scored label."""
        if not self.result.predictions:
            raise InvalidInputError("There are no labels, and so no `predictions` to write.")
        write_table(parse_location(path), pa.table(self.result.predictions))

    def _repr_html_(self) -> str:
        return report.render_sections(self.model, self.version, self.result)


def train(
    data: GraphLike | None = None,
    models: LocationLike = DEFAULT_MODELS,
    *,
    unsupervised: bool = False,
    objective: Literal["contrastive", "paper"] = "contrastive",
    from_store: StoreLike | None = None,
    memory: int | None = None,
    ray: str | None = None,
    workers: int | None = None,
    keep: str | float | None = None,
    align_to: int | None = None,
    checkpoint: str | Path | None = None,
    watcher: Watcher = VISIBLE,
    before_first_step: Callable[[], object] = lambda: None,
    **settings: Unpack[Training],
) -> Published:
    """Train a model, and publish it as the next version. With `from_store`, `data` is a table of labels.

    `memory` is the maximum number of bytes to use with `from_store`. A larger graph is read as subgraphs.
    With `ray`, the address of a Ray cluster, `workers` processes divide each batch, and `memory` applies to each.
    With `keep`, such as "90d", the model reads no older history. It overrides that of a graph.toml.
    `before_first_step` is a callback for tuning the allocator, which only the owner of the process may do.
    """
    overrides: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    if "fanouts" in overrides:
        overrides["fanouts"] = tuple(overrides["fanouts"])
        if not overrides["fanouts"]:
            raise InvalidInputError("`fanouts` is empty; expected a number for each hop, as in 25,10.")
    options = TrainOptions(objective if unsupervised or objective == "paper" else "supervised", **overrides)
    data = as_graph(data)
    checkpoint = Path(checkpoint) if checkpoint else None
    if not all(map(find_spec, ("tensorflow", "keras", "lightgbm"))):
        raise PreconditionError(
            'Training needs TensorFlow and LightGBM. In the project\'s directory: pip install ".[train]"'
        )
    check_ray_options(ray, workers)
    if ray and not from_store:
        raise InvalidInputError(
            "`ray` works with `from_store`, since workers read the graph from a store. Load it first."
        )
    if ray:
        memory = memory or compute_default_worker_memory()
    versions = ModelStore(models)
    reference = versions.load(align_to) if align_to else None
    if reference:
        data = replace(apply_training_options(data, reference, watcher), typed=not reference.spec.feature_width)
    with _open_store(from_store, memory) as store, ExitStack() as connections:
        if ray:
            _import_fitting()
            from sageserve.api.distributed import cluster, training

            connections.enter_context(cluster.connect(ray))
            scaling = training.choose_scaling(workers)
        if store:
            fanouts = options.fanouts or get_default_fanouts(store.read_header().schema, data.predict == "number")
            stored = StoredData(store, data, memory, watcher)
            dataset, subgraphs = stored.read_for_training(replace(options, fanouts=fanouts))
            options = replace(options, fanouts=fanouts) if subgraphs else options
        else:
            dataset, subgraphs = read_dataset(data, watcher, with_labels=options.objective == "supervised"), None
        require_declared_times(dataset)
        dataset = apply_keep(dataset, data.keep if keep is None else keep)
        versions.storage.create()  # fail before training if it cannot be created
        if reference:
            if dataset.recommend:  # whose default length depends on the data's size
                options = replace(options, dim=options.dim or reference.spec.dimension)
            require_alignable(reference, dataset, options)

        fitting, device_type = _import_fitting()
        if ray:
            watcher.note(f"Training on {scaling.num_workers} Ray workers, on {'GPUs' if scaling.use_gpu else 'CPUs'}.")
        else:
            watcher.note(f"Training on the {device_type}.")
        with watcher.progress("Training on nodes", None) as advance:

            def on_progress(step: Any) -> None:
                advance(step.example_count, step.describe())

            if ray and from_store:
                job = training.TrainingJob(dataset, subgraphs, options)
                model, holdout_model = training.fit_on_ray(job, as_store(from_store), scaling, checkpoint, advance)
            else:
                model, holdout_model = fitting.fit_network(
                    dataset, options, checkpoint, on_progress, before_first_step, subgraphs
                )
        head_data = dataset
        if subgraphs and dataset.schema.timed:
            with watcher.progress("Reading the store", None):
                head_data = replace(subgraphs.read_with_windows(WINDOW_LENGTH), keep=dataset.keep)
    if reference:
        model = align_model(model, reference, dataset)
    if holdout_model:
        from sageserve_training.ranking.fitting import fit_ranker

        with watcher.progress("Fitting the ranker", None) as advance:
            model, holdout_model = fit_ranker(dataset, options, model, holdout_model, lambda stage: advance(1, stage))
    elif model.spec.classifier and not dataset.schema.is_dense:
        from sageserve_training.heads.fitting import fit_heads

        with watcher.progress("Fitting on aggregates", None) as advance:
            model, holdout_model = fit_heads(head_data, options, model, lambda stage: advance(1, stage))
    with watcher.progress("Calibrating", None):
        model, holdout_model = calibrate_models(head_data, model, holdout_model)
    for each in filter(None, (model, holdout_model)):
        each.provenance.update(record_label_period(dataset))
        if not dataset.schema.is_dense:
            each.provenance["schema"] = dataset.schema.to_json()
        each.provenance["columns"] = get_options_to_record(data)
    model.provenance[DRIFT_REFERENCE] = measure_drift_reference(model, head_data)
    version = versions.publish(model, holdout_model)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    return Published(version, model, versions)


def evaluate(
    data: GraphLike | None = None,
    models: LocationLike = DEFAULT_MODELS,
    *,
    model_version: int | None = None,
    split: Literal["val", "test", "all"] = "test",
    from_store: StoreLike | None = None,
    memory: int | None = None,
    watcher: Watcher = VISIBLE,
) -> Evaluated:
    """Score a version, by default the newest, on nodes that training never saw.

    With `split` all, every label is scored. That is the default for labels that have no split, and are all later than
    those that the model was trained on.
    """
    versions = ModelStore(models)
    version = model_version or max(versions.list_versions(), default=None) or versions.get_promoted_version()
    model = versions.load_for_evaluation(version, scores_validation=split == "val")
    if split not in ("val", "test", "all"):
        raise InvalidInputError("`split` is val, test or all.")
    data = apply_training_options(as_graph(data), model, watcher)
    split_index = VAL if split == "val" else TEST
    with _open_store(from_store, memory) as store:
        if store:
            dataset, remarks = StoredData(store, data, memory, watcher).read_for_scoring(
                model, split_index, split == "all"
            )
        else:
            dataset, remarks = read_dataset(data, watcher, with_labels=True, model=model), []
    require_declared_times(dataset)
    if split_index == TEST:
        dataset, split_remarks = prepare_test_split(dataset, model, split == "all")
        remarks += split_remarks
    with watcher.progress("Evaluating", None) as advance:
        result = evaluation.evaluate(model, dataset, split_index, lambda stage: advance(1, stage))
    result.remarks += remarks
    if model.spec.classifier and result.classifier == "linear probe":
        watcher.note("These are not the labels that the model predicts, so a probe is scored. See `label_column`.")
    published = versions.load(version)
    if published.id != model.id and not model.spec.recommends:
        result.remarks.append("These scores are of the fit that held val out. The served model was fitted on it too.")
    elif published.id != model.id:
        result.remarks.append("These scores are of the fit that held links out. The served model was fitted on all.")
    return Evaluated(version, published, result)


@contextmanager
def _open_store(store: StoreLike | None, memory: int | None) -> Iterator[GraphStore | None]:
    if store:
        with as_store(store).opened() as opened:
            yield opened
    elif memory:
        raise InvalidInputError("`memory` works with `from_store`, since files are read whole. Load them first.")
    else:
        yield None


def _import_fitting() -> tuple[ModuleType, str]:
    """TensorFlow prints notices as it loads and looks for a GPU, which no setting of its own turns off."""
    if "keras" in sys.modules and sys.modules["keras"].backend.backend() != "tensorflow":
        raise PreconditionError("Keras runs on another backend in this process. Train in one where it uses TensorFlow.")
    import_variables = {
        "TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"),
        "KERAS_BACKEND": "tensorflow",
    }
    environment = dict(os.environ)
    os.environ.update(import_variables)
    standard_error = os.dup(2)
    with open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), 2)
    try:
        from sageserve_training import fitting

        fitting.configure_determinism()
        return fitting, fitting.get_device_type()
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
        for name in os.environ.keys() - environment.keys():  # TensorFlow sets some too
            del os.environ[name]
        os.environ.update(environment)
