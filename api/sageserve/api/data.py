"""The graph to load, train on or score with: files, tables or arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from sageserve.errors import InvalidInputError
from sageserve_kernels.locations import LocationLike, ObjectUrl, is_url, parse_location
from sageserve_tables.databases.urls import is_sqlite_file
from sageserve_tables.downloads import Download
from sageserve_tables.format_detection import apply_config_options
from sageserve_tables.options import DataOptions, locate_data
from sageserve_tables.readers import in_memory


class Reading(TypedDict, total=False):
    """The data options of the commands."""

    directed: bool
    id_column: str
    label_column: str | Sequence[str]
    split_column: str
    feature_columns: str | Sequence[str]
    source_column: str
    target_column: str
    weight_column: str
    drop_dangling: bool
    fill_blanks: float
    typed: bool
    time_column: str
    ignore_columns: str | Sequence[str]
    half_life: str
    task: str
    recommend: str
    predict: str


@dataclass(frozen=True)
class Graph(DataOptions):
    """Create one with a `from_` method. It is read and validated when it is used, by the same rules as files."""

    @classmethod
    def from_tables(cls, nodes: Any, edges: Any = None, **options: Unpack[Reading]) -> Self:
        """pandas, Polars or Arrow tables. For kinds of node, give {"user": users} and {("user", "item"): purchases}."""
        files = in_memory.to_table_files(nodes, "nodes"), in_memory.to_table_files(edges, "edges")
        return cls(tables=files, **_as_fields(options))

    @classmethod
    def from_layout(cls, layout: Mapping[str, Any], **options: Unpack[Reading]) -> Self:
        """What a graph.toml would hold, as a dictionary in which each `file` may be a table in memory."""
        return cls(layout=layout, **_as_fields(options))

    @classmethod
    def from_arrays(
        cls,
        x: Any,
        edges: Any,
        *,
        y: Any = None,
        ids: Any = None,
        weights: Any = None,
        train_mask: Any = None,
        val_mask: Any = None,
        test_mask: Any = None,
        directed: bool | None = None,
        predict: str | None = None,
        recommend: str | None = None,
    ) -> Self:
        """`x` is a dense or SciPy matrix. `edges` are pairs of row numbers, or a SciPy matrix of [source, target]."""
        masks = {"train_mask": train_mask, "val_mask": val_mask, "test_mask": test_mask}
        arrays = {"x": x, "edge_index": edges, "edge_weight": weights, "y": y, **masks}
        return cls._from_named_arrays(arrays, ids, directed=directed, predict=predict, recommend=recommend)

    @classmethod
    def _from_named_arrays(cls, arrays: Mapping[str, Any], ids: Any, **fields: Any) -> Self:
        return cls(opener=lambda options: in_memory.read_arrays(arrays, options.predict == "number", ids), **fields)

    @classmethod
    def from_networkx(cls, graph: Any, **options: Unpack[Reading]) -> Self:
        """Attributes are read as columns are."""
        options.setdefault("directed", graph.is_directed())
        return cls.from_tables(*in_memory.convert_networkx(graph), **options)

    @classmethod
    def from_pyg(
        cls, data: Any, *, directed: bool | None = None, predict: str | None = None, recommend: str | None = None
    ) -> Self:
        """`Data` or `HeteroData`. A graph, or a type of edge, is directed unless every edge has its reverse."""
        if hasattr(data, "node_types"):
            tables = in_memory.convert_hetero_data(data, directed, predict == "number")
            return cls(tables=tables, typed=True, predict=predict, recommend=recommend)
        directed = bool(data.is_directed()) if directed is None else directed
        arrays = {name: getattr(data, name, None) for name in in_memory.PYG_FIELDS}
        return cls._from_named_arrays(arrays, None, directed=directed, predict=predict, recommend=recommend)

    @classmethod
    def from_files(
        cls,
        path: LocationLike | None = None,
        *,
        nodes: str | Path | Sequence[str | Path] = (),
        edges: str | Path | Sequence[str | Path] = (),
        features_file: str | Path | None = None,
        **options: Unpack[Reading],
    ) -> Self:
        """A folder or a graph file, or patterns for the tables."""
        return cls(
            **locate_data(path),
            nodes=_as_patterns(nodes),
            edges=_as_patterns(edges),
            features=Path(features_file) if features_file else None,
            **_as_fields(options),
        )


# A path stands for `Graph.from_files(path)`.
type GraphLike = DataOptions | LocationLike


def as_graph(data: GraphLike | None) -> DataOptions:
    if isinstance(data, DataOptions):
        if data.data and is_sqlite_file(data.data):
            raise InvalidInputError(f"{data.data} is a database. Run `sageserve init` on it, and give its graph.toml.")
        return apply_config_options(_download_urls(data))
    if not isinstance(data, str | Path | ObjectUrl | None):
        raise InvalidInputError(f"The graph is a {type(data).__name__}. Give a path, or use a `Graph.from_` method.")
    return as_graph(Graph.from_files(data))


def _download_urls(options: DataOptions) -> DataOptions:
    """Return options that name local copies of `url` and of the patterns that are URLs."""
    downloads = list(options.downloads)

    def download_pattern(pattern: str) -> list[str]:
        kind, text = ("", pattern) if is_url(pattern) else pattern.partition("=")[::2]
        if not (is_url(text) and isinstance(url := parse_location(text), ObjectUrl)):
            return [pattern]
        downloads.append(Download(url))
        return [f"{kind}={path}" if kind else str(path) for path in downloads[-1].paths]

    data = options.data
    if url := options.url:
        is_config = url.suffix == ".toml"  # whose tables are beside it
        downloads.append(Download(url.parent if is_config else url))
        data, *others = downloads[-1].paths
        if others:
            raise InvalidInputError(f"{url} matches several objects. Give their prefix, or use `nodes` and `edges`.")
        data = data / url.name if is_config else data
    nodes, edges = (tuple(chain(*map(download_pattern, patterns))) for patterns in (options.nodes, options.edges))
    return replace(options, data=data, url=None, nodes=nodes, edges=edges, downloads=tuple(downloads))


def _as_patterns(value: str | Path | Sequence[str | Path]) -> tuple[str, ...]:
    return (str(value),) if isinstance(value, str | Path) else tuple(map(str, value))


def _as_fields(options: Reading) -> dict[str, Any]:
    """Join each list of column names with commas, as on the command line."""
    is_list = {name: isinstance(value, Iterable) and not isinstance(value, str) for name, value in options.items()}
    fields: dict[str, Any] = dict(options)
    return {name: ",".join(map(str, value)) if is_list[name] else value for name, value in fields.items()}
