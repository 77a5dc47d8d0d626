"""Crops and resizes pixel arrays, for the converter and for the numpy reader.

It uses the SIMD resizer `cykooz_resizer` where that is installed, and otherwise Pillow.

RGB pixels are *padded* if they are the view `[..., :3]` of an array with four bytes for each pixel.
Any code can read them as usual. But the resizer works on them in place, whereas it has to
copy other pixels three times. The result of resizing padded pixels is padded too.
"""

import functools

import numpy as np
from PIL import Image

from beam_pipeline.sample.geometry import Rect, Size

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for Linux on Arm.
    simd = None

# The widest filter reads this many pixels to each side, times the factor by which it shrinks.
_LANCZOS_LOBES = 3
if simd:
    _PIXEL_TYPES = {1: simd.PixelType.U8, 3: simd.PixelType.U8x3, 4: simd.PixelType.U8x4}


def to_array(image: Image.Image) -> np.ndarray:
    """Returns an image as an array of height x width x channels, even if the image is grey."""
    return np.asarray(image).reshape(image.height, image.width, -1)


def to_image(pixels: np.ndarray) -> Image.Image:
    """Returns an array of height x width x channels as a Pillow image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def with_padding(pixels: np.ndarray) -> np.ndarray:
    """Returns the array of four bytes a pixel if `pixels` is its RGB view, and else `pixels`."""
    whole = pixels.base
    if not isinstance(whole, np.ndarray) or pixels.shape[2] != 3:
        return pixels
    is_padded = (
        whole.shape == (*pixels.shape[:2], 4)
        and whole.strides == pixels.strides
        and whole.flags.c_contiguous
        and np.may_share_memory(pixels, whole[0, 0, :1])
    )
    return whole if is_padded else pixels


def resample(pixels: np.ndarray, crop: Rect, size: Size, interpolation: str) -> np.ndarray:
    """Returns the rectangle `crop` of the pixels, resized to `size`.

    If that changes nothing, the result is the given array and not a copy.
    """
    height, width, channels = pixels.shape
    if crop == (0, 0, width, height) and size == (width, height):
        return pixels
    if simd is None or interpolation == "nearest":
        method = Image.Resampling[interpolation.upper()]
        return to_array(to_image(pixels).resize(size, method, box=crop))
    whole = with_padding(pixels)
    if whole is not pixels:
        return _resize_padded(whole, size, _crop_options(crop, width, height, interpolation))
    (left, top, right, bottom), options = _plan_resize(pixels.shape, crop, size, interpolation)
    # The resizer gets only the pixels that the filter reads, because each pixel is copied twice.
    all_rows = np.ascontiguousarray(pixels).reshape(height, -1)
    rows = all_rows[top:bottom, left * channels : right * channels]
    # Viewing each row as a single item makes numpy copy whole rows, and not single bytes.
    data = rows.view(f"V{rows.shape[1]}").tobytes()
    return _resize_bytes(data, (right - left, bottom - top), channels, size, options)


@functools.lru_cache(maxsize=1024)
def _plan_resize(
    shape: tuple[int, ...], crop: Rect, size: Size, interpolation: str
) -> tuple[tuple[int, ...], object]:
    """Returns the edges of the region that the filter reads, and the resizer's options for it."""
    height, width, channels = shape
    left, right = _filter_range(crop.left, crop.right, size.width, width)
    top, bottom = _filter_range(crop.top, crop.bottom, size.height, height)
    inner_crop = Rect(crop.left - left, crop.top - top, crop.right - left, crop.bottom - top)
    has_alpha = channels == 4
    options = _crop_options(inner_crop, right - left, bottom - top, interpolation, has_alpha)
    return (left, top, right, bottom), options


@functools.lru_cache(maxsize=1024)
def _crop_options(
    crop: Rect, width: int, height: int, interpolation: str, has_alpha: bool = False
) -> object:
    """Returns the resizer's options for a crop of an image with this width and height."""
    crop_width = _crop_length(crop.left, crop.right, width)
    crop_height = _crop_length(crop.top, crop.bottom, height)
    box = simd.CropBox(crop.left, crop.top, crop_width, crop_height)
    return simd.ResizeOptions(_algorithm(interpolation), has_alpha, box)


@functools.cache
def _algorithm(interpolation: str) -> object:
    """Returns the SIMD library's resize algorithm: Lanczos for "lanczos", or else bilinear."""
    kernel = simd.FilterType.lanczos3 if interpolation == "lanczos" else simd.FilterType.bilinear
    return simd.ResizeAlg.convolution(kernel)


@functools.cache
def _whole_image_options(channels: int) -> object:
    has_alpha = channels == 4
    return simd.ResizeOptions(_algorithm("bilinear"), has_alpha)


def shrink(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Returns the whole image resized bilinearly, without the work that a crop needs."""
    height, width, channels = pixels.shape
    if simd is None:
        return to_array(to_image(pixels).resize(size, Image.Resampling.BILINEAR))
    whole = with_padding(pixels)
    if whole is not pixels:
        return _resize_padded(whole, size, _whole_image_options(channels))
    return resize_whole(pixels.tobytes(), (width, height), channels, size)


def resize_whole(
    data: bytes, source_size: tuple[int, int], channels: int, size: Size
) -> np.ndarray:
    """Returns an image's raw bytes resized bilinearly, as an array. It needs the SIMD resizer."""
    return _resize_bytes(data, source_size, channels, size, _whole_image_options(channels))


def _resize_bytes(
    data: bytes, source_size: tuple[int, int], channels: int, size: Size, options: object
) -> np.ndarray:
    pixel_type = _PIXEL_TYPES[channels]
    resized = simd.ImageData(*size, pixel_type)
    simd.Resizer().resize(simd.ImageData(*source_size, pixel_type, data), resized, options)
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(size.height, size.width, channels)


def _resize_padded(whole: np.ndarray, size: Size, options: object) -> np.ndarray:
    """Resizes an array of four bytes a pixel without a copy, and returns the result's RGB view."""
    resized = np.empty((size.height, size.width, 4), np.uint8)
    simd.Resizer().resize_pil(_share_with_pillow(whole), _share_with_pillow(resized), options)
    return resized[..., :3]


def _share_with_pillow(whole: np.ndarray) -> Image.Image:
    """Returns an image that uses the array's own memory, which the resizer can work on in place."""
    height, width, _ = whole.shape
    # This is the one mode with four bytes that can share memory, and that has no alpha channel.
    return Image.frombuffer("CMYK", (width, height), whole, "raw", "CMYK", 0, 1)


def _filter_range(start: float, end: float, stored: int, side: int) -> tuple[int, int]:
    """Returns the (start, end) of the source pixels that the filter reads along one axis.

    The crop from `start` to `end` is resized to `stored` pixels, and the source has `side` pixels.
    """
    margin = _LANCZOS_LOBES * max(1, (end - start) / stored) + 2
    return max(0, int(start - margin)), min(side, int(end + margin))


def _crop_length(start: float, end: float, side: int) -> float:
    length = end - start
    if start + length <= side:
        return length
    # The resizer refuses a crop that floating-point rounding has pushed past the edge.
    return length - 1e-9
