"""Measures the `ImageMetrics` of decoded images.

Each image is first shrunk to a small `Sketch`. Many sketches are then measured in one batch.

The perceptual hash must never change, or no data set could be audited against an earlier one.
"""

import base64
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from beam_pipeline.dataset.image_metrics import GREY, ImageMetrics, is_blurry
from beam_pipeline.sample import geometry
from beam_pipeline.sample.resampling import shrink, with_padding

# Sharpness is measured at this width. A narrower image gets no sharpness.
SHARPNESS_WIDTH = 128
# The hash and the grey levels are computed from a square copy with this side.
_SIDE = 32
# The `colours` metric is a grid with this many cells on each side.
_COLOUR_SIDE = 8
# To save time, a taller image is sampled at this many evenly spaced rows before it is shrunk.
_MAX_ROWS = 128
_SQUARE_SIZE = geometry.Size(_SIDE, _SIDE)
_WIDE_SIZE = geometry.Size(SHARPNESS_WIDTH, _SIDE)

# The basis of the discrete cosine transform, for the frequencies 1 to 16.
_DCT = np.cos(np.pi * np.outer(np.arange(1, 17), np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
# A matrix that averages the 32 pixels along one side into 8 colour cells.
_CELL_WEIGHTS = np.full(_SIDE // _COLOUR_SIDE, _COLOUR_SIDE / _SIDE)
_TO_CELLS = np.kron(np.eye(_COLOUR_SIDE), _CELL_WEIGHTS).astype(np.float32)
# A matrix that averages each four columns of a wide sketch into one, which makes the sketch square.
_COLUMN_WEIGHTS = np.full((SHARPNESS_WIDTH // _SIDE, 1), 0.25)
_TO_SQUARE = np.kron(np.eye(_SIDE), _COLUMN_WEIGHTS).astype(np.float32)

# This many of the darkest and of the lightest pixels are ignored, such as those of a date stamp.
_OUTLIERS = 4
# Sharp drawings measure 0.35 or more, and photographs that are blurred by one pixel 0.32 at most.
_MIN_EDGE_SHARPNESS = 0.33


class Sketch(NamedTuple):
    """A copy of a whole image that is shrunk to 32 rows, and is not yet turned upright."""

    # The copy is `SHARPNESS_WIDTH` wide, or square if the image is narrower than that.
    pixels: np.ndarray
    # The EXIF orientation of the image's file.
    orientation: int
    # None for an image that is too narrow to judge.
    sharpness: float | None

    @classmethod
    def of(cls, pixels: np.ndarray, orientation: int = 1) -> Self:
        """Returns the sketch of an image of shape (height, width, channels), with its sharpness.

        The sharpness is None if the image is narrower than `SHARPNESS_WIDTH`.
        """
        height, width, channels = pixels.shape
        rows = pixels
        if height > _MAX_ROWS:
            rows = with_padding(pixels).take(_evenly_spaced_rows(height), axis=0)[..., :channels]
        if width < SHARPNESS_WIDTH:
            return cls(shrink(rows, _SQUARE_SIZE), orientation, None)
        shrunk = shrink(rows, _WIDE_SIZE)
        sharpness = recheck_sharpness(_sharpness_along_rows(shrunk), pixels)
        return cls(shrunk, orientation, sharpness)


@functools.lru_cache(maxsize=1024)
def _evenly_spaced_rows(height: int) -> np.ndarray:
    return (2 * np.arange(_MAX_ROWS) + 1) * height // (2 * _MAX_ROWS)


def measure(sketches: Sequence[Sketch]) -> list[ImageMetrics]:
    """Returns the metrics of each sketch, in order.

    Sketches of the same shape and orientation are measured as one array. On arrays as small as a
    single sketch, numpy's overhead for each call would take longer than the arithmetic.
    """
    groups = defaultdict(list)
    for index, sketch in enumerate(sketches):
        groups[sketch.pixels.shape, sketch.orientation].append(index)
    metrics: dict[int, ImageMetrics] = {}
    for (_, orientation), indexes in groups.items():
        stack = np.array(
            [sketches[index].pixels.transpose(2, 0, 1) for index in indexes], np.float32
        )
        sharpness = [sketches[index].sharpness for index in indexes]
        metrics.update(zip(indexes, _measure_stack(stack, orientation, sharpness), strict=True))
    return [metrics[index] for index in range(len(sketches))]


def _measure_stack(
    planes: np.ndarray, orientation: int, sharpness: list[float | None]
) -> Iterator[ImageMetrics]:
    """Returns the metrics of each sketch in a stack of shape (count, channels, height, width)."""
    count, channels, _, width = planes.shape

    # Make upright, square RGB planes. Transparent parts count as white.
    if channels == 1:
        planes = planes.repeat(3, axis=1)
    elif channels == 4:
        planes = 255 - (255 - planes[:, :3]) * planes[:, 3:] / 255
    if width > _SIDE:
        planes = planes @ _TO_SQUARE
    planes = _upright(planes, orientation)

    # Each bit of the hash says whether one DCT coefficient is above the median of all of them.
    grey = GREY @ planes.reshape(count, 3, -1)
    coefficients = (_DCT @ grey.reshape(count, _SIDE, _SIDE) @ _DCT.T).reshape(count, -1)
    medians = np.sort(coefficients)[:, coefficients.shape[1] // 2 - 1, None]
    hashes = np.packbits(coefficients > medians, axis=1)

    colours = (_TO_CELLS @ planes @ _TO_CELLS.T + 0.5).astype(np.uint8)
    darkest, lightest = np.sort(grey)[:, [_OUTLIERS, -1 - _OUTLIERS]].T.tolist()
    hash_texts = _split_evenly(hashes.tobytes().hex(), count)
    # Each image's colours are a multiple of three bytes, so the Base64 can be cut between images.
    colour_texts = _split_evenly(base64.b64encode(colours.tobytes()).decode(), count)
    return map(
        ImageMetrics, hash_texts, colour_texts, map(round, darkest), map(round, lightest), sharpness
    )


def _split_evenly(text: str, count: int) -> list[str]:
    length = len(text) // count
    return [text[start : start + length] for start in range(0, len(text), length)]


def _upright(planes: np.ndarray, orientation: int) -> np.ndarray:
    """Returns the planes with an EXIF orientation applied to their last two axes."""
    swap_axes, mirror_x, mirror_y = geometry.ORIENTATIONS[orientation]
    if swap_axes:
        planes = planes.swapaxes(-2, -1)
    if mirror_y:
        planes = planes[..., ::-1, :]
    if mirror_x:
        planes = planes[..., ::-1]
    return planes


def _sharpness_along_rows(pixels: np.ndarray) -> float:
    """Returns the energy of the second differences along rows, relative to that of the first.

    Being a ratio, the result does not depend on the image's contrast. Only the green channel is
    used, or the grey channel if that is the only one.
    """
    channels = pixels.shape[2]
    if channels == 4:
        green = _on_white(pixels)[..., 1]
    else:
        green = pixels[..., channels // 2].astype(np.float32)
    slopes = green[:, 1:] - green[:, :-1]
    bends = slopes[:, 1:] - slopes[:, :-1]
    # Rounding pixels to whole numbers gives the second differences this much energy by itself.
    noise = 0.5 * bends.size
    return round(max(0.0, _energy(bends) - noise) / (_energy(slopes) + noise) / 2, 3)


def recheck_sharpness(sharpness: float, pixels: np.ndarray) -> float:
    """Returns a higher sharpness if an image seemed blurry but has crisp edges, else `sharpness`.

    The first measure is quick, because it uses the sketch. But the sketch's few rows smear slanted
    edges, and a plain drawing has no texture to make up for that.
    """
    if not is_blurry(sharpness):
        return sharpness
    edge_sharpness = _edge_sharpness(pixels)
    return edge_sharpness if edge_sharpness >= _MIN_EDGE_SHARPNESS else sharpness


def _edge_sharpness(pixels: np.ndarray) -> float:
    """Returns the sharpness like `_sharpness_along_rows`, but in all directions and channels.

    The image is shrunk with its aspect ratio kept.
    """
    step = max(1, min(pixels.shape[:2]) // (4 * SHARPNESS_WIDTH))
    pixels = pixels[::step, ::step]
    height, width, _ = pixels.shape
    scale = min(1, SHARPNESS_WIDTH / width)
    size = geometry.Size(round(width * scale), max(1, round(height * scale)))
    shrunk = _on_white(shrink(pixels, size))
    slopes_x = np.diff(shrunk, axis=1)
    slopes_y = np.diff(shrunk, axis=0)
    slope_energy = _energy(slopes_x) + _energy(slopes_y)
    bend_energy = _energy(np.diff(slopes_x, axis=1)) + _energy(np.diff(slopes_y, axis=0))
    bend_energy += 2 * _energy(np.diff(slopes_x, axis=0))
    noise = 0.5 * shrunk.size
    return round(max(0.0, bend_energy - 3 * noise) / (slope_energy + noise) / 2, 3)


def _on_white(pixels: np.ndarray) -> np.ndarray:
    """Returns the pixels as floats, blended onto white if they have an alpha channel."""
    values = pixels.astype(np.float32)
    if values.shape[2] == 4:
        return 255 - (255 - values[..., :3]) * values[..., 3:] / 255
    return values


def _energy(values: np.ndarray) -> float:
    """Returns the sum of squares."""
    return float(np.vdot(values, values))
