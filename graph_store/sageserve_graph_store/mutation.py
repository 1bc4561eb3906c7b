"""Changes to a graph in columnar form, which is what the resolver takes from updates, reads, loads and expiry alike.

A node is a *name*: an index into the mutation's ids, in which one id may occur several times.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import chain, repeat, zip_longest
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.batches import NodeBatch
from sageserve_graph_store.edits import Edits, Link, Row, RowBatch
from sageserve_graph_store.mutation_types import ADD_WEIGHT, GROUP, LINK, ROW
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Floats, Ints, Records
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import kernel

_pack_group, _pack_row, _pack_link = (struct.Struct(layout).pack for layout in ("<qq7i4?q", "<3q7i2?2x", "<qiifh?x"))
_NO_BYTES = np.empty(0, np.uint8)
_NO_FIELDS = np.empty(0, np.int64)
_NO_FEATURES = np.empty((0, 0), np.float32)


class Mutation(NamedTuple):
    ids: Ids
    groups: Records
    rows: Records
    links: Records
    fields: Ints
    cells: Bytes
    features: Floats  # (row_count, feature_width) in a dense schema, in place of `cells`


class MutationBuilder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._width = schema.kinds[0].columns[0].width if schema.is_dense else 0
        self._ids: list[bytes] = []
        self._batch_ids: list[tuple[int, Ids]] = []  # each with the index of its first placeholder in `_ids`
        self._groups: list[bytes] = []
        self._rows: list[bytes] = []
        self._links: list[bytes] = []
        self._fields = array("q")
        self._cells: list[bytes] = []
        self._cell_bytes = 0

    def add(self, edits: Edits, skip_unknown: bool = False, is_counted: bool = True, is_private: bool = False) -> None:
        """Append one group. A bare id creates its node only if its kind is featureless, and the group not private."""
        removed_rows_start, removed_links_start = len(self._rows), len(self._links)
        for node, time in zip_longest(edits.remove_nodes, edits.remove_node_times):
            self._add_row(Row(node, self._schema.get_kind(node), time=time), False)
        self._add_links(edits.remove_links)
        rows_start, row_links_start = len(self._rows), len(self._links)
        if isinstance(edits.rows, RowBatch):
            self._add_batch(edits.rows, is_private)
        else:
            for row in edits.rows:
                kind = self._schema.kinds[row.kind]
                may_create = row.columns is not None or (
                    kind.implicit and (bool(row.links) or self._is_creating_id(row, is_private))
                )
                self._add_row(row, may_create)
        links_start = len(self._links)
        self._add_links(edits.links)
        self._groups.append(
            _pack_group(
                *(NO_TIME if edits.expire_before is None else edits.expire_before, edits.clock),
                *(removed_rows_start, rows_start, len(self._rows)),
                *(removed_links_start, row_links_start, links_start, len(self._links)),
                *(is_private, skip_unknown, is_counted, edits.all_new, edits.accumulation),
            )
        )

    def build(self) -> Mutation:
        cells = _join(self._cells, np.uint8)
        return Mutation(
            self._build_ids(),
            _join(self._groups, GROUP),
            _join(self._rows, ROW),
            _join(self._links, LINK),
            np.array(self._fields, np.int64),
            _NO_BYTES if self._width else cells,
            cells.view(np.float32).reshape(-1, self._width) if self._width else _NO_FEATURES,
        )

    def build_with_dense_nodes(self, nodes: NodeBatch) -> Mutation:
        """As `add` of a private group of these nodes and then `build`, with no Python work for each node."""
        ids, features = nodes.ids.concatenate(nodes.neighbors), nodes.features.reshape(-1, self._width)
        first_indices = len(self._ids), len(self._rows), len(self._links), len(self._cells)
        groups, rows, links = _convert_dense_nodes(
            nodes.feature_offsets, nodes.neighbor_offsets, nodes.weight_offsets, nodes.weights, first_indices
        )
        if self._groups:
            shared = self.build()
            ids, features = shared.ids.concatenate(ids), np.concatenate([shared.features, features])
            groups, rows, links = (
                _join([first.tobytes(), second.tobytes()], second.dtype)
                for first, second in zip(shared[1:4], (groups, rows, links))
            )
        return Mutation(ids, groups, rows, links, _NO_FIELDS, _NO_BYTES, features)

    def _is_creating_id(self, row: Row, is_private: bool) -> bool:
        kind = self._schema.kinds[row.kind]
        return kind.name in self._schema.featureless_kinds and (not is_private or row.id == kind.prefix.encode())

    def _add_batch(self, batch: RowBatch, is_private: bool) -> None:
        """The lists are counted by their lengths, so each array is one item, followed by empty ones."""
        encoded = batch.encode((len(self._ids), len(self._links), len(self._fields), self._cell_bytes), is_private)
        self._batch_ids.append((len(self._ids), encoded.ids))
        self._ids += [b""] * len(encoded.ids.starts)
        for parts, records in (self._rows, encoded.rows), (self._links, encoded.links):
            parts += [records.tobytes(), *[b""] * (len(records) - 1)] if len(records) else ()
        self._fields.frombytes(encoded.fields.tobytes())
        self._cells.append(encoded.cells.tobytes())
        self._cell_bytes += len(encoded.cells)

    def _build_ids(self) -> Ids:
        if len(self._batch_ids) == 1 and len(self._batch_ids[0][1].starts) == len(self._ids):
            return self._batch_ids[0][1]
        for start, ids in self._batch_ids:
            self._ids[start : start + len(ids.starts)] = ids.tolist()
        return Ids.from_list(self._ids)

    def _add_row(self, row: Row, may_create: bool) -> None:
        ids, links, fields = self._ids, self._links, self._fields
        node_id, kind, columns, cells, time, keys, own_links = row
        node, links_start, columns_start = len(ids), len(links), len(fields)
        ids.append(node_id)
        for relation, source, target, weight, link_time in own_links:
            ends = (node, len(ids)) if source == node_id else (len(ids), node)
            ids.append(target if source == node_id else source)
            links.append(_pack_link(NO_TIME if link_time is None else link_time, *ends, weight or 0, relation, False))
        for relation, targets in () if own_links else keys.items():
            for target in targets:
                links.append(_pack_link(NO_TIME, node, len(ids), 0, relation, True))
                ids.append(target)
        fields.extend(columns or ())
        keys_start = len(fields)
        fields.extend(keys)
        cells_start = len(self._cells) if self._width else self._cell_bytes
        if cells:
            self._cells.append(cells)
            self._cell_bytes += len(cells)
        self._rows.append(
            _pack_row(
                *(NO_TIME if time is None else time, cells_start, self._cell_bytes, node, links_start, len(links)),
                *(columns_start, keys_start, len(fields), kind, columns is not None, may_create),
            )
        )

    def _add_links(self, links: Sequence[Link]) -> None:
        if not links:
            return
        relations, sources, targets, weights, times = zip(*links)
        first, count = len(self._ids), len(links)
        self._ids += chain(sources, targets)
        self._links += map(
            _pack_link,
            [NO_TIME if time is None else time for time in times],
            range(first, first + count),
            range(first + count, first + 2 * count),
            [weight or 0 for weight in weights],
            relations,
            repeat(False),
        )


def create_private_mutation(batch: RowBatch) -> Mutation:
    """As `MutationBuilder.add` of a private group of these rows and then `build`, without copying them."""
    ids, rows, links, fields, cells = batch.encode((0, 0, 0, 0), True)
    bounds = 0, 0, len(rows), 0, 0, len(links), len(links)
    groups = _join([_pack_group(NO_TIME, NO_TIME, *bounds, True, True, False, False, ADD_WEIGHT)], GROUP)
    return Mutation(ids, groups, rows, links, fields, cells, _NO_FEATURES)


def create_bare_mutation(ids: Ids, kinds: Ints, features: Floats) -> Mutation:
    """Return a private group of rows that only name stored nodes. `features` is empty, and has the graph's width."""
    no_items, no_weights = np.zeros(len(kinds) + 1, np.int64), np.empty(0, np.float32)
    groups, rows, links = _convert_dense_nodes(no_items, no_items, no_items, no_weights, (0, 0, 0, 0))
    rows["kind"] = kinds
    return Mutation(ids, groups, rows, links, _NO_FIELDS, _NO_BYTES, features)


def _join(parts: list[bytes], dtype: type | np.dtype) -> Records:
    return np.frombuffer(bytearray().join(parts), dtype)


@kernel
def _convert_dense_nodes(
    feature_offsets: Ints,
    neighbor_offsets: Ints,
    weight_offsets: Ints,
    weights: Floats,
    first_indices: tuple[int, int, int, int],
) -> tuple[Records, Records, Records]:
    """Return the group, rows and links of a NodeBatch, whose names are its ids and then its neighbours.

    `first_indices` are the numbers of names, rows, links and feature rows that precede them in the mutation.
    """
    first_name, first_row, first_link, feature_row = first_indices
    node_count, link_count = len(feature_offsets) - 1, neighbor_offsets[-1]
    groups, rows, links = np.zeros(1, GROUP), np.zeros(node_count, ROW), np.zeros(link_count, LINK)
    group = groups[0]
    group.expire_before = group.clock = NO_TIME
    group.removed_rows_start = group.rows_start = first_row
    group.rows_end = first_row + node_count
    group.removed_links_start = group.row_links_start = first_link
    group.links_start = group.links_end = first_link + link_count
    group.is_private = group.skip_unknown = True
    for node in range(node_count):
        row = rows[node]
        row.time = NO_TIME
        row.node = first_name + node
        row.links_start = first_link + neighbor_offsets[node]
        row.links_end = first_link + neighbor_offsets[node + 1]
        row.has_values = row.may_create = feature_offsets[node + 1] > feature_offsets[node]
        row.cells_start = feature_row
        feature_row += row.has_values
        for index in range(neighbor_offsets[node], neighbor_offsets[node + 1]):
            link = links[index]
            link.time = NO_TIME
            link.source = first_name + node_count + index
            link.target = row.node
            if weight_offsets[node + 1] > weight_offsets[node]:
                link.weight = weights[weight_offsets[node] + index - neighbor_offsets[node]]
    return groups, rows, links
