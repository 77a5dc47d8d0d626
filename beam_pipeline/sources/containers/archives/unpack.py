"""Gives the members of archives the paths that they would have if they were unpacked."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset.samples import to_rows
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Sample, image_formats
from beam_pipeline.sources import listing
from beam_pipeline.sources.containers.archives import index, placing, webdataset_members
from beam_pipeline.sources.containers.archives.contents import ArchiveContents
from beam_pipeline.sources.containers.archives.index import UnpackedBatch, UnpackedFile
from beam_pipeline.sources.containers.container import Container
from beam_pipeline.sources.containers.spill_file import IMAGES_TO_PREVIEW
from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import Inventory
from beam_pipeline.sources.scan_result import LOOSE_IMAGE, REFUSED_MEMBER, Diagnostics
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage import members
from beam_pipeline.storage.base import is_hidden

MOST_NESTED = 4
_BATCH, _MOST_TASKS = 10_000, 256
_UNSAFE = "unsafe_name", "its name leads out of its archive; repack it"


class Archive(NamedTuple):
    container: Container
    # It is unpacked there, in a folder of this name if it needs one.
    parent: str
    own_folder: str = ""


@dataclass(frozen=True)
class Unpack(Task):
    archives: tuple[Archive, ...]
    # The folder whose files are input. It may lie inside the archives.
    root: str
    options: SourceOptions
    depth: int = 1
    # How many of each archive's pictures `plan` keeps.
    pictures: int = IMAGES_TO_PREVIEW

    def of(self, containers: dict[str, Container]) -> Iterator["Unpack"]:
        """Tasks for those at these paths. Many small ones share some, for larger batches."""
        by_folder, archives = defaultdict(list), []
        for path, each in containers.items():
            by_folder[posixpath.dirname(path)].append(each)
        for folder, its in by_folder.items():
            names = [posixpath.basename(each.path) for each in its]
            own = placing.own_folders(names, self.options.input_format != "folders")
            archives += list(map(Archive, its, itertools.repeat(folder), own))
        step = 1 + len(archives) // _MOST_TASKS
        for start in range(0, len(archives), step):
            pictures = -(-self.pictures // len(archives))
            yield replace(self, archives=tuple(archives[start : start + step]), pictures=pictures)

    def run(self) -> Iterator[Any]:
        diagnostics, others = Diagnostics(), list[Any]()
        files = (f for each in self.archives for f in self._files(each, diagnostics, others))
        yield from emit(files, self.root)
        yield from (*others, diagnostics)

    def _files(
        self, archive: Archive, diagnostics: Diagnostics, others: list[Any]
    ) -> Iterator[UnpackedFile]:
        """`others` gets the tasks for nested archives, and samples that are rejected by name."""
        path, folder = archive.container.path, archive.parent
        if self.depth > MOST_NESTED:
            raise DataError(
                f"{path} is nested over {MOST_NESTED} deep.\nUnpack the outer archives."
            )
        contents = ArchiveContents(archive.container, self.options, self.pictures)
        if contents.encoding and not self.options.encoding:
            diagnostics.merge(text.notice(contents.encoding, path))
        if placing.is_needed(archive.own_folder, contents.tops):
            folder = storage.join(folder, archive.own_folder)
        may_replace = index.STOP_NAME in self.options.accept
        is_outer, nested, unsafe = contents.file_counts.are_in_containers, dict[str, Blob](), set()
        files = self._to_read(contents, path, folder, diagnostics)
        for number, (name, size, version) in enumerate(files):
            uri, is_image = f"{folder}/{name}", image_formats.has_image_name(name)
            is_input, climbs = paths.is_inside(uri, self.root), "/../" in f"/{name}/"
            if climbs and is_image:
                unsafe.add(name)
            elif (is_hidden(name) and not climbs) or (is_image and is_outer):
                if is_input:
                    diagnostics.ignore("hidden" if is_hidden(name) else LOOSE_IMAGE, uri)
            elif not is_image and (climbs or members.is_refused(version)):
                diagnostics.ignore(REFUSED_MEMBER, uri)
            elif is_outer and placing.has_archive_name(name):
                if uri in nested:
                    raise DataError(f"{path} has several members called {name}.\nRepack it.")
                nested[uri] = Blob(f"{path}/{name}", size, version)
            elif is_input or not is_image:
                yield UnpackedFile(uri, size, version, path, number, is_input, may_replace)
        if unsafe:
            others.append(to_rows([_unsafe(path, name, self.root) for name in sorted(unsafe)]))
        # Each gets its share of what the whole may expand to.
        share = archive.container.allowance / max(1, contents.expanded)
        inner = {
            u: Container.of(f)._replace(allowance=int(share * f.size)) for u, f in nested.items()
        }
        others += replace(self, depth=self.depth + 1).of(inner)

    def _to_read(
        self, contents: ArchiveContents, path: str, folder: str, diagnostics: Diagnostics
    ) -> Iterator[Blob]:
        """Returns the archive's files. Of a WebDataset, only the fields that are read are left."""
        fields = None
        if contents.is_tar:
            first = itertools.islice(contents.files(), webdataset_members.MEMBERS_TO_LOOK_AT)
            names = (file.uri for file in first if not is_hidden(file.uri))
            fields = webdataset_members.find_fields(path, names, self.options)
        if fields and fields.unread_images:
            diagnostics.warnings.add(
                f"A sample has one image, so members that end in {', '.join(fields.unread_images)} "
                "were not read. --image_column chooses the image, and --class_masks reads masks."
            )
        for file in contents.files():
            name = fields.path_for(file.uri) if fields else file.uri
            if name == file.uri:
                yield file
            elif name:
                yield file._replace(uri=name)
            elif paths.is_inside(f"{folder}/{file.uri}", self.root):
                diagnostics.ignore(webdataset_members.OTHER_FIELD, f"{folder}/{file.uri}")


def _unsafe(archive: str, name: str, root: str) -> Sample:
    uri = f"{archive}/{name}"
    return Sample(listing.image_id(uri[paths.id_start(uri, root) :]), uri, problem=_UNSAFE)


def emit(files: Iterable[UnpackedFile], root: str) -> Iterator[UnpackedBatch | Inventory]:
    remaining = iter(files)
    while batch := list(itertools.islice(remaining, _BATCH)):
        yield UnpackedBatch(batch)
        yield Inventory.of(root, [Blob(*file[:3]) for file in batch if file.is_input])
