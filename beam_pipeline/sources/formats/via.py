"""Reads the JSON of the VGG Image Annotator (VIA), versions 1 and 2: an export or a project."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, has_signature, read_with
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import json_entries
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import ScanNote

_SIGNATURE = re.compile(r'"_via_img_metadata"|"shape_attributes"\s*:|"file_attributes"\s*:')
# Users choose the names of the attributes. These are the names that usually hold a class.
_CLASS_ATTRIBUTE = re.compile(r"(object_?)?(label|class|category|name|type)s?", re.IGNORECASE)
# A polyline counts as closed if the gap between its ends is at most this share of its length.
_MAX_GAP_SHARE = 0.15
_MIN_CLOSED_POLYLINE_POINTS = 4


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    """Yields one row for each image in a VIA file, then diagnostics."""
    drawing = Drawing(options)
    parse_image = functools.partial(_parse_image, drawing)
    yield from annotation_files.parse_rows(file.path, _image_entries(file), parse_image)
    yield from drawing.diagnostics()


def _image_entries(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yields the line number and the JSON value of each image.

    An export has the images at its top level. A project has them under `_via_img_metadata`.
    """
    for line, key, value in json_entries(file):
        if key == "_via_img_metadata" and isinstance(value, dict):
            for image in value.values():
                yield line, image
        elif not key.startswith("_via_"):
            yield line, value


def _parse_image(drawing: Drawing, image: Any) -> AnnotationRow:
    """Returns the row for one image, whose regions become objects and file attributes labels.

    A region gives one object for each of its classes. Without a class, it is called `object`.
    """
    image = fields.as_dict(image, "it")
    image_path = fields.path(image.get("filename"), "`filename`")
    # Version 1 has a map of regions, and version 2 a list.
    regions = image.get("regions")
    regions = (
        regions.values() if isinstance(regions, dict) else fields.as_list(regions, "`regions`")
    )

    objects = []
    for region in regions:
        region = fields.as_dict(region, "a region")
        classes = _classes_in(region.get("region_attributes"), allow_any_name=True)
        shape = fields.as_dict(region.get("shape_attributes"), "`shape_attributes`")
        outline = _outline(shape)
        for label in classes or ["object"]:
            if outline:
                objects += drawing.outlined(label, outline)
            else:
                drawing.left_out(str(shape.get("name")))

    labels = []
    if "labels" in drawing.options.include:
        labels = _classes_in(image.get("file_attributes"), allow_any_name=False)
    return AnnotationRow(uri=image_path, labels=tuple(labels), objects=tuple(objects))


def _classes_in(attributes: Any, allow_any_name: bool) -> list[str]:
    """Returns the classes in the one attribute that is named like a class.

    With `allow_any_name`, a lone attribute is the class whatever it is called. Raises ParseError if
    several attributes may be the class.
    """
    attributes = fields.as_dict(attributes or {}, "a set of attributes")
    names = [name for name in attributes if _CLASS_ATTRIBUTE.fullmatch(name)]
    if not names and allow_any_name:
        names = list(attributes)
    match names:
        case []:
            return []
        case [name]:
            value = attributes[name]
        case _:
            raise ParseError(
                f"{' or '.join(names)} may be the class", "Call only that attribute `class`."
            )
    # A checkbox attribute maps each of its options to whether it is ticked.
    classes = [option for option in value if value[option]] if isinstance(value, dict) else [value]
    return [fields.class_name(label, "a class") for label in classes if label != ""]


def _outline(shape: dict[str, Any]) -> shapes.Outline | None:
    """Returns a shape's outline, or None for a shape without area, such as a point or open line."""
    match shape.get("name"):
        case "rect":
            box = fields.named_numbers(shape, "x", "y", "width", "height")
            return shapes.rectangle(*fields.corners(box, "xywh"))
        case "circle":
            return shapes.ellipse(*fields.named_numbers(shape, "cx", "cy", "r", "r"))
        case "ellipse":
            radians = fields.number(shape.get("theta", 0), "`theta`")
            upright = shapes.ellipse(*fields.named_numbers(shape, "cx", "cy", "rx", "ry"))
            return shapes.rotated(upright, math.degrees(radians))
        case "polygon" | "polyline" as kind:
            xs = fields.numbers(shape.get("all_points_x"), "a polygon")
            ys = fields.numbers(shape.get("all_points_y"), "a polygon")
            if len(xs) != len(ys):
                raise ParseError(f"a polygon has {len(xs)} values of x, and {len(ys)} of y")
            points = list(zip(xs, ys, strict=True))
            if kind == "polygon" or _is_closed(points):
                return list(map(float, itertools.chain.from_iterable(points)))
    return None


def _is_closed(points: list[tuple[float, float]]) -> bool:
    """Returns whether a polyline ends near its start, as when it was used to outline an object."""
    if len(points) < _MIN_CLOSED_POLYLINE_POINTS:
        return False
    length = sum(math.dist(*pair) for pair in itertools.pairwise(points))
    return math.dist(points[0], points[-1]) <= _MAX_GAP_SHARE * length


FORMAT = AnnotationFormat(
    plan=read_with(read),
    looks_for="JSON file with VIA's `regions`",
    describes_many=has_signature(_SIGNATURE, ".json"),
    is_last_resort=True,
)
