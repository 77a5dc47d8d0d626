"""Measures `Looks` on pixels that are decoded already.

The hash may never change, or no data set could be audited against an earlier one.
"""

import base64

import numpy as np

from beam_pipeline.dataset.looks import GREY, Looks
from beam_pipeline.sample import geometry
from beam_pipeline.sample.resampling import shrink

SHARPNESS_WIDTH = 128
_SIDE, _COLOUR_SIDE, _MOST_ROWS = 32, 8, 128
# Frequencies 1 to 16.
_DCT = np.cos(np.pi * np.outer(np.arange(1, 17), np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
_CELLS = np.kron(np.eye(_COLOUR_SIDE), np.full(_SIDE // _COLOUR_SIDE, _COLOUR_SIDE / _SIDE)).astype(
    np.float32
)
_QUARTERS = np.kron(np.eye(_SIDE), np.full((SHARPNESS_WIDTH // _SIDE, 1), 0.25)).astype(np.float32)
# A few cells do not count, such as those of a date stamp.
_OUTLIERS = 4


def measure(pixels: np.ndarray, orientation: int = 1) -> Looks:
    """Of the whole image, in the file's orientation. Transparent parts count as white."""
    height, width, channels = pixels.shape
    if height > _MOST_ROWS:
        pixels = pixels[(2 * np.arange(_MOST_ROWS) + 1) * height // (2 * _MOST_ROWS)]
    is_wide = width >= SHARPNESS_WIDTH
    bands = shrink(pixels, geometry.Size(SHARPNESS_WIDTH if is_wide else _SIDE, _SIDE))
    planes = bands.transpose(2, 0, 1).astype(np.float32, order="C")
    if channels != 3:
        planes = planes[[0, 0, 0]] if channels == 1 else 255 - (255 - planes[:3]) * planes[3] / 255
    small = _upright(planes @ _QUARTERS if is_wide else planes, orientation)
    grey = (GREY @ small.reshape(3, -1)).reshape(_SIDE, _SIDE)
    waves, levels = (_DCT @ grey @ _DCT.T).ravel(), np.sort(grey, axis=None)
    return Looks(
        np.packbits(waves > np.sort(waves)[len(waves) // 2 - 1]).tobytes().hex(),
        base64.b64encode((_CELLS @ small @ _CELLS.T + 0.5).astype(np.uint8).tobytes()).decode(),
        round(float(levels[_OUTLIERS])),
        round(float(levels[-1 - _OUTLIERS])),
        _sharpness(planes[1]) if is_wide else None,
    )


def _upright(planes: np.ndarray, orientation: int) -> np.ndarray:
    swap, mirror_x, mirror_y = geometry.ORIENTATIONS[orientation]
    turned = planes.swapaxes(1, 2) if swap else planes
    return turned[:, :: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def _sharpness(rows: np.ndarray) -> float:
    """How abruptly slopes change, against the slopes. Contrast does not count."""
    slopes = rows[:, 1:] - rows[:, :-1]
    bends = slopes[:, 1:] - slopes[:, :-1]
    # Rounding alone makes bends of this much.
    noise = 0.5 * bends.size
    return round(
        max(0.0, float(np.vdot(bends, bends)) - noise)
        / (float(np.vdot(slopes, slopes)) + noise)
        / 2,
        3,
    )
