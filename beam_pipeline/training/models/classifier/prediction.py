"""`shardwright predict` and `shardwright evaluate`, with a classifier."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from beam_pipeline.config.training import EvaluateOptions, PredictOptions
from beam_pipeline.errors import DataError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training.devices.base import Batch
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.answering import Answering, answering, ids_of
from beam_pipeline.training.models.classifier.metrics import ClassificationMetrics
from beam_pipeline.training.models.mistakes import Mistakes, lazy_image

_log = logging.getLogger(__name__)

_LIKELY = 0.5
_MISTAKES_SHOWN, _THUMBNAIL_SIDE = 36, 224
_TINY = float(np.finfo(np.float32).tiny)


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    names = card.classes
    if options.label_format == "index":
        names = [str(index + card.label_offset) for index in range(len(names))]
    separator = ";" if any(" " in name for name in names) else " "
    least = _LIKELY if options.min_score is None else options.min_score

    def rows(run: Answering) -> Iterator[list[str]]:
        places = run.places_in_model() if options.true_labels else None
        for batch, outputs in run.outputs():
            for row, (name, scores) in enumerate(zip(ids_of(batch), outputs, strict=True)):
                chosen = [_chosen(scores, card, least)]
                chosen += [] if places is None else [_truth(batch, row, places)]
                labels = (separator.join(names[place] for place in each) for each in chosen)
                yield [name, *labels, *(f"{score:.6g}" for score in scores if options.scores)]

    columns = ["id", "label", *["true_label"] * options.true_labels]
    with answering(options, card, progress, ["label"] * options.true_labels) as run:
        run.write_rows([*columns, *(f"score_{n}" for n in names if options.scores)], rows(run))


def _chosen(scores: np.ndarray, card: ModelCard, least: float = _LIKELY) -> list[int]:
    return np.flatnonzero(scores >= least).tolist() if card.multi_label else [int(scores.argmax())]


def _truth(batch: Batch, row: int, places: np.ndarray) -> list[int]:
    """In the model's numbers. The data set's labels are one number, or a flag for each class."""
    label = batch["label"][row]
    held = places[np.flatnonzero(label) if label.ndim else [label]]
    return sorted(held[held >= 0].tolist())


def truths_of(batch: Batch, places: np.ndarray) -> list[list[int]]:
    """Returns each image's true classes, in the model's numbers."""
    return [_truth(batch, row, places) for row in range(len(batch["label"]))]


def labelled_rows(batch: Batch, outputs: np.ndarray) -> tuple[Batch, np.ndarray]:
    """Leaves out unlabelled images. Only a multi-label set can say that an image has no class."""
    if batch["label"].ndim > 1:
        return batch, outputs
    rows = batch["label"] >= 0
    return {name: values[rows] for name, values in batch.items()}, outputs[rows]


def evaluate(
    options: EvaluateOptions, card: ModelCard, progress: ProgressCounter
) -> dict[str, Any]:
    metrics = ClassificationMetrics(len(card.classes), card.multi_label)
    mistakes = Mistakes(_MISTAKES_SHOWN if options.report else 0, _THUMBNAIL_SIDE)

    def named(places: Iterable[int]) -> str:
        return ", ".join(card.classes[place] for place in places) or "nothing"

    with answering(options, card, progress, ["label"]) as run:
        _check_labels(run)
        places = run.places_in_model()
        for batch, outputs in itertools.starmap(labelled_rows, run.outputs()):
            truths = truths_of(batch, places)
            metrics.add(*labels_and_logits(truths, outputs, card))
            for row, (name, truth) in enumerate(zip(ids_of(batch), truths, strict=True)):
                scores = outputs[row]
                given = _chosen(scores, card)
                if given != truth:
                    errors = np.abs(np.isin(range(len(scores)), truth) - scores)
                    sureness = "" if card.multi_label else f" ({scores.max():.0%})"
                    text = f"{named(truth)}, taken for {named(given)}{sureness}"
                    picture = lazy_image(batch["image"][row]) if "image" in batch else lambda: None
                    mistakes.add(float(errors.sum()), name, text, picture)
        metrics = metrics.merged(run.devices.gather([metrics.state()]))
        recalls = zip(card.classes, metrics.recalls(), strict=True)
        return (
            {"split": run.split, "trained_on": run.trained_on}
            | metrics.scores()
            | {
                "classes": card.classes,
                "by_class": {
                    name: {"count": count, "recall": share} for name, (count, share) in recalls
                },
                "mistakes": mistakes.of_all_hosts(run.devices),
                "is_chief": run.devices.is_chief,
            }
        )


def _check_labels(run: Answering) -> None:
    assert run.stats
    split, where = run.totals, f"{run.split} of {run.options.data}"
    if split.unlabelled == split.count:
        raise DataError(
            f"No image in {where} has a label.\n"
            "Choose another --split, or use `shardwright predict`."
        )
    if run.stats.multi_label and not run.card.multi_label:
        raise DataError(
            f"Images in {where} have several labels, and the model gives one.\n"
            "Train on a set of that kind."
        )
    if split.unlabelled and not run.stats.multi_label:
        _log.warning(
            "%d images of %s have no label, and are left out.", split.unlabelled, run.split
        )


def labels_and_logits(
    truths: list[list[int]], probabilities: np.ndarray, card: ModelCard
) -> tuple[np.ndarray, np.ndarray]:
    """Returns true classes and a saved model's outputs in the form that the metrics take."""
    logits = np.log(np.maximum(probabilities, _TINY))
    if not card.multi_label:
        return np.array([[*each, -1][0] for each in truths], int), logits
    held = np.array([np.isin(range(len(card.classes)), each) for each in truths], int)
    return held.reshape(logits.shape), logits - np.log(np.maximum(1 - probabilities, _TINY))
