"""The warnings about stored pixels and class masks."""

from collections.abc import Iterator

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.annotations.class_masks import PADDING
from beam_pipeline.encoding.image.decode import MORE_PAGES, NARROW_RANGE

_LOSSES = {
    NARROW_RANGE: (
        "16-bit images that use less than an eighth of their range: {:,}. They were stored nearly "
        "black. Scale them to the full range, or to 8 bits, first."
    ),
    MORE_PAGES: (
        "TIFFs of several pages: {:,}. Only the first page of each was stored. Save each page as "
        "a file of its own."
    ),
}


def of_pixels(stats: Stats, totals: WriteStats) -> Iterator[str]:
    yield from _mask_warnings(stats)
    yield from (_LOSSES[loss].format(count) for loss, count in totals.section("loss").items())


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
