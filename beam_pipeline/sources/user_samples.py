"""Checks the samples that a user's own code made, and moves any bytes in them to spill files."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box, Sample
from beam_pipeline.sources import listing
from beam_pipeline.sources.containers.spill_file import SpillFile

_BYTES = (bytes, bytearray, memoryview)


def _unlisted(path: Any) -> Blob:
    return Blob(os.fspath(path), size=0, version="")


def accept_sample(
    sample: Sample, spill_file: SpillFile, locate: Callable[[Any], Blob] = _unlisted
) -> Sample:
    """Returns a copy of the sample in the form that our own sources give.

    Lists become tuples, numpy's numbers become floats, and bytes move to `spill_file`. `locate`
    returns the file that a path names, without a version if that is not known. Raises DataError if
    a field is malformed.
    """
    if not isinstance(sample.id, str | int | os.PathLike) or sample.id == "":
        raise _invalid(sample, "no usable id", "Give it a text that no other sample has.")
    if not isinstance(sample.split, str | None):
        raise _invalid(sample, f"split={sample.split!r}", "Give it a name such as train, or None.")
    image_id = listing.image_id(str(sample.id))
    image = _image_file(sample, image_id, spill_file, locate)
    accepted = dataclasses.replace(
        sample,
        id=image_id,
        uri=image.uri,
        size=image.size,
        version=image.version,
        _listed="",
        data=None,
        labels=tuple(map(str, _items(sample, "labels", str))),
        captions=tuple(map(str, _items(sample, "captions", str))),
        objects=tuple(_checked_box(box, sample) for box in _items(sample, "objects", Box)),
        columns=_columns(sample),
        class_mask=_mask_file(sample, image.uri, spill_file, locate),
    )
    mask = accepted.class_mask
    if mask and not mask.version:
        accepted.class_mask = None
        accepted.problem = sample.problem or ("no_class_mask", f"{mask.uri} is not there")
    return accepted


def with_group(sample: Sample, group_by: str | None) -> Sample:
    """Gives a sample the group in its column `group_by`, if it has that column, and returns it."""
    sample.group = dict(sample.columns).get(group_by or "", sample.group)
    return sample


def _image_file(
    sample: Sample, image_id: str, spill_file: SpillFile, locate: Callable[[Any], Blob]
) -> Blob:
    """Returns the file that holds a sample's image, which for `data` is a part of a spill file."""
    if not isinstance(sample.uri, str | os.PathLike | None):
        fix = "Give it a path, or pass the bytes of an image file as data."
        raise _invalid(sample, f"uri={sample.uri!r:.80}", fix)
    if isinstance(sample.data, _BYTES):
        uri = locate(sample.uri or f"#{image_id}").uri
        return spill_file.add_bytes(uri, bytes(sample.data))
    if sample.data is not None:
        fix = "Give it the bytes of an image file. Pillow's `save` can write a PNG to a BytesIO."
        raise _invalid(sample, f"data of the type {type(sample.data).__name__}", fix)
    if not sample.uri:
        raise _invalid(sample, "neither uri nor data", "Give it the image's path, or its bytes.")
    file = locate(sample.uri)
    if sample.version:
        return Blob(file.uri, sample.size, sample.version)
    return file


def _mask_file(
    sample: Sample, image_uri: str, spill_file: SpillFile, locate: Callable[[Any], Blob]
) -> Blob | None:
    """Returns the file of a sample's class mask, which has no version if it is missing."""
    mask: Any = sample.class_mask
    if mask is None or (isinstance(mask, Blob) and mask.version):
        return mask
    if isinstance(mask, _BYTES):
        return spill_file.add_bytes(f"{image_uri}/class_mask", bytes(mask))
    if isinstance(mask, Blob):
        mask = mask.uri
    if not isinstance(mask, str | os.PathLike):
        fix = "Give it the path of the mask, or the bytes of a PNG."
        raise _invalid(sample, f"a class_mask of the type {type(mask).__name__}", fix)
    file = locate(mask)
    entry = None if file.version else storage.stat(file.uri)
    return Blob(file.uri, entry.size, entry.version) if entry else file


def _items(sample: Sample, field: str, kind: type) -> tuple[Any, ...]:
    """Returns a field's items as a tuple. Raises DataError unless all are of the type `kind`."""
    value = getattr(sample, field)
    if value is None:
        return ()
    if isinstance(value, kind):
        raise _invalid(sample, f"{field}={value!r}", f"Write {field}=({value!r},) for one.")
    if isinstance(value, Iterable):
        items = tuple(value)
        if all(isinstance(item, kind) for item in items):
            return items
    raise _invalid(sample, f"{field}={value!r}", f"Give it a tuple of {kind.__name__}.")


def _columns(sample: Sample) -> tuple[tuple[str, str], ...]:
    """Returns a sample's columns as pairs of text, without those whose value is None."""
    columns: Any = sample.columns or ()
    pairs = list(columns.items() if isinstance(columns, Mapping) else columns)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        fix = "Give it a dict, or a tuple of (name, value) pairs."
        raise _invalid(sample, f"columns={columns!r}", fix)
    return tuple((str(name), str(value)) for name, value in pairs if value is not None)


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


def repeated_id_error(image_id: str, count: int, uris: Iterable[str]) -> DataError:
    """Returns the error for `count` samples, of the images at `uris`, that share one id."""
    return DataError(
        f"{count:,} samples have the id {image_id!r}, such as those of "
        f"{' and '.join(sorted(uris)[:2])}.\nGive each sample an id of its own."
    )
