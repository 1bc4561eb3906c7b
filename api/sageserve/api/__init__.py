"""sageserve for programs and notebooks. The commands are built on it.

Each name is imported when it is first used, so that a command loads only what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sageserve.api.data import Graph as Graph
    from sageserve.api.exporting import export as export
    from sageserve.api.graphs import check as check
    from sageserve.api.graphs import drop_graph as drop_graph
    from sageserve.api.graphs import list_graphs as list_graphs
    from sageserve.api.importing import import_model as import_model
    from sageserve.api.importing import import_torch as import_torch
    from sageserve.api.loading import dump as dump
    from sageserve.api.loading import init as init
    from sageserve.api.loading import load as load
    from sageserve.api.local import LocalClient as LocalClient
    from sageserve.api.local import StoreClient as StoreClient
    from sageserve.api.training import evaluate as evaluate
    from sageserve.api.training import train as train
    from sageserve.api.watching import QUIET as QUIET
    from sageserve_client import Client as Client
    from sageserve_client import Link as Link
    from sageserve_client import Nodes as Nodes
    from sageserve_graph_store.opening import StoreSettings as StoreSettings

_NAMES_BY_MODULE = {
    "sageserve.api.data": ["Graph"],
    "sageserve.api.exporting": ["export"],
    "sageserve.api.graphs": ["check", "drop_graph", "list_graphs"],
    "sageserve.api.importing": ["import_model", "import_torch"],
    "sageserve.api.loading": ["dump", "init", "load"],
    "sageserve.api.local": ["LocalClient", "StoreClient"],
    "sageserve.api.training": ["evaluate", "train"],
    "sageserve.api.watching": ["QUIET"],
    "sageserve_client": ["Client", "Link", "Nodes"],
    "sageserve_graph_store.opening": ["StoreSettings"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)
