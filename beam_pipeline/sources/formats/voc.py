"""Pascal VOC: an XML file for each image, and lists of the splits."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, Box
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources import annotation_files, join, pairing, paths
from beam_pipeline.sources.findings import Diagnostics, Finding
from beam_pipeline.sources.formats import AnnotationFormat, shapes
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.parsing import fields, xml_tree
from beam_pipeline.sources.parsing.fields import Fault
from beam_pipeline.sources.path_resolver import PathResolver, find_resolver
from beam_pipeline.sources.probe import InputProbe, first_text
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.tasks import ReadPlan, Task

_SIGN = re.compile(r"<annotation[\s>/]", re.IGNORECASE)


def find(probe: InputProbe) -> list[str]:
    """The folders of XML files."""
    folders = []
    for place in probe.places():
        files = probe.files(place, ".xml")
        if not files and paths.names_annotations(posixpath.basename(place)):
            files = [storage.join(place, name) for name in probe.files_below(place, ".xml")]
        if any(_SIGN.search(first_text(path)) for path in files[:3]):
            folders.append(place)
    if not folders and probe.options.input_format == "voc":
        names = {name.partition("/")[0] for name in probe.files_below(probe.root, ".xml")}
        is_beside = any(
            probe.is_sidecar(storage.join(probe.root, n))
            for n in probe.files_below(probe.root, ".xml")
        )
        return (
            [probe.root]
            if is_beside
            else sorted(storage.join(probe.root, n) for n in names if not n.endswith(".xml"))
        )
    return paths.outermost(folders)


def plan(probe: InputProbe, folders: list[str]) -> ReadPlan:
    options, resolvers, made = probe.options, {}, ReadPlan()
    for folder in folders:
        rows = [
            AnnotationRow(name[:-4], storage.join(folder, "*.xml"))
            for name in probe.files_below(folder, ".xml")
        ]
        split = paths.split_in(folder[len(probe.root) :] + "/")
        resolvers[folder] = resolver = find_resolver(probe, rows, split)
        lists = _lists(probe, folder)
        divided = annotation_files.splits_to_divide({name for _, name in lists}, options)
        made.tasks += [
            _ReadList(path, "" if name in divided else name, resolver, options)
            for path, name in lists
        ]
        made.image_folders.append(resolver.folder)
    sidecars = pairing.Sidecars(".xml", _Parser(options, resolvers).parse)
    describe = next((p.describe() for p in resolvers.values() if p.anywhere), pairing.at_its_path)
    made.tasks += pairing.with_sidecars(options, made.image_folders, describe, folders, sidecars)
    return made


def _lists(probe: InputProbe, folder: str) -> list[tuple[str, str]]:
    """`trainval.txt` repeats two other lists, and `cat_train.txt` is for another task."""
    home = paths.parent(folder) if paths.names_annotations(posixpath.basename(folder)) else folder
    sets = [storage.join(home, name) for name in probe.folders(home) if name.lower() == "imagesets"]
    inner = ["Segmentation", "Main"] if probe.options.class_masks else ["Main"]
    for place in [storage.join(each, name) for each in sets for name in inner] + sets:
        files = [(p, split_named(posixpath.basename(p)[:-4])) for p in probe.files(place, ".txt")]
        if lists := [(path, split) for path, split in files if split]:
            return lists
    return []


@dataclass(frozen=True)
class _ReadList(Task):
    path: str
    split: str
    resolver: PathResolver
    options: SourceOptions

    def run(self) -> Iterator[AnnotationRow]:
        for row in annotation_files.read_names(self.path, self.options):
            yield self.resolver.apply(row._replace(expects_more=True), self.split)


@dataclass(frozen=True)
class _Parser:
    options: SourceOptions
    resolvers: dict[str, PathResolver]

    def parse(self, file: Blob) -> Iterator[AnnotationRow | Finding]:
        folder = next((each for each in self.resolvers if paths.is_inside(file.uri, each)), None)
        root = xml_tree.parse(pairing.read_sidecar(file), file.uri) if folder else None
        if folder is None or root is None or root.tag != "annotation":
            yield Diagnostics(ignored=Counter([".xml"]))
            return
        objects, sides = [], [root.findtext(f"size/{side}") for side in ("width", "height")]
        element, drawn = root, Drawing(self.options)
        try:
            declared = fields.declared_size(sides, binding=False)
            listed = root.findall("object") + root.findall("objects/object")
            for element in listed if self.options.wants_objects else ():
                objects += _instances(element, drawn)
        except Fault as fault:
            raise fault.at(file.uri, element.attrib["line"]) from None
        # The file's own name is the image's. `filename` is often stale.
        name = file.uri[paths.id_start(file.uri, folder) : -4]
        row = AnnotationRow(name, file.uri, objects=tuple(objects), declared=declared)
        join.check_size(row, len(objects), self.options)
        yield self.resolvers[folder].apply(row)
        yield from drawn.findings()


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
        raise Fault("the object has no <bndbox>")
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


FORMAT = AnnotationFormat(find, plan, "XML file with an <annotation>")
