"""Converts any 8-bit Pillow mode to grey, RGB or RGBA, and applies ICC profiles."""

import functools
import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageCms

from beam_pipeline.sample.resampling import to_array

_MODE_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
# The mode in which a profile is applied to an image of each mode. For all others it is RGB.
_PROFILE_MODES = {"CMYK": "CMYK", "L": "L", "LA": "L", "1": "L"}
_STRIP_PIXELS = 2**20


def convert_in_strips(
    image: Image.Image, convert: Callable[[Image.Image], np.ndarray]
) -> np.ndarray:
    """Returns `convert(image)`, computed a strip of rows at a time to keep the copies small.

    `convert` must treat each pixel independently of all others.
    """
    strips = _strips(image)
    first = convert(next(strips))
    strip_height = len(first)
    if strip_height == image.height:
        return first
    pixels = np.empty((image.height, *first.shape[1:]), first.dtype)
    pixels[:strip_height] = first
    for index, strip in enumerate(strips, 1):
        top = index * strip_height
        pixels[top : top + strip_height] = convert(strip)
    return pixels


def _strips(image: Image.Image) -> Iterator[Image.Image]:
    """Yields the image from top to bottom, in strips of about `_STRIP_PIXELS` pixels."""
    width, height = image.size
    strip_height = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, strip_height):
        if strip_height >= height:
            yield image
        else:
            yield image.crop((0, top, width, min(height, top + strip_height)))


def to_channels(image: Image.Image, channels: int, background: tuple[int, int, int]) -> np.ndarray:
    """Returns the image as an array of 1 (grey), 3 (RGB) or 4 (RGBA) channels.

    With fewer than 4 channels, transparent areas show the `background` colour.
    """
    if image.has_transparency_data:
        if image.mode != "RGBA":
            image = image.convert("RGBA")
        if channels != 4:
            canvas = Image.new("RGB", image.size, background)
            canvas.paste(image, mask=image)
            image = canvas
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGB")
    if image.mode != _MODE_BY_CHANNELS[channels]:
        image = image.convert(_MODE_BY_CHANNELS[channels])
    return to_array(image)


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image | None:
    """Returns the image converted from its ICC profile to sRGB, with any alpha kept.

    Returns None if the profile is unreadable, or is meant for another colour space.
    """
    mode = _PROFILE_MODES.get(image.mode, "RGB")
    alpha = None
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
        opaque = image.convert("RGBA").convert(mode)
    else:
        opaque = image.convert(mode)
    try:
        converted = _srgb_transform(profile, mode).apply(opaque)
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
    if alpha:
        converted.putalpha(alpha)
    return converted


@functools.lru_cache(maxsize=8)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    # LittleCMS's one-pixel cache is not safe to share between threads.
    flags = ImageCms.Flags.NOCACHE
    return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
