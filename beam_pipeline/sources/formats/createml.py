"""Reads Create ML's JSON, which labelImg and Roboflow write too.

One file lists many images. A box's x and y are its centre, in pixels:

    [
      {
        "image": "cat.jpg",
        "annotations": [
          {"label": "cat", "coordinates": {"x": 50, "y": 40, "width": 20, "height": 10}}
        ]
      }
    ]
"""

import re
from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, has_signature, read_with
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.json_stream import json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import ScanNote

# Matches a JSON list of objects in which some annotation has `coordinates`.
_SIGNATURE = re.compile(
    r'\A\s*\[\s*\{.*?"annotations?"\s*:\s*\[\s*\{[^\]]{0,999}"coordinates"', re.DOTALL
)


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    """Yields one row for each image in a Create ML file."""
    drawing = Drawing(options)

    def parse_image(item: dict[str, Any]) -> AnnotationRow:
        """Returns the row for one image's entry, with its path and its boxes."""
        # Each function of `fields` checks one value, and raises ParseError if the value is bad. Its
        # second argument names the value in the error message.
        image_path = fields.path(item.get("image") or item.get("imagefilename"), "`image`")
        # Some tools write the key in the singular.
        annotations = item.get("annotations", item.get("annotation"))

        objects = []
        for annotation in fields.as_list(annotations, "`annotations`"):
            annotation = fields.as_dict(annotation, "a box")
            label = fields.class_name(annotation.get("label"), "`label`")
            coordinates = annotation.get("coordinates")
            centre_and_size = fields.named_numbers(coordinates, "x", "y", "width", "height")
            corners = fields.corners(centre_and_size, "cxcywh")
            # This adds one box, or none if the user did not ask for objects.
            objects += drawing.outlined(label, shapes.rectangle(*corners))
        return AnnotationRow(uri=image_path, objects=tuple(objects))

    # `each_row` adds the file and the line to every row, and to the message of any ParseError.
    return annotation_files.parse_rows(file.path, json_rows(file), parse_image)


FORMAT = AnnotationFormat(
    plan=read_with(read),
    looks_for="JSON list of images with `coordinates`",
    describes_many=has_signature(_SIGNATURE, ".json"),
    is_last_resort=True,
)
