"""COCO JSON: instances, captions, keypoints and panoptic segments."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Box, as_box, masks
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import JsonStream, Unread, is_list
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.masks import MaskFinder, find_masks, paired_masks
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.rows import AnnotationRow, extension
from beam_pipeline.sources.scan_result import SHAPE_LEFT_OUT, Diagnostics, ScanNote, SourceMetadata

_NO_INSTANCES = ("captions", "person_keypoints", "stuff")
_Result = TypeVar("_Result")
_SIGN = re.compile(r'\A\s*\{.*?"(images|annotations|categories)"\s*:\s*\[\s*\{', re.DOTALL)


_Number = Annotated[float, msgspec.Meta(gt=-fields.LARGEST, lt=fields.LARGEST)]


class _PlainBox(msgspec.Struct, gc=False):
    """An annotation as nearly all are written. Its polygons, most of the file, stay undecoded."""

    image_id: int
    category_id: int
    bbox: tuple[_Number, _Number, _Number, _Number]
    area: _Number = 0
    iscrowd: Literal[0, 1] = 0
    difficult: Literal[0] = 0
    caption: msgspec.UnsetType = msgspec.UNSET
    segments_info: msgspec.UnsetType = msgspec.UNSET


def _is_coco(probe: InputProbe, path: str) -> bool:
    """Label Studio's `notes.json` has only categories. A large file may not show the rest yet."""
    head = probe.head(path) if extension(path) == ".json" else ""
    is_whole = head.rstrip().endswith("}") and len(head) < 50_000
    return bool(_SIGN.match(head)) and not (
        is_whole and '"images"' not in head and '"annotations"' not in head
    )


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Leaves out the official files that would add nothing, or a second kind of class."""
    options, files = probe.options, evidence.files
    kinds = {path: posixpath.basename(path).rpartition("_")[0] for path in files}
    is_panoptic = {path: _is_panoptic(probe, path, kinds[path]) for path in files}
    has_instances = any(not is_panoptic[p] and kinds[p] not in _NO_INSTANCES for p in files)
    wanted = {
        "instances": options.wants_objects,
        "captions": "captions" in options.include,
        "person_keypoints": "keypoints" in options.include
        or (options.wants_objects and {"instances", "panoptic"}.isdisjoint(kinds.values())),
        "panoptic": options.wants_objects and not has_instances,
        "stuff": False,
    }
    kinds |= {path: "panoptic" for path in files if is_panoptic[path]}
    chosen = [path for path in files if wanted.get(kinds[path], True)] or files
    made = annotation_files.plan_files(probe, chosen, read)
    for path in set(files) - set(chosen):
        made.excused.add(path)
        if kinds[path] in ("panoptic", "stuff"):
            made.pass_over(
                path, "its classes are a set of their own. To read it, give it as --input"
            )
    if panoptic := sorted(path for path in made.used if is_panoptic[path]):
        made.masks = _panoptic_pngs(probe, panoptic, made.image_folders)
    return made


def _is_panoptic(probe: InputProbe, path: str, kind: str) -> bool:
    """A large file lists its images first, and then only its name tells."""
    return '"segments_info"' in probe.head(path) or kind.startswith("panoptic")


def _panoptic_pngs(probe: InputProbe, files: list[str], image_folders: list[str]) -> MaskFinder:
    """The PNGs of `x.json` are in the folder `x`."""
    if probe.options.class_masks:
        return find_masks(probe, probe.options.class_masks, image_folders)
    folders = [path.removesuffix(extension(path)) for path in files]
    if "masks" not in probe.options.include:
        return MaskFinder(tuple(folders))
    for path, folder in zip(files, folders, strict=True):
        probe.include(folder)
        if not probe.holds_anything(folder):
            raise DataError(
                f"The PNGs of the panoptic file {path} are not in {folder}.\n"
                "Point --class_masks at their folder, or take masks out of --include."
            )
    return paired_masks(probe, MaskFinder(tuple(folders)), folders[0], image_folders)


def read(source: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    """Two passes, as the lists come in any order. It holds the images' names, and no annotation."""
    path = source.path
    file = _File(path, options)
    missing = {"images", "categories"}
    for name, items in _lists(source, annotations=Unread):
        if name == "images":
            yield from _each(path, name, items, file.add_image)
        elif name == "categories":
            list(_each(path, name, items, file.add_category))
        missing.discard(name)
        if not missing:
            break
    if "images" in missing:
        raise DataError(
            f"{path} has no `images` list, so it is not a COCO file.\n"
            "Where each image has a file of its own, as in LabelMe, give the folder. Else export "
            "the annotations as COCO, or as a table in CSV or JSONL."
        )
    wants_only_boxes = {"boxes", "masks", "keypoints"}.intersection(options.include) == {"boxes"}
    shape = _PlainBox if wants_only_boxes else Any
    for name, items in _lists(source, images=Unread, annotations=shape):
        if name == "annotations":
            yield from _each(path, name, items, file.annotation)
    yield from file.scan_result()


def _lists(source: TextFile, **shapes: Any) -> Iterator[tuple[str, Iterator[tuple[int, Any]]]]:
    with source.opened() as stream:
        yield from JsonStream(stream, source.path).members(shapes)


def _each(
    path: str,
    name: str,
    items: Iterable[tuple[int, Any]],
    parse: Callable[[Any, int], _Result],
) -> Iterator[_Result]:
    for index, (line, item) in enumerate(items):
        try:
            yield parse(item if type(item) is _PlainBox else fields.mapping(item, "it"), line)
        except ParseError as parse_error:
            # The whole file is often one line.
            raise parse_error.at(path, f"{line}, {name}[{index}]") from None


class _File:
    def __init__(self, path: str, options: SourceOptions) -> None:
        self._path, self._options = path, options
        self._images: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._keypoint_names: dict[str, int] = {}
        # Where each category's keypoints stand among those of all categories.
        self._keypoint_places: dict[str, list[int]] = {}
        self._repairs: Counter[str] = Counter()
        self._rows = 0
        self._has_classes = False

    def _row(self, name: str, line: int, **values: Any) -> AnnotationRow:
        self._rows += 1
        return AnnotationRow(name, self._path, line, self._rows, **values)

    def add_image(self, image: dict[str, Any], line: int) -> AnnotationRow:
        key = fields.name(image.get("id"), "`id`")
        name = fields.path(image.get("file_name") or image.get("coco_url"), "`file_name`")
        if self._images.setdefault(key, name) != name:
            raise ParseError(
                f"{self._images[key]} has the id {key} too", "Give each image its own id."
            )
        declared = fields.declared_size([image.get("width"), image.get("height")])
        source_id = int(key) if re.fullmatch("[0-9]{1,18}", key) else None
        return self._row(name, line, declared=declared, source_id=source_id)

    def add_category(self, category: dict[str, Any], line: int) -> None:
        key = fields.name(category.get("id"), "`id`")
        name = fields.class_name(category.get("name"), "`name`")
        if self._names.setdefault(key, name) != name:
            raise ParseError(f"{self._names[key]} has the id {key} too", "Give each its own id.")
        if "keypoints" in self._options.include:
            known, names = (
                self._keypoint_names,
                fields.listed(category.get("keypoints"), "keypoints"),
            )
            points = [fields.name(point, "a keypoint's name") for point in names]
            if len(set(points)) < len(points):
                raise ParseError("two of its keypoints have the same name")
            self._keypoint_places[key] = [known.setdefault(each, len(known)) for each in points]

    def annotation(self, row: dict[str, Any] | _PlainBox, line: int) -> AnnotationRow:
        if isinstance(row, _PlainBox):
            image, label = (
                self._images.get(str(row.image_id)),
                self._names.get(str(row.category_id)),
            )
            if image and label:
                self._has_classes = True
                box = self._box(label, row.bbox, row.area, row.iscrowd == 1)
                self._rows += 1
                return AnnotationRow(image, self._path, line, self._rows, None, (), (box,))
            row = dict(msgspec.to_builtins(row), bbox=list(row.bbox))
        key = fields.name(row.get("image_id"), "`image_id`")
        if key not in self._images:
            name = f"{posixpath.basename(self._path)}#image_id={key.replace('/', '_')}"
            detail = f"{self._path} annotates the image {key}, which is not in its `images`"
            return self._row(name, line, problem=("missing", detail))
        return self._row(self._images[key], line, **self._content(row))

    def _content(self, row: dict[str, Any]) -> dict[str, Any]:
        include, content = self._options.include, dict[str, Any]()
        if "segments_info" in row:
            segments = fields.listed(row["segments_info"], "`segments_info`")
            wanted = segments if self._options.wants_objects else ()
            return {"objects": tuple(self._segment(fields.mapping(s, "a segment")) for s in wanted)}
        if "caption" in row and "captions" in include:
            caption = fields.text(row["caption"], "`caption`")
            content["captions"] = (caption,) if caption else ()
            self._repairs["empty_caption_left_out"] += not caption
        if row.get("bbox") or row.get("segmentation") or row.get("keypoints"):
            if self._options.wants_objects:
                content["objects"] = (self._instance(row),)
        elif "bbox" in row:
            self._repairs["object_left_out_without_area"] += self._options.wants_objects
        elif "caption" not in row and "labels" in include:
            content["labels"] = (self._class(row)[1],)
        return content

    def _class(self, row: dict[str, Any]) -> tuple[str, str]:
        key = fields.name(row.get("category_id"), "`category_id`")
        if self._names and key not in self._names:
            raise ParseError(
                f"the category {key} is not in `categories`", "Add it, or correct the id."
            )
        self._has_classes = True
        return key, self._names.get(key, key)

    def _segment(self, segment: dict[str, Any]) -> Box:
        if not segment.get("bbox"):
            raise ParseError("a segment has no `bbox`")
        number = round(fields.number(segment.get("id"), "a segment's `id`"))
        mask = masks.from_segment(number) if "masks" in self._options.include else ""
        return self._instance(segment)._replace(mask=mask)

    def _instance(self, row: dict[str, Any]) -> Box:
        options, (category, label) = self._options, self._class(row)
        has_box, area = bool(row.get("bbox")), row.get("area")
        mask = (
            self._mask(row.get("segmentation"), has_box)
            if "masks" in options.include or not has_box
            else ""
        )
        points: tuple[float, ...] = ()
        if "keypoints" in options.include or not has_box:
            points = fields.keypoints(fields.numbers(row.get("keypoints"), "`keypoints`"))
        if has_box:
            numbers, box_format = fields.numbers(row["bbox"], "`bbox`"), None
        else:
            numbers, box_format = masks.bounds(mask) if mask else _around(points), "xyxy"
            self._repairs["box_made_from_outline"] += 1
        area = (
            0
            if area in (None, "") or options.box_units == "fractions"
            else fields.number(area, "`area`")
        )
        is_crowd = fields.truth(row.get("iscrowd"), "`iscrowd`")
        return self._box(label, numbers, area, is_crowd, box_format)._replace(
            difficult=row.get("difficult") in (1, "1"),
            mask=mask if "masks" in options.include else "",
            keypoints=self._in_place(points, category) if "keypoints" in options.include else (),
        )

    def _box(
        self,
        label: str,
        numbers: Sequence[float],
        area: float,
        crowd: bool,
        form: str | None = None,
    ) -> Box:
        box = fields.corners(numbers, form or self._options.box_format or "xywh")
        relative = self._options.box_units == "fractions"
        known_area = area if area > 0 and not relative else None
        return as_box((label, box, relative, known_area, crowd, False, "", ()))

    def _mask(self, shape: Any, has_box: bool) -> str:
        if isinstance(shape, dict):
            return _run_lengths(shape, self._options.max_pixels)
        polygons = fields.listed(shape, "`segmentation`")
        if polygons and not isinstance(polygons[0], list):
            polygons = [polygons]
        kept = [fields.numbers(each, "a polygon") for each in polygons]
        kept = [each for each in kept if len(each) >= 6]
        if any(len(each) % 2 for each in kept):
            raise ParseError("a polygon has an odd number of values")
        self._repairs["polygon_left_out"] += len(polygons) - len(kept)
        is_exact = not has_box or self._options.box_units == "fractions"
        return masks.from_polygons(kept) if is_exact else masks.from_pixel_polygons(kept)

    def _in_place(self, points: tuple[float, ...], category: str) -> tuple[float, ...]:
        places = self._keypoint_places.get(category)
        if not points or not places:
            return points
        if len(points) != 3 * len(places):
            raise ParseError(f"it has {len(points) // 3} keypoints, and its category {len(places)}")
        spread = [0.0] * (3 * max(places) + 3)
        for index, place in enumerate(places):
            spread[3 * place : 3 * place + 3] = points[3 * index : 3 * index + 3]
        return tuple(spread)

    def scan_result(self) -> tuple[SourceMetadata, Diagnostics]:
        declared = SourceMetadata()
        if self._has_classes:
            declared = SourceMetadata.declaring(self._names.values())
            declared.category_ids = {(name, key) for key, name in self._names.items()}
        if self._keypoint_names:
            declared.keypoint_names = {tuple(self._keypoint_names)}
        twice = [name for name, ids in Counter(self._names.values()).items() if ids > 1]
        warnings = {
            f"{self._path} has several categories called {name!r}, which became one class. "
            "If they differ, rename one."
            for name in twice[:3] * self._has_classes
        }
        found = Diagnostics(repairs=+self._repairs, warnings=warnings)
        without_area = self._repairs["object_left_out_without_area"]
        found.tally(self._options.input, SHAPE_LEFT_OUT, count=without_area)
        return declared, found


def _run_lengths(shape: dict[str, Any], max_pixels: int) -> str:
    sides, counts = fields.numbers(shape.get("size"), "the mask's `size`"), shape.get("counts")
    if len(sides) != 2 or min(sides) < 1 or sides[0] * sides[1] > max_pixels:
        raise ParseError(f"the mask's `size` is {fields.show(sides)}, not a height and a width")
    if not isinstance(counts, str):
        counts = [int(count) for count in fields.numbers(counts, "the mask's `counts`")]
    try:
        return masks.from_runs(Size(int(sides[1]), int(sides[0])), counts)
    except ValueError as error:
        raise ParseError(f"the mask is damaged: {error}") from None


def _around(keypoints: Sequence[float]) -> tuple[float, ...]:
    triples = zip(keypoints[::3], keypoints[1::3], keypoints[2::3], strict=True)
    return fields.bounds([value for x, y, seen in triples if seen for value in (x, y)] or [0, 0])


FORMAT = AnnotationFormat(
    plan,
    "JSON file with `images` and `annotations`",
    _is_coco,
    is_default_for=lambda path: extension(path) == ".json" and not is_list(path),
)
