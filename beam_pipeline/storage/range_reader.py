"""A seekable raw stream over a function that reads byte ranges."""

import functools
import io
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

from beam_pipeline.errors import NotFoundError
from beam_pipeline.storage.base import Entry

BLOCK, _BLOCKS_AHEAD = 4 * 2**20, 3


class RangeReader(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._size, self._position + len(buffer))
        data = self._read(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        start, self._position = self._position, self._size
        return self._read(start, self._size)


class ReadAhead:
    """Wraps such a function, for a buffer of one `BLOCK`, whose reads may come back short.

    While they follow one another, the next blocks are on their way.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size = read, size
        self._blocks: dict[int, Future[bytes]] = {}
        self._pool = ThreadPoolExecutor(_BLOCKS_AHEAD, "ahead")

    def __call__(self, start: int, end: int) -> bytes:
        number, offset = divmod(start, BLOCK)
        if end - start != BLOCK:
            return self._read(start, end)
        is_in_sequence = number - 1 in self._blocks
        last = min(number + _BLOCKS_AHEAD * is_in_sequence, (self._size - 1) // BLOCK)
        self._blocks = {n: f for n, f in self._blocks.items() if 0 <= n - number <= _BLOCKS_AHEAD}
        for each in range(number, last + 1):
            if each not in self._blocks:
                span = each * BLOCK, min(self._size, (each + 1) * BLOCK)
                self._blocks[each] = self._pool.submit(self._read, *span)
        return self._blocks[number].result()[offset : offset + end - start]


def open_object(
    path: str, entry: Entry | None, read: Callable[..., bytes], chunk: int
) -> IO[bytes]:
    """A stream of the one version of a bucket's object that `entry` describes."""
    if entry is None:
        raise NotFoundError(f"Cannot read {path}: there is no such object.\nCheck the path.")
    read = functools.partial(read, path, version=entry.version)
    return io.BufferedReader(RangeReader(read, entry.size), chunk)
