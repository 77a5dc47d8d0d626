"""Encodes work units on all of this machine's cores, with threads or with child processes.

A parent and its child talk over the child's standard input and output, so no port is opened:

- The parent sends the `EncodeContext` once, and then one unit at a time.
- For a large image, the child sends the number of pixels that it needs to hold, or 0 when it is
  done. The parent answers None once its pixel budget has room.
- The child ends a unit by sending an `EncodedUnit`, or the exception that it met.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from beam_pipeline import imports
from beam_pipeline.encoding import allocator
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.image import budget
from beam_pipeline.encoding.units import EncodeContext, EncodedUnit, encode_unit
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables
from beam_pipeline.selection.units import UnitNumbers, WorkUnit

# A process takes about half a second to start, which pays off only from this many images on.
_FEWEST_IMAGES = 1000
# Small files take less time each, so more of them are needed to pay for that start.
_FEWEST_SMALL_IMAGES = 4000
# For any files, processes are faster by about a tenth, which pays for their start from here on.
_FEWEST_OF_ANY_IMAGES = 10_000
# docs/performance.md has the share of each kind of work that holds the GIL.
_MAX_CORES_FOR_THREADS = 4
# With files below this mean size, or above this mean number of objects, most work holds the GIL.
_SMALL_FILE_BYTES = 20_000
_MANY_OBJECTS = 4


def usable_cores() -> int:
    """Returns the number of cores that the affinity mask and a container's CPU quota allow."""
    import loky  # Imported here, so that worker processes need not load it.

    return loky.cpu_count()


def wants_processes(context: EncodeContext, cores: int) -> bool:
    """Returns whether processes would encode this run faster than threads.

    Threads are lighter, so they win unless they would queue for the GIL, or the run is long.
    """
    images_to_build = context.images - context.copied
    if cores == 1 or images_to_build < _FEWEST_IMAGES:
        return False
    if cores > _MAX_CORES_FOR_THREADS or context.is_remote:
        return True
    if images_to_build >= _FEWEST_OF_ANY_IMAGES:
        return True
    has_small_files = context.source_bytes < _SMALL_FILE_BYTES * context.images
    has_many_objects = context.objects > _MANY_OBJECTS * context.images
    return (has_small_files or has_many_objects) and images_to_build >= _FEWEST_SMALL_IMAGES


class WorkerPool:
    """A pool of threads or processes that encodes up to `units_at_once` work units at a time."""

    def __init__(self, context: EncodeContext, cores: int, processes: bool) -> None:
        self._context = context
        self._workers: _ChildProcesses | Encoder
        if processes:
            self._workers = _ChildProcesses(context)
            self.units_at_once = cores
        else:
            self._workers = Encoder(context.spec, cores)
            # A second unit keeps the cores busy while the first is being stored.
            self.units_at_once = 2
        self._unit_threads = ThreadPoolExecutor(self.units_at_once, "unit")

    def submit(self, unit: WorkUnit, numbers: UnitNumbers) -> Future[EncodedUnit]:
        """Queues a unit for encoding, and returns the future of its result."""
        if isinstance(self._workers, _ChildProcesses):
            return self._unit_threads.submit(self._workers.encode_unit, unit, numbers)
        return self._unit_threads.submit(encode_unit, self._workers, self._context, unit, numbers)

    def close(self, wait: bool = True) -> None:
        """Cancels all queued work and stops the workers. With `wait`, running units end first."""
        self._unit_threads.shutdown(wait=False, cancel_futures=True)
        self._workers.close()
        self._unit_threads.shutdown(wait=wait)


class _ChildProcesses:
    """A set of child processes, one for each thread that calls `encode_unit`.

    A child ends when its standard input closes. `multiprocessing` is not used, because it would
    import the caller's script again in each child. loky is no faster, and its two helper
    processes take 20 MB and stay with the caller.
    """

    def __init__(self, context: EncodeContext) -> None:
        self._context = context
        self._child_by_thread: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def _child(self) -> Any:
        """Returns the calling thread's child process, and starts it on the first call."""
        thread_id = threading.get_ident()
        with self._lock:
            if self._closed:
                raise RuntimeError("the pool is closed")
            if thread_id in self._child_by_thread:
                return self._child_by_thread[thread_id]
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as pool; pool.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_child_environment(),
                start_new_session=True,  # Ctrl-C is for the parent alone.
            )
            self._child_by_thread[thread_id] = child
        _send(child.stdin, self._context)
        return child

    def encode_unit(self, unit: WorkUnit, numbers: UnitNumbers) -> EncodedUnit:
        """Has this thread's child process encode a unit, and returns the result.

        Meanwhile it reserves the memory that the child asks for. It raises any error that the child
        reports, and DataError if the child dies.
        """
        try:
            child = self._child()
            _send(child.stdin, (unit, numbers))
            with budget.MemoryReservation(self._context.spec.options.max_pixels) as reservation:
                message = _receive(child.stdout)
                while isinstance(message, int):
                    reservation.set(message)
                    _send(child.stdin, None)
                    message = _receive(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise DataError(
                f"A worker process died among the {unit.summary.images} images from "
                f"{tables.values(unit.rows['source'])[0]} on, most likely for lack of memory.\n"
                "Run the command again with a lower --workers or --max_pixels."
            ) from None
        if isinstance(message, BaseException):
            raise message
        return message

    def close(self) -> None:
        """Kills all children, and waits for them to end."""
        with self._lock:
            self._closed = True
        for child in self._child_by_thread.values():
            with contextlib.suppress(OSError), child:
                child.kill()


def _child_environment() -> dict[str, str]:
    # By default numpy starts a thread for each core, in each of as many children.
    one_thread = {"OPENBLAS_NUM_THREADS": "1"}
    same_modules = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return one_thread | os.environ | same_modules


def _send(pipe: Any, message: Any) -> None:
    """Packs and pickles a message, and writes it to the pipe at once."""
    pipe.write(pickle.dumps(tables.pack(message)))
    pipe.flush()


def _receive(pipe: Any) -> Any:
    """Waits for the next message that `_send` wrote to the pipe, and returns it."""
    return tables.unpack(pickle.load(pipe))


class _ParentBudget:
    """A child's `budget.Budget`, which passes each request on to the parent process."""

    def __init__(self, to_parent: Any) -> None:
        self._to_parent = to_parent
        # The main thread releases this when the parent answers.
        self.answered = threading.Semaphore(0)

    def acquire(self, pixels: int, limit: int) -> None:
        """Asks the parent to set this child's reservation to `pixels`, and waits for the answer."""
        _send(self._to_parent, pixels)
        self.answered.acquire()

    def release(self, pixels: int) -> None:
        """Sets this child's reservation back to 0."""
        self.acquire(0, 0)


def serve() -> None:
    """Runs a child process: encodes the units that the parent sends, until the pipe closes.

    The main thread only listens, so that it notices at once if the parent dies.
    """
    # Standard output is kept for messages. Whatever else is printed goes to standard error.
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    allocator.tune_process()
    imports.keep_arrow_from_importing_pandas()
    parent_budget = _ParentBudget(to_parent)
    budget.process_budget = parent_budget

    def send_result(future: Future[EncodedUnit]) -> None:
        try:
            _send(to_parent, future.exception() or future.result())
        except Exception:  # With no answer, the parent would wait for ever.
            os._exit(1)

    try:
        context = _receive(sys.stdin.buffer)
        pool = WorkerPool(context, cores=1, processes=False)
        while True:
            message = _receive(sys.stdin.buffer)
            if message is None:
                parent_budget.answered.release()
            else:
                unit, numbers = message
                pool.submit(unit, numbers).add_done_callback(send_result)
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)
