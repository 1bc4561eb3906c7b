"""Reading the data set to train or score on from a store: whole if it fits in memory, and otherwise as subgraphs."""

from collections.abc import Callable, Iterator, Sequence

from sageserve.api.watching import Watcher
from sageserve.errors import InvalidInputError
from sageserve_graph_store.store import GraphStore
from sageserve_model_store.aggregates.windows import WINDOW_LENGTH
from sageserve_model_store.model import Model
from sageserve_tables.config import read_config
from sageserve_tables.dataset import TEST, Dataset, Examples
from sageserve_tables.dataset_builder import attach_label_table, attach_recommendation, build_from_store
from sageserve_tables.label_tables import open_label_table
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.chunks import LabelChunk
from sageserve_tables.subgraphs import memory_estimates
from sageserve_tables.subgraphs.example_index import index_examples
from sageserve_tables.subgraphs.reader import SubgraphReader
from sageserve_training.options import TrainOptions
from sageserve_training.scored_examples import select_test_examples


class StoredData:
    """A stored graph, with the labels and the split from an optional table."""

    def __init__(self, store: GraphStore, labels: DataOptions, memory: int | None, watcher: Watcher) -> None:
        if labels.layout is not None or (labels.data and read_config(labels.data)):
            raise InvalidInputError(
                "With `from_store`, give one table of ids and labels, and not a graph.toml. Labels from a window "
                "need every event's raw row, which a store does not keep: for those, leave `from_store` out."
            )
        if labels.edges or (labels.data and labels.data.is_dir()):
            raise InvalidInputError("With `from_store`, give one table of ids and labels, and not a whole graph.")
        self._store = store
        self._labels = labels
        self._memory = memory
        self._watcher = watcher
        self._schema = store.read_header().schema
        self._budget_bytes = memory_estimates.compute_graph_budget(memory)
        self._required_bytes = memory_estimates.estimate_store_bytes(store)

    def read_for_training(self, options: TrainOptions) -> tuple[Dataset, SubgraphReader | None]:
        """Return the whole graph, or else its first subgraph and the reader of the others."""
        supervised = options.objective == "supervised"
        if not (reader := self._create_subgraph_reader(options.fanouts, supervised, options.walk_length)):
            return self._read_whole_graph(), None
        with self._watcher.progress("Reading the store", None):
            return reader.read_first(), reader

    def read_for_scoring(self, model: Model, split: int, tests_all: bool = False) -> tuple[Dataset, list[str]]:
        """Return the whole graph, or else as much as fits, with a remark on what is omitted."""
        fanouts = [fanout or 0 for fanout in model.spec.fanouts]

        def select(examples: Examples) -> Examples:
            return select_test_examples(examples, model, tests_all) if split == TEST else examples

        if not (reader := self._create_subgraph_reader(fanouts, with_labels=True, walk_length=1, select=select)):
            return self._read_whole_graph(), []
        with self._watcher.progress("Reading the store", None):
            dataset, row_count, total = reader.read_for_scoring(split, WINDOW_LENGTH if model.spec.windows else 0)
        remark = f"The graph is too large for the memory, so {row_count:,} of the split's {total:,} rows were drawn."
        return dataset, [remark] if row_count < total else []

    def _create_subgraph_reader(
        self,
        fanouts: Sequence[int],
        with_labels: bool,
        walk_length: int,
        select: Callable[[Examples], Examples] = lambda examples: examples,
    ) -> SubgraphReader | None:
        """Return None if the whole graph is to be read."""
        if self._required_bytes <= self._budget_bytes:
            return None
        required = f"{(self._required_bytes + memory_estimates.LIBRARY_BYTES) / 1e9:.1f} GB"
        label_table = self._open_label_table()
        job = None
        if not all(fanouts):
            job = "A model that takes all neighbours"
        elif self._labels.recommend:
            job = "`recommend`"
        elif not (self._schema.is_dense or (with_labels and label_table)):
            job = "Unsupervised training on a graph that is not dense"
        if job:
            if self._memory is None:
                return None  # the estimate is conservative, so the graph may still fit
            raise InvalidInputError(f"{job} needs the whole graph, and about {required}. Raise `memory`.")
        self._watcher.note(f"The whole graph would take about {required}, so only neighbourhoods of examples are read.")
        index = index_examples(self._store, label_table, with_labels)
        index = index._replace(examples=select(index.examples))
        return SubgraphReader(self._store, index, fanouts, self._budget_bytes, 0 if index.has_targets else walk_length)

    def _read_whole_graph(self) -> Dataset:
        with self._watcher.progress("Reading the store", self._store.ensure_applied().node_count) as advance:
            dataset = build_from_store(self._store, advance)
        if self._labels.recommend:
            return attach_recommendation(dataset, self._labels.recommend)
        label_table = self._open_label_table()
        return attach_label_table(dataset, label_table) if label_table else dataset

    def _open_label_table(self) -> Iterator[LabelChunk] | None:
        return open_label_table(self._labels, self._schema, self._watcher.note)
