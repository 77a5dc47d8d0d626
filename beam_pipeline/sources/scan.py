"""Lists the folders of an annotated input, for the join."""

import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.sample import Blob
from beam_pipeline.sources import listing, paths
from beam_pipeline.sources.findings import Notes
from beam_pipeline.sources.ranges import NameRange
from beam_pipeline.sources.rows import FileEntry, extension
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage import Entry

_FILES_IN_A_TASK = 1000
_LARGEST_SIDECAR = 16_000_000
_NEVER_IMAGES = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".zip"}


@dataclass(frozen=True)
class Sidecars:
    """Annotation files that each belong to one image."""

    extension: str
    parse: Callable[[Blob], Iterable[Result]]


@dataclass(frozen=True)
class Scan(listing.Walk):
    config: Config
    # What a file that may be an image stands for. Without it, such files are passed over.
    describe: Callable[[Blob], Iterable[Result]] | None = None
    sidecars: Sidecars | None = None
    # Annotation files that other tasks read, and so are not ignored.
    read_elsewhere: frozenset[str] = frozenset()

    def _sort_out(self, entries: Iterable[Entry]) -> Iterator[Task | Result]:
        others = filter(None, (self.config.output, self.config.class_masks))
        excluded = tuple(filter(None, (listing.excluded_prefix(self.root, o) for o in others)))
        notes, batch = Notes(), []
        for entry in entries:
            file, kind = _file(self.root, entry), extension(entry.name)
            if entry.name.startswith(excluded) or file.uri in self.read_elsewhere:
                continue
            if reason := listing.never_an_image(entry):
                notes.ignored[reason] += 1
            elif self.sidecars and kind == self.sidecars.extension:
                batch.append(file)
                if len(batch) == _FILES_IN_A_TASK:
                    yield ParseFiles(tuple(batch), self.sidecars.parse)
                    batch = []
            elif kind in _NEVER_IMAGES or not self.describe:
                notes.ignored[kind if kind in _NEVER_IMAGES else "other"] += 1
            else:
                yield from self.describe(file)
        if self.sidecars and batch:
            yield ParseFiles(tuple(batch), self.sidecars.parse)
        yield notes


@dataclass(frozen=True)
class ParseFiles(Task):
    files: tuple[Blob, ...]
    parse: Callable[[Blob], Iterable[Result]]

    def run(self) -> Iterator[Result]:
        each = storage.overlapped if storage.is_remote(self.files[0].uri) else map
        for results in each(lambda file: list(self.parse(file)), self.files):
            yield from results


@dataclass(frozen=True)
class Glance(Task):
    """Lists a folder that is not the user's input, and that may be vast or closed to listing.

    It stops after `most` names. An image that it misses is looked up later, on its own.
    """

    root: str
    names: NameRange
    most: int

    def run(self) -> Iterator[Result]:
        try:
            for entry in itertools.islice(storage.walk(self.root, *self.names), self.most):
                file = _file(self.root, entry)
                yield FileEntry(file.uri, file)
        except StorageError:
            return


def _file(root: str, entry: Entry) -> Blob:
    return Blob(storage.join(root, entry.name), entry.size, entry.version)


def at_its_path(file: Blob) -> list[FileEntry]:
    return [FileEntry(file.uri, file, counted=True)]


def by_its_name(root: str, counted: bool, file: Blob) -> list[FileEntry]:
    """For rows that give only the names of files, which lie in several folders."""
    return [FileEntry(storage.join(root, posixpath.basename(file.uri)), file, counted=counted)]


def with_sidecars(
    config: Config,
    image_folders: list[str],
    describe: Callable[[Blob], Iterable[Result]],
    sidecar_folders: list[str],
    sidecars: Sidecars,
) -> Iterator[Scan]:
    """One scan of each folder, also where images and their annotations share it."""
    for root in paths.outermost(image_folders + sidecar_folders):
        images = any(paths.is_inside(folder, root) for folder in image_folders)
        annotations = any(paths.is_inside(folder, root) for folder in sidecar_folders)
        yield Scan(root, config, describe if images else None, sidecars if annotations else None)


def read_sidecar(file: Blob) -> bytes:
    if file.size > _LARGEST_SIDECAR:
        raise DataError(
            f"{file.uri} is over {_LARGEST_SIDECAR // 10**6} MB, too large for the annotations of "
            "one image.\nMove it out of the input."
        )
    return storage.read(file.uri, version=file.version) if file.size else b""
