"""Feeds a reader's numpy batches to tf.data, which asks for each batch by its step number.

`Dataset.from_generator` is avoided. It would change the allocator's settings for the whole process,
which slows decoding, and it logs an error when Python exits.
"""

import itertools
import threading
from typing import Any

import numpy as np
import tensorflow as tf

from beam_pipeline.reading.batches import Batches
from beam_pipeline.training.data.reader import Reader

# tf.data does not say when it drops an iterator, so only the most recently used are kept. If one is
# closed too soon, its batches are merely made again.
_ITERATORS_REMEMBERED = 3
# Training batches repeat without end, so their range of steps ends at one that is never reached.
_ENDLESS_STEPS = 2**62


class _StepFetcher:
    """A source of each step's batch, which continues an open iterator where it can."""

    def __init__(self, reader: Reader, names: list[str], end_step: int) -> None:
        self._reader = reader
        self._names = names
        self._end_step = end_step
        # The open iterators, keyed by the repetition and the step that each would give next.
        self._iterators: dict[tuple[int, int], Batches] = {}
        self._lock = threading.Lock()

    def fetch(self, repetition: Any, step: Any) -> list[np.ndarray]:
        """Returns the fields of one step's batch, in the order of their names."""
        repetition = int(repetition)
        step = int(step)
        with self._lock:
            batches = self._iterators.pop((repetition, step), None)
        if batches is None:
            batches = self._reader.with_feed(start_step=step).open(repetition)
        try:
            batch = next(batches)
        except RuntimeError as error:
            # While Python exits, tf.data still reads ahead, and it logs every error but this one.
            if str(error).startswith("cannot schedule new futures"):
                raise StopIteration(str(error)) from None
            raise
        finally:
            # The iterator is kept after an error too, so that it raises the error again. tf.data
            # goes on to the next step, and a new iterator would silently skip this batch.
            self._keep(batches, repetition, step + 1)
        return [batch[name] for name in self._names]

    def _keep(self, batches: Batches, repetition: int, next_step: int) -> None:
        """Remembers an iterator that has more steps, and closes any that is no longer needed."""
        if next_step == self._end_step:
            batches.close()
            return
        with self._lock:
            unneeded = self._iterators.pop((repetition, next_step), None)
            self._iterators[repetition, next_step] = batches
            if len(self._iterators) > _ITERATORS_REMEMBERED:
                oldest = next(iter(self._iterators))
                unneeded = self._iterators.pop(oldest)
        if unneeded is not None:
            unneeded.close()


def _specs(reader: Reader) -> dict[str, tf.TensorSpec]:
    """Returns the shape and the dtype of each field of a batch."""
    feed = reader.feed
    is_full = feed.training or reader.is_padded
    length = feed.batch_size if is_full else None
    specs = {}
    for name, (shape, dtype) in reader.layout().items():
        specs[name] = tf.TensorSpec([length, *shape], tf.as_dtype(dtype))
    if reader.is_padded:
        specs["valid"] = tf.TensorSpec([length], tf.bool)
    return specs


def batches(reader: Reader, count: int | None, is_repeatable: bool) -> tf.data.Dataset:
    """Returns a tf.data pipeline of the reader's batches. Their `count` is None if they never end.

    If `is_repeatable`, every iterator gives the same order. Otherwise each gets a new one.
    """
    # A damaged index or a wrong option is an error now, and not one of the iterator.
    reader.open().close()
    specs = _specs(reader)
    start_step = reader.feed.start_step
    end_step = _ENDLESS_STEPS if count is None else start_step + count
    fetcher = _StepFetcher(reader, list(specs), end_step)
    repetitions = itertools.count()

    def fetch(repetition: tf.Tensor, step: tf.Tensor) -> dict[str, tf.Tensor]:
        dtypes = [spec.dtype for spec in specs.values()]
        values = tf.numpy_function(fetcher.fetch, [repetition, step], dtypes)
        pairs = zip(specs.items(), tf.nest.flatten(values), strict=True)
        return {name: tf.ensure_shape(value, spec.shape) for (name, spec), value in pairs}

    def all_steps(repetition: tf.Tensor) -> tf.data.Dataset:
        if not is_repeatable:
            # A loop that makes a new iterator for each epoch must not get the first epoch again.
            repetition = tf.numpy_function(lambda: np.int64(next(repetitions)), [], tf.int64)
        steps = tf.data.Dataset.range(start_step, end_step)
        return steps.map(lambda step: fetch(repetition, step))

    # `all_steps` runs once for each iterator, because this data set has one element.
    first_repetition = tf.data.Dataset.from_tensors(tf.constant(0, tf.int64))
    return first_repetition.flat_map(all_steps)
