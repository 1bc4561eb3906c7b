"""Decoding records into the numbers that summaries are made of."""

import numpy as np

from sageserve_graph_store.schema import Kind
from sageserve_kernels.arrays import Floats, Ints, Records
from sageserve_kernels.jit import kernel
from sageserve_model_store.aggregates.spec import FieldSpec
from sageserve_model_store.encoders.inputs import NodeInputs, lookup_tokens, read_inputs
from sageserve_model_store.schema_binding import bind_columns
from sageserve_model_store.spec import ColumnSpec, KindSpec

TOKEN_TYPES = ("category", "list", "text")

# A value is the unscaled input `source`. If that is -1, the value is `default`, unless a token sets it.
_SOURCE = np.dtype([("source", "i8"), ("missing_flag", "i8"), ("default", "f8")])
_TOKEN_TARGET = np.dtype([("index", "i8"), ("value", "f8")])


class FieldDecoder:
    """For the records of one kind. Raises a ModelError if `stored` lacks a field's column."""

    def __init__(self, fields: tuple[FieldSpec, ...], stored: Kind) -> None:
        columns = []
        sources: list[tuple[int, int, int]] = []
        targets: dict[int, tuple[int, int]] = {}
        first_input = 0
        for field in fields:
            input_count = 0 if field.type in TOKEN_TYPES else field.width
            columns.append(ColumnSpec(field.name, field.type, input_count, flags_missing=True))
            is_category = field.type == "category"
            for rank, token in enumerate(field.tokens):
                targets[token] = (len(sources), rank) if is_category else (len(sources) + rank, 1)
            sources += [
                (first_input + index if input_count else -1, first_input + input_count, len(field.tokens) * is_category)
                for index in range(field.width)
            ]
            first_input += input_count + 1
        kind = KindSpec(stored.name, tuple(columns))
        ones = np.ones(kind.input_width, np.float32)
        self._binding = bind_columns(kind, stored, 0 * ones, ones, counted_time=True, folds_text=True)
        self._sources = np.array(sources, _SOURCE)
        self._vocabulary = np.array(sorted(targets), np.uint64)
        self._targets = np.array([targets[token] for token in sorted(targets)], _TOKEN_TARGET)

    def decode(self, nodes: NodeInputs, rows: Ints, values: Floats) -> None:
        """Write the fields of `nodes` at `rows` to those rows of `values`. A missing cell is NaN."""
        numbers, tokens = read_inputs(self._binding, nodes.take(rows))
        tokens = lookup_tokens(tokens, self._vocabulary)
        _fill_values(values, rows, numbers, self._sources, tokens.owners, tokens.values, self._targets)


@kernel
def _fill_values(
    values: Floats, rows: Ints, numbers: Floats, sources: Records, owners: Ints, tokens: Ints, targets: Records
) -> None:
    """`numbers` is (len(rows), input_width). `owners` are indices into `rows`, and `tokens` into `targets`."""
    for node, row in enumerate(rows):
        for index, each in enumerate(sources):
            value = numbers[node, each.source] if each.source >= 0 else each.default
            values[row, index] = np.nan if numbers[node, each.missing_flag] else value
    for index, owner in enumerate(owners):
        target = targets[tokens[index]]
        values[rows[owner], target.index] = target.value
