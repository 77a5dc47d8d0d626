"""Reads objects stored with `Content-Encoding: gzip`, which `gcloud storage cp -Z` creates.

Such an object reads as the original file that was uploaded. The one exception is a byte range that
is read at a given version. That read returns the stored, compressed bytes, because its caller works
with the listed size. The readers of input containers undo the gzip by themselves.
"""

import gzip
import io
import zlib
from collections.abc import Callable
from typing import IO, Any

from beam_pipeline.errors import StorageError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 2**20
# Other limits on a file's size see only its compressed size, so this one limits what it expands to.
_MAX_DECOMPRESSED_BYTES = 2**29
_FIX = "Upload it again without that encoding."


def is_gzip(encoding: str | None) -> bool:
    """Returns whether the value of a `Content-Encoding` header is gzip, in any letter case."""
    return (encoding or "").lower() == "gzip"


def open_decompressed(path: str, stored: IO[bytes]) -> IO[bytes]:
    """Returns a seekable stream that decompresses the stream of an object's stored bytes.

    If the object claims the encoding but its bytes are not gzip, `stored` itself is returned.
    """
    is_compressed = stored.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    stored.seek(0)
    if not is_compressed:
        return stored
    return io.BufferedReader(_DecompressingReader(path, stored), _CHUNK_BYTES)


def read(
    path: str,
    stored: bytes,
    span: tuple[int, int | None],
    version: str,
    open_stream: Callable[[str], IO[bytes]],
) -> bytes:
    """Returns what a backend's `read` must return for an object that turned out to be gzipped.

    Args:
        path: The object's URL.
        stored: The stored bytes that the backend has fetched for `span`.
        span: The `start` and `end` that the backend's caller asked for.
        version: The version that the caller asked for, or an empty string.
        open_stream: The backend's `open`, used to decompress the start of the object.

    Raises:
        StorageError: The range starts inside the object and has no version, the data is damaged,
            or the whole object expands to more than fits in memory.
    """
    start, end = span
    if not start and end is None:
        return _decompress_whole(path, stored)
    if version:
        return stored
    if start:
        raise StorageError(
            f"Cannot read a part of {path}: it is stored with Content-Encoding: gzip.\n{_FIX}"
        )
    with open_stream(path) as stream:
        return stream.read(end or 0)


def _decompress_whole(path: str, stored: bytes) -> bytes:
    """Returns all of the gzip data decompressed, or raises StorageError if it expands too far."""
    stream = open_decompressed(path, io.BytesIO(stored))
    decompressed = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        decompressed.write(chunk)
        if decompressed.tell() > _MAX_DECOMPRESSED_BYTES:
            raise StorageError(
                f"Cannot read {path}: it is stored with Content-Encoding: gzip, and expands to "
                f"over {_MAX_DECOMPRESSED_BYTES:,} bytes.\n{_FIX}"
            )
    return decompressed.getvalue()


class _DecompressingReader(io.RawIOBase):
    """A raw stream that undoes gzip, and raises StorageError if the data is damaged."""

    def __init__(self, path: str, stored: IO[bytes]) -> None:
        self._path = path
        self._file = gzip.GzipFile(fileobj=stored, mode="rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._call_reporting_damage(self._file.seek, offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._call_reporting_damage(self._file.readinto, buffer)

    def _call_reporting_damage(self, call: Callable[..., int], *arguments: Any) -> int:
        """Returns `call(*arguments)`, or raises StorageError if the gzip data is damaged."""
        try:
            return call(*arguments)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise StorageError(
                f"Cannot read {self._path}: it is stored with Content-Encoding: gzip, and that "
                f"data is damaged ({error}).\n{_FIX}"
            ) from None
