"""Computes the numbers behind the report's charts, which the templates scale and draw."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.tools.balance import class_labels
from beam_pipeline.tools.report.sheets import evenly_spaced

# With more classes than this, the chart shows only the largest and the smallest few, a profile of
# all sizes, and a collapsed table.
_MOST_VISIBLE_CLASSES = 24
_CLASSES_AT_EACH_END = 6
_MOST_PROFILE_BARS = 200
_MOST_COLLAPSED_CLASSES = 1000
_MOST_SPLIT_COLUMNS = 3

_MOST_SHARD_ROWS = 48
_MOST_SHARD_BARS = 48

_MOST_DOTS = 600
_SMALLEST_RADIUS = 2
_RADIUS_RANGE = 7
# A dot needs at least this many images to get the largest radius.
_FEWEST_IMAGES_IN_A_FULL_DOT = 10


class ClassRow(NamedTuple):
    """One class in the class balance chart."""

    label: int
    name: str
    total: int
    # The class's count in each of the chart's columns.
    counts: list[int]


class Balance(NamedTuple):
    """A class balance chart."""

    # What is counted: "Images" or "Objects".
    noun: str
    # The split names. With many splits there is only one column, whose name is empty.
    columns: list[str]
    # The largest class's total, which sets the scale of the bars.
    largest_total: int
    # All classes, or only the largest and the smallest if there are many.
    rows: list[ClassRow]
    # The fields below are filled only if there are many classes.
    # The classes of the collapsed table, in the order of their labels.
    collapsed: list[ClassRow]
    # How many classes even the collapsed table leaves out.
    left_out: int
    # A sample of the classes' totals, from the largest to the smallest.
    profile: list[int]


def balances(stats: Stats) -> Iterator[Balance]:
    """Yields a chart of the images per class and one of the objects, where there are any counts."""
    for noun, field in (("Images", "class_counts"), ("Objects", "object_counts")):
        columns = {}
        for name, split in stats.splits.items():
            counts = getattr(split, field)
            if counts:
                columns[name] = counts
        if columns:
            yield _balance(noun, columns, stats)


def _balance(noun: str, columns: dict[str, dict[str, int]], stats: Stats) -> Balance:
    """Returns the chart of the counts by class, given each column's counts by class name.

    Too many columns are summed into one. With too many classes, only the largest and the smallest
    are shown at first.
    """
    if len(columns) > _MOST_SPLIT_COLUMNS:
        columns = {"": sum(map(Counter, columns.values()), Counter())}
    rows = []
    for label, name in zip(class_labels(stats), stats.classes, strict=False):
        counts = [column.get(name, 0) for column in columns.values()]
        rows.append(ClassRow(label=label, name=name, total=sum(counts), counts=counts))
    chart = Balance(
        noun=noun,
        columns=list(columns),
        largest_total=max(1, *(row.total for row in rows)),
        rows=rows,
        collapsed=[],
        left_out=0,
        profile=[],
    )
    if len(rows) <= _MOST_VISIBLE_CLASSES:
        return chart
    ranked = sorted(rows, key=lambda row: -row.total)
    collapsed = rows[:_MOST_COLLAPSED_CLASSES]
    return chart._replace(
        rows=ranked[:_CLASSES_AT_EACH_END] + ranked[-_CLASSES_AT_EACH_END:],
        collapsed=collapsed,
        left_out=len(rows) - len(collapsed),
        profile=evenly_spaced([row.total for row in ranked], _MOST_PROFILE_BARS),
    )


class ShardRow(NamedTuple):
    """A chart of the shard sizes of one split at one stored size."""

    split: str
    size: str
    # The number of shards. All fields below are in bytes.
    shards: int
    smallest: int
    largest: int
    total: int
    # Each shard's size. For many shards, it is a sample from the largest to the smallest.
    bars: list[int]


def shard_rows(stats: Stats) -> list[ShardRow]:
    """Returns a list of charts, one per split and stored size, or a sample if there are many."""
    groups: dict[tuple[str, str], list[int]] = {}
    for shard in stats.shards:
        groups.setdefault((shard.split, shard.size), []).append(shard.bytes)
    rows = []
    for (split, size), shard_bytes in evenly_spaced(list(groups.items()), _MOST_SHARD_ROWS):
        bars = shard_bytes
        if len(bars) > _MOST_SHARD_BARS:
            bars = evenly_spaced(sorted(shard_bytes, reverse=True), _MOST_SHARD_BARS)
        row = ShardRow(
            split=split,
            size=size,
            shards=len(shard_bytes),
            smallest=min(shard_bytes),
            largest=max(shard_bytes),
            total=sum(shard_bytes),
            bars=bars,
        )
        rows.append(row)
    return rows


class Scatter(NamedTuple):
    """A scatter chart of the source images' heights against their widths."""

    # The values that are marked on both axes.
    ticks: list[int]
    # Each dot's width, height and radius. The radius grows with the number of images of that size.
    dots: list[tuple[int, int, float]]
    # The number of images that the chart is based on.
    images: int


def scatter(sizes: list[tuple[int, int]], stats: Stats) -> Scatter | None:
    """Returns the chart of these (width, height) pairs, or None if there are none."""
    if not sizes:
        return None
    stored_sides = [max(size.width or 0, size.height or 0) for size in stats.sizes.values()]
    longest_side = max(1, *stored_sides, *map(max, sizes))
    step = _tick_step(longest_side)
    ticks = list(range(0, longest_side + step + 1, step))

    commonest = Counter(sizes).most_common(_MOST_DOTS)
    _, highest_count = commonest[0]
    full_count = max(_FEWEST_IMAGES_IN_A_FULL_DOT, highest_count)
    dots = []
    for (width, height), count in commonest:
        radius = _SMALLEST_RADIUS + _RADIUS_RANGE * math.sqrt(count / full_count)
        dots.append((width, height, round(radius, 1)))
    return Scatter(ticks, dots, len(sizes))


def _tick_step(longest_side: int) -> int:
    """Returns a round step, such as 20, 50 or 100, that reaches `longest_side` in about five."""
    power = 10 ** max(0, math.floor(math.log10(longest_side / 4)))
    steps = [factor * power for factor in (1, 2, 5, 10)]
    return next(step for step in steps if longest_side / step <= 5)
