"""Records through TensorFlow's operations alone, for workers that cannot call this process.

TensorFlow's bucket client reads tens of megabytes for any range, so it cannot follow
`reading.order`. Here a host goes through its own shards from end to end, with a shuffle buffer.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.dataset import layout, published
from beam_pipeline.reading.examples import DRAWS
from beam_pipeline.reading.feed import Feed
from beam_pipeline.reading.fields import FieldMaker
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.training.data import tensors

# Shards are already in a random order, so a modest buffer is enough to vary the batches.
_SHUFFLE_RECORDS, _SHUFFLE_BYTES = 10_000, 256 * 2**20
_SHARDS_AT_ONCE = 8
_READ_BUFFER = 4 * 2**20
# Between two checks of `stats.json`, which should cost little beside the records.
_FEWEST_BYTES, _MOST_BYTES, _BYTES_PER_BYTE = 2**20, 32 * 2**20, 100


def rows(feed: Feed) -> tf.data.Dataset:
    """Each is a record, the place of its set, and its random numbers."""
    [stored] = feed.source.sets
    pieces, read = _share(stored, feed.host, feed.hosts), functools.partial(_records, stored)
    columns = zip(
        zip(*pieces, strict=True) if pieces else [()] * 3, ("string", "int64", "int64"), strict=True
    )
    shards = tf.data.Dataset.from_tensor_slices(tuple(tf.constant(*each) for each in columns))
    if feed.training:
        most = min(_SHUFFLE_RECORDS, _SHUFFLE_BYTES // feed.source.record_bytes + 1)
        records = _shuffled(shards, read, min(most, sum(take for *_, take in pieces)), feed.seed)
    else:
        records = shards.flat_map(read)
    if feed.labelled_only:
        make = FieldMaker(tensors.Tensors(), stored.stats, feed.source.vocabulary, ["label"])
        records = records.filter(lambda each: make(tensors.parse(each, make.keys))["label"] >= 0)
    seed = tf.constant(feed.seed * feed.hosts + feed.host, tf.int64)

    def row(number: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return (
            record,
            tf.constant(0),
            tf.random.stateless_uniform([DRAWS], tf.stack([seed, number])),
        )

    return records.enumerate().map(row)


def _share(stored: StoredSet, host: int, hosts: int) -> list[tuple[str, int, int]]:
    """A host's run of the records: each shard's path, and how many to skip and to take."""
    start, end = stored.count * host // hosts, stored.count * (host + 1) // hosts
    pieces, first = [], 0
    for shard in stored.shards:
        low, high = max(start, first), min(end, first + shard.count)
        if low < high:
            pieces.append((stored.path(shard), low - first, high - low))
        first += shard.count
    return pieces


def _records(
    stored: StoredSet, path: tf.Tensor, skip: tf.Tensor, take: tf.Tensor
) -> tf.data.Dataset:
    records = tf.data.TFRecordDataset(path, buffer_size=_READ_BUFFER).skip(skip).take(take)
    between = min(_MOST_BYTES, max(_FEWEST_BYTES, _BYTES_PER_BYTE * len(stored.stats_file)))
    # A shard that is gone must not be opened: that error would not give the cause.
    first = tf.data.Dataset.from_tensors(tf.constant([], tf.string))
    runs = first.concatenate(records.batch(1 + between * stored.count // stored.bytes))
    checked = runs.map(functools.partial(_if_unchanged, stored)).unbatch()
    return checked.apply(tf.data.experimental.assert_cardinality(take))


def _if_unchanged(stored: StoredSet, records: tf.Tensor) -> tf.Tensor:
    """`StoredSet.check_unchanged`"""
    path = tf.data.Dataset.from_tensors(storage.join(stored.folder, layout.STATS))
    now = path.map(tf.io.read_file).ignore_errors()
    is_same = now.reduce(False, lambda _, content: tf.equal(content, stored.stats_file))
    message = published.replaced(stored.folder).message
    with tf.control_dependencies([tf.debugging.Assert(is_same, [message])]):
        return tf.identity(records)


def _shuffled(
    shards: tf.data.Dataset, read: Callable[..., tf.data.Dataset], buffer: int, seed: int
) -> tf.data.Dataset:
    def one_pass(draw: tf.Tensor) -> tf.data.Dataset:
        records = _shuffle(shards, count, draw).interleave(
            read, cycle_length=_SHARDS_AT_ONCE, num_parallel_calls=tf.data.AUTOTUNE
        )
        return _shuffle(records, buffer, draw)

    count = shards.cardinality()
    # With `repeat`, a new iterator's order would depend on how far the last one had read ahead.
    return tf.data.Dataset.random(seed, rerandomize_each_iteration=True).flat_map(one_pass)


def _shuffle(dataset: tf.data.Dataset, buffer: int, seed: tf.Tensor) -> tf.data.Dataset:
    """`Dataset.shuffle` takes no tensor for a seed."""
    specs = tf.nest.flatten(dataset.element_spec)
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer,
        seed=seed,
        seed2=1,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(shuffled, dataset.element_spec)
