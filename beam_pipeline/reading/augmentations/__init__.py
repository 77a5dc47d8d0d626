"""The augmentations that change a decoded row, and those that mix pairs of rows.

A reader calls `check_fields` once. For each row, it crops, flips and turns, and then calls a
`RowAugmenter`. It then calls a `Mixer` on the rows together, before any transform of the user's.
"""

from beam_pipeline.reading.augmentations.checks import check_fields
from beam_pipeline.reading.augmentations.mixing import Mixer
from beam_pipeline.reading.augmentations.row import RowAugmenter

__all__ = ["Mixer", "RowAugmenter", "check_fields"]
