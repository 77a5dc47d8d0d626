"""What `plan` learns from metadata: exact counts, and a seeded sample to encode."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.sample import Sample, hashing
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.selection import units
from beam_pipeline.storage import members

# Stored sizes of photos vary by about a third, so 200 put the mean within about 5%.
_MOST_IMAGES, _FEWEST_IMAGES, _MOST_BYTES = 200, 16, 200_000_000
# The band of images that their source has already rejected.
_DOOMED = -1
# That of pictures in containers that were passed over. Those that were kept stand for them.
_UNREAD = -2


class _Drawn(NamedTuple):
    place: int
    sample: Sample


@dataclass
class Band:
    """Files within a factor of two in size, which cost about the same. Counted by split."""

    images: Counter[str] = field(default_factory=Counter)
    source_bytes: Counter[str] = field(default_factory=Counter)
    _drawn: list[_Drawn] = field(default_factory=list)

    @property
    def weight(self) -> int:
        """Its bytes. Annotation files give no sizes, and then each image weighs the same."""
        return self.source_bytes.total() or self.images.total()

    def offer(self, drawn: _Drawn) -> None:
        bisect.insort(self._drawn, drawn, key=lambda each: each.place)
        del self._drawn[_MOST_IMAGES:]

    def merge(self, other: Self) -> None:
        self.images.update(other.images)
        self.source_bytes.update(other.source_bytes)
        for drawn in other._drawn:
            self.offer(drawn)

    def first(self, count: int) -> list[Sample]:
        """Fewer if they are large, which an annotation file's images show only now."""
        samples = units.look_up(each.sample for each in self._drawn[:count])
        ends = list(itertools.accumulate(sample.size for sample in samples))
        return samples[: max(_FEWEST_IMAGES, bisect.bisect_right(ends, _MOST_BYTES))]


@dataclass
class SizeSampler:
    """Bounded in size, and merged in any order with the same result."""

    seed: int
    bands: defaultdict[int, Band] = field(default_factory=lambda: defaultdict(Band))
    # The images, classes and annotations of each split.
    totals: WriteStats = field(default_factory=WriteStats)

    def add(self, sample: Sample) -> None:
        split = sample.split or TRAIN
        versions = sample.version, sample.class_mask and sample.class_mask.version
        is_unread = members.UNREAD in versions and not sample.problem
        number = _DOOMED if sample.problem else _UNREAD if is_unread else sample.size.bit_length()
        band = self.bands[number]
        band.images[split] += 1
        band.source_bytes[split] += sample.size
        if not is_unread:
            band.offer(_Drawn(hashing.position("plan", self.seed, sample.id), sample))
        if not sample.problem:
            self.totals.count_image(split, sample.labels)
            self.totals.counts.update((split, f"object/{each.label}") for each in sample.objects)
            self.totals.counts[split, "held/masks"] += sum(bool(o.mask) for o in sample.objects)
            self.totals.counts[split, "held/class_masks"] += sample.class_mask is not None
            self.totals.counts[split, "held/captions"] += len(sample.captions)

    def merge(self, other: Self) -> None:
        self.totals.merge(other.totals)
        for number, band in other.bands.items():
            self.bands[number].merge(band)

    @property
    def can_draw(self) -> bool:
        return _UNREAD not in self.bands or any(number >= 0 for number in self.bands)

    def draw(self) -> list[tuple[Band, list[Sample]]]:
        """Some of each band, so that a few huge files among many small ones are not missed."""
        bands = [band for _, band in sorted(self.bands.items())]
        if _UNREAD in self.bands:
            for drawn in (each for n in self.bands if n >= 0 for each in self.bands[n]._drawn):
                self.bands[_UNREAD].offer(drawn)
        images = sum(band.images.total() for band in bands)
        size = sum(band.weight for band in bands)
        if images <= _MOST_IMAGES and size <= _MOST_BYTES:
            return [(band, band.first(images)) for band in bands]

        def wanted(band: Band) -> int:
            share = (band.images.total() / images + band.weight / size) / 2
            affordable = max(_FEWEST_IMAGES, _MOST_BYTES * band.images.total() / band.weight)
            return max(2, math.ceil(share * min(_MOST_IMAGES, affordable)))

        return [(band, band.first(wanted(band))) for band in bands]
