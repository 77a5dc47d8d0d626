"""Resizes a part of an image, for the converter and for the numpy reader."""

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
    data, (width, height), crop = _reached_part(pixels, crop, size)
    kernel = simd.FilterType.lanczos3 if interpolation == "lanczos" else simd.FilterType.bilinear
    box = simd.CropBox(
        crop.left,
        crop.top,
        _span(crop.left, crop.right, width),
        _span(crop.top, crop.bottom, height),
    )
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(kernel), channels == 4, box)
    return _resized(data, Size(width, height), channels, size, options)


def shrink(pixels: np.ndarray, size: Size) -> np.ndarray:
    """All of the image, bilinear, with none of the work that a crop takes."""
    height, width, channels = pixels.shape
    if simd is None:
        return to_array(to_image(pixels).resize(size, Image.Resampling.BILINEAR))
    options = simd.ResizeOptions(
        simd.ResizeAlg.convolution(simd.FilterType.bilinear), channels == 4
    )
    return _resized(pixels.tobytes(), Size(width, height), channels, size, options)


def _resized(data: bytes, own: Size, channels: int, size: Size, options: object) -> np.ndarray:
    pixel_type = {1: simd.PixelType.U8, 3: simd.PixelType.U8x3, 4: simd.PixelType.U8x4}[channels]
    resized = simd.ImageData(*size, pixel_type)
    simd.Resizer().resize(simd.ImageData(*own, pixel_type, data), resized, options)
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(size.height, size.width, channels)


def _reached_part(pixels: np.ndarray, crop: Rect, size: Size) -> tuple[bytes, Size, Rect]:
    """The pixels that the filter reads, and the crop in them. Each will be copied twice."""
    height, width, channels = pixels.shape
    left, right = _reach(crop.left, crop.right, size.width, width)
    top, bottom = _reach(crop.top, crop.bottom, size.height, height)
    rows = np.ascontiguousarray(pixels).reshape(height, -1)
    rows = rows[top:bottom, left * channels : right * channels]
    # As one item each, rows are copied whole, and not byte by byte.
    data = rows.view(f"V{rows.shape[1]}").tobytes()
    inside = Rect(crop.left - left, crop.top - top, crop.right - left, crop.bottom - top)
    return data, Size(right - left, bottom - top), inside


def _reach(start: float, end: float, stored: int, side: int) -> tuple[int, int]:
    margin = _LANCZOS_LOBES * max(1, (end - start) / stored) + 2
    return max(0, int(start - margin)), min(side, int(end + margin))


def _span(start: float, end: float, side: int) -> float:
    # The resizer refuses a box that rounding has pushed past the edge.
    span = end - start
    return span if start + span <= side else span - 1e-9
