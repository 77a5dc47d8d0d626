"""Splits, folds and caps: which samples are ranked together, and what a rank decides.

`thresholds` finds the hashes at which the ranks fall.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.sample import hashing
from beam_pipeline.sample.batches import Batch, Same
from beam_pipeline.sample.split_names import TRAIN, fold_name
from beam_pipeline.selection.sample_stats import classes_of
from beam_pipeline.selection.thresholds import Ranked, Stratum, Thresholds, ranked

_PAST_ALL = 2**hashing.BITS
_IMAGES_PER_BUCKET = 50_000


def _strata_of(samples: Batch, class_counts: Mapping[str, int]) -> list[Stratum]:
    """Of several classes the rarest, which is the one that chance would serve worst."""
    classes = classes_of(samples)
    strata = {
        names: ("", min(names, key=lambda name: (class_counts[name], name), default=""))
        for names in set(classes)
    }
    return list(map(strata.__getitem__, classes))


def _group_names(samples: Batch) -> list[str]:
    return [
        f"image {name}" if group is None else f"group {group}"
        for name, group in zip(samples["id"], samples["group"], strict=True)
    ]


def deal_groups(samples: Batch, images: int) -> list[tuple[int, Batch]]:
    """Brings the rows of each `--group_by` value together."""
    return samples.deal(hashing.scatter(_group_names(samples), 1 + images // _IMAGES_PER_BUCKET))


@dataclass(frozen=True)
class Partition:
    """Divides the samples of some splits among others, class by class."""

    purpose: str
    seed: int
    takes: tuple[str | None, ...]
    shares: dict[str, float]

    def rank(self, samples: Batch, class_counts: Mapping[str, int]) -> Ranked:
        rows = [row for row, split in enumerate(samples["split"]) if split in self.takes]
        ids, strata = samples["id"], _strata_of(samples, class_counts)
        places = hashing.positions(self.purpose, self.seed, map(ids.__getitem__, rows))
        return ranked(samples, rows, list(map(strata.__getitem__, rows)), places)

    def rank_groups(
        self, bucket: Iterable[Batch], class_counts: Mapping[str, int]
    ) -> Iterator[Ranked]:
        """Each row takes the place and the commonest class of its group. It reads them twice."""
        members: defaultdict[str, Counter[Stratum]] = defaultdict(Counter)
        placed: dict[str, str] = {}
        for samples in bucket:
            rows = _group_names(samples), samples["split"], _strata_of(samples, class_counts)
            for name, split, stratum in zip(*rows, strict=True):
                if split in self.takes:
                    members[name][stratum] += 1
                # New rows follow those of their group that have a split. Folds divide only train.
                elif split and self.takes == (None,):
                    placed[name] = min(split, placed.get(name, split))
        strata = {name: min(its, key=lambda s: (-its[s], s)) for name, its in members.items()}
        for samples in bucket:
            names = _group_names(samples)
            splits = [
                placed.get(name) if split is None else split
                for name, split in zip(names, samples["split"], strict=True)
            ]
            yield self._as_groups(samples.with_columns(split=splits), names, strata)

    def _as_groups(self, samples: Batch, names: list[str], strata: dict[str, Stratum]) -> Ranked:
        rows = [row for row, split in enumerate(samples["split"]) if split in self.takes]
        places = hashing.positions(self.purpose, self.seed, (names[row] for row in rows))
        return ranked(samples, rows, [strata[names[row]] for row in rows], places)

    def ranks(self, stratum: Stratum, total: int) -> list[int]:
        """Each count is its exact share, rounded down or up.

        Each class rounds at its own point, so that many small classes add up to the shares too.
        """
        rounding = hashing.position(f"{self.purpose} rounding", self.seed, stratum[1]) / _PAST_ALL
        if total == 1 and TRAIN in self.shares:
            return [1] * (len(self.shares) - 1)
        ends = list(itertools.accumulate(self.shares.values()))
        return [math.floor(round(total * end / ends[-1], 6) + rounding) for end in ends[:-1]]

    def assign(self, items: Ranked, thresholds: Thresholds) -> Batch:
        splits, names = list(items.samples["split"]), list(self.shares)
        for row, stratum, place in zip(*items.ranks.columns(), strict=True):
            splits[row] = names[bisect.bisect_right(thresholds.get(stratum, ()), place)]
        return items.samples.with_columns(split=splits)


@dataclass(frozen=True)
class Cap:
    """Keeps at most `most` samples of each split, or of each class in each split."""

    purpose: str
    seed: int
    most: int
    per_class: bool

    def rank(self, samples: Batch) -> Ranked:
        places = hashing.positions(self.purpose, self.seed, samples["id"])
        classes: Sequence[tuple[str, ...]] = (
            classes_of(samples) if self.per_class else [()] * len(samples)
        )
        rows, strata = [], []
        for row, (split, names) in enumerate(zip(samples["split"], classes, strict=True)):
            for name in names or ("",):
                rows.append(row)
                strata.append((split or TRAIN, name))
        return ranked(samples, rows, strata, [places[row] for row in rows])

    def ranks(self, stratum: Stratum, total: int) -> list[int]:
        """Unlabelled images are no class, and have no cap as one."""
        return [] if self.per_class and not stratum[1] else [self.most]

    def apply(self, items: Ranked, thresholds: Thresholds) -> tuple[Batch, Batch]:
        """Those that it keeps, and the others, with the column `reason`."""
        over = {
            row
            for row, stratum, place in zip(*items.ranks.columns(), strict=True)
            if bisect.bisect_right(thresholds.get(stratum, ()), place)
        }
        rest = [row for row in range(len(items.samples)) if row not in over]
        kept, dropped = items.samples.take_each([rest, sorted(over)])
        return kept, dropped.with_columns(reason=Same(self.purpose))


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
