"""Pillow's settings belong to the process, which may be a caller's. None is left changed."""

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
# What Pillow warns about, such as broken EXIF, either does not matter or ends in a listed reject.
_IGNORE = ("ignore", None, Warning, re.compile(r"PIL\.(?#for Shardwright)"), 0)
_limit_lock = threading.Lock()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """`catch_warnings` is not safe on threads. Here each adds and removes an entry of its own."""
    filters: list = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _IGNORE)
    try:
        yield
    finally:
        filters.remove(_IGNORE)


def guarded(decode: Callable[[], _Result], max_pixels: int) -> _Result:
    """Runs it quietly. Only for an image over Pillow's own limit is that raised, for a moment."""
    with quiet():
        with contextlib.suppress(Image.DecompressionBombError):
            return decode()
        with _limit_lock:
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, max_pixels
            try:
                return decode()
            finally:
                Image.MAX_IMAGE_PIXELS = limit


def open_image(data: bytes, name: str) -> Image.Image:
    if name != "HEIF":
        return Image.open(io.BytesIO(data), formats=[name])
    from pillow_heif import HeifImageFile  # Its opener would stay registered.

    return HeifImageFile(io.BytesIO(data))


@functools.cache
def heif_version() -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version("pillow-heif")
    return None
