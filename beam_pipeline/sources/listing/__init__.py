"""Tasks that list the files below a folder, in parallel if the folder is in a large bucket."""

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

# Advice for an input that names its images by web addresses.
FETCH_URLS = (
    "URLs are not downloaded. img2dataset fetches them, and what it writes can be converted."
)
_FILES_PER_BATCH = 10_000
# How many names a task lists before it splits the rest among new tasks, indexed by how often the
# listing has been split before. A small input is done before any search for places to cut. Each
# further entry here needs another round of listing in the job graph.
_NAMES_BEFORE_SPLITTING = (20_000, 100_000)
# The endings of the empty objects with which some tools represent a folder in a bucket.
_FOLDER_MARKERS = ("/", "_$folder$")


def image_id(name: str) -> str:
    """Returns a file name as a valid id, with backslash escapes for bytes that are not UTF-8."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def excluded_prefix(root: str, exclude: str) -> str:
    """Returns the path of `exclude` relative to `root` with a final slash, or "" if it is outside.

    In a listing of `root`, the names of all files in `exclude` start with this prefix.
    """
    root = storage.real_path(root)
    exclude = storage.real_path(exclude)
    root_prefix = storage.join(root, "")
    if not exclude.startswith(root_prefix):
        return ""
    return exclude.removeprefix(root_prefix) + "/"


class FileBatch(NamedTuple):
    """A batch of listed files, before the read plan has decided what each file is."""

    # The table has a column for each field of `Blob`.
    files: pa.Table

    @classmethod
    def of(cls, files: list[Blob]) -> Self:
        """Returns a batch that holds these files."""
        columns = list(zip(*files, strict=True)) or [(), (), ()]
        column_types = pa.string(), pa.int64(), pa.string()
        arrays = list(map(tables.array, columns, column_types))
        return cls(pa.table(arrays, Blob._fields))

    def take(self, rows: list[int]) -> "FileBatch":
        """Returns a batch of the files at these indices."""
        return FileBatch(self.files.take(pa.array(rows, pa.int64())))

    def blobs(self) -> list[Blob]:
        """Returns the batch's files as a list."""
        columns = map(tables.values, self.files.columns)
        return list(map(Blob, *columns))


@dataclass(frozen=True)
class ListFiles(Task):
    """A task that lists the files below a folder whose names lie in a range.

    A bucket returns its pages one after another, so a long listing splits into many tasks.
    """

    root: str
    # Folders that are not input, even if they lie below the root.
    excluded: tuple[str, ...] = ()
    names: NameRange = ranges.EVERY_NAME
    # How many splits of the original listing led to this task.
    times_split: int = 0

    def run(self) -> Iterator[Any]:
        """Yields batches of files, diagnostics, and tasks for the rest of a long listing."""
        return self.emit_then_split(self.entries())

    def entries(self) -> Iterator[Entry]:
        """Returns a lazy listing of the task's range, without the excluded folders."""
        return self._without_excluded(storage.walk(self.root, *self.names))

    def _without_excluded(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        all_prefixes = (excluded_prefix(self.root, folder) for folder in self.excluded)
        prefixes = tuple(filter(None, all_prefixes))
        if not prefixes:
            return iter(entries)
        return (entry for entry in entries if not entry.name.startswith(prefixes))

    def emit_then_split(self, entries: Iterator[Entry]) -> Iterator[Any]:
        """Emits the entries up to this task's quota, then yields tasks that list the rest."""
        yield from self.emit(itertools.islice(entries, self._quota()))
        first_unlisted = next(entries, None)
        if first_unlisted:
            rest = NameRange(first_unlisted.name, self.names.end)
            for names in ranges.divide(self.root, rest):
                yield dataclasses.replace(self, names=names, times_split=self.times_split + 1)

    def _quota(self) -> int | None:
        """Returns how many names to list before splitting, or None to list them all."""
        may_split_again = self.times_split < len(_NAMES_BEFORE_SPLITTING)
        if may_split_again and storage.backend(self.root).lists_ranges:
            return _NAMES_BEFORE_SPLITTING[self.times_split]
        return None

    def emit(self, entries: Iterable[Entry]) -> Iterator[Any]:
        """Yields the entries as batches of files, and diagnostics for hidden files and markers.

        Entries in the excluded folders are dropped without being counted.
        """
        wanted = self._without_excluded(entries)
        root_prefix = storage.join(self.root, "")
        while batch := list(itertools.islice(wanted, _FILES_PER_BATCH)):
            files = []
            diagnostics = Diagnostics()
            for name, size, version in batch:
                if not name or name.endswith(_FOLDER_MARKERS):
                    diagnostics.ignore("folder marker", root_prefix + name)
                elif is_hidden(name):
                    diagnostics.ignore("hidden", root_prefix + name)
                else:
                    files.append(Blob(root_prefix + name, size, version))
            yield from self._results(files)
            if diagnostics.ignored:
                yield diagnostics

    def _results(self, files: list[Blob]) -> Iterator[Any]:
        """Yields the files as one `FileBatch`, to which a subclass may add other results."""
        yield FileBatch.of(files)


class ScanInput(ListFiles):
    """A listing that also yields an inventory of each batch, from which the layout is found."""

    def _results(self, files: list[Blob]) -> Iterator[Any]:
        """Yields the files as one `FileBatch`, and then their `Inventory`."""
        yield from super()._results(files)
        yield Inventory.of(self.root, files)


@dataclass(frozen=True)
class ListVersions(Task):
    """A task that lists sizes and versions in a folder that is not the user's input.

    Such a folder may be huge, or closed to listing. No file in it is reported as ignored. An image
    that the listing misses is looked up later, with a request of its own.
    """

    root: str
    names: NameRange
    # The listing ends after this many files.
    at_most: int

    def run(self) -> Iterator[FileEntry]:
        """Yields an entry for each file, and ends quietly if the storage reports an error."""
        entries = itertools.islice(storage.walk(self.root, *self.names), self.at_most)
        try:
            for name, size, version in entries:
                yield FileEntry(Blob(storage.join(self.root, name), size, version))
        except StorageError:
            return
