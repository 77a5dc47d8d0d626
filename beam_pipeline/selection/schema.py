"""Decisions that need the whole input, and that every record must share."""

import re

from beam_pipeline.config.convert import Config
from beam_pipeline.errors import DataError
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.sources.class_names import given_class_names
from beam_pipeline.sources.findings import Notes


def decide_schema(census: SampleStats, notes: Notes, config: Config) -> Schema:
    if not census.total:
        raise DataError(_nothing_found(notes, config))
    if config.layout == "kaggle":
        _check_kaggle(census, config)
    classes, counts = _vocabulary(census, notes, config), census.annotations
    return Schema(
        classes=classes,
        multi_label=census.multi_label,
        fit=config.fit or ("pad" if counts["boxes"] or counts["class masks"] else "crop"),
        keep_source_ids=census.source_ids_are_unique,
        object_ids=_object_ids(classes, notes, config) if counts["boxes"] else (),
        masks=counts["masks"] > 0,
        keypoint_names=_keypoint_names(census, notes, config),
        column_types=dict(sorted(census.column_types.items())),
    )


def _check_kaggle(census: SampleStats, config: Config) -> None:
    if census.multi_label:
        raise DataError(
            f"{config.input} has images with several labels, and --layout kaggle holds one.\n"
            "Use --layout standard."
        )
    if held := [kind for kind in ("boxes", "captions") if census.annotations[kind]]:
        raise DataError(
            f"{config.input} has {' and '.join(held)}, and --layout kaggle holds only a label.\n"
            "Use --layout standard, or leave them out with --include labels."
        )


def _object_ids(classes: tuple[str, ...], notes: Notes, config: Config) -> tuple[int, ...]:
    if not config.keep_category_ids:
        return tuple(range(1, len(classes) + 1))
    ids: dict[str, list[str]] = {}
    for name, category_id in sorted(notes.category_ids):
        ids.setdefault(name, []).append(category_id)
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
            f"--keep_category_ids needs one whole number for each class, but in {config.input} "
            f"{cause}.\nDrop --keep_category_ids to number the classes from 1."
        )
    return tuple(owners)


def _keypoint_names(census: SampleStats, notes: Notes, config: Config) -> tuple[str, ...]:
    if not census.most_keypoints:
        return ()
    if len(notes.keypoint_names) > 1:
        raise DataError(
            f"The files of {config.input} declare different keypoints.\n"
            "Give them all the same `keypoints` lists, or convert them one by one."
        )
    names = min(notes.keypoint_names, default=())
    return (*names, *map(str, range(len(names), census.most_keypoints)))


def _nothing_found(notes: Notes, config: Config) -> str:
    seen = ", ".join(f"{count:,} {kind}" for kind, count in notes.ignored.most_common(8))
    return (
        f"No image found in {config.input}. "
        + (f"It holds only other files: {seen}.\n" if seen else "Nothing there was read.\n")
        + "Point --input at a folder of images, or of class folders; unpack archives first."
    )


def _vocabulary(census: SampleStats, notes: Notes, config: Config) -> tuple[str, ...]:
    if not config.class_names:
        declared = notes.declared_classes
        first = sorted(declared, key=lambda name: (declared[name], name))
        return (*first, *_in_order(census.classes.keys() - declared.keys()))
    names = given_class_names(config)
    if unknown := sorted(census.classes.keys() - set(names)):
        others = f", nor are {len(unknown) - 1} more" if unknown[1:] else ""
        raise DataError(
            f"{census.examples[unknown[0]]} has the class {unknown[0]!r}, which is not in "
            f"--class_names{others}.\nAdd it to --class_names, or take it out of the input."
        )
    return names


def _in_order(names: set[str]) -> list[str]:
    if all(name.removeprefix("-").isdecimal() and len(name) < 100 for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)
