"""Reads a text file of boxes for each image by --line_format, and asks for it where it is missing.

Such a set is laid out as a YOLO set is, so `yolo` finds its images, splits and class names.
`parsing.box_line` reads a line, and `line_proposals` works out the formats to offer.
"""

import contextlib
import copy
import io
import itertools
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from PIL import ExifTags, Image

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources.formats import line_proposals, yolo
from beam_pipeline.sources.formats.line_proposals import Example
from beam_pipeline.sources.formats.parsing import box_line
from beam_pipeline.sources.formats.parsing.box_line import Line, LineReader
from beam_pipeline.sources.formats.parsing.fields import ParseError, show
from beam_pipeline.sources.layout import folders, roles, sidecars
from beam_pipeline.sources.layout.path_resolver import NoImagesError
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.sidecars import SidecarMapping
from beam_pipeline.sources.layout.unexplained import Unexplained
from beam_pipeline.sources.listing.inventory import OTHER, FileGroup
from beam_pipeline.sources.rows import AnnotationRow, check_size, extension, key_of

_FORMAT_NAME = "lines"
_KINDS = (".txt", ".csv", ".tsv")
# The formats that give images no boxes, and that are chosen where nothing better is recognised.
_FALLBACK_FORMATS = {"folders", "flat", "captions"}
# What a file's name may have beyond its image's stem, as in `gt_img_1.txt`.
_AFFIX = re.compile(r"(?i)^gt[-_]|[-_](gt|b?box(es)?|labels?|annotations?)$")
# So many files tell whether a group holds boxes. The sample of lines is taken from more files.
_FILES_PER_GROUP = 3
_FILES_TO_OPEN_PER_GROUP = 6
_FILES_TO_SAMPLE = 24
_LINES_PER_FILE = 40
_IMAGE_HEAD_BYTES = 256_000
# From this value on, an EXIF orientation swaps the width and the height.
_FIRST_SIDEWAYS_ORIENTATION = 5

_Mappings = dict[tuple[str, str], SidecarMapping]


def plan(probe: InputProbe) -> ReadPlan:
    """Returns the plan for an input whose text files have the fields of --line_format.

    Raises NoImagesError if no such file has the stem of an image.
    """
    options = probe.options
    line_format = str(options.line_format)

    def fits(group: FileGroup) -> bool:
        lines = _first_lines(probe, group)
        reader = LineReader.for_sample(line_format, lines, options)
        return any(map(reader.read_or_none, lines))

    def find_mappings(declared: list[str]) -> _Mappings:
        groups = _groups_with_boxes(probe)
        # A set may have been exported twice, as YOLO and in its own format.
        fitting = list(filter(fits, groups))
        if fitting:
            unfit = (group for group in groups if group not in fitting)
            groups = fitting + [group for group in unfit if not yolo.holds_labels(probe, group)]
        groups = _likeliest(probe, groups)
        mappings = _pair(probe, groups + _empty_groups(probe, groups), declared)
        if not mappings:
            raise NoImagesError(
                f"--line_format is for a text file of boxes for each image, and no such file in "
                f"{probe.root} has the stem of an image.\nIf the images lie elsewhere, set "
                "--image_root. If one file describes many images, drop --line_format."
            )
        return mappings

    def make_parser(label_set: yolo.LabelSet) -> yolo.Parser:
        files = _sample_files(probe, label_set.mappings)
        lines = [line for path, _ in files for line in _lines_of(probe, path)]
        reader = LineReader.for_sample(line_format, lines, options)
        return _FileParser(options, reader, label_set.names_by_folder).parse

    read_plan = yolo.plan_set(probe, yolo.yaml_files_at_top(probe), find_mappings, make_parser)
    read_plan.metadata.input_formats.add(_FORMAT_NAME)
    return read_plan


@dataclass(frozen=True)
class _FileParser:
    """A parser of files of boxes, which is pickled for the workers."""

    options: SourceOptions
    reader: LineReader
    # For each folder of such files, the class names by number.
    names_by_folder: dict[str, dict[int, str]]

    def parse(self, file: Blob, content: str) -> Iterator[AnnotationRow]:
        """Yields the row of one file."""
        folder = yolo.nearest_folder(file.uri, self.names_by_folder)
        stem = sidecars.stem_of(file.uri, folder, extension(file.uri))
        row = AnnotationRow(_without_affix(stem), origin=file.uri)
        objects = []
        for line in box_line.split_lines(content):
            try:
                objects.append(self.reader.read(line, self.names_by_folder[folder]))
            except ParseError as error:
                # The file may be a README. The join raises the error if an image has its stem.
                message = error.at(file.uri, line.number).message
                yield row._replace(
                    optional=True, parse_error=message if self.options.wants_objects else ""
                )
                return
            check_size(row, len(objects), self.options)
        yield row._replace(objects=tuple(objects) if self.options.wants_objects else ())


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields the evidence if the images have text files of boxes, and the plan reads no boxes."""
    options = probe.options
    is_stated = options.input_format != "auto" or options.line_format or options.label_pattern
    if is_stated or options.class_masks or probe.is_file or not options.wants_objects:
        return
    if not plan.metadata.input_formats <= _FALLBACK_FORMATS:
        return
    groups = [group for group in _groups_with_boxes(probe) if not yolo.holds_labels(probe, group)]
    try:
        mappings = _pair(probe, _likeliest(probe, groups), [])
    except DataError:
        return
    if not mappings:
        return
    file_count = sum(group.count for group in groups if (group.folder, group.kind) in mappings)
    rule = folders.find_rule(probe)
    if rule.has_class_folders and 2 * file_count <= rule.images:
        return

    files = _sample_files(probe, mappings)
    examples_by_file = list(storage.parallel_map(lambda file: _examples(probe, *file), files))
    examples = list(itertools.chain(*examples_by_file))
    if not examples:
        return
    readings = line_proposals.propose(examples, options.box_units)
    if not readings and "captions" in plan.metadata.input_formats:
        return
    path = next(path for (path, _), found in zip(files, examples_by_file, strict=True) if found)
    line = examples[0].line
    yield Unexplained(
        f"{path} seems to hold the boxes of an image, in lines that are not YOLO's, such as "
        f"{show(line.separator.join(line.cells))}. --line_format names their fields.",
        readings,
    )


def _without_affix(stem: str) -> str:
    folder, name = posixpath.split(stem)
    return posixpath.join(folder, _AFFIX.sub("", name))


def _example_files(probe: InputProbe, group: FileGroup) -> list[str]:
    """Returns a group's example files that are not empty, and first those with an image's stem."""

    def lacks_image(path: str) -> bool:
        stem = sidecars.stem_of(path, posixpath.dirname(path), group.kind)
        return probe.folders_by_key.keys().isdisjoint({key_of(stem), key_of(_without_affix(stem))})

    return sorted((file.uri for file in group.files if file.size), key=lacks_image)


def _lines_of(probe: InputProbe, path: str) -> list[Line]:
    return list(itertools.islice(box_line.split_lines(probe.head(path)), _LINES_PER_FILE))


def _first_files(probe: InputProbe, group: FileGroup) -> Iterator[list[Line]]:
    """Returns the lines of each of a group's first files that have more than a header."""
    paths = _example_files(probe, group)[:_FILES_TO_OPEN_PER_GROUP]
    files = filter(None, (_lines_of(probe, path) for path in paths))
    return itertools.islice(files, _FILES_PER_GROUP)


def _first_lines(probe: InputProbe, group: FileGroup) -> list[Line]:
    return list(itertools.chain(*_first_files(probe, group)))


def _text_groups(probe: InputProbe) -> list[FileGroup]:
    """Returns the groups that may be text, also for a folder's commonest unknown extension."""
    groups = [group for group in probe.groups if group.kind in _KINDS]
    image_folders = {group.folder for group in probe.images if group.kind == OTHER}
    for group in probe.groups:
        if group.kind == OTHER and group.folder not in image_folders:
            kinds = Counter(extension(file.uri) for file in group.files)
            groups += [_with_extension(group, kind) for kind, _ in kinds.most_common(1) if kind]
    return groups


def _with_extension(group: FileGroup, kind: str) -> FileGroup:
    return replace(group.part(lambda path: extension(path) == kind), kind=kind)


def _groups_with_boxes(probe: InputProbe) -> list[FileGroup]:
    """Returns the groups in which most lines of one of the first files have a box's numbers."""

    def has_boxes(group: FileGroup) -> bool:
        files = _first_files(probe, group)
        return any(2 * sum(line.has_box for line in lines) >= len(lines) for lines in files)

    groups = _text_groups(probe)
    return list(itertools.compress(groups, storage.parallel_map(has_boxes, groups)))


def _likeliest(probe: InputProbe, groups: list[FileGroup]) -> list[FileGroup]:
    """Returns the groups in folders such as `label_2` or `gt`, or all if there are no such folders.

    Other folders then hold other numbers for each image, as KITTI's `calib` does.
    """
    kinds = {roles.ANNOTATIONS, roles.MASKS}
    named = [group for group in groups if kinds & set(probe.roles.parse_path(group.folder).kinds)]
    return named or groups


def _empty_groups(probe: InputProbe, groups: list[FileGroup]) -> list[FileGroup]:
    """Returns the groups of the same kinds whose first files are empty, or have only a header."""
    kinds = {group.kind for group in groups}
    similar = []
    for group in _text_groups(probe):
        if group.kind in kinds and not _first_lines(probe, group):
            similar.append(group)
    return similar


def _pair(probe: InputProbe, groups: list[FileGroup], declared_folders: list[str]) -> _Mappings:
    """Finds the images of each group, by its files' stems or else by those without an affix."""
    probe = _with_splits_of(probe, groups)
    mappings = sidecars.pair(probe, groups, declared=declared_folders)
    candidates = []
    for group in groups:
        mapping = mappings.get((group.folder, group.kind))
        stems = sidecars.stems_of(group)
        names = [_without_affix(stem) for stem in stems]
        if not mapping and names != stems:
            mapping = sidecars.find_mapping(probe, group, names)
            mapping = mapping._replace(by_content=True) if mapping else None
        if mapping:
            candidates.append((group, mapping))
    return sidecars.closest_mappings(probe, candidates)


def _with_splits_of(probe: InputProbe, groups: list[FileGroup]) -> InputProbe:
    """Returns a probe for which a folder such as `Test_Task1_GT` belongs to the images' test split.

    Otherwise it could be matched to training images that have the same names.
    """
    image_splits = probe.splits
    splits = {}
    for group in groups:
        name = posixpath.basename(group.folder)
        split = roles.read_name(name).split
        if split and split in image_splits:
            splits[name] = split
    splits |= dict(probe.roles.splits)
    probe = copy.copy(probe)
    probe.roles = probe.roles._replace(splits=tuple(sorted(splits.items())))
    return probe


def _sample_files(probe: InputProbe, mappings: _Mappings) -> list[tuple[str, SidecarMapping]]:
    """Returns a few files with lines, taken in turn from the mapped groups, with their mappings."""
    files_by_group = [
        [(path, mappings[group.folder, group.kind]) for path in _example_files(probe, group)]
        for group in _text_groups(probe)
        if (group.folder, group.kind) in mappings
    ]
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*files_by_group)))
    files = list(itertools.islice(in_turn, _FILES_TO_SAMPLE))
    # `probe.head` caches what it reads.
    list(storage.parallel_map(probe.head, [path for path, _ in files]))
    return files


def _examples(probe: InputProbe, path: str, mapping: SidecarMapping) -> list[Example]:
    """Returns the lines of a file that may be boxes, each with the size of the file's image."""
    lines = [line for line in _lines_of(probe, path) if line.has_box]
    if not lines:
        return []
    name = sidecars.stem_of(path, mapping.folder, mapping.kind)
    if mapping.by_content:
        name = _without_affix(name)
    folder, name = posixpath.split(mapping.resolver.address(name)[0])
    if mapping.resolver.anywhere:
        folder = min(probe.folders_by_key.get(key_of(name), [folder]))
    width, height = _upright_size(probe.find(folder, name))
    return [Example(line, width, height) for line in lines]


def _upright_size(path: str | None) -> tuple[float, float]:
    """Returns the width and height from an image's header, or infinities if that cannot be read."""
    # Pillow raises errors of many types for a header that is damaged or cut off.
    with contextlib.suppress(Exception):
        if path:
            data = storage.read(path, 0, _IMAGE_HEAD_BYTES)
            Image.init()
            # `Image.open` would refuse a huge aerial image as a decompression bomb.
            open_header, _ = Image.OPEN[str(image_formats.format_of(data))]
            image = open_header(io.BytesIO(data), "")
            exif = image.getexif() if "exif" in image.info else Image.Exif()
            if exif.get(ExifTags.Base.Orientation, 1) >= _FIRST_SIDEWAYS_ORIENTATION:
                return image.height, image.width
            return image.size
    return math.inf, math.inf
