"""Chooses the format of an input, and returns the plan for reading it.

`recognition` says which formats have files in the input. This module decides whether one of them
should be read, or whether the input is better read as plain folders of images.
"""

import enum
import itertools
import posixpath
from typing import NamedTuple

from beam_pipeline.errors import DataError
from beam_pipeline.sample import image_formats
from beam_pipeline.sources.containers import data_set
from beam_pipeline.sources.containers.records import plan as records
from beam_pipeline.sources.formats import lists, recognition, table, unread
from beam_pipeline.sources.formats.base import Evidence
from beam_pipeline.sources.formats.parsing.json_stream import is_json
from beam_pipeline.sources.formats.recognition import FORMATS, UNSUPPORTED_FORMATS
from beam_pipeline.sources.layout import folders, masks, roles
from beam_pipeline.sources.layout.folders import FolderRule
from beam_pipeline.sources.layout.path_resolver import NoImagesError
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.stops import StopError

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


def choose_plan(probe: InputProbe) -> ReadPlan:
    """Returns the plan for reading the input, with warnings about the files that it leaves unread.

    Raises DataError if the input cannot be read, or if the user must choose between formats.
    """
    options = probe.options
    is_auto = options.input_format == "auto"
    if is_auto:
        container_plan = data_set.plan(probe) or records.plan(probe)
        if container_plan:
            return container_plan

    recognised: dict[str, Evidence] = {}
    choice: tuple[str, Evidence] | None
    if probe.is_file:
        choice = _choose_for_file(probe)
    else:
        if options.input_format not in _PLAIN_FORMATS and not options.label_pattern:
            recognised = recognition.recognise(probe)
        choice = _choose_for_folder(probe, recognised)
    plan = _plan_format(probe, *choice, recognised) if choice else folders.plan(probe)

    format_name = min(plan.metadata.input_formats)
    if format_name not in _FORMATS_WITH_COLUMNS and not options.is_merged:
        table.check_no_column_flags(options, f"{options.input} is read as {format_name}")

    if options.class_masks and not (plan.masks and plan.masks.mappings):
        plan.masks = masks.find_masks(probe, options.class_masks, plan.image_folders)
    if choice and not plan.masks:
        # Files that look like masks must not be taken for images, even if they are not read.
        plan.masks = masks.guess_masks(probe)
    plan.wants_all_images = not probe.is_file

    if is_auto:
        plan.diagnostics.warnings |= set(unread.warnings(probe, recognised, plan))
        if not (choice or options.class_masks or options.label_pattern):
            unread.tally_annotations(probe, plan)
    if options.input_format not in _PLAIN_FORMATS:
        unread.tally_splits(probe, plan)
    return plan


def _plan_format(
    probe: InputProbe, name: str, evidence: Evidence, recognised: dict[str, Evidence]
) -> ReadPlan:
    """Returns the chosen format's plan. Adds a hint to the error if the format finds no image."""
    try:
        plan = FORMATS[name].plan(probe, evidence)
    except NoImagesError as error:
        if probe.is_file or probe.options.input_format != "auto":
            raise
        unread.refuse_unsupported(recognised)
        example = unread.example_file(evidence)
        hint = f"To read the images without {example}, set --input_format folders."
        raise DataError(f"{error.message}\n{hint}") from None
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
        unread.refuse_unsupported({name: evidence})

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
    if "table" in readable and table.column_flags(options):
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
        unread.refuse_unsupported(needed)
        if not rule.has_class_folders:
            unread.refuse_tables(probe)
    return None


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

    Raises DataError if the user must choose: between formats of one rank, or between a format and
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
            lines = "".join(f"  {name}: {example}\n" for name, example in examples.items())
            raise DataError(
                f"{probe.options.input} can be read in {len(examples)} ways:\n{lines}"
                f"Choose with --input_format {' or --input_format '.join(examples)}."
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
