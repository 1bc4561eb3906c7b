"""Moving graphs between files and a store: init, load and dump."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from sageserve.api.data import GraphLike, as_graph
from sageserve.api.defaults import DEFAULT_MODELS, DEFAULT_STORE
from sageserve.api.rollout import require_servable
from sageserve.api.store_settings import StoreLike, as_store
from sageserve.api.watching import VISIBLE, Watcher
from sageserve.errors import InvalidInputError
from sageserve.html_tables import render_preview
from sageserve_kernels.atomic_files import write_atomically
from sageserve_kernels.locations import LocationLike, parse_location
from sageserve_model_store.versions import ModelStore
from sageserve_tables.config import CONFIG_FILE
from sageserve_tables.config_writer import format_config, locate_files
from sageserve_tables.databases.catalog import format_database_config
from sageserve_tables.databases.urls import DATABASE_VARIABLE, is_sqlite_file, parse_database_url, select_database
from sageserve_tables.dump import DumpResult, write_dump
from sageserve_tables.inference.listing import list_tables
from sageserve_tables.load import Mode
from sageserve_tables.load import load as load_files
from sageserve_tables.options import DataOptions
from sageserve_tables.replacement_guard import ReplaceOptions
from sageserve_tables.schema_inference import infer_config
from sageserve_tables.summary import Summary


@dataclass(frozen=True)
class LoadResult:
    location: str
    summary: Summary | None  # None if `once` left the graph unchanged

    def _repr_html_(self) -> str:
        fields = {name: [value] for name, value in asdict(self.summary).items() if value} if self.summary else {}
        return render_preview({"store": [self.location], **fields})


def load(
    data: GraphLike,
    store: StoreLike = DEFAULT_STORE,
    *,
    graph: str | None = None,
    replace: bool = False,
    once: bool = False,
    discard_updates: bool = False,
    new_graph: bool = False,
    models: LocationLike = DEFAULT_MODELS,
    watcher: Watcher = VISIBLE,
) -> LoadResult:
    """Validate all of `data`, and then add its nodes and edges to the store.

    With `replace`, it fails if the graph is updated meanwhile, unless `discard_updates` is set. It also keeps the
    stored column types, and refuses a graph that a server on `models` could not serve, unless `new_graph` is set.
    """
    if (discard_updates or new_graph) and not replace:
        raise InvalidInputError("`discard_updates` and `new_graph` apply only with `replace`.")
    if replace and once:
        raise InvalidInputError("`replace` and `once` contradict each other. Give one.")
    replace_options = ReplaceOptions(discard_updates, new_graph, partial(require_servable, ModelStore(models)))
    mode: Mode = "merge"
    if replace or once:
        mode = "replace" if replace else "once"
    with as_store(store, graph).opened() as opened:
        return LoadResult(opened.location, load_files(opened, as_graph(data), mode, watcher.progress, replace_options))


def init(
    folder: str | Path | None = None,
    *,
    overwrite: bool = False,
    tables: str | Sequence[str] = (),
    output_directory: str | Path | None = None,
    ignore_columns: str | None = None,
) -> Path:
    """Infer a graph.toml, write it, and return its path.

    `folder` is a directory of tables, an SQLite file or a PostgreSQL URL. The default is SAGESERVE_DATABASE.
    For a database, `tables` are names or patterns that select tables. `output_directory` defaults to that of an
    SQLite file, and otherwise to the working directory. `ignore_columns` has names or patterns, with commas.
    """
    options = DataOptions(ignore_columns=ignore_columns)
    if folder and os.path.isdir(folder):
        if tables or output_directory:
            raise InvalidInputError("`tables` and `output_directory` apply only to a database.")
        return _write_config(Path(folder), overwrite, partial(_format_directory_config, Path(folder), options))
    if folder and not re.search("[:@=]", str(folder)) and not is_sqlite_file(Path(folder)):
        raise InvalidInputError(f"{folder} is not a directory of tables, or an SQLite file.")
    url = parse_database_url(str(folder), Path(), "The source") if folder else select_database(None, Path())
    if not url:
        raise InvalidInputError(f"Give a directory of tables or a database, or set {DATABASE_VARIABLE}.")
    is_file = bool(folder) and url.system == "sqlite"
    directory = Path(output_directory or (Path(url.public).parent if is_file else ""))
    setting = os.path.relpath(os.path.realpath(url.public), directory.resolve()) if is_file else url.public
    patterns = [pattern.strip() for pattern in (tables.split(",") if isinstance(tables, str) else tables) if pattern]
    return _write_config(
        directory, overwrite, partial(format_database_config, url, patterns, setting if folder else None, options)
    )


def _format_directory_config(directory: Path, options: DataOptions) -> str:
    tables, skipped = list_tables(directory)
    if not tables:
        raise InvalidInputError(" ".join([f"{directory} is not a directory of tables.", *skipped[:8]]))
    return format_config(infer_config(tables, options), locate_files(directory), comments=skipped)


def _write_config(directory: Path, overwrite: bool, format_text: Callable[[], str]) -> Path:
    if (path := directory / CONFIG_FILE).exists() and not overwrite:
        raise InvalidInputError(f"{path} exists. Edit it, or set `overwrite`.")
    text = format_text()
    directory.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    return path


def dump(
    folder: LocationLike, store: StoreLike = DEFAULT_STORE, *, graph: str | None = None, watcher: Watcher = VISIBLE
) -> DumpResult:
    """Write one version of the graph to the new directory `folder`. The graph can change meanwhile."""
    with as_store(store, graph).opened() as opened:
        node_count = opened.ensure_applied().node_count
        with watcher.progress("Dumping edges of nodes", node_count) as advance:
            return write_dump(opened, parse_location(folder), advance)
