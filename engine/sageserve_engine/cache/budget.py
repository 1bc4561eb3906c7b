"""Dividing one budget of bytes between the graph tier and the state tiers, and within each."""

import math
from typing import NamedTuple

from sageserve_engine.cache.eviction import HEADER_WORDS
from sageserve_engine.cache.tables import NODE, SAMPLE

# The states' share of the budget. A state saves many reads, so the share rises as less of the graph fits.
_MIN_STATE_SHARE, _MAX_STATE_SHARE = 0.07, 0.3
_MIN_OUTPUT_SHARE = 0.1  # of a state tier
_BUCKET_BYTES = 12  # a slot has two to four buckets
_TYPICAL_DEPTH = 28


class GraphShape(NamedTuple):
    node_count: int
    end_count: int
    feature_width: int
    id_bytes: float  # on average
    relation_count: int = 1
    record_bytes: float = 0  # the mean, or 0 in a dense graph
    member_words: int = 1  # 3 where scores are kept, 5 where times are too, and 1 more with weights

    @property
    def unit_bytes(self) -> tuple[int, int, int]:
        """The sizes of a slot, a feature row and a word of the arena."""
        return get_slot_bytes(self.relation_count), 4 * self.feature_width + 4, 4

    @property
    def units_per_node(self) -> tuple[float, float, float]:
        # Degrees are uneven, so the mean sample is shorter than the mean degree even below the depth.
        degree = self.end_count / max(1, self.node_count)
        members = _TYPICAL_DEPTH * (1 - math.exp(-degree / _TYPICAL_DEPTH))
        words = self.member_words * members + self.record_bytes / 4
        return 1, 1, HEADER_WORDS * (1 + self.relation_count) + self.id_bytes / 4 + 0.5 + words

    @property
    def node_bytes(self) -> float:
        return sum(size * count for size, count in zip(self.unit_bytes, self.units_per_node))

    @property
    def total_bytes(self) -> int:
        return math.ceil(self.node_count * self.node_bytes)


class GraphBudget(NamedTuple):
    limit_bytes: int
    granted: list[int]  # reserved slots, rows and words; the rest of the limit is granted on demand


def get_slot_bytes(relation_count: int) -> int:
    return NODE.itemsize + relation_count * SAMPLE.itemsize + _BUCKET_BYTES


def compute_required_budget(graph_bytes: int) -> int:
    return math.ceil(graph_bytes / (1 - _MIN_STATE_SHARE)) + 1


def allocate_graph_budget(budget_bytes: int, shape: GraphShape) -> GraphBudget:
    fitting_share = min(1, budget_bytes / compute_required_budget(shape.total_bytes))
    state_share = _MAX_STATE_SHARE - fitting_share * (_MAX_STATE_SHARE - _MIN_STATE_SHARE)
    limit = int(budget_bytes * (1 - state_share))
    granted = [units * limit / shape.node_bytes / 2 for units in shape.units_per_node]
    # With every id and sample cached, a miss costs one round trip instead of three.
    slots, _, words = (1.05 * shape.node_count * units for units in shape.units_per_node)
    structure_bytes = slots * shape.unit_bytes[0] + words * shape.unit_bytes[2]
    if fitting_share < 1 and structure_bytes < 0.6 * limit:
        granted = [slots, 0.9 * (limit - structure_bytes) / shape.unit_bytes[1], words]
    return GraphBudget(limit, [int(count) for count in granted])


def allocate_level_rows(
    budget_bytes: int, node_count: int, row_bytes: list[int], essential: list[int], optional: list[int]
) -> list[int]:
    """Return the row capacity of each level of a state tier.

    The `essential` levels get a row for every node first. The `optional` ones follow, in their order.
    """
    required_rows = node_count + node_count // 100 + 64
    levels = essential + optional
    rows = [0] * len(row_bytes)
    if not levels:
        return rows
    if (affordable_rows := budget_bytes // sum(row_bytes[level] for level in levels)) >= required_rows:
        return [
            min(affordable_rows, 2 * required_rows + 4096) if level in levels else 0 for level in range(len(row_bytes))
        ]
    if essential:
        available = budget_bytes * (1 - _MIN_OUTPUT_SHARE) if optional else budget_bytes
        count = min(required_rows, int(available // sum(row_bytes[level] for level in essential)))
        for level in essential:
            rows[level] = count
            budget_bytes -= count * row_bytes[level]
    for level in optional:
        rows[level] = min(required_rows, budget_bytes // row_bytes[level])
        budget_bytes -= rows[level] * row_bytes[level]
    return rows
