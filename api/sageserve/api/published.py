"""A model that has just become a version."""

from dataclasses import dataclass, field
from typing import Self

from sageserve.api.rollout import promote
from sageserve.api.store_settings import StoreLike
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore


@dataclass(frozen=True)
class Published:
    version: int
    model: Model = field(repr=False)
    versions: ModelStore = field(repr=False)

    def promote(self, new_graph: bool = False, *, store: StoreLike | None = None, graph: str | None = None) -> Self:
        """Make it the served version, if it fits the stored graph. The first version is served without this."""
        promote(self.versions, self.version, new_graph, store, graph)
        return self

    def _repr_html_(self) -> str:
        from sageserve_training.report import render_curves

        promoted = self.versions.get_promoted_version()
        served = "is served" if promoted == self.version else f"is not served until it is promoted; {promoted} is"
        return f"<p>Version {self.version} {served}.</p>{render_curves(self.model)}"
