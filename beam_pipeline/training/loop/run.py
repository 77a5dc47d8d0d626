"""What every training run does first: check its paths, choose its splits, find its devices."""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import keras
import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.config.training import DeviceOptions, TrainOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, OutputError, UsageError
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.sides import left_and_right
from beam_pipeline.reading.stored import StoredSet, fixed_size, stored_size
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training import model_folder, splits, tpu_paths
from beam_pipeline.training.data import files
from beam_pipeline.training.data.reader import load, resumes_exactly
from beam_pipeline.training.devices.base import Devices
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.held_out import training_hashes
from beam_pipeline.training.loop import checkpoints
from beam_pipeline.training.loop.checkpoints import Checkpoint
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)
_Options = TypeVar("_Options", bound=TrainOptions)

_SIZE_WHERE_IT_VARIES = Size(224, 224)
# What `predict --input` needs, to prepare a photo as the converter would.
_PICTURE_OPTIONS = ("interpolation", "background", "color", "value_range", "bands")
# A run may carry on with other values of these: on other devices, or for longer.
_MAY_CHANGE = {*DeviceOptions.model_fields, "data", "model_dir", "overwrite", "epochs"}
_MAY_CHANGE |= {"steps_per_execution", "checkpoint_every", "patience", "tensorboard"}
# Settings that its checkpoints do not name.
_OF_THE_FIRST_VERSION = {"keep": "last", "pyramid_width": 256}


@dataclasses.dataclass(frozen=True)
class TrainingRun(Generic[_Options]):
    options: _Options
    kind: str
    stats: Stats
    devices: Devices
    size: Size
    train_splits: list[str]
    validation_split: str | None
    # Where it stands: at first, where it carries on from.
    checkpoint: Checkpoint
    is_exact: bool
    # The file that lists the training images, if the data set has their hashes.
    trained_on: bytes | None

    def card(self, **more: Any) -> ModelCard:
        converted = self.stats.options
        known = {
            "kind": self.kind,
            "classes": self.stats.classes,
            "width": self.size.width,
            "height": self.size.height,
            "fit": default_fit(self.stats),
            "multi_label": self.stats.multi_label,
            "label_offset": self.stats.label_offset,
            "object_ids": self.stats.object_ids,
            "backbone": self.checkpoint.settings.get("backbone"),
            "pictures": {name: converted[name] for name in _PICTURE_OPTIONS if converted.get(name)},
        }
        return ModelCard.model_validate(known | more)

    def training_data(self, **reading: Any) -> tf.data.Dataset:
        """This host's augmented batches, from the checkpoint on. `reading` is passed to `load`."""
        now, seed = self.checkpoint, self.options.seed
        reading = {"training": True, "augment": self.options.augment} | reading
        first = self._load(self.train_splits, reading | self._order(seed, 0))
        now.rescale(self.options.steps_per_epoch or first.steps_per_epoch)
        if not now.steps_done:
            return first
        return self._load(self.train_splits, reading | self._order(seed, now.steps_done))

    def _order(self, seed: int, step: int) -> dict[str, int]:
        # A streamed order cannot be resumed. Another seed keeps it from repeating its batches.
        return (
            {"seed": seed, "start_step": step} if self.is_exact else {"seed": seed + (step << 31)}
        )

    def validation_data(self, **reading: Any) -> tf.data.Dataset:
        """This host's padded batches: of the training images, if none are held out."""
        splits = [self.validation_split] if self.validation_split else self.train_splits
        return self._load(splits, {"training": False, "pad": True} | reading)

    def _load(self, splits: list[str], reading: dict[str, Any]) -> tf.data.Dataset:
        shared = self.devices.reading(self.options.batch_size)
        shared["image_size"] = self.size
        return load(self.options.data, splits, **shared | reading)


@contextlib.contextmanager
def start(options: _Options, kind: str) -> Iterator[TrainingRun[_Options]]:
    """Build the model inside the block, from `run.options`."""
    stats = files.read_stats(options.data)
    if stats.feature_map and kind != "classifier":
        raise DataError(
            f"{options.data} holds features, and a {kind} trains on images.\n"
            "Pass the data set that they were made from."
        )
    train_splits, validation_split = _splits(options, stats, labelled=kind == "classifier")
    if kind != "vae" and not stats.feature_map:
        options = _without_harmful_flip(options, stats.classes)
    size = _size(options, stats)
    used = [*train_splits, *filter(None, [validation_split])]
    stored = StoredSet(options.data, used, size, files.files_for(options.data))
    settings = options.model_dump(mode="json", exclude=_MAY_CHANGE) | {"image_size": str(size)}
    digest = hashlib.sha256(json.dumps([stats.classes, [s.crc32c for s in stored.shards]]).encode())
    checkpoint = _starting_point(options, {"kind": kind} | settings | {"data": digest.hexdigest()})
    trained_on = training_hashes(options.data, stats, train_splits)
    options = tpu_paths.with_reachable_weights(options)
    with connect(options) as devices:
        _check_shared_folder(options.model_dir, checkpoint, devices)
        keras.utils.set_random_seed(options.seed)
        yield TrainingRun(
            options=options,
            kind=kind,
            stats=stats,
            devices=devices,
            size=size,
            train_splits=train_splits,
            validation_split=validation_split,
            checkpoint=checkpoint,
            is_exact=resumes_exactly(stored),
            trained_on=trained_on,
        )


def _splits(options: TrainOptions, stats: Stats, labelled: bool) -> tuple[list[str], str | None]:
    training, held_out = splits.for_training(options.data, stats, options.fold)
    fix = "Convert with --splits train:0.8,validation:0.2."
    fix = "Pass --fold K." if splits.folds_of(stats) else fix
    if held_out and stats.splits[held_out].unlabelled == stats.splits[held_out].count and labelled:
        _log.warning("%s has no labels, so the final scores are for the training images.", held_out)
        held_out = None
    elif not held_out:
        _log.warning(
            "Nothing is held out, so the final scores are for the training images. %s", fix
        )
    if not held_out and (options.patience or options.keep == "best"):
        flag = "--patience" if options.patience else "--keep best"
        raise UsageError(f"{flag} needs labelled images that are held out.\n{fix}")
    return training, held_out


def _without_harmful_flip(options: _Options, classes: list[str]) -> _Options:
    """Turns the default flip off where a mirror would show one class under another's label."""
    pair = left_and_right(classes)
    if not pair or "flip" not in options.augment:
        return options
    if "augment" in options.model_fields_set:
        _log.warning("--augment flip makes %r look like %r, and keeps its label.", *pair)
        return options
    _log.info("The images are not flipped, because %r would look like %r.", *pair)
    return options.model_copy(update={"augment": ()})


def _size(options: TrainOptions, stats: Stats) -> Size:
    if size := options.image_size or fixed_size(stats, stored_size(stats, None)):
        return size
    _log.info("The images differ in size, so they are read at %s.", _SIZE_WHERE_IT_VARIES)
    return _SIZE_WHERE_IT_VARIES


def _starting_point(options: TrainOptions, settings: dict[str, Any]) -> Checkpoint:
    folder = options.model_dir
    if storage.stat(folder):
        raise OutputError(f"{folder} is a file.\nGive --model_dir a folder.")
    fresh = Checkpoint(
        settings, options.model_dump(mode="json"), begun_in=model_folder.FORMAT_VERSION
    )
    if options.overwrite:
        return _interrupted(options, fresh) or fresh
    fix = "Choose another --model_dir, or start afresh with --overwrite."
    if not (checkpoint := checkpoints.latest(folder)):
        for name in model_folder.RESULTS:
            if storage.stat(storage.join(folder, name)):
                raise OutputError(f"{folder} has a {name}, and no checkpoint to resume.\n{fix}")
        return fresh
    for name, before in (_OF_THE_FIRST_VERSION | checkpoint.settings).items():
        if before != (now := settings.get(name, before)):
            raise OutputError(f"{folder} holds {_other_run(name, before, now)}.\n{fix}")
    if checkpoint.epoch + bool(checkpoint.step) > options.epochs:
        raise OutputError(
            f"{folder} holds a run that is at {checkpoint.place}, past --epochs "
            f"{options.epochs}.\n{fix}"
        )
    return dataclasses.replace(checkpoint, options=fresh.options)


def _interrupted(options: TrainOptions, fresh: Checkpoint) -> Checkpoint | None:
    """A restarted job repeats its --overwrite, and must not lose its own unfinished work."""
    if storage.stat(storage.join(options.model_dir, model_folder.CARD)):
        return None
    with contextlib.suppress(DataError):
        found = checkpoints.latest(options.model_dir)
        if found and (found.settings, found.options) == (fresh.settings, fresh.options):
            return found
    return None


def _other_run(name: str, before: Any, now: Any) -> str:
    if name == "kind":
        return f"a {before}, not a {now}"
    if name == "data":
        return "a run on other images"
    return f"a run with --{name} {json.dumps(before)}, not {json.dumps(now)}"


def _check_shared_folder(folder: str, checkpoint: Checkpoint, devices: Devices) -> None:
    if len(set(devices.gather([checkpoint.place]))) > 1:
        raise OutputError(
            f"The hosts find different checkpoints in {folder}.\n"
            "Copy the first host's folder to a bucket, and pass that as --model_dir."
        )
