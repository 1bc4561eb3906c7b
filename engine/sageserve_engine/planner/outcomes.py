"""The reasons why an attempt to answer some nodes from the cache can fail."""

from collections.abc import Callable
from typing import NamedTuple

from sageserve_graph_store.store import Query


class NeedsRead(NamedTuple):
    """The graph tier lacks something."""

    query: Query


class NeedsStoredState(NamedTuple):
    """The request needs stored records or edges, which the graph tier cannot supply."""

    read: Callable[[], None]


class NeedsPages(NamedTuple):
    """Too much of some cached samples is hidden as of the request's time."""

    read: Callable[[], None]


class NeedsCatchUp(NamedTuple):
    """Another process has moved the graph tier, or died while it did."""


class TooLarge(NamedTuple):
    """The nodes must be answered in several parts."""

    parts: int


type Need = NeedsRead | NeedsStoredState | NeedsPages | NeedsCatchUp
