"""Ends a tf.data pipeline whose data set is replaced under it.

`stats.json` goes before any shard does. So if it is still there after some records were read, they
were of its version. The check is made of TensorFlow's operations, so a remote worker can run it.
"""

from typing import NamedTuple

import tensorflow as tf

from beam_pipeline.dataset import published

# Reading `stats.json` again should cost little beside the records.
_FEWEST_BYTES, _MOST_BYTES, _BYTES_PER_BYTE = 2**20, 32 * 2**20, 100


class VersionGuard(NamedTuple):
    folder: str
    # Of `stats.json`.
    path: str
    content: bytes
    record_bytes: int

    def guarded(self, records: tf.data.Dataset) -> tf.data.Dataset:
        between = min(_MOST_BYTES, max(_FEWEST_BYTES, _BYTES_PER_BYTE * len(self.content)))
        # A shard that is gone must not be opened: that error would not give the cause.
        first = tf.data.Dataset.from_tensors(tf.constant([], tf.string))
        runs = first.concatenate(records.batch(1 + between // self.record_bytes))
        return runs.map(self._checked).unbatch()

    def _checked(self, records: tf.Tensor) -> tf.Tensor:
        now = tf.data.Dataset.from_tensors(self.path).map(tf.io.read_file).ignore_errors()
        is_same = now.reduce(False, lambda _, content: tf.equal(content, self.content))
        message = published.replaced(self.folder).message
        with tf.control_dependencies([tf.debugging.Assert(is_same, [message])]):
            return tf.identity(records)
