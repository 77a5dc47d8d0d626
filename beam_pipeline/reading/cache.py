"""Keeps what was read from a bucket on the local disk, up to a size."""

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
_PAGE, _SUFFIX, _CHECKSUM_BYTES = 2**20, ".shardwright-page", 8
_LOCKS = 256


class PageCache:
    """When it is full, pages of other data sets go, and then nothing more is kept.

    Every epoch reads every page, so dropping one of ours for another would only lose both.
    """

    def __init__(self, folder: str, most_bytes: int, sets: Sequence[StoredSet]) -> None:
        self._folder, self._room = folder, most_bytes
        ours = {_shard_name(each, number) for each in sets for number in range(len(each.shards))}
        pages = [entry for entry in storage.children(folder).files if entry.name.endswith(_SUFFIX)]
        self._room -= sum(page.size for page in pages)
        pages.sort(key=lambda page: page.name.partition("-")[0] not in ours)
        self._lock, self._page_locks = threading.Lock(), [threading.Lock() for _ in range(_LOCKS)]
        self._others = [page for page in pages if page.name.partition("-")[0] not in ours]
        while self._room < 0:  # The limit was lowered.
            storage.delete(storage.join(folder, (page := pages.pop()).name))
            self._room, self._others = self._room + page.size, self._others[:-1]

    def read(self, stored: StoredSet, wanted: ByteRange) -> bytes:
        if not storage.is_remote(stored.folder):
            return stored.read(wanted)
        pieces = []
        for start in range(wanted.start - wanted.start % _PAGE, wanted.end, _PAGE):
            page = wanted._replace(
                start=start, end=min(start + _PAGE, stored.shards[wanted.shard].record_bytes)
            )
            part = wanted._replace(start=max(start, wanted.start), end=min(page.end, wanted.end))
            path = storage.join(
                self._folder, f"{_shard_name(stored, page.shard)}-{start // _PAGE}{_SUFFIX}"
            )
            with self._page_locks[hash(path) % _LOCKS]:
                data = _kept(path) or self._fetch(stored, page, path)
            pieces.append(
                data[part.start - start : part.end - start] if data else stored.read(part)
            )
        return b"".join(pieces)

    def _fetch(self, stored: StoredSet, page: ByteRange, path: str) -> bytes | None:
        """None if there is no room for it."""
        size = page.end - page.start + _CHECKSUM_BYTES
        with self._lock:
            while self._room < size and self._others:
                storage.delete(storage.join(self._folder, (other := self._others.pop()).name))
                self._room += other.size
            if self._room < size:
                return None
            self._room -= size
        data = stored.read(page)
        try:
            with storage.writer(path, replace=True, durable=False) as file:
                file.write(data + Crc32c(data).hex().encode())
        except StorageError as error:
            with self._lock:
                self._room, self._others = 0, []
            _log.warning("Nothing more is cached. %s", error.message.partition("\n")[0])
        return data


def _shard_name(stored: StoredSet, number: int) -> str:
    shard = stored.shards[number]
    # Pages that were kept before shards were checked have other names, and so are not used.
    return hashing.digest("checked", stored.path(shard), stored.versions[number], shard.crc32c)


def _kept(path: str) -> bytes | None:
    with contextlib.suppress(NotFoundError):
        content = storage.read(path)
        data = content[:-_CHECKSUM_BYTES]
        if content[-_CHECKSUM_BYTES:] == Crc32c(data).hex().encode():
            return data
    return None
