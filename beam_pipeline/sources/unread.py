"""Warnings about files that look like annotations, and that the plan does not read."""

import posixpath
import re
from collections.abc import Iterator

from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources import paths, recognition, roles
from beam_pipeline.sources.formats import Evidence
from beam_pipeline.sources.inventory import TEXT_KINDS, FileGroup
from beam_pipeline.sources.parsing import delimited
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.read_plan import ReadPlan
from beam_pipeline.sources.recognition import FOREIGN
from beam_pipeline.sources.rows import key_of

_EXPORT = "Export the annotations as COCO, VOC, YOLO or a table."
_WITHOUT = "To read the images alone, set --input_format folders."
_MOST_TABLES = 10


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
    header, *rows = (
        re.split('"?[,;\t]"?', line.strip('"')) for line in probe.head(path).split("\n")
    )
    for place, name in enumerate(header if header[1:] else ()):
        cells = {row[place] for row in rows[:-1] or rows if row[place:] and row[place]}
        found = sum(key_of(cell) in probe.homes for cell in cells)
        expected = len(cells) * sum(len(g.files) for g in probe.images) / max(1, probe.image_count)
        # Any table has small numbers.
        may_name = re.search("(?i)(id|no|nr|number|key)$", name) or not all(
            map(str.isdecimal, cells)
        )
        if name and may_name and 2 * found > expected and not delimited.names_image(name):
            return name
    return None


def warnings(probe: InputProbe, seen: dict[str, Evidence], plan: ReadPlan) -> Iterator[str]:
    homes, told = plan.sidecars.homes if plan.sidecars else {}, plan.used | plan.excused
    groups = [g for g in probe.groups if (g.folder, g.kind) not in homes]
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
        yield from _unread_lists(probe, plan, told)
    else:
        files = [f.uri for g in rest if g not in paired for f in g.files if f.uri not in told]
        if suspects := [path for path in files if _may_annotate(probe, path)]:
            yield (
                f"Files not read as annotations or splits, such as {', '.join(suspects[:3])}. If "
                "they are some, give one as --input, or name their --input_format."
            )


def _unread_lists(probe: InputProbe, plan: ReadPlan, told: set[str]) -> Iterator[str]:
    """Their images would be trained on."""
    places = probe.splits | {roles.read_name(posixpath.basename(path)).split for path in plan.used}
    for path in (file.uri for file in probe.files(".txt") if file.uri not in told):
        name = roles.read_name(posixpath.basename(path)[:-4])
        is_held_out = name.is_plain and name.split not in (*places, None, TRAIN)
        if is_held_out and not recognition.is_paired(probe, path):
            yield (
                f"{path} may list the {name.split} images, and was not read. Give the annotations "
                "a file for each split, or a table a column for --split_column."
            )
            return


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
