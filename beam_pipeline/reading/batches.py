"""Fills numpy batches on threads, ahead of their use."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from beam_pipeline.errors import ShardwrightError, UsageError
from beam_pipeline.reading.arrays import Example
from beam_pipeline.reading.feed import Chunk, Feed, ReadRange
from beam_pipeline.reading.rows import Layout, RowMaker
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.threads import look_ahead, working_ahead

# A thread decodes this many rows as one task.
ROWS_IN_A_CHUNK = 16

_Item = TypeVar("_Item")


class ErrorKeepingIterator(Iterator[_Item]):
    """An iterator that, once it has raised an error, raises it again on every further call.

    A generator would end instead, and a loop that caught the error would take that for the end
    of the data.
    """

    def __init__(self, items: Iterator[_Item]) -> None:
        self._items = items
        self._error: Exception | None = None

    def __next__(self) -> _Item:
        if self._error:
            raise self._error
        try:
            return next(self._items)
        except StopIteration:
            raise
        except Exception as error:
            self._error = error
            raise
        except BaseException:
            self._error = ShardwrightError(
                "This iterator was interrupted, and cannot go on.\n"
                "Make a new one. For batches, pass the old one's step as start_step."
            )
            raise


class Batches(ErrorKeepingIterator[dict[str, np.ndarray]]):
    """An iterator over batches that counts its steps, which `Records.batches` returns.

    Each batch is a dict from a field's name to a numpy array with one row for each image. Once the
    iterator has raised an error, every further call raises an error too. To carry on after a
    repair, make new batches with `start_step=batches.step`.

    Attributes:
        step: The number of the next batch. Save it with a checkpoint, and pass it as `start_step`
            to resume.
        steps_per_epoch: The number of batches in an epoch, which is the same on every host.
        count: The number of images in an epoch, on all hosts together.

    Example:
        >>> from beam_pipeline import open_dataset
        >>> records = open_dataset("records", "train")
        >>> batches = records.batches(5)
        >>> batches.count, batches.steps_per_epoch
        (12, 3)
        >>> first = next(batches)
        >>> batches.step
        1
        >>> resumed = records.batches(5, start_step=batches.step)
        >>> next(resumed)["id"].tolist() == next(batches)["id"].tolist()
        True
    """

    step: int
    steps_per_epoch: int
    count: int

    def __init__(self, batches: Iterator[dict[str, np.ndarray]], feed: Feed) -> None:
        super().__init__(batches)
        self.step = feed.start_step
        self.steps_per_epoch = feed.steps
        self.count = feed.count

    def __next__(self) -> dict[str, np.ndarray]:
        """Returns the next batch, and adds 1 to `step`."""
        batch = super().__next__()
        self.step += 1
        return batch


def open_batches(
    feed: Feed,
    rows: RowMaker,
    *,
    repetition: int = 0,
    pad: bool = True,
    threads: int | None = None,
    read: ReadRange = StoredSet.read,
) -> Batches:
    """Returns a feed's batches, from its `start_step` on.

    Each `repetition` number has another shuffled order. `pad` fills up the end of an evaluation,
    and adds the field `valid`.
    """
    chunks = feed.open_chunks(read)(feed.batch_size, repetition, feed.start_step)
    batches = _filled(chunks, rows, threads or _usable_cores(), feed.batch_size)
    if pad and not feed.training:
        batches = _padded(batches, feed, rows)
    return Batches(batches, feed)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _empty_batch(layout: Layout, size: int) -> dict[str, np.ndarray]:
    return {name: np.empty((size, *shape), dtype) for name, (shape, dtype) in layout.items()}


def _filled(
    chunks: Iterator[Chunk], rows: RowMaker, threads: int, batch_size: int
) -> Iterator[dict[str, np.ndarray]]:
    """Yields a new batch for each chunk. A pool of threads fills its slices in advance."""
    layout: Layout = {}

    def start(chunk: Chunk) -> tuple[dict[str, np.ndarray], list[Future[None]]]:
        if not layout:
            layout.update(rows.layout(chunk))
        batch = _empty_batch(layout, len(chunk))
        tasks = []
        for first in range(0, len(chunk), ROWS_IN_A_CHUNK):
            end = first + ROWS_IN_A_CHUNK
            out = {name: values[first:end] for name, values in batch.items()}
            tasks.append(pool.submit(rows.fill, chunk.rows(first, end), out))
        return batch, tasks

    batches_ahead = 2 + 2 * threads * ROWS_IN_A_CHUNK // max(batch_size, ROWS_IN_A_CHUNK)
    with working_ahead(threads, "decode") as pool:
        for batch, tasks in look_ahead(start, chunks, batches_ahead):
            for task in tasks:
                task.result()
            yield batch


def _padded(
    batches: Iterator[dict[str, np.ndarray]], feed: Feed, rows: RowMaker
) -> Iterator[dict[str, np.ndarray]]:
    """Yields a full batch for each step of an evaluation, with `valid` false for blank rows."""
    fillers = feed.source.vocabulary.fillers
    for _ in range(feed.start_step, feed.steps):
        batch = next(batches, None) or _empty_batch(rows.layout(feed.any_row()), 0)
        count = len(next(iter(batch.values())))
        if count < feed.batch_size:
            for name, values in batch.items():
                filler = "" if values.dtype == object else fillers.get(name, 0)
                blank = np.full((feed.batch_size - count, *values.shape[1:]), filler, values.dtype)
                batch[name] = np.concatenate([values, blank])
        yield batch | {"valid": np.arange(feed.batch_size) < count}


def batched(examples: Iterator[Example], size: int) -> Iterator[dict[str, np.ndarray]]:
    """Yields the examples stacked into batches of `size` rows. The last batch may be shorter.

    Raises a `UsageError` if the values of a field differ in shape.
    """
    while rows := list(itertools.islice(examples, size)):
        yield {name: _stack_field(name, rows) for name in rows[0]}


def _stack_field(name: str, rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Returns one field of all rows as an array, or raises `UsageError` if the shapes differ."""
    try:
        values = np.array([row[name] for row in rows])
    except ValueError:
        raise UsageError(
            f"The values of {name!r} differ in shape, so they cannot be batched.\n"
            "Pass image_size, or make the transform give one shape."
        ) from None
    if values.dtype.kind == "U":
        # Text stays as Python strings, so that the dtype does not depend on the longest string.
        return values.astype(object)
    return values
