"""Copies among the sources. They are known only after reading, so dropping one skips its record."""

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

_IMAGES_PER_BUCKET, _HASHES_PER_BUCKET, _EVERY_BAND = 50_000, 250_000, -1
NEAR_MODES = "drop_near", "drop_leaks"
# Of the copies of a picture, that in the split with the lowest is kept.
_SPLIT_RANKS, TRAINING = {TEST: 0, VALIDATION: 1}, 2
_MOST_EXAMPLES, _MOST_COPIES_SHOWN = 50, 6

# These are rows of `to_compare` that show one picture. The copy to keep is first.
Group = list[dict[str, Any]]


def to_compare(rows: pa.Table, unit: int, mode: str) -> pa.Table:
    """Returns what the search needs of a unit's written rows, with each one's `unit` and `row`."""
    written = np.flatnonzero(manifest.is_written(rows))
    width, height = (tables.numbers(rows[name]) for name in ("source_width", "source_height"))
    columns = {name: rows[name] for name in ("id", "sha256", "split", "labels")}
    columns |= {
        "unit": np.full(len(rows), unit),
        "row": np.arange(len(rows)),
        "is_added": tables.is_in(rows["change"], [ADDED]),
        "pixels": image_metrics.useful_pixels(width, height, rows["sharpness"].to_numpy()),
    }
    if mode in NEAR_MODES:
        # The hash of a blank picture is noise.
        is_blank = image_metrics.is_blank(
            *(tables.numbers(rows[name]) for name in ("darkest", "lightest"))
        )
        columns["phash"] = tables.set_where(rows, is_blank, phash=None)["phash"]
        columns["colours"] = rows["colours"]
    return pa.table(columns).take(written)


def partition(rows: pa.Table, images: int) -> Iterator[tuple[int, pa.Table]]:
    """Brings equal files together, in buckets that fit in memory."""
    rows = rows.select([name for name in rows.column_names if name not in ("phash", "colours")])
    return tables.by_hash(rows, rows["sha256"], 1 + images // _IMAGES_PER_BUCKET)


def find_groups(bucket: Iterable[pa.Table]) -> Iterator[Group]:
    """Yields the groups of identical files, in the order of their hashes."""
    rows = tables.concat(bucket)
    codes = tables.numbers(rows["sha256"].combine_chunks().dictionary_encode().indices)
    repeated = rows.filter(np.bincount(codes)[codes] > 1).sort_by("sha256")
    # All at once, their dicts would be a run's peak of memory.
    pieces = (repeated[start : start + 1000] for start in range(0, len(repeated), 1000))
    copies = itertools.chain.from_iterable(map(tables.dicts, pieces))
    for _, group in itertools.groupby(copies, operator.itemgetter("sha256")):
        yield sorted(group, key=_rank)


def split_rank(split: str) -> int:
    return _SPLIT_RANKS.get(split, TRAINING)


def _extras(group: Group, mode: str) -> Group:
    """Returns the copies that --duplicates drops."""
    if mode == "drop_leaks" and split_rank(group[0]["split"]) != TRAINING:
        return [each for each in group if split_rank(each["split"]) == TRAINING]
    return group[1:] if mode in ("drop", "drop_near") else []


def drops(group: Group, mode: str, is_near: bool) -> Iterator[tuple[UnitKey, int, tuple[str, str]]]:
    """Yields the unit and the row of each copy to drop, with the reason and the detail."""
    reason, verb = (NEAR_DUPLICATE, "looks like") if is_near else (DUPLICATE, "is the same file as")
    why = LEAK if mode == "drop_leaks" else reason, f"it {verb} {group[0]['id']}"
    for each in _extras(group, mode):
        yield (each["split"], each["unit"]), each["row"], why


def partition_hashes(rows: pa.Table, images: int) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    """For `find_near_groups`. Where one worker cannot hold all, each band goes by itself."""
    rows = rows.filter(tables.is_known(rows["phash"]))
    if not (buckets := images // _HASHES_PER_BUCKET):
        yield (_EVERY_BAND, 0), rows
        return
    for band in range(near.BANDS):
        values = compute.utf8_slice_codeunits(rows["phash"], 4 * band, 4 * band + 4)
        for number, share in tables.by_hash(rows, values, 1 + buckets):
            yield (band, number), share


def find_near_groups(key: tuple[int, int], bucket: Iterable[pa.Table]) -> list[Group]:
    entries = sorted(tables.dicts(tables.concat(bucket)), key=_rank)
    perceptual_hashes = near.PerceptualHashes.parse(
        [e["phash"] for e in entries], [e["colours"] for e in entries]
    )
    bands = range(near.BANDS) if key[0] == _EVERY_BAND else key[:1]
    firsts, groups = (
        near.find_groups(perceptual_hashes, np.ones(len(entries), bool), bands),
        dict[int, Group](),
    )
    for place in np.flatnonzero(firsts != np.arange(len(entries))):
        groups.setdefault(firsts[place], [entries[firsts[place]]]).append(entries[place])
    return list(groups.values())


def keeping_order(split: Any, is_added: Any, labels: Any, pixels: Any, name: Any) -> tuple:
    """Sort keys that put the copy to keep first. Each is one value, or an array of them.

    `split` is its `split_rank`, and `labels` how many it has.
    """
    return split, is_added, labels == 0, -pixels, name


def _rank(copy: dict[str, Any]) -> tuple:
    split, labels = split_rank(copy["split"]), len(copy["labels"])
    return keeping_order(split, copy["is_added"], labels, copy["pixels"], copy["id"])


def describe(group: Group, mode: str) -> DuplicateGroup:
    dropped = {each["id"] for each in _extras(group, mode)}
    return DuplicateGroup(
        sha256=group[0]["sha256"],
        count=len(group),
        cross_split=len({each["split"] for each in group}) > 1,
        label_conflict=len({frozenset(each["labels"]) for each in group if each["labels"]}) > 1,
        copies=[Copy(**each, written=each["id"] not in dropped) for each in group],
    )


@dataclass
class DuplicateStats:
    summary: Duplicates = field(default_factory=Duplicates)

    def add(self, group: DuplicateGroup) -> None:
        mine = self.summary
        mine.groups += 1
        mine.extra_copies += group.count - 1
        mine.cross_split += group.cross_split
        mine.label_conflicts += group.label_conflict
        self._keep_if_among_worst(group)

    def merge(self, other: Self) -> None:
        mine, theirs = self.summary, other.summary
        mine.groups += theirs.groups
        mine.extra_copies += theirs.extra_copies
        mine.cross_split += theirs.cross_split
        mine.label_conflicts += theirs.label_conflicts
        for group in theirs.examples:
            self._keep_if_among_worst(group)

    def _keep_if_among_worst(self, group: DuplicateGroup) -> None:
        shown = group.model_copy(update={"copies": group.copies[:_MOST_COPIES_SHOWN]})
        examples = self.summary.examples
        insort(examples, shown, key=lambda g: (not g.cross_split, not g.label_conflict, g.sha256))
        del examples[_MOST_EXAMPLES:]
