"""Runs a saved model over a split, and writes a CSV row for each image."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from beam_pipeline.config.training import PredictOptions
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.storage import csv_file
from beam_pipeline.training import model_folder
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.devices.base import Batch, answers
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)


def write_predictions(
    options: PredictOptions,
    card: ModelCard,
    progress: ProgressCounter,
    columns: Sequence[str],
    cells: Callable[[Batch, Any], Iterable[Sequence[str]]],
    adapted: Callable[[keras.Model], keras.Model] = lambda model: model,
) -> None:
    """`cells` turns a batch and the outputs of the `adapted` model into rows, less their ids."""
    with connect(options) as devices:
        reading = devices.reading(options.batch_size) | card.reading()
        images = load(
            options.data, options.split, training=False, fields=["image", "id"], **reading
        )
        model = devices.compiled(adapted(model_folder.load_model(options.model_dir)))
        rows = []
        for batch, outputs in answers(model, images):
            ids = (name.decode(errors="backslashreplace") for name in batch["id"])
            rows += [[name, *row] for name, row in zip(ids, cells(batch, outputs), strict=True)]
            progress.advance(len(batch["id"]) * devices.hosts, images.count)
        rows = sorted(devices.gather(rows))
    if devices.is_chief:
        write_csv(options.output, [["id", *columns], *rows], options.verbatim)
        _log.info("Wrote answers for %s images to %s.", f"{len(rows):,}", options.output)


def write_csv(path: str, rows: Iterable[Sequence[str]], verbatim: bool) -> None:
    if guarded := csv_file.write_csv(path, rows, verbatim):
        _log.warning(
            "%d names begin as a spreadsheet formula does, so each has a ' in front. "
            "--verbatim leaves them as they are.",
            guarded,
        )
