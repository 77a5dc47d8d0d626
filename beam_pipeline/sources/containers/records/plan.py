"""How an input of records is read: which of its files, and by which keys."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from beam_pipeline import storage
from beam_pipeline.sample import Blob
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.sources.containers import configurations, split_files
from beam_pipeline.sources.containers.container import Container
from beam_pipeline.sources.containers.records import completeness, files, side_files
from beam_pipeline.sources.containers.records.files import NoImageColumnError, ReadRecords
from beam_pipeline.sources.containers.records.naming import (
    Naming,
    find_configuration,
    has_records_name,
    wanted_part,
)
from beam_pipeline.sources.containers.spill_file import IMAGES_TO_PREVIEW
from beam_pipeline.sources.containers.split_files import SplitFileCheck
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.columns.first_rows import FirstRows
from beam_pipeline.sources.layout.columns.reader import RowReader
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.listing.inventory import FileCounts, FileGroup
from beam_pipeline.sources.scan_result import LOOSE_IMAGE, Diagnostics
from beam_pipeline.sources.tasks import Result, Task

_SIZE = re.compile(r"(?<!\d)(\d{2,5})x(\d{2,5})(?!\d)")
_KINDS = (inventory.OTHER, ".tfrec", ".tfrecord", ".parquet", ".gz")
_OTHER_SIZE = "records of another size"
_FILES_TO_TRY = 4


@dataclass(frozen=True)
class _Sorter:
    """Each listed file is read as the first of its folder and kind was, or is ignored."""

    readers: dict[tuple[str, str], ReadRecords | str]
    naming: Naming
    # The splits that the files are named for, and those of them that --splits divides.
    named: set[str | None]
    divided: set[str | None]
    split_check: SplitFileCheck | None

    def __call__(self, listed: list[Blob]) -> Iterator[Task | Result]:
        diagnostics = Diagnostics()
        for file in listed:
            kind = inventory.kind_of(file.uri)
            how = self._reader(posixpath.dirname(file.uri), kind) or kind
            if (
                kind in _KINDS
                and has_records_name(file.uri)
                and not self.naming.is_wanted(file.uri)
            ):
                diagnostics.ignore(configurations.OTHER_CONFIGURATION, file.uri)
            elif isinstance(how, str):
                diagnostics.ignore(LOOSE_IMAGE if how == inventory.IMAGE else how, file.uri)
            elif not file.size or not (has_records_name(file.uri) or _holds_records(file, how)):
                diagnostics.ignore(kind if file.size else "empty file of records", file.uri)
            else:
                yield self.task(how, file)
        yield diagnostics

    def _reader(self, folder: str, kind: str) -> ReadRecords | str | None:
        """In a vast tree, the inventory has only the upper folders."""
        above = posixpath.dirname(folder)
        found = self.readers.get((folder, kind))
        return found or (self._reader(above, kind) if above != folder else None)

    def task(self, model: ReadRecords, file: Blob) -> ReadRecords:
        named = self.naming.of(file.uri)
        if self.split_check and not model.has_split_key and self.split_check.is_doubtful(named):
            raise split_files.unknown_split(named)
        return replace(
            model,
            file=file,
            name=self.naming.roles.relative(file.uri),
            split=None if named.split in self.divided else named.split,
            pictures=model.pictures * (file.uri == model.file.uri),
            named_split=named.split,
            has_other_splits=bool(self.named - {None, named.split}),
        )


def _holds_records(file: Blob, model: ReadRecords) -> bool:
    return files.seekable(Container.of(file), model.options)[1] is not None


def plan(probe: InputProbe) -> ReadPlan | None:
    """Returns None unless the input's images lie in records."""
    if not (groups := _groups(probe)):
        completeness.check_loose_images_are_meant(probe)
        return None
    options = probe.options
    naming = Naming(probe.roles, find_configuration(probe, groups))
    groups = [part for group in groups if (part := wanted_part(group, naming))]
    made, others = ReadPlan(), _other_sizes(probe, groups)
    readers: dict[tuple[str, str], ReadRecords | str] = {}
    refusals = {}
    for group in groups:
        readers[group.folder, group.kind] = _OTHER_SIZE if group.folder in others else group.kind
        try:
            if group.folder not in others and (model := _model(probe, group, naming, made)):
                readers[group.folder, group.kind] = model
        except NoImageColumnError as error:
            refusals[group.files[0].uri] = error
    read = [g for g in groups if not isinstance(readers[g.folder, g.kind], str)]
    if not read:
        # Beside annotation files, it may be a stray.
        if refusals and not any(probe.files(".csv", ".tsv", ".jsonl", ".xml", ".yaml")):
            raise next(iter(refusals.values()))
        return None
    sample = [naming.of(file.uri) for group in read for file in _files_of_records(group, readers)]
    named = {file.split for file in sample}
    divided = annotation_files.splits_to_divide(named, options)
    if probe.is_file and options.splits:
        divided = named
    split_check = None if split_files.STOP_NAME in options.accept else SplitFileCheck(sample)
    sorter = _Sorter(readers, naming, named, divided, split_check)
    if probe.is_file:
        made.tasks += [each for each in sorter(groups[0].files) if isinstance(each, Task)]
    else:
        if configurations.STOP_NAME not in options.accept:
            completeness.check_one_tfds_version(probe, read)
        if "missing_shards" not in options.accept:
            completeness.check_no_shard_is_missing(read)
        for group in read:
            made.diagnostics.warnings |= set(side_files.absent_splits(probe, group.folder, named))
    if naming.configuration:
        card = storage.join(naming.configuration.folder, configurations.CARD)
        made.metadata.readings.append(
            f"{probe.roles.relative(card)}: the configuration {naming.configuration.name}"
        )
    made.read_records = sorter
    return made


def _files_of_records(
    group: FileGroup, readers: dict[tuple[str, str], ReadRecords | str]
) -> list[Blob]:
    """Returns a group's known files without strays, such as a LICENSE, if the names tell."""
    model = readers[group.folder, group.kind]
    assert isinstance(model, ReadRecords)
    if not has_records_name(model.file.uri):
        return group.files
    return [file for file in group.files if has_records_name(file.uri)]


def _groups(probe: InputProbe) -> list[FileGroup]:
    """Those that may be of records."""
    if probe.is_file:
        path = probe.options.input
        entry = inventory.kind_of(path) in _KINDS and storage.stat(path)
        file = [Blob(path, entry.size, entry.version)] if entry else []
        return [FileGroup(probe.root, inventory.kind_of(path), 1, file)] * len(file)
    groups = [g for g in probe.groups if g.kind in _KINDS and paths.is_inside(g.folder, probe.root)]
    image_bytes = sum(file.size for group in probe.images for file in group.files)
    size = sum(file.size for group in groups for file in group.files)
    return groups if FileCounts(probe.image_count, image_bytes, size).are_in_containers else []


def _other_sizes(probe: InputProbe, groups: list[FileGroup]) -> set[str]:
    """Of folders that differ only in a size, the smallest that needs no enlarging is read."""
    alike = defaultdict(dict)  # type: ignore[var-annotated]
    for folder in {group.folder for group in groups}:
        if size := _SIZE.search(name := probe.roles.relative(folder)):
            alike[_SIZE.sub("", name)][int(size[1]), int(size[2])] = folder
    wanted, others = probe.options.images.image_size, set()
    for sizes in alike.values():
        enough = [s for s in sizes if wanted and all(s[0] >= w and s[1] >= h for w, h in wanted)]
        chosen = min(enough) if enough else max(sizes)
        others |= {folder for size, folder in sizes.items() if size != chosen}
    return others


def _model(
    probe: InputProbe, group: FileGroup, naming: Naming, made: ReadPlan
) -> ReadRecords | None:
    """The task for one of the group's files."""
    options = probe.options
    likeliest = sorted(
        group.files, key=lambda f: (not has_records_name(f.uri), "test" in f.uri, -f.size, f.uri)
    )
    for file in (file for file in likeliest[:_FILES_TO_TRY] if file.size):
        if not (start := files.first_rows(file, options)):
            if has_records_name(file.uri):
                raise files.no_records(file.uri)
            continue
        kind, outline, rows = start
        if not rows:
            continue
        beside = side_files.declared_beside(probe, group.folder, made)
        declared = files.with_own(beside, outline)
        keys = files.choose_image_columns(file.uri, rows, declared, options)
        first = FirstRows(file.uri, [row.values for row in rows], options)
        learned = first.learn(declared, keys[0])
        fields = RowReader(first.names, learned, options, keys[0])
        # A test split's answers are often kept back.
        if not options.is_merged and (probe.is_file or naming.of(file.uri).split != TEST):
            first.check_flags()
        first.check_meanings(fields)
        made.diagnostics.warnings.update(first.check_nothing_is_lost(fields, learned))
        _describe(probe.roles.relative(file.uri), fields, keys, probe, made)
        made.metadata.input_formats.add(kind)
        per_file = outline.rows or file.size * len(rows) // (1 + sum(len(r.data) for r in rows))
        made.expected_rows += per_file * group.count
        # Each file adds the classes of its own schema.
        beside = replace(learned, classes=beside.classes, image_columns=beside.image_columns)
        model = ReadRecords(file, "", None, beside, options, keys, IMAGES_TO_PREVIEW)
        return replace(model, has_split_key=fields.split in first.names)
    return None


def _describe(
    name: str,
    fields: RowReader,
    keys: tuple[str, str | None],
    probe: InputProbe,
    made: ReadPlan,
) -> None:
    options, warnings = probe.options, made.diagnostics.warnings
    parts = {
        "picture": keys[:1],
        "id": [fields.id],
        "labels": fields.labels,
        "boxes": fields.objects.box[:1],
        "split": [fields.split],
    }
    told = (
        f"{what} in {', '.join(map(str, its))}"
        for what, its in (parts | {"captions": fields.captions}).items()
        if any(its)
    )
    made.metadata.readings.append(f"{name}: {', '.join(told)}")
    if fields.unknown:
        warnings.add(
            f"{name} has no key that is known to annotate, and these were not read: "
            f"{', '.join(fields.unknown[:20])}. Name them with --label_column, --caption_column, "
            "--box_columns or --keep_columns."
        )
    if keys[1] and not keys[1].startswith("image/") and "masks" not in options.include:
        warnings.add(f"{name} has masks in {keys[1]}, which were not read. Add masks to --include.")
