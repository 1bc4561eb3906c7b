"""Reading subgraphs of a stored graph: some examples with their neighbourhoods, within a memory budget."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Self

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_graph_store.snapshot import require_same_graph
from sageserve_graph_store.store import GraphStore
from sageserve_graph_store.subgraph import Neighborhoods
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Hashes, Ints
from sageserve_tables.dataset import TRAIN, UNUSED, VAL, Dataset, Edges, restrict_to_training_labels
from sageserve_tables.subgraphs.example_index import ExampleIndex
from sageserve_tables.subgraphs.memory_estimates import AGGREGATE_BYTES, estimate_graph_bytes

_FIRST_PAGE_SIZE, _MAX_PAGE_SIZE = 8, 512  # examples that are read together
_MAX_VALIDATION_ROWS = 4096
_MAX_BASELINE_ROWS = 20_000
# Training holds the first subgraph for validation, the current one, and the remains of the previous one.
_COPIES_WHEN_TRAINING = 3
# Scoring holds the subgraph, an engine's cache of it, and the same again without the scored nodes' edges.
_COPIES_WHEN_SCORING = 3


class SubgraphReader:
    def __init__(
        self,
        store: GraphStore,
        index: ExampleIndex,
        fanouts: Sequence[int],
        budget_bytes: int,
        walk_length: int = 0,
    ) -> None:
        """With a `walk_length`, each example also brings the nodes of a random walk, for unsupervised training."""
        self._store = store
        self._header = store.read_header()
        self._clock = store.ensure_applied().clock
        self._index = index
        self._examples = index.examples
        self._fanouts = fanouts
        self._walk_length = walk_length
        self._budget_bytes = budget_bytes - index.size_in_bytes
        if self._budget_bytes <= 0:
            raise InvalidInputError("The table of labels alone does not fit. Raise `memory`, or give fewer labels.")
        if self._header.schema.half_life and (self._examples.times != NO_TIME).any():
            raise InvalidInputError("With `half_life`, labels that have times need the whole graph. Raise `memory`.")

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no connection, and needs `with_store`."""
        return vars(self) | {"_store": None}

    def with_store(self, store: GraphStore) -> Self:
        reader = copy.copy(self)
        reader._store = store
        return reader

    @property
    def training_count(self) -> int:
        return len(self._list_rows(TRAIN))

    def read_first(self) -> Dataset:
        """Return examples of the train and val splits. This fixes the label names for all later subgraphs."""
        if (labels := self._examples.labels) and self.training_count:
            labels = restrict_to_training_labels(labels, self._examples.split == TRAIN)
            self._examples = self._examples._replace(labels=labels)
        return self._read_train_and_val(self._budget_bytes // _COPIES_WHEN_TRAINING, val_share=0.5)

    def read_with_windows(self, window_length: int) -> Dataset:
        """Return examples of the train and val splits with their history windows. Call it after the last epoch.

        Only heads read windows, which take many times the memory of a sample, so the other subgraphs have none.
        """
        budget_bytes = self._budget_bytes - self._budget_bytes // _COPIES_WHEN_TRAINING  # the first is still held
        return self._read_train_and_val(budget_bytes, val_share=0.25, window_length=window_length)

    def iter_training(self, count: int, rng: np.random.Generator, shard: tuple[int, int] = (0, 1)) -> Iterator[Dataset]:
        """Yield as many subgraphs as it takes to cover `count` randomly drawn training examples of a `shard`.

        `shard` is (shard index, shard count).
        """
        rows = self._list_rows(TRAIN)[shard[0] :: shard[1]]
        pending = rng.choice(rows, min(count, len(rows)), replace=False)
        while len(pending):
            subgraph = Neighborhoods(self._store)
            added, centers = self._add_examples(
                subgraph, pending, TRAIN, self._budget_bytes // _COPIES_WHEN_TRAINING, rng
            )
            pending = pending[len(added) :]
            datasets = [self._build_dataset(subgraph, added, centers)]
            del subgraph
            yield datasets.pop()  # so that this frame holds no reference while the next one is read

    def read_for_scoring(self, split: int, window_length: int = 0) -> tuple[Dataset, int, int]:
        """Return as many examples of `split` as fit, plus training ones for baselines, their count and the total."""
        rng = np.random.default_rng(0)
        subgraph = Neighborhoods(self._store, window_length)
        budget = self._budget_bytes // _COPIES_WHEN_SCORING
        max_split = UNUSED if self._header.schema.is_dense else split  # as when the whole graph is scored
        train_rows = rng.permutation(self._list_rows(TRAIN))[:_MAX_BASELINE_ROWS]
        train_rows, train_centers = self._add_examples(subgraph, train_rows, max_split, budget // 3, rng)
        rows, centers = self._add_examples(subgraph, rng.permutation(self._list_rows(split)), max_split, budget, rng)
        dataset = self._build_dataset(subgraph, np.append(train_rows, rows), train_centers + centers)
        return dataset, len(rows), len(self._list_rows(split))

    def _read_train_and_val(self, budget_bytes: int, val_share: float, window_length: int = 0) -> Dataset:
        rng = np.random.default_rng(0)
        subgraph = Neighborhoods(self._store, window_length)
        val_rows = rng.permutation(self._list_rows(VAL))[:_MAX_VALIDATION_ROWS]
        val_rows, val_centers = self._add_examples(subgraph, val_rows, VAL, int(val_share * budget_bytes), rng)
        train_rows = rng.permutation(self._list_rows(TRAIN))
        train_rows, centers = self._add_examples(subgraph, train_rows, TRAIN, budget_bytes, rng)
        return self._build_dataset(subgraph, np.append(train_rows, val_rows), centers + val_centers)

    def _list_rows(self, split: int) -> Ints:
        labels = self._examples.labels
        return np.flatnonzero((self._examples.split == split) & (labels.known if labels else True))

    def _add_examples(
        self, subgraph: Neighborhoods, rows: Ints, max_split: int, budget_bytes: int, rng: np.random.Generator
    ) -> tuple[Ints, list[bytes]]:
        """Add `rows` until the budget is used, sampling only nodes of splits up to `max_split`.

        Return the rows that were added, and the nodes whose neighbourhoods are complete.
        """

        def is_visible(hashes: Hashes) -> Flags:
            return np.asarray(self._index.splits.get_splits(hashes) <= max_split)

        centers = list[bytes]()
        added_count = 0
        page_size = _FIRST_PAGE_SIZE
        while added_count < len(rows) and page_size > 0:
            page = rows[added_count : added_count + page_size]
            bytes_before = self._estimate_bytes(subgraph)
            nodes = self._index.ids.take(self._examples.nodes[page]).tolist()
            visits = list(zip(nodes, self._examples.times[page].tolist()))
            for _ in range(self._walk_length):
                nodes = subgraph.sample_neighbors(nodes, rng, is_visible)
                visits += [(node, NO_TIME) for node in nodes]
            subgraph.add(visits, self._fanouts, is_visible)
            centers += [node for node, _ in visits]
            added_count += len(page)
            used_bytes = self._estimate_bytes(subgraph)
            bytes_per_example = max(1, (used_bytes - bytes_before) // len(page))
            page_size = min(_MAX_PAGE_SIZE, 2 * page_size, (budget_bytes - used_bytes) // bytes_per_example)
        return rows[:added_count], centers

    def _estimate_bytes(self, subgraph: Neighborhoods) -> int:
        graph_bytes = estimate_graph_bytes(self._header, len(subgraph.rows), subgraph.value_bytes, subgraph.edge_count)
        return graph_bytes + AGGREGATE_BYTES * subgraph.windowed_count

    def _build_dataset(self, subgraph: Neighborhoods, rows: Ints, center_ids: list[bytes]) -> Dataset:
        """Nodes that were removed during the read are dropped, with their edges and their examples."""
        require_same_graph(self._store, self._header)
        schema = self._header.schema
        is_present = np.array(list(map(bool, subgraph.values)), np.bool_)
        new_indices = np.where(is_present, np.cumsum(is_present) - 1, -1)

        def find_indices(ids: list[bytes]) -> Ints:
            return np.asarray(new_indices[np.array([subgraph.rows[node] for node in ids], np.int64)])

        ids = list(compress(subgraph.rows, is_present.tolist()))
        values = list(filter(None, subgraph.values))
        edges = self._deduplicate_edges(subgraph, new_indices)
        if schema.is_dense:
            features = np.frombuffer(bytearray().join(values), np.float32).reshape(len(ids), self._header.feature_width)
            data = Dataset.from_features(schema, ids, features, edges)
        else:
            data = Dataset.from_records(schema, ids, values, edges)
        nodes = find_indices(self._index.ids.take(self._examples.nodes[rows]).tolist())
        examples = self._examples.take(rows[nodes >= 0])._replace(nodes=nodes[nodes >= 0])
        return replace(
            data,
            split=self._index.splits.get_splits(data.hashes),
            examples=examples if self._index.has_targets else None,
            stored_clock=self._clock,
            centers=np.isin(np.arange(len(ids)), find_indices(center_ids)),
        )

    def _deduplicate_edges(self, subgraph: Neighborhoods, new_indices: Ints) -> Edges:
        """`new_indices` maps the subgraph's rows to the data set's nodes, or to -1."""
        schema, edges = self._header.schema, subgraph.edges()
        sources, targets = new_indices[edges.sources], new_indices[edges.targets]
        is_symmetric = np.array(schema.symmetric, np.bool_)[edges.relations]
        sources, targets = np.where(is_symmetric & (targets < sources), [targets, sources], [sources, targets])
        present = np.flatnonzero((sources >= 0) & (targets >= 0))
        codes = (edges.relations * len(new_indices) + sources) * len(new_indices) + targets
        selected = present[np.unique(codes[present], return_index=True)[1]]
        endpoints = np.column_stack([sources[selected], targets[selected]])
        if schema.is_dense:
            return Edges.from_pairs(endpoints, edges.weights[selected] if subgraph.weighted else None)
        return Edges.from_stored(
            schema, edges.relations[selected], endpoints, edges.weights[selected], edges.times[selected]
        )
