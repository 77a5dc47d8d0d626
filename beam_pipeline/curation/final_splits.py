"""Decides, once the copies are known, which images are dropped and which change their split.

Selection has given each image a provisional split. Here each cluster of groups and copies gets one
split, and other images move the opposite way to restore the shares. `selection.clusters` has the
method. One worker does this for the whole run, on the rows of `compared.to_compare`.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import stops
from beam_pipeline.config.views import CurationOptions, SelectionOptions
from beam_pipeline.curation import base_copies, compared, copies
from beam_pipeline.curation.copies import TRAINING, Copies
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.manifest import LEAK
from beam_pipeline.dataset.stats import Clusters
from beam_pipeline.encoding.parts import Dropped
from beam_pipeline.sample import tables
from beam_pipeline.sample.split_names import FOLD_PATTERN, TRAIN
from beam_pipeline.selection import clusters, components, rules, uneven
from beam_pipeline.selection.base import Base
from beam_pipeline.selection.clusters import NONE, Assignment
from beam_pipeline.selection.rules import Partition

_EXAMPLES_SHOWN = 3


@dataclass
class SplitSummary:
    """What `stats.json` says about the final splits."""

    # None if the run assigns no splits.
    clusters: Clusters | None = None
    warnings: list[str] = field(default_factory=list)


class Decisions(NamedTuple):
    """The result of `decide`. Its indices are those of `rows`."""

    # All rows in the order of their numbers, with their final `split` and `written`.
    rows: pa.Table
    drops: Dropped
    # The indices of the rows whose split has changed.
    moved: np.ndarray
    split_summary: SplitSummary


def decide(
    rows: pa.Table,
    links: Iterable[np.ndarray],
    options: CurationOptions,
    selection: SelectionOptions,
    divides_training: bool,
    base: Base | None = None,
) -> Decisions:
    """Drops the copies that --duplicates asks to drop, and gives each cluster one split.

    Args:
        rows: The rows of all units, in the order of their numbers.
        links: The results of `copies.find_links`.
        options: The options of this stage.
        selection: The options for splits, folds and caps.
        divides_training: Whether the images without a split are the input's training images.
        base: The data set that the run updates, whose embeddings show further copies.

    Raises:
        StopError: A cluster is too large for the shares.
    """
    sets = Copies.of(rows, links)
    if base:
        altered = base_copies.find_pairs(base, options.duplicates, rows, sets.alike)
        sets = sets._replace(altered=altered)
    if not options.assigns_splits:
        drops = copies.to_drop(rows, sets, options.duplicates, copies.split_ranks(rows["split"]))
        return Decisions(_without(rows, drops), drops, np.array([], int), SplitSummary())

    division = _Division(rows, sets, options, selection, divides_training)
    division.drop_copies()
    for rule in rules.partitions(selection):
        division.keep_clusters_together(rule)
    division.enforce_caps()
    # Divided training images cannot follow their copies, so only now are all leaks known.
    if options.duplicates == "drop_leaks":
        division.drop_leaks()
    return division.finish()


def _without(rows: pa.Table, drops: Iterable[int]) -> pa.Table:
    """Returns the rows, with `written` false at these indices."""
    is_dropped = np.zeros(len(rows), bool)
    is_dropped[list(drops)] = True
    return tables.set_where(rows, is_dropped, written=False)


class _Division:
    """The splits of all images while they are being decided."""

    def __init__(
        self,
        rows: pa.Table,
        sets: Copies,
        options: CurationOptions,
        selection: SelectionOptions,
        divides_training: bool,
    ) -> None:
        # The rows with their provisional splits, and the rows as they are decided so far.
        self._provisional = rows
        self._rows = rows
        self._sets = sets
        self._options = options
        self._selection = selection
        self._divides_training = divides_training
        self._drops: Dropped = {}
        self._warnings: list[str] = []

        self._copies = sets.alike if compared.keeps_similar_together(options) else sets.identical
        self._groups = tables.sorted_codes(rows["group"])
        self._classes = manifest.classes_of(rows)
        self._had_record = tables.mask(rows["written"])
        self._is_old = self._had_record & ~tables.mask(rows["is_new"])
        self._is_stated = self._had_record & tables.is_known(rows["stated_split"])
        self._has_caps = bool(rules.caps(selection))

    @property
    def _is_written(self) -> np.ndarray:
        return tables.mask(self._rows["written"])

    def _drop(self, drops: Dropped) -> None:
        self._drops |= drops
        self._rows = _without(self._rows, drops)

    def drop_copies(self) -> None:
        """Drops the copies that --duplicates asks to drop, whatever the provisional splits."""
        is_settled = self._is_old | self._is_stated
        ranks = np.where(is_settled, copies.split_ranks(self._rows["split"]), TRAINING)
        if self._options.duplicates == "drop_leaks":
            # An image that the base has dropped as a leak stays out, and does not join its copy.
            pins = self._rows["pinned"]
            was_for_training = tables.is_known(pins) & (copies.split_ranks(pins) == TRAINING)
            ranks[~is_settled & ~was_for_training] = copies.UNDECIDED
        self._drop(copies.to_drop(self._rows, self._sets, self._options.duplicates, ranks))

    def drop_leaks(self) -> None:
        """Drops the training copies of held-out images."""
        ranks = copies.split_ranks(self._rows["split"])
        self._drop(copies.to_drop(self._rows, self._sets, "drop_leaks", ranks))

    def keep_clusters_together(self, rule: Partition) -> None:
        """Gives each cluster one of a rule's splits, and leaves out new images that need two."""
        splits, names = clusters.split_indices(self._seen_by(rule, self._rows), rule.shares)
        images, takes_part = self._images(rule, splits)
        to_restore = None
        if not self._aims_at_shares(images):
            provisional, _ = clusters.split_indices(self._seen_by(rule, self._provisional), names)
            to_restore = np.where(self._is_written & self._is_divided(rule), provisional, NONE)
        result = clusters.assign(images, np.array(list(rule.shares.values())), to_restore)
        self._check_sizes(result, names, images)

        # A dropped copy moves too, so that it returns to the right split. A leak must not, and
        # nor must a row that a cap has counted in its provisional split.
        may_move = self._had_record
        if self._has_caps or self._options.duplicates == "drop_leaks":
            may_move = self._is_written
        may_move = may_move & takes_part & ~self._is_settled(rule) & ~result.is_torn
        new_splits = pa.array(names).take(result.splits)
        has_moved = may_move & (result.splits != splits)
        self._rows = tables.set_where(self._rows, has_moved, split=new_splits)
        self._leave_out(np.flatnonzero(result.is_torn))

    def _seen_by(self, rule: Partition, rows: pa.Table) -> tables.Column:
        """Returns each row's split as a rule sees it. To --splits, a fold is a part of train."""
        if not rule.makes_splits:
            return rows["split"]
        is_fold = tables.mask(compute.match_substring_regex(rows["split"], f"^{FOLD_PATTERN}$"))
        if not self._selection.folds:
            is_fold &= ~self._is_stated
        return tables.set_where(rows, is_fold, split=TRAIN)["split"]

    def _is_settled(self, rule: Partition) -> np.ndarray:
        """Returns which images have a split from the input or the base that a rule must keep."""
        if rule.makes_splits:
            return self._is_stated | self._is_old
        is_in_old_fold = self._is_old & tables.is_in(self._rows["pinned"], rule.shares)
        return is_in_old_fold | ~self._is_divided(rule)

    def _is_divided(self, rule: Partition) -> np.ndarray:
        """Returns which images the input leaves to a rule."""
        return ~self._is_stated | tables.is_in(self._rows["stated_split"], rule.source_splits)

    def _images(self, rule: Partition, splits: np.ndarray) -> tuple[clusters.Images, np.ndarray]:
        """Returns the input of `clusters.assign` for a rule, and which rows the rule may link."""
        rows = self._rows
        is_written = self._is_written
        has_share = splits < len(rule.shares)
        if rule.makes_splits:
            # A training image must not follow its copy into a test set that the input states.
            takes_part = (
                has_share | (not self._divides_training) | (self._is_old & ~self._is_stated)
            )
            is_pinned = tables.is_known(rows["pinned"])
        else:
            takes_part = has_share | (self._had_record & tables.is_in(rows["split"], [TRAIN]))
            is_pinned = has_share & tables.are_equal(rows["pinned"], rows["split"])
        is_fixed = (is_written & self._is_settled(rule)) | ~takes_part

        # A dropped copy follows its own group, and does not tie that group to another.
        was_dropped = self._had_record & ~is_written
        has_copies = takes_part & ~(was_dropped & (self._groups != NONE))
        images = clusters.Images(
            splits=splits,
            is_fixed=is_fixed,
            is_remembered=is_pinned & ~is_fixed,
            is_counted=is_written & takes_part & self._is_divided(rule),
            is_optional=is_written & ~self._is_old & bool(self._selection.base),
            groups=np.where(takes_part, self._groups, NONE),
            copies=np.where(has_copies, self._copies, NONE),
            keys=rows["key"].to_numpy(),
            classes=self._classes,
        )
        return images, takes_part

    def _aims_at_shares(self, images: clusters.Images) -> bool:
        """Returns whether the targets are the shares, and not the provisional counts.

        The provisional counts are usually as near to the shares as they can be, and aiming at them
        moves no more images than it must. Under a cap, they are also what the user has asked for.
        """
        if self._has_caps:
            return False
        if self._drops:
            return True
        # Groups have used up the room for error already, so copies that join groups start afresh.
        has_groups = (images.groups != NONE).any()
        roots = components.first_with_same(images.copies)
        return bool(has_groups and clusters.is_divided(roots, images.splits).any())

    def _check_sizes(self, result: Assignment, names: list[str], images: clusters.Images) -> None:
        """Raises a stop if a cluster is too large, and warns if a split is far from its share."""
        if uneven.STOP_NAME in self._options.accept:
            return
        if uneven.is_too_large(result):
            raise self._too_large_stop(result, names, images.groups[result.largest])
        if uneven.is_uneven(result):
            self._warnings.append(
                "Groups and copies stay together, which leaves the splits far from their shares: "
                f"{uneven.describe_sizes(result, names)}."
            )

    def _too_large_stop(
        self, result: Assignment, names: list[str], groups: np.ndarray
    ) -> Exception:
        """Returns the stop for the largest cluster, whose images have these groups."""
        members = result.largest
        ids = tables.take_in_order(self._rows.select(["id"]), members).sort_by("id")["id"]
        examples = ", ".join(tables.values(ids[:_EXAMPLES_SHOWN]))
        ways = []
        if np.ptp(self._sets.identical[members]) == 0:
            what = "are identical files"
            ways.append(
                stops.Way("To keep one of each set of identical files", {"duplicates": "drop"})
            )
        else:
            what = "look like copies of each other"
            if (groups != NONE).any():
                what = "are tied together by groups and by images that look like copies"
            ways.append(stops.Way("To keep one of each set of copies", {"duplicates": "drop_near"}))
            if compared.keeps_similar_together(self._options):
                meaning = "If they only look alike, and may be in different splits"
                ways.append(stops.accepting(uneven.SIMILAR_IMAGES, meaning))
        what += f", such as {examples}"
        return uneven.copies_stop(result, names, what, self._selection.input, ways)

    def _leave_out(self, torn: np.ndarray) -> None:
        """Drops the new images that belong in two splits at once, and warns of them."""
        if not len(torn):
            return
        is_kept = self._is_written.copy()
        is_kept[torn] = False
        others = np.flatnonzero(is_kept & np.isin(self._copies, self._copies[torn]))
        # For each set of copies: one of its images in each of its splits.
        examples: dict[int, dict[str, str]] = defaultdict(dict)
        for root, row in zip(self._copies[others], self._described(others), strict=True):
            examples[root].setdefault(row["split"], row["id"])

        drops = {}
        for index in torn.tolist():
            by_split = sorted(examples[self._copies[index]].items())
            listed = " and ".join(f"{image_id} in {split}" for split, image_id in by_split[:2])
            if len(by_split) < 2:
                listed += ", and its group is in another split"
            drops[index] = (LEAK, f"it is a copy of {listed}")
        self._drop(drops)
        ids = [row["id"] for row in self._described(torn)]
        first_id, first_index = min(zip(ids, torn.tolist(), strict=True))
        _, detail = drops[first_index]
        self._warnings.append(
            f"New images that were left out, because they would leak in any split: {len(torn):,}, "
            f"such as {first_id} ({detail}). The manifest lists them with the reason "
            f"{LEAK}."
        )

    def _described(self, indices: np.ndarray) -> list[dict[str, str]]:
        """Returns the id and the split of the rows at these ascending indices."""
        return tables.dicts(tables.take_in_order(self._rows.select(["id", "split"]), indices))

    def enforce_caps(self) -> None:
        """Drops moved images from any split that they have filled beyond a cap."""
        for cap in rules.caps(self._selection):
            has_moved = self._is_written & self._has_moved()
            if not has_moved.any():
                return
            is_excess = has_moved & cap.find_excess(self._rows, self._is_written, last=has_moved)
            excess = np.flatnonzero(is_excess)
            drops = {}
            for index, row in zip(excess.tolist(), self._described(excess), strict=True):
                detail = f"it belongs in {row['split']}, where --{cap.purpose} leaves no room"
                drops[index] = (LEAK, detail)
            self._drop(drops)
            self._rows = tables.set_where(self._rows, is_excess, split=self._provisional["split"])

    def _has_moved(self) -> np.ndarray:
        return ~tables.are_equal(self._rows["split"], self._provisional["split"])

    def finish(self) -> Decisions:
        """Returns the decisions, with the counts of the clusters."""
        has_moved = self._has_moved()
        written = np.flatnonzero(self._is_written)
        roots = components.connected(self._groups[written], self._copies[written])
        splits, _ = clusters.split_indices(self._rows["split"].take(written), [])
        is_divided = clusters.is_divided(roots, splits)
        sizes = np.bincount(roots[~is_divided])
        sizes = sizes[sizes > 1]
        counts = Clusters(
            count=len(sizes),
            images=int(sizes.sum()),
            largest=int(sizes.max(initial=0)),
            moved=int(np.count_nonzero(has_moved[written])),
            divided=len(np.unique(roots[is_divided])),
        )
        split_summary = SplitSummary(counts, self._warnings)
        return Decisions(self._rows, self._drops, np.flatnonzero(has_moved), split_summary)
