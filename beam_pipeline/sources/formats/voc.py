"""Reads Pascal VOC data sets, which have an XML file for each image and lists of the splits."""

import functools
import html
import math
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, Box
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import fields, xml_tree
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.layout import sidecars, split_lists
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.sidecars import Sidecars
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import Diagnostics, ScanNote

_SIGNATURE = re.compile(r"\s*(<.{0,2000}?)?<annotation[\s>/]", re.IGNORECASE | re.DOTALL)


def _is_voc(probe: InputProbe, path: str) -> bool:
    # The annotation files of Stanford Dogs have no extension.
    if inventory.kind_of(path) not in (".xml", inventory.OTHER):
        return False
    return bool(_SIGNATURE.match(probe.head(path)))


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for reading the XML files and any split lists, such as `ImageSets/Main`."""
    mappings = sidecars.pair(probe, evidence.groups, _image_named_in)
    if not mappings:
        raise sidecars.no_images(evidence.groups)

    annotation_folders = {folder for folder, _ in mappings}
    if probe.root in annotation_folders and not probe.images:
        # The input is the folder of annotations itself, so the split lists lie beside it.
        parent = paths.parent(probe.root)
        for name in probe.folders(parent):
            if name.lower() == "imagesets":
                probe.include(storage.join(parent, name))

    read_plan = ReadPlan()
    lists = split_lists.find_lists(probe)
    split_lists.add_lists(read_plan, probe, lists)
    parse = functools.partial(_parse_file, probe.options)
    read_plan.add_sidecars(Sidecars(mappings, parse, split_lists.Unlisted.beside(lists)))
    read_plan.needs_sidecars = probe.options.wants_objects
    return read_plan


def _image_named_in(content: str) -> str | None:
    """Returns the file name in an XML text's <filename>, without its folder, or None."""
    match = re.search(r"(?i)<filename>\s*(?:[^<]*[/\\])?([^<]*[^<\s])", content)
    return html.unescape(match[1]) if match else None


def _parse_file(
    options: SourceOptions, file: Blob, content: str
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields the row and the diagnostics of one XML file. A file that is not VOC is ignored."""
    is_xml = inventory.kind_of(file.uri) == ".xml" or _SIGNATURE.match(content)
    root = xml_tree.parse(content, file.uri) if is_xml else None
    if root is None or root.tag != "annotation":
        yield Diagnostics.ignoring(inventory.kind_of(file.uri), file.uri)
        return

    drawing = Drawing(options)
    objects = []
    # An error is reported at the line of the element that is being parsed.
    element = root
    try:
        sides = [root.findtext("size/width"), root.findtext("size/height")]
        declared = fields.declared_size(sides, binding=False)
        if options.wants_objects:
            for element in root.findall("object") + root.findall("objects/object"):
                objects += _parse_object(element, drawing)
    except ParseError as error:
        raise error.at(file.uri, element.attrib["line"]) from None
    yield AnnotationRow(_image_named_in(content) or "", objects=tuple(objects), declared=declared)
    yield from drawing.diagnostics()


def _parse_object(element: Element, drawing: Drawing) -> list[Box]:
    """Returns the boxes of an <object>, which usually has one.

    Some tools put several boxes under one name, and some save an empty object.
    """
    if not "".join(element.itertext()).strip():
        return drawing.left_out("empty")
    label = fields.class_name(element.findtext("name"), "<name>")
    boxes = []
    for bndbox in element.findall("bndbox"):
        corners = _child_numbers(bndbox, "xmin", "ymin", "xmax", "ymax")
        boxes.append(Box(label, tuple(corners)))
    if not boxes:
        for outline in _outlines(element):
            drawing.count_repair("box_made_from_outline")
            # An outline with too few points becomes an empty box, which is dropped later.
            boxes += drawing.outlined(label, outline) or [Box(label, (0.0, 0.0, 0.0, 0.0))]
    if not boxes:
        raise ParseError("the object has no <bndbox>")
    difficult = fields.boolean(element.findtext("difficult"), "<difficult>")
    relative = drawing.options.box_units == "fractions"
    return [box._replace(relative=relative, difficult=difficult) for box in boxes]


def _child_numbers(element: Element, *tags: str) -> list[float]:
    return [fields.number(element.findtext(tag), f"<{tag}>") for tag in tags]


def _outlines(element: Element) -> Iterator[shapes.Outline]:
    """Yields the outline of each rotated box and each polygon of an <object>."""
    for rotated_box in element.findall("robndbox"):
        *centre_and_size, radians = _child_numbers(rotated_box, "cx", "cy", "w", "h", "angle")
        upright = shapes.rectangle(*fields.corners(centre_and_size, "cxcywh"))
        yield shapes.rotated(upright, math.degrees(radians))
    for polygon in element.findall("polygon"):
        coordinates = [child for child in polygon.iter() if re.fullmatch("[xy][0-9]*", child.tag)]
        yield [fields.number(child.text, f"<{child.tag}>") for child in coordinates]


FORMAT = AnnotationFormat(
    plan=plan,
    looks_for="XML file with an <annotation>",
    describes_one=_is_voc,
)
