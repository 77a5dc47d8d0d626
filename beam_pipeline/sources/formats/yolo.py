"""YOLO: a text file of boxes or polygons for each image. `yolo_layout` finds the files."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, Box, image_formats, masks
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources import annotation_files, join, pairing, paths
from beam_pipeline.sources.findings import Diagnostics, SourceMetadata
from beam_pipeline.sources.formats import AnnotationFormat, yolo_layout
from beam_pipeline.sources.formats.yolo_layout import Folder, YoloLayout
from beam_pipeline.sources.parsing import fields, text
from beam_pipeline.sources.parsing.fields import Fault
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.rows import AnnotationRow, FileEntry, extension
from beam_pipeline.sources.tasks import ReadPlan, Result

_NOT_LABELS = re.compile(r"classes|labels|(readme|licen[cs]e).*", re.IGNORECASE)


def plan(probe: InputProbe, evidence: list[str]) -> ReadPlan:
    layout, options = yolo_layout.read_layout(probe, evidence), probe.options
    made = ReadPlan(image_folders=[folder.images for folder in layout.folders])
    made.diagnostics.warnings |= set(layout.warnings)
    made.metadata.keypoint_mirrors = layout.flip_idx
    if options.wants_objects:
        made.metadata.merge(SourceMetadata.declaring(layout.names[n] for n in sorted(layout.names)))
    splits = [each.split for each in layout.folders] + [split for _, split, _ in layout.lists]
    reader = _Reader(
        options,
        options.image_root or probe.root,
        layout,
        annotation_files.splits_to_divide(set(splits), options),
    )
    labels = [folder.labels for folder in layout.folders]
    sidecars = pairing.Sidecars(".txt", reader.label_file)
    made.tasks += pairing.with_sidecars(options, made.image_folders, reader.image, labels, sidecars)
    for path, split, resolver in layout.lists:
        read = annotation_files.read_names
        made.tasks.append(
            annotation_files.ReadFile(read, path, reader.split(split), resolver, False, options)
        )
    return made


@dataclass(frozen=True)
class _Reader:
    options: SourceOptions
    root: str
    layout: YoloLayout
    divided: set[str | None]

    def split(self, name: str | None) -> str | None:
        return "" if name in self.divided else name

    def _row(self, uri: str, folder: Folder, origin: str = "") -> AnnotationRow:
        start = paths.id_start(uri, self.root)
        return AnnotationRow(
            uri, origin, split=self.split(folder.split), id_start=start, optional=folder.by_list
        )

    def image(self, file: Blob) -> Iterator[Result]:
        """An image without a label file has no objects."""
        yield FileEntry(file.uri, file, counted=True)
        for folder in self.layout.folders:
            if paths.is_inside(file.uri, folder.images) and image_formats.has_image_name(file.uri):
                yield self._row(file.uri, folder)

    def label_file(self, file: Blob) -> Iterator[Result]:
        folder = next((f for f in self.layout.folders if paths.is_inside(file.uri, f.labels)), None)
        name = posixpath.basename(file.uri)[:-4]
        is_other = _NOT_LABELS.fullmatch(name) or (split_named(name) and name.isalpha())
        is_list = any(file.uri == path for path, _, _ in self.layout.lists)
        # A name alone proves nothing: license_plate_1.txt and test.txt may hold boxes.
        if folder is None or is_list or (is_other and not yolo_layout.holds_labels(file.uri)):
            yield Diagnostics(ignored=Counter([".txt"]))
            return
        relative = file.uri[paths.id_start(file.uri, folder.labels) : -4]
        if folder.labels == folder.images:
            relative = yolo_layout.swapped(relative, "labels", "images")
        row = self._row(storage.join(folder.images, relative), folder, file.uri)
        objects: list[Box] = []
        repairs: Counter[str] = Counter()
        lines = (
            text.decode(pairing.read_sidecar(file)).split("\n")
            if self.options.wants_objects
            else []
        )
        for number, line in enumerate(lines, start=1):
            try:
                if cells := _cells(line):
                    objects.append(self._instance(cells, repairs))
            except Fault as fault:
                raise fault.at(file.uri, number) from None
            join.check_size(row, len(objects), self.options)
        yield row._replace(objects=tuple(objects))
        yield from [Diagnostics(repairs=repairs)] if repairs else ()

    def _instance(self, cells: list[str], repairs: Counter[str]) -> Box:
        include, relative = self.options.include, self.options.box_units != "pixels"
        index = fields.number(cells[0], "the class")
        if index < 0 or not index.is_integer():
            raise Fault(f"the class is {cells[0]}, not a whole number from 0")
        label = fields.class_by_number(int(index), self.layout.names)
        values = [fields.number(cell, "a coordinate") for cell in cells[1:]]
        count, width = self.layout.keypoint_shape
        if len(values) == 4 + count * width:
            points = _keypoints(values[4:], width) if "keypoints" in include else ()
            return Box(label, fields.corners(values[:4], "cxcywh"), relative, keypoints=points)
        if not count and len(values) == 5 and 0 <= values[4] <= 1:
            repairs["confidence_left_out"] += 1
            return Box(label, fields.corners(values[:4], "cxcywh"), relative)
        if not count and _is_pose(values):
            fix = f"Add `kpt_shape: [{len(values[4:]) // 3}, 3]` to the data set's YAML file."
            raise Fault("it has a box and keypoints, and their number is not declared", fix)
        if count or len(values) < 6 or len(values) % 2:
            expected = f"{count} keypoints after a box" if count else "cx cy w h, or a polygon"
            raise Fault(f"{len(values)} numbers follow the class, which is not {expected}")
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
    yolo_layout.find,
    plan,
    "YAML file with `names`, or label file",
    lambda path: extension(path) in yolo_layout.YAML,
)
