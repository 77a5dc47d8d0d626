"""Lists the groups of identical files, for the folder `duplicates` and for `stats.json`."""

import itertools
import operator
from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from beam_pipeline.curation import copies
from beam_pipeline.dataset.stats import Copy, DuplicateGroup, Duplicates
from beam_pipeline.sample import tables
from beam_pipeline.selection import components

# About how many rows one worker holds while it looks for identical files.
_IMAGES_PER_BUCKET = 50_000
# The columns of `compared.to_compare` that the list needs.
_COLUMNS = ["id", "sha256", "split", "labels", "written", "is_new", "pixels"]
# How many rows are converted to dicts at a time.
_DICTS_AT_ONCE = 1000

# How many groups `stats.json` lists as examples, and how many copies it lists for each group.
_MAX_EXAMPLES = 50
_MAX_COPIES_SHOWN = 6


def partition(rows: pa.Table, images: int) -> Iterator[tuple[int, pa.Table]]:
    """Yields (bucket number, rows) pairs for `find_groups`. Identical files get the same bucket.

    `images` is the number of images in the whole run. It sets the number of buckets, so that each
    bucket fits in memory.
    """
    bucket_count = 1 + images // _IMAGES_PER_BUCKET
    return tables.partition_by_hash(rows.select(_COLUMNS), rows["sha256"], bucket_count)


def find_groups(bucket: Iterable[pa.Table]) -> Iterator[DuplicateGroup]:
    """Yields the groups of identical files in a bucket, in the order of their SHA-256 hashes.

    In each group, the copy that is or would be kept comes first.
    """
    rows = tables.concat(bucket)
    files = components.first_with_same(tables.sorted_codes(rows["sha256"]))
    rows = rows.filter(components.sizes(files) > 1)
    keys = [
        tables.sorted_codes(rows["sha256"]),
        ~tables.mask(rows["written"]),
        *copies.keep_priority_keys(
            copies.split_ranks(rows["split"]),
            tables.mask(rows["is_new"]),
            rows["pixels"].to_numpy(),
            rows,
        ),
    ]
    # `lexsort` sorts by its last key first.
    rows = rows.take(np.lexsort(keys[::-1]))
    # Converting all rows to dicts at once would be the peak of a run's memory use.
    starts = range(0, len(rows), _DICTS_AT_ONCE)
    batches = (rows[start : start + _DICTS_AT_ONCE] for start in starts)
    all_copies = itertools.chain.from_iterable(map(tables.dicts, batches))
    for _, group in itertools.groupby(all_copies, operator.itemgetter("sha256")):
        yield _describe(list(group))


def _describe(group: list[dict[str, Any]]) -> DuplicateGroup:
    return DuplicateGroup(
        sha256=group[0]["sha256"],
        count=len(group),
        cross_split=len({copy["split"] for copy in group}) > 1,
        label_conflict=len({frozenset(copy["labels"]) for copy in group if copy["labels"]}) > 1,
        copies=[Copy(**copy) for copy in group],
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
