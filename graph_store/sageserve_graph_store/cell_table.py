"""The raw values of a batch of nodes, as one table of cells that kernels can read."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sageserve_kernels.arrays import Ints, Records
from sageserve_kernels.ids import Ids

# How a value was sent. An OPAQUE one, such as a list or text that is not ASCII, can only be read by `decode_value`.
MISSING, NUMBER, FLAG, ASCII_TEXT, VECTOR, OPAQUE = range(6)
CELL = np.dtype(
    [
        ("number", "f8"),  # of a NUMBER or a FLAG
        ("start", "i4"),  # in bytes, of ASCII_TEXT or of a VECTOR's float32 values
        ("end", "i4"),
        ("encoded_start", "i4"),  # of what `decode_value` takes
        ("encoded_end", "i4"),
        ("type", "i4"),
    ],
    align=True,
)


class CellTable(NamedTuple):
    """Node i has the cells in `offsets[i]:offsets[i + 1]`. All spans are of `names.text`."""

    offsets: Ints
    cells: Records  # of CELL
    names: Ids  # for each cell
    time_spans: Ints  # (2, node_count): the text of each node's own time, which may be empty
    decode_value: Callable[[bytes], Any]

    def decode_values(self, indices: Ints) -> Iterator[Any]:
        encoded = Ids(self.names.text, self.cells["encoded_start"][indices], self.cells["encoded_end"][indices])
        return map(self.decode_value, encoded.tolist())
