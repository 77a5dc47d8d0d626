"""Lists the files below a folder."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.errors import StorageError
from beam_pipeline.sample import Blob, tables
from beam_pipeline.sources.listing import ranges
from beam_pipeline.sources.listing.inventory import Inventory
from beam_pipeline.sources.listing.ranges import NameRange
from beam_pipeline.sources.rows import FileEntry
from beam_pipeline.sources.scan_result import Diagnostics
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage.base import Entry, is_hidden

FETCH_URLS = (
    "URLs are not downloaded. img2dataset fetches them, and what it writes can be converted."
)
_BATCH = 10_000
# How many names a task lists before it deals the rest out, by how often that was done before.
# Small inputs pay nothing for the search for cuts. Each further entry needs a round of listing.
_NAMES_BEFORE_SPLITTING = (20_000, 100_000)


def image_id(name: str) -> str:
    """A file name need not be UTF-8, but an id must be."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def excluded_prefix(root: str, exclude: str) -> str:
    """How the names of the excluded folder's files start, or "" if it is not below the root."""
    root, exclude = storage.real_path(root), storage.real_path(exclude)
    inside = storage.join(root, "")
    return exclude.removeprefix(inside) + "/" if exclude.startswith(inside) else ""


class FileBatch(NamedTuple):
    """Listed files, which wait for the plan that says what they are."""

    # It has a column for each field of `Blob`.
    files: pa.Table

    @classmethod
    def of(cls, files: list[Blob]) -> Self:
        columns = list(zip(*files, strict=True)) or [(), (), ()]
        kinds = pa.string(), pa.int64(), pa.string()
        return cls(pa.table(list(map(tables.array, columns, kinds)), Blob._fields))

    def take(self, rows: list[int]) -> "FileBatch":
        return FileBatch(self.files.take(pa.array(rows, pa.int64())))

    def blobs(self) -> list[Blob]:
        return list(map(Blob, *map(tables.values, self.files.columns)))


@dataclass(frozen=True)
class ListFiles(Task):
    """A bucket lists serially, so a long listing goes on as many tasks, each with its range."""

    root: str
    # Folders that are not input, even if they lie below the root.
    excluded: tuple[str, ...] = ()
    names: NameRange = ranges.EVERY_NAME
    times_split: int = 0

    def run(self) -> Iterator[Any]:
        return self.go_through(self.entries())

    def entries(self) -> Iterator[Entry]:
        return self._wanted(storage.walk(self.root, *self.names))

    def _wanted(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        prefixes = (excluded_prefix(self.root, folder) for folder in self.excluded)
        excluded = tuple(filter(None, prefixes))
        return (
            (e for e in entries if not e.name.startswith(excluded)) if excluded else iter(entries)
        )

    def go_through(self, entries: Iterator[Entry]) -> Iterator[Any]:
        yield from self.emit(itertools.islice(entries, self._quota()))
        if following := next(entries, None):
            for names in ranges.divide(self.root, NameRange(following.name, self.names.end)):
                yield dataclasses.replace(self, names=names, times_split=self.times_split + 1)

    def _quota(self) -> int | None:
        quotas = _NAMES_BEFORE_SPLITTING[self.times_split :]
        return quotas[0] if quotas and storage.backend(self.root).lists_ranges else None

    def emit(self, entries: Iterable[Entry]) -> Iterator[Any]:
        wanted, inside = self._wanted(entries), storage.join(self.root, "")
        while batch := list(itertools.islice(wanted, _BATCH)):
            files, diagnostics = [], Diagnostics()
            for name, size, version in batch:
                if not name or name.endswith(("/", "_$folder$")):
                    diagnostics.ignore("folder marker", inside + name)
                elif is_hidden(name):
                    diagnostics.ignore("hidden", inside + name)
                else:
                    files.append(Blob(inside + name, size, version))
            yield from self._results(files)
            yield from [diagnostics] if diagnostics.ignored else ()

    def _results(self, files: list[Blob]) -> Iterator[Any]:
        yield FileBatch.of(files)


class ScanInput(ListFiles):
    """The listing that the layout is found from."""

    def _results(self, files: list[Blob]) -> Iterator[Any]:
        yield from super()._results(files)
        yield Inventory.of(self.root, files)


@dataclass(frozen=True)
class ListVersions(Task):
    """For a folder that is not the user's input, and may be vast or closed to listing.

    It counts nothing. An image that it misses is looked up later, on its own.
    """

    root: str
    names: NameRange
    at_most: int

    def run(self) -> Iterator[FileEntry]:
        entries = itertools.islice(storage.walk(self.root, *self.names), self.at_most)
        try:
            for name, size, version in entries:
                yield FileEntry(Blob(storage.join(self.root, name), size, version))
        except StorageError:
            return
