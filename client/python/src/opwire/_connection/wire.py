"""Frames and finds chunks by hand, because protobuf would copy their bytes two or three times."""

from collections.abc import Iterator
from typing import NamedTuple

from opwire.v1 import opwire_pb2 as pb

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# Up to here, protobuf's copies cost less than walking the message in Python.
_SMALL_MESSAGE_BYTES = 256 << 10


class Chunk(NamedTuple):
    request: int
    number: int
    data: bytes | memoryview


def read_events(message: bytes) -> Iterator[pb.Event | Chunk]:
    """The events of a SessionResponse. A large message's chunks are views of it."""
    if len(message) <= _SMALL_MESSAGE_BYTES:
        yield from pb.SessionResponse.FromString(message).events
        return
    for field, _, event in _fields(memoryview(message)):
        if field != pb.SessionResponse.EVENTS_FIELD_NUMBER:
            continue
        chunks = [body for kind, _, body in _fields(event) if kind == pb.Event.CHUNK_FIELD_NUMBER]
        yield _read_chunk(chunks[0]) if chunks else pb.Event.FromString(bytes(event))


def chunk_header(request: int, index: int, size: int) -> bytes:
    """What precedes `size` bytes of data in a SessionRequest that holds one Chunk."""
    header = pb.Chunk(request=request, index=index).SerializeToString()
    header += _field_header(pb.Chunk.DATA_FIELD_NUMBER, size)
    for field in (pb.Command.CHUNK_FIELD_NUMBER, pb.SessionRequest.COMMANDS_FIELD_NUMBER):
        header = _field_header(field, len(header) + size) + header
    return header


def _field_header(field: int, size: int) -> bytes:
    header = bytearray([field << 3 | _LENGTH_DELIMITED])
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)


def _read_chunk(message: memoryview) -> Chunk:
    request, number, data = 0, 0, message[:0]
    for field, value, body in _fields(message):
        if field == pb.Chunk.REQUEST_FIELD_NUMBER:
            request = value
        elif field == pb.Chunk.INDEX_FIELD_NUMBER:
            number = value
        elif field == pb.Chunk.DATA_FIELD_NUMBER:
            data = body
    return Chunk(request, number, data)


def _fields(message: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Each field's number, with its value if it is a varint, or else its bytes."""
    position = 0
    while position < len(message):
        tag, position = _read_varint(message, position)
        value = size = 0
        if tag & 7 == _VARINT:
            value, position = _read_varint(message, position)
        elif tag & 7 == _LENGTH_DELIMITED:
            size, position = _read_varint(message, position)
        else:
            size = _FIXED_SIZES[tag & 7]
        yield tag >> 3, value, message[position : position + size]
        position += size


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = message[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position
