"""Splitting a relation's links into training, validation and test links."""

from typing import NamedTuple

import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Ints
from sageserve_kernels.ids import assign_buckets
from sageserve_tables.dataset import TEST, TRAIN, VAL, split_by_hash, split_by_time
from sageserve_training.samplers.history import END_OF_TIME, History

# One in this many is a query, of: a held-out user's links, a training user's links, and the items.
_NEW_USER_QUERY_PERIOD = 5
_KNOWN_USER_QUERY_PERIOD = 40
_NEW_ITEM_PERIOD = 100


class LinkSplit(NamedTuple):
    """Parallel arrays, with one element for the first occurrence of each of the relation's pairs."""

    edges: Ints  # indices into the data set's edges
    sources: Ints
    targets: Ints
    times: Ints
    splits: np.ndarray  # only TRAIN links are visible in training
    is_query: Flags  # the held-out links to predict; the other ones are a new user's context
    start_times: tuple[int, ...] = (NO_TIME,) * 3  # by split

    @property
    def is_timed(self) -> bool:
        return bool(self.times[0] != NO_TIME)

    def merge_into_training(self) -> LinkSplit:
        start_times = (self.start_times[TRAIN], END_OF_TIME, END_OF_TIME) if self.is_timed else self.start_times
        splits, is_query = np.full_like(self.splits, TRAIN), np.zeros_like(self.is_query)
        return self._replace(splits=splits, is_query=is_query, start_times=start_times)

    def find_start_time(self, split: int) -> int:
        """Return the time at which the links of `split` are predicted, or NO_TIME."""
        return self.start_times[split]

    def mask_queries(self, split: int) -> Flags:
        return np.asarray(self.is_query & (self.splits == split))

    def mask_hidden_edges(self, split: int, edge_count: int) -> Flags:
        """Return a mask of the data set's edges that are invisible while `split` is trained on or scored."""
        hidden = np.zeros(edge_count, np.bool_)
        if not self.is_timed:  # otherwise their times hide them
            hidden[self.edges[(self.splits > split) | self.mask_queries(split)]] = True
        return hidden


def split_links(history: History, relation: int, is_recommended: bool = False) -> LinkSplit:
    """With times, hold out the last links. Without, hold out some users, some items, and a few of the other links.

    A recommender also predicts repeats, so its periods are shares of all occurrences, and not of the first ones.
    """
    data = history.data
    edges = np.flatnonzero(data.edges.relations == relation)
    if not len(edges):
        raise InvalidInputError(f"The relation {quote(data.schema.relations[relation].name)} has no edges to train on.")
    occurrences = edges = edges[np.argsort(history.since[edges], kind="stable")]
    pairs = data.edges.sources[edges].astype(np.int64) * len(data.ids) + data.edges.targets[edges]
    edges = np.sort(edges[np.unique(pairs, return_index=True)[1]])
    sources, targets = data.edges.sources[edges].astype(np.int64), data.edges.targets[edges].astype(np.int64)
    if data.schema.relations[relation].timed and np.ptp(times := history.since[edges]):
        all_times = history.since[occurrences] if is_recommended else times
        all_splits = split_by_time(all_times)
        starts = tuple(int(all_times[all_splits >= split].min(initial=END_OF_TIME)) for split in (TRAIN, VAL, TEST))
        splits = np.searchsorted(starts[1:], times, "right").astype(np.int8)
        return LinkSplit(edges, sources, targets, times, splits, splits != TRAIN, starts)

    pair_hashes = data.hashes[sources] * np.uint64(0x9E3779B97F4A7C15) + data.hashes[targets]
    buckets = assign_buckets(pair_hashes, _NEW_USER_QUERY_PERIOD * _KNOWN_USER_QUERY_PERIOD)
    splits = split_by_hash(data.hashes[sources])
    is_new_user_query = (splits != TRAIN) & (buckets % np.uint64(_NEW_USER_QUERY_PERIOD) == 0)
    # A new item can be ranked only if it has columns.
    has_columns = bool(data.schema.kinds[data.kinds[targets[0]]].columns)
    is_new_item = has_columns & (assign_buckets(data.hashes[targets] << np.uint64(16), _NEW_ITEM_PERIOD) == 0)
    is_known_user_query = (splits == TRAIN) & (is_new_item | (buckets < _NEW_USER_QUERY_PERIOD))
    splits[is_known_user_query] = TEST
    times = np.full(len(edges), NO_TIME)
    return LinkSplit(edges, sources, targets, times, splits, is_new_user_query | is_known_user_query)
