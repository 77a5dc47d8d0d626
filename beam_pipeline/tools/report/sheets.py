"""Chooses the records for the contact sheets: one sheet for each split and class."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.tools.peek import Budget, Peek

_Item = TypeVar("_Item")
_MOST_SPLITS = 12
# Tiny records would take long to parse before the byte budget stopped them.
_MOST_RECORDS = 30_000
# Enough for the chart of source sizes, when the sheets fill sooner.
_FEWEST_RECORDS = 300
_RECORDS_PER_REQUEST = 100
_ANNOTATIONS = {keys.BOX_XMIN, keys.CAPTION, keys.CLASS_MASK}


class Grid(NamedTuple):
    columns: int
    # The longer side of a picture, in pixels.
    side: int
    most_images: int


PLAIN, ANNOTATED = Grid(10, 160, 600), Grid(4, 320, 240)


def grid_for(stats: Stats) -> Grid:
    return ANNOTATED if _ANNOTATIONS & stats.features.keys() else PLAIN


@dataclass
class Sheet:
    """`name` is None for the images that have no class. `count` is 0 where it is not known."""

    name: str | None
    count: int
    noun: str
    room: int
    records: list[Record] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.records) >= self.room


@dataclass
class SplitSheets:
    name: str
    sheets: list[Sheet]
    classes_left_out: int
    records_read: int = 0
    # Width and height.
    source_sizes: list[tuple[int, int]] = field(default_factory=list)

    @property
    def unfound(self) -> int:
        return sum(1 for sheet in self.sheets if sheet.count and not sheet.records)


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """At most so many, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[step * (len(items) - 1) // max(1, most - 1)] for step in range(most)]


def choose(folder: str, stats: Stats, size: str, budget: int) -> list[SplitSheets]:
    names, grid = spread(list(stats.splits), _MOST_SPLITS), grid_for(stats)
    most = grid.most_images // len(names)
    # So that every split shows the same classes: from the largest to the smallest.
    classes = set(spread(_by_size(stats), min(120, most - 1)))
    chosen = [_empty_sheets(name, stats, classes, most) for name in names]
    # Small splits go first, and leave what they do not need to the large ones.
    for done, split in enumerate(sorted(chosen, key=lambda s: stats.splits[s.name].count)):
        share = budget // (len(names) - done)
        allowance = Budget(share)
        peek = Peek(folder, stats.shards_of(split.name, size), allowance)
        records = itertools.islice(peek.first(_RECORDS_PER_REQUEST), _MOST_RECORDS // len(names))
        _fill(split, records, stats, fewest=_FEWEST_RECORDS // len(names))
        budget -= share - allowance.left
    return chosen


def _counts(split: Split) -> dict[str, int]:
    return split.object_counts or split.class_counts


def _by_size(stats: Stats) -> list[str]:
    totals: Counter[str] = Counter()
    for split in stats.splits.values():
        totals.update(_counts(split))
    return [name for name, _ in (+totals).most_common()]


def _empty_sheets(name: str, stats: Stats, classes: set[str], most: int) -> SplitSheets:
    split, columns = stats.splits[name], grid_for(stats).columns
    present = {each: count for each, count in _counts(split).items() if count}
    noun = "object" if split.object_counts else "image"
    counts: dict[str | None, int] = {each: present[each] for each in present if each in classes}
    if not present or (split.unlabelled and noun == "image"):
        counts[None] = split.unlabelled if present else split.count
    rows = {1: 4, 2: 2}.get(len(counts), 1)
    # A sheet of a whole row, or of a whole part of one, leaves no holes.
    fitting = [n for n in range(1, columns * rows + 1) if not (columns % n and n % columns)]
    room = max(n for n in fitting if n == 1 or n * max(1, len(counts)) <= most)
    sheets = [
        Sheet(each, count, noun if each is not None else "image", min(room, count))
        for each, count in counts.items()
    ]
    if present and noun == "object":
        sheets.append(Sheet(None, 0, noun, min(room, columns)))
    return SplitSheets(name, sheets, len(present.keys() - classes))


def _fill(split: SplitSheets, records: Iterable[Record], stats: Stats, fewest: int) -> None:
    """A record goes to its rarest class that has room, and to others only if they stay empty."""
    sheets = {sheet.name: sheet for sheet in split.sheets}
    has_objects = bool(stats.splits[split.name].object_counts)
    spares: dict[str | None, Record] = {}
    waiting = sum(1 for sheet in split.sheets if sheet.count)
    for record in records:
        split.records_read += 1
        if sides := record.values(keys.SOURCE_WIDTH) + record.values(keys.SOURCE_HEIGHT):
            split.source_sizes.append((sides[0], sides[-1]))
        names = record.texts(keys.OBJECT_TEXT) if has_objects else record.labels(stats)
        its_names: list[str | None] = [*names] or [None]
        free = [sheets[name] for name in its_names if name in sheets and not sheets[name].is_full]
        if rarest := min(free, key=lambda sheet: sheet.count, default=None):
            rarest.records.append(record)
            waiting -= bool(rarest.count and rarest.is_full)
            spares |= {sheet.name: record for sheet in free}
        if not waiting and split.records_read >= fewest:
            break
    for name, record in spares.items():
        sheets[name].records = sheets[name].records or [record]
