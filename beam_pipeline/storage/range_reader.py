"""Builds seekable streams from a function `read(start, end)` that returns a range of bytes."""

import functools
import io
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

from beam_pipeline.errors import NotFoundError
from beam_pipeline.storage.base import Entry

# The number of bytes that `ReadAhead` fetches in one request.
BLOCK = 4 * 2**20
_BLOCKS_AHEAD = 3


class RangeReader(io.RawIOBase):
    """A seekable raw stream of `size` bytes, which calls `read(start, end)` for every read."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        """Returns True, as `io.BufferedReader` requires."""
        return True

    def seekable(self) -> bool:
        """Returns True, because any range can be read."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Moves the position without reading anything, and returns the new position."""
        # `whence` is SEEK_SET, SEEK_CUR or SEEK_END, which are 0, 1 and 2.
        origin = (0, self._position, self._size)[whence]
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Reads the next bytes into a buffer, and returns their number, which is 0 at the end."""
        end = min(self._size, self._position + len(buffer))
        data = self._read(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        """Returns all remaining bytes, with a single call of the read function."""
        start = self._position
        self._position = self._size
        return self._read(start, self._size)


class ReadAhead:
    """A wrapper of a `read(start, end)` function that prefetches during sequential reading.

    It is meant for a buffered stream whose buffer is one `BLOCK` long. A read of exactly that
    length stops at the next block boundary, so it may return fewer bytes than were asked for. While
    such reads follow one another, threads fetch the next blocks. Other reads are passed through.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        # The blocks that are fetched or being fetched, by their numbers.
        self._blocks: dict[int, Future[bytes]] = {}
        self._pool = ThreadPoolExecutor(_BLOCKS_AHEAD, "ahead")

    def __call__(self, start: int, end: int) -> bytes:
        """Returns a range of bytes, and starts to fetch the next blocks if reads are sequential."""
        if end - start != BLOCK:
            return self._read(start, end)
        current, offset = divmod(start, BLOCK)
        is_sequential = current - 1 in self._blocks
        last_wanted = current + _BLOCKS_AHEAD if is_sequential else current
        last_in_file = (self._size - 1) // BLOCK
        self._blocks = {
            number: future
            for number, future in self._blocks.items()
            if current <= number <= current + _BLOCKS_AHEAD
        }
        for number in range(current, min(last_wanted, last_in_file) + 1):
            if number not in self._blocks:
                block_start = number * BLOCK
                block_end = min(self._size, block_start + BLOCK)
                self._blocks[number] = self._pool.submit(self._read, block_start, block_end)
        return self._blocks[current].result()[offset:]


def open_object(
    path: str, entry: Entry | None, read: Callable[..., bytes], buffer_size: int
) -> IO[bytes]:
    """Opens a buffered stream of the version of a bucket's object that `entry` describes.

    `read` is the backend's `read` method. Raises NotFoundError if `entry` is None.
    """
    if entry is None:
        raise NotFoundError(f"Cannot read {path}: there is no such object.\nCheck the path.")
    read_range = functools.partial(read, path, version=entry.version)
    return io.BufferedReader(RangeReader(read_range, entry.size), buffer_size)
