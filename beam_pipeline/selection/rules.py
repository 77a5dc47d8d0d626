"""Assigns images to splits and folds, and applies --max_per_class and --limit.

Each of these is a rule, a `Partition` or a `Cap`, which the pipeline runs in three steps:

1. `rank` gives each image a sort key (a salted hash of its id) and a *stratum*, which names the
   images that it is compared with, such as those of its class.
2. `thresholds.find` sorts the keys of each stratum, and cuts them at the counts from `ranks`.
3. `apply` gives each image the outcome for its side of those cuts.

An image is *pinned* if it keeps a split from the base, and *free* if its sort key decides.
For an input with groups, `groups.GroupPartition` takes the place of each `Partition`.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Mapping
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
from beam_pipeline.selection.thresholds import FREE, Ranked, Thresholds, make_ranked

# In an update, a cap keeps images in this order. The priority takes the top bits of the sort key.
_KEPT_BEFORE = 0
_KEPT_BEFORE_BUT_MOVED = 1
_NOT_KEPT_BEFORE = 2
_PRIORITY_BITS = 2


def _rarest_classes(rows: pa.Table, class_counts: Mapping[str, int]) -> pa.Array:
    """Returns each row's rarest class, or "" if it has none.

    That class is the row's stratum, because a purely random split would serve it worst.
    """
    classes = manifest.classes_of(rows)
    rarest_first = sorted(classes.names, key=lambda name: (class_counts.get(name, 0), name))
    rank_by_name = {name: rank for rank, name in enumerate(rarest_first)}
    rank_by_code = np.array([rank_by_name[name] for name in classes.names], int)
    lowest_ranks = np.full(len(rows), len(rarest_first))
    np.minimum.at(lowest_ranks, classes.rows, rank_by_code[classes.codes])
    return tables.array([*rarest_first, ""], pa.string()).take(lowest_ranks)


def keep_held_out(rows: pa.Table) -> pa.Table:
    """Gives rows without a split the validation or test split that they have in the base.

    This serves an update without --splits, where no rule would otherwise apply the pinned splits.
    """
    was_held_out = tables.is_in(rows["pinned"], (VALIDATION, TEST))
    has_no_split = ~tables.is_known(rows["split"])
    return tables.set_where(rows, was_held_out & has_no_split, split=rows["pinned"])


def note_stated_splits(rows: pa.Table) -> pa.Table:
    """Returns the rows with the splits that they have before any rule in `stated_split`."""
    return tables.with_columns(rows, {"stated_split": rows["split"]})


@dataclass(frozen=True)
class Partition:
    """A rule that divides images among target splits or folds, class by class."""

    # "splits" or "folds". It salts the hashes, and names the rule's steps in the graph.
    purpose: str
    seed: int
    # The rule divides the images that are in these splits. None stands for no split yet.
    source_splits: tuple[str | None, ...]
    # The relative size of each target.
    shares: dict[str, float]

    def rank(self, rows: pa.Table, class_counts: Mapping[str, int]) -> Ranked:
        """Gives each row that the rule divides a stratum, a sort key and any pinned target."""
        indices = np.flatnonzero(self.applies_to(rows))
        strata = _rarest_classes(rows, class_counts).take(indices)
        ids = tables.as_bytes(rows["id"].take(indices))
        sort_keys = hashing.positions(self.purpose, self.seed, ids)
        pins = self.pinned_targets(rows["pinned"]).take(indices)
        pinned = tables.find(pins, pa.array(self._targets))
        return make_ranked(rows, indices, strata, sort_keys, pinned)

    @property
    def makes_splits(self) -> bool:
        """Returns True for the rule of --splits, and False for that of --folds."""
        return self.source_splits == (None,)

    def applies_to(self, rows: pa.Table) -> np.ndarray:
        """Returns which rows are pending and in one of the `source_splits`."""
        return manifest.is_pending(rows) & tables.is_in(rows["split"], self.source_splits)

    @property
    def _targets(self) -> list[str]:
        """Returns the splits that an image can end up in, starting with those that have shares."""
        if self.makes_splits:
            # A pinned image stays in its split, even if that split has no share.
            return [*self.shares, TRAIN, VALIDATION, TEST]
        return list(self.shares)

    def pinned_targets(self, pins: tables.Column) -> tables.Column:
        """Returns the target that each pinned split stands for.

        For --splits, a fold counts as train. For --folds, any other split leaves the image free.
        """
        fallback = pa.scalar(TRAIN if self.makes_splits else None, pa.string())
        return compute.if_else(tables.is_in(pins, [*self._targets, None]), pins, fallback)

    def ranks(self, stratum: str, free: int, pinned: Counter[int]) -> list[int]:
        """Returns, for each target but the first, how many of the `free` images come before it.

        `pinned` counts the stratum's other images by target index. The free images go to the
        targets that are furthest below their shares.
        """
        pinned_counts = [int(pinned[target]) for target in range(len(self.shares))]
        total = free + sum(pinned_counts)
        boundaries = [0, *self._ideal_boundaries(stratum, total), total]
        ideal_counts = [end - start for start, end in itertools.pairwise(boundaries)]
        shortfalls = [
            max(0, ideal - count) for ideal, count in zip(ideal_counts, pinned_counts, strict=True)
        ]

        def images_needed(level: int) -> list[int]:
            """Returns how many images each target needs to fall short by at most `level`."""
            return [max(0, shortfall - level) for shortfall in shortfalls]

        # Find the lowest level to which the free images can reduce all shortfalls.
        lowest_level = bisect.bisect_left(
            range(total + 1), True, key=lambda level: sum(images_needed(level)) <= free
        )
        counts = images_needed(lowest_level)
        # The remaining images go, one each, to the first targets that are at that level.
        remaining = free - sum(counts)
        neediest = [index for index, lack in enumerate(shortfalls) if lack >= lowest_level]
        for target in neediest[:remaining]:
            counts[target] += 1
        return list(itertools.accumulate(counts[:-1]))

    def _ideal_boundaries(self, stratum: str, total: int) -> list[int]:
        """Returns where each target but the last would end among `total` images, with no pins.

        Each target gets its exact share, rounded down or up. Each stratum rounds at its own
        pseudo-random point, so that many small classes add up to the shares too.
        """
        if total == 1 and TRAIN in self.shares:
            # A class's only image goes to train, which is the first target.
            return [1] * (len(self.shares) - 1)
        rounding_hash = hashing.position(f"{self.purpose} rounding", self.seed, stratum)
        rounding = rounding_hash / 2**hashing.BITS
        *running_shares, all_shares = itertools.accumulate(self.shares.values())
        return [
            math.floor(round(total * share / all_shares, 6) + rounding) for share in running_shares
        ]

    def apply(self, ranked: Ranked, cuts: Thresholds) -> pa.Table:
        """Returns the rows, with the split of each ranked row set to its target."""
        targets = np.full(len(ranked.rows), FREE)
        targets[ranked.ranks["row"].to_numpy()] = thresholds.targets(ranked.ranks, cuts)
        splits = pa.array(self._targets).take(np.maximum(targets, 0))
        return tables.set_where(ranked.rows, targets != FREE, split=splits)


@dataclass(frozen=True)
class Cap:
    """A rule that keeps at most `max_images` of each split, or of each class in each split."""

    # `LIMIT` or `MAX_PER_CLASS`. It salts the hashes, and is the reason of the dropped rows.
    purpose: str
    seed: int
    max_images: int

    def rank(self, rows: pa.Table, class_counts: Mapping[str, int]) -> Ranked:
        """Gives each pending row a sort key in its split, or in each of its classes there.

        An image without a class is in no stratum of --max_per_class, and so is always kept.
        """
        is_pending = manifest.is_pending(rows)
        splits = manifest.splits_of(rows)
        sort_keys = hashing.positions(self.purpose, self.seed, tables.as_bytes(rows["id"]))
        if f"{OLD}id" in rows.column_names:
            top_bits = _keep_priority(rows) << np.uint64(hashing.BITS - _PRIORITY_BITS)
            sort_keys = top_bits | (sort_keys >> np.uint64(_PRIORITY_BITS))
        if self.purpose == LIMIT:
            indices = np.flatnonzero(is_pending)
            return make_ranked(rows, indices, splits.take(indices), sort_keys[indices])

        # This has one entry for each class of each row.
        classes = manifest.classes_of(rows)
        is_pending_entry = is_pending[classes.rows]
        indices = classes.rows[is_pending_entry]
        class_names = tables.array(classes.names, pa.string()).take(classes.codes[is_pending_entry])
        strata = tables.as_key(splits.take(indices), class_names)
        return make_ranked(rows, indices, strata, sort_keys[indices])

    def ranks(self, stratum: str, free: int, pinned: Counter[int]) -> list[int]:
        """Returns the one cut that every stratum gets, which is after `max_images` images."""
        return [self.max_images]

    def apply(self, ranked: Ranked, cuts: Thresholds) -> pa.Table:
        """Returns the rows, with those dropped that are beyond the cut in any of their strata."""
        is_dropped = _is_beyond_cut(ranked, cuts)
        return tables.set_where(
            ranked.rows, is_dropped, status=DROPPED, reason=self.purpose, detail=None
        )

    def find_excess(self, rows: pa.Table, is_counted: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Runs all three steps on one table, and returns which counted rows are beyond the cap.

        The rows for which `last` is true are the first to go.
        """
        status = compute.if_else(is_counted, None, DROPPED)
        ranks = self.rank(tables.with_columns(rows, {"status": status}), {}).ranks
        top_bit = last[ranks["row"].to_numpy()].astype(np.uint64) << np.uint64(hashing.BITS - 1)
        sort_keys = top_bit | (ranks["sort_key"].to_numpy() >> np.uint64(1))
        ranked = Ranked(rows, tables.with_columns(ranks, {"sort_key": sort_keys}))
        cuts = Thresholds()
        for _, bucket in thresholds.partition(ranked, len(rows)):
            cuts |= thresholds.find([bucket], self.ranks)
        return _is_beyond_cut(ranked, cuts)


def _is_beyond_cut(ranked: Ranked, cuts: Thresholds) -> np.ndarray:
    """Returns which rows are beyond the first cut in any of their strata."""
    is_beyond = np.zeros(len(ranked.rows), bool)
    entries = thresholds.targets(ranked.ranks, cuts) > 0
    is_beyond[ranked.ranks["row"].to_numpy()[entries]] = True
    return is_beyond


def _keep_priority(rows: pa.Table) -> np.ndarray:
    """Returns each row's priority under a cap, such that a newcomer displaces no image of the base.

    An image that has moved to another class or split counts as a newcomer there, but comes before
    the images that the base did not select at all.
    """
    old = tables.select_prefixed(rows, OLD)
    has_moved = ~tables.are_equal(rows["labels"], old["labels"])
    has_moved |= ~tables.are_equal(manifest.splits_of(rows), rows["pinned"])
    if_kept_before = np.where(has_moved, _KEPT_BEFORE_BUT_MOVED, _KEPT_BEFORE)
    return np.where(manifest.was_selected(old), if_kept_before, _NOT_KEPT_BEFORE).astype(np.uint64)


def partitions(options: SelectionOptions) -> list[Partition]:
    """Returns the rules for --splits and --folds, if given, in the order in which they apply."""
    rules = []
    if options.splits:
        splits_rule = Partition(
            purpose="splits",
            seed=options.seed,
            source_splits=(None,),
            shares=options.splits,
        )
        rules.append(splits_rule)
    if options.folds:
        folds_rule = Partition(
            purpose="folds",
            seed=options.seed,
            source_splits=(None, TRAIN),
            shares={fold_name(number): 1.0 for number in range(options.folds)},
        )
        rules.append(folds_rule)
    return rules


def caps(options: SelectionOptions) -> list[Cap]:
    """Returns the rules for --max_per_class and --limit, if given, in the order of applying."""
    limits = {MAX_PER_CLASS: options.max_per_class, LIMIT: options.limit}
    return [Cap(purpose, options.seed, limit) for purpose, limit in limits.items() if limit]
