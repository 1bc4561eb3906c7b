"""From windows to summaries. Training and serving share this, so their features are identical."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Doubles, Hashes, Ints, Records
from sageserve_model_store.aggregates import kernels, own_rows
from sageserve_model_store.aggregates.features import TYPICAL_MARKER
from sageserve_model_store.aggregates.fields import FieldDecoder
from sageserve_model_store.aggregates.layout import (
    Layout,
    build_layout,
    compute_field_offsets,
    get_member_kind,
    list_matched_fields,
)
from sageserve_model_store.aggregates.spec import MATCHED_VALUE_COUNT, AggregateSpec
from sageserve_model_store.aggregates.windows import Windows
from sageserve_model_store.encoders.inputs import decode_kinds
from sageserve_model_store.model import Model
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_model_store.spec import ModelSpec


class Factor(NamedTuple):
    """One quantity in a summary, at all of its half-lives."""

    name: str  # as in "time since the last invoice", or the name of one of the node's own columns
    window: int  # an index into `spec.windows`, or -1 for the node's own row
    indices: Ints  # positions in a summary


class SummaryEncoder:
    """A summary has a node's own columns and keys, and its windows' aggregates. It does not depend on the time T."""

    def __init__(self, model: Model, binding: SchemaBinding) -> None:
        spec, schema = model.spec, binding.schema
        self._layout = build_layout(spec)
        self.width = len(self._layout.positions)
        if not (aggregates := spec.aggregates):
            return
        self._kinds = binding.kinds
        self._decoders = {
            number: FieldDecoder(row.fields, schema.kinds[schema.kind_numbers[kind.name]])
            for number, (kind, row) in enumerate(zip(spec.kinds, aggregates.rows))
            if row.fields
        }
        self._value_count = max(compute_field_offsets(row.fields)[-1] for row in aggregates.rows)
        self._own_tables = _build_own_tables(aggregates, self._layout)
        self._window_tables = _build_window_tables(spec, aggregates, self._layout)

    def summarize(self, windows: Windows) -> Doubles:
        """Return (node_count, width). Missing values are NaN."""
        rows, keys, node_rows, indices, offsets, members, times = windows
        summaries = np.full((len(node_rows), self.width), np.nan)
        if not summaries.size:
            return summaries
        records = rows.values
        kinds = self._kinds[decode_kinds(records)]
        values = np.empty((len(kinds), self._value_count), np.float32)
        for kind, decoder in self._decoders.items():
            decoder.decode(rows, np.flatnonzero(kinds == kind), values)
        own_rows.write_own_rows(
            summaries, node_rows, kinds, values, keys, records.buffer, records.starts, *self._own_tables
        )
        if indices.size:
            kernels.write_windows(
                summaries, node_rows, indices, offsets, members, times, values, keys, *self._window_tables
            )
        return summaries

    @cached_property
    def factors(self) -> list[Factor]:
        groups: dict[tuple[str, int], list[int]] = {}
        for index, position in enumerate(self._layout.positions):
            if position.factor:
                groups.setdefault((position.factor, position.window), []).append(index)
        return [Factor(name, window, np.array(indices, np.int64)) for (name, window), indices in groups.items()]

    def remove(self, summary: Doubles, indices: Ints) -> Doubles:
        """Return a copy of one summary, whose features at `indices` are those typical of the training examples."""
        result = summary.copy()
        result[indices] = TYPICAL_MARKER
        return result


def _build_own_tables(aggregates: AggregateSpec, layout: Layout) -> tuple[Records, Records, Hashes]:
    rows = np.zeros(len(aggregates.rows), own_rows.OWN_ROW)
    keys: list[tuple[int, int, int]] = []
    hashes: list[int] = []
    for kind, (row, start) in enumerate(zip(aggregates.rows, layout.kind_starts)):
        if row.is_predicted:
            value_count = compute_field_offsets(row.fields)[-1]
            rows[kind] = start, value_count, len(keys), len(keys) + len(row.keys), row.reads_calendar
            for key in row.keys:
                keys.append((key.side, len(hashes), len(hashes) + len(key.hashes)))
                hashes += key.hashes
    return rows, np.array(keys, own_rows.KEY), np.array(hashes, np.uint64)


def _build_window_tables(spec: ModelSpec, aggregates: AggregateSpec, layout: Layout) -> tuple[Records, Ints]:
    table = np.zeros(len(spec.windows), kernels.WINDOW)
    operands: list[tuple[int, int, int]] = []
    for index, (window, contents) in enumerate(zip(spec.windows, aggregates.windows)):
        own_fields, fields = (aggregates.rows[kind].fields for kind in (window.kind, get_member_kind(spec, window)))
        own_offsets, offsets = compute_field_offsets(own_fields), compute_field_offsets(fields)
        channels = [
            (offset, rank, 0) if field.type == "category" else (offset + rank, kernels.NONE, 0)
            for field, offset in zip(fields, offsets)
            for rank in range(field.aggregated_count)
        ]
        counted = [(side, 0, 0) for side in contents.counted_keys]
        matched = [(own, other, 0) for own, other in contents.matched_keys]
        first = kernels.TIMES_WIDTH + kernels.CADENCE_WIDTH * contents.reads_cadence
        positions = {value: first + channel * kernels.CHANNEL_WIDTH for channel, (value, _, _) in enumerate(channels)}
        compared = [
            (
                own_offsets[own],
                offsets[other],
                kernels.NONE if fields[other].type == "category" else positions[offsets[other]],
            )
            for own, other in contents.compared_fields
        ]
        matched_values = [offsets[field] for field in list_matched_fields(fields)]
        matched_values += [kernels.NONE] * (MATCHED_VALUE_COUNT - len(matched_values))
        bounds = [len(operands)]
        for run in channels, counted, matched, compared:
            operands += run
            bounds.append(len(operands))
        table[index] = layout.window_starts[index], contents.reads_cadence, contents.half_lives, matched_values, bounds
    return table, np.array(operands, np.int64).reshape(-1, 3)
