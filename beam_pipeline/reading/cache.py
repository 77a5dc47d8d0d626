"""Keeps what was read from a bucket on the local disk, up to a size limit."""

import contextlib
import logging
import threading
from collections.abc import Sequence

from beam_pipeline import storage
from beam_pipeline.errors import NotFoundError, StorageError
from beam_pipeline.reading.stored import ByteRange, StoredSet
from beam_pipeline.sample import hashing
from beam_pipeline.storage.crc import Crc32c

_log = logging.getLogger(__name__)
_PAGE_BYTES = 2**20
_SUFFIX = ".shardwright-page"
# A page file ends in the CRC-32C of its data, in hexadecimal.
_CHECKSUM_BYTES = 8
# Each page uses one of this many locks, so that two threads never download the same page.
_LOCK_COUNT = 256


class PageCache:
    """A local folder that holds pages of remote shards, with one file for each page.

    A full cache deletes the pages of other data sets, and then stores nothing more. Every epoch
    reads every page, so replacing one page of the same data set by another would only lose both.
    """

    def __init__(self, folder: str, most_bytes: int, sets: Sequence[StoredSet]) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._page_locks = [threading.Lock() for _ in range(_LOCK_COUNT)]
        shard_names: set[str] = set()
        for stored in sets:
            shard_names.update(_shard_name(stored, index) for index in range(len(stored.shards)))
        pages = [entry for entry in storage.children(folder).files if entry.name.endswith(_SUFFIX)]
        self._free_bytes = most_bytes - sum(page.size for page in pages)

        needed_pages = []
        # The pages of other data sets, which may be deleted to make room.
        self._other_pages = []
        for page in pages:
            if page.name.partition("-")[0] in shard_names:
                needed_pages.append(page)
            else:
                self._other_pages.append(page)
        # The folder is over the limit if an earlier run had a higher one.
        while self._free_bytes < 0:
            page = (self._other_pages or needed_pages).pop()
            storage.delete(storage.join(folder, page.name))
            self._free_bytes += page.size

    def read(self, stored: StoredSet, wanted: ByteRange) -> bytes:
        """Returns a byte range of a data set, and caches the pages that it touches if they fit.

        A data set on the local disk is read directly.
        """
        if not storage.is_remote(stored.folder):
            return stored.read(wanted)
        pieces = []
        first_page_start = wanted.start - wanted.start % _PAGE_BYTES
        for page_start in range(first_page_start, wanted.end, _PAGE_BYTES):
            page_end = min(page_start + _PAGE_BYTES, stored.shards[wanted.shard].record_bytes)
            page = wanted._replace(start=page_start, end=page_end)
            part = wanted._replace(
                start=max(page_start, wanted.start), end=min(page_end, wanted.end)
            )
            name = f"{_shard_name(stored, page.shard)}-{page_start // _PAGE_BYTES}{_SUFFIX}"
            path = storage.join(self._folder, name)
            with self._page_locks[hash(path) % _LOCK_COUNT]:
                data = _read_page_file(path) or self._download(stored, page, path)
            if data:
                pieces.append(data[part.start - page_start : part.end - page_start])
            else:
                pieces.append(stored.read(part))
        return b"".join(pieces)

    def _download(self, stored: StoredSet, page: ByteRange, path: str) -> bytes | None:
        """Downloads, stores and returns a page, or returns None if the cache has no room for it."""
        size = page.end - page.start + _CHECKSUM_BYTES
        with self._lock:
            while self._free_bytes < size and self._other_pages:
                other = self._other_pages.pop()
                storage.delete(storage.join(self._folder, other.name))
                self._free_bytes += other.size
            if self._free_bytes < size:
                return None
            self._free_bytes -= size
        data = stored.read(page)
        try:
            with storage.writer(path, replace=True, durable=False) as file:
                file.write(data + Crc32c(data).hex().encode())
        except StorageError as error:
            with self._lock:
                self._free_bytes = 0
                self._other_pages = []
            _log.warning("Nothing more is cached. %s", error.message.partition("\n")[0])
        return data


def _shard_name(stored: StoredSet, index: int) -> str:
    """Returns the digest that begins the file name of each page of this version of a shard."""
    shard = stored.shards[index]
    # "checked" keeps out the pages of releases that cached a shard without checking it.
    return hashing.digest("checked", stored.path(shard), stored.versions[index], shard.crc32c)


def _read_page_file(path: str) -> bytes | None:
    """Returns a cached page's data, or None if its file is missing or damaged."""
    with contextlib.suppress(NotFoundError):
        content = storage.read(path)
        data = content[:-_CHECKSUM_BYTES]
        if content[-_CHECKSUM_BYTES:] == Crc32c(data).hex().encode():
            return data
    return None
