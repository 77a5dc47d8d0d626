"""How an input is read: its tasks, and what becomes of each listed file."""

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
    UNUSED_MASK,
    Diagnostics,
    SourceMetadata,
)
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage.mount import Mount

_FILES_PER_TASK = 1000


@dataclass
class ReadPlan:
    """A format's part in reading an input."""

    tasks: list[Task] = field(default_factory=list)
    metadata: SourceMetadata = field(default_factory=SourceMetadata)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    # Files that the tasks read, or that were read to make the plan.
    used: set[str] = field(default_factory=set)
    # Files that were passed over on purpose, and so draw no warning.
    excused: set[str] = field(default_factory=set)
    sidecars: Sidecars | None = None
    # Whether an image that is written without its sidecar lacks what the user asked for.
    needs_sidecars: bool = False
    # Whether the user asked for every listed image, and not for those that one file names.
    wants_all_images: bool = False
    masks: MaskFinder | None = None
    # The row that an image gets just by being there. Its `uri` is filled in later.
    row_of_image: Callable[[str], AnnotationRow | None] | None = None
    # Whether that row is all there is to know, so that nothing needs the join.
    is_plain: bool = False
    # Where the images are expected, and which of these folders are yet to be listed.
    image_folders: list[str] = field(default_factory=list)
    to_list: list[str] = field(default_factory=list)
    # For an input of records, all that becomes of its files; and about how many records it has.
    read_records: Callable[[list[Blob]], Iterator[Task | Result]] | None = None
    expected_rows: int = 0

    def pass_over(self, path: str, cause: str) -> None:
        self.excused.add(path)
        self.diagnostics.warnings.add(f"{path} was not read: {cause}.")

    def use(self, file: TextFile) -> None:
        self.used.add(file.path)
        self.diagnostics.merge(file.notice())

    def add_sidecars(self, sidecars: Sidecars) -> None:
        self.sidecars, self.is_plain = sidecars, False
        self.needs_sidecars = True
        folders = sorted({mapping.resolver.folder for mapping in sidecars.mappings.values()})
        self.image_folders += folders
        self.to_list += folders


class FileSorter(NamedTuple):
    """Each file is an image, an annotation that is used, or ignored for a reason."""

    plan: ReadPlan
    roles: Roles
    options: SourceOptions
    join_buckets: int
    mount: Mount

    def sort_out(self, batch: FileBatch) -> Iterator[Task | Result]:
        plan, diagnostics, uris = self.plan, Diagnostics(), tables.values(batch.files["uri"])
        if plan.read_records:
            yield from plan.read_records([f for f in batch.blobs() if f.uri not in plan.used])
            return
        images, others = list[int](), list[int]()
        for row, uri in enumerate(uris):
            if uri not in plan.used:
                (images if image_formats.has_image_name(uri) else others).append(row)
        to_parse, unclear = [], {}
        for row, file in zip(others, batch.take(others).blobs(), strict=True):
            kind = inventory.kind_of(file.uri)
            if plan.sidecars and plan.sidecars.mapping_of(file.uri, kind):
                to_parse.append(file)
            elif kind in inventory.TEXT_KINDS:
                diagnostics.ignore(kind, file.uri)
            elif plan.row_of_image:
                unclear[row] = file
            else:
                # It is an image if a row says so.
                yield FileEntry(file, kind)
        answers = storage.parallel_map(probe.is_image, unclear.values())
        for row, is_image in zip(unclear, answers, strict=True):
            if is_image:
                images.append(row)
            else:
                diagnostics.ignore(inventory.kind_of(uris[row]), uris[row])
        found = batch.take(images)
        yield from self._rows(found, diagnostics) if plan.is_plain else self._to_join(found)
        for start in range(0, len(to_parse), _FILES_PER_TASK):
            assert plan.sidecars
            files = to_parse[start : start + _FILES_PER_TASK]
            yield ParseFiles(tuple(files), plan.sidecars.only_for(files), self.options)
        yield from [diagnostics] if diagnostics.ignored else ()

    def _to_join(self, images: FileBatch) -> Iterator[Result]:
        plan = self.plan
        for file in images.blobs():
            is_mask = plan.masks and plan.masks.is_mask(file.uri)
            if plan.masks and is_mask and (row := plan.masks.row_of(file)):
                yield row
                continue
            split = self.roles.place(posixpath.dirname(file.uri)).split
            yield FileEntry(
                file,
                if_unnamed=UNUSED_MASK if is_mask else NOT_ANNOTATED,
                split=split,
                is_wanted=plan.wants_all_images and not is_mask,
                needs_sidecar=plan.needs_sidecars,
            )
            if plan.row_of_image and not is_mask and (row := plan.row_of_image(file.uri)):
                yield row._replace(uri=file.uri)

    def _rows(self, images: FileBatch, diagnostics: Diagnostics) -> Iterator[pa.Table]:
        masks, row_of_image = self.plan.masks, self.plan.row_of_image
        assert row_of_image
        kept, ids, rows = [], [], []
        for place, uri in enumerate(tables.values(images.files["uri"])):
            if masks and masks.is_mask(uri):
                diagnostics.ignore(UNUSED_MASK, uri)
            elif row := row_of_image(uri):
                kept.append(place)
                ids.append(listing.image_id(uri[row.id_start :]))
                rows.append(row)
            else:
                diagnostics.ignore(NOT_ANNOTATED, uri)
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
            "reason": [row.problem and row.problem[0] for row in rows],
            "detail": [row.problem and row.problem[1] for row in rows],
        }
        # A link that leads nowhere is listed without a version.
        is_dangling = tables.is_in(files["version"], [""])
        made = manifest.new_rows(len(kept), columns)
        yield tables.set_where(made, is_dangling, source_version=None, source_bytes=None)


@dataclass(frozen=True)
class Sorted(Task):
    """A task whose listings are sorted out as they come."""

    task: Task
    sorter: FileSorter

    def run(self) -> Iterator[Task | Result]:
        for item in self.task.run():
            if isinstance(item, FileBatch):
                yield from self.sorter.sort_out(item)
            else:
                yield Sorted(item, self.sorter) if isinstance(item, Task) else item
