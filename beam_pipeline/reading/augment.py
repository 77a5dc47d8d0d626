"""Flips, quarter turns and brightness, in uint8. The decoder makes the random crop."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.reading.arrays import Array, Arrays, Example
from beam_pipeline.reading.sides import mirror_places

_log = logging.getLogger(__name__)

# The most that brightness moves, of 255.
_BRIGHTNESS = 32
# The axis of the rows, in each field that has pixels.
_ROW_AXES = {"image": 0, "class_mask": 0, "masks": 1}


def mirrored_keypoints(stats: Stats) -> list[int] | None:
    """Returns the keypoint that each one becomes in a mirror, or None if that is unknown."""
    if stats.keypoint_mirrors:
        return stats.keypoint_mirrors
    names = stats.keypoint_names
    twins = mirror_places(names)
    if len(names) > 1 and twins == sorted(twins):
        _log.warning(
            "The images are not flipped, because the keypoints' left and right pairs are unknown. "
            "To flip them, name the pairs left_... and right_..., or give a YOLO set its flip_idx."
        )
        return None
    return twins


@dataclass(frozen=True)
class Augmenter:
    xp: Arrays
    names: Sequence[str]
    # With None, a mirror would put keypoints on the wrong side, so there are no flips.
    twins: list[int] | None

    def __call__(self, example: Example, draws: Array) -> Example:
        """`draws` are four numbers from 0 to 1."""
        names, coins = set(self.names), [draws[number] < 0.5 for number in range(3)]
        if self.twins is None:
            names -= {"flip", "flip_vertical"}
        height, width = example["image"].shape[:2]
        # Any flips and turns come to at most a transposition and a mirror on each axis. A turn
        # that would change the shape is left out.
        transpose = coins[0] if "turn" in names and height == width else None
        vertical = coins[1] if {"flip_vertical", "turn"} & names else None
        horizontal = coins[2] if {"flip", "turn"} & names else None
        if "turn" in names and not {"flip", "flip_vertical"} & names:
            # A turn is an even number of mirrors, and a transposition is one.
            horizontal = vertical if transpose is None else vertical != transpose
        example = self._maybe(transpose, example, self._transposed)
        example = self._maybe(vertical, example, lambda each: self._mirrored(each, 0))
        example = self._maybe(horizontal, example, lambda each: self._mirrored(each, 1))
        if "brightness" in names:
            example = example | {"image": self._brightened(example["image"], draws[3])}
        return example

    def _maybe(
        self, coin: Array | None, example: Example, change: Callable[[Example], Example]
    ) -> Example:
        if coin is None:
            return example
        return self.xp.cond(coin, lambda: change(example), lambda: example)

    def _mirrored(self, example: Example, axis: int) -> Example:
        """`axis` 0 swaps top and bottom; 1, left and right."""
        xp, pictures = self.xp, _ROW_AXES.keys() & example.keys()
        changed = {name: xp.mirror(example[name], _ROW_AXES[name] + axis) for name in pictures}
        if "boxes" in example:
            sides = [example["boxes"][:, side] for side in range(4)]
            sides[axis], sides[axis + 2] = 1 - sides[axis + 2], 1 - sides[axis]
            real = xp.reduce_any(example["boxes"] > 0, axis=-1, keepdims=True)
            changed["boxes"] = xp.where(real, xp.stack(sides, axis=-1), 0.0)
        if "keypoints" in example:
            points = self._swapped(example["keypoints"])
            parts = [points[..., part] for part in range(3)]
            parts[axis] = xp.where(parts[2] > 0, 1 - parts[axis], 0.0)
            changed["keypoints"] = xp.stack(parts, axis=-1)
        return example | changed

    def _transposed(self, example: Example) -> Example:
        xp, orders = self.xp, {"image": [1, 0, 2], "class_mask": [1, 0], "masks": [0, 2, 1]}
        changed = {n: xp.transpose(example[n], orders[n]) for n in orders.keys() & example.keys()}
        if "boxes" in example:
            changed["boxes"] = xp.gather(example["boxes"], [1, 0, 3, 2], axis=-1)
        if "keypoints" in example:
            points = self._swapped(example["keypoints"])
            changed["keypoints"] = xp.gather(points, [1, 0, 2], axis=-1)
        return example | changed

    def _swapped(self, keypoints: Array) -> Array:
        if self.twins is None:
            return keypoints
        return self.xp.gather(keypoints, self.twins, axis=1)

    def _brightened(self, image: Array, draw: Array) -> Array:
        xp = self.xp
        colours = xp.add_saturating(image, xp.round((2 * draw - 1) * _BRIGHTNESS))
        return (
            xp.concat([colours[..., :3], image[..., 3:]], -1) if image.shape[-1] == 4 else colours
        )
