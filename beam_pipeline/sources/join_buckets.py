"""Brings together the rows and the listed files that share a name, some thousands at a time."""

import zlib
from collections import defaultdict
from collections.abc import Iterable

from beam_pipeline import storage
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sources.inventory import Inventories
from beam_pipeline.sources.rows import AnnotationRow, FileEntry

_FILES_PER_BUCKET, _BYTES_PER_BUCKET = 4000, 2_000_000
_ROWS_AND_OBJECTS_TO_HOLD = 100_000

_Item = AnnotationRow | FileEntry


def count_buckets(listed: Inventories, input: str) -> int:
    """The images of an annotation file are listed later, so its size stands for their count."""
    files = sum(group.count for each in listed.by_root.values() for group in each.groups)
    size = entry.size if (entry := storage.stat(input)) else 0
    return 1 + max(files // _FILES_PER_BUCKET, size // _BYTES_PER_BUCKET)


class RowDealer:
    """Each method gives the batches that are ready, each with its bucket."""

    def __init__(self, buckets: int) -> None:
        self._buckets = buckets
        self._held: defaultdict[tuple[int, type], list[_Item]] = defaultdict(list)
        self._weight = 0

    def add(self, item: _Item) -> Iterable[tuple[int, Batch]]:
        self._held[zlib.crc32(item.key) % self._buckets, type(item)].append(item)
        self._weight += 1 + len(getattr(item, "objects", ()))
        return self.flush() if self._weight >= _ROWS_AND_OBJECTS_TO_HOLD else ()

    def flush(self) -> Iterable[tuple[int, Batch]]:
        held, self._held, self._weight = self._held, defaultdict(list), 0
        return ((bucket, Batch.of(items)) for (bucket, _), items in held.items())


def by_name(bucket: Iterable[Batch]) -> Iterable[list[_Item]]:
    named = defaultdict(list)
    for batch in bucket:
        for item in batch.items():
            named[item.key].append(item)
    return named.values()
