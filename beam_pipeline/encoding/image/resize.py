"""Applies a geometry to pixels."""

import numpy as np

from beam_pipeline.sample import geometry
from beam_pipeline.sample.geometry import Geometry, Rect
from beam_pipeline.sample.resampling import resample


def transform(
    pixels: np.ndarray,
    where: Geometry,
    interpolation: str,
    *,
    orientation: int = 1,
    shrink: int = 1,
    fill: int = 0,
) -> np.ndarray:
    """Crops, resizes, turns upright and pads height x width x channels pixels.

    They are in the file's orientation, and are turned after the resize, when there are fewer.
    """
    crop = geometry.to_file_axes(where.crop, where.source, orientation)
    crop = Rect(*(edge / shrink for edge in crop))
    resized = resample(pixels, crop, geometry.turned(where.content, orientation), interpolation)
    swap, mirror_x, mirror_y = geometry.ORIENTATIONS[orientation]
    upright = resized.swapaxes(0, 1) if swap else resized
    upright = upright[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
    if where.content == where.stored:
        return np.ascontiguousarray(upright)
    canvas = np.full((where.stored.height, where.stored.width, pixels.shape[2]), fill, np.uint8)
    left, top = where.margin
    canvas[top : top + where.content.height, left : left + where.content.width] = upright
    return canvas
