"""The versions of the graph that this process has read from the log, as a linked list."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from sageserve_graph_store.change_log import Change, Head


@dataclass(eq=False)
class Position:
    """Linked-list node. A reference keeps all later log entries alive."""

    head: Head
    change: Change | None = None  # the entry that made this version; None after a gap in the log
    next: Position | None = None
    seen_at: float = field(default_factory=time.monotonic)

    def iter_successors(self) -> Iterator[Position]:
        position = self.next
        while position:
            yield position
            position = position.next

    def list_entries(self, first: Head, last: Head) -> list[tuple[Head, Change]] | None:
        """Return the entries after `first` up to `last`, or None unless the list from here joins them with no gap."""
        entries: list[tuple[Head, Change]] | None = None
        for position in [self, *self.iter_successors()]:
            if position.head == first:
                entries = []
            elif entries is not None and position.change:
                entries.append((position.head, position.change))
            else:
                entries = None
            if position.head == last and entries is not None:
                return entries
        return None
