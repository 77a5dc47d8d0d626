"""YOLO: a text file of boxes or polygons for each image."""

import functools
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box, masks
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.formats import yolo_images, yolo_yaml
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence, signed
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.yolo_yaml import YoloSettings
from beam_pipeline.sources.layout import sidecars, split_lists
from beam_pipeline.sources.layout.class_names import given_class_names, read_names
from beam_pipeline.sources.layout.path_resolver import NoImagesError
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.sidecars import SidecarMapping, Sidecars
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.listing.inventory import FileGroup
from beam_pipeline.sources.rows import AnnotationRow, check_size, extension
from beam_pipeline.sources.scan_result import Diagnostics, SourceMetadata

_YAML = (".yaml", ".yml")
_YAML_SIGN = re.compile(r"""^[ \t{]*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_LABEL_SIGN = re.compile(r"\A\s*[0-9.]+([ \t,]+[-+0-9.,eE]+){4}")
_NAME_FILES = ("classes.txt", "labels.txt", "obj.names", "classes.names", "_darknet.labels")
_holds_labels = signed(_LABEL_SIGN, ".txt")


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    options, made, settings = probe.options, ReadPlan(), YoloSettings()
    if evidence.files[1:]:
        first, second = evidence.files[:2]
        raise DataError(f"Both {first} and {second} describe a YOLO set.\nGive one as --input.")
    for path in evidence.files:
        settings = yolo_yaml.read_settings(probe, path)
        made.use(probe.text(path))
    places, lists = yolo_images.open_places(probe, settings)
    mappings = _label_mappings(probe, evidence, places)
    at_hand = yolo_yaml.splits_at_hand(probe, options.image_root or probe.root)
    if not settings.places and at_hand.isdisjoint(settings.stale):
        lists = split_lists.find_lists(probe)
    split_lists.add_lists(made, probe, lists)
    images = yolo_images.find_images(probe, settings, lists, list(mappings.values()))
    folders = [folder for folder, _ in mappings]
    names = (
        dict.fromkeys(folders, settings.names)
        if settings.names
        else _names_of(probe, folders, made)
    )
    made.row_of_image = images.row
    made.add_sidecars(Sidecars(mappings, _Reader(options, settings, names).parse, images.has))
    made.needs_sidecars = options.wants_objects
    made.metadata.keypoint_mirrors = settings.flip_idx
    for each in names.values() if options.wants_objects else ():
        made.metadata.merge(SourceMetadata.declaring(each[n] for n in sorted(each)))
    made.diagnostics.warnings |= set(_other_spellings(mappings.values()))
    made.diagnostics.warnings |= settings.warnings | {
        f"The {split} images of the YAML file, {value}, are not there."
        for split, value in settings.stale.items()
        if split not in at_hand
    }
    return made


def _label_mappings(
    probe: InputProbe, evidence: Evidence, places: list[str]
) -> dict[tuple[str, str], SidecarMapping]:
    """Where the YAML file has its labels, text files are labels, be they empty or damaged."""
    groups = [
        group
        for group in probe.groups
        if group in evidence.groups
        or (group.kind == ".txt" and evidence.files and _may_be_labels(probe, group, places))
    ]
    groups.sort(key=lambda group: "label" not in group.folder[len(probe.root) :].lower())
    if not (mappings := sidecars.pair(probe, groups, declared=places)):
        raise NoImagesError(
            f"No YOLO label file in {probe.root} has the stem of an image.\nEach image's labels "
            "belong in a .txt file of its name, beside it or in a folder such as `labels`."
        )
    return mappings


def _may_be_labels(probe: InputProbe, group: FileGroup, places: list[str]) -> bool:
    is_named = "labels" in probe.roles.relative(group.folder).lower().split("/")
    return (
        is_named
        or any(paths.is_inside(group.folder, place) for place in places)
        or any(_holds_labels(probe, file.uri) for file in group.files[:3])
    )


def _other_spellings(mappings: Iterable[SidecarMapping]) -> Iterator[str]:
    for mapping in mappings:
        labels, images = mapping.folder, mapping.resolver.folder
        own, other = posixpath.basename(labels), posixpath.basename(images)
        if split_named(own) and split_named(other) and own.lower() != other.lower():
            yield (
                f"There is no {posixpath.dirname(labels)}/{other}, so the labels of {images} were "
                f"taken from {labels}. If they are others, rename that folder."
            )


def _names_of(probe: InputProbe, folders: list[str], made: ReadPlan) -> dict[str, dict[int, str]]:
    """labelImg keeps a list in each folder of labels, and they need not agree."""

    def first_in(*places: str) -> str | None:
        files = (probe.find(each, name, is_image=False) for each in places for name in _NAME_FILES)
        return next(filter(None, files), None)

    @functools.cache
    def names_in(path: str | None) -> dict[int, str]:
        if not path:
            return dict(enumerate(given_class_names(probe.options)))
        made.use(probe.text(path))
        return dict(enumerate(read_names(probe.text(path))))

    at_top = first_in(probe.root)
    seen = (f.uri for f in probe.files(".txt", inventory.OTHER) if f.uri.endswith(_NAME_FILES))
    usual = at_top or first_in(*folders[:8], *map(posixpath.dirname, itertools.islice(seen, 8)))
    own = (
        {}
        if at_top or not usual
        else {f: probe.find(f, posixpath.basename(usual), False) for f in folders}
    )
    return {folder: names_in(own.get(folder) or usual) for folder in folders}


@dataclass(frozen=True)
class _Reader:
    options: SourceOptions
    settings: YoloSettings
    # For each folder of labels.
    names: dict[str, dict[int, str]]

    def parse(self, file: Blob, content: str) -> Iterator[AnnotationRow | Diagnostics]:
        folder = posixpath.dirname(file.uri)
        while folder not in self.names:
            folder = posixpath.dirname(folder)
        objects, repairs = list[Box](), Counter[str]()
        for number, line in enumerate(content.split("\n"), start=1):
            try:
                if cells := _cells(line):
                    objects.append(self._instance(cells, self.names[folder], repairs))
            except ParseError as parse_error:
                # It may be a README. If an image has its stem, it is a label file.
                message = parse_error.at(file.uri, number).message * self.options.wants_objects
                yield AnnotationRow("", optional=True, parse_error=message)
                return
            check_size(AnnotationRow("its image", file.uri), len(objects), self.options)
        if not self.options.wants_objects:
            objects, repairs = [], Counter()
        yield AnnotationRow("", objects=tuple(objects))
        yield from [Diagnostics(repairs=repairs)] if repairs else ()

    def _instance(self, cells: list[str], names: dict[int, str], repairs: Counter[str]) -> Box:
        include, relative = self.options.include, self.options.box_units != "pixels"
        index = fields.number(cells[0], "the class")
        if index < 0 or not index.is_integer():
            raise ParseError(f"the class is {cells[0]}, not a whole number from 0")
        label = fields.class_by_number(int(index), names)
        values = [fields.number(cell, "a coordinate") for cell in cells[1:]]
        count, width = self.settings.keypoint_shape
        if len(values) == 4 + count * width:
            points = _keypoints(values[4:], width) if "keypoints" in include else ()
            return Box(label, fields.corners(values[:4], "cxcywh"), relative, keypoints=points)
        if not count and len(values) == 5 and 0 <= values[4] <= 1:
            repairs["confidence_left_out"] += 1
            return Box(label, fields.corners(values[:4], "cxcywh"), relative)
        if not count and _is_pose(values):
            fix = f"Add `kpt_shape: [{len(values[4:]) // 3}, 3]` to the data set's YAML file."
            raise ParseError("it has a box and keypoints, and their number is not declared", fix)
        if count or len(values) < 6 or len(values) % 2:
            expected = f"{count} keypoints after a box" if count else "cx cy w h, or a polygon"
            raise ParseError(f"{len(values)} numbers follow the class, which is not {expected}")
        mask = masks.from_polygons([values]) if "masks" in include else ""
        return Box(label, fields.bounds(values), relative, mask=mask)


def _is_pose(values: list[float]) -> bool:
    """No polygon in fractions has a 2 in every third place, and nowhere else."""
    flags = values[6::3]
    is_triples = len(values) % 3 == 1 and 2 in flags and set(flags) <= {0, 1, 2}
    return is_triples and max(values[4::3] + values[5::3]) < 2


def _cells(line: str) -> list[str]:
    cells = line.partition("#")[0].lstrip("\ufeff").split()
    return (
        [cell.rstrip(",") for cell in cells]
        if cells[1:]
        else "".join(cells).split(",") * bool(cells)
    )


def _keypoints(values: list[float], width: int) -> tuple[float, ...]:
    """Without a visibility, a point at the origin is one that was not marked."""
    if width == 2:
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [value for x, y in pairs for value in (x, y, 2 if x > 0 or y > 0 else 0)]
    return fields.keypoints(values)


FORMAT = AnnotationFormat(
    plan,
    "YAML file with `names`, or label file",
    signed(_YAML_SIGN, *_YAML),
    _holds_labels,
    lambda path: extension(path) in _YAML,
)
