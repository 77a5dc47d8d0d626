"""Reads a .cls, .json or caption file for each image, as WebDataset and img2dataset write them.

The keys of the .json files are treated like the columns of a table, by `layout.columns`.
"""

import functools
import itertools
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob
from beam_pipeline.sources import rows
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
from beam_pipeline.sources.listing.inventory import CAPTION_KINDS
from beam_pipeline.sources.rows import AnnotationRow, extension, key_of
from beam_pipeline.sources.scan_result import ScanNote

# A .json file with the stem of an image is in this format if it has one of these keys.
_KNOWN_KEYS = {"caption", "captions", "label", "labels", "cls", "class", "objects", "url"}
# img2dataset numbers its folders like this. They are shards, and not classes.
_SHARD_NAME = re.compile("[0-9]{5}")
_FILES_TO_LOOK_AT = 64
# The kinds of file that hold values. Any other sidecar holds captions.
_VALUE_KINDS = (".cls", ".json")


def _load_object(content: str) -> dict[str, Any] | None:
    """Returns the JSON object in a text, or None if the text is anything else."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _is_sidecar(probe: InputProbe, path: str) -> bool:
    """Tells whether a file has an image's key and holds annotations as WebDataset writes them.

    That is a .cls file, a .json file with a known key, or a caption file beside one of those.
    """
    if probe.options.input_format == "webdataset" and captions.lies_among_captions(probe, path):
        return True
    stem = posixpath.splitext(path)[0]
    kind = extension(path)
    if key_of(posixpath.basename(stem)) not in probe.folders_by_key:
        return False
    if kind == ".json":
        content = probe.head(path)
        document = _load_object(content) or {}
        # Other tools write `objects` too, but without the `bbox` that is read here.
        if "objects" in document and '"bbox"' not in content:
            return False
        return not _KNOWN_KEYS.isdisjoint(document)
    if kind in CAPTION_KINDS:
        # A text file without a .cls or .json file beside it is left to the `captions` format.
        folder, name = posixpath.split(stem)
        # `000.jpg.txt` may lie beside `000.jpg.cls` or `000.cls`.
        for other_stem, other_kind in itertools.product({name, rows.stem(name)}, _VALUE_KINDS):
            sibling = probe.find(folder, other_stem + other_kind, is_image=False)
            if sibling and _is_sidecar(probe, sibling):
                return True
        return False
    return kind == ".cls"


def _parse_values(kind: str, content: str) -> Values | None:
    """Returns the values of a .cls or .json file by key, or None if the JSON is not an object."""
    if kind == ".cls":
        label = content.strip()
        is_number = re.fullmatch("-?[0-9]{1,9}", label)
        return {"cls": [int(label) if is_number else label]}
    document = _load_object(content)
    return None if document is None else cells.flattened(document)


def _read_examples(probe: InputProbe, evidence: Evidence, kind: str) -> dict[str, Values]:
    """Returns the values of some evenly spread files of one kind, by the files' paths."""
    files = []
    for group in evidence.groups:
        if group.kind == kind:
            files += [file.uri for file in group.files]
    stride = 1 + len(files) // _FILES_TO_LOOK_AT
    files = files[::stride]

    examples = {}
    for path, content in zip(files, storage.parallel_map(probe.head, files), strict=True):
        values = _parse_values(kind, content)
        if values:
            examples[path] = values
    return examples


def _learn_from_examples(
    examples: dict[str, Values], declared: Declared, options: SourceOptions
) -> Declared:
    """Returns `declared` with what the example files show about the meaning of their keys.

    Stops the run if their boxes are ambiguous, or if their labels seem to be measurements.
    """
    path = min(examples)
    first_rows = FirstRows(path, list(examples.values()), options)
    declared = first_rows.learn(declared)
    reader = RowReader(first_rows.names, declared, options)
    first_rows.check_meanings(reader)
    if len(reader.labels) != 1 or "labels" not in options.include:
        return declared

    [label_key] = reader.labels
    check = MeasurementCheck(path, None if path.endswith(".cls") else label_key, options)
    for values in examples.values():
        check.add(str(value) for value in values.get(label_key, []))
    check.finish()
    return declared


def _options_for_kind(options: SourceOptions, kind: str, label_kind: str) -> SourceOptions:
    """Returns the options with labels turned off, unless this kind of file gives the labels."""
    if kind == label_kind:
        return options
    return options._replace(include=tuple(set(options.include) - {"labels"}))


def _parse_file(
    declared: Declared, options: SourceOptions, label_kind: str, file: Blob, content: str
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields the row of one sidecar. The row is optional, so a file without an image adds none."""
    kind = extension(file.uri)
    if kind not in _VALUE_KINDS:
        yield from captions.parse(file, content if "captions" in options.include else "")
        return
    values = _parse_values(kind, content)
    if values is None:
        message = f"{file.uri} is not a valid JSON object.\nCorrect it, or take it out."
        yield AnnotationRow("", parse_error=message, optional=True)
        return
    options = _options_for_kind(options, kind, label_kind)
    try:
        row = RowReader(values, declared, options).annotations(values, file.uri)
    except fields.ParseError as error:
        raise error.at(file.uri, 1) from None
    yield row._replace(split=row.split or "", columns=tuple(sorted(row.columns)), optional=True)


def _check_split_names(probe: InputProbe, evidence: Evidence) -> None:
    """Stops the run if a folder seems to be named for an unknown split.

    A shard such as `holdout-000.tar` appears here as a folder of that name.
    """
    files = [
        split_files.SplitFile(
            folder, probe.roles.parse_path(folder).split, probe.roles.relative(folder)
        )
        for folder in sorted({group.folder for group in evidence.groups})
    ]
    # If no folder is named for a split, the folders may be named for anything, such as classes.
    if not any(file.split for file in files):
        return
    check = split_files.SplitFileCheck(files)
    for file in files:
        if check.is_doubtful(file):
            raise split_files.unknown_split(file)


def _choose_label_kind(probe: InputProbe, kinds: set[str], options: SourceOptions) -> str:
    """Returns the kind of file that gives the labels, or "" if the class folders give them."""
    rule = folders.find_rule(probe)
    if options.label_column:
        return ".json"
    if ".cls" in kinds:
        return ".cls"
    if rule.has_class_folders and not all(map(_SHARD_NAME.fullmatch, rule.classes)):
        return ""
    return ".json"


def _plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for plain folders of images, with all kinds of sidecar added.

    The folders still give the splits, and the classes too unless .cls or .json files give them.
    """
    options = without_member_flags(probe.options)
    kinds = {group.kind for group in evidence.groups}
    mappings = sidecars.pair_each_kind(probe, captions.caption_groups(probe, evidence.groups))

    label_kind = _choose_label_kind(probe, kinds, options)
    folders_give_labels = not label_kind
    if not folders_give_labels and split_files.STOP_NAME not in options.accept:
        _check_split_names(probe, evidence)
    plan = folders.plan(probe, takes_classes=folders_give_labels)
    # The input is reported as "webdataset", which the caller adds, and not as "folders" too.
    plan.metadata.input_formats.clear()

    declared = side_files.declared_beside(probe, evidence.groups[0].folder, plan)
    # The kind that gives the labels comes last, so that no other kind overwrites what it shows.
    for kind in sorted(kinds.intersection(_VALUE_KINDS), key=lambda kind: kind == label_kind):
        examples = _read_examples(probe, evidence, kind)
        if examples:
            kind_options = _options_for_kind(options, kind, label_kind)
            declared = _learn_from_examples(examples, declared, kind_options)

    label_keys = [] if folders_give_labels else ["cls"]
    plan.metadata.merge(RowReader(label_keys, declared, options).declared_classes())
    parse = functools.partial(_parse_file, declared, options, label_kind)
    plan.add_sidecars(Sidecars(mappings, parse))
    return plan


FORMAT = AnnotationFormat(
    plan=_plan,
    looks_for=".cls or .json file for an image",
    describes_one=_is_sidecar,
    is_last_resort=True,
)
