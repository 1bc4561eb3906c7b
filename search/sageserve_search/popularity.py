"""The most popular of an index's items, kept current without sorting them all."""

import numpy as np

from sageserve_kernels.arrays import Doubles, Ints
from sageserve_search.filters import Mask

_TOP_SLOT_COUNT = 2048


class PopularityIndex:
    """Every slot whose key is above the threshold is in `_top_slots`, which is in descending order of key."""

    def __init__(self) -> None:
        self._keys: Doubles = np.empty(0)  # by slot; -inf for an item with no links
        self._top_slots: Ints = np.empty(0, np.int64)
        self._threshold = -np.inf

    def set_keys(self, slots: Ints, keys: Doubles) -> None:
        if (required := slots.max(initial=-1) + 1) > len(self._keys):
            self._keys = np.append(self._keys, np.full(required * 5 // 4 + 64 - len(self._keys), -np.inf))
        is_affected = np.maximum(self._keys[slots], keys) > self._threshold
        self._keys[slots] = keys
        if is_affected.any():
            self._top_slots = self._sort_slots(np.union1d(self._top_slots, slots[is_affected]), self._threshold)
            if len(self._top_slots) > _TOP_SLOT_COUNT:
                self._threshold = self._keys[self._top_slots[_TOP_SLOT_COUNT]]
                self._top_slots = self._top_slots[:_TOP_SLOT_COUNT]

    def find_top_slots(self, count: int, mask: Mask | None) -> Ints:
        """Return up to `count` slots that `mask` allows, the most popular first."""
        slots = self._top_slots[mask.contains(self._top_slots)] if mask else self._top_slots
        if len(slots) < count and self._threshold > -np.inf:
            slots = np.flatnonzero(mask.to_array(len(self._keys)) if mask else self._keys > -np.inf)
            if len(slots) > count:
                slots = slots[np.argpartition(-self._keys[slots], count)[:count]]
            slots = self._sort_slots(slots, -np.inf)
        return slots[:count]

    def _sort_slots(self, slots: Ints, threshold: float) -> Ints:
        slots = slots[self._keys[slots] > threshold]
        return slots[np.argsort(-self._keys[slots], kind="stable")]
