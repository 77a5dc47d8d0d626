"""Tar files. `tarfile` parses each header, but would take a damaged one for the end."""

import io
import tarfile
from collections.abc import Iterator
from typing import IO, Any

from beam_pipeline.sources.containers.archives import LINK, ArchiveFormat, Member
from beam_pipeline.sources.containers.container import Damage

_BLOCK = tarfile.BLOCKSIZE
# Of a member's headers. Long names and attributes come in extra ones.
_MOST_HEADER_BYTES = 2**17
_SPECIAL = "unsupported", "it is a sparse or special file; pack it as a plain one"


def _is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[:_BLOCK], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


class _Headers:
    """A stream that gives `tarfile` no more than one member's headers can take."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.tell, self._stream, self._left = stream.tell, stream, _MOST_HEADER_BYTES

    def read(self, count: int) -> bytes:
        self._left -= count
        if count < 0 or self._left < 0:
            raise ValueError("too long")
        return self._stream.read(count)


def _following(stream: IO[bytes]) -> tuple[tarfile.TarInfo, int]:
    """Returns the member that starts here, and where the next one starts."""
    headers: Any = _Headers(stream)
    start = stream.tell()
    rest = tarfile.TarFile(fileobj=headers, encoding="utf-8", errors="surrogateescape")
    if rest.offset == start or not (info := rest.next()):
        raise ValueError("no header")
    return info, rest.offset


def _members(stream: IO[bytes]) -> Iterator[Member]:
    start = 0
    while _goes_on(stream, start):
        start = stream.tell()
        try:
            info, end = _following(stream)
        except (tarfile.TarError, ValueError, LookupError, RecursionError):
            raise Damage(f"it is cut short or damaged at byte {start:,}") from None
        if not 0 <= info.size < 2**50 or not start < end < 2**60:
            raise Damage(f"the member at byte {start:,} has no valid size")
        if info.isreg() and not info.issparse():
            yield Member(info.name, info.size, info.offset_data, info.size)
        elif info.islnk():
            # GNU tar stores a file that it is given twice as a link to itself.
            if info.linkname != info.name:
                yield Member(info.name, 0, refusal=LINK, same_as=info.linkname)
        elif not info.isdir():
            yield Member(info.name, 0, refusal=LINK if info.issym() else _SPECIAL)
        start = end


def _goes_on(stream: Any, start: int) -> bool:
    """Moves to the next header. Past the zeros that end a tar, `cat` may have put another."""
    stream.seek(start)
    while (ahead := stream.peek(1)) and not ahead[:1].strip(b"\0"):
        stream.seek(len(ahead) - len(ahead.lstrip(b"\0")), io.SEEK_CUR)
    if (zeros := stream.tell() - start) < _BLOCK and (zeros or not ahead):
        raise Damage("it is cut short" if not ahead else f"it is damaged at byte {start:,}")
    return bool(ahead)


FORMAT = ArchiveFormat(_is_tar, _members, is_sequential=True)
