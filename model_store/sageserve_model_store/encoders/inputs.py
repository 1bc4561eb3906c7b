"""From stored values to an encoder's inputs: scaled numbers, and tokens.

A token is the hash of a category, an item, a word, a part of a date or an id, salted with its column. The hashes are
part of the model format. Library encoders are not used here, since each costs more than a whole call may.
"""

from typing import Any, NamedTuple

import numpy as np

from sageserve_graph_store.records import HEAD, ITEM_SEPARATOR, LENGTH_BITS, fold_cell, iter_cells
from sageserve_graph_store.sampling_priority import mix
from sageserve_graph_store.schema import normalize_column_name
from sageserve_graph_store.timestamps import DAY, NO_TIME
from sageserve_kernels.arrays import Bytes, Flags, Floats, Hashes, Ints, Records
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import inlined, kernel, read_word

_UNUSED, _NUMBER, _DATE, _VECTOR, _CATEGORY, _LIST, _TEXT = range(7)
CODES = {"number": _NUMBER, "flag": _NUMBER, "date": _DATE, "vector": _VECTOR}
CODES |= {"category": _CATEGORY, "list": _LIST, "text": _TEXT}
FROM_ID, FROM_TIME = -1, -2  # in place of a token's column

# How one of a kind's columns is encoded. The array is indexed by the column's number in the graph.
COLUMN = np.dtype(
    [
        ("salt", "u8"),
        ("code", "i8"),
        ("first", "i8"),  # the index of its first input
        ("width", "i8"),
        ("limit", "f8"),  # of an input's absolute value
        ("unit_length", "?"),
        ("flags_missing", "?"),
    ],
    align=True,
)

_HEAD_BYTES = HEAD.size
_SEPARATOR = ord(ITEM_SEPARATOR)
_MAX_TOKENS_PER_CELL = 512
_DATE_PARTS = 3
_FIRST_OF_CJK = 0xE3  # as the first byte in UTF-8. These scripts have no spaces, so each character is a word.


class NodeInputs(NamedTuple):
    """Nodes to encode."""

    values: Any  # in a dense schema, Floats of (node_count, feature_width); otherwise the records, as Ids
    hashes: Hashes  # of their ids

    def take(self, indices: Ints) -> NodeInputs:
        values = self.values.take(indices) if isinstance(self.values, Ids) else self.values[indices]
        return NodeInputs(values, self.hashes[indices])


class ColumnBinding(NamedTuple):
    columns: Records
    center: Floats
    scale: Floats
    blank: Floats  # the inputs of a node whose cells are all missing
    salt: np.uint64
    reads_time: bool  # whether the hour, weekday and month of the node's own time are tokens
    folds_text: bool  # whether tokens ignore letter case and Unicode normalization form


class Tokens(NamedTuple):
    owners: Ints  # the index of each token's node, in ascending order
    values: np.ndarray  # hashes, or rows of a vocabulary
    weights: Floats
    columns: Ints


def compute_salt(kind: str, column: str = "") -> np.uint64:
    return np.uint64(Ids.from_list([f"{kind}:{normalize_column_name(column)}".encode()]).compute_hashes()[0])


def read_inputs(binding: ColumnBinding, nodes: NodeInputs) -> tuple[Floats, Tokens]:
    """Return the scaled numbers (node_count, input_width) and the tokens of nodes of one kind."""
    records = _fold_non_ascii_text(binding, nodes.values) if binding.folds_text else nodes.values
    return _read_inputs(binding, records.buffer, records.starts, records.ends, nodes.hashes)


def create_id_tokens(salt: np.uint64, hashes: Hashes) -> Tokens:
    """Return the only tokens of nodes that have no columns of text or dates."""
    count = len(hashes)
    return Tokens(
        np.arange(count), compute_id_tokens(salt, hashes), np.ones(count, np.float32), np.full(count, FROM_ID)
    )


def _fold_non_ascii_text(binding: ColumnBinding, records: Ids) -> Ids:
    """The kernel folds ASCII itself. Other text needs the Unicode tables, which only Python has."""
    needs_folding = _find_non_ascii_text(binding.columns, records.buffer, records.starts, records.ends)
    if not needs_folding.any():
        return records
    text_columns = set(np.flatnonzero(binding.columns["code"] >= _CATEGORY).tolist())
    folded = records.tolist()
    for index in np.flatnonzero(needs_folding).tolist():
        head, cells = folded[index][:_HEAD_BYTES], iter_cells(folded[index][_HEAD_BYTES:])
        folded[index] = head + b"".join(
            fold_cell(column, cell) if column in text_columns else cell for column, cell in cells
        )
    return Ids.from_list(folded)


@kernel
def _find_non_ascii_text(columns: Records, text: Bytes, starts: Ints, ends: Ints) -> Flags:
    """Return, for each record `text[starts[i]:ends[i]]`, whether a category, list or text cell is not ASCII."""
    flags = np.zeros(len(starts), np.bool_)
    for node in range(len(starts)):
        offset = starts[node] + _HEAD_BYTES
        while offset < ends[node]:
            column, length = _decode_cell_header(text, offset)
            if column < len(columns) and columns[column].code >= _CATEGORY:
                for index in range(offset + 4, offset + 4 + length):
                    flags[node] |= text[index] >= 0x80
            offset += 4 + (length + 3) // 4 * 4
    return flags


@inlined
def _decode_cell_header(text: Bytes, offset: int) -> tuple[int, int]:
    """Return the cell's column, and its length in bytes."""
    word = int(np.int64(_read_uint32(text, offset)))
    return word >> LENGTH_BITS, word & (1 << LENGTH_BITS) - 1


def decode_kinds(records: Ids) -> Ints:
    """Return each record's kind, by the graph's numbering."""
    return _decode_kinds(records.buffer, records.starts)


@kernel
def _decode_kinds(text: Bytes, starts: Ints) -> Ints:
    kinds = np.empty(len(starts), np.int64)
    for index, start in enumerate(starts):
        kinds[index] = _read_uint32(text, start + 8)
    return kinds


@kernel
def compute_id_tokens(salt: np.uint64, hashes: Hashes) -> Hashes:
    tokens = np.empty(len(hashes), np.uint64)
    for index, id_hash in enumerate(hashes):
        tokens[index] = _hash_token(salt, id_hash)
    return tokens


@kernel
def lookup_tokens(tokens: Tokens, vocabulary: Hashes) -> Tokens:
    """Return the tokens that are in the sorted `vocabulary`, with its rows as their values. Overwrites `tokens`."""
    count = 0
    rows = np.empty(len(tokens.values), np.int64)
    for index, value in enumerate(tokens.values):
        low = 0
        high = len(vocabulary)
        while low < high:
            middle = (low + high) // 2
            if vocabulary[middle] < value:
                low = middle + 1
            else:
                high = middle
        if low < len(vocabulary) and vocabulary[low] == value:
            rows[count] = low
            tokens.owners[count] = tokens.owners[index]
            tokens.weights[count] = tokens.weights[index]
            tokens.columns[count] = tokens.columns[index]
            count += 1
    return Tokens(tokens.owners[:count], rows[:count], tokens.weights[:count], tokens.columns[:count])


@kernel
def add_token_vectors(values: Floats, tokens: Tokens, table: Floats) -> None:
    """Add each token's weighted row of `table` (token_count, width) to its owner's row of `values`."""
    for index, owner in enumerate(tokens.owners):
        target = values[owner]
        vector = table[tokens.values[index]]
        weight = tokens.weights[index]
        for column in range(len(vector)):
            target[column] += weight * vector[column]


@kernel
def _read_inputs(
    binding: ColumnBinding, text: Bytes, starts: Ints, ends: Ints, hashes: Hashes
) -> tuple[Floats, Tokens]:
    inputs = np.empty((len(starts), len(binding.blank)), np.float32)
    max_tokens_per_node = 1 + _DATE_PARTS
    for column in binding.columns:
        max_tokens_per_node += (
            _MAX_TOKENS_PER_CELL if column.code >= _LIST else _DATE_PARTS * (column.code in (_DATE, _CATEGORY))
        )
    capacity = 0
    for node in range(len(starts)):
        capacity += min(max_tokens_per_node, 1 + _DATE_PARTS + ends[node] - starts[node])
    tokens = Tokens(
        np.empty(capacity, np.int64),
        np.empty(capacity, np.uint64),
        np.ones(capacity, np.float32),
        np.empty(capacity, np.int64),
    )

    count = 0
    for node in range(len(starts)):
        row = inputs[node]
        first = count
        for index in range(len(row)):
            row[index] = binding.blank[index]
        count = _add_token(tokens, count, binding.salt, hashes[node], FROM_ID)
        time = int(np.uint64(read_word(text, starts[node])).view(np.int64))
        if binding.reads_time and time != NO_TIME:
            count = _add_date_parts(tokens, count, binding.salt, time, FROM_TIME)
        index = starts[node] + _HEAD_BYTES
        while index < ends[node]:
            number, length = _decode_cell_header(text, index)
            if number < len(binding.columns):
                count = _read_cell(binding, number, text[index + 4 : index + 4 + length], row, tokens, count)
            index += 4 + (length + 3) // 4 * 4
        for index in range(first, count):
            tokens.owners[index] = node
    return inputs, Tokens(tokens.owners[:count], tokens.values[:count], tokens.weights[:count], tokens.columns[:count])


@inlined
def _read_cell(binding: ColumnBinding, number: int, cell: Bytes, row: Floats, tokens: Tokens, count: int) -> int:
    column = binding.columns[number]
    first, width = column.first, column.width
    if column.flags_missing and column.code != _UNUSED:
        row[first + width] = 0
    if column.code in (_NUMBER, _DATE):
        value = np.uint64(read_word(cell, 0)).view(np.float64)
        for index in range(first, first + width):
            row[index] = min(max((value - binding.center[index]) * binding.scale[index], -column.limit), column.limit)
        if column.code == _DATE:
            return _add_date_parts(tokens, count, column.salt, int(value), number)
    elif column.code == _VECTOR:
        squares = 0.0
        for index in range(first, first + width):
            row[index] = (
                np.uint32(_read_uint32(cell, 4 * (index - first))).view(np.float32) - binding.center[index]
            ) * binding.scale[index]
        for index in range(first, first + width * column.unit_length):
            squares += np.float64(row[index]) * row[index]
        if squares > 0:
            inverse_norm = np.float32(1 / np.sqrt(squares))
            for index in range(first, first + width):
                row[index] *= inverse_norm
    elif column.code != _UNUSED:
        return _add_words(tokens, count, column.salt, cell, column.code, number, binding.folds_text)
    return count


@inlined
def _add_words(tokens: Tokens, first: int, salt: np.uint64, cell: Bytes, code: int, number: int, folds: bool) -> int:
    """A category is one word, a list has one for each item, and text has one for each run of letters and digits."""
    count = first
    word = np.uint64(0)
    length = 0
    in_cjk = False
    for index in range(len(cell) + 1):
        byte = int(np.int64(cell[index])) if index < len(cell) else _SEPARATOR
        is_separator = index == len(cell) or (code == _LIST and byte == _SEPARATOR)
        begins_word = False
        if folds or code == _TEXT:
            byte += 32 * (65 <= byte <= 90)
        if code == _TEXT:
            is_separator = not (97 <= byte <= 122 or 48 <= byte <= 57 or byte >= 128)
            is_separator |= _is_no_break_space(cell, index) or _is_no_break_space(cell, index - 1)
            if not 0x80 <= byte < 0xC0:
                begins_word = in_cjk or byte >= _FIRST_OF_CJK
                in_cjk = byte >= _FIRST_OF_CJK
        if (is_separator or begins_word) and length:
            if count - first < _MAX_TOKENS_PER_CELL:
                count = _add_token(tokens, count, salt, word, number)
            word = np.uint64(0)
            length = 0
        if not is_separator:
            word = (word ^ np.uint64(byte)) * np.uint64(0x100000001B3) + np.uint64(1)
            length += 1
    for index in range(first, count):
        tokens.weights[index] = 1 / np.sqrt(count - first)
    return count


@inlined
def _is_no_break_space(cell: Bytes, index: int) -> bool:
    return bool(0 <= index < len(cell) - 1 and cell[index] == 0xC2 and cell[index + 1] == 0xA0)


@inlined
def _add_date_parts(tokens: Tokens, count: int, salt: np.uint64, time: int, number: int) -> int:
    """Add tokens for the hour, the weekday and the twelfth of the year. `time` is in microseconds."""
    day = time // DAY
    count = _add_token(tokens, count, salt, np.uint64(time % DAY * 24 // DAY), number)
    count = _add_token(tokens, count, salt, np.uint64(100 + day % 7), number)
    return _add_token(tokens, count, salt, np.uint64(200 + day * 4800 // 146_097 % 12), number)


@inlined
def _hash_token(salt: np.uint64, word: np.uint64) -> np.uint64:
    return mix(salt + mix(word))


@inlined
def _add_token(tokens: Tokens, count: int, salt: np.uint64, word: np.uint64, column: int) -> int:
    tokens.values[count] = _hash_token(salt, word)
    tokens.columns[count] = column
    return count + 1


@inlined
def _read_uint32(text: Bytes, index: int) -> np.uint32:
    low = np.uint32(text[index]) | np.uint32(text[index + 1]) << np.uint32(8)
    return np.uint32(low | np.uint32(text[index + 2]) << np.uint32(16) | np.uint32(text[index + 3]) << np.uint32(24))
