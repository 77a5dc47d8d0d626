"""The manifest of a data set that has none, as far as its records and its lists tell."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from beam_pipeline import storage
from beam_pipeline.dataset import containers, keys, layout, published
from beam_pipeline.dataset.manifest import (
    DROPPED,
    REJECTED,
    WRITTEN,
    ManifestRow,
    picture_checksums,
    stored_annotations_digest,
)
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import DuplicateGroup, Stats
from beam_pipeline.errors import DataError

_Item = TypeVar("_Item")
# The size, the shard, the offset and the length.
Place = tuple[str, str, int, int]


def derive(
    folder: str, stats: Stats, at_once: int
) -> Iterator[tuple[list[ManifestRow], list[list[Place]]]]:
    """Some rows at a time, and their places at each size. What a cap dropped left no trace."""
    for split in stats.splits:
        written = _written(folder, stats, split)
        while pairs := list(itertools.islice(written, at_once)):
            rows, places = zip(*pairs, strict=True)
            yield list(rows), [list(of_one_size) for of_one_size in zip(*places, strict=True)]
    left_out = itertools.chain(
        read_list(folder, layout.REJECTED, _rejected),
        read_list(folder, layout.DUPLICATES, _dropped),
    )
    while some := list(itertools.islice(left_out, at_once)):
        yield some, []


def _written(folder: str, stats: Stats, split: str) -> Iterator[tuple[ManifestRow, list[Place]]]:
    """Yields the row of each record of a split, and the record's place at each size."""
    by_size = [_records(folder, stats, split, size) for size in stats.sizes]
    for found in itertools.zip_longest(*by_size):
        if None in found:
            raise published.damaged_shard(folder, f"the sizes of {split} differ in length")
        checksums = picture_checksums(stats.sizes, [record.image for record, _ in found])
        row = row_of(found[0][0], stats, split)._replace(picture_checksums=checksums)
        yield row, [place for _, place in found]


def _records(folder: str, stats: Stats, split: str, size: str) -> Iterator[tuple[Record, Place]]:
    for shard in stats.shards_of(split, size):
        path, offset = storage.join(folder, shard.path), 0
        published.check_older_shard(folder, shard)
        with containers.open_frames(path, shard.frame_bytes) as stream:
            for features in published.parse_records(stream, path):
                start, offset = offset, stream.tell()
                yield Record(features), (size, shard.path, start, offset - start)
        if offset != shard.frame_bytes:
            raise published.damaged_shard(
                path, f"it has {offset:,} bytes, not {shard.frame_bytes:,}"
            )


def row_of(record: Record, stats: Stats, split: str) -> ManifestRow:
    return ManifestRow(
        record.id,
        WRITTEN,
        split=split,
        labels=record.labels(stats),
        source_id=next(iter(record.texts(keys.SOURCE_ID)), None),
        sha256=next(iter(record.texts(keys.SHA256)), None),
        source_width=next(iter(record.values(keys.SOURCE_WIDTH)), None),
        source_height=next(iter(record.values(keys.SOURCE_HEIGHT)), None),
        objects=len(record.values(keys.OBJECT_LABEL)),
        captions=len(record.values(keys.CAPTION)),
        stored_annotations_digest=stored_annotations_digest(record.features),
    )


def read_list(
    folder: str, name: str, parse: Callable[[dict[str, Any]], Iterable[_Item]]
) -> Iterator[_Item]:
    """One of `layout.LISTS`."""
    for entry in storage.children(storage.join(folder, name)).files:
        path = storage.join(folder, name, entry.name)
        try:
            is_ours = entry.name.startswith(name) and path.endswith(".jsonl")
            for line in storage.read(path).splitlines() if is_ours else ():
                yield from parse(json.loads(line))
        except (ValueError, LookupError, TypeError):
            raise DataError(f"{path} is damaged.\nRestore it, or remove it.") from None


def _rejected(line: dict[str, Any]) -> Iterator[ManifestRow]:
    yield ManifestRow(str(line["id"]), REJECTED, str(line["reason"]), str(line["detail"]))


def _dropped(line: dict[str, Any]) -> Iterator[ManifestRow]:
    group = DuplicateGroup.model_validate(line)
    why = "duplicate", f"it is the same file as {group.copies[0].id}"
    for copy in group.copies:
        if not copy.written:
            yield ManifestRow(copy.id, DROPPED, *why, copy.split, copy.labels, sha256=group.sha256)
