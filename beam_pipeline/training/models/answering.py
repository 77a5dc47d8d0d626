"""Runs a saved model over photos or a split, for `predict` and `evaluate`."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from beam_pipeline.config.training import EvaluateOptions, PredictOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.reading.stored import fixed_size, stored_size
from beam_pipeline.storage import csv_file
from beam_pipeline.training import model_folder, splits
from beam_pipeline.training.data import files
from beam_pipeline.training.data.photos import Photos
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.devices.base import Batch, Devices, Evaluable, answers
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)

_FITTED = {"crop": "cropped", "pad": "padded", "stretch": "stretched"}


@dataclass(frozen=True)
class Answering:
    options: PredictOptions | EvaluateOptions
    card: ModelCard
    devices: Devices
    model: keras.Model
    images: Evaluable
    # Of a data set, not of photos.
    stats: Stats | None
    split: str
    progress: ProgressCounter

    def outputs(self, model: keras.Model | None = None) -> Iterator[tuple[Batch, Any]]:
        """Of this host's images. `model` stands in for the saved one."""
        _log.info("Compiling the model.")
        compiled = self.devices.compiled(model or self.model)
        for batch, outputs in answers(compiled, self.images, self.card.field):
            yield batch, outputs
            self.progress.advance(len(batch["id"]) * self.devices.hosts, self.images.count)

    def places_in_model(self) -> np.ndarray:
        """For each class of the data set, the model's of that name; then -1, for no label."""
        assert self.stats
        places = {name: place for place, name in enumerate(self.card.classes)}
        split = self.stats.splits[self.split]
        held = [name for name, count in (split.class_counts | split.object_counts).items() if count]
        if unknown := [name for name in held if name not in places]:
            raise DataError(
                f"{self.split} of {self.options.data} has classes that the model does not know: "
                f"{', '.join(unknown[:5])}.\nConvert it with --rename_classes or --drop_classes."
            )
        return np.array([*(places.get(name, -1) for name in self.stats.classes), -1])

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
        reading, stats, split = devices.reading(options.batch_size), None, ""
        if isinstance(options, PredictOptions) and options.input:
            images: Evaluable = Photos(options.input, card, **reading)
        else:
            data = options.data or ""
            stats = files.read_stats(data)
            split = splits.for_answers(data, stats, options.split)
            _check_suits(data, stats, card)
            reading |= card.reading() | {"fields": [card.field, "id", *fields]}
            images = load(data, split, training=False, pad=True, **reading)
        model = model_folder.load_model(options.model_dir, card)
        yield Answering(options, card, devices, model, images, stats, split, progress)


def _check_suits(data: str, stats: Stats, card: ModelCard) -> None:
    if stats.feature_map != card.features:
        held, taken = (
            f"features of {each.backbone}, {each.shape} {each.dtype}" if each else "images"
            for each in (stats.feature_map, card.features)
        )
        raise DataError(f"{data} holds {held}, and the model takes {taken}.\nPass a set of those.")
    fit = stats.options.get("fit")
    if fit in _FITTED and fit != card.fit and fixed_size(stats, stored_size(stats, card.size)):
        lost = ": it cannot see what was cut off" if fit == "crop" else ""
        _log.warning(
            f"The images of %s were {_FITTED[fit]}, and the model takes them {_FITTED[card.fit]}"
            f"{lost}. Convert them with --fit {card.fit}, or give `predict` the photos as --input.",
            data,
        )
