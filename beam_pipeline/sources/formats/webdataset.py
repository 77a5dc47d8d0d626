"""A .cls, .json or .txt file for each image, as in WebDataset's and img2dataset's shards."""

import functools
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob
from beam_pipeline.sources.containers import split_files
from beam_pipeline.sources.containers.archives.webdataset_members import without_member_flags
from beam_pipeline.sources.containers.records import side_files
from beam_pipeline.sources.formats import captions
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout import folders, sidecars
from beam_pipeline.sources.layout.columns import cells
from beam_pipeline.sources.layout.columns.cells import Declared, Values
from beam_pipeline.sources.layout.columns.first_rows import FirstRows
from beam_pipeline.sources.layout.columns.labels import MeasurementCheck
from beam_pipeline.sources.layout.columns.reader import RowReader
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.sidecars import Sidecars
from beam_pipeline.sources.rows import AnnotationRow, extension, key_of
from beam_pipeline.sources.scan_result import ScanNote

_SIGNS = {"caption", "captions", "label", "labels", "cls", "class", "objects", "url"}
# What img2dataset calls its folders.
_SHARD = re.compile("[0-9]{5}")
_FILES_TO_LOOK_AT = 64


def _loaded(content: str) -> dict[str, Any] | None:
    try:
        return value if isinstance(value := json.loads(content), dict) else None
    except (ValueError, RecursionError):
        return None


def _is_sidecar(probe: InputProbe, path: str) -> bool:
    stem, kind = posixpath.splitext(path)[0], extension(path)
    if key_of(posixpath.basename(stem)) not in probe.folders_by_key:
        return False
    if kind == ".json":
        row = _loaded(probe.head(path)) or {}
        return not _SIGNS.isdisjoint(row) and ("objects" not in row or '"bbox"' in probe.head(path))
    if kind == ".txt":
        folder, name = posixpath.split(stem)
        others = (probe.find(folder, name + each, is_image=False) for each in (".cls", ".json"))
        return any(_is_sidecar(probe, each) for each in others if each)
    return kind == ".cls"


def _values(kind: str, content: str) -> Values | None:
    """Returns the keys and values of a .cls or a .json file, and None if it is not valid."""
    cell = content.strip()
    if kind == ".cls":
        is_number = re.fullmatch("-?[0-9]{1,9}", cell)
        return {"cls": [int(cell) if is_number else cell]}
    row = _loaded(content)
    return None if row is None else cells.flattened(row)


def _some_records(probe: InputProbe, evidence: Evidence, kind: str) -> dict[str, Values]:
    """Returns the content of some files of this kind, by their paths."""
    files = [file.uri for group in evidence.groups if group.kind == kind for file in group.files]
    files = files[:: 1 + len(files) // _FILES_TO_LOOK_AT]
    contents = zip(files, storage.parallel_map(probe.head, files), strict=True)
    records = {path: _values(kind, content) for path, content in contents}
    return {path: values for path, values in records.items() if values}


def _learn(records: dict[str, Values], declared: Declared, options: SourceOptions) -> Declared:
    """Returns what these files show about all. Stops if their boxes or labels are in doubt."""
    path = min(records)
    first = FirstRows(path, list(records.values()), options)
    declared = first.learn(declared)
    reader = RowReader(first.names, declared, options)
    first.check_meanings(reader)
    if len(reader.labels) != 1 or "labels" not in options.include:
        return declared
    [key] = reader.labels
    check = MeasurementCheck(path, None if path.endswith(".cls") else key, options)
    for values in records.values():
        check.add(str(value) for value in values.get(key, []))
    check.finish()
    return declared


def _for_kind(options: SourceOptions, kind: str, labels_from: str) -> SourceOptions:
    """Returns the options without labels, unless this kind of file gives them."""
    if kind == labels_from:
        return options
    return options._replace(include=tuple(set(options.include) - {"labels"}))


def _parse(
    declared: Declared, options: SourceOptions, labels_from: str, file: Blob, content: str
) -> Iterator[AnnotationRow | ScanNote]:
    if (kind := extension(file.uri)) == ".txt":
        yield from captions.parse(file, content if "captions" in options.include else "")
        return
    if (values := _values(kind, content)) is None:
        parse_error = f"{file.uri} is no valid JSON object.\nCorrect it, or take it out."
        yield AnnotationRow("", parse_error=parse_error, optional=True)
        return
    options = _for_kind(options, kind, labels_from)
    try:
        said = RowReader(values, declared, options).annotations(values, file.uri)
    except fields.ParseError as parse_error:
        raise parse_error.at(file.uri, 1) from None
    yield said._replace(split=said.split or "", columns=tuple(sorted(said.columns)), optional=True)


def _check_split_names(probe: InputProbe, evidence: Evidence) -> None:
    """Stops at shards such as `holdout-000.tar`, which are unpacked to a folder of that name."""
    files = [
        split_files.SplitFile(folder, probe.roles.place(folder).split, probe.roles.relative(folder))
        for folder in sorted({group.folder for group in evidence.groups})
    ]
    # Without any split, the folders may be named for anything, such as classes.
    if any(file.split for file in files):
        for file in filter(split_files.SplitFileCheck(files).is_doubtful, files):
            raise split_files.unknown_split(file)


def _plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """The folders still give splits, and classes unless .cls files do."""
    options = without_member_flags(probe.options)
    mappings: dict[tuple[str, str], sidecars.SidecarMapping] = {}
    kinds = {group.kind for group in evidence.groups}
    for kind in kinds:
        mappings |= sidecars.pair(probe, [group for group in evidence.groups if group.kind == kind])
    if not mappings:
        raise sidecars.no_images(evidence.groups)
    rule = folders.find_rule(probe)
    has_folders = rule.has_class_folders and not all(map(_SHARD.fullmatch, rule.classes))
    by_folder = has_folders and ".cls" not in kinds and not options.label_column
    labels_from = (
        "" if by_folder else ".cls" if ".cls" in kinds and not options.label_column else ".json"
    )
    if not by_folder and split_files.STOP_NAME not in options.accept:
        _check_split_names(probe, evidence)
    made = folders.plan(probe, takes_classes=by_folder)
    made.metadata.input_formats.clear()
    declared = side_files.declared_beside(probe, evidence.groups[0].folder, made)
    label_keys = [] if by_folder else ["cls"]
    # The kind that gives the labels comes last, so that what it shows about them stays.
    for kind in sorted(kinds - {".txt"}, key=lambda each: each == labels_from):
        if records := _some_records(probe, evidence, kind):
            declared = _learn(records, declared, _for_kind(options, kind, labels_from))
    made.metadata.merge(RowReader(label_keys, declared, options).declared_classes())
    made.add_sidecars(Sidecars(mappings, functools.partial(_parse, declared, options, labels_from)))
    return made


FORMAT = AnnotationFormat(
    _plan, ".cls or .json file for an image", describes_one=_is_sidecar, is_last_resort=True
)
