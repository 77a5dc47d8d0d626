"""Decides the schema: what all records must share, and only the whole input can tell."""

import copy
import re
from collections.abc import Iterable

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.dataset import migration
from beam_pipeline.dataset.manifest import CLASS_DROPPED
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample.class_edits import ClassEdits
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection import checks, class_edits
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.scan_result import Diagnostics, ScanResult, SourceMetadata

# Up to 18 digits always fit in a record's int64.
_CATEGORY_ID = re.compile(r"[0-9]{1,18}")
# A class name this long is not sorted as a number, because `int` refuses very long strings.
_TOO_LONG_FOR_A_NUMBER = 100
_IGNORED_KINDS_TO_SHOW = 8


def decide_schema(
    stats: SampleStats,
    scan_result: ScanResult,
    options: SelectionOptions,
    base: Stats | None = None,
    edits: ClassEdits | None = None,
) -> Schema:
    """Returns the classes, the fit and the kinds of annotation of the data set to be written.

    The classes of a `base` keep their numbers, unless --class_names gives others. Raises DataError
    if no image is left, or if the input does not suit the options.
    """
    _check_has_images(stats, scan_result.diagnostics, options)
    if not LAYOUTS[options.layout].is_complete:
        _check_has_only_a_label(stats, options)

    metadata = copy.copy(scan_result.metadata)
    used_classes = stats.classes_as_read if edits else stats.classes
    unedited_classes = {*used_classes, *metadata.declared_classes}
    base_classes: tuple[str, ...] = ()
    renamable_classes = set(unedited_classes)
    if base:
        base_classes = tuple(_classes_of_base(base, unedited_classes, edits, options))
        renamable_classes.update(base.renamed_classes)
    given_classes = given_class_names(options)
    if edits:
        class_edits.edit_metadata(metadata, edits)
        # --class_names may list the names from before the edits, or those from after them.
        if not set(given_classes) >= stats.classes.keys():
            given_classes = edits.apply_to_names(given_classes)
    classes = _vocabulary(stats, metadata, base_classes, given_classes)
    column_types = dict(sorted(stats.column_types.items()))
    if options.target_column:
        checks.check_target(stats, options.target_column, options.input)
        classes = ()
        column_types[options.target_column] = "float"

    counts = stats.annotations
    # A crop would cut off some of what is annotated.
    default_fit = "pad" if counts["boxes"] or counts["class masks"] else "crop"
    return Schema(
        classes=classes,
        multi_label=stats.multi_label,
        fit=options.fit or default_fit,
        keep_source_ids=stats.source_ids_are_unique,
        object_ids=_object_ids(classes, metadata, options, base) if counts["boxes"] else (),
        masks=counts["masks"] > 0,
        keypoint_names=_keypoint_names(stats, metadata, options),
        column_types=column_types,
        keypoint_mirrors=metadata.keypoint_mirrors if stats.most_keypoints else (),
        class_edits=edits,
        renamed_classes=_new_names(renamable_classes, edits),
        captions=counts["captions"] > 0,
    )


def _check_has_images(
    stats: SampleStats, diagnostics: Diagnostics, options: SelectionOptions
) -> None:
    """Raises DataError if the input has no images, or if all of them were dropped."""
    dropped = diagnostics.dropped
    # Images of a dropped class are not in `stats.total`, because class edits precede the count.
    if dropped and dropped.total() - dropped[CLASS_DROPPED] == stats.total:
        raise checks.all_dropped_error(dropped, options.input, diagnostics.warnings)
    if stats.total:
        return
    if options.where:
        raise DataError(
            f"No image of {options.input} meets the condition {options.where!r}.\n"
            "Correct --where. `shardwright inspect --where` shows what a condition selects."
        )
    ignored = diagnostics.ignored.most_common(_IGNORED_KINDS_TO_SHOW)
    if ignored:
        other_files = ", ".join(f"{count:,} {kind}" for kind, count in ignored)
        cause = f"It holds only other files: {other_files}."
    else:
        cause = "Nothing there was read."
    raise DataError(
        f"No image found in {options.input}. {cause}\n"
        "Point --input at a folder of images, or of class folders; unpack 7z and RAR first. "
        "For images that are stored in another way, see --reader."
    )


def _new_names(names: Iterable[str], edits: ClassEdits | None) -> dict[str, str]:
    """Returns the new name of each of these classes that the edits rename."""
    renames = edits.renames if edits else {}
    return {name: renames[name] for name in sorted(names) if renames.get(name, name) != name}


def _classes_of_base(
    base: Stats, unedited_classes: set[str], edits: ClassEdits | None, options: SelectionOptions
) -> list[str]:
    """Returns the base's classes in their order, under the names that this run gives them.

    No class changes its number. A class that is dropped, or merged into another, stays in the list
    without any images.
    """
    renames = edits.renames if edits else {}
    base_renames = migration.renamed_classes(base, options.rename_classes, renames)
    # For each class of the input: its name in the base, and its name in this run.
    input_names = sorted({*unedited_classes, *base_renames, *renames})
    pairs = [(base_renames.get(name, name), renames.get(name, name)) for name in input_names]
    unchanged = {old for old, new in pairs if old == new}
    new_names: dict[str, str] = {}
    for old, new in pairs:
        if old not in unchanged:
            new_names.setdefault(old, new)
    moves = {name: new_names[name] for name in base.classes if name in new_names}

    # A class cannot take a name that another class has. It then keeps its own name, which may in
    # turn block a third class.
    while True:
        taken = {name for name in base.classes if name not in moves}
        blocked = set()
        for old, new in moves.items():
            if new in taken:
                blocked.add(old)
            taken.add(new)
        if not blocked:
            return [moves.get(name, name) for name in base.classes]
        moves = {old: new for old, new in moves.items() if old not in blocked}


def _check_has_only_a_label(stats: SampleStats, options: SelectionOptions) -> None:
    """Raises DataError if the input has several labels on an image, or boxes, or captions."""
    flag = f"--layout {options.layout}"
    if stats.multi_label:
        raise DataError(
            f"{options.input} has images with several labels, and {flag} holds one.\n"
            "Use --layout standard."
        )
    kinds = [kind for kind in ("boxes", "captions") if stats.annotations[kind]]
    if kinds:
        raise DataError(
            f"{options.input} has {' and '.join(kinds)}, and {flag} holds only a label.\n"
            "Use --layout standard, or leave them out with --include labels."
        )


def _object_ids(
    classes: tuple[str, ...],
    metadata: SourceMetadata,
    options: SelectionOptions,
    base: Stats | None,
) -> tuple[int, ...]:
    """Returns the labels that boxes get, one for each class and in the order of `classes`.

    They are 1, 2, 3 and so on, or the COCO category ids with --keep_category_ids. That flag raises
    DataError unless each class has exactly one id, and shares it with no other.
    """
    if not options.keep_category_ids:
        return tuple(range(1, len(classes) + 1))
    ids_by_class: dict[str, list[str]] = {}
    for name, category_id in sorted(metadata.category_ids):
        ids_by_class.setdefault(name, []).append(category_id)
    if base and base.options.get("keep_category_ids"):
        # A class that has left the input keeps its id from the base.
        base_ids = zip(base.classes, base.object_ids, strict=False)
        ids_by_class = {name: [str(number)] for name, number in base_ids} | ids_by_class

    def conflict(cause: str) -> DataError:
        return DataError(
            f"--keep_category_ids needs one whole number for each class, but in {options.input} "
            f"{cause}.\nDrop --keep_category_ids to number the classes from 1."
        )

    class_by_id: dict[int, str] = {}
    for name in classes:
        ids = ids_by_class.get(name, [])
        if len(ids) != 1 or not _CATEGORY_ID.fullmatch(ids[0]):
            listed_ids = " and ".join(map(repr, ids)) or "no COCO id"
            raise conflict(f"the class {name!r} has {listed_ids}")
        owner = class_by_id.setdefault(int(ids[0]), name)
        if owner != name:
            raise conflict(f"{owner!r} and {name!r} share the id {ids[0]}")
    return tuple(class_by_id)


def _keypoint_names(
    stats: SampleStats, metadata: SourceMetadata, options: SelectionOptions
) -> tuple[str, ...]:
    """Returns the declared keypoint names. Any further keypoints are named by their index."""
    if not stats.most_keypoints:
        return ()
    if len(metadata.keypoint_names) > 1:
        raise DataError(
            f"The files of {options.input} declare different keypoints.\n"
            "Give them all the same `keypoints` lists, or convert them one by one."
        )
    declared = next(iter(metadata.keypoint_names), ())
    unnamed = range(len(declared), stats.most_keypoints)
    return (*declared, *map(str, unnamed))


def _vocabulary(
    stats: SampleStats,
    metadata: SourceMetadata,
    base_classes: tuple[str, ...],
    given_classes: tuple[str, ...],
) -> tuple[str, ...]:
    """Returns all classes in the order of their numbers.

    That is the list from --class_names, if there is one. Otherwise the base's classes come first,
    then those that the input declares, and then all others.
    """
    if not given_classes:
        positions = metadata.declared_classes
        declared = sorted(positions, key=lambda name: (positions[name], name))
        undeclared = _sort_names(stats.classes.keys() - positions.keys())
        return tuple(dict.fromkeys([*base_classes, *declared, *undeclared]))
    unknown = sorted(stats.classes.keys() - set(given_classes))
    if unknown:
        others = f", nor are {len(unknown) - 1} more" if len(unknown) > 1 else ""
        raise DataError(
            f"{stats.examples[unknown[0]]} has the class {unknown[0]!r}, which is not in "
            f"--class_names{others}.\nAdd it to --class_names, or take it out of the input."
        )
    return given_classes


def _sort_names(names: set[str]) -> list[str]:
    """Returns the class names sorted by value if all are whole numbers, and otherwise as text."""
    are_numbers = all(
        name.removeprefix("-").isdecimal() and len(name) < _TOO_LONG_FOR_A_NUMBER for name in names
    )
    if are_numbers:
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)
