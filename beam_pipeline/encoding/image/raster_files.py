"""Reads the files of which Pillow would lose bits or bands.

tifffile and imagecodecs are imported only when such a file is met.
"""

import contextlib
import io
import logging
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from beam_pipeline.encoding.image import raster
from beam_pipeline.encoding.image.raster import Raster
from beam_pipeline.sample.geometry import Size

# This is told an image's size, its bands and the bytes of one value, before it is decoded.
Admit = Callable[[Size, int, int], None]

# These are values of TIFF tags.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_JPEG_COMPRESSION = 7
# A stack whose last axis is this long is one of narrow images.
_MOST_BANDS_LAST = 32

_PPM_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_PPM_HEADER = re.compile(rb"P([2356])%s(\d+)%s(\d+)%s(\d+)\s" % (_PPM_GAP, _PPM_GAP, _PPM_GAP))
_JPEG2000_HEADER = b"\xff\x4f\xff\x51"


class RasterFile(NamedTuple):
    """What was read of a file."""

    # This is None if Pillow reads the file without loss.
    raster: Raster | None = None
    notices: tuple[str, ...] = ()
    orientation: int = 1
    icc_profile: bytes | None = None


def read(data: bytes, name: str, bands: tuple[int, ...], admit: Admit) -> RasterFile:
    """Reads a TIFF, PPM or JPEG 2000 file, where Pillow cannot. `name` is the file's format."""
    if name == "TIFF":
        with _quiet("tifffile"):
            return _read_tiff(data, bands, admit)
    if name == "PPM":
        return RasterFile(_read_ppm(data, admit))
    if name == "JPEG2000":
        return RasterFile(_read_jpeg2000(data, admit))
    return RasterFile()


def read_png(data: bytes) -> Raster:
    """Reads a 16-bit PNG. A colour that stands for transparent becomes an alpha band."""
    import imagecodecs

    with _quiet("imagecodecs"):
        return Raster.of(imagecodecs.png_decode(data))


@contextlib.contextmanager
def _quiet(library: str) -> Iterator[None]:
    """Hides a library's remarks about odd tags. What matters ends in a listed reject."""

    def hide(record: logging.LogRecord) -> bool:
        return False

    logging.getLogger(library).addFilter(hide)
    try:
        yield
    finally:
        logging.getLogger(library).removeFilter(hide)


def _read_ppm(data: bytes, admit: Admit) -> Raster | None:
    header = _PPM_HEADER.match(data)
    if not header or not 255 < int(header[4]) < 65536:
        return None
    kind, width, height, white = map(int, header.groups())
    bands = 3 if kind in (3, 6) else 1
    admit(Size(width, height), bands, 2)
    count = width * height * bands
    if kind in (2, 3):
        words = re.sub(rb"#[^\r\n]*", b"", data[header.end() :]).split()
        values = np.array([int(word) for word in words[:count]], np.uint16)
    else:
        values = np.frombuffer(data, ">u2", count, header.end()).astype(np.uint16)
    return Raster.of(values.reshape(height, width, bands), white)


def _read_jpeg2000(data: bytes, admit: Admit) -> Raster | None:
    header = data[data.index(_JPEG2000_HEADER) :][:43]
    bits = (header[42] & 0x7F) + 1
    if bits <= 8:
        return None
    import imagecodecs

    right, bottom, left, top = np.frombuffer(header, ">u4", 4, 8).tolist()
    # The decoder holds each value in four bytes.
    admit(Size(right - left, bottom - top), int.from_bytes(header[40:42], "big"), 4)
    return Raster.of(imagecodecs.jpeg2k_decode(data, planar=False), 2**bits - 1)


def _read_tiff(data: bytes, bands: tuple[int, ...], admit: Admit) -> RasterFile:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        has_more_pages = _has_more_pages(file)
        is_stack = has_more_pages and page.samplesperpixel == 1 and file.series[0].ndim == 3
        pages_are_bands = is_stack and bool(bands or _has_bands_last(file.series[0]))
        notices = [raster.MORE_PAGES] if has_more_pages and not pages_are_bands else []
        if _suits_pillow(page, bands) and not pages_are_bands:
            return RasterFile(notices=tuple(notices))
        if page.dtype is None or page.dtype.kind not in "uif":
            raise ValueError("its type of values is unsupported")
        if pages_are_bands:
            values = _pages_as_bands(file.series[0], admit)
        else:
            values = _page_values(page, admit)
        image = _tiff_raster(values, page, bands)
        notices += raster.alpha_notices(image)
        if 8 < page.bitspersample < 16:
            notices.append(raster.PACKED)
        orientation = page.tags.valueof("Orientation", 1)
        return RasterFile(
            raster=image,
            notices=tuple(notices),
            orientation=int(orientation) if orientation in range(1, 9) else 1,
            icc_profile=page.tags.valueof("InterColorProfile"),
        )


def _has_more_pages(file: Any) -> bool:
    """Thumbnails, the levels of a pyramid and transparency masks do not count as pages."""
    for number, page in enumerate(file.pages):
        if number and not (page.is_reduced or page.is_mask):
            return True
    return False


def _suits_pillow(page: Any, bands: tuple[int, ...]) -> bool:
    if page.photometric == _YCBCR and page.compression == _JPEG_COMPRESSION:
        return not bands
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return True
    if page.dtype is not None and page.bitspersample in (1, 2, 4):
        return True
    colours = 3 if page.photometric == _RGB else 1
    return page.dtype == np.uint8 and page.samplesperpixel == colours and not bands


def _page_values(page: Any, admit: Admit) -> np.ndarray:
    planes, depth, height, width, samples = page.shaped
    if depth > 1:
        raise ValueError("a volume is unsupported")
    admit(Size(width, height), planes * samples, page.dtype.itemsize)
    _check_complete(page)
    values = page.asarray(squeeze=False, maxworkers=1)
    if planes > 1:
        return np.moveaxis(values[:, 0, :, :, 0], 0, -1)
    return values[0, 0]


def _check_complete(page: Any) -> None:
    """tifffile fills in what is missing from a file with zeros."""
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if len(page.dataoffsets) < math.prod(page.chunked) or max(ends) > page.parent.filehandle.size:
        raise ValueError("it is cut short")


def _has_bands_last(series: Any) -> bool:
    """An array of height x width x bands that tifffile saved as it is has a page for each row."""
    return series.kind == "shaped" and series.shape[2] < min(*series.shape[:2], _MOST_BANDS_LAST)


def _pages_as_bands(series: Any, admit: Admit) -> np.ndarray:
    has_bands_last = _has_bands_last(series)
    if has_bands_last:
        height, width, bands = series.shape
    else:
        bands, height, width = series.shape
    admit(Size(width, height), bands, series.dtype.itemsize)
    values = series.asarray(maxworkers=1)
    return values if has_bands_last else np.moveaxis(values, 0, -1)


def _tiff_raster(values: np.ndarray, page: Any, bands: tuple[int, ...]) -> Raster:
    is_packed = values.dtype.kind == "u" and page.bitspersample < 16
    image = Raster.of(values, 2**page.bitspersample - 1 if is_packed else None)
    if "GDAL_NODATA" in page.tags:
        image = image._replace(no_data=page.nodata)
    if bands:
        return image.with_bands(bands)
    if page.tags.valueof("PhotometricInterpretation") == _WHITE_IS_ZERO:
        image = image._replace(is_inverted=True)
    colours = 3 if page.photometric == _RGB else 1
    if image.bands < colours:
        raise ValueError("it has fewer bands than colours")
    if image.bands == colours:
        return image
    if image.bands == colours + 1 == page.samplesperpixel:
        extra = page.extrasamples[0] if page.extrasamples else _STRAIGHT_ALPHA
        if extra in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA):
            return image._replace(is_premultiplied=extra == _PREMULTIPLIED_ALPHA)
        if colours == 3:
            return image.with_bands((1, 2, 3))
    return image._replace(has_colours=False)
