"""TFRecord framing: length, checksum of the length, payload, checksum of the payload."""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c

OVERHEAD = 16
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
# Protobuf's own limit.
_LONGEST_PAYLOAD = 2**31


class FramingError(ValueError):
    """The bytes are not whole TFRecords. Callers add the file's name."""


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    length = len(payload)
    header = _HEADER.pack(length, _masked_crc(length.to_bytes(8, "little")))
    return b"".join((header, payload, _CHECKSUM.pack(_masked_crc(payload))))


def payload(framed: bytes) -> bytes:
    return framed[_HEADER.size : -_CHECKSUM.size]


def checked_payload(framed: bytes | memoryview) -> bytes:
    """Of exactly one record."""
    data = bytes(framed[_HEADER.size : -_CHECKSUM.size])
    if len(framed) < OVERHEAD or _HEADER.unpack_from(framed)[0] != len(data):
        raise FramingError("has the wrong length")
    if _CHECKSUM.unpack_from(framed, len(framed) - _CHECKSUM.size)[0] != _masked_crc(data):
        raise FramingError("does not match its checksum")
    return data


def framed_lengths(stream: IO[bytes]) -> Iterator[int]:
    """Of each record of a seekable stream, whose payloads are passed over."""
    offset = 0
    while header := stream.read(_HEADER.size):
        length = int.from_bytes(header[:8], "little")
        if header[8:] != _CHECKSUM.pack(_masked_crc(header[:8])):
            raise FramingError(f"the length of the record at byte {offset} is damaged")
        yield length + OVERHEAD
        offset = stream.seek(offset + length + OVERHEAD)


def read_payloads(stream: IO[bytes]) -> Iterator[bytes]:
    """Each payload of a buffered stream, with both of its checksums checked."""
    offset = 0
    while header := stream.read(_HEADER.size):
        if len(header) < _HEADER.size:
            raise FramingError(f"it ends inside the record at byte {offset}")
        length, length_crc = _HEADER.unpack(header)
        if length_crc != _masked_crc(header[:8]) or length > _LONGEST_PAYLOAD:
            raise FramingError(f"the length of the record at byte {offset} is damaged")
        payload, checksum = stream.read(length), stream.read(_CHECKSUM.size)
        if len(checksum) < _CHECKSUM.size:
            raise FramingError(f"it ends inside the record at byte {offset}")
        if _CHECKSUM.unpack(checksum)[0] != _masked_crc(payload):
            raise FramingError(f"the record at byte {offset} does not match its checksum")
        yield payload
        offset += length + OVERHEAD
