"""Random messages in protobuf's wire format, in every encoding that it allows and in many that it does not."""

import struct

from google.protobuf.descriptor import FieldDescriptor

VARINT, FIXED64, LENGTH_DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
_TEXTS = [b"", b"a", b"n1", b"item:2", b"2024-01-01", "é😀".encode(), b"x" * 127, b"y" * 128, b"z" * 300]
_INVALID_TEXTS = [b"\xff", b"\xc3", b"\xa9", b"\xed\xa0\x80", b"\xc0\x80"]
_NUMBERS = [0.0, -0.0, 1.0, -2.5, 1e20, float("inf"), float("nan")]


class WireFuzzer:
    """`random` is a `random.Random`. Each choice is an unusual one with the probability `oddity`."""

    def __init__(self, random, oddity):
        self._random, self._oddity = random, oddity

    def generate_message(self, descriptor):
        random, fields = self._random, []
        chosen = [random.choice(oneof.fields) for oneof in descriptor.oneofs]
        for field in descriptor.fields:
            if self._is_odd():
                count = random.randrange(4)
            elif field.containing_oneof:
                count = int(field in chosen)
            elif field.name == "links":  # which are rare, since the cell scanner leaves their batch to protobuf
                count = int(random.random() < 0.05)
            else:
                count = random.randrange(3 if field.is_repeated else 2) or int(field.name == "name")
            fields += [self._generate_field(field) for _ in range(count)]
        while self._is_odd() and len(fields) < 30:
            fields.insert(random.randint(0, len(fields)), self._generate_arbitrary_field())
        if self._is_odd():
            random.shuffle(fields)
        data = bytearray(b"".join(fields))
        if self._is_odd() and self._is_odd(0.3):
            offset = random.randint(0, len(data))
            data[offset : offset + random.choice([0, 1, 2, 1000])] = random.randbytes(random.randrange(3))
        return bytes(data)

    def _is_odd(self, probability=None):
        return self._random.random() < (probability or self._oddity)

    def _generate_field(self, field):
        random, number = self._random, field.number
        if field.message_type:
            return self._encode_delimited(number, self.generate_message(field.message_type))
        if field.type == FieldDescriptor.TYPE_STRING:
            text = b"column%d" % random.randrange(500) if field.name == "name" else random.choice(_TEXTS)
            is_invalid = self._is_odd() and self._is_odd(0.2)
            return self._encode_delimited(number, random.choice(_INVALID_TEXTS) if is_invalid else text)
        if field.type == FieldDescriptor.TYPE_DOUBLE:
            return self._encode_tag(number, FIXED64) + struct.pack("<d", random.choice(_NUMBERS))
        if field.type == FieldDescriptor.TYPE_FLOAT:
            floats = [struct.pack("<f", random.choice(_NUMBERS)) for _ in range(random.choice([0, 1, 3, 40]))]
            if field.is_repeated and not self._is_odd():
                return self._encode_delimited(number, b"".join(floats))
            return b"".join(self._encode_tag(number, FIXED32) + each for each in floats)
        return self._encode_tag(number, VARINT) + self._encode_varint(random.choice([0, 1, 1, 2, 2**32, 2**64 - 1]))

    def _generate_arbitrary_field(self, depth=0):
        """Its number may be a known one, with another wire type."""
        random = self._random
        number = random.choice([0, 2**29, 2**32 + 1] if self._is_odd(0.02) else [*range(1, 17), 1000, 2**29 - 1])
        wire_type = random.choice([END_GROUP, 6, 7] if self._is_odd(0.02) else [0, 1, 2, 3, 3, 5])
        if wire_type == LENGTH_DELIMITED:
            return self._encode_delimited(number, random.choice(_TEXTS))
        value = {VARINT: self._encode_varint(random.getrandbits(64)), FIXED64: bytes(8), FIXED32: bytes(4)}
        if wire_type == START_GROUP:
            inner = b"".join(
                self._generate_arbitrary_field(depth + 1) for _ in range(random.randrange(3) * (depth < 3))
            )
            value[START_GROUP] = inner + self._encode_tag(number + self._is_odd(0.03), END_GROUP)
        return self._encode_tag(number, wire_type) + value.get(wire_type, b"")

    def _encode_delimited(self, number, payload):
        return self._encode_tag(number, LENGTH_DELIMITED) + self._encode_varint(len(payload)) + payload

    def _encode_tag(self, number, wire_type):
        return self._encode_varint(number << 3 | wire_type)

    def _encode_varint(self, value):
        """It is sometimes padded, up to or beyond the lengths that parsers accept."""
        length = max(1, -(-value.bit_length() // 7))
        if self._is_odd() and self._is_odd(0.1):
            length = max(length, self._random.choice([2, 2, 3, 5, 5, 6, 10, 11]))
        return bytes(value >> 7 * index & 0x7F | 0x80 * (index < length - 1) for index in range(length))
