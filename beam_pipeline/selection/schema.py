"""Decisions that need the whole input, and that every record must share."""

import copy
import re
from collections.abc import Iterable

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.dataset import migration
from beam_pipeline.dataset.manifest import CLASS_DROPPED
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample.class_edits import ClassEdits
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection import checks, class_edits
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.scan_result import Diagnostics, ScanResult, SourceMetadata


def decide_schema(
    stats: SampleStats,
    scan_result: ScanResult,
    options: SelectionOptions,
    base: Stats | None = None,
    edits: ClassEdits | None = None,
) -> Schema:
    dropped = scan_result.diagnostics.dropped
    if dropped and dropped.total() - dropped[CLASS_DROPPED] == stats.total:
        raise checks.nothing_left(dropped, options.input, scan_result.diagnostics.warnings)
    if not stats.total:
        raise DataError(_nothing_found(scan_result.diagnostics, options))
    if options.layout == "kaggle":
        _check_kaggle(stats, options)
    metadata, counts = copy.copy(scan_result.metadata), stats.annotations
    seen = {*(stats.classes_as_read if edits else stats.classes), *metadata.declared_classes}
    old = tuple(_classes_of_base(base, seen, edits, options)) if base else ()
    given = given_class_names(options)
    if edits:
        class_edits.edit_metadata(metadata, edits)
        given = given if set(given) >= stats.classes.keys() else edits.of_names(given)
    classes = _vocabulary(stats, metadata, old, given)
    return Schema(
        classes=classes,
        multi_label=stats.multi_label,
        fit=options.fit or ("pad" if counts["boxes"] or counts["class masks"] else "crop"),
        keep_source_ids=stats.source_ids_are_unique,
        object_ids=_object_ids(classes, metadata, options, base) if counts["boxes"] else (),
        masks=counts["masks"] > 0,
        keypoint_names=_keypoint_names(stats, metadata, options),
        column_types=dict(sorted(stats.column_types.items())),
        keypoint_mirrors=metadata.keypoint_mirrors if stats.most_keypoints else (),
        class_edits=edits,
        renamed_classes=_renamed({*seen, *(base.renamed_classes if base else ())}, edits),
        captions=counts["captions"] > 0,
    )


def _renamed(names: Iterable[str], edits: ClassEdits | None) -> dict[str, str]:
    """Returns the new name of each of these classes that has one."""
    renames = edits.renames if edits else {}
    return {name: renames[name] for name in sorted(names) if renames.get(name, name) != name}


def _classes_of_base(
    base: Stats, seen: set[str], edits: ClassEdits | None, options: SelectionOptions
) -> list[str]:
    """Returns the base's classes under their new names. `seen` are the input's, before any edit.

    No class changes its number. One that is dropped, or merged into another, leaves its own empty.
    """
    renames = edits.renames if edits else {}
    earlier = migration.renamed_classes(base, options.rename_classes, renames)
    names = sorted({*seen, *earlier, *renames})
    pairs = [(earlier.get(name, name), renames.get(name, name)) for name in names]
    staying = {before for before, now in pairs if before == now}
    new_names = {before: now for before, now in reversed(pairs) if before not in staying}
    moves = {name: new_names[name] for name in base.classes if name in new_names}
    # A name that another number has, or keeps after all, is not free.
    while True:
        taken, blocked = {name for name in base.classes if name not in moves}, []
        for before, now in moves.items():
            blocked += [before] if now in taken else []
            taken.add(now)
        if not blocked:
            return [moves.get(name, name) for name in base.classes]
        moves = {before: now for before, now in moves.items() if before not in blocked}


def _check_kaggle(stats: SampleStats, options: SelectionOptions) -> None:
    if stats.multi_label:
        raise DataError(
            f"{options.input} has images with several labels, and --layout kaggle holds one.\n"
            "Use --layout standard."
        )
    if held := [kind for kind in ("boxes", "captions") if stats.annotations[kind]]:
        raise DataError(
            f"{options.input} has {' and '.join(held)}, and --layout kaggle holds only a label.\n"
            "Use --layout standard, or leave them out with --include labels."
        )


def _object_ids(
    classes: tuple[str, ...],
    metadata: SourceMetadata,
    options: SelectionOptions,
    base: Stats | None,
) -> tuple[int, ...]:
    if not options.keep_category_ids:
        return tuple(range(1, len(classes) + 1))
    ids: dict[str, list[str]] = {}
    for name, category_id in sorted(metadata.category_ids):
        ids.setdefault(name, []).append(category_id)
    if base and base.options.get("keep_category_ids"):
        ids = {name: [str(n)] for name, n in zip(base.classes, base.object_ids, strict=False)} | ids
    owners: dict[int, str] = {}
    for name in classes:
        own = ids.get(name, [])
        if len(own) != 1 or not re.fullmatch(r"[0-9]{1,18}", own[0]):
            cause = f"the class {name!r} has {' and '.join(map(repr, own)) or 'no COCO id'}"
        elif owners.setdefault(int(own[0]), name) != name:
            cause = f"{owners[int(own[0])]!r} and {name!r} share the id {own[0]}"
        else:
            continue
        raise DataError(
            f"--keep_category_ids needs one whole number for each class, but in {options.input} "
            f"{cause}.\nDrop --keep_category_ids to number the classes from 1."
        )
    return tuple(owners)


def _keypoint_names(
    stats: SampleStats, metadata: SourceMetadata, options: SelectionOptions
) -> tuple[str, ...]:
    if not stats.most_keypoints:
        return ()
    if len(metadata.keypoint_names) > 1:
        raise DataError(
            f"The files of {options.input} declare different keypoints.\n"
            "Give them all the same `keypoints` lists, or convert them one by one."
        )
    names = min(metadata.keypoint_names, default=())
    return (*names, *map(str, range(len(names), stats.most_keypoints)))


def _nothing_found(diagnostics: Diagnostics, options: SelectionOptions) -> str:
    seen = ", ".join(f"{count:,} {kind}" for kind, count in diagnostics.ignored.most_common(8))
    return (
        f"No image found in {options.input}. "
        + (f"It holds only other files: {seen}.\n" if seen else "Nothing there was read.\n")
        + "Point --input at a folder of images, or of class folders; unpack 7z and RAR first."
    )


def _vocabulary(
    stats: SampleStats, metadata: SourceMetadata, old: tuple[str, ...], names: tuple[str, ...]
) -> tuple[str, ...]:
    if not names:
        declared = metadata.declared_classes
        first = sorted(declared, key=lambda name: (declared[name], name))
        rest = _in_order(stats.classes.keys() - declared.keys())
        return tuple(dict.fromkeys([*old, *first, *rest]))
    if unknown := sorted(stats.classes.keys() - set(names)):
        others = f", nor are {len(unknown) - 1} more" if unknown[1:] else ""
        raise DataError(
            f"{stats.examples[unknown[0]]} has the class {unknown[0]!r}, which is not in "
            f"--class_names{others}.\nAdd it to --class_names, or take it out of the input."
        )
    return names


def _in_order(names: set[str]) -> list[str]:
    if all(name.removeprefix("-").isdecimal() and len(name) < 100 for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)
