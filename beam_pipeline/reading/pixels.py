"""Decodes an image and its masks into a row of a batch. Each slow step releases the GIL."""

import io
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import PngImagePlugin

from beam_pipeline.reading import jpeg
from beam_pipeline.reading.arrays import Arrays, convert_channels
from beam_pipeline.reading.recipe import Recipe
from beam_pipeline.sample.geometry import Rect, Size
from beam_pipeline.sample.resampling import resample, resize_whole, simd

# A PNG states its width and height after its signature and its first chunk's length and name.
_PNG_SIZE = struct.Struct(">16xII")


class RowGeometry(NamedTuple):
    """One row's `Placement` and `Turns`, as plain Python values."""

    stored: list[int]
    corner: list[int]
    window: list[int]
    scaled: list[int]
    margin: list[int]
    transpose: bool
    vertical: bool
    horizontal: bool


def stored_sides(encoded: bytes, recipe: Recipe) -> Sequence[int]:
    """Returns the height and width of a stored image, from its header."""
    if recipe.stats.image_format == "png":
        return _PNG_SIZE.unpack_from(encoded)[::-1]
    height, width, _, _ = simplejpeg.decode_jpeg_header(encoded)
    return height, width


def write_image(encoded: bytes, recipe: Recipe, geometry: RowGeometry, out: np.ndarray) -> None:
    """Writes a stored image into `out`, cropped, resized, padded and turned by the geometry."""
    colorspace = "GRAY" if recipe.stats.channels == 1 else "RGB"
    if recipe.stats.image_format == "png":
        pixels = _resized(_decode_png(encoded), geometry, factor=1)
    else:
        if recipe.stats.channels == recipe.channels:
            is_turned = geometry.transpose or geometry.vertical or geometry.horizontal
            if not is_turned and geometry.stored == geometry.window == geometry.scaled == [
                *out.shape[:2]
            ]:
                simplejpeg.decode_jpeg(encoded, colorspace, buffer=out)
                return
            # Reversing the bytes of each row then mirrors the image, and turns BGR into RGB.
            if colorspace == "RGB" and geometry.horizontal and not geometry.transpose:
                colorspace = "BGR"
        factor = jpeg.reduction(geometry.window, geometry.scaled)
        rows = geometry.corner[0] + geometry.window[0]
        decoded = jpeg.decode_top(encoded, geometry.stored, rows, colorspace, factor)
        pixels = _resized(decoded, geometry, factor)
    pixels = _with_margins(pixels, geometry, out.shape[:2], 0)
    if pixels.shape[2] != recipe.channels:
        pixels = convert_channels(Arrays(), pixels, recipe.channels)
    _write_turned(pixels, geometry, out, is_bgr=colorspace == "BGR")


def write_masks(
    encoded: Sequence[bytes], geometry: RowGeometry, filler: int, out: np.ndarray
) -> None:
    """Writes PNG masks into `out[: len(encoded)]`, placed like the image, and fills the rest.

    They are resized with nearest-neighbour sampling.
    """
    rows, columns = map(_nearest_indices, geometry.corner, geometry.window, geometry.scaled)
    for index, mask in enumerate(map(_decode_png, encoded)):
        if not geometry.stored == geometry.window == geometry.scaled:
            mask = mask.take(rows, axis=0).take(columns, axis=1)
        mask = _with_margins(mask, geometry, out.shape[1:], filler)
        _write_turned(mask, geometry, out[index, ..., None])
    out[len(encoded) :] = filler


def brighten(image: np.ndarray, change: int) -> None:
    """Adds a whole number to each colour in place, limited to 0 to 255. Alpha stays as it is."""
    colours = image[..., :3]
    colours.clip(np.uint8(max(0, -change)), np.uint8(min(255, 255 - change)), out=colours)
    # In uint8, a decrease is an addition that wraps around.
    colours += np.uint8(change % 256)


def _decode_png(encoded: bytes) -> np.ndarray:
    # `Image.open` would refuse a huge image as a decompression bomb, even though the user allowed
    # that image in the conversion.
    pixels = np.asarray(PngImagePlugin.PngImageFile(io.BytesIO(encoded)))
    return pixels.reshape(*pixels.shape[:2], -1)


def _resized(image: np.ndarray, geometry: RowGeometry, factor: int) -> np.ndarray:
    """Returns the geometry's window at its `scaled` size, from an image reduced by `factor`.

    The filter is bilinear and antialiased, and reads no pixel outside the window.
    """
    y, x = geometry.corner
    height, width = geometry.window
    new_height, new_width = geometry.scaled
    rows = slice(y // factor, math.ceil((y + height) / factor))
    columns = slice(x // factor, math.ceil((x + width) / factor))
    window = image[rows, columns]
    if geometry.window == geometry.scaled:
        return window
    channels = image.shape[2]
    if factor > 1 or not simd or channels == 4:
        left = x % factor / factor
        top = y % factor / factor
        crop = Rect(left, top, left + width / factor, top + height / factor)
        return resample(window, crop, Size(new_width, new_height), "bilinear")

    # Viewing each row as a single item makes numpy copy whole rows, and not single bytes.
    data = window.reshape(height, -1).view(f"V{width * channels}").tobytes()
    return resize_whole(data, (width, height), channels, Size(new_width, new_height))


def _with_margins(
    pixels: np.ndarray, geometry: RowGeometry, sides: tuple[int, ...], filler: int
) -> np.ndarray:
    """Returns a resized window padded with `filler` up to `sides`."""
    height, width, channels = pixels.shape
    if (height, width) == sides:
        return pixels
    top, left = geometry.margin
    padded = np.full((*sides, channels), filler, np.uint8)
    padded[top : top + height, left : left + width] = pixels
    return padded


def _write_turned(
    pixels: np.ndarray, geometry: RowGeometry, out: np.ndarray, is_bgr: bool = False
) -> None:
    """Copies pixels into `out` with the geometry's turns. BGR is only for a left-right mirror."""
    height, width, channels = pixels.shape
    if geometry.transpose:
        pixels = pixels.swapaxes(0, 1)
    if geometry.vertical:
        pixels = pixels[::-1]
    if not geometry.transpose and not geometry.horizontal:
        out[...] = pixels
    elif not geometry.transpose and (is_bgr or channels == 1):
        # Words in the other byte order and in reverse order are the bytes in reverse order.
        word_bytes = math.gcd(width * channels, 8)
        words = pixels.reshape(height, -1).view(f">u{word_bytes}")
        out.reshape(height, -1).view(f"<u{word_bytes}")[...] = words[:, ::-1]
    else:
        if geometry.horizontal:
            pixels = pixels[:, ::-1]
        # Channel by channel, the copy is five times as fast as pixel by pixel.
        for channel in range(channels):
            out[..., channel] = pixels[..., channel]


def _nearest_indices(start: int, old_length: int, new_length: int) -> np.ndarray:
    """Returns the old index that each new pixel copies when a window's axis is resized.

    The arithmetic is in float32, so that it picks exactly the pixels that TensorFlow picks.
    """
    step = np.float32(old_length) / np.float32(new_length)
    centres = (np.arange(new_length, dtype="float32") + 0.5) * step
    return start + np.minimum(centres.astype(int), old_length - 1)
