"""Records from `reading.feed`, as a tf.data pipeline that asks for each step's by its number.

`Dataset.from_generator` would change the allocator's settings for the whole process, which slows
decoding, and logs an error when Python exits.
"""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from beam_pipeline.reading.batches import ErrorKeepingIterator
from beam_pipeline.reading.examples import DRAWS
from beam_pipeline.reading.feed import Chunk, Feed

# Nothing tells when an iterator is dropped. One that is forgotten too soon only reads again.
_ITERATORS_REMEMBERED = 3


class _Steps:
    def __init__(self, feed: Feed) -> None:
        self._chunks, self._size = feed.opened(), feed.batch_size
        # By the repetition and the step that each would give next.
        self._under_way: dict[tuple[int, int], Iterator[Chunk]] = {}
        self._lock = threading.Lock()

    def fetch(self, repetition: Any, step: Any) -> tuple[np.ndarray, ...]:
        repetition, step = int(repetition), int(step)
        with self._lock:
            chunks = self._under_way.pop((repetition, step), None)
        chunks = chunks or ErrorKeepingIterator(self._chunks(self._size, repetition, step))
        try:
            records, places, draws = next(chunks)
        finally:
            # After an error too: tf.data goes on to the next step, which would skip this batch.
            with self._lock:
                self._under_way[repetition, step + 1] = chunks
                if len(self._under_way) > _ITERATORS_REMEMBERED:
                    del self._under_way[next(iter(self._under_way))]
        return np.array(records, object), places, draws


def rows(feed: Feed, is_repeatable: bool) -> tf.data.Dataset:
    """Each is a record, the place of its set, and its random numbers."""
    steps, iterators = _Steps(feed), itertools.count()
    last = 2**62 if feed.training else feed.start_step - (-len(feed.share) // feed.batch_size)

    def fetch(repetition: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, ...]:
        found = tf.numpy_function(
            steps.fetch, [repetition, step], (tf.string, tf.int32, tf.float32)
        )
        return tuple(map(tf.ensure_shape, found, ([None], [None], [None, DRAWS])))

    def from_the_start(repetition: tf.Tensor) -> tf.data.Dataset:
        if not is_repeatable:
            # A loop that takes each epoch from a new iterator must not get the first one again.
            repetition = tf.numpy_function(lambda: np.int64(next(iterators)), [], tf.int64)
        return tf.data.Dataset.range(feed.start_step, last).map(
            lambda step: fetch(repetition, step)
        )

    first = tf.data.Dataset.from_tensors(tf.constant(0, tf.int64))
    return first.flat_map(from_the_start).prefetch(2).unbatch()
