"""Lists the images below a folder, and counts everything else."""

import abc
import dataclasses
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.sample import Sample, image_formats
from beam_pipeline.sources import ranges
from beam_pipeline.sources.findings import Notes
from beam_pipeline.sources.ranges import NameRange
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage import Entry

_SYSTEM_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_BATCH = 1000
# How many names a task lists before it deals the rest out, by how often that was done before.
# Small inputs pay nothing for the search for cuts. Each further entry needs a round of reading.
_NAMES_BEFORE_SPLITTING = (20_000, 100_000)
# Others are counted together, so that the kinds stay few.
_NAMED_KINDS = set(
    ".txt .md .csv .tsv .json .jsonl .xml .yaml .yml .zip .tar .gz .tgz .7z .rar .pdf .svg .mp4 "  # noqa: SIM905
    ".mov .dcm .npy .parquet .tfrecord .tfrec .jxl .psd".split()
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name or not _SYSTEM_NAMES.isdisjoint(name.split("/"))


def image_id(name: str) -> str:
    """A file name need not be UTF-8, but an id must be."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


@dataclass(frozen=True)
class Walk(Task):
    """A bucket lists serially, so a long listing goes on as many tasks, each with its range."""

    root: str
    _: dataclasses.KW_ONLY
    names: NameRange = ranges.EVERY_NAME
    times_split: int = 0

    def run(self) -> Iterator[Task | Result]:
        entries = storage.walk(self.root, *self.names)
        yield from self._sort_out(itertools.islice(entries, self._quota()))
        if following := next(entries, None):
            for names in ranges.divide(self.root, NameRange(following.name, self.names.end)):
                yield dataclasses.replace(self, names=names, times_split=self.times_split + 1)

    def _quota(self) -> int | None:
        # A disk cannot start a listing in the middle.
        if storage.is_remote(self.root) and self.times_split < len(_NAMES_BEFORE_SPLITTING):
            return _NAMES_BEFORE_SPLITTING[self.times_split]
        return None

    @abc.abstractmethod
    def _sort_out(self, listing: Iterable[Entry]) -> Iterator[Task | Result]: ...


@dataclass(frozen=True)
class ListImages(Walk):
    # A folder that is not input, even if it lies below the root.
    exclude: str
    make_sample: Callable[[Entry], Sample]

    def _sort_out(self, listing: Iterable[Entry]) -> Iterator[Sample | Notes]:
        notes, entries = Notes(), iter(listing)
        excluded = excluded_prefix(self.root, self.exclude)
        while batch := list(itertools.islice(entries, _BATCH)):
            unclear = []
            for entry in batch:
                if excluded and entry.name.startswith(excluded):
                    continue
                if kind := never_an_image(entry):
                    notes.ignored[kind] += 1
                elif image_formats.has_image_name(entry.name):
                    yield self.make_sample(entry)
                else:
                    unclear.append(entry)
            for entry, found in zip(unclear, storage.overlapped(self._sniff, unclear), strict=True):
                if found:
                    yield self.make_sample(entry)
                else:
                    extension = posixpath.splitext(entry.name)[1].lower()
                    notes.ignored[extension if extension in _NAMED_KINDS else "other"] += 1
        yield notes

    def _sniff(self, entry: Entry) -> str | None:
        if not entry.size:
            return None
        path = storage.join(self.root, entry.name)
        return image_formats.format_of(
            storage.read(path, 0, min(entry.size, image_formats.HEAD_BYTES))
        )


def excluded_prefix(root: str, exclude: str) -> str:
    """How the names of the excluded folder's files start, or "" if it is not below the root."""
    if not storage.is_remote(root) and not storage.is_remote(exclude):
        root, exclude = posixpath.realpath(root), posixpath.realpath(exclude)
    inside = storage.join(root, "")
    return exclude.removeprefix(inside) + "/" if exclude.startswith(inside) else ""


def never_an_image(entry: Entry) -> str | None:
    """The kind to count it as, if its name alone rules it out."""
    if not entry.name or entry.name.endswith(("/", "_$folder$")):
        return "folder marker"
    return "hidden" if is_hidden(entry.name) else None
