"""CVAT's own XML, for images: boxes, polygons, ellipses, masks and tags."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Box, DeclaredSize
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.findings import Finding, SourceMetadata
from beam_pipeline.sources.formats import AnnotationFormat, read_with, shapes, signed
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.parsing import fields, text, xml_tree
from beam_pipeline.sources.parsing.fields import Fault
from beam_pipeline.sources.parsing.text import TextFile
from beam_pipeline.sources.rows import AnnotationRow

_SIGN = re.compile(r"<annotations>\s*<(version|meta|image)\b")
_LARGEST_FILE = 500_000_000


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | Finding]:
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
            element, line, labels, objects = image, int(image.attrib["line"]), [], []
            name = fields.path(image.get("name"), "`name`")
            size = fields.declared_size([image.get("width"), image.get("height")])
            for element in image:
                if not element.get("label"):
                    drawn.left_out("unlabelled")
                elif element.tag != "tag":
                    objects += _objects(element, size, drawn)
                elif "labels" in options.include:
                    labels.append(fields.class_name(element.get("label"), "`label`"))
            has_classes |= bool(labels or objects)
            split = split_named(image.get("subset", ""))
            yield AnnotationRow(name, path, line, line, split, tuple(labels), tuple(objects), size)
        declared = []
        for element in root.iterfind("meta//labels/label/name") if has_classes else ():
            declared.append(fields.class_name(element.text, "a label's name"))
    except Fault as fault:
        raise fault.at(path, element.attrib["line"]) from None
    yield SourceMetadata.declaring(declared)
    yield from drawn.findings()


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
        raise Fault(f"the runs of a mask do not add up to its size of {width}x{height}")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)


FORMAT = AnnotationFormat(
    read_with(read), "XML file with <annotations>", signed(_SIGN, ".xml"), is_last_resort=True
)
