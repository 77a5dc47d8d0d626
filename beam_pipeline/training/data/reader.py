"""`load`"""

import functools
import os
import typing
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from beam_pipeline.config.training import Augmentation
from beam_pipeline.config.values import parse_size, split_list
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION, split_named
from beam_pipeline.training.data import fields as record_fields
from beam_pipeline.training.data import files
from beam_pipeline.training.data.augment import augmented, keypoint_twins
from beam_pipeline.training.data.fields import FILLERS, Example, RecordParser
from beam_pipeline.training.data.guard import VersionGuard
from beam_pipeline.training.data.pictures import ImageDecoder

# Shards are already in a random order, so a modest buffer is enough to vary the batches.
_SHUFFLE_RECORDS, _SHUFFLE_BYTES = 10_000, 256 * 2**20
_SHARDS_AT_ONCE = 8
_READ_BUFFER = 4 * 2**20
_PLACED = {"boxes", "masks", "class_mask", "keypoints"}


def load(
    folder: str | os.PathLike[str],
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
) -> tf.data.Dataset:
    """What `beam_pipeline.training.load` calls, and describes."""
    folder = os.fspath(folder)
    splits = list(dict.fromkeys(split_named(n) or n for n in split_list(split)))
    augment = split_list(augment)
    _check_arguments(splits, batch_size, augment, channels, fit, host, hosts)
    if training is None:
        training = not {VALIDATION, TEST} & set(splits)
    version, stats = files.read_stats_file(folder), files.read_stats(folder)
    if as_supervised:
        fields = ["features" if stats.feature_map else "image", "label"]
    names = record_fields.choose(folder, stats, fields)
    size = _parse_size(image_size)
    stored = files.stored_size(stats, size)
    shards = files.shards_of(folder, stats, splits, stored)
    pieces = files.share(folder, shards, host, hosts)
    read = functools.partial(_records, files.version_guard(folder, version, shards))
    count = sum(shard.count for shard in shards)

    decoder = None
    if "image" in names or (_PLACED & set(names) and not stats.feature_map):
        decoder = _decoder(folder, stats, stored, size, channels, fit, "crop" in augment)
    prepare = _preparer(stats, names, decoder, augment, seed * hosts + host)
    if training:
        if count < hosts:
            raise DataError(f"{folder} has {count} images for {hosts} hosts.\nUse fewer hosts.")
        records = _shuffled(pieces, read, sum(shard.bytes for shard in shards) // count, seed)
        if as_supervised:
            records, count = _labelled(records, folder, stats, splits)
    else:
        records = _pieces(pieces).flat_map(read)
    steps = -(-count // (batch_size * hosts))
    examples = records.enumerate().map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
    if not training:
        examples = _filled(examples, steps * batch_size - sum(p.take for p in pieces), stats)
    batches = examples.batch(batch_size, drop_remainder=True)
    if as_supervised:
        batches = batches.map(lambda batch: _supervised(batch, names[0], training))
    length = tf.data.INFINITE_CARDINALITY if training else steps
    batches = batches.apply(tf.data.experimental.assert_cardinality(length))
    dataset = batches.prefetch(tf.data.AUTOTUNE).with_options(_options())
    dataset.steps_per_epoch, dataset.count = steps, count
    return dataset


def _check_arguments(
    splits: list[str],
    batch_size: int,
    augment: list[str],
    channels: int | None,
    fit: str | None,
    host: int,
    hosts: int,
) -> None:
    known = typing.get_args(Augmentation)
    rules = [
        (splits, "Name a split."),
        (batch_size >= 1, f"batch_size must be at least 1, not {batch_size}."),
        (set(augment) <= set(known), f"augment takes any of {', '.join(known)}; not {augment}."),
        (channels in (None, 1, 3, 4), f"channels must be 1, 3 or 4, not {channels}."),
        (fit in (None, "crop", "pad", "stretch"), f"fit must be crop, pad or stretch, not {fit}."),
        (0 <= host < hosts, f"host must be from 0 to hosts - 1, not {host} of {hosts}."),
    ]
    for holds, message in rules:
        if not holds:
            raise UsageError(message)


def _parse_size(value: Any) -> Size | None:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else value
    try:
        return None if value is None else parse_size(text)
    except ValueError:
        raise UsageError(
            f'image_size must be like 224, "320x240" or (width, height), not {value!r}.'
        ) from None


def default_fit(stats: Stats) -> str:
    """How to reach another shape: as the converter did, and never by cutting off an object."""
    if (converted := stats.options.get("fit")) in ("pad", "stretch"):
        return converted
    return "pad" if _PLACED & set(record_fields.available(stats)) else "crop"


def _decoder(
    folder: str,
    stats: Stats,
    stored: str,
    size: Size | None,
    channels: int | None,
    fit: str | None,
    random_crop: bool,
) -> ImageDecoder:
    fixed = files.fixed_size(stats, stored)
    if not (size := size or fixed):
        raise UsageError(
            f"The images in {folder} differ in size, and a batch has one shape.\n"
            "Pass image_size, as in load(..., image_size=224)."
        )
    fit = fit or default_fit(stats)
    return ImageDecoder(stats, fixed, size, channels or stats.channels, fit, random_crop)


def _preparer(
    stats: Stats, names: Sequence[str], decoder: ImageDecoder | None, augment: list[str], seed: int
) -> Callable[[tf.Tensor, tf.Tensor], Example]:
    if augment and not decoder:
        raise UsageError("Only images can be augmented, and none are being read.")
    # A label is dropped with its box when a crop loses that.
    needed = ["image", *(["boxes"] if "box_labels" in names else [])] if decoder else []
    parse = RecordParser(stats, list(dict.fromkeys([*names, *needed])))

    mirrors = "keypoints" in names and any(name.startswith("flip") for name in augment)
    twins = keypoint_twins(stats) if mirrors else list(range(len(stats.keypoint_names)))

    @tf.autograph.experimental.do_not_convert
    def prepare(number: tf.Tensor, record: tf.Tensor) -> Example:
        example = parse(record)
        if decoder:
            seeds = [tf.stack([tf.constant(seed, tf.int64), 2 * number + n]) for n in (0, 1)]
            example = decoder(example, seeds[0])
            if set(augment) - {"crop"}:
                example = augmented(example, augment, twins, seeds[1])
        return {name: example[name] for name in names}

    return prepare


def _pieces(pieces: list[files.Piece]) -> tf.data.Dataset:
    dtypes = (tf.string, tf.int64, tf.int64)
    columns = (tf.constant([p[n] for p in pieces], dtype) for n, dtype in enumerate(dtypes))
    return tf.data.Dataset.from_tensor_slices(tuple(columns))


def _records(
    guard: VersionGuard | None, path: tf.Tensor, skip: tf.Tensor, take: tf.Tensor
) -> tf.data.Dataset:
    records = tf.data.TFRecordDataset(path, buffer_size=_READ_BUFFER).skip(skip).take(take)
    records = guard.guarded(records) if guard else records
    return records.apply(tf.data.experimental.assert_cardinality(take))


def _shuffled(
    pieces: list[files.Piece], read: Callable[..., tf.data.Dataset], record_bytes: int, seed: int
) -> tf.data.Dataset:
    buffer = min(sum(p.take for p in pieces), _SHUFFLE_RECORDS, _SHUFFLE_BYTES // record_bytes + 1)
    shards = _pieces(pieces)

    def one_pass(draw: tf.Tensor) -> tf.data.Dataset:
        records = _shuffle(shards, len(pieces), draw).interleave(
            read, cycle_length=_SHARDS_AT_ONCE, num_parallel_calls=tf.data.AUTOTUNE
        )
        return _shuffle(records, buffer, draw)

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


def _labelled(
    records: tf.data.Dataset, folder: str, stats: Stats, splits: list[str]
) -> tuple[tf.data.Dataset, int]:
    """Where an image may have several labels, having none is an answer, so it stays."""
    total = sum(stats.splits[name].count for name in splits)
    unlabelled = sum(stats.splits[name].unlabelled for name in splits)
    if unlabelled == total:
        raise DataError(
            f"No image of {', '.join(splits)} in {folder} has a label.\nChoose another split."
        )
    if stats.multi_label or not unlabelled:
        return records, total
    parse = RecordParser(stats, ["label"])
    return records.filter(lambda record: parse(record)["label"] >= 0), total - unlabelled


def _filled(examples: tf.data.Dataset, missing: int, stats: Stats) -> tf.data.Dataset:
    fillers = FILLERS | ({"label": 0} if stats.multi_label else {})
    blank = {
        name: tf.constant(fillers[name], spec.dtype, spec.shape)
        if name in fillers
        else tf.zeros(spec.shape, spec.dtype)
        for name, spec in examples.element_spec.items()
    }
    filling = tf.data.Dataset.from_tensors(blank | {"valid": False}).repeat(missing)
    return examples.map(lambda example: example | {"valid": True}).concatenate(filling)


def _supervised(batch: Example, name: str, training: bool) -> tuple[tf.Tensor, ...]:
    labels = batch["label"]
    if training:
        return batch[name], labels
    counts = batch["valid"] & (labels >= 0) if labels.shape.rank == 1 else batch["valid"]
    # A label of -1 makes a loss NaN, which no weight cancels.
    return batch[name], tf.maximum(labels, 0), tf.cast(counts, tf.float32)


def _options() -> tf.data.Options:
    options = tf.data.Options()
    # The records are already divided among hosts.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return options
