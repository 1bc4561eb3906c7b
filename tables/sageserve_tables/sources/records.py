"""Tables that are read as records, with kinds, relations and times."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import timestamps
from sageserve_graph_store.schema import (
    DENSE_RELATION,
    Kind,
    Relation,
    Repeats,
    Schema,
    format_names,
    normalize_column_name,
)
from sageserve_tables.config import GraphConfig
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.chunks import EdgeChunk, NodeChunk
from sageserve_tables.readers.id_cells import read_neighbor_edges
from sageserve_tables.readers.key_cells import read_key_links
from sageserve_tables.readers.record_nodes import ColumnErrorHandler, RecordChunk, RecordNodeTable
from sageserve_tables.readers.relation_table import RelationTable, group_by_relation
from sageserve_tables.sources.base import GraphSource, ProvidedFields


class RecordSource(GraphSource):
    def __init__(
        self,
        config: GraphConfig,
        options: DataOptions,
        known: Schema | None = None,
        replaced: Schema | None = None,
        needs_labels: bool = False,
        on_unreadable_column: ColumnErrorHandler | None = None,
    ) -> None:
        """Whatever is in `known`, the schema of a stored graph or a model, keeps its type and its index.

        A column of `replaced`, the schema that this data replaces, keeps its type unless `config` declares another.
        With `needs_labels`, a column such as `category` is the label if no other column is.
        """
        super().__init__(options)
        for guess_label in (False, True) if needs_labels else (False,):
            self._node_tables = [
                RecordNodeTable(section, file, options, guess_label, on_unreadable_column)
                for section in config.nodes
                for file in section.file
            ]
            self.has_labels = any(table.labels.labels for table in self._node_tables)
            if self.has_labels:
                break
        for table in self._node_tables:
            if len(table.section.file) > 1 and not table.id and table.section.id is None:
                raise InvalidInputError(f"The tables of {quote(table.section.name)} have no ids. Name them with id.")
        self.numbered_kinds = {table.section.name: table.table.file for table in self._node_tables if not table.id}
        self._numbered_rows_digest = hashlib.sha256()
        # The new relations that a task recommends, unless their tables have weights or declare `repeats`.
        self._countable_relations = {task.recommend for task in config.tasks} - set(
            known.relation_numbers if known else ()
        )

        kinds = self._infer_kinds(config, known, replaced)
        self._edge_tables: list[RelationTable] = []
        for section in config.edges:
            for file in section.file:
                self._edge_tables.append(edge_table := RelationTable(section, file, list(kinds), options))
                new_kinds = (name for name in edge_table.kinds if name is not None and name not in kinds)
                kinds |= {name: Kind(name, implicit=True) for name in new_kinds}
        self.first_edge_file = self._edge_tables[0].table.file if self._edge_tables else ""
        key_relations = {
            relation.name: relation
            for table in self._node_tables
            for relation in table.infer_relations(kinds[table.section.name].timed, bool(options.directed), known)
        }
        schema = Schema(tuple(kinds.values()), tuple(key_relations.values()), *self._infer_clock(config, known))
        self.schema = known.merge(schema) if known else schema
        self._validate_inherited_times()
        self._validate_composite_keys()
        self._summarize_columns()

    def read_chunks(self) -> Iterator[NodeChunk | EdgeChunk]:
        row_counts = Counter[int]()  # by kind
        for table in self._node_tables:
            kind_index = self.schema.kind_numbers[table.section.name]
            for chunk in table.read_chunks(self.schema.kinds[kind_index], row_counts[kind_index]):
                row_counts[kind_index] += len(chunk.nodes.rows)
                if not table.id:
                    self._update_digest(chunk)
                yield chunk.nodes._replace(kinds=kind_index)
                yield from self._read_node_edges(chunk)
            self.summary.blanks_filled += table.filled_blank_count
        for edge_table in self._edge_tables:
            section = edge_table.section
            template = Relation(
                section.name,
                "",
                "",
                bool(self.options.directed if section.directed is None else section.directed),
                date_column=edge_table.date_column,
                declared_untimed=edge_table.declared_untimed,
                repeats=section.repeats or "latest",
            )
            for edges in edge_table.read_chunks():
                yield from self._assign_relations(edges, template, section.repeats)

    def infer_repeats(self, has_repeats: Callable[[int], bool]) -> None:
        """A recommender learns repeat purchases from their counts, so those are kept by default."""
        relations = list(self.schema.relations)
        for index, relation in enumerate(relations):
            is_countable = relation.name in self._countable_relations and relation.timed and not relation.key_column
            if is_countable and has_repeats(index):
                relations[index] = replace(relation, repeats="count")
        self.schema = replace(self.schema, relations=tuple(relations))

    def get_content_digest(self) -> str:
        return self._numbered_rows_digest.hexdigest()

    def list_provided_fields(self) -> list[ProvidedFields]:
        schema = self.schema
        provided = [ProvidedFields(set(), set()) for _ in schema.kinds]
        for table in self._node_tables:
            kind_index = schema.kind_numbers[table.section.name]
            columns, key_relations = provided[kind_index]
            columns |= {
                index for index, column in enumerate(schema.kinds[kind_index].columns) if column in table.columns
            }
            key_relations |= {schema.relation_numbers[name] for name in table.relation_names}
        return provided

    def _infer_kinds(self, config: GraphConfig, known: Schema | None, replaced: Schema | None) -> dict[str, Kind]:
        """Return the kinds of `known`, of the node tables, and of their keys' targets."""
        kinds = {kind.name: kind for kind in (known.kinds if known else ())}
        replaced_kinds = {kind.name: kind for kind in (replaced.kinds if replaced else ())}
        for table in self._node_tables:
            previous = kinds.get(table.section.name)
            kind = table.infer_kind(previous, replaced_kinds.get(table.section.name))
            kinds[kind.name] = Schema((previous,)).merge(Schema((kind,))).kinds[0] if previous else kind
        names = [name for section in config.nodes for name in (section.name, *section.link_targets.values())]
        return kinds | {name: Kind(name, implicit=True) for name in names if name not in kinds}

    def _infer_clock(self, config: GraphConfig, known: Schema | None) -> tuple[int, bool]:
        """Return the half-life in microseconds, and whether times are counters."""
        counted = {table.counted for table in self._node_tables} | {table.counted for table in self._edge_tables}
        counted.discard(None)
        if len(counted) > 1:
            raise InvalidInputError("Some tables have dates as their times, and others counters. Use one sort for all.")
        is_counted = True in counted if counted else bool(known and known.counted_time)
        half_life = timestamps.parse_duration(config.half_life, "half_life", is_counted) if config.half_life else 0
        if half_life > timestamps.MAX_HALF_LIFE or (half_life and not counted and not (known and known.timed)):
            raise InvalidInputError("`half_life` needs data with times, and is at most 366d.")
        if known and known.timed and counted - {known.counted_time}:
            raise InvalidInputError("Of the graph and this data, one has dates as its times and the other counters.")
        return half_life, is_counted

    def _read_node_edges(self, chunk: RecordChunk) -> Iterator[EdgeChunk]:
        """Yield the edges of the key columns, and then those of the column of neighbours."""
        nodes, schema = chunk.nodes, self.schema
        for name, key_cells in chunk.keys.items():
            relation_index = schema.relation_numbers[name]
            relation = schema.relations[relation_index]
            prefix = schema.kinds[schema.kind_numbers[relation.target]].prefix
            indices, targets, null_token_count = read_key_links(nodes.file, nodes.rows, key_cells, relation, prefix)
            self.summary.null_keys += null_token_count
            sources = nodes.ids.take(indices)
            edges = EdgeChunk(nodes.file, nodes.rows[indices], sources, targets, origin=chunk.origin)
            yield edges._replace(relations=relation_index, from_keys=True)
        if chunk.neighbors is not None:
            template = Relation("", "", "", bool(self.options.directed))
            yield from self._assign_relations(read_neighbor_edges(nodes, chunk.neighbors), template)

    def _update_digest(self, chunk: RecordChunk) -> None:
        key_cells = [column.to_pylist() for column in chunk.keys.values()]
        self._numbered_rows_digest.update(b"".join(chunk.nodes.values) + repr(key_cells).encode())
        self._numbered_rows_digest.update(b"" if chunk.nodes.times is None else chunk.nodes.times.tobytes())

    def _assign_relations(
        self, chunk: EdgeChunk, template: Relation, declared_repeats: Repeats | None = None
    ) -> Iterator[EdgeChunk]:
        """Split the edges by relation. `template` has the attributes that their table declares."""
        chunk = self._drop_blank_endpoints(chunk)
        for (name, source, target), indices in group_by_relation(chunk, self.schema.kind_numbers):
            timed = chunk.times is not None
            relation = replace(template, name=name or template.name, source=source, target=target, timed=timed)
            relation_index, is_reversed = self._register_relation(relation)
            registered = self.schema.relations[relation_index]
            if declared_repeats not in (None, registered.repeats):
                raise InvalidInputError(
                    f"`repeats` is {quote(str(declared_repeats))}, but the graph or the model has "
                    f"{quote(registered.repeats)} for {quote(registered.name)}. Load with `replace`, and train again."
                )
            if declared_repeats or chunk.weights is not None:
                self._countable_relations.discard(registered.name)
            edges = chunk.take(indices)._replace(relations=relation_index)
            yield edges._replace(sources=edges.targets, targets=edges.sources) if is_reversed else edges

    def _register_relation(self, relation: Relation) -> tuple[int, bool]:
        """Find or add it in `schema`. Return its index, and whether `schema` has source and target swapped."""
        endpoints = relation.source, relation.target
        default_name = "_".join(endpoints) if relation.source else DENSE_RELATION
        names = (relation.name, f"{relation.name}_{default_name}") if relation.name else None
        matches = [
            (index, stored)
            for index, stored in enumerate(self.schema.relations)
            if (stored.name in names if names else not stored.key_column)
            and (stored.source, stored.target) in ([endpoints] if stored.directed else [endpoints, endpoints[::-1]])
        ]
        if len(matches) > 1 and not names:
            matches = [(index, stored) for index, stored in matches if stored.name == default_name]
            if not matches:
                raise InvalidInputError(
                    f"Several relations join {format_names(list(endpoints))}. Name one, in a graph.toml."
                )
        if matches:
            index, stored = matches[0]
            aligned = replace(relation, name=stored.name, source=stored.source, target=stored.target)
            self.schema = self.schema.merge(replace(self.schema, relations=(aligned,)))  # raises on a conflict
            return index, (stored.source, stored.target) != endpoints
        name = next(name for name in names or (default_name,) if name not in self.schema.relation_numbers)
        self.schema = replace(self.schema, relations=(*self.schema.relations, replace(relation, name=name)))
        return len(self.schema.relations) - 1, False

    def _validate_inherited_times(self) -> None:
        """In `time = "KEY.COLUMN"`, COLUMN must be the time column of the key's target kind."""
        schema = self.schema
        for table in (table for table in self._node_tables if table.time_from):
            key = table.section.name, table.time_from
            relation = next(each for each in schema.relations if (each.source, each.key_column) == key)
            parent = schema.kinds[schema.kind_numbers[relation.target]]
            column = (table.section.time or "").rpartition(".")[2]
            if not parent.timed or normalize_column_name(parent.time_column) not in ("", normalize_column_name(column)):
                raise InvalidInputError(
                    f"{quote(table.section.name)} takes its time from {quote(column)} of {parent.describe()}, which is "
                    "not that kind's own time."
                )

    def _validate_composite_keys(self) -> None:
        schema = self.schema
        for relation in (each for each in schema.relations if each.key_parts):
            target = schema.kinds[schema.kind_numbers[relation.target]]
            key, target_id = (
                [normalize_column_name(part.name) for part in parts] for parts in (relation.key_parts, target.id_parts)
            )
            is_reordered = key != target_id and sorted(key) == sorted(target_id) and relation.source != relation.target
            if target_id and (is_reordered or len(key) != len(target_id)):
                raise InvalidInputError(
                    f"The key {quote(relation.name)} has the `columns` {format_names(key)}; expected columns that "
                    f"match the `id` of {target.describe()} in number and order ({format_names(target_id)})."
                )

    def _summarize_columns(self) -> None:
        summary = self.summary
        tables: list[RecordNodeTable | RelationTable] = [*self._node_tables, *self._edge_tables]
        for table in tables:
            prefix = f"{table.section.name} ".lstrip()
            for role, columns in table.used_columns.items():
                is_edge_time = role == "time" and isinstance(table, RelationTable)
                summary.columns_taken[prefix + ("edge time" if is_edge_time else role)] = columns
            summary.columns_left += [prefix.replace(" ", ".") + name for name in table.unused_columns]
        summary.columns_left = list(dict.fromkeys(summary.columns_left))
