"""Applies --drop and --min_side, by the rows alone. So no part depends on them."""

import numpy as np
import pyarrow as pa

from beam_pipeline.config.views import CurationOptions
from beam_pipeline.dataset import image_metrics, manifest
from beam_pipeline.encoding.parts import Dropped
from beam_pipeline.sample import tables
from beam_pipeline.sample.geometry import Size

MIN_SIDE = "min_side"


def unwanted(rows: pa.Table, options: CurationOptions) -> Dropped:
    if not (options.drop or options.min_side):
        return {}
    is_written, dropped = manifest.is_written(rows), Dropped()
    width, height = (tables.numbers(rows[f"source_{side}"]).clip(1) for side in Size._fields)
    for row in np.flatnonzero(is_written & (np.minimum(width, height) < (options.min_side or 0))):
        dropped[int(row)] = MIN_SIDE, f"it is {Size(width[row], height[row])}"
    darkest, lightest, sharpness = (
        rows[name].to_numpy() for name in ("darkest", "lightest", "sharpness")
    )
    for name, (has_flaw, _) in image_metrics.flaws(
        darkest, lightest, sharpness, (width, height)
    ).items():
        for row in np.flatnonzero(is_written & has_flaw & (name in options.drop)):
            dropped.setdefault(int(row), (name, f"--drop has {name}"))
    return dropped
