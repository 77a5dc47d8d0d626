"""Splits, folds and caps, decided by thresholds on a hash.

To give exactly k of a class's n images to a split, it is enough to know the k-th smallest hash in
the class. A histogram of hashes finds the bin that holds it, and sorting that one bin finds the
hash. So no worker ever holds a class, however large.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.sample import Sample, hashing
from beam_pipeline.sample.split_names import TRAIN, fold_name

_BINS = 4096
_PAST_ALL = 2**hashing.BITS

# A split and a class; either may be empty.
Stratum = tuple[str, str]
Thresholds = Mapping[Stratum, list[int]]


class Ranked(NamedTuple):
    stratum: Stratum
    place: int
    weight: int = 1

    @property
    def bin(self) -> int:
        return hashing.bucket(self.place, _BINS)


def locate(histogram: Iterable[tuple[int, int]], ranks: list[int]) -> Iterator[tuple[int, int]]:
    """For each rank, the bin that holds it and the rank inside that bin. Bin -1 is past the end."""
    bins, weights = zip(*sorted(histogram), strict=True)
    starts = [0, *itertools.accumulate(weights)]
    for rank in ranks:
        place = bisect.bisect_right(starts, rank) - 1
        yield (bins[place], rank - starts[place]) if place < len(bins) else (-1, 0)


def thresholds_in_bin(members: Iterable[tuple[int, int]], ranks: list[int]) -> list[int]:
    """For each rank, the hash below which that much weight lies, as nearly as groups allow."""
    places, weights = zip(*sorted(members), strict=True)
    ends = itertools.accumulate(weights)
    middles = [end - weight / 2 for end, weight in zip(ends, weights, strict=True)]
    return [(*places, places[-1] + 1)[bisect.bisect_left(middles, rank)] for rank in ranks]


def _passed(item: Ranked, thresholds: Thresholds) -> int:
    return bisect.bisect_right(thresholds.get(item.stratum, ()), item.place)


def stratum_class(sample: Sample, class_counts: Mapping[str, int]) -> str:
    """Of several classes the rarest, which is the one that chance would serve worst."""
    return min(sample.classes, key=lambda name: (class_counts[name], name), default="")


@dataclass(frozen=True)
class Partition:
    """Divides the samples of some splits among others, class by class."""

    purpose: str
    seed: int
    takes: tuple[str | None, ...]
    shares: dict[str, float]

    def rank(self, name: str, class_name: str, weight: int = 1) -> Ranked:
        return Ranked(("", class_name), hashing.position(self.purpose, self.seed, name), weight)

    def ranks(self, stratum: Stratum, total: int) -> list[int]:
        """Each count is its exact share, rounded down or up.

        Each class rounds at its own point, so that many small classes add up to the shares too.
        """
        rounding = hashing.position(f"{self.purpose} rounding", self.seed, stratum[1]) / _PAST_ALL
        if total == 1 and TRAIN in self.shares:
            return [1] * (len(self.shares) - 1)
        ends = list(itertools.accumulate(self.shares.values()))
        return [math.floor(round(total * end / ends[-1], 6) + rounding) for end in ends[:-1]]

    def split_of(self, item: Ranked, thresholds: Thresholds) -> str:
        return list(self.shares)[_passed(item, thresholds)]


@dataclass(frozen=True)
class Cap:
    """Keeps at most `most` samples of each split, or of each class in each split."""

    purpose: str
    seed: int
    most: int
    per_class: bool

    def rank(self, sample: Sample) -> list[Ranked]:
        place = hashing.position(self.purpose, self.seed, sample.id)
        classes = (self.per_class and sample.classes) or ("",)
        return [Ranked((sample.split or TRAIN, name), place) for name in classes]

    def ranks(self, stratum: Stratum, total: int) -> list[int]:
        """Unlabelled images are no class, and have no cap as one."""
        return [] if self.per_class and not stratum[1] else [self.most]

    def keeps(self, sample: Sample, thresholds: Thresholds) -> bool:
        return not any(_passed(item, thresholds) for item in self.rank(sample))


@dataclass
class Group:
    """The rows of one `--group_by` value: classes of those to place, and splits of the others."""

    classes: Counter[str] = field(default_factory=Counter)
    placed: set[str] = field(default_factory=set)

    def merge(self, other: Self) -> None:
        self.classes.update(other.classes)
        self.placed |= other.placed

    def commonest_class(self) -> str:
        return min(self.classes, key=lambda name: (-self.classes[name], name))


def group_name(sample: Sample) -> str:
    return f"image {sample.id}" if sample.group is None else f"group {sample.group}"


def partitions(options: SelectionOptions) -> list[Partition]:
    steps = []
    if options.splits:
        steps.append(Partition("splits", options.seed, (None,), options.splits))
    if options.folds:
        folds = {fold_name(number): 1.0 for number in range(options.folds)}
        steps.append(Partition("folds", options.seed, (None, TRAIN), folds))
    return steps


def caps(options: SelectionOptions) -> list[Cap]:
    asked = [("max_per_class", options.max_per_class, True), ("limit", options.limit, False)]
    return [Cap(name, options.seed, most, per_class) for name, most, per_class in asked if most]
