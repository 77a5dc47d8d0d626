"""Chooses the format of an input, and returns the plan for reading it.

`recognition` says which formats have files in the input. This module decides whether one of them
should be read, or whether the input is better read as plain folders of images.
"""

import enum
import itertools
import posixpath
import shlex
from typing import NamedTuple

from beam_pipeline.config.path_pattern import names_in
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import image_formats
from beam_pipeline.sources.containers import data_set
from beam_pipeline.sources.containers.records import plan as records
from beam_pipeline.sources.formats import box_lines, extra_tables, lists, recognition, table, unread
from beam_pipeline.sources.formats.base import Evidence
from beam_pipeline.sources.formats.parsing.json_stream import is_json
from beam_pipeline.sources.formats.recognition import FORMATS, UNSUPPORTED_FORMATS
from beam_pipeline.sources.layout import class_levels, folders, masks, patterns, roles
from beam_pipeline.sources.layout.folders import FolderRule
from beam_pipeline.sources.layout.path_resolver import NoImagesError
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.unexplained import LayoutError
from beam_pipeline.stops import StopError, Way

# The values of --input_format that read images without any annotation files.
_PLAIN_FORMATS = ("folders", "flat")
_FORMATS_WITH_COLUMNS = ("table", "webdataset")


class _Verdict(enum.Enum):
    """How likely it is that the user means a format, compared with plain folders of images."""

    LESS_LIKELY = enum.auto()
    AS_LIKELY = enum.auto()
    MORE_LIKELY = enum.auto()


class _Rank(NamedTuple):
    """The priority of a format whose files were found. The lowest rank is considered first."""

    # Whether all of its files lie in folders such as `backup`, and not where data sets keep theirs.
    is_far: bool
    is_last_resort: bool


class Layout(NamedTuple):
    """How an input is read: what detection found, together with what the user's flags state."""

    # The name of an annotation format, or "" for images that are labelled by their paths alone.
    input_format: str
    # The files that are read in that format.
    annotations: Evidence
    # What the parts of an image's path mean, as --path_pattern would state it. It is empty where
    # no pattern is needed, or where the folders follow a rule that no pattern can state.
    path_patterns: tuple[str, ...]
    class_masks: str | None
    line_format: str | None
    tables: tuple[str, ...]

    def __str__(self) -> str:
        """Returns the flags that would state this layout, quoted for a shell."""
        flags = [("input_format", self.input_format), ("line_format", self.line_format)]
        flags += [("path_pattern", pattern) for pattern in self.path_patterns]
        flags += [("class_masks", self.class_masks)]
        flags += [("table", path) for path in self.tables]
        return " ".join(f"--{name} {shlex.quote(value)}" for name, value in flags if value)


def plan_reading(probe: InputProbe) -> ReadPlan:
    """Returns the plan for reading the input, with warnings about the files that it leaves unread.

    Raises DataError if the input cannot be read. That is a LayoutError if other flags might help.
    """
    options = probe.options
    probe = masks.without_class_masks(probe)
    plan = _plan_container(probe)
    if not plan:
        recognised = _recognise(probe)
        layout = find_layout(probe, recognised)
        plan = _plan_layout(probe, layout, recognised)
        plan.metadata.layouts[options.input] = str(layout)
        if options.input_format == "auto":
            plan.diagnostics.warnings |= set(unread.warnings(probe, recognised, plan))
        if options.input_format not in _PLAIN_FORMATS:
            unread.tally_splits(probe, plan)
    return plan


def _plan_container(probe: InputProbe) -> ReadPlan | None:
    """Returns the plan for an input that is a data set or files of records, and otherwise None."""
    options = probe.options
    if options.input_format != "auto":
        return None
    plan = data_set.plan(probe) or records.plan(probe)
    if not plan:
        return None
    if (options.path_pattern or options.line_format) and not options.is_merged:
        flag = "--path_pattern" if options.path_pattern else "--line_format"
        raise DataError(
            f"{flag} is for images that are files, and {options.input} holds records.\nDrop {flag}."
        )
    plan.is_container = True
    if options.table:
        extra_tables.add_tables(probe, plan)
    return plan


def _recognise(probe: InputProbe) -> dict[str, Evidence]:
    """Returns the annotation files in a folder by their format, without those of --table."""
    options = probe.options
    is_stated = options.input_format in _PLAIN_FORMATS or options.label_pattern
    if probe.is_file or is_stated or options.line_format:
        return {}
    recognised = {}
    for name, evidence in recognition.recognise(probe).items():
        files = [path for path in evidence.files if path not in options.table]
        if files or evidence.groups:
            recognised[name] = Evidence(files, evidence.groups)
    return recognised


def find_layout(probe: InputProbe, recognised: dict[str, Evidence]) -> Layout:
    """Returns the layout of an input whose images are files."""
    options = probe.options
    choice = None
    if probe.is_file:
        if options.path_pattern or options.line_format:
            raise DataError(
                f"--path_pattern and --line_format are for a folder or an archive, and "
                f"{options.input} is a file.\nGive the folder as --input, or drop the flag."
            )
        choice = _choose_for_file(probe)
    elif not options.line_format:
        choice = _choose_for_folder(probe, recognised)
    name, evidence = choice or ("", Evidence(files=[], groups=[]))
    path_patterns = options.path_pattern
    if not (path_patterns or name or options.line_format):
        path_patterns = class_levels.detected_patterns(probe)
    return Layout(
        input_format=name,
        annotations=evidence,
        path_patterns=path_patterns,
        class_masks=options.class_masks,
        line_format=options.line_format,
        tables=options.table,
    )


def _plan_layout(probe: InputProbe, layout: Layout, recognised: dict[str, Evidence]) -> ReadPlan:
    """Returns the plan that reads an input by its layout. `recognised` only improves an error."""
    options = probe.options
    if layout.line_format:
        plan = box_lines.plan(probe)
    elif layout.input_format:
        plan = _plan_format(probe, layout.input_format, layout.annotations, recognised)
    else:
        plan = folders.plan(probe)
    if options.path_pattern:
        patterns.apply_patterns(probe, plan)

    if layout.input_format not in _FORMATS_WITH_COLUMNS and not (
        layout.tables or options.is_merged
    ):
        cause = f"{options.input} is read as {min(plan.metadata.input_formats)}"
        table.check_no_column_flags(_without_pattern_names(options), cause)

    if layout.class_masks and not (plan.masks and plan.masks.mappings):
        plan.masks = masks.find_masks(probe, layout.class_masks, plan.image_folders)
    if (layout.input_format or layout.line_format) and not plan.masks:
        # Files that look like masks must not be taken for images, even if they are not read.
        plan.masks = masks.guess_masks(probe)
    if plan.masks and plan.masks.classes_without_masks:
        plan.diagnostics.warnings.add(
            f"{layout.class_masks} has no folder of masks for some classes, such as "
            f"{min(plan.masks.classes_without_masks)}. Their images get no mask."
        )
    plan.wants_all_images = not probe.is_file
    if layout.tables:
        extra_tables.add_tables(probe, plan)
    return plan


def _plan_format(
    probe: InputProbe, name: str, evidence: Evidence, recognised: dict[str, Evidence]
) -> ReadPlan:
    """Returns the chosen format's plan. Raises LayoutError if a detected format finds no image."""
    if probe.options.table and name in _FORMATS_WITH_COLUMNS:
        probe = extra_tables.for_own_tables(probe, evidence.files)
    try:
        plan = FORMATS[name].plan(probe, evidence)
    except NoImagesError as error:
        if probe.is_file or probe.options.input_format != "auto":
            raise
        unread.refuse_unsupported(probe, recognised)
        example = unread.example_file(evidence)
        raise LayoutError(error.message, unread.images_alone(probe, example)) from None
    plan.metadata.input_formats.add(name)
    return plan


def _choose_for_file(probe: InputProbe) -> tuple[str, Evidence]:
    """Returns the format's name and evidence for an input that is one file, or raises DataError."""
    path = probe.options.input
    evidence = Evidence(files=[path], groups=[])
    name: str = probe.options.input_format
    if name == "auto":
        name = recognition.format_of_file(probe.inside_only(), path) or _default_format(path)
    elif name == "vertex" and not is_json(path):
        # Vertex AI imports AutoML's CSV too.
        name = "table"
    if name in UNSUPPORTED_FORMATS:
        unread.refuse_unsupported(probe, {name: evidence})

    is_readable = name in FORMATS and FORMATS[name].describes_many
    if not is_readable or image_formats.has_image_name(path):
        as_format = f" as {name}" if name else ""
        raise DataError(
            f"{path} is a file, but not an annotation file that can be read{as_format}.\n"
            "Point --input at a folder of images, or at a CSV, JSON, XML or YAML file that "
            "annotates many images. If each image has a file of its own, as in Pascal VOC, give "
            "the folder. Save spreadsheets as CSV, and unpack 7z and RAR."
        )
    return name, evidence


def _default_format(path: str) -> str:
    """Returns the format to try for a file that no format recognises, or "" if there is none."""
    for name, annotation_format in FORMATS.items():
        if annotation_format.is_default_for and annotation_format.is_default_for(path):
            return name
    return ""


def _choose_for_folder(
    probe: InputProbe, recognised: dict[str, Evidence]
) -> tuple[str, Evidence] | None:
    """Returns the format's name and evidence for a folder, or None to read it as plain folders."""
    options = probe.options
    readable = {
        name: _without_far_files(probe, evidence)
        for name, evidence in recognised.items()
        if name in FORMATS
    }
    requested = options.input_format
    if requested in FORMATS:
        if requested not in readable:
            raise DataError(
                f"{options.input} has no {FORMATS[requested].looks_for}.\n"
                "Give the annotation file as --input, or choose another --input_format."
            )
        return requested, readable[requested]
    has_own_table = "table" in readable and not options.table
    if has_own_table and table.column_flags(_without_pattern_names(options)):
        return "table", readable["table"]

    without_masks = probe
    if not options.class_masks:
        without_masks = probe.without(masks.guess_masks(probe).is_mask)
    rule = folders.find_rule(without_masks)
    choice = _most_likely_format(probe, readable, rule)
    if choice:
        return choice

    if options.image_root:
        raise DataError(
            f"--image_root is for annotation files, and none was found in {options.input}.\n"
            "Give the annotation file as --input, or drop --image_root."
        )
    # Unless the images get labels in some other way, annotations that cannot be read are an error.
    if requested == "auto" and not (options.class_masks or options.label_pattern):
        needed = {
            name: evidence
            for name, evidence in recognised.items()
            if not rule.has_classes_beside(unread.example_file(evidence))
        }
        unread.refuse_unsupported(probe, needed)
        if not rule.has_class_folders:
            unread.refuse_tables(probe)
    return None


def _without_pattern_names(options: SourceOptions) -> SourceOptions:
    """Returns the options without the columns that are parts of --path_pattern, not of a table."""
    parts = names_in(options.path_pattern)
    return options._replace(
        group_by=None if options.group_by in parts else options.group_by,
        keep_columns=tuple(name for name in options.keep_columns if name not in parts),
    )


def _without_far_files(probe: InputProbe, evidence: Evidence) -> Evidence:
    """Returns the evidence without the files in folders such as `backup`.

    If the format has no other evidence, those files are kept.
    """
    near_files = [
        path
        for path in evidence.files
        if probe.roles.parse_path(posixpath.dirname(path)).is_usual_location
    ]
    if near_files or evidence.groups:
        return Evidence(near_files, evidence.groups)
    return evidence


def _most_likely_format(
    probe: InputProbe, readable: dict[str, Evidence], rule: FolderRule
) -> tuple[str, Evidence] | None:
    """Returns the best-ranked format that is more likely than plain folders, or None.

    Raises LayoutError if the user must choose: between formats of one rank, or between a format and
    class folders that are just as likely.
    """

    def rank_of(name: str) -> _Rank:
        """Returns a format's rank, from where its files lie and whether it is a last resort."""
        evidence = readable[name]
        locations = [posixpath.dirname(path) for path in evidence.files]
        locations += [group.folder for group in evidence.groups]
        is_usual_location = any(
            probe.roles.parse_path(folder).is_usual_location for folder in locations
        )
        return _Rank(is_far=not is_usual_location, is_last_resort=FORMATS[name].is_last_resort)

    ranked = sorted((name for name in FORMATS if name in readable), key=rank_of)
    for rank, names in itertools.groupby(ranked, key=rank_of):
        verdicts = {name: _judge(probe, name, readable[name], rule, rank) for name in names}
        examples = {
            name: unread.example_file(readable[name])
            for name, verdict in verdicts.items()
            if verdict is not _Verdict.LESS_LIKELY
        }
        if _Verdict.AS_LIKELY in verdicts.values():
            examples["folders"] = "class folders"
        if len(examples) > 1:
            shown = ", ".join(f"{name} ({example})" for name, example in examples.items())
            raise LayoutError(
                f"{probe.options.input} can be read in {len(examples)} ways: {shown}.",
                [Way(f"As {name}", {"input_format": name}) for name in examples],
            )
        if examples:
            [name] = examples
            return name, readable[name]
    return None


def _judge(
    probe: InputProbe, name: str, evidence: Evidence, rule: FolderRule, rank: _Rank
) -> _Verdict:
    """Returns a verdict on how likely the format `name` is, compared with plain folders.

    The verdict is LESS_LIKELY, AS_LIKELY or MORE_LIKELY. `rule` says how the plain folders would be
    read. If the case is not obvious, the format's plan is made on trial. A StopError from that
    trial is raised, unless all of the format's files lie in folders such as `backup`.
    """
    options = probe.options
    has_top_rank = not rank.is_far and not rank.is_last_resort
    # Whether class folders offer labels that compete with those of the annotation files.
    has_classes = rule.has_classes_beside(unread.example_file(evidence)) and not options.image_root
    folder_kinds = {
        roles.read_name(posixpath.basename(group.folder)).kind for group in evidence.groups
    }
    if has_top_rank and not has_classes and (evidence.files or roles.ANNOTATIONS in folder_kinds):
        return _Verdict.MORE_LIKELY

    # The case is not obvious, so try the format and see how much of the input it would cover.
    try:
        plan = FORMATS[name].plan(probe.inside_only(), evidence)
    except NoImagesError:
        # A file that names none of these images is a stray.
        return _Verdict.LESS_LIKELY
    except DataError as error:
        if rank.is_far:
            return _Verdict.LESS_LIKELY
        if isinstance(error, StopError):
            raise
        # A faulty file may still be the one that the user means.
        plan = ReadPlan()

    if plan.sidecars:
        mappings = plan.sidecars.mappings
        sidecar_count = sum(
            group.count for group in evidence.groups if (group.folder, group.kind) in mappings
        )
        is_wanted = options.wants_objects or name == "captions"
        covers_most_images = 2 * sidecar_count > rule.images
        if not rule.has_class_folders or (is_wanted and covers_most_images):
            return _Verdict.MORE_LIKELY
    elif name == "lists" and rule.has_class_folders and plan.tasks:
        if lists.repeats_folders(probe, evidence.files):
            return _Verdict.LESS_LIKELY
        return _Verdict.MORE_LIKELY
    elif not has_classes:
        return _Verdict.MORE_LIKELY
    elif name != "table":
        # A table may only describe images that are sorted into class folders. Any other format wins
        # if it works, or if the supposed class folders each seem to hold an export of their own.
        has_file_for_each_folder = rank.is_far and len(evidence.files) >= len(rule.classes)
        if (has_top_rank and plan.tasks) or has_file_for_each_folder:
            return _Verdict.MORE_LIKELY

    if not has_top_rank:
        return _Verdict.LESS_LIKELY
    return _Verdict.AS_LIKELY if has_classes else _Verdict.MORE_LIKELY
