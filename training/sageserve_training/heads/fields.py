"""Choosing the columns that summaries read, and their frequent categories."""

from dataclasses import replace

import numpy as np

from sageserve_graph_store.schema import Kind
from sageserve_kernels.arrays import Hashes, Ints
from sageserve_model_store.aggregates.fields import TOKEN_TYPES
from sageserve_model_store.aggregates.spec import MAX_CATEGORIES, FieldSpec
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_model_store.encoders.raw_inputs import decode_raw_inputs
from sageserve_model_store.spec import KindSpec

_MIN_CATEGORY_COUNT = 3  # of distinct nodes; a rarer value identifies a node, and does not generalize
_MAX_FLAGGED_TOKENS = 32
_MAX_VECTOR_WIDTH = 128
_MAX_ROW_WIDTH = 512
_MAX_AGGREGATED_TOKENS = 8
_MIN_AGGREGATED_FRACTION = 0.02


def fit_fields(
    kind: KindSpec, stored: Kind, nodes: NodeInputs, max_channel_count: int, is_predicted: bool
) -> tuple[FieldSpec, ...]:
    """Return the columns that vary among `nodes`. Windows aggregate up to `max_channel_count` of their values.

    Unless `is_predicted`, only aggregated columns are returned.
    """
    blocks, tokens = decode_raw_inputs(stored, nodes)
    names = {column.name for column in kind.columns}
    fields, channel_counts = [], []
    width = 0
    for index, (column, block) in enumerate(zip(stored.columns, blocks)):
        field = FieldSpec(column.name, column.type, block.shape[1])
        channel_count = int(column.type in ("number", "flag"))
        if column.type in TOKEN_TYPES:
            field, channel_count = _fit_tokens(field, tokens.values[tokens.columns == index], len(block))
            is_usable = bool(field.tokens)
        else:
            is_usable = field.width <= _MAX_VECTOR_WIDTH and len(np.unique(block[:, 0])) + (field.width > 1) > 1
        if (
            is_usable
            and column.name in names
            and (is_predicted or channel_count)
            and width + field.width <= _MAX_ROW_WIDTH
        ):
            fields.append(field)
            channel_counts.append(channel_count)
            width += field.width
    # Each column gets its first channel before any gets a second.
    channels = sorted((rank, index) for index, count in enumerate(channel_counts) for rank in range(count))
    counts = np.bincount([index for _, index in channels[:max_channel_count]], minlength=len(fields)).tolist()
    return tuple(
        replace(field, aggregated_count=count) for field, count in zip(fields, counts) if count or is_predicted
    )


def find_frequent_values(values: Hashes) -> tuple[tuple[int, ...], Ints]:
    """Return the values that get a code, most frequent first, and their counts."""
    distinct, counts = np.unique(values, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
    order = order[counts[order] >= _MIN_CATEGORY_COUNT]
    return tuple(distinct[order].tolist()), counts[order]


def _fit_tokens(field: FieldSpec, tokens: Hashes, row_count: int) -> tuple[FieldSpec, int]:
    """Return the field with its tokens, and the number of them that are frequent enough to aggregate."""
    frequent, counts = find_frequent_values(tokens)
    channel_count = min(_MAX_AGGREGATED_TOKENS, int((counts >= _MIN_AGGREGATED_FRACTION * row_count).sum()))
    if field.type != "category":
        frequent = frequent[:_MAX_FLAGGED_TOKENS]
        return replace(field, width=len(frequent), tokens=frequent), channel_count
    # The share of the last of one or two categories follows from the others.
    is_exhaustive = channel_count <= 2 and counts[:channel_count].sum() == row_count > 0
    return replace(field, tokens=frequent), channel_count - int(is_exhaustive)
