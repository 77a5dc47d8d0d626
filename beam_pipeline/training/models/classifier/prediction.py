"""Implements `shardwright predict` and `shardwright evaluate` for a classifier."""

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
from beam_pipeline.training.models.classifier.metrics import ClassificationMetrics
from beam_pipeline.training.models.inference import InferenceRun, start_inference
from beam_pipeline.training.models.mistakes import Mistakes, lazy_image

_log = logging.getLogger(__name__)

# A multi-label model predicts every class whose probability is at least this.
_DEFAULT_MIN_SCORE = 0.5
_MISTAKES_SHOWN = 36
_THUMBNAIL_SIDE = 224
# The floor of a probability, which keeps its logarithm finite.
_TINY = float(np.finfo(np.float32).tiny)


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    """Writes a CSV file with each image's id and predicted label.

    The options can add its true label and its score for each class.
    """
    names = card.classes
    if options.label_format == "index":
        names = [str(index + card.label_offset) for index in range(len(names))]
    separator = ";" if any(" " in name for name in names) else " "
    min_score = _DEFAULT_MIN_SCORE if options.min_score is None else options.min_score

    def rows(run: InferenceRun) -> Iterator[list[str]]:
        """Yields each image's id and predicted classes, and if asked its labels and scores."""
        class_indices = run.model_class_indices() if options.true_labels else None
        for batch, outputs in run.outputs():
            for row, (image_id, scores) in enumerate(zip(batch["id"], outputs, strict=True)):
                predicted = _predicted_classes(scores, card, min_score)
                cells = [image_id, separator.join(names[index] for index in predicted)]
                if class_indices is not None:
                    truth = _true_classes(batch, row, class_indices)
                    cells += [separator.join(names[index] for index in truth)]
                if options.scores:
                    cells += [f"{score:.6g}" for score in scores]
                yield cells

    columns = ["id", "label"]
    fields = []
    if options.true_labels:
        columns.append("true_label")
        fields.append("label")
    if options.scores:
        columns += [f"score_{name}" for name in names]
    with start_inference(options, card, progress, fields) as run:
        run.write_rows(columns, rows(run))


def _predicted_classes(
    scores: np.ndarray, card: ModelCard, min_score: float = _DEFAULT_MIN_SCORE
) -> list[int]:
    if card.multi_label:
        return np.flatnonzero(scores >= min_score).tolist()
    return [int(scores.argmax())]


def _true_classes(batch: Batch, row: int, class_indices: np.ndarray) -> list[int]:
    """Returns the true classes of one image, as the model's class indices in ascending order."""
    label = batch["label"][row]
    # A label is one class's index or, in a multi-label data set, a flag for each class.
    data_classes = np.flatnonzero(label) if label.ndim else [label]
    model_classes = class_indices[data_classes]
    return sorted(model_classes[model_classes >= 0].tolist())


def truths_of(batch: Batch, class_indices: np.ndarray) -> list[list[int]]:
    """Returns each image's true classes, as the model's class indices."""
    return [_true_classes(batch, row, class_indices) for row in range(len(batch["label"]))]


def labelled_rows(batch: Batch, outputs: np.ndarray) -> tuple[Batch, np.ndarray]:
    """Returns the batch and its outputs without the unlabelled images.

    A multi-label batch is returned whole, because there an image without labels has none of the
    classes.
    """
    if batch["label"].ndim > 1:
        return batch, outputs
    is_labelled = batch["label"] >= 0
    labelled_batch = {name: values[is_labelled] for name, values in batch.items()}
    return labelled_batch, outputs[is_labelled]


def evaluate(
    options: EvaluateOptions, card: ModelCard, progress: ProgressCounter
) -> dict[str, Any]:
    """Returns a classifier's scores on a split, in total and by class, with its worst mistakes."""
    metrics = ClassificationMetrics(len(card.classes), card.multi_label)
    mistakes = Mistakes(_MISTAKES_SHOWN if options.report else 0, _THUMBNAIL_SIDE)
    with start_inference(options, card, progress, ["label"]) as run:
        _check_labels(run)
        class_indices = run.model_class_indices()
        for batch, outputs in itertools.starmap(labelled_rows, run.outputs()):
            truths = truths_of(batch, class_indices)
            metrics.add(*labels_and_logits(truths, outputs, card))
            _collect_mistakes(mistakes, batch, outputs, truths, card)
        metrics = metrics.merged(run.devices.gather([metrics.state()]))
        by_class = {
            name: {"count": count, "recall": recall}
            for name, (count, recall) in zip(card.classes, metrics.recalls(), strict=True)
        }
        return {
            "split": run.split,
            "trained_on": run.trained_on,
            **metrics.scores(),
            "classes": card.classes,
            "by_class": by_class,
            "mistakes": mistakes.gather(run.devices),
            "is_chief": run.devices.is_chief,
        }


def _collect_mistakes(
    mistakes: Mistakes, batch: Batch, outputs: np.ndarray, truths: list[list[int]], card: ModelCard
) -> None:
    """Adds each image of the batch whose predicted classes are not exactly its true ones."""

    def class_names(indices: Iterable[int]) -> str:
        return ", ".join(card.classes[index] for index in indices) or "nothing"

    for row, (image_id, truth) in enumerate(zip(batch["id"], truths, strict=True)):
        scores = outputs[row]
        predicted = _predicted_classes(scores, card)
        if predicted == truth:
            continue
        is_true_class = np.isin(range(len(scores)), truth)
        badness = float(np.abs(is_true_class - scores).sum())
        text = f"{class_names(truth)}, taken for {class_names(predicted)}"
        if not card.multi_label:
            text += f" ({scores.max():.0%})"
        draw = lazy_image(batch["image"][row]) if "image" in batch else lambda: None
        mistakes.add(badness, image_id, text, draw)


def _check_labels(run: InferenceRun) -> None:
    """Raises `DataError` if the split has no labels, or has several where the model gives one.

    It logs a warning if some images are left out because they have no label.
    """
    assert run.stats
    split = run.totals
    where = f"{run.split} of {run.options.data}"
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
    """Returns the labels and logits for `metrics.add`, given true classes and probabilities."""
    logits = np.log(np.maximum(probabilities, _TINY))
    if not card.multi_label:
        labels = [truth[0] if truth else -1 for truth in truths]
        return np.array(labels, int), logits
    flags = np.array([np.isin(range(len(card.classes)), truth) for truth in truths], int)
    log_odds = logits - np.log(np.maximum(1 - probabilities, _TINY))
    return flags.reshape(logits.shape), log_odds
