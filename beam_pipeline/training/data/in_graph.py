"""Reads records with TensorFlow's operations alone, for workers that cannot call this process.

TensorFlow's bucket client reads tens of megabytes for any range, so it cannot follow
`reading.order`. Instead, each host reads its own shards from start to end, through a shuffle
buffer.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.dataset import layout, published
from beam_pipeline.reading.arrays import Example
from beam_pipeline.reading.examples import Preparation
from beam_pipeline.reading.feed import Feed
from beam_pipeline.reading.fields import FieldMaker
from beam_pipeline.reading.recipe import DRAWS
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.training.data import tensors

# Shards are already in a random order, so a modest buffer is enough to vary the batches.
_MAX_SHUFFLE_RECORDS = 10_000
_MAX_SHUFFLE_BYTES = 256 * 2**20
_SHARDS_AT_ONCE = 8
_READ_BUFFER_BYTES = 4 * 2**20
# The reader keeps checking that `stats.json` has not changed. So that this costs little, it reads a
# multiple of that file's size in records between two checks, within these limits.
_RECORD_BYTES_PER_STATS_BYTE = 100
_MIN_BYTES_BETWEEN_CHECKS = 2**20
_MAX_BYTES_BETWEEN_CHECKS = 32 * 2**20


class _ShardSlice(NamedTuple):
    """Consecutive records of one shard: `take` records, after the first `skip`."""

    path: str
    skip: int
    take: int


def examples(feed: Feed, preparation: Preparation) -> tf.data.Dataset:
    """Returns a tf.data pipeline of this host's decoded and augmented examples."""
    [stored] = feed.source.sets
    slices = _host_slices(stored, feed.host, feed.hosts)
    paths = tf.constant([shard.path for shard in slices], tf.string)
    skips = tf.constant([shard.skip for shard in slices], tf.int64)
    takes = tf.constant([shard.take for shard in slices], tf.int64)
    shards = tf.data.Dataset.from_tensor_slices((paths, skips, takes))
    read = functools.partial(_read_slice, stored)
    if feed.training:
        buffer_size = min(
            _MAX_SHUFFLE_RECORDS,
            _MAX_SHUFFLE_BYTES // feed.source.record_bytes + 1,
            sum(shard.take for shard in slices),
        )
        records = _shuffle_and_repeat(shards, read, buffer_size, feed.seed)
    else:
        records = shards.flat_map(read)
    if feed.labelled_only:
        name = "target" if feed.source.has_target else "label"
        make_fields = FieldMaker(tensors.Tensors(), stored.stats, feed.source.vocabulary, [name])

        def has_label(record: tf.Tensor) -> tf.Tensor:
            value = make_fields(tensors.parse(record, make_fields))[name]
            return value >= 0 if name == "label" else ~tf.math.is_nan(value)

        records = records.filter(has_label)
    seed = tf.constant(feed.seed * feed.hosts + feed.host, tf.int64)
    [recipe] = preparation.recipes
    prepare = tensors.TensorDecoder(recipe, preparation.names)

    @tf.autograph.experimental.do_not_convert
    def to_example(position: tf.Tensor, record: tf.Tensor) -> Example:
        draws = tf.random.stateless_uniform([DRAWS], tf.stack([seed, position]))
        return prepare(record, draws)

    return records.enumerate().map(to_example, num_parallel_calls=tf.data.AUTOTUNE)


def _host_slices(stored: StoredSet, host: int, hosts: int) -> list[_ShardSlice]:
    """Returns the slices of shards that make up one host's consecutive part of the records."""
    host_start = stored.count * host // hosts
    host_end = stored.count * (host + 1) // hosts
    slices = []
    shard_start = 0
    for shard in stored.shards:
        start = max(host_start, shard_start)
        end = min(host_end, shard_start + shard.count)
        if start < end:
            slices.append(
                _ShardSlice(stored.path(shard), skip=start - shard_start, take=end - start)
            )
        shard_start += shard.count
    return slices


def _read_slice(
    stored: StoredSet, path: tf.Tensor, skip: tf.Tensor, take: tf.Tensor
) -> tf.data.Dataset:
    """Returns the records of a `_ShardSlice`, with checks that the data set was not replaced."""
    records = tf.data.TFRecordDataset(path, buffer_size=_READ_BUFFER_BYTES).skip(skip).take(take)
    bytes_per_check = _RECORD_BYTES_PER_STATS_BYTE * len(stored.stats_file)
    bytes_per_check = max(_MIN_BYTES_BETWEEN_CHECKS, bytes_per_check)
    bytes_per_check = min(_MAX_BYTES_BETWEEN_CHECKS, bytes_per_check)
    records_per_check = 1 + bytes_per_check * stored.count // stored.bytes
    # An empty chunk comes first, so that one check runs before the shard is opened. If the data set
    # was replaced and the shard is gone, the error from opening it would not give that cause.
    empty_chunk = tf.data.Dataset.from_tensors(tf.constant([], tf.string))
    chunks = empty_chunk.concatenate(records.batch(records_per_check))
    checked = chunks.map(functools.partial(_assert_unchanged, stored)).unbatch()
    return checked.apply(tf.data.experimental.assert_cardinality(take))


def _assert_unchanged(stored: StoredSet, records: tf.Tensor) -> tf.Tensor:
    """Returns the records unchanged, but fails if `stats.json` differs from when it was first read.

    This is `StoredSet.check_unchanged` in TensorFlow's operations.
    """
    path = tf.data.Dataset.from_tensors(storage.join(stored.folder, layout.STATS))
    current_stats = path.map(tf.io.read_file).ignore_errors()
    is_same = current_stats.reduce(False, lambda _, content: tf.equal(content, stored.stats_file))
    message = published.replaced_error(stored.folder).message
    with tf.control_dependencies([tf.debugging.Assert(is_same, [message])]):
        return tf.identity(records)


def _shuffle_and_repeat(
    shards: tf.data.Dataset, read: Callable[..., tf.data.Dataset], buffer_size: int, seed: int
) -> tf.data.Dataset:
    """Returns an endless stream of records, with shards and records shuffled anew in each epoch."""
    shard_count = shards.cardinality()

    def one_epoch(epoch_seed: tf.Tensor) -> tf.data.Dataset:
        records = _shuffle(shards, shard_count, epoch_seed).interleave(
            read, cycle_length=_SHARDS_AT_ONCE, num_parallel_calls=tf.data.AUTOTUNE
        )
        return _shuffle(records, buffer_size, epoch_seed)

    # With `repeat`, a new iterator's order would depend on how far the last one had read ahead.
    return tf.data.Dataset.random(seed, rerandomize_each_iteration=True).flat_map(one_epoch)


def _shuffle(dataset: tf.data.Dataset, buffer_size: int, seed: tf.Tensor) -> tf.data.Dataset:
    """Returns the dataset shuffled as by `Dataset.shuffle`, which takes no tensor as its seed."""
    specs = tf.nest.flatten(dataset.element_spec)
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer_size,
        seed=seed,
        seed2=1,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(shuffled, dataset.element_spec)
