"""Holds the plan for reading an input, and applies that plan to each listed file."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.sample import Blob, image_formats, tables
from beam_pipeline.sources import listing
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import probe
from beam_pipeline.sources.layout.masks import MaskFinder
from beam_pipeline.sources.layout.roles import Roles
from beam_pipeline.sources.layout.sidecars import ParseFiles, Sidecars
from beam_pipeline.sources.listing import FileBatch, inventory
from beam_pipeline.sources.rows import AnnotationRow, FileEntry
from beam_pipeline.sources.scan_result import (
    NOT_ANNOTATED,
    OUTSIDE_PATTERN,
    UNUSED_MASK,
    Diagnostics,
    SourceMetadata,
)
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage.mount import Mount

_FILES_PER_TASK = 1000


@dataclass
class ReadPlan:
    """What a format has decided about an input: the tasks to run, and how to treat each file."""

    tasks: list[Task] = field(default_factory=list)
    metadata: SourceMetadata = field(default_factory=SourceMetadata)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    # Files that the tasks read, or that were read to make the plan.
    used: set[str] = field(default_factory=set)
    # Files that are skipped on purpose, and so need no warning about being unread.
    excused: set[str] = field(default_factory=set)
    sidecars: Sidecars | None = None
    # Whether an image that is written without its sidecar lacks what the user asked for.
    needs_sidecars: bool = False
    # Whether the user asked for every listed image, and not for those that one file names.
    wants_all_images: bool = False
    masks: MaskFinder | None = None
    # Returns the row that an image gets from its path alone. The row's `uri` is filled in later.
    row_of_image: Callable[[str], AnnotationRow | None] | None = None
    # Whether that row is enough for an image to be written, as it is in plain folders.
    takes_all: bool = False
    # Returns whether --path_pattern leaves out an image, whatever annotates it.
    excludes: Callable[[str], bool] | None = None
    # Whether that row is all there is to know, so that nothing needs the join.
    is_plain: bool = False
    # Where the images are expected, and which of these folders are yet to be listed.
    image_folders: list[str] = field(default_factory=list)
    to_list: list[str] = field(default_factory=list)
    # For an input of records, this takes each batch of listed files in place of the rules above.
    read_records: Callable[[list[Blob]], Iterator[Task | Result]] | None = None
    # About how many records such an input has.
    expected_rows: int = 0
    # Whether the input is records or a data set, whose images are not files.
    is_container: bool = False

    def skip_file(self, path: str, cause: str) -> None:
        """Records that a file is skipped on purpose, and adds a warning with the cause."""
        self.excused.add(path)
        self.diagnostics.warnings.add(f"{path} was not read: {cause}.")

    def use(self, file: TextFile) -> None:
        """Records that a file was read, together with any notice about its encoding."""
        self.used.add(file.path)
        self.diagnostics.merge(file.notice())

    def add_sidecars(self, sidecars: Sidecars) -> None:
        """Makes the plan parse these sidecars, and list the folders of their images."""
        self.sidecars = sidecars
        self.is_plain = False
        self.needs_sidecars = True
        folders = sorted({mapping.resolver.folder for mapping in sidecars.mappings.values()})
        self.image_folders += folders
        self.to_list += folders


class FileSorter(NamedTuple):
    """A plan's way of sorting listed files into images, sidecars and ignored files."""

    plan: ReadPlan
    roles: Roles
    options: SourceOptions
    join_buckets: int
    mount: Mount

    def sort_out(self, batch: FileBatch) -> Iterator[Task | Result]:
        """Yields rows for a batch's images, tasks for its sidecars, and counts of ignored files.

        Files that the plan has already used are skipped.
        """
        plan = self.plan
        if plan.read_records:
            unused = [file for file in batch.blobs() if file.uri not in plan.used]
            yield from plan.read_records(unused)
            return

        uris = tables.values(batch.files["uri"])
        image_indexes = []
        other_indexes = []
        for index, uri in enumerate(uris):
            if uri in plan.used:
                continue
            if image_formats.has_image_name(uri):
                image_indexes.append(index)
            else:
                other_indexes.append(index)

        diagnostics = Diagnostics()
        sidecar_files = []
        # Only their first bytes can tell whether these files are images.
        unclear = {}
        for index, file in zip(other_indexes, batch.take(other_indexes).blobs(), strict=True):
            kind = inventory.kind_of(file.uri)
            if plan.sidecars and plan.sidecars.mapping_of(file.uri, kind):
                sidecar_files.append(file)
            elif kind in inventory.TEXT_KINDS:
                diagnostics.ignore(kind, file.uri)
            elif plan.row_of_image:
                unclear[index] = file
            else:
                # The join takes the file for an image if an annotation row names it.
                yield FileEntry(file, kind)
        verdicts = storage.parallel_map(probe.is_image, unclear.values())
        for index, is_image in zip(unclear, verdicts, strict=True):
            if is_image:
                image_indexes.append(index)
            else:
                diagnostics.ignore(inventory.kind_of(uris[index]), uris[index])

        images = batch.take(image_indexes)
        if plan.is_plain:
            yield from self._manifest_rows(images, diagnostics)
        else:
            yield from self._items_to_join(images)
        yield from self._parse_tasks(sidecar_files)
        if diagnostics.ignored:
            yield diagnostics

    def _parse_tasks(self, sidecar_files: list[Blob]) -> Iterator[ParseFiles]:
        for start in range(0, len(sidecar_files), _FILES_PER_TASK):
            assert self.plan.sidecars
            files = sidecar_files[start : start + _FILES_PER_TASK]
            yield ParseFiles(tuple(files), self.plan.sidecars.only_for(files), self.options)

    def _items_to_join(self, images: FileBatch) -> Iterator[Result]:
        """Yields an entry for each image, and any row that the image or mask gets from its path."""
        plan = self.plan
        for file in images.blobs():
            is_mask = plan.masks and plan.masks.is_mask(file.uri)
            if plan.masks and is_mask:
                row = plan.masks.row_of(file)
                if row:
                    yield row
                    continue
            if plan.excludes and not is_mask and plan.excludes(file.uri):
                yield FileEntry(file, ignore_reason=OUTSIDE_PATTERN)
                continue
            split = self.roles.parse_path(posixpath.dirname(file.uri)).split
            yield FileEntry(
                file,
                ignore_reason=UNUSED_MASK if is_mask else NOT_ANNOTATED,
                split=split,
                is_wanted=plan.wants_all_images and not is_mask,
                needs_sidecar=plan.needs_sidecars,
                may_lack_mask=bool(plan.masks and plan.masks.excuses(file.uri)),
            )
            if plan.row_of_image and not is_mask:
                row = plan.row_of_image(file.uri)
                if row:
                    yield row._replace(uri=file.uri)

    def _manifest_rows(self, images: FileBatch, diagnostics: Diagnostics) -> Iterator[pa.Table]:
        """Yields a table of manifest rows for images that need no join, unless all are ignored."""
        masks = self.plan.masks
        row_of_image = self.plan.row_of_image
        assert row_of_image
        kept = []
        ids = []
        rows = []
        for index, uri in enumerate(tables.values(images.files["uri"])):
            if masks and masks.is_mask(uri):
                diagnostics.ignore(UNUSED_MASK, uri)
                continue
            row = row_of_image(uri)
            if not row:
                diagnostics.ignore(OUTSIDE_PATTERN if self.plan.excludes else NOT_ANNOTATED, uri)
                continue
            kept.append(index)
            ids.append(listing.image_id(uri[row.id_start :]))
            rows.append(row)
        if not kept:
            return
        files = images.take(kept).files
        columns = {
            "id": ids,
            "source": files["uri"],
            "source_bytes": files["size"],
            "source_version": files["version"],
            "split": [row.split or None for row in rows],
            "labels": [row.labels for row in rows],
            "reason": [row.problem[0] if row.problem else None for row in rows],
            "detail": [row.problem[1] if row.problem else None for row in rows],
        }
        # A link that leads nowhere is listed without a version.
        is_dangling = tables.is_in(files["version"], [""])
        table = manifest.new_rows(len(kept), columns)
        yield tables.set_where(table, is_dangling, source_version=None, source_bytes=None)


@dataclass(frozen=True)
class SortListedFiles(Task):
    """A wrapper that passes the files that a task lists through a `FileSorter`."""

    task: Task
    sorter: FileSorter

    def run(self) -> Iterator[Task | Result]:
        """Yields the task's results, with each batch of files replaced by what the sorter yields.

        Each further task is wrapped in a `SortListedFiles` too.
        """
        for item in self.task.run():
            if isinstance(item, FileBatch):
                yield from self.sorter.sort_out(item)
            elif isinstance(item, Task):
                yield SortListedFiles(item, self.sorter)
            else:
                yield item
