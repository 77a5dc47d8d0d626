"""Computes the sums from which a data set's mean and standard deviation per channel follow.

`Moments` are a list of the pixel count, each channel's sum, and each channel's sum of squares.
They are integers, so that they add up to the same value in any order.
"""

import functools
import math

import numpy as np

from beam_pipeline.dataset.manifest import Moments

_VALUES_PER_STRIP = 2**19
# A float32 sum of this many squared bytes is still exact.
_MAX_STRIP_HEIGHT = 256
_ROWS_FOR_AN_ESTIMATE = 32

_cached_ones = functools.lru_cache(maxsize=64)(np.ones)


def measure(pixels: np.ndarray, stands_for: int | None = None) -> Moments:
    """Returns the moments of height x width x channels pixels.

    If the pixels are only a preview or some rows of an image, pass that image's pixel count as
    `stands_for`, and the sums are scaled up to it.
    """
    height, width, channels = pixels.shape
    rows = pixels.reshape(height, -1)
    strip_height = max(1, min(_MAX_STRIP_HEIGHT, _VALUES_PER_STRIP // rows.shape[1]))
    # The sums and the sums of squares of each column. Summing down the rows vectorises well.
    column_totals = np.zeros((2, rows.shape[1]))
    for top in range(0, height, strip_height):
        strip = rows[top : top + strip_height].astype(np.float32)
        column_totals[0] += np.add.reduce(strip)
        strip *= strip
        column_totals[1] += np.add.reduce(strip)
    channel_totals = _cached_ones(width) @ column_totals.reshape(2, width, channels)
    sums = channel_totals.astype(np.int64).ravel().tolist()
    count = height * width
    if stands_for is None:
        return [count, *sums]
    return [stands_for, *[value * stands_for // count for value in sums]]


def estimate(pixels: np.ndarray, stands_for: int, number: int, audit_every: int) -> Moments:
    """Estimates the moments of an image of `stands_for` pixels from evenly spaced rows.

    The first row depends on the record's `number`, so that no row is favoured. It varies from one
    record to the next, and also from one audited record (see `EncodeSpec.audit_every`) to the next.
    """
    step = max(1, len(pixels) // _ROWS_FOR_AN_ESTIMATE)
    first_row = (number // audit_every + number % audit_every) % step
    return measure(pixels[first_row::step], stands_for)


def corrected(estimated: Moments, exact: Moments, weight: int) -> Moments:
    """Returns one record's estimate plus `weight` times its error.

    That corrects the total of `weight` records, including this one, whose errors are similar.
    """
    return [rough + weight * (true - rough) for rough, true in zip(estimated, exact, strict=True)]


def mean_and_deviation(moments: Moments) -> tuple[list[float], list[float]]:
    """Returns each channel's mean and each channel's standard deviation, to three decimals."""
    count = moments[0]
    channels = len(moments) // 2
    sums = moments[1 : 1 + channels]
    sums_of_squares = moments[1 + channels :]
    means = [total / count for total in sums]
    deviations = [
        math.sqrt(max(0.0, squares / count - mean**2))
        for mean, squares in zip(means, sums_of_squares, strict=True)
    ]
    return [round(mean, 3) for mean in means], [round(value, 3) for value in deviations]
