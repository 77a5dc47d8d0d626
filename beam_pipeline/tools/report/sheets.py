"""Chooses the records for the report's contact sheets: one grid of images per split and class."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.tools.peek import Peek, ReadBudget

_Item = TypeVar("_Item")
_MOST_SPLITS = 12
_MOST_CLASSES = 120
# Tiny records would take a long time to parse before the byte budget stopped the reading.
_MOST_RECORDS = 30_000
# The chart of source sizes needs this many records, even if the sheets fill sooner.
_FEWEST_RECORDS = 300
_RECORDS_PER_REQUEST = 100
_ANNOTATION_KEYS = {keys.BOX_XMIN, keys.CAPTION, keys.CLASS_MASK}
# A split with only one or two sheets gives them more rows. Otherwise a sheet has one row.
_ROWS_BY_SHEET_COUNT = {1: 4, 2: 2}


class Grid(NamedTuple):
    """The layout of the contact sheets."""

    columns: int
    # The longer side of a thumbnail, in pixels.
    side: int
    # The limit for all sheets together.
    most_images: int


_PLAIN_GRID = Grid(columns=10, side=160, most_images=600)
_ANNOTATED_GRID = Grid(columns=4, side=320, most_images=240)


def grid_for(stats: Stats) -> Grid:
    """Returns the layout for a data set. Annotations need fewer and larger thumbnails."""
    if _ANNOTATION_KEYS & stats.features.keys():
        return _ANNOTATED_GRID
    return _PLAIN_GRID


@dataclass
class Sheet:
    """The records that are shown for one class of one split."""

    # The class name, or None for the images that have no class.
    name: str | None
    # How many images or objects of the class the split has, or 0 if that is not known.
    count: int
    # What `count` counts: "image" or "object".
    noun: str
    # How many records the sheet can show.
    capacity: int
    records: list[Record] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        """Returns whether the sheet has no room for another record."""
        return len(self.records) >= self.capacity


@dataclass
class SplitSheets:
    """The contact sheets of one split, and what else was learnt from reading its records."""

    name: str
    sheets: list[Sheet]
    # How many of the split's classes have no sheet.
    classes_left_out: int
    records_read: int = 0
    # The source width and height of each record that was read.
    source_sizes: list[tuple[int, int]] = field(default_factory=list)

    @property
    def image_count(self) -> int:
        """Returns the number of images on all sheets of the split."""
        return sum(len(sheet.records) for sheet in self.sheets)

    @property
    def empty_sheet_count(self) -> int:
        """Returns how many sheets got no record, although the split has images for them."""
        return sum(1 for sheet in self.sheets if sheet.count and not sheet.records)


def evenly_spaced(items: Sequence[_Item], most: int) -> list[_Item]:
    """Returns at most `most` of the items, evenly spaced from the first to the last."""
    if len(items) <= most:
        return list(items)
    last_index = len(items) - 1
    return [items[step * last_index // max(1, most - 1)] for step in range(most)]


def choose_records(folder: str, stats: Stats, size: str, most_bytes: int) -> list[SplitSheets]:
    """Returns each split's sheets, filled from its first records, reading at most `most_bytes`.

    If there are many splits, only a sample of them gets sheets.
    """
    names = evenly_spaced(list(stats.splits), _MOST_SPLITS)
    images_per_split = grid_for(stats).most_images // len(names)
    most_records = _MOST_RECORDS // len(names)
    fewest_records = _FEWEST_RECORDS // len(names)
    # Every split shows the same classes, which range from the largest to the smallest.
    most_classes = min(_MOST_CLASSES, images_per_split - 1)
    classes = set(evenly_spaced(_classes_by_size(stats), most_classes))
    splits = [_empty_sheets(name, stats, classes, images_per_split) for name in names]

    # Small splits go first, and leave the bytes that they do not need to the large ones.
    smallest_first = sorted(splits, key=lambda split: stats.splits[split.name].count)
    bytes_left = most_bytes
    for splits_done, split in enumerate(smallest_first):
        share = bytes_left // (len(names) - splits_done)
        budget = ReadBudget(share)
        peek = Peek(folder, stats.shards_of(split.name, size), budget)
        records = itertools.islice(peek.first(_RECORDS_PER_REQUEST), most_records)
        _fill_sheets(split, records, stats, fewest_records)
        bytes_left -= share - budget.left
    return splits


def _counts_by_class(split: Split) -> dict[str, int]:
    return split.object_counts or split.class_counts


def _classes_by_size(stats: Stats) -> list[str]:
    """Returns the classes that have images or objects, with the largest class first."""
    totals: Counter[str] = Counter()
    for split in stats.splits.values():
        totals.update(_counts_by_class(split))
    return [name for name, count in totals.most_common() if count > 0]


def _empty_sheets(
    split_name: str, stats: Stats, classes: set[str], most_images: int
) -> SplitSheets:
    """Returns a split's empty sheets, one for each of `classes` that it has.

    One more sheet is for images of no class, if the split may have any.
    """
    split = stats.splits[split_name]
    columns = grid_for(stats).columns
    present = {name: count for name, count in _counts_by_class(split).items() if count}
    noun = "object" if split.object_counts else "image"
    counts: dict[str | None, int] = {name: present[name] for name in present if name in classes}
    if not present:
        counts[None] = split.count
    elif split.unlabelled and noun == "image":
        counts[None] = split.unlabelled
    capacity = _sheet_capacity(len(counts), columns, most_images)
    sheets = []
    for name, count in counts.items():
        sheet_noun = "image" if name is None else noun
        sheets.append(Sheet(name=name, count=count, noun=sheet_noun, capacity=min(capacity, count)))
    if present and noun == "object":
        # The statistics do not say how many images have no objects.
        sheets.append(Sheet(name=None, count=0, noun=noun, capacity=min(capacity, columns)))
    return SplitSheets(split_name, sheets, classes_left_out=len(present.keys() - classes))


def _sheet_capacity(sheet_count: int, columns: int, most_images: int) -> int:
    """Returns the most images per sheet that stay within `most_images` and leave no holes."""
    rows = _ROWS_BY_SHEET_COUNT.get(sheet_count, 1)
    for capacity in range(columns * rows, 1, -1):
        # The grid has no holes if a sheet fills whole rows, or if several sheets fill one row.
        leaves_no_holes = capacity % columns == 0 or columns % capacity == 0
        if leaves_no_holes and capacity * max(1, sheet_count) <= most_images:
            return capacity
    return 1


def _fill_sheets(
    split: SplitSheets, records: Iterable[Record], stats: Stats, fewest_records: int
) -> None:
    """Distributes records to the sheets, until they are full and `fewest_records` have been read.

    A record goes to the sheet of its rarest class that has room. It also appears on the sheets of
    its other classes if those would otherwise stay empty.
    """
    sheets = {sheet.name: sheet for sheet in split.sheets}
    has_objects = bool(stats.splits[split.name].object_counts)
    fallbacks: dict[str | None, Record] = {}
    # A sheet with an unknown count may never fill, so the reading does not wait for it.
    sheets_to_fill = sum(1 for sheet in split.sheets if sheet.count)
    for record in records:
        split.records_read += 1
        sides = record.values(keys.SOURCE_WIDTH) + record.values(keys.SOURCE_HEIGHT)
        if sides:
            split.source_sizes.append((sides[0], sides[-1]))
        classes = record.texts(keys.OBJECT_TEXT) if has_objects else record.labels(stats)
        names: Sequence[str | None] = classes or [None]
        with_room = [sheets[name] for name in names if name in sheets and not sheets[name].is_full]
        if with_room:
            rarest = min(with_room, key=lambda sheet: sheet.count)
            rarest.records.append(record)
            if rarest.count and rarest.is_full:
                sheets_to_fill -= 1
            for sheet in with_room:
                fallbacks[sheet.name] = record
        if not sheets_to_fill and split.records_read >= fewest_records:
            break
    for name, record in fallbacks.items():
        if not sheets[name].records:
            sheets[name].records = [record]
