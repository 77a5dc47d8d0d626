"""What every training run does first: check its paths, choose its splits, find its devices."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import keras
import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.config.training import DeviceOptions, TrainOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, OutputError, UsageError
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.stored import StoredSet, fixed_size, stored_size
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import TRAIN, VALIDATION, fold_name
from beam_pipeline.training import model_folder, tpu_paths
from beam_pipeline.training.data import files
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.devices.base import Devices
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.loop import checkpoints
from beam_pipeline.training.loop.checkpoints import Checkpoint
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)
_Options = TypeVar("_Options", bound=TrainOptions)

_SIZE_WHERE_IT_VARIES = Size(224, 224)
# A run may carry on with other values of these: on other devices, or for longer.
_MAY_CHANGE = {*DeviceOptions.model_fields, "data", "model_dir", "overwrite", "epochs"}
_MAY_CHANGE |= {"steps_per_execution"}


@dataclasses.dataclass(frozen=True)
class TrainingRun(Generic[_Options]):
    options: _Options
    kind: str
    stats: Stats
    devices: Devices
    size: Size
    train_splits: list[str]
    validation_split: str | None
    # Where it carries on from; at epoch 0 for a new run.
    checkpoint: Checkpoint

    def card(self, **more: Any) -> ModelCard:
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
        }
        return ModelCard.model_validate(known | more)

    def training_data(self, **reading: Any) -> tf.data.Dataset:
        """This host's augmented batches. `reading` is passed to `load`."""
        # A resumed run must not see its first epochs' batches again.
        seed = self.options.seed + (self.checkpoint.epoch << 31)
        settings = {"training": True, "augment": self.options.augment, "seed": seed}
        return self._load(self.train_splits, settings | reading)

    def validation_data(self, **reading: Any) -> tf.data.Dataset:
        """This host's padded batches: of the training images, if none are held out."""
        splits = [self.validation_split] if self.validation_split else self.train_splits
        return self._load(splits, {"training": False} | reading)

    def _load(self, splits: list[str], reading: dict[str, Any]) -> tf.data.Dataset:
        shared = self.devices.reading(self.options.batch_size)
        shared["image_size"] = self.size
        return load(self.options.data, splits, **shared | reading)


@contextlib.contextmanager
def start(options: _Options, kind: str) -> Iterator[TrainingRun[_Options]]:
    """Build the model inside the block, from `run.options`."""
    tpu_paths.check_reachable(options, options.data, options.model_dir)
    stats = files.read_stats(options.data)
    if stats.feature_map:
        raise DataError(
            f"{options.data} holds features, and a {kind} trains on images.\n"
            "Pass the data set that they were made from."
        )
    train_splits, validation_split = _splits(options, stats)
    size = _size(options, stats)
    used = [*train_splits, *filter(None, [validation_split])]
    shards = StoredSet(options.data, used, size, files.files_for(options.data)).shards
    settings = options.model_dump(mode="json", exclude=_MAY_CHANGE) | {"image_size": str(size)}
    digest = hashlib.sha256(json.dumps([stats.classes, [s.crc32c for s in shards]]).encode())
    checkpoint = _starting_point(options, {"kind": kind} | settings | {"data": digest.hexdigest()})
    options = tpu_paths.with_reachable_weights(options)
    with connect(options) as devices:
        _check_shared_folder(options.model_dir, checkpoint, devices)
        keras.utils.set_random_seed(options.seed)
        yield TrainingRun(
            options, kind, stats, devices, size, train_splits, validation_split, checkpoint
        )


def _splits(options: TrainOptions, stats: Stats) -> tuple[list[str], str | None]:
    folds = [name for name in stats.splits if re.fullmatch(r"fold\d+", name)]
    training = [name for name in stats.splits if name == TRAIN or name in folds]
    held_out = VALIDATION if VALIDATION in stats.splits else None
    if options.fold is not None:
        held_out = fold_name(options.fold)
        if held_out not in folds:
            fix = f"Its folds are {', '.join(folds)}." if folds else "Convert it with --folds K."
            raise UsageError(f"{options.data} has no {held_out}.\n{fix}")
        training.remove(held_out)
    if not training:
        raise DataError(
            f"{options.data} has no images to train on, only {', '.join(stats.splits)}.\n"
            "Convert a set that has a train split."
        )
    if not held_out:
        _log.warning(
            "Nothing is held out, so the final scores are for the training images. %s",
            "Pass --fold K." if folds else "Convert with --splits train:0.8,validation:0.2.",
        )
    return training, held_out


def _size(options: TrainOptions, stats: Stats) -> Size:
    if size := options.image_size or fixed_size(stats, stored_size(stats, None)):
        return size
    _log.info("The images differ in size, so they are read at %s.", _SIZE_WHERE_IT_VARIES)
    return _SIZE_WHERE_IT_VARIES


def _starting_point(options: TrainOptions, settings: dict[str, Any]) -> Checkpoint:
    folder = options.model_dir
    if storage.stat(folder):
        raise OutputError(f"{folder} is a file.\nGive --model_dir a folder.")
    fresh = Checkpoint(settings, options.model_dump(mode="json"))
    if options.overwrite:
        return _interrupted(options, fresh) or fresh
    fix = "Choose another --model_dir, or start afresh with --overwrite."
    if not (checkpoint := checkpoints.latest(folder)):
        for name in model_folder.RESULTS:
            if storage.stat(storage.join(folder, name)):
                raise OutputError(f"{folder} has a {name}, and no checkpoint to resume.\n{fix}")
        return fresh
    for name, before in checkpoint.settings.items():
        if before != (now := settings.get(name, before)):
            raise OutputError(f"{folder} holds {_other_run(name, before, now)}.\n{fix}")
    if checkpoint.epoch > options.epochs:
        raise OutputError(
            f"{folder} holds a run that is at epoch {checkpoint.epoch}, past --epochs "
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
    if len(set(devices.gather([checkpoint.epoch]))) > 1:
        raise OutputError(
            f"The hosts find different checkpoints in {folder}.\n"
            "Copy the first host's folder to a bucket, and pass that as --model_dir."
        )
