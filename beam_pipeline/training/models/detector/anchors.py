"""Anchors that suit a data set's boxes. Corners are x0, y0, x1, y1 in the model's pixels."""

from collections.abc import Sequence
from typing import Any

import keras
import keras_hub
import numpy as np

MIN_LEVEL = 3
# The backbone's own last level, and the last that RetinaNet adds above it.
BACKBONE_LEVEL, _MAX_LEVEL = 5, 7
_SCALES = 3
_ASPECT_RATIOS = [0.5, 1.0, 2.0]
# An anchor's side, in strides. 4 is RetinaNet's; under 2, boxes fall between neighbours.
_SMALLEST, _LARGEST = 2.0, 4.0


def fitted_generator(box_sides: Sequence[float]) -> Any:
    """Anchors from the small boxes' side to the large ones', on as few levels as that takes."""
    small, large = np.percentile(box_sides, [5, 99])
    size = round(float(np.clip(small / 2**MIN_LEVEL, _SMALLEST, _LARGEST)), 2)
    # A square matches an anchor of half its area, hence the root.
    reach = size * 2 ** (1 - 1 / _SCALES) * 2**0.5
    level = int(np.clip(np.ceil(np.log2(large / reach)), BACKBONE_LEVEL, _MAX_LEVEL))
    return _generator(MIN_LEVEL, level, _SCALES, _ASPECT_RATIOS, size)


def anchor_corners(generator: Any, height: int, width: int) -> np.ndarray:
    """One row for each of the model's predictions on an image of this size."""
    shapes = generator.num_scales, generator.aspect_ratios, generator.anchor_size
    levels = []
    for level in range(generator.min_level, generator.max_level + 1):
        # keras-hub takes a level's stride from the image's size, which is wrong unless it divides.
        stride = 2 ** max(level, BACKBONE_LEVEL)
        canvas = np.zeros((height + -height % stride, width + -width % stride, 1), "float32")
        levels += _generator(level, level, *shapes)(canvas).values()
    return np.concatenate([keras.ops.convert_to_numpy(corners) for corners in levels])


def _generator(first: int, last: int, scales: int, ratios: list[float], size: float) -> Any:
    return keras_hub.layers.AnchorGenerator(
        "xyxy", first, last, scales, list(ratios), size, dtype="float32"
    )
