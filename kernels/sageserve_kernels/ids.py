"""Node ids in bulk, as spans of one buffer, and their hashes."""

from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Bytes, Hashes, Ints, compute_offsets, get_lengths
from sageserve_kernels.jit import inlined, kernel, read_word

_WORD = np.uint64

# An id may be prefixed by a tag, whose first byte (0xFE or 0xFF) is invalid in UTF-8. Tags are not hashed.
TAG_BYTES = 8
LOWEST_TAG = 0xFE


class Ids(NamedTuple):
    """Id i is the UTF-8 text `text[starts[i]:ends[i]]`."""

    text: bytes
    starts: Ints
    ends: Ints

    @classmethod
    def from_list(cls, ids: list[bytes]) -> Ids:
        offsets = compute_offsets(get_lengths(ids))
        return cls(b"".join(ids), offsets[:-1], offsets[1:])

    def get(self, index: int) -> bytes:
        return self.text[self.starts[index] : self.ends[index]]

    def take(self, indices: Ints | slice) -> Ids:
        return Ids(self.text, self.starts[indices], self.ends[indices])

    def tolist(self) -> list[bytes]:
        text = self.text
        return [text[start:end] for start, end in zip(self.starts.tolist(), self.ends.tolist())]

    @property
    def buffer(self) -> Bytes:
        """`text` as a uint8 array, for kernels."""
        return np.frombuffer(self.text, np.uint8)

    def concatenate(self, others: Ids) -> Ids:
        text, starts, ends = others
        if text is not self.text:
            text, starts, ends = self.text + text, starts + len(self.text), ends + len(self.text)
        return Ids(text, np.concatenate((self.starts, starts)), np.concatenate((self.ends, ends)))

    def strip_tags(self) -> tuple[Ids, Ints]:
        """Return the untagged ids, and each tag's first two bytes as an integer (0 if untagged). No id may be empty."""
        text = self.buffer
        first_bytes = text[self.starts].astype(np.int64)
        has_tag = first_bytes >= LOWEST_TAG
        tags = (first_bytes << 8 | text[self.starts + has_tag]) * has_tag
        return Ids(self.text, self.starts + TAG_BYTES * has_tag, self.ends), tags

    def compute_hashes(self) -> Hashes:
        """Return the SipHash-1-3 of each id with a zero key. The hash is part of the stored format."""
        return compute_siphash(self.buffer, self.starts, self.ends)

    def find_first_occurrences(self, hashes: Hashes) -> np.ndarray:
        """Return, as int32, the index of the first id that equals each. `hashes` are from `compute_hashes`."""
        return find_first_occurrences(self.buffer, self.starts, self.ends, hashes)


def assign_buckets(hashes: Hashes, count: int) -> Hashes:
    """Return each hash's bucket in [0, `count`). Use the upper 32 bits, since the lower select the partition."""
    return (hashes >> np.uint64(32)) % np.uint64(count)


@inlined
def _rotate(word: np.uint64, bits: int) -> np.uint64:
    return (word << _WORD(bits)) | (word >> _WORD(64 - bits))


@inlined
def _mix_round(
    a: np.uint64, b: np.uint64, c: np.uint64, d: np.uint64
) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    a, c = a + b, c + d
    b, d = _rotate(b, 13) ^ a, _rotate(d, 16) ^ c
    a = _rotate(a, 32) + d
    c = c + b
    return a, _rotate(b, 17) ^ c, _rotate(c, 32), _rotate(d, 21) ^ a


@inlined
def load_word(text: Bytes, start: int, count: int) -> np.uint64:
    """Return min(`count`, 8) bytes from `text[start]`, as a little-endian word."""
    if start + 8 <= len(text):
        return _WORD(read_word(text, start) & (~(~_WORD(0) << _WORD(8 * count)) if count < 8 else ~_WORD(0)))
    word = _WORD(0)
    for byte in range(min(count, 8)):
        word |= _WORD(text[start + byte]) << _WORD(8 * byte)
    return word


@kernel
def compute_siphash(text: Bytes, starts: Ints, ends: Ints) -> Hashes:
    """Return the (N,) hashes of `text[starts[i]:ends[i]]`, excluding any tag."""
    hashes = np.empty(len(starts), np.uint64)
    for index in range(len(starts)):
        start, end = starts[index], ends[index]
        if start < end and text[start] >= LOWEST_TAG:
            start += TAG_BYTES
        block = start
        a, b = _WORD(0x736F6D6570736575), _WORD(0x646F72616E646F6D)
        c, d = _WORD(0x6C7967656E657261), _WORD(0x7465646279746573)
        while block <= end:
            word = load_word(text, block, end - block)
            if end - block < 8:  # the last word also holds the length
                word |= _WORD(end - start) << _WORD(56)
            a, b, c, d = _mix_round(a, b, c, d ^ word)
            a ^= word
            block += 8
        c ^= _WORD(0xFF)
        for _ in range(3):
            a, b, c, d = _mix_round(a, b, c, d)
        hashes[index] = a ^ b ^ c ^ d
    return hashes


@inlined
def has_same_bytes(first: Bytes, first_start: int, second: Bytes, second_start: int, length: int) -> bool:
    for offset in range(0, length, 8):
        if load_word(first, first_start + offset, length - offset) != load_word(
            second, second_start + offset, length - offset
        ):
            return False
    return True


@kernel
def find_first_occurrences(text: Bytes, starts: Ints, ends: Ints, hashes: Hashes) -> np.ndarray:
    size = 16
    while size < 2 * len(hashes):
        size *= 2
    table = np.zeros(size, np.int32)  # 1 + an index, with linear probing
    first = np.empty(len(hashes), np.int32)
    for index in range(len(hashes)):
        length = ends[index] - starts[index]
        entry = np.int64(hashes[index] >> _WORD(20)) & (size - 1)
        while table[entry]:
            other = table[entry] - 1
            may_match = hashes[other] == hashes[index] and ends[other] - starts[other] == length
            if may_match and has_same_bytes(text, starts[other], text, starts[index], length):
                break
            entry = (entry + 1) & (size - 1)
        if not table[entry]:
            table[entry] = index + 1
        first[index] = table[entry] - 1
    return first
