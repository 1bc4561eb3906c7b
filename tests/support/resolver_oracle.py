"""What edits do to a graph of records, in plain Python. It is the oracle for the compiled resolver."""

import struct
import time as system_time
from collections import Counter

from sageserve_graph_store import records
from sageserve_graph_store.counts import Counts
from sageserve_graph_store.edits import Link
from sageserve_graph_store.mutation_types import ADD_WEIGHT, ADD_WEIGHT_IF_NEWER
from sageserve_graph_store.timestamps import NO_TIME, SECOND

GROUP_HEADER = struct.Struct("<qH")


class OracleGraph:
    def __init__(self, schema):
        self.schema = schema
        self.clock = self.future_time = NO_TIME
        self.times, self.cells = {}, {}  # by node; its cells are by column
        self.field_times = {}  # by timed node, and then by field
        self.edges = {}  # (weight, time) by (relation, source, target)

    def encode_record(self, node):
        kind = self.schema.get_kind(node)
        record = records.HEAD.pack(self.times[node], kind) + b"".join(v for _, v in sorted(self.cells[node].items()))
        written = self.field_times.get(node)
        field_count = len(self.schema.kinds[kind].columns) + len(self._list_keys(kind))
        if written is None or list(written.values()).count(self.times[node]) == field_count:
            return record
        groups = b""
        for time in sorted(set(written.values())) or [self.times[node]]:
            mask = sum(1 << field for field in written if written[field] == time)
            length = -(-mask.bit_length() // 8)
            groups += GROUP_HEADER.pack(time, length) + mask.to_bytes(length, "little")
        return record + records.pack_cell(records.FIELD_TIMES_COLUMN, groups)

    def apply(self, edits, skip_unknown):
        """Return the skipped rows and links, and the counts, or None if the edits are refused."""
        self._counts, self._counted = Counter(), set()
        times = edits.remove_node_times or [None] * len(edits.remove_nodes)
        leaving = {node for node, time in zip(edits.remove_nodes, times) if self._is_removable(node, time, edits)}
        remaining = (self.times.keys() - leaving) | {row.id for row in edits.rows if row.columns is not None}

        def is_unknown(node):
            return node not in remaining and not self.schema.kinds[self.schema.get_kind(node)].implicit

        for row in edits.rows:
            kind = self.schema.kinds[row.kind]
            if kind.name in self.schema.featureless_kinds or (kind.implicit and row.links):
                remaining.add(row.id)
        skipped_rows = [index for index, row in enumerate(edits.rows) if row.id not in remaining]
        skipped_links = [index for index, link in enumerate(edits.list_links()) if any(map(is_unknown, link[1:3]))]
        if (skipped_rows or skipped_links) and not skip_unknown:
            return None
        for link in edits.remove_links:
            self._remove_link(link, edits.expire_before)
        for node in leaving:
            for table in self.times, self.cells, self.field_times:
                table.pop(node, None)
        self.edges = {key: value for key, value in self.edges.items() if leaving.isdisjoint(key[1:])}
        self._counts["nodes_removed"] = len(leaving)
        if not self.schema.counted_time and self.future_time <= system_time.time() * SECOND:
            self._move_clock(self.future_time)
        self._default_time = 0 if self.clock == NO_TIME else self.clock + 1
        self._move_clock(edits.clock)

        rows = [row for row in edits.rows if row.id in remaining]
        order = sorted(range(len(rows)), key=lambda index: bool(self.schema.kinds[rows[index].kind].time_from))
        decisions = {index: self._upsert_values(rows[index]) for index in order}
        for index, row in enumerate(rows):
            for link in self._replace_keys(row, *decisions[index]):
                if not any(map(is_unknown, link[1:3])):
                    self._upsert_link(link, edits.accumulation)
        for link in edits.links:
            if not any(map(is_unknown, link[1:3])):
                self._upsert_link(link, edits.accumulation)
        return skipped_rows, skipped_links, Counts(**self._counts)

    def _move_clock(self, time):
        self.clock = max(self.clock, time)
        if self.future_time <= self.clock:
            self.future_time = NO_TIME

    def _is_future(self, time):
        if self.schema.counted_time:
            return self.clock != NO_TIME and time - self.clock > max(abs(self.clock), 100 * SECOND)
        return time > (system_time.time() + 60) * SECOND

    def _observe_time(self, time):
        if self.schema.counted_time and self._is_future(time) and self.future_time not in (NO_TIME, time):
            self._move_clock(min(time, self.future_time))
        if not self._is_future(time):
            self._move_clock(time)
        elif self.future_time == NO_TIME or time < self.future_time:
            self.future_time = time

    def _list_keys(self, kind):
        return self.schema.list_key_relations(self.schema.kinds[kind].name)

    def _get_key(self, link):
        return (link.relation, *sorted(link[1:3])) if self.schema.symmetric[link.relation] else link[:3]

    def _count_once(self, name, item):
        self._counts[name] += item not in self._counted
        self._counted.add(item)

    def _is_removable(self, node, time, edits):
        if node not in self.times:
            return False
        if time is not None and self.times[node] > time:
            self._counts["nodes_late"] += 1
            return False
        if (cutoff := edits.expire_before) is None:
            return True
        incident = {key: value for key, value in self.edges.items() if node in key[1:]}
        if not self.schema.kinds[self.schema.get_kind(node)].timed:
            return not incident
        return self.times[node] < cutoff and not any(
            time >= cutoff or (target == node and relation in self.schema.acyclic_key_relations)
            for (relation, _, target), (_, time) in incident.items()
        )

    def _create_node(self, node):
        self.times[node], self.cells[node] = NO_TIME, {}
        self._count_once("nodes_added", node)

    def _upsert_values(self, row):
        """Return the time for its listed links, that for its keys, the keys that apply, and whether it is newer."""
        kind, existed = self.schema.kinds[row.kind], row.id in self.times
        if not existed:
            self._create_node(row.id)
        time, columns, keys = row.time, set(row.columns or ()), set(row.keys)
        is_newer = False
        is_written = row.columns is not None
        is_blank = self.times[row.id] == NO_TIME
        if kind.timed and not (existed and is_blank and time is None and not (is_written or row.links or row.keys)):
            if time is None:
                time = self._infer_time(row) if is_blank else self.times[row.id]
            written = self.field_times.setdefault(row.id, {})
            columns = {column for column in columns if written.get(2 * column, time) <= time}
            keys = {key for key in keys if written.get(2 * key + 1, time) <= time}
            self._counts["nodes_late"] += len(columns) + len(keys) < len(row.columns or ()) + len(row.keys)
            written |= dict.fromkeys([*(2 * column for column in columns), *(2 * key + 1 for key in keys)], time)
            is_newer = time > self.times[row.id]
            is_written = columns or keys or is_newer or (is_written and time == self.times[row.id])
            self.times[row.id] = max(self.times[row.id], time)
            if is_written or not existed:
                self._observe_time(self.times[row.id])
        if is_written:
            self._count_once("nodes_changed", row.id)
        self.cells[row.id] = {column: cell for column, cell in self.cells[row.id].items() if column not in columns}
        self.cells[row.id] |= {column: cell for column, cell in records.iter_cells(row.cells) if column in columns}
        return time, self.times[row.id] if kind.timed else time, keys, is_newer and existed, existed

    def _infer_time(self, row):
        for relation, targets in row.keys.items():
            if self.schema.relations[relation].key_column == self.schema.kinds[row.kind].time_from:
                for target in targets:
                    if self.times.get(target, NO_TIME) != NO_TIME:
                        return self.times[target]
        return self._default_time

    def _replace_keys(self, row, link_time, key_time, keys, is_newer, existed):
        """Remove the links that the row's keys replace, and return the links to upsert."""
        links = []
        for relation, source, target in list(self.edges) if existed else ():
            if source != row.id or relation not in self._list_keys(row.kind):
                continue
            if relation in keys and target not in row.keys[relation]:
                self._remove_link(Link(relation, source, target), None)
            elif relation not in keys and is_newer:
                links.append(Link(relation, source, target, None, key_time))
        for link in row.links:
            if link.relation in keys or link.relation not in row.keys:
                default = key_time if link.relation in keys else link_time
                links.append(link._replace(time=default if link.time is None else link.time))
        return links

    def _upsert_link(self, link, accumulation):
        if link.source == link.target:
            return
        for node in link[1:3]:
            if node not in self.times:
                self._create_node(node)
        before = self.edges.get(key := self._get_key(link))
        if self.schema.relations[link.relation].timed:
            value = link.weight or 1.0, self._default_time if link.time is None else link.time
        else:
            value = link.weight or (before[0] if before else 1.0), NO_TIME
        if before and (relation := self.schema.relations[link.relation]).accumulates:
            adds_newer = accumulation == ADD_WEIGHT_IF_NEWER and relation.timed
            if adds_newer and value[1] <= before[1]:
                self._counts["edges_late"] += 1
                return
            combine = sum if adds_newer or accumulation == ADD_WEIGHT else max
            value = combine([before[0], link.weight or 1.0]), max(before[1], value[1])
        elif before and before[1] > value[1]:
            self._counts["edges_late"] += 1
            return
        self._observe_time(value[1])
        self.edges[key] = value
        if not before:
            self._counted.discard(key)
            self._count_once("edges_added", key)
        elif value != before or link.weight:
            self._count_once("edges_changed", key)

    def _remove_link(self, link, expire_before):
        before = self.edges.get(key := self._get_key(link))
        if not before or (expire_before is not None and before[1] >= expire_before):
            return
        if link.time is not None and before[1] > link.time:
            self._counts["edges_late"] += 1
        else:
            del self.edges[key]
            self._counts["edges_removed"] += 1
