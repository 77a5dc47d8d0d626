"""Draws a seeded sample of the images, from which `encoding.trials` estimates the whole."""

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

# Stored sizes of photos vary by about a third, so 200 put the mean within about 5%.
_MOST_IMAGES, _FEWEST_IMAGES, _MOST_BYTES = 200, 16, 200_000_000
# The band of images that their source has already rejected.
_DOOMED = -1
# That of pictures in containers that were passed over. Those that were kept stand for them.
_UNREAD = -2


@dataclass
class Band:
    """Files within a factor of two in size, which cost about the same. Counted by split."""

    images: Counter[str] = field(default_factory=Counter)
    source_bytes: Counter[str] = field(default_factory=Counter)
    # These rows have the lowest values in their column `draw`.
    drawn: pa.Table | None = None

    @property
    def weight(self) -> int:
        """Its bytes. Annotation files give no sizes, and then each image weighs the same."""
        return self.source_bytes.total() or self.images.total()

    def offer(self, rows: pa.Table | None) -> None:
        if offered := [each for each in (self.drawn, rows) if each is not None]:
            order = [("draw", "ascending"), ("id", "ascending")]
            rows = tables.concat(offered)
            self.drawn = tables.take(
                rows, tables.numbers(compute.sort_indices(rows, order))[:_MOST_IMAGES]
            )

    def merge(self, other: Self) -> None:
        self.images.update(other.images)
        self.source_bytes.update(other.source_bytes)
        self.offer(other.drawn)

    def first(self, count: int) -> pa.Table:
        """Returns fewer if they are large, which an annotation file's images show only now."""
        assert self.drawn is not None
        rows = units.with_versions(self.drawn[:count])
        affordable = np.cumsum(tables.numbers(rows["source_bytes"])) <= _MOST_BYTES
        return rows[: max(_FEWEST_IMAGES, affordable.sum())]


@dataclass
class SizeSampler:
    """Bounded in size, and merged in any order with the same result."""

    seed: int
    bands: defaultdict[int, Band] = field(default_factory=lambda: defaultdict(Band))

    def add(self, rows: pa.Table) -> None:
        sizes, draws = (
            tables.numbers(rows["source_bytes"]),
            tables.quick_hashes(rows["id"], self.seed),
        )
        # The exponent of a number is its count of bits.
        numbers = np.where(_is_unread(rows), _UNREAD, np.frexp(sizes)[1])
        numbers[tables.is_known(rows["reason"])] = _DOOMED
        codes, splits = tables.codes(manifest.splits_of(rows))
        rows, pending = (
            rows.append_column("draw", [draws]),
            np.flatnonzero(manifest.is_pending(rows)),
        )
        for number, places in tables.group_rows(numbers[pending]):
            band, own = self.bands[number], pending[places]
            for code, of_split in tables.group_rows(codes[own]):
                band.images[splits[code]] += len(of_split)
                band.source_bytes[splits[code]] += int(sizes[own[of_split]].sum())
            if number != _UNREAD:
                lowest = own[np.argsort(draws[own])[:_MOST_IMAGES]]
                band.offer(tables.take(rows, lowest))

    def merge(self, other: Self) -> None:
        for number, band in other.bands.items():
            self.bands[number].merge(band)

    @property
    def can_draw(self) -> bool:
        return _UNREAD not in self.bands or any(number >= 0 for number in self.bands)

    @property
    def has_stored_images(self) -> bool:
        """Returns whether some of the images come from a data set, whose pictures are kept."""
        return any(
            band.drawn and is_from_data_set(band.drawn).any() for band in self.bands.values()
        )

    def draw(self) -> list[tuple[Band, pa.Table]]:
        """Some of each band, so that a few huge files among many small ones are not missed."""
        bands = [band for _, band in sorted(self.bands.items())]
        if _UNREAD in self.bands:
            for number in [each for each in self.bands if each >= 0]:
                self.bands[_UNREAD].offer(self.bands[number].drawn)
        images = sum(band.images.total() for band in bands)
        size = sum(band.weight for band in bands)
        if images <= _MOST_IMAGES and size <= _MOST_BYTES:
            return [(band, band.first(images)) for band in bands]

        def wanted(band: Band) -> int:
            share = (band.images.total() / images + band.weight / size) / 2
            affordable = max(_FEWEST_IMAGES, _MOST_BYTES * band.images.total() / band.weight)
            return max(2, math.ceil(share * min(_MOST_IMAGES, affordable)))

        return [(band, band.first(wanted(band))) for band in bands]


def _is_unread(rows: pa.Table) -> np.ndarray:
    is_unread = tables.is_in(rows["source_version"], [members.UNREAD])
    masked = np.flatnonzero(tables.mask(rows["has_class_mask"]))
    for row, sample in zip(masked, to_samples(rows.take(masked)), strict=True):
        is_unread[row] |= bool(sample.class_mask and sample.class_mask.version == members.UNREAD)
    return is_unread
