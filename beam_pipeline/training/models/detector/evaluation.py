"""Implements `shardwright evaluate` for a detector."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from pycocotools import mask

from beam_pipeline.config.training import EvaluateOptions
from beam_pipeline.errors import DataError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector import coco
from beam_pipeline.training.models.detector.drawing import MIN_SCORE_SHOWN, draw_detections
from beam_pipeline.training.models.detector.prediction import detect
from beam_pipeline.training.models.inference import start_inference
from beam_pipeline.training.models.mistakes import Mistakes

# A detection matches a true box if their intersection over union is at least this.
_MIN_OVERLAP = 0.5
_MISTAKES_SHOWN = 12
_THUMBNAIL_SIDE = 560
# The class of a box's missing counterpart, which is the confusion matrix's last row and column.
_NOTHING = -1


def evaluate(
    options: EvaluateOptions, card: ModelCard, progress: ProgressCounter
) -> dict[str, Any]:
    """Returns a detector's COCO scores on a split, its confusion matrix and its worst mistakes."""
    class_count = len(card.classes)
    category_ids = range(class_count)
    all_truths: coco.Objects = []
    all_results: coco.Objects = []
    matrix = np.zeros((class_count + 1, class_count + 1), int)
    mistakes = Mistakes(_MISTAKES_SHOWN if options.report else 0, _THUMBNAIL_SIDE)
    with start_inference(options, card, progress, [*coco.FIELDS, *coco.OBJECT_FIELDS]) as run:
        if not run.totals.objects:
            raise DataError(
                f"{run.split} of {options.data} has no boxes.\n"
                "Choose another --split, or use `shardwright predict`."
            )
        class_indices = run.model_class_indices()
        for example, detections in detect(run):
            example["box_labels"] = class_indices[example["box_labels"]]
            truths = coco.truth(example, category_ids)
            results = coco.results(example, detections, category_ids)
            all_truths += truths
            all_results += results
            errors: Counter[str] = Counter()
            for (truth, prediction), count in Counter(match_boxes(truths, results)).items():
                matrix[truth, prediction] += count
                if truth != prediction:
                    errors[_kind_of_error(truth, prediction)] += count
            if errors:
                _add_mistake(mistakes, errors, example, detections, card)

        gather = run.devices.gather
        scores = coco.scores(gather(all_truths), gather(all_results), dict(enumerate(card.classes)))
        matrix = np.sum(gather([matrix.tolist()]), axis=0)
        ap50_by_class = scores.pop("ap50_by_class")
        ap_by_class = scores.pop("ap_by_class")
        box_counts = matrix[:class_count].sum(axis=1).tolist()
        by_class = {
            name: {"count": count, "ap50": ap50_by_class[name], "ap": ap_by_class[name]}
            for name, count in zip(card.classes, box_counts, strict=True)
        }
        return {
            "split": run.split,
            "count": run.count,
            "trained_on": run.trained_on,
            **scores,
            "confusion_matrix": matrix.tolist(),
            "classes": card.classes,
            "by_class": by_class,
            "mistakes": mistakes.gather(run.devices),
            "is_chief": run.devices.is_chief,
        }


def _kind_of_error(truth: int, prediction: int) -> str:
    if truth == _NOTHING:
        return "false"
    if prediction == _NOTHING:
        return "missed"
    return "misnamed"


def _add_mistake(
    mistakes: Mistakes,
    errors: Counter[str],
    example: coco.Row,
    detections: coco.Row,
    card: ModelCard,
) -> None:
    # The example's arrays are views, which would keep their whole batch in memory.
    copied = {name: np.copy(value) for name, value in example.items()}
    draw = functools.partial(draw_detections, copied, detections, card.classes, MIN_SCORE_SHOWN)
    text = ", ".join(f"{count} {kind}" for kind, count in errors.most_common())
    image_id = str(example["id"])
    mistakes.add(errors.total(), image_id, text, draw)


def match_boxes(truths: coco.Objects, results: coco.Objects) -> Iterator[tuple[int, int]]:
    """Matches one image's detections to its true boxes, and yields (true, predicted) classes.

    `results` must have the highest score first, and those below `MIN_SCORE_SHOWN` are ignored. Each
    detection in turn takes a true box that it overlaps, preferring one of its own class. A box
    without a match is paired with -1, except for a detection inside a crowd of its own class.
    """
    unmatched = [truth for truth in truths if not truth["iscrowd"]]
    crowds = [truth for truth in truths if truth["iscrowd"]]
    confident = [box for box in results if box["score"] >= MIN_SCORE_SHOWN]
    for box in confident:
        predicted = box["category_id"]
        candidates = [truth for truth in unmatched if _overlap(box, truth) >= _MIN_OVERLAP]
        if candidates:
            match = max(
                candidates,
                key=lambda truth: (truth["category_id"] == predicted, _overlap(box, truth)),
            )
            unmatched.remove(match)
            yield match["category_id"], predicted
            continue
        is_in_crowd = any(
            crowd["category_id"] == predicted and _overlap(box, crowd) >= _MIN_OVERLAP
            for crowd in crowds
        )
        if not is_in_crowd:
            yield _NOTHING, predicted
    for truth in unmatched:
        yield truth["category_id"], _NOTHING


def _overlap(box: dict[str, Any], truth: dict[str, Any]) -> float:
    """Returns the intersection over union or, for a crowd, the share of the box that is inside."""
    return mask.iou([box["bbox"]], [truth["bbox"]], [truth["iscrowd"]])[0, 0]
