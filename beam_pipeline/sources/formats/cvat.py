"""Reads the "CVAT for images" XML format: boxes, polygons, ellipses, masks and tags."""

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
from beam_pipeline.sources.formats.base import AnnotationFormat, has_signature, read_with
from beam_pipeline.sources.formats.parsing import fields, text, xml_tree
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import ScanNote, SourceMetadata

_SIGNATURE = re.compile(r"<annotations>\s*<(version|meta|image)\b")
# The whole file is parsed in memory.
_MAX_FILE_BYTES = 500_000_000
_CROWD_ATTRIBUTES = ("is_crowd", "iscrowd")


class _Part(NamedTuple):
    """One shape of an object that may consist of several."""

    # The shape's XML tag, such as "box" or "polygon".
    tag: str
    # The object that the shape would be on its own.
    as_object: Box


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    """Yields one row for each image in a CVAT file, then the declared classes and diagnostics."""
    root = _load(file, options)
    drawing = Drawing(options)
    uses_classes = False
    for image in root.findall("image"):
        row = _parse_image(image, file.path, drawing)
        if row.labels or row.objects:
            uses_classes = True
        yield row
    yield SourceMetadata.declaring(_declared_classes(root, file.path) if uses_classes else [])
    yield from drawing.diagnostics()


def _load(file: TextFile, options: SourceOptions) -> Element:
    """Returns the root element. Raises DataError if the file is too large or annotates a video."""
    path = file.path
    data = storage.read(path, 0, _MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise DataError(f"{path} is over 500 MB.\nExport its tasks one by one, or as COCO.")
    encoding = options.encoding or xml_tree.declared_encoding(data) or file.encoding
    root = xml_tree.parse(text.decode(data, path, encoding), path)
    if root.find("track") is not None:
        raise DataError(
            f"{path} is CVAT for video, whose tracks are not read.\nExport it as CVAT for images."
        )
    return root


def _parse_image(image: Element, path: str, drawing: Drawing) -> AnnotationRow:
    """Returns the row for an <image> element, whose tags become labels and shapes become objects.

    Raises DataError with the line of any element that is not valid.
    """
    labels = []
    # Shapes with the same label and group are the parts of one object.
    parts_by_object: dict[tuple[str, str], list[_Part]] = {}
    # An error is reported at the line of the element that is being parsed.
    element = image
    try:
        image_path = fields.path(image.get("name"), "`name`")
        size = fields.declared_size([image.get("width"), image.get("height")])
        for index, element in enumerate(image):
            if not element.get("label"):
                drawing.left_out("unlabelled")
            elif element.tag != "tag":
                for box in _parse_shape(element, size, drawing):
                    part = _Part(element.tag, box._replace(crowd=_is_crowd(element)))
                    key = box.label, _group_of(element, index)
                    parts_by_object.setdefault(key, []).append(part)
            elif "labels" in drawing.options.include:
                labels.append(fields.class_name(element.get("label"), "`label`"))
        element = image
        objects = tuple(map(_merge_parts, parts_by_object.values()))
    except ParseError as error:
        raise error.at(path, element.attrib["line"]) from None

    line = int(image.attrib["line"])
    return AnnotationRow(
        uri=image_path,
        origin=path,
        line=line,
        row=line,
        split=split_named(image.get("subset", "")),
        labels=tuple(labels),
        objects=objects,
        declared=size,
    )


def _declared_classes(root: Element, path: str) -> list[str]:
    """Returns the names of the labels that the file's <meta> element lists, in their order."""
    names = []
    for element in root.iterfind("meta//labels/label/name"):
        try:
            names.append(fields.class_name(element.text, "a label's name"))
        except ParseError as error:
            raise error.at(path, element.attrib["line"]) from None
    return names


def _group_of(element: Element, index: int) -> str:
    """Returns a shape's group, or a unique name if it has none. CVAT's group 0 means no group."""
    group = element.get("group_id", "")
    return f"shape {index}" if group in ("", "0") else group


def _is_crowd(element: Element) -> bool:
    for attribute in element.findall("attribute"):
        is_crowd_flag = attribute.get("name", "").lower() in _CROWD_ATTRIBUTES
        if is_crowd_flag and fields.boolean(attribute.text, "`is_crowd`"):
            return True
    return False


def _merge_parts(parts: list[_Part]) -> Box:
    """Returns one object for the shapes of a group.

    A box that is grouped with other shapes widens the object's box, but adds nothing to its mask.
    """
    if len(parts) == 1:
        return parts[0].as_object
    all_corners = [value for part in parts for value in part.as_object.box]
    mask_parts = [part for part in parts if part.tag != "box"] or parts
    return parts[0].as_object._replace(
        box=fields.bounds(all_corners),
        crowd=any(part.as_object.crowd for part in parts),
        mask=shapes.union([part.as_object.mask for part in mask_parts if part.as_object.mask]),
    )


def _parse_shape(element: Element, size: DeclaredSize | None, drawing: Drawing) -> list[Box]:
    """Returns a list with the shape's box, or an empty list if the shape is left out."""
    label = fields.class_name(element.get("label"), "`label`")
    attributes = element.attrib
    degrees = fields.number(attributes.get("rotation", 0), "`rotation`")
    match element.tag:
        case "box":
            outline = shapes.rectangle(
                *fields.named_numbers(attributes, "xtl", "ytl", "xbr", "ybr")
            )
        case "ellipse":
            outline = shapes.ellipse(*fields.named_numbers(attributes, "cx", "cy", "rx", "ry"))
        case "polygon":
            outline = fields.numbers(re.split("[;,]", attributes.get("points", "")), "`points`")
        case "mask" if size:
            left, top = map(round, fields.named_numbers(attributes, "left", "top"))
            patch = _decode_mask(attributes, drawing.options)
            return drawing.painted(label, patch, left, top, Size(size.width, size.height))
        case _:
            return drawing.left_out(element.tag)
    return drawing.outlined(label, shapes.rotated(outline, degrees))


def _decode_mask(attributes: dict[str, str], options: SourceOptions) -> np.ndarray:
    """Returns the pixels within a mask's box, which are true inside the object.

    CVAT's run lengths go along the rows of the box, and the first run is outside the object.
    """
    width, height = map(round, fields.named_numbers(attributes, "width", "height"))
    runs = [round(run) for run in fields.numbers(attributes.get("rle", "").split(","), "`rle`")]
    pixels = width * height
    has_negative = min(width, height, *runs) < 0
    if has_negative or sum(runs) != pixels or not 0 < pixels <= options.max_pixels:
        raise ParseError(f"the runs of a mask do not add up to its size of {width}x{height}")
    is_inside = np.arange(len(runs)) % 2 == 1
    return np.repeat(is_inside, runs).reshape(height, width)


FORMAT = AnnotationFormat(
    plan=read_with(read),
    looks_for="XML file with <annotations>",
    describes_many=has_signature(_SIGNATURE, ".xml"),
    is_last_resort=True,
)
