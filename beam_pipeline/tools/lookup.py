"""All that a data set knows of one image."""

import difflib
import posixpath
from collections.abc import Iterator
from typing import Any

from pyarrow import compute
from rich.console import RenderableType
from rich.text import Text

from beam_pipeline import storage
from beam_pipeline.dataset import derived_rows, keys, layout, manifest_files, published
from beam_pipeline.dataset.manifest import REMOVED, WRITTEN
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables
from beam_pipeline.tools.inspect import short_values
from beam_pipeline.tools.tables import add_row, table
from beam_pipeline.tools.text import printable

_IGNORED = "ignored"
# Said in the first line, shown below, or of use only to a program.
_NOT_IN_THE_TABLE = {"id", "status", "reason", "detail", "records"}
_NOT_IN_THE_TABLE |= {"record_keys", "stat_counts", "stat_moments"}
_MOST_SUGGESTED, _MOST_CANDIDATES, _VALUE_WIDTH = 3, 1000, 200


def find_row(folder: str, stats: Stats, name: str) -> dict[str, Any]:
    """By its id, or by the address of its source. An ignored file gets a short row too."""
    name, alike, removed = tables.as_text(name), list[str](), []
    stem = posixpath.splitext(posixpath.basename(name))[0]
    for rows in manifest_files.read_manifest(folder, stats):
        for column in ("id", "source"):
            for row in tables.dicts(rows.filter(tables.is_in(rows[column], [name]))):
                if row["status"] != REMOVED:
                    return row
                removed.append(row)
        ids = rows["id"].filter(compute.match_substring(rows["id"], stem, ignore_case=True))
        alike = sorted(alike + ids.to_pylist(), key=len)[:_MOST_CANDIDATES]
    if removed:
        return removed[0]
    for path, reason in derived_rows.read_list(folder, layout.IGNORED, _ignored):
        if path == name:
            return {"id": name, "status": _IGNORED, "reason": reason}
    close = difflib.get_close_matches(name, alike, _MOST_SUGGESTED, cutoff=0)
    fix = f"Did you mean {' or '.join(close)}?" if close else "An id is a path below the input."
    if not stats.manifest and stats.drops.keys() - {"duplicate"}:
        fix += " Without a manifest, it is not known which images a cap dropped."
    raise DataError(f"{folder} knows of no image {name}.\n{fix}")


def _ignored(line: dict[str, Any]) -> list[tuple[str, str]]:
    return [(line["path"], line["reason"])]


def describe(row: dict[str, Any], folder: str) -> Iterator[RenderableType]:
    why = f" ({': '.join(filter(None, [row['reason'], row.get('detail')]))})"
    if row["status"] == REMOVED:
        why = " (it has left the input)"
    yield Text(printable(f"{row['id']} was {row['status']}{why * (row['status'] != WRITTEN)}."))
    grid = table("Column", "Value", text_columns=2)
    for column, value in row.items():
        if column not in _NOT_IN_THE_TABLE and value not in (None, []):
            text = ", ".join(value) if isinstance(value, list) else str(value)
            add_row(grid, column.removeprefix(keys.COLUMN_PREFIX), text)
    yield from ("", grid, "") if grid.row_count else ()
    for place in row.get("records") or ():
        where = f"{place['length']:,} bytes from byte {place['offset']:,} of {place['shard']}"
        yield Text(printable(f"Its record at {place['size']}: {where}"))
    for place in (row.get("records") or ())[:1]:
        grid = table("Key", f"Value at {place['size']}", text_columns=2)
        for key, values in _read_record(folder, row["id"], place).features.items():
            add_row(grid, key, short_values(key, values, _VALUE_WIDTH))
        yield from ("", grid)


def _read_record(folder: str, name: str, place: dict[str, Any]) -> Record:
    path = storage.join(folder, place["shard"])
    for shard in published.read_stats(folder).shards:
        if shard.path == place["shard"]:
            published.check_older_shard(folder, shard)
    record = published.read_record(path, place["offset"], place["length"])
    if record.id != name:
        raise published.damaged_shard(path, f"{name} is not where the manifest has it")
    return record
