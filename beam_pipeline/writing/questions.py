"""Raises the stops that depend on facts about the whole input, such as its classes or counts.

`plan` makes the same checks.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from beam_pipeline import stops
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import keys, manifest
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.selection import removals
from beam_pipeline.sources.layout import class_levels, roles
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.writing.identity import WantedDataset

# For each kind of annotation in --include, the record key that shows that a data set has it.
_KEY_BY_KIND = {"labels": keys.LABEL, "boxes": keys.OBJECT_LABEL, "captions": keys.CAPTION}
# What tables commonly hold in place of a missing value.
_PLACEHOLDERS = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>"}
# The names of folders that hold a kind of file, and not a class.
_FILE_KIND_FOLDER = re.compile("(?i)(jpeg)?(images?|imgs?)|masks|annotations")
_NAMES_SHOWN = 5
# A run stops if more than one in this many boxes had their corners swapped.
_SWAPPED_ONE_IN = 3
# A smaller data set counts as having this many boxes, so that a few mistakes do not stop it.
_MIN_BOXES = 10
# The input formats whose boxes --box_format applies to.
_FORMATS_WITH_BOX_FORMAT = ("table", "coco", "parquet", "tfrecord", "array_record")


def ask_before_encoding(wanted: WantedDataset, scan_result: ScanResult) -> None:
    """Raises the first stop about removed images or suspicious class names, if there is one."""
    options = wanted.options
    classes = wanted.spec.schema.classes
    base = wanted.base
    if base:
        removals.check_removals(scan_result.diagnostics, base.stats, options)
    # A class that the base has, or that --class_names lists, is intended, and is not questioned.
    if options.recorded["class_names"]:
        return
    new_classes = set(classes) - set(base.stats.classes if base else ())
    has_pattern = options.recorded["label_pattern"] or options.recorded["path_pattern"]
    is_accepted = class_levels.STOP_NAME in options.accept
    is_guessed = options.input_format == "auto" and not (has_pattern or is_accepted)
    if is_guessed and scan_result.metadata.input_formats == {"folders"}:
        _check_class_folders(sorted(new_classes), len(classes), options)
    if scan_result.metadata.input_formats != {"shardwright"}:
        _check_spellings(classes, new_classes, options)
        _check_placeholders(new_classes, options)


def ask_about_columns(names: Iterable[str], wanted: WantedDataset) -> None:
    """Raises a stop if a user's new column has the name of one of the manifest's own columns."""
    base_features = wanted.base.stats.features if wanted.base else {}
    for name in filter(manifest.is_reserved_name, names):
        key = keys.COLUMN_PREFIX + name
        if key not in base_features and "column_clash" not in wanted.options.accept:
            raise stops.stop(
                f"The column {name} of {wanted.options.input} would go into the manifest, which "
                f"has a column {name.casefold()} of its own.",
                stops.accepting("column_clash", f"To call it {key} there, as the records do"),
                advice="Otherwise, give it another name in the input, or in the --transform.",
            )


def ask_before_publishing(stats: Stats, options: WriteOptions) -> None:
    """Raises the first stop that shows only in the finished data set's counts."""
    _check_something_is_included(stats, options)
    _check_corners(stats, options)
    if stats.input_format != "shardwright":
        _check_every_split_is_annotated(stats, options)


def _check_class_folders(names: Sequence[str], class_count: int, options: WriteOptions) -> None:
    """Raises a stop if folders that are named like splits or kinds of files would be classes."""
    split_by_folder = {}
    for name in names:
        split = roles.read_name(name).split
        if split:
            split_by_folder[name] = split
    file_kind_folders = [name for name in names if _FILE_KIND_FOLDER.fullmatch(name)]
    if len(set(split_by_folder.values())) > 1:
        suspects = list(split_by_folder)
        looks_like = "splits"
        advice = "If they are splits, call them train, validation and test."
    elif file_kind_folders and class_count > 1:
        suspects = file_kind_folders
        looks_like = "kinds of files"
        advice = "If one holds masks, name it with --class_masks."
    else:
        return
    raise stops.stop(
        f"Folders of {options.input} would become classes, though they are named like "
        f"{looks_like}: {', '.join(suspects[:_NAMES_SHOWN])}.",
        stops.Way("If they are classes", {"input_format": "folders"}),
        stops.Way("To write all images without labels", {"input_format": "flat"}),
        advice=advice,
    )


def _check_spellings(classes: Sequence[str], new_classes: set[str], options: WriteOptions) -> None:
    """Raises a stop if a new class differs from another class only in case or spacing."""
    by_normal_form = defaultdict(list)
    for name in classes:
        by_normal_form[" ".join(name.casefold().split())].append(name)
    similar_groups = [
        names for names in by_normal_form.values() if len(names) > 1 and new_classes & set(names)
    ]
    if not similar_groups or "similar_classes" in options.accept:
        return
    ways = [stops.accepting("similar_classes", "If they are different classes")]
    renames = {}
    for first, *others in similar_groups:
        for name in others:
            renames[name] = first
    # A string would be the path of a file of renames, which a flag cannot extend.
    given = options.recorded["rename_classes"]
    if isinstance(given, dict) and all(map(_can_be_typed, [*renames, *renames.values()])):
        # The user's own renames stay, and lead to the merged spelling.
        renames |= {old: renames.get(new, new) for old, new in given.items()}
        pairs = _as_flag_value([f"{old}={new}" for old, new in renames.items()])
        ways.insert(0, stops.Way("To merge them", {"rename_classes": pairs}))
    shown = [" and ".join(map(repr, names)) for names in similar_groups[:_NAMES_SHOWN]]
    raise stops.stop(
        f"Classes in {options.input} differ only in case or spacing: {'; '.join(shown)}.",
        *ways,
        advice="If they are one class, you can also spell them alike in the input.",
    )


def _check_placeholders(new_classes: set[str], options: WriteOptions) -> None:
    """Raises a stop if a word for a missing label, such as NA, would become a class."""
    names = sorted(new_classes & _PLACEHOLDERS)
    if not names or "placeholder_class" in options.accept:
        return
    ways = [stops.accepting("placeholder_class", "If it is a real class")]
    given = options.recorded["drop_classes"]
    if not isinstance(given, str):
        flags = {"drop_classes": _as_flag_value([*given, *names])}
        ways.insert(0, stops.Way("To leave out what has this label", flags))
    raise stops.stop(
        f"{names[0]!r} in {options.input} would become a class, but often means that the label "
        "is missing.",
        *ways,
        advice="To keep such images without a label, leave their label empty.",
    )


def _can_be_typed(name: str) -> bool:
    """Returns whether this class name can be an item of a list on the command line."""
    return name == name.strip() and not re.search("[,=\n]", name)


def _as_flag_value(items: Sequence[str]) -> str:
    """Returns the items as the value of a flag that takes a list."""
    text = ",".join(items)
    if "+" in text and "," not in text:
        # A list without a comma would be split at each plus sign.
        return f"{text},"
    return text


def _check_something_is_included(stats: Stats, options: WriteOptions) -> None:
    """Raises a stop if --include names only kinds of annotation that the input lacks."""
    is_default = list(options.include) == options.defaults["include"]
    asked = [kind for kind in _KEY_BY_KIND if kind in options.include]
    annotation_keys = [*_KEY_BY_KIND.values(), keys.CLASS_MASK, stats.target_key]
    is_annotated = any(key in stats.features for key in annotation_keys)
    if is_default or is_annotated or not asked or not LAYOUTS[stats.layout].is_complete:
        return
    raise stops.stop(
        f"--include asks for {' and '.join(asked)}, and {options.input} has none, so no image "
        "would be annotated.",
        stops.Way(
            "To write whatever annotations it has",
            {"include": ",".join(options.defaults["include"])},
        ),
    )


def _check_corners(stats: Stats, options: WriteOptions) -> None:
    """Raises a stop if so many boxes have swapped corners that their format must be wrong."""
    swapped = stats.repairs.get("box_corners_swapped", 0)
    boxes = sum(split.objects for split in stats.splits.values())
    are_few = _SWAPPED_ONE_IN * swapped <= max(boxes, _MIN_BOXES)
    if are_few or "swapped_corners" in options.accept:
        return
    ways = [stops.accepting("swapped_corners", "If they are two corners, in any order")]
    if stats.input_format in _FORMATS_WITH_BOX_FORMAT:
        ways.insert(0, stops.Way("If they are a corner and a size", {"box_format": "xywh"}))
    raise stops.stop(
        f"{swapped:,} boxes in {options.input} end before they start. Their last two numbers "
        "may be a width and a height, and not a corner.",
        *ways,
    )


def _check_every_split_is_annotated(stats: Stats, options: WriteOptions) -> None:
    """Raises a stop if one of the input's own splits lacks the boxes or masks that another has.

    Its records would claim that the images show nothing. A test split is exempt, because its
    annotations are often withheld.
    """
    if "unannotated_split" in options.accept:
        return
    for field, kind in (("objects", "boxes"), ("masks", "masks")):
        annotated = [name for name, split in stats.splits.items() if getattr(split, field)]
        for name, split in stats.splits.items():
            is_exempt = name == TEST or name in options.requested_splits
            if not annotated or name in annotated or is_exempt:
                continue
            # Object masks can be missing only from a split that has objects.
            if kind == "boxes" or split.objects:
                raise stops.stop(
                    f"The split {name} of {options.input} has no {kind}, and {annotated[0]} has.",
                    stops.accepting("unannotated_split", f"To write {name} without {kind}"),
                    advice="Check that its annotation files are there, and are named as its "
                    "images are.",
                )
