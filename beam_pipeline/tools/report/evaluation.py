"""Draws a model's scores on a split as one HTML page, in the style of the report."""

from typing import Any, NamedTuple

import numpy as np

import beam_pipeline
from beam_pipeline.tools.report.page import templates

# A confusion matrix with more columns does not fit on the page.
_MOST_CLASSES = 25
_METRIC_TITLES = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ar100": "AR100",
    "macro_f1": "macro F1",
    "mae": "mean absolute error",
    "rmse": "root mean squared error",
    "r2": "R²",
}


class ConfusionTable(NamedTuple):
    """The part of a confusion matrix that the page shows."""

    # The heading of each row, and of the column with the same index.
    names: list[str]
    # A row for each true class, with each prediction's count and its share of the row.
    rows: list[list[tuple[int, float]]]
    # The number of classes that are not shown.
    left_out: int


class ClassScores(NamedTuple):
    """One row of the page's table of classes."""

    name: str
    # The number of true images or boxes.
    support: int
    # The first metric decides the order of the rows. None means that there was nothing to find.
    metrics: list[float | None]


def draw_evaluation(scores: dict[str, Any], model_dir: str, data: str) -> bytes:
    """Returns a self-contained HTML page, in UTF-8, for the scores that `evaluate` computed."""
    # A regression model has no classes.
    classes = scores.get("classes", [])
    by_class = scores.get("by_class", {})
    matrix = np.array(scores.get("confusion_matrix") or [])
    confusion = None
    class_matrices = []
    if matrix.ndim == 2:
        confusion = _confusion_table(matrix, classes)
    elif matrix.ndim == 3:
        # A multi-label model has a 2x2 matrix for each class.
        class_matrices = list(zip(classes, matrix.tolist(), strict=True))
    overall = {_title(key): value for key, value in scores.items() if isinstance(value, float)}
    metric_keys = list(by_class[classes[0]])[1:] if classes else []
    template = templates().get_template("evaluation.html")
    page = template.render(
        version=beam_pipeline.__version__,
        model_dir=model_dir,
        data=data,
        scores=scores,
        is_detector="ap" in scores,
        overall=overall,
        metric_titles=[_title(key) for key in metric_keys],
        by_class=_weakest_first(by_class),
        confusion=confusion,
        class_matrices=class_matrices,
    )
    return page.encode(errors="backslashreplace")


def _title(key: str) -> str:
    """Returns the title that the report shows for a metric's key."""
    return _METRIC_TITLES.get(key, key.replace("_", " "))


def _weakest_first(by_class: dict[str, dict[str, Any]]) -> list[ClassScores]:
    """Returns a row of scores for each class, with the lowest first metric at the top."""
    rows = []
    for name, values in by_class.items():
        support, *metrics = values.values()
        rows.append(ClassScores(name, support, metrics))
    # Classes without a score come last.
    return sorted(rows, key=lambda row: (row.metrics[0] is None, row.metrics[0]))


def _confusion_table(matrix: np.ndarray, classes: list[str]) -> ConfusionTable:
    """Returns the confusion table of the classes with the most mistakes.

    A detector's matrix has one more row and column, for "no object". Those are always kept.
    """
    mistakes = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    most_mistakes_first = np.argsort(-mistakes[: len(classes)], kind="stable")
    shown = sorted(most_mistakes_first[:_MOST_CLASSES])
    left_out = len(classes) - len(shown)
    shown += range(len(classes), len(matrix))
    names = [*classes, "(nothing)"]
    shares = matrix / np.maximum(1, matrix.sum(axis=1, keepdims=True))
    rows = []
    for row in shown:
        rows.append([(matrix[row, column], shares[row, column]) for column in shown])
    return ConfusionTable([names[index] for index in shown], rows, left_out)
