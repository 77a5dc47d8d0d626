"""Reads YOLO data sets, which have a text file of boxes or polygons for each image.

`yolo_yaml` reads the data set's optional YAML file, and `yolo_images` decides which images belong.
"""

import functools
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Box, masks
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.formats import yolo_images, yolo_yaml
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence, has_signature
from beam_pipeline.sources.formats.lists import plan_for_yaml
from beam_pipeline.sources.formats.parsing import box_line, fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.shapes import MIN_POLYGON_VALUES
from beam_pipeline.sources.formats.yolo_yaml import YoloSettings
from beam_pipeline.sources.layout import sidecars, split_lists
from beam_pipeline.sources.layout.class_names import given_class_names, read_names
from beam_pipeline.sources.layout.path_resolver import NoImagesError
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.sidecars import SidecarMapping, Sidecars
from beam_pipeline.sources.layout.unexplained import LayoutError
from beam_pipeline.sources.listing import inventory, paths
from beam_pipeline.sources.listing.inventory import FileGroup
from beam_pipeline.sources.rows import AnnotationRow, check_size, extension
from beam_pipeline.sources.scan_result import Diagnostics, ScanNote, SourceMetadata

_YAML_EXTENSIONS = (".yaml", ".yml")
_YAML_SIGNATURE = re.compile(r"""^[ \t{]*["']?(names|nc)["']?\s*:""", re.MULTILINE)
# Matches a line that starts with five numbers, which need not be valid YOLO.
_NUMBERS_SIGNATURE = re.compile(r"\A\s*[0-9.]+([ \t,]+[-+0-9.,eE]+){4}")
# The usual names of a file that lists the classes, in order of preference.
_CLASS_FILES = ("classes.txt", "labels.txt", "obj.names", "classes.names", "_darknet.labels")
_FOLDERS_TO_SEARCH_FOR_CLASSES = 8
# How many text files of a folder are looked at to tell whether the folder holds labels.
_FILES_TO_CHECK = 3
_LINES_TO_CHECK = 20

_starts_with_numbers = has_signature(_NUMBERS_SIGNATURE, ".txt")
_is_yaml_file = has_signature(_YAML_SIGNATURE, *_YAML_EXTENSIONS)

# Takes a label file and its text.
Parser = Callable[[Blob, str], Iterable[AnnotationRow | ScanNote]]


class LabelSet(NamedTuple):
    """What is known of a set's label files before they are parsed."""

    settings: YoloSettings
    mappings: dict[tuple[str, str], SidecarMapping]
    # For each folder of labels, the class names by number.
    names_by_folder: dict[str, dict[int, str]]


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for reading a YOLO set from its label files, split lists and YAML file.

    Raises NoImagesError if no label file has the stem of an image.
    """

    def make_parser(label_set: LabelSet) -> Parser:
        return _LabelParser(probe.options, label_set.settings, label_set.names_by_folder).parse

    if len(evidence.files) == 1 and not evidence.groups:
        plan_for_lists = plan_for_yaml(probe, evidence.files[0])
        if plan_for_lists:
            return plan_for_lists
    find_mappings = functools.partial(_label_mappings, probe, evidence)
    return plan_set(probe, evidence.files, find_mappings, make_parser)


def plan_set(
    probe: InputProbe,
    yaml_files: list[str],
    find_mappings: Callable[[list[str]], dict[tuple[str, str], SidecarMapping]],
    make_parser: Callable[[LabelSet], Parser],
) -> ReadPlan:
    """Returns the plan for a set that is laid out as YOLO's are, whatever its lines hold.

    `find_mappings` takes the folders that the YAML file declares, and finds the label files.
    Raises DataError if there are several YAML files.
    """
    options = probe.options
    read_plan = ReadPlan()
    settings = YoloSettings()
    if len(yaml_files) > 1:
        first, second = yaml_files[:2]
        raise DataError(f"Both {first} and {second} describe a YOLO set.\nGive one as --input.")
    if yaml_files:
        [yaml_path] = yaml_files
        settings = yolo_yaml.read_settings(probe, yaml_path)
        read_plan.use(probe.text(yaml_path))

    # Find the label files, and the images that belong to the set.
    declared_folders, lists = yolo_images.list_declared_paths(probe, settings)
    mappings = find_mappings(declared_folders)
    folder_splits = yolo_yaml.splits_with_folders(probe, options.image_root or probe.root)
    if not settings.split_by_path and folder_splits.isdisjoint(settings.stale_paths):
        lists = split_lists.find_lists(probe)
    split_lists.add_lists(read_plan, probe, lists)
    images = yolo_images.find_images(probe, settings, lists, list(mappings.values()))

    label_folders = [folder for folder, _ in mappings]
    if settings.names:
        names_by_folder = dict.fromkeys(label_folders, settings.names)
    else:
        names_by_folder = _read_class_files(probe, label_folders, read_plan)

    parse = make_parser(LabelSet(settings, mappings, names_by_folder))
    read_plan.row_of_image = images.row_of
    read_plan.add_sidecars(Sidecars(mappings, parse, images.includes))
    read_plan.needs_sidecars = options.wants_objects
    read_plan.metadata.keypoint_mirrors = settings.flip_idx
    if options.wants_objects:
        for names in names_by_folder.values():
            in_order = [names[number] for number in sorted(names)]
            read_plan.metadata.merge(SourceMetadata.declaring(in_order))

    warnings = read_plan.diagnostics.warnings
    warnings.update(_split_spelling_warnings(mappings.values()))
    warnings.update(settings.warnings)
    for split, stale_path in settings.stale_paths.items():
        if split not in folder_splits:
            warnings.add(f"The {split} images of the YAML file, {stale_path}, are not there.")
    return read_plan


def yaml_files_at_top(probe: InputProbe) -> list[str]:
    """Returns the YAML files with class names that lie where data sets keep their own files."""
    return sorted(
        file.uri
        for file in probe.files(*_YAML_EXTENSIONS)
        if probe.roles.parse_path(posixpath.dirname(file.uri)).is_usual_location
        and _is_yaml_file(probe, file.uri)
    )


def _is_label_file(probe: InputProbe, path: str) -> bool:
    """Returns whether at least half of a text file's first lines are YOLO's.

    If the user has named the format, any line of numbers will do, so that its fault is reported.
    """
    if extension(path) != ".txt":
        return False
    options = probe.options
    if options.input_format == "yolo" and _starts_with_numbers(probe, path):
        return True
    first_lines = probe.head(path).lstrip().split("\n", _LINES_TO_CHECK)[:_LINES_TO_CHECK]
    lines = filter(None, map(_split_line, first_lines))
    verdicts = [_is_label_line(cells, options.box_units == "pixels") for cells in lines]
    return any(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def _is_label_line(cells: list[str], in_pixels: bool) -> bool:
    """Returns whether the cells are a class number, and a box, a pose or a polygon."""
    if len(cells) < 5 or not all(map(fields.is_number, cells)):
        return False
    class_number, *values = (float(cell.replace(",", ".")) for cell in cells)
    if class_number < 0 or not class_number.is_integer():
        return False
    if len(values) == 5 and not 0 <= values[4] <= 1:
        return False
    if in_pixels:
        return len(values) <= 5 or len(values) % 2 == 0 or len(values) % 3 == 1
    return max(values[:4]) <= box_line.LARGEST_FRACTION


def _first_files(group: FileGroup) -> list[str]:
    return [file.uri for file in group.files if file.size][:_FILES_TO_CHECK]


def holds_labels(probe: InputProbe, group: FileGroup) -> bool:
    """Returns whether any of a group's first files has YOLO's lines."""
    return any(_is_label_file(probe, path) for path in _first_files(group))


def nearest_folder(path: str, folders: Collection[str]) -> str:
    """Returns the deepest of the folders that holds a file. One of them must."""
    folder = posixpath.dirname(path)
    while folder not in folders:
        folder = posixpath.dirname(folder)
    return folder


def _label_mappings(
    probe: InputProbe, evidence: Evidence, declared_folders: list[str]
) -> dict[tuple[str, str], SidecarMapping]:
    """Returns the mapping to its images for each folder of label files, by folder and kind.

    With a YAML file, text files in the expected folders count as labels even if empty or damaged.
    Raises NoImagesError if no label file has the stem of an image, and LayoutError if the files
    hold boxes in another format.
    """

    def may_hold_labels(group: FileGroup) -> bool:
        if group in evidence.groups:
            return True
        if group.kind != ".txt":
            return False
        if evidence.files and _is_label_folder(probe, group, declared_folders):
            return True
        return any(_starts_with_numbers(probe, path) for path in _first_files(group))

    def rank(group: FileGroup) -> tuple[bool, bool]:
        # If two folders have files for the same images, the one that ranks first is read.
        is_called_label = "label" in group.folder[len(probe.root) :].lower()
        return group not in evidence.groups, not is_called_label

    groups = sorted(filter(may_hold_labels, probe.groups), key=rank)
    mappings = sidecars.pair(probe, groups, declared=declared_folders)
    if not mappings:
        raise NoImagesError(
            f"No YOLO label file in {probe.root} has the stem of an image.\nEach image's labels "
            "belong in a .txt file of its name, beside it or in a folder such as `labels`."
        )
    mapped = [group for group in groups if (group.folder, group.kind) in mappings]
    if not any(group in evidence.groups or holds_labels(probe, group) for group in mapped):
        _refuse_other_boxes(probe, mapped)
    return mappings


def _is_label_folder(probe: InputProbe, group: FileGroup, declared_folders: list[str]) -> bool:
    """Returns whether a group lies in a `labels` folder or in one that the YAML file declares."""
    if "labels" in probe.roles.relative(group.folder).lower().split("/"):
        return True
    return any(paths.is_inside(group.folder, folder) for folder in declared_folders)


def _refuse_other_boxes(probe: InputProbe, groups: list[FileGroup]) -> None:
    """Raises LayoutError if groups without YOLO's lines have other lines that may be boxes."""
    options = probe.options
    if options.input_format != "auto" or not options.wants_objects:
        return
    for path in itertools.chain(*map(_first_files, groups)):
        line = next(box_line.split_lines(probe.head(path)), None)
        if line and line.has_box:
            raise LayoutError(
                f"{path}, line {line.number}: {fields.show(line.separator.join(line.cells))} is "
                "not YOLO's class number and fractions of the image. For other fields, give the "
                "set's folder and --line_format."
            )


def _split_spelling_warnings(mappings: Iterable[SidecarMapping]) -> Iterator[str]:
    """Yields a warning wherever folders such as `labels/val` and `images/valid` were paired."""
    for mapping in mappings:
        label_folder = mapping.folder
        image_folder = mapping.resolver.folder
        label_name = posixpath.basename(label_folder)
        image_name = posixpath.basename(image_folder)
        are_splits = split_named(label_name) and split_named(image_name)
        if are_splits and label_name.lower() != image_name.lower():
            yield (
                f"There is no {posixpath.dirname(label_folder)}/{image_name}, so the labels of "
                f"{image_folder} were taken from {label_folder}. If those labels belong to other "
                "images, rename that folder."
            )


def _read_class_files(
    probe: InputProbe, label_folders: list[str], read_plan: ReadPlan
) -> dict[str, dict[int, str]]:
    """Returns the class names by number for each folder of labels, and marks the files as used.

    A class file at the top of the input applies to all folders. Otherwise each folder may have its
    own, as labelImg writes them, and they need not agree. Without any, --class_names applies.
    """

    def find_class_file(*folders: str) -> str | None:
        for folder, name in itertools.product(folders, _CLASS_FILES):
            path = probe.find(folder, name, is_image=False)
            if path:
                return path
        return None

    @functools.cache
    def names_in(path: str | None) -> dict[int, str]:
        if not path:
            return dict(enumerate(given_class_names(probe.options)))
        read_plan.use(probe.text(path))
        return dict(enumerate(read_names(probe.text(path))))

    top_file = find_class_file(probe.root)
    if top_file:
        return {folder: names_in(top_file) for folder in label_folders}

    listed_files = probe.files(".txt", inventory.OTHER)
    other_folders = [
        posixpath.dirname(file.uri) for file in listed_files if file.uri.endswith(_CLASS_FILES)
    ]
    default_file = find_class_file(
        *label_folders[:_FOLDERS_TO_SEARCH_FOR_CLASSES],
        *other_folders[:_FOLDERS_TO_SEARCH_FOR_CLASSES],
    )
    file_by_folder = {}
    if default_file:
        file_name = posixpath.basename(default_file)
        for folder in label_folders:
            file_by_folder[folder] = probe.find(folder, file_name, is_image=False)
    return {
        folder: names_in(file_by_folder.get(folder) or default_file) for folder in label_folders
    }


@dataclass(frozen=True)
class _LabelParser:
    """A parser of label files, which is pickled for the workers."""

    options: SourceOptions
    settings: YoloSettings
    # For each folder of labels, the class names by number.
    names_by_folder: dict[str, dict[int, str]]

    def parse(self, file: Blob, content: str) -> Iterator[AnnotationRow | Diagnostics]:
        """Yields the row of one label file, and diagnostics if anything was repaired."""
        names = self.names_by_folder[nearest_folder(file.uri, self.names_by_folder)]

        objects: list[Box] = []
        repairs: Counter[str] = Counter()
        for number, line in enumerate(content.split("\n"), start=1):
            try:
                cells = _split_line(line)
                if cells:
                    objects.append(self.parse_object(cells, names, repairs))
            except ParseError as error:
                # The file may be a README. The join raises the error if an image has its stem.
                message = error.at(file.uri, number).message if self.options.wants_objects else ""
                yield AnnotationRow("", optional=True, parse_error=message)
                return
            check_size(AnnotationRow("its image", origin=file.uri), len(objects), self.options)

        if not self.options.wants_objects:
            yield AnnotationRow("")
            return
        yield AnnotationRow("", objects=tuple(objects))
        if repairs:
            yield Diagnostics(repairs=repairs)

    def parse_object(self, cells: list[str], names: dict[int, str], repairs: Counter[str]) -> Box:
        """Returns one line's object: a polygon, or a box that may have keypoints or a score."""
        include = self.options.include
        relative = self.options.box_units != "pixels"
        class_number = fields.number(cells[0], "the class")
        if class_number < 0 or not class_number.is_integer():
            raise ParseError(f"the class is {cells[0]}, not a whole number from 0")
        label = fields.class_by_number(int(class_number), names)
        values = [fields.number(cell, "a coordinate") for cell in cells[1:]]
        value_count = len(values)

        keypoint_count, values_per_keypoint = self.settings.keypoint_shape
        if value_count == 4 + keypoint_count * values_per_keypoint:
            keypoints: tuple[float, ...] = ()
            if "keypoints" in include:
                keypoints = _parse_keypoints(values[4:], values_per_keypoint)
            return Box(label, fields.corners(values[:4], "cxcywh"), relative, keypoints=keypoints)
        if keypoint_count:
            raise _wrong_count(value_count, f"{keypoint_count} keypoints after a box")

        if value_count == 5 and 0 <= values[4] <= 1:
            repairs["confidence_left_out"] += 1
            return Box(label, fields.corners(values[:4], "cxcywh"), relative)
        if _looks_like_keypoints(values):
            fix = f"Add `kpt_shape: [{(value_count - 4) // 3}, 3]` to the data set's YAML file."
            raise ParseError("it has a box and keypoints, and their number is not declared", fix)
        if value_count < MIN_POLYGON_VALUES or value_count % 2:
            raise _wrong_count(value_count, "cx cy w h, or a polygon")
        mask = masks.from_polygons([values]) if "masks" in include else ""
        return Box(label, fields.bounds(values), relative, mask=mask)


def parse_line(line: str, options: SourceOptions, keypoint_count: int) -> Box:
    """Returns the object in one line of a label file, with the class's number as its name."""
    cells = _split_line(line)
    if not cells:
        raise ParseError(f"{fields.show(line)} is not a line of a label file")
    parser = _LabelParser(options, YoloSettings(keypoint_shape=(keypoint_count, 3)), {})
    return parser.parse_object(cells, {}, Counter())


def _wrong_count(value_count: int, expected: str) -> ParseError:
    return ParseError(f"{value_count} numbers follow the class, which is not {expected}")


def _looks_like_keypoints(values: list[float]) -> bool:
    """Returns whether the values are a box followed by triples of x, y and visibility.

    A polygon in fractions never has a 2 among every third value and nowhere else.
    """
    visibilities = values[6::3]
    are_triples = len(values) % 3 == 1 and 2 in visibilities and set(visibilities) <= {0, 1, 2}
    return are_triples and max(values[4::3] + values[5::3]) < 2


def _split_line(line: str) -> list[str]:
    """Returns the cells of a line without its comment. Spaces or else commas separate them."""
    words = line.partition("#")[0].lstrip("\ufeff").split()
    match words:
        case []:
            return []
        case [only_word]:
            return only_word.split(",")
        case _:
            return [word.rstrip(",") for word in words]


def _parse_keypoints(values: list[float], values_per_keypoint: int) -> tuple[float, ...]:
    """Returns the keypoints as triples of x, y and visibility.

    If the file gives no visibilities, a point at the origin is taken to be unmarked.
    """
    if values_per_keypoint == 3:
        return fields.keypoints(values)
    triples: list[float] = []
    for x, y in zip(values[::2], values[1::2], strict=True):
        visibility = 2 if x > 0 or y > 0 else 0
        triples += (x, y, visibility)
    return fields.keypoints(triples)


FORMAT = AnnotationFormat(
    plan=plan,
    looks_for="YAML file with `names`, or label file",
    describes_many=_is_yaml_file,
    describes_one=_is_label_file,
    is_default_for=lambda path: extension(path) in _YAML_EXTENSIONS,
)
