"""Runs a saved model over photos or a split, for `predict` and `evaluate`."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.devices.base import Batch, Devices, Evaluable, answers
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models import suitability

_log = logging.getLogger(__name__)


class Assignment(NamedTuple):
    """A model, and the images that it answers for. Each fold has one of its own."""

    model_dir: str
    card: ModelCard
    images: Evaluable

    def load_model(self) -> keras.Model:
        return model_folder.load_model(self.model_dir, self.card)


class _Subset:
    """Batches in which only the images with these ids are `valid`."""

    def __init__(self, images: Evaluable, ids: frozenset[str]) -> None:
        self._images, self._ids = images, ids
        self.count = len(ids)

    def as_numpy_iterator(self) -> Iterator[Batch]:
        for batch in self._images.as_numpy_iterator():
            is_wanted = np.array([name in self._ids for name in ids_of(batch)])
            yield batch | {"valid": batch["valid"] & is_wanted}


@dataclass(frozen=True)
class Answering:
    options: PredictOptions | EvaluateOptions
    card: ModelCard
    devices: Devices
    progress: ProgressCounter
    tasks: list[Assignment]
    # These describe a data set, and not photos.
    stats: Stats | None = None
    split: str = ""
    # The number of images that get their answer from a model that trained on them.
    trained_on: int = 0

    @property
    def count(self) -> int:
        return sum(task.images.count for task in self.tasks)

    @property
    def totals(self) -> Split:
        assert self.stats
        return splits.totals(self.stats, self.split)

    def outputs(self) -> Iterator[tuple[Batch, Any]]:
        """Yields each of this host's batches with the saved model's outputs for it."""
        for task in self.tasks:
            yield from self.outputs_of(task.load_model(), task.images)

    def outputs_of(self, model: keras.Model, images: Evaluable) -> Iterator[tuple[Batch, Any]]:
        """Does the same for one task, whose model the caller has loaded."""
        _log.info("Compiling the model.")
        for batch, outputs in answers(self.devices.compiled(model), images, self.card.field):
            yield batch, outputs
            self.progress.advance(len(batch["id"]) * self.devices.hosts, self.count)

    def places_in_model(self) -> np.ndarray:
        assert self.stats and self.options.data
        return places_in_model(self.options.data, self.stats, self.split, self.card)

    def write_rows(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """A CSV file of all hosts' rows, each of which starts with its id."""
        options = self.options
        assert isinstance(options, PredictOptions)
        rows = sorted(self.devices.gather(list(rows)))
        if not self.devices.is_chief:
            return
        if guarded := csv_file.write_csv(options.output, [columns, *rows], options.verbatim):
            _log.warning(
                "%d names begin as a spreadsheet formula does, so each has a ' in front. "
                "--verbatim leaves them as they are.",
                guarded,
            )
        _log.info("Wrote answers for %s images to %s.", f"{len(rows):,}", options.output)


def places_in_model(data: str, stats: Stats, split: str, card: ModelCard) -> np.ndarray:
    """Returns the model's number for each class of the data set, and then -1, for no label."""
    places = {name: place for place, name in enumerate(card.classes)}
    totals = splits.totals(stats, split)
    unknown = [name for name in totals.class_counts | totals.object_counts if name not in places]
    if unknown:
        raise DataError(
            f"{split} of {data} has classes that the model does not know: "
            f"{', '.join(unknown[:5])}.\nConvert it with --rename_classes or --drop_classes."
        )
    return np.array([*(places.get(name, -1) for name in stats.classes), -1])


def ids_of(batch: Batch) -> list[str]:
    return [name.decode(errors="backslashreplace") for name in batch["id"]]


@contextlib.contextmanager
def answering(
    options: PredictOptions | EvaluateOptions,
    card: ModelCard,
    progress: ProgressCounter,
    fields: Sequence[str] = (),
) -> Iterator[Answering]:
    """`fields` are read beside the model's input and the id."""
    with connect(options) as devices:
        reading = devices.reading(options.batch_size)
        if isinstance(options, PredictOptions) and options.input:
            model_folder.check_one_answer(options.model_dir, card)
            task = Assignment(options.model_dir, card, ImageFiles(options.input, card, **reading))
            yield Answering(options, card, devices, progress, [task])
            return

        data = options.data or ""
        stats = files.read_stats(data)
        split = splits.for_answers(data, stats, options.split)
        suitability.check_preparation(data, stats, card, options.accept)
        groups = suitability.fair_groups(options, card, stats, split)
        reading |= card.reading() | {"fields": [card.field, "id", *fields]}
        tasks = []
        for group in groups:
            # A detector's anchors differ from fold to fold.
            own_card = model_folder.read_card(group.model_dir)
            model_folder.check_one_answer(group.model_dir, own_card)
            images: Evaluable = load(data, group.split, training=False, pad=True, **reading)
            if group.ids:
                images = _Subset(images, group.ids)
            tasks.append(Assignment(group.model_dir, own_card, images))
        trained_on = sum(group.image_count for group in groups if group.is_seen)
        yield Answering(options, card, devices, progress, tasks, stats, split, trained_on)
