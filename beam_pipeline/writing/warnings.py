"""What a user should hear about a data set, be it written or only planned."""

import re
from collections import defaultdict
from collections.abc import Iterator

from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.sources import roles
from beam_pipeline.sources.findings import Diagnostics
from beam_pipeline.sources.warnings import of_reading
from beam_pipeline.writing.pixel_warnings import of_pixels

_KEYS = {"labels": keys.LABEL, "boxes": keys.OBJECT_LABEL, "captions": keys.CAPTION}
_NO_VALUE = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>"}


def find_warnings(
    stats: Stats, totals: WriteStats, diagnostics: Diagnostics, options: WriteOptions
) -> Iterator[str]:
    yield from of_reading(diagnostics)
    yield from _annotation_warnings(stats, options)
    is_by_folder = stats.input_format == "folders" and not options.recorded["label_pattern"]
    if options.input_format == "auto" and is_by_folder:
        yield from _folder_warnings(stats.classes)
    yield from _empty_splits(stats.splits)
    yield from of_pixels(stats, totals)
    yield from _name_warnings(stats.classes)
    yield from _class_warnings(stats.splits, stats.classes)
    yield from of_shards(stats, options)
    for name in sorted({split for split, _ in totals.counts} - stats.splits.keys()):
        yield f"Every image of {name} was rejected or dropped, so there is no such split."


def _annotation_warnings(stats: Stats, options: WriteOptions) -> Iterator[str]:
    asked = [kind for kind in _KEYS if kind in options.include]
    absent = [kind for kind in asked if _KEYS[kind] not in stats.features]
    if absent and len(asked) < len(_KEYS) and stats.layout == "standard":
        yield f"--include asks for {' and '.join(absent)}, and the input has none."
    if 0 in stats.object_ids:
        yield "A category has the id 0, which detectors take for the background."
    boxes = sum(split.objects for split in stats.splits.values())
    if 3 * stats.repairs.get("box_corners_swapped", 0) > max(boxes, 10):
        yield "Many boxes had their corners swapped. If they hold sizes, set --box_format xywh."


def _folder_warnings(classes: list[str]) -> Iterator[str]:
    """A folder that is no class, taken for one."""
    way_out = "For no labels, set --input_format flat; to keep them, --input_format folders."
    kinds = [c for c in classes if re.fullmatch("(?i)(jpeg)?(images?|imgs?)|masks|annotations", c)]
    splits = {name: split for name in classes if (split := roles.read_name(name).split)}
    if len(set(splits.values())) > 1:
        yield (
            f"The folders {', '.join(list(splits)[:5])} were read as classes, and look like "
            f"splits. If they are, call them train, validation and test. {way_out}"
        )
    elif len(classes) == 1:
        yield (
            f"There is only one class, {classes[0]}. If the classes are in the files' names, set "
            f"--label_pattern. {way_out}"
        )
    elif kinds:
        yield (
            f"Folders read as classes, that look like none: {', '.join(kinds[:5])}. A folder of "
            f"masks needs --class_masks. {way_out}"
        )


def _empty_splits(splits: dict[str, Split]) -> Iterator[str]:
    """A test split's answers are often kept back."""
    for kind, word in (("objects", "boxes"), ("masks", "masks"), ("captions", "captions")):
        full = [name for name, split in splits.items() if getattr(split, kind)]
        for name in splits if full else ():
            if name not in full and name != TEST and (kind != "masks" or splits[name].objects):
                yield (
                    f"{name} has no {word}, and {full[0]} has. Check that its annotation files are "
                    "there, and named as its images are. `plan` shows which were read."
                )


def _name_warnings(classes: list[str]) -> Iterator[str]:
    alike = defaultdict(list)
    for name in classes:
        alike[" ".join(name.casefold().split())].append(name)
    if twins := [" and ".join(map(repr, names)) for names in alike.values() if names[1:]]:
        yield (
            f"Classes that differ only in case or spacing: {'; '.join(twins[:3])}. If they are "
            "one, spell them alike."
        )
    for name in filter(_NO_VALUE.__contains__, classes):
        yield f"{name!r} became a class. If it means that a label is missing, leave it empty."


def _class_warnings(splits: dict[str, Split], classes: list[str]) -> Iterator[str]:
    labelled = any(split.class_counts for split in splits.values())
    for name, split in splits.items():
        if missing := [c for c in classes if split.class_counts and not split.class_counts.get(c)]:
            more = f" and {len(missing) - 5} more" if missing[5:] else ""
            yield f"{name} has no image of class {', '.join(missing[:5])}{more}."
        if labelled and split.unlabelled and (split.class_counts or name != TEST):
            yield (
                f"{split.unlabelled:,} of {split.count:,} images in {name} have no label, "
                "and their records have no label key."
            )


def of_shards(stats: Stats, options: WriteOptions) -> Iterator[str]:
    if options.num_shards and options.num_shards % options.hosts:
        yield f"--num_shards {options.num_shards} was rounded up for --hosts {options.hosts}."
    for name, split in stats.splits.items():
        count = min(len(stats.shards_of(name, size)) for size in stats.sizes)
        if options.append:
            if count % options.hosts:
                yield f"{options.hosts} hosts cannot divide the {count} shards of {name} evenly."
        elif count % options.hosts:
            yield (
                f"{name} has only {split.count} images, so {options.hosts} hosts cannot divide "
                "its shards evenly."
            )
        elif count < (options.num_shards or 0):
            yield (
                f"{name} has only {split.count} images, so it has {count} shards, "
                f"not {options.num_shards}: none may be empty."
            )
