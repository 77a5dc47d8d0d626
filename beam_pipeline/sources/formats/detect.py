"""Chooses the format of an input."""

import itertools
import posixpath

from beam_pipeline.errors import DataError
from beam_pipeline.sample import image_formats
from beam_pipeline.sources.containers import data_set
from beam_pipeline.sources.containers.records import plan as records
from beam_pipeline.sources.formats import lists, recognition, table, unread
from beam_pipeline.sources.formats.base import Evidence
from beam_pipeline.sources.formats.parsing.json_stream import is_json
from beam_pipeline.sources.formats.recognition import FOREIGN, FORMATS
from beam_pipeline.sources.layout import folders, masks, roles
from beam_pipeline.sources.layout.folders import FolderRule
from beam_pipeline.sources.layout.path_resolver import NoImagesError
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.stops import StopError


def choose_plan(probe: InputProbe) -> ReadPlan:
    options = probe.options
    if options.input_format == "auto" and (plan := data_set.plan(probe) or records.plan(probe)):
        return plan
    is_plain = options.input_format in ("folders", "flat") or options.label_pattern
    seen = {} if probe.is_file or is_plain else recognition.recognise(probe)
    chosen = _of_file(probe) if probe.is_file else _of_folder(probe, seen)
    plan = _plan(probe, *chosen, seen) if chosen else folders.plan(probe)
    if (name := min(plan.metadata.input_formats)) not in (
        "table",
        "webdataset",
    ) and not options.is_merged:
        table.check_no_column_flags(options, f"{options.input} is read as {name}")
    if options.class_masks and not (plan.masks and plan.masks.mappings):
        plan.masks = masks.find_masks(probe, options.class_masks, plan.image_folders)
    plan.masks = plan.masks or (masks.seeming_masks(probe) if chosen else None)
    plan.wants_all_images = not probe.is_file
    if options.input_format == "auto":
        plan.diagnostics.warnings |= set(unread.warnings(probe, seen, plan))
        if not (chosen or options.class_masks or options.label_pattern):
            unread.tally_annotations(probe, plan)
    if options.input_format not in ("folders", "flat"):
        unread.tally_splits(probe, plan)
    return plan


def _plan(probe: InputProbe, name: str, evidence: Evidence, seen: dict[str, Evidence]) -> ReadPlan:
    try:
        plan = FORMATS[name].plan(probe, evidence)
    except NoImagesError as error:
        if probe.is_file or probe.options.input_format != "auto":
            raise
        unread.refuse_foreign(seen)
        hint = f"To read the images without {unread.example(evidence)}, set --input_format folders."
        raise DataError(f"{error.message}\n{hint}") from None
    plan.metadata.input_formats.add(name)
    return plan


def _of_file(probe: InputProbe) -> tuple[str, Evidence]:
    path, name = probe.options.input, probe.options.input_format
    if name == "auto":
        defaults = (n for n, f in FORMATS.items() if f.is_default_for and f.is_default_for(path))
        name = recognition.format_of_file(probe.inside_only(), path) or next(defaults, "")
    elif name == "vertex" and not is_json(path):
        # Vertex imports AutoML's CSV too.
        name = "table"
    if name in FOREIGN:
        unread.refuse_foreign({name: Evidence([path], [])})
    if (
        name not in FORMATS
        or not FORMATS[name].describes_many
        or image_formats.has_image_name(path)
    ):
        raise DataError(
            f"{path} is a file, and not one of annotations that can be read"
            f"{f' as {name}' if name else ''}.\nPoint --input at a folder of images, or at a CSV, "
            "JSON, XML or YAML file that annotates many. Where each image has a file of its own, "
            "as in Pascal VOC, give the folder. Save spreadsheets as CSV, and unpack 7z and RAR."
        )
    return name, Evidence([path], [])


def _of_folder(probe: InputProbe, seen: dict[str, Evidence]) -> tuple[str, Evidence] | None:
    options = probe.options
    readable = {name: _nearest(probe, each) for name, each in seen.items() if name in FORMATS}
    if (name := options.input_format) in FORMATS:
        if name not in readable:
            raise DataError(
                f"{options.input} has no {FORMATS[name].looks_for}.\n"
                "Give the annotation file as --input, or choose another --input_format."
            )
        return name, readable[name]
    if "table" in readable and table.column_flags(options):
        return "table", readable["table"]
    photos = probe if options.class_masks else probe.without(masks.seeming_masks(probe).is_mask)
    rule = folders.find_rule(photos)
    if chosen := _likeliest(probe, readable, rule):
        return chosen
    if options.image_root:
        raise DataError(
            f"--image_root is for annotation files, and none was found in {options.input}.\n"
            "Give the annotation file as --input, or drop --image_root."
        )
    if options.input_format == "auto" and not (options.class_masks or options.label_pattern):
        unread.refuse_foreign(
            {n: e for n, e in seen.items() if not rule.has_classes_beside(unread.example(e))}
        )
        if not rule.has_class_folders:
            unread.refuse_tables(probe)
    return None


def _nearest(probe: InputProbe, evidence: Evidence) -> Evidence:
    """Files at the top of a set count before those in folders such as `backup`."""
    files, groups = evidence
    near = [path for path in files if probe.roles.place(posixpath.dirname(path)).is_near]
    return Evidence(near or files * (not groups), groups)


def _likeliest(
    probe: InputProbe, readable: dict[str, Evidence], rule: FolderRule
) -> tuple[str, Evidence] | None:
    def rank(name: str) -> tuple[bool, bool]:
        files, groups = readable[name]
        places = [*map(posixpath.dirname, files), *(group.folder for group in groups)]
        return not any(probe.roles.place(p).is_near for p in places), FORMATS[name].is_last_resort

    ordered = sorted(filter(readable.__contains__, FORMATS), key=rank)
    for (is_far, is_tool), names in itertools.groupby(ordered, key=rank):
        verdicts = {n: _verdict(probe, n, readable[n], rule, is_far, is_tool) for n in names}
        ways = {name: unread.example(readable[name]) for name in verdicts if verdicts[name]}
        ways |= {"folders": "class folders"} if _AS_LIKELY in verdicts.values() else {}
        if len(ways) > 1:
            shown = "".join(f"  {name}: {each}\n" for name, each in ways.items())
            raise DataError(
                f"{probe.options.input} can be read in {len(ways)} ways:\n{shown}"
                f"Choose with --input_format {' or --input_format '.join(ways)}."
            )
        for name in ways:
            return name, readable[name]
    return None


# How a format compares with reading the input as plain folders.
_UNLIKELY, _AS_LIKELY, _LIKELIER = range(3)


def _verdict(
    probe: InputProbe, name: str, evidence: Evidence, rule: FolderRule, is_far: bool, is_tool: bool
) -> int:
    options, is_usual = probe.options, not is_far and not is_tool
    has_classes = rule.has_classes_beside(unread.example(evidence)) and not options.image_root
    kinds = {roles.read_name(posixpath.basename(group.folder)).kind for group in evidence.groups}
    if is_usual and not has_classes and (evidence.files or roles.ANNOTATIONS in kinds):
        return _LIKELIER
    try:
        plan = FORMATS[name].plan(probe.inside_only(), evidence)
    except NoImagesError:
        # A stray file that names none of these images leaves no doubt.
        return _UNLIKELY
    except DataError as error:
        # A faulty file may be the one that the user means.
        plan = ReadPlan()
        if is_far:
            return _UNLIKELY
        if isinstance(error, StopError):
            raise
    if plan.sidecars:
        mappings = plan.sidecars.mappings
        count = sum(
            group.count for group in evidence.groups if (group.folder, group.kind) in mappings
        )
        is_wanted = options.wants_objects or name == "captions"
        if not rule.has_class_folders or (is_wanted and 2 * count > rule.images):
            return _LIKELIER
    elif name == "lists" and rule.has_class_folders and plan.tasks:
        return _UNLIKELY if lists.repeats_folders(probe, evidence.files) else _LIKELIER
    elif (
        not has_classes
        or (is_usual and name != "table" and plan.tasks)
        or (is_far and name != "table" and len(evidence.files) >= len(rule.classes))
    ):
        return _LIKELIER
    return (_AS_LIKELY if has_classes else _LIKELIER) if is_usual else _UNLIKELY
