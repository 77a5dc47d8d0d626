"""CVAT's own XML, for images: boxes, polygons, ellipses, masks and tags."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Box, DeclaredSize
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, read_with, signed
from beam_pipeline.sources.formats.parsing import fields, text, xml_tree
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import ScanNote, SourceMetadata

_SIGN = re.compile(r"<annotations>\s*<(version|meta|image)\b")
_LARGEST_FILE = 500_000_000
_CROWD_ATTRIBUTES = ("is_crowd", "iscrowd")


class _Shape(NamedTuple):
    """One part of an object. `drawn` is the object that it would be on its own."""

    tag: str
    drawn: Box


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    path = file.path
    if len(data := storage.read(path, 0, _LARGEST_FILE + 1)) > _LARGEST_FILE:
        raise DataError(f"{path} is over 500 MB.\nExport its tasks one by one, or as COCO.")
    encoding = options.encoding or xml_tree.declared_encoding(data) or file.encoding
    root, drawn = xml_tree.parse(text.decode(data, path, encoding), path), Drawing(options)
    if root.find("track") is not None:
        raise DataError(
            f"{path} is CVAT for video, whose tracks are not read.\nExport it as CVAT for images."
        )
    element, has_classes = root, False
    try:
        for image in root.findall("image"):
            element, line, labels = image, int(image.attrib["line"]), []
            groups: dict[tuple[str, str], list[_Shape]] = {}
            name = fields.path(image.get("name"), "`name`")
            size = fields.declared_size([image.get("width"), image.get("height")])
            for place, element in enumerate(image):
                if not element.get("label"):
                    drawn.left_out("unlabelled")
                elif element.tag != "tag":
                    for box in _objects(element, size, drawn):
                        shape = _Shape(element.tag, box._replace(crowd=_is_crowd(element)))
                        groups.setdefault((box.label, _group(element, place)), []).append(shape)
                elif "labels" in options.include:
                    labels.append(fields.class_name(element.get("label"), "`label`"))
            element = image
            objects = [_as_one(parts) for parts in groups.values()]
            has_classes |= bool(labels or objects)
            split = split_named(image.get("subset", ""))
            yield AnnotationRow(name, path, line, line, split, tuple(labels), tuple(objects), size)
        declared = []
        for element in root.iterfind("meta//labels/label/name") if has_classes else ():
            declared.append(fields.class_name(element.text, "a label's name"))
    except ParseError as parse_error:
        raise parse_error.at(path, element.attrib["line"]) from None
    yield SourceMetadata.declaring(declared)
    yield from drawn.scan_result()


def _group(element: Element, place: int) -> str:
    """Returns what the shapes of one object share. CVAT's group 0 is no group."""
    group = element.get("group_id", "")
    return f"shape {place}" if group in ("", "0") else group


def _is_crowd(element: Element) -> bool:
    return any(
        fields.truth(each.text, "`is_crowd`")
        for each in element.findall("attribute")
        if each.get("name", "").lower() in _CROWD_ATTRIBUTES
    )


def _as_one(parts: list[_Shape]) -> Box:
    """Joins the shapes of a group. A box that is grouped with an outline adds no pixels to it."""
    if len(parts) == 1:
        return parts[0].drawn
    outlines = [part for part in parts if part.tag != "box"] or parts
    return parts[0].drawn._replace(
        box=fields.bounds([edge for part in parts for edge in part.drawn.box]),
        crowd=any(part.drawn.crowd for part in parts),
        mask=shapes.union([part.drawn.mask for part in outlines if part.drawn.mask]),
    )


def _objects(element: Element, size: DeclaredSize | None, drawn: Drawing) -> list[Box]:
    label, given = fields.class_name(element.get("label"), "`label`"), element.attrib
    degrees = fields.number(given.get("rotation", 0), "`rotation`")
    match element.tag:
        case "box":
            outline = shapes.rectangle(*fields.members(given, "xtl", "ytl", "xbr", "ybr"))
        case "ellipse":
            outline = shapes.ellipse(*fields.members(given, "cx", "cy", "rx", "ry"))
        case "polygon":
            outline = fields.numbers(re.split("[;,]", given.get("points", "")), "`points`")
        case "mask" if size:
            left, top = map(round, fields.members(given, "left", "top"))
            return drawn.painted(label, _patch(given, drawn.options), left, top, Size(*size[:2]))
        case _:
            return drawn.left_out(element.tag)
    return drawn.outlined(label, shapes.turned(outline, degrees))


def _patch(given: dict[str, str], options: SourceOptions) -> np.ndarray:
    """Its runs go along the rows of its box, and start outside the object."""
    width, height = map(round, fields.members(given, "width", "height"))
    runs = [round(run) for run in fields.numbers(given.get("rle", "").split(","), "`rle`")]
    if min(width, height, *runs) < 0 or not 0 < sum(runs) == width * height <= options.max_pixels:
        raise ParseError(f"the runs of a mask do not add up to its size of {width}x{height}")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)


FORMAT = AnnotationFormat(
    read_with(read), "XML file with <annotations>", signed(_SIGN, ".xml"), is_last_resort=True
)
