"""Runs a saved model over loose image files or a split, for `predict` and `evaluate`."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from beam_pipeline.config.training import EvaluateOptions, PredictOptions
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.storage import csv_file
from beam_pipeline.training import model_folder, splits
from beam_pipeline.training.data import files
from beam_pipeline.training.data.image_files import ImageFiles
from beam_pipeline.training.data.reader import open_reader
from beam_pipeline.training.devices.base import Batch, Devices, EvaluationBatches, infer_batches
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models import suitability

_log = logging.getLogger(__name__)


class InferenceTask(NamedTuple):
    """A saved model, and the images that it predicts for.

    Each fold's model has its own task.
    """

    model_dir: str
    card: ModelCard
    images: EvaluationBatches

    def load_model(self) -> keras.Model:
        """Returns the task's Keras model, which it reads from its folder."""
        return model_folder.load_model(self.model_dir, self.card)


@dataclass(frozen=True)
class InferenceRun:
    """One run of `predict` or `evaluate`: its devices, and the tasks that cover its images."""

    options: PredictOptions | EvaluateOptions
    card: ModelCard
    devices: Devices
    progress: ProgressCounter
    tasks: list[InferenceTask]
    # The following fields are set only for a data set, and not for loose image files.
    stats: Stats | None = None
    split: str = ""
    # The counts of the images, labels and boxes that the options ask for.
    totals: Split = field(default_factory=lambda: Split(count=0))
    # The number of images that get their prediction from a model that trained on them.
    trained_on: int = 0

    @property
    def count(self) -> int:
        """Returns the number of images in all tasks, on all hosts."""
        return sum(task.images.count for task in self.tasks)

    def outputs(self) -> Iterator[tuple[Batch, Any]]:
        """Yields each of this host's batches with the saved model's outputs for it."""
        for task in self.tasks:
            yield from self.outputs_of(task.load_model(), task.images)

    def outputs_of(
        self, model: keras.Model, images: EvaluationBatches
    ) -> Iterator[tuple[Batch, Any]]:
        """Yields each batch of `images` with a loaded model's outputs, and reports the progress."""
        _log.info("Compiling the model.")
        infer = self.devices.compiled(model)
        for batch, outputs in infer_batches(infer, images, self.card.input_field):
            yield batch, outputs
            self.progress.advance(len(batch["id"]) * self.devices.hosts, self.count)

    def model_class_indices(self) -> np.ndarray:
        """Returns the array that maps the labels of this run's data set to the model's classes."""
        assert self.stats
        name = f"{self.split} of {self.options.data}"
        return model_class_indices(name, self.stats, self.totals, self.card)

    def write_rows(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Writes the rows of all hosts to the `--output` CSV file, sorted by id.

        Each row must start with its image's id. Every host must call this method.
        """
        options = self.options
        assert isinstance(options, PredictOptions)
        rows = sorted(self.devices.gather(list(rows)))
        if not self.devices.is_chief:
            return
        escaped_count = csv_file.write_csv(options.output, [columns, *rows], options.verbatim)
        if escaped_count:
            _log.warning(
                "%d names begin as a spreadsheet formula does, so each has a ' in front. "
                "--verbatim leaves them as they are.",
                escaped_count,
            )
        _log.info("Wrote answers for %s images to %s.", f"{len(rows):,}", options.output)


def model_class_indices(name: str, stats: Stats, totals: Split, card: ModelCard) -> np.ndarray:
    """Returns an array that maps each label of the data set to the model's index for that class.

    The array ends in an extra -1, so that the label -1 (no label) maps to itself. It raises
    `DataError` if the images, which have these `totals` and are called `name` in the message, use a
    class that the model does not know.
    """
    index_by_name = {label: index for index, label in enumerate(card.classes)}
    used_classes = Counter(totals.class_counts) + Counter(totals.object_counts)
    unknown = [label for label in used_classes if label not in index_by_name]
    if unknown:
        raise DataError(
            f"{name} has classes that the model does not know: "
            f"{', '.join(unknown[:5])}.\nConvert it with --rename_classes or --drop_classes."
        )
    indices = [index_by_name.get(label, -1) for label in stats.classes]
    return np.array([*indices, -1])


@contextlib.contextmanager
def start_inference(
    options: PredictOptions | EvaluateOptions,
    card: ModelCard,
    progress: ProgressCounter,
    fields: Sequence[str] = (),
) -> Iterator[InferenceRun]:
    """Connects to the devices, checks that the input suits the model, and yields the run.

    `fields` names what to read from a data set in addition to the model's input and the id.
    """
    with connect(options) as devices:
        arguments = devices.reader_arguments(options.batch_size)
        if isinstance(options, PredictOptions) and options.input:
            model_folder.check_folds_can_be_averaged(options.model_dir, card)
            image_files = ImageFiles(options.input, card, **arguments)
            task = InferenceTask(options.model_dir, card, image_files)
            yield InferenceRun(
                options=options, card=card, devices=devices, progress=progress, tasks=[task]
            )
            return

        data = options.data or ""
        stats = files.read_stats(data)
        split = splits.for_inference(data, stats, options.split)
        suitability.check_preparation(data, stats, card, options.accept)
        if "target" in fields:
            suitability.check_target(data, stats, card, options.accept)
        view = splits.open_view(data, splits.stored_splits(data, stats, [split]), options.where)
        if not view.count:
            raise splits.empty_view_error(data, [split], options.where)
        groups = suitability.choose_image_groups(options, card, view, split)
        arguments |= card.reader_arguments()
        arguments["fields"] = [card.input_field, "id", *fields]
        tasks = []
        for group in groups:
            # Each fold's model needs its own card, because a detector's anchors differ by fold.
            group_card = model_folder.read_card(group.model_dir)
            model_folder.check_folds_can_be_averaged(group.model_dir, group_card)
            images = open_reader(data, group.split, workers=options.workers, **arguments)
            if len(group.numbers) < images.count:
                images = images.with_feed(source=images.feed.source.view(group.numbers))
            tasks.append(InferenceTask(group.model_dir, group_card, images))
        trained_on = sum(len(group.numbers) for group in groups if group.is_seen)
        yield InferenceRun(
            options=options,
            card=card,
            devices=devices,
            progress=progress,
            tasks=tasks,
            stats=stats,
            split=split,
            totals=splits.totals(view),
            trained_on=trained_on,
        )
