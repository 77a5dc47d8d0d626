"""Decodes and checks a file's bytes, once and no larger than the output needs."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from PIL import ExifTags, Image

from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset.sketches import SHARPNESS_WIDTH
from beam_pipeline.encoding.image import colour, jpeg, pillow, raster, raster_files
from beam_pipeline.encoding.image.raster import Raster
from beam_pipeline.sample import RejectedError, geometry, image_formats
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.resampling import to_array, to_image

_JUNK_SKIPPED = "jpeg_junk_skipped"
_PROFILE_UNUSABLE = "icc_profile_unusable"
# All names that can appear in `DecodedImage.repairs`.
REPAIRS = (_JUNK_SKIPPED, _PROFILE_UNUSABLE)

# Pillow's and simplejpeg's names for each number of channels.
_JPEG_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
# Below this many pixels, padding costs as much in calls as it saves in copies. See `resampling`.
_FEWEST_PIXELS_TO_PAD = 200 * 200
# The factors by which a JPEG decoder can cheaply reduce each side (DCT scaling), largest first.
_SHRINK_FACTORS = (8, 4, 2)
# The offset of the byte that gives a PNG file's bit depth.
PNG_BIT_DEPTH_OFFSET = 24

# A callback that gets the number of pixels about to be decoded, and may wait for memory.
_Reserve = Callable[[int], None]


@dataclass(slots=True)
class DecodedImage:
    """The 8-bit pixels of a file, with what decoding learned about it."""

    # Height x width x channels, in the file's own orientation, with each side reduced by `shrink`.
    pixels: np.ndarray
    # The full size, after the EXIF orientation is applied.
    upright_size: Size
    orientation: int
    # The file's format and colour mode, such as "JPEG" and "RGB".
    format: str
    mode: str
    shrink: int = 1
    # A JPEG that can be stored without encoding it again. `pixels` are then only a preview.
    copy: bytes | None = None
    # The flaws that decoding worked around, from `REPAIRS`.
    repairs: list[str] = field(default_factory=list)
    # Signs that `pixels` may misrepresent the file. The `raster` module defines the names.
    notices: list[str] = field(default_factory=list)
    # The file's own values, if `pixels` lack some of their bits or bands.
    full_depth: Raster | None = None


def decode(
    data: bytes, options: EncodeOptions, fit: str, reserve: _Reserve = lambda pixels: None
) -> DecodedImage:
    """Decodes an image file of any supported format to `options.channels` channels of 8 bits.

    `reserve` is called with the number of pixels before they are decoded. Raises RejectedError
    for a file that is no image, or is damaged, unsupported or too large.
    """
    if not data:
        raise RejectedError("empty", "the file has no bytes")
    format_name = image_formats.format_of(data)
    if format_name is None:
        raise RejectedError("not_an_image", f"no known image format starts with {data[:12]!r}")
    if format_name == "JPEG":
        with contextlib.suppress(jpeg.UnusualSamplingError):
            return _decode_jpeg(data, options, fit, reserve)
    return _decode_other(data, format_name, options, reserve)


def _decode_jpeg(data: bytes, options: EncodeOptions, fit: str, reserve: _Reserve) -> DecodedImage:
    """Returns a JPEG's pixels, decoded at a reduced size if the options allow that.

    If the file can be stored without encoding it again, the result has its stripped bytes in
    `copy`, and the pixels are only a preview.
    """
    header = jpeg.read_header(data)
    _check_pixel_count(header.size, options)

    def reserve_and_decode(data: bytes, colorspace: str, shrink: int) -> tuple[np.ndarray, bool]:
        reserve(header.pixels_in_memory(shrink))
        return jpeg.decode(data, header, colorspace, shrink)

    def decode_to_resize(data: bytes, shrink: int) -> tuple[np.ndarray, bool]:
        """Decodes to RGB in the form that is the fastest to resize."""
        if header.size.width * header.size.height < _FEWEST_PIXELS_TO_PAD * shrink**2:
            return reserve_and_decode(data, "RGB", shrink)
        whole, had_junk = reserve_and_decode(data, "RGBX", shrink)
        return whole[..., :3], had_junk

    if header.components == 4:
        # Pillow decodes CMYK files. This first decode only checks for damage.
        reserve_and_decode(data, "CMYK", shrink=8 if header.is_widely_supported else 1)
        return _decode_other(data, "JPEG", options, reserve)

    orientation = 1
    if header.exif:
        orientation = _read_orientation(lambda: _parse_exif(header.exif))
    upright_size = geometry.oriented_size(header.size, orientation)
    profile = header.icc_profile if options.color == "srgb" else b""
    make_result = functools.partial(
        DecodedImage,
        upright_size=upright_size,
        orientation=orientation,
        format="MPO" if header.is_mpo else "JPEG",
        mode=_JPEG_MODES[header.components],
    )

    if _can_copy(header, options) and orientation == 1 and not profile:
        stripped = jpeg.strip(data, header)
        shrink = _shrink_for_preview(header.size.width)
        preview, had_junk = decode_to_resize(stripped, shrink)
        if not had_junk:
            return make_result(preview, shrink=shrink, copy=stripped)

    shrink = 1
    needs_every_pixel = options.transform or options.interpolation == "nearest"
    if header.is_widely_supported and options.image_size and not needs_every_pixel:
        shrink = _shrink_for_resize(upright_size, options.image_size, fit)
    colorspace = _COLORSPACES[header.components if profile else options.channels]
    if colorspace == "RGB" and options.image_size and not (profile or needs_every_pixel):
        pixels, had_junk = decode_to_resize(data, shrink)
    else:
        pixels, had_junk = reserve_and_decode(data, colorspace, shrink)
    repairs = [_JUNK_SKIPPED] if had_junk else []
    if profile:
        image = to_image(pixels)
        del pixels
        pixels = _convert_colours(image, profile, options, repairs)
    return make_result(pixels, shrink=shrink, repairs=repairs)


def _can_copy(header: jpeg.Header, options: EncodeOptions) -> bool:
    """Returns whether the JPEG already has the format, channels and size that are to be stored."""
    has_stored_form = options.stored_format == "jpeg" and options.channels == header.components == 3
    changes_pixels = options.image_size or options.transform
    return has_stored_form and header.is_widely_supported and not changes_pixels


def _shrink_for_preview(width: int) -> int:
    """Returns the largest shrink factor that leaves enough pixels to measure sharpness."""
    for factor in _SHRINK_FACTORS:
        if width >= factor * SHARPNESS_WIDTH:
            return factor
    return 1


@functools.lru_cache(maxsize=1024)
def _shrink_for_resize(upright_size: Size, sizes: tuple[Size, ...], fit: str) -> int:
    """Returns the largest shrink factor that leaves three times the pixels needed on each side.

    Twice is not enough: detailed photographs then fall to 42 dB against a full decode.
    """
    scale = max(max(geometry.fit_geometry(upright_size, size, fit).scale) for size in sizes)
    for factor in _SHRINK_FACTORS:
        # Below 16 pixels, two factors can round to one size, and the decoder may take either.
        if 3 * scale * factor <= 1 and max(upright_size) >= 16:
            return factor
    return 1


def _decode_other(
    data: bytes, format_name: str, options: EncodeOptions, reserve: _Reserve
) -> DecodedImage:
    """Decodes a file with `raster_files` if Pillow would lose data, and otherwise with Pillow."""
    if format_name == "HEIF" and not pillow.heif_version():
        raise RejectedError("unsupported", "HEIC needs the heic extra: pip install pillow-heif")

    def admit(size: Size, bands: int, bytes_per_value: int) -> None:
        _check_pixel_count(size, options, bands)
        # The budget counts in pixels of four bytes.
        reserve(size.width * size.height * math.ceil(bands * bytes_per_value / 4))

    with _reject_on_failure(format_name):
        file = raster_files.read(data, format_name, options.bands, admit)
        if file.raster:
            decoded = _from_raster(
                file.raster, format_name, file.orientation, file.icc_profile, options
            )
        else:
            image = pillow.call_with_pixel_limit(
                lambda: pillow.open_image(data, format_name), options.max_pixels
            )
            is_deep_png = format_name == "PNG" and data[PNG_BIT_DEPTH_OFFSET] == 16
            # This may wait for another thread's memory. It must not do so inside
            # `call_with_pixel_limit`, whose lock that thread may need in order to finish.
            admit(Size(*image.size), len(image.getbands()), 2 if is_deep_png else 1)
            decoded = pillow.call_with_pixel_limit(
                lambda: _load(image, data, format_name, options), options.max_pixels
            )
    decoded.notices += file.notices
    return decoded


def _load(
    image: Image.Image, data: bytes, format_name: str, options: EncodeOptions
) -> DecodedImage:
    """Loads an image that Pillow has opened from `data`, and returns its converted pixels."""
    if format_name == "PNG":
        # Loading alone would skip the checksums of the pixel data.
        pillow.open_image(data, format_name).verify()
        _scale_transparent_grey(image, bit_depth=data[PNG_BIT_DEPTH_OFFSET])
    image.load()
    orientation = _read_orientation(image.getexif)
    profile = image.info.get("icc_profile")
    is_deep_opaque_grey = raster.is_deep_image(image) and "transparency" not in image.info
    if is_deep_opaque_grey:
        values = Raster.from_array(to_array(image))
        return _from_raster(values, format_name, orientation, profile, options)
    if format_name == "PNG" and data[PNG_BIT_DEPTH_OFFSET] == 16:
        values = raster_files.read_png(data)
        return _from_raster(values, format_name, orientation, profile, options)
    return _from_image(image, format_name, orientation, profile, options)


def _scale_transparent_grey(image: Image.Image, bit_depth: int) -> None:
    """Scales the grey level that stands for transparent to 8 bits, as Pillow does the pixels."""
    level = image.info.get("transparency")
    if level is not None and image.mode == "L" and level < 2**bit_depth:
        image.info["transparency"] = level * 255 // (2**bit_depth - 1)


def _from_raster(
    source: Raster,
    format_name: str,
    orientation: int,
    profile: bytes | None,
    options: EncodeOptions,
) -> DecodedImage:
    """Returns a raster as an 8-bit `DecodedImage`, with the notices about its values.

    The result keeps the raster in `full_depth` if the pixels lack some of its bits or bands.
    """
    image = raster.to_eight_bits(source, options.fixed_range)
    decoded = _from_image(image, format_name, orientation, profile, options)
    decoded.notices = raster.notices(source, options.fixed_range)
    if source.is_deep or not source.has_colours:
        decoded.mode = f"{source.values.dtype.name}x{source.bands}"
        decoded.full_depth = source
    return decoded


def _from_image(
    image: Image.Image,
    format_name: str,
    orientation: int,
    profile: bytes | None,
    options: EncodeOptions,
) -> DecodedImage:
    """Returns a Pillow image as a `DecodedImage`, with the stored number of channels.

    The ICC profile is applied only with --color srgb.
    """
    if options.color != "srgb":
        profile = None
    repairs: list[str] = []
    pixels = _convert_colours(image, profile, options, repairs)
    return DecodedImage(
        pixels=pixels,
        upright_size=geometry.oriented_size(Size(*image.size), orientation),
        orientation=orientation,
        format=format_name,
        mode=image.mode,
        repairs=repairs,
    )


def _convert_colours(
    image: Image.Image, profile: bytes | None, options: EncodeOptions, repairs: list[str]
) -> np.ndarray:
    """Applies the ICC profile, if any, and returns the pixels with the stored number of channels.

    A profile that cannot be used is skipped, and noted in `repairs`.
    """

    def convert(strip: Image.Image) -> np.ndarray:
        """Returns a strip's pixels with the profile applied and the stored number of channels."""
        if profile:
            converted = colour.to_srgb(strip, profile)
            if converted is not None:
                strip = converted
            elif _PROFILE_UNUSABLE not in repairs:
                repairs.append(_PROFILE_UNUSABLE)
        return colour.to_channels(strip, options.channels, options.background)

    return colour.convert_in_strips(image, convert)


@contextlib.contextmanager
def _reject_on_failure(format_name: str) -> Iterator[None]:
    """Turns any error of a decoder, other than MemoryError, into a RejectedError."""
    try:
        yield
    except (RejectedError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise RejectedError("too_many_pixels", f"{error} See --max_pixels.") from None
    except Image.UnidentifiedImageError:
        raise RejectedError("damaged", f"its {format_name} header cannot be read") from None
    # Decoders raise anything from SyntaxError to struct.error. They read from memory here, so no
    # storage fault can be among these.
    except Exception as error:
        reason = "unsupported" if "unsupported" in str(error).lower() else "damaged"
        raise RejectedError(reason, f"{format_name}: {error}") from None


def _check_pixel_count(size: Size, options: EncodeOptions, bands: int = 1) -> None:
    """Raises RejectedError for an image over --max_pixels.

    Every four bands count as one image, or a small file could ask for any amount of memory.
    """
    if size.width * size.height * math.ceil(bands / 4) > options.max_pixels:
        shape = f"{size} with {bands} bands" if bands > 4 else size
        raise RejectedError(
            "too_many_pixels", f"{shape} is over --max_pixels {options.max_pixels}; raise that"
        )


def _parse_exif(block: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(block)
    return exif


def _read_orientation(read_exif: Callable[[], Image.Exif]) -> int:
    """Returns the EXIF orientation, or 1 (upright) if it is absent or unreadable."""
    # Unreadable EXIF is common, and viewers show such an image as it is stored.
    with contextlib.suppress(Exception), pillow.ignore_warnings():
        value = read_exif().get(ExifTags.Base.Orientation)
        if isinstance(value, int) and 1 <= value <= 8:
            return value
    return 1
