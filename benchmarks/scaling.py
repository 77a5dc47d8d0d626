"""N workers against the same work in N independent processes, and the main process's share.

    python -m benchmarks.scaling RECORDS [--workers 4 16] [--batch_size 256]

RECORDS is any data set of photos. An independent process decodes on one thread.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

import beam_pipeline
from beam_pipeline.reading import machine

_RUNS = 3
_WARM_UP_SECONDS = 3


class _Run(NamedTuple):
    images_per_second: float
    # CPU seconds for each image.
    in_main: float
    in_workers: float
    megabytes: float


def _open(arguments: argparse.Namespace, **options: Any) -> Any:
    records = beam_pipeline.open_dataset(arguments.records, image_size=224)
    return records.batches(augment=arguments.augment, **options)


def _count_images(batches: Iterator[Any], seconds: float) -> tuple[int, float]:
    start = time.perf_counter()
    images = 0
    while time.perf_counter() - start < seconds:
        images += len(next(batches)["image"])
    return images, time.perf_counter() - start


def _with_workers(arguments: argparse.Namespace, workers: int) -> _Run:
    with _open(arguments, batch_size=arguments.batch_size, workers=workers) as batches:
        next(batches)
        _count_images(batches, _WARM_UP_SECONDS)
        main = psutil.Process()
        children = main.children()

        def cpu_of_children() -> float:
            return sum(sum(child.cpu_times()[:2]) for child in children)

        main_before, children_before = time.process_time(), cpu_of_children()
        images, seconds = _count_images(batches, arguments.seconds)
        return _Run(
            images_per_second=images / seconds,
            in_main=(time.process_time() - main_before) / images,
            in_workers=(cpu_of_children() - children_before) / images,
            megabytes=sum(each.memory_full_info().pss for each in [main, *children]) / 1e6,
        )


def _one_of_many(arguments: argparse.Namespace, seed: int, barrier: Any, rates: Any) -> None:
    with _open(arguments, batch_size=arguments.batch_size, seed=seed, threads=1) as batches:
        next(batches)
        barrier.wait()
        _count_images(batches, _WARM_UP_SECONDS)
        images, seconds = _count_images(batches, arguments.seconds)
        rates[seed] = images / seconds
        # The others would otherwise finish on an emptier machine.
        while not all(rates):
            next(batches)


def _independent(arguments: argparse.Namespace, count: int) -> float:
    context = multiprocessing.get_context("spawn")
    barrier, rates = context.Barrier(count), context.Array("d", count)
    with contextlib.ExitStack() as stack:
        processes = []
        for seed in range(count):
            process = context.Process(target=_one_of_many, args=(arguments, seed, barrier, rates))
            process.start()
            stack.callback(process.kill)
            processes.append(process)
        while any(process.is_alive() for process in processes):
            if any(process.exitcode for process in processes):
                raise SystemExit("An independent process failed.")
            time.sleep(0.5)
    return sum(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records")
    parser.add_argument("--workers", type=int, nargs="+", default=[machine.own_cores()])
    parser.add_argument("--batch_size", type=int, default=256)
    parser.add_argument("--augment", default="resized_crop,flip")
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--runs", type=int, default=_RUNS)
    arguments = parser.parse_args()
    for count in arguments.workers:
        runs, alone = [], []
        # Interleaved, because a machine's speed drifts.
        for _ in range(arguments.runs):
            runs.append(_with_workers(arguments, count))
            alone.append(_independent(arguments, count))
        run = _Run(*map(statistics.median, zip(*runs, strict=True)))
        share = statistics.median(
            each.images_per_second / rate for each, rate in zip(runs, alone, strict=True)
        )
        print(
            f"{count} workers: {run.images_per_second:,.0f} images a second, which is {share:.0%} "
            f"of {statistics.median(alone):,.0f} in independent processes\n"
            f"  main process: {run.in_main * arguments.batch_size * 1e3:.1f} CPU ms a batch of "
            f"{arguments.batch_size}, or {run.in_main * 1e6:.0f} µs an image, so one core of it "
            f"could pass on {1 / run.in_main:,.0f} images a second\n"
            f"  workers: {run.in_workers * 1e6:,.0f} CPU µs an image\n"
            f"  memory of all processes: {run.megabytes:,.0f} MB"
        )


if __name__ == "__main__":
    main()
