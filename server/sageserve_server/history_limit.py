"""How much history the served models read, which expiry must not remove."""

from contextlib import suppress
from typing import NamedTuple

from sageserve.errors import ModelError, ModelNotFoundError
from sageserve_graph_store.timestamps import END_OF_TIME, NO_TIME
from sageserve_model_store.spec import ModelSpec
from sageserve_model_store.versions import ModelStore


class HistoryLimit(NamedTuple):
    keep: int  # in microseconds, or END_OF_TIME if the model reads all history
    version: int

    def compute_cutoff(self, clock: int) -> int:
        """Return the time before which the model reads nothing."""
        return max(NO_TIME, clock - self.keep) if self.keep != END_OF_TIME else NO_TIME


def reads_history(spec: ModelSpec) -> bool:
    return any(side.timed for kind in spec.kinds for side in kind.sides)


class HistoryLimits:
    def __init__(self, model_store: ModelStore) -> None:
        self._model_store = model_store
        self._specs: dict[int, ModelSpec] = {}

    def find_max_limit(self, served_specs: dict[int, ModelSpec]) -> HistoryLimit | None:
        """Return the limit of the model that reads furthest back, or None if none reads history.

        Besides `served_specs`, by version, it covers the versions that other workers have loaded, and the promoted
        one, which this process may not have loaded yet.
        """
        versions = self._model_store.list_loaded_versions()
        with suppress(ModelError, ModelNotFoundError):
            versions.append(self._model_store.get_promoted_version())
        specs = dict(served_specs)
        for version in set(versions) - specs.keys():
            with suppress(ModelError, ModelNotFoundError):  # no server can open it either
                specs[version] = self._specs.get(version) or self._model_store.load(version).spec
        self._specs = specs
        limits = [
            HistoryLimit(spec.keep or END_OF_TIME, version) for version, spec in specs.items() if reads_history(spec)
        ]
        return max(limits, default=None)
