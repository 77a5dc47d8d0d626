"""Runs a saved model over a split, and writes a CSV row for each image."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from beam_pipeline import storage
from beam_pipeline.config.training import PredictOptions
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training import model_folder
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.devices.base import Batch, answers
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)

# What a spreadsheet would run. A signed number is only a number.
_FORMULA = re.compile(r"(?![-+][\d.]+(?:e[-+]?\d+)?\Z)[=+\-@\t\r]")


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
    guarded = 0
    with storage.writer(path, replace=True) as file:
        for row in rows:
            risky = [not verbatim and bool(_FORMULA.match(cell)) for cell in row]
            guarded += sum(risky)
            file.write(_line("'" * guard + cell for guard, cell in zip(risky, row, strict=True)))
    if guarded:
        _log.warning(
            "%d names begin as a spreadsheet formula does, so each has a ' in front. "
            "--verbatim leaves them as they are.",
            guarded,
        )


def _line(cells: Iterable[str]) -> bytes:
    # The writer quotes a carriage return only while that is part of its line ending.
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode() + b"\n"
