"""What a user should hear about a data set, be it written or only planned."""

from collections.abc import Iterator

from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.annotations.class_masks import PADDING
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.sources import paths
from beam_pipeline.sources.findings import (
    IN_TWO_SPLITS,
    LABELLED_TWICE,
    NOT_ANNOTATED,
    OUTSIDE_ROOT,
    Diagnostics,
)

_KEYS = {"labels": keys.LABEL, "boxes": keys.OBJECT_LABEL, "captions": keys.CAPTION}
_ANNOTATION_FILES = (".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml")


def find_warnings(
    stats: Stats, totals: WriteStats, diagnostics: Diagnostics, options: WriteOptions
) -> Iterator[str]:
    yield from sorted(diagnostics.warnings)
    yield from _annotation_warnings(stats, diagnostics, options)
    if options.input_format == "auto" and stats.input_format == "folders":
        yield from _folder_warnings(stats.classes)
    yield from _object_warnings(stats.splits)
    yield from _mask_warnings(stats)
    yield from _class_warnings(stats.splits, stats.classes)
    yield from _shard_warnings(stats, options)
    for name in sorted({split for split, _ in totals.counts} - stats.splits.keys()):
        yield f"Every image of {name} was rejected or dropped, so there is no such split."


def _annotation_warnings(
    stats: Stats, diagnostics: Diagnostics, options: WriteOptions
) -> Iterator[str]:
    examples = diagnostics.examples
    if count := diagnostics.repairs[IN_TWO_SPLITS]:
        yield (
            f"Images listed in two splits: {count:,}, such as {examples[IN_TWO_SPLITS]}. "
            "Each was written once: to test if it is listed there, else to validation."
        )
    if count := diagnostics.ignored[NOT_ANNOTATED]:
        yield (
            f"Images that no annotation names were not written: {count:,}, such as "
            f"{examples[NOT_ANNOTATED]}."
        )
    if count := diagnostics.suspicious[LABELLED_TWICE]:
        yield (
            f"Images listed more than once with different labels: {count:,}, such as "
            f"{examples[LABELLED_TWICE]}. Each gets all of them, which makes the data set "
            "multi-label. If an image should have one label, remove the other rows."
        )
    if count := diagnostics.suspicious[OUTSIDE_ROOT]:
        yield (
            f"Images named by an absolute path outside the input: {count:,}, such as "
            f"{examples[OUTSIDE_ROOT]}. If you trust the annotations, --allow_outside_root says so."
        )
    if options.input_format == "auto" and set(stats.input_format.split("+")) <= {
        "",
        "folders",
        "flat",
    }:
        yield from _unread_files(diagnostics)
    asked = [kind for kind in _KEYS if kind in options.include]
    absent = [kind for kind in asked if _KEYS[kind] not in stats.features]
    if absent and len(asked) < len(_KEYS) and stats.layout == "standard":
        yield f"--include asks for {' and '.join(absent)}, and the input has none."
    if 0 in stats.object_ids:
        yield "A category has the id 0, which detectors take for the background."
    boxes = sum(sum(split.object_counts.values()) for split in stats.splits.values())
    if 3 * stats.repairs.get("box_corners_swapped", 0) > max(boxes, 10):
        yield "Many boxes had their corners swapped. If they hold sizes, set --box_format xywh."


def _folder_warnings(classes: list[str]) -> Iterator[str]:
    """A folder that is no class, taken for one."""
    way_out = "For no labels, set --input_format flat; to keep them, --input_format folders."
    kinds = [c for c in classes if paths.names_images(c) or c.lower() in ("mask", "masks")]
    splits = {name: split for name in classes if (split := paths.split_of_name(name))}
    if len(set(splits.values())) > 1:
        yield (
            f"The folders {', '.join(list(splits)[:5])} were read as classes, and look like "
            f"splits. If they are, call them train, validation and test. {way_out}"
        )
    elif len(classes) == 1:
        yield (
            f"There is only one class, {classes[0]}. If that folder holds the classes or the "
            f"annotations, give it as --input. {way_out}"
        )
    elif kinds:
        yield (
            f"Folders read as classes, that look like none: {', '.join(kinds[:5])}. A folder of "
            f"masks needs --class_masks. {way_out}"
        )


def _object_warnings(splits: dict[str, Split]) -> Iterator[str]:
    """A test split's answers are often kept back."""
    full = [name for name, split in splits.items() if any(split.object_counts.values())]
    for name in splits if full else ():
        if name not in full and name != TEST:
            yield (
                f"{name} has no boxes, and {full[0]} has. Check that its annotations are there, "
                "in a folder that is spelled like that of its images."
            )


def _mask_warnings(stats: Stats) -> Iterator[str]:
    values = {int(value) for split in stats.splits.values() for value in split.mask_pixels}
    known = {*range(len(stats.classes) + 1), *stats.object_ids, PADDING}
    if values - {0} == {PADDING}:
        yield (
            "The class masks hold only 0 and 255, and 255 is the padding, which losses ignore. "
            "If it is the object, set --mask_values 255=1."
        )
    elif stats.classes and (others := sorted(values - known)):
        yield (
            f"The class masks hold values that are none of the {len(stats.classes):,} classes, "
            f"such as {', '.join(map(str, others[:5]))}. Map them with --mask_values."
        )


def _unread_files(diagnostics: Diagnostics) -> Iterator[str]:
    counts = [
        f"{diagnostics.ignored[kind]:,} {kind}"
        for kind in _ANNOTATION_FILES
        if diagnostics.ignored[kind]
    ]
    if counts:
        yield (
            f"Files not read as annotations: {', '.join(counts)}. If they are some, give one as "
            "--input, or name their --input_format."
        )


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


def _shard_warnings(stats: Stats, options: WriteOptions) -> Iterator[str]:
    if options.num_shards and options.num_shards % options.hosts:
        yield f"--num_shards {options.num_shards} was rounded up for --hosts {options.hosts}."
    for name, split in stats.splits.items():
        count = min(len(stats.shards_of(name, size)) for size in stats.sizes)
        if count % options.hosts:
            yield (
                f"{name} has only {split.count} images, so {options.hosts} hosts cannot divide "
                "its shards evenly."
            )
        elif count < (options.num_shards or 0):
            yield (
                f"{name} has only {split.count} images, so it has {count} shards, "
                f"not {options.num_shards}: none may be empty."
            )
