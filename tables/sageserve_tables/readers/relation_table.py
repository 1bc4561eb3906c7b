"""A table of edges that can have kinds, relation names and times."""

import re
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store.schema import format_names
from sageserve_kernels.arrays import Ints
from sageserve_tables.config import EdgeSection
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.chunks import EdgeChunk, RowOrigin, create_row_error
from sageserve_tables.readers.composite_columns import find_composite
from sageserve_tables.readers.edge_table import EdgeTable, find_endpoint_kind
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.key_cells import read_normalized_ids
from sageserve_tables.readers.profiles import Profile, profile_columns
from sageserve_tables.readers.table import Batch
from sageserve_tables.readers.table_files import TableFile
from sageserve_tables.readers.time_cells import TimeReader
from sageserve_tables.readers.time_columns import contains_epoch_times, find_date_column, find_time_column


class RelationTable(EdgeTable):
    def __init__(self, section: EdgeSection, file: TableFile, kinds: Collection[str], options: DataOptions) -> None:
        """`kinds` are those that the graph is known to have."""
        kinds_by_key = {kind.lower(): kind for kind in (*kinds, section.source, section.target) if kind}
        super().__init__(section, file, kinds_by_key, options)
        table, unassigned = self.table, self._unassigned
        self.profiles = profiles = profile_columns(table)
        self._composites = [
            find_composite(table, profiles, section.source_column, "source_column"),
            find_composite(table, profiles, section.target_column, "target_column"),
        ]

        header_kinds = [kinds_by_key.get(find_endpoint_kind(each, kinds_by_key), each.space) for each in self.endpoints]
        is_reversed = section.source != section.target and header_kinds == [section.target, section.source]
        if is_reversed and not section.source_column:
            self.endpoints = self.endpoints[::-1]
            header_kinds.reverse()
        # None if the ids already have their kind prefix.
        self.kinds = [
            declared_kind or header_kind or self._infer_kind(profiles[header.column_index], kinds)
            for declared_kind, header_kind, header in zip(
                (section.source, section.target), header_kinds, self.endpoints
            )
        ]

        conventional = headers.find_conventional(unassigned, headers.RELATIONS)
        default_relation = next((header for header in unassigned if header.type == "type"), conventional)
        self.relation = self._resolve_role(
            section.relation_column, "the relation", None if section.name else default_relation
        )
        candidates = [profiles[header.column_index] for header in unassigned if header != self.weight]
        detected = (
            find_time_column(candidates) if table.has_header else next(filter(contains_epoch_times, candidates), None)
        )
        named = headers.find_header(unassigned, options.time_column) if options.time_column else None
        self.time = self._resolve_role(section.time, "the time", named or (detected.header if detected else None))
        self._time_reader = TimeReader(profiles[self.time.column_index], table) if self.time else None
        self.counted = self._time_reader.counted if self._time_reader else None
        others = [profile for profile in profiles if profile.header not in (*self.endpoints, self.weight)]
        self.date_column = "" if self.time else find_date_column(others)
        self.declared_untimed = not self.time and "" in (section.time, options.time_column)

    @property
    def needs_records(self) -> bool:
        """Whether reading it as one untimed relation would lose information."""
        has_relations = self.relation and self.profiles[self.relation.column_index].distinct_count > 1
        return bool(self.time or any(self.kinds) or has_relations)

    @property
    def unused_columns(self) -> list[str]:
        parts = {header.raw_name for composite in self._composites if composite for header in composite.headers}
        return [name for name in super().unused_columns if name not in parts]

    def _read_chunk(self, batch: Batch, numbers: cells.NumberReader) -> EdgeChunk:
        chunk = super()._read_chunk(batch, numbers)
        if self.relation:
            names = cells.to_text(batch.columns[self.relation.column_index])
            chunk = chunk._replace(relation_names=pc.utf8_trim_whitespace(names))
        times = self._time_reader.read_times(batch) if self._time_reader else None
        return chunk._replace(times=times, origin=RowOrigin(self.table, batch, times))

    def _read_endpoint_ids(self, batch: Batch, endpoint_index: int) -> pa.Array:
        if composite := self._composites[endpoint_index]:
            return composite.read_ids(batch, self.kinds[endpoint_index])
        profile = self.profiles[self.endpoints[endpoint_index].column_index]
        return read_normalized_ids(self.table, batch, profile, self.kinds[endpoint_index])

    def _guess_endpoints(self, columns: list[Header]) -> tuple[Header, Header] | None:
        keys = [header for header in columns if header.is_id and header.key not in headers.IDS]
        return (keys[0], keys[1]) if len(keys) == 2 and not self.section.source_column else None

    def _get_roles(self) -> dict[str, Header | None]:
        source, target = (each.header if each else header for each, header in zip(self._composites, self.endpoints))
        return {"source": source, "target": target, "relation": self.relation, "weight": self.weight, "time": self.time}

    def _infer_kind(self, profile: Profile, kinds: Collection[str]) -> str | None:
        if "" in kinds:
            return ""
        header = profile.header
        if kinds and profile.compute_match_share(f"^\\s*({'|'.join(map(re.escape, kinds))}):") > 0.5:
            return None
        if header.is_id and header.key not in (*headers.SOURCES, *headers.TARGETS):
            return infer_kind_name(header)
        if len(kinds) > 1 and len(profile.non_blank):
            raise InvalidInputError(
                f"{self.table.file} does not say which kind the ids in {quote(header.raw_name)} are of "
                f"({format_names(list(kinds))}). Name the file edges.KIND.KIND.csv, or run `sageserve init`."
            )
        return next(iter(kinds), "")


def infer_kind_name(header: Header) -> str:
    """Return `user` for the columns `userId` and `user_id`."""
    return re.sub(r"\W+", "_", re.sub(r"[\s_-]?id$", "", header.name) if header.is_id else header.name).strip("_")


def group_by_relation(chunk: EdgeChunk, kinds: Collection[str]) -> Iterator[tuple[tuple[str, str, str], Ints]]:
    """Yield each distinct (relation name, source kind, target kind), with the indices of its edges."""
    blank = pa.repeat("", len(chunk.rows))
    key_columns = [blank if chunk.relation_names is None else chunk.relation_names]
    for ids in chunk.sources, chunk.targets:
        prefixes = blank if "" in kinds else pc.list_element(pc.split_pattern(ids, ":", max_splits=1), 0)
        for index in np.flatnonzero(~cells.to_flags(pc.is_in(prefixes, pa.array(list(kinds), pa.string())))):
            cause = f"the id {quote(ids[index].as_py())} does not start with a kind ({format_names(list(kinds))})."
            raise create_row_error(chunk.file, chunk.rows[index], cause)
        key_columns.append(prefixes)
    groups = pc.dictionary_encode(pc.binary_join_element_wise(*key_columns, ":"))
    codes = groups.indices.to_numpy()
    for code, key in enumerate(groups.dictionary.to_pylist()):
        name, source, target = key.rsplit(":", 2)
        yield (name, source, target), np.flatnonzero(codes == code)
