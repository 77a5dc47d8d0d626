"""`load`: the records of `reading.feed`, decoded on TensorFlow's threads."""

import functools
import logging
from collections.abc import Callable, Sequence

import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.errors import UsageError
from beam_pipeline.reading.arrays import Example
from beam_pipeline.reading.examples import Preparation, Prepare
from beam_pipeline.reading.feed import Feed
from beam_pipeline.reading.source import Folders, RecordSource
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.training.data import files, from_python, tensors
from beam_pipeline.training.data import in_graph as graph_reader

_log = logging.getLogger(__name__)

# Without a manifest, finding the records means downloading them.
_MOST_BYTES_TO_SCAN = 2 * 10**9
_BATCHES_AHEAD = 4


def load(
    folder: Folders,
    split: str | Sequence[str] = TRAIN,
    batch_size: int = 32,
    image_size: int | str | tuple[int, int] | None = None,
    *,
    training: bool | None = None,
    fields: Sequence[str] | None = None,
    as_supervised: bool = False,
    augment: str | Sequence[str] = (),
    channels: int | None = None,
    fit: str | None = None,
    seed: int = 0,
    host: int = 0,
    hosts: int = 1,
    start_step: int | None = None,
    balance: bool = False,
    pad: bool | None = None,
    transform: Callable[[Example], Example] | None = None,
    in_graph: bool | None = None,
) -> tf.data.Dataset:
    """What `beam_pipeline.training.load` calls, and describes."""
    source = RecordSource(folder, split, image_size, files.files_for)
    training = not source.is_held_out if training is None else training
    if as_supervised:
        fields = ["features" if source.sets[0].stats.feature_map else "image", "label"]
    preparation = Preparation(source, source.choose_fields(fields), channels, fit, augment)
    preparation.check_one_shape()
    if pad is None:
        # Keras's metrics= would count the padding of (image, label) pairs. Only several hosts
        # need it, to take the same number of steps. A dict's padding is marked by `valid`.
        pad = hosts > 1 or not as_supervised
    is_padded = pad and not training
    counting = seed, host, hosts, start_step or 0, balance, as_supervised and not is_padded
    feed = Feed(source, batch_size, training, *counting)
    if _stays_in_graph(feed, in_graph, start_step):
        rows = graph_reader.rows(feed)
    else:
        rows = from_python.rows(feed, is_repeatable=start_step is not None or not training)

    prepare = _for_any_set(preparation.for_each_set(tensors.parse, tensors.TensorDecoder))
    examples = rows.map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
    if transform:
        examples = examples.map(transform, num_parallel_calls=tf.data.AUTOTUNE)
    if is_padded:
        examples = _filled(examples, feed)
    batches = examples.batch(batch_size, drop_remainder=training or is_padded)
    if as_supervised:
        _warn_of_rows_that_count(feed, is_padded)
        batches = batches.map(functools.partial(_supervised, preparation.names[0]))
    length = -(-(len(feed.share) + feed.padding * is_padded) // batch_size)
    cardinality = tf.data.INFINITE_CARDINALITY if training else length
    batches = batches.apply(tf.data.experimental.assert_cardinality(cardinality))
    dataset = batches.prefetch(_BATCHES_AHEAD).with_options(_options())
    dataset.steps_per_epoch, dataset.count = feed.steps if training or pad else length, feed.count
    dataset.classes, dataset.class_weights = source.vocabulary.classes, source.class_weights()
    return dataset


def _stays_in_graph(feed: Feed, asked: bool | None, start_step: int | None) -> bool:
    stored, *others = feed.source.sets
    needs = {
        "start_step": start_step is not None,
        "balance": feed.balance,
        "several data sets": others,
        "pad=False on several hosts": feed.labelled_only and not feed.training and feed.hosts > 1,
    }
    needed = next((name for name, is_given in needs.items() if is_given), None)
    is_tfrecord = stored.stats.container == "tfrecord"
    needed = needed if is_tfrecord else f"--container {stored.stats.container}"
    if asked or (asked is None and _has_remote_workers()):
        if needed:
            raise UsageError(
                f"With {needed}, this process must feed the records, and a remote worker or "
                "in_graph=True cannot call it.\nRun the script on each TPU host, or do without."
            )
        return files.tensorflow_opens(stored.folder)
    if asked is None and not needed and (why := _why_to_stream(stored)):
        _log.warning(
            "%s is read in an order that start_step cannot resume, because %s. For one that it "
            "can, pass start_step=0.",
            stored.folder,
            why,
        )
        return True
    return False


def resumes_exactly(stored: StoredSet) -> bool:
    """Whether `start_step` is both possible and cheap."""
    is_tfrecord = stored.stats.container == "tfrecord"
    return not _has_remote_workers() and not (is_tfrecord and _why_to_stream(stored))


def _why_to_stream(stored: StoredSet) -> str | None:
    if not storage.is_address(stored.folder) or not files.tensorflow_opens(stored.folder):
        return None
    if not stored.is_indexed and stored.bytes > _MOST_BYTES_TO_SCAN:
        return "it has no manifest"
    return None if stored.files is storage else "only TensorFlow has credentials for it"


def _has_remote_workers() -> bool:
    devices = tf.config.list_logical_devices("CPU")
    return len({device.name.partition("/device:")[0] for device in devices}) > 1


def _for_any_set(preparers: list[Prepare]) -> Callable[..., Example]:
    @tf.autograph.experimental.do_not_convert
    def prepare(record: tf.Tensor, place: tf.Tensor, draws: tf.Tensor) -> Example:
        branches = [functools.partial(each, record, draws) for each in preparers]
        return tf.switch_case(place, branches) if branches[1:] else branches[0]()

    return prepare


def _filled(examples: tf.data.Dataset, feed: Feed) -> tf.data.Dataset:
    fillers = feed.source.vocabulary.fillers
    blank = {
        name: tf.constant(fillers[name], spec.dtype, spec.shape)
        if name in fillers
        else tf.zeros(spec.shape, spec.dtype)
        for name, spec in examples.element_spec.items()
    }
    filling = tf.data.Dataset.from_tensors(blank | {"valid": False}).repeat(feed.padding)
    return examples.map(lambda example: example | {"valid": True}).concatenate(filling)


def _warn_of_rows_that_count(feed: Feed, is_padded: bool) -> None:
    source = feed.source
    unlabelled = 0 if source.vocabulary.multi_label else source.unlabelled()
    if is_padded and (
        rows := feed.steps * feed.batch_size * feed.hosts - source.count + unlabelled
    ):
        _log.warning(
            "%d rows of this evaluation are padding or have no label. They have the weight 0, "
            "which Keras's metrics= ignore, so its scores would be wrong. Pass pad=False, or "
            "compile with weighted_metrics=.",
            rows,
        )


def _supervised(name: str, batch: Example) -> tuple[tf.Tensor, ...]:
    labels = batch["label"]
    if "valid" not in batch:
        return batch[name], labels
    counts = batch["valid"] & (labels >= 0) if labels.shape.rank == 1 else batch["valid"]
    # A label of -1 makes a loss NaN, which no weight cancels.
    return batch[name], tf.maximum(labels, tf.zeros_like(labels)), tf.cast(counts, tf.float32)


def _options() -> tf.data.Options:
    options = tf.data.Options()
    # The records are already divided among hosts.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # The tuner's thread can sleep through its iterator's end, which then blocks for up to a minute.
    options.autotune.enabled = False
    # AUTOTUNE then means the lesser of this, 16 by default, and the cores of the host that reads.
    options.autotune.initial_parallelism = 1024
    return options
