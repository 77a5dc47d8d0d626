"""Decodes examples on threads ahead of their use, and stacks them into numpy batches."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from beam_pipeline.errors import ShardwrightError, UsageError
from beam_pipeline.reading.arrays import Example
from beam_pipeline.reading.feed import Chunk, Feed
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


def decoded(
    chunks: Iterator[Chunk], decode: Callable[[Chunk], list[Example]], threads: int, rows_ahead: int
) -> Iterator[Example]:
    """Runs `decode` on the chunks in a thread pool, and yields the examples in order.

    The pool works ahead by about `rows_ahead` rows, plus two chunks for each thread.
    """
    chunks_ahead = 2 * threads + rows_ahead // ROWS_IN_A_CHUNK
    with working_ahead(threads, "decode") as pool:
        for future in look_ahead(
            lambda chunk: pool.submit(decode, chunk), chunks, 1 + chunks_ahead
        ):
            yield from future.result()


def padded(
    examples: Iterator[Example], feed: Feed, read_any_example: Callable[[], Example]
) -> Iterator[Example]:
    """Yields the examples with `valid` true, and then the feed's blank rows with `valid` false.

    The blank rows have the shapes of the last example. If this host has no examples at all,
    `read_any_example` supplies the shapes.
    """
    example = None
    for example in examples:
        yield example | {"valid": True}
    if feed.padding:
        fillers = feed.source.vocabulary.fillers
        template = example or read_any_example()
        blank = {name: _blank_like(value, fillers.get(name, 0)) for name, value in template.items()}
        yield from itertools.repeat(blank | {"valid": False}, feed.padding)


def _blank_like(value: Any, filler: int) -> Any:
    array = np.asarray(value)
    is_numeric = array.dtype.kind in "biuf"
    return np.full_like(array, filler if is_numeric else "")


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
