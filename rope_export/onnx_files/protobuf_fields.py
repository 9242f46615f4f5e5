"""Protobuf's wire format, as far as it takes to read or write a model's weights one at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
GRAPH_FIELD = 7
INITIALIZER_FIELD = 5
RAW_DATA_FIELD = 9
# The wire types of a number of variable length, and of a field that starts with its length.
VARINT = 0
LENGTH_DELIMITED = 2
# The bytes of the other wire types that ONNX has.
FIXED_BYTES = {1: 8, 5: 4}
MAX_VARINT_BYTES = 10


class WireError(Exception):
    """The bytes are no protobuf message."""


@dataclass(frozen=True)
class Field:
    """Where a field lies in a file."""

    number: int
    wire_type: int
    # The offsets of its tag, of its content, and of the next field.
    start: int
    content: int
    end: int

    def holds(self, number: int) -> bool:
        """Tell whether this is the message or the bytes with that field number."""
        return self.number == number and self.wire_type == LENGTH_DELIMITED

    def read(self, file: BinaryIO) -> bytes:
        """Return the field as it is stored, with its tag."""
        file.seek(self.start)
        return file.read(self.end - self.start)


def fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message between these offsets, without reading their content.

    Raises:
        WireError: They do not make up a message.
    """
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_varint(file), 8)
        length = _content_length(file, wire_type)
        field = Field(number, wire_type, start, file.tell(), file.tell() + length)
        if field.end > end:
            raise WireError("A field goes past the end of its message.")
        yield field
        start = field.end


def _content_length(file: BinaryIO, wire_type: int) -> int:
    """Return the length of the content that follows a tag, and leave the file at its start."""
    if wire_type == LENGTH_DELIMITED:
        return _varint(file)
    if wire_type in FIXED_BYTES:
        return FIXED_BYTES[wire_type]
    if wire_type != VARINT:
        raise WireError(f"A field has the wire type {wire_type}.")
    start = file.tell()
    _varint(file)
    length = file.tell() - start
    file.seek(-length, os.SEEK_CUR)
    return length


def _varint(file: BinaryIO) -> int:
    """Read a number. It goes in groups of seven bits, lowest first. The top bit says that another follows."""
    number = 0
    for group in range(MAX_VARINT_BYTES):
        byte = file.read(1)
        if not byte:
            break
        number |= (byte[0] & 0x7F) << (7 * group)
        if byte[0] <= 0x7F:
            return number
    raise WireError("A number has no end.")


def field_header(number: int, length: int) -> bytes:
    """Encode the tag of a length-delimited field, and then its length, as `_varint` reads it."""
    header = [number << 3 | LENGTH_DELIMITED]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)
