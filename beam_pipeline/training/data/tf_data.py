"""Implements `load`, which gives a reader's batches as a `tf.data.Dataset`."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from beam_pipeline.reading.arrays import Example
from beam_pipeline.reading.examples import Preparation
from beam_pipeline.reading.feed import Feed
from beam_pipeline.reading.rows import takes_generator
from beam_pipeline.reading.source import Folders, RecordSource
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.training.data import files, from_python, graph_choice
from beam_pipeline.training.data import in_graph as graph_reader
from beam_pipeline.training.data.reader import Reader

_log = logging.getLogger(__name__)

_BATCHES_AHEAD = 4


def load(
    folder: Folders,
    split: str | Sequence[str] = TRAIN,
    batch_size: int = 32,
    image_size: int | str | tuple[int, int] | None = None,
    *,
    where: str | None = None,
    training: bool | None = None,
    fields: Sequence[str] | None = None,
    as_supervised: bool = False,
    augment: Any = (),
    channels: int | None = None,
    fit: str | None = None,
    crop_fraction: float = 1.0,
    box_format: str | None = None,
    seed: int = 0,
    host: int = 0,
    hosts: int = 1,
    start_step: int | None = None,
    balance: bool = False,
    pad: bool | None = None,
    transform: Callable[..., Example] | None = None,
    workers: int | None = None,
    in_graph: bool | None = None,
) -> tf.data.Dataset:
    """Returns a tf.data pipeline of batches, which is endless for training.

    `beam_pipeline.training.load` documents the arguments.
    """
    source = RecordSource(folder, split, image_size, files.files_for, where)
    if training is None:
        training = not source.is_held_out
    if as_supervised:
        input_field = "features" if source.sets[0].stats.feature_map else "image"
        fields = [input_field, "target" if source.has_target else "label"]
    names = source.choose_fields(fields)
    preparation = Preparation(
        source, names, channels, fit, augment, crop_fraction, box_format=box_format
    )
    preparation.check_one_shape()
    if pad is None:
        # Keras's metrics= would count the padding of (image, label) pairs. Only several hosts
        # need it, to take the same number of steps. A dict's padding is marked by `valid`.
        pad = hosts > 1 or not as_supervised
    is_padded = pad and not training
    feed = Feed(
        source=preparation.source,
        batch_size=batch_size,
        training=training,
        seed=seed,
        host=host,
        hosts=hosts,
        start_step=start_step or 0,
        balance=balance,
        labelled_only=as_supervised and not is_padded,
    )
    reader = Reader(feed, preparation, pad, workers)
    if transform and takes_generator(transform):
        reader = dataclasses.replace(reader, transform=transform)
        transform = None
    has_start_step = start_step is not None
    advice = "For an order that can be resumed, pass start_step=0."
    if graph_choice.should_read_in_graph(reader, in_graph, has_start_step, advice):
        reader = dataclasses.replace(reader, in_graph=True)
    batches = _batches(reader, transform, is_repeatable=has_start_step or not training)
    if as_supervised:
        if is_padded:
            _warn_of_zero_weights(feed)
        input_field, label_field = preparation.names
        batches = batches.map(functools.partial(_to_supervised, input_field, label_field))

    dataset = _finished(batches)
    dataset.steps_per_epoch = feed.steps if training or pad else _batch_count(reader)
    dataset.count = feed.count
    dataset.classes = source.vocabulary.classes
    dataset.class_weights = source.class_weights()
    return dataset


def to_dataset(reader: Reader) -> tf.data.Dataset:
    """Returns a reader's batches as dicts of tensors."""
    return _finished(_batches(reader, transform=None, is_repeatable=True))


def _batches(
    reader: Reader, transform: Callable[[Example], Example] | None, is_repeatable: bool
) -> tf.data.Dataset:
    """Returns the reader's batches, after a TensorFlow `transform` of each example if one is given.

    If `is_repeatable`, every iterator over the batches from Python gives the same order.
    """
    batch_count = _batch_count(reader)
    if reader.in_graph:
        examples = graph_reader.examples(reader.feed, reader.preparation)
        batches = _batch_examples(examples, reader, transform)
    elif transform:
        # The padding comes after the transform, and has the shapes that the transform gives.
        unpadded = dataclasses.replace(reader, pad=False)
        examples = from_python.batches(unpadded, _batch_count(unpadded), is_repeatable).unbatch()
        batches = _batch_examples(examples, reader, transform)
    else:
        batches = from_python.batches(reader, batch_count, is_repeatable)
    cardinality = tf.data.INFINITE_CARDINALITY if batch_count is None else batch_count
    return batches.apply(tf.data.experimental.assert_cardinality(cardinality))


def _batch_count(reader: Reader) -> int | None:
    """Returns the number of this host's batches, or None for training, which has no end."""
    feed = reader.feed
    if feed.training:
        return None
    row_count = len(feed.share)
    if reader.is_padded:
        row_count += feed.padding
    return math.ceil(row_count / feed.batch_size)


def _batch_examples(
    examples: tf.data.Dataset, reader: Reader, transform: Callable[[Example], Example] | None
) -> tf.data.Dataset:
    """Returns the examples transformed, padded and batched."""
    feed = reader.feed
    if transform:
        examples = examples.map(transform, num_parallel_calls=tf.data.AUTOTUNE)
    if reader.is_padded:
        examples = _append_padding(examples, feed)
    return examples.batch(feed.batch_size, drop_remainder=feed.training or reader.is_padded)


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


def _to_supervised(input_field: str, label_field: str, batch: Example) -> tuple[tf.Tensor, ...]:
    """Returns a batch as (inputs, labels), with a weight for each row if it is padded."""
    labels = batch[label_field]
    if "valid" not in batch:
        return batch[input_field], labels
    is_scored = batch["valid"]
    if label_field == "target":
        is_scored = is_scored & ~tf.math.is_nan(labels)
        return batch[input_field], tf.where(is_scored, labels, 0), tf.cast(is_scored, tf.float32)
    if labels.shape.rank == 1:
        is_scored = is_scored & (labels >= 0)
    # A label of -1 makes a loss NaN, which no weight cancels.
    return (
        batch[input_field],
        tf.maximum(labels, tf.zeros_like(labels)),
        tf.cast(is_scored, tf.float32),
    )


def _finished(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the batches prefetched, and without tf.data's automatic sharding and tuning."""
    options = tf.data.Options()
    # The records are already divided among hosts.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # The tuner's thread can be asleep when its iterator ends, which then blocks for up to a minute.
    options.autotune.enabled = False
    # Without the tuner, AUTOTUNE means the lesser of this value and the reading host's number of
    # cores. The default value is only 16.
    options.autotune.initial_parallelism = 1024
    return batches.prefetch(_BATCHES_AHEAD).with_options(options)
