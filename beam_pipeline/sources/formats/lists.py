"""Lists of labels: `path label` lines, or a JSON map of name to class."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import image_formats
from beam_pipeline.sources.formats.base import AnnotationFormat, read_with, signed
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
_IMAGE = image_formats.SUFFIX_PATTERN
# A label with a dot or a comma in it would be an annotation file, or a box.
_LINE = re.compile(rf"([^\t\n,;|]+?{_IMAGE}) +([^\s.,]+(?: [^\s.,\d]+)*)")
_SIGN = re.compile(rf'\A\s*({_LINE.pattern} *(\n|\Z)|\{{\s*"[^"]+{_IMAGE}"\s*:\s*\[?\s*["0-9])')


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    names = given_class_names(options)
    by_number = () if any(map(str.isdecimal, names)) else names

    def label(value: Any) -> str:
        name = fields.class_name(value, "the label")
        is_number = by_number and re.fullmatch("[0-9]{1,9}", name)
        return fields.class_by_number(int(name), by_number) if is_number else name

    def parse(name: str, value: Any) -> AnnotationRow:
        if (
            value is None
            and extension(file.path) != ".json"
            and not image_formats.has_image_name(name)
        ):
            raise ParseError("it is not the path of an image, a space and a label")
        values = value if isinstance(value, list) else [value] * (value is not None)
        labels = tuple(map(label, values)) if "labels" in options.include else ()
        return AnnotationRow(fields.path(name, "the image"), labels=labels)

    items = json_entries(file) if extension(file.path) == ".json" else _lines(file)
    return annotation_files.each_row(file.path, items, parse)


def _lines(file: TextFile) -> Iterator[tuple[int, str, str | None]]:
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        if match := _LINE.fullmatch(line):
            yield number, match[1], match[2]
        elif line:
            yield number, line, None


def repeats_folders(probe: InputProbe, files: list[str]) -> bool:
    """Whether the lists only number the class folders, which have the better names."""
    labels = defaultdict(set)
    for path in files:
        for row in itertools.islice(read(probe.text(path), probe.options), _ROWS_TO_TRY):
            if isinstance(row, AnnotationRow) and row.labels:
                folder, name = posixpath.split(row.uri)
                labels[folder or min(probe.folders_by_key.get(key_of(name), [path + name]))].add(
                    row.labels
                )
    return all(len(each) == 1 for each in labels.values())


FORMAT = AnnotationFormat(
    read_with(read),
    "list of images and their labels",
    signed(_SIGN, ".txt", ".json", ".csv"),
    is_last_resort=True,
)
