"""Converts any 8-bit Pillow mode to grey, RGB or RGBA."""

import functools
import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageCms

from beam_pipeline.sample.resampling import to_array

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BAND_PIXELS = 2**20


def in_bands(image: Image.Image, convert: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
    """`convert(image)`, for one that treats each pixel alone. Its copies are then of a few rows."""
    bands = _bands(image)
    first = convert(next(bands))
    if len(first) == image.height:
        return first
    pixels = np.empty((image.height, *first.shape[1:]), first.dtype)
    pixels[: (rows := len(first))] = first
    for number, band in enumerate(bands, 1):
        pixels[number * rows : (number + 1) * rows] = convert(band)
    return pixels


def _bands(image: Image.Image) -> Iterator[Image.Image]:
    width, height = image.size
    rows = max(1, _BAND_PIXELS // width)
    for top in range(0, height, rows):
        yield image if rows >= height else image.crop((0, top, width, min(height, top + rows)))


def to_channels(image: Image.Image, channels: int, background: tuple[int, int, int]) -> np.ndarray:
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if channels != 4:
            canvas = Image.new("RGB", image.size, background)
            canvas.paste(image, mask=image)
            image = canvas
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGB")
    return to_array(image if image.mode == _MODES[channels] else image.convert(_MODES[channels]))


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image | None:
    """None if the profile is unreadable, or is not one for this image's colour space."""
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L", "1": "L"}.get(image.mode, "RGB")
    opaque = (image.convert("RGBA") if alpha else image).convert(mode)
    try:
        converted = _transform(profile, mode).apply(opaque)
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
    if alpha:
        converted.putalpha(alpha)
    return converted


@functools.lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    # The one-pixel cache is not safe to share between threads.
    flags = ImageCms.Flags.NOCACHE
    return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
