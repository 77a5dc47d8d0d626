"""Chooses flips, quarter turns and brightness changes, and turns boxes and keypoints to match.

Each function works on one example, or on arrays with a first axis of rows. TensorFlow traces them
too, so an `if` may test options and shapes, but never array values.
"""

from typing import NamedTuple

from beam_pipeline.config.augmentations import Augmentations
from beam_pipeline.reading.arrays import Array, Arrays, Example

# The largest change of brightness, on the scale from 0 to 255.
_MAX_BRIGHTNESS_CHANGE = 32


class Turns(NamedTuple):
    """The three steps that any flips and turns add up to, in the order in which they apply.

    Each is a random boolean, or None if the step is never taken.
    """

    # Swaps x and y, which mirrors the image along its diagonal.
    transpose: Array | None
    # Swaps top and bottom.
    vertical: Array | None
    # Swaps left and right.
    horizontal: Array | None


def choose_turns(chosen: Augmentations, is_square: bool, draws: Array) -> Turns:
    """Returns the steps that three random numbers from 0 to 1 select."""
    transpose = vertical = horizontal = None
    # A quarter turn would change the shape of an image that is not square.
    if chosen.turn and is_square:
        transpose = draws[..., 0] < 0.5
    if chosen.flip_vertical or chosen.turn:
        vertical = draws[..., 1] < 0.5
    if chosen.flip or chosen.turn:
        horizontal = draws[..., 2] < 0.5
    if chosen.turn and not chosen.flip and not chosen.flip_vertical:
        # A pure turn is an even number of mirrorings, and a transposition counts as one.
        horizontal = vertical if transpose is None else vertical != transpose
    return Turns(transpose, vertical, horizontal)


def brightness_change(xp: Arrays, draw: Array) -> Array:
    """Returns the whole number to add to each colour, as `draw` goes from 0 to 1."""
    return xp.round((2 * draw - 1) * _MAX_BRIGHTNESS_CHANGE)


def turned_annotations(xp: Arrays, example: Example, turns: Turns, mirrors: list[int]) -> Example:
    """Returns the boxes and keypoints of the turned image.

    `mirrors` has the index that each keypoint has in a mirrored image.
    """
    turned: Example = {name: example[name] for name in ("boxes", "keypoints") if name in example}
    for is_taken, axis in zip(turns, (None, 0, 1), strict=True):
        if is_taken is None:
            continue
        if "boxes" in turned:
            boxes = _mirrored_boxes(xp, turned["boxes"], axis)
            turned["boxes"] = xp.where(is_taken[..., None, None], boxes, turned["boxes"])
        if "keypoints" in turned:
            points = _mirrored_points(xp, xp.gather(turned["keypoints"], mirrors, axis=-2), axis)
            is_changed = is_taken[..., None, None, None]
            turned["keypoints"] = xp.where(is_changed, points, turned["keypoints"])
    return turned


def _mirrored_boxes(xp: Arrays, boxes: Array, axis: int | None) -> Array:
    """Returns the boxes mirrored in y for the axis 0, in x for 1, or along the diagonal."""
    if axis is None:
        return xp.gather(boxes, [1, 0, 3, 2], axis=-1)
    edges = [boxes[..., edge] for edge in range(4)]
    edges[axis], edges[axis + 2] = 1 - edges[axis + 2], 1 - edges[axis]
    # Rows of zeros are padding, and must stay zero.
    is_box = xp.reduce_any(boxes > 0, axis=-1, keepdims=True)
    return xp.where(is_box, xp.stack(edges, axis=-1), 0.0)


def _mirrored_points(xp: Arrays, points: Array, axis: int | None) -> Array:
    """Returns the keypoints mirrored in y for the axis 0, in x for 1, or along the diagonal."""
    if axis is None:
        return xp.gather(points, [1, 0, 2], axis=-1)
    columns = [points[..., column] for column in range(3)]
    is_marked = columns[2] > 0
    columns[axis] = xp.where(is_marked, 1 - columns[axis], 0.0)
    return xp.stack(columns, axis=-1)
