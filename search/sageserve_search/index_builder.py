"""Builds a vector index from the stored nodes that a model's searches may return."""

from collections.abc import Callable, Iterator

import numpy as np

from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_engine.engine import Engine
from sageserve_engine.request import StoredPage
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.snapshot import scan_distinct_ids
from sageserve_graph_store.store import Query
from sageserve_kernels.ids import Ids
from sageserve_model_store.link_scores import get_recommended_relation, mask_learned_ids
from sageserve_model_store.model import Model
from sageserve_model_store.ranking.activity import AS_ITEM, LINK_COUNT, compute_popularity_keys
from sageserve_search.vector_index import TUNING_QUERIES, VectorIndex, estimate_index_bytes, sample_ids

PAGE_SIZE = 256
_MAX_NEW_ITEM_LINKS = 9


def get_search_prefixes(engine: Engine) -> tuple[bytes, bytes]:
    return get_model_prefixes(engine.model, engine.graph.header.schema)


def get_model_prefixes(model: Model, schema: Schema) -> tuple[bytes, bytes]:
    """Return the id prefixes of the model's queries and of its matches. Both are empty unless it is a recommender."""
    name = get_recommended_relation(model)
    if name not in schema.relation_numbers:
        return b"", b""
    relation = schema.relations[schema.relation_numbers[name]]
    source, target = (schema.kinds[schema.kind_numbers[kind]].prefix for kind in (relation.source, relation.target))
    return source.encode(), target.encode()


def build_index(
    engine: Engine, budget_bytes: int, should_continue: Callable[[float], bool], as_of: str = ""
) -> VectorIndex | None:
    """Build the index. `should_continue` receives the progress, from 0 to 1. If it returns False, return None."""
    query_prefix, match_prefix = get_search_prefixes(engine)
    all_ids = [node for page in scan_distinct_ids(engine.graph.store) for node in page]
    ids = [node for node in all_ids if node.startswith(match_prefix)]
    queries = sample_ids([node for node in all_ids if node.startswith(query_prefix)] or ids, TUNING_QUERIES)
    return index_nodes(engine, ids, queries, budget_bytes, should_continue, as_of)


def index_nodes(
    engine: Engine,
    ids: list[bytes],
    queries: list[bytes],
    budget_bytes: int,
    should_continue: Callable[[float], bool],
    as_of: str = "",
) -> VectorIndex | None:
    """As `build_index`, for the matches `ids`. An approximate index is tuned for the sample `queries`."""
    dimension = engine.model.spec.dimension
    if (required_bytes := estimate_index_bytes(len(ids), dimension)) > budget_bytes:
        raise PreconditionError(
            f"An index of {len(ids):,} nodes needs {required_bytes / 1e6:,.0f} MB in each worker, and has "
            f"{budget_bytes / 1e6:,.0f} MB. Raise `search_memory`."
        )
    by_dot = bool(get_recommended_relation(engine.model))
    index = VectorIndex(len(ids), dimension, budget_bytes, by_dot, engine.graph.header.schema)
    if not index.is_exact:
        training_ids = index.sample_training_ids(ids)
        pages = [
            vectors for _, vectors, _ in embed_stored_nodes(engine, training_ids, as_of, lambda: should_continue(0))
        ]
        if not should_continue(0):
            return None
        index.train(pages)
    for start in range(0, len(ids), PAGE_SIZE):
        if not should_continue(start / len(ids)):
            return None
        reindex_nodes(index, engine, ids[start : start + PAGE_SIZE], as_of)
    if not index.is_exact:
        index.tune(np.concatenate([vectors for _, vectors, _ in embed_stored_nodes(engine, queries, as_of)]))
    return index


def reindex_nodes(index: VectorIndex, engine: Engine, ids: list[bytes], as_of: str = "") -> None:
    """Store the current vectors of `ids` in `index`, and remove the ids that no longer have one."""
    missing_ids = set(ids)
    ranker = engine.model.spec.ranker
    for page in embed_stored_nodes(engine, ids, as_of, ranks=bool(ranker)):
        known_ids, vectors, summaries = page
        records = engine.graph.store.read(Query(features=known_ids)).features if index.attributes.needs_records else ()
        popularity = compute_popularity_keys(ranker, summaries) if ranker else None
        index.put(known_ids, vectors, records, _mask_new_items(engine, page), popularity)
        missing_ids.difference_update(known_ids)
    index.remove(missing_ids)


def _mask_new_items(engine: Engine, page: StoredPage) -> list[bool]:
    """A recommender's item is new if the model has no vector for its id, and it has few links."""
    if not get_recommended_relation(engine.model):
        return []
    kind_name = get_search_prefixes(engine)[1].decode().removesuffix(":")
    is_new = ~mask_learned_ids(engine.model, kind_name, Ids.from_list(page.ids).compute_hashes())
    if engine.model.spec.ranker:
        is_new &= page.summaries[:, AS_ITEM][:, LINK_COUNT] <= _MAX_NEW_ITEM_LINKS
    return list(is_new.tolist())


def embed_stored_nodes(
    engine: Engine,
    ids: list[bytes],
    as_of: str = "",
    should_continue: Callable[[], bool] = lambda: True,
    ranks: bool = False,
) -> Iterator[StoredPage]:
    """Nodes that Embed would reject, such as too large a hub, are skipped."""
    for start in range(0, len(ids), PAGE_SIZE):
        if not should_continue():
            return
        page = ids[start : start + PAGE_SIZE]
        try:
            yield from list(engine.embed_stored_nodes(page, as_of, ranks))
        except InvalidInputError:
            if len(page) > 1:
                for half in (page[: len(page) // 2], page[len(page) // 2 :]):
                    yield from embed_stored_nodes(engine, half, as_of, ranks=ranks)
