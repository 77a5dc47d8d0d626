"""COCO JSON: instances, captions and keypoints."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Box, masks
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sources import annotation_files
from beam_pipeline.sources.findings import Diagnostics, Finding, SourceMetadata
from beam_pipeline.sources.formats import AnnotationFormat, vertex
from beam_pipeline.sources.parsing import fields, text
from beam_pipeline.sources.parsing.fields import Fault
from beam_pipeline.sources.parsing.json_stream import JsonStream, is_list
from beam_pipeline.sources.probe import InputProbe, first_text
from beam_pipeline.sources.rows import AnnotationRow, extension
from beam_pipeline.sources.tasks import ReadPlan

_Result = TypeVar("_Result")
_SIGN = re.compile(r'\A\s*\{.*?"(images|annotations|categories)"\s*:\s*\[\s*\{', re.DOTALL)
_MOST_FILES = 40


def find(probe: InputProbe) -> list[str]:
    files = [path for place in probe.places() for path in probe.files(place, ".json")]
    own = [path for path in files[:_MOST_FILES] if not probe.is_sidecar(path)]
    return [path for path in own if _is_coco(first_text(path))]


def _is_coco(head: str) -> bool:
    """Label Studio's `notes.json` has only categories. A large file may not show the rest yet."""
    is_whole = head.rstrip().endswith("}") and len(head) < 50_000
    return bool(_SIGN.match(head)) and not (
        is_whole and '"images"' not in head and '"annotations"' not in head
    )


def plan(probe: InputProbe, files: list[str]) -> ReadPlan:
    """Leaves out the official files that would add nothing, or a second kind of class."""
    options = probe.options
    kinds = {path: posixpath.basename(path).rpartition("_")[0] for path in files}
    wanted = {
        "instances": options.wants_objects,
        "captions": "captions" in options.include,
        "person_keypoints": "keypoints" in options.include
        or (options.wants_objects and "instances" not in kinds.values()),
        "panoptic": False,
        "stuff": False,
    }
    chosen = [path for path in files if wanted.get(kinds[path], True)] or files
    made = annotation_files.plan_files(probe, chosen, read)
    for path in set(files) - set(chosen):
        if kinds[path] in ("panoptic", "stuff"):
            made.diagnostics.warnings.add(
                f"{path} was not read: its classes are a set of their own."
            )
    return made


def read(path: str, options: SourceOptions) -> Iterator[AnnotationRow | Finding]:
    """Two passes, as the lists come in any order. It holds the images' names, and no annotation."""
    file = _File(path, options)
    missing = {"images", "categories"}
    for name, items in _lists(path):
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
    for name, items in _lists(path):
        if name == "annotations":
            yield from _each(path, name, items, file.annotation)
    yield from file.findings()


def _lists(path: str) -> Iterator[tuple[str, Iterator[tuple[int, Any]]]]:
    with text.opened(path) as file:
        yield from JsonStream(file, path).members()


def _each(
    path: str,
    name: str,
    items: Iterable[tuple[int, Any]],
    parse: Callable[[dict[str, Any], int], _Result],
) -> Iterator[_Result]:
    for index, (line, item) in enumerate(items):
        try:
            yield parse(fields.mapping(item, "it"), line)
        except Fault as fault:
            # The whole file is often one line.
            raise fault.at(path, f"{line}, {name}[{index}]") from None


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
            raise Fault(f"{self._images[key]} has the id {key} too", "Give each image its own id.")
        declared = fields.declared_size([image.get("width"), image.get("height")])
        source_id = int(key) if re.fullmatch("[0-9]{1,18}", key) else None
        return self._row(name, line, declared=declared, source_id=source_id)

    def add_category(self, category: dict[str, Any], line: int) -> None:
        key = fields.name(category.get("id"), "`id`")
        name = fields.class_name(category.get("name"), "`name`")
        if self._names.setdefault(key, name) != name:
            raise Fault(f"{self._names[key]} has the id {key} too", "Give each its own id.")
        if "keypoints" in self._options.include:
            known, names = (
                self._keypoint_names,
                fields.listed(category.get("keypoints"), "keypoints"),
            )
            points = [fields.name(point, "a keypoint's name") for point in names]
            if len(set(points)) < len(points):
                raise Fault("two of its keypoints have the same name")
            self._keypoint_places[key] = [known.setdefault(each, len(known)) for each in points]

    def annotation(self, row: dict[str, Any], line: int) -> AnnotationRow:
        key = fields.name(row.get("image_id"), "`image_id`")
        if key not in self._images:
            name = f"{posixpath.basename(self._path)}#image_id={key.replace('/', '_')}"
            detail = f"{self._path} annotates the image {key}, which is not in its `images`"
            return self._row(name, line, problem=("missing", detail))
        return self._row(self._images[key], line, **self._content(row))

    def _content(self, row: dict[str, Any]) -> dict[str, Any]:
        include, content = self._options.include, dict[str, Any]()
        if "segments_info" in row:
            raise Fault("it is a panoptic annotation", "Give --input the instances file.")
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
            raise Fault(f"the category {key} is not in `categories`", "Add it, or correct the id.")
        self._has_classes = True
        return key, self._names.get(key, key)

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
            box = fields.corners(
                fields.numbers(row["bbox"], "`bbox`"), options.box_format or "xywh"
            )
        else:
            box = masks.bounds(mask) if mask else _around(points)
            self._repairs["box_made_from_outline"] += 1
        relative = options.box_units == "fractions"
        area = None if area in (None, "") or relative else fields.number(area, "`area`")
        return Box(
            label,
            box,
            relative,
            area if area and area > 0 else None,
            fields.truth(row.get("iscrowd"), "`iscrowd`"),
            mask=mask if "masks" in options.include else "",
            keypoints=self._in_place(points, category) if "keypoints" in options.include else (),
        )

    def _mask(self, shape: Any, has_box: bool) -> str:
        if isinstance(shape, dict):
            return _run_lengths(shape, self._options.max_pixels)
        polygons = fields.listed(shape, "`segmentation`")
        if polygons and not isinstance(polygons[0], list):
            polygons = [polygons]
        kept = [fields.numbers(each, "a polygon") for each in polygons]
        kept = [each for each in kept if len(each) >= 6]
        if any(len(each) % 2 for each in kept):
            raise Fault("a polygon has an odd number of values")
        self._repairs["polygon_left_out"] += len(polygons) - len(kept)
        is_exact = not has_box or self._options.box_units == "fractions"
        return masks.from_polygons(kept) if is_exact else masks.from_pixel_polygons(kept)

    def _in_place(self, points: tuple[float, ...], category: str) -> tuple[float, ...]:
        places = self._keypoint_places.get(category)
        if not points or not places:
            return points
        if len(points) != 3 * len(places):
            raise Fault(f"it has {len(points) // 3} keypoints, and its category {len(places)}")
        spread = [0.0] * (3 * max(places) + 3)
        for index, place in enumerate(places):
            spread[3 * place : 3 * place + 3] = points[3 * index : 3 * index + 3]
        return tuple(spread)

    def findings(self) -> tuple[SourceMetadata, Diagnostics]:
        declared = SourceMetadata()
        if self._has_classes:
            declared = SourceMetadata.declaring(self._names.values())
            declared.category_ids = {(name, key) for key, name in self._names.items()}
        if self._keypoint_names:
            declared.keypoint_names = {tuple(self._keypoint_names)}
        return declared, Diagnostics(repairs=+self._repairs)


def _run_lengths(shape: dict[str, Any], max_pixels: int) -> str:
    sides, counts = fields.numbers(shape.get("size"), "the mask's `size`"), shape.get("counts")
    if len(sides) != 2 or min(sides) < 1 or sides[0] * sides[1] > max_pixels:
        raise Fault(f"the mask's `size` is {fields.show(sides)}, not a height and a width")
    if not isinstance(counts, str):
        counts = [int(count) for count in fields.numbers(counts, "the mask's `counts`")]
    try:
        return masks.from_runs(Size(int(sides[1]), int(sides[0])), counts)
    except ValueError as error:
        raise Fault(f"the mask is damaged: {error}") from None


def _around(keypoints: Sequence[float]) -> tuple[float, ...]:
    triples = zip(keypoints[::3], keypoints[1::3], keypoints[2::3], strict=True)
    return fields.bounds([value for x, y, seen in triples if seen for value in (x, y)] or [0, 0])


def _claims(path: str) -> bool:
    return extension(path) == ".json" and not (vertex.claims(path) or is_list(path))


FORMAT = AnnotationFormat(find, plan, "JSON file with `images` and `annotations`", _claims)
