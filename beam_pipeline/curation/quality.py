"""Applies `--drop` and `--min_side`.

The decision needs only the manifest rows, so changing these options makes no encoded part invalid.
"""

import numpy as np
import pyarrow as pa

from beam_pipeline.config.views import CurationOptions
from beam_pipeline.dataset import image_metrics, manifest
from beam_pipeline.encoding.parts import Dropped
from beam_pipeline.sample import tables
from beam_pipeline.sample.geometry import Size

# The manifest's reason for an image that --min_side drops.
MIN_SIDE = "min_side"


def rows_to_drop(rows: pa.Table, options: CurationOptions) -> Dropped:
    """Returns the reason and the detail for each written row to drop, by the row's index.

    An image that is both too small and flawed is dropped for its size.
    """
    if not (options.drop or options.min_side):
        return {}
    dropped: Dropped = {}
    is_written = manifest.is_written(rows)
    width = tables.numbers(rows["source_width"]).clip(1)
    height = tables.numbers(rows["source_height"]).clip(1)

    is_too_small = np.minimum(width, height) < (options.min_side or 0)
    for row in np.flatnonzero(is_written & is_too_small):
        dropped[int(row)] = MIN_SIDE, f"it is {Size(width[row], height[row])}"

    darkest = rows["darkest"].to_numpy()
    lightest = rows["lightest"].to_numpy()
    sharpness = rows["sharpness"].to_numpy()
    flaws = image_metrics.flaws(darkest, lightest, sharpness, (width, height))
    for name, (has_flaw, _) in flaws.items():
        if name not in options.drop:
            continue
        for row in np.flatnonzero(is_written & has_flaw):
            dropped.setdefault(int(row), (name, f"--drop has {name}"))
    return dropped
