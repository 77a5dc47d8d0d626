"""Computes the sums from which a data set's mean and standard deviation per channel follow.

`Moments` are a list of the pixel count, each channel's sum, and each channel's sum of squares.
They are integers, so that they add up to the same value in any order.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from beam_pipeline.dataset.manifest import Moments
from beam_pipeline.sample.resampling import with_padding

_VALUES_PER_STRIP = 2**17
# A float32 sum of this many squared bytes is still exact.
_MAX_STRIP_HEIGHT = 256
_ROWS_FOR_AN_ESTIMATE = 32


def measure(pixels: np.ndarray) -> Moments:
    """Returns the exact moments of height x width x channels pixels."""
    height, width, channels = pixels.shape
    [totals] = _channel_totals([with_padding(pixels)], channels)
    return [height * width, *totals]


def _channel_totals(images: Sequence[np.ndarray], channels: int) -> list[list[int]]:
    """Returns each channel's sum and then each one's sum of squares, for images of one shape."""
    count = len(images)
    height, width, bytes_per_pixel = images[0].shape
    row_length = width * bytes_per_pixel
    strip_height = max(1, min(_MAX_STRIP_HEIGHT, _VALUES_PER_STRIP // row_length))
    # The sums and the sums of squares of each column. Summing down the rows vectorises well.
    column_totals = np.zeros((count, 2, row_length))
    for top in range(0, height, strip_height):
        strips = np.array([image[top : top + strip_height] for image in images], np.float32)
        strips = strips.reshape(count, -1, row_length)
        column_totals[:, 0] += np.add.reduce(strips, axis=1)
        column_totals[:, 1] += np.einsum("irc,irc->ic", strips, strips)
    totals = np.ones(width) @ column_totals.reshape(count, 2, width, bytes_per_pixel)
    return totals[..., :channels].astype(np.int64).reshape(count, -1).tolist()


class RowSample(NamedTuple):
    """Evenly spaced rows of an image, or of its preview, from which its moments are estimated."""

    # The rows, with their padding if they have any.
    rows: np.ndarray
    channels: int
    # The number of pixels in the whole image.
    stands_for: int
    # For an audited record (see `EncodeSpec.audit_every`): its exact moments, and the number of
    # records whose errors it corrects.
    exact: Moments | None = None
    weight: int = 1

    @classmethod
    def of(cls, pixels: np.ndarray, stands_for: int, number: int, audit_every: int) -> Self:
        """Returns the sample for the record with this `number`.

        The first row depends on the number, so that no row is favoured. It varies from one record
        to the next, and also from one audited record to the next.
        """
        height, _, channels = pixels.shape
        step = max(1, height // _ROWS_FOR_AN_ESTIMATE)
        first_row = (number // audit_every + number % audit_every) % step
        # A copy lets the image's own memory be freed.
        return cls(with_padding(pixels)[first_row::step].copy(), channels, stands_for)


def estimate(samples: Sequence[RowSample]) -> list[Moments]:
    """Returns the estimated moments for each sample. Samples of one shape are summed as one array.

    An audited record gets its estimate plus `weight` times its error. That corrects the total of
    `weight` records, including this one, whose errors are similar.
    """
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        groups[sample.rows.shape, sample.channels].append(index)
    estimates = {}
    for ((height, width, _), channels), indexes in groups.items():
        all_totals = _channel_totals([samples[index].rows for index in indexes], channels)
        for index, totals in zip(indexes, all_totals, strict=True):
            estimates[index] = _scaled_and_corrected(totals, height * width, samples[index])
    return [estimates[index] for index in range(len(samples))]


def _scaled_and_corrected(totals: list[int], sampled_pixels: int, sample: RowSample) -> Moments:
    pixels = sample.stands_for
    estimated = [pixels, *[total * pixels // sampled_pixels for total in totals]]
    if sample.exact is None:
        return estimated
    pairs = zip(estimated, sample.exact, strict=True)
    return [rough + sample.weight * (true - rough) for rough, true in pairs]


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
