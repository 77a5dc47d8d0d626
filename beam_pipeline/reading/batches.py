"""Numpy batches, decoded on threads ahead of their use."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from beam_pipeline.errors import UsageError
from beam_pipeline.reading.arrays import Example
from beam_pipeline.reading.feed import Chunk, Feed

# One task for a thread.
ROWS_IN_A_CHUNK = 16


class Batches(Iterator[dict[str, np.ndarray]]):
    """An iterator. `step` is the `start_step` that would carry on from here."""

    def __init__(self, batches: Iterator[dict[str, np.ndarray]], feed: Feed) -> None:
        self._batches = batches
        self.step, self.steps_per_epoch, self.count = feed.start_step, feed.steps, feed.count

    def __next__(self) -> dict[str, np.ndarray]:
        batch = next(self._batches)
        self.step += 1
        return batch


def decoded(
    chunks: Iterator[Chunk], work: Callable[[Chunk], list[Example]], threads: int, rows: int
) -> Iterator[Example]:
    """In order, with about `rows` of them under way."""
    pool, ahead = ThreadPoolExecutor(threads, "decode"), 2 * threads + rows // ROWS_IN_A_CHUNK
    waiting: collections.deque[Future[list[Example]]] = collections.deque()
    try:
        for chunk in chunks:
            waiting.append(pool.submit(work, chunk))
            if len(waiting) > ahead:
                yield from waiting.popleft().result()
        while waiting:
            yield from waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def padded(
    examples: Iterator[Example], feed: Feed, some_example: Callable[[], Example]
) -> Iterator[Example]:
    last = None
    for last in examples:
        yield last | {"valid": True}
    if feed.padding:
        fillers = feed.source.vocabulary.fillers
        blank = {n: _blank(v, fillers.get(n, 0)) for n, v in (last or some_example()).items()}
        yield from itertools.repeat(blank | {"valid": False}, feed.padding)


def _blank(value: Any, filler: int) -> Any:
    array = np.asarray(value)
    return np.full_like(array, filler if array.dtype.kind in "biuf" else "")


def batched(examples: Iterator[Example], size: int) -> Iterator[dict[str, np.ndarray]]:
    while rows := list(itertools.islice(examples, size)):
        yield {name: _stacked(name, rows) for name in rows[0]}


def _stacked(name: str, rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    try:
        values = np.array([row[name] for row in rows])
    except ValueError:
        raise UsageError(
            f"The values of {name!r} differ in shape, and a batch has one.\n"
            "Pass image_size, or make the transform give one shape."
        ) from None
    return values.astype(object) if values.dtype.kind == "U" else values
