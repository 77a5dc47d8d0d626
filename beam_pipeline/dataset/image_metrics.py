"""Defines an image's metrics (perceptual hash, colours, quality), and judges flaws from them.

`sketches` measures the metrics. Most functions here accept single numbers and numpy arrays alike.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_pipeline.dataset import keys

# The names of the flaws.
BLANK = "blank"
BLURRY = "blurry"
DARK = "dark"
BRIGHT = "bright"
ODD_SHAPE = "odd_shape"

# The weights of red, green and blue in a grey level. The perceptual hash depends on them.
GREY = np.array([0.299, 0.587, 0.114], np.float32)

# An image is blank if its lightest and darkest grey levels are closer together than this.
_MIN_GREY_RANGE = 8
# An image is dark if even its lightest grey level is below this.
_DARK_BELOW = 48
# An image is bright if even its darkest grey level is above this.
_BRIGHT_ABOVE = 208
_MIN_SHARPNESS = 0.2
_MAX_ASPECT_RATIO = 3.5
# A box is a speck if its longer side is under this many pixels of the source image.
_MIN_BOX_SIDE = 2.5
# A box is a sliver if one side is over this many times as long as the other.
_MAX_BOX_ASPECT_RATIO = 30


class ImageMetrics(NamedTuple):
    """The metrics of one image. Each is a manifest column, which docs/manifest.md describes."""

    phash: str | None = None
    colours: str | None = None
    darkest: int | None = None
    lightest: int | None = None
    sharpness: float | None = None


def _none_to_nan(value: Any) -> Any:
    """Returns the value, or NaN in place of None, because NaN is neither less nor greater."""
    return math.nan if value is None else value


def is_blank(darkest: Any, lightest: Any) -> Any:
    """Returns whether the darkest and lightest grey levels are too close to show any content."""
    return lightest - darkest < _MIN_GREY_RANGE


def is_blurry(sharpness: Any) -> Any:
    """Returns whether a sharpness is too low. An unknown one, None or NaN, is not."""
    return sharpness is not None and sharpness < _MIN_SHARPNESS


def useful_pixels(width: Any, height: Any, sharpness: Any) -> Any:
    """Returns an image's pixel count, or 0 if the image is blurry.

    Among several copies of an image, the copy with the highest value is the best.
    """
    # Arithmetic takes the place of an `if`, so that this works on arrays too.
    one_if_sharp = 1 - is_blurry(sharpness)
    return width * height * one_if_sharp


def flaws(
    darkest: Any, lightest: Any, sharpness: Any, size: tuple[Any, Any]
) -> dict[str, tuple[Any, Any]]:
    """Returns for each flaw's name whether the image has the flaw, and its severity from 0 to 1.

    The arguments are numbers or arrays of numbers, and `size` is `(width, height)`. An unknown
    metric is None or NaN, and gives no flaw.
    """
    darkest, lightest, sharpness = map(_none_to_nan, (darkest, lightest, sharpness))
    grey_range = lightest - darkest
    width, height = size
    # Twice the longer and twice the shorter side, in a form that suits both numbers and arrays.
    # Only their ratio is used.
    longer = width + height + abs(width - height)
    shorter = width + height - abs(width - height)
    has_content = grey_range >= _MIN_GREY_RANGE
    is_well_lit = has_content & (lightest >= _DARK_BELOW) & (darkest <= _BRIGHT_ABOVE)
    return {
        BLANK: (is_blank(darkest, lightest), 1 - grey_range / 255),
        BLURRY: (is_well_lit & is_blurry(sharpness), 1 - sharpness),
        DARK: (has_content & (lightest < _DARK_BELOW), 1 - lightest / 255),
        BRIGHT: (has_content & (darkest > _BRIGHT_ABOVE), darkest / 255),
        ODD_SHAPE: (longer > _MAX_ASPECT_RATIO * shorter, 1 - shorter / longer),
    }


def count_odd_boxes(features: Mapping[str, Any], counts: Mapping[str, int]) -> int:
    """Returns how many of an image's boxes are tiny, very thin, repeated or impossible.

    Impossible boxes have no area or lie outside the image. They were left out of the record's
    `features`, so their number is taken from `counts`, the image's `stat_counts`.
    """
    odd_count = counts.get("repair/object_left_out_without_area", 0)
    odd_count += counts.get("repair/object_left_out_outside_image", 0)
    if keys.OBJECT_TEXT not in features:
        return odd_count
    # The width and height are numbers in a new record, and lists of one number in a parsed record.
    stored_size = (np.ravel(features[key]).item(0) for key in (keys.WIDTH, keys.HEIGHT))
    # These factors turn the record's coordinates, from 0 to 1, into pixels of the source image.
    x_factor, y_factor = map(operator.truediv, stored_size, features[keys.SOURCE_SCALE])
    corners = (features[key] for key in keys.BOX_CORNERS)
    seen = set()
    for name, left, top, right, bottom in zip(features[keys.OBJECT_TEXT], *corners, strict=True):
        shorter, longer = sorted(((right - left) * x_factor, (bottom - top) * y_factor))
        box = name, round(left * x_factor), round(top * y_factor), round(shorter), round(longer)
        if longer < _MIN_BOX_SIDE or longer > _MAX_BOX_ASPECT_RATIO * shorter or box in seen:
            odd_count += 1
        seen.add(box)
    return odd_count
