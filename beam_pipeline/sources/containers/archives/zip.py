"""Zip files. `zipfile` would hold the whole directory, at 600 bytes for each member."""

import io
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

from beam_pipeline.sources.containers.archives import LINK, ArchiveFormat, Member
from beam_pipeline.sources.containers.container import Damage
from beam_pipeline.storage import members

# The count of entries, and the length and the offset of the directory.
_END, _END64 = struct.Struct("<4sH4xHLL2x"), struct.Struct("<4s12xL12xQQQ")
_END64_POINTER_BYTES, _LONGEST_COMMENT = 20, 2**16
_ENTRY = struct.Struct("<4sxB2xHH4xLLLHHH4xLL")
_OVERFLOW = 2**32 - 1
_ENCRYPTED, _UNIX = 1, 3
_ZIP64, _UNICODE_NAME = 0x0001, 0x7075
_PACKINGS = {0: members.ZIP_STORED, 8: members.ZIP_DEFLATED}
_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard"}
_UNPACK = "Unpack it and give the folder, or repack it as a plain zip or a tar."


def _members(stream: IO[bytes]) -> Iterator[Member]:
    try:
        count, start, end = _directory(stream)
        stream.seek(start)
        while stream.tell() < end:
            member = _entry(stream)
            if member.offset + member.length > start:
                raise Damage(f"its directory puts {member.name} outside it")
            count -= 1
            if not member.name.endswith("/"):
                yield member
    except struct.error:
        raise Damage("its directory is damaged") from None
    # Old tools let the count overflow.
    if count % 2**16:
        raise Damage("its directory is damaged")


def _directory(stream: IO[bytes]) -> tuple[int, int, int]:
    """Its count of entries, its start and its end."""
    size = stream.seek(0, io.SEEK_END)
    before = stream.seek(max(0, size - _LONGEST_COMMENT - 2**7))
    tail = stream.read()
    if (at := tail.rfind(b"PK\5\6", 0, len(tail) - _END.size + 4)) < 0:
        raise Damage("it is cut short, and lacks the directory that ends a zip")
    _, disk, count, length, start = _END.unpack_from(tail, at)
    wide = at - _END64_POINTER_BYTES - _END64.size
    if wide >= 0 and tail.startswith(b"PK\6\6", wide):
        at, (_, disk, count, length, start) = wide, _END64.unpack_from(tail, wide)
    if disk:
        raise Damage("it is one part of a split zip", "Join the parts: zip -s 0 it --out whole.zip")
    if start + length != before + at:
        raise Damage("its directory is not where its end says")
    return count, start, start + length


def _entry(stream: IO[bytes]) -> Member:
    fields = _ENTRY.unpack(stream.read(_ENTRY.size))
    sign, system, flags, method, crc, length, size, *lengths, attributes, offset = fields
    if sign != b"PK\1\2":
        raise struct.error
    spelt, extra, _ = map(stream.read, lengths)
    extras = dict(_extras(extra))
    if _OVERFLOW in (size, length, offset):
        narrow = size, length, offset
        wide = iter(struct.unpack_from(f"<{narrow.count(_OVERFLOW)}Q", extras.get(_ZIP64, b"")))
        size, length, offset = (next(wide) if each == _OVERFLOW else each for each in narrow)
    if (other := extras.get(_UNICODE_NAME, b""))[1:5] == zlib.crc32(spelt).to_bytes(4, "little"):
        spelt = other[5:]
    name = spelt.decode(errors="surrogateescape")
    if flags & _ENCRYPTED:
        raise Damage("it is encrypted", _UNPACK)
    if method not in _PACKINGS:
        raise Damage(f"it is compressed with {_METHODS.get(method, f'method {method}')}", _UNPACK)
    is_link = system == _UNIX and stat.S_ISLNK(attributes >> 16)
    return Member(name, size, offset, length, _PACKINGS[method], crc, LINK if is_link else None)


def _extras(data: bytes) -> Iterator[tuple[Any, bytes]]:
    while len(data) >= 4:
        kind, length = struct.unpack_from("<HH", data)
        yield kind, data[4 : 4 + length]
        data = data[4 + length :]


FORMAT = ArchiveFormat(
    lambda head: head.startswith((b"PK\3\4", b"PK\5\6", b"PK\7\x08")),
    _members,
    is_sequential=False,
    # Windows writes them in its DOS code page.
    encodings=("cp437", "cp932", "gb18030", "cp949"),
)
