"""Pascal VOC: an XML file for each image, and lists of the splits."""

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

_SIGN = re.compile(r"\s*(<.{0,2000}?)?<annotation[\s>/]", re.IGNORECASE | re.DOTALL)


def _is_voc(probe: InputProbe, path: str) -> bool:
    """Stanford Dogs' files have no extension."""
    return inventory.kind_of(path) in (".xml", inventory.OTHER) and bool(
        _SIGN.match(probe.head(path))
    )


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    if not (mappings := sidecars.pair(probe, evidence.groups, _image_in)):
        raise sidecars.no_images(evidence.groups)
    if probe.root in (folder for folder, _ in mappings) and not probe.images:
        # The input is the folder of annotations, and the lists lie beside it.
        for name in probe.folders(kit := paths.parent(probe.root)):
            if name.lower() == "imagesets":
                probe.include(storage.join(kit, name))
    made, lists = ReadPlan(), split_lists.find_lists(probe)
    split_lists.add_lists(made, probe, lists)
    parse = functools.partial(_parse, probe.options)
    made.add_sidecars(Sidecars(mappings, parse, split_lists.Unlisted.beside(lists)))
    made.needs_sidecars = probe.options.wants_objects
    return made


def _image_in(content: str) -> str | None:
    found = re.search(r"(?i)<filename>\s*(?:[^<]*[/\\])?([^<]*[^<\s])", content)
    return html.unescape(found[1]) if found else None


def _parse(options: SourceOptions, file: Blob, content: str) -> Iterator[AnnotationRow | ScanNote]:
    is_xml = inventory.kind_of(file.uri) == ".xml" or _SIGN.match(content)
    root = xml_tree.parse(content, file.uri) if is_xml else None
    if root is None or root.tag != "annotation":
        yield Diagnostics.ignoring(inventory.kind_of(file.uri), file.uri)
        return
    objects, sides = [], [root.findtext(f"size/{side}") for side in ("width", "height")]
    element, drawn = root, Drawing(options)
    try:
        declared = fields.declared_size(sides, binding=False)
        listed = root.findall("object") + root.findall("objects/object")
        for element in listed if options.wants_objects else ():
            objects += _instances(element, drawn)
    except ParseError as parse_error:
        raise parse_error.at(file.uri, element.attrib["line"]) from None
    yield AnnotationRow(_image_in(content) or "", objects=tuple(objects), declared=declared)
    yield from drawn.scan_result()


def _instances(element: Element, drawn: Drawing) -> list[Box]:
    """Mostly one. Some tools put several boxes under one name, and some save an empty object."""
    options = drawn.options
    if not "".join(element.itertext()).strip():
        return drawn.left_out("empty")
    label, found = fields.class_name(element.findtext("name"), "<name>"), []
    for box in element.findall("bndbox"):
        found.append(Box(label, tuple(_numbers(box, "xmin", "ymin", "xmax", "ymax"))))
    for outline in () if found else _outlines(element):
        drawn.note("box_made_from_outline")
        found += drawn.outlined(label, outline) or [Box(label, (0.0, 0.0, 0.0, 0.0))]
    if not found:
        raise ParseError("the object has no <bndbox>")
    difficult = fields.truth(element.findtext("difficult"), "<difficult>")
    relative = options.box_units == "fractions"
    return [each._replace(relative=relative, difficult=difficult) for each in found]


def _numbers(element: Element, *tags: str) -> list[float]:
    return [fields.number(element.findtext(tag), f"<{tag}>") for tag in tags]


def _outlines(element: Element) -> Iterator[shapes.Outline]:
    for box in element.findall("robndbox"):
        *centred, radians = _numbers(box, "cx", "cy", "w", "h", "angle")
        upright = shapes.rectangle(*fields.corners(centred, "cxcywh"))
        yield shapes.turned(upright, math.degrees(radians))
    for polygon in element.findall("polygon"):
        values = (each for each in polygon.iter() if re.fullmatch("[xy][0-9]*", each.tag))
        yield [fields.number(each.text, f"<{each.tag}>") for each in values]


FORMAT = AnnotationFormat(plan, "XML file with an <annotation>", describes_one=_is_voc)
