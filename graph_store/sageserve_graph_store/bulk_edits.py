"""Resolving the rows and links of a graph that is being built, which needs no reads."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.clock import ClockState
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.edits import Edits
from sageserve_graph_store.mutation import MutationBuilder
from sageserve_graph_store.resolver.resolve import Delta, resolve_mutation
from sageserve_graph_store.resolver.stored_state import StoredState
from sageserve_graph_store.schema import Schema


def create_bulk_batches(schema: Schema, pages: Iterable[Edits], clock_state: ClockState) -> Iterator[BulkLoadBatch]:
    """Rows are new and, but for blank nodes, have their times. Links are new, and join rows that precede them."""
    head = Head.create_first("")._replace(clock=clock_state.clock)
    for page_schema, edits in _separate_blank_nodes(schema, pages):
        builder = MutationBuilder(page_schema)
        builder.add(edits._replace(all_new=True))
        mutation = builder.build()
        stored = StoredState(mutation.ids)
        stored.exists = np.ones(len(stored.hashes), np.bool_)
        stored.exists[stored.canonical[mutation.rows["node"]]] = False
        delta = resolve_mutation(page_schema, mutation, stored, head)
        assert isinstance(delta, Delta)
        directed = schema.is_dense and schema.relations[0].directed
        yield BulkLoadBatch.from_change(get_codec(schema).encode_change(delta), directed, clock_state)


def _separate_blank_nodes(schema: Schema, pages: Iterable[Edits]) -> Iterator[tuple[Schema, Edits]]:
    """A blank node of a timed kind is resolved as if its kind had no times, so that it is given no default time."""
    untimed = replace(schema, kinds=tuple(replace(kind, timed=False, time_from="") for kind in schema.kinds))
    is_timed = [kind.timed for kind in schema.kinds]
    for edits in pages:
        if any(is_timed) and (blank_rows := [row for row in edits.rows if row.time is None and is_timed[row.kind]]):
            yield untimed, Edits(blank_rows)
            edits = edits._replace(rows=[row for row in edits.rows if row.time is not None or not is_timed[row.kind]])
        yield schema, edits
