"""Turns images of more than 8 bits, or with bands that are not colours, into 8-bit images.

One image cannot tell whether its values or its bands were read as they were meant. So each
reports what it noticed, as the findings below, and `writing.pixel_stops` judges the whole set.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from beam_pipeline.sample import RejectedError
from beam_pipeline.sample.resampling import to_array, to_image

# The image has more than 8 bits, and is not all zero.
DEEP = "deep"
# Without --value_range: it uses little of its type's range, or has values outside that range.
NARROW, OUTSIDE = "narrow", "outside"
# With --value_range: all of it lies above or below that range.
CLIPPED = "clipped"
# These two are followed by the number of bits that its highest and its most negative value need.
HIGH_BITS, LOW_BITS = "high_bits/", "low_bits/"
# This is followed by the number of its bands, if the file does not say which of them to show.
BANDS = "bands/"
# It has an alpha band; and that band looks like a measurement, such as infrared.
ALPHA, ALPHA_LIKE_DATA = "alpha", "alpha_like_data"
# It is a TIFF of 9 to 15 bits.
PACKED = "packed"
# It is the first of several pages.
MORE_PAGES = "more_pages"

_VALUES_AT_ONCE, _PIXELS_TO_JUDGE = 2**20, 2**14
# This share of the values at each end may be hot pixels or other outliers.
_OUTLIERS = 0.001
# Resampling leaves floating-point images slightly outside 0 to 1.
_OVERSHOOT = 0.02


class Raster(NamedTuple):
    """An image's values as its file holds them."""

    # Height x width x bands.
    values: np.ndarray
    # The value that stands for white, by the type or by the file's header.
    white: float
    # Whether the bands are known to be grey or RGB, with or without a last band for alpha.
    has_colours: bool = True
    # Whether the last band was chosen by --bands, and so needs scaling even where it is alpha.
    is_chosen: bool = False
    is_premultiplied: bool = False
    is_inverted: bool = False
    # The value that marks a pixel as missing, as NaN does.
    no_data: float | None = None

    @classmethod
    def of(cls, values: np.ndarray, white: float | None = None) -> Self:
        """Returns the raster of an array whose bands are grey or RGB, and then perhaps alpha."""
        values = np.atleast_3d(values)
        return cls(values, white or white_of(values.dtype), has_colours=values.shape[2] <= 4)

    @property
    def bands(self) -> int:
        return self.values.shape[2]

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    @property
    def has_alpha(self) -> bool:
        return self.has_colours and not self.is_chosen and self.bands in (2, 4)

    @property
    def colour_values(self) -> np.ndarray:
        """Returns the bands other than alpha."""
        return self.values[..., :-1] if self.has_alpha else self.values

    def with_bands(self, numbers: tuple[int, ...]) -> Self:
        """Returns a raster of these bands, which count from 1."""
        if max(numbers) > self.bands:
            raise RejectedError(
                "missing_band", f"--bands asks for band {max(numbers)}, and it has {self.bands}"
            )
        values = self.values[..., [number - 1 for number in numbers]]
        return self._replace(values=values, has_colours=True, is_chosen=True)


def white_of(dtype: np.dtype) -> float:
    """Returns the value that stands for white where a file does not state one."""
    if dtype.kind == "f":
        return 1
    return 255 if dtype.itemsize == 1 else 65535


def is_deep_image(image: Image.Image) -> bool:
    """Returns whether a Pillow image has more than 8 bits."""
    return image.mode == "F" or image.mode.startswith("I")


def to_eight_bits(raster: Raster, value_range: tuple[float, float] | None) -> Image.Image:
    """Returns the raster as an 8-bit image. Of bands that are not colours, it shows the first."""
    if not raster.has_colours:
        raster = raster.with_bands((1,))
    pixels = np.empty(raster.values.shape, np.uint8)
    step = max(1, _VALUES_AT_ONCE // raster.values[0].size)
    for top in range(0, len(pixels), step):
        rows = raster._replace(values=raster.values[top : top + step])
        pixels[top : top + step] = _converted(rows, value_range)
    return to_image(pixels)


def _converted(raster: Raster, value_range: tuple[float, float] | None) -> np.ndarray:
    colours = _scaled(raster.colour_values, raster, value_range)
    if raster.is_inverted:
        colours = 255 - colours
    if not raster.has_alpha:
        return colours
    alpha = _scaled(raster.values[..., -1:], raster._replace(no_data=None), None)
    if raster.is_premultiplied:
        colours = np.minimum(255, np.rint(colours * 255.0 / np.maximum(alpha, 1)))
    return np.concatenate([colours, alpha], axis=2)


def _scaled(
    values: np.ndarray, raster: Raster, value_range: tuple[float, float] | None
) -> np.ndarray:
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
    """Returns the colour values of evenly spaced pixels, without those that are missing."""
    values = _spaced(raster.colour_values)
    return values[np.isfinite(values) & ~_is_missing(values, raster)].astype(np.float64)


def _spaced(values: np.ndarray) -> np.ndarray:
    height, width = values.shape[:2]
    step = max(1, math.isqrt(height * width // _PIXELS_TO_JUDGE))
    return values[::step, ::step]


def usual_range(values: np.ndarray) -> tuple[float, float]:
    """Returns the lowest and the highest value, without outliers unless only those differ."""
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    return float(low), float(high)


def notices(raster: Raster, value_range: tuple[float, float] | None) -> list[str]:
    """Returns the names of what could make the 8-bit image a wrong one."""
    found = []
    if not raster.has_colours:
        found.append(f"{BANDS}{raster.bands}")
    if raster.is_deep:
        found += _depth_notices(raster, value_range)
    return found


def _depth_notices(raster: Raster, value_range: tuple[float, float] | None) -> list[str]:
    values = sampled_values(raster)
    if not values.any():
        return []
    low, high = usual_range(values)
    if value_range:
        is_clipped = low < high and (low >= value_range[1] or high <= value_range[0])
        return [DEEP, CLIPPED] if is_clipped else [DEEP]
    found = [DEEP, f"{HIGH_BITS}{_bits_for(high)}", f"{LOW_BITS}{_bits_for(-low)}"]
    margin = _OVERSHOOT if raster.values.dtype.kind == "f" else 0
    if low < -margin or high > raster.white + margin:
        found.append(OUTSIDE)
    # The first holds for 14 bits in 16. The second holds for thermal images, and for CT scans
    # that are shifted by 32768.
    elif high <= raster.white / 4 or 0 < high - low < raster.white / 16:
        found.append(NARROW)
    return found


def _bits_for(value: float) -> int:
    return math.ceil(max(0, value)).bit_length()


def alpha_notices(raster: Raster) -> list[str]:
    """Returns the findings about an alpha band.

    Where an image with real transparency is visible at all, it is mostly opaque, or else evenly
    translucent. An infrared band has many levels, and is hardly ever at its highest.
    """
    if not raster.has_alpha:
        return []
    alpha = _spaced(raster.values[..., -1])
    visible = alpha[alpha > 0]
    opaque = np.count_nonzero(visible == raster.white)
    if len(np.unique(visible)) > 4 and opaque < visible.size / 5:
        return [ALPHA, f"{ALPHA_LIKE_DATA}/{raster.bands}"]
    return [ALPHA]


def for_transform(raster: Raster) -> Image.Image | np.ndarray:
    """Returns a copy of the values: a Pillow image for one band, and an array for several."""
    if raster.bands > 1:
        return raster.values.copy()
    values = raster.values[..., 0]
    if values.dtype != np.uint16:
        values = values.astype(np.int32 if np.can_cast(values.dtype, np.int32) else np.float32)
    return Image.fromarray(np.ascontiguousarray(values)).copy()


def from_transform(result: Image.Image | np.ndarray, given: Raster | None) -> Raster:
    """Returns the raster of what the user's function made. It keeps what still applies to it."""
    values = to_array(result) if isinstance(result, Image.Image) else np.atleast_3d(result)
    if values.dtype == bool:
        values = values.astype(np.uint8) * 255
    made = Raster.of(values)
    if given is None:
        return made
    if made.bands == given.bands:
        made = given._replace(values=values, white=made.white)
    if not made.is_deep:
        return made._replace(no_data=None, is_inverted=False)
    if white_of(values.dtype) == white_of(given.values.dtype):
        return made._replace(white=given.white)
    return made
