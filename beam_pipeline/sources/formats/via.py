"""The VGG Image Annotator's JSON, versions 1 and 2: an export or a whole project."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, read_with, signed
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import json_entries
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import ScanNote

_SIGN = re.compile(r'"_via_img_metadata"|"shape_attributes"\s*:|"file_attributes"\s*:')
_CLASS_ATTRIBUTE = re.compile(r"(object_?)?(label|class|category|name|type)s?", re.IGNORECASE)
# The gap that a closed line may have between its ends, as a share of its length.
_WIDEST_GAP = 0.15


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    drawn = Drawing(options)
    yield from annotation_files.each_row(file.path, _images(file), functools.partial(_row, drawn))
    yield from drawn.scan_result()


def _images(file: TextFile) -> Iterator[tuple[int, Any]]:
    for line, name, value in json_entries(file):
        if name == "_via_img_metadata" and isinstance(value, dict):
            yield from ((line, image) for image in value.values())
        elif not name.startswith("_via_"):
            yield line, value


def _row(drawn: Drawing, image: Any) -> AnnotationRow:
    name = fields.path(fields.mapping(image, "it").get("filename"), "`filename`")
    regions, objects = image.get("regions"), []
    for region in (
        regions.values() if isinstance(regions, dict) else fields.listed(regions, "`regions`")
    ):
        classes = _classes(fields.mapping(region, "a region").get("region_attributes"), True)
        shape = fields.mapping(region.get("shape_attributes"), "`shape_attributes`")
        outline = _outline(shape)
        for label in classes or ["object"]:
            objects += (
                drawn.outlined(label, outline)
                if outline
                else drawn.left_out(str(shape.get("name")))
            )
    labels = (
        _classes(image.get("file_attributes"), False) if "labels" in drawn.options.include else []
    )
    return AnnotationRow(name, labels=tuple(labels), objects=tuple(objects))


def _classes(attributes: Any, is_required: bool) -> list[str]:
    """Users name the attributes. A region's only one is its class, whatever it is called."""
    given = fields.mapping(attributes or {}, "a set of attributes")
    names = [name for name in given if _CLASS_ATTRIBUTE.fullmatch(name)]
    names = names or (list(given) if is_required else [])
    if names[1:]:
        raise ParseError(
            f"{' or '.join(names)} may be the class", "Call only that attribute `class`."
        )
    value = given[names[0]] if names else ""
    ticked = [key for key in value if value[key]] if isinstance(value, dict) else [value]
    return [fields.class_name(each, "a class") for each in ticked if each != ""]


def _outline(shape: dict[str, Any]) -> shapes.Outline | None:
    match shape.get("name"):
        case "rect":
            box = fields.members(shape, "x", "y", "width", "height")
            return shapes.rectangle(*fields.corners(box, "xywh"))
        case "circle":
            return shapes.ellipse(*fields.members(shape, "cx", "cy", "r", "r"))
        case "ellipse":
            radians = fields.number(shape.get("theta", 0), "`theta`")
            upright = shapes.ellipse(*fields.members(shape, "cx", "cy", "rx", "ry"))
            return shapes.turned(upright, math.degrees(radians))
        case "polygon" | "polyline" as kind:
            xs, ys = (fields.numbers(shape.get(f"all_points_{a}"), "a polygon") for a in "xy")
            if len(xs) != len(ys):
                raise ParseError(f"a polygon has {len(xs)} values of x, and {len(ys)} of y")
            points = list(zip(xs, ys, strict=True))
            if kind == "polygon" or _is_closed(points):
                return [float(value) for point in points for value in point]
    return None


def _is_closed(points: list[tuple[float, float]]) -> bool:
    """Whether a line ends near its start. People outline objects with VIA's polyline tool."""
    if len(points) < 4:
        return False
    length = sum(math.dist(*pair) for pair in itertools.pairwise(points))
    return math.dist(points[0], points[-1]) <= _WIDEST_GAP * length


FORMAT = AnnotationFormat(
    read_with(read), "JSON file with VIA's `regions`", signed(_SIGN, ".json"), is_last_resort=True
)
