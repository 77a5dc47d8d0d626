"""Resizes a part of an image, for the converter and for the numpy reader."""

import functools

import numpy as np
from PIL import Image

from beam_pipeline.sample.geometry import Rect, Size

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for Linux on Arm.
    simd = None

_LANCZOS_LOBES = 3


def to_array(image: Image.Image) -> np.ndarray:
    """Height x width x channels, also for grey."""
    return np.asarray(image).reshape(image.height, image.width, -1)


def to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def resample(pixels: np.ndarray, crop: Rect, size: Size, interpolation: str) -> np.ndarray:
    height, width, channels = pixels.shape
    if crop == (0, 0, width, height) and size == (width, height):
        return pixels
    if simd is None or interpolation == "nearest":
        method = Image.Resampling[interpolation.upper()]
        return to_array(to_image(pixels).resize(size, method, box=crop))
    (left, top, right, bottom), options = _plan(pixels.shape, crop, size, interpolation)
    # Only what the filter reads is handed over, since each pixel will be copied twice.
    rows = np.ascontiguousarray(pixels).reshape(height, -1)[
        top:bottom, left * channels : right * channels
    ]
    # As one item each, rows are copied whole, and not byte by byte.
    data = rows.view(f"V{rows.shape[1]}").tobytes()
    return _resized(data, (right - left, bottom - top), channels, size, options)


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, ...], crop: Rect, size: Size, interpolation: str
) -> tuple[tuple[int, ...], object]:
    """Returns the corners of the pixels that the filter reads, and the options to resize those."""
    height, width, channels = shape
    left, right = _reach(crop.left, crop.right, size.width, width)
    top, bottom = _reach(crop.top, crop.bottom, size.height, height)
    across = _span(crop.left - left, crop.right - left, right - left)
    down = _span(crop.top - top, crop.bottom - top, bottom - top)
    box = simd.CropBox(crop.left - left, crop.top - top, across, down)
    return (left, top, right, bottom), simd.ResizeOptions(
        _filter(interpolation), channels == 4, box
    )


@functools.cache
def _filter(interpolation: str) -> object:
    kernel = simd.FilterType.lanczos3 if interpolation == "lanczos" else simd.FilterType.bilinear
    return simd.ResizeAlg.convolution(kernel)


@functools.cache
def _whole_image(channels: int) -> object:
    return simd.ResizeOptions(_filter("bilinear"), channels == 4)


def shrink(pixels: np.ndarray, size: Size) -> np.ndarray:
    """All of the image, bilinear, with none of the work that a crop takes."""
    height, width, channels = pixels.shape
    if simd is None:
        return to_array(to_image(pixels).resize(size, Image.Resampling.BILINEAR))
    return _resized(pixels.tobytes(), (width, height), channels, size, _whole_image(channels))


def _resized(
    data: bytes, own: tuple[int, int], channels: int, size: Size, options: object
) -> np.ndarray:
    pixel_type = {1: simd.PixelType.U8, 3: simd.PixelType.U8x3, 4: simd.PixelType.U8x4}[channels]
    resized = simd.ImageData(*size, pixel_type)
    simd.Resizer().resize(simd.ImageData(*own, pixel_type, data), resized, options)
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(size.height, size.width, channels)


def _reach(start: float, end: float, stored: int, side: int) -> tuple[int, int]:
    margin = _LANCZOS_LOBES * max(1, (end - start) / stored) + 2
    return max(0, int(start - margin)), min(side, int(end + margin))


def _span(start: float, end: float, side: int) -> float:
    # The resizer refuses a box that rounding has pushed past the edge.
    span = end - start
    return span if start + span <= side else span - 1e-9
