"""Reads COCO JSON: instances, captions, keypoints and panoptic segments."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Box, masks
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import JsonStream, Unread, is_list
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.shapes import MIN_POLYGON_VALUES
from beam_pipeline.sources.formats.table import is_json_table
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.masks import MaskFinder, find_masks, paired_masks
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.rows import AnnotationRow, extension
from beam_pipeline.sources.scan_result import SHAPE_LEFT_OUT, Diagnostics, ScanNote, SourceMetadata

_SIGNATURE = re.compile(r'\A\s*\{.*?"(images|annotations|categories)"\s*:\s*\[\s*\{', re.DOTALL)
# A file whose start is shorter than this and ends in a brace is taken to have been seen in full.
_SMALL_FILE_LENGTH = 50_000
# The official files are named `<kind>_<split>.json`. These kinds hold no ordinary instances.
_KINDS_WITHOUT_INSTANCES = ("captions", "person_keypoints", "stuff")
_MAX_REPEATED_NAME_WARNINGS = 3
# A number of up to 18 digits fits into an int64.
_INT64 = re.compile("[0-9]{1,18}")
# One run takes at most this many characters of compressed run lengths.
_LONGEST_RUN_TEXT = 8
# Up to this many objects wait in memory for the others of their images. A box takes 70 bytes.
_OBJECTS_TO_HOLD = 1_000_000

# These are well within `fields.LARGEST`. A larger number is left to the checks in `fields`.
_Float = Annotated[float, msgspec.Meta(gt=-1e9, lt=1e9)]
_Int = Annotated[int, msgspec.Meta(gt=-(10**9), lt=10**9)]

_pack_object = msgspec.msgpack.Encoder().encode
_unpack_objects = msgspec.msgpack.Decoder(tuple[Box, ...]).decode


class _PlainBox(msgspec.Struct, gc=False):
    """An annotation in the form that nearly all have, which the decoder itself can check.

    The polygons, which are most of the file, are not decoded. An annotation that does not fit these
    types, or that has a caption or segments, is decoded as a dict instead.
    """

    image_id: int
    category_id: int
    bbox: tuple[_Float, _Float, _Float, _Float]
    area: _Float = 0
    iscrowd: Literal[0, 1] = 0
    difficult: Literal[0] = 0
    computed_area: Literal[0] = 0
    caption: msgspec.UnsetType = msgspec.UNSET
    segments_info: msgspec.UnsetType = msgspec.UNSET


class _PlainInstance(_PlainBox, gc=False):
    """A plain annotation with its polygons or run lengths, for when masks are wanted."""

    segmentation: list[list[_Int | _Float]] | dict[str, Any] = []


class _Image(msgspec.Struct, gc=False):
    """An image, and those of its objects that are not yet in a row.

    An image's objects are scattered over the file. Packed end to end as MessagePack, they take a
    fifth of the memory of `Box` objects, and cause no cache misses in the later steps.
    """

    path: str
    object_count: int = 0
    packed_objects: bytearray = msgspec.field(default_factory=bytearray)

    def pop_objects(self) -> tuple[Box, ...]:
        """Returns the objects, and forgets them."""
        array_header = b"\xdd" + self.object_count.to_bytes(4)
        objects = _unpack_objects(array_header + self.packed_objects)
        self.object_count = 0
        self.packed_objects.clear()
        return objects


def _is_coco(probe: InputProbe, path: str) -> bool:
    """Tells from its extension and its first characters whether a file is COCO JSON."""
    if extension(path) != ".json":
        return False
    head = probe.head(path)
    if not _SIGNATURE.match(head) or is_json_table(probe, path):
        return False
    if '"images"' in head or '"annotations"' in head:
        return True
    # Label Studio's `notes.json` has only categories. A large file may show the rest further on.
    is_whole_file = head.rstrip().endswith("}") and len(head) < _SMALL_FILE_LENGTH
    return not is_whole_file


def _is_default_for(path: str) -> bool:
    return extension(path) == ".json" and not is_list(path)


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for reading the COCO files that hold what the user asked for.

    Official files that would add nothing, or would add a second set of classes, are left out.
    """
    options = probe.options
    files = evidence.files
    kinds = {path: posixpath.basename(path).rpartition("_")[0] for path in files}
    panoptic_files = {path for path in files if _is_panoptic(probe, path, kinds[path])}
    has_instances = any(
        path not in panoptic_files and kinds[path] not in _KINDS_WITHOUT_INSTANCES for path in files
    )
    # The file of keypoints has boxes too, which are needed if no other file has any.
    needs_person_boxes = options.wants_objects and {"instances", "panoptic"}.isdisjoint(
        kinds.values()
    )
    is_kind_wanted = {
        "instances": options.wants_objects,
        "captions": "captions" in options.include,
        "person_keypoints": "keypoints" in options.include or needs_person_boxes,
        "panoptic": options.wants_objects and not has_instances,
        "stuff": False,
    }
    kinds |= dict.fromkeys(panoptic_files, "panoptic")
    chosen = [path for path in files if is_kind_wanted.get(kinds[path], True)] or files

    read_plan = annotation_files.plan_files(probe, chosen, read)
    for path in set(files) - set(chosen):
        read_plan.excused.add(path)
        if kinds[path] in ("panoptic", "stuff"):
            cause = "its classes are a set of their own. To read it, give it as --input"
            read_plan.skip_file(path, cause)
    used_panoptic_files = sorted(read_plan.used & panoptic_files)
    if used_panoptic_files:
        read_plan.masks = _find_panoptic_pngs(probe, used_panoptic_files, read_plan.image_folders)
    return read_plan


def _is_panoptic(probe: InputProbe, path: str, kind: str) -> bool:
    # The start of a large file may show only its images, and then only the file's name tells.
    return '"segments_info"' in probe.head(path) or kind.startswith("panoptic")


def _find_panoptic_pngs(
    probe: InputProbe, files: list[str], image_folders: list[str]
) -> MaskFinder:
    """Returns the finder of the PNGs that belong to panoptic files.

    They lie in --class_masks, or else in the folder `x` for `x.json`. Raises DataError if masks are
    wanted and such a folder is empty or missing.
    """
    if probe.options.class_masks:
        return find_masks(probe, probe.options.class_masks, image_folders)
    folders = [path.removesuffix(extension(path)) for path in files]
    if "masks" not in probe.options.include:
        # The PNGs are not read, but they must not be taken for images either.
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
    """Yields rows for the images and their annotations, then the file's metadata and diagnostics.

    The file is streamed twice, because its lists may come in any order: first for the images and
    categories, then for the annotations. Image names are held in memory, and so is a bounded number
    of objects, because one row for all objects of an image is much cheaper than a row for each.
    """
    path = source.path
    parser = _FileParser(path, options)

    unseen = {"images", "categories"}
    for name, items in _top_level_lists(source, annotations=Unread):
        if name == "images":
            yield from parser.parse_items(name, items, parser.add_image)
        elif name == "categories":
            yield from parser.parse_items(name, items, parser.add_category)
        unseen.discard(name)
        if not unseen:
            break
    if "images" in unseen:
        raise DataError(
            f"{path} has no `images` list, so it is not a COCO file.\n"
            "If each image has a file of its own, as in LabelMe, give the folder. Otherwise, "
            "export the annotations as COCO, or as a table in CSV or JSONL."
        )

    for name, items in _top_level_lists(source, images=Unread, annotations=_plain_type(options)):
        if name == "annotations":
            yield from parser.parse_items(name, items, parser.add_annotation)
    yield parser.metadata()
    yield parser.diagnostics()


def _plain_type(options: SourceOptions) -> Any:
    """Returns the type that holds all that is wanted of an ordinary annotation."""
    if "keypoints" in options.include or not options.wants_objects:
        return Any
    return _PlainInstance if "masks" in options.include else _PlainBox


def _top_level_lists(
    source: TextFile, **item_types: Any
) -> Iterator[tuple[str, Iterator[tuple[int, Any]]]]:
    with source.opened() as stream:
        yield from JsonStream(stream, source.path).members(item_types)


class _FileParser:
    """A parser for one COCO file. It must get all images and categories before any annotation."""

    def __init__(self, path: str, options: SourceOptions) -> None:
        self._path = path
        self._options = options
        self._box_format = options.box_format or "xywh"
        self._is_relative = options.box_units == "fractions"
        # Ids are held as text, because files mix 1 and "1".
        self._image_by_id: dict[str, _Image] = {}
        self._image_by_path: dict[str, _Image] = {}
        self._class_by_id: dict[str, str] = {}
        # The keypoints of all categories form one list. This maps a name to its index in that list.
        self._keypoint_index_by_name: dict[str, int] = {}
        # For each category id, the indices of the category's keypoints in that list.
        self._keypoint_indices: dict[str, list[int]] = {}
        self._repairs: Counter[str] = Counter()
        self._row_count = 0
        # Whether any annotation that was read refers to a category.
        self._uses_classes = False
        self._images_with_objects: list[_Image] = []
        self._held_count = 0

    def parse_items(
        self,
        list_name: str,
        items: Iterable[tuple[int, Any]],
        parse: Callable[[Any, int], AnnotationRow | None],
    ) -> Iterator[AnnotationRow]:
        """Yields the rows for a list's items, and adds the item's location to any error."""
        for index, (line, item) in enumerate(items):
            try:
                if not isinstance(item, _PlainBox):
                    item = fields.as_dict(item, "it")
                row = parse(item, line)
            except ParseError as error:
                # The whole file is often one line, so the line number alone would not help.
                raise error.at(self._path, f"{line}, {list_name}[{index}]") from None
            if row:
                yield row
            if self._held_count >= _OBJECTS_TO_HOLD:
                yield from self._release_objects()
        yield from self._release_objects()

    def _release_objects(self) -> Iterator[AnnotationRow]:
        """Yields a row for each image with held objects. Such a row has no line of its own."""
        for image in self._images_with_objects:
            yield self._new_row(image.path, 0, objects=image.pop_objects(), is_gathered=True)
        self._images_with_objects = []
        self._held_count = 0

    def _new_row(self, uri: str, line: int, **values: Any) -> AnnotationRow:
        self._row_count += 1
        return AnnotationRow(uri, self._path, line, self._row_count, **values)

    def add_image(self, image: dict[str, Any], line: int) -> AnnotationRow:
        """Remembers an item of `images`, and returns a row with its size and id."""
        image_id = fields.name(image.get("id"), "`id`")
        image_path = fields.path(image.get("file_name") or image.get("coco_url"), "`file_name`")
        named = self._image_by_path.setdefault(image_path, _Image(image_path))
        first_path = self._image_by_id.setdefault(image_id, named).path
        if first_path != image_path:
            raise ParseError(
                f"{first_path} has the id {image_id} too", "Give each image its own id."
            )
        declared = fields.declared_size([image.get("width"), image.get("height")])
        source_id = int(image_id) if _INT64.fullmatch(image_id) else None
        return self._new_row(image_path, line, declared=declared, source_id=source_id)

    def add_category(self, category: dict[str, Any], line: int) -> None:
        """Remembers the name and the keypoints of an item of `categories`."""
        category_id = fields.name(category.get("id"), "`id`")
        name = fields.class_name(category.get("name"), "`name`")
        first_name = self._class_by_id.setdefault(category_id, name)
        if first_name != name:
            raise ParseError(f"{first_name} has the id {category_id} too", "Give each its own id.")
        if "keypoints" not in self._options.include:
            return

        raw_names = fields.as_list(category.get("keypoints"), "keypoints")
        names = [fields.name(raw_name, "a keypoint's name") for raw_name in raw_names]
        if len(set(names)) < len(names):
            raise ParseError("two of its keypoints have the same name")
        index_by_name = self._keypoint_index_by_name
        for keypoint in names:
            index_by_name.setdefault(keypoint, len(index_by_name))
        self._keypoint_indices[category_id] = [index_by_name[keypoint] for keypoint in names]

    def add_annotation(
        self, annotation: dict[str, Any] | _PlainBox, line: int
    ) -> AnnotationRow | None:
        """Holds the objects of an item of `annotations`, and returns a row for anything else in it.

        An unknown image gives a rejected row.
        """
        if isinstance(annotation, _PlainBox):
            image_id = str(annotation.image_id)
        else:
            image_id = fields.name(annotation.get("image_id"), "`image_id`")
        image = self._image_by_id.get(image_id)
        if image is None:
            stand_in = f"{posixpath.basename(self._path)}#image_id={image_id.replace('/', '_')}"
            detail = f"{self._path} annotates the image {image_id}, which is not in its `images`"
            return self._new_row(stand_in, line, problem=("missing", detail))

        if not isinstance(annotation, _PlainBox):
            row_fields = self._add_any_annotation(annotation, image)
            return self._new_row(image.path, line, **row_fields) if row_fields else None

        label = self._label_of(str(annotation.category_id))
        mask = ""
        if type(annotation) is _PlainInstance:
            mask = self._make_mask(annotation.segmentation, has_box=True)
        corners = fields.corners(annotation.bbox, self._box_format)
        self._hold_object(image, label, corners, annotation.area, annotation.iscrowd == 1, mask)
        return None

    def _add_any_annotation(self, annotation: dict[str, Any], image: _Image) -> dict[str, Any]:
        """Holds the wanted objects, and returns any captions or labels as fields of a row."""
        options = self._options
        if "segments_info" in annotation:
            segments = fields.as_list(annotation["segments_info"], "`segments_info`")
            if options.wants_objects:
                for segment in segments:
                    self._add_segment(segment, image)
            return {}

        row_fields: dict[str, Any] = {}
        if "caption" in annotation and "captions" in options.include:
            caption = fields.text(annotation["caption"], "`caption`")
            if caption:
                row_fields["captions"] = (caption,)
            else:
                self._repairs["empty_caption_left_out"] += 1
        if annotation.get("bbox") or annotation.get("segmentation") or annotation.get("keypoints"):
            if options.wants_objects:
                self._add_object(annotation, image)
        elif "bbox" in annotation:
            if options.wants_objects:
                self._repairs["object_left_out_without_area"] += 1
        elif "caption" not in annotation and "labels" in options.include:
            # A category without any shape labels the whole image.
            category_id = fields.name(annotation.get("category_id"), "`category_id`")
            row_fields["labels"] = (self._label_of(category_id),)
        return row_fields

    def _label_of(self, category_id: str) -> str:
        """Returns a category's name. In a file without categories, the id is the name."""
        self._uses_classes = True
        label = self._class_by_id.get(category_id)
        if label is None and self._class_by_id:
            raise ParseError(
                f"the category {category_id} is not in `categories`", "Add it, or correct the id."
            )
        return label or category_id

    def _add_segment(self, item: Any, image: _Image) -> None:
        """Holds the object of a panoptic segment, whose mask is an id in the image's PNG."""
        segment = fields.as_dict(item, "a segment")
        if not segment.get("bbox"):
            raise ParseError("a segment has no `bbox`")
        segment_id = round(fields.number(segment.get("id"), "a segment's `id`"))
        self._add_object(segment, image, masks.from_segment(segment_id))

    def _add_object(self, annotation: dict[str, Any], image: _Image, segment: str = "") -> None:
        """Holds an annotation's object. A missing box is made from the mask or the keypoints."""
        options = self._options
        wants_masks = "masks" in options.include
        wants_keypoints = "keypoints" in options.include
        category_id = fields.name(annotation.get("category_id"), "`category_id`")
        label = self._label_of(category_id)
        has_box = bool(annotation.get("bbox"))

        mask = ""
        if wants_masks or not has_box:
            mask = self._make_mask(_checked_segmentation(annotation.get("segmentation")), has_box)
        keypoints: tuple[float, ...] = ()
        if wants_keypoints or not has_box:
            keypoints = fields.keypoints(fields.numbers(annotation.get("keypoints"), "`keypoints`"))

        if has_box:
            numbers = fields.numbers(annotation["bbox"], "`bbox`")
            box_format = self._box_format
        else:
            numbers = masks.bounds(mask) if mask else _box_around_keypoints(keypoints)
            box_format = "xyxy"
            self._repairs["box_made_from_outline"] += 1

        area: float = 0
        raw_area = annotation.get("area")
        # `extract` marks an area that no annotator stated, so that it is computed again.
        is_stated = raw_area not in (None, "") and not annotation.get("computed_area")
        if is_stated and not self._is_relative:
            area = fields.number(raw_area, "`area`")
        is_crowd = fields.boolean(annotation.get("iscrowd"), "`iscrowd`")
        self._hold_object(
            image,
            label,
            fields.corners(numbers, box_format),
            area,
            is_crowd,
            mask=(segment or mask) if wants_masks else "",
            is_difficult=annotation.get("difficult") in (1, "1"),
            keypoints=self._in_shared_order(keypoints, category_id) if wants_keypoints else (),
        )

    def _hold_object(
        self,
        image: _Image,
        label: str,
        corners: tuple[float, ...],
        area: float,
        is_crowd: bool,
        mask: str,
        is_difficult: bool = False,
        keypoints: tuple[float, ...] = (),
    ) -> None:
        relative = self._is_relative
        known_area = area if area > 0 and not relative else None
        # These are the fields of a `Box`, in order.
        values = label, corners, relative, known_area, is_crowd, is_difficult, mask, keypoints
        if not image.object_count:
            self._images_with_objects.append(image)
        image.packed_objects += _pack_object(values)
        image.object_count += 1
        self._held_count += 1

    def _make_mask(
        self, segmentation: Sequence[Sequence[float]] | dict[str, Any], has_box: bool
    ) -> str:
        """Returns the mask for run lengths, or for a list of polygons."""
        if isinstance(segmentation, dict):
            mask = _parse_run_lengths(segmentation, self._options.max_pixels)
            return "" if has_box and _is_one_run(segmentation.get("counts")) else mask
        polygons = []
        for polygon in segmentation:
            if len(polygon) < MIN_POLYGON_VALUES:
                self._repairs["polygon_left_out"] += 1
            elif len(polygon) % 2:
                raise ParseError("a polygon has an odd number of values")
            else:
                polygons.append(polygon)
        # The compact form rounds to a fifth of a pixel. That is too coarse for fractions, and for
        # a mask from which the box is made.
        if not has_box or self._is_relative:
            return masks.from_polygons(polygons)
        return masks.from_pixel_polygons(polygons)

    def _in_shared_order(self, keypoints: tuple[float, ...], category_id: str) -> tuple[float, ...]:
        """Returns a category's keypoints at their indices in the list that all categories share.

        Gaps are filled with zeros. If the category declares no keypoints, they are returned as they
        are. Raises ParseError if it declares another number of them.
        """
        indices = self._keypoint_indices.get(category_id)
        if not keypoints or not indices:
            return keypoints
        if len(keypoints) != 3 * len(indices):
            raise ParseError(
                f"it has {len(keypoints) // 3} keypoints, and its category {len(indices)}"
            )
        shared = [0.0] * (3 * max(indices) + 3)
        for source, target in enumerate(indices):
            shared[3 * target : 3 * target + 3] = keypoints[3 * source : 3 * source + 3]
        return tuple(shared)

    def metadata(self) -> SourceMetadata:
        """Returns the file's keypoint names, and its classes if any annotation used a class."""
        metadata = SourceMetadata()
        if self._uses_classes:
            metadata = SourceMetadata.declaring(self._class_by_id.values())
            metadata.category_ids = {(name, key) for key, name in self._class_by_id.items()}
        if self._keypoint_index_by_name:
            metadata.keypoint_names = {tuple(self._keypoint_index_by_name)}
        return metadata

    def diagnostics(self) -> Diagnostics:
        """Returns the counts of repairs, and warnings about categories that share a name."""
        diagnostics = Diagnostics(repairs=self._repairs)
        if self._uses_classes:
            id_counts = Counter(self._class_by_id.values())
            repeated_names = [name for name, count in id_counts.items() if count > 1]
            for name in repeated_names[:_MAX_REPEATED_NAME_WARNINGS]:
                diagnostics.warnings.add(
                    f"{self._path} has several categories called {name!r}, which became one class. "
                    "If they differ, rename one."
                )
        without_area = self._repairs["object_left_out_without_area"]
        diagnostics.tally(self._options.input, SHAPE_LEFT_OUT, count=without_area)
        return diagnostics


def _is_one_run(counts: Any) -> bool:
    """Tells whether valid run lengths cover no pixel, as those of an object without a mask do."""
    return len(counts) <= _LONGEST_RUN_TEXT and len(masks.decode_runs(counts)) == 1


def parse_segmentation(value: Any, max_pixels: int) -> str:
    """Returns the mask for a `segmentation` with every digit kept, or "" for None."""
    shape = _checked_segmentation(value)
    if isinstance(shape, dict):
        return _parse_run_lengths(shape, max_pixels)
    if any(len(polygon) % 2 or not polygon for polygon in shape):
        raise ParseError("a polygon is not a list of points")
    return masks.from_polygons(shape)


def _checked_segmentation(value: Any) -> Sequence[Sequence[float]] | dict[str, Any]:
    """Returns one or more polygons as a list of lists of numbers, and run lengths as they are."""
    if isinstance(value, dict):
        return value
    polygons = fields.as_list(value, "`segmentation`")
    if polygons and not isinstance(polygons[0], list):
        polygons = [polygons]
    return [fields.numbers(polygon, "a polygon") for polygon in polygons]


def _parse_run_lengths(segmentation: dict[str, Any], max_pixels: int) -> str:
    """Returns the mask for COCO's run lengths, which are a list of numbers or a compressed text."""
    sides = fields.numbers(segmentation.get("size"), "the mask's `size`")
    if len(sides) != 2 or min(sides) < 1 or sides[0] * sides[1] > max_pixels:
        raise ParseError(f"the mask's `size` is {fields.show(sides)}, not a height and a width")
    height, width = sides
    counts = segmentation.get("counts")
    if not isinstance(counts, str):
        counts = [int(count) for count in fields.numbers(counts, "the mask's `counts`")]
    try:
        return masks.from_runs(Size(int(width), int(height)), counts)
    except ValueError as error:
        raise ParseError(f"the mask is damaged: {error}") from None


def _box_around_keypoints(keypoints: Sequence[float]) -> tuple[float, ...]:
    """Returns the box around the marked keypoints, or an empty box if none is marked."""
    marked: list[float] = []
    for x, y, visibility in zip(keypoints[::3], keypoints[1::3], keypoints[2::3], strict=True):
        if visibility:
            marked += (x, y)
    return fields.bounds(marked or [0, 0])


FORMAT = AnnotationFormat(
    plan=plan,
    looks_for="JSON file with `images` and `annotations`",
    describes_many=_is_coco,
    is_default_for=_is_default_for,
)
