"""Converts boxes to COCO's format, in source pixels, and scores them with pycocotools."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

# The most detections of an image that COCO scores.
MAX_DETECTIONS = 100
# The reader's fields that are needed to map an image's coordinates back to its source image.
FIELDS = ("image", "source_id", "source_size", "scale", "offset")
OBJECT_FIELDS = ("boxes", "box_labels", "is_crowd")

# One image's arrays: an example from the reader, or its detections from the decoder.
Row = dict[str, np.ndarray]
# Annotations or results in COCO's format.
Objects = list[dict[str, Any]]


def source_boxes(example: Row, boxes: np.ndarray) -> np.ndarray:
    """Returns boxes as x, y, width and height in the pixels of the example's source image.

    The given boxes are ymin, xmin, ymax and xmax, as fractions of the example's image.
    """
    corners_yx = boxes.astype(float).reshape(-1, 2, 2) * example["image"].shape[:2]
    corners = (corners_yx[..., ::-1] - example["offset"]) / example["scale"]
    corners = corners.clip(0, example["source_size"])
    top_left = corners[:, 0]
    sides = corners[:, 1] - top_left
    return np.concatenate([top_left, sides], axis=1)


def results(example: Row, detections: Row, category_ids: Sequence[int]) -> Objects:
    """Returns one image's detections in COCO's result format.

    A box that lies wholly in the image's padding is left out. `category_ids` gives the id of each
    class.
    """
    objects = _objects(example, detections["boxes"], detections["classes"], category_ids)
    return [obj | {"score": round(float(detections["scores"][index]), 5)} for index, obj in objects]


def truth(example: Row, category_ids: Sequence[int]) -> Objects:
    """Returns one example's true boxes as COCO annotations."""
    objects = _objects(example, example["boxes"], example["box_labels"], category_ids)
    return [obj | {"iscrowd": int(example["is_crowd"][index])} for index, obj in objects]


def _objects(
    example: Row, boxes: np.ndarray, classes: np.ndarray, category_ids: Sequence[int]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the index and the COCO object of each box that has a class and an area."""
    image = {"image_id": int(example["source_id"])}
    for index, box in enumerate(source_boxes(example, boxes).round(2)):
        if classes[index] >= 0 and box[2:].all():
            yield index, image | {"category_id": category_ids[classes[index]], "bbox": box.tolist()}


def scores(true_objects: Objects, detections: Objects, names: dict[int, str]) -> dict[str, Any]:
    """Returns COCO's average precision and recall, and the average precision of each class.

    `names` maps category ids to class names. A score is None where there is no true box to find.
    """
    images = sorted({obj["image_id"] for obj in true_objects + detections})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _build_coco_index(true_objects, images, names),
            _build_coco_index(detections, images, names),
            "bbox",
        )
        params = evaluation.params
        # Scoring objects of all sizes together, with one limit on the detections, takes a twelfth
        # of the usual work.
        params.areaRng = params.areaRng[:1]
        params.areaRngLbl = params.areaRngLbl[:1]
        params.maxDets = [MAX_DETECTIONS]
        evaluation.evaluate()
        evaluation.accumulate()
    # The axes are the overlap threshold (0.5 to 0.95, in steps of 0.05), the recall and the class.
    precision = evaluation.eval["precision"][..., 0, 0]
    return {
        "ap": _mean(precision),
        "ap50": _mean(precision[0]),
        "ap75": _mean(precision[5]),
        "ar100": _mean(evaluation.eval["recall"]),
        "ap50_by_class": {
            names[category]: _mean(precision[0, :, index])
            for index, category in enumerate(params.catIds)
        },
        "ap_by_class": {
            names[category]: _mean(precision[..., index])
            for index, category in enumerate(params.catIds)
        },
    }


def _build_coco_index(objects: Objects, images: list[int], names: dict[int, str]) -> COCO:
    """Returns a `COCO` index of true or detected objects, for these images and category ids."""
    # `COCO.loadRes` is not used, because it fails for a model that finds nothing.
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in images],
        "categories": [{"id": number} for number in names],
        "annotations": [
            {"id": number, "iscrowd": 0, "area": obj["bbox"][2] * obj["bbox"][3]} | obj
            for number, obj in enumerate(objects, start=1)
        ],
    }
    coco.createIndex()
    return coco


def _mean(values: np.ndarray) -> float | None:
    """Returns the mean of the values that are defined, or None.

    pycocotools marks the rest as -1.
    """
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None
