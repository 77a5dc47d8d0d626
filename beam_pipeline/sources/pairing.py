"""What the listed files of an annotated input bring to the join."""

import posixpath
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources import paths
from beam_pipeline.sources.findings import Diagnostics
from beam_pipeline.sources.listing import ListFiles
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.rows import AnnotationRow, FileEntry, extension
from beam_pipeline.sources.tasks import ReadPlan, Result, Task

_LARGEST_SIDECAR = 16_000_000
_NEVER_IMAGES = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".zip"}


@dataclass(frozen=True)
class Sidecars:
    """Annotation files that each belong to one image."""

    extension: str
    parse: Callable[[Blob], Iterable[Result]]


@dataclass(frozen=True)
class Pairing:
    # What a file that may be an image stands for. Without it, such files are passed over.
    describe: Callable[[Blob], Iterable[Result]] | None = None
    sidecars: Sidecars | None = None
    # Annotation files that other tasks read, and so are not ignored.
    read_elsewhere: Container[str] = ()

    def listing(self, root: str, options: SourceOptions) -> ListFiles:
        return ListFiles(root, self.sort_out, (options.output, options.class_masks))

    def sort_out(self, files: list[Blob], diagnostics: Diagnostics) -> Iterator[Task | Result]:
        to_parse = []
        for file in (file for file in files if file.uri not in self.read_elsewhere):
            kind = extension(file.uri)
            if self.sidecars and kind == self.sidecars.extension:
                to_parse.append(file)
            elif kind in _NEVER_IMAGES or not self.describe:
                diagnostics.ignored[kind if kind in _NEVER_IMAGES else "other"] += 1
            else:
                yield from self.describe(file)
        if self.sidecars and to_parse:
            yield ParseFiles(tuple(to_parse), self.sidecars.parse)


@dataclass(frozen=True)
class ParseFiles(Task):
    files: tuple[Blob, ...]
    parse: Callable[[Blob], Iterable[Result]]

    def run(self) -> Iterator[Result]:
        each = storage.overlapped if storage.is_remote(self.files[0].uri) else map
        for results in each(lambda file: list(self.parse(file)), self.files):
            yield from results


def at_its_path(file: Blob) -> list[FileEntry]:
    return [FileEntry(file.uri, file, counted=True)]


def versions_only(files: list[Blob], _: Diagnostics) -> list[FileEntry]:
    return [FileEntry(file.uri, file) for file in files]


def by_its_name(root: str, counted: bool, file: Blob) -> list[FileEntry]:
    """For rows that give only the names of files, which lie in several folders."""
    return [FileEntry(storage.join(root, posixpath.basename(file.uri)), file, counted=counted)]


def with_sidecars(
    options: SourceOptions,
    image_folders: list[str],
    describe: Callable[[Blob], Iterable[Result]],
    sidecar_folders: list[str],
    sidecars: Sidecars,
) -> Iterator[ListFiles]:
    """One listing of each folder, also where images and their annotations share it."""
    for root in paths.outermost(image_folders + sidecar_folders):
        images = any(paths.is_inside(folder, root) for folder in image_folders)
        annotations = any(paths.is_inside(folder, root) for folder in sidecar_folders)
        pairing = Pairing(describe if images else None, sidecars if annotations else None)
        yield pairing.listing(root, options)


def read_sidecar(file: Blob) -> bytes:
    if file.size > _LARGEST_SIDECAR:
        raise DataError(
            f"{file.uri} is over {_LARGEST_SIDECAR // 10**6} MB, too large for the annotations of "
            "one image.\nMove it out of the input."
        )
    return storage.read(file.uri, version=file.version) if file.size else b""


@dataclass(frozen=True)
class _Beside:
    root: str
    parse: Callable[[Blob], Iterable[Result]]

    def annotations(self, file: Blob) -> Iterator[Result]:
        for item in self.parse(file):
            if isinstance(item, AnnotationRow):
                item = item._replace(id_start=paths.id_start(item.uri, self.root))
            yield item

    def image(self, file: Blob) -> Iterator[Result]:
        yield from at_its_path(file)
        if image_formats.has_image_name(file.uri):
            yield AnnotationRow(file.uri, id_start=paths.id_start(file.uri, self.root))


def plan_beside_images(
    probe: InputProbe, kind: str, parse: Callable[[Blob], Iterable[Result]], keeps_all: bool = False
) -> ReadPlan:
    """For a file beside each image. With `keeps_all`, an image that has none is written too."""
    beside = _Beside(probe.root, parse)
    pairing = Pairing(
        beside.image if keeps_all else at_its_path, Sidecars(kind, beside.annotations)
    )
    return ReadPlan([pairing.listing(probe.root, probe.options)], image_folders=[probe.root])
