"""Reads members: files that lie inside another file, such as a zip's entries or a record's image.

A member's version string is its serialized `Locator`. So a member can be read on its own, without
an index, and its version changes whenever the file that holds it does.
"""

import functools
import io
import json
import struct
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from beam_pipeline import storage
from beam_pipeline.errors import DamagedMemberError, NotFoundError
from beam_pipeline.storage import scratch
from beam_pipeline.storage.range_reader import BLOCK, RangeReader, ReadAhead

# Values of `Locator.packing`. The locator of a zip's member starts at that member's local header.
PLAIN = ""
ZIP_STORED = "stored"
ZIP_DEFLATED = "deflated"

# A member's version starts with one of these: it holds a locator, or the reason for a refusal.
_LOCATOR_PREFIX = "@["
_REFUSED_PREFIX = "!"
# The version of an image that `plan` skipped without reading it.
UNREAD = f"{_REFUSED_PREFIX}unread: it was not read"

# The fixed part of a zip's local header: the signature, and the lengths of the name and of the
# extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LOCAL_HEADER_SIGNATURE = b"PK\3\4"
# Nearly every local header fits in this many bytes, so one request reads the header and the data.
_HEADER_GUESS = 512
# zlib's `wbits` for a deflate stream without a header, as a zip stores it.
_RAW_DEFLATE = -15
_LOCAL_BUFFER_BYTES = 2**13
_UNZIP_BUFFER_BYTES = 2**16


class Locator(NamedTuple):
    """The byte range of a member in the file that holds it, and how the member is packed."""

    # The path of the file that holds the member. If `version` is empty, it is instead the name of a
    # work file in `MemberReader.folder`.
    file: str
    version: str
    offset: int
    length: int
    packing: str = PLAIN
    # The size and the CRC-32 of a zip's member after unpacking. For bytes that the user's code
    # made, `crc` is a longer hash, which only serves to change the version.
    size: int = 0
    crc: int = 0

    def as_version(self) -> str:
        """Returns the locator as a version string, which `Locator.of` parses."""
        return "@" + json.dumps(self, separators=(",", ":"))

    @classmethod
    def of(cls, path: str, size: int, version: str) -> Self:
        """Returns the locator in a member's version, or a locator for the whole of a plain file.

        Raises DamagedMemberError if the version is that of a refused member.
        """
        if is_refused(version):
            reason, _, detail = version[1:].partition(": ")
            raise DamagedMemberError(path, reason, detail)
        if is_member(version):
            return cls(*json.loads(version[1:]))
        return cls(file=path, version=version, offset=0, length=size)

    def part(self, offset: int, length: int, *packing_fields: Any) -> "Locator":
        """Returns the locator of a byte range inside this one, whose packing must be `PLAIN`.

        `packing_fields` are the new locator's `packing`, `size` and `crc`, if it has any.
        """
        return Locator(self.file, self.version, self.offset + offset, length, *packing_fields)


def is_member(version: str) -> bool:
    """Returns whether a version is that of a member, readable or refused, not of a plain file."""
    return version.startswith((_LOCATOR_PREFIX, _REFUSED_PREFIX))


def is_refused(version: str) -> bool:
    """Returns whether a version marks a member that must not be read."""
    return version.startswith(_REFUSED_PREFIX)


def refused_version(reason: str, detail: str) -> str:
    """Returns a version that marks a member as not to be read, with a reject reason and detail."""
    return f"{_REFUSED_PREFIX}{reason}: {detail}"


@dataclass(frozen=True)
class MemberReader:
    """A reader of members by their locators.

    Each method also takes the member's own path, which is used only in error messages.
    """

    # The folder that holds the work files.
    folder: str

    def read(self, path: str, locator: Locator) -> bytes:
        """Returns all of a member's bytes, unpacked.

        Raises DamagedMemberError if a zip's member cannot be unpacked or fails its checksum.
        """
        if locator.packing not in (ZIP_STORED, ZIP_DEFLATED):
            return self._read_range(locator, 0, locator.length)
        # ISA-L inflates JPEGs three times as fast as zlib.
        from isal import isal_zlib

        with_header = self._read_range(locator, 0, _HEADER_GUESS + locator.length)
        start = _local_header_length(path, locator, with_header)
        end = start + locator.length
        packed = memoryview(with_header)[start:end]
        if len(packed) < locator.length:  # The header was longer than the guess.
            packed = memoryview(self._read_range(locator, start, end))
        try:
            if locator.packing == ZIP_DEFLATED:
                # One byte more than expected is enough to show that the size is wrong.
                data = isal_zlib.decompressobj(_RAW_DEFLATE).decompress(packed, locator.size + 1)
            else:
                data = bytes(packed)
        except isal_zlib.error:  # type: ignore[misc]
            raise _damaged(path, locator, "cannot be unpacked") from None
        if len(data) != locator.size or isal_zlib.crc32(data) != locator.crc:
            raise _damaged(path, locator, "does not match its checksum")
        return data

    def open(self, path: str, locator: Locator) -> io.BufferedReader:
        """Opens a seekable stream of a member's unpacked bytes.

        Reading the stream raises DamagedMemberError if a zip's member is damaged.
        """
        if locator.packing in (ZIP_STORED, ZIP_DEFLATED):
            return self._open_zip_member(path, locator)
        length = locator.length
        read: Any = functools.partial(self._read_range, locator)
        if not storage.is_remote(self._file_path(locator)):
            return io.BufferedReader(RangeReader(read, length), _LOCAL_BUFFER_BYTES)
        if length > BLOCK:
            return io.BufferedReader(RangeReader(ReadAhead(read, length), length), BLOCK)
        # The buffer holds the whole member, so that one request reads it.
        return io.BufferedReader(RangeReader(read, length), length + 1)

    def _open_zip_member(self, path: str, locator: Locator) -> io.BufferedReader:
        """Returns a seekable stream that unpacks a zip's member as it is read."""
        info = zipfile.ZipInfo()
        is_deflated = locator.packing == ZIP_DEFLATED
        info.compress_type = zipfile.ZIP_DEFLATED if is_deflated else zipfile.ZIP_STORED
        info.compress_size = locator.length
        info.file_size = locator.size
        info.CRC = locator.crc
        packed = self.open(path, self.past_header(path, locator))
        unpacked = zipfile.ZipExtFile(packed, "r", info)

        def read_unpacked(start: int, end: int) -> bytes:
            """Returns a range of the unpacked bytes, or raises DamagedMemberError."""
            try:
                unpacked.seek(start)
                data = unpacked.read(end - start)
                if len(data) == end - start:
                    return data
            except (zipfile.BadZipFile, zlib.error, EOFError):
                pass
            raise _damaged(path, locator, "does not match its checksum")

        return io.BufferedReader(RangeReader(read_unpacked, locator.size), _UNZIP_BUFFER_BYTES)

    def past_header(self, path: str, locator: Locator) -> Locator:
        """Returns a `PLAIN` locator of a zip member's packed data, after its local header."""
        header = self._read_range(locator, 0, _LOCAL_HEADER.size)
        return locator.part(_local_header_length(path, locator, header), locator.length)

    def _file_path(self, locator: Locator) -> str:
        """Returns the path of the input file or work file that holds a member."""
        if locator.version:
            return locator.file
        if storage.is_remote(self.folder):
            return scratch.find(self.folder, locator.file)
        return storage.join(self.folder, locator.file)

    def _read_range(self, locator: Locator, start: int, end: int) -> bytes:
        """Returns stored bytes, where `start` and `end` count from the locator's offset."""
        path = self._file_path(locator)
        offset = locator.offset
        try:
            return storage.backend(path).read(path, offset + start, offset + end, locator.version)
        except NotFoundError as error:
            raise NotFoundError(f"The work file {path} is gone.\nRun the command again.") from error


def _local_header_length(path: str, locator: Locator, data: bytes) -> int:
    """Returns the whole length of the zip local header that `data` starts with."""
    if len(data) < _LOCAL_HEADER.size or not data.startswith(_LOCAL_HEADER_SIGNATURE):
        raise _damaged(path, locator, "is not where the zip's directory says")
    _, name_length, extra_length = _LOCAL_HEADER.unpack_from(data)
    return _LOCAL_HEADER.size + name_length + extra_length


def _damaged(path: str, locator: Locator, cause: str) -> DamagedMemberError:
    """Returns the error, for the caller to raise, that says how an archive's member is damaged."""
    archive = locator.file if locator.version else "its zip"
    return DamagedMemberError(path, "damaged", f"in {archive}, it {cause}")
