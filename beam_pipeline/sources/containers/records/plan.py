"""Decides which files of an input of records are read, and by which keys."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from beam_pipeline import storage
from beam_pipeline.sample import Blob
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.sources.containers import configurations, split_files
from beam_pipeline.sources.containers.records import completeness, files, side_files
from beam_pipeline.sources.containers.records.files import (
    FileStart,
    ImageKeys,
    NoImageColumnError,
    ReadRecords,
)
from beam_pipeline.sources.containers.records.naming import (
    Naming,
    find_configuration,
    has_records_name,
    wanted_part,
)
from beam_pipeline.sources.containers.spill_file import IMAGES_TO_PREVIEW
from beam_pipeline.sources.containers.split_files import SplitFileCheck
from beam_pipeline.sources.layout.columns.first_rows import FirstRows
from beam_pipeline.sources.layout.columns.reader import RowReader
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.listing.inventory import FileCounts, FileGroup
from beam_pipeline.sources.scan_result import LOOSE_IMAGE, Diagnostics
from beam_pipeline.sources.tasks import Result, Task

# An image size in a folder's name, as in Kaggle's `tfrecords-jpeg-224x224`.
_SIZE = re.compile(r"(?<!\d)(\d{2,5})x(\d{2,5})(?!\d)")
# Files of these kinds may hold records.
_RECORD_KINDS = (inventory.OTHER, ".tfrec", ".tfrecord", ".parquet", ".gz")
# The reason for which the same records at another image size are ignored.
_OTHER_SIZE = "records of another size"
_FILES_TO_TRY = 4
_MOST_KEYS_SHOWN = 20

# By the folder and the kind of each group of files: a task to copy for each of its files, or the
# reason for which its files are ignored.
_Templates = dict[tuple[str, str], ReadRecords | str]


@dataclass(frozen=True)
class _Sorter:
    """A function that gives each listed file a task like its group's template, or ignores it."""

    templates: _Templates
    naming: Naming
    # The splits that the files are named for.
    named_splits: set[str | None]
    # Those of them that --splits divides.
    divided_splits: set[str | None]
    split_check: SplitFileCheck | None

    def __call__(self, listed: list[Blob]) -> Iterator[Task | Result]:
        diagnostics = Diagnostics()
        for file in listed:
            kind = inventory.kind_of(file.uri)
            template = self._template(posixpath.dirname(file.uri), kind) or kind
            is_named_as_records = kind in _RECORD_KINDS and has_records_name(file.uri)
            if is_named_as_records and not self.naming.is_wanted(file.uri):
                diagnostics.ignore(configurations.OTHER_CONFIGURATION, file.uri)
            elif isinstance(template, str):
                reason = LOOSE_IMAGE if template == inventory.IMAGE else template
                diagnostics.ignore(reason, file.uri)
            elif not file.size:
                diagnostics.ignore("empty file of records", file.uri)
            elif is_named_as_records or _holds_records(file, template):
                yield self._task(template, file)
            else:
                diagnostics.ignore(kind, file.uri)
        yield diagnostics

    def _template(self, folder: str, kind: str) -> ReadRecords | str | None:
        """Returns the template of a folder, or of the nearest folder above that has one.

        In a vast tree, the inventory has only the upper folders.
        """
        template = self.templates.get((folder, kind))
        parent = posixpath.dirname(folder)
        if template or parent == folder:
            return template
        return self._template(parent, kind)

    def _task(self, template: ReadRecords, file: Blob) -> ReadRecords:
        """Returns the task for a file, and stops if the file is named for an unknown split."""
        split_file = self.naming.split_file(file.uri)
        check = self.split_check
        if check and not template.has_split_key and check.is_doubtful(split_file):
            raise split_files.unknown_split(split_file)
        split = split_file.split
        return replace(
            template,
            file=file,
            name=self.naming.roles.relative(file.uri),
            split=None if split in self.divided_splits else split,
            # A preview takes its images from one file of each group.
            preview_images=template.preview_images if file.uri == template.file.uri else 0,
            named_split=split,
            has_other_splits=bool(self.named_splits - {None, split}),
        )


def _holds_records(file: Blob, template: ReadRecords) -> bool:
    _, format_name = files.prepare_for_reading(file, template.options)
    return format_name is not None


def plan(probe: InputProbe) -> ReadPlan | None:
    """Returns the plan for an input whose images lie in records, and None for any other input.

    It reads the first records of one file in each folder. It stops if their meaning is in doubt,
    or if the files are not one whole data set.
    """
    groups = _possible_record_groups(probe)
    if not groups:
        completeness.check_loose_images_are_meant(probe)
        return None
    naming = Naming(probe.roles, find_configuration(probe, groups))
    wanted_parts = (wanted_part(group, naming) for group in groups)
    groups = [part for part in wanted_parts if part]

    read_plan = ReadPlan()
    templates, errors = _find_templates(probe, groups, naming, read_plan)
    record_groups = [
        group for group in groups if isinstance(templates[group.folder, group.kind], ReadRecords)
    ]
    if not record_groups:
        # Beside annotation files, a file of records without images may be a stray.
        if errors and not any(probe.files(".csv", ".tsv", ".jsonl", ".xml", ".yaml")):
            raise errors[0]
        return None

    sorter = _make_sorter(probe, record_groups, templates, naming)
    if probe.is_file:
        read_plan.tasks += [item for item in sorter(groups[0].files) if isinstance(item, Task)]
    else:
        _check_completeness(probe, record_groups, sorter.named_splits, read_plan)
    if naming.configuration:
        card = storage.join(naming.configuration.folder, configurations.CARD)
        read_plan.metadata.readings.append(
            f"{probe.roles.relative(card)}: the configuration {naming.configuration.name}"
        )
    read_plan.read_records = sorter
    return read_plan


def _possible_record_groups(probe: InputProbe) -> list[FileGroup]:
    """Returns the groups of files that may hold records, or none if the images are loose files."""
    if probe.is_file:
        path = probe.options.input
        kind = inventory.kind_of(path)
        entry = storage.stat(path) if kind in _RECORD_KINDS else None
        if not entry:
            return []
        file = Blob(path, entry.size, entry.version)
        return [FileGroup(folder=probe.root, kind=kind, count=1, files=[file])]
    groups = [
        group
        for group in probe.groups
        if group.kind in _RECORD_KINDS and paths.is_inside(group.folder, probe.root)
    ]
    counts = FileCounts(probe.image_count, _known_bytes(probe.images), _known_bytes(groups))
    return groups if counts.are_in_containers else []


def _known_bytes(groups: list[FileGroup]) -> int:
    return sum(file.size for group in groups for file in group.files)


def _find_templates(
    probe: InputProbe, groups: list[FileGroup], naming: Naming, read_plan: ReadPlan
) -> tuple[_Templates, list[NoImageColumnError]]:
    """Returns the template of each group, and the errors of groups whose records have no images."""
    other_sizes = _folders_of_other_sizes(probe, groups)
    templates: _Templates = {}
    errors = []
    for group in groups:
        key = (group.folder, group.kind)
        if group.folder in other_sizes:
            templates[key] = _OTHER_SIZE
            continue
        try:
            templates[key] = _make_template(probe, group, naming, read_plan) or group.kind
        except NoImageColumnError as error:
            templates[key] = group.kind
            errors.append(error)
    return templates, errors


def _folders_of_other_sizes(probe: InputProbe, groups: list[FileGroup]) -> set[str]:
    """Returns the folders to skip, where several have names that differ only in an image size.

    The one that is read has the smallest size that needs no enlarging, or else the largest size.
    """
    variants: defaultdict[str, dict[tuple[int, int], str]] = defaultdict(dict)
    for folder in {group.folder for group in groups}:
        name = probe.roles.relative(folder)
        match = _SIZE.search(name)
        if match:
            size = (int(match[1]), int(match[2]))
            variants[_SIZE.sub("", name)][size] = folder

    wanted_sizes = probe.options.images.image_size

    def is_large_enough(size: tuple[int, int]) -> bool:
        if not wanted_sizes:
            return False
        return all(size[0] >= width and size[1] >= height for width, height in wanted_sizes)

    skipped = set()
    for folder_by_size in variants.values():
        large_enough = list(filter(is_large_enough, folder_by_size))
        chosen = min(large_enough) if large_enough else max(folder_by_size)
        skipped |= {folder for size, folder in folder_by_size.items() if size != chosen}
    return skipped


def _first_file_of_records(probe: InputProbe, group: FileGroup) -> tuple[Blob, FileStart] | None:
    """Tries a group's likeliest files, and returns the first that has records, with its start."""

    def rank(file: Blob) -> tuple[bool, bool, int, str]:
        return not has_records_name(file.uri), "test" in file.uri, -file.size, file.uri

    for file in sorted(group.files, key=rank)[:_FILES_TO_TRY]:
        if not file.size:
            continue
        start = files.read_start(file, probe.options)
        if not start and has_records_name(file.uri):
            raise files.no_records(file.uri)
        if start and start.rows:
            return file, start
    return None


def _make_template(
    probe: InputProbe, group: FileGroup, naming: Naming, read_plan: ReadPlan
) -> ReadRecords | None:
    """Learns from one of a group's files how to read them all, or returns None without records.

    The plan gets the warnings, a line that explains the keys, and the expected number of rows.
    """
    options = probe.options
    first_file = _first_file_of_records(probe, group)
    if not first_file:
        return None
    file, start = first_file
    from_side_files = side_files.declared_beside(probe, group.folder, read_plan)
    declared = files.with_outline(from_side_files, start.outline)
    image_keys = files.choose_image_keys(file.uri, start.rows, declared, options)
    first_rows = FirstRows(file.uri, [row.values for row in start.rows], options)
    learned = first_rows.learn(declared, image_keys.image)
    reader = RowReader(first_rows.names, learned, options, image_keys.image)

    # A test split's labels are often withheld, so it need not have the columns that flags name.
    if not options.is_merged and (probe.is_file or naming.split_file(file.uri).split != TEST):
        first_rows.check_flags()
    first_rows.check_meanings(reader)
    read_plan.diagnostics.warnings.update(first_rows.check_nothing_is_lost(reader, learned))

    _describe_keys(probe.roles.relative(file.uri), reader, image_keys, probe, read_plan)
    read_plan.metadata.input_formats.add(start.format_name)
    read_plan.expected_rows += _estimate_rows(file, start) * group.count
    # The template leaves out this file's schema, because each file adds its own when it is read.
    shared = replace(
        learned, classes=from_side_files.classes, image_columns=from_side_files.image_columns
    )
    return ReadRecords(
        file=file,
        name="",
        split=None,
        declared=shared,
        options=options,
        image_keys=image_keys,
        preview_images=IMAGES_TO_PREVIEW,
        has_split_key=reader.split in first_rows.names,
    )


def _estimate_rows(file: Blob, start: FileStart) -> int:
    if start.outline.rows:
        return start.outline.rows
    sample_bytes = sum(len(row.data) for row in start.rows)
    return file.size * len(start.rows) // (1 + sample_bytes)


def _describe_keys(
    name: str, reader: RowReader, image_keys: ImageKeys, probe: InputProbe, read_plan: ReadPlan
) -> None:
    """Adds a line to the plan that says which keys are read, and warnings about unread keys."""
    keys_by_role: dict[str, Sequence[str | None]] = {
        "image": [image_keys.image],
        "id": [reader.id],
        "labels": reader.labels,
        "boxes": reader.objects.box[:1],
        "split": [reader.split],
        "captions": reader.captions,
    }
    phrases = []
    for role, keys in keys_by_role.items():
        if any(keys):
            phrases.append(f"{role} in {', '.join(map(str, keys))}")
    read_plan.metadata.readings.append(f"{name}: {', '.join(phrases)}")

    warnings = read_plan.diagnostics.warnings
    if reader.unknown:
        warnings.add(
            f"{name} has no key that is known to hold annotations, and these were not read: "
            f"{', '.join(reader.unknown[:_MOST_KEYS_SHOWN])}. Name them with --label_column, "
            "--caption_column, --box_columns or --keep_columns."
        )
    mask = image_keys.mask
    if mask and not mask.startswith("image/") and "masks" not in probe.options.include:
        warnings.add(f"{name} has masks in {mask}, which were not read. Add masks to --include.")


def _make_sorter(
    probe: InputProbe, groups: list[FileGroup], templates: _Templates, naming: Naming
) -> _Sorter:
    """Returns the function that turns listed files of records into tasks that read them.

    The groups' example files show which splits are named, and which of them --splits divides.
    """
    options = probe.options
    sample = []
    for group in groups:
        sample += [naming.split_file(file.uri) for file in _files_of_records(group, templates)]
    named_splits = {file.split for file in sample}
    if probe.is_file and options.splits:
        divided_splits = named_splits
    else:
        divided_splits = probe.splits_to_divide(named_splits)
    split_check = None
    if split_files.STOP_NAME not in options.accept:
        split_check = SplitFileCheck(sample)
    return _Sorter(
        templates=templates,
        naming=naming,
        named_splits=named_splits,
        divided_splits=divided_splits,
        split_check=split_check,
    )


def _files_of_records(group: FileGroup, templates: _Templates) -> list[Blob]:
    """Returns a group's known files without strays, such as a LICENSE, if the names tell."""
    template = templates[group.folder, group.kind]
    assert isinstance(template, ReadRecords)
    if not has_records_name(template.file.uri):
        return group.files
    return [file for file in group.files if has_records_name(file.uri)]


def _check_completeness(
    probe: InputProbe, groups: list[FileGroup], named_splits: set[str | None], read_plan: ReadPlan
) -> None:
    """Stops at several TFDS versions or at missing shards, and warns of absent TFDS splits."""
    accepted = probe.options.accept
    if configurations.STOP_NAME not in accepted:
        completeness.check_one_tfds_version(probe, groups)
    if "missing_shards" not in accepted:
        completeness.check_no_shard_is_missing(groups)
    for group in groups:
        warnings = side_files.absent_split_warnings(probe, group.folder, named_splits)
        read_plan.diagnostics.warnings.update(warnings)
