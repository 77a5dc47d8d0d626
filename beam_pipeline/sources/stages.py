"""The two steps that start reading: list the input, then find its layout from that one listing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import commits
from beam_pipeline.errors import DataError, OutputError
from beam_pipeline.sample import image_formats
from beam_pipeline.sources import listing, questions, user_reader
from beam_pipeline.sources.containers import data_set
from beam_pipeline.sources.containers.archives import discovery
from beam_pipeline.sources.formats import extracted
from beam_pipeline.sources.joining import join_buckets
from beam_pipeline.sources.layout import sidecars
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import FileSorter, SortListedFiles
from beam_pipeline.sources.listing import FileBatch, ListFiles, ScanInput, inventory, paths
from beam_pipeline.sources.listing.inventory import Inventories
from beam_pipeline.sources.scan_result import ScanNote
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.storage.mount import Mount


@dataclass(frozen=True)
class ListInput(Task):
    """The first task of every run, which lists --input, --image_root and --class_masks."""

    options: SourceOptions

    def run(self) -> Iterator[Any]:
        """Yields batches of files, inventories of those files, and tasks that list the rest.

        Raises OutputError if --output lies in the input folder and would hide images there.
        """
        options = self.options
        input_file = storage.stat(options.input)
        if not input_file:
            _check_output_hides_no_images(options)

        listed_roots: list[str] = []
        for root in filter(None, [options.input, options.image_root, options.class_masks]):
            if any(paths.is_inside(root, listed) for listed in listed_roots):
                continue
            archive = discovery.archive_at(root, input_file if root == options.input else None)
            if archive:
                # An annotation file in an archive may name any other member, so all are listed.
                is_annotation_file = inventory.kind_of(root) in inventory.TEXT_KINDS
                archive_root = archive.uri if is_annotation_file else root
                listed_roots.append(archive_root)
                yield from discovery.list_archive(archive, archive_root, options)
                continue
            # An annotation file may lie among any number of unrelated files. If such a file is the
            # input, only the folders that it names are listed, and that happens later.
            is_input_listed = listed_roots[:1] == [options.input]
            if not input_file or root == options.class_masks or is_input_listed:
                task = ScanInput(root, _folders_to_skip(root, listed_roots, options))
                yield from discovery.list_folder(task, options)
                listed_roots.append(root)


def _folders_to_skip(root: str, listed_roots: list[str], options: SourceOptions) -> tuple[str, ...]:
    """Returns the run's own data sets, and the folders in `root` that are already listed."""
    already_listed = [listed for listed in listed_roots if paths.is_inside(listed, root)]
    return *options.data_sets, *already_listed


def _check_output_hides_no_images(options: SourceOptions) -> None:
    """Raises OutputError if --output lies in the input and holds images, which would not be read.

    A finished data set passes, because any images in it were put there after it was written.
    """
    output = options.output
    if not listing.excluded_prefix(options.input, output) or commits.last_number(output):
        return
    for entry in storage.walk(output):
        if image_formats.has_image_name(entry.name) and not is_hidden(entry.name):
            raise OutputError(
                f"--output {output} lies in the input and holds images, such as {entry.name}, "
                "which would be left out.\nChoose a new or an empty folder."
            )


def find_layout(
    listed: Inventories, options: SourceOptions, mount: Mount
) -> Iterator[FileSorter | FileBatch | Task | ScanNote]:
    """Decides how to read the input, from the inventories of its listing.

    Yields the one `FileSorter` that every batch of listed files must go through. Then yields the
    metadata and diagnostics so far, any files that had to be listed on the way, and the tasks that
    read the rest. Raises DataError if the input is empty or missing.
    """
    probe = InputProbe(options, listed)
    exists = (
        probe.is_file or probe.holds_anything(probe.root) or any(storage.children(probe.root, 1))
    )
    if not exists:
        raise DataError(
            f"There is nothing at {probe.root}: it is missing, or an empty folder.\n"
            "Check the spelling of --input."
        )

    data_set.check_where_applies(probe)
    side_files = None if options.reader else extracted.find(probe)
    if side_files:
        probe = side_files.hidden_from(probe)
    plan = user_reader.plan(probe, mount) if options.reader else questions.plan_or_ask(probe)
    if side_files:
        side_files.add_to(plan, options)
    plan.metadata.divides_training = bool(probe.divided_splits)
    if plan.sidecars:
        plan.metadata.readings += sidecars.readings(probe, plan.sidecars.mappings, "annotations")
    if plan.masks:
        plan.metadata.readings += sidecars.readings(probe, plan.masks.mappings, "mask")

    # The plan travels with the sorter to every worker, and does not need its tasks there.
    tasks = plan.tasks
    plan.tasks = []
    for folder in paths.outermost(plan.to_list):
        if not probe.is_listed(folder):
            tasks.append(ListFiles(folder, _folders_to_skip(folder, probe.listed_roots, options)))

    buckets = join_buckets.count_buckets(listed, options.input, plan.expected_rows)
    sorter = FileSorter(plan, probe.roles, options, buckets, mount)
    yield sorter
    yield from (plan.metadata, plan.diagnostics, *probe.included)
    for task in tasks:
        yield SortListedFiles(task, sorter)
