"""Encodes pixels as the bytes of a record's `image/encoded`, and decodes those bytes again."""

import functools
import io
import math
from collections.abc import Iterable

import numpy as np
import simplejpeg
from PIL import Image

from beam_pipeline.encoding.image import pillow
from beam_pipeline.errors import UsageError
from beam_pipeline.sample import RejectedError
from beam_pipeline.sample.geometry import LONGEST_SIDE, Size
from beam_pipeline.sample.resampling import to_array, to_image, with_padding

# TensorFlow refuses to decode an image of this many values.
_TOO_MANY_VALUES = 2**29


def _is_storable(size: Size, channels: int) -> bool:
    return max(size) <= LONGEST_SIDE and size.width * size.height * channels < _TOO_MANY_VALUES


def check_image_size(sizes: Iterable[Size], fit: str | None, channels: int) -> None:
    """Raises UsageError for an --image_size so large that every image would be rejected.

    `--fit longer` is exempt, because it alone can store fewer pixels than the size asks for.
    """
    for size in sizes:
        if fit != "longer" and not _is_storable(size, channels):
            raise UsageError(
                f"--image_size {size} cannot be stored: TensorFlow decodes no image that large.\n"
                f"With --channels {channels}, the largest square is "
                f"{math.isqrt((_TOO_MANY_VALUES - 1) // channels)}."
            )


def check_storable(size: Size, channels: int) -> None:
    """Raises RejectedError if an image of this size is too large for JPEG or for TensorFlow."""
    if not _is_storable(size, channels):
        raise RejectedError(
            "too_large_to_store", f"TensorFlow cannot decode {size} pixels; set an --image_size"
        )


def encode(pixels: np.ndarray, image_format: str, quality: int) -> bytes:
    """Returns the pixels as a PNG file if `image_format` is "png", and otherwise as a JPEG file."""
    if image_format == "png":
        buffer = io.BytesIO()
        to_image(pixels).save(buffer, "PNG")
        return buffer.getvalue()
    # Unlike Pillow's JPEG encoder, simplejpeg lets other threads run.
    if pixels.shape[2] == 1:
        return simplejpeg.encode_jpeg(pixels, quality, "GRAY", "Gray", fastdct=False)
    whole = with_padding(pixels)
    colorspace = "RGB" if whole is pixels else "RGBX"
    return simplejpeg.encode_jpeg(whole, quality, colorspace, "420", fastdct=False)


def open_stored(data: bytes) -> Image.Image:
    """Opens a record's JPEG or PNG with Pillow, even if it is over Pillow's own pixel limit."""
    opener = functools.partial(Image.open, io.BytesIO(data), formats=["JPEG", "PNG"])
    return pillow.call_with_pixel_limit(opener, _TOO_MANY_VALUES)


def decode_stored(data: bytes, image_format: str, channels: int) -> np.ndarray:
    """Returns the pixels of a record's image. Raises ValueError or OSError if it is damaged."""
    if image_format == "png":
        return to_array(open_stored(data))
    return simplejpeg.decode_jpeg(data, "GRAY" if channels == 1 else "RGB")
