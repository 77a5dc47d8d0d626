"""Turns images of more than 8 bits, or with bands that are not colours, into 8-bit images.

An image of more than 8 bits per value is called *deep*. One image alone cannot show whether its
values and bands were interpreted as the user meant. So each image only reports *notices*, which
are the names below, and `writing.pixel_stops` judges the notices of the whole data set.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from beam_pipeline.sample import RejectedError
from beam_pipeline.sample.resampling import to_array, to_image

# The image has more than 8 bits, and is not all zero.
DEEP = "deep"
# Without --value_range: the image uses little of its type's range.
NARROW = "narrow"
# Without --value_range: the image has values outside its type's range.
OUTSIDE = "outside"
# With --value_range: the whole image lies above or below that range.
CLIPPED = "clipped"
# A prefix, followed by the number of bits that the image's highest value needs.
HIGH_BITS = "high_bits/"
# A prefix, followed by the number of bits that the image's most negative value needs.
LOW_BITS = "low_bits/"
# A prefix, followed by the number of bands, if the file does not say which bands to show.
BANDS = "bands/"
# The image has an alpha band.
ALPHA = "alpha"
# The alpha band looks like a measurement, such as infrared. "/" and the number of bands follow.
ALPHA_LIKE_DATA = "alpha_like_data"
# The file is a TIFF of 9 to 15 bits.
PACKED = "packed"
# The image is the first of several pages in its file.
MORE_PAGES = "more_pages"

# Images are converted in strips of about this many values, to keep the temporary arrays small.
_VALUES_PER_STRIP = 2**20
# Notices are based on about this many evenly spaced pixels.
_PIXELS_TO_SAMPLE = 2**14
# This share of the values at each end may be hot pixels or other outliers.
_OUTLIER_SHARE = 0.001
# Resampling leaves floating-point images slightly outside 0 to 1, by up to this much.
_OVERSHOOT = 0.02


class Raster(NamedTuple):
    """An image's values as its file holds them, at full depth and with all bands."""

    # Height x width x bands.
    values: np.ndarray
    # The value that stands for white, according to the type or to the file's header.
    white: float
    # Whether the bands are known to be grey or RGB, with or without a last band for alpha.
    has_colours: bool = True
    # Whether the last band was chosen by --bands, and so needs scaling even where it is alpha.
    is_chosen: bool = False
    # Whether the colours have been multiplied by alpha.
    is_premultiplied: bool = False
    # Whether 0 stands for white.
    is_inverted: bool = False
    # The value that marks a pixel as missing, as NaN does.
    no_data: float | None = None

    @classmethod
    def from_array(cls, values: np.ndarray, white: float | None = None) -> Self:
        """Returns the raster of an array. Up to four bands count as grey or RGB, and alpha."""
        values = np.atleast_3d(values)
        return cls(values, white or default_white(values.dtype), has_colours=values.shape[2] <= 4)

    @property
    def bands(self) -> int:
        """Returns the number of bands, including alpha."""
        return self.values.shape[2]

    @property
    def is_deep(self) -> bool:
        """Returns whether the values have any type other than uint8."""
        return self.values.dtype != np.uint8

    @property
    def has_alpha(self) -> bool:
        """Returns whether the last band is treated as transparency."""
        return self.has_colours and not self.is_chosen and self.bands in (2, 4)

    @property
    def colour_values(self) -> np.ndarray:
        """Returns the bands other than alpha."""
        if self.has_alpha:
            return self.values[..., :-1]
        return self.values

    def with_bands(self, numbers: tuple[int, ...]) -> Self:
        """Returns a raster of the given bands, which count from 1.

        Raises RejectedError if the image lacks one of them.
        """
        if max(numbers) > self.bands:
            raise RejectedError(
                "missing_band", f"--bands asks for band {max(numbers)}, and it has {self.bands}"
            )
        values = self.values[..., [number - 1 for number in numbers]]
        return self._replace(values=values, has_colours=True, is_chosen=True)


def default_white(dtype: np.dtype) -> float:
    """Returns the value that stands for white where a file does not state one."""
    if dtype.kind == "f":
        return 1
    return 255 if dtype.itemsize == 1 else 65535


def is_deep_image(image: Image.Image) -> bool:
    """Returns whether a Pillow image has more than 8 bits."""
    return image.mode == "F" or image.mode.startswith("I")


def to_eight_bits(raster: Raster, value_range: tuple[float, float] | None) -> Image.Image:
    """Returns the raster as an 8-bit image, with `value_range` scaled to 0 to 255.

    The default range is from 0 to the raster's white. If the bands are not colours, the image
    shows only the first band.
    """
    if not raster.has_colours:
        raster = raster.with_bands((1,))
    pixels = np.empty(raster.values.shape, np.uint8)
    strip_height = max(1, _VALUES_PER_STRIP // raster.values[0].size)
    for top in range(0, len(pixels), strip_height):
        strip = raster._replace(values=raster.values[top : top + strip_height])
        pixels[top : top + strip_height] = _convert_strip(strip, value_range)
    return to_image(pixels)


def _convert_strip(raster: Raster, value_range: tuple[float, float] | None) -> np.ndarray:
    """Returns a strip's values from 0 to 255, with its alpha band last if it has one.

    Inverted values and premultiplied alpha are undone.
    """
    colours = _scale_to_bytes(raster.colour_values, raster, value_range)
    if raster.is_inverted:
        colours = 255 - colours
    if not raster.has_alpha:
        return colours
    alpha = _scale_to_bytes(raster.values[..., -1:], raster._replace(no_data=None), None)
    if raster.is_premultiplied:
        colours = np.minimum(255, np.rint(colours * 255.0 / np.maximum(alpha, 1)))
    return np.concatenate([colours, alpha], axis=2)


def _scale_to_bytes(
    values: np.ndarray, raster: Raster, value_range: tuple[float, float] | None
) -> np.ndarray:
    """Returns the values scaled from `value_range`, or from 0 to the raster's white, to 8 bits.

    Values outside the range are clipped, and missing ones become 0. The values of an ordinary 8-bit
    raster are returned unchanged.
    """
    if not raster.is_deep and raster.white == 255:
        return values
    if value_range is None and raster.white == 65535:
        scaled = values.clip(0, None) >> 8
    else:
        low, high = value_range or (0, raster.white)
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = np.rint((values.astype(np.float64) - low) * 255 / (high - low))
    scaled[_is_missing(values, raster)] = 0
    return scaled.clip(0, 255).astype(np.uint8)


def _is_missing(values: np.ndarray, raster: Raster) -> np.ndarray:
    missing = np.isnan(values)
    if raster.no_data is not None:
        missing |= values == raster.no_data
    return missing


def sampled_values(raster: Raster) -> np.ndarray:
    """Returns the colour values of evenly spaced pixels, without missing or infinite values."""
    values = _subsample(raster.colour_values)
    is_usable = np.isfinite(values) & ~_is_missing(values, raster)
    return values[is_usable].astype(np.float64)


def _subsample(values: np.ndarray) -> np.ndarray:
    """Returns about `_PIXELS_TO_SAMPLE` evenly spaced pixels, or all of a small image."""
    height, width = values.shape[:2]
    step = max(1, math.isqrt(height * width // _PIXELS_TO_SAMPLE))
    return values[::step, ::step]


def usual_range(values: np.ndarray) -> tuple[float, float]:
    """Returns the lowest and the highest value, ignoring outliers unless all else is equal."""
    low, high = np.quantile(values, [_OUTLIER_SHARE, 1 - _OUTLIER_SHARE], method="nearest")
    if low == high:
        low = values.min()
        high = values.max()
    return float(low), float(high)


def notices(raster: Raster, value_range: tuple[float, float] | None) -> list[str]:
    """Returns the notices about bands and bit depth, which may mean that the 8 bits are wrong."""
    names = []
    if not raster.has_colours:
        names.append(f"{BANDS}{raster.bands}")
    if raster.is_deep:
        names += _depth_notices(raster, value_range)
    return names


def _depth_notices(raster: Raster, value_range: tuple[float, float] | None) -> list[str]:
    """Returns the notices on how a deep image's values fit `value_range`, or their type's range.

    The list is empty if no sampled value differs from 0, and otherwise starts with `DEEP`.
    """
    values = sampled_values(raster)
    if not values.any():
        return []
    low, high = usual_range(values)
    if value_range:
        if low < high and (low >= value_range[1] or high <= value_range[0]):
            return [DEEP, CLIPPED]
        return [DEEP]

    names = [DEEP, f"{HIGH_BITS}{_bits_for(high)}", f"{LOW_BITS}{_bits_for(-low)}"]
    margin = _OVERSHOOT if raster.values.dtype.kind == "f" else 0
    # This is true of 14-bit values in a 16-bit type.
    is_dark = high <= raster.white / 4
    # This is true of thermal images, and of CT scans that are shifted by 32768.
    has_low_contrast = 0 < high - low < raster.white / 16
    if low < -margin or high > raster.white + margin:
        names.append(OUTSIDE)
    elif is_dark or has_low_contrast:
        names.append(NARROW)
    return names


def _bits_for(value: float) -> int:
    return math.ceil(max(0, value)).bit_length()


def alpha_notices(raster: Raster) -> list[str]:
    """Returns the notices about an alpha band: that there is one, and if it looks like data.

    Where an image with real transparency is visible at all, it is mostly opaque, or else evenly
    translucent. An infrared band has many levels, and is hardly ever at its highest.
    """
    if not raster.has_alpha:
        return []
    alpha = _subsample(raster.values[..., -1])
    visible = alpha[alpha > 0]
    opaque_count = np.count_nonzero(visible == raster.white)
    has_many_levels = len(np.unique(visible)) > 4
    if has_many_levels and opaque_count < visible.size / 5:
        return [ALPHA, f"{ALPHA_LIKE_DATA}/{raster.bands}"]
    return [ALPHA]


def to_transform_input(raster: Raster) -> Image.Image | np.ndarray:
    """Returns a copy of the values for --transform: a Pillow image if one band, else an array."""
    if raster.bands > 1:
        return raster.values.copy()
    values = raster.values[..., 0]
    if values.dtype != np.uint16:
        values = values.astype(np.int32 if np.can_cast(values.dtype, np.int32) else np.float32)
    return Image.fromarray(np.ascontiguousarray(values)).copy()


def from_transform_result(result: Image.Image | np.ndarray, source: Raster | None) -> Raster:
    """Returns the raster of what the --transform function returned.

    `source` is the raster that the function was given, if any. The result inherits those of its
    properties that still apply, such as the value of white if the type has the same range.
    """
    values = to_array(result) if isinstance(result, Image.Image) else np.atleast_3d(result)
    if values.dtype == bool:
        values = values.astype(np.uint8) * 255
    raster = Raster.from_array(values)
    if source is None:
        return raster
    if raster.bands == source.bands:
        raster = source._replace(values=values, white=raster.white)
    if not raster.is_deep:
        return raster._replace(no_data=None, is_inverted=False)
    if default_white(values.dtype) == default_white(source.values.dtype):
        return raster._replace(white=source.white)
    return raster
