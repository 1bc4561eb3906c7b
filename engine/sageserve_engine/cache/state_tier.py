"""The state tier: what one model has computed from the graph tier, in one process.

A node's state at level l is the output of the first l layers, so level 0 is its encoded input. This module decides
which states are cached, and where. planner/validity.py decides whether they are current.
"""

from typing import NamedTuple

import numpy as np

from sageserve_engine.cache.budget import allocate_level_rows
from sageserve_engine.cache.memory import PrivateMemory
from sageserve_engine.cache.tables import Tables
from sageserve_kernels.arrays import Floats, Records, create_padded_dtype
from sageserve_kernels.fair_lock import FairLock
from sageserve_kernels.jit import inlined

STATE = create_padded_dtype(
    64,
    [
        ("slot_generation", "i8"),  # its node's, which is unique to that node
        ("verified", "i8"),  # the last version at which it was known to be current
        ("changed", "i8"),  # the last change to any of its inputs, as of then
        ("cutoff", "i8"),  # the score below which a new edge enters its sample
        ("used", "u4"),  # the last epoch that used it
        ("slot", "i4"),
        ("insertion_scale", "f4"),  # at level 1, if it has a partial sum: a new member's weight in its mean; else 0
        ("partial_row", "i4"),  # where this row's partial sums are kept, whichever node has it; or 0
    ],
)
_COUNTERS = np.dtype([("capacity", "i8"), ("filled", "i8"), ("cursor", "i8"), ("epoch", "i8")])
_CANDIDATE_COUNT = 4
# After the model's levels comes one of partial sums, whose rows belong to those of level 1.
PARTIAL_SUMS = -1


class States(NamedTuple):
    """One level's states, as kernels see them. Row 0 means "none"."""

    counters: Records  # one record
    row_of: np.ndarray  # by slot; the row may since have been given to another node
    records: Records
    values: Floats


class StateTier:
    """Its user holds `lock`."""

    def __init__(
        self,
        widths: list[int],
        essential: list[int],
        optional: list[int],
        slot_capacity: int,
        max_bytes: int,
        memory: PrivateMemory,
    ) -> None:
        """Only the `essential` and `optional` levels are cached. `allocate_level_rows` says how they differ."""
        self.lock = FairLock()
        self._cached_levels = essential, optional
        self._row_bytes = [4 * width + STATE.itemsize for width in widths]
        self._counters = np.zeros(len(widths), _COUNTERS)
        self._regions = []
        self.levels: tuple[States, ...] = ()
        for level, width in enumerate(widths):
            max_rows = min(slot_capacity, max_bytes // self._row_bytes[level]) if level in essential + optional else 0
            records = memory.reserve((max_rows + 1,), STATE)
            values = memory.reserve((max_rows + 1, width), np.float32)
            row_of = memory.reserve((slot_capacity,), np.int32)
            self._regions.append((records, values))
            self.levels += (States(self._counters[level : level + 1], row_of.array, records.array, values.array),)

    @property
    def used_bytes(self) -> int:
        return int(self._counters["filled"] @ self._row_bytes)

    def get_capacity(self, level: int) -> int:
        return int(self._counters["capacity"][level])

    def count_essential_bytes(self, node_count: int) -> int:
        return node_count * sum(self._row_bytes[level] + 4 for level in self._cached_levels[0])

    def resize(self, budget_bytes: int, node_count: int, slot_count: int) -> None:
        """Shrinking drops the last rows, and keeps the rest."""
        index_bytes = 4 * slot_count * sum(map(len, self._cached_levels))
        rows = allocate_level_rows(
            max(0, budget_bytes - index_bytes), node_count, self._row_bytes, *self._cached_levels
        )
        capacities = [min(count, len(states.records) - 1) for count, states in zip(rows, self.levels)]
        if capacities == self._counters["capacity"].tolist():
            return
        with self.lock:
            self._drop_partial_sums(capacities)
            for counters, capacity, regions in zip(self._counters, capacities, self._regions):
                counters["capacity"] = capacity
                if counters["filled"] > capacity:
                    counters["filled"] = capacity
                    for region in regions:
                        region.release_from(capacity + 1)

    def _drop_partial_sums(self, capacities: list[int]) -> None:
        """Drop those that the new `capacities` leave without a row, or without a state."""
        filled = self._counters["filled"]
        records = self.levels[1].records[: filled[1] + 1]
        if filled[1] > capacities[1] and filled[PARTIAL_SUMS]:
            records["partial_row"] = records["insertion_scale"] = filled[PARTIAL_SUMS] = 0
        elif filled[PARTIAL_SUMS] > capacities[PARTIAL_SUMS]:
            is_dropped = records["partial_row"] > capacities[PARTIAL_SUMS]
            records["partial_row"][is_dropped] = records["insertion_scale"][is_dropped] = 0


@inlined
def find_row(states: States, slot: int, slot_generation: int) -> int:
    """Return the row that holds a state of this node, current or not, or else 0."""
    row = np.int64(states.row_of[slot])
    return (
        int(row)
        if 0 < row <= states.counters[0].filled and states.records[row].slot_generation == slot_generation
        else 0
    )


@inlined
def advance_epoch(states: States) -> None:
    """Unpin every row. Rows that are used from now on are pinned until the next epoch."""
    states.counters[0].epoch = states.counters[0].epoch % (2**32 - 1) + 1


@inlined
def pin(states: States, row: int) -> None:
    states.records[row].used = states.counters[0].epoch


@inlined
def claim_row(states: States, tables: Tables, slot: int, slot_generation: int) -> int:
    """Return the node's own row, a free one, or that of a less used node, or else 0."""
    counters = states.counters[0]
    row = find_row(states, slot, slot_generation)
    if not row and counters.filled < counters.capacity:
        counters.filled += 1
        row = counters.filled
    if not row:
        row = _find_victim_row(states, tables, tables.nodes[slot].uses)
    if row:
        states.row_of[slot] = row
        states.records[row].slot = slot
        states.records[row].slot_generation = slot_generation
        pin(states, row)
    return row


@inlined
def _find_victim_row(states: States, tables: Tables, uses: int) -> int:
    """Return the least used of the next few unpinned rows, if its use count is below `uses - 1`, or else 0."""
    counters = states.counters[0]
    victim = 0
    lowest = np.int64(uses) - 1
    for _ in range(min(_CANDIDATE_COUNT, counters.filled) if lowest >= 0 else 0):
        counters.cursor = counters.cursor + 1 if counters.cursor < counters.filled else 1
        record = states.records[counters.cursor]
        node = tables.nodes[record.slot]
        candidate_uses = np.int64(node.uses) if node.slot_generation == record.slot_generation else np.int64(-1)
        if candidate_uses < lowest and record.used != counters.epoch:
            victim = counters.cursor
            lowest = candidate_uses
    return victim
