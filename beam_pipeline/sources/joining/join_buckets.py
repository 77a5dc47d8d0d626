"""Partitions rows and listed files into buckets, so that items with one join key end up together.

A bucket holds a few thousand items, which makes the shuffle cheaper than one group for each key.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable

from beam_pipeline import storage
from beam_pipeline.sources.listing.inventory import Inventories
from beam_pipeline.sources.rows import Joinable

_FILES_PER_BUCKET = 4000
_ANNOTATION_BYTES_PER_BUCKET = 2_000_000
_MAX_BUFFERED_ROWS_AND_OBJECTS = 100_000


def count_buckets(listed: Inventories, input: str, rows: int) -> int:
    """Returns how many buckets the join needs for the listed files and `rows` expected records.

    If the input is an annotation file, its images are not listed yet, so its size is used instead.
    """
    by_count = (listed.files + rows) // _FILES_PER_BUCKET
    by_size = 0
    if not rows and input not in listed.by_root:
        annotation_file = storage.stat(input)
        if annotation_file:
            by_size = annotation_file.size // _ANNOTATION_BYTES_PER_BUCKET
    return 1 + max(by_count, by_size)


class RowPartitioner:
    """A buffer that divides items among buckets by a hash of their join keys."""

    def __init__(self, buckets: int) -> None:
        self._bucket_count = buckets
        self._buffered: defaultdict[int, list[Joinable]] = defaultdict(list)
        self._rows_and_objects = 0

    def add(self, item: Joinable) -> Iterable[tuple[int, list[Joinable]]]:
        """Buffers an item. If the buffer is then full, returns the result of `flush`."""
        bucket = zlib.crc32(item.key) % self._bucket_count
        self._buffered[bucket].append(item)
        self._rows_and_objects += 1 + len(getattr(item, "objects", ()))
        if self._rows_and_objects >= _MAX_BUFFERED_ROWS_AND_OBJECTS:
            return self.flush()
        return ()

    def flush(self) -> Iterable[tuple[int, list[Joinable]]]:
        """Empties the buffer, and returns pairs of a bucket's number and its buffered items."""
        buffered = self._buffered
        self._buffered = defaultdict(list)
        self._rows_and_objects = 0
        return buffered.items()


def group_by_key(bucket: Iterable[list[Joinable]]) -> Iterable[list[Joinable]]:
    """Returns the items of one bucket, regrouped into one list for each join key."""
    items_by_key = defaultdict(list)
    for items in bucket:
        for item in items:
            items_by_key[item.key].append(item)
    return items_by_key.values()
