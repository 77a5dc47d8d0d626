"""Lists the members of a tar file, one at a time.

Python's `tarfile` parses each header, but this module moves from one to the next, because `tarfile`
would take a damaged header for the end of the archive.
"""

import io
import tarfile
from collections.abc import Iterator
from typing import IO, Any

from beam_pipeline.sources.containers.archives import LINK, ArchiveFormat, Member
from beam_pipeline.sources.containers.container import Damage

_BLOCK = tarfile.BLOCKSIZE
# The limit for all headers of one member. Long names and attributes come in extra headers.
_MOST_HEADER_BYTES = 2**17
# A size or an offset that is this large can only come from a damaged header.
_IMPOSSIBLE_SIZE = 2**50
_IMPOSSIBLE_OFFSET = 2**60
# The reject reason and the detail for a member that is neither a plain file nor a link.
_SPECIAL = "unsupported", "it is a sparse or special file; pack it as a plain one"


def _is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[:_BLOCK], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


class _Headers:
    """A stream that raises ValueError if `tarfile` reads more than one member's headers need."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.tell = stream.tell
        self._stream = stream
        self._bytes_left = _MOST_HEADER_BYTES

    def read(self, count: int) -> bytes:
        self._bytes_left -= count
        if count < 0 or self._bytes_left < 0:
            raise ValueError("too long")
        return self._stream.read(count)


def _read_header(stream: IO[bytes]) -> tuple[tarfile.TarInfo, int]:
    """Returns the member at the stream's position, and the offset at which the next one starts."""
    headers: Any = _Headers(stream)
    start = stream.tell()
    archive = tarfile.TarFile(fileobj=headers, encoding="utf-8", errors="surrogateescape")
    # Opening a TarFile already parses the first header, and moves `offset` past that member.
    info = archive.next() if archive.offset != start else None
    if not info:
        raise ValueError("no header")
    return info, archive.offset


def _members(stream: IO[bytes]) -> Iterator[Member]:
    """Yields a member for each entry of a tar, and raises Damage at a bad header.

    Folders and hard links to themselves are skipped. Other links, sparse files and special files
    have a `refusal`, and a hard link also has its target.
    """
    start = 0
    while _seek_to_header(stream, start):
        start = stream.tell()
        try:
            info, end = _read_header(stream)
        except (tarfile.TarError, ValueError, LookupError, RecursionError):
            raise Damage(f"it is cut short or damaged at byte {start:,}") from None
        if not 0 <= info.size < _IMPOSSIBLE_SIZE or not start < end < _IMPOSSIBLE_OFFSET:
            raise Damage(f"the member at byte {start:,} has no valid size")
        if info.isreg() and not info.issparse():
            yield Member(info.name, info.size, info.offset_data, info.size)
        elif info.islnk():
            # GNU tar stores a file that it is given twice as a link to itself.
            if info.linkname != info.name:
                yield Member(info.name, 0, refusal=LINK, link_target=info.linkname)
        elif not info.isdir():
            yield Member(info.name, 0, refusal=LINK if info.issym() else _SPECIAL)
        start = end


def _seek_to_header(stream: Any, start: int) -> bool:
    """Moves to the first header at or after `start`, and tells whether there is one.

    A tar ends in blocks of zeros, but `cat` may have put another tar after them. Raises Damage if
    those blocks are missing or incomplete.
    """
    stream.seek(start)
    ahead = stream.peek(1)
    while ahead[:1] == b"\0":
        leading_zeros = len(ahead) - len(ahead.lstrip(b"\0"))
        stream.seek(leading_zeros, io.SEEK_CUR)
        ahead = stream.peek(1)
    zeros = stream.tell() - start
    if not ahead and zeros < _BLOCK:
        raise Damage("it is cut short")
    if 0 < zeros < _BLOCK:
        raise Damage(f"it is damaged at byte {start:,}")
    return bool(ahead)


FORMAT = ArchiveFormat(recognises=_is_tar, members=_members, is_sequential=True)
