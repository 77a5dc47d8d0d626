"""Derives manifest rows, or columns that they lack, from a data set's shards and list files."""

import io
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from PIL import Image

from beam_pipeline import storage
from beam_pipeline.dataset import (
    containers,
    image_metrics,
    keys,
    layout,
    manifest,
    published,
    sketches,
)
from beam_pipeline.dataset.manifest import DROPPED, DUPLICATE, REJECTED, WRITTEN
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import DuplicateGroup, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables
from beam_pipeline.sample.resampling import to_array

_Item = TypeVar("_Item")
Row = dict[str, Any]
# One item of a row's `records` column, with the fields of `manifest.RECORD_LOCATION`.
_Location = dict[str, Any]

# Adjacent records are read in one request until it has reached this length.
_MERGED_READ_BYTES = 2 * 2**20
_READS_AT_ONCE = 8


def derive(
    folder: str, stats: Stats, rows_per_table: int, complete: Collection[str] = ()
) -> Iterator[pa.Table]:
    """Yields the rows of a data set that has no manifest, by reading all of its shards.

    The written rows come split by split, followed by the rejected images and the dropped copies.
    Images that a cap dropped left no trace, so they get no row. If `complete` includes "phash",
    every image is also decoded to measure its metrics.
    """
    left_out = itertools.chain(
        read_list(folder, layout.REJECTED, _rejected_rows),
        read_list(folder, layout.DUPLICATES, _dropped_rows),
    )
    with_metrics = "phash" in complete
    written = [_written_rows(folder, stats, split, with_metrics) for split in stats.splits]
    for rows in (*written, left_out):
        while batch := list(itertools.islice(rows, rows_per_table)):
            yield manifest.from_dicts(batch).drop_columns(manifest.WORKING.names)


def _written_rows(folder: str, stats: Stats, split: str, with_metrics: bool) -> Iterator[Row]:
    """Yields a row for each image of a split, reading the shards of all sizes in step."""
    readers = [_located_records(folder, stats, split, size) for size in stats.sizes]
    largest_index = list(stats.sizes).index(stats.largest_size)
    for at_each_size in itertools.zip_longest(*readers):
        if None in at_each_size:
            raise published.damaged_shard(folder, f"the sizes of {split} differ in length")
        records, locations = zip(*at_each_size, strict=True)
        row = row_of(records[0], stats, split)
        row["picture_checksums"] = _checksums(records, stats)
        row["records"] = locations
        if with_metrics:
            row = _with_metrics(row, records[largest_index])
        yield row


def _located_records(
    folder: str, stats: Stats, split: str, size: str
) -> Iterator[tuple[Record, _Location]]:
    """Yields each record of a split at one size, with its size, shard, offset and length.

    Raises an error if a shard does not have as many bytes as the stats say.
    """
    for shard in stats.shards_of(split, size):
        path = storage.join(folder, shard.path)
        published.check_older_shard(folder, shard)
        offset = 0
        with containers.open_records(path, shard.record_bytes) as stream:
            for features in published.parse_records(stream, path):
                end = stream.tell()
                length = end - offset
                location = {"size": size, "shard": shard.path, "offset": offset, "length": length}
                yield Record(features), location
                offset = end
        if offset != shard.record_bytes:
            raise published.damaged_shard(
                path, f"it has {offset:,} bytes, not {shard.record_bytes:,}"
            )


def row_of(record: Record, stats: Stats, split: str) -> Row:
    """Returns the manifest columns that can be read from a record without decoding its image."""
    return {
        "id": record.id,
        "status": WRITTEN,
        "split": split,
        "labels": record.labels(stats),
        "object_labels": record.texts(keys.OBJECT_TEXT),
        "source_id": _first_or_none(record.texts(keys.SOURCE_ID)),
        "sha256": _first_or_none(record.texts(keys.SHA256)),
        "source_width": _first_or_none(record.values(keys.SOURCE_WIDTH)),
        "source_height": _first_or_none(record.values(keys.SOURCE_HEIGHT)),
        "objects": len(record.values(keys.OBJECT_LABEL)),
        "captions": len(record.values(keys.CAPTION)),
        "stored_annotations_digest": manifest.stored_annotations_digest(record.features),
        **record.user_columns(),
    }


def _first_or_none(values: list[_Item]) -> _Item | None:
    return values[0] if values else None


def _checksums(records: Iterable[Record], stats: Stats) -> str:
    """Returns the `picture_checksums` value of one image, given its record at each stored size."""
    return manifest.picture_checksums(stats.sizes, [record.image for record in records])


def _with_metrics(row: Row, record: Record) -> Row:
    """Returns the row with the image metrics added, as measured on the record's stored image.

    It also sets `odd_boxes`, and any unknown source width or height, in the given row itself.
    """
    pixels = pixels_of(record)
    height, width, _ = pixels.shape
    row["source_width"] = row["source_width"] or width
    row["source_height"] = row["source_height"] or height
    row["odd_boxes"] = image_metrics.count_odd_boxes(record.features, {})
    [metrics] = sketches.measure([sketches.Sketch.of(pixels)])
    return row | metrics._asdict()


def pixels_of(record: Record) -> np.ndarray:
    """Decodes a record's image, and returns its pixels without the padding around them.

    Raises DataError if the image cannot be decoded.
    """
    try:
        pixels = to_array(Image.open(io.BytesIO(record.image), formats=["JPEG", "PNG"]))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise DataError(
            f"The stored image of {record.id} does not decode.\nRun `shardwright verify`."
        ) from None
    # A positive offset is the width of the padding on both sides. A negative one is a crop.
    offset_x, offset_y = record.values(keys.SOURCE_OFFSET) or (0, 0)
    left = max(0, round(offset_x))
    top = max(0, round(offset_y))
    height, width, _ = pixels.shape
    return np.ascontiguousarray(pixels[top : height - top, left : width - left])


def fill_from_shards(
    rows: pa.Table, folder: str, stats: Stats, columns: Collection[str]
) -> pa.Table:
    """Returns the rows with missing values of `columns` filled in from the written records.

    Only `picture_checksums` and the user's columns are filled in. Other names are ignored.
    """
    if not columns:
        return rows
    lacks_user_columns = any(
        name.startswith(keys.COLUMN_PREFIX) and name not in rows.column_names for name in columns
    )
    needs_record = manifest.is_written(rows)
    if not lacks_user_columns:
        if "picture_checksums" not in columns:
            return rows
        needs_record &= ~tables.is_known(rows["picture_checksums"])
    if not needs_record.any():
        return rows
    incomplete = rows.filter(needs_record)
    readers = [records_of(incomplete, folder, stats, size) for size in stats.sizes]
    new_values: list[Row] = [{}] * len(rows)
    for index, *records in zip(np.flatnonzero(needs_record), *readers, strict=True):
        values = records[0].user_columns() if lacks_user_columns else {}
        # The records of a feature set hold no images.
        if not stats.feature_map:
            values["picture_checksums"] = _checksums(records, stats)
        new_values[index] = values
    return manifest.with_values(rows, new_values)


def records_of(rows: pa.Table, folder: str, stats: Stats, size: str) -> Iterator[Record]:
    """Yields each row's record at one size, in order. All of the rows must be written rows."""
    ranges = _merged_ranges(rows, size)
    wanted_shards = {byte_range["shard"] for byte_range in ranges}
    for shard in stats.shards:
        if shard.path in wanted_shards:
            published.check_older_shard(folder, shard)

    def read(byte_range: _Location) -> list[Record]:
        """Returns the records in a byte range of a shard, or raises an error if it is cut short."""
        path = storage.join(folder, byte_range["shard"])
        start = byte_range["offset"]
        data = containers.read(path, start, start + byte_range["length"])
        if len(data) != byte_range["length"]:
            raise published.damaged_shard(path, "it is cut short")
        return list(map(Record, published.parse_records(io.BytesIO(data), path)))

    for records in storage.parallel_map(read, ranges, _READS_AT_ONCE):
        yield from records


def _merged_ranges(rows: pa.Table, size: str) -> list[_Location]:
    """Returns the locations of the rows' records at one size, with adjacent locations merged."""
    ranges: list[_Location] = []
    for locations in tables.values(rows["records"]):
        location = next(location for location in locations if location["size"] == size)
        if ranges:
            previous = ranges[-1]
            is_adjacent = (
                previous["shard"] == location["shard"]
                and previous["offset"] + previous["length"] == location["offset"]
            )
            if is_adjacent and previous["length"] < _MERGED_READ_BYTES:
                previous["length"] += location["length"]
                continue
        ranges.append(location)
    return ranges


def read_list(
    folder: str, name: str, parse: Callable[[dict[str, Any]], Iterable[_Item]]
) -> Iterator[_Item]:
    """Yields the items that `parse` makes of each JSON line in one of the `layout.LISTS` folders.

    Files in that folder that Shardwright did not write are skipped. Raises DataError if a line
    cannot be parsed.
    """
    for entry in storage.children(storage.join(folder, name)).files:
        if not (entry.name.startswith(name) and entry.name.endswith(".jsonl")):
            continue
        path = storage.join(folder, name, entry.name)
        try:
            for line in storage.read(path).splitlines():
                yield from parse(json.loads(line))
        except (ValueError, LookupError, TypeError):
            raise DataError(f"{path} is damaged.\nRestore it, or remove it.") from None


def _rejected_rows(line: dict[str, Any]) -> Iterator[Row]:
    """Yields the one manifest row for a line of the list of rejected images."""
    yield {
        "id": str(line["id"]),
        "status": REJECTED,
        "reason": str(line["reason"]),
        "detail": str(line["detail"]),
        "records": [],
    }


def _dropped_rows(line: dict[str, Any]) -> Iterator[Row]:
    """Yields a manifest row for each unwritten copy in a line of the list of duplicates."""
    group = DuplicateGroup.model_validate(line)
    detail = f"it is the same file as {group.copies[0].id}"
    for copy in group.copies:
        if not copy.written:
            yield {
                "id": copy.id,
                "status": DROPPED,
                "reason": DUPLICATE,
                "detail": detail,
                "split": copy.split,
                "labels": copy.labels,
                "sha256": group.sha256,
                "records": [],
            }
