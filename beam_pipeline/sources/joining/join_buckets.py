"""Brings together the rows and the listed files that share a name, some thousands at a time."""

import zlib
from collections import defaultdict
from collections.abc import Iterable

from beam_pipeline import storage
from beam_pipeline.sources.listing.inventory import Inventories
from beam_pipeline.sources.rows import Joinable

_FILES_PER_BUCKET, _BYTES_PER_BUCKET = 4000, 2_000_000
_ROWS_AND_OBJECTS_TO_HOLD = 100_000


def count_buckets(listed: Inventories, input: str, rows: int) -> int:
    """The images of an annotation file are listed later, so its size stands for their count."""
    entry = None if rows or input in listed.by_root else storage.stat(input)
    by_size = entry.size // _BYTES_PER_BUCKET if entry else 0
    return 1 + max((listed.files + rows) // _FILES_PER_BUCKET, by_size)


class RowPartitioner:
    """Divides items among buckets. Each method returns the lists that are ready, by bucket."""

    def __init__(self, buckets: int) -> None:
        self._buckets = buckets
        self._held: defaultdict[int, list[Joinable]] = defaultdict(list)
        self._weight = 0

    def add(self, item: Joinable) -> Iterable[tuple[int, list[Joinable]]]:
        self._held[zlib.crc32(item.key) % self._buckets].append(item)
        self._weight += 1 + len(getattr(item, "objects", ()))
        return self.flush() if self._weight >= _ROWS_AND_OBJECTS_TO_HOLD else ()

    def flush(self) -> Iterable[tuple[int, list[Joinable]]]:
        held, self._held, self._weight = self._held, defaultdict(list), 0
        return held.items()


def by_name(bucket: Iterable[list[Joinable]]) -> Iterable[list[Joinable]]:
    named = defaultdict(list)
    for items in bucket:
        for item in items:
            named[item.key].append(item)
    return named.values()
