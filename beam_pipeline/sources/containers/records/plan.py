"""How an input of records is read: which of its files, and by which keys."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from beam_pipeline import storage
from beam_pipeline.sample import Blob
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.sources import annotation_files, inventory, paths, roles
from beam_pipeline.sources.containers.container import Container
from beam_pipeline.sources.containers.records import Row, files, side_files
from beam_pipeline.sources.containers.records.files import NoPicturesError, ReadRecords
from beam_pipeline.sources.containers.spool import PICTURES_TO_GLANCE_AT
from beam_pipeline.sources.findings import PREVIEW, Diagnostics
from beam_pipeline.sources.inventory import FileGroup, Holdings
from beam_pipeline.sources.parsing.fields import Fault
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.read_plan import ReadPlan
from beam_pipeline.sources.record_fields.reader import Fields
from beam_pipeline.sources.roles import Roles
from beam_pipeline.sources.tasks import Result, Task

_SIZE = re.compile(r"(?<!\d)(\d{2,5})x(\d{2,5})(?!\d)")
_SHARD = re.compile(r"(?<!\d)(\d{1,6})-of-(\d{1,6})(?!\d)")
_NAMED = re.compile(r"(?i)\.(tfrec|record|parquet|array_?record|riegeli)|\d-of-\d")
_KINDS = (inventory.OTHER, ".tfrec", ".tfrecord", ".parquet", ".gz")
_OTHER_SIZE = "records of another size"
_FILES_TO_TRY, _FEW_BOXES = 4, 20


@dataclass(frozen=True)
class _Sorter:
    """Each listed file is read as the first of its folder and kind was, or is ignored."""

    readers: dict[tuple[str, str], ReadRecords | str]
    roles: Roles
    # Splits that --splits divides.
    divided: set[str | None]

    def __call__(self, listed: list[Blob]) -> Iterator[Task | Result]:
        diagnostics = Diagnostics()
        for file in listed:
            kind = inventory.kind_of(file.uri)
            how = self._reader(posixpath.dirname(file.uri), kind) or kind
            if isinstance(how, str):
                diagnostics.ignore(PREVIEW if how == inventory.IMAGE else how, file.uri)
            elif not file.size or not (
                _NAMED.search(file.uri.rpartition("/")[2]) or _holds_records(file, how)
            ):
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
        split, name = _split_of(file.uri, self.roles), self.roles.relative(file.uri)
        pictures = model.pictures * (file.uri == model.file.uri)
        return replace(
            model,
            file=file,
            name=name,
            split=None if split in self.divided else split,
            pictures=pictures,
        )


def _holds_records(file: Blob, model: ReadRecords) -> bool:
    return files.seekable(Container.of(file), model.options)[1] is not None


def _split_of(path: str, known: Roles) -> str | None:
    folder, name = posixpath.split(path)
    return roles.read_name(name).split or known.place(folder).split


def plan(probe: InputProbe) -> ReadPlan | None:
    """None unless its images lie in records."""
    if not (groups := _groups(probe)):
        return None
    made, others = ReadPlan(), _other_sizes(probe, groups)
    readers: dict[tuple[str, str], ReadRecords | str] = {}
    refusals = {}
    for group in groups:
        readers[group.folder, group.kind] = _OTHER_SIZE if group.folder in others else group.kind
        try:
            if group.folder not in others and (model := _model(probe, group, made)):
                readers[group.folder, group.kind] = model
        except NoPicturesError as error:
            refusals[group.files[0].uri] = error
    read = [g for g in groups if not isinstance(readers[g.folder, g.kind], str)]
    if not read:
        # Beside annotation files, it may be a stray.
        if refusals and not any(probe.files(".csv", ".tsv", ".jsonl", ".xml", ".yaml")):
            raise next(iter(refusals.values()))
        return None
    named = {_split_of(file.uri, probe.roles) for group in read for file in group.files}
    divided = annotation_files.splits_to_divide(named, probe.options)
    sorter = _Sorter(
        readers, probe.roles, named if probe.is_file and probe.options.splits else divided
    )
    if probe.is_file:
        made.tasks += [each for each in sorter(groups[0].files) if isinstance(each, Task)]
    else:
        made.diagnostics.warnings |= set(_warnings(probe, read, named))
    made.read_records = sorter
    return made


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
    return groups if Holdings(probe.image_count, image_bytes, size).are_in_containers else []


def _other_sizes(probe: InputProbe, groups: list[FileGroup]) -> set[str]:
    """Of folders that differ only in a size, the smallest that needs no enlarging is read."""
    alike = defaultdict(dict)  # type: ignore[var-annotated]
    for folder in {group.folder for group in groups}:
        if size := _SIZE.search(name := probe.roles.relative(folder)):
            alike[_SIZE.sub("", name)][int(size[1]), int(size[2])] = folder
    wanted, others = probe.options.pictures.image_size, set()
    for sizes in alike.values():
        enough = [s for s in sizes if wanted and all(s[0] >= w and s[1] >= h for w, h in wanted)]
        chosen = min(enough) if enough else max(sizes)
        others |= {folder for size, folder in sizes.items() if size != chosen}
    return others


def _model(probe: InputProbe, group: FileGroup, made: ReadPlan) -> ReadRecords | None:
    """The task for one of the group's files."""
    options = probe.options
    likeliest = sorted(
        group.files, key=lambda f: (not _NAMED.search(f.uri), "test" in f.uri, -f.size, f.uri)
    )
    for file in (file for file in likeliest[:_FILES_TO_TRY] if file.size):
        if not (start := files.first_rows(file, options)):
            if _NAMED.search(posixpath.basename(file.uri)):
                raise files.no_records(file.uri)
            continue
        kind, outline, rows = start
        if not rows:
            continue
        beside = side_files.declared_beside(probe, group.folder, made)
        declared = files.with_own(beside, outline)
        keys = files.choose_pictures(file.uri, rows, declared, options)
        names = list(dict.fromkeys(key for row in rows for key in row.values))
        fields = Fields(names, declared, options, keys[0])
        # A test split's answers are often kept back.
        if not options.is_merged and (probe.is_file or _split_of(file.uri, probe.roles) != TEST):
            fields.check_flags(file.uri, names)
        _describe(probe.roles.relative(file.uri), fields, keys, rows, probe, made)
        made.metadata.input_formats.add(kind)
        per_file = outline.rows or file.size * len(rows) // (1 + sum(len(r.data) for r in rows))
        made.expected_rows += per_file * group.count
        return ReadRecords(file, "", None, beside, options, keys, PICTURES_TO_GLANCE_AT)
    return None


def _describe(
    name: str,
    fields: Fields,
    keys: tuple[str, str | None],
    rows: list[Row],
    probe: InputProbe,
    made: ReadPlan,
) -> None:
    options, warnings = probe.options, made.diagnostics.warnings
    parts = {
        "picture": keys[:1],
        "id": [fields.id],
        "labels": fields.labels,
        "boxes": fields.objects.box[:1],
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
    if fields.objects.box_format == "xywh" and not options.box_format and options.wants_objects:
        try:
            boxes = [box for row in rows for box in fields.objects.numbers(row.values)]
        except Fault:
            return
        if len(boxes) >= _FEW_BOXES and all(b[2:] and b[2] > b[0] and b[-1] > b[1] for b in boxes):
            warnings.add(
                f"The boxes of {name} were read as a corner and the size, and look like two "
                "corners. Set --box_format xyxy, or xywh to confirm."
            )


def _warnings(probe: InputProbe, read: list[FileGroup], named: set[str | None]) -> Iterator[str]:
    for group in read:
        yield from side_files.absent_splits(probe, group.folder, named)
        shards = [
            (f.uri, m) for f in group.files if (m := _SHARD.search(posixpath.basename(f.uri)))
        ]
        series = Counter((re.split(_SHARD, uri)[0], int(m[2])) for uri, m in shards)
        for (start, count), present in series.items():
            if (present if group.is_whole else group.count) < count:
                yield f"Of the {count:,} files {start}*, some are not there."
    unnamed = (f.uri for g in read for f in g.files if not _split_of(f.uri, probe.roles))
    if named - {None} and not probe.options.splits and (path := min(unnamed, default=None)):
        yield f"{path} is named for no split, unlike other files, so its images are in train."
