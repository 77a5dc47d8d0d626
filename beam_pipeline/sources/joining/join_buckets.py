"""Partitions rows and listed files into buckets, so that items with one join key end up together.

A bucket holds a few thousand items, which makes the shuffle cheaper than one group for each key.
Items stay packed until their key is joined, so the garbage collector never has to walk their boxes.
"""

import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import msgspec

from beam_pipeline import storage
from beam_pipeline.sources.listing.inventory import Inventories
from beam_pipeline.sources.rows import AnnotationRow, FileEntry, Joinable

_FILES_PER_BUCKET = 4000
_ANNOTATION_BYTES_PER_BUCKET = 2_000_000
_MAX_BUFFERED_ROWS_AND_OBJECTS = 100_000
# MessagePack is several times faster than pickle for named tuples. Its decoders rely on the
# annotations of their fields.
_UNPACK: dict[str, Callable[[bytes], Any]] = {
    "AnnotationRow": msgspec.msgpack.Decoder(AnnotationRow).decode,
    "FileEntry": msgspec.msgpack.Decoder(FileEntry).decode,
    "pickle": pickle.loads,
}

# Packed items, each as its join key, a key of `_UNPACK` and its bytes.
Batch: TypeAlias = list[tuple[bytes, str, bytes]]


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
        self._buffered: defaultdict[int, Batch] = defaultdict(list)
        self._rows_and_objects = 0

    def add(self, item: Joinable) -> Iterable[tuple[int, Batch]]:
        """Buffers an item. If the buffer is then full, returns the result of `flush`."""
        key = item.key
        bucket = zlib.crc32(key) % self._bucket_count
        self._buffered[bucket].append((key, *_pack(item)))
        self._rows_and_objects += 1 + len(getattr(item, "objects", ()))
        if self._rows_and_objects >= _MAX_BUFFERED_ROWS_AND_OBJECTS:
            return self.flush()
        return ()

    def flush(self) -> Iterable[tuple[int, Batch]]:
        """Empties the buffer, and returns pairs of a bucket's number and its buffered items."""
        buffered = self._buffered
        self._buffered = defaultdict(list)
        self._rows_and_objects = 0
        return buffered.items()


def _pack(item: Joinable) -> tuple[str, bytes]:
    """Returns the name of the function in `_UNPACK` that restores an item, and the item's bytes."""
    kind = type(item).__name__
    if kind in _UNPACK:
        try:
            return kind, msgspec.msgpack.encode(item)
        except (UnicodeEncodeError, OverflowError, TypeError):
            # It has a file name that is not UTF-8, an integer past 64 bits, or a type of numpy's.
            pass
    return "pickle", pickle.dumps(item)


def group_by_key(bucket: Iterable[Batch]) -> Iterator[list[Joinable]]:
    """Yields the items of one bucket, regrouped into one list for each join key."""
    packed_by_key = defaultdict(list)
    for batch in bucket:
        for key, kind, data in batch:
            packed_by_key[key].append((kind, data))
    for packed in packed_by_key.values():
        yield [_UNPACK[kind](data) for kind, data in packed]
