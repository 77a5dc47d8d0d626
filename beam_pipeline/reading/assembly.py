"""Turns chunks of records into batches ahead of their use, on threads or in worker processes."""

import collections
import contextlib
import logging
import math
import operator
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from beam_pipeline.errors import UsageError
from beam_pipeline.reading import machine
from beam_pipeline.reading.feed import Chunk, Feed
from beam_pipeline.reading.rows import Layout, RowMaker
from beam_pipeline.reading.workers.pool import NoWorkersError, ProcessFiller, pickled_for_workers
from beam_pipeline.threads import working_ahead

_log = logging.getLogger(__name__)
# A thread or a worker fills this many rows as one task. It is even, so that no pair is parted.
ROWS_IN_A_CHUNK = 16
# Each thread or worker has a task in hand, and another waiting for it.
_TASKS_AT_ONCE = 2

Batch = dict[str, np.ndarray]


def empty_batch(layout: Layout, size: int) -> Batch:
    """Returns a batch of `size` rows whose values are not set."""
    return {name: np.empty((size, *shape), dtype) for name, (shape, dtype) in layout.items()}


class _ThreadFiller:
    """Threads that share each batch between them."""

    def __init__(self, rows: RowMaker, pool: ThreadPoolExecutor, threads: int) -> None:
        self.parallelism = threads
        self._rows = rows
        self._pool = pool

    def start(self, chunk: Chunk, layout: Layout) -> Callable[[], Batch]:
        """Has the threads start on a batch, and returns a function that waits for it."""
        batch = empty_batch(layout, len(chunk))
        tasks = []
        for first in range(0, len(chunk), ROWS_IN_A_CHUNK):
            end = first + ROWS_IN_A_CHUNK
            out = {name: values[first:end] for name, values in batch.items()}
            tasks.append(self._pool.submit(self._rows.fill, chunk.rows(first, end), out))

        def finish() -> Batch:
            for task in tasks:
                task.result()
            return batch

        return finish


@dataclass
class _Pending:
    """A batch whose records have been read."""

    chunk: Chunk
    # Waits for the batch. It is None until the work has started.
    finish: Callable[[], Batch] | None = None


class Assembler:
    """The choice between threads and worker processes, and the loop that keeps them busy.

    `threads` and `workers` are the arguments of `Records.batches`. An invalid value raises a
    `UsageError`. If workers were asked for and cannot be used, that is a `NoWorkersError`. If they
    were chosen by default, threads take over.

    Attributes:
        workers: The number of worker processes, or 0 if threads do the work.
        threads: The number of threads that do the work if there are no workers.
    """

    def __init__(
        self, feed: Feed, rows: RowMaker, threads: int | None, workers: int | None
    ) -> None:
        for name, value in (("threads", threads), ("workers", workers)):
            if value is not None and operator.index(value) < 0:
                raise UsageError(f"{name} must be at least 0, not {value}.")
        self._rows = rows
        self._tasks_in_a_batch = math.ceil(feed.batch_size / ROWS_IN_A_CHUNK)
        self._may_fall_back = workers is None
        if workers is None:
            workers = 0 if threads else machine.default_workers(feed, rows)
        self.workers = workers
        self.threads = threads or machine.own_cores(feed.hosts)
        self._processes: ProcessFiller | None = None
        self._is_stopped = False
        self._layout: Layout = {}
        self._pending: collections.deque[_Pending] = collections.deque()
        # Why no further chunk could be read. It is raised after the batches before it.
        self._read_error: Exception | None = None
        if workers:
            with self._falling_back():
                self._pickled_rows = pickled_for_workers(rows)

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        """Turns to threads if the block finds that workers, which nobody asked for, cannot run."""
        try:
            yield
        except NoWorkersError as error:
            if not self._may_fall_back:
                raise
            cause = error.message.rpartition("\n")[0]
            _log.warning("%s Threads decode instead, which is slower on many cores.", cause)
            self.workers = 0
            for pending in self._pending:
                pending.finish = None

    def assemble(self, chunks: Iterator[Chunk]) -> Generator[Batch, None, None]:
        """Yields a batch for each chunk. An error is raised in place of the batch that has it."""
        try:
            if self.workers:
                self._processes = ProcessFiller(self._pickled_rows, self.workers, ROWS_IN_A_CHUNK)
                with self._falling_back(), self._processes:
                    yield from self._filled(chunks, self._processes)
                    return
            with working_ahead(self.threads, "decode") as pool:
                yield from self._filled(chunks, _ThreadFiller(self._rows, pool, self.threads))
        finally:
            self._pending.clear()

    def stop(self, wait: bool = False) -> None:
        """Kills the worker processes, and starts no further batch. Any thread may call it."""
        self._is_stopped = True
        if self._processes:
            self._processes.stop(wait)

    def _filled(
        self, chunks: Iterator[Chunk], filler: _ThreadFiller | ProcessFiller
    ) -> Iterator[Batch]:
        # The memory in use grows with the rows that the workers need, not with whole batches.
        tasks_at_once = _TASKS_AT_ONCE * filler.parallelism
        batches_at_once = 1 + math.ceil(tasks_at_once / self._tasks_in_a_batch)
        for pending in self._pending:
            pending.finish = filler.start(pending.chunk, self._layout)
        while not self._is_stopped:
            while len(self._pending) < batches_at_once and self._read_next(chunks):
                newest = self._pending[-1]
                newest.finish = filler.start(newest.chunk, self._layout)
            if not self._pending:
                break
            yield self._oldest_batch(filler)
        if self._read_error:
            raise self._read_error

    def _read_next(self, chunks: Iterator[Chunk]) -> bool:
        """Adds the next chunk to the pending batches, and returns whether there was one."""
        if self._read_error or self._is_stopped:
            return False
        try:
            chunk = next(chunks, None)
        except Exception as error:
            self._read_error = error
            return False
        if chunk is None:
            return False
        if not self._layout:
            self._layout = self._rows.layout(chunk)
        self._pending.append(_Pending(chunk))
        return True

    def _oldest_batch(self, filler: _ThreadFiller | ProcessFiller) -> Batch:
        oldest = self._pending[0]
        assert oldest.finish
        try:
            batch = oldest.finish()
        except UsageError:
            # A transform's results may have another shape in each batch, as with batches of one.
            layout = self._rows.layout(oldest.chunk)
            if layout == self._layout:
                raise
            batch = filler.start(oldest.chunk, layout)()
        self._pending.popleft()
        return batch
