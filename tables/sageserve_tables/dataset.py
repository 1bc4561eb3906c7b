"""A graph in memory, with its history and its examples, for training and evaluation."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_graph_store.adjacency import Adjacency, build_adjacency
from sageserve_graph_store.backends.memory import MemoryStore
from sageserve_graph_store.backends.memory_graph import GraphArrays
from sageserve_graph_store.bulk_edits import create_bulk_batches
from sageserve_graph_store.bulk_load import NO_ENDS, BulkLoadBatch
from sageserve_graph_store.clock import NO_CLOCK, observe_unordered_times
from sageserve_graph_store.edits import Edits, Link
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.records import HEAD, decode_headers
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import END_OF_TIME as END_OF_TIME
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Floats, Hashes, Ints
from sageserve_kernels.ids import Ids, assign_buckets
from sageserve_tables.row_versions import BLANK_ROW, EarlierRows, RowIndex, find_rows

TRAIN, VAL, TEST, UNUSED = range(4)
MIN_REPEAT_SHARE = 0.01  # of a relation's occurrences, above which it counts as having repeats


def split_by_hash(hashes: Hashes) -> np.ndarray:
    """Split 80/10/10 by id hash, so that a node's split never changes."""
    return np.array([TRAIN] * 8 + [VAL, TEST], np.int8)[assign_buckets(hashes, 10)]


def split_by_time(times: Ints) -> np.ndarray:
    """Split 80/10/10 in order of time. Rows with equal times are in the same split."""
    instants = np.unique(times)
    starts = np.searchsorted(instants, np.sort(times)[[len(times) * 8 // 10, len(times) * 9 // 10]])
    test_start = max(2, min(max(starts[1], starts[0] + 1), len(instants) - 1))
    val_start = max(1, min(starts[0], test_start - 1))
    return np.array([TRAIN, VAL, TEST], np.int8)[
        np.searchsorted([val_start, test_start], np.searchsorted(instants, times), "right")
    ]


def has_times(times: Ints) -> bool:
    return bool(len(times) and (times != NO_TIME).all())


def broadcast_constant(value: object, dtype: type, length: int) -> np.ndarray:
    """Return a read-only array of `length` equal elements, which uses the memory of one."""
    return np.broadcast_to(np.array(value, dtype), length)


def _is_broadcast(column: np.ndarray) -> bool:
    return column.strides == (0,) and not column.flags.writeable


class Labels(NamedTuple):
    names: tuple[str, ...]
    known: Flags  # which rows are labelled
    values: np.ndarray  # for each row an index into `names`, or a row of flags if multi-label

    @property
    def multi_label(self) -> bool:
        return self.values.ndim == 2

    def take(self, rows: Ints) -> Labels:
        return Labels(self.names, self.known[rows], self.values[rows])

    def scatter(self, rows: Ints, row_count: int) -> Labels:
        """Return `row_count` rows, with these labels at `rows` and no label elsewhere."""
        known = np.zeros(row_count, np.bool_)
        values = np.zeros((row_count, *self.values.shape[1:]), self.values.dtype)
        known[rows], values[rows] = self.known, self.values
        return Labels(self.names, known, values)


def restrict_to_training_labels(labels: Labels, training: Flags) -> Labels:
    """Drop the labels that no `training` row has, so that held-out rows cannot affect the model's shape."""
    names, known, values = labels
    training_values = values[known & training]
    if labels.multi_label:
        selected = np.flatnonzero(training_values.any(axis=0))
        return Labels(tuple(names[index] for index in selected), known, values[:, selected])
    selected = np.unique(training_values)
    if len(selected) < 2:
        raise InvalidInputError("Every labelled training node has the same label; a classifier needs at least two.")
    return Labels(
        tuple(names[index] for index in selected), known & np.isin(values, selected), np.searchsorted(selected, values)
    )


class Examples(NamedTuple):
    """The rows that have a label or a number. A node can occur at several times."""

    nodes: Ints
    times: Ints  # an example with NO_TIME sees the whole graph
    split: np.ndarray
    labels: Labels | None
    numbers: np.ndarray | None  # regression targets, instead of `labels`
    has_default_split: bool = False  # as against one from a split column, or from a window task

    def take(self, rows: Ints) -> Examples:
        labels = self.labels and self.labels.take(rows)
        numbers = None if self.numbers is None else self.numbers[rows]
        return Examples(self.nodes[rows], self.times[rows], self.split[rows], labels, numbers, self.has_default_split)


@dataclass(frozen=True, eq=False)
class Edges:
    """One row for each time at which a pair is linked. A constant column can be a read-only broadcast view."""

    relations: Ints
    endpoints: np.ndarray  # (edges, 2): source and target. int32 in a dense data set, and otherwise int64
    weights: Floats  # in a relation that accumulates, the pair's total up to this occurrence
    times: Ints  # NO_TIME in an untimed relation
    from_keys: Flags  # whether the edge comes from a key column

    @classmethod
    def from_pairs(cls, endpoints: np.ndarray, weights: Floats | None = None) -> Edges:
        """Return untimed edges of relation 0. `endpoints` has no duplicates and no self-loops."""
        count = len(endpoints)
        return cls(
            broadcast_constant(0, np.int64, count),
            np.ascontiguousarray(endpoints, np.int32),
            broadcast_constant(1, np.float32, count) if weights is None else weights,
            broadcast_constant(NO_TIME, np.int64, count),
            broadcast_constant(False, np.bool_, count),
        )

    @classmethod
    def from_stored(cls, schema: Schema, relations: Ints, endpoints: Ints, weights: Floats, times: Ints) -> Edges:
        """A store does not record where an edge came from, so all edges of a key relation count as from keys."""
        has_key_column = np.array([bool(relation.key_column) for relation in schema.relations], np.bool_)
        return cls(relations, endpoints, weights, times, has_key_column[relations])

    def __len__(self) -> int:
        return len(self.endpoints)

    @property
    def sources(self) -> np.ndarray:
        return self.endpoints[:, 0]

    @property
    def targets(self) -> np.ndarray:
        return self.endpoints[:, 1]

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.relations, self.sources, self.targets, self.weights, self.times, self.from_keys

    @property
    def explicit_weights(self) -> Floats | None:
        """`weights`, or None if they were left at the default of 1."""
        return None if _is_broadcast(self.weights) else self.weights

    def filter(self, mask: Flags) -> Edges:
        endpoints = self.endpoints[mask]

        def select(column: np.ndarray) -> np.ndarray:
            return column[: len(endpoints)] if _is_broadcast(column) else np.asarray(column[mask])

        return Edges(
            select(self.relations), endpoints, select(self.weights), select(self.times), select(self.from_keys)
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """Node values are in `features` if `schema.is_dense`, and otherwise in `records`. The other one is empty.

    `times` and `records` are of each node's latest row. `edges` has the keys of every row, each at its row's time.
    """

    schema: Schema
    ids: list[bytes]
    hashes: Hashes
    kinds: Ints
    times: Ints
    split: np.ndarray  # of the nodes; an untimed example has its node's split
    edges: Edges
    features: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32))  # (nodes, width)
    records: Ids = field(default_factory=lambda: Ids.from_list([]))
    examples: Examples | None = None
    recommend: str = ""  # the relation whose targets are ranked
    centers: Flags | None = None  # only in a subgraph: the nodes whose neighbourhoods are complete
    keep: int = 0  # in microseconds: if not 0, a model that is trained on this reads no older history
    earlier_rows: EarlierRows | None = None
    labels_own_rows: bool = False  # whether each label is of a row, at that row's time, and so sees it
    horizon: int = 0  # in microseconds: if not 0, each label is computed from a window of this length after its time
    stored_clock: int = NO_TIME  # only if it was read from a store: that graph's clock

    @classmethod
    def create_dense(
        cls,
        ids: list[bytes],
        features: Floats,
        edges: Edges,
        *,
        directed: bool = False,
        feature_names: tuple[str, ...] = (),
        split: np.ndarray | None = None,
        labels: Labels | None = None,
    ) -> Dataset:
        """`labels` has a row for each node. The default `split` is by id hash."""
        data = cls.from_features(Schema.create_dense(features.shape[1], feature_names, directed), ids, features, edges)
        split = data.split if split is None else split
        examples = None
        if labels and len(nodes := np.flatnonzero(labels.known)):
            examples = Examples(nodes, data.times[nodes], split[nodes], labels.take(nodes), None)
        return replace(data, split=split, examples=examples)

    @classmethod
    def from_features(cls, schema: Schema, ids: list[bytes], features: Floats, edges: Edges) -> Dataset:
        """`schema` is dense. The nodes are split by id hash."""
        hashes = Ids.from_list(ids).compute_hashes()
        kinds, times = (broadcast_constant(value, np.int64, len(ids)) for value in (0, NO_TIME))
        return cls(schema, ids, hashes, kinds, times, split_by_hash(hashes), edges, features)

    @classmethod
    def from_records(cls, schema: Schema, ids: list[bytes], records: list[bytes], edges: Edges) -> Dataset:
        """Every node is in the train split."""
        times, kinds = decode_headers(records)
        hashes = Ids.from_list(ids).compute_hashes()
        split = np.full(len(ids), TRAIN, np.int8)
        return cls(schema, ids, hashes, kinds, times, split, edges, records=Ids.from_list(records))

    @property
    def is_subgraph(self) -> bool:
        return self.centers is not None

    @property
    def embeddable(self) -> Flags:
        """The nodes whose neighbourhoods are complete."""
        return np.ones(len(self.ids), np.bool_) if self.centers is None else self.centers

    @property
    def directed(self) -> bool:
        """Whether every relation is directed."""
        return GraphHeader(self.schema).is_directed

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of the columns of `features`, or () if they have none."""
        return GraphHeader(self.schema).feature_names

    @cached_property
    def node_labels(self) -> Labels | None:
        """The labels with one row for each node. Only valid if no node has several examples."""
        examples = self.examples
        return examples.labels.scatter(examples.nodes, len(self.ids)) if examples and examples.labels else None

    @cached_property
    def row_index(self) -> RowIndex:
        return RowIndex.build(self.times, self.earlier_rows)

    @cached_property
    def first_times(self) -> Ints:
        """The time of each node's first row."""
        return self.times if self.earlier_rows is None else self.row_index.times[self.row_index.offsets[:-1]]

    @cached_property
    def newest_time(self) -> int:
        """The graph's clock, which times in the future do not move, or NO_TIME if nothing has a time."""
        if self.stored_clock != NO_TIME or not self.schema.timed:
            return self.stored_clock
        times = np.concatenate([self.times, self.edges.times])
        return int(observe_unordered_times(self.schema, NO_CLOCK, times[times != NO_TIME]).clock)

    def find_rows(self, nodes: Ints, times: Ints, is_own: Flags | bool = False) -> Ints:
        """Return the row in `row_index` that each node had as of its time, or BLANK_ROW. NO_TIME gives the latest.

        That is its last row strictly before the time, or a first row at exactly that time. Where `is_own`, the node is
        an example's own, which sees any row at exactly its time if `labels_own_rows`.
        """
        times = np.where(times == NO_TIME, END_OF_TIME, times)
        rows = find_rows(self.row_index, nodes.astype(np.int64, copy=False), times + (is_own & self.labels_own_rows))
        return np.where(times < self.first_times[nodes], BLANK_ROW, rows)

    def find_source_rows(self) -> Ints:
        """Return, for each edge, its source's row as of the edge's time. For a key, that is the row that has it."""
        return find_rows(self.row_index, self.edges.sources.astype(np.int64), self.edges.times + 1)

    def compute_key_end_times(self) -> Ints:
        """Return, for each edge, when a later row replaces the row whose key it is, or else END_OF_TIME."""
        end_times = np.full(len(self.edges), END_OF_TIME)
        if self.earlier_rows:
            next_rows = self.find_source_rows() + 1
            is_replaced = self.edges.from_keys & (next_rows < self.row_index.offsets[self.edges.sources + 1])
            end_times[is_replaced] = self.row_index.times[next_rows[is_replaced]]
        return end_times

    def read_records(self, nodes: Ints, rows: Ints) -> Ids:
        """`rows` are from `find_rows`. A blank row has no cells and no time."""
        is_blank = rows == BLANK_ROW
        if self.earlier_rows is None and not is_blank.any():
            return self.records.take(nodes)
        return self._all_records.take(np.where(is_blank, len(self.row_index.times) + self.kinds[nodes], rows))

    @cached_property
    def _all_records(self) -> Ids:
        """The record of each row of `row_index`, and then a blank one for each kind."""
        records = self.records
        if earlier := self.earlier_rows:
            records = records.concatenate(earlier.records).take(earlier.compute_row_order(len(self.ids)))
        return records.concatenate(Ids.from_list([HEAD.pack(NO_TIME, kind) for kind in range(len(self.schema.kinds))]))

    def filter_edges(self, mask: Flags) -> Dataset:
        return self if mask.all() else replace(self, edges=self.edges.filter(mask))

    def keep_edges_among(self, node_mask: Flags) -> Dataset:
        """Return the same nodes, with only the edges whose two endpoints are in `node_mask`."""
        return self.filter_edges(node_mask[self.edges.sources] & node_mask[self.edges.targets])

    def build_adjacency(self) -> Adjacency:
        """Only valid for a dense data set, which has one untimed relation."""
        return build_adjacency(self.edges.endpoints, self.edges.explicit_weights, self.directed, self.hashes)

    def open_store(self) -> MemoryStore:
        """Return an in-memory store of this graph. It shares dense rows, and keeps each pair's latest time."""
        header = GraphHeader(self.schema)
        if self.schema.is_dense:
            return MemoryStore.from_arrays(
                header, GraphArrays(self.ids, self.hashes, self.features, self.build_adjacency())
            )
        clock_state = observe_unordered_times(self.schema, NO_CLOCK, np.concatenate([self.times, self.edges.times]))
        nodes = BulkLoadBatch(self.ids, np.arange(len(self.ids)), self.records.tolist(), NO_ENDS, False, clock_state)
        order = np.argsort(self.edges.times, kind="stable")  # the last link of a pair wins
        order = order[self.compute_key_end_times()[order] == END_OF_TIME]
        links = [
            Link(relation, self.ids[source], self.ids[target], weight, None if time == NO_TIME else time)
            for relation, source, target, weight, time, _ in zip(*(each[order].tolist() for each in self.edges.columns))
        ]
        store = MemoryStore()
        store.create(header)
        store.fill([nodes, *create_bulk_batches(self.schema, [Edits(links=links, all_new=True)], clock_state)])
        return store
