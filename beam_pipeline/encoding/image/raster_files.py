"""Reads the files of which Pillow would lose bits or bands.

tifffile and imagecodecs are imported only when a file needs them.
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

# A callback that gets an image's size, its number of bands and the bytes of one value, before the
# image is decoded. It may reject the image, or wait until there is memory for it.
Admit = Callable[[Size, int, int], None]

# Values of the TIFF tag PhotometricInterpretation.
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_YCBCR = 6
# Values of the TIFF tag ExtraSamples.
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2
# A value of the TIFF tag Compression.
_JPEG_COMPRESSION = 7
# If the last axis of a stack of pages is at least this long, it is a width and not the bands.
_BANDS_LAST_LIMIT = 32

# White space and comments.
_PPM_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
# The groups are the kind of file, the width, the height and the value of white.
_PPM_HEADER = re.compile(rb"P([2356])%s(\d+)%s(\d+)%s(\d+)\s" % (_PPM_GAP, _PPM_GAP, _PPM_GAP))
_PPM_COLOUR_KINDS = (3, 6)
_PPM_TEXT_KINDS = (2, 3)
# The markers that start a codestream and its SIZ segment, which describes the image.
_JPEG2000_HEADER = b"\xff\x4f\xff\x51"


class RasterFile(NamedTuple):
    """The values and the metadata that were read from a file."""

    # None if Pillow can read the file without loss.
    raster: Raster | None = None
    notices: tuple[str, ...] = ()
    orientation: int = 1
    icc_profile: bytes | None = None


def read(data: bytes, format_name: str, bands: tuple[int, ...], admit: Admit) -> RasterFile:
    """Returns the raster of a TIFF, PPM or JPEG 2000 file of which Pillow would lose bits or bands.

    For any other file, the result has no raster. `bands` is the value of --bands.
    """
    if format_name == "TIFF":
        with _silence_logger("tifffile"):
            return _read_tiff(data, bands, admit)
    if format_name == "PPM":
        return RasterFile(_read_ppm(data, admit))
    if format_name == "JPEG2000":
        return RasterFile(_read_jpeg2000(data, admit))
    return RasterFile()


def read_png(data: bytes) -> Raster:
    """Returns the raster of a 16-bit PNG, with a transparent colour turned into an alpha band."""
    import imagecodecs

    with _silence_logger("imagecodecs"):
        return Raster.from_array(imagecodecs.png_decode(data))


@contextlib.contextmanager
def _silence_logger(library: str) -> Iterator[None]:
    """Hides a library's remarks about odd tags. A real problem gets the image rejected anyway."""

    def hide(record: logging.LogRecord) -> bool:
        return False

    logging.getLogger(library).addFilter(hide)
    try:
        yield
    finally:
        logging.getLogger(library).removeFilter(hide)


def _read_ppm(data: bytes, admit: Admit) -> Raster | None:
    """Reads a PPM or PGM file of 9 to 16 bits, and returns None for any other."""
    header = _PPM_HEADER.match(data)
    if not header or not 255 < int(header[4]) < 65536:
        return None
    kind, width, height, white = map(int, header.groups())
    bands = 3 if kind in _PPM_COLOUR_KINDS else 1
    admit(Size(width, height), bands, 2)
    count = width * height * bands
    if kind in _PPM_TEXT_KINDS:
        words = re.sub(rb"#[^\r\n]*", b"", data[header.end() :]).split()
        values = np.array([int(word) for word in words[:count]], np.uint16)
    else:
        values = np.frombuffer(data, ">u2", count, header.end()).astype(np.uint16)
    return Raster.from_array(values.reshape(height, width, bands), white)


def _read_jpeg2000(data: bytes, admit: Admit) -> Raster | None:
    """Reads a JPEG 2000 file of more than 8 bits, and returns None for any other."""
    start = data.index(_JPEG2000_HEADER)
    header = data[start : start + 43]
    bits = (header[42] & 0x7F) + 1
    if bits <= 8:
        return None
    import imagecodecs

    right, bottom, left, top = np.frombuffer(header, ">u4", count=4, offset=8).tolist()
    bands = int.from_bytes(header[40:42], "big")
    # The decoder holds each value in four bytes.
    admit(Size(right - left, bottom - top), bands, 4)
    return Raster.from_array(imagecodecs.jpeg2k_decode(data, planar=False), 2**bits - 1)


def _read_tiff(data: bytes, bands: tuple[int, ...], admit: Admit) -> RasterFile:
    """Returns a TIFF's raster and metadata, or only its notices if Pillow can read it.

    The raster is the first page, unless the file is a stack whose pages stand for bands.
    """
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        has_more_pages = _has_more_pages(file)
        is_stack = has_more_pages and page.samplesperpixel == 1 and file.series[0].ndim == 3
        pages_are_bands = is_stack and bool(bands or _has_bands_last(file.series[0]))
        notices = []
        if has_more_pages and not pages_are_bands:
            notices = [raster.MORE_PAGES]
        if _suits_pillow(page, bands) and not pages_are_bands:
            return RasterFile(notices=tuple(notices))

        if page.dtype is None or page.dtype.kind not in "uif":
            raise ValueError("its type of values is unsupported")
        if pages_are_bands:
            values = _read_pages_as_bands(file.series[0], admit)
        else:
            values = _read_page(page, admit)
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
    """Returns whether a TIFF has a second page that is no thumbnail, pyramid level or mask."""
    for index, page in enumerate(file.pages):
        if index > 0 and not (page.is_reduced or page.is_mask):
            return True
    return False


def _suits_pillow(page: Any, bands: tuple[int, ...]) -> bool:
    """Returns whether a TIFF page is better left to Pillow."""
    if page.photometric == _YCBCR and page.compression == _JPEG_COMPRESSION:
        return not bands
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return True
    if page.dtype is not None and page.bitspersample in (1, 2, 4):
        return True
    colours = 3 if page.photometric == _RGB else 1
    return page.dtype == np.uint8 and page.samplesperpixel == colours and not bands


def _read_page(page: Any, admit: Admit) -> np.ndarray:
    """Returns a TIFF page's values as height x width x bands."""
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
    """Raises ValueError for a truncated page, which tifffile would silently fill with zeros."""
    chunk_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    lacks_chunks = len(page.dataoffsets) < math.prod(page.chunked)
    if lacks_chunks or max(chunk_ends) > page.parent.filehandle.size:
        raise ValueError("it is cut short")


def _has_bands_last(series: Any) -> bool:
    """Returns whether a stack of pages is an array of height x width x bands.

    tifffile saves such an array with one page for each row of the image.
    """
    return series.kind == "shaped" and series.shape[2] < min(*series.shape[:2], _BANDS_LAST_LIMIT)


def _read_pages_as_bands(series: Any, admit: Admit) -> np.ndarray:
    """Returns a stack of pages as one image of height x width x bands."""
    has_bands_last = _has_bands_last(series)
    if has_bands_last:
        height, width, bands = series.shape
    else:
        bands, height, width = series.shape
    admit(Size(width, height), bands, series.dtype.itemsize)
    values = series.asarray(maxworkers=1)
    if has_bands_last:
        return values
    return np.moveaxis(values, 0, -1)


def _tiff_raster(values: np.ndarray, page: Any, bands: tuple[int, ...]) -> Raster:
    """Returns the values as a raster, with the meaning that the tags or --bands give them."""
    white = None
    if values.dtype.kind == "u" and page.bitspersample < 16:
        white = 2**page.bitspersample - 1
    image = Raster.from_array(values, white)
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
        extra_band = page.extrasamples[0] if page.extrasamples else _STRAIGHT_ALPHA
        if extra_band in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA):
            return image._replace(is_premultiplied=extra_band == _PREMULTIPLIED_ALPHA)
        if colours == 3:
            return image.with_bands((1, 2, 3))
    return image._replace(has_colours=False)
