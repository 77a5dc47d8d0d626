"""The two steps that start reading: list the input, then find its layout from that one listing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import commits
from beam_pipeline.errors import DataError, OutputError
from beam_pipeline.sample import image_formats
from beam_pipeline.sources import listing
from beam_pipeline.sources.containers.archives import discovery
from beam_pipeline.sources.formats import detect
from beam_pipeline.sources.joining import join_buckets
from beam_pipeline.sources.layout import masks, sidecars
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import FileSorter, Sorted
from beam_pipeline.sources.listing import FileBatch, ListFiles, ScanInput, inventory, paths
from beam_pipeline.sources.listing.inventory import Inventories
from beam_pipeline.sources.scan_result import ScanNote
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.storage.mount import Mount


@dataclass(frozen=True)
class ListInput(Task):
    """The first task of every run. It leads to batches of files, and to inventories of them."""

    options: SourceOptions

    def run(self) -> Iterator[Any]:
        options, listed = self.options, list[str]()
        entry = storage.stat(options.input)
        if not entry:
            _check_output(options)
        for root in filter(None, [options.input, options.image_root, options.class_masks]):
            if any(paths.is_inside(root, each) for each in listed):
                continue
            if archive := discovery.archive_at(root, entry if root == options.input else None):
                is_a_member = inventory.kind_of(root) in inventory.TEXT_KINDS
                listed.append(archive.uri if is_a_member else root)
                yield from discovery.list_archive(archive, listed[-1], options)
            # An annotation file may lie among anything, so only what it names is listed, later.
            elif not entry or root == options.class_masks or listed[:1] == [options.input]:
                task = ScanInput(root, _excluded(root, listed, options))
                yield from discovery.list_folder(task, options)
                listed.append(root)


def _excluded(root: str, listed: list[str], options: SourceOptions) -> tuple[str, ...]:
    return *options.data_sets, *(each for each in listed if paths.is_inside(each, root))


def _check_output(options: SourceOptions) -> None:
    """Nothing in it is read. Pictures in a data set were put there after it was written."""
    output = options.output
    if listing.excluded_prefix(options.input, output) and not commits.last_number(output):
        for name in (entry.name for entry in storage.walk(output)):
            if image_formats.has_image_name(name) and not is_hidden(name):
                raise OutputError(
                    f"--output {output} lies in the input and holds images, such as {name}, which "
                    "would be left out.\nChoose a new or an empty folder."
                )


def find_layout(
    listed: Inventories, options: SourceOptions, mount: Mount
) -> Iterator[FileSorter | FileBatch | Task | ScanNote]:
    """Gives the one sorter that each batch of files goes through, and the rest of the reading."""
    probe = masks.without_class_masks(InputProbe(options, listed))
    if not (
        probe.is_file or probe.holds_anything(probe.root) or any(storage.children(probe.root, 1))
    ):
        raise DataError(f"There is nothing at {probe.root}.\nCheck the spelling of --input.")
    plan = detect.choose_plan(probe)
    for what, found in (("annotations", plan.sidecars), ("mask", plan.masks)):
        plan.metadata.readings += sidecars.readings(probe, found.mappings, what) if found else ()
    tasks, plan.tasks = plan.tasks, []
    for folder in paths.outermost(plan.to_list):
        if not probe.is_listed(folder):
            tasks.append(ListFiles(folder, _excluded(folder, probe.listed_roots, options)))
    buckets = join_buckets.count_buckets(listed, options.input, plan.expected_rows)
    yield (sorter := FileSorter(plan, probe.roles, options, buckets, mount))
    yield from (plan.metadata, plan.diagnostics, *probe.included)
    yield from (Sorted(task, sorter) for task in tasks)
