"""The examples of a stored graph, with their ids, labels and splits, and without the graph itself."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sageserve.errors import InvalidInputError
from sageserve_graph_store import records
from sageserve_graph_store.store import GraphStore, Query
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Hashes, Ints, compute_offsets
from sageserve_kernels.ids import Ids, assign_buckets
from sageserve_tables.dataset import TRAIN, Examples, split_by_hash
from sageserve_tables.label_tables import LabelRows
from sageserve_tables.readers.chunks import LabelChunk

_IDS_PER_READ = 4096
_MAX_UNLABELLED_EXAMPLES = 2_000_000


class SplitIndex(NamedTuple):
    """The split of every node of the graph, by the hash of its id."""

    hashes: Hashes  # sorted, of the nodes that are not in the train split
    splits: np.ndarray
    by_hash: bool = False  # the default split, instead of the arrays

    @classmethod
    def from_assignments(cls, hashes: Hashes, splits: np.ndarray) -> SplitIndex:
        held_out = np.flatnonzero(splits != TRAIN)
        unique_hashes, indices = np.unique(hashes[held_out], return_index=True)
        return cls(unique_hashes, splits[held_out[indices]])

    def get_splits(self, hashes: Hashes) -> np.ndarray:
        if self.by_hash:
            return split_by_hash(hashes)
        if not len(self.hashes):
            return np.full(len(hashes), TRAIN, np.int8)
        indices = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[indices] == hashes, self.splits[indices], np.int8(TRAIN))


_SPLIT_BY_HASH = SplitIndex(np.empty(0, np.uint64), np.empty(0, np.int8), by_hash=True)


class ExampleIndex(NamedTuple):
    ids: Ids
    examples: Examples  # whose nodes are indices into `ids`
    splits: SplitIndex

    @property
    def has_targets(self) -> bool:
        return self.examples.labels is not None or self.examples.numbers is not None

    @property
    def size_in_bytes(self) -> int:
        nodes, times, split, labels, numbers, _ = self.examples
        arrays = self.ids.starts, nodes, times, split, numbers, *(labels[1:] if labels else ()), *self.splits[:2]
        return len(self.ids.text) + sum(array.nbytes for array in arrays if array is not None)


def index_examples(store: GraphStore, label_table: Iterable[LabelChunk] | None, with_labels: bool) -> ExampleIndex:
    """If there are no labels, the examples are a uniform sample of a dense graph's nodes."""
    schema = store.read_header().schema
    splits = _SPLIT_BY_HASH
    if label_table is not None:
        ids, rows = _collect_rows(store, label_table, schema.timed)
        hashes = ids.compute_hashes()
        examples = rows.create_examples(hashes) if with_labels else None
        if rows.has_split or not schema.is_dense:
            nodes, node_splits = rows.list_node_splits(examples)
            splits = SplitIndex.from_assignments(hashes[nodes], node_splits)
        if examples:
            return ExampleIndex(ids, examples, splits)
    if not schema.is_dense:
        raise InvalidInputError("No row of the table of labels has a label.")
    ids = _sample_nodes(store)
    count = len(ids.starts)
    split = splits.get_splits(ids.compute_hashes())
    return ExampleIndex(ids, Examples(np.arange(count), np.full(count, NO_TIME), split, None, None), splits)


def _collect_rows(store: GraphStore, label_table: Iterable[LabelChunk], is_timed: bool) -> tuple[Ids, LabelRows]:
    """Return each row's id, and the rows, whose nodes are their own indices."""
    id_pages = list[pa.Array]()

    def find_nodes(ids: list[bytes]) -> tuple[Ints, Ints]:
        indices = np.arange(len(ids)) + sum(map(len, id_pages))
        id_pages.append(pa.array(ids, pa.binary()))
        pages = [ids[start : start + _IDS_PER_READ] for start in range(0, len(ids), _IDS_PER_READ)]
        if not is_timed:
            exists = [is_stored for page in pages for is_stored in store.read(Query(exists=page)).exists]
            return np.where(exists, indices, -1), np.full(len(ids), NO_TIME)
        stored = [record for page in pages for record in store.read(Query(features=page)).features]
        times = np.array([records.decode_time(record) if record else NO_TIME for record in stored], np.int64)
        return np.where(list(map(bool, stored)), indices, -1), times

    rows = LabelRows.collect(label_table, find_nodes)
    return _pack_ids(id_pages), rows


def _sample_nodes(store: GraphStore) -> Ids:
    # The stride is coprime with the split's ten buckets, so that each split keeps its share.
    stride = -(-store.ensure_applied().node_count // _MAX_UNLABELLED_EXAMPLES) | 1
    stride += 2 * (stride % 5 == 0)
    pages = [
        pa.array(page, pa.binary()).filter(assign_buckets(Ids.from_list(page).compute_hashes(), stride) == 0)
        for page in store.scan()
    ]
    return _pack_ids([pa.concat_arrays(pages).unique().sort()])


def _pack_ids(pages: list[pa.Array]) -> Ids:
    """Copy the ids into one buffer. As Python objects they would take five times the memory."""
    spans = [Ids.from_list(page.to_pylist()) for page in pages]
    offsets = compute_offsets(np.concatenate([each.ends - each.starts for each in spans]))
    return Ids(b"".join(each.text for each in spans), offsets[:-1], offsets[1:])
