"""Lists the files below a folder."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.errors import StorageError
from beam_pipeline.sample import Blob
from beam_pipeline.sources import ranges
from beam_pipeline.sources.findings import Diagnostics
from beam_pipeline.sources.ranges import NameRange
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage.base import Entry, is_hidden

_BATCH = 1000
# How many names a task lists before it deals the rest out, by how often that was done before.
# Small inputs pay nothing for the search for cuts. Each further entry needs a round of reading.
_NAMES_BEFORE_SPLITTING = (20_000, 100_000)


def image_id(name: str) -> str:
    """A file name need not be UTF-8, but an id must be."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def excluded_prefix(root: str, exclude: str) -> str:
    """How the names of the excluded folder's files start, or "" if it is not below the root."""
    root, exclude = storage.real_path(root), storage.real_path(exclude)
    inside = storage.join(root, "")
    return exclude.removeprefix(inside) + "/" if exclude.startswith(inside) else ""


@dataclass(frozen=True)
class ListFiles(Task):
    """A bucket lists serially, so a long listing goes on as many tasks, each with its range."""

    root: str
    # Says what some files are, and counts those that it ignores.
    sort_out: Callable[[list[Blob], Diagnostics], Iterable[Task | Result]]
    # Folders that are not input, even if they lie below the root.
    excluded: tuple[str | None, ...] = ()
    names: NameRange = ranges.EVERY_NAME
    times_split: int = 0
    # For a folder that is not the user's input, and may be vast or closed to listing: stop after
    # this many names, and count nothing. An image that is missed is looked up later, on its own.
    at_most: int | None = None

    def run(self) -> Iterator[Task | Result]:
        entries, diagnostics = storage.walk(self.root, *self.names), Diagnostics()
        share = itertools.islice(entries, self.at_most or self._quota())
        try:
            while batch := list(itertools.islice(share, _BATCH)):
                yield from self.sort_out(list(self._files(batch, diagnostics)), diagnostics)
        except StorageError:
            if not self.at_most:
                raise
        if self.at_most:
            return
        yield diagnostics
        if following := next(entries, None):
            for names in ranges.divide(self.root, NameRange(following.name, self.names.end)):
                yield dataclasses.replace(self, names=names, times_split=self.times_split + 1)

    def _quota(self) -> int | None:
        quotas = _NAMES_BEFORE_SPLITTING[self.times_split :]
        return quotas[0] if quotas and storage.backend(self.root).lists_ranges else None

    def _files(self, entries: list[Entry], diagnostics: Diagnostics) -> Iterator[Blob]:
        prefixes = (excluded_prefix(self.root, folder) for folder in self.excluded if folder)
        excluded, inside = tuple(filter(None, prefixes)), storage.join(self.root, "")
        for name, size, version in entries:
            if name.startswith(excluded):
                continue
            if not name or name.endswith(("/", "_$folder$")):
                diagnostics.ignored["folder marker"] += 1
            elif is_hidden(name) and not self.at_most:
                diagnostics.ignored["hidden"] += 1
            else:
                yield Blob(inside + name, size, version)
