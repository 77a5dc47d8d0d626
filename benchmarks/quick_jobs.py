"""The jobs that `benchmarks.quick` measures, on the inputs that it put in the current folder.

They use only the public API, so they also run on an earlier commit. The figures go out as JSON.
"""

import functools
import gc
import itertools
import json
import logging
import random
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import beam_pipeline
from benchmarks import corpus
from benchmarks.measure import measure

_TIMED_RUNS = 2
_SPLITS = "train:0.8,validation:0.1,test:0.1"

# A job prepares a run on an input, and returns the part that is measured.
Run = Callable[[], object]
Job = Callable[[Path], Run]


def python_calls(run: Run) -> int:
    """Counts the calls of Python functions and built-ins, also in the threads that `run` starts."""
    counter = itertools.count()

    def count(frame: object, event: str, argument: object) -> None:
        if event in ("call", "c_call"):
            next(counter)

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        run()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return next(counter)


def cpu_seconds(run: Run) -> float:
    gc.collect()
    started = time.process_time()
    run()
    return time.process_time() - started


def records_of(source: Path) -> Path:
    return source.with_name(f"{source.name}-records")


def converting(source: Path, image_size: int, splits: str | None = None) -> Run:
    shutil.rmtree(output := records_of(source), ignore_errors=True)
    options = {"image_size": image_size, "splits": splits, "workers": 1}
    return lambda: beam_pipeline.convert(source, output, **options)


def updating(source: Path, rng: random.Random) -> Run:
    corpus.change(source, rng, only_additions=False)
    return lambda: beam_pipeline.update(records_of(source), workers=1)


def reading(source: Path) -> Run:
    def read() -> None:
        records = beam_pipeline.open_dataset(records_of(source), "train")
        for _ in records.batches(50, training=False, threads=1):
            pass

    return read


def cost_per_image(job: Job, kind: str) -> tuple[float, float]:
    """Returns the Python calls and the CPU microseconds that one more image adds to a job.

    The cost of a small input is taken off, since it is mostly start-up. Times need a large input
    to stand out from their noise. Counts have none, and counting is slow, so a medium one serves.
    """
    names = [path.name for path in Path(kind).iterdir()]
    small, medium, large = sorted(int(name) for name in names if name.isdecimal())

    def run_on(count: int) -> Run:
        return job(Path(kind, str(count)))

    # The timed runs come first, so that no import or cold cache adds to the count of calls.
    fixed_seconds = min(cpu_seconds(run_on(small)) for _ in range(_TIMED_RUNS))
    seconds = cpu_seconds(run_on(large)) - fixed_seconds
    calls = python_calls(run_on(medium)) - python_calls(run_on(small))
    return calls / (medium - small), seconds / (large - small) * 1e6


def start_up_milliseconds() -> float:
    """Returns the time that the command takes to convert one image."""
    Path("one").mkdir()
    shutil.copy(next(Path("small").iterdir()), "one")
    command = [sys.executable, "-m", "beam_pipeline", "convert", "one"]
    return 1000 * min(measure([*command, f"one-{n}"]).seconds for n in range(_TIMED_RUNS))


def main() -> None:
    logging.disable(logging.WARNING)
    # Updating and reading use what the jobs before them wrote.
    jobs: dict[str, tuple[Job, str]] = {
        "converting thumbnails": (lambda source: converting(source, 64, _SPLITS), "thumbnails"),
        "converting photos": (lambda source: converting(source, 224), "photos"),
        "updating thumbnails": (functools.partial(updating, rng=random.Random(0)), "thumbnails"),
        "reading photos": (reading, "photos"),
    }
    figures = {}
    for name, (job, kind) in jobs.items():
        calls, microseconds = cost_per_image(job, kind)
        figures[f"{name}, calls an image"] = calls
        figures[f"{name}, CPU µs an image"] = microseconds
    figures["start-up, ms"] = start_up_milliseconds()
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
