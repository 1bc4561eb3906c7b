"""Reading the data set that a model is trained, scored or checked on."""

from dataclasses import replace

from sageserve.api.watching import Watcher
from sageserve.errors import InvalidInputError, escape_unprintable, quote
from sageserve.features import parse_kind
from sageserve_graph_store.schema import Schema, format_names
from sageserve_graph_store.timestamps import parse_duration
from sageserve_model_store.model import Model
from sageserve_tables.config import GraphConfig, TaskSection
from sageserve_tables.dataset import Dataset
from sageserve_tables.dataset_builder import attach_label_table, attach_recommendation, build_from_staged
from sageserve_tables.format_detection import detect_config
from sageserve_tables.label_tables import read_task_tables
from sageserve_tables.label_windows.events import EventRecorder
from sageserve_tables.label_windows.examples import attach_window_labels
from sageserve_tables.options import DataOptions
from sageserve_tables.sources.base import GraphSource
from sageserve_tables.sources.dense import DenseSource
from sageserve_tables.sources.selection import open_configured_source
from sageserve_tables.staging import StagedGraph

# Omitting one of these would silently give another task or other test nodes, so a model's provenance records them.
_RECORDED_OPTIONS = (
    "label_column",
    "split_column",
    "feature_columns",
    "weight_column",
    "time_column",
    "ignore_columns",
    "half_life",
    "task",
    "recommend",
    "predict",
)


def get_options_to_record(data: DataOptions) -> dict[str, str]:
    return {name: value for name in _RECORDED_OPTIONS if (value := getattr(data, name))}


def apply_training_options(data: DataOptions, model: Model, watcher: Watcher) -> DataOptions:
    """Fill in the unset options that `model` was trained with."""
    recorded = {name: value for name, value in model.provenance.get("columns", {}).items() if not getattr(data, name)}
    if recorded:
        settings = ", ".join(f"`{name}` {value}" for name, value in recorded.items())
        watcher.note(escape_unprintable(f"Reading as the model's training did: {settings}"))
    return replace(data, **recorded, may_lack_ignored="ignore_columns" in recorded)


def read_dataset(data: DataOptions, watcher: Watcher, with_labels: bool, model: Model | None = None) -> Dataset:
    """With a `model`, the data has the format, the feature order and the column types of that model's training."""
    if model and model.spec.feature_width:
        config, source = None, _open_for_dense_model(data, model)
    else:
        config = detect_config(replace(data, typed=True) if model else data)
        known = Schema.from_json(model.provenance["schema"]) if model and "schema" in model.provenance else None
        needs_labels = with_labels and not (data.recommend or (config and config.tasks))
        source = open_configured_source(config, data, known, needs_labels=needs_labels)
    task = _select_task(config, data, source.has_labels) if with_labels or data.recommend else None
    recorder = EventRecorder(task, source) if task and task.events else None
    with StagedGraph(source) as staged, watcher.progress("Checking rows", None) as advance:
        staged.read(progress=advance, on_edges=recorder.record_edges if recorder else None)
        watcher.note(f"Read {staged.summary.describe()}")
        if not model and _may_expect_records(data, staged.schema):
            watcher.note(
                "The data is read as plain rows of numbers, since `predict` and `recommend` do not imply `typed`. "
                "If the graph that will serve this model was loaded with `typed`, train with `typed` too."
            )
        dataset = build_from_staged(staged, with_labels and not task)
    if not task:
        return dataset
    if task.recommend:
        return attach_recommendation(dataset, task.recommend)
    if data.predict == "number" and not task.predict:
        task.predict = "number"
    if recorder:
        return attach_window_labels(dataset, task, recorder, watcher.note)
    return attach_label_table(dataset, read_task_tables(task, dataset.schema, watcher.note))


def apply_keep(dataset: Dataset, keep: str | float | None) -> Dataset:
    """`keep` is a length of time such as 90d, or a number of a counter's steps. None keeps all history."""
    if keep is None:
        return dataset
    if not dataset.schema.timed:
        raise InvalidInputError(
            f"`keep` is {quote(str(keep))}, but the graph has no times. Name a time column, or leave `keep` out."
        )
    return replace(dataset, keep=parse_duration(keep, "keep", dataset.schema.counted_time))


def _open_for_dense_model(data: DataOptions, model: Model) -> GraphSource:
    spec = model.spec
    source = DenseSource(data, data.directed or spec.directed)
    source.require_features()
    source.match_features(spec.feature_width, spec.feature_names, set(map(parse_kind, spec.feature_names)), "the model")
    return source


def _may_expect_records(data: DataOptions, schema: Schema) -> bool:
    """Whether these are options with which earlier releases read the same tables as records."""
    return (
        schema.is_dense and data.typed is None and not data.opener and bool(data.recommend or data.predict == "number")
    )


def _select_task(config: GraphConfig | None, options: DataOptions, has_node_labels: bool) -> TaskSection | None:
    """Return None to use the labels in the node tables."""
    if options.recommend:
        return TaskSection(recommend=options.recommend)
    tasks = {task.name: task for task in (config.tasks if config else ())}
    if options.task and options.task not in tasks:
        raise InvalidInputError(f"There is no task {quote(options.task)}. The tasks are {format_names(list(tasks))}.")
    if options.task or has_node_labels or not tasks:
        return tasks.get(options.task or "")
    if len(tasks) > 1:
        raise InvalidInputError(f"There are several tasks. Choose one of {format_names(list(tasks))} with `task`.")
    return next(iter(tasks.values()))
