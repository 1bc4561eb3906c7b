"""Search filters: by id prefix, by the values of category and flag columns, and by time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import faiss
import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import records
from sageserve_graph_store.schema import Column, Schema, format_names, normalize_column_name
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Ints
from sageserve_kernels.blocking_hook import require_blocking_allowed

FILTERED_TYPES = ("category", "flag")
_MAX_CACHED_MASKS = 64

Cell = tuple[int, bytes]  # kind index, and a packed cell, which includes its column index
_NEW_ITEM_CELLS = frozenset({(-1, b"")})  # every new item has this in addition to its own


class Selection(NamedTuple):
    prefix: bytes = b""
    cells: frozenset[frozenset[Cell]] = frozenset()  # a node must have one of each set

    def restrict_to_new_items(self) -> Selection:
        return self._replace(cells=self.cells | {_NEW_ITEM_CELLS})


def build_selection(schema: Schema, prefix: bytes, filters: Sequence[tuple[str, Sequence[str]]]) -> Selection:
    if filters and schema.is_dense:
        raise InvalidInputError("This graph has no categories or flags to filter by. Load it with `typed`.")
    return Selection(prefix, frozenset(_encode_filter(schema, prefix.decode(), *condition) for condition in filters))


class Mask:
    """A bitmap of the allowed slots of a vector index."""

    def __init__(self, allowed: np.ndarray) -> None:
        self.count = int(np.count_nonzero(allowed))
        self._bits = np.packbits(allowed, bitorder="little")
        self.selector: Any = faiss.IDSelectorBitmap(self._bits)

    def to_array(self, slot_count: int) -> np.ndarray:
        return np.unpackbits(self._bits, count=slot_count, bitorder="little").view(np.bool_)

    def contains(self, slots: Ints) -> np.ndarray:
        return np.asarray(self._bits[slots >> 3] >> (slots & 7) & 1 == 1)

    def set(self, slot: int, allowed: bool) -> None:
        byte = slot >> 3
        bit = 1 << (slot & 7)
        if bool(self._bits[byte] & bit) != allowed:
            self._bits[byte] ^= bit
            self.count += 1 if allowed else -1


class FilterAttributes:
    """The filterable cells of an index's nodes, and incrementally updated masks for recent selections."""

    def __init__(self, schema: Schema) -> None:
        self._columns = [
            {column_index: column for column_index, column in enumerate(kind.columns) if column.type in FILTERED_TYPES}
            for kind in schema.kinds
        ]
        # Dictionary encoding: there are far fewer distinct cell sets than nodes.
        self._codes: dict[frozenset[Cell], int] = {frozenset(): 0}
        self._code_by_slot: Ints = np.zeros(0, np.int64)
        self._masks: dict[Selection, Mask] = {}
        self._has_times = any(kind.timed for kind in schema.kinds)
        self._time_by_slot: Ints = np.zeros(0, np.int64)
        self._max_time = NO_TIME  # an upper bound, which is exact after `get_mask` has used it

    @property
    def needs_records(self) -> bool:
        return any(self._columns) or self._has_times

    def update_node(self, slot: int, node_id: bytes, record: bytes | None, is_new_item: bool) -> None:
        if slot >= len(self._code_by_slot):
            self._code_by_slot = np.append(self._code_by_slot, np.zeros(slot // 4 + 64, np.int64))
            self._time_by_slot = np.append(self._time_by_slot, np.full(slot // 4 + 64, NO_TIME))
            self._masks.clear()
        self._time_by_slot[slot] = time = records.decode_time(record) if record else NO_TIME
        self._max_time = max(self._max_time, time)
        cells = frozenset[Cell]()
        if record and (kind := records.HEAD.unpack_from(record)[1]) < len(self._columns):
            packed = records.iter_cells(record[records.HEAD.size :])
            columns = self._columns[kind]
            cells = frozenset(
                (kind, _normalize_cell(index, columns[index], cell)) for index, cell in packed if index in columns
            )
        if is_new_item:
            cells |= _NEW_ITEM_CELLS
        self._code_by_slot[slot] = self._codes.setdefault(cells, len(self._codes))
        for selection, mask in self._masks.items():
            mask.set(slot, node_id.startswith(selection.prefix) and _match_cells(cells, selection))

    def remove_nodes(self, slots: list[int]) -> None:
        self._time_by_slot[slots] = NO_TIME

    def get_mask(self, selection: Selection, before: int, ids: list[bytes]) -> Mask | None:
        """Return the slots that `selection` allows and whose times are earlier than `before`, or None for all."""
        if any(selection) or before <= self._max_time:
            require_blocking_allowed()  # building a mask reads every slot, and searching with one may too
        mask = self._get_selection_mask(selection, ids) if any(selection) else None
        if before <= self._max_time:
            self._max_time = int(self._time_by_slot.max())
        if before > self._max_time:
            return mask
        allowed = self._time_by_slot < before
        allowed[len(ids) :] = False
        return Mask(allowed & mask.to_array(len(allowed)) if mask else allowed)

    def _get_selection_mask(self, selection: Selection, ids: list[bytes]) -> Mask:
        if selection not in self._masks:
            allowed = np.array([_match_cells(cells, selection) for cells in self._codes])[self._code_by_slot]
            allowed[len(ids) :] = False
            if selection.prefix:
                allowed[: len(ids)] &= np.array([node_id.startswith(selection.prefix) for node_id in ids], np.bool_)
            self._masks = dict([*self._masks.items(), (selection, Mask(allowed))][-_MAX_CACHED_MASKS:])
        return self._masks[selection]


def _normalize_cell(index: int, column: Column, cell: bytes) -> bytes:
    """Categories match in any letter case and Unicode form."""
    return records.fold_cell(index, cell) if cell and column.type == "category" else cell


def _match_cells(cells: frozenset[Cell], selection: Selection) -> bool:
    return not any(map(cells.isdisjoint, selection.cells))


def _encode_filter(schema: Schema, prefix: str, name: str, values: Sequence[str]) -> frozenset[Cell]:
    columns = [
        (kind_index, column_index, column)
        for kind_index, kind in enumerate(schema.kinds)
        if kind.prefix.startswith(prefix) or prefix.startswith(kind.prefix)
        for column_index, column in enumerate(kind.columns)
        if column.type in FILTERED_TYPES
    ]
    matching_columns = [
        entry for entry in columns if normalize_column_name(entry[2].name) == normalize_column_name(name)
    ]
    if not matching_columns:
        column_names = format_names([column.name for _, _, column in columns])
        raise InvalidInputError(f"The filter's column {quote(name)} is not a category or a flag ({column_names}).")
    if not values:
        raise InvalidInputError(f"The filter on {quote(name)} has no values.")
    try:
        return frozenset(
            (kind, _normalize_cell(column_index, column, records.create_packer(column_index, column)(value)))
            for kind, column_index, column in matching_columns
            for value in values
        )
    except ValueError as error:
        raise InvalidInputError(f"A value of the filter on {quote(name)} {error}.") from None
