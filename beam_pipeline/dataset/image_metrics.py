"""What an image looks like, in a few values: a perceptual hash, its colours and its quality."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_pipeline.dataset import keys

BLANK, BLURRY, DARK, BRIGHT, ODD_SHAPE = "blank", "blurry", "dark", "bright", "odd_shape"
# Each channel's share of a grey level. The hash depends on it.
GREY = np.array([0.299, 0.587, 0.114], np.float32)
# In grey levels.
_LEAST_RANGE, _DARK_UP_TO, _BRIGHT_FROM = 8, 48, 208
_LEAST_SHARPNESS, _LONGEST_SHAPE = 0.2, 3.5
_SPECK, _SLIVER = 2.5, 30


class ImageMetrics(NamedTuple):
    """Each is a column of the manifest, which docs/manifest.md describes."""

    phash: str | None = None
    colours: str | None = None
    darkest: int | None = None
    lightest: int | None = None
    sharpness: float | None = None


def _or_nan(value: Any) -> Any:
    """No comparison holds for it."""
    return math.nan if value is None else value


def is_blank(darkest: Any, lightest: Any) -> Any:
    return lightest - darkest < _LEAST_RANGE


def is_blurry(sharpness: Any) -> Any:
    return sharpness is not None and sharpness < _LEAST_SHARPNESS


def useful_pixels(width: Any, height: Any, sharpness: Any) -> Any:
    """Of several copies, that with the most is the best. A blurred one has none."""
    return width * height * (1 - is_blurry(sharpness))


def flaws(
    darkest: Any, lightest: Any, sharpness: Any, size: tuple[Any, Any]
) -> dict[str, tuple[Any, Any]]:
    """For each: whether the image has it, and how badly, from 0 to 1.

    The values are numbers or arrays of them, with None or NaN for those that are unknown.
    """
    darkest, lightest, sharpness = map(_or_nan, (darkest, lightest, sharpness))
    (width, height), span = size, lightest - darkest
    longer, shorter = (width + height + abs(width - height)), (width + height - abs(width - height))
    has_content = span >= _LEAST_RANGE
    is_lit = has_content & (lightest >= _DARK_UP_TO) & (darkest <= _BRIGHT_FROM)
    return {
        BLANK: (is_blank(darkest, lightest), 1 - span / 255),
        BLURRY: (is_lit & is_blurry(sharpness), 1 - sharpness),
        DARK: (has_content & (lightest < _DARK_UP_TO), 1 - lightest / 255),
        BRIGHT: (has_content & (darkest > _BRIGHT_FROM), darkest / 255),
        ODD_SHAPE: (longer > _LONGEST_SHAPE * shorter, 1 - shorter / longer),
    }


def count_odd_boxes(features: Mapping[str, Any], counts: Mapping[str, int]) -> int:
    """Specks, slivers and repeats in a record, and those that `counts` has as impossible."""
    odd = sum(
        counts.get(f"repair/object_left_out_{why}", 0) for why in ("without_area", "outside_image")
    )
    if keys.OBJECT_TEXT not in features:
        return odd
    stored = (np.ravel(features[key]).item(0) for key in (keys.WIDTH, keys.HEIGHT))
    across, down = map(operator.truediv, stored, features[keys.SOURCE_SCALE])
    corners = (features[key] for key in keys.BOX_CORNERS)
    seen = set()
    for name, left, top, right, bottom in zip(features[keys.OBJECT_TEXT], *corners, strict=True):
        # In the source's pixels.
        short, long = sorted(((right - left) * across, (bottom - top) * down))
        box = name, round(left * across), round(top * down), round(short), round(long)
        odd += long < _SPECK or long > _SLIVER * short or box in seen
        seen.add(box)
    return odd
