"""Lays one image over another, to tell a copy from another shot of the same scene.

The affine map between two thumbnails is found by Gauss-Newton steps on a pyramid, as in Lucas and
Kanade's method. Once a copy is aligned, one change of colour explains all that still differs.
"""

import functools
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageFilter

from beam_pipeline.dataset.image_metrics import GREY

# The side of the thumbnails, and the sides of the coarser levels of the pyramid.
SIDE = 64
_COARSE_SIDES = (16, 32)
_FIRST_SCALES = (1, 0.85, 1.18)
_MOST_STEPS = 10
# The steps end when they move the image by less than this many pixels.
_SETTLED_PIXELS = 0.05
# The images must have at least this share of the frame in common.
_LEAST_OVERLAP = 0.45
# A pixel at most this bright may be padding, or a corner that a rotation has filled.
_BLACK = 12
# How far the blurred edge of such a fill reaches, in pixels.
_FILL_MARGIN = 3
# Differences are averaged over squares with this side.
_BLOCK = 4

# Copies have 0.96 of their detail in common, and other shots of a scene up to 0.88.
_SCENE_DETAIL = 0.9
_COPY_DETAIL = 0.95
# The limits below are in levels from 0 to 255.
_MOST_UNEXPLAINED = 20
_FLAT_SLOPE = 0.3
# A stronger change of colour may be what tells two images apart, as with a red and a green light.
_MOST_CHANGE = 90
# A change is even if no square changes by more than a base plus a multiple of the `least_change`.
_EVEN_CHANGE_BASE = 14
_EVEN_CHANGE_FACTOR = 8


class AlignableImage(NamedTuple):
    """An image that is prepared for `overlay`."""

    # Slightly blurred RGB planes, and a fourth that is 0 where the image is only a fill.
    planes: np.ndarray
    # For each level, coarsest first: the brightness, its two slopes, and the fourth plane.
    pyramid: list[np.ndarray]

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        """Returns the thumbnail of an RGB image of any size."""
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        content = _content(image)
        pyramid = []
        for side in (*_COARSE_SIDES, SIDE):
            factor = SIDE // side
            grey = _grey(_smooth(image.reduce(factor)))
            shares = content.reshape(side, factor, side, factor).mean(axis=(1, 3))
            pyramid.append(np.stack([grey, *np.gradient(grey, 2 / side), shares]))
        return cls(np.vstack([_smooth(image), content[None]]), pyramid)


class Overlay(NamedTuple):
    """How two images differ once they are aligned. Differences are means over small squares."""

    # The share of the fine detail that they have in common, as a correlation of up to 1.
    detail: float
    # The largest difference that no overall change of colour explains.
    unexplained: float
    # The difference in the squares that differ little, and in the one that differs most.
    least_change: float
    most_change: float
    # Whether most of the frame has no shading at all, as in an icon.
    is_flat: bool

    @property
    def is_same_scene(self) -> bool:
        """Returns whether the images are copies, perhaps with something added or taken away."""
        return self.detail >= _SCENE_DETAIL

    @property
    def is_same_image(self) -> bool:
        """Returns whether the images differ only by a moderate change of colour, all over.

        That is not so for two frames of a fixed camera, or for a sprite with another shirt.
        """
        even_limit: float = _EVEN_CHANGE_BASE
        # A blue and a purple dot are two images, though one change of colour maps them.
        if not self.is_flat:
            even_limit += _EVEN_CHANGE_FACTOR * self.least_change
        return (
            self.detail >= _COPY_DETAIL
            and self.unexplained <= _MOST_UNEXPLAINED
            and self.most_change <= min(_MOST_CHANGE, even_limit)
        )


_UNRELATED = Overlay(detail=0, unexplained=255, least_change=255, most_change=255, is_flat=False)


def overlay(first: AlignableImage, second: AlignableImage) -> Overlay:
    """Aligns two images, and returns how they then differ."""
    planes, is_inside = _sample(first.planes, _find_warp(first, second))
    is_shared = is_inside & (planes[3] > 0.99) & (second.planes[3] > 0)
    if is_shared.mean() < _LEAST_OVERLAP:
        return _UNRELATED

    moved = planes[:3]
    target = second.planes[:3]
    colours = moved[:, is_shared] / 255
    terms = np.vstack([np.ones(colours.shape[1]), colours, colours**2]).T
    fit, *_ = np.linalg.lstsq(terms, target[:, is_shared].T, rcond=1e-3)
    recoloured = np.zeros_like(target)
    recoloured[:, is_shared] = (terms @ fit).T
    residuals = _block_means(np.abs(recoloured - target).max(axis=0), is_shared)
    changes = _block_means(np.abs(moved - target).max(axis=0), is_shared)
    slopes = np.hypot(*np.gradient(_grey(target)))
    return Overlay(
        detail=_detail_correlation(_grey(moved), _grey(target), is_shared),
        unexplained=float(residuals.max()),
        least_change=float(np.quantile(changes, 0.15)),
        most_change=float(changes.max()),
        is_flat=bool(np.median(slopes[is_shared]) < _FLAT_SLOPE),
    )


def _smooth(image: Image.Image) -> np.ndarray:
    """Returns slightly blurred planes of floats, which can be interpolated with little error."""
    return np.asarray(image.filter(ImageFilter.GaussianBlur(0.8)), np.float32).transpose(2, 0, 1)


def _grey(planes: np.ndarray) -> np.ndarray:
    return np.tensordot(GREY, planes, 1)


def _content(image: Image.Image) -> np.ndarray:
    """Returns a plane that is 0 in and near black runs that reach the border, and 1 elsewhere."""
    is_black = np.asarray(image).max(axis=2) <= _BLACK
    is_fill = np.zeros_like(is_black)
    for turns in range(4):
        turned = np.rot90(is_fill, turns)
        turned |= np.logical_and.accumulate(np.rot90(is_black, turns), axis=0)
    is_fill = np.pad(is_fill, _FILL_MARGIN)
    for axis in (0, 1):
        windows = np.lib.stride_tricks.sliding_window_view(is_fill, 2 * _FILL_MARGIN + 1, axis)
        is_fill = windows.any(axis=-1)
    content = ~is_fill
    # The blur makes up what lies beyond the border.
    content[[0, 1, -2, -1]] = content[:, [0, 1, -2, -1]] = False
    return content.astype(np.float32)


@functools.cache
def _grid(side: int) -> np.ndarray:
    """Returns the y, the x and a 1 for each pixel. The image reaches from -1 to 1."""
    centres = (2 * np.arange(side, dtype=np.float32) + 1) / side - 1
    return np.stack([centres.repeat(side), np.tile(centres, side), np.ones(side**2, np.float32)])


def _sample(planes: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns square planes under an affine map, and which pixels come from inside them."""
    side = planes.shape[-1]
    positions = (warp @ _grid(side) + 1) * (side / 2) - 0.5
    is_inside = ((positions > -0.01) & (positions < side - 0.99)).all(axis=0)
    positions = positions.clip(0, side - 1.001)
    corners = positions.astype(np.intp)
    down, right = (positions - corners).astype(np.float32)
    index = corners[0] * side + corners[1]
    flat = planes.reshape(len(planes), -1)
    upper = flat.take(index, 1) * (1 - right) + flat.take(index + 1, 1) * right
    lower = flat.take(index + side, 1) * (1 - right) + flat.take(index + side + 1, 1) * right
    return (upper + (lower - upper) * down).reshape(planes.shape), is_inside.reshape(side, side)


def _find_warp(first: AlignableImage, second: AlignableImage) -> np.ndarray:
    """Returns the 2 x 3 matrix that takes a position in `second` to the same spot in `first`."""
    warps = [scale * np.eye(2, 3) for scale in _FIRST_SCALES]
    for source, target in zip(first.pyramid, second.pyramid, strict=True):
        results = [_refine(source, target, warp) for warp in warps]
        _, best = min(results, key=lambda result: result[0])
        warps = [best]
    return best


def _refine(source: np.ndarray, target: np.ndarray, warp: np.ndarray) -> tuple[float, np.ndarray]:
    """Improves a map on one level. Returns the unexplained share of the variance, and the map."""
    side = source.shape[-1]
    for _ in range(_MOST_STEPS):
        moved, is_inside = _sample(source, warp)
        is_shared = (is_inside & (moved[3] > 0.9) & (target[3] > 0.9)).ravel()
        if is_shared.mean() < _LEAST_OVERLAP / 2:
            return np.inf, warp
        grey, down, right, _ = moved.reshape(4, -1)[:, is_shared]
        grid = _grid(side)[:, is_shared]
        wanted = target[0].ravel()[is_shared]
        # The unknowns are a gain, an offset, and the gain times each of the map's six changes.
        terms = np.vstack([grey, grid[2], down * grid, right * grid]).astype(np.float64)
        fit = np.linalg.solve(terms @ terms.T + np.eye(len(terms)), terms @ wanted)
        error = np.var(fit @ terms - wanted) / (1 + np.var(wanted))
        step = (fit[2:] / max(fit[0], 0.3)).reshape(2, 3).clip(-2 / side, 2 / side)
        warp = warp + step
        if np.abs(step).max() * side / 2 < _SETTLED_PIXELS:
            break
    return float(error), warp


def _block_means(values: np.ndarray, is_shared: np.ndarray) -> np.ndarray:
    """Returns the mean of each small square that lies mostly in the shared part."""
    blocks = (SIDE // _BLOCK, _BLOCK, SIDE // _BLOCK, _BLOCK)
    sums = (values * is_shared).reshape(blocks).sum(axis=(1, 3))
    counts = is_shared.reshape(blocks).sum(axis=(1, 3))
    is_counted = counts >= _BLOCK**2 / 2
    return sums[is_counted] / counts[is_counted]


def _detail_correlation(first: np.ndarray, second: np.ndarray, is_shared: np.ndarray) -> float:
    """Returns the correlation of the slopes of two grey planes, within their shared part."""
    one = np.stack(np.gradient(first))[:, is_shared]
    other = np.stack(np.gradient(second))[:, is_shared]
    lengths = np.sqrt((1 + np.vdot(one, one)) * (1 + np.vdot(other, other)))
    return float(np.vdot(one, other) / lengths)
