"""A data set's summary, as tables for a terminal."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from beam_pipeline import storage
from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.duplicate_warnings import duplicate_warnings
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.tools.balance import class_labels
from beam_pipeline.tools.peek import Budget, Peek
from beam_pipeline.tools.tables import add_row, annotation_table, class_table, table, warning
from beam_pipeline.tools.text import by_reason, byte_size, counted, of_changes, printable, shortened

_MOST_VALUES = 8
# A photo straight from a camera fits.
_MOST_BYTES_PER_RECORD = 8_000_000
_BINARY = {keys.ENCODED, keys.KAGGLE_IMAGE, keys.FEATURES, keys.OBJECT_MASK, keys.CLASS_MASK}
_VALUE_WIDTH = 22


def summary(stats: Stats, folder: str) -> Iterator[RenderableType]:
    """What `convert` prints when it is done."""
    yield from annotation_table(stats.splits)
    yield _shard_table(stats)
    yield ""
    yield from (Text(printable(line)) for line in _accounts(stats, folder))
    yield from map(warning, [*duplicate_warnings(stats), *stats.warnings])


def warnings(stats: Stats, folder: str) -> Iterator[str]:
    """What must not be missed where there is no summary."""
    yield from _rejects(stats, folder)
    yield from (*duplicate_warnings(stats), *stats.warnings)


def details(stats: Stats, folder: str, records: int) -> Iterator[RenderableType]:
    try:
        shown, problems = list(_first_records(stats, folder, records)), []
    except (DataError, StorageError) as error:  # All the rest needs only stats.json.
        shown, problems = [], [f"no record is shown. {error.message}"]
    classes = class_table(stats.classes, class_labels(stats), stats.splits)
    for grid in (classes, _feature_table(stats, shown), _record_table(stats, shown)):
        if grid.row_count:
            yield from (grid, "")
    yield from (Text(printable(line)) for line in _image_lines(stats))
    yield ""
    yield from summary(stats, folder)
    yield from map(warning, problems)


def _first_records(stats: Stats, folder: str, count: int) -> Iterator[tuple[str, Record]]:
    """The splits take turns, so that each shows."""
    size, budget = next(iter(stats.sizes)), Budget(count * _MOST_BYTES_PER_RECORD)
    turns = (
        name for turn in range(count) for name, split in stats.splits.items() if turn < split.count
    )
    for name, wanted in Counter(itertools.islice(turns, count)).items():
        records = Peek(folder, stats.shards_of(name, size), budget).first(wanted + 1)
        yield from ((name, record) for record in itertools.islice(records, wanted))


def _shard_table(stats: Stats) -> Table:
    grid = table("Split", "Size", "Images", "Shards", "Bytes", "Largest/mean", text_columns=2)
    for size in stats.sizes:
        for name, split in stats.splits.items():
            sizes = [shard.bytes for shard in stats.shards_of(name, size)]
            balance = f"{max(sizes) * len(sizes) / sum(sizes):.3f}" if sum(sizes) else ""
            add_row(grid, name, size, split.count, len(sizes), byte_size(sum(sizes)), balance)
    return grid


def _feature_table(stats: Stats, shown: list[tuple[str, Record]]) -> Table:
    grid = table("Key", "Type", *["First record"] * bool(shown), "Records", text_columns=2)
    if shown:
        grid.columns[2].justify = "left"
    for key, feature in stats.features.items():
        first = [short_values(key, record.values(key)) for _, record in shown[:1]]
        add_row(grid, key, feature.dtype + " list" * feature.is_list, *first, feature.records)
    return grid


def short_values(key: str, values: list[Any], width: int = _VALUE_WIDTH) -> str:
    if key in _BINARY and values:
        return f"({byte_size(sum(map(len, values)))})"
    items = (
        value.decode(errors="replace") if isinstance(value, bytes) else f"{round(value, 3)}"
        for value in values[:width]
    )
    text = printable(" ".join(", ".join(items).split()))
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _record_table(stats: Stats, shown: list[tuple[str, Record]]) -> Table:
    grid = table("Split", "Record", "Holds", text_columns=3)
    for split, record in shown:
        add_row(grid, split, shortened(record.id, 34), "\n".join(_contents(record, stats)))
    return grid


def _contents(record: Record, stats: Stats) -> Iterator[str]:
    sides = "x".join(map(str, record.values(keys.WIDTH) + record.values(keys.HEIGHT)))
    size = byte_size(len(record.image) + sum(map(len, record.values(keys.FEATURES))))
    yield ", ".join(filter(None, [shortened(" + ".join(record.labels(stats))), sides, size]))
    if objects := Counter(record.texts(keys.OBJECT_TEXT)):
        yield shortened(by_reason(objects))
    if captions := record.texts(keys.CAPTION):
        more = f" and {len(captions) - 1} more" if captions[1:] else ""
        yield f'"{shortened(captions[0], 100)}"{more}'


def _image_lines(stats: Stats) -> Iterator[str]:
    width, height = stats.sources.width, stats.sources.height
    yield (
        f"Sources: {by_reason(stats.sources.formats)}; {width.min} to {width.max} px wide, "
        f"{height.min} to {height.max} px high; {stats.sources.upscaled:,} upscaled."
    )
    if pixels := sum((Counter(s.mask_pixels) for s in stats.splits.values()), Counter[str]()):
        largest = pixels.most_common(_MOST_VALUES)
        shares = ", ".join(f"{value} ({count / pixels.total():.1%})" for value, count in largest)
        yield f"Class masks: {counted(len(pixels), 'value')}; the commonest are {shares}."
    if features := stats.feature_map:
        shape = "x".join(map(str, features.shape))
        yield f"Features: {shape} {features.dtype}, from {features.backbone}."
        return
    for name, size in stats.sizes.items():
        mean, deviation = (
            " ".join(f"{value:.1f}" for value in values)
            for values in (size.channel_mean, size.channel_std)
        )
        yield f"Stored at {name}: {stats.image_format}, channel mean {mean}, deviation {deviation}."


def _rejects(stats: Stats, folder: str) -> Iterator[str]:
    if stats.counts.rejected:
        listed = storage.join(folder, layout.REJECTED)
        yield f"Rejected: {by_reason(stats.rejects)}; listed in {listed}"


def _accounts(stats: Stats, folder: str) -> Iterator[str]:
    counts = stats.counts
    classes = f" in {counted(len(stats.classes), 'class', 'classes')}" if stats.classes else ""
    yield (
        f"Written: {counts.written:,} of {counted(counts.found, 'image')}{classes}, "
        f"{byte_size(stats.bytes_in)} to {byte_size(stats.bytes_out)}, in {folder}"
    )
    if stats.base and stats.changes:
        how = "appended to" if stats.base.appended else "from"
        yield f"Last update, {how} {stats.base.folder}: {of_changes(stats.changes)}"
    yield from _rejects(stats, folder)
    reasons = {"Dropped": stats.drops, "Repaired": stats.repairs}
    yield from (f"{title}: {by_reason(each)}" for title, each in reasons.items() if each)
    if stats.ignored:
        # A data set that does not count captions is older than this list, too.
        is_listed = any(split.captions is not None for split in stats.splits.values())
        where = f"; listed in {storage.join(folder, layout.IGNORED)}" * is_listed
        yield f"Ignored files: {by_reason(stats.ignored)}{where}"
    if groups := stats.duplicates.groups:
        listed = storage.join(folder, layout.DUPLICATES)
        yield f"Duplicates: {counted(groups, 'set')} of identical files; listed in {listed}"
