"""Measures `ImageMetrics` on pixels that are decoded already.

The hash may never change, or no data set could be audited against an earlier one.
"""

import base64
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from beam_pipeline.dataset.image_metrics import GREY, ImageMetrics, is_blurry
from beam_pipeline.sample import geometry
from beam_pipeline.sample.resampling import shrink

SHARPNESS_WIDTH = 128
_SIDE, _COLOUR_SIDE, _MOST_ROWS = 32, 8, 128
_NARROW, _WIDE = geometry.Size(_SIDE, _SIDE), geometry.Size(SHARPNESS_WIDTH, _SIDE)
# Frequencies 1 to 16.
_DCT = np.cos(np.pi * np.outer(np.arange(1, 17), np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
_CELLS = np.kron(np.eye(_COLOUR_SIDE), np.full(_SIDE // _COLOUR_SIDE, _COLOUR_SIDE / _SIDE)).astype(
    np.float32
)
_QUARTERS = np.kron(np.eye(_SIDE), np.full((SHARPNESS_WIDTH // _SIDE, 1), 0.25)).astype(np.float32)
# A few cells do not count, such as those of a date stamp.
_OUTLIERS = 4
# Sharp drawings measure 0.35 or more, and photos that are blurred by a pixel 0.32 at most.
_LEAST_EDGE_SHARPNESS = 0.33


class Sketch(NamedTuple):
    """A whole image in 32 rows, in its file's orientation."""

    bands: np.ndarray
    orientation: int
    # This is None for an image that is too narrow to judge.
    sharpness: float | None

    @classmethod
    def of(cls, pixels: np.ndarray, orientation: int = 1) -> Self:
        height, width, _ = pixels.shape
        rows = pixels[_spread_rows(height)] if height > _MOST_ROWS else pixels
        if width < SHARPNESS_WIDTH:
            return cls(shrink(rows, _NARROW), orientation, None)
        bands = shrink(rows, _WIDE)
        return cls(bands, orientation, second_look(_sharpness_along_rows(bands), pixels))


@functools.lru_cache(maxsize=1024)
def _spread_rows(height: int) -> np.ndarray:
    return (2 * np.arange(_MOST_ROWS) + 1) * height // (2 * _MOST_ROWS)


def measure(sketches: Sequence[Sketch]) -> list[ImageMetrics]:
    """Together, because on arrays this small numpy's calls take longer than their sums."""
    alike, found = defaultdict(list), dict[int, ImageMetrics]()
    for place, (bands, orientation, _) in enumerate(sketches):
        alike[bands.shape, orientation].append(place)
    for (_, orientation), places in alike.items():
        stack = np.stack([sketches[place].bands for place in places])
        sharpness = [sketches[place].sharpness for place in places]
        found.update(zip(places, _of_stack(stack, orientation, sharpness), strict=True))
    return [found[place] for place in range(len(sketches))]


def _of_stack(
    bands: np.ndarray, orientation: int, sharpness: list[float | None]
) -> Iterator[ImageMetrics]:
    """Transparent parts count as white."""
    count, _, width, channels = bands.shape
    planes, is_wide = bands.transpose(0, 3, 1, 2).astype(np.float32, order="C"), width > _SIDE
    if channels == 1:
        planes = planes.repeat(3, axis=1)
    elif channels == 4:
        planes = 255 - (255 - planes[:, :3]) * planes[:, 3:] / 255
    small = _upright(planes @ _QUARTERS if is_wide else planes, orientation)
    grey = GREY @ small.reshape(count, 3, -1)
    waves = (_DCT @ grey.reshape(count, _SIDE, _SIDE) @ _DCT.T).reshape(count, -1)
    hashes = np.packbits(waves > np.sort(waves)[:, waves.shape[1] // 2 - 1, None], axis=1)
    colours = (_CELLS @ small @ _CELLS.T + 0.5).astype(np.uint8)
    darkest, lightest = np.sort(grey)[:, [_OUTLIERS, -1 - _OUTLIERS]].T.tolist()
    return map(
        ImageMetrics,
        _pieces(hashes.tobytes().hex(), count),
        # Each image's bytes fill whole groups of three, so its Base64 stands alone.
        _pieces(base64.b64encode(colours.tobytes()).decode(), count),
        map(round, darkest),
        map(round, lightest),
        sharpness,
    )


def _pieces(text: str, count: int) -> list[str]:
    length = len(text) // count
    return [text[start : start + length] for start in range(0, len(text), length)]


def _upright(planes: np.ndarray, orientation: int) -> np.ndarray:
    swap, mirror_x, mirror_y = geometry.ORIENTATIONS[orientation]
    turned = planes.swapaxes(-2, -1) if swap else planes
    return turned[..., :: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def _sharpness_along_rows(bands: np.ndarray) -> float:
    """Measures how abruptly slopes change, against the slopes. Contrast does not count."""
    if bands.shape[2] == 4:
        green = _on_white(bands)[..., 1]
    else:
        green = bands[..., bands.shape[2] // 2].astype(np.float32)
    slopes = green[:, 1:] - green[:, :-1]
    bends = slopes[:, 1:] - slopes[:, :-1]
    # Rounding alone makes bends of this much.
    noise = 0.5 * bends.size
    return round(max(0.0, _energy(bends) - noise) / (_energy(slopes) + noise) / 2, 3)


def second_look(sharpness: float, pixels: np.ndarray) -> float:
    """Returns a higher sharpness for an image that seemed blurry, but whose edges are crisp.

    The first measure is quick, because it uses the sketch. But the sketch's few rows smear slanted
    edges, and a plain drawing has no texture to make up for that.
    """
    if not is_blurry(sharpness):
        return sharpness
    of_edges = _edge_sharpness(pixels)
    return of_edges if of_edges >= _LEAST_EDGE_SHARPNESS else sharpness


def _edge_sharpness(pixels: np.ndarray) -> float:
    """Takes the same measure in all directions and channels, with the aspect ratio kept."""
    step = max(1, min(pixels.shape[:2]) // (4 * SHARPNESS_WIDTH))
    pixels = pixels[::step, ::step]
    height, width, _ = pixels.shape
    scale = min(1, SHARPNESS_WIDTH / width)
    size = geometry.Size(round(width * scale), max(1, round(height * scale)))
    small = _on_white(shrink(pixels, size))
    across, down = np.diff(small, axis=1), np.diff(small, axis=0)
    sloped = _energy(across) + _energy(down)
    bent = _energy(np.diff(across, axis=1)) + _energy(np.diff(down, axis=0))
    bent += 2 * _energy(np.diff(across, axis=0))
    noise = 0.5 * small.size
    return round(max(0.0, bent - 3 * noise) / (sloped + noise) / 2, 3)


def _on_white(pixels: np.ndarray) -> np.ndarray:
    values = pixels.astype(np.float32)
    if values.shape[2] == 4:
        return 255 - (255 - values[..., :3]) * values[..., 3:] / 255
    return values


def _energy(values: np.ndarray) -> float:
    return float(np.vdot(values, values))
