"""Trains, runs and scores a classifier's regression head, which gives a number for each image."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops

from beam_pipeline.config.training import EvaluateOptions, PredictOptions
from beam_pipeline.errors import DataError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training.devices.base import Batch
from beam_pipeline.training.model_folder import ModelCard, Target
from beam_pipeline.training.models.inference import InferenceRun, start_inference
from beam_pipeline.training.models.mistakes import Mistakes, lazy_image

_log = logging.getLogger(__name__)

_MISTAKES_SHOWN = 36
_THUMBNAIL_SIDE = 224


def objective(target: Target, predictions: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Returns each row's absolute error, and its squared error in standard deviations as "loss"."""
    errors = predictions[:, 0] - batch["target"]
    return {"loss": ops.square(errors / target.std), "mae": ops.abs(errors)}


def pairs_of(batch: Batch, predictions: np.ndarray) -> list[list[float]]:
    """Returns the true target and the prediction of each image that has a target."""
    pairs = np.column_stack([batch["target"], predictions])
    return pairs[~np.isnan(batch["target"])].tolist()


def scores(pairs: Sequence[Sequence[float]], target: Target) -> dict[str, Any]:
    """Returns the count, loss, mean absolute error, root mean squared error and R² of the pairs.

    R² is None if all true targets are equal.
    """
    truths, predictions = np.array(pairs, np.float64).T
    errors = predictions - truths
    squared_error = float(np.square(errors).mean())
    r2 = None
    if truths.min() < truths.max():
        r2 = 1 - squared_error / float(truths.var())
    return {
        "count": len(errors),
        "loss": squared_error / target.std**2,
        "mae": float(np.abs(errors).mean()),
        "rmse": squared_error**0.5,
        "r2": r2,
    }


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    """Writes a CSV file with each image's id and predicted target, and if asked its true one."""

    def rows(run: InferenceRun) -> Iterator[list[str]]:
        for batch, outputs in run.outputs():
            for row, image_id in enumerate(batch["id"]):
                cells = [image_id, _as_cell(outputs[row, 0])]
                if options.true_labels:
                    cells.append(_as_cell(batch["target"][row]))
                yield cells

    columns = ["id", "target"]
    fields = []
    if options.true_labels:
        columns.append("true_target")
        fields.append("target")
    with start_inference(options, card, progress, fields) as run:
        run.write_rows(columns, rows(run))


def _as_cell(value: np.float32) -> str:
    """Returns the shortest text that gives this float32 back, or "" for a missing value."""
    return "" if np.isnan(value) else str(value)


def evaluate(
    options: EvaluateOptions, card: ModelCard, progress: ProgressCounter
) -> dict[str, Any]:
    """Returns a regression model's scores on a split, with its largest errors."""
    assert card.target
    pairs = []
    mistakes = Mistakes(_MISTAKES_SHOWN if options.report else 0, _THUMBNAIL_SIDE)
    with start_inference(options, card, progress, ["target"]) as run:
        for batch, outputs in run.outputs():
            pairs += pairs_of(batch, outputs)
            _collect_mistakes(mistakes, batch, outputs)
        pairs = run.devices.gather(pairs)
        if not pairs:
            raise DataError(
                f"No image in {run.split} of {options.data} has a target.\n"
                "Choose another --split, or use `shardwright predict`."
            )
        missing = run.count - len(pairs)
        if missing:
            _log.warning("%d images of %s have no target, and are left out.", missing, run.split)
        return {
            "split": run.split,
            "trained_on": run.trained_on,
            **scores(pairs, card.target),
            "target_column": card.target.column,
            "mistakes": mistakes.gather(run.devices),
            "is_chief": run.devices.is_chief,
        }


def _collect_mistakes(mistakes: Mistakes, batch: Batch, outputs: np.ndarray) -> None:
    for row in np.flatnonzero(~np.isnan(batch["target"])):
        truth = float(batch["target"][row])
        prediction = float(outputs[row, 0])
        text = f"{truth:.5g}, taken for {prediction:.5g}"
        draw = lazy_image(batch["image"][row]) if "image" in batch else lambda: None
        mistakes.add(abs(prediction - truth), batch["id"][row], text, draw)
