"""The SQL that turns staged rows into one graph: each node once with its time, and each occurrence of each edge."""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sageserve.errors import quote
from sageserve_graph_store import records
from sageserve_graph_store.clock import (
    MAX_DATE_SKEW,
    NO_CLOCK,
    ClockState,
    observe_unordered_times,
    read_system_time,
)
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.store import GraphStore, Query
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_tables.blank_nodes import add_blank_nodes
from sageserve_tables.staging_database import StagingDatabase, format_sql_list
from sageserve_tables.summary import Summary

_IDS_PER_READ = 5000
_RECORDS_PER_READ = 512


class ExistingGraph(NamedTuple):
    """The graph that the rows will be added to."""

    contains: Callable[[list[bytes]], list[bool]]
    read_times: Callable[[list[bytes]], list[int | None]] = lambda ids: [None] * len(ids)  # None if it is not stored
    clock_state: ClockState = NO_CLOCK

    @classmethod
    def from_store(cls, store: GraphStore) -> ExistingGraph:
        def read_times(ids: list[bytes]) -> list[int | None]:
            times = [records.decode_time(each) if each else None for each in store.read(Query(features=ids)).features]
            return [None if time == NO_TIME else time for time in times]

        return cls(lambda ids: store.read(Query(exists=ids)).exists, read_times, store.ensure_applied().clock_state)


class RowMerger:
    def __init__(
        self, database: StagingDatabase, schema: Schema, summary: Summary, existing: ExistingGraph | None
    ) -> None:
        self._database = database
        self._schema = schema
        self._summary = summary
        self._accumulates = f"relation IN {format_sql_list(schema.list_accumulating_relations())}"
        self._existing = existing
        self.clock_state = existing.clock_state if existing else NO_CLOCK  # after `merge`, with the rows stored

    def merge(self, drop_dangling: bool, has_weights: bool) -> None:
        """Replace `edge_rows` by `occurrences` and `edges`, and add the counts to the summary."""
        self._deduplicate_nodes()
        self._add_featureless_nodes()
        self._check_unicode_forms()
        self._handle_dangling_edges(drop_dangling)
        if self._schema.timed:
            self._fill_missing_times()
        self._deduplicate_edges(has_weights)
        self._count_nodes_and_edges()

    def _deduplicate_nodes(self) -> None:
        """Move all but each node's latest row to `earlier_rows`. Two latest rows must be identical."""
        database = self._database
        database.execute(
            """CREATE TABLE repeats AS
               WITH repeated AS (FROM node_rows WHERE id IN (SELECT id FROM node_rows GROUP BY id HAVING count(*) > 1)),
               keys AS (SELECT location, bit_xor(hash(relation, target)) AS keys FROM edge_rows
                        WHERE is_key AND location IN (SELECT location FROM repeated) GROUP BY location)
               SELECT location, id, time, hash(value_hash, labels, number, split, keys) AS digest,
                      row_number() OVER (PARTITION BY id ORDER BY time DESC NULLS FIRST, location) AS rank
               FROM repeated LEFT JOIN keys USING (location)"""
        )
        self._summary.repeated_nodes = database.count_rows("repeats WHERE rank > 1")
        if not self._summary.repeated_nodes:
            return
        if conflict := database.query_first(
            """SELECT b.location, a.id, a.location FROM repeats a JOIN repeats b USING (id)
               WHERE a.rank = 1 AND a.time IS NOT DISTINCT FROM b.time AND a.digest != b.digest"""
        ):
            location, node, first_location = conflict
            cause = f"the id {quote(node)} has other values in {database.format_location(first_location)}."
            raise database.create_error(location, f"{cause} Keep one of the two.")
        database.execute(
            """INSERT INTO earlier_rows FROM node_rows WHERE location IN (
                   SELECT max(location) FROM repeats WHERE time IS NOT NULL GROUP BY id, time HAVING min(rank) > 1);
               INSERT INTO earlier_keys SELECT relation, source, target, r.time
               FROM edge_rows JOIN earlier_rows r USING (location) WHERE is_key AND source != target GROUP BY ALL"""
        )
        self._summary.earlier_rows = database.count_rows("earlier_rows")
        superseded = "location IN (SELECT location FROM repeats WHERE rank > 1)"
        database.execute(
            f"DELETE FROM node_rows WHERE {superseded}; DELETE FROM edge_rows WHERE is_key AND {superseded}"
        )

    def _add_featureless_nodes(self) -> None:
        relations = self._schema.relations
        for kind_index, kind in enumerate(self._schema.kinds):
            endpoints = [
                f"""SELECT location, {endpoint} AS id FROM edge_rows
                    WHERE source != target AND relation IN {format_sql_list(indices)}"""
                for endpoint in ("source", "target")
                if (indices := [index for index, each in enumerate(relations) if getattr(each, endpoint) == kind.name])
            ]
            if kind.name in self._schema.featureless_kinds and endpoints:
                self._database.execute(
                    f"""INSERT INTO node_rows (location, kind, id) SELECT min(location), {kind_index}, id
                        FROM ({" UNION ALL ".join(endpoints)}) ANTI JOIN node_rows USING (id) GROUP BY id"""
                )

    def _check_unicode_forms(self) -> None:
        """Ids are compared exactly, so one name in two normalization forms would silently be two nodes."""
        database = self._database
        non_ascii = " UNION ALL ".join(
            f"SELECT location, {column} AS id FROM {table} WHERE strlen({column}) != length({column})"
            for table, column in (("node_rows", "id"), ("edge_rows", "source"), ("edge_rows", "target"))
        )
        database.execute(
            f"CREATE TABLE non_ascii AS SELECT min(location) AS location, id FROM ({non_ascii}) GROUP BY id"
        )
        remedy = "Convert all ids to one form, such as NFC."
        if conflict := database.query_first(
            "SELECT max(location), min(location), min(id) FROM non_ascii GROUP BY nfc_normalize(id) HAVING count(*) > 1"
        ):
            last, first, node = conflict
            cause = f"the id {quote(node)} is in another Unicode form than in {database.format_location(first)}."
            raise database.create_error(last, f"{cause} {remedy}")
        if not self._existing:
            return
        contains = self._existing.contains
        for batch in database.query("FROM non_ascii", _IDS_PER_READ):
            variants = [
                (location, node.encode(), variant.encode())
                for location, node in zip(batch[0].to_pylist(), batch[1].to_pylist())
                for variant in {unicodedata.normalize("NFC", node), unicodedata.normalize("NFD", node)} - {node}
            ]
            for (location, node, _), is_stored in zip(variants, contains([variant for _, _, variant in variants])):
                if is_stored and not contains([node])[0]:
                    cause = f"the graph has the id {quote(node)} in another Unicode form."
                    raise database.create_error(location, f"{cause} {remedy}")

    def _handle_dangling_edges(self, drop_dangling: bool) -> None:
        database = self._database
        database.execute("CREATE TABLE unknown (id VARCHAR)")
        unlisted = " UNION ".join(
            f"SELECT {column} FROM edge_rows ANTI JOIN node_rows ON {column} = id" for column in ("source", "target")
        )
        for (ids,) in database.query(unlisted, _IDS_PER_READ):
            if self._existing:
                ids = ids.filter(~np.array(self._existing.contains(ids.cast(pa.binary()).to_pylist())))
            database.insert("unknown", ids)
        if not drop_dangling and database.count_rows("unknown"):
            self._summary.blank_nodes = add_blank_nodes(database, self._schema, self._existing is not None)
        if not database.count_rows("unknown"):
            return
        dangling = "edge_rows WHERE source IN (FROM unknown) OR target IN (FROM unknown)"
        dangling_count = database.count_rows(dangling)
        self._summary.dangling_edges += dangling_count
        if not drop_dangling:
            location, node = database.query_first(
                f"SELECT location, if(source IN (FROM unknown), source, target) FROM {dangling}"
            )
            raise database.create_error(
                location,
                f"the edge names {quote(node)}, which is not a node ({dangling_count:,} such edges). "
                "Add the nodes, or pass `drop_dangling`. (If this row is a header, name its columns with "
                "`source_column` and `target_column`.)",
            )
        database.execute(f"DELETE FROM {dangling}")

    def _fill_missing_times(self) -> None:
        """A row with no time gets its stored time, or else that of its `time_from` row, or else one after the clock.

        A key's edge gets the time of its row. A blank node, which only a link has created, keeps having no time.
        """
        schema, database = self._schema, self._database
        is_timed = f"kind IN {format_sql_list([index for index, kind in enumerate(schema.kinds) if kind.timed])}"
        implicit = format_sql_list([index for index, kind in enumerate(schema.kinds) if kind.implicit])
        is_blank = f"""kind IN {implicit} AND coalesce(value_length, 0) = 0
                       AND id NOT IN (SELECT source FROM edge_rows WHERE is_key)"""
        parent_relations = [
            index
            for index, relation in enumerate(schema.relations)
            if relation.key_column
            and relation.key_column == schema.kinds[schema.kind_numbers[relation.source]].time_from
        ]
        parent_edges = f"edge_rows WHERE is_key AND relation IN {format_sql_list(parent_relations)}"
        database.execute("CREATE TABLE stored_times (id VARCHAR, time BIGINT)")
        if self._existing:
            required = (
                f"SELECT id FROM node_rows WHERE time IS NULL AND {is_timed} UNION SELECT target FROM {parent_edges}"
            )
            for (ids,) in database.query(required, _RECORDS_PER_READ):
                times = self._existing.read_times(ids.cast(pa.binary()).to_pylist())
                database.insert("stored_times", ids, pa.array(times, pa.int64()))
        database.execute(
            "UPDATE node_rows n SET time = s.time FROM stored_times s WHERE n.id = s.id AND n.time IS NULL"
        )
        known_times = "SELECT id, time FROM node_rows UNION ALL FROM stored_times"
        for _ in parent_relations:  # bounds the length of a chain of parents
            database.execute(
                f"""UPDATE node_rows n SET time = parent.time
                    FROM (SELECT source, max(k.time) AS time
                          FROM (FROM {parent_edges}) JOIN ({known_times}) k ON target = k.id GROUP BY 1) parent
                    WHERE n.id = parent.source AND n.time IS NULL"""
            )
        clock = self._compute_clock_state().clock
        default_time = 1 if clock == NO_TIME else clock + 1
        timed_relations = format_sql_list([index for index, each in enumerate(schema.relations) if each.timed])
        database.execute(
            f"""UPDATE node_rows SET time = {default_time} WHERE time IS NULL AND {is_timed} AND NOT ({is_blank});
                UPDATE edge_rows e SET time = n.time FROM node_rows n WHERE e.is_key AND e.source = n.id;
                UPDATE edge_rows SET time = {default_time} WHERE time IS NULL AND relation IN {timed_relations}"""
        )
        self.clock_state = self._compute_clock_state()

    def _compute_clock_state(self) -> ClockState:
        """Only two staged times decide it: the two largest counters, or the dates on either side of the future."""
        times = "(SELECT time FROM node_rows UNION ALL SELECT time FROM edge_rows WHERE source != target)"
        if self._schema.counted_time:
            is_future = f"time = (SELECT max(time) FROM {times})"
        else:
            is_future = f"time > {read_system_time(self._schema) + MAX_DATE_SKEW}"
        decisive_times = self._database.query_first(
            f"SELECT max(time) FILTER (NOT {is_future}), min(time) FILTER ({is_future}) FROM {times}"
        )
        provided = np.array([time for time in decisive_times if time is not None], np.int64)
        return observe_unordered_times(self._schema, self.clock_state, provided)

    def _deduplicate_edges(self, has_weights: bool) -> None:
        schema, database = self._schema, self._database
        self._create_occurrences(has_weights)
        weight = self._choose_weight("sum(weight)", "arg_max_null(weight, coalesce(time, 0))")
        database.execute(
            f"""CREATE TABLE edges AS
               SELECT relation, source, target, max(time) AS time, {weight} AS weight
               FROM occurrences GROUP BY 1, 2, 3"""
            if schema.timed
            else "CREATE VIEW edges AS FROM occurrences"
        )
        if conflict := database.query_first(
            "SELECT last, first, relation, source, target FROM occurrences WHERE has_conflict AND time IS NULL"
        ):
            last, first, relation, source, target = conflict
            direction = (
                "" if schema.relations[relation].directed else " If each direction has its own, pass `directed`."
            )
            raise database.create_error(
                last,
                f"the edge between {quote(source)} and {quote(target)} is given with different weights, first in "
                f'{database.format_location(first)}. Keep one, or add them up with repeats = "sum" in a graph.toml.'
                f"{direction}",
            )
        self._summary.self_loops = database.count_rows("edge_rows WHERE source = target")
        self._summary.accumulated_edges, self._summary.repeated_edges = (
            database.count_rows(f"edge_rows WHERE source != target AND {condition}")
            - database.count_rows(f"edges WHERE {condition}")
            for condition in (self._accumulates, f"NOT {self._accumulates}")
        )
        database.execute("DROP TABLE edge_rows")

    def _choose_weight(self, total: str, latest: str) -> str:
        """Return the SQL aggregate for a group's weight: `total` if its relation accumulates, and else `latest`."""
        if not self._schema.list_accumulating_relations():
            return latest
        return f"if(min({self._accumulates}), least({total}, {np.finfo(np.float32).max})::FLOAT, {latest})"

    def _create_occurrences(self, has_weights: bool) -> None:
        """Group `edge_rows` by relation, endpoints and time. A column that must be constant is only in the view."""
        schema = self._schema
        symmetric = format_sql_list([index for index, is_symmetric in enumerate(schema.symmetric) if is_symmetric])
        is_swapped = f"relation IN {symmetric} AND target < source"
        # Each column's expression, whether it can vary, and otherwise its value.
        columns = {
            "relation": ("relation", len(schema.relations) > 1, "0"),
            "source": (f"if({is_swapped}, target, source)", True, ""),
            "target": (f"if({is_swapped}, source, target)", True, ""),
            "time": ("time", schema.timed, "NULL::BIGINT"),
            "is_key": ("bool_or(is_key)", any(each.key_column for each in schema.relations), "false"),
            "weight": (self._choose_weight("sum(coalesce(weight, 1))", "max(weight)"), has_weights, "NULL::FLOAT"),
            "first": ("min(location)", has_weights, "0"),
            "last": ("max(location)", has_weights, "0"),
            "has_conflict": (f"min(weight) != max(weight) AND NOT min({self._accumulates})", has_weights, "false"),
        }
        stored = {name: expression for name, (expression, varies, _) in columns.items() if varies}
        constants = [f"{value} AS {name}" for name, (_, varies, value) in columns.items() if not varies]
        self._database.execute(
            f"""CREATE TABLE grouped_edges ({", ".join(stored)}) AS
                    SELECT {", ".join(stored.values())} FROM edge_rows WHERE source != target GROUP BY ALL;
                CREATE VIEW occurrences AS SELECT {", ".join(["*", *constants])} FROM grouped_edges"""
        )

    def _count_nodes_and_edges(self) -> None:
        summary, schema = self._summary, self._schema
        by_kind, by_relation = (
            dict(self._database.execute(f"SELECT {column}, count(*) FROM {table} GROUP BY 1 ORDER BY 1"))
            for column, table in (("kind", "node_rows"), ("relation", "edges"))
        )
        summary.nodes, summary.edges = sum(by_kind.values()), sum(by_relation.values())
        if not schema.is_dense:
            summary.kinds = {schema.kinds[index].name: count for index, count in by_kind.items()} or {"": 0}
            summary.relations = {schema.relations[index].name: count for index, count in by_relation.items()}
