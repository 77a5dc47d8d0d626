"""What a user should hear about a data set, be it written or only planned."""

from collections.abc import Iterator

from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.sources.joining.warnings import of_reading
from beam_pipeline.sources.scan_result import Diagnostics
from beam_pipeline.writing.pixel_warnings import of_pixels

_KEYS = {"labels": keys.LABEL, "boxes": keys.OBJECT_LABEL, "captions": keys.CAPTION}


def find_warnings(
    stats: Stats, totals: WriteStats, diagnostics: Diagnostics, options: WriteOptions
) -> Iterator[str]:
    yield from of_reading(diagnostics)
    yield from _annotation_warnings(stats, options)
    is_by_folder = stats.input_format == "folders" and not options.recorded["label_pattern"]
    if options.input_format == "auto" and is_by_folder and len(stats.classes) == 1:
        yield (
            f"There is only one class, {stats.classes[0]}. If the classes are in the files' names, "
            "set --label_pattern. For no labels, set --input_format flat; to keep them, "
            "--input_format folders."
        )
    yield from of_pixels(stats, totals)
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
    captioned = [name for name, split in stats.splits.items() if split.captions]
    for name in stats.splits if captioned else ():
        # A test split's answers are often kept back.
        if name not in captioned and name != TEST:
            yield (
                f"{name} has no captions, and {captioned[0]} has. Check that its annotation files "
                "are there, and named as its images are. `plan` shows which were read."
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
