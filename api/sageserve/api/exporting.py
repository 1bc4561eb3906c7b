"""Exporting every stored node's vector, prediction or best matches to a file."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from sageserve.api.defaults import DEFAULT_MODELS, DEFAULT_STORE
from sageserve.api.distributed import check_ray_options
from sageserve.api.store_settings import StoreLike, as_store
from sageserve.api.watching import VISIBLE, Watcher
from sageserve.errors import InvalidInputError
from sageserve.html_tables import render_preview
from sageserve_client.values import format_as_of
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.engine import Engine
from sageserve_engine.export import Export
from sageserve_engine.predictions import create_prediction_schema
from sageserve_graph_store.row_parser import parse_as_of
from sageserve_graph_store.store import GraphStore
from sageserve_graph_store.timestamps import as_text
from sageserve_kernels.atomic_files import write_atomically
from sageserve_kernels.locations import Location, LocationLike, parse_location
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from sageserve_tables.writing import write_batches, write_parquet, write_vectors


@dataclass(frozen=True)
class ExportResult:
    nodes: int
    model_version: int
    model_id: str
    shard: str
    graph_version: str
    last_graph_version: str  # differs from `graph_version` if the graph changed during the export
    as_of: str = ""  # empty unless it was given

    def _repr_html_(self) -> str:
        return render_preview({name: [value] for name, value in asdict(self).items()})


def export(
    out: LocationLike,
    store: StoreLike = DEFAULT_STORE,
    models: LocationLike = DEFAULT_MODELS,
    *,
    graph: str | None = None,
    model_version: int | None = None,
    cache_size: int | None = None,
    shard: tuple[int, int] = (0, 1),
    top_k: int | None = None,
    predictions: bool = False,
    as_of: Any = None,
    ray: str | None = None,
    workers: int | None = None,
    watcher: Watcher = VISIBLE,
) -> ExportResult:
    """Write every stored node's vector to a .parquet or .npy file.

    `cache_size` is in bytes, and `shard` is (I, N) for the Ith of N parts. With `top_k`, the file holds each
    node's best matches instead, leaving out those it is linked to: for a recommender, each user's next items.
    With `predictions`, it is a .parquet or .csv file of what `Predict` gives for every node of the model's kind.
    `as_of` is a datetime, a number or text. Nodes and links whose times are not earlier are then left out.
    With `ray`, the address of a Ray cluster, `out` is a directory of Parquet files. `cache_size` then applies to each
    task, and at most `workers` tasks run at once.
    """
    shard_index, shard_count = shard
    if not 0 <= shard_index < shard_count:
        raise InvalidInputError(
            f"`shard` is {shard_index}/{shard_count}; expected I/N with I from 0 to N - 1, as in 0/4."
        )
    if predictions and top_k is not None:
        raise InvalidInputError("`predictions` and `top_k` write different files. Give one of them.")
    if top_k is not None and top_k < 1:
        raise InvalidInputError(f"`top_k` is {top_k}; expected 1 or more.")
    check_ray_options(ray, workers)
    if ray and shard_count > 1:
        raise InvalidInputError("`ray` divides the nodes among its tasks itself. Leave `shard` out.")
    location = parse_location(out)
    if not ray and isinstance(location, Path) and location.is_dir():
        raise InvalidInputError(f"{location} is a directory. Without `ray`, the output is one file.")
    model_store = ModelStore(models)
    version = model_version or model_store.get_promoted_version()
    model = model_store.load(version)
    metadata = {"model_version": version, "model_id": model.id, "shard": f"{shard_index}/{shard_count}"}
    with as_store(store, graph).opened() as opened:
        if time := format_as_of(as_of):
            header = opened.read_header()
            metadata["as_of"] = time = as_text(parse_as_of(time, header), header.schema.counted_time)
        if ray:
            from sageserve.api.distributed import exporting

            settings = as_store(store, graph)
            job = exporting.create_job(location, settings, opened, model, cache_size, top_k, predictions, metadata)
            count, versions = exporting.export_on_ray(ray, job, opened, workers, watcher)
        elif top_k is not None:
            count, versions = _export_top_matches(
                location, opened, model, top_k, cache_size, shard, time, metadata, watcher
            )
        elif predictions:
            columns = create_prediction_schema(model, opened.read_header().schema)
            run = Export(opened, model, cache_size, shard, watcher.progress, time)
            count = write_batches(location, columns, run.iter_predictions(), lambda: metadata | run.graph_versions())
            versions = run.graph_versions()
        else:
            run = Export(opened, model, cache_size, shard, watcher.progress, time)
            count = write_vectors(location, run.pages(), lambda: metadata | run.graph_versions())
            versions = run.graph_versions()
    return ExportResult(count, version, model.id, f"{shard_index}/{shard_count}", **versions, as_of=time)


def _export_top_matches(
    out: Location,
    store: GraphStore,
    model: Model,
    k: int,
    cache_size: int | None,
    shard: tuple[int, int],
    as_of: str,
    metadata: dict[str, Any],
    watcher: Watcher,
) -> tuple[int, dict[str, str]]:
    """Return the number of nodes, and the graph's first and last version."""
    from sageserve_search.top_lists import TOP_LIST_SCHEMA, compute_top_lists, create_top_list_batch

    if out.suffix.lower() != ".parquet":
        raise InvalidInputError("`top_k` needs a file that ends in .parquet.")
    engine = Engine(GraphCache(store, cache_size), model)
    first_head = engine.graph.position.head
    node_count = 0

    def get_graph_versions() -> dict[str, str]:
        return {"graph_version": first_head.version, "last_graph_version": engine.graph.position.head.version}

    def generate_batches() -> Iterator[pa.RecordBatch]:
        nonlocal node_count
        for page in compute_top_lists(engine, k, shard, watcher.progress, as_of):
            node_count += len(page)
            yield create_top_list_batch(page)

    with write_atomically(out) as temporary_path:
        write_parquet(temporary_path, TOP_LIST_SCHEMA, generate_batches(), lambda: metadata | get_graph_versions())
    return node_count, get_graph_versions()
