"""Applies a geometry to pixels."""

import functools

import numpy as np

from beam_pipeline.encoding.image import budget
from beam_pipeline.sample import geometry
from beam_pipeline.sample.geometry import Geometry, Rect, Size
from beam_pipeline.sample.resampling import resample

_STRIP_PIXELS = 2**22


def transform(
    pixels: np.ndarray,
    where: Geometry,
    interpolation: str,
    *,
    orientation: int = 1,
    shrink: int = 1,
    fill: int = 0,
    has_alpha: bool = True,
) -> np.ndarray:
    """Crops, resizes, turns upright and pads height x width x channels pixels.

    They are in the file's orientation, and are turned after the resize, when there are fewer.
    """
    if pixels.shape[2] == 4 and not has_alpha:
        # The resizer would weigh the first three channels by the fourth.
        parts = [
            transform(part, where, interpolation, orientation=orientation, shrink=shrink, fill=fill)
            for part in np.split(pixels, [3], axis=2)
        ]
        return np.concatenate(parts, axis=2)
    crop, size = _in_file(where, orientation, shrink)
    if len(pixels) * pixels.shape[1] > budget.ORDINARY and size.height < crop.bottom - crop.top:
        pixels = _with_height(pixels, crop, size.height, interpolation)
        crop = Rect(crop.left, 0, crop.right, size.height)
    resized = resample(pixels, crop, size, interpolation)
    upright = turned_upright(resized, orientation)
    if where.content == where.stored:
        return np.ascontiguousarray(upright)
    canvas = np.full((where.stored.height, where.stored.width, pixels.shape[2]), fill, np.uint8)
    left, top = where.margin
    canvas[top : top + where.content.height, left : left + where.content.width] = upright
    return canvas


@functools.lru_cache(maxsize=1024)
def _in_file(where: Geometry, orientation: int, shrink: int) -> tuple[Rect, Size]:
    """Returns the crop in the decoded pixels, and its size when resized but not yet turned."""
    crop = geometry.to_file_axes(where.crop, where.source, orientation)
    return Rect(*(edge / shrink for edge in crop)), geometry.turned(where.content, orientation)


def turned_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Returns a view of the pixels with an EXIF orientation applied."""
    swap, mirror_x, mirror_y = geometry.ORIENTATIONS[orientation]
    turned = pixels.swapaxes(0, 1) if swap else pixels
    return turned[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def _with_height(pixels: np.ndarray, crop: Rect, height: int, interpolation: str) -> np.ndarray:
    """The resizer's first pass, a strip at a time, because it copies all that it is given twice."""
    lower = np.empty((height, *pixels.shape[1:]), np.uint8)
    step = max(1, _STRIP_PIXELS // len(pixels))
    for left in range(0, pixels.shape[1], step):
        strip = pixels[:, left : left + step]
        width = strip.shape[1]
        rows = Rect(0, crop.top, width, crop.bottom)
        lower[:, left : left + step] = resample(strip, rows, Size(width, height), interpolation)
    return lower
