"""Numpy batches, decoded on threads ahead of their use."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from beam_pipeline.errors import ShardwrightError, UsageError
from beam_pipeline.reading.arrays import Example
from beam_pipeline.reading.feed import Chunk, Feed
from beam_pipeline.threads import look_ahead, working_ahead

# One task for a thread.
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
    """An iterator of batches. `step` is the `start_step` that would carry on from here."""

    def __init__(self, batches: Iterator[dict[str, np.ndarray]], feed: Feed) -> None:
        super().__init__(batches)
        self.step, self.steps_per_epoch, self.count = feed.start_step, feed.steps, feed.count

    def __next__(self) -> dict[str, np.ndarray]:
        batch = super().__next__()
        self.step += 1
        return batch


def decoded(
    chunks: Iterator[Chunk], work: Callable[[Chunk], list[Example]], threads: int, rows: int
) -> Iterator[Example]:
    """In order, with about `rows` of them under way."""
    ahead = 2 * threads + rows // ROWS_IN_A_CHUNK
    with working_ahead(threads, "decode") as pool:
        for future in look_ahead(lambda chunk: pool.submit(work, chunk), chunks, 1 + ahead):
            yield from future.result()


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
