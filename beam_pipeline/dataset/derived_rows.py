"""Works out rows of the manifest from the shards and the lists, where the manifest lacks them."""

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
_LONGEST_READ, _READS_AT_ONCE = 2 * 2**20, 8


def derive(
    folder: str, stats: Stats, at_once: int, complete: Collection[str] = ()
) -> Iterator[pa.Table]:
    """Yields the rows of a data set that has no manifest. What a cap dropped left no trace."""
    left_out = itertools.chain(
        read_list(folder, layout.REJECTED, _rejected),
        read_list(folder, layout.DUPLICATES, _dropped),
    )
    written = (_written(folder, stats, split, "phash" in complete) for split in stats.splits)
    for rows in (*written, left_out):
        while some := list(itertools.islice(rows, at_once)):
            yield manifest.from_dicts(some).drop_columns(manifest.WORKING.names)


def _written(folder: str, stats: Stats, split: str, with_metrics: bool) -> Iterator[Row]:
    by_size = [_records(folder, stats, split, size) for size in stats.sizes]
    largest = list(stats.sizes).index(stats.largest_size)
    for found in itertools.zip_longest(*by_size):
        if None in found:
            raise published.damaged_shard(folder, f"the sizes of {split} differ in length")
        records, places = zip(*found, strict=True)
        row = row_of(records[0], stats, split)
        row["picture_checksums"] = _checksums(records, stats)
        row["records"] = places
        yield _with_metrics(row, records[largest]) if with_metrics else row


def _records(folder: str, stats: Stats, split: str, size: str) -> Iterator[tuple[Record, Row]]:
    for shard in stats.shards_of(split, size):
        path, offset = storage.join(folder, shard.path), 0
        published.check_older_shard(folder, shard)
        with containers.open_records(path, shard.record_bytes) as stream:
            for features in published.parse_records(stream, path):
                start, offset = offset, stream.tell()
                place = {"shard": shard.path, "offset": start, "length": offset - start}
                yield Record(features), place | {"size": size}
        if offset != shard.record_bytes:
            raise published.damaged_shard(
                path, f"it has {offset:,} bytes, not {shard.record_bytes:,}"
            )


def row_of(record: Record, stats: Stats, split: str) -> Row:
    """Returns what one record tells of its image."""
    return {
        "id": record.id,
        "status": WRITTEN,
        "split": split,
        "labels": record.labels(stats),
        "object_labels": record.texts(keys.OBJECT_TEXT),
        "source_id": next(iter(record.texts(keys.SOURCE_ID)), None),
        "sha256": next(iter(record.texts(keys.SHA256)), None),
        "source_width": next(iter(record.values(keys.SOURCE_WIDTH)), None),
        "source_height": next(iter(record.values(keys.SOURCE_HEIGHT)), None),
        "objects": len(record.values(keys.OBJECT_LABEL)),
        "captions": len(record.values(keys.CAPTION)),
        "stored_annotations_digest": manifest.stored_annotations_digest(record.features),
        **record.user_columns(),
    }


def _checksums(records: Iterable[Record], stats: Stats) -> str:
    return manifest.picture_checksums(stats.sizes, [record.image for record in records])


def _with_metrics(row: Row, record: Record) -> Row:
    pixels = pixels_of(record)
    row["source_width"] = row["source_width"] or pixels.shape[1]
    row["source_height"] = row["source_height"] or pixels.shape[0]
    row["odd_boxes"] = image_metrics.count_odd_boxes(record.features, {})
    return row | sketches.measure([sketches.Sketch.of(pixels)])[0]._asdict()


def pixels_of(record: Record) -> np.ndarray:
    """Returns the stored image without its padding."""
    try:
        pixels = to_array(Image.open(io.BytesIO(record.image), formats=["JPEG", "PNG"]))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise DataError(
            f"The picture of {record.id} does not decode.\nRun `shardwright verify`."
        ) from None
    left, top = (max(0, round(each)) for each in record.values(keys.SOURCE_OFFSET) or (0, 0))
    height, width, _ = pixels.shape
    return np.ascontiguousarray(pixels[top : height - top, left : width - left])


def completed(rows: pa.Table, folder: str, stats: Stats, columns: Collection[str]) -> pa.Table:
    """Fills in the `picture_checksums` and the user's columns among these, where rows lack them."""
    if not columns:
        return rows
    is_lacking = manifest.is_written(rows)
    absent = [n for n in columns if n.startswith(keys.COLUMN_PREFIX) and n not in rows.column_names]
    if not absent:
        is_lacking &= ~tables.is_known(rows["picture_checksums"]) & ("picture_checksums" in columns)
    if not is_lacking.any():
        return rows
    by_size = [records_of(rows.filter(is_lacking), folder, stats, size) for size in stats.sizes]
    found: list[Row] = [{}] * len(rows)
    for row, *records in zip(np.flatnonzero(is_lacking), *by_size, strict=True):
        found[row] = records[0].user_columns() if absent else {}
        if not stats.feature_map:
            found[row]["picture_checksums"] = _checksums(records, stats)
    return manifest.filled(rows, found)


def records_of(rows: pa.Table, folder: str, stats: Stats, size: str) -> Iterator[Record]:
    """Yields the record of each written row. Those that lie side by side are read together."""
    ranges: list[Row] = []
    for places in tables.values(rows["records"]):
        place = next(each for each in places if each["size"] == size)
        last = ranges[-1] if ranges else None
        end_of_last = last and (last["shard"], last["offset"] + last["length"])
        follows = end_of_last == (place["shard"], place["offset"])
        if last and follows and last["length"] < _LONGEST_READ:
            last["length"] += place["length"]
        else:
            ranges.append(place)
    wanted = {each["shard"] for each in ranges}
    for shard in stats.shards:
        if shard.path in wanted:
            published.check_older_shard(folder, shard)

    def read(place: Row) -> list[Record]:
        path = storage.join(folder, place["shard"])
        data = containers.read(path, place["offset"], place["offset"] + place["length"])
        if len(data) != place["length"]:
            raise published.damaged_shard(path, "it is cut short")
        return list(map(Record, published.parse_records(io.BytesIO(data), path)))

    for records in storage.parallel_map(read, ranges, _READS_AT_ONCE):
        yield from records


def read_list(
    folder: str, name: str, parse: Callable[[dict[str, Any]], Iterable[_Item]]
) -> Iterator[_Item]:
    """Yields what `parse` makes of each line of one of `layout.LISTS`."""
    for entry in storage.children(storage.join(folder, name)).files:
        path = storage.join(folder, name, entry.name)
        try:
            is_ours = entry.name.startswith(name) and path.endswith(".jsonl")
            for line in storage.read(path).splitlines() if is_ours else ():
                yield from parse(json.loads(line))
        except (ValueError, LookupError, TypeError):
            raise DataError(f"{path} is damaged.\nRestore it, or remove it.") from None


def _rejected(line: dict[str, Any]) -> Iterator[Row]:
    known = {name: str(line[name]) for name in ("id", "reason", "detail")}
    yield known | {"status": REJECTED, "records": []}


def _dropped(line: dict[str, Any]) -> Iterator[Row]:
    group = DuplicateGroup.model_validate(line)
    why = {"reason": DUPLICATE, "detail": f"it is the same file as {group.copies[0].id}"}
    for copy in group.copies:
        if not copy.written:
            known = {"id": copy.id, "split": copy.split, "labels": copy.labels, "records": []}
            yield known | why | {"status": DROPPED, "sha256": group.sha256}
