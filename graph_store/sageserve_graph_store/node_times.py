"""Reading the times of stored nodes."""

from itertools import compress

import numpy as np

from sageserve_graph_store.records import decode_time
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.store import GraphReader, Query
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Ints


def read_node_times(store: GraphReader, schema: Schema, ids: list[bytes]) -> Ints:
    """Return each node's time in microseconds, or NO_TIME if its kind has none or it is not stored."""
    times = np.full(len(ids), NO_TIME)
    if timed := [index for index, node in enumerate(ids) if schema.kinds[schema.get_kind(node)].timed]:
        stored = store.read(Query(features=[ids[index] for index in timed])).features
        times[timed] = [decode_time(record) if record else NO_TIME for record in stored]
    return times


def select_earlier_nodes(store: GraphReader, schema: Schema, ids: list[bytes], time: int) -> list[bytes]:
    """Return the ids that have no time, or one before `time`. If `time` is NO_TIME, return all."""
    return ids if time == NO_TIME else list(compress(ids, read_node_times(store, schema, ids) < time))
