"""Makes the members of archives look like ordinary files while an input's layout is being read.

An index maps each member's path to its size and version. It is partitioned by a hash of the path
into *buckets*, which are unrelated to cloud buckets. Each bucket is stored as one work file.
"""

import contextvars
import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

import zstandard

from beam_pipeline import storage
from beam_pipeline.storage import members
from beam_pipeline.storage.base import Entry
from beam_pipeline.storage.members import Locator, MemberReader

_Item = TypeVar("_Item")
_ZSTD_LEVEL = 1


def bucket_of(path: str, buckets: int) -> int:
    """Returns the number of the index bucket for a path, out of `buckets` in all.

    Files that differ only in their extensions get the same bucket.
    """
    folder, _, name = path.rpartition("/")
    stem = name.partition(".")[0]
    return zlib.crc32(f"{folder}/{stem}".encode(errors="surrogatepass")) % buckets


def write_index(folder: str, files: dict[str, tuple[int, str]]) -> str:
    """Writes one bucket's index as a work file in `folder`, and returns that file's name.

    `files` maps each path to its size and its version.
    """
    data = zstandard.compress(json.dumps(files).encode(), _ZSTD_LEVEL)
    name = f"index-{hashlib.sha256(data).hexdigest()[:32]}"
    with storage.writer(storage.join(folder, name), replace=True, durable=False) as file:
        file.write(data)
    return name


@functools.lru_cache(maxsize=8)
def _read_index(path: str) -> dict[str, Any]:
    return json.loads(zstandard.decompress(storage.backend(path).read(path)))


@dataclass(frozen=True)
class Mount:
    """An overlay that answers `stat`, `read` and `open` for the members in an index.

    Any other path is passed on to its real backend.
    """

    # The folder that holds the work files.
    folder: str
    buckets: int = 1
    # The name of the index file for each bucket number that has one.
    indexes: dict[int, str] = field(default_factory=dict)

    def serving(self, make: Callable[[], Iterable[_Item]]) -> Iterator[_Item]:
        """Yields the items of `make()`, with this mount active while each item is produced.

        The code that consumes the items does not see the mount.
        """
        context = contextvars.copy_context()
        context.run(storage.MOUNTED.set, self if self.indexes else None)
        items = context.run(lambda: iter(make()))
        exhausted = object()
        while True:
            item = context.run(next, items, exhausted)
            if item is exhausted:
                return
            yield item  # type: ignore[misc]

    def files(self) -> Iterator[Entry]:
        """Yields every file in the index, named by its whole path."""
        for index_name in self.indexes.values():
            for path, (size, version) in _read_index(storage.join(self.folder, index_name)).items():
                yield Entry(path, size, version)

    def stat(self, path: str) -> Entry | None:
        """Returns a path's entry from the index, or else from its backend."""
        return self._indexed_entry(path) or storage.backend(path).stat(path)

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
        """Returns the bytes of a member or an ordinary file, from `start` up to `end`."""
        if members.is_member(version) and not start and end is None:
            # The version says where the member lies, so the index is not needed.
            return MemberReader(self.folder).read(path, Locator.of(path, 0, version))
        if not self._indexed_entry(path):
            return storage.backend(path).read(path, start, end, version)
        with self.open(path) as stream:
            stream.seek(start)
            return stream.read(-1 if end is None else end - start)

    def open(self, path: str) -> IO[bytes]:
        """Opens a seekable stream of a member or an ordinary file."""
        entry = self._indexed_entry(path)
        # The index also holds the ordinary files that lie next to the archives.
        if entry and members.is_member(entry.version):
            locator = Locator.of(path, entry.size, entry.version)
            return MemberReader(self.folder).open(path, locator)
        return storage.backend(path).open(path)

    def _indexed_entry(self, path: str) -> Entry | None:
        """Returns the entry that the mount's index has for a path, or None if it has none."""
        index_name = self.indexes.get(bucket_of(path, self.buckets))
        if not index_name:
            return None
        size_and_version = _read_index(storage.join(self.folder, index_name)).get(path)
        if not size_and_version:
            return None
        return Entry(path.rpartition("/")[2], *size_and_version)
