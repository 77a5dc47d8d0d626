"""Checks samples that a user's own Beam transforms made or changed."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from beam_pipeline.errors import DataError
from beam_pipeline.sample import Box, Sample, tables


def validate_sample(sample: Any) -> Sample:
    """Returns a copy of the sample with the types that our own sources give.

    Lists become tuples, and numpy's numbers become floats. Raises DataError if the value is no
    `Sample`, or if its labels, captions or boxes are malformed.
    """
    if not isinstance(sample, Sample):
        raise DataError(f"WriteDataset was given {sample!r}.\nGive it only Sample objects.")
    for field, kind in (("labels", str), ("captions", str), ("objects", Box)):
        value = getattr(sample, field)
        if isinstance(value, kind):
            raise _invalid(sample, f"{field}={value!r}", f"Write {field}=({value!r},) for one.")
        if not all(isinstance(item, kind) for item in value or ()):
            raise _invalid(sample, f"{field}={value!r}", f"Give it a tuple of {kind.__name__}.")
    return dataclasses.replace(
        sample,
        uri=os.fspath(sample.uri),
        labels=tuple(map(str, sample.labels or ())),
        captions=tuple(map(str, sample.captions or ())),
        objects=tuple(_checked_box(box, sample) for box in sample.objects or ()),
    )


def _checked_box(box: Box, sample: Sample) -> Box:
    """Returns the box with its numbers as floats. Raises DataError if it is malformed."""
    try:
        corners = tuple(map(float, box.box))
        keypoints = tuple(map(float, box.keypoints))
        area = None if box.area is None else float(box.area)
        is_finite = all(map(math.isfinite, (*corners, *keypoints, area or 0)))
        has_right_lengths = len(corners) == 4 and len(keypoints) % 3 == 0
        if isinstance(box.label, str) and has_right_lengths and is_finite:
            return box._replace(label=str(box.label), box=corners, area=area, keypoints=keypoints)
    except (TypeError, ValueError):
        pass
    fix = "Give it a class name and four finite numbers, and three for each keypoint."
    raise _invalid(sample, repr(box), fix)


def _invalid(sample: Sample, value: str, fix: str) -> DataError:
    """Returns the error that says that a sample has a bad `value`, and how to fix it."""
    return DataError(f"The sample {sample.id!r} has {value}.\n{fix}")


def refuse_repeats(bucket: Iterable[pa.Table]) -> None:
    """Raises DataError if two samples share an id. All rows with one id must be in the bucket."""
    rows = tables.concat(bucket)
    for image_id, count in sorted(tables.counts(rows["id"]).items()):
        if count > 1:
            uris = tables.values(rows["source"].filter(tables.is_in(rows["id"], [image_id])))
            raise DataError(
                f"{count:,} samples have the id {image_id!r}, such as those of "
                f"{' and '.join(sorted(uris)[:2])}.\nGive each sample an id of its own."
            )
