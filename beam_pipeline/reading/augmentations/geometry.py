"""Shears, translates, rotates or erases part of a row in place, together with its annotations."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image

from beam_pipeline.reading.fields import FILLERS

Row = Mapping[str, np.ndarray]

# A point on an edge still counts as inside, despite rounding errors.
_TOLERANCE = 1e-6
# COCO's visibility of a keypoint that has a position, but is hidden.
_HIDDEN = 1
# The four corners of a box, as (y, x) indices into its ymin, xmin, ymax and xmax.
_CORNERS = np.array([[0, 1], [0, 3], [2, 1], [2, 3]])


def source_matrix(name: str, amount: float, height: int, width: int) -> tuple[float, ...]:
    """Returns the affine map from an output pixel's (x, y) to its source's, as two rows of three.

    The amount is a slope for a shear, which keeps the top left corner in place. It is pixels for a
    translation, and degrees anticlockwise around the centre for a rotation.
    """
    if name == "shear_x":
        return 1, amount, 0, 0, 1, 0
    if name == "shear_y":
        return 1, 0, 0, amount, 1, 0
    if name == "translate_x":
        return 1, 0, -amount, 0, 1, 0
    if name == "translate_y":
        return 1, 0, 0, 0, 1, -amount
    cos = math.cos(math.radians(amount))
    sin = math.sin(math.radians(amount))
    x = width / 2
    y = height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def warp(row: Row, matrix: tuple[float, ...], interpolation: str, fill: int) -> None:
    """Moves the image and its annotations by a `source_matrix`.

    Uncovered pixels get the grey level `fill`, and are transparent if the image has alpha.
    """
    image = row["image"]
    height, width, channels = image.shape
    resample = Image.Resampling[interpolation.upper()]
    if channels == 1:
        _warp_pixels(image[..., 0], matrix, fill, resample)
    else:
        _warp_pixels(image, matrix, (fill, fill, fill, 0)[:channels], resample)
    if "class_mask" in row:
        _warp_pixels(row["class_mask"], matrix, FILLERS["class_mask"])
    if "masks" in row:
        for index in np.flatnonzero(row["masks"].any(axis=(1, 2))):
            _warp_pixels(row["masks"][index], matrix, 0)
    if "keypoints" in row:
        keypoints = row["keypoints"]
        points = _moved(keypoints[..., :2], matrix, height, width)
        is_inside = (np.abs(points - 0.5) <= 0.5 + _TOLERANCE).all(axis=-1)
        keypoints[..., :2] = points.clip(0, 1)
        keypoints[~is_inside | (keypoints[..., 2] == 0)] = 0
    if "boxes" in row:
        boxes = row["boxes"]
        is_box = boxes.any(axis=1)
        corners = _moved(boxes[is_box][:, _CORNERS], matrix, height, width).clip(0, 1)
        boxes[is_box] = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
        has_area = (boxes[:, 2:] > boxes[:, :2] + _TOLERANCE).all(axis=1)
        _drop_objects(row, is_box & ~has_area)


def _warp_pixels(
    pixels: np.ndarray,
    matrix: tuple[float, ...],
    fill: int | tuple[int, ...],
    resample: Image.Resampling = Image.Resampling.NEAREST,
) -> None:
    source = Image.fromarray(pixels)
    moved = source.transform(source.size, Image.Transform.AFFINE, matrix, resample, fillcolor=fill)
    pixels[...] = np.asarray(moved)


def _moved(points: np.ndarray, matrix: tuple[float, ...], height: int, width: int) -> np.ndarray:
    """Returns where points land. Each is a (y, x) pair of fractions of the image's size."""
    xx, xy, x_shift, yx, yy, y_shift = matrix
    y = points[..., 0] * height - y_shift
    x = points[..., 1] * width - x_shift
    # This inverts the matrix, whose determinant is 1 because no move changes an area.
    return np.stack([(xx * y - yx * x) / height, (yy * x - xy * y) / width], axis=-1)


def erase(row: Row, rows: slice, columns: slice, paint: np.ndarray | int) -> None:
    """Paints over a rectangle of the image's colours, as if something stood in front of it.

    Masks lose the rectangle, keypoints in it become hidden, and a box that is wholly in it is lost.
    """
    image = row["image"]
    image[rows, columns, :3] = paint
    if "class_mask" in row:
        row["class_mask"][rows, columns] = FILLERS["class_mask"]
    if "masks" in row:
        row["masks"][:, rows, columns] = 0
    height, width = image.shape[:2]
    low = (rows.start / height - _TOLERANCE, columns.start / width - _TOLERANCE)
    high = (rows.stop / height + _TOLERANCE, columns.stop / width + _TOLERANCE)
    if "keypoints" in row:
        points = row["keypoints"][..., :2]
        visibility = row["keypoints"][..., 2]
        is_covered = ((points >= low) & (points <= high)).all(axis=-1)
        visibility[is_covered & (visibility > _HIDDEN)] = _HIDDEN
    if "boxes" in row:
        boxes = row["boxes"]
        is_covered = ((boxes[:, :2] >= low) & (boxes[:, 2:] <= high)).all(axis=1)
        _drop_objects(row, is_covered & boxes.any(axis=1))


def _drop_objects(row: Row, is_lost: np.ndarray | np.bool_) -> None:
    """Makes the lost objects look like padding."""
    for name in ("boxes", "box_labels", "masks", "keypoints"):
        if name in row:
            row[name][is_lost] = FILLERS.get(name, 0)
