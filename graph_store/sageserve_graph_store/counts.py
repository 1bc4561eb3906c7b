"""What an update did."""

from typing import NamedTuple


class Counts(NamedTuple):
    """Something is changed if it was there and was given values, a weight or a later time."""

    nodes_added: int = 0
    nodes_changed: int = 0
    nodes_removed: int = 0
    edges_added: int = 0
    edges_changed: int = 0
    edges_removed: int = 0  # by name, so not those that went with a removed node
    # Upserts and removals that were ignored, in whole or in part, because the stored data is newer.
    nodes_late: int = 0
    edges_late: int = 0
