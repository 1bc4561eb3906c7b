"""The little that a store must know of a set's name: whose set it is, and whether its members count as edges.

A name is a node's id, perhaps after a tag that begins with a byte that UTF-8 never has. codecs/record.py adds the tags.
"""

from sageserve_kernels.ids import LOWEST_TAG, TAG_BYTES

EDGE_MARKER = 0xFF
WEIGHT_MARKER = LOWEST_TAG


def strip_tag(name: bytes) -> bytes:
    return name[TAG_BYTES:] if name and name[0] >= LOWEST_TAG else name


def is_weight_entry(name: bytes) -> bool:
    return name[0] == WEIGHT_MARKER
