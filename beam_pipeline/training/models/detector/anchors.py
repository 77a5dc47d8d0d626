"""Chooses anchors that suit a data set's boxes, and lays them out on an image."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.model_folder import ModelCard

# Level n of the feature pyramid has a stride of 2**n pixels.
MIN_LEVEL = 3
# The backbone's own last level.
BACKBONE_LEVEL = 5
# The last level that RetinaNet may add above the backbone.
_MAX_LEVEL = 7
# Each position of a level has an anchor for every scale and aspect ratio.
_SCALES = 3
_ASPECT_RATIOS = np.array([0.5, 1.0, 2.0], "float32")
PER_POSITION = _SCALES * len(_ASPECT_RATIOS)
# With smaller anchors, boxes would fall between neighbouring anchors.
_MIN_SIDE_IN_STRIDES = 2.0
# This is RetinaNet's own size of anchor.
_MAX_SIDE_IN_STRIDES = 4.0


def padded(size: Size) -> Size:
    """Returns the size with each side rounded up to a multiple of the backbone's last stride.

    The pyramid adds each level to the one below it, so the sides must halve evenly.
    """
    stride = 2**BACKBONE_LEVEL
    return Size(*(math.ceil(side / stride) * stride for side in size))


class Anchors(NamedTuple):
    """The two settings that determine all of a detector's anchors."""

    # The side of the smallest anchor of each level, as a multiple of the level's stride.
    side_in_strides: float
    max_level: int

    @classmethod
    def fitted(cls, box_sides: Sequence[float]) -> Self:
        """Returns anchors that cover both the small and the large boxes, on the fewest levels."""
        small, large = np.percentile(box_sides, [5, 99])
        side = round(
            float(np.clip(small / 2**MIN_LEVEL, _MIN_SIDE_IN_STRIDES, _MAX_SIDE_IN_STRIDES)), 2
        )
        # The side of the largest box that a level matches, in strides. A square box still matches
        # an anchor of half its area, hence the square root of 2.
        reach = side * 2 ** (1 - 1 / _SCALES) * 2**0.5
        level_needed = np.ceil(np.log2(large / reach))
        return cls(side, int(np.clip(level_needed, BACKBONE_LEVEL, _MAX_LEVEL)))

    @classmethod
    def for_model(cls, card: ModelCard, model: Any) -> Self:
        """Returns the anchors that a saved model was trained with."""
        if card.format_version > 1:
            return cls(**card.details["anchors"])
        # A model of the first format version keeps these settings in one of its layers.
        generator = model.get_layer("retinanet").anchor_generator
        return cls(generator.anchor_size, generator.max_level)

    def corners(self, size: Size) -> np.ndarray:
        """Returns each anchor's x0, y0, x1, y1, in whole pixels of an image of this size.

        There is one row for each of the model's predictions, in the same order.
        """
        width, height = padded(size)
        scales = 2 ** (np.arange(_SCALES) / _SCALES)
        stretch = np.sqrt(_ASPECT_RATIOS)
        levels = []
        for level in range(MIN_LEVEL, self.max_level + 1):
            stride = 2**level
            sides = np.floor(stride * self.side_in_strides * scales).astype("float32")
            widths = np.outer(1 / stretch, sides).ravel()
            heights = np.outer(stretch, sides).ravel()
            half_sides = np.c_[widths, heights] / 2
            offsets = np.c_[-half_sides, half_sides].round()
            ys, xs = np.mgrid[0:height:stride, 0:width:stride].reshape(2, -1, 1)
            centres = np.stack([xs, ys, xs, ys], -1)
            levels.append(centres + offsets)
        return np.concatenate(levels).reshape(-1, 4).astype("float32")
