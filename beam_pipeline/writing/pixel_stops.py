"""Stops a run whose images or class masks would be stored wrongly."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset.write_stats import FOUND, WriteStats
from beam_pipeline.encoding.annotations import mask_kinds
from beam_pipeline.encoding.annotations.class_masks import PADDING
from beam_pipeline.encoding.image import raster
from beam_pipeline.stops import StopError, Way

# Class ids count up from 0 or 1. Masks whose lowest value is this high hold shades of grey.
_LOWEST_SHADE, _MOST_SHADES = 28, 16


class DecoderNotices(NamedTuple):
    """What the decoder noticed in a number of images. The names are those in `raster`."""

    images: int
    counts: Counter[str]
    # A file for each finding, where one is known.
    examples: Mapping[str, str]

    def such_as(self, prefix: str) -> str:
        """Returns words that name a file with a finding that starts so, to end a sentence."""
        files = [file for name, file in self.examples.items() if name.startswith(prefix)]
        return f", such as {min(files)}" if files else ""


def ask_about_images(totals: WriteStats, images: int, options: WriteOptions) -> None:
    """Raises a stop if the decoder's findings in this many images show a wrong result."""
    error = stop_for_images(DecoderNotices(images, totals.section(FOUND), totals.found_in), options)
    if error:
        raise error


def stop_for_images(found: DecoderNotices, options: WriteOptions) -> StopError | None:
    return (
        _bands_stop(found, options)
        or _alpha_stop(found, options)
        or _pages_stop(found, options)
        or _range_stop(found, options)
        or _clipping_stop(found, options)
    )


def _are_many(count: int, total: int) -> bool:
    """Returns whether a count is more than a few exceptions among the total."""
    return 2 * count > total or (count > 10 and 4 * count > total)


def _numbered(found: DecoderNotices, prefix: str) -> Counter[int]:
    """Returns the counts of the findings that end in a number, by that number."""
    names = [name for name in found.counts if name.startswith(prefix) and found.counts[name]]
    return Counter({int(name.removeprefix(prefix)): found.counts[name] for name in names})


def _with_range(ways: list[Way], found: DecoderNotices, options: WriteOptions) -> list[Way]:
    """Adds `--value_range auto` to each way, where the run would otherwise stop for that next."""
    if not _range_stop(found, options):
        return ways
    return [Way(meaning, {**flags, "value_range": "auto"}) for meaning, flags in ways]


def _bands_stop(found: DecoderNotices, options: WriteOptions) -> StopError | None:
    by_bands = _numbered(found, raster.BANDS)
    if not by_bands:
        return None
    fewest = min(by_bands)
    ways = []
    if fewest > 4:
        meaning = "If bands 4, 3 and 2 are red, green and blue, as for Sentinel-2 and Landsat 8"
        ways.append(Way(meaning, {"bands": "4,3,2"}))
    if fewest >= 3:
        ways.append(Way("If the first three are red, green and blue", {"bands": "1,2,3"}))
    ways.append(Way("To store the first band as grey", {"bands": "1"}))
    counts = " or ".join(map(str, sorted(by_bands)))
    return stops.stop(
        f"{options.input} has images of {counts} bands that do not say which are colours: "
        f"{by_bands.total():,}{found.such_as(raster.BANDS)}.",
        # --bands chooses among a TIFF's bands, before any transform.
        *([] if options.recorded["bands"] else _with_range(ways, found, options)),
        advice="--bands takes any one or three bands of a TIFF. A --transform can combine bands.",
    )


def _alpha_stop(found: DecoderNotices, options: WriteOptions) -> StopError | None:
    by_bands = _numbered(found, f"{raster.ALPHA_LIKE_DATA}/")
    if "transparency" in options.accept or not _are_many(
        by_bands.total(), found.counts[raster.ALPHA]
    ):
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
        f"measurement like infrared: {by_bands.total():,}{found.such_as(raster.ALPHA_LIKE_DATA)}. "
        "As alpha, it would wash them out.",
        *_with_range(ways, found, options),
    )


def _pages_stop(found: DecoderNotices, options: WriteOptions) -> StopError | None:
    count = found.counts[raster.MORE_PAGES]
    if "first_page" in options.accept or 10 * count <= found.images:
        return None
    return stops.stop(
        f"{count:,} of {found.images:,} images in {options.input} are TIFFs of several pages"
        f"{found.such_as(raster.MORE_PAGES)}. A record holds one image.",
        stops.accepting("first_page", "To store only the first page of each"),
        advice="If the pages are the bands of one image, choose them, as in --bands 3,2,1. "
        "To keep every page, save each as a file of its own.",
    )


def _range_stop(found: DecoderNotices, options: WriteOptions) -> StopError | None:
    deep, narrow = found.counts[raster.DEEP], found.counts[raster.NARROW]
    # A few such files among ordinary photos do not make it a set of scans.
    are_strays = narrow <= 10 and 4 * narrow <= found.images
    if found.counts[raster.OUTSIDE]:
        seen = (
            f"{options.input} has signed, 32-bit or floating-point images whose values do not say "
            f"what is black and what is white: {found.counts[raster.OUTSIDE]:,}"
            f"{found.such_as(raster.OUTSIDE)}."
        )
    elif _are_many(narrow, deep) and not are_strays:
        seen = (
            f"{narrow:,} of the {deep:,} 16-bit or floating-point images in "
            f"{options.input} use only a small part of their range{found.such_as(raster.NARROW)}. "
            "12-bit scans do that. They would be stored nearly black or flat."
        )
    else:
        return None
    ways = []
    if options.recorded["value_range"] != "auto":
        ways.append(Way("To take one range from a sample of them", {"value_range": "auto"}))
    low_bits = max(_numbered(found, raster.LOW_BITS))
    high_bits = max(_numbered(found, raster.HIGH_BITS))
    low, high = 1 - 2**low_bits, 2**high_bits - 1
    ways.append(
        Way(f"To store {low} as black and {high} as white", {"value_range": f"{low},{high}"})
    )
    if not found.counts[raster.OUTSIDE] and 1 < high < 65535:
        ways.append(Way("If they really are that dark", {"value_range": "0,65535"}))
    advice = "--value_range takes any LOW,HIGH. It does not change 8-bit images."
    return stops.stop(seen, *ways, advice=advice)


def _clipping_stop(found: DecoderNotices, options: WriteOptions) -> StopError | None:
    count, deep = found.counts[raster.CLIPPED], found.counts[raster.DEEP]
    if "clipped_values" in options.accept or not _are_many(count, deep):
        return None
    low, high = options.recorded["value_range"]
    ways = [stops.accepting("clipped_values", "To store them so")]
    if not options.base:
        ways.insert(0, Way("To take one range from a sample of them", {"value_range": "auto"}))
    return stops.stop(
        f"{count:,} of {deep:,} images in {options.input} lie outside --value_range "
        f"{low:g},{high:g}{found.such_as(raster.CLIPPED)}. They would be stored all black or "
        "all white.",
        *ways,
        advice="Convert images of different scales separately, and merge the data sets.",
    )


def ask_about_masks(totals: WriteStats, options: WriteOptions) -> None:
    """Raises a stop if 255 may be an object in the class masks, or was wrongly taken for one."""
    kinds = totals.section(mask_kinds.SECTION)
    if options.recorded["mask_values"] == mask_kinds.BINARY:
        _ask_about_exceptions(kinds, options)
    # Records that are kept from a base may not have been counted.
    if kinds.total() < totals.section("held")["class_masks"]:
        kinds = Counter()
    ask_about_mask_values([int(value) for value in totals.section("pixels")], kinds, options)


_WHITE_IS_CLASS_1 = Way("If 255 is class 1, and other values are ids", {"mask_values": "255=1"})
_LIGHT_IS_CLASS_1 = Way("If all that is light is class 1", {"mask_values": "0-127=0,128-255=1"})
_WHITE_IS_IGNORED = Way("If 255 marks pixels to ignore", {"mask_values": "255=255"})


def _ask_about_exceptions(kinds: Counter[str], options: WriteOptions) -> None:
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
    """Raises a stop if the values of unmapped masks suggest that 255 is an object."""
    if options.recorded["mask_values"] or PADDING not in values:
        return
    others = sorted(set(values) - {0, PADDING})
    white = kinds[mask_kinds.WHITE] + kinds[mask_kinds.SOFT]
    with_ids = kinds[mask_kinds.IDS] + kinds[mask_kinds.IDS_AND_255]
    # Where 255 is ignored, it also turns up in masks that have ids.
    stands_apart = white and not kinds[mask_kinds.IDS_AND_255]
    if kinds[mask_kinds.SOFT] > with_ids:
        seen, way = "are mostly black and white, with soft edges", _LIGHT_IS_CLASS_1
    elif not others:
        seen, way = "hold only 0 and 255", _WHITE_IS_CLASS_1
    elif others[0] >= _LOWEST_SHADE and len(others) < _MOST_SHADES:
        shades = [*others, PADDING]
        pairs = ",".join(f"{shade}={number}" for number, shade in enumerate(shades, 1))
        seen = f"hold the shades {', '.join(map(str, shades))}"
        way = Way("If each shade is a class", {"mask_values": pairs})
    elif stands_apart and (others == [1] or white > with_ids):
        seen, way = "hold either class ids, or only 0 and 255", _WHITE_IS_CLASS_1
    else:
        return
    raise stops.stop(
        f"The class masks of {options.input} {seen}. Stored masks have 255 for padding, which "
        "losses ignore.",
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
