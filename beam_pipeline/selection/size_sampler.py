"""Draws a seeded sample of the images, from which `encoding.trials` estimates the output's size.

The sample is stratified by file size, so that a few huge files among many small ones are not
missed.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.sample import tables
from beam_pipeline.selection import units
from beam_pipeline.selection.lineage import is_from_data_set
from beam_pipeline.storage import members

# Stored sizes of photographs vary by about a third, so 200 put the mean within about 5%.
_MOST_IMAGES = 200
# The sample shrinks if its files would exceed this many bytes, but not below `_FEWEST_IMAGES`.
_MOST_BYTES = 200_000_000
_FEWEST_IMAGES = 16

# A band's key is the number of bits in its files' sizes, or one of these two.
# The band of images that the sources stage has already found a reason to reject.
_REJECTED_BAND = -1
# The band of images that a preview of their container skipped. The other images stand for them.
_UNREAD_BAND = -2


@dataclass
class SizeBand:
    """The files whose sizes are within a factor of two, and so cost about the same to encode."""

    # Totals of all files in the band, by split.
    images: Counter[str] = field(default_factory=Counter)
    source_bytes: Counter[str] = field(default_factory=Counter)
    # The candidates for the sample: the rows with the lowest hashes in their column `draw`.
    drawn: pa.Table | None = None

    @property
    def weight(self) -> int:
        """Returns the band's bytes, or its number of images if the input gave no file sizes."""
        return self.source_bytes.total() or self.images.total()

    def add_candidates(self, rows: pa.Table | None) -> None:
        """Adds rows to `drawn`, and keeps only those with the lowest hashes."""
        candidate_tables = [table for table in (self.drawn, rows) if table is not None]
        if not candidate_tables:
            return
        candidates = tables.concat(candidate_tables)
        order = compute.sort_indices(candidates, [("draw", "ascending"), ("id", "ascending")])
        self.drawn = tables.take(candidates, tables.numbers(order)[:_MOST_IMAGES])

    def merge(self, other: Self) -> None:
        """Adds the totals and the candidates of another band of the same file sizes."""
        self.images.update(other.images)
        self.source_bytes.update(other.source_bytes)
        self.add_candidates(other.drawn)

    def take(self, count: int) -> pa.Table:
        """Returns the first `count` candidates, or fewer if their files are large.

        The sizes of files that only an annotation file named are looked up here.
        """
        assert self.drawn is not None
        rows = units.with_versions(self.drawn[:count])
        is_affordable = np.cumsum(tables.numbers(rows["source_bytes"])) <= _MOST_BYTES
        return rows[: max(_FEWEST_IMAGES, is_affordable.sum())]


@dataclass
class SizeSampler:
    """A bounded sample of the pending rows, which is the same in whatever order rows are added."""

    seed: int
    bands: defaultdict[int, SizeBand] = field(default_factory=lambda: defaultdict(SizeBand))

    def add(self, rows: pa.Table) -> None:
        """Counts each pending row in its band, and considers it for the sample."""
        file_sizes = tables.numbers(rows["source_bytes"])
        draws = tables.quick_hashes(rows["id"], self.seed)
        # The binary exponent of a number is its count of bits.
        _, size_bits = np.frexp(file_sizes)
        band_keys = np.where(_is_unread(rows), _UNREAD_BAND, size_bits)
        band_keys[tables.is_known(rows["reason"])] = _REJECTED_BAND
        split_codes, splits = tables.codes(manifest.splits_of(rows))
        pending = np.flatnonzero(manifest.is_pending(rows))
        rows = rows.append_column("draw", [draws])
        for key, indices in tables.group_rows(band_keys[pending]):
            band = self.bands[key]
            in_band = pending[indices]
            for code, in_split in tables.group_rows(split_codes[in_band]):
                band.images[splits[code]] += len(in_split)
                band.source_bytes[splits[code]] += int(file_sizes[in_band[in_split]].sum())
            if key != _UNREAD_BAND:
                lowest = in_band[np.argsort(draws[in_band])[:_MOST_IMAGES]]
                band.add_candidates(tables.take(rows, lowest))

    def merge(self, other: Self) -> None:
        """Adds all that another sampler has seen."""
        for key, band in other.bands.items():
            self.bands[key].merge(band)

    @property
    def can_draw(self) -> bool:
        """Returns False if there are unread images and no readable ones to stand for them."""
        return _UNREAD_BAND not in self.bands or any(key >= 0 for key in self.bands)

    @property
    def has_stored_images(self) -> bool:
        """Returns whether any candidate comes from a data set, whose encoded images are kept."""
        return any(
            band.drawn and is_from_data_set(band.drawn).any() for band in self.bands.values()
        )

    def draw(self) -> list[tuple[SizeBand, pa.Table]]:
        """Returns each band with the rows to encode for it. A small input is returned whole."""
        bands = [band for _, band in sorted(self.bands.items())]
        if _UNREAD_BAND in self.bands:
            for key, band in self.bands.items():
                if key >= 0:
                    self.bands[_UNREAD_BAND].add_candidates(band.drawn)
        total_images = sum(band.images.total() for band in bands)
        total_weight = sum(band.weight for band in bands)
        if total_images <= _MOST_IMAGES and total_weight <= _MOST_BYTES:
            return [(band, band.take(total_images)) for band in bands]

        def sample_size(band: SizeBand) -> int:
            """Returns how many images to sample from a band, by its share of images and bytes."""
            share_of_images = band.images.total() / total_images
            share_of_bytes = band.weight / total_weight
            share = (share_of_images + share_of_bytes) / 2
            affordable = max(_FEWEST_IMAGES, _MOST_BYTES * band.images.total() / band.weight)
            # A variance needs at least two images.
            return max(2, math.ceil(share * min(_MOST_IMAGES, affordable)))

        return [(band, band.take(sample_size(band))) for band in bands]


def _is_unread(rows: pa.Table) -> np.ndarray:
    """Returns which rows have an image or a class mask that a preview of a container skipped."""
    is_unread = tables.is_in(rows["source_version"], [members.UNREAD])
    with_mask = np.flatnonzero(tables.mask(rows["has_class_mask"]))
    for index, sample in zip(with_mask, to_samples(rows.take(with_mask)), strict=True):
        if sample.class_mask and sample.class_mask.version == members.UNREAD:
            is_unread[index] = True
    return is_unread
