"""Per-channel sums, kept as integers so that they merge to the same value in any order."""

import functools
import math

import numpy as np

from beam_pipeline.dataset.manifest import Moments

_BAND_VALUES = 2**19
_ROWS_FOR_AN_ESTIMATE = 32


def measure(pixels: np.ndarray, stands_for: int | None = None) -> Moments:
    """`stands_for` is the pixel count of the image that `pixels` are a preview or some rows of."""
    height, width, channels = pixels.shape
    rows = pixels.reshape(height, -1)
    # Summing down the rows vectorises. A float32 sum of 256 squared bytes is still exact.
    step = max(1, min(256, _BAND_VALUES // rows.shape[1]))
    totals = np.zeros((2, rows.shape[1]))
    for top in range(0, height, step):
        band = rows[top : top + step].astype(np.float32)
        totals[0] += np.add.reduce(band)
        band *= band
        totals[1] += np.add.reduce(band)
    sums = (_ones(width) @ totals.reshape(2, width, channels)).astype(np.int64).ravel().tolist()
    count = height * width
    if stands_for is None:
        return [count, *sums]
    return [stands_for, *[value * stands_for // count for value in sums]]


_ones = functools.lru_cache(maxsize=64)(np.ones)


def estimate(pixels: np.ndarray, stands_for: int, number: int, audit_every: int) -> Moments:
    """From evenly spaced rows. The records take turns at the first row, and so do the audited."""
    step = max(1, len(pixels) // _ROWS_FOR_AN_ESTIMATE)
    return measure(pixels[sum(divmod(number, audit_every)) % step :: step], stands_for)


def corrected(estimate: Moments, exact: Moments, weight: int) -> Moments:
    """Lets one record carry the estimate's error for `weight` records, itself among them."""
    return [rough + weight * (true - rough) for rough, true in zip(estimate, exact, strict=True)]


def mean_and_deviation(moments: Moments) -> tuple[list[float], list[float]]:
    count, channels = moments[0], len(moments) // 2
    means = [total / count for total in moments[1 : 1 + channels]]
    deviations = [
        math.sqrt(max(0.0, squares / count - mean**2))
        for mean, squares in zip(means, moments[1 + channels :], strict=True)
    ]
    return [round(mean, 3) for mean in means], [round(value, 3) for value in deviations]
