"""Gives an image's objects the form that the user asks for: their coordinates, and no padding.

This is the last step before a user's transform. All earlier steps work on padded arrays, whose
coordinates are fractions of the image's size with y before x.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_pipeline.errors import UsageError
from beam_pipeline.reading.arrays import Array, Arrays, Example

_ORDERS = ("xyxy", "xywh", "cxcywh", "yxyx")
_RELATIVE = "rel_"


class BoxFormat(NamedTuple):
    """What the four numbers of a box mean. Keypoints have the same unit and order of axes."""

    order: str
    in_pixels: bool


STORED_FORMAT = BoxFormat("yxyx", in_pixels=False)


def parse_box_format(name: Any) -> BoxFormat:
    """Returns the format for a `box_format` argument, or raises a `UsageError`."""
    if name is None:
        return STORED_FORMAT
    if not isinstance(name, str) or name.removeprefix(_RELATIVE) not in _ORDERS:
        raise UsageError(
            f"box_format cannot be {name!r}.\nChoose xyxy, xywh, cxcywh or yxyx for pixels. For "
            f"fractions of the image's size, put {_RELATIVE} in front, as in {_RELATIVE}cxcywh."
        )
    return BoxFormat(name.removeprefix(_RELATIVE), in_pixels=not name.startswith(_RELATIVE))


def formatted(xp: Arrays, example: Example, box_format: BoxFormat, sides: Sequence[int]) -> Example:
    """Returns the boxes and keypoints in a format, for an image of this height and width.

    It takes one example, or arrays with a first axis of rows. Padding stays zero.
    """
    result: Example = {}
    if box_format == STORED_FORMAT:
        return result
    height, width = sides if box_format.in_pixels else (1, 1)
    if "boxes" in example:
        corners = example["boxes"] * xp.floats([height, width, height, width])
        result["boxes"] = xp.stack(_box_numbers(corners, box_format.order), axis=-1)
    if "keypoints" in example:
        points = example["keypoints"] * xp.floats([height, width, 1])
        if box_format.order != "yxyx":
            points = xp.gather(points, [1, 0, 2], axis=-1)
        result["keypoints"] = points
    return result


def _box_numbers(corners: Array, order: str) -> list[Array]:
    top, left, bottom, right = [corners[..., edge] for edge in range(4)]
    if order == "xyxy":
        return [left, top, right, bottom]
    if order == "xywh":
        return [left, top, right - left, bottom - top]
    if order == "cxcywh":
        return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    return [top, left, bottom, right]


def is_object(boxes: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    """Returns which formatted boxes have an area. The others are padding, or were cropped away."""
    sizes = boxes[..., 2:]
    if box_format.order in ("xyxy", "yxyx"):
        sizes = sizes - boxes[..., :2]
    return (sizes[..., 0] > 0) & (sizes[..., 1] > 0)
