"""Computes a classifier's scores on the host, so that batching and padding cannot change them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

# Beyond this a confusion matrix is too large for a file that people open.
_MAX_CLASSES_IN_MATRIX = 1000


class ClassificationMetrics:
    """An accumulator of a classifier's loss and confusion matrix, from which its scores follow."""

    def __init__(self, class_count: int, multi_label: bool) -> None:
        self._class_count = class_count
        self._multi_label = multi_label
        # The totals of "count", "loss" and, with several labels, "exact" matches.
        self._sums: Counter[str] = Counter()
        # The cells of the confusion matrix. A key is (truth, prediction) with one label, and
        # (class, truth, prediction) with several, where truth and prediction are 0 or 1.
        self._cells: Counter[tuple[int, ...]] = Counter()

    def add(self, labels: np.ndarray, logits: np.ndarray) -> None:
        """Counts a batch.

        With one label for each image, it skips those whose label is -1.
        """
        logits = logits.astype(np.float64)
        if self._multi_label:
            predictions = (logits > 0).astype(int)
            losses = (np.logaddexp(0, logits) - labels * logits).mean(axis=1)
            self._sums["exact"] += int((predictions == labels).all(axis=1).sum())
            classes = np.broadcast_to(np.arange(self._class_count), labels.shape)
            columns = [classes, labels, predictions]
        else:
            is_labelled = labels >= 0
            labels = labels[is_labelled]
            logits = logits[is_labelled]
            losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
            columns = [labels, logits.argmax(axis=1)]
        self._sums.update(count=len(labels), loss=losses.sum().item())
        flat_columns = [column.ravel().tolist() for column in columns]
        self._cells.update(zip(*flat_columns, strict=True))

    def state(self) -> list[Any]:
        """Returns this host's counts in a form that fits JSON, for `merged`."""
        return [self._sums, list(self._cells.items())]

    def merged(self, states: Iterable[list[Any]]) -> "ClassificationMetrics":
        """Returns new metrics that hold the sum of the given states, one from each host."""
        total = ClassificationMetrics(self._class_count, self._multi_label)
        for sums, cells in states:
            total._sums.update(sums)
            total._cells.update({tuple(cell): count for cell, count in cells})
        return total

    def scores(self) -> dict[str, Any]:
        """Returns the image count, loss, accuracy, macro F1 and confusion matrix.

        With several labels, it also returns the share of images whose labels all match.
        """
        count = self._sums["count"]
        correct = 0
        for (*_, truth, prediction), cell_count in self._cells.items():
            if truth == prediction:
                correct += cell_count
        scores = {
            "count": count,
            "loss": self._sums["loss"] / count,
            "accuracy": correct / self._cells.total(),
            "macro_f1": self._macro_f1(),
        }
        if self._multi_label:
            scores["exact_match"] = self._sums["exact"] / count
        return scores | {"confusion_matrix": self._confusion_matrix()}

    def recalls(self) -> list[tuple[int, float | None]]:
        """Returns each class's number of images and its recall (None if it has no images)."""
        images = [0] * self._class_count
        hits = [0] * self._class_count
        for cell, count in self._cells.items():
            class_index = cell[0]
            truth, prediction = cell[-2:]
            if self._multi_label and not truth:
                continue
            images[class_index] += count
            if truth == prediction:
                hits[class_index] += count
        recalls = []
        for image_count, hit_count in zip(images, hits, strict=True):
            recall = hit_count / image_count if image_count else None
            recalls.append((image_count, recall))
        return recalls

    def _macro_f1(self) -> float:
        """Returns the mean F1 score of the classes that occur, as a truth or as a prediction."""
        hits = np.zeros(self._class_count)
        # How often each class is the truth, plus how often it is the prediction.
        mentions = np.zeros(self._class_count)
        for cell, count in self._cells.items():
            if self._multi_label:
                class_index, truth, prediction = cell
                hits[class_index] += count * truth * prediction
                mentions[class_index] += count * (truth + prediction)
            else:
                truth, prediction = cell
                if truth == prediction:
                    hits[truth] += count
                np.add.at(mentions, [truth, prediction], count)
        occurs = mentions > 0
        if not occurs.any():
            return 0.0
        return float(np.mean(2 * hits[occurs] / mentions[occurs]))

    def _confusion_matrix(self) -> list[Any] | None:
        """Returns the counts as nested lists by truth and prediction, or None for too many classes.

        A multi-label model gets one 2x2 matrix for each class, however many there are.
        """
        if self._multi_label:
            matrix = np.zeros((self._class_count, 2, 2), int)
        elif self._class_count <= _MAX_CLASSES_IN_MATRIX:
            matrix = np.zeros((self._class_count, self._class_count), int)
        else:
            return None
        for cell, count in self._cells.items():
            matrix[cell] = count
        return matrix.tolist()
