"""Implements `load`, which decodes the records of `reading.feed` on TensorFlow's threads."""

import functools
import logging
import math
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
_MAX_BYTES_TO_SCAN = 2 * 10**9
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
    """Returns a tf.data pipeline of batches, which is endless for training.

    `beam_pipeline.training.load` documents the arguments.
    """
    source = RecordSource(folder, split, image_size, files.files_for)
    if training is None:
        training = not source.is_held_out
    if as_supervised:
        input_field = "features" if source.sets[0].stats.feature_map else "image"
        fields = [input_field, "label"]
    preparation = Preparation(source, source.choose_fields(fields), channels, fit, augment)
    preparation.check_one_shape()
    if pad is None:
        # Keras's metrics= would count the padding of (image, label) pairs. Only several hosts
        # need it, to take the same number of steps. A dict's padding is marked by `valid`.
        pad = hosts > 1 or not as_supervised
    is_padded = pad and not training
    feed = Feed(
        source=source,
        batch_size=batch_size,
        training=training,
        seed=seed,
        host=host,
        hosts=hosts,
        start_step=start_step or 0,
        balance=balance,
        labelled_only=as_supervised and not is_padded,
    )
    if _should_read_in_graph(feed, in_graph, start_step):
        rows = graph_reader.rows(feed)
    else:
        rows = from_python.rows(feed, is_repeatable=start_step is not None or not training)

    prepare = _prepare_by_set(preparation.for_each_set(tensors.parse, tensors.TensorDecoder))
    examples = rows.map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
    if transform:
        examples = examples.map(transform, num_parallel_calls=tf.data.AUTOTUNE)
    if is_padded:
        examples = _append_padding(examples, feed)
    batches = examples.batch(batch_size, drop_remainder=training or is_padded)
    if as_supervised:
        if is_padded:
            _warn_of_zero_weights(feed)
        batches = batches.map(functools.partial(_to_supervised, preparation.names[0]))

    row_count = len(feed.share)
    if is_padded:
        row_count += feed.padding
    batch_count = math.ceil(row_count / batch_size)
    cardinality = tf.data.INFINITE_CARDINALITY if training else batch_count
    batches = batches.apply(tf.data.experimental.assert_cardinality(cardinality))
    dataset = batches.prefetch(_BATCHES_AHEAD).with_options(_pipeline_options())
    dataset.steps_per_epoch = feed.steps if training or pad else batch_count
    dataset.count = feed.count
    dataset.classes = source.vocabulary.classes
    dataset.class_weights = source.class_weights()
    return dataset


def _should_read_in_graph(feed: Feed, in_graph: bool | None, start_step: int | None) -> bool:
    """Returns whether TensorFlow reads the shards itself, in place of Python feeding it records.

    It raises `UsageError` if reading in the graph is required and an option rules it out.
    """
    stored = feed.source.sets[0]
    obstacle = _option_that_needs_python(feed, start_step)
    if in_graph or (in_graph is None and _has_remote_workers()):
        if obstacle:
            raise UsageError(
                f"With {obstacle}, this process must feed the records, and a remote worker or "
                "in_graph=True cannot call it.\nRun the script on each TPU host, or do without."
            )
        return files.tensorflow_can_open(stored.folder)
    if in_graph is not None or obstacle:
        return False
    reason = _reason_to_read_in_graph(stored)
    if not reason:
        return False
    _log.warning(
        "%s is read in an order that start_step cannot resume, because %s. For an order that can "
        "be resumed, pass start_step=0.",
        stored.folder,
        reason,
    )
    return True


def _option_that_needs_python(feed: Feed, start_step: int | None) -> str | None:
    """Returns the name of an option that rules out reading in the graph, or None."""
    container = feed.source.sets[0].stats.container
    if container != "tfrecord":
        return f"--container {container}"
    if start_step is not None:
        return "start_step"
    if feed.balance:
        return "balance"
    if len(feed.source.sets) > 1:
        return "several data sets"
    if feed.labelled_only and not feed.training and feed.hosts > 1:
        return "pad=False on several hosts"
    return None


def resumes_exactly(stored: StoredSet) -> bool:
    """Returns whether `start_step` is both possible and cheap for a data set."""
    if _has_remote_workers():
        return False
    if stored.stats.container != "tfrecord":
        return True
    return _reason_to_read_in_graph(stored) is None


def _reason_to_read_in_graph(stored: StoredSet) -> str | None:
    """Returns why Python cannot feed a bucket's records cheaply, or None if it can."""
    if not storage.is_address(stored.folder) or not files.tensorflow_can_open(stored.folder):
        return None
    if not stored.is_indexed and stored.bytes > _MAX_BYTES_TO_SCAN:
        return "it has no manifest"
    if stored.files is not storage:
        return "only TensorFlow has credentials for it"
    return None


def _has_remote_workers() -> bool:
    devices = tf.config.list_logical_devices("CPU")
    workers = {device.name.partition("/device:")[0] for device in devices}
    return len(workers) > 1


def _prepare_by_set(preparers: list[Prepare]) -> Callable[..., Example]:
    """Returns a function that prepares a record with the preparer of the record's data set."""

    @tf.autograph.experimental.do_not_convert
    def prepare(record: tf.Tensor, set_index: tf.Tensor, draws: tf.Tensor) -> Example:
        branches = [functools.partial(preparer, record, draws) for preparer in preparers]
        if len(branches) == 1:
            return branches[0]()
        return tf.switch_case(set_index, branches)

    return prepare


def _append_padding(examples: tf.data.Dataset, feed: Feed) -> tf.data.Dataset:
    """Returns the examples marked as `valid`, followed by blank ones that are not."""
    fillers = feed.source.vocabulary.fillers
    blank = {}
    for name, spec in examples.element_spec.items():
        if name in fillers:
            blank[name] = tf.constant(fillers[name], spec.dtype, spec.shape)
        else:
            blank[name] = tf.zeros(spec.shape, spec.dtype)
    padding = tf.data.Dataset.from_tensors(blank | {"valid": False}).repeat(feed.padding)
    return examples.map(lambda example: example | {"valid": True}).concatenate(padding)


def _warn_of_zero_weights(feed: Feed) -> None:
    """Logs a warning if an evaluation has rows that are padding or have no label."""
    source = feed.source
    unlabelled = 0 if source.vocabulary.multi_label else source.unlabelled()
    padding = feed.steps * feed.batch_size * feed.hosts - source.count
    if padding + unlabelled:
        _log.warning(
            "%d rows of this evaluation are padding or have no label. They have the weight 0, "
            "which Keras's metrics= ignore, so its scores would be wrong. Pass pad=False, or "
            "compile with weighted_metrics=.",
            padding + unlabelled,
        )


def _to_supervised(input_field: str, batch: Example) -> tuple[tf.Tensor, ...]:
    """Returns a batch as (inputs, labels), with a weight for each row if it is padded."""
    labels = batch["label"]
    if "valid" not in batch:
        return batch[input_field], labels
    is_scored = batch["valid"]
    if labels.shape.rank == 1:
        is_scored = is_scored & (labels >= 0)
    # A label of -1 makes a loss NaN, which no weight cancels.
    return (
        batch[input_field],
        tf.maximum(labels, tf.zeros_like(labels)),
        tf.cast(is_scored, tf.float32),
    )


def _pipeline_options() -> tf.data.Options:
    """Returns tf.data options that turn off automatic sharding and tuning."""
    options = tf.data.Options()
    # The records are already divided among hosts.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # The tuner's thread can be asleep when its iterator ends, which then blocks for up to a minute.
    options.autotune.enabled = False
    # Without the tuner, AUTOTUNE means the lesser of this value and the reading host's number of
    # cores. The default value is only 16.
    options.autotune.initial_parallelism = 1024
    return options
