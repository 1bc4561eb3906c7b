"""The record types of a mutation's arrays."""

import numpy as np

# How a link changes the weight of a stored pair in a relation that accumulates. The last two are idempotent, for loads.
ADD_WEIGHT = 0
ADD_WEIGHT_IF_NEWER = 1  # without times, as RAISE_WEIGHT
RAISE_WEIGHT = 2  # to the link's, which is a total

# One update, which applies whole or not at all. Its spans of rows and of links each begin with the removals.
GROUP = np.dtype(
    [
        ("expire_before", "i8"),  # or NO_TIME
        ("clock", "i8"),
        ("removed_rows_start", "i4"),
        ("rows_start", "i4"),
        ("rows_end", "i4"),
        ("removed_links_start", "i4"),
        ("row_links_start", "i4"),
        ("links_start", "i4"),  # of those that belong to no row
        ("links_end", "i4"),
        ("is_private", "?"),  # whether each row applies in a scope of its own, which no other row sees
        ("skip_unknown", "?"),
        ("is_counted", "?"),  # exact counts cost a read for each edge between stored nodes
        ("all_new", "?"),
        ("accumulation", "i8"),
    ]
)
ROW = np.dtype(
    [
        ("time", "i8"),  # or NO_TIME
        ("cells_start", "i8"),  # in bytes; in a dense schema, the index of its feature row
        ("cells_end", "i8"),
        ("node", "i4"),
        ("links_start", "i4"),
        ("links_end", "i4"),
        # In `fields`: the columns that it sets or clears, and then the relations of the keys that it sets.
        ("columns_start", "i4"),
        ("keys_start", "i4"),
        ("keys_end", "i4"),
        ("kind", "i4"),
        ("has_values", "?"),
        ("may_create", "?"),
        ("padding", "i2"),
    ]
)
LINK = np.dtype(
    [
        ("time", "i8"),  # or NO_TIME
        ("source", "i4"),
        ("target", "i4"),
        ("weight", "f4"),  # 0 if none was given
        ("relation", "i2"),
        ("is_key_only", "?"),  # a key's target that stays if it is linked already, and is not linked by this row
        ("padding", "i1"),
    ]
)
