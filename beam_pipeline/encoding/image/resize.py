"""Crops, resizes, rotates and pads pixels as a `Geometry` prescribes."""

import functools

import numpy as np

from beam_pipeline.encoding.image import budget
from beam_pipeline.sample.geometry import (
    ORIENTATIONS,
    Geometry,
    Rect,
    Size,
    oriented_size,
    to_file_axes,
)
from beam_pipeline.sample.resampling import resample, with_padding

_STRIP_PIXELS = 2**22


def transform(
    pixels: np.ndarray,
    geometry: Geometry,
    interpolation: str,
    *,
    orientation: int = 1,
    shrink: int = 1,
    fill: int = 0,
    has_alpha: bool = True,
) -> np.ndarray:
    """Returns the pixels cropped, resized, turned upright and padded to the stored size.

    Args:
        pixels: Height x width x channels, in the file's orientation.
        geometry: The crop and the sizes, all in terms of the upright image.
        interpolation: The name of the resampling filter.
        orientation: The EXIF orientation. It is applied after the resize, to fewer pixels.
        shrink: The factor by which the decoder has already reduced each side.
        fill: The value of the padding.
        has_alpha: Whether a fourth channel is transparency, rather than data.
    """
    if pixels.shape[2] == 4 and not has_alpha:
        # The resizer would weight the first three channels by the fourth.
        parts = [
            transform(
                part, geometry, interpolation, orientation=orientation, shrink=shrink, fill=fill
            )
            for part in np.split(pixels, [3], axis=2)
        ]
        return np.concatenate(parts, axis=2)

    crop, size = _crop_and_size_in_file(geometry, orientation, shrink)
    is_huge = len(pixels) * pixels.shape[1] > budget.MAX_ORDINARY_PIXELS
    would_be_copied = with_padding(pixels) is pixels
    if is_huge and would_be_copied and size.height < crop.bottom - crop.top:
        pixels = _reduce_height_in_strips(pixels, crop, size.height, interpolation)
        crop = Rect(crop.left, 0, crop.right, size.height)
    channels = pixels.shape[2]
    resized = with_padding(resample(pixels, crop, size, interpolation))
    upright = turn_upright(resized, orientation)
    if geometry.content == geometry.stored:
        return np.ascontiguousarray(upright)[..., :channels]

    canvas_shape = (geometry.stored.height, geometry.stored.width, resized.shape[2])
    canvas = np.full(canvas_shape, fill, np.uint8)
    left, top = geometry.margin
    canvas[top : top + geometry.content.height, left : left + geometry.content.width] = upright
    return canvas[..., :channels]


@functools.lru_cache(maxsize=1024)
def _crop_and_size_in_file(geometry: Geometry, orientation: int, shrink: int) -> tuple[Rect, Size]:
    """Returns the crop in the decoded pixels, and its size when resized but not yet turned."""
    full_size_crop = to_file_axes(geometry.crop, geometry.source, orientation)
    crop = Rect(*(edge / shrink for edge in full_size_crop))
    return crop, oriented_size(geometry.content, orientation)


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Returns a view of the pixels with an EXIF orientation applied."""
    swap, mirror_x, mirror_y = ORIENTATIONS[orientation]
    if swap:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if mirror_y else 1
    column_step = -1 if mirror_x else 1
    return pixels[::row_step, ::column_step]


def _reduce_height_in_strips(
    pixels: np.ndarray, crop: Rect, height: int, interpolation: str
) -> np.ndarray:
    """Returns the cropped rows resized to `height`, at their full width.

    This is the resizer's own first pass. Doing it a strip of columns at a time saves memory,
    because the resizer makes two copies of its input.
    """
    reduced = np.empty((height, *pixels.shape[1:]), np.uint8)
    step = max(1, _STRIP_PIXELS // len(pixels))
    for left in range(0, pixels.shape[1], step):
        strip = pixels[:, left : left + step]
        width = strip.shape[1]
        rows = Rect(0, crop.top, width, crop.bottom)
        reduced[:, left : left + step] = resample(strip, rows, Size(width, height), interpolation)
    return reduced
