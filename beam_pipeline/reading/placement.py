"""Chooses which window of an image to keep, and moves boxes and keypoints with it.

The functions that take `xp` work on one example, or on arrays with a first axis of rows. TensorFlow
traces them too, so an `if` in them may test options and shapes, but never array values.
"""

from typing import NamedTuple

import numpy as np

from beam_pipeline.config.augmentations import ResizedCrop
from beam_pipeline.reading.arrays import Array, Arrays, Example
from beam_pipeline.reading.fields import FILLERS
from beam_pipeline.reading.recipe import Recipe

# The augmentation "crop" keeps at least this share of each side.
_SMALLEST_CROP = 0.75
# A keypoint on the image's edge still counts as inside, despite rounding errors.
_EDGE_TOLERANCE = 1e-6
# `resized_crop` draws this many shapes, and takes the first that fits in the image.
_TRIES = 10
# It needs two random numbers for each shape, and two for the window's position.
RESIZED_CROP_DRAWS = 2 * _TRIES + 2


class Placement(NamedTuple):
    """A window of the stored image, and where that window lands in the output image.

    Each field's last axis is a (y, x) pair. All but `scale` and `shift` are whole pixels.
    """

    # The size of the stored image.
    stored: Array
    # The window's top left corner in the stored image.
    corner: Array
    # The window's size in the stored image.
    window: Array
    # The window's size after resizing.
    scaled: Array
    # The padding above and to the left of the resized window.
    margin: Array
    # A point of the stored image lands at `point * scale + shift`.
    scale: Array
    shift: Array


def place(xp: Arrays, recipe: Recipe, stored: Array, draws: Array) -> Placement:
    """Returns which window to keep of an image of size `stored`, and where that window lands.

    For the augmentation "crop", the three `draws` choose the window's size, its y and its x.
    Otherwise the window is centred.
    """
    target = xp.floats(recipe.sides)
    window = xp.floats(stored)
    if recipe.fit == "crop":
        # This is the largest window that has the target's aspect ratio.
        window = target * xp.reduce_min(window / target, axis=-1, keepdims=True)
    if recipe.augmentations.crop:
        window = window * (_SMALLEST_CROP + (1 - _SMALLEST_CROP) * draws[..., :1])
        position = draws[..., 1:]
    else:
        window = window * recipe.crop_fraction
        position = xp.floats([0.5, 0.5])
    window = xp.minimum(_whole_pixels(xp, window), stored)

    slack = stored - window
    # The cast rounds down, so adding almost 1 lets the window reach the far edge too.
    corner = xp.cast(position * (xp.floats(slack) + 0.99), "int32")
    corner = xp.minimum(slack, corner)

    sides = xp.cast(recipe.sides, "int32")
    scaled = sides
    if recipe.fit == "pad":
        factor = xp.reduce_min(target / xp.floats(window), axis=-1, keepdims=True)
        scaled = _whole_pixels(xp, xp.floats(window) * factor)
    margin = (sides - scaled) // 2
    scale = xp.floats(scaled) / xp.floats(window)
    shift = xp.floats(margin) - xp.floats(corner) * scale
    return Placement(
        stored=stored,
        corner=corner,
        window=window,
        scaled=scaled,
        margin=margin,
        scale=scale,
        shift=shift,
    )


def _whole_pixels(xp: Arrays, lengths: Array) -> Array:
    """Returns the lengths rounded to int32 values of at least 1."""
    return xp.maximum(1, xp.cast(xp.round(lengths), "int32"))


def place_resized_crop(
    parameters: ResizedCrop, sides: list[int], stored: np.ndarray, draws: np.ndarray
) -> Placement:
    """Returns a random window for each row of `stored`, which is stretched to fill `sides`.

    A window's share of the area is uniform in `scale`, and the logarithm of its aspect ratio is
    uniform in that of `ratio`. If no try fits, it is the largest centred window of such a ratio.
    """
    draws = draws.astype(np.float64)
    least, most = parameters.scale
    shares = least + (most - least) * draws[:, :_TRIES]
    areas = shares * stored.prod(axis=1, keepdims=True)
    narrowest, widest = parameters.ratio
    ratios = narrowest * (widest / narrowest) ** draws[:, _TRIES : 2 * _TRIES]
    tries = np.sqrt(np.stack([areas / ratios, areas * ratios], axis=-1)).round()
    fits = ((tries >= 1) & (tries <= stored[:, None])).all(axis=-1)
    window = tries[np.arange(len(stored)), fits.argmax(axis=1)]
    corner = np.floor(draws[:, -2:] * (stored - window + 1))

    is_found = fits.any(axis=1, keepdims=True)
    if not is_found.all():
        longest = stored[:, ::-1] * [1 / narrowest, widest]
        largest = np.clip(longest.round(), 1, stored)
        window = np.where(is_found, window, largest)
        corner = np.where(is_found, corner, (stored - largest) // 2)

    scale = sides / window
    return Placement(
        stored=stored,
        corner=corner.astype(np.int32),
        window=window.astype(np.int32),
        scaled=np.array(sides, np.int32),
        margin=np.zeros(2, np.int32),
        scale=scale.astype(np.float32),
        shift=(-corner * scale).astype(np.float32),
    )


def moved_annotations(
    xp: Arrays, example: Example, placement: Placement, sides: list[int]
) -> Example:
    """Returns the fields that depend on the placement, in the output image's coordinates.

    Boxes and keypoints that the window loses become zeros, like padding.
    """
    moved = {}
    target = xp.floats(sides)
    # Boxes and keypoints are fractions of the image's size, so these two are as well.
    scale = xp.floats(placement.stored) * placement.scale / target
    shift = placement.shift / target

    def for_each_edge(pair: Array) -> Array:
        return xp.concat([pair, pair], axis=-1)[..., None, :]

    if "boxes" in example:
        top_left = xp.floats(placement.margin) / target
        bottom_right = xp.floats(placement.margin + placement.scaled) / target
        boxes = example["boxes"] * for_each_edge(scale) + for_each_edge(shift)
        boxes = xp.minimum(xp.maximum(boxes, for_each_edge(top_left)), for_each_edge(bottom_right))
        is_visible = xp.reduce_all(boxes[..., 2:] > boxes[..., :2], axis=-1)
        moved["boxes"] = xp.where(is_visible[..., None], boxes, 0.0)
        if "box_labels" in example:
            no_label = FILLERS["box_labels"]
            moved["box_labels"] = xp.where(is_visible, example["box_labels"], no_label)
    if "keypoints" in example:
        points = example["keypoints"][..., :2] * scale[..., None, None, :]
        points = points + shift[..., None, None, :]
        visibility = example["keypoints"][..., 2:]
        from_centre = xp.abs(points - 0.5)
        is_inside = xp.reduce_all(from_centre <= 0.5 + _EDGE_TOLERANCE, axis=-1, keepdims=True)
        points = xp.concat([points, visibility], axis=-1)
        moved["keypoints"] = xp.where(is_inside & (visibility > 0), points, 0.0)
    if "area" in example:
        moved["area"] = example["area"] * xp.reduce_prod(placement.scale, axis=-1, keepdims=True)
    # These two fields are (x, y) pairs, so the placement's pairs are reversed.
    if "scale" in example:
        moved["scale"] = example["scale"] * placement.scale[..., ::-1]
    if "offset" in example:
        scaled_offset = example["offset"] * placement.scale[..., ::-1]
        moved["offset"] = scaled_offset + placement.shift[..., ::-1]
    return moved
