"""Gives the members of archives the paths that they would have if they were unpacked."""

import itertools
import math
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
_FILES_PER_BATCH = 10_000
_MOST_TASKS = 256
# The reject reason and the detail for an image with `..` in its path.
_UNSAFE = "unsafe_name", "its name leads out of its archive; repack it"


class Archive(NamedTuple):
    """An archive, and the folder that its members appear in."""

    container: Container
    # The members appear in `parent/subfolder`, or directly in `parent` if they need no subfolder.
    parent: str
    subfolder: str = ""


@dataclass(frozen=True)
class Unpack(Task):
    """A task that lists the members of some archives, under the paths that they would unpack to."""

    archives: tuple[Archive, ...]
    # The folder whose files are input. It may lie inside the archives.
    root: str
    options: SourceOptions
    # This is 1 for archives that lie in a folder, 2 for archives inside those, and so on.
    depth: int = 1
    # How many of each archive's images `plan` keeps.
    preview_images: int = IMAGES_TO_PREVIEW

    def tasks_for(self, containers: dict[str, Container]) -> Iterator["Unpack"]:
        """Yields copies of this task that together unpack these archives, given by their paths.

        If there are many archives, several share a task, so that the batches of files are larger.
        """
        by_folder = defaultdict(list)
        for path, container in containers.items():
            by_folder[posixpath.dirname(path)].append(container)
        may_be_parts = self.options.input_format != "folders"
        archives = []
        for folder, siblings in by_folder.items():
            names = [posixpath.basename(container.path) for container in siblings]
            subfolders = placing.folder_names(names, may_be_parts)
            for container, subfolder in zip(siblings, subfolders, strict=True):
                archives.append(Archive(container, folder, subfolder))
        per_task = 1 + len(archives) // _MOST_TASKS
        for start in range(0, len(archives), per_task):
            yield replace(
                self,
                archives=tuple(archives[start : start + per_task]),
                preview_images=math.ceil(self.preview_images / len(archives)),
            )

    def run(self) -> Iterator[Any]:
        """Yields batches of members, tasks for nested archives, rejected rows and diagnostics."""
        diagnostics = Diagnostics()
        other_outputs: list[Any] = []
        files = itertools.chain.from_iterable(
            self._files(archive, diagnostics, other_outputs) for archive in self.archives
        )
        yield from emit_batches(files, self.root)
        yield from other_outputs
        yield diagnostics

    def _files(
        self, archive: Archive, diagnostics: Diagnostics, other_outputs: list[Any]
    ) -> Iterator[UnpackedFile]:
        """Yields the usable members of one archive.

        Tasks for nested archives, and rows for images with unsafe names, go to `other_outputs`.
        """
        path = archive.container.path
        if self.depth > MOST_NESTED:
            raise DataError(
                f"{path} is nested over {MOST_NESTED} deep.\nUnpack the outer archives."
            )
        contents = ArchiveContents(archive.container, self.options, self.preview_images)
        if contents.encoding and not self.options.encoding:
            diagnostics.merge(text.notice(contents.encoding, path))
        folder = archive.parent
        if placing.needs_folder(archive.subfolder, contents.top_names):
            folder = storage.join(folder, archive.subfolder)

        may_replace = index.STOP_NAME in self.options.accept
        holds_archives = contents.file_counts.are_in_containers
        nested: dict[str, Blob] = {}
        unsafe_names = set()
        files = self._files_to_read(contents, path, folder, diagnostics)
        for number, (name, size, version) in enumerate(files):
            uri = f"{folder}/{name}"
            is_image = image_formats.has_image_name(name)
            is_input = paths.is_inside(uri, self.root)
            leads_out = "/../" in f"/{name}/"
            if leads_out and is_image:
                unsafe_names.add(name)
            elif is_hidden(name) and not leads_out:
                if is_input:
                    diagnostics.ignore("hidden", uri)
            elif is_image and holds_archives:
                if is_input:
                    diagnostics.ignore(LOOSE_IMAGE, uri)
            elif not is_image and (leads_out or members.is_refused(version)):
                diagnostics.ignore(REFUSED_MEMBER, uri)
            elif holds_archives and placing.has_archive_name(name):
                if uri in nested:
                    raise DataError(f"{path} has several members called {name}.\nRepack it.")
                nested[uri] = Blob(f"{path}/{name}", size, version)
            elif is_input or not is_image:
                yield UnpackedFile(uri, size, version, path, number, is_input, may_replace)

        if unsafe_names:
            rejected = [_unsafe_sample(path, name, self.root) for name in sorted(unsafe_names)]
            other_outputs.append(to_rows(rejected))
        # Each nested archive gets its share of what the outer archive may expand to.
        allowance_per_byte = archive.container.allowance / max(1, contents.expanded_bytes)
        other_outputs += self._nested_tasks(nested, allowance_per_byte)

    def _nested_tasks(
        self, files: dict[str, Blob], allowance_per_byte: float
    ) -> Iterator["Unpack"]:
        containers = {}
        for uri, file in files.items():
            allowance = int(allowance_per_byte * file.size)
            containers[uri] = Container.from_file(file)._replace(allowance=allowance)
        return replace(self, depth=self.depth + 1).tasks_for(containers)

    def _files_to_read(
        self, contents: ArchiveContents, path: str, folder: str, diagnostics: Diagnostics
    ) -> Iterator[Blob]:
        """Yields the archive's files. For a WebDataset, it drops and renames members by field."""
        fields = None
        files = contents.files()
        if contents.is_tar and not self.options.reader:
            start = itertools.islice(contents.files(), webdataset_members.MEMBERS_TO_LOOK_AT)
            first = [file for file in start if not is_hidden(file.uri)]
            extensions = webdataset_members.find_image_endings(first, self._head_of)
            if extensions:
                rename = webdataset_members.with_image_extension
                first = [rename(file, extensions) for file in first]
                files = (rename(file, extensions) for file in files)
            names = [file.uri for file in first]
            fields = webdataset_members.find_fields(path, names, self.options)
        if fields and fields.unread_images:
            diagnostics.warnings.add(
                f"A sample has one image, so members that end in {', '.join(fields.unread_images)} "
                "were not read. --image_column chooses the image, and --class_masks reads masks."
            )
        for file in files:
            name = fields.path_for(file.uri) if fields else file.uri
            if name == file.uri:
                yield file
            elif name:
                yield file._replace(uri=name)
            elif paths.is_inside(f"{folder}/{file.uri}", self.root):
                diagnostics.ignore(webdataset_members.OTHER_FIELD, f"{folder}/{file.uri}")

    def _head_of(self, file: Blob) -> bytes:
        """Returns the first bytes of a tar's member, or none if it may not be read."""
        if members.is_refused(file.version) or not file.size:
            return b""
        locator = members.Locator.of(file.uri, file.size, file.version)
        head = locator.part(0, min(file.size, image_formats.HEAD_BYTES))
        return members.MemberReader(self.options.unpacked).read(file.uri, head)


def _unsafe_sample(archive: str, name: str, root: str) -> Sample:
    uri = f"{archive}/{name}"
    return Sample(listing.image_id(uri[paths.id_start(uri, root) :]), uri, problem=_UNSAFE)


def emit_batches(files: Iterable[UnpackedFile], root: str) -> Iterator[UnpackedBatch | Inventory]:
    """Yields the files in batches, each followed by an inventory of those that are input."""
    remaining = iter(files)
    while batch := list(itertools.islice(remaining, _FILES_PER_BATCH)):
        yield UnpackedBatch(batch)
        inputs = [Blob(file.uri, file.size, file.version) for file in batch if file.is_input]
        yield Inventory.of(root, inputs)
