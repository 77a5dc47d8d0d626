"""`shardwright evaluate`, with a detector."""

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
from beam_pipeline.training.models.answering import answering
from beam_pipeline.training.models.detector import coco
from beam_pipeline.training.models.detector.drawing import MIN_SCORE_SHOWN, drawn
from beam_pipeline.training.models.detector.prediction import detections
from beam_pipeline.training.models.mistakes import Mistakes

_LEAST_OVERLAP = 0.5
_MISTAKES_SHOWN, _THUMBNAIL_SIDE = 12, 560
# The last row and column of the confusion matrix.
_NOTHING = -1


def evaluate(
    options: EvaluateOptions, card: ModelCard, progress: ProgressCounter
) -> dict[str, Any]:
    numbers = range(len(card.classes))
    true: coco.Objects = []
    found: coco.Objects = []
    matrix = np.zeros((len(numbers) + 1,) * 2, int)
    mistakes = Mistakes(_MISTAKES_SHOWN if options.report else 0, _THUMBNAIL_SIDE)
    with answering(options, card, progress, [*coco.FIELDS, *coco.OBJECT_FIELDS]) as run:
        if not run.totals.objects:
            raise DataError(
                f"{run.split} of {options.data} has no boxes.\n"
                "Choose another --split, or use `shardwright predict`."
            )
        places, gather = run.places_in_model(), run.devices.gather
        for example, boxes in detections(run):
            example["box_labels"] = places[example["box_labels"]]
            its_true, its_found = (
                coco.truth(example, numbers),
                coco.results(example, boxes, numbers),
            )
            true += its_true
            found += its_found
            cells = Counter(pairs(its_true, its_found))
            for cell, count in cells.items():
                matrix[cell] += count
            if wrong := Counter(_fault(*cell) for cell in cells.elements() if cell[0] != cell[1]):
                kept = {name: np.copy(value) for name, value in example.items()}
                picture = functools.partial(drawn, kept, boxes, card.classes, MIN_SCORE_SHOWN)
                text = ", ".join(f"{count} {fault}" for fault, count in wrong.most_common())
                name = example["id"].decode(errors="backslashreplace")  # type: ignore[attr-defined]
                mistakes.add(wrong.total(), name, text, picture)
        scores = coco.scores(gather(true), gather(found), dict(enumerate(card.classes)))
        matrix = np.sum(gather([matrix.tolist()]), axis=0)
        ap50, ap = scores.pop("ap50_by_class"), scores.pop("ap_by_class")
        counts = zip(card.classes, matrix.sum(axis=1).tolist(), strict=False)
        return (
            {"split": run.split, "count": run.count, "trained_on": run.trained_on}
            | scores
            | {
                "confusion_matrix": matrix.tolist(),
                "classes": card.classes,
                "by_class": {
                    n: {"count": count, "ap50": ap50[n], "ap": ap[n]} for n, count in counts
                },
                "mistakes": mistakes.of_all_hosts(run.devices),
                "is_chief": run.devices.is_chief,
            }
        )


def _fault(truth: int, answer: int) -> str:
    return "false" if truth == _NOTHING else "missed" if answer == _NOTHING else "misnamed"


def pairs(true: coco.Objects, found: coco.Objects) -> Iterator[tuple[int, int]]:
    """True and given classes. The surest box chooses first, and prefers its own class."""
    free = [each for each in true if not each["iscrowd"]]
    crowds = [each for each in true if each["iscrowd"]]
    for box in (each for each in found if each["score"] >= MIN_SCORE_SHOWN):
        answer = box["category_id"]
        near = [each for each in free if _overlap(box, each) >= _LEAST_OVERLAP]
        if near:
            partner = max(near, key=lambda t: (t["category_id"] == answer, _overlap(box, t)))
            free.remove(partner)
            yield partner["category_id"], answer
        elif not any(
            c["category_id"] == answer and _overlap(box, c) >= _LEAST_OVERLAP for c in crowds
        ):
            yield _NOTHING, answer
    yield from ((each["category_id"], _NOTHING) for each in free)


def _overlap(box: dict[str, Any], truth: dict[str, Any]) -> float:
    return mask.iou([box["bbox"]], [truth["bbox"]], [truth["iscrowd"]])[0, 0]
