"""Calls Pillow without leaving any of its global settings changed.

Those settings belong to the whole process, which may be that of a user who calls our API.
"""

import contextlib
import functools
import io
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import TypeVar

from PIL import Image

_Result = TypeVar("_Result")
# An entry for `warnings.filters`. What Pillow warns about, such as broken EXIF, either does not
# matter or gets the image rejected with a reason.
_IGNORE_PILLOW = ("ignore", None, Warning, re.compile(r"PIL\.(?#for Shardwright)"), 0)
_pixel_limit_lock = threading.Lock()


@contextlib.contextmanager
def ignore_warnings() -> Iterator[None]:
    """Hides Pillow's warnings until the block ends.

    `warnings.catch_warnings` is not thread-safe, so each call adds and removes its own filter.
    """
    filters: list = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _IGNORE_PILLOW)
    try:
        yield
    finally:
        filters.remove(_IGNORE_PILLOW)


def call_with_pixel_limit(decode: Callable[[], _Result], max_pixels: int) -> _Result:
    """Returns `decode()`, with warnings hidden and with images of up to `max_pixels` allowed.

    The first attempt runs under Pillow's own pixel limit. Only if the image exceeds that limit is
    `decode` called again, under a lock, with the limit set to `max_pixels` for that call.
    """
    with ignore_warnings():
        with contextlib.suppress(Image.DecompressionBombError):
            return decode()
        with _pixel_limit_lock:
            previous_limit = Image.MAX_IMAGE_PIXELS
            Image.MAX_IMAGE_PIXELS = max_pixels
            try:
                return decode()
            finally:
                Image.MAX_IMAGE_PIXELS = previous_limit


def open_image(data: bytes, format_name: str) -> Image.Image:
    """Opens a file's bytes as an image of the given format, without loading the pixels."""
    if format_name != "HEIF":
        return Image.open(io.BytesIO(data), formats=[format_name])
    # The class is used directly, because a registered HEIF opener would stay registered.
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(data))


@functools.cache
def heif_version() -> str | None:
    """Returns the version of the optional pillow-heif package, or None if it is not installed."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version("pillow-heif")
    return None
