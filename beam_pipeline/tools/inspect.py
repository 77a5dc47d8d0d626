"""Formats a data set's summary and details as lines and tables for a terminal."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from beam_pipeline import storage
from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.duplicate_warnings import duplicate_warnings
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats, stored_features
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.tools.balance import class_labels
from beam_pipeline.tools.peek import Peek, ReadBudget
from beam_pipeline.tools.tables import add_row, annotation_table, class_table, table, warning
from beam_pipeline.tools.text import (
    by_reason,
    byte_size,
    counted,
    describe_changes,
    describe_clusters,
    printable,
    shortened,
)

_MOST_MASK_VALUES = 8
# The read budget for each record that is shown. An image straight from a camera fits in it.
_MOST_BYTES_PER_RECORD = 8_000_000
_BINARY_KEYS = {
    table.stored_key(key)
    for table in LAYOUTS.values()
    for key in (keys.ENCODED, keys.FEATURES, keys.OBJECT_MASK, keys.CLASS_MASK)
}
_VALUE_WIDTH = 22

# The records that are shown, each after the name of its split.
_ShownRecords = list[tuple[str, Record]]


def summary(stats: Stats, folder: str) -> Iterator[RenderableType]:
    """Yields the tables, counts and warnings that `convert` prints when it is done."""
    yield from annotation_table(stats.splits)
    yield _shard_table(stats)
    yield ""
    for line in _outcome_lines(stats, folder):
        yield Text(printable(line))
    yield from map(warning, duplicate_warnings(stats))
    yield from map(warning, stats.warnings)


def warnings(stats: Stats, folder: str) -> Iterator[str]:
    """Yields the rejects and the warnings, which are printed even when the summary is not."""
    yield from _reject_lines(stats, folder)
    yield from duplicate_warnings(stats)
    yield from stats.warnings


def details(stats: Stats, folder: str, record_count: int) -> Iterator[RenderableType]:
    """Yields what `inspect` prints: the classes, the record keys, some records and the summary.

    If the records cannot be read, a warning says so, because all the rest needs only `stats.json`.
    """
    shown: _ShownRecords = []
    problem = None
    try:
        shown = list(_first_records(stats, folder, record_count))
    except (DataError, StorageError) as error:
        problem = f"no record is shown. {error.message}"
    classes = class_table(stats.classes, class_labels(stats), stats.splits)
    keys_and_columns = (_feature_table(stats, shown), _attached_table(stats))
    for grid in (classes, *keys_and_columns, _record_table(stats, shown)):
        if grid.row_count:
            yield from (grid, "")
    for line in (*_content_lines(stats), *_image_lines(stats)):
        yield Text(printable(line))
    yield ""
    yield from summary(stats, folder)
    for line in _missing_value_lines(stats, folder):
        yield Text(printable(line))
    if problem:
        yield warning(problem)


def as_json(stats: Stats, folder: str) -> str:
    """Returns what `inspect --json` prints: `stats.json`, and any attached columns.

    The version covers those columns, as it does wherever it is shown.
    """
    text = stats.to_json().decode()
    if not stats.attached:
        return text
    from beam_pipeline.dataset.attached import fill_command

    described = {}
    for name, column in stats.attached.items():
        described[name] = column.model_dump(include={"dtype", "shape"}) | {
            "source": column.source.name,
            "missing": stats.missing_count(column),
            "command": fill_command(folder, column),
        }
    more = {"version": shown_version(stats), "attached": described}
    return json.dumps(json.loads(text) | more, indent=1) + "\n"


def shown_version(stats: Stats) -> str | None:
    """Returns the version of the records with all attached columns, or None if none is stored."""
    if not (stats.version and stats.attached):
        return stats.version
    # This loads pyarrow, which the rest of `inspect` does without.
    from beam_pipeline.dataset.version import with_attached

    return with_attached(stats.version, stats, stats.attached)


def _attached_table(stats: Stats) -> Table:
    grid = table("Attached column", "Type", "From", "Missing", text_columns=3)
    for name, column in stats.attached.items():
        add_row(grid, name, column.type_name, column.source.name, stats.missing_count(column))
    return grid


def _missing_value_lines(stats: Stats, folder: str) -> Iterator[str]:
    """Yields the attached columns that lack values, and each command that fills some of them."""
    lacking = [name for name, column in stats.attached.items() if stats.missing_count(column)]
    if not lacking:
        return
    from beam_pipeline.dataset.attached import fill_command

    counts_by_command: dict[str, dict[str, int]] = {}
    for name in lacking:
        column = stats.attached[name]
        command = fill_command(folder, column)
        counts_by_command.setdefault(command, {})[name] = stats.missing_count(column)
    for command, counts in counts_by_command.items():
        is_table = stats.attached[next(iter(counts))].source.kind == "table"
        how = "Add their rows to the table, and run:" if is_table else "To compute them, run:"
        listed = ", ".join(f"{count:,} of {name}" for name, count in counts.items())
        yield f"Missing values: {listed}. {how}"
        yield f"  {command}"


def _first_records(stats: Stats, folder: str, count: int) -> Iterator[tuple[str, Record]]:
    """Yields up to `count` records from the starts of the splits, each after its split's name."""
    first_size = next(iter(stats.sizes))
    budget = ReadBudget(count * _MOST_BYTES_PER_RECORD)
    count_by_split = Counter(itertools.islice(_splits_in_turn(stats, count), count))
    for split, wanted in count_by_split.items():
        records = Peek(folder, stats.shards_of(split, first_size), budget).first(wanted + 1)
        for record in itertools.islice(records, wanted):
            yield split, record


def _splits_in_turn(stats: Stats, rounds: int) -> Iterator[str]:
    """Yields each split's name once per round while it has records, so that every split shows."""
    for round_number in range(rounds):
        for name, split in stats.splits.items():
            if round_number < split.count:
                yield name


def _shard_table(stats: Stats) -> Table:
    """Returns a table of the images, shards, bytes and shard balance of each size and split."""
    grid = table("Split", "Size", "Images", "Shards", "Bytes", "Largest/mean", text_columns=2)
    for size in stats.sizes:
        for name, split in stats.splits.items():
            shard_bytes = [shard.bytes for shard in stats.shards_of(name, size)]
            total = sum(shard_bytes)
            balance = f"{max(shard_bytes) * len(shard_bytes) / total:.3f}" if total else ""
            add_row(grid, name, size, split.count, len(shard_bytes), byte_size(total), balance)
    return grid


def _feature_table(stats: Stats, shown: _ShownRecords) -> Table:
    """Returns a table of the record keys, with their values in the first record if one is shown."""
    if shown:
        grid = table("Key", "Type", "First record", "Records", text_columns=3)
    else:
        grid = table("Key", "Type", "Records", text_columns=2)
    for key, feature in stored_features(stats.features, stats.layout).items():
        cells = [key, f"{feature.dtype} list" if feature.is_list else feature.dtype]
        if shown:
            _, first_record = shown[0]
            cells.append(short_values(key, first_record.stored.get(key, [])))
        add_row(grid, *cells, feature.records)
    return grid


def short_values(key: str, values: list[Any], width: int = _VALUE_WIDTH) -> str:
    """Formats a record key's values in at most `width` characters, or gives binary data's size."""
    if key in _BINARY_KEYS and values:
        return f"({byte_size(sum(map(len, values)))})"
    items = []
    for value in values[:width]:
        if isinstance(value, bytes):
            items.append(value.decode(errors="replace"))
        else:
            items.append(f"{round(value, 3)}")
    words = ", ".join(items).split()
    text = printable(" ".join(words))
    if len(text) <= width:
        return text
    return f"{text[: width - 1]}…"


def _record_table(stats: Stats, shown: _ShownRecords) -> Table:
    grid = table("Split", "Record", "Holds", text_columns=3)
    for split, record in shown:
        add_row(grid, split, shortened(record.id, 34), "\n".join(_record_lines(record, stats)))
    return grid


def _record_lines(record: Record, stats: Stats) -> Iterator[str]:
    """Yields lines that describe a record.

    The first has its labels or its target, its sides and its bytes. Its objects and its first
    caption follow, if it has any.
    """
    labels = shortened(" + ".join(record.labels(stats)))
    if stats.target_key:
        labels = short_values(stats.target_key, record.values(stats.target_key))
    sides = "x".join(map(str, record.values(keys.WIDTH) + record.values(keys.HEIGHT)))
    size = byte_size(len(record.image) + sum(map(len, record.values(keys.FEATURES))))
    yield ", ".join(text for text in (labels, sides, size) if text)
    objects = Counter(record.texts(keys.OBJECT_TEXT))
    if objects:
        yield shortened(by_reason(objects))
    captions = record.texts(keys.CAPTION)
    if captions:
        more = f" and {len(captions) - 1} more" if len(captions) > 1 else ""
        yield f'"{shortened(captions[0], 100)}"{more}'


def _content_lines(stats: Stats) -> Iterator[str]:
    """Yields lines with the data set's version, and its target if it has one."""
    if stats.version:
        yield f"Version: {shown_version(stats)}"
    else:
        yield "Version: not stored. `open_dataset(...).version` computes it from all the shards."
    if stats.target_column:
        yield f"Target: the column {stats.target_column}"


def _image_lines(stats: Stats) -> Iterator[str]:
    """Yields lines about the source images, the class masks and the stored pixels or features."""
    width = stats.sources.width
    height = stats.sources.height
    yield (
        f"Sources: {by_reason(stats.sources.formats)}; {width.min} to {width.max} px wide, "
        f"{height.min} to {height.max} px high; {stats.sources.upscaled:,} upscaled."
    )
    pixels: Counter[str] = Counter()
    for split in stats.splits.values():
        pixels += Counter(split.mask_pixels)
    if pixels:
        commonest = pixels.most_common(_MOST_MASK_VALUES)
        shares = ", ".join(f"{value} ({count / pixels.total():.1%})" for value, count in commonest)
        yield f"Class masks: {counted(len(pixels), 'value')}; the commonest are {shares}."
    feature_map = stats.feature_map
    if feature_map:
        shape = "x".join(map(str, feature_map.shape))
        yield f"Features: {shape} {feature_map.dtype}, from {feature_map.backbone}."
        return
    for name, size in stats.sizes.items():
        mean = " ".join(f"{value:.1f}" for value in size.channel_mean)
        deviation = " ".join(f"{value:.1f}" for value in size.channel_std)
        yield f"Stored at {name}: {stats.image_format}, channel mean {mean}, deviation {deviation}."


def _reject_lines(stats: Stats, folder: str) -> Iterator[str]:
    if stats.counts.rejected:
        list_path = storage.join(folder, layout.REJECTED)
        yield f"Rejected: {by_reason(stats.rejects)}; listed in {list_path}"


def _outcome_lines(stats: Stats, folder: str) -> Iterator[str]:
    """Yields lines that say what became of the input's files."""
    counts = stats.counts
    classes = f" in {counted(len(stats.classes), 'class', 'classes')}" if stats.classes else ""
    yield (
        f"Written: {counts.written:,} of {counted(counts.found, 'image')}{classes}, "
        f"{byte_size(stats.bytes_in)} to {byte_size(stats.bytes_out)}, in {folder}"
    )
    if stats.base and stats.changes:
        relation = "appended to" if stats.base.appended else "from"
        yield f"Last update, {relation} {stats.base.folder}: {describe_changes(stats.changes)}"
    yield from _reject_lines(stats, folder)
    if stats.drops:
        yield f"Dropped: {by_reason(stats.drops)}"
    if stats.repairs:
        yield f"Repaired: {by_reason(stats.repairs)}"
    if stats.ignored:
        line = f"Ignored files: {by_reason(stats.ignored)}"
        # A release that did not count captions did not write the list of ignored files either.
        if any(split.captions is not None for split in stats.splits.values()):
            line += f"; listed in {storage.join(folder, layout.IGNORED)}"
        yield line
    if stats.duplicates.groups:
        groups = counted(stats.duplicates.groups, "set")
        list_path = storage.join(folder, layout.DUPLICATES)
        yield f"Duplicates: {groups} of identical files; listed in {list_path}"
    if stats.clusters and (stats.clusters.count or stats.clusters.divided):
        yield f"Kept together: {describe_clusters(stats.clusters)}"
