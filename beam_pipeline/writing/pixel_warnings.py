"""The warnings about stored pixels and class masks."""

from collections.abc import Iterator

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.dataset.write_stats import FOUND, WriteStats
from beam_pipeline.encoding.annotations.class_masks import PADDING
from beam_pipeline.encoding.image import raster

# Where one of these holds for many images, `pixel_stops` ends the run.
_OF_A_FEW = {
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


def of_pixels(stats: Stats, totals: WriteStats) -> Iterator[str]:
    yield from _mask_warnings(stats)
    found = totals.section(FOUND)
    for name, warning in _OF_A_FEW.items():
        if found[name]:
            yield warning.format(f"{found[name]:,}, such as {totals.found_in[name]}")


def _mask_warnings(stats: Stats) -> Iterator[str]:
    values = {int(value) for split in stats.splits.values() for value in split.mask_pixels}
    known = {*range(len(stats.classes) + 1), *stats.object_ids, PADDING}
    others = sorted(values - known)
    if stats.classes and others:
        yield (
            f"The class masks hold values that are none of the {len(stats.classes):,} classes, "
            f"such as {', '.join(map(str, others[:5]))}. Map them with --mask_values."
        )
