"""Seeded flips, quarter turns and brightness, in uint8. The decoder makes the random crop."""

import logging
import re
from collections.abc import Callable, Sequence

import tensorflow as tf

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.training.data.fields import Example

_log = logging.getLogger(__name__)

# The most that brightness moves, of 255.
_BRIGHTNESS = 32
# The axis of the rows, in each field that has pixels.
_ROW_AXES = {"image": 0, "class_mask": 0, "masks": 1}
_OTHER_SIDE = {"left": "right", "right": "left", "Left": "Right", "Right": "Left"}


def augmented(example: Example, names: Sequence[str], twins: list[int], seed: tf.Tensor) -> Example:
    draws = tf.random.stateless_uniform([4], seed)
    coins = tf.unstack(draws < 0.5)
    height, width = example["image"].shape[:2]
    # Any flips and turns come to at most a transposition and a mirror on each axis. A turn that
    # would change the shape is left out.
    transpose = coins[0] if "turn" in names and height == width else None
    vertical = coins[1] if {"flip_vertical", "turn"} & set(names) else None
    horizontal = coins[2] if {"flip", "turn"} & set(names) else None
    if "turn" in names and not {"flip", "flip_vertical"} & set(names):
        # A turn is an even number of mirrors, and a transposition is one.
        horizontal = vertical if transpose is None else vertical != transpose
    example = _maybe(transpose, example, lambda each: _transposed(each, twins))
    example = _maybe(vertical, example, lambda each: _mirrored(each, 0, twins))
    example = _maybe(horizontal, example, lambda each: _mirrored(each, 1, twins))
    if "brightness" in names:
        example = example | {"image": _brightened(example["image"], draws[3])}
    return example


def _maybe(
    coin: tf.Tensor | None, example: Example, change: Callable[[Example], Example]
) -> Example:
    return example if coin is None else tf.cond(coin, lambda: change(example), lambda: example)


def keypoint_twins(stats: Stats) -> list[int]:
    """For each keypoint, the one that it becomes in a mirror."""
    names = stats.keypoint_names
    places = {name: place for place, name in enumerate(names)}
    swapped = (re.sub("|".join(_OTHER_SIDE), lambda side: _OTHER_SIDE[side[0]], n) for n in names)
    by_name = [places.get(name, place) for place, name in enumerate(swapped)]
    if not stats.keypoint_mirrors and names[1:] and by_name == sorted(by_name):
        _log.warning(
            "Mirroring swaps no keypoints, because their left and right pairs are unknown. If they "
            "have sides, name them left_... and right_..., give a YOLO set its flip_idx, or do "
            "not flip."
        )
    return stats.keypoint_mirrors or by_name


def _mirrored(example: Example, axis: int, twins: list[int]) -> Example:
    """`axis` 0 swaps top and bottom; 1, left and right."""
    changed = {n: tf.reverse(example[n], [a + axis]) for n, a in _ROW_AXES.items() if n in example}
    if "boxes" in example:
        sides = tf.unstack(example["boxes"], 4, axis=-1)
        sides[axis], sides[axis + 2] = 1 - sides[axis + 2], 1 - sides[axis]
        real = tf.reduce_any(example["boxes"] > 0, axis=-1, keepdims=True)
        changed["boxes"] = tf.where(real, tf.stack(sides, axis=-1), 0.0)
    if "keypoints" in example:
        parts = tf.unstack(tf.gather(example["keypoints"], twins, axis=1), 3, axis=-1)
        parts[axis] = tf.where(parts[2] > 0, 1 - parts[axis], 0.0)
        changed["keypoints"] = tf.stack(parts, axis=-1)
    return example | changed


def _transposed(example: Example, twins: list[int]) -> Example:
    orders = {"image": [1, 0, 2], "class_mask": [1, 0], "masks": [0, 2, 1]}
    changed = {n: tf.transpose(example[n], order) for n, order in orders.items() if n in example}
    if "boxes" in example:
        changed["boxes"] = tf.gather(example["boxes"], [1, 0, 3, 2], axis=-1)
    if "keypoints" in example:
        points = tf.gather(example["keypoints"], twins, axis=1)
        changed["keypoints"] = tf.gather(points, [1, 0, 2], axis=-1)
    return example | changed


def _brightened(image: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
    change = tf.round((2 * draw - 1) * _BRIGHTNESS)
    up, down = (tf.cast(tf.nn.relu(step), tf.uint8) for step in (change, -change))
    colours = tf.minimum(tf.maximum(image, down), 255 - up) + (up - down)
    return tf.concat([colours[..., :3], image[..., 3:]], -1) if image.shape[-1] == 4 else colours
