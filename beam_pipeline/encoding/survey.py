"""Looks at a sample of the files before encoding, for what must hold for the whole set."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.config.views import EncodeOptions, FetchOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.encoding import user_transform
from beam_pipeline.encoding.annotations import class_masks, mask_kinds
from beam_pipeline.encoding.fetch import Fetched, fetch
from beam_pipeline.encoding.image import budget, decode, raster
from beam_pipeline.sample import RejectedError, Sample, hashing, image_formats, masks, tables
from beam_pipeline.selection.units import with_versions
from beam_pipeline.storage import members

_SAMPLE_SIZE, _DECODED_AT_ONCE = 100, 4
# Only these formats can have more than 8 bits or more than 4 bands.
RASTER_FORMATS = {"PNG", "TIFF", "PPM", "JPEG2000"}
_NEVER_RASTERS = r"\.(jpe?g|webp|gif|bmp)$"


@dataclasses.dataclass
class Survey:
    """Holds the rows whose ids have the lowest hashes, which are the same on every runner."""

    # The first are images that may be of more than 8 bits. The others have a class mask.
    images: pa.Table = dataclasses.field(default_factory=lambda: manifest.new_rows(0, {}))
    masked: pa.Table = dataclasses.field(default_factory=lambda: manifest.new_rows(0, {}))

    def add(self, rows: pa.Table) -> None:
        is_pending = manifest.is_pending(rows)
        names = rows["id"].cast(pa.binary())
        is_photo = tables.mask(
            compute.match_substring_regex(names, _NEVER_RASTERS, ignore_case=True)
        )
        self.images = _lowest(self.images, rows.filter(is_pending & ~is_photo))
        self.masked = _lowest(
            self.masked, rows.filter(is_pending & tables.mask(rows["has_class_mask"]))
        )

    def merge(self, other: Self) -> None:
        self.images, self.masked = (
            _lowest(self.images, other.images),
            _lowest(self.masked, other.masked),
        )


def _lowest(rows: pa.Table, more: pa.Table) -> pa.Table:
    if not len(more):
        return rows
    rows = tables.concat([rows, more.select(rows.column_names)])
    return rows.take(
        np.argsort(hashing.positions("survey", 0, tables.as_bytes(rows["id"])))[:_SAMPLE_SIZE]
    )


class SeenImage(NamedTuple):
    """What one image of the sample showed."""

    notices: Sequence[str] = ()
    # Some of its values, if it has more than 8 bits.
    values: np.ndarray | None = None


def look_at_images(
    survey: Survey, options: EncodeOptions, fetching: FetchOptions
) -> list[SeenImage]:
    """Decodes the sample's images. The run itself reports those that cannot be decoded."""

    def look(sample: Sample) -> SeenImage:
        files = fetch(sample, fetching)
        if not isinstance(files, Fetched):
            return SeenImage()
        if image_formats.format_of(files.image) not in RASTER_FORMATS:
            return SeenImage()
        try:
            return _look_at(files.image, sample, options)
        except RejectedError:
            return SeenImage()

    return list(
        storage.parallel_map(look, to_samples(with_versions(survey.images)), _DECODED_AT_ONCE)
    )


def _look_at(data: bytes, sample: Sample, options: EncodeOptions) -> SeenImage:
    with budget.MemoryReservation(options.max_pixels) as reservation:
        picture = decode.decode(data, options, "crop", reservation.set)
        if options.transform:
            picture, _ = user_transform.apply(options.transform, picture, sample, options)
        if picture.full_depth and picture.full_depth.is_deep:
            return SeenImage(picture.notices, raster.sampled_values(picture.full_depth))
        return SeenImage(picture.notices)


def range_of(images: Iterable[SeenImage]) -> tuple[float, float] | None:
    """Returns the range for `--value_range auto`, or None if no image has more than 8 bits."""
    parts = [image.values for image in images if image.values is not None and image.values.size]
    if not parts:
        return None
    low, high = raster.usual_range(np.concatenate(parts))
    if low == high:
        low, high = min(0.0, low), max(0.0, high)
    return (low, high) if low < high else None


def count_notices(images: Iterable[SeenImage]) -> Counter[str]:
    return Counter(name for image in images for name in image.notices)


def has_binary_masks(survey: Survey, options: EncodeOptions, fetching: FetchOptions) -> bool:
    """Returns whether the sample's masks are black and white. One mask of ids ends the search."""
    kinds = set()
    for sample in to_samples(survey.masked):
        mask = sample.class_mask
        if not mask or masks.is_panoptic(sample.objects) or mask.version == members.UNREAD:
            continue
        files = fetch(Sample(sample.id, mask.uri, size=mask.size, version=mask.version), fetching)
        if not isinstance(files, Fetched):
            continue
        try:
            _, kind = class_masks.decode_and_classify(mask, files.image, options)
        except RejectedError:
            continue
        if kind in (mask_kinds.IDS, mask_kinds.IDS_AND_255):
            return False
        kinds.add(kind)
    return bool(kinds - {mask_kinds.BLANK})
