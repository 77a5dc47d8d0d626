"""Keeps this machine's cores busy with units, on threads or in processes. Neither opens a port."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

from beam_pipeline import storage
from beam_pipeline.encoding import allocator
from beam_pipeline.encoding.encoder import EncodeContext, EncodedUnit, UnitEncoder
from beam_pipeline.errors import DataError
from beam_pipeline.selection.units import WorkUnit

# A process takes about half a second to start. Small files need longer to make up for that.
_FEWEST_IMAGES, _FEWEST_SMALL_IMAGES = 1000, 4000
# docs/performance.md has the share of each kind of work that holds the GIL.
_MOST_CORES_FOR_THREADS = 4
_SMALL_FILE = 20_000
_MANY_OBJECTS = 4


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def wants_processes(job: EncodeContext, cores: int) -> bool:
    """Threads are lighter, until they queue for the GIL."""
    if cores == 1 or job.images < _FEWEST_IMAGES:
        return False
    if cores > _MOST_CORES_FOR_THREADS or storage.is_remote(job.recipe.config.input):
        return True
    is_mostly_python = (
        job.source_bytes < _SMALL_FILE * job.images or job.objects > _MANY_OBJECTS * job.images
    )
    return is_mostly_python and job.images >= _FEWEST_SMALL_IMAGES


class WorkerPool:
    def __init__(self, job: EncodeContext, cores: int, processes: bool) -> None:
        self._renderer = _Processes(job) if processes else UnitEncoder(job, cores)
        # On threads, a second unit keeps the cores busy while the first is being stored.
        self.units_at_once = cores if processes else 2
        self._units = ThreadPoolExecutor(self.units_at_once, "unit")

    def submit(self, unit: WorkUnit, first_number: int) -> Future[EncodedUnit]:
        return self._units.submit(self._renderer.render, unit, first_number)

    def close(self, wait: bool = True) -> None:
        self._units.shutdown(wait=False, cancel_futures=True)
        self._renderer.close()
        self._units.shutdown(wait=wait)


class _Processes:
    """A child for each thread that calls `render`.

    `multiprocessing` would import the caller's script again in each child, and its children
    outlive a `kill -9` of the parent. These end when their standard input closes.
    """

    def __init__(self, job: EncodeContext) -> None:
        self._job = job
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._children: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._closed = False

    def _start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the crew is closed")
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as crew; crew.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                # Ctrl-C is for the parent alone.
                start_new_session=True,
            )
            self._children.append(child)
        _send(child.stdin, self._job)
        return child

    def render(self, unit: WorkUnit, first_number: int) -> EncodedUnit:
        try:
            try:
                child = self._idle.get_nowait()
            except queue.Empty:
                child = self._start()
            _send(child.stdin, (unit, first_number))
            result = _receive(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise DataError(
                f"A worker process died among the {unit.summary.images} images from "
                f"{unit.samples()[0].uri} on, most likely for lack of memory.\n"
                "Run the command again with a lower --workers or --max_pixels."
            ) from None
        self._idle.put(child)
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for child in self._children:
            with contextlib.suppress(OSError), child:
                child.kill()


def _send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe is not None
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _receive(pipe: IO[bytes] | None) -> Any:
    assert pipe is not None
    return pickle.load(pipe)


def serve() -> None:
    """A child's whole life. The main thread only listens, so it sees at once if the parent dies."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    allocator.keep_freed_memory()
    allocator.collect_less_often()

    def answer(done: Future[EncodedUnit]) -> None:
        try:
            _send(answers, done.exception() or done.result())
        except Exception:  # With no answer, the parent would wait for ever.
            os._exit(1)

    try:
        crew = WorkerPool(_receive(sys.stdin.buffer), cores=1, processes=False)
        while True:
            crew.submit(*_receive(sys.stdin.buffer)).add_done_callback(answer)
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)
