"""Finds files that look like annotations, and that the plan does not read.

All of them draw a warning. Those that the result seems to need are also tallied for `losses`.
"""

import posixpath
import re
from collections.abc import Iterator

from beam_pipeline.errors import DataError
from beam_pipeline.sample import image_formats
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources.formats import recognition
from beam_pipeline.sources.formats.base import Evidence
from beam_pipeline.sources.formats.parsing import delimited
from beam_pipeline.sources.formats.recognition import FOREIGN
from beam_pipeline.sources.layout import folders, masks, roles
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import TEXT_KINDS, FileGroup
from beam_pipeline.sources.rows import key_of
from beam_pipeline.sources.scan_result import (
    SPLIT_WITHOUT_IMAGES,
    UNREAD_FILE,
    UNREAD_LIST,
    UNUSED_MASK,
)

_EXPORT = "Export the annotations as COCO, VOC, YOLO or a table."
_WITHOUT = "To read the images alone, set --input_format folders."
_MOST_TABLES = 10
# The start of a file that annotates a large set names at least this many images.
_MANY_IMAGES = 100
_WORD = re.compile(r"""[^\s"',;|<>#]+""")


def example(evidence: Evidence) -> str:
    return evidence.files[0] if evidence.files else evidence.groups[0].files[0].uri


def refuse_foreign(seen: dict[str, Evidence]) -> None:
    for name in sorted(seen.keys() & FOREIGN.keys()):
        raise DataError(
            f"{example(seen[name])} is in the {name} format, which is not read.\n"
            f"{_EXPORT} {_WITHOUT}"
        )


def refuse_tables(probe: InputProbe) -> None:
    files = (
        f for f in probe.files(".csv", ".tsv") if probe.roles.place(paths.parent(f.uri)).is_near
    )
    for file in list(files)[:_MOST_TABLES]:
        if "submission" not in file.uri.lower() and (column := _image_column(probe, file.uri)):
            raise DataError(
                f"{file.uri} seems to name the images in its column {column}.\n"
                f"If so, set --image_column {column}. {_WITHOUT}"
            )


def _image_column(probe: InputProbe, path: str) -> str | None:
    """One with a name that says nothing, and values that are the stems of images."""
    lines = probe.head(path).replace("\r", "\n").split("\n")
    separator = delimited.separator_of(lines[0])
    header, *rows = (delimited.cells_of(line, separator) for line in lines)
    for place, name in enumerate(header if header[1:] else ()):
        cells = {row[place] for row in rows[:-1] or rows if row[place:] and row[place]}
        found = sum(key_of(cell) in probe.folders_by_key for cell in cells)
        expected = len(cells) * sum(len(g.files) for g in probe.images) / max(1, probe.image_count)
        # Any table has small numbers.
        may_name = re.search("(?i)(id|no|nr|number|key)$", name) or not all(
            map(str.isdecimal, cells)
        )
        if name and may_name and 2 * found > expected and not delimited.names_image(name):
            return name
    return None


def warnings(probe: InputProbe, seen: dict[str, Evidence], plan: ReadPlan) -> Iterator[str]:
    mappings, told = plan.sidecars.mappings if plan.sidecars else {}, plan.used | plan.excused
    groups = [g for g in probe.groups if (g.folder, g.kind) not in mappings]
    for name, (files, its_groups) in seen.items():
        unread = Evidence(
            [f for f in files if f not in told], [g for g in its_groups if g in groups]
        )
        if any(unread):
            yield _recognised(name, unread, plan)
            told |= set(unread.files)
            groups = [group for group in groups if group not in unread.groups]
    rest = [group for group in groups if group.kind in (*TEXT_KINDS, ".mat", ".npy")]
    if paired := [group for group in rest if _pairs_with_images(probe, group, told)]:
        yield (
            f"Files that have the stems of images were not read: {sum(g.count for g in paired):,}, "
            f"such as {paired[0].files[0].uri}. If they are annotations, --input_format names "
            f"their format. {_EXPORT.replace('Export', 'Else export')}"
        )
    if not plan.metadata.input_formats <= {"folders", "flat"}:
        for split, path in _held_out_lists(probe, plan, told)[:1]:
            yield (
                f"{path} may list the {split} images, and was not read. Give the annotations "
                "a file for each split, or a table a column for --split_column."
            )
    else:
        files = [f.uri for g in rest if g not in paired for f in g.files if f.uri not in told]
        if suspects := [path for path in files if _may_annotate(probe, path)]:
            yield (
                f"Files not read as annotations or splits, such as {', '.join(suspects[:3])}. If "
                "they are some, give one as --input, or name their --input_format."
            )


def _held_out_lists(probe: InputProbe, plan: ReadPlan, told: set[str]) -> list[tuple[str, str]]:
    """Returns the split and the path of each unread file such as `test.txt`."""
    places = probe.splits | {roles.read_name(posixpath.basename(path)).split for path in plan.used}
    found = []
    for path in (file.uri for file in probe.files(".txt") if file.uri not in told):
        name = roles.read_name(posixpath.basename(path)[:-4])
        is_held_out = name.is_plain and name.split not in (*places, None, TRAIN)
        if is_held_out and not recognition.is_paired(probe, path):
            found.append((str(name.split), path))
    return found


def tally_splits(probe: InputProbe, plan: ReadPlan) -> None:
    """Tallies the splits that the input describes, and that the plan would not write."""
    input, diagnostics = probe.options.input, plan.diagnostics
    for split, path in _held_out_lists(probe, plan, plan.used | plan.excused):
        if probe.roles.place(paths.parent(path)).is_near and _images_named(probe, path):
            diagnostics.tally(input, UNREAD_LIST, split, example=path)

    mappings = plan.sidecars.mappings if plan.sidecars else {}
    kinds = {kind for _, kind in mappings}
    present = {None, *probe.splits, *(mapping.split for mapping in mappings.values())}
    for group in (group for group in probe.groups if group.kind in kinds):
        place = probe.roles.place(group.folder)
        if place.split not in present and place.is_near and roles.ANNOTATIONS in place.kinds:
            diagnostics.tally(input, SPLIT_WITHOUT_IMAGES, place.split, example=group.folder)


def tally_annotations(probe: InputProbe, plan: ReadPlan) -> None:
    """Tallies what seems to annotate the images of plain folders that give no classes."""
    input, diagnostics = probe.options.input, plan.diagnostics
    photos, finder = folders.without_masks(probe)
    if folders.find_rule(photos).has_class_folders:
        return
    mask_count = probe.image_count - photos.image_count
    if finder and 2 * mask_count > photos.image_count:
        for folder in _folder_of_masks(probe, finder):
            diagnostics.tally(input, UNUSED_MASK, count=mask_count, example=folder)

    for group in probe.groups:
        if group.kind not in (*TEXT_KINDS, ".mat", ".npy"):
            continue
        is_many = 2 * group.count > photos.image_count or group.count > _MANY_IMAGES
        if is_many and _pairs_with_images(probe, group, plan.used):
            diagnostics.tally(input, UNREAD_FILE, example=group.files[0].uri)
        elif group.kind in TEXT_KINDS and probe.roles.place(group.folder).is_near:
            largest = sorted(group.files, key=lambda file: -file.size)[:_MOST_TABLES]
            for path in (file.uri for file in largest if file.uri not in plan.used):
                if _may_annotate(probe, path) and _describes_most_images(photos, path):
                    diagnostics.tally(input, UNREAD_FILE, example=path)


def _folder_of_masks(probe: InputProbe, finder: masks.MaskFinder) -> list[str]:
    """Returns the value for --class_masks, or nothing if the masks mirror no images."""
    folder = finder.folders[0] if len(finder.folders) == 1 else probe.root
    try:
        masks.find_masks(probe, folder, [])
    except DataError:
        return []
    return [folder]


def _images_named(probe: InputProbe, path: str) -> set[str]:
    """Returns the words at the start of a file that are names of images."""
    words = {posixpath.basename(word) for word in _WORD.findall(probe.head(path))}
    return {
        word
        for word in words
        if image_formats.has_image_name(word) or key_of(word) in probe.folders_by_key
    }


def _describes_most_images(probe: InputProbe, path: str) -> bool:
    lines = probe.head(path).strip().split("\n")
    if not any(len(_WORD.findall(line)) > 1 for line in lines):
        # A bare list of names has no labels to lose.
        return False
    is_table = path.lower().endswith((".csv", ".tsv"))
    if is_table and len(lines) >= min(probe.image_count, _MANY_IMAGES):
        # Its rows may name their images in a way that is not understood.
        return True
    # Any file has small numbers.
    named = [word for word in _images_named(probe, path) if not word.isdecimal()]
    return len(named) > min(probe.image_count / 2, _MANY_IMAGES)


def _recognised(name: str, unread: Evidence, plan: ReadPlan) -> str:
    count = len(unread.files) + sum(group.count for group in unread.groups)
    what = f"Files in the {name} format were not read: {count:,}, such as {example(unread)}."
    if name in FOREIGN:
        return f"{what} {_EXPORT}"
    if name not in plan.metadata.input_formats:
        return f"{what} To read them, set --input_format {name}."
    if unread.files:
        return f"{what} To read one, give it as --input."
    return f"{what} Their images are not there, or have closer files of the same stem."


def _pairs_with_images(probe: InputProbe, group: FileGroup, told: set[str]) -> bool:
    files = [file.uri for file in group.files if file.size and file.uri not in told]
    return 2 * sum(recognition.is_paired(probe, path) for path in files) > len(files)


def _may_annotate(probe: InputProbe, path: str) -> bool:
    name = posixpath.basename(path).lower()
    if not paths.is_inside(path, probe.root) or "submission" in name:
        return False
    words = re.findall("[a-z]+", name)[:-1]
    is_telling = any(roles.read_name(w).split or roles.read_name(w).kind for w in words)
    return is_telling or not name.endswith(".txt")
