"""The cells of records as unscaled numbers and tokens."""

import numpy as np

from sageserve_graph_store.schema import Kind
from sageserve_model_store.encoders.inputs import NodeInputs, Tokens, read_inputs
from sageserve_model_store.schema_binding import bind_columns
from sageserve_model_store.spec import ColumnSpec, KindSpec


def decode_raw_inputs(
    kind: Kind, nodes: NodeInputs, counted_time: bool = True, folds_text: bool = True
) -> tuple[list[np.ndarray], Tokens]:
    """Return a matrix of unscaled numbers for each column of `kind`, with NaN for missing cells, and all tokens."""
    widths = [column.width or int(column.type in ("number", "flag", "date")) for column in kind.columns]
    spec = KindSpec(
        kind.name, tuple(ColumnSpec(c.name, c.type, w, flags_missing=True) for c, w in zip(kind.columns, widths))
    )
    ones = np.ones(spec.input_width, np.float32)
    binding = bind_columns(spec, kind, 0 * ones, ones, counted_time, folds_text)
    values, tokens = read_inputs(binding, nodes)
    blocks = np.split(values, np.cumsum(np.add(widths, 1, dtype=np.int64))[:-1], axis=1) if widths else []
    # A column with no numbers still has one value, which is NaN if the cell is missing.
    return [np.where(block[:, -1:] > 0, np.nan, block[:, : max(1, block.shape[1] - 1)]) for block in blocks], tokens
