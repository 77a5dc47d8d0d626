"""Reads lists of labels: lines such as `cats/1.jpg cat`, or a JSON map from image to class."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import image_formats
from beam_pipeline.sources.formats.base import AnnotationFormat, has_signature, read_with
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import json_entries
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.rows import AnnotationRow, extension, key_of
from beam_pipeline.sources.scan_result import ScanNote

_ROWS_TO_TRY = 5000
_IMAGE_SUFFIX = image_formats.SUFFIX_PATTERN
# Matches an image's path, spaces and a label. The label may hold no dot and no comma, because it
# would then be the path of an annotation file, or a box.
_LINE = re.compile(rf"([^\t\n,;|]+?{_IMAGE_SUFFIX}) +([^\s.,]+(?: [^\s.,\d]+)*)")
# Matches a first line of that form, or the start of a JSON object whose first key is an image.
_SIGNATURE = re.compile(
    rf'\A\s*({_LINE.pattern} *(\n|\Z)|\{{\s*"[^"]+{_IMAGE_SUFFIX}"\s*:\s*\[?\s*["0-9])'
)


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    """Yields one row for each image in a list. Numeric labels are looked up in --class_names."""
    class_names = given_class_names(options)
    # If some class is itself called by a number, numeric labels are names and not indices.
    names_by_number = () if any(map(str.isdecimal, class_names)) else class_names
    is_json_map = extension(file.path) == ".json"

    def parse_label(value: Any) -> str:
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
        labels = tuple(map(parse_label, values)) if "labels" in options.include else ()
        return AnnotationRow(uri=fields.path(image_path, "the image"), labels=labels)

    entries = json_entries(file) if is_json_map else _text_entries(file)
    return annotation_files.parse_rows(file.path, entries, parse_entry)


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


FORMAT = AnnotationFormat(
    plan=read_with(read),
    looks_for="list of images and their labels",
    describes_many=has_signature(_SIGNATURE, ".txt", ".json", ".csv"),
    is_last_resort=True,
)
