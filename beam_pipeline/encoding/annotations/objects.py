"""Builds the `image/object/` features of one record: boxes, labels, masks and keypoints.

Boxes are plain tuples of left, top, right and bottom, as fractions of the upright source image
or of the stored image. The *window* is the part of the source image that the crop keeps.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beam_pipeline.dataset import keys
from beam_pipeline.encoding.annotations import masks
from beam_pipeline.sample import Box, frames
from beam_pipeline.sample.frames import Corners, Frame
from beam_pipeline.sample.geometry import Geometry
from beam_pipeline.sample.masks import segment_of
from beam_pipeline.sample.schema import Schema

_WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)
# The features that have one value for each object, in the order of a row in `object_features`.
_OBJECT_KEYS = (
    *keys.BOX_CORNERS,
    keys.OBJECT_LABEL,
    keys.OBJECT_TEXT,
    keys.OBJECT_AREA,
    keys.OBJECT_IS_CROWD,
    keys.OBJECT_DIFFICULT,
)
# Less than this share of a side is a rounding error, of a label file's six digits or of a float32.
_ROUNDING = 2e-6


def object_features(
    instances: tuple[Box, ...],
    frame: Frame,
    geometry: Geometry,
    schema: Schema,
    segments: np.ndarray | None = None,
) -> tuple[dict[str, Sequence[Any]], Counter[str]]:
    """Returns the features of the objects that the stored image shows, and counts for `WriteStats`.

    Boxes are clipped to the crop, and objects outside it are left out. `segments` has the segment
    id of each pixel, if the objects' masks come from a panoptic PNG.
    """
    counts = Counter({"boxes/read": len(instances)})
    window = geometry.window
    to_stored = geometry.to_stored()
    # The rows are plain tuples, because named ones would cost a call for each box.
    rows = []
    mask_pngs = []
    keypoints = []
    for instance in instances:
        full_box = frame.box(instance)
        if frames.is_implausible(instance, frame, full_box):
            counts["boxes/implausible"] += 1
        visible_box = _visible_part(instance, full_box, window, counts)
        if visible_box is None:
            continue
        counts[f"object/{instance.label}"] += 1
        left, top, right, bottom = visible_box
        stored_box = to_stored(left, top) + to_stored(right, bottom)
        visible_share = _area(visible_box) / _area(full_box)
        area = _stored_area(instance, frame, stored_box, geometry, window, visible_share)
        if schema.masks:
            mask = _stored_mask(instance, frame, geometry, segments)
            counts["repair/object_without_mask"] += 0 if instance.mask else 1
            counts["held/masks"] += 1 if instance.mask else 0
            if instance.mask and (instance.area is None or visible_box != full_box):
                area = float(np.count_nonzero(mask))
            mask_pngs.append(masks.as_png(mask))
        if schema.keypoints:
            keypoints += _keypoints(instance, frame, window, to_stored, schema.keypoints, counts)
        class_id = schema.object_ids[schema.class_index[instance.label]]
        is_crowd = int(instance.crowd)
        is_difficult = int(instance.difficult)
        rows.append((*stored_box, class_id, instance.label, area, is_crowd, is_difficult))

    features = _transpose(_OBJECT_KEYS, rows) | _transpose(keys.KEYPOINTS, keypoints)
    if mask_pngs:
        features[keys.OBJECT_MASK] = mask_pngs
    return features, counts


def _transpose(names: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> dict[str, Sequence[Any]]:
    """Returns the columns of the rows under the given names, or nothing if there are no rows."""
    if not rows:
        return {}
    columns = zip(*rows, strict=True)
    return dict(zip(names, columns, strict=True))


def _visible_part(
    instance: Box, full_box: Corners, window: Corners, counts: Counter[str]
) -> Corners | None:
    """Returns the part of a box inside the window, or None. Adds any repair to `counts`."""
    visible_box = _intersection(full_box, window)
    if _is_empty(visible_box):
        if _is_empty(full_box):
            reason = "without_area"
        elif _is_empty(_intersection(full_box, _WHOLE_IMAGE)):
            reason = "outside_image"
        else:
            reason = "cropped"
        counts[f"repair/object_left_out_{reason}"] += 1
        return None
    left, top, right, bottom = instance.box
    if left > right or top > bottom:
        counts["repair/box_corners_swapped"] += 1
    if visible_box != full_box and (min(full_box) < -_ROUNDING or max(full_box) > 1 + _ROUNDING):
        counts["repair/box_clipped"] += 1
    return visible_box


def _intersection(a: Corners, b: Corners) -> Corners:
    """Returns the overlap of two boxes. Its corners are out of order if the boxes lie apart."""
    # Most boxes lie inside the window, and are spared the four calls.
    if a[0] >= b[0] and a[1] >= b[1] and a[2] <= b[2] and a[3] <= b[3]:
        return a
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def _is_empty(box: Corners) -> bool:
    return box[2] - box[0] < _ROUNDING or box[3] - box[1] < _ROUNDING


def _area(box: Corners) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _stored_area(
    instance: Box,
    frame: Frame,
    stored_box: Corners,
    geometry: Geometry,
    window: Corners,
    visible_share: float,
) -> float:
    """Returns an object's area in stored pixels: its annotated area scaled, or else its box's."""
    if instance.area is None:
        return _area(stored_box) * geometry.stored.width * geometry.stored.height
    share_of_image = instance.area / (frame.size.width * frame.size.height)
    uncropped_pixels = geometry.content.width * geometry.content.height / _area(window)
    return share_of_image * uncropped_pixels * visible_share


def _stored_mask(
    instance: Box, frame: Frame, geometry: Geometry, segments: np.ndarray | None
) -> np.ndarray:
    """Returns an object's mask at the stored size. It is all zero if the object has none."""
    if not instance.mask:
        return np.zeros((geometry.stored.height, geometry.stored.width), np.uint8)
    if segments is not None:
        segment_id = segment_of(instance.mask)
        if segment_id is not None:
            return masks.fit_to_image(segments == segment_id, frame.orientation, geometry)
    drawn = masks.draw(instance.mask, frame, instance.relative)
    return masks.fit_to_image(drawn, frame.orientation, geometry)


def _keypoints(
    instance: Box,
    frame: Frame,
    window: Corners,
    to_stored: Callable[[float, float], tuple[float, float]],
    length: int,
    counts: Counter[str],
) -> list[tuple[float, float, int]]:
    """Returns `length` triples of x, y and visibility. Absent or cropped keypoints are all zero."""
    points = [(0.0, 0.0, 0)] * length
    left, top, right, bottom = window
    for index in range(len(instance.keypoints) // 3):
        x, y, visibility = instance.keypoints[3 * index : 3 * index + 3]
        if visibility:
            x, y = frame.point(x, y, instance.relative)
            if left <= x <= right and top <= y <= bottom:
                points[index] = (*to_stored(x, y), int(visibility))
            else:
                counts["repair/keypoint_left_out"] += 1
    return points
