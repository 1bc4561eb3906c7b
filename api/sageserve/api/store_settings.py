"""Converting a store's URL or path to its settings."""

from dataclasses import replace
from pathlib import Path

from sageserve_graph_store.opening import StoreSettings

# A file or a URL, or all of a store's settings.
type StoreLike = str | Path | StoreSettings


def as_store(store: StoreLike, graph: str | None = None) -> StoreSettings:
    settings = store if isinstance(store, StoreSettings) else StoreSettings(str(store))
    return replace(settings, graph=graph) if graph else settings
