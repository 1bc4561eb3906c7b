"""Files that are read as one row of numbers for each node, and one untimed relation."""

from collections.abc import Collection, Iterator

import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve.features import find_feature_indices
from sageserve.limits import MAX_FEATURE_MAGNITUDE
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.schema import Schema, format_names
from sageserve_graph_store.validation import is_valid_feature
from sageserve_kernels.arrays import Floats
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells
from sageserve_tables.readers.chunks import EdgeChunk, NodeChunk, create_row_error
from sageserve_tables.readers.dense_data import open_dense_data
from sageserve_tables.sources.base import GraphSource


class DenseSource(GraphSource):
    def __init__(self, options: DataOptions, directed: bool | None = None) -> None:
        """`directed` overrides both the options and the files."""
        super().__init__(options)
        self._data = data = open_dense_data(options)
        self.has_nodes = data.has_nodes
        self.feature_width = data.feature_width
        self.requested_direction = data.directed if options.directed is None else options.directed
        self._directed = bool(self.requested_direction if directed is None else directed)
        self._feature_indices: list[int] | None = None
        self.summary.columns_taken, self.summary.columns_left = data.used_columns, data.unused_columns
        self.schema = Schema.create_dense(data.feature_width, data.feature_names, self._directed)

    def require_features(self) -> None:
        if not self.feature_width:
            unused = self._data.unused_columns
            detail = f" Columns that are not numbers, or not features: {', '.join(unused[:12])}." if unused else ""
            raise InvalidInputError(
                "The data has no node features. GraphSAGE needs a node table with numeric columns, a list column "
                f"or a .npy file beside it.{detail}"
            )

    def require_single_kind(self) -> None:
        """Only an existing graph or model can have a zero-padded block of features for each kind."""
        if len(self._data.table_kinds) > 1:
            raise InvalidInputError(
                f"The data has several kinds of node ({format_names(list(self._data.table_kinds))}), and `plain` reads "
                "only one. Omit `plain`, so that each kind keeps its own columns. To train for a graph that was "
                "stored with a block of features for each kind, use `from_store`."
            )

    def match_features(self, width: int, names: tuple[str, ...], block_kinds: Collection[str], owner: str) -> None:
        """Reorder the features to those of an existing graph or model, which error messages call `owner`.

        If the data has kinds, it can omit all the features of any of `block_kinds`. They are then zero.
        """
        data = self._data
        if names and data.feature_names:
            absent_kinds = set(block_kinds).difference(data.kinds) if data.kinds else ()
            self._feature_indices = find_feature_indices(data.feature_names, names, owner, absent_kinds)
        elif data.feature_width != width:
            raise InvalidInputError(f"The data has {data.feature_width} features; {owner} has {width}.")
        self.feature_width = width
        self.schema = Schema.create_dense(width, names or data.feature_names, self._directed)

    def create_header(self) -> GraphHeader:
        return GraphHeader(self.schema, kinds=self._data.kinds)

    def read_chunks(self) -> Iterator[NodeChunk | EdgeChunk]:
        for chunk in self._data.chunks:
            if isinstance(chunk, EdgeChunk):
                yield self._drop_blank_endpoints(chunk)
            else:
                yield chunk._replace(values=self._reorder_features(self._validate_features(chunk)))

    def _validate_features(self, chunk: NodeChunk) -> Floats:
        """Return the features, with `fill_blanks` applied."""
        features: Floats = np.ascontiguousarray(chunk.values)
        if is_valid_feature(features).all():
            return features
        features, filled_count = cells.fill_blanks(features, self.options.fill_blanks)
        self.summary.blanks_filled += filled_count
        for row, column in np.argwhere(~is_valid_feature(features))[:1].tolist():
            name = quote(self._data.feature_names[column]) if self._data.feature_names else column
            cause = f"feature {name} is infinite or beyond ±{MAX_FEATURE_MAGNITUDE:g}."
            if np.isnan(features[row, column]):
                cause = f"feature {name} is empty. Fill it in, pass `fill_blanks` 0, or read the data as `typed`."
            raise create_row_error(chunk.file, chunk.rows[row], cause)
        return features

    def _reorder_features(self, features: Floats) -> Floats:
        if self._feature_indices is None:
            return features
        reordered = np.zeros((len(features), self.feature_width), np.float32)
        reordered[:, self._feature_indices] = features
        return reordered
