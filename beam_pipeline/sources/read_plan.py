"""How an input is read: its tasks, and what becomes of each listed file."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, Sample, batches
from beam_pipeline.sources import inventory, listing, probe
from beam_pipeline.sources.findings import NOT_ANNOTATED, UNUSED_MASK, Diagnostics, SourceMetadata
from beam_pipeline.sources.listing import FileBatch
from beam_pipeline.sources.masks import MaskFinder
from beam_pipeline.sources.parsing.text import TextFile
from beam_pipeline.sources.roles import Roles
from beam_pipeline.sources.rows import AnnotationRow, FileEntry
from beam_pipeline.sources.sidecars import ParseFiles, Sidecars
from beam_pipeline.sources.tasks import Result, Task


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
    masks: MaskFinder | None = None
    # The row that an image gets just by being there.
    row_of_image: Callable[[str], AnnotationRow | None] | None = None
    # Whether that row is all there is to know, so that nothing needs the join.
    is_plain: bool = False
    # Where the images are expected, and which of these folders are yet to be listed.
    image_folders: list[str] = field(default_factory=list)
    to_list: list[str] = field(default_factory=list)

    def pass_over(self, path: str, cause: str) -> None:
        self.excused.add(path)
        self.diagnostics.warnings.add(f"{path} was not read: {cause}.")

    def use(self, file: TextFile) -> None:
        self.used.add(file.path)
        self.diagnostics.merge(file.notice())

    def add_sidecars(self, sidecars: Sidecars) -> None:
        self.sidecars, self.is_plain = sidecars, False
        folders = sorted({home.resolver.folder for home in sidecars.homes.values()})
        self.image_folders += folders
        self.to_list += folders


class FileSorter(NamedTuple):
    """Each file is an image, an annotation that is used, or ignored for a reason."""

    plan: ReadPlan
    roles: Roles
    options: SourceOptions

    def sort_out(self, batch: FileBatch) -> Iterator[Task | Result]:
        plan, diagnostics, to_parse, unclear = self.plan, Diagnostics(), [], []
        for file in batches.unpack(batch.files):
            kind = inventory.kind_of(file.uri)
            if file.uri in plan.used:
                continue
            if kind == inventory.IMAGE:
                yield from self._image(file, diagnostics)
            elif plan.sidecars and plan.sidecars.home_of(file.uri, kind):
                to_parse.append(file)
            elif kind in inventory.TEXT_KINDS:
                diagnostics.ignore(kind, file.uri)
            elif plan.row_of_image:
                unclear.append(file)
            else:
                # It is an image if a row says so.
                yield FileEntry(file, kind)
        for file, is_image in zip(
            unclear, storage.overlapped(probe.is_image, unclear), strict=True
        ):
            if is_image:
                yield from self._image(file, diagnostics)
            else:
                diagnostics.ignore(inventory.kind_of(file.uri), file.uri)
        if plan.sidecars and to_parse:
            yield ParseFiles(tuple(to_parse), plan.sidecars.only_for(to_parse), self.options)
        yield from [diagnostics] if diagnostics.ignored else ()

    def _image(self, file: Blob, diagnostics: Diagnostics) -> Iterator[Result]:
        plan = self.plan
        is_mask = plan.masks and plan.masks.is_mask(file.uri)
        if plan.masks and is_mask and (row := plan.masks.row_of(file)):
            yield row
            return
        row = plan.row_of_image(file.uri) if plan.row_of_image and not is_mask else None
        reason = UNUSED_MASK if is_mask else NOT_ANNOTATED
        if not plan.is_plain:
            yield FileEntry(file, reason, self.roles.place(posixpath.dirname(file.uri)).split)
            yield from [row] if row else ()
        elif row:
            known = (
                listing.image_id(file.uri[row.id_start :]),
                file.uri,
                row.split or None,
                row.labels,
            )
            yield Sample(*known, size=file.size, version=file.version, problem=row.problem)
        else:
            diagnostics.ignore(reason, file.uri)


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
