"""Finds files that look like annotations, but that the chosen plan does not read.

All such files cause a warning. Those that the data set seems to need stop the run instead.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator

from beam_pipeline import storage
from beam_pipeline.config.path_pattern import LABEL, names_in
from beam_pipeline.sample import image_formats
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources.formats import recognition
from beam_pipeline.sources.formats.base import Evidence
from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.formats.recognition import UNSUPPORTED_FORMATS
from beam_pipeline.sources.layout import folders, masks, roles
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.unexplained import LayoutError, Unexplained
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import OTHER, TEXT_KINDS, FileGroup
from beam_pipeline.sources.rows import extension, key_of
from beam_pipeline.sources.scan_result import (
    SPLIT_WITHOUT_IMAGES,
    UNREAD_LIST,
)
from beam_pipeline.stops import Way

_EXPORT_ADVICE = "Export the annotations as COCO, VOC, YOLO or a table."
# The kinds of file that may hold annotations, including some that no format reads.
_ANNOTATION_KINDS = (*TEXT_KINDS, ".mat", ".npy")
# Cameras, editors, maps and downloads leave these text files beside images. They annotate nothing.
_COMPANION_KINDS = (
    *(".xmp", ".aae", ".pp3", ".meta", ".import"),
    *(".tfw", ".jgw", ".pgw", ".prj"),
    *(".md5", ".sha256", ".url", ".license"),
)
_BOX_FILE = re.compile(r"(?i)(?<![a-z])(gt|truth|anno\w*|b?box(es)?)(?![a-z])")
_BOX_NUMBERS = 4
# Only its name can tell that a file of one of these kinds holds labels.
_BINARY_KINDS = (".mat", ".npy", ".xls", ".xlsx")
_LABEL_FILE = re.compile("(?i)label|anno|truth")
_FEW_FIGURES = 20
_SMALL_ARCHIVE_BYTES = 100_000
_BYTES_TO_TELL_TEXT = 1000
_MAX_FILES_TO_CHECK = 10
_MAX_FILES_IN_A_WARNING = 3
# The start of a file that annotates a large data set names at least this many images.
_MANY_IMAGES = 100
_WORD = re.compile(r"""[^\s"',;|<>#]+""")
_ID_COLUMN = re.compile("(?i)(id|no|nr|number|key)$")


def example_file(evidence: Evidence) -> str:
    """Returns the path of one file of the evidence, for use in a message."""
    if evidence.files:
        return evidence.files[0]
    return evidence.groups[0].files[0].uri


def images_alone(probe: InputProbe, example: str) -> list[Way]:
    """Returns the reading that ignores all annotation files, such as `example`.

    There is none if the input has masks, because that reading would take them for images.
    """
    if probe.is_file or masks.guess_masks(probe) != masks.MaskFinder():
        return []
    input_format = "folders" if folders.find_rule(probe).has_class_folders else "flat"
    return [Way(f"To read the images without {example}", {"input_format": input_format})]


def refuse_unsupported(probe: InputProbe, recognised: dict[str, Evidence]) -> None:
    """Raises LayoutError if any of the recognised formats is one that cannot be read."""
    unsupported = recognised.keys() & UNSUPPORTED_FORMATS.keys()
    if unsupported:
        name = min(unsupported)
        example = example_file(recognised[name])
        raise LayoutError(
            f"{example} is in the {name} format, which is not read.\n{_EXPORT_ADVICE}",
            images_alone(probe, example),
        )


def refuse_tables(probe: InputProbe) -> None:
    """Raises LayoutError if a table seems to name the images in a column with an unusual name."""
    tables = [
        file.uri
        for file in probe.files(".csv", ".tsv")
        if probe.roles.parse_path(paths.parent(file.uri)).is_usual_location
    ]
    for path in tables[:_MAX_FILES_TO_CHECK]:
        # Kaggle's sample submission names the test images, but holds no labels.
        if "submission" in path.lower() or path in probe.options.table:
            continue
        column = _column_of_image_stems(probe, path)
        if column:
            raise LayoutError(
                f"{path} seems to name the images in its column {column}.",
                [Way("To read that column", {"image_column": column}), *images_alone(probe, path)],
            )


def _column_of_image_stems(probe: InputProbe, path: str) -> str | None:
    """Returns the name of the first column whose values are the stems of images, or None."""
    lines = probe.head(path).replace("\r", "\n").split("\n")
    separator = delimited.separator_of(lines[0])
    header, *rows = (delimited.cells_of(line, separator) for line in lines)
    if len(header) < 2:
        return None
    # The last line may be cut off.
    rows = rows[:-1] or rows
    # The inventory knows only some of the images, so only a share of the values can match.
    known_images = sum(len(group.files) for group in probe.images)

    for index, name in enumerate(header):
        cells = {row[index] for row in rows if index < len(row) and row[index]}
        matches = sum(1 for cell in cells if key_of(cell) in probe.folders_by_key)
        expected_matches = len(cells) * known_images / max(1, probe.image_count)
        # Any table has small numbers, so a column of numbers must also be named like an id.
        may_hold_stems = _ID_COLUMN.search(name) or not all(map(str.isdecimal, cells))
        is_header = name and not delimited.names_image(name)
        if is_header and may_hold_stems and 2 * matches > expected_matches:
            return name
    return None


def warnings(probe: InputProbe, recognised: dict[str, Evidence], plan: ReadPlan) -> Iterator[str]:
    """Yields warnings about files that may be annotations or split lists, and are not read.

    These are files in a recognised format, files with the stems of images, and other likely files.
    """
    mappings = plan.sidecars.mappings if plan.sidecars else {}
    # These two keep track of what is neither read nor already named in a warning.
    accounted_files = plan.used | plan.excused
    groups_left = [group for group in probe.groups if (group.folder, group.kind) not in mappings]

    for name, evidence in recognised.items():
        unread = Evidence(
            files=[path for path in evidence.files if path not in accounted_files],
            groups=[group for group in evidence.groups if group in groups_left],
        )
        if unread.files or unread.groups:
            yield _unread_format_warning(name, unread, plan)
            accounted_files |= set(unread.files)
            groups_left = [group for group in groups_left if group not in unread.groups]

    groups_left = [group for group in groups_left if group.kind in _ANNOTATION_KINDS]
    paired = [group for group in groups_left if _pairs_with_images(probe, group, accounted_files)]
    if paired:
        count = sum(group.count for group in paired)
        yield (
            f"Files that have the stems of images were not read: {count:,}, such as "
            f"{paired[0].files[0].uri}. If they are annotations, see --line_format and --reader."
        )

    is_read_as_folders = plan.metadata.input_formats <= {"folders", "flat"}
    if is_read_as_folders:
        unpaired = [group for group in groups_left if group not in paired]
        suspects = _suspect_files(probe, unpaired, accounted_files)
        if suspects:
            examples = ", ".join(suspects[:_MAX_FILES_IN_A_WARNING])
            yield (
                f"Files not read as annotations or splits, such as {examples}. If they should be "
                "read, see --table and --reader."
            )
    else:
        unread_lists = _unread_held_out_lists(probe, plan, accounted_files)
        if unread_lists:
            split, path = unread_lists[0]
            yield (
                f"{path} may list the {split} images, and was not read. Use one annotation file "
                "for each split, or a table with a column for --split_column."
            )


def _unread_format_warning(name: str, unread: Evidence, plan: ReadPlan) -> str:
    """Returns a warning that counts a format's unread files, and gives advice or the reason."""
    count = len(unread.files) + sum(group.count for group in unread.groups)
    fact = f"Files in the {name} format were not read: {count:,}, such as {example_file(unread)}."
    if name in UNSUPPORTED_FORMATS:
        return f"{fact} {_EXPORT_ADVICE}"
    if name not in plan.metadata.input_formats:
        return f"{fact} To read them, set --input_format {name}."
    if unread.files:
        return f"{fact} To read one, give it as --input."
    return f"{fact} Their images are not there, or have closer files of the same stem."


def _suspect_files(
    probe: InputProbe, groups: list[FileGroup], accounted_files: set[str]
) -> list[str]:
    """Returns the groups' example files that may hold annotations and are not accounted for."""
    suspects = []
    for group in groups:
        for file in group.files:
            if file.uri not in accounted_files and _may_annotate(probe, file.uri):
                suspects.append(file.uri)
    return suspects


def _unread_held_out_lists(
    probe: InputProbe, plan: ReadPlan, accounted_files: set[str]
) -> list[tuple[str, str]]:
    """Returns the split and the path of each unread list such as `test.txt` or `val.txt`.

    A list does not count if a folder or a file that is read is already named for its split.
    """
    file_splits = {roles.read_name(posixpath.basename(path)).split for path in plan.used}
    covered_splits = {*probe.splits, *file_splits, TRAIN}
    lists = []
    for file in probe.files(".txt"):
        if file.uri in accounted_files:
            continue
        name = roles.read_name(posixpath.basename(file.uri)[: -len(".txt")])
        if not name.split or not name.is_plain or name.split in covered_splits:
            continue
        if not recognition.is_paired(probe, file.uri):
            lists.append((name.split, file.uri))
    return lists


def tally_splits(probe: InputProbe, plan: ReadPlan) -> None:
    """Tallies, in the plan's diagnostics, the splits that the input describes but the plan lacks.

    These are splits with an unread list of images, and splits with sidecar files but no images.
    """
    input = probe.options.input
    for split, path in _unread_held_out_lists(probe, plan, plan.used | plan.excused):
        if probe.roles.parse_path(paths.parent(path)).is_usual_location and _images_named_in(
            probe, path
        ):
            plan.diagnostics.tally(input, UNREAD_LIST, split, example=path)

    mappings = plan.sidecars.mappings if plan.sidecars else {}
    sidecar_kinds = {kind for _, kind in mappings}
    present_splits = {None, *probe.splits, *(mapping.split for mapping in mappings.values())}
    for group in probe.groups:
        if group.kind not in sidecar_kinds:
            continue
        folder = probe.roles.parse_path(group.folder)
        is_annotation_folder = folder.is_usual_location and roles.ANNOTATIONS in folder.kinds
        if is_annotation_folder and folder.split not in present_splits:
            plan.diagnostics.tally(input, SPLIT_WITHOUT_IMAGES, folder.split, example=group.folder)


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields unread files that seem to annotate the images of an input that is read as folders."""
    options = probe.options
    is_read_as_folders = plan.metadata.input_formats & {"folders", "flat"}
    is_stated = options.input_format != "auto" or options.class_masks or options.label_pattern
    if is_stated or options.table or not is_read_as_folders:
        return
    image_probe, _ = folders.without_masks(probe)
    if options.path_pattern:
        has_classes = LABEL in names_in(options.path_pattern)
    else:
        has_classes = folders.find_rule(image_probe).has_class_folders
    # A user who takes the labels from folders and leaves out boxes wants nothing from those files.
    if has_classes and not options.wants_objects:
        return

    sidecar = _unread_sidecar(image_probe, plan)
    if sidecar:
        yield Unexplained(
            f"Most images have a file with the same stem, such as {sidecar}. Those files may hold "
            "annotations, and are in no format that is read."
        )
    if has_classes:
        path = _unread_box_file(image_probe, plan)
    else:
        path = _unread_annotation_file(image_probe, plan)
    if path:
        seen = f"{path} seems to annotate the images, and is in no format that is read."
        yield Unexplained(seen, [Way("If it is a table", {"input_format": "table"})])
    archive = _archive_beside_figures(image_probe)
    if archive:
        yield Unexplained(
            f"{archive} is an archive, and is far larger than the few loose images beside it. An "
            "archive among loose images is not opened. To read it, give it as the input.",
            stop_name="loose_images",
            if_accepted="To read only the loose images",
        )


def _archive_beside_figures(probe: InputProbe) -> str | None:
    """Returns the largest archive, if the input's loose images are only a README's few figures."""
    archives = list(probe.files(".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"))
    if not archives or not 0 < probe.image_count <= _FEW_FIGURES:
        return None
    largest = max(archives, key=lambda file: file.size)
    image_bytes = sum(file.size for group in probe.images for file in group.files)
    return largest.uri if largest.size > max(2 * image_bytes, _SMALL_ARCHIVE_BYTES) else None


def _unread_sidecar(probe: InputProbe, plan: ReadPlan) -> str | None:
    """Returns an example if very many images, or most, have an unread file with their stem."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for group in probe.groups:
        if group.kind not in (*_ANNOTATION_KINDS, OTHER) or group in probe.images:
            continue
        for file in group.files:
            kind = extension(file.uri)
            is_unread = file.size and file.uri not in plan.used and kind not in _COMPANION_KINDS
            if is_unread and recognition.is_paired(probe, file.uri.removesuffix(kind) + ".txt"):
                counts[kind] += round(group.count / len(group.files))
                examples.setdefault(kind, file.uri)
    for kind, count in counts.most_common():
        if 2 * count <= probe.image_count and count <= _MANY_IMAGES:
            break
        # A binary file of an unknown kind is a camera's raw file or a recording, most likely.
        if kind in _ANNOTATION_KINDS or _is_text(examples[kind]):
            return examples[kind]
    return None


def _is_text(path: str) -> bool:
    return b"\0" not in storage.read(path, 0, _BYTES_TO_TELL_TEXT)


def _unread_annotation_file(probe: InputProbe, plan: ReadPlan) -> str | None:
    """Returns an unread file, where data sets keep theirs, that seems to describe most images."""
    for group in probe.groups:
        is_usual_location = probe.roles.parse_path(group.folder).is_usual_location
        if group.kind in _BINARY_KINDS and is_usual_location:
            for file in group.files:
                if _LABEL_FILE.search(posixpath.basename(file.uri)):
                    return file.uri
        if group.kind not in TEXT_KINDS or not is_usual_location:
            continue
        for file in sorted(group.files, key=lambda file: -file.size)[:_MAX_FILES_TO_CHECK]:
            is_suspect = file.uri not in plan.used and _may_annotate(probe, file.uri)
            if is_suspect and _describes_most_images(probe, file.uri):
                return file.uri
    return _unread_box_file(probe, plan)


def _unread_box_file(probe: InputProbe, plan: ReadPlan) -> str | None:
    """Returns one of the unread files that seem to hold boxes for most images, or None.

    Class folders often have other files beside them, so the evidence must be strong here. The files
    must be named for boxes, or be very many.
    """
    suspects = [
        file.uri
        for file in probe.files(".txt", ".csv", ".tsv")
        if file.uri not in plan.used and _BOX_FILE.search(posixpath.basename(file.uri))
    ]
    rows = {path: _count_box_rows(probe, path) for path in suspects[:_MAX_FILES_TO_CHECK]}
    if sum(rows.values()) > min(probe.image_count / 2, _MANY_IMAGES):
        return min(path for path in rows if rows[path])

    # Very many files of numbers annotate the images, even if they are not named after them.
    groups = [group for group in probe.groups if group.kind == ".txt"]
    if sum(group.count for group in groups) > max(probe.image_count / 4, _MANY_IMAGES):
        largest = max(groups, key=lambda group: group.count)
        path = max(largest.files, key=lambda file: file.size).uri
        if path not in plan.used and _count_box_rows(probe, path):
            return path
    return None


def _count_box_rows(probe: InputProbe, path: str) -> int:
    """Returns how many rows at a file's start have four numbers, and in a .txt file no words."""
    count = 0
    for line in probe.head(path).splitlines():
        words = _WORD.findall(line)
        numbers = sum(map(fields.is_number, words))
        if numbers >= _BOX_NUMBERS and (numbers == len(words) or extension(path) != ".txt"):
            count += 1
    return count


def _images_named_in(probe: InputProbe, path: str) -> set[str]:
    """Returns the words at the start of a file that have an image's extension or stem."""
    words = {posixpath.basename(word) for word in _WORD.findall(probe.head(path))}
    return {
        word
        for word in words
        if image_formats.has_image_name(word) or key_of(word) in probe.folders_by_key
    }


def _describes_most_images(probe: InputProbe, path: str) -> bool:
    """Returns whether the start of a file seems to describe most of the images, or very many."""
    lines = probe.head(path).strip().split("\n")
    if not any(len(_WORD.findall(line)) > 1 for line in lines):
        # A bare list of names has no labels to lose.
        return False
    is_table = path.lower().endswith((".csv", ".tsv"))
    if is_table and len(lines) >= min(probe.image_count, _MANY_IMAGES):
        # The table's rows may name their images in a way that is not understood.
        return True
    # Any file has small numbers, so they do not count even if images are named by numbers.
    names = [word for word in _images_named_in(probe, path) if not word.isdecimal()]
    return len(names) > min(probe.image_count / 2, _MANY_IMAGES)


def _pairs_with_images(probe: InputProbe, group: FileGroup, accounted_files: set[str]) -> bool:
    """Returns whether most of a group's unread, non-empty example files have an image's stem."""
    files = [file.uri for file in group.files if file.size and file.uri not in accounted_files]
    paired = [path for path in files if recognition.is_paired(probe, path)]
    return 2 * len(paired) > len(files)


def _may_annotate(probe: InputProbe, path: str) -> bool:
    """Returns whether a file of the input may hold annotations, judging by its name.

    A .txt file is often a README or a licence, so it needs a word such as "labels" or "train".
    """
    name = posixpath.basename(path).lower()
    if not paths.is_inside(path, probe.root) or "submission" in name:
        return False
    if not name.endswith(".txt"):
        return True
    words = re.findall("[a-z]+", name.removesuffix(".txt"))
    return any(word.split or word.kind for word in map(roles.read_name, words))
