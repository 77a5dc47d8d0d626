"""Finds and shows manifest rows, for `inspect --id` and `inspect --where`."""

import difflib
import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from beam_pipeline import storage
from beam_pipeline.dataset import attached, derived_rows, keys, layout, manifest_files, published
from beam_pipeline.dataset.attached_list import AttachedColumn
from beam_pipeline.dataset.manifest import REMOVED, WRITTEN
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables
from beam_pipeline.tools import matches
from beam_pipeline.tools.inspect import short_values
from beam_pipeline.tools.tables import add_row, table
from beam_pipeline.tools.text import by_reason, counted, printable, shortened

_IGNORED = "ignored"
_NOT_IN_THE_TABLE = {
    # The first line gives these columns.
    "id",
    "status",
    "reason",
    "detail",
    # This column is shown below the table.
    "records",
    # These columns are useful only to a program.
    "record_keys",
    "stat_counts",
    "stat_moments",
}
# For an unknown id, the closest few among this many similar ids are suggested.
_MOST_CANDIDATES = 1000
_MOST_SUGGESTED = 3
_VALUE_WIDTH = 200
# This many values of an attached array are shown.
_MOST_NUMBERS = 8


def find_row(folder: str, stats: Stats, name: str) -> dict[str, Any]:
    """Returns the manifest row of the image whose id or source address is `name`.

    A written image's row has its attached values too. A removed image's row is returned only if no
    other row matches. An ignored file gets a row with only `id`, `status` and `reason`. An unknown
    name raises a `DataError` with suggestions.
    """
    name = tables.as_text(name)
    stem = posixpath.splitext(posixpath.basename(name))[0]
    similar_ids: list[str] = []
    removed_rows = []
    for rows in manifest_files.read_manifest(folder, stats):
        for column in ("id", "source"):
            for row in tables.dicts(rows.filter(tables.is_in(rows[column], [name]))):
                if row["status"] == WRITTEN:
                    return row | _attached_values(folder, stats, row["id"])
                if row["status"] != REMOVED:
                    return row
                removed_rows.append(row)
        has_stem = compute.match_substring(rows["id"], stem, ignore_case=True)
        similar_ids += rows["id"].filter(has_stem).to_pylist()
        similar_ids = sorted(similar_ids, key=len)[:_MOST_CANDIDATES]
    if removed_rows:
        return removed_rows[0]
    for path, reason in derived_rows.read_list(folder, layout.IGNORED, _parse_ignored_line):
        if path == name:
            return {"id": name, "status": _IGNORED, "reason": reason}
    raise _unknown_image_error(folder, stats, name, similar_ids)


def _attached_values(folder: str, stats: Stats, image_id: str) -> dict[str, Any]:
    """Returns an image's value of each attached column, or None where it has none."""
    found: dict[str, Any] = dict.fromkeys(stats.attached)
    for name in stats.attached:
        values = attached.Values(folder, stats, name)
        positions = values.find(tables.array([image_id], pa.string()))
        if positions[0] >= 0:
            found[name] = matches.plain_value(values.take(positions)[0, ...])
    return found


def _parse_ignored_line(line: dict[str, Any]) -> list[tuple[str, str]]:
    return [(line["path"], line["reason"])]


def _unknown_image_error(folder: str, stats: Stats, name: str, similar_ids: list[str]) -> DataError:
    """Returns the error for an image that the data set does not know, with any similar ids."""
    suggestions = difflib.get_close_matches(name, similar_ids, _MOST_SUGGESTED, cutoff=0)
    if suggestions:
        fix = f"Did you mean {' or '.join(suggestions)}?"
    else:
        fix = "An id is a file's path, relative to the input."
    if not stats.manifest and stats.drops.keys() - {"duplicate"}:
        fix += " Without a manifest, it is not known which images a cap dropped."
    return DataError(f"{folder} knows of no image {name}.\n{fix}")


def describe(row: dict[str, Any], folder: str, stats: Stats) -> Iterator[RenderableType]:
    """Yields an image's outcome, its manifest columns, and where its records are.

    The image's first record is read from its shard, and its contents are shown too.
    """
    yield Text(printable(_outcome(row)))
    columns = _column_table(row, stats)
    if columns.row_count:
        yield from ("", columns, "")
    locations = row.get("records") or []
    for location in locations:
        span = f"{location['length']:,} bytes from byte {location['offset']:,}"
        yield Text(printable(f"Its record at {location['size']}: {span} of {location['shard']}"))
    if locations:
        yield from ("", _record_table(folder, row["id"], locations[0]))


def _outcome(row: dict[str, Any]) -> str:
    """Returns a sentence that says what became of an image, and why if it was not written."""
    outcome = f"{row['id']} was {row['status']}"
    if row["status"] == WRITTEN:
        return f"{outcome}."
    if row["status"] == REMOVED:
        return f"{outcome} (it has left the input)."
    cause = ": ".join(text for text in (row["reason"], row.get("detail")) if text)
    return f"{outcome} ({cause})."


def _column_table(row: dict[str, Any], stats: Stats) -> Table:
    """Returns a table of a manifest row's columns, except empty ones and `_NOT_IN_THE_TABLE`."""
    grid = table("Column", "Value", text_columns=2)
    for column, value in row.items():
        if column in stats.attached:
            add_row(grid, column, _attached_text(value, stats.attached[column]))
        elif column not in _NOT_IN_THE_TABLE and value not in (None, []):
            add_row(grid, column.removeprefix(keys.COLUMN_PREFIX), matches.value_text(value))
    return grid


def _attached_text(value: Any, column: AttachedColumn) -> str:
    if value is None:
        return "missing"
    if not column.shape:
        return str(value)
    numbers = np.array(value, object).ravel()
    text = ", ".join(map(str, numbers[:_MOST_NUMBERS]))
    if len(numbers) > _MOST_NUMBERS:
        text += ", …"
    return f"{column.type_name}: {text}"


def _record_table(folder: str, image_id: str, location: dict[str, Any]) -> Table:
    grid = table("Key", f"Value at {location['size']}", text_columns=2)
    for key, values in _read_record(folder, image_id, location).stored.items():
        add_row(grid, key, short_values(key, values, _VALUE_WIDTH))
    return grid


def _read_record(folder: str, image_id: str, location: dict[str, Any]) -> Record:
    """Returns the record at a manifest location, or raises an error if it has another id."""
    path = storage.join(folder, location["shard"])
    for shard in published.read_stats(folder).shards:
        if shard.path == location["shard"]:
            published.check_older_shard(folder, shard)
    record = published.read_record(path, location["offset"], location["length"])
    if record.id != image_id:
        raise published.damaged_shard(path, f"{image_id} is not where the manifest has it")
    return record


@dataclass
class FirstMatches:
    """The result of `inspect --where`, which `--json` prints."""

    # How many images match, and on how many the condition was tried.
    count: int
    total: int
    # How many images of each split match.
    splits: dict[str, int]
    # The first matches, each with its id, split and labels, and the columns of the condition.
    rows: list[dict[str, Any]]


def first_matches(folder: str, stats: Stats, where: str, most_rows: int) -> FirstMatches:
    """Counts the images that match a condition, and returns the first of them in stored order."""
    names = ["id", "split"]
    if any(split.class_counts for split in stats.splits.values()):
        names.append("labels")
    found = matches.find(folder, stats, where, names, with_left_out=True)
    return FirstMatches(
        count=len(found.rows),
        total=found.total,
        splits=matches.count_by_split(found.rows),
        rows=matches.rows_to_show(found.rows[:most_rows], stats),
    )


def describe_matches(first: FirstMatches) -> Iterator[RenderableType]:
    """Yields a line that counts the matches, and a table of the first ones."""
    line = f"Matches: {first.count:,} of {counted(first.total, 'image')}"
    if first.splits:
        line += f" ({by_reason(first.splits)})"
    yield Text(printable(line))
    if not first.rows:
        return
    names = list(first.rows[0])
    grid = table(*names, text_columns=len(names))
    for row in first.rows:
        add_row(grid, *(_cell(name, row[name]) for name in names))
    yield from ("", grid)
    if len(first.rows) < first.count:
        yield Text(f"And {first.count - len(first.rows):,} more. --records prints more rows.")


def _cell(column: str, value: Any) -> str:
    """Returns a value as short text. An id stays whole, so that it can be given to `--id`."""
    if column == "id":
        return value
    if column == "object_labels":
        return shortened(by_reason(Counter(value)))
    return shortened(matches.value_text(value))
