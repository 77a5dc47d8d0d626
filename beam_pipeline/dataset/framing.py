"""Writes and reads TFRecord framing.

A framed record has four parts: the payload's length (8 bytes), a checksum of that length (4 bytes),
the payload, and a checksum of the payload (4 bytes).
"""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c

# The number of bytes that framing adds to a payload.
OVERHEAD = 16
_LENGTH_BYTES = 8
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
# The constant that TFRecord adds to a rotated CRC.
_MASK_DELTA = 0xA282EAD8
# No protobuf can be longer than this.
_LONGEST_PAYLOAD = 2**31


class FramingError(ValueError):
    """An error for bytes that are not whole, undamaged records.

    Its message is only a fragment. The caller adds the name of the file.
    """


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + _MASK_DELTA) & 0xFFFFFFFF


def frame_payload(payload: bytes) -> bytes:
    """Returns a payload as one TFRecord, with its length and both checksums."""
    length = len(payload)
    header = _HEADER.pack(length, _masked_crc(length.to_bytes(_LENGTH_BYTES, "little")))
    return b"".join((header, payload, _CHECKSUM.pack(_masked_crc(payload))))


def checked_payload(framed: bytes | memoryview) -> bytes:
    """Returns the payload of exactly one framed record.

    Raises FramingError if the payload does not match its stated length or its checksum.
    """
    payload = bytes(framed[_HEADER.size : -_CHECKSUM.size])
    if len(framed) < OVERHEAD or _HEADER.unpack_from(framed)[0] != len(payload):
        raise FramingError("has the wrong length")
    [checksum] = _CHECKSUM.unpack_from(framed, len(framed) - _CHECKSUM.size)
    if checksum != _masked_crc(payload):
        raise FramingError("does not match its checksum")
    return payload


def framed_lengths(stream: IO[bytes]) -> Iterator[int]:
    """Yields the length of each record in a seekable stream, including its framing.

    The payloads are skipped without being read. Raises FramingError at a damaged length.
    """
    offset = 0
    while header := stream.read(_HEADER.size):
        if not starts_a_record(header):
            raise FramingError(f"the length of the record at byte {offset} is damaged")
        framed_length = int.from_bytes(header[:_LENGTH_BYTES], "little") + OVERHEAD
        yield framed_length
        offset = stream.seek(offset + framed_length)


def starts_a_record(head: bytes) -> bool:
    """Returns whether the bytes start with a length and the right checksum for that length."""
    expected = _CHECKSUM.pack(_masked_crc(head[:_LENGTH_BYTES]))
    return head[_LENGTH_BYTES : _HEADER.size] == expected


def read_frames(
    stream: IO[bytes], longest: int = _LONGEST_PAYLOAD
) -> Iterator[tuple[int, bytes, bool]]:
    """Yields `(payload offset, payload, matches its checksum)` for each record of a stream.

    The stream must be buffered. Raises FramingError if it ends inside a record, or if a record's
    length is damaged or over `longest`.
    """
    offset = 0
    while header := stream.read(_HEADER.size):
        if len(header) < _HEADER.size:
            raise FramingError(f"it ends inside the record at byte {offset}")
        if not starts_a_record(header):
            raise FramingError(f"the length of the record at byte {offset} is damaged")
        length, _ = _HEADER.unpack(header)
        if length > longest:
            raise FramingError(f"the length of the record at byte {offset} is over {longest:,}")
        payload = stream.read(length)
        checksum = stream.read(_CHECKSUM.size)
        if len(checksum) < _CHECKSUM.size:
            raise FramingError(f"it ends inside the record at byte {offset}")
        matches_checksum = _CHECKSUM.unpack(checksum)[0] == _masked_crc(payload)
        yield offset + _HEADER.size, payload, matches_checksum
        offset += length + OVERHEAD


def checked_lengths(data: bytes) -> Iterator[int]:
    """Yields the length of each whole record's payload, up to where `data` ends inside a record.

    Raises FramingError at any damage. It is much quicker than `read_payloads` for small records.
    """
    offset = 0
    size = len(data)
    while offset + _HEADER.size <= size:
        length, length_checksum = _HEADER.unpack_from(data, offset)
        if length_checksum != _masked_crc(data[offset : offset + _LENGTH_BYTES]):
            raise FramingError(f"the length of the record at byte {offset} is damaged")
        start = offset + _HEADER.size
        offset += length + OVERHEAD
        if offset > size:
            return
        [checksum] = _CHECKSUM.unpack_from(data, start + length)
        if checksum != _masked_crc(data[start : start + length]):
            raise FramingError(f"the record at byte {start - _HEADER.size} is damaged")
        yield length


def read_payloads(stream: IO[bytes]) -> Iterator[bytes]:
    """Yields the payload of each record of a buffered stream. Raises FramingError at any damage."""
    for payload_offset, payload, matches_checksum in read_frames(stream):
        if not matches_checksum:
            offset = payload_offset - _HEADER.size
            raise FramingError(f"the record at byte {offset} does not match its checksum")
        yield payload
