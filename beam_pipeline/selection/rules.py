"""Splits, folds and caps: which images are ranked together, and what a rank decides.

`thresholds` finds the hashes at which the ranks fall.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.manifest import DROPPED, LIMIT, MAX_PER_CLASS, OLD
from beam_pipeline.sample import hashing, tables
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION, fold_name
from beam_pipeline.selection import thresholds
from beam_pipeline.selection.thresholds import FREE, Ranked, Thresholds, ranked
from beam_pipeline.sources.scan_result import DIVIDED_GROUP, Diagnostics

_IMAGES_PER_BUCKET = 50_000


def _rarest_classes(rows: pa.Table, class_counts: Mapping[str, int]) -> pa.Array:
    """Returns each row's rarest class, which is the one that chance would serve worst."""
    classes = manifest.classes_of(rows)
    by_rarity = sorted(classes.names, key=lambda name: (class_counts.get(name, 0), name))
    rarity = {name: place for place, name in enumerate(by_rarity)}
    of_codes = np.array([rarity[name] for name in classes.names], int)
    rarest = np.full(len(rows), len(by_rarity))
    np.minimum.at(rarest, classes.rows, of_codes[classes.codes])
    return tables.array([*by_rarity, ""], pa.string()).take(rarest)


def _group_names(rows: pa.Table) -> tables.Column:
    named = compute.binary_join_element_wise("group", rows["group"], " ")
    return compute.coalesce(named, compute.binary_join_element_wise("image", rows["id"], " "))


def _first_in_group(groups: np.ndarray, texts: tables.Column, where: np.ndarray) -> tables.Column:
    """Returns, for each row, the text that sorts first among its group's rows that count."""
    candidates = np.flatnonzero(where & tables.is_known(texts))
    in_order = candidates[compute.sort_indices(texts.take(candidates)).to_numpy()]
    firsts = np.full(len(groups), -1)
    found, places = np.unique(groups[in_order], return_index=True)
    firsts[found] = in_order[places]
    return texts.take(pa.array(firsts[groups], mask=firsts[groups] < 0))


def _commonest_in_group(groups: np.ndarray, texts: pa.Array, where: np.ndarray) -> tables.Column:
    """Returns, for each row, the commonest text among its group's rows that count."""
    codes, distinct = tables.codes(texts)
    _, pairs = np.unique(groups * len(distinct) + codes, return_inverse=True)
    counts, most = np.bincount(pairs, where)[pairs], np.zeros(len(groups))
    np.maximum.at(most, groups, counts)
    return _first_in_group(groups, texts, where & (counts == most[groups]))


def keep_held_out(rows: pa.Table) -> pa.Table:
    """With a base and no --splits, only what it held out has a split to keep."""
    keeps = tables.is_in(rows["pinned"], (VALIDATION, TEST)) & ~tables.is_known(rows["split"])
    return tables.set_where(rows, keeps, split=rows["pinned"])


def partition_groups(rows: pa.Table, images: int) -> Iterator[tuple[int, pa.Table]]:
    """Brings the rows of each `--group_by` value together."""
    return tables.by_hash(rows, _group_names(rows), 1 + images // _IMAGES_PER_BUCKET)


def divided_groups(rows: pa.Table) -> Diagnostics:
    """Counts whole groups whose images keep several splits of the base.

    An image can join another group, or a base be made without --group_by.
    """
    is_pinned = tables.is_known(rows["pinned"]) & tables.are_equal(rows["split"], rows["pinned"])
    rows = rows.filter(is_pinned & tables.is_known(rows["group"]) & manifest.is_pending(rows))
    pairs = set(zip(tables.values(rows["group"]), tables.values(rows["split"]), strict=True))
    found = Diagnostics()
    for group, splits in Counter(group for group, _ in pairs).items():
        if splits > 1:
            found.count(found.suspicious, DIVIDED_GROUP, group)
    return found


@dataclass(frozen=True)
class Partition:
    """Divides the images of some splits among others, its targets, class by class."""

    purpose: str
    seed: int
    takes: tuple[str | None, ...]
    shares: dict[str, float]
    by_group: bool = False

    def rank(self, rows: pa.Table, class_counts: Mapping[str, int]) -> Ranked:
        """Ranks the rows that it takes. If it goes by group, each of their groups must be whole."""
        names, strata = rows["id"], _rarest_classes(rows, class_counts)
        pins = self._targets_of(rows["pinned"])
        if self.by_group:
            names = _group_names(rows)
            groups, is_member = tables.codes(names)[0], self._is_taken(rows)
            strata = _commonest_in_group(groups, strata, is_member)
            # If none of a group's images is pinned, those that are left out remember its split.
            of_members = _first_in_group(groups, pins, is_member)
            of_left_out = _first_in_group(groups, pins, ~manifest.is_pending(rows))
            pins = compute.coalesce(pins, of_members, of_left_out)
            # Folds divide only train.
            if self.takes == (None,):
                rows = _following_their_groups(rows, groups)
        taken = np.flatnonzero(self._is_taken(rows))
        places = hashing.positions(self.purpose, self.seed, tables.as_bytes(names.take(taken)))
        pinned = tables.find(pins.take(taken), pa.array(self._targets))
        return ranked(rows, taken, strata.take(taken), places, pinned)

    def _is_taken(self, rows: pa.Table) -> np.ndarray:
        return manifest.is_pending(rows) & tables.is_in(rows["split"], self.takes)

    @property
    def _targets(self) -> list[str]:
        """A pinned image stays in its split, even if that has no share."""
        return [*self.shares, *((TRAIN, VALIDATION, TEST) if self.takes == (None,) else ())]

    def _targets_of(self, pins: tables.Column) -> tables.Column:
        """Folds count as train."""
        other = pa.scalar(TRAIN if self.takes == (None,) else None, pa.string())
        return compute.if_else(tables.is_in(pins, [*self._targets, None]), pins, other)

    def ranks(self, stratum: str, free: int, pinned: Counter[int]) -> list[int]:
        """Among the free images. They go to the targets that are furthest below their shares."""
        held = [int(pinned[target]) for target in range(len(self.shares))]
        ends = [0, *self._ends(stratum, total := free + sum(held)), total]
        wanted = [end - start for start, end in itertools.pairwise(ends)]
        short = [max(0, want - have) for want, have in zip(wanted, held, strict=True)]

        def given(level: int) -> list[int]:
            return [max(0, each - level) for each in short]

        level = bisect.bisect_left(range(total + 1), True, key=lambda n: sum(given(n)) <= free)
        counts, next_in_line = given(level), [n for n, each in enumerate(short) if each >= level]
        for target in next_in_line[: free - sum(counts)]:
            counts[target] += 1
        return list(itertools.accumulate(counts[:-1]))

    def _ends(self, stratum: str, total: int) -> list[int]:
        """Each count is its exact share, rounded down or up.

        Each class rounds at its own point, so that many small classes add up to the shares too.
        """
        if total == 1 and TRAIN in self.shares:
            return [1] * (len(self.shares) - 1)
        rounding = (
            hashing.position(f"{self.purpose} rounding", self.seed, stratum) / 2**hashing.BITS
        )
        ends = list(itertools.accumulate(self.shares.values()))
        return [math.floor(round(total * end / ends[-1], 6) + rounding) for end in ends[:-1]]

    def apply(self, items: Ranked, found: Thresholds) -> pa.Table:
        targets = np.full(len(items.rows), FREE)
        targets[items.ranks["row"].to_numpy()] = thresholds.targets(items.ranks, found)
        splits = pa.array(self._targets).take(np.maximum(targets, 0))
        return tables.set_where(items.rows, targets != FREE, split=splits)


def _following_their_groups(rows: pa.Table, groups: np.ndarray) -> pa.Table:
    """Puts each new image in the split that the input states for others of its group."""
    is_pending = manifest.is_pending(rows)
    stated = _first_in_group(groups, rows["split"], is_pending)
    is_free = ~tables.is_known(rows["split"]) & ~tables.is_known(rows["pinned"])
    return tables.set_where(rows, is_pending & is_free, split=stated)


@dataclass(frozen=True)
class Cap:
    """Keeps at most `most` images of each split, or of each class in each split."""

    purpose: str
    seed: int
    most: int

    def rank(self, rows: pa.Table, class_counts: Mapping[str, int]) -> Ranked:
        """Unlabelled images are no class, and have no cap as one."""
        is_pending, splits = manifest.is_pending(rows), manifest.splits_of(rows)
        places = hashing.positions(self.purpose, self.seed, tables.as_bytes(rows["id"]))
        if f"{OLD}id" in rows.column_names:
            places = _keep_priority(rows) << np.uint64(hashing.BITS - 2) | places >> np.uint64(2)
        if self.purpose == LIMIT:
            numbers = np.flatnonzero(is_pending)
            return ranked(rows, numbers, splits.take(numbers), places[numbers])
        classes = manifest.classes_of(rows)
        numbers, codes = (each[is_pending[classes.rows]] for each in (classes.rows, classes.codes))
        names = tables.array(classes.names, pa.string()).take(codes)
        return ranked(rows, numbers, tables.as_key(splits.take(numbers), names), places[numbers])

    def ranks(self, stratum: str, free: int, pinned: Counter[int]) -> list[int]:
        return [self.most]

    def apply(self, items: Ranked, found: Thresholds) -> pa.Table:
        is_over = np.zeros(len(items.rows), bool)
        is_over[items.ranks["row"].to_numpy()[thresholds.targets(items.ranks, found) > 0]] = True
        return tables.set_where(
            items.rows, is_over, status=DROPPED, reason=self.purpose, detail=None
        )


def _keep_priority(rows: pa.Table) -> np.ndarray:
    """What a cap kept comes first, and a newcomer to a class or a split displaces nothing."""
    old = tables.section(rows, OLD)
    has_moved = ~tables.are_equal(rows["labels"], old["labels"])
    has_moved |= ~tables.are_equal(manifest.splits_of(rows), rows["pinned"])
    return np.where(manifest.was_selected(old), has_moved, 2).astype(np.uint64)


def partitions(options: SelectionOptions) -> list[Partition]:
    steps, by_group = [], bool(options.group_by)
    if options.splits:
        steps.append(Partition("splits", options.seed, (None,), options.splits, by_group))
    if options.folds:
        folds = {fold_name(number): 1.0 for number in range(options.folds)}
        steps.append(Partition("folds", options.seed, (None, TRAIN), folds, by_group))
    return steps


def caps(options: SelectionOptions) -> list[Cap]:
    asked = {MAX_PER_CLASS: options.max_per_class, LIMIT: options.limit}
    return [Cap(name, options.seed, most) for name, most in asked.items() if most]
