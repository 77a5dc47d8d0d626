"""Reads lists of labels: lines such as `cats/1.jpg cat`, or a JSON map from image to class.

As in FiftyOne's `labels.json`, the map may lie under `labels`, beside a list of `classes`.
"""

import functools
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box, image_formats
from beam_pipeline.sources.formats.base import AnnotationFormat, has_signature, read_with
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import json_entries
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.yolo_yaml import read_settings
from beam_pipeline.sources.layout import annotation_files, split_lists
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.rows import AnnotationRow, extension, key_of
from beam_pipeline.sources.scan_result import SPLIT_WITHOUT_IMAGES, ScanNote, SourceMetadata

_ROWS_TO_TRY = 5000
_IMAGE_SUFFIX = image_formats.SUFFIX_PATTERN
# Matches an image's path, spaces and a label. The label may hold no dot and no comma, because it
# would then be the path of an annotation file, or a box.
_LINE = re.compile(rf"([^\t\n,;|]+?{_IMAGE_SUFFIX}) +([^\s.,]+(?: [^\s.,\d]+)*)")
# Matches a first line of that form, or the start of a JSON object whose first key is an image.
_SIGNATURE = re.compile(
    rf'\A\s*({_LINE.pattern} *(\n|\Z)|\{{\s*"[^"]+{_IMAGE_SUFFIX}"\s*:\s*\[?\s*["0-9])'
)
_NESTED_MAP = re.compile(
    r'\A\s*\{\s*("classes"\s*:\s*(null|\[[^{]*\])\s*,\s*"labels"\s*:\s*\{'
    r'|"labels"\s*:\s*\{\s*"(?![0-9]{1,3}"))'
)


def read(
    file: TextFile, options: SourceOptions, declared: dict[int, str] | None = None
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields one row for each image in a list, and then any classes that are declared.

    Numeric labels are looked up in the file's classes, in `declared`, or else in --class_names.
    """
    is_json_map = extension(file.path) == ".json"
    entries: Iterable[tuple[int, str, Any]] = _text_entries(file)
    if is_json_map:
        entries, declared = _json_entries(file)
    names_by_number: Sequence[str] | dict[int, str] = declared or given_class_names(options)
    # If some class is itself called by a number, numeric labels are names and not indices.
    if not declared and any(map(str.isdecimal, given_class_names(options))):
        names_by_number = ()

    def parse_label(value: Any) -> str:
        if isinstance(value, dict):
            value = value.get("label")
        if declared and is_json_map and isinstance(value, str):
            return fields.class_name(value, "the label")
        label = fields.class_name(value, "the label")
        if names_by_number and re.fullmatch("[0-9]{1,9}", label):
            return fields.class_by_number(int(label), names_by_number)
        return label

    def parse_entry(image_path: str, value: Any) -> AnnotationRow:
        """Returns the row for an image, where `value` is its label, a list of labels or None."""
        if value is None:
            if not is_json_map and not image_formats.has_image_name(image_path):
                raise ParseError("it is not the path of an image, a space and a label")
            values = []
        else:
            values = value if isinstance(value, list) else [value]
        labels = []
        boxes = []
        for item in values:
            if isinstance(item, dict) and "bounding_box" in item:
                numbers = fields.numbers(item["bounding_box"], "`bounding_box`")
                boxes.append(Box(parse_label(item), fields.corners(numbers, "xywh"), relative=True))
            elif "labels" in options.include:
                labels.append(parse_label(item))
        objects = tuple(boxes) if options.wants_objects else ()
        uri = fields.path(image_path, "the image")
        return AnnotationRow(uri, labels=tuple(labels), objects=objects)

    yield from annotation_files.parse_rows(file.path, entries, parse_entry)
    if declared and ("labels" in options.include or options.wants_objects):
        yield SourceMetadata.declaring(declared[number] for number in sorted(declared))


def _json_entries(file: TextFile) -> tuple[Iterable[tuple[int, str, Any]], dict[int, str]]:
    """Returns each image's line number, path and labels, and the class names by their numbers."""
    entries = json_entries(file)
    first = list(itertools.islice(entries, 1))
    if not first or first[0][1] not in ("classes", "labels"):
        return itertools.chain(first, entries), {}
    images = []
    classes = {}
    for line, key, value in itertools.chain(first, entries):
        try:
            if key == "labels":
                images = [(line, *pair) for pair in fields.as_dict(value, "`labels`").items()]
            elif key == "classes":
                names = fields.as_list(value, "`classes`")
                classes = dict(enumerate(fields.class_name(name, "a class") for name in names))
        except ParseError as error:
            raise error.at(file.path, line) from None
    return images, classes


def plan_for_yaml(probe: InputProbe, path: str) -> ReadPlan | None:
    """Returns the plan for a YAML file whose splits are lists of labels, or None for any other."""
    settings = read_settings(probe, path)
    splits = settings.split_by_path
    if not splits or any(extension(name) != ".txt" for name in splits):
        return None
    # A list of test images may have no labels.
    if not any(_is_list(probe, name) for name in splits):
        return None
    plan = ReadPlan()
    plan.use(probe.text(path))
    plan.diagnostics.warnings.update(settings.warnings)
    for split, stale_path in settings.stale_paths.items():
        plan.diagnostics.tally(probe.options.input, SPLIT_WITHOUT_IMAGES, split, example=path)
        plan.diagnostics.warnings.add(f"The {split} list of {path}, {stale_path}, is not there.")
    reader = functools.partial(read, declared=settings.names)
    divided = probe.splits_to_divide(set(splits.values()))
    for list_path, split in splits.items():
        split_list = split_lists.open_list(probe, list_path, split)
        if not split_list:
            continue
        # An empty split leaves the choice to --splits.
        row_split = "" if split in divided else split
        annotation_files.add_file(plan, probe, list_path, reader, row_split, split_list.resolver)
    return plan


def _text_entries(file: TextFile) -> Iterator[tuple[int, str, str | None]]:
    """Yields each line's number, path and label. A line without a label is all path, with None."""
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        match = _LINE.fullmatch(line)
        if match:
            yield number, match[1], match[2]
        elif line:
            yield number, line, None


def repeats_folders(probe: InputProbe, files: list[str]) -> bool:
    """Returns whether the first rows of the lists give the same labels to all images of a folder.

    Such lists usually just number the class folders, and the folders have the better names.
    """
    labels_by_folder = defaultdict(set)
    for path in files:
        for row in itertools.islice(read(probe.text(path), probe.options), _ROWS_TO_TRY):
            if not isinstance(row, AnnotationRow) or not row.labels:
                continue
            folder, name = posixpath.split(row.uri)
            if not folder:
                # An image whose folder is not known counts as a folder of its own.
                folder = min(probe.folders_by_key.get(key_of(name), [path + name]))
            labels_by_folder[folder].add(row.labels)
    return all(len(labels) == 1 for labels in labels_by_folder.values())


def _is_list(probe: InputProbe, path: str) -> object:
    is_flat = has_signature(_SIGNATURE, ".txt", ".json", ".csv")
    return is_flat(probe, path) or has_signature(_NESTED_MAP, ".json")(probe, path)


FORMAT = AnnotationFormat(
    plan=read_with(read),
    looks_for="list of images and their labels",
    describes_many=_is_list,
    is_last_resort=True,
)
