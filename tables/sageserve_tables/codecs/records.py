"""A staged graph of records as updates or as bulk-load batches. Nodes come before edges."""

from collections.abc import Iterator
from itertools import chain

from sageserve_graph_store.bulk_edits import create_bulk_batches
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.edits import Edits, Link, Row
from sageserve_graph_store.mutation_types import ADD_WEIGHT_IF_NEWER, RAISE_WEIGHT
from sageserve_graph_store.update import Update
from sageserve_tables.codecs import batch_sizes
from sageserve_tables.sources.record_dump import RecordDumpSource
from sageserve_tables.staging import StagedGraph
from sageserve_tables.staging_database import format_sql_list

_NODES = "SELECT encode(id), kind, value_offset, value_length, time, NULL FROM node_rows"
_NODES_WITH_KEYS = """
SELECT encode(id), kind, value_offset, value_length, n.time, keys FROM node_rows n
LEFT JOIN (
    SELECT source AS id, list({{'relation': relation, 'target': encode(target), 'weight': weight}}) AS keys
    FROM occurrences WHERE {is_key} GROUP BY 1
) USING (id)
"""
_EDGES = """
SELECT relation, encode(source), encode(target), weight, time FROM {table}
ANTI JOIN (FROM occurrences WHERE {is_key}) USING (relation, source, target) ORDER BY relation, source, target, time
"""
# Where a relation accumulates, only the occurrences after a pair's stored time are new.
_EDGES_AND_INCREMENTS = """(
SELECT relation, source, target, weight, time FROM edges WHERE relation NOT IN {relations} UNION ALL
SELECT relation, source, target, weight, time FROM occurrences WHERE relation IN {relations}
)"""


def generate_updates(staged: StagedGraph) -> Iterator[Update]:
    """A row replaces the columns and the keys that its table has, and leaves the others unchanged."""
    is_key, accumulation = "is_key", ADD_WEIGHT_IF_NEWER
    if isinstance(staged.source, RecordDumpSource):  # its edges from keys are among the other edges
        accumulation = RAISE_WEIGHT
        key_relations = [index for index, relation in enumerate(staged.schema.relations) if relation.key_column]
        is_key = f"relation IN {format_sql_list(key_relations)}"
    # A key's target may be a later row, so links follow in a second pass. They stay attached to their rows, since
    # a row that is older than the stored one must not link.
    statement = _NODES_WITH_KEYS.format(is_key=is_key)
    clock = staged.clock_state.clock  # is set first, so that it does not depend on the order of the rows
    # A blank node of a timed kind is left to the link that names it, since a row would be given a default time.
    timed = format_sql_list([index for index, kind in enumerate(staged.schema.kinds) if kind.timed])
    not_blank = f"{statement} WHERE n.time IS NOT NULL OR kind NOT IN {timed}"
    for edits in _batch_rows(_read_rows(staged, not_blank, with_links=False)):
        yield Update(edits=edits._replace(clock=clock))
    for edits in _batch_rows(_read_rows(staged, f"{statement} WHERE keys IS NOT NULL", with_links=True)):
        yield Update(edits=edits, counted=False)
    table = _EDGES_AND_INCREMENTS.format(relations=format_sql_list(staged.schema.list_accumulating_relations()))
    for links in _read_links(staged, table, is_key, batch_sizes.ITEMS_PER_UPDATE):
        yield Update(edits=Edits(links=links, clock=clock, accumulation=accumulation))


def generate_bulk_batches(staged: StagedGraph) -> Iterator[BulkLoadBatch]:
    node_pages = _batch_rows(_read_rows(staged, _NODES, with_links=False))
    link_pages = _read_links(staged, "edges", "false", batch_sizes.HALF_EDGES_PER_BULK_BATCH // 2)
    edge_pages = (Edits(links=links, all_new=True) for links in link_pages)
    return create_bulk_batches(staged.schema, chain(node_pages, edge_pages), staged.clock_state)


def _read_links(staged: StagedGraph, table: str, is_key: str, page_size: int) -> Iterator[list[Link]]:
    """Yield all edges of `table` but those for which the SQL condition `is_key` holds."""
    for batch in staged.database.query(_EDGES.format(table=table, is_key=is_key), page_size):
        yield list(map(Link, *(column.to_pylist() for column in batch.columns), strict=True))


def _read_rows(staged: StagedGraph, statement: str, with_links: bool) -> Iterator[tuple[Row, int]]:
    """Yield each row with the size of its record. A row `with_links` has its keys and their links, and no cells."""
    provided = staged.source.list_provided_fields()
    is_featureless = [kind.name in staged.schema.featureless_kinds for kind in staged.schema.kinds]
    for batch in staged.database.query(statement, batch_sizes.RECORDS_PER_UPDATE):
        for node, kind, offset, length, time, key_edges in zip(*(column.to_pylist() for column in batch.columns)):
            if offset is None:  # only an edge names it, so it must not clear the stored cells
                yield Row(node, kind, None if is_featureless[kind] else set(), time=time), 0
                continue
            links = [Link(each["relation"], node, each["target"], each["weight"]) for each in key_edges or ()]
            keys: dict[int, list[bytes]] = {relation: [] for relation in provided[kind].key_relations}
            for link in links:
                keys[link.relation].append(link.target)
            if with_links:
                yield Row(node, kind, None, b"", time, keys, links), length
            else:
                cells = staged.database.read_value(offset, length)
                yield Row(node, kind, provided[kind].columns, cells, time, keys), length


def _batch_rows(sized_rows: Iterator[tuple[Row, int]]) -> Iterator[Edits]:
    rows = []
    byte_count = 0
    for row, size in sized_rows:
        rows.append(row)
        byte_count += size
        if byte_count > batch_sizes.BYTES_PER_UPDATE or len(rows) == batch_sizes.RECORDS_PER_UPDATE:
            yield Edits(rows)
            rows = []
            byte_count = 0
    if rows:
        yield Edits(rows)
