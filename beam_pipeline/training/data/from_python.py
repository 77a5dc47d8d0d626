"""Feeds the records of `reading.feed` to tf.data, which asks for each batch by its step number.

`Dataset.from_generator` is avoided. It would change the allocator's settings for the whole process,
which slows decoding, and it logs an error when Python exits.
"""

import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from beam_pipeline.reading.batches import ErrorKeepingIterator
from beam_pipeline.reading.examples import DRAWS
from beam_pipeline.reading.feed import Chunk, Feed

# tf.data does not say when it drops an iterator, so only the most recently used are kept. If one is
# forgotten too soon, its records are merely read again.
_ITERATORS_REMEMBERED = 3
# Training batches repeat without end, so their range of steps ends at one that is never reached.
_ENDLESS_STEPS = 2**62


class _StepFetcher:
    """A source of each step's records, which continues an open iterator where it can."""

    def __init__(self, feed: Feed) -> None:
        self._open_chunks = feed.open_chunks()
        self._batch_size = feed.batch_size
        # The open iterators, keyed by the repetition and the step that each would give next.
        self._iterators: dict[tuple[int, int], Iterator[Chunk]] = {}
        self._lock = threading.Lock()

    def fetch(self, repetition: Any, step: Any) -> tuple[np.ndarray, ...]:
        """Returns one step's records, the indices of their data sets, and their random numbers."""
        repetition = int(repetition)
        step = int(step)
        with self._lock:
            chunks = self._iterators.pop((repetition, step), None)
        if chunks is None:
            chunks = ErrorKeepingIterator(self._open_chunks(self._batch_size, repetition, step))
        try:
            records, set_indices, draws = next(chunks)
        finally:
            # The iterator is kept after an error too, so that it raises the error again. tf.data
            # goes on to the next step, and a new iterator would silently skip this batch.
            with self._lock:
                self._iterators[repetition, step + 1] = chunks
                if len(self._iterators) > _ITERATORS_REMEMBERED:
                    oldest = next(iter(self._iterators))
                    del self._iterators[oldest]
        return np.array(records, object), set_indices, draws


def rows(feed: Feed, is_repeatable: bool) -> tf.data.Dataset:
    """Returns a tf.data pipeline of (record, index of its data set, its random numbers).

    If `is_repeatable`, every iterator gives the same order. Otherwise each gets a new one.
    """
    fetcher = _StepFetcher(feed)
    repetitions = itertools.count()
    if feed.training:
        end_step = _ENDLESS_STEPS
    else:
        end_step = feed.start_step + math.ceil(len(feed.share) / feed.batch_size)

    def fetch(repetition: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns the records, data set indices and random draws of one step."""
        records, set_indices, draws = tf.numpy_function(
            fetcher.fetch, [repetition, step], (tf.string, tf.int32, tf.float32)
        )
        return (
            tf.ensure_shape(records, [None]),
            tf.ensure_shape(set_indices, [None]),
            tf.ensure_shape(draws, [None, DRAWS]),
        )

    def all_steps(repetition: tf.Tensor) -> tf.data.Dataset:
        if not is_repeatable:
            # A loop that makes a new iterator for each epoch must not get the first epoch again.
            repetition = tf.numpy_function(lambda: np.int64(next(repetitions)), [], tf.int64)
        steps = tf.data.Dataset.range(feed.start_step, end_step)
        return steps.map(lambda step: fetch(repetition, step))

    # `all_steps` runs once for each iterator, because this data set has one element.
    first_repetition = tf.data.Dataset.from_tensors(tf.constant(0, tf.int64))
    return first_repetition.flat_map(all_steps).prefetch(2).unbatch()
