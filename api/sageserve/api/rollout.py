"""Keeping the served model and the stored graph compatible, when either of them is changed."""

from contextlib import suppress
from dataclasses import replace

from sageserve.api.defaults import DEFAULT_STORE
from sageserve.api.store_settings import StoreLike, as_store
from sageserve.errors import GraphMissingError, InvalidInputError, ModelError, ModelNotFoundError
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.schema import Schema
from sageserve_model_store.model import Model
from sageserve_model_store.schema_binding import find_incompatibility
from sageserve_model_store.versions import ModelStore


def promote(
    versions: ModelStore,
    version: int,
    new_graph: bool = False,
    store: StoreLike | None = None,
    graph: str | None = None,
) -> None:
    """Promote `version` if it fits the stored graph or, where that is unknown, the promoted version's graph."""
    model = versions.load(version)
    if not new_graph:
        promoted = _load_if_usable(versions, None)
        if header := _read_served_header(store, graph, promoted):
            if error := find_incompatibility(model, header.schema):
                raise ModelError(
                    f"Version {version} does not fit the stored graph. {error} To promote it before the graph is "
                    "loaded, set `new_graph`."
                )
        elif promoted and (error := _find_conflict(model, promoted)):
            raise ModelError(
                f"Version {version} is for another graph than the promoted one. {error} If the graph was replaced, "
                "name it with `store`, or set `new_graph`."
            )
    versions.promote(version)


def require_servable(versions: ModelStore, stored: GraphHeader, replacement: GraphHeader) -> None:
    """Refuse a `replacement` on which a running server's model, and every other version, would fail."""
    for version in filter(versions.is_in_use, versions.list_versions()):
        model = _load_if_usable(versions, version)
        if (
            model
            and not find_incompatibility(model, stored.schema)
            and (error := find_incompatibility(model, replacement.schema))
        ):
            others = filter(None, (_load_if_usable(versions, other) for other in versions.list_versions()))
            if all(find_incompatibility(other, replacement.schema) for other in others):
                raise ModelError(
                    f"A server is serving model version {version}, which would not fit the new graph. {error} "
                    "To replace the graph anyway, set `new_graph`."
                )


def _load_if_usable(versions: ModelStore, version: int | None) -> Model | None:
    with suppress(ModelError, ModelNotFoundError):
        return versions.load(version)
    return None


def _read_served_header(store: StoreLike | None, graph: str | None, promoted: Model | None) -> GraphHeader | None:
    """With no `store`, the default one counts only if the promoted model fits it, since it may hold other data."""
    with suppress(GraphMissingError), as_store(store or DEFAULT_STORE, graph).opened() as opened:
        header = opened.read_header()
        if store or graph or (promoted and not find_incompatibility(promoted, header.schema)):
            return header
    return None


def _find_conflict(model: Model, promoted: Model) -> ModelError | None:
    """Return why no graph could serve both models. A schema may have grown since `promoted` was trained."""
    spec = promoted.spec
    if spec.feature_width:
        directed = bool(model.spec.directed if spec.directed is None else spec.directed)
        return find_incompatibility(model, Schema.create_dense(spec.feature_width, spec.feature_names, directed))
    if model.spec.feature_width:
        return ModelError("It takes plain rows of numbers, and the promoted one takes raw columns.")
    if "schema" not in promoted.provenance or "schema" not in model.provenance:
        return None
    schema, required = (Schema.from_json(each.provenance["schema"]) for each in (promoted, model))
    try:
        grown = schema.merge(replace(required, half_life=schema.half_life))
    except InvalidInputError as error:
        return ModelError(str(error))
    return find_incompatibility(model, grown)
