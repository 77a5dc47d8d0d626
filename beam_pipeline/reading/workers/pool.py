"""Starts worker processes, and has them fill batches in shared memory.

A worker is a new interpreter. A fork would be unsafe beside JAX or CUDA, and `multiprocessing`
would run the user's script again.
"""

import contextlib
import dataclasses
import functools
import math
import os
import pickle
import select
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

import numpy as np

from beam_pipeline.errors import ShardwrightError
from beam_pipeline.reading.feed import Chunk
from beam_pipeline.reading.rows import Layout, RowMaker
from beam_pipeline.reading.workers.memory import SharedMemory
from beam_pipeline.reading.workers.messages import (
    READY,
    TICKET,
    Answer,
    Failure,
    FillTask,
    SharedField,
)

# A scheduler's SIGTERM may reach every process of a job. The trainer then needs its batches until
# it has saved a checkpoint, so a worker ignores the signal and ends with its parent.
_PROGRAM = """\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
from beam_pipeline.reading.workers import child
child.serve(*map(int, sys.argv[1:]))"""
# A worker is one core's worth of work, and leaves the accelerators to the trainer.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    # What a transform has printed would otherwise be lost when the worker is killed.
    "PYTHONUNBUFFERED": "1",
}
# JAX uses an array without a copy only if it is aligned to this many bytes.
_ALIGNMENT = 64
# A field below this share of its batch is copied out of the shared memory. Otherwise a loop that
# collects the labels would keep all the pixels too.
_SMALL_FIELD_SHARE = 1 / 16
_SECONDS_BETWEEN_CHECKS = 1


class NoWorkersError(ShardwrightError):
    """Worker processes cannot be used here, though threads could do the work."""

    @classmethod
    def because(cls, cause: str) -> "NoWorkersError":
        """Returns the error with its cause, followed by the way around it."""
        return cls(f"{cause}\nPass workers=0 to decode on threads.")


def pickled_for_workers(rows: RowMaker) -> bytes:
    """Returns the row maker as bytes, or raises `NoWorkersError` if it cannot leave the process."""
    if os.name != "posix":
        raise NoWorkersError.because("Worker processes need Linux or macOS.")
    import cloudpickle

    try:
        return cloudpickle.dumps(rows)
    except Exception as error:
        raise NoWorkersError.because(
            f"The transform cannot be sent to worker processes: {error}."
        ) from error


class ProcessFiller:
    """Worker processes that share each batch between them, `task_rows` rows at a time.

    Any thread may call `stop`. One thread does everything else, inside a `with` block.
    """

    def __init__(self, pickled_rows: bytes, workers: int, task_rows: int) -> None:
        self.parallelism = workers
        self._pickled_rows = pickled_rows
        self._task_rows = task_rows
        self._process_id = os.getpid()
        self._is_stopped = False
        self._processes: list[subprocess.Popen[bytes]] = []
        # The processes that have loaded the row maker.
        self._ready: set[int] = set()
        self._task_count = 0
        self._unsent_tickets = bytearray()
        self._answers: dict[int, Answer] = {}
        # The blocks that each unanswered task reads and writes, which must not be reused yet.
        self._blocks_in_use: dict[int, list[np.ndarray]] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "ProcessFiller":
        """Starts the workers without waiting for them, or raises `NoWorkersError`."""
        try:
            self._start_workers()
        except OSError as error:
            self._cleanup.close()
            raise NoWorkersError.because(f"Worker processes cannot start: {error}.") from error
        return self

    def __exit__(self, *_: object) -> None:
        """Ends the workers, and frees all memory but the batches that are still in use."""
        if os.getpid() == self._process_id:
            self._cleanup.close()

    def _start_workers(self) -> None:
        self._memory = SharedMemory()
        self._cleanup.callback(self._blocks_in_use.clear)
        self._cleanup.callback(self._memory.close)
        self._selector = self._cleanup.enter_context(selectors.PollSelector())
        workers_end, self._tickets = os.pipe()
        self._cleanup.callback(os.close, workers_end)
        self._cleanup.callback(os.close, self._tickets)
        # A full pipe must not block this thread, which also has to read the answers.
        os.set_blocking(self._tickets, False)
        self._cleanup.callback(self.stop, wait=True)

        offset, block = self._memory.take(len(self._pickled_rows))
        block.data[:] = self._pickled_rows
        self._blocks_in_use[READY] = [block]
        search_path = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
        environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(search_path)}
        while len(self._processes) < self.parallelism and not self._is_stopped:
            reading_end, writing_end = os.pipe()
            answers = self._cleanup.enter_context(Connection(reading_end, writable=False))
            descriptors = [self._memory.descriptor, workers_end, writing_end]
            arguments = [self._process_id, *descriptors, offset, len(block)]
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=environment,
                    process_group=0,  # Ctrl-C is for the user's process alone.
                )
            finally:
                os.close(writing_end)
            self._processes.append(process)
            self._selector.register(answers, selectors.EVENT_READ, (answers, process))

    def stop(self, wait: bool = False) -> None:
        """Kills the workers, which also ends any wait for a batch."""
        if os.getpid() != self._process_id:
            return
        self._is_stopped = True
        processes = list(self._processes)
        for process in processes:
            process.kill()
        if wait:
            for process in processes:
                process.wait()

    def start(self, chunk: Chunk, layout: Layout) -> Callable[[], dict[str, np.ndarray]]:
        """Has the workers start on a batch, and returns a function that waits for it."""
        fields, batch_bytes = _place_fields(layout, len(chunk))
        batch_offset, batch_block = self._take(batch_bytes)
        sizes = list(map(len, chunk.records))
        records_offset, records_block = self._take(sum(sizes))
        _write_end_to_end(records_block, chunk.records)

        without_records = dataclasses.replace(chunk, records=())
        pickles = []
        for first_row in range(0, len(chunk), self._task_rows):
            end_row = first_row + self._task_rows
            task = FillTask(
                chunk=without_records.rows(first_row, end_row),
                records_offset=records_offset,
                record_sizes=sizes[first_row:end_row],
                fields=fields,
                batch_offset=batch_offset,
                batch_bytes=batch_bytes,
                first_row=first_row,
            )
            pickles.append(pickle.dumps(task))
            records_offset += sum(task.record_sizes)
        task_offset, tasks_block = self._take(sum(map(len, pickles)))
        _write_end_to_end(tasks_block, pickles)

        numbers = range(self._task_count, self._task_count + len(pickles))
        self._task_count = numbers.stop
        for number, pickled in zip(numbers, pickles, strict=True):
            self._blocks_in_use[number] = [batch_block, records_block, tasks_block]
            self._unsent_tickets += TICKET.pack(number, task_offset, len(pickled))
            task_offset += len(pickled)
        self._send_tickets()
        return functools.partial(self._finish, numbers, fields, batch_block, len(chunk))

    def _take(self, size: int) -> tuple[int, np.ndarray]:
        try:
            return self._memory.take(size)
        except OSError as error:
            raise NoWorkersError.because(
                f"There is no shared memory for another {size:,} bytes of batches: {error}."
            ) from error

    def _send_tickets(self) -> None:
        # A write of up to PIPE_BUF bytes is whole or nothing, so no worker sees half a ticket.
        most_bytes = select.PIPE_BUF - select.PIPE_BUF % TICKET.size
        with contextlib.suppress(BlockingIOError):
            while self._unsent_tickets:
                sent = os.write(self._tickets, self._unsent_tickets[:most_bytes])
                del self._unsent_tickets[:sent]

    def _finish(
        self, numbers: range, fields: dict[str, SharedField], block: np.ndarray, rows: int
    ) -> dict[str, np.ndarray]:
        """Waits for a batch's tasks, and returns the batch or raises the first task's error."""
        answers = list(self._answers_to(numbers))
        for answer in answers:
            if answer.failure:
                raise _rebuilt(answer.failure)
        batch = {}
        for name, field in fields.items():
            if field.offset is None:
                batch[name] = np.concatenate([answer.text[name] for answer in answers])
                continue
            batch[name] = field.array(block, rows)
            if batch[name].nbytes < _SMALL_FIELD_SHARE * len(block):
                batch[name] = batch[name].copy()
        return batch

    def _answers_to(self, numbers: range) -> Iterator[Answer]:
        for number in numbers:
            while number not in self._answers:
                self._receive()
                self._send_tickets()
            yield self._answers.pop(number)

    def _receive(self) -> None:
        """Waits a while for answers, and stores them. Raises an error if a worker has died."""
        events = self._selector.select(_SECONDS_BETWEEN_CHECKS)
        for key, _ in events:
            connection, process = key.data
            try:
                message = connection.recv_bytes()
            except (EOFError, OSError):
                raise self._death_of(process) from None
            answer: Answer = pickle.loads(message)
            if answer.number != READY:
                self._answers[answer.number] = answer
                del self._blocks_in_use[answer.number]
            elif answer.failure:
                raise NoWorkersError.because(
                    f"Worker processes cannot load the transform: {answer.failure.summary}."
                )
            else:
                self._ready.add(process.pid)
        if not events:
            # A dead worker's pipe stays open if a forked process has inherited it.
            for process in self._processes:
                if process.poll() is not None:
                    raise self._death_of(process)
            if self._is_stopped:
                raise ShardwrightError("The worker processes have been stopped.")

    def _death_of(self, process: "subprocess.Popen[bytes]") -> ShardwrightError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_BETWEEN_CHECKS)
        process.kill()
        status = process.wait()
        if self._is_stopped:
            return ShardwrightError("The worker processes have been stopped.")
        how = f"with the exit status {status}"
        if status < 0:
            how = f"of signal {-status} ({signal.strsignal(-status)})"
        if process.pid not in self._ready:
            return NoWorkersError.because(f"A worker process died {how} while it started.")
        advice = "If you have a transform, pass workers=0 to see how it fails."
        if status == -signal.SIGKILL:
            advice = "The machine has most likely run out of memory, so pass fewer workers."
        return ShardwrightError(
            f"A worker process died {how}.\n{advice} "
            "To carry on, make new batches with start_step=batches.step."
        )


def _place_fields(layout: Layout, rows: int) -> tuple[dict[str, SharedField], int]:
    """Returns where each field of a batch lies in one block, and the block's size."""
    fields = {}
    size = 0
    for name, (row_shape, dtype) in layout.items():
        if dtype.hasobject:
            fields[name] = SharedField(row_shape, dtype, None)
            continue
        fields[name] = SharedField(row_shape, dtype, size)
        size += rows * math.prod(row_shape) * dtype.itemsize
        size += -size % _ALIGNMENT
    return fields, max(size, _ALIGNMENT)


def _write_end_to_end(block: np.ndarray, pieces: Sequence[bytes | memoryview]) -> None:
    view = block.data
    start = 0
    for piece in pieces:
        end = start + len(piece)
        view[start:end] = piece
        start = end


def _rebuilt(failure: Failure) -> BaseException:
    """Returns a worker's exception, with the worker's traceback as its cause."""
    error: BaseException = ShardwrightError(f"A worker process failed with {failure.summary}")
    if failure.pickled:
        with contextlib.suppress(Exception):
            error = pickle.loads(failure.pickled)
    error.__cause__ = _WorkerTraceback(f"\n{failure.traceback}")
    return error


class _WorkerTraceback(Exception):
    """The traceback of an exception in a worker process, as text."""
