"""Starts a training run: checks its paths, chooses its splits and connects to its devices."""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import keras
import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.augmentations import parse_augment
from beam_pipeline.config.training import DeviceOptions, TrainOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.dataset.version import with_attached
from beam_pipeline.errors import DataError, OutputError, UsageError
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.sides import left_and_right
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.reading.stored import fixed_size, stored_size
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import VALIDATION
from beam_pipeline.training import model_folder, splits, tpu_paths
from beam_pipeline.training.data import files, graph_choice
from beam_pipeline.training.data.reader import Reader, open_reader
from beam_pipeline.training.devices.base import Devices
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.held_out import data_version, training_hashes
from beam_pipeline.training.loop import checkpoints
from beam_pipeline.training.loop.checkpoints import Checkpoint
from beam_pipeline.training.model_folder import ModelCard, TrainingData

_log = logging.getLogger(__name__)
_Options = TypeVar("_Options", bound=TrainOptions)

# The size at which images are read if they differ in size and no --image_size is given.
_DEFAULT_SIZE = Size(224, 224)
# The converter's options that `predict --input` needs, to prepare an image in the same way.
_IMAGE_OPTIONS = ("interpolation", "background", "color", "value_range", "bands")
# The options that may change when a run resumes, for example on other devices or for more epochs.
_MAY_CHANGE = {
    *DeviceOptions.model_fields,
    "data",
    "model_dir",
    "overwrite",
    "epochs",
    "steps_per_execution",
    "checkpoint_every",
    "patience",
    "tensorboard",
}
# Checkpoints of the first format version do not name these settings, and imply these values.
_FIRST_VERSION_SETTINGS = {"keep": "last", "pyramid_width": 256}
# A checkpoint that lacks these options was written before they existed, and implies these values.
_ADDED_OPTIONS: dict[str, Any] = {
    "label_smoothing": 0.0,
    "crop_fraction": 1.0,
    "workers": None,
    "split": [],
    "where": None,
}


class Validation(NamedTuple):
    """The images that a run holds out: a split, the condition on it, and their records."""

    split: str
    where: str | None
    view: RecordSource


@dataclasses.dataclass(frozen=True)
class TrainingRun(Generic[_Options]):
    """The options, data, devices and state of one training run."""

    options: _Options
    kind: str
    stats: Stats
    devices: Devices
    size: Size
    # The splits to train on, with any slices.
    train_splits: list[str]
    # The records of those that meet `--where`.
    view: RecordSource
    validation: Validation | None
    # What the card says about the training data.
    data: TrainingData
    # The run's state. It starts as the state to resume from, and the loop advances it in place.
    checkpoint: Checkpoint
    # The content of the file that lists the training images, if the data set has their hashes.
    trained_on: bytes | None

    def card(self, **overrides: Any) -> ModelCard:
        """Returns the card for this run's model, with any fields that the caller overrides."""
        converted = self.stats.options
        image_options = {name: converted[name] for name in _IMAGE_OPTIONS if converted.get(name)}
        fields = {
            "kind": self.kind,
            "classes": self.stats.classes,
            "data": self.data,
            "width": self.size.width,
            "height": self.size.height,
            "fit": default_fit(self.stats),
            "multi_label": self.stats.multi_label,
            "label_offset": self.stats.label_offset,
            "object_ids": self.stats.object_ids,
            "backbone": self.checkpoint.settings.get("backbone"),
            "pictures": image_options,
        }
        return ModelCard.model_validate(fields | overrides)

    def training_data(self, **arguments: Any) -> Reader:
        """Returns this host's augmented training batches, from the checkpoint's step on.

        It also sets the checkpoint's length of an epoch for these devices. `arguments` are passed
        to `open_reader`.
        """
        options = self.options
        defaults = {"training": True, "augment": options.augment, "seed": options.seed}
        reader = self._open(self.train_splits, options.where, defaults | arguments)
        self.checkpoint.rescale(options.steps_per_epoch or reader.feed.steps)
        steps_done = self.checkpoint.steps_done
        if not graph_choice.should_read_in_graph(reader):
            return reader.with_feed(start_step=steps_done)
        # An order that is read in the graph cannot be resumed. A seed that depends on the step at
        # least keeps the run from repeating its first batches.
        reseeded = reader.with_feed(seed=options.seed + (steps_done << 31))
        return dataclasses.replace(reseeded, in_graph=True)

    def validation_data(self, **arguments: Any) -> Reader:
        """Returns this host's padded batches of the held-out split.

        If no split is held out, they are of the training images. `arguments` are passed to
        `open_reader`.
        """
        if self.validation:
            return self._open([self.validation.split], self.validation.where, arguments)
        return self._open(self.train_splits, self.options.where, arguments)

    def _open(self, splits: list[str], where: str | None, arguments: dict[str, Any]) -> Reader:
        """Returns a reader of a view. `arguments` override the run's defaults."""
        defaults = self.devices.reader_arguments(self.options.batch_size)
        defaults |= {"image_size": self.size, "workers": self.options.workers, "where": where}
        return open_reader(self.options.data, splits, **(defaults | arguments))


@contextlib.contextmanager
def start(options: _Options, kind: str) -> Iterator[TrainingRun[_Options]]:
    """Yields a `TrainingRun` that starts from the folder's checkpoint, if it has one.

    Build the model inside the block, where the devices' scope is in effect. Build it from
    `run.options`, which may differ from `options` in the augmentation and in the paths of weights.
    """
    stats = files.read_stats(options.data)
    if stats.feature_map and kind != "classifier":
        raise DataError(
            f"{options.data} holds features, and a {kind} trains on images.\n"
            "Pass the data set that they were made from."
        )
    train_splits, held_out = splits.for_training(options.data, stats, options.fold, options.split)
    size = _choose_size(options, stats)
    view = splits.open_view(options.data, train_splits, options.where, size)
    if not view.count:
        raise splits.empty_view_error(options.data, train_splits, options.where)
    validation = _choose_validation(options, stats, held_out, needs_labels=kind == "classifier")
    if kind != "vae" and not stats.feature_map:
        options = _without_harmful_flip(options, stats, predicts_target=kind == "classifier")
    settings = {"kind": kind} | options.model_dump(mode="json", exclude=_MAY_CHANGE)
    settings["image_size"] = str(size)
    settings["data"] = _data_digest(view, validation)
    checkpoint = _starting_checkpoint(options, settings)
    learnt = view
    if kind == "classifier" and not stats.multi_label and view.unlabelled():
        learnt = view.view(view.labelled())
    [stored] = view.sets
    if stored.digest not in checkpoint.data_versions:
        checkpoint.data_versions = {stored.digest: data_version(stored)}
    records_version = checkpoint.data_versions[stored.digest]
    attached = stored.stats.attached
    data = TrainingData(
        version=records_version and with_attached(records_version, stored.stats, attached),
        records_version=records_version if attached else None,
        splits=train_splits,
        where=options.where,
        count=learnt.count,
    )
    if view.is_view:
        description = splits.describe(train_splits, options.where)
        _log.info("Training on the %s images of %s.", f"{view.count:,}", description)
    trained_on = training_hashes(learnt)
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
            view=view,
            validation=validation,
            data=data,
            checkpoint=checkpoint,
            trained_on=trained_on,
        )


def _data_digest(view: RecordSource, validation: Validation | None) -> str:
    """Returns a hash of the classes and the records, which identifies the data wherever it lies."""
    [stored] = view.sets
    stats = stored.stats
    shards = list(stored.shards)
    views = [view]
    if validation:
        shards += stats.shards_of(validation.split, stored.size)
        views.append(validation.view)
    contents = [stats.classes, [shard.crc32c for shard in shards]]
    if stats.target_column:
        contents.append([stats.target_column])
    digest = hashlib.sha256(json.dumps(contents).encode())
    for each in views:
        # A condition may use columns that are not in the shards, and so change on its own.
        if each.is_view:
            digest.update(np.asarray(each.numbers, "<i8").tobytes())
    return digest.hexdigest()


def _choose_validation(
    options: TrainOptions, stats: Stats, split: str | None, needs_labels: bool
) -> Validation | None:
    """Returns the images of the held-out split to validate on, or None if it has none."""
    if splits.fold_numbers(stats):
        fix = "Pass --fold K."
    elif options.split and VALIDATION in stats.splits:
        fix = f"Leave {VALIDATION} out of --split."
    else:
        fix = "Convert with --splits train:0.8,validation:0.2."

    def is_usable(view: RecordSource) -> bool:
        return view.count > (view.unlabelled() if needs_labels else 0)

    if split:
        view = splits.open_view(options.data, [split], options.where)
        if is_usable(view):
            return Validation(split, options.where, view)
        whole = splits.open_view(options.data, [split], None)
        if is_usable(whole):
            _log.warning("--where leaves nothing of %s to score, so all of it is used.", split)
            return Validation(split, None, whole)
        _log.warning("%s has no labels, so the final scores are for the training images.", split)
    else:
        _log.warning(
            "Nothing is held out, so the final scores are for the training images. %s", fix
        )
    if options.patience or options.keep == "best":
        flag = "--patience" if options.patience else "--keep best"
        raise UsageError(f"{flag} needs labelled images that are held out.\n{fix}")
    return None


def _without_harmful_flip(options: _Options, stats: Stats, predicts_target: bool) -> _Options:
    """Returns the options without the default flip if a mirror could change the right answer.

    It would turn one class of a left and right pair into the other, and may change a target such as
    an angle. A flip that the user asked for stays, with a warning for such classes.
    """
    if predicts_target and stats.target_column and "augment" not in options.model_fields_set:
        return options.model_copy(update={"augment": options.augment.without("flip")})
    pair = left_and_right(stats.classes)
    if not pair or "flip" not in options.augment:
        return options
    if "augment" in options.model_fields_set:
        _log.warning("--augment flip makes %r look like %r, and keeps its label.", *pair)
        return options
    _log.info("The images are not flipped, because %r would look like %r.", *pair)
    return options.model_copy(update={"augment": options.augment.without("flip")})


def _choose_size(options: TrainOptions, stats: Stats) -> Size:
    size = options.image_size or fixed_size(stats, stored_size(stats, None))
    if size:
        return size
    _log.info("The images differ in size, so they are read at %s.", _DEFAULT_SIZE)
    return _DEFAULT_SIZE


def _starting_checkpoint(options: TrainOptions, settings: dict[str, Any]) -> Checkpoint:
    """Returns the checkpoint to resume from, or an empty one for a new run.

    It raises `OutputError` if the folder holds a run that these options cannot continue.
    """
    folder = options.model_dir
    if storage.stat(folder):
        raise OutputError(f"{folder} is a file.\nGive --model_dir a folder.")
    fresh = Checkpoint(
        settings, options.model_dump(mode="json"), begun_in=model_folder.FORMAT_VERSION
    )
    if options.overwrite:
        return _interrupted_checkpoint(options, fresh) or fresh
    fix = "Choose another --model_dir, or start afresh with --overwrite."
    checkpoint = _latest_checkpoint(folder, fresh)
    if not checkpoint:
        for name in model_folder.RESULTS:
            if storage.stat(storage.join(folder, name)):
                raise OutputError(f"{folder} has a {name}, and no checkpoint to resume.\n{fix}")
        return fresh
    for name, saved in (_FIRST_VERSION_SETTINGS | checkpoint.settings).items():
        requested = settings.get(name, saved)
        if saved != requested:
            raise OutputError(
                f"{folder} holds {_describe_other_run(name, saved, requested)}.\n{fix}"
            )
    epochs_begun = checkpoint.epoch
    if checkpoint.step:
        epochs_begun += 1
    if epochs_begun > options.epochs:
        raise OutputError(
            f"{folder} holds a run that is at {checkpoint.position}, past --epochs "
            f"{options.epochs}.\n{fix}"
        )
    return dataclasses.replace(checkpoint, options=fresh.options)


def _latest_checkpoint(folder: str, fresh: Checkpoint) -> Checkpoint | None:
    """Returns the folder's checkpoint, with its settings and options in the form of `fresh`'s."""
    checkpoint = checkpoints.latest(folder)
    if not checkpoint:
        return None
    pairs = [(checkpoint.settings, fresh.settings), (checkpoint.options, fresh.options)]
    for saved, requested in pairs:
        for name in _ADDED_OPTIONS.keys() & requested.keys():
            saved.setdefault(name, _ADDED_OPTIONS[name])
        # The order in which the augmentations were named makes no difference.
        saved["augment"] = parse_augment(saved.get("augment")).as_texts()
    return checkpoint


def _interrupted_checkpoint(options: TrainOptions, fresh: Checkpoint) -> Checkpoint | None:
    """Returns the checkpoint of an unfinished run with exactly these options, if there is one.

    A restarted job repeats its `--overwrite`, and must not lose its own unfinished work.
    """
    if storage.stat(storage.join(options.model_dir, model_folder.CARD)):
        return None
    with contextlib.suppress(DataError):
        checkpoint = _latest_checkpoint(options.model_dir, fresh)
        if not checkpoint:
            return None
        if checkpoint.settings == fresh.settings and checkpoint.options == fresh.options:
            return checkpoint
    return None


def _describe_other_run(name: str, saved: Any, requested: Any) -> str:
    if name == "kind":
        return f"a {saved}, not a {requested}"
    if name == "data":
        return "a run on other images"
    return f"a run with --{name} {json.dumps(saved)}, not {json.dumps(requested)}"


def _check_shared_folder(folder: str, checkpoint: Checkpoint, devices: Devices) -> None:
    if len(set(devices.gather([checkpoint.position]))) > 1:
        raise OutputError(
            f"The hosts find different checkpoints in {folder}.\n"
            "Copy the first host's folder to a bucket, and pass that as --model_dir."
        )
