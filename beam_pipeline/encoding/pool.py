"""Keeps this machine's cores busy with units, on threads or in processes. Neither opens a port."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor

import loky

from beam_pipeline.encoding import allocator
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.units import EncodeContext, EncodedUnit, encode_unit
from beam_pipeline.errors import DataError
from beam_pipeline.selection.units import WorkUnit

# A process takes about half a second to start. Small files need longer to make up for that.
_FEWEST_IMAGES, _FEWEST_SMALL_IMAGES = 1000, 4000
# docs/performance.md has the share of each kind of work that holds the GIL.
_MOST_CORES_FOR_THREADS = 4
_SMALL_FILE = 20_000
_MANY_OBJECTS = 4


_Encode = Callable[[WorkUnit, int], EncodedUnit]


def usable_cores() -> int:
    """Within the affinity mask and a container's quota."""
    return loky.cpu_count()


def wants_processes(context: EncodeContext, cores: int) -> bool:
    """Threads are lighter, until they queue for the GIL."""
    images = context.images
    if cores == 1 or images < _FEWEST_IMAGES:
        return False
    if cores > _MOST_CORES_FOR_THREADS or context.is_remote:
        return True
    is_small = context.source_bytes < _SMALL_FILE * images
    return (is_small or context.objects > _MANY_OBJECTS * images) and images >= _FEWEST_SMALL_IMAGES


class WorkerPool:
    def __init__(self, context: EncodeContext, cores: int) -> None:
        self._encode: _Encode
        if wants_processes(context, cores):
            self.units_at_once = cores
            processes = loky.ProcessPoolExecutor(
                cores, initializer=_start_worker, initargs=(context, os.getpid())
            )
            self._encode = functools.partial(_encode_elsewhere, processes)
            self._stop = functools.partial(processes.shutdown, kill_workers=True)
        else:
            # A second unit keeps the cores busy while the first is being stored.
            self.units_at_once = 2
            encoder = Encoder(context.spec, cores)
            self._encode = functools.partial(encode_unit, encoder, context)
            self._stop = functools.partial(encoder.close)
        self._units = ThreadPoolExecutor(self.units_at_once, "unit")

    def submit(self, unit: WorkUnit, first_number: int) -> Future[EncodedUnit]:
        return self._units.submit(self._encode, unit, first_number)

    def close(self, wait: bool = True) -> None:
        self._units.shutdown(wait=False, cancel_futures=True)
        self._stop()
        self._units.shutdown(wait=wait)


def _encode_elsewhere(processes: loky.Executor, unit: WorkUnit, first_number: int) -> EncodedUnit:
    try:
        return processes.submit(_encode_in_worker, unit, first_number).result()
    except BrokenExecutor:
        raise DataError(
            f"A worker process died, most likely for lack of memory, while the images from "
            f"{unit.samples()[0].uri} on were being encoded.\n"
            "Run the command again with a lower --workers or --max_pixels."
        ) from None


_worker: list[_Encode] = []


def _start_worker(context: EncodeContext, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent alone.
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    allocator.tune_process()
    _worker.append(functools.partial(encode_unit, Encoder(context.spec, cores=1), context))


def _encode_in_worker(unit: WorkUnit, first_number: int) -> EncodedUnit:
    return _worker[0](unit, first_number)


def _end_with(parent: int) -> None:
    """loky's workers would outlive a `kill -9` of it."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
