"""Finds the warnings about a data set, whether it was written or only planned."""

from collections.abc import Iterator

from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.dataset.write_stats import FOUND, WriteStats
from beam_pipeline.encoding.annotations.class_masks import PADDING
from beam_pipeline.encoding.image import raster
from beam_pipeline.sample.split_names import TEST
from beam_pipeline.sources.joining.warnings import input_warnings
from beam_pipeline.sources.scan_result import Diagnostics
from beam_pipeline.writing.pixel_stops import mask_values_in

# For each kind of annotation in --include, the record key that shows that a data set has it.
_KEY_BY_KIND = {"labels": keys.LABEL, "boxes": keys.OBJECT_LABEL, "captions": keys.CAPTION}
_EXAMPLES_SHOWN = 5
# The warning for each of the decoder's notices. If a notice applies to many images, `pixel_stops`
# stops the run instead.
_NOTICE_WARNINGS = {
    raster.NARROW: (
        "Images of more than 8 bits that use little of their range: {}. They were scaled as the "
        "others were, so they are dark or flat. See --value_range."
    ),
    raster.CLIPPED: "Images that lie outside --value_range, and are black or white: {}.",
    raster.MORE_PAGES: (
        "TIFFs of several pages: {}. Only the first page of each was stored. Save each page as "
        "a file of its own."
    ),
}


def find_warnings(
    stats: Stats, totals: WriteStats, diagnostics: Diagnostics, options: WriteOptions
) -> Iterator[str]:
    """Yields the warnings for `stats.json`: about reading, annotations, pixels, classes, shards."""
    yield from input_warnings(diagnostics)
    yield from _annotation_warnings(stats, options)
    has_pattern = options.recorded["label_pattern"] or options.recorded["path_pattern"]
    is_by_folder = stats.input_format == "folders" and not has_pattern
    if options.input_format == "auto" and is_by_folder and len(stats.classes) == 1:
        yield (
            f"There is only one class, {stats.classes[0]}. If the classes are in the files' names, "
            "set --label_pattern. For no labels, set --input_format flat; to keep them, "
            "--input_format folders."
        )
    yield from _mask_warnings(stats)
    yield from _decoder_warnings(totals)
    yield from _class_warnings(stats.splits, stats.classes)
    yield from _target_warnings(stats, totals)
    yield from shard_warnings(stats, options)
    selected_splits = {split for split, _ in totals.counts}
    for name in sorted(selected_splits - stats.splits.keys()):
        yield f"Every image of {name} was rejected or dropped, so there is no such split."


def _annotation_warnings(stats: Stats, options: WriteOptions) -> Iterator[str]:
    """Yields a warning for each sign that annotations are missing or will be misread.

    The signs are a kind that --include names and the input lacks, a category with the id 0, and a
    split other than the test split that has no captions while another has.
    """
    asked = [kind for kind in _KEY_BY_KIND if kind in options.include]
    absent = [kind for kind in asked if _KEY_BY_KIND[kind] not in stats.features]
    # The default asks for all kinds, which does not mean that the user expects all of them.
    if absent and len(asked) < len(_KEY_BY_KIND) and LAYOUTS[stats.layout].is_complete:
        yield f"--include asks for {' and '.join(absent)}, and the input has none."
    if 0 in stats.object_ids:
        yield "A category has the id 0, which detectors take for the background."
    captioned = [name for name, split in stats.splits.items() if split.captions]
    if not captioned:
        return
    for name in stats.splits:
        # The annotations of a test split are often withheld.
        if name not in captioned and name != TEST:
            yield (
                f"{name} has no captions, and {captioned[0]} has. Check that its annotation files "
                "are there, and named as its images are. `plan` shows which were read."
            )


def _mask_warnings(stats: Stats) -> Iterator[str]:
    """Yields a warning if the class masks hold values that belong to no class."""
    # Masks may count their classes from 0 or from 1, or use the category ids.
    expected = {*range(len(stats.classes) + 1), *stats.object_ids, PADDING}
    unexpected = sorted(mask_values_in(stats) - expected)
    if stats.classes and unexpected:
        examples = ", ".join(map(str, unexpected[:_EXAMPLES_SHOWN]))
        yield (
            f"The class masks hold values that are none of the {len(stats.classes):,} classes, "
            f"such as {examples}. Map them with --mask_values."
        )


def _decoder_warnings(totals: WriteStats) -> Iterator[str]:
    counts = totals.section(FOUND)
    for notice, warning in _NOTICE_WARNINGS.items():
        if counts[notice]:
            yield warning.format(f"{counts[notice]:,}, such as {totals.found_in[notice]}")


def _class_warnings(splits: dict[str, Split], classes: list[str]) -> Iterator[str]:
    """Yields warnings about the splits that lack a class or have unlabelled images."""
    has_labels = any(split.class_counts for split in splits.values())
    for name, split in splits.items():
        missing = []
        if split.class_counts:
            missing = [label for label in classes if not split.class_counts.get(label)]
        if missing:
            listed = ", ".join(missing[:_EXAMPLES_SHOWN])
            if len(missing) > _EXAMPLES_SHOWN:
                listed += f" and {len(missing) - _EXAMPLES_SHOWN} more"
            yield f"{name} has no image of class {listed}."
        # The labels of a test split are often withheld.
        are_withheld = name == TEST and not split.class_counts
        if has_labels and split.unlabelled and not are_withheld:
            yield (
                f"{split.unlabelled:,} of {split.count:,} images in {name} have no label, "
                "and their records have no label key."
            )


def _target_warnings(stats: Stats, totals: WriteStats) -> Iterator[str]:
    """Yields a warning for each split in which images lack the target."""
    if not stats.target_key:
        return
    for name, split in stats.splits.items():
        missing = split.count - totals.section("values", name)[stats.target_key]
        # The targets of a test split are often withheld.
        are_withheld = name == TEST and missing == split.count
        if missing and not are_withheld:
            yield (
                f"{missing:,} of {split.count:,} images in {name} have no value in "
                f"{stats.target_column}, and their records have no target."
            )


def shard_warnings(stats: Stats, options: WriteOptions) -> Iterator[str]:
    """Yields a warning wherever the number of shards does not meet --num_shards or --hosts."""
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
