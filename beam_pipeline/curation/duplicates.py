"""Finds copies among the source images, and decides which of them `--duplicates` drops.

Copies are known only after the images were read and encoded. So a copy is dropped by skipping its
record when the shards are written.
"""

import itertools
import operator
from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.curation import near
from beam_pipeline.dataset import image_metrics, manifest
from beam_pipeline.dataset.changes import ADDED
from beam_pipeline.dataset.manifest import DUPLICATE, LEAK, NEAR_DUPLICATE
from beam_pipeline.dataset.stats import Copy, DuplicateGroup, Duplicates
from beam_pipeline.sample import tables
from beam_pipeline.sample.split_names import TEST, VALIDATION
from beam_pipeline.selection.units import UnitKey

# About how many rows one worker holds while it looks for identical files.
_IMAGES_PER_BUCKET = 50_000
# About how many rows one worker holds while it looks for near-duplicates.
_HASHES_PER_BUCKET = 250_000
# In the key of a bucket, this band number means that the bucket is searched in all bands.
_EVERY_BAND = -1
# A band of a perceptual hash has 16 bits.
_HEX_DIGITS_PER_BAND = 4
# How many rows are converted to dicts at a time.
_DICTS_AT_ONCE = 1000

# The values of --duplicates that also compare perceptual hashes.
NEAR_MODES = ("drop_near", "drop_leaks")
# Among the copies of an image, the copy in the split with the lowest rank is kept.
_SPLIT_RANKS = {TEST: 0, VALIDATION: 1}
# The rank of train and of every fold.
TRAINING = 2

# How many groups `stats.json` lists as examples, and how many copies it lists for each group.
_MAX_EXAMPLES = 50
_MAX_COPIES_SHOWN = 6

# The rows, from `to_compare`, of all copies of one image. The copy to keep is first.
Group = list[dict[str, Any]]


def to_compare(rows: pa.Table, unit: int, mode: str) -> pa.Table:
    """Returns a work unit's written rows, with only the columns that the search for copies needs.

    The added columns `unit` and `row` say where each row came from. `mode` is the value of
    `--duplicates`, and the perceptual hashes are included only if that mode compares them.
    """
    written = np.flatnonzero(manifest.is_written(rows))
    width = tables.numbers(rows["source_width"])
    height = tables.numbers(rows["source_height"])
    columns = {name: rows[name] for name in ("id", "sha256", "split", "labels")}
    columns |= {
        "unit": np.full(len(rows), unit),
        "row": np.arange(len(rows)),
        "is_added": tables.is_in(rows["change"], [ADDED]),
        "pixels": image_metrics.useful_pixels(width, height, rows["sharpness"].to_numpy()),
    }
    if mode in NEAR_MODES:
        # The perceptual hash of a blank image is noise, so it must match nothing.
        darkest = tables.numbers(rows["darkest"])
        lightest = tables.numbers(rows["lightest"])
        is_blank = image_metrics.is_blank(darkest, lightest)
        columns["phash"] = tables.set_where(rows, is_blank, phash=None)["phash"]
        columns["colours"] = rows["colours"]
    return pa.table(columns).take(written)


def partition(rows: pa.Table, images: int) -> Iterator[tuple[int, pa.Table]]:
    """Yields (bucket number, rows) pairs for `find_groups`. Identical files get the same bucket.

    `images` is the number of images in the whole run. It sets the number of buckets, so that each
    bucket fits in memory.
    """
    rows = rows.select([name for name in rows.column_names if name not in ("phash", "colours")])
    return tables.partition_by_hash(rows, rows["sha256"], 1 + images // _IMAGES_PER_BUCKET)


def find_groups(bucket: Iterable[pa.Table]) -> Iterator[Group]:
    """Yields the groups of identical files in a bucket, in the order of their SHA-256 hashes."""
    rows = tables.concat(bucket)
    hash_codes = tables.numbers(rows["sha256"].combine_chunks().dictionary_encode().indices)
    has_copy = np.bincount(hash_codes)[hash_codes] > 1
    repeated = rows.filter(has_copy).sort_by("sha256")
    # Converting all rows to dicts at once would be the peak of a run's memory use.
    starts = range(0, len(repeated), _DICTS_AT_ONCE)
    batches = (repeated[start : start + _DICTS_AT_ONCE] for start in starts)
    copies = itertools.chain.from_iterable(map(tables.dicts, batches))
    for _, group in itertools.groupby(copies, operator.itemgetter("sha256")):
        yield sorted(group, key=_keep_priority)


def split_rank(split: str) -> int:
    """Returns 0 for test, 1 for validation and `TRAINING` for any other split."""
    return _SPLIT_RANKS.get(split, TRAINING)


def _copies_to_drop(group: Group, mode: str) -> Group:
    """Returns the copies that --duplicates drops."""
    if mode == "drop_leaks" and split_rank(group[0]["split"]) != TRAINING:
        return [copy for copy in group if split_rank(copy["split"]) == TRAINING]
    return group[1:] if mode in ("drop", "drop_near") else []


def drops(group: Group, mode: str, is_near: bool) -> Iterator[tuple[UnitKey, int, tuple[str, str]]]:
    """Yields (unit key, row index, (reason, detail)) for each copy that `mode` drops.

    `is_near` says whether the group holds near-duplicates, and not identical files.
    """
    kept_id = group[0]["id"]
    if is_near:
        reason = NEAR_DUPLICATE
        detail = f"it looks like {kept_id}"
    else:
        reason = DUPLICATE
        detail = f"it is the same file as {kept_id}"
    if mode == "drop_leaks":
        reason = LEAK
    reason_and_detail = (reason, detail)
    for copy in _copies_to_drop(group, mode):
        yield (copy["split"], copy["unit"]), copy["row"], reason_and_detail


def partition_hashes(rows: pa.Table, images: int) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    """Yields ((band, bucket number), rows) pairs for `find_near_groups`.

    If one worker can hold the hashes of all `images` in the run, there is a single bucket.
    Otherwise each row is sent once for each band, to a bucket that the band's value decides.
    """
    rows = rows.filter(tables.is_known(rows["phash"]))
    bucket_count = 1 + images // _HASHES_PER_BUCKET
    if bucket_count == 1:
        yield (_EVERY_BAND, 0), rows
        return
    for band in range(near.BANDS):
        start = band * _HEX_DIGITS_PER_BAND
        end = start + _HEX_DIGITS_PER_BAND
        band_values = compute.utf8_slice_codeunits(rows["phash"], start, end)
        for bucket_number, bucket_rows in tables.partition_by_hash(rows, band_values, bucket_count):
            yield (band, bucket_number), bucket_rows


def find_near_groups(key: tuple[int, int], bucket: Iterable[pa.Table]) -> list[Group]:
    """Returns the groups of near-duplicates in one bucket from `partition_hashes`."""
    band, _ = key
    bands = range(near.BANDS) if band == _EVERY_BAND else (band,)
    # After this sort, the lowest index in a group is the copy to keep.
    rows = sorted(tables.dicts(tables.concat(bucket)), key=_keep_priority)
    perceptual_hashes = near.PerceptualHashes.parse(
        [row["phash"] for row in rows], [row["colours"] for row in rows]
    )
    first_in_group = near.find_groups(perceptual_hashes, np.ones(len(rows), bool), bands)

    groups: dict[int, Group] = {}
    for index in np.flatnonzero(first_in_group != np.arange(len(rows))):
        first = first_in_group[index]
        groups.setdefault(first, [rows[first]]).append(rows[index])
    return list(groups.values())


def keep_priority_keys(split: Any, is_added: Any, labels: Any, pixels: Any, name: Any) -> tuple:
    """Returns the sort keys that put the copy to keep first, with the most important key first.

    Each argument is either one image's value or an array of values.

    Args:
        split: The `split_rank` of the image's split. A held-out copy is preferred.
        is_added: Whether an update adds the image. A copy that the base already has is preferred.
        labels: The number of labels. A labelled copy is preferred.
        pixels: The number of useful pixels. A larger, sharp copy is preferred.
        name: The image's id, which breaks ties.
    """
    return split, is_added, labels == 0, -pixels, name


def _keep_priority(copy: dict[str, Any]) -> tuple:
    rank = split_rank(copy["split"])
    label_count = len(copy["labels"])
    return keep_priority_keys(rank, copy["is_added"], label_count, copy["pixels"], copy["id"])


def describe(group: Group, mode: str) -> DuplicateGroup:
    """Returns a group's entry for `stats.json`, which marks the copies that `mode` keeps."""
    dropped_ids = {copy["id"] for copy in _copies_to_drop(group, mode)}
    return DuplicateGroup(
        sha256=group[0]["sha256"],
        count=len(group),
        cross_split=len({copy["split"] for copy in group}) > 1,
        label_conflict=len({frozenset(copy["labels"]) for copy in group if copy["labels"]}) > 1,
        copies=[Copy(**copy, written=copy["id"] not in dropped_ids) for copy in group],
    )


@dataclass
class DuplicateStats:
    """The running totals of the duplicate groups, with the worst groups as examples."""

    summary: Duplicates = field(default_factory=Duplicates)

    def add(self, group: DuplicateGroup) -> None:
        """Counts one group, and keeps it as an example if it is among the worst."""
        summary = self.summary
        summary.groups += 1
        summary.extra_copies += group.count - 1
        if group.cross_split:
            summary.cross_split += 1
        if group.label_conflict:
            summary.label_conflicts += 1
        self._keep_if_among_worst(group)

    def merge(self, other: Self) -> None:
        """Adds the totals and the examples of `other` to these."""
        summary = self.summary
        summary.groups += other.summary.groups
        summary.extra_copies += other.summary.extra_copies
        summary.cross_split += other.summary.cross_split
        summary.label_conflicts += other.summary.label_conflicts
        for group in other.summary.examples:
            self._keep_if_among_worst(group)

    def _keep_if_among_worst(self, group: DuplicateGroup) -> None:
        example = group.model_copy(update={"copies": group.copies[:_MAX_COPIES_SHOWN]})
        examples = self.summary.examples
        insort(examples, example, key=_worst_first)
        del examples[_MAX_EXAMPLES:]


def _worst_first(group: DuplicateGroup) -> tuple:
    """Returns a sort key that puts groups that span splits first, and then label conflicts."""
    return not group.cross_split, not group.label_conflict, group.sha256
