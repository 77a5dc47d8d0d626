"""Tells whether two images show the same thing in the same places, apart from a crop or a tilt.

An embedding says what an image shows, so two shots of one sunflower can have close embeddings. The
manifest's grid of 8 x 8 colours says where things are, and is an independent second witness.
"""

import functools
import itertools

import numpy as np

from beam_pipeline.dataset.image_metrics import GREY

_SIDE = 8
# The outer cells are not compared, because a crop or a tilt changes them most.
_INNER_SIDE = 6
# The crops that are tried along each axis: the share that is kept, and the shift in cells.
_CROPS = (
    *itertools.product([1, 0.87], [-0.5, 0, 0.5]),
    *itertools.product([0.75], [-1, -0.5, 0, 0.5, 1]),
)
_DEGREES = (-6, 0, 6)
_PAIRS_AT_ONCE = 128


def agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns for each pair of colour grids the best correlation of their brightness, up to 1.

    Each grid is cropped and tilted in many ways to fit the other. The grids have the shape
    (pairs, 3 channels, 64 cells).
    """
    result = np.zeros(len(first), np.float32)
    for start in range(0, len(first), _PAIRS_AT_ONCE):
        batch = slice(start, start + _PAIRS_AT_ONCE)
        one = GREY @ first[batch]
        other = GREY @ second[batch]
        result[batch] = np.maximum(_best_fit(one, other), _best_fit(other, one))
    return result


def _best_fit(whole: np.ndarray, cropped: np.ndarray) -> np.ndarray:
    """Returns for each pair of grey grids the best correlation of a view of one with the other."""
    views = (whole @ _all_views()).reshape(len(whole), _INNER_SIDE**2, -1)
    target = cropped @ _view((1, 0), (1, 0), 0)
    products = np.einsum("pcv,pc->pv", views, target)
    # The added 1 keeps rounding errors in a featureless grid from counting as a pattern.
    view_lengths = np.sqrt(1 + np.einsum("pcv,pcv->pv", views, views))
    target_lengths = np.sqrt(1 + np.einsum("pc,pc->p", target, target))
    return (products / view_lengths).max(axis=1) / target_lengths


@functools.cache
def _all_views() -> np.ndarray:
    views = itertools.starmap(_view, itertools.product(_CROPS, _CROPS, _DEGREES))
    return np.stack(list(views), axis=2).reshape(_SIDE**2, -1)


@functools.cache
def _view(
    vertical: tuple[float, float], horizontal: tuple[float, float], degrees: float
) -> np.ndarray:
    """Returns the matrix that takes a grid to the inner cells of a cropped and tilted copy.

    It also removes the mean and any even slope of brightness, which unrelated images often share.
    """
    y, x = np.mgrid[:_INNER_SIDE, :_INNER_SIDE].reshape(2, -1) - (_INNER_SIDE - 1) / 2
    sine = np.sin(np.radians(degrees))
    cosine = np.cos(np.radians(degrees))
    row_weights = _cubic_weights(vertical[0] * (y * cosine + x * sine) + vertical[1])
    column_weights = _cubic_weights(horizontal[0] * (x * cosine - y * sine) + horizontal[1])
    sampling = (row_weights[:, :, None] * column_weights[:, None]).reshape(len(y), -1)
    plane = np.column_stack([np.ones_like(y), y, x])
    flattened = sampling - plane @ np.linalg.pinv(plane) @ sampling
    return flattened.T.astype(np.float32)


def _cubic_weights(positions: np.ndarray) -> np.ndarray:
    """Returns the weight of each cell along an axis, for positions that count from its middle."""
    middle = (_SIDE - 1) / 2
    distances = np.abs(positions.clip(-middle, middle)[:, None] + middle - np.arange(_SIDE))
    # These are the two pieces of the Catmull-Rom spline.
    inner = np.polyval([1.5, -2.5, 0, 1], distances)
    outer = np.polyval([-0.5, 2.5, -4, 2], distances)
    weights = np.select([distances < 1, distances < 2], [inner, outer])
    return weights / weights.sum(axis=1, keepdims=True)
