"""The stops that need the whole picture of a run. `plan` makes the same checks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from beam_pipeline import stops
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import keys, manifest
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.selection import removals
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.writing.identity import WantedDataset

_KEYS = {"labels": keys.LABEL, "boxes": keys.OBJECT_LABEL, "captions": keys.CAPTION}
_NO_VALUE = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>"}
_NO_CLASS = re.compile("(?i)(jpeg)?(images?|imgs?)|masks|annotations")
_NAMES_SHOWN = 5


def ask_before_encoding(wanted: WantedDataset, scan_result: ScanResult) -> None:
    """Raises the first stop that shows before any image is read."""
    options, classes, base = wanted.options, wanted.spec.schema.classes, wanted.base
    if base:
        removals.check_removals(scan_result.diagnostics, base.stats, options)
    # A class that the base has, or that --class_names lists, is one that the user means.
    if options.recorded["class_names"]:
        return
    new_classes = set(classes) - set(base.stats.classes if base else ())
    is_guessed = options.input_format == "auto" and not options.recorded["label_pattern"]
    if is_guessed and scan_result.metadata.input_formats == {"folders"}:
        _check_class_folders(sorted(new_classes), len(classes), options)
    if scan_result.metadata.input_formats != {"shardwright"}:
        _check_spellings(classes, new_classes, options)
        _check_placeholders(new_classes, options)


def ask_about_columns(names: Iterable[str], wanted: WantedDataset) -> None:
    """Stops where a user's column has the name of one of the manifest's own."""
    known = wanted.base.stats.features if wanted.base else {}
    for name in filter(manifest.clashes, names):
        key = keys.COLUMN_PREFIX + name
        if key not in known and "column_clash" not in wanted.options.accept:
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
    """Stops where a folder that is no class would become one."""
    splits = {name: roles.read_name(name).split for name in names if roles.read_name(name).split}
    kinds = [name for name in names if _NO_CLASS.fullmatch(name)]
    if len(set(splits.values())) > 1:
        suspects, looks_like = list(splits), "splits"
        advice = "If they are splits, call them train, validation and test."
    elif kinds and class_count > 1:
        suspects, looks_like = kinds, "kinds of files"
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


def _check_spellings(classes: Sequence[str], new: set[str], options: WriteOptions) -> None:
    """Stops where one class may be spelled in several ways."""
    by_spelling = defaultdict(list)
    for name in classes:
        by_spelling[" ".join(name.casefold().split())].append(name)
    alike = [names for names in by_spelling.values() if len(names) > 1 and new & set(names)]
    if not alike or "similar_classes" in options.accept:
        return
    ways = [stops.accepting("similar_classes", "If they are different classes")]
    renames = {name: first for first, *others in alike for name in others}
    earlier = options.recorded["rename_classes"]
    if isinstance(earlier, dict) and all(map(_can_be_typed, [*renames, *renames.values()])):
        renames |= {old: renames.get(new_name, new_name) for old, new_name in earlier.items()}
        pairs = _as_flag([f"{old}={new_name}" for old, new_name in renames.items()])
        ways.insert(0, stops.Way("To merge them", {"rename_classes": pairs}))
    shown = [" and ".join(map(repr, names)) for names in alike[:_NAMES_SHOWN]]
    raise stops.stop(
        f"Classes in {options.input} differ only in case or spacing: {'; '.join(shown)}.",
        *ways,
        advice="If they are one class, you can also spell them alike in the input.",
    )


def _check_placeholders(new: set[str], options: WriteOptions) -> None:
    """Stops where a word for a missing label would become a class."""
    names = sorted(new & _NO_VALUE)
    if not names or "placeholder_class" in options.accept:
        return
    ways = [stops.accepting("placeholder_class", "If it is a real class")]
    earlier = options.recorded["drop_classes"]
    if not isinstance(earlier, str):
        flags = {"drop_classes": _as_flag([*earlier, *names])}
        ways.insert(0, stops.Way("To leave out what has this label", flags))
    raise stops.stop(
        f"{names[0]!r} in {options.input} would become a class, but often means that the label "
        "is missing.",
        *ways,
        advice="To keep such images without a label, leave their label empty.",
    )


def _can_be_typed(name: str) -> bool:
    """Returns whether a list in a flag can hold this class name."""
    return name == name.strip() and not re.search("[,=\n]", name)


def _as_flag(items: Sequence[str]) -> str:
    """A list without a comma would be split at each plus sign."""
    text = ",".join(items)
    return f"{text}," if "+" in text and "," not in text else text


def _check_something_is_included(stats: Stats, options: WriteOptions) -> None:
    """Stops where --include names only kinds of annotation that the input lacks."""
    is_default = list(options.include) == options.defaults["include"]
    asked = [kind for kind in _KEYS if kind in options.include]
    is_annotated = not {*_KEYS.values(), keys.CLASS_MASK}.isdisjoint(stats.features)
    if is_default or is_annotated or not asked or stats.layout != "standard":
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
    """Stops where so many boxes are inside out that they must be in another format."""
    swapped = stats.repairs.get("box_corners_swapped", 0)
    boxes = sum(split.objects for split in stats.splits.values())
    if 3 * swapped <= max(boxes, 10) or "swapped_corners" in options.accept:
        return
    ways = [stops.accepting("swapped_corners", "If they are two corners, in any order")]
    if stats.input_format in ("table", "coco", "parquet", "tfrecord", "array_record"):
        ways.insert(0, stops.Way("If they are a corner and a size", {"box_format": "xywh"}))
    raise stops.stop(
        f"{swapped:,} boxes in {options.input} end before they start. Their last two numbers "
        "may be a width and a height, and not a corner.",
        *ways,
    )


def _check_every_split_is_annotated(stats: Stats, options: WriteOptions) -> None:
    """Stops where a split that the input states would say that its images show nothing.

    A test split is exempt, as its answers are often kept back.
    """
    if "unannotated_split" in options.accept:
        return
    for field, kind in (("objects", "boxes"), ("masks", "masks")):
        annotated = [name for name, split in stats.splits.items() if getattr(split, field)]
        for name, split in stats.splits.items():
            is_exempt = name == TEST or name in options.requested_splits
            if not annotated or name in annotated or is_exempt:
                continue
            if kind == "boxes" or split.objects:
                raise stops.stop(
                    f"The split {name} of {options.input} has no {kind}, and {annotated[0]} has.",
                    stops.accepting("unannotated_split", f"To write {name} without {kind}"),
                    advice="Check that its annotation files are there, and are named as its "
                    "images are.",
                )
