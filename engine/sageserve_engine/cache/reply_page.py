"""A reply from the store, decoded for the graph tier before its lock is acquired."""

from itertools import chain

import numpy as np

from sageserve_engine.cache.graph_tier import GraphTier, ReadSamples
from sageserve_engine.cache.samples import EdgeValues
from sageserve_graph_store.codecs.base import StorageCodec
from sageserve_graph_store.store import Query, Reply
from sageserve_kernels.arrays import compute_offsets, get_lengths
from sageserve_kernels.ids import Ids


class Page:
    def __init__(self, query: Query, reply: Reply, codec: StorageCodec, values: EdgeValues) -> None:
        self._values = values
        self._depth = query.depth
        # The ids that were requested come first, and then the samples' members.
        self._asked_count = len(query.features) + len(query.exists)
        names = Ids.from_list([*query.features, *query.exists, *chain.from_iterable(reply.samples)])
        self._ids = codec.decode_names(names)[0]
        self._hashes = self._ids.compute_hashes()
        self._exists = np.ones(len(self._hashes), np.bool_)
        self._exists[: self._asked_count] = [*map(bool, reply.features), *reply.exists]
        self._featured = np.flatnonzero(self._exists[: len(query.features)])
        self._rows = Ids.from_list(list(filter(None, reply.features)))
        self._owners, self._adjacency_indices = codec.decode_names(Ids.from_list(list(query.samples)))
        self._owner_hashes = self._owners.compute_hashes()
        self._offsets = compute_offsets(get_lengths(reply.samples))
        self._scores = np.array(reply.scores, np.int64)

    def install(self, tier: GraphTier) -> None:
        owner_ids, relations = self._owners, self._adjacency_indices
        tier.find(owner_ids, self._owner_hashes)  # pins them, before anything is evicted
        slots = tier.add(self._ids, self._hashes, self._exists)
        if tier.stores_records:
            tier.put_records(slots[self._featured], self._rows)
        elif len(self._featured):
            features = np.frombuffer(self._rows.text, np.float32).reshape(len(self._featured), -1)
            tier.put_features(slots[self._featured], features)
        if len(self._owner_hashes):
            # A sample does not prove that its owner still exists, so owners are looked up and never inserted.
            owners = tier.find(owner_ids, self._owner_hashes)
            members = slots[self._asked_count :]
            values = self._values if tier.stores_times else EdgeValues(weights=self._values.weights)
            tier.put_samples(ReadSamples(relations, owners, self._offsets, members, self._scores, self._depth, *values))
