"""Adding a node with blank columns for each id that a key or an edge names, and that its kind's table lacks."""

from sageserve.errors import quote
from sageserve_graph_store.schema import Schema
from sageserve_tables.staging_database import StagingDatabase, format_sql_list

# A key column is refused if it matches a smaller share both of its own distinct keys and of the table's ids.
MIN_MATCH_SHARE = 0.1
# A small addition to a stored graph may name only new ids.
_MIN_UNMATCHED_KEYS_IN_UPDATE = 20


def is_plausible_match(match_count: int, key_count: int, id_count: int) -> bool:
    """Whether `match_count` common values of `key_count` distinct keys and `id_count` ids are enough for a link."""
    return match_count >= MIN_MATCH_SHARE * key_count or match_count > MIN_MATCH_SHARE * id_count


def add_blank_nodes(database: StagingDatabase, schema: Schema, has_stored_graph: bool) -> int:
    """Move the ids of implicit kinds from the table `unknown` to `node_rows`, and return their number."""
    endpoint_kinds = [(schema.kind_numbers[each.source], schema.kind_numbers[each.target]) for each in schema.relations]
    implicit = [index for index, kind in enumerate(schema.kinds) if kind.implicit]
    if not implicit:
        return 0
    endpoints = " UNION ALL ".join(
        f"""SELECT location, relation, {side} AS side, {column} AS id,
                   {[kinds[side] for kinds in endpoint_kinds]}[relation + 1] AS kind FROM edge_rows"""
        for side, column in enumerate(("source", "target"))
    )
    database.execute(
        f"""CREATE TABLE named_ids AS SELECT relation, side, kind, id, min(location) AS location
            FROM ({endpoints}) WHERE kind IN {format_sql_list(implicit)} GROUP BY ALL"""
    )
    _reject_unmatched_keys(database, schema, has_stored_graph)
    unknown_count = database.count_rows("unknown")
    database.execute(
        """INSERT INTO node_rows (location, kind, id)
           SELECT min(location), kind, id FROM named_ids SEMI JOIN unknown USING (id) GROUP BY kind, id;
           DELETE FROM unknown WHERE id IN (SELECT id FROM named_ids); DROP TABLE named_ids"""
    )
    return unknown_count - database.count_rows("unknown")


def _reject_unmatched_keys(database: StagingDatabase, schema: Schema, has_stored_graph: bool) -> None:
    for relation_index, kind_index, key_count, unknown_count, location, node in database.execute(
        """SELECT relation, kind, count(*), count(u.id),
                  min(location) FILTER (u.id IS NOT NULL), arg_min(u.id, location)
           FROM named_ids LEFT JOIN unknown u USING (id) GROUP BY relation, side, kind HAVING count(u.id) > 0
           ORDER BY relation, side"""
    ):
        match_count = key_count - unknown_count
        rows = f"node_rows WHERE kind = {kind_index}"
        if has_stored_graph:
            is_plausible = match_count > 0 or key_count < _MIN_UNMATCHED_KEYS_IN_UPDATE
        else:
            is_plausible = is_plausible_match(match_count, key_count, database.count_rows(rows))
        if not is_plausible:
            example = database.query_first(f"SELECT location, id FROM {rows}")
            raise database.create_error(
                location,
                f"{quote(schema.relations[relation_index].name)} names {quote(node)}, which is not a node. Only "
                f"{match_count:,} of its {key_count:,} distinct keys are ids of {schema.kinds[kind_index].describe()}"
                f"{f', such as {quote(example[1])}' if example else ''}. Check the key's column and kind, and the "
                "table's `id`. Or add the nodes, or pass `drop_dangling`.",
            )
