"""Reading every row as `load` does, and adjusting an inferred configuration so that it loads."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store.validation import is_valid_weight
from sageserve_tables.config import EdgeSection, GraphConfig
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells
from sageserve_tables.readers.chunks import EdgeChunk
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.record_nodes import RecordNodeTable
from sageserve_tables.readers.relation_table import RelationTable
from sageserve_tables.sources.records import RecordSource
from sageserve_tables.staging import StagedGraph
from sageserve_tables.staging_database import open_staging_database
from sageserve_tables.summary import Summary

_MAX_DANGLING_RATIO = 0.1  # to the edges that are kept. More suggests a wrong key, or a failed export.


def make_loadable(config: GraphConfig, guess_label: bool) -> None:
    """Add each unreadable feature or weight column to `ignore`, with its cause in `config.notes`.

    Set `drop_dangling` if a few edges need it. Raise for any other fault.
    Ignoring an id, a key, a time or a label would change what the graph means.
    """
    for section in config.edges:
        _adjust_weights(config, section)

    def ignore_column(table: RecordNodeTable, header: Header, error: InvalidInputError) -> None:
        _reject_units_row(table)
        section = table.section
        if header.raw_name not in section.ignore:
            section.ignore = [*section.ignore, header.raw_name]
            cause = str(error).replace(table.table.file, table.table.file.rpartition("/")[2])
            config.add_note(section, f"Ignored {quote(header.raw_name)}, which cannot be read. {cause}")

    def stage_rows(drop_dangling: bool) -> Summary:
        options = DataOptions(drop_dangling=drop_dangling)
        source = RecordSource(config, options, needs_labels=guess_label, on_unreadable_column=ignore_column)
        with StagedGraph(source) as staged:
            staged.read()
        return staged.summary

    try:
        stage_rows(drop_dangling=False)
    except InvalidInputError:
        if not config.edges:
            raise
        summary = stage_rows(drop_dangling=True)
        if not 0 < summary.dangling_edges <= _MAX_DANGLING_RATIO * summary.edges:
            raise
        config.drop_dangling = True
        config.notes.setdefault("", []).append(
            f"drop_dangling skips the links that have a blank end, or an id with no row: {summary.dangling_edges:,}."
        )


def _reject_units_row(table: RecordNodeTable) -> None:
    """Refuse a first row with no digit, above several columns of numbers or dates. It also hides the table's id."""
    numeric = [
        profile
        for profile in table.profiles
        if cells.is_text(profile.sample) and len(profile.non_blank)
        if profile.type == "date" or cells.contains_numbers(profile.non_blank)
    ]
    first_cells = [profile.sample[0].as_py() or "" for profile in numeric]
    has_words = any(not cells.mask_blanks(profile.sample[:1])[0] for profile in numeric if profile.type != "flag")
    if len(numeric) > 1 and has_words and not any(map(str.isdigit, "".join(first_cells))):
        raise InvalidInputError(
            f"{table.table.file} has a row of units or a second header as its first row. Delete it."
        )


def _adjust_weights(config: GraphConfig, section: EdgeSection) -> None:
    kinds = [nodes.name for nodes in config.nodes]
    tables = [RelationTable(section, file, kinds, DataOptions()) for file in section.file]
    if not (weight := tables[0].weight):
        return
    try:
        are_valid = all(_has_valid_weights(chunk) for table in tables for chunk in table.read_chunks())
    except InvalidInputError:  # if another column is the cause, staging raises it again
        are_valid = False
    if not are_valid:
        section.ignore = [*section.ignore, weight.raw_name]
        config.add_note(section, "Its weights are not all positive numbers, so they are left out.")
    elif not tables[0].time and _has_conflicting_weights(tables):
        section.repeats = "sum"
        config.add_note(section, "Some pairs repeat with different weights, which are added up.")


def _has_valid_weights(chunk: EdgeChunk) -> bool:
    return chunk.weights is None or bool((np.isnan(chunk.weights) | is_valid_weight(chunk.weights)).all())


def _has_conflicting_weights(tables: list[RelationTable]) -> bool:
    with open_staging_database() as database:
        database.execute("CREATE TABLE weights (pair VARCHAR, weight FLOAT)")
        for table in tables:
            for pairs, weights in _iter_weighted_pairs(table):
                database.insert("weights", pairs, weights)
        return bool(database.count_rows("(SELECT pair FROM weights GROUP BY pair HAVING min(weight) < max(weight))"))


def _iter_weighted_pairs(table: RelationTable) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Within one kind, a pair is the same in either order."""
    for chunk in (chunk for chunk in table.read_chunks() if chunk.weights is not None):
        parts = [chunk.sources, chunk.targets]
        if table.kinds[0] == table.kinds[1]:
            parts = [pc.min_element_wise(*parts), pc.max_element_wise(*parts)]
        parts += [] if chunk.relation_names is None else [chunk.relation_names]
        yield pc.binary_join_element_wise(*parts, "\x1f"), pa.array(chunk.weights, from_pandas=True)
