"""Keeps this machine's cores busy with units, on threads or in processes. Neither opens a port."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from beam_pipeline.encoding import allocator
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.image import budget
from beam_pipeline.encoding.units import EncodeContext, EncodedUnit, encode_unit
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables
from beam_pipeline.selection.units import UnitNumbers, WorkUnit

# A process takes about half a second to start. Small files need longer to make up for that.
_FEWEST_IMAGES, _FEWEST_SMALL_IMAGES = 1000, 4000
# docs/performance.md has the share of each kind of work that holds the GIL.
_MOST_CORES_FOR_THREADS = 4
_SMALL_FILE = 20_000
_MANY_OBJECTS = 4


def usable_cores() -> int:
    """Within the affinity mask and a container's quota."""
    import loky  # Worker processes are spared it.

    return loky.cpu_count()


def wants_processes(context: EncodeContext, cores: int) -> bool:
    """Threads are lighter, until they queue for the GIL."""
    images, to_build = context.images, context.images - context.copied
    if cores == 1 or to_build < _FEWEST_IMAGES:
        return False
    if cores > _MOST_CORES_FOR_THREADS or context.is_remote:
        return True
    is_small = context.source_bytes < _SMALL_FILE * images
    is_light = is_small or context.objects > _MANY_OBJECTS * images
    return is_light and to_build >= _FEWEST_SMALL_IMAGES


class WorkerPool:
    def __init__(self, context: EncodeContext, cores: int, processes: bool) -> None:
        self._workers = _Processes(context) if processes else Encoder(context.spec, cores)
        self._context = context
        # On threads, a second unit keeps the cores busy while the first is being stored.
        self.units_at_once = cores if processes else 2
        self._units = ThreadPoolExecutor(self.units_at_once, "unit")

    def submit(self, unit: WorkUnit, numbers: UnitNumbers) -> Future[EncodedUnit]:
        if isinstance(self._workers, _Processes):
            return self._units.submit(self._workers.encode_unit, unit, numbers)
        return self._units.submit(encode_unit, self._workers, self._context, unit, numbers)

    def close(self, wait: bool = True) -> None:
        self._units.shutdown(wait=False, cancel_futures=True)
        self._workers.close()
        self._units.shutdown(wait=wait)


class _Processes:
    """A child for each thread that calls `encode_unit`. It ends when its standard input closes.

    `multiprocessing` would import the caller's script again in each child. loky is no faster,
    and its two helper processes take 20 MB and stay with the caller.
    """

    def __init__(self, context: EncodeContext) -> None:
        self._context = context
        self._children: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def _child(self) -> Any:
        with self._lock:
            if self._closed:
                raise RuntimeError("the pool is closed")
            if child := self._children.get(threading.get_ident()):
                return child
            child = self._children[threading.get_ident()] = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as pool; pool.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent alone.
            )
        _send(child.stdin, self._context)
        return child

    def encode_unit(self, unit: WorkUnit, numbers: UnitNumbers) -> EncodedUnit:
        try:
            _send((child := self._child()).stdin, (unit, numbers))
            with budget.MemoryReservation(self._context.spec.options.max_pixels) as reservation:
                while isinstance(result := _receive(child.stdout), int):
                    reservation.set(result)
                    _send(child.stdin, None)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise DataError(
                f"A worker process died among the {unit.summary.images} images from "
                f"{tables.values(unit.rows['source'])[0]} on, most likely for lack of memory.\n"
                "Run the command again with a lower --workers or --max_pixels."
            ) from None
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for child in self._children.values():
            with contextlib.suppress(OSError), child:
                child.kill()


def _send(pipe: Any, message: Any) -> None:
    pipe.write(pickle.dumps(tables.pack(message)))
    pipe.flush()


def _receive(pipe: Any) -> Any:
    return tables.unpack(pickle.load(pipe))


class _ParentsBudget:
    """A child sends the number of pixels that it is to hold, and its parent answers None."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self.answered = threading.Semaphore(0)

    def take(self, pixels: int, limit: int) -> None:
        _send(self._pipe, pixels)
        self.answered.acquire()

    def give_back(self, pixels: int) -> None:
        self.take(0, 0)


class _NoPandas:
    """Arrow looks for pandas once, at its first array. That import takes longer than all others."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ImportError(name)


def serve() -> None:
    """A child's whole life. The main thread only listens, so it sees at once if the parent dies."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    allocator.tune_process()
    sys.meta_path.insert(0, finder := _NoPandas())
    pa.array([0])
    sys.meta_path.remove(finder)
    budget.lender = parent = _ParentsBudget(answers)

    def answer(done: Future[EncodedUnit]) -> None:
        try:
            _send(answers, done.exception() or done.result())
        except Exception:  # With no answer, the parent would wait for ever.
            os._exit(1)

    try:
        pool = WorkerPool(_receive(sys.stdin.buffer), cores=1, processes=False)
        while True:
            if work := _receive(sys.stdin.buffer):
                pool.submit(*work).add_done_callback(answer)
            else:
                parent.answered.release()
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)
