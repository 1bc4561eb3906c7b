"""The exponentially decayed counts of one process, and how workers share them with the supervisor."""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sageserve_kernels.arrays import Ints
from sageserve_model_store.drift.histograms import Counts
from sageserve_model_store.drift.values import Group

_MAX_VERSION_COUNT = 4


class GroupState(NamedTuple):
    names: tuple[str, ...]
    types: tuple[str, ...]
    histogram_columns: Ints
    training: Counts | None
    recent: Counts
    updated_at: float  # when rows were last added, by time.monotonic(), which all processes of a machine share

    def get_counts_at(self, time: float, half_life_seconds: float) -> Counts:
        return self.recent.scale(0.5 ** (max(0, time - self.updated_at) / half_life_seconds))


type DriftState = dict[tuple[int, Group], GroupState]  # by model version and group. It is never modified.


def merge_states(states: Iterable[DriftState], half_life_seconds: float) -> DriftState:
    """Return the sum of `states`, for the versions that were used most recently."""
    merged: DriftState = {}
    entries = sorted((entry for state in states for entry in state.items()), key=lambda entry: entry[1].updated_at)
    for key, added in entries:
        if earlier := merged.pop(key, None):
            added = added._replace(recent=added.recent.add(earlier.get_counts_at(added.updated_at, half_life_seconds)))
        merged[key] = added
    versions = list(dict.fromkeys(version for version, _ in reversed(merged)))[:_MAX_VERSION_COUNT]
    return {key: group_state for key, group_state in merged.items() if key[0] in versions}


def save_state(state: DriftState, directory: Path, pid: int) -> None:
    """`directory` is the supervisor's, and only its user can write to it."""
    path = get_state_path(directory, pid)
    path.with_suffix(".partial").write_bytes(pickle.dumps(state))
    path.with_suffix(".partial").replace(path)


def load_states(directory: Path) -> list[DriftState]:
    states = []
    for path in directory.glob("*.drift"):
        with suppress(FileNotFoundError):  # its worker has died
            states.append(pickle.loads(path.read_bytes()))
    return states


def get_state_path(directory: Path, pid: int) -> Path:
    return directory / f"{pid}.drift"
