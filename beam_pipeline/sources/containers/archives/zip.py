"""Lists the members of a zip file, one at a time.

Python's `zipfile` would hold the whole central directory in memory, at 600 bytes for each member.
"""

import io
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

from beam_pipeline.sources.containers.archives import LINK, ArchiveFormat, Member
from beam_pipeline.sources.containers.container import Damage
from beam_pipeline.storage import members

_MEMBER_SIGNATURE = b"PK\3\4"
_ENTRY_SIGNATURE = b"PK\1\2"
_END_SIGNATURE = b"PK\5\6"
_END64_SIGNATURE = b"PK\6\6"
_SPLIT_SIGNATURE = b"PK\7\x08"
# The record that ends a zip, and its Zip64 form. Each unpacks to its signature, the disk's number,
# the count of entries, and the length and the offset of the directory.
_END = struct.Struct("<4sH4xHLL2x")
_END64 = struct.Struct("<4s12xL12xQQQ")
# A pointer of this size lies between the two end records.
_END64_POINTER_BYTES = 20
# The end records take under 128 bytes, and a comment of up to 64 KiB may follow them.
_TAIL_BYTES = 2**16 + 128
# An entry of the directory. `_read_entry` names the fields.
_ENTRY = struct.Struct("<4sxB2xHH4xLLLHHH4xLL")
# A size or offset with this value has its true value in the Zip64 extra field.
_OVERFLOW = 2**32 - 1
_ENCRYPTED_FLAG = 1
_UNIX_SYSTEM = 3
# The ids of two extra fields.
_ZIP64_FIELD = 0x0001
_UNICODE_NAME_FIELD = 0x7075
# The compression methods that can be read, and the names of some that cannot.
_PACKINGS = {0: members.ZIP_STORED, 8: members.ZIP_DEFLATED}
_METHOD_NAMES = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard"}
_UNPACK_IT = "Unpack it and give the folder, or repack it as a plain zip or a tar."


def _is_zip(head: bytes) -> bool:
    return head.startswith((_MEMBER_SIGNATURE, _END_SIGNATURE, _SPLIT_SIGNATURE))


def _members(stream: IO[bytes]) -> Iterator[Member]:
    """Yields a member for each entry in a zip's directory that is not a folder.

    Raises Damage if the directory is damaged, or if a member is encrypted or has an unsupported
    compression.
    """
    try:
        entries_left, start, end = _find_directory(stream)
        stream.seek(start)
        while stream.tell() < end:
            member = _read_entry(stream)
            if member.offset + member.length > start:
                raise Damage(f"its directory puts {member.name} outside it")
            entries_left -= 1
            if not member.name.endswith("/"):
                yield member
    except struct.error:
        raise Damage("its directory is damaged") from None
    # Old tools let the 16-bit count overflow.
    if entries_left % 2**16:
        raise Damage("its directory is damaged")


def _find_directory(stream: IO[bytes]) -> tuple[int, int, int]:
    """Returns the central directory's count of entries, and the offsets of its start and end."""
    size = stream.seek(0, io.SEEK_END)
    tail_start = stream.seek(max(0, size - _TAIL_BYTES))
    tail = stream.read()
    search_end = len(tail) - _END.size + len(_END_SIGNATURE)
    position = tail.rfind(_END_SIGNATURE, 0, search_end)
    if position < 0:
        raise Damage("it is cut short, and lacks the directory that ends a zip")
    _, disk, count, length, start = _END.unpack_from(tail, position)
    position64 = position - _END64_POINTER_BYTES - _END64.size
    if position64 >= 0 and tail.startswith(_END64_SIGNATURE, position64):
        position = position64
        _, disk, count, length, start = _END64.unpack_from(tail, position)
    if disk:
        raise Damage(
            "it is one part of a split zip", "Join the parts: zip -s 0 FILE --out whole.zip"
        )
    if start + length != tail_start + position:
        raise Damage("its directory is not at the position that the zip states")
    return count, start, start + length


def _read_entry(stream: IO[bytes]) -> Member:
    """Reads the directory's next entry, and returns the member that it describes.

    Raises `struct.error` if the entry is malformed. Raises Damage if the member is encrypted or has
    an unsupported compression.
    """
    fields = _ENTRY.unpack(stream.read(_ENTRY.size))
    signature, system, flags, method, crc, length, size, *text_lengths, attributes, offset = fields
    if signature != _ENTRY_SIGNATURE:
        raise struct.error
    raw_name, extra, _comment = map(stream.read, text_lengths)
    extra_fields = dict(_extra_fields(extra))

    stated = (size, length, offset)
    if _OVERFLOW in stated:
        # The Zip64 field has a 64-bit number for each value that overflowed, in this order.
        zip64 = extra_fields.get(_ZIP64_FIELD, b"")
        true_values = iter(struct.unpack_from(f"<{stated.count(_OVERFLOW)}Q", zip64))
        if size == _OVERFLOW:
            size = next(true_values)
        if length == _OVERFLOW:
            length = next(true_values)
        if offset == _OVERFLOW:
            offset = next(true_values)

    # This field has a version byte, the checksum of the name that it replaces, and a UTF-8 name.
    unicode_field = extra_fields.get(_UNICODE_NAME_FIELD, b"")
    if unicode_field[1:5] == zlib.crc32(raw_name).to_bytes(4, "little"):
        raw_name = unicode_field[5:]
    name = raw_name.decode(errors="surrogateescape")

    if flags & _ENCRYPTED_FLAG:
        raise Damage("it is encrypted", _UNPACK_IT)
    if method not in _PACKINGS:
        method_name = _METHOD_NAMES.get(method, f"method {method}")
        raise Damage(f"it is compressed with {method_name}", _UNPACK_IT)
    is_link = system == _UNIX_SYSTEM and stat.S_ISLNK(attributes >> 16)
    refusal = LINK if is_link else None
    return Member(name, size, offset, length, _PACKINGS[method], crc, refusal)


def _extra_fields(data: bytes) -> Iterator[tuple[Any, bytes]]:
    """Yields the id and the content of each of an entry's extra fields."""
    while len(data) >= 4:
        field_id, length = struct.unpack_from("<HH", data)
        yield field_id, data[4 : 4 + length]
        data = data[4 + length :]


FORMAT = ArchiveFormat(
    recognises=_is_zip,
    members=_members,
    is_sequential=False,
    # Windows writes names in its DOS code page.
    encodings=("cp437", "cp932", "gb18030", "cp949"),
)
