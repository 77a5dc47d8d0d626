"""Opens a container, which is an archive or a file of records, and undoes any compression."""

import bz2
import contextlib
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Self

import zstandard

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob
from beam_pipeline.storage import disk, members
from beam_pipeline.storage.members import Locator, MemberReader

# So many bytes at the start of a file are enough to recognise its format.
HEAD_BYTES = 512
# A container that expands by a larger factor is taken for a decompression bomb. Images hardly
# shrink when they are compressed, and text shrinks to about a twentieth.
_MOST_GROWTH = 100
# Small files may compress better, so every container may expand by this much in addition.
_FREE_BYTES = 256_000_000
_CHUNK_BYTES = 2**20
_BUFFER_BYTES = 2**16
# A local copy is made only if the disk has this many times its size free, because the parts and
# the shards need room too.
_ROOM_FOR_A_COPY = 4


class Damage(Exception):
    """A reason why a container cannot be read, such as "it is cut short", and how to fix that.

    `Container.opened` turns it into a DataError that names the file.
    """

    def __init__(self, cause: str, fix: str = "Download it again, or repack it.") -> None:
        super().__init__(cause, fix)


def allowance_for(compressed_bytes: int) -> int:
    """Returns how far data of this size may expand before it is taken for a decompression bomb."""
    return _FREE_BYTES + _MOST_GROWTH * compressed_bytes


def _open_gzip(stream: IO[bytes]) -> Any:
    from isal import igzip

    return igzip.open(stream)


def _open_zstd(stream: IO[bytes]) -> Any:
    return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)


# The function that opens each kind of compressed stream, by the bytes that it starts with.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": _open_gzip,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


def _decompressor_for(head: bytes) -> Callable[[IO[bytes]], Any] | None:
    for signature, decompressor in _DECOMPRESSORS.items():
        if head.startswith(signature):
            return decompressor
    return None


class Opened(NamedTuple):
    """The content of an open container, with any compression undone."""

    stream: io.BufferedReader
    # The first HEAD_BYTES of the content.
    head: bytes
    # Where the content lies, if any range of it can be read alone. With None, the stream can only
    # go forward.
    locator: Locator | None
    # Set if the content is a whole file on this machine's disk.
    local_path: str | None = None


class Container(NamedTuple):
    """An archive or a file of records, which may itself be a member of an archive."""

    path: str
    locator: Locator
    # How many bytes it may expand to, with all that is nested in it.
    allowance: int

    @classmethod
    def from_file(cls, file: Blob) -> Self:
        """Returns the container for a listed file, with the usual allowance for its size."""
        return cls(file.uri, Locator.of(*file), allowance_for(file.size))

    def check_growth(self, expanded: int) -> None:
        """Raises DataError if `expanded` bytes are more than the container's allowance."""
        if expanded > self.allowance:
            raise DataError(
                f"{self.path} expands to over {self.allowance:,} bytes, far more than images do: "
                "it may be a bomb.\nIf you trust it, unpack it and give the folder."
            )

    def is_worth_copying(self, work_folder: str) -> bool:
        """Tells whether the container is remote, and a local work folder has room for a copy.

        If the container must be read through anyway, such a copy saves a second download.
        """
        if storage.is_remote(work_folder):
            return False
        # A locator without a version already points to a work file.
        if not (self.locator.version and storage.is_remote(self.locator.file)):
            return False
        return disk.free_bytes(work_folder) > _ROOM_FOR_A_COPY * self.locator.length

    @contextlib.contextmanager
    def opened(self, work_folder: str) -> Iterator[Opened]:
        """Opens the container, and yields its decompressed content to the `with` block.

        Any Damage in that block becomes a DataError. `work_folder` holds the spill files, in one of
        which the container may lie.
        """
        reader = MemberReader(work_folder)
        locator = self.locator
        if locator.packing == members.ZIP_STORED:
            locator = reader.past_header(self.path, locator)
        try:
            with reader.open(self.path, locator) as stream:
                yield self._content_of(stream, locator)
        except Damage as damage:
            cause, fix = damage.args
            raise DataError(f"Cannot read {self.path}: {cause}.\n{fix}") from None

    def _content_of(self, stream: io.BufferedReader, locator: Locator) -> Opened:
        """Returns a stream's content as an `Opened`, undoing up to two layers of compression."""
        head = stream.raw.read(HEAD_BYTES) or b""
        stream.raw.seek(0, io.SEEK_SET)
        decompress = _decompressor_for(head)
        if not decompress:
            is_local = locator.file == self.path and not storage.is_remote(locator.file)
            return Opened(
                stream=stream,
                head=head,
                locator=None if locator.packing else locator,
                local_path=locator.file if is_local else None,
            )
        expanded: Any = io.BufferedReader(_Expanding(decompress(stream), self), _BUFFER_BYTES)
        # A .tar.gz that was uploaded with gzip as its content encoding is compressed twice.
        decompress = _decompressor_for(expanded.peek(HEAD_BYTES))
        if decompress:
            expanded = io.BufferedReader(_Expanding(decompress(expanded), self), _BUFFER_BYTES)
        return Opened(expanded, expanded.peek(HEAD_BYTES)[:HEAD_BYTES], locator=None)


class _Expanding(io.RawIOBase):
    """A decompressing stream that only seeks forward, and keeps to its container's allowance."""

    def __init__(self, stream: Any, container: Container) -> None:
        self._stream = stream
        self._container = container
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        """Returns True so that a buffered reader passes seeks on, though they only go forward."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Skips forward by reading, and returns the new position.

        A target behind the current position moves nothing, and one beyond the end stops at the end.
        SEEK_END is not supported. Raises DataError if the target is over the container's allowance.
        """
        target = offset
        if whence == io.SEEK_CUR:
            target += self._position
        self._container.check_growth(target)
        while self._position < target:
            if not self.read(min(_CHUNK_BYTES, target - self._position)):
                break
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Reads decompressed bytes into `buffer`, and returns their count.

        Raises Damage if the data is cut short or damaged, and DataError if it expands beyond the
        container's allowance.
        """
        from isal import isal_zlib

        try:
            count: int = self._stream.readinto(buffer)
        except EOFError:
            raise Damage("it is cut short") from None
        except (OSError, zlib.error, isal_zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:  # type: ignore[misc]
            raise Damage(f"its compressed data is damaged ({error})") from None
        self._position += count
        self._container.check_growth(self._position)
        return count


def chunks(stream: IO[bytes], length: int | None = None) -> Iterator[bytes]:
    """Yields the next `length` bytes of a stream in chunks, or all the rest if that is None.

    Raises Damage if the stream ends before `length` bytes.
    """
    if length is None:
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk
        return
    while length:
        chunk = stream.read(min(length, _CHUNK_BYTES))
        if not chunk:
            raise Damage("it is cut short")
        length -= len(chunk)
        yield chunk
