"""Augments uint8 images with flips, quarter turns and brightness changes.

The random crop is not here, because the decoder makes it. TensorFlow traces this code too, so any
choice that depends on a random number goes through `xp.cond`.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.reading.arrays import Array, Arrays, Example
from beam_pipeline.reading.sides import mirror_indices

_log = logging.getLogger(__name__)

# The largest change of brightness, on the scale from 0 to 255.
_MAX_BRIGHTNESS_CHANGE = 32
# For each field that has pixels: the axis of its rows, and the axis order that transposes it.
_ROW_AXES = {"image": 0, "class_mask": 0, "masks": 1}
_TRANSPOSED_AXES = {"image": [1, 0, 2], "class_mask": [1, 0], "masks": [0, 2, 1]}
_FLIPS = {"flip", "flip_vertical"}


def mirrored_keypoints(stats: Stats) -> list[int] | None:
    """Returns, for each keypoint, the index of the keypoint that it becomes in a mirrored image.

    If there are several keypoints and no known pairs, this logs a warning and returns None.
    """
    if stats.keypoint_mirrors:
        return stats.keypoint_mirrors
    names = stats.keypoint_names
    mirrors = mirror_indices(names)
    has_no_pairs = mirrors == sorted(mirrors)
    if len(names) > 1 and has_no_pairs:
        _log.warning(
            "The images are not flipped, because the keypoints' left and right pairs are unknown. "
            "To flip them, name the pairs left_... and right_..., or give a YOLO set its flip_idx."
        )
        return None
    return mirrors


@dataclass(frozen=True)
class Augmenter:
    """A function that augments a decoded example, and moves its annotations with the image."""

    xp: Arrays
    # The augmentations to apply, such as "flip".
    names: Sequence[str]
    # The index that each keypoint has in a mirrored image. None turns flips off, because they
    # would put keypoints on the wrong side.
    keypoint_mirrors: list[int] | None

    def __call__(self, example: Example, draws: Array) -> Example:
        """Returns the augmented example. `draws` holds four random numbers from 0 to 1."""
        names = set(self.names)
        if self.keypoint_mirrors is None:
            names -= _FLIPS
        height, width = example["image"].shape[:2]
        # Any flips and turns add up to at most one transposition and one mirroring on each axis.
        # Each of these three is a random boolean, or None if the step is never taken.
        transpose = vertical = horizontal = None
        # A quarter turn would change the shape of an image that is not square.
        if "turn" in names and height == width:
            transpose = draws[0] < 0.5
        if "flip_vertical" in names or "turn" in names:
            vertical = draws[1] < 0.5
        if "flip" in names or "turn" in names:
            horizontal = draws[2] < 0.5
        if "turn" in names and not _FLIPS & names:
            # A pure turn is an even number of mirrorings, and a transposition counts as one.
            horizontal = vertical if transpose is None else vertical != transpose
        example = self._apply_if(transpose, example, self._transposed)
        example = self._apply_if(vertical, example, lambda fields: self._mirrored(fields, 0))
        example = self._apply_if(horizontal, example, lambda fields: self._mirrored(fields, 1))
        if "brightness" in names:
            example = example | {"image": self._brightened(example["image"], draws[3])}
        return example

    def _apply_if(
        self, condition: Array | None, example: Example, change: Callable[[Example], Example]
    ) -> Example:
        if condition is None:
            return example
        return self.xp.cond(condition, lambda: change(example), lambda: example)

    def _mirrored(self, example: Example, axis: int) -> Example:
        """Returns the example mirrored. Axis 0 swaps top and bottom, and axis 1 left and right."""
        xp = self.xp
        pixel_fields = _ROW_AXES.keys() & example.keys()
        changed = {name: xp.mirror(example[name], _ROW_AXES[name] + axis) for name in pixel_fields}
        if "boxes" in example:
            edges = [example["boxes"][:, edge] for edge in range(4)]
            low = edges[axis]
            high = edges[axis + 2]
            edges[axis] = 1 - high
            edges[axis + 2] = 1 - low
            # Rows of zeros are padding, and must stay zero.
            is_box = xp.reduce_any(example["boxes"] > 0, axis=-1, keepdims=True)
            changed["boxes"] = xp.where(is_box, xp.stack(edges, axis=-1), 0.0)
        if "keypoints" in example:
            points = self._swap_left_and_right(example["keypoints"])
            columns = [points[..., column] for column in range(3)]
            is_marked = columns[2] > 0
            columns[axis] = xp.where(is_marked, 1 - columns[axis], 0.0)
            changed["keypoints"] = xp.stack(columns, axis=-1)
        return example | changed

    def _transposed(self, example: Example) -> Example:
        """Returns the example with x and y swapped, which mirrors it along its diagonal."""
        xp = self.xp
        pixel_fields = _TRANSPOSED_AXES.keys() & example.keys()
        changed = {
            name: xp.transpose(example[name], _TRANSPOSED_AXES[name]) for name in pixel_fields
        }
        if "boxes" in example:
            changed["boxes"] = xp.gather(example["boxes"], [1, 0, 3, 2], axis=-1)
        if "keypoints" in example:
            points = self._swap_left_and_right(example["keypoints"])
            changed["keypoints"] = xp.gather(points, [1, 0, 2], axis=-1)
        return example | changed

    def _swap_left_and_right(self, keypoints: Array) -> Array:
        if self.keypoint_mirrors is None:
            return keypoints
        return self.xp.gather(keypoints, self.keypoint_mirrors, axis=1)

    def _brightened(self, image: Array, draw: Array) -> Array:
        """Returns the image made darker or brighter, as `draw` goes from 0 to 1."""
        xp = self.xp
        change = xp.round((2 * draw - 1) * _MAX_BRIGHTNESS_CHANGE)
        brightened = xp.add_saturating(image, change)
        if image.shape[-1] == 4:
            # The alpha channel stays as it was.
            return xp.concat([brightened[..., :3], image[..., 3:]], -1)
        return brightened
