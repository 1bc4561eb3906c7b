"""Deleting log entries as they age, and erasing every trace of removed nodes on request."""

import time
from itertools import takewhile

from sageserve.errors import PreconditionError, SageServeError, StoreFullError
from sageserve_graph_store.store import GraphStore

# Servers read the log ten times a second, and one that finds an entry gone must drop its cache.
_SECONDS_FOR_SERVERS_TO_FOLLOW = 1
_HOUR = 3600
_MAX_RETENTION_SECONDS = 23 * _HOUR
_MIN_RETENTION_SECONDS = 12 * _HOUR  # so that a busy log is trimmed twice a day, and not at every check


def erase_history(store: GraphStore) -> None:
    """Leaves in the store no byte of anything that has been removed from the graph by now."""
    try:
        head = store.ensure_applied()
        time.sleep(_SECONDS_FOR_SERVERS_TO_FOLLOW)
        with store.require_durability():
            store.delete_log(head)
            store.erase_deleted_data()
    except SageServeError as error:
        # StoreFullError would tell the caller that nothing was written.
        error_type = PreconditionError if isinstance(error, StoreFullError) else type(error)
        raise error_type(
            f"The update was applied, but what it removed is not erased yet. Send it again with `erase`. {error}"
        ) from error


def trim_log(store: GraphStore) -> None:
    """Called at least once an hour, this leaves no entry that is a day old."""
    now = time.time()
    _, entries = store.log_after(0)
    if not entries or entries[0].head.made_at > now - _MAX_RETENTION_SECONDS:
        return
    last = entries[0].head
    while old := list(takewhile(lambda entry: entry.head.made_at < now - _MIN_RETENTION_SECONDS, entries)):
        last = old[-1].head
        _, entries = store.log_after(last.sequence)
    store.ensure_applied()  # the newest entry may be among them
    store.delete_log(last)
