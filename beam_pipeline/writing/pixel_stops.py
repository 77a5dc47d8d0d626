"""Stops a run whose images or class masks would be stored wrongly."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.dataset.write_stats import FOUND, WriteStats
from beam_pipeline.encoding.annotations import mask_kinds
from beam_pipeline.encoding.annotations.class_masks import PADDING
from beam_pipeline.encoding.image import raster
from beam_pipeline.stops import StopError, Way

# Class ids count up from 0 or 1. If the lowest value above 0 in the masks is at least this high,
# and there are only a few values, then the masks mark their classes with shades of grey.
_LOWEST_SHADE = 28
_MAX_SHADES = 16
# Up to this many images may be exceptions, even if they are a large share of a small data set.
_FEW_IMAGES = 10
# A run stops if more than one in this many images has several pages.
_MULTI_PAGE_ONE_IN = 10
_MAX_16_BIT_VALUE = 65535

_WHITE_IS_CLASS_1 = Way("If 255 is class 1, and other values are ids", {"mask_values": "255=1"})
_LIGHT_IS_CLASS_1 = Way("If all that is light is class 1", {"mask_values": "0-127=0,128-255=1"})
_WHITE_IS_IGNORED = Way("If 255 marks pixels to ignore", {"mask_values": "255=255"})


class DecoderNotices(NamedTuple):
    """What the decoder noticed in a number of images. `raster` defines the notices' names."""

    images: int
    # The number of images with each notice.
    counts: Counter[str]
    # An example file for each notice, where one is known.
    examples: Mapping[str, str]

    def such_as(self, prefix: str) -> str:
        """Returns ", such as FILE" for a notice that starts with the prefix, or an empty string."""
        files = [file for name, file in self.examples.items() if name.startswith(prefix)]
        return f", such as {min(files)}" if files else ""


def ask_about_images(totals: WriteStats, images: int, options: WriteOptions) -> None:
    """Raises a stop if the decoder's notices show that the run's images were stored wrongly."""
    notices = DecoderNotices(images, totals.section(FOUND), totals.found_in)
    error = stop_for_images(notices, options)
    if error:
        raise error


def stop_for_images(notices: DecoderNotices, options: WriteOptions) -> StopError | None:
    """Returns the first stop about bands, alpha, pages or value ranges, or None if all is well."""
    return (
        _bands_stop(notices, options)
        or _alpha_stop(notices, options)
        or _pages_stop(notices, options)
        or _range_stop(notices, options)
        or _clipping_stop(notices, options)
    )


def _are_many(count: int, total: int) -> bool:
    """Returns whether a count is over half of the total, or over a quarter and more than a few."""
    return 2 * count > total or (count > _FEW_IMAGES and 4 * count > total)


def _counts_by_number(notices: DecoderNotices, prefix: str) -> Counter[int]:
    """Returns the counts of the notices that are the prefix and a number, by that number."""
    counts: Counter[int] = Counter()
    for name, count in notices.counts.items():
        if name.startswith(prefix) and count:
            counts[int(name.removeprefix(prefix))] = count
    return counts


def _with_auto_range(ways: list[Way], notices: DecoderNotices, options: WriteOptions) -> list[Way]:
    """Returns the ways, with `--value_range auto` added if the run would next stop for that."""
    if not _range_stop(notices, options):
        return ways
    return [Way(meaning, {**flags, "value_range": "auto"}) for meaning, flags in ways]


def _bands_stop(notices: DecoderNotices, options: WriteOptions) -> StopError | None:
    """Returns a stop if any image has bands that it does not identify as colours."""
    by_bands = _counts_by_number(notices, raster.BANDS)
    if not by_bands:
        return None
    ways = []
    # --bands chooses among a TIFF's bands before any transform, so if it is set it cannot help.
    if not options.recorded["bands"]:
        ways = _with_auto_range(_ways_to_choose_bands(min(by_bands)), notices, options)
    counts = " or ".join(map(str, sorted(by_bands)))
    return stops.stop(
        f"{options.input} has images of {counts} bands that do not say which are colours: "
        f"{by_bands.total():,}{notices.such_as(raster.BANDS)}.",
        *ways,
        advice="--bands takes any one or three bands of a TIFF. A --transform can combine bands.",
    )


def _ways_to_choose_bands(fewest_bands: int) -> list[Way]:
    """Returns the likely values of --bands for images that have at least this many bands."""
    ways = []
    if fewest_bands > 4:
        meaning = "If bands 4, 3 and 2 are red, green and blue, as for Sentinel-2 and Landsat 8"
        ways.append(Way(meaning, {"bands": "4,3,2"}))
    if fewest_bands >= 3:
        ways.append(Way("If the first three are red, green and blue", {"bands": "1,2,3"}))
    ways.append(Way("To store the first band as grey", {"bands": "1"}))
    return ways


def _alpha_stop(notices: DecoderNotices, options: WriteOptions) -> StopError | None:
    """Returns a stop if many alpha bands look like measurements, and not like transparency."""
    by_bands = _counts_by_number(notices, f"{raster.ALPHA_LIKE_DATA}/")
    are_many = _are_many(by_bands.total(), notices.counts[raster.ALPHA])
    if "transparency" in options.accept or not are_many:
        return None
    if 2 in by_bands:
        ways = [Way("To store the first band alone", {"bands": "1"})]
    else:
        all_four = {"bands": "1,2,3,4", "channels": "4", "image_format": "png"}
        ways = [
            Way("To store red, green and blue", {"bands": "1,2,3"}),
            Way("To store all four bands", all_four),
        ]
    ways.append(stops.accepting("transparency", "If it really is transparency"))
    return stops.stop(
        f"{options.input} has TIFFs whose last band is marked as alpha, but looks like a "
        f"measurement like infrared: {by_bands.total():,}"
        f"{notices.such_as(raster.ALPHA_LIKE_DATA)}. As alpha, it would wash them out.",
        *_with_auto_range(ways, notices, options),
    )


def _pages_stop(notices: DecoderNotices, options: WriteOptions) -> StopError | None:
    """Returns a stop if more than a small share of the images are TIFFs of several pages."""
    count = notices.counts[raster.MORE_PAGES]
    if "first_page" in options.accept or _MULTI_PAGE_ONE_IN * count <= notices.images:
        return None
    return stops.stop(
        f"{count:,} of {notices.images:,} images in {options.input} are TIFFs of several pages"
        f"{notices.such_as(raster.MORE_PAGES)}. A record holds one image.",
        stops.accepting("first_page", "To store only the first page of each"),
        advice="If the pages are the bands of one image, choose them, as in --bands 3,2,1. "
        "To keep every page, save each as a file of its own.",
    )


def _range_stop(notices: DecoderNotices, options: WriteOptions) -> StopError | None:
    """Returns a stop if images of more than 8 bits need a --value_range to be scaled well."""
    deep = notices.counts[raster.DEEP]
    narrow = notices.counts[raster.NARROW]
    outside = notices.counts[raster.OUTSIDE]
    # A few such files among ordinary 8-bit images do not make the input a set of scans.
    are_strays = narrow <= _FEW_IMAGES and 4 * narrow <= notices.images
    if outside:
        problem = (
            f"{options.input} has signed, 32-bit or floating-point images whose values do not say "
            f"what is black and what is white: {outside:,}{notices.such_as(raster.OUTSIDE)}."
        )
    elif _are_many(narrow, deep) and not are_strays:
        problem = (
            f"{narrow:,} of the {deep:,} 16-bit or floating-point images in {options.input} "
            f"use only a small part of their range{notices.such_as(raster.NARROW)}. "
            "12-bit scans do that. They would be stored nearly black or flat."
        )
    else:
        return None
    ways = []
    if options.recorded["value_range"] != "auto":
        ways.append(Way("To take one range from a sample of them", {"value_range": "auto"}))
    low_bits = max(_counts_by_number(notices, raster.LOW_BITS))
    high_bits = max(_counts_by_number(notices, raster.HIGH_BITS))
    # This is the narrowest range of whole bits that holds every value of every image.
    low = 1 - 2**low_bits
    high = 2**high_bits - 1
    ways.append(
        Way(f"To store {low} as black and {high} as white", {"value_range": f"{low},{high}"})
    )
    if not outside and 1 < high < _MAX_16_BIT_VALUE:
        ways.append(Way("If they really are that dark", {"value_range": "0,65535"}))
    advice = "--value_range takes any LOW,HIGH. It does not change 8-bit images."
    return stops.stop(problem, *ways, advice=advice)


def _clipping_stop(notices: DecoderNotices, options: WriteOptions) -> StopError | None:
    """Returns a stop if many images lie wholly outside the given --value_range."""
    count = notices.counts[raster.CLIPPED]
    deep = notices.counts[raster.DEEP]
    if "clipped_values" in options.accept or not _are_many(count, deep):
        return None
    low, high = options.recorded["value_range"]
    ways = [stops.accepting("clipped_values", "To store them so")]
    if not options.base:
        ways.insert(0, Way("To take one range from a sample of them", {"value_range": "auto"}))
    return stops.stop(
        f"{count:,} of {deep:,} images in {options.input} lie outside --value_range "
        f"{low:g},{high:g}{notices.such_as(raster.CLIPPED)}. They would be stored all black or "
        "all white.",
        *ways,
        advice="Convert images of different scales separately, and merge the data sets.",
    )


def mask_values_in(stats: Stats) -> set[int]:
    """Returns every pixel value that occurs in the class masks of a data set."""
    values: set[int] = set()
    for split in stats.splits.values():
        values.update(int(value) for value in split.mask_pixels)
    return values


def ask_about_masks(totals: WriteStats, options: WriteOptions) -> None:
    """Raises a stop if 255 may be an object in the class masks, or was wrongly taken for one."""
    kinds = totals.section(mask_kinds.SECTION)
    if options.recorded["mask_values"] == mask_kinds.BINARY:
        _ask_about_non_binary_masks(kinds, options)
    # The kinds of masks that are kept from a base may be unknown. Partial counts would mislead.
    if kinds.total() < totals.section("held")["class_masks"]:
        kinds = Counter()
    values = [int(value) for value in totals.section("pixels")]
    ask_about_mask_values(values, kinds, options)


def _ask_about_non_binary_masks(kinds: Counter[str], options: WriteOptions) -> None:
    """Raises a stop if the survey took the masks for black and white, but some hold class ids."""
    count = kinds[mask_kinds.IDS] + kinds[mask_kinds.IDS_AND_255]
    if count:
        raise stops.stop(
            f"The class masks of {options.input} were taken to be black and white, but {count:,} "
            "of them hold other values.",
            _WHITE_IS_CLASS_1,
            _LIGHT_IS_CLASS_1,
            _WHITE_IS_IGNORED,
        )


def ask_about_mask_values(
    values: Collection[int], kinds: Counter[str], options: WriteOptions
) -> None:
    """Raises a stop if masks have no --mask_values, and 255 in them seems to mark an object.

    `values` are all pixel values in the masks, and `kinds` counts the masks by `mask_kinds`.
    """
    if options.recorded["mask_values"] or PADDING not in values:
        return
    others = sorted(set(values) - {0, PADDING})
    white = kinds[mask_kinds.WHITE] + kinds[mask_kinds.SOFT]
    with_ids = kinds[mask_kinds.IDS] + kinds[mask_kinds.IDS_AND_255]
    # If 255 marked pixels to ignore, it would also occur in masks that have class ids.
    white_never_has_ids = white and not kinds[mask_kinds.IDS_AND_255]
    if kinds[mask_kinds.SOFT] > with_ids:
        description = "are mostly black and white, with soft edges"
        way = _LIGHT_IS_CLASS_1
    elif not others:
        description = "hold only 0 and 255"
        way = _WHITE_IS_CLASS_1
    elif others[0] >= _LOWEST_SHADE and len(others) < _MAX_SHADES:
        shades = [*others, PADDING]
        pairs = ",".join(f"{shade}={number}" for number, shade in enumerate(shades, 1))
        description = f"hold the shades {', '.join(map(str, shades))}"
        way = Way("If each shade is a class", {"mask_values": pairs})
    elif white_never_has_ids and (others == [1] or white > with_ids):
        description = "hold either class ids, or only 0 and 255"
        way = _WHITE_IS_CLASS_1
    else:
        return
    raise stops.stop(
        f"The class masks of {options.input} {description}. Stored masks have 255 for padding, "
        "which losses ignore.",
        way,
        _WHITE_IS_IGNORED,
        advice="If the input is a data set whose masks are padded, convert its sources instead.",
    )


def ask_about_unused_bands(totals: WriteStats, options: WriteOptions) -> None:
    """Raises a stop if --bands applied to no file, since the user expects other channels."""
    if options.recorded["bands"] and not totals.section("format")["TIFF"]:
        raise stops.stop(
            f"--bands chooses among the bands of TIFFs, and {options.input} has none.",
            Way("To store the images as they are", {"bands": ""}),
            advice="A --transform can reorder the channels of other formats.",
        )
