"""Changes the colours of an image in place.

Each operation takes uint8 planes of [1 or 3, height, width], in any memory layout, and an amount.
Most are a few whole-array steps in numpy, which are faster than a lookup table for each byte.
"""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

# The weights of red, green and blue in a grey value.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

# glibc keeps freed memory only up to twice the largest block that it has freed. Without this block,
# each operation's temporary arrays would be paged in anew, which can take longer than the work.
np.empty(16 * 2**20, np.uint8)


def _blend(planes: np.ndarray, base: np.ndarray | float, factor: float) -> None:
    """Multiplies each value's distance from `base` by the factor."""
    values = planes.astype(np.float32)
    values *= factor
    # The half makes the final cast round to the nearest level.
    values += base * (1 - factor) + 0.5
    if factor > 1:
        values.clip(0, 255, out=values)
    planes[...] = values


def brightness(planes: np.ndarray, factor: float) -> None:
    """Scales the distance from black."""
    _blend(planes, 0.0, factor)


def contrast(planes: np.ndarray, factor: float) -> None:
    """Scales the distance from the image's mean grey."""
    # Adding whole rows first is fast in either memory layout.
    means = planes.sum(axis=1, dtype=np.uint32).sum(axis=1) / planes[0].size
    if len(planes) == 3:
        means *= _LUMA
    _blend(planes, float(means.sum()), factor)


def saturation(planes: np.ndarray, factor: float) -> None:
    """Scales each pixel's distance from its own grey."""
    if len(planes) == 1:
        return
    separate = np.ascontiguousarray(planes)
    grey = np.einsum("c,cyx->yx", _LUMA, separate.astype(np.float32))
    _blend(separate, grey, factor)
    copy_planes(separate, planes)


def hue(planes: np.ndarray, turns: float) -> None:
    """Turns each pixel around the colour wheel, and keeps its HSV saturation and value."""
    if len(planes) == 1:
        return
    values = planes.astype(np.int16, order="C")
    red, green, blue = values
    highest = values.max(axis=0)
    chroma = highest - values.min(axis=0)
    # The wheel has six sectors, with red at 0, green at 2 and blue at 4.
    position = np.where(highest == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    position = np.where(highest == red, green - blue, position)
    sectors = np.divide(position, np.maximum(chroma, 1), dtype=np.float32)
    # This is each pixel's new distance from each primary colour, by the shorter way round.
    primaries = np.array([0, 2, 4], np.float32)[:, None, None]
    distance = sectors + (6 * turns - primaries)
    distance -= 6 * np.rint(distance / 6)
    np.abs(distance, out=distance)
    # A channel is the highest up to one sector from its colour, and the lowest from two on.
    distance.clip(1, 2, out=distance)
    distance *= chroma.astype(np.float32)
    copy_planes(np.subtract(highest + chroma + np.float32(0.5), distance, dtype=np.float32), planes)


def sharpness(planes: np.ndarray, factor: float) -> None:
    """Scales the distance from a blurred copy. The outermost pixels stay as they are."""
    values = planes.astype(np.uint16)
    rows = values[:, :-2] + values[:, 1:-1] + values[:, 2:]
    total = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    # The blur weighs a pixel 5, and each of its eight neighbours 1.
    total += 4 * values[:, 1:-1, 1:-1]
    _blend(planes[:, 1:-1, 1:-1], np.divide(total, 13, dtype=np.float32), factor)


def posterize(planes: np.ndarray, bits: float) -> None:
    """Keeps the highest bits of each value."""
    planes &= 256 - 2 ** (8 - int(bits))


def solarize(planes: np.ndarray, threshold: float) -> None:
    """Inverts the values from the threshold up."""
    is_inverted = planes >= math.ceil(threshold)
    planes ^= is_inverted.view(np.uint8) * np.uint8(255)


def autocontrast(planes: np.ndarray, _: float) -> None:
    """Stretches each channel to the full range."""
    lows = planes.min(axis=1).min(axis=1).tolist()
    highs = planes.max(axis=1).max(axis=1).tolist()
    for plane, low, high in zip(planes, lows, highs, strict=True):
        if 0 < high - low < 255:
            factor = 255 / (high - low)
            values = plane.astype(np.float32)
            values *= factor
            values += 0.5 - low * factor
            plane[...] = values


def equalize(planes: np.ndarray, _: float) -> None:
    """Flattens each channel's histogram."""
    pixels = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
    pixels[...] = np.asarray(ImageOps.equalize(Image.fromarray(pixels)))


def copy_planes(source: np.ndarray, target: np.ndarray) -> None:
    """Copies one plane at a time, which is several times faster if the target is interleaved."""
    if source is target:
        return
    for source_plane, target_plane in zip(source, target, strict=True):
        target_plane[...] = source_plane


OPERATIONS: dict[str, Callable[[np.ndarray, float], None]] = {
    "brightness": brightness,
    "contrast": contrast,
    "saturation": saturation,
    "hue": hue,
    "sharpness": sharpness,
    "posterize": posterize,
    "solarize": solarize,
    "autocontrast": autocontrast,
    "equalize": equalize,
}


def recolor(image: np.ndarray, changes: list[tuple[str, float]]) -> None:
    """Applies named operations to an image of [height, width, channels]. Alpha stays as it is."""
    if not changes:
        return
    colors = image.transpose(2, 0, 1)[:3]
    planes = colors
    # Separating the channels pays for several operations, and where alpha lies between them.
    if len(changes) > 1 or image.shape[2] == 4:
        planes = np.ascontiguousarray(colors)
    for name, amount in changes:
        OPERATIONS[name](planes, amount)
    copy_planes(planes, colors)
