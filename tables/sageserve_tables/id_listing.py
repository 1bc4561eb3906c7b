"""A stored graph's ids, sorted on disk, so that listing them takes a bounded amount of memory."""

from collections.abc import Iterable, Iterator
from itertools import batched, groupby

import pyarrow as pa

from sageserve_tables.staging_database import StagingDatabase

_IDS_PER_BATCH = 2**16


class IdListing:
    def __init__(self, database: StagingDatabase, ids: Iterable[bytes]) -> None:
        """`ids` may repeat one, as a scan of a changing store does."""
        self._database = database
        database.execute("CREATE TABLE stored_ids (id BLOB)")
        for batch in batched(ids, _IDS_PER_BATCH, strict=False):
            database.insert("stored_ids", pa.array(batch, pa.binary()))

    def iter_ids(self, prefix: bytes = b"") -> Iterator[bytes]:
        """Yield each id that starts with `prefix` once, in ascending order."""
        batches = self._database.query("SELECT id FROM stored_ids ORDER BY id", _IDS_PER_BATCH)
        ids = (node_id for batch in batches for node_id in batch[0].to_pylist() if node_id.startswith(prefix))
        return (node_id for node_id, _ in groupby(ids))
