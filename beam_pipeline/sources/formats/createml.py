"""Create ML's JSON, as labelImg and Roboflow write it too. A box's x and y are its centre."""

import re
from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, read_with, signed
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.json_stream import json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import ScanNote

_SIGN = re.compile(
    r'\A\s*\[\s*\{.*?"annotations?"\s*:\s*\[\s*\{[^\]]{0,999}"coordinates"', re.DOTALL
)


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    drawn = Drawing(options)

    def parse(item: dict[str, Any]) -> AnnotationRow:
        name = fields.path(item.get("image") or item.get("imagefilename"), "`image`")
        objects = []
        for each in fields.listed(item.get("annotations", item.get("annotation")), "`annotations`"):
            label = fields.class_name(fields.mapping(each, "a box").get("label"), "`label`")
            centred = fields.members(each.get("coordinates"), "x", "y", "width", "height")
            objects += drawn.outlined(label, shapes.rectangle(*fields.corners(centred, "cxcywh")))
        return AnnotationRow(name, objects=tuple(objects))

    return annotation_files.each_row(file.path, json_rows(file), parse)


FORMAT = AnnotationFormat(
    read_with(read),
    "JSON list of images with `coordinates`",
    signed(_SIGN, ".json"),
    is_last_resort=True,
)
