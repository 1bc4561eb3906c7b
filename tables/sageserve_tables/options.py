"""The options that select the data, and say how it is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sageserve_kernels.locations import LocationLike, ObjectUrl, parse_location
from sageserve_tables.downloads import Download
from sageserve_tables.readers.chunks import DenseData


@dataclass(frozen=True)
class DataOptions:
    data: Path | None = None
    nodes: tuple[str, ...] = ()  # globs, each with an optional prefix KIND=
    edges: tuple[str, ...] = ()  # globs, each with an optional prefix KIND:KIND=
    features: Path | None = None
    directed: bool | None = None
    id_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    source_column: str | None = None
    target_column: str | None = None
    weight_column: str | None = None
    feature_columns: str | None = None
    drop_dangling: bool = False
    fill_blanks: float | None = None
    typed: bool | None = None  # None detects the format from the cells
    time_column: str | None = None
    ignore_columns: str | None = None
    may_lack_ignored: bool = False  # if False, an ignored column that no table has is an error
    half_life: str | None = None
    keep: str | None = None  # read only by training
    task: str | None = None
    recommend: str | None = None
    predict: str | None = None
    # In-memory data instead of files: node and edge tables, the content of a graph.toml, or arrays.
    tables: tuple[list[Any], list[Any]] | None = field(default=None, repr=False)
    layout: Mapping[str, Any] | None = field(default=None, repr=False)
    opener: Callable[[DataOptions], DenseData] | None = field(default=None, repr=False)
    # In object storage instead of `data`. Before it is read it is downloaded, and `downloads` keeps the copies alive.
    url: ObjectUrl | None = None
    downloads: tuple[Download, ...] = field(default=(), repr=False)


def locate_data(data: LocationLike | None) -> dict[str, Any]:
    """Return the field of `DataOptions` for a path or a URL."""
    location = parse_location(data) if data else None
    return {"url" if isinstance(location, ObjectUrl) else "data": location}
