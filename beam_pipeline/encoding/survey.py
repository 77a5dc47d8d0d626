"""Inspects a sample of the files before encoding, to settle what must be the same for all images.

That is the value range of images with more than 8 bits, and whether masks are black and white.
"""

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

_SAMPLE_SIZE = 100
_DECODED_AT_ONCE = 4
# Only these formats can have more than 8 bits or more than 4 bands.
RASTER_FORMATS = {"PNG", "TIFF", "PPM", "JPEG2000"}
# Matches the names of files that are in none of those formats.
_EIGHT_BIT_SUFFIX = r"\.(jpe?g|webp|gif|bmp)$"


@dataclasses.dataclass
class Survey:
    """Two small samples of the pending rows.

    Each has the rows whose ids have the lowest hashes, and so is the same on every runner.
    """

    # Images that may have more than 8 bits, judged by their names.
    images: pa.Table = dataclasses.field(default_factory=lambda: manifest.new_rows(0, {}))
    # Images that have a class mask.
    masked: pa.Table = dataclasses.field(default_factory=lambda: manifest.new_rows(0, {}))

    def add(self, rows: pa.Table) -> None:
        """Considers the pending rows for both samples."""
        is_pending = manifest.is_pending(rows)
        names = rows["id"].cast(pa.binary())
        is_eight_bit = tables.mask(
            compute.match_substring_regex(names, _EIGHT_BIT_SUFFIX, ignore_case=True)
        )
        has_mask = tables.mask(rows["has_class_mask"])
        self.images = _keep_lowest_hashes(self.images, rows.filter(is_pending & ~is_eight_bit))
        self.masked = _keep_lowest_hashes(self.masked, rows.filter(is_pending & has_mask))

    def merge(self, other: Self) -> None:
        """Considers the rows of another survey for both samples."""
        self.images = _keep_lowest_hashes(self.images, other.images)
        self.masked = _keep_lowest_hashes(self.masked, other.masked)


def _keep_lowest_hashes(rows: pa.Table, more_rows: pa.Table) -> pa.Table:
    if not len(more_rows):
        return rows
    rows = tables.concat([rows, more_rows.select(rows.column_names)])
    sort_keys = hashing.positions("survey", 0, tables.as_bytes(rows["id"]))
    return rows.take(np.argsort(sort_keys)[:_SAMPLE_SIZE])


class SurveyedImage(NamedTuple):
    """What decoding revealed about one surveyed image."""

    # Names from the `raster` module.
    notices: Sequence[str] = ()
    # A sample of the image's values, if it has more than 8 bits.
    values: np.ndarray | None = None


def inspect_images(
    survey: Survey, options: EncodeOptions, fetching: FetchOptions
) -> list[SurveyedImage]:
    """Decodes the survey's images, and returns a `SurveyedImage` for each.

    It is empty for a file that is in no raster format or cannot be decoded. The run itself reports
    the files that it rejects.
    """

    def fetch_and_inspect(sample: Sample) -> SurveyedImage:
        """Inspects one file. Returns an empty result for a reject or a non-raster format."""
        files = fetch(sample, fetching)
        if not isinstance(files, Fetched):
            return SurveyedImage()
        if image_formats.format_of(files.image) not in RASTER_FORMATS:
            return SurveyedImage()
        try:
            return _inspect(files.image, sample, options)
        except RejectedError:
            return SurveyedImage()

    samples = to_samples(with_versions(survey.images))
    return list(storage.parallel_map(fetch_and_inspect, samples, _DECODED_AT_ONCE))


def _inspect(data: bytes, sample: Sample, options: EncodeOptions) -> SurveyedImage:
    """Decodes an image, and returns its notices and, if it has over 8 bits, sampled values.

    It applies --transform first, if there is one.
    """
    with budget.MemoryReservation(options.max_pixels) as reservation:
        decoded = decode.decode(data, options, "crop", reservation.set)
        if options.transform:
            decoded, _ = user_transform.apply(options.transform, decoded, sample, options)
        if decoded.full_depth and decoded.full_depth.is_deep:
            return SurveyedImage(decoded.notices, raster.sampled_values(decoded.full_depth))
        return SurveyedImage(decoded.notices)


def auto_value_range(images: Iterable[SurveyedImage]) -> tuple[float, float] | None:
    """Returns the low and the high end of the range for `--value_range auto`.

    Returns None if no image has more than 8 bits, or if all their values are 0.
    """
    values = [image.values for image in images if image.values is not None and image.values.size]
    if not values:
        return None
    low, high = raster.usual_range(np.concatenate(values))
    if low == high:
        # There is only one value, so the range runs between it and 0.
        low = min(0.0, low)
        high = max(0.0, high)
    return (low, high) if low < high else None


def count_notices(images: Iterable[SurveyedImage]) -> Counter[str]:
    """Returns how many of the images have each notice."""
    counts: Counter[str] = Counter()
    for image in images:
        counts.update(image.notices)
    return counts


def has_binary_masks(survey: Survey, options: EncodeOptions, fetching: FetchOptions) -> bool:
    """Reads the survey's masks, and returns whether they are black and white.

    That is so if none holds class ids and at least one is not blank. Unreadable masks are skipped.
    """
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
