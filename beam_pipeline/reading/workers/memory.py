"""Lends out blocks of a file in memory, which the worker processes map too.

The file has no name, so the kernel frees it when the last process ends, however that happens.
"""

import collections
import contextlib
import mmap
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass

import numpy as np

# Of each capacity, this many unused blocks keep their pages. The pages of further ones are freed.
_MOST_IDLE_BLOCKS = 4
_ZEROS_AT_ONCE = 2**20


class MappedFile:
    """A view of a file that grows.

    Each mapping costs a file descriptor, so there is one for the whole file, and not one for each
    block. An older mapping lasts for as long as something points into it.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapping: mmap.mmap | None = None

    def mapping(self, end: int) -> mmap.mmap:
        """Returns a mapping that reaches from the start of the file to at least `end`."""
        if self._mapping is None or len(self._mapping) < end:
            self._mapping = mmap.mmap(self.descriptor, 0)
        return self._mapping

    def view(self, offset: int, size: int) -> memoryview:
        """Returns a writable view of a part of the file."""
        return memoryview(self.mapping(offset + size))[offset : offset + size]


@dataclass
class _Block:
    mapping: mmap.mmap
    offset: int
    capacity: int
    # The number of bytes at the block's start that have memory behind them.
    reserved: int = 0


class SharedMemory:
    """An allocator of shared memory, which reuses a block only when nothing points into it.

    One thread may call `take` and `close`. Blocks may be dropped on any thread.
    """

    def __init__(self) -> None:
        self._file = MappedFile(_nameless_file())
        self.descriptor = self._file.descriptor
        self._process_id = os.getpid()
        self._is_closed = False
        self._file_size = 0
        self._end_of_blocks = 0
        # The unused blocks by capacity: those that still have their pages, and the others.
        self._idle: dict[int, list[_Block]] = collections.defaultdict(list)
        self._emptied: dict[int, list[_Block]] = collections.defaultdict(list)

    def take(self, size: int) -> tuple[int, np.ndarray]:
        """Returns a block's offset in the file, and its bytes as an array.

        The block is lent until that array and all views of it are gone. Raises `OSError` if there
        is no memory for it, where a write to a page without memory would end in SIGBUS.
        """
        _forks.forget_ended()
        capacity = max(mmap.ALLOCATIONGRANULARITY, _next_power_of_two(size))
        unused = self._idle[capacity] or self._emptied[capacity]
        block = unused.pop() if unused else self._new_block(capacity)
        if block.reserved < size:
            _reserve(self.descriptor, block.offset + block.reserved, size - block.reserved)
            block.reserved = size
        # numpy makes this array the base of every view, however indirect.
        array = np.frombuffer(block.mapping, np.uint8, size, block.offset)
        _forks.lent[id(array)] = array
        weakref.finalize(array, self._take_back, block).atexit = False
        return block.offset, array

    def _new_block(self, capacity: int) -> _Block:
        offset = self._end_of_blocks
        end = offset + capacity
        if end > self._file_size:
            # The file is sparse, so doubling it costs nothing, and keeps the mappings few.
            self._file_size = _next_power_of_two(end)
            os.ftruncate(self.descriptor, self._file_size)
        self._end_of_blocks = end
        return _Block(self._file.mapping(end), offset, capacity)

    def _take_back(self, block: _Block) -> None:
        if os.getpid() != self._process_id:
            return
        idle = self._idle[block.capacity]
        if self._is_closed or len(idle) >= _MOST_IDLE_BLOCKS:
            _free_pages(block)
            self._emptied[block.capacity].append(block)
        else:
            idle.append(block)
        if self._is_closed:
            self._emptied.clear()

    def close(self) -> None:
        """Frees all memory but the lent blocks, which stay valid."""
        self._is_closed = True
        for blocks in list(self._idle.values()):
            while blocks:
                self._take_back(blocks.pop())
        self._emptied.clear()
        self._file = MappedFile(-1)
        os.close(self.descriptor)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _nameless_file() -> int:
    """Returns the descriptor of a new file. On Linux, the size of /dev/shm does not limit it."""
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return os.memfd_create("shardwright-batches")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _reserve(descriptor: int, offset: int, size: int) -> None:
    """Puts memory behind a part of the file, or raises `OSError`."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, size)
        return
    end = offset + size
    while offset < end:
        offset += os.pwrite(descriptor, bytes(min(_ZEROS_AT_ONCE, end - offset)), offset)


def _free_pages(block: _Block) -> None:
    if hasattr(mmap, "MADV_REMOVE"):
        with contextlib.suppress(OSError):
            block.mapping.madvise(mmap.MADV_REMOVE, block.offset, block.capacity)
            block.reserved = 0


class _Forks:
    """Holds on to the blocks that were lent when the user's program forked, until the child ends.

    A fork does not copy shared memory, so reusing such a block would change the child's batch.
    Each child inherits the writing end of a pipe, which closes when it ends or runs a new program.
    """

    def __init__(self) -> None:
        self.lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        # The blocks that each child may use, by the reading end of its pipe.
        self._held: dict[int, list[np.ndarray | None]] = {}
        self._writing_end_by_thread: dict[int, int] = {}
        self._lock = threading.Lock()

    def before_fork(self) -> None:
        self.forget_ended()
        arrays = [reference() for reference in self.lent.valuerefs()]
        if arrays:
            reading_end, writing_end = os.pipe()
            os.set_blocking(reading_end, False)
            self._held[reading_end] = arrays
            self._writing_end_by_thread[threading.get_ident()] = writing_end

    def after_fork_in_parent(self) -> None:
        writing_end = self._writing_end_by_thread.pop(threading.get_ident(), None)
        if writing_end is not None:
            os.close(writing_end)

    def after_fork_in_child(self) -> None:
        self._writing_end_by_thread = {}
        self._held = {}
        self._lock = threading.Lock()

    def forget_ended(self) -> None:
        with self._lock:
            for reading_end in list(self._held):
                with contextlib.suppress(BlockingIOError):
                    os.read(reading_end, 1)
                    del self._held[reading_end]
                    os.close(reading_end)


_forks = _Forks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_forks.before_fork,
        after_in_parent=_forks.after_fork_in_parent,
        after_in_child=_forks.after_fork_in_child,
    )
