"""A file's bytes to checked pixels, decoded once and no larger than the output needs."""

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

REPAIRS = _JUNK, _BAD_PROFILE = "jpeg_junk_skipped", "icc_profile_unusable"
_JPEG_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}

# Is told how many pixels are about to be decoded, and may wait for room.
_Reserve = Callable[[int], None]


@dataclass(slots=True)
class DecodedImage:
    """`pixels` are in the file's own orientation, at 1/`shrink` of the size."""

    pixels: np.ndarray
    upright_size: Size
    orientation: int
    format: str
    mode: str
    shrink: int = 1
    # A JPEG that can be stored as it is. `pixels` are then only a preview.
    copy: bytes | None = None
    repairs: list[str] = field(default_factory=list)
    # What could make `pixels` a wrong image, by the names in `raster`.
    notices: list[str] = field(default_factory=list)
    # The file's own values, if `pixels` lack some of their bits or bands.
    full_depth: Raster | None = None


def decode(
    data: bytes, options: EncodeOptions, fit: str, reserve: _Reserve = lambda pixels: None
) -> DecodedImage:
    """Raises RejectedError for whatever cannot be stored."""
    if not data:
        raise RejectedError("empty", "the file has no bytes")
    name = image_formats.format_of(data)
    if name is None:
        raise RejectedError("not_an_image", f"no known image format starts with {data[:12]!r}")
    if name == "JPEG":
        with contextlib.suppress(jpeg.UnusualSamplingError):
            return _decode_jpeg(data, options, fit, reserve)
    return _decode_other(data, name, options, reserve)


def _decode_jpeg(data: bytes, options: EncodeOptions, fit: str, reserve: _Reserve) -> DecodedImage:
    header = jpeg.read_header(data)
    _check_pixels(header.size, options)

    def decoded(data: bytes, colorspace: str, shrink: int) -> tuple[np.ndarray, bool]:
        reserve(header.pixels_held(shrink))
        return jpeg.decode(data, header, colorspace, shrink)

    if header.components == 4:
        decoded(data, "CMYK", shrink=8 if header.is_common else 1)
        return _decode_other(data, "JPEG", options, reserve)
    orientation = _orientation(lambda: _exif(header.exif)) if header.exif else 1
    upright = geometry.turned(header.size, orientation)
    profile = header.icc_profile if options.color == "srgb" else b""
    picture = functools.partial(
        DecodedImage,
        upright_size=upright,
        orientation=orientation,
        format="MPO" if header.multi_picture else "JPEG",
        mode=_JPEG_MODES[header.components],
    )
    if _can_copy(header, options) and orientation == 1 and not profile:
        stripped = jpeg.strip(data, header)
        shrink = next((n for n in (8, 4, 2) if header.size.width >= n * SHARPNESS_WIDTH), 1)
        preview, had_junk = decoded(stripped, "RGB", shrink)
        if not had_junk:
            return picture(preview, shrink=shrink, copy=stripped)
    may_shrink = header.is_common and not options.transform and options.interpolation != "nearest"
    shrink = _shrink(upright, options.image_size, fit) if may_shrink and options.image_size else 1
    colorspace = _COLORSPACES[header.components if profile else options.channels]
    pixels, had_junk = decoded(data, colorspace, shrink)
    repairs = [_JUNK] if had_junk else []
    if profile:
        image = to_image(pixels)
        del pixels
        pixels = _finish(image, profile, options, repairs)
    return picture(pixels, shrink=shrink, repairs=repairs)


def _can_copy(header: jpeg.Header, options: EncodeOptions) -> bool:
    as_stored = options.stored_format == "jpeg" and options.channels == header.components == 3
    return as_stored and header.is_common and not (options.image_size or options.transform)


@functools.lru_cache(maxsize=1024)
def _shrink(upright: Size, sizes: tuple[Size, ...], fit: str) -> int:
    """The largest DCT scaling that leaves three times the pixels needed on each side.

    Twice is not enough: detailed photos then fall to 42 dB against a full decode.
    """
    scale = max(max(geometry.fit_geometry(upright, size, fit).scale) for size in sizes)
    # On a side this short, two scalings can round to one size, and the decoder may take either.
    return next((n for n in (8, 4, 2) if 3 * scale * n <= 1 and max(upright) >= 16), 1)


def _decode_other(
    data: bytes, name: str, options: EncodeOptions, reserve: _Reserve
) -> DecodedImage:
    if name == "HEIF" and not pillow.heif_version():
        raise RejectedError("unsupported", "HEIC needs the heic extra: pip install pillow-heif")

    def admit(size: Size, bands: int, bytes_per_value: int) -> None:
        _check_pixels(size, options, bands)
        # The budget counts in pixels of four bytes.
        reserve(size.width * size.height * math.ceil(bands * bytes_per_value / 4))

    with _rejecting_failures(name):
        file = raster_files.read(data, name, options.bands, admit)
        if file.raster:
            picture = _from_raster(file.raster, name, file.orientation, file.icc_profile, options)
        else:
            image = pillow.guarded(lambda: pillow.open_image(data, name), options.max_pixels)
            is_deep_png = name == "PNG" and data[24] == 16
            # Not within `guarded`, whose lock the holder of the pixels may need.
            admit(Size(*image.size), len(image.getbands()), 2 if is_deep_png else 1)
            picture = pillow.guarded(lambda: _load(image, data, name, options), options.max_pixels)
    picture.notices += file.notices
    return picture


def _load(image: Image.Image, data: bytes, name: str, options: EncodeOptions) -> DecodedImage:
    if name == "PNG":
        # Loading skips the checksums of the pixel data.
        pillow.open_image(data, name).verify()
        _scale_transparent_grey(image, bit_depth=data[24])
    image.load()
    orientation = _orientation(image.getexif)
    profile = image.info.get("icc_profile")
    is_plain_grey = raster.is_deep_image(image) and "transparency" not in image.info
    if is_plain_grey:
        return _from_raster(Raster.of(to_array(image)), name, orientation, profile, options)
    if name == "PNG" and data[24] == 16:
        return _from_raster(raster_files.read_png(data), name, orientation, profile, options)
    return _from_image(image, name, orientation, profile, options)


def _scale_transparent_grey(image: Image.Image, bit_depth: int) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the level that stands for transparent."""
    key = image.info.get("transparency")
    if key is not None and image.mode == "L" and key < 2**bit_depth:
        image.info["transparency"] = key * 255 // (2**bit_depth - 1)


def _from_raster(
    values: Raster, name: str, orientation: int, profile: bytes | None, options: EncodeOptions
) -> DecodedImage:
    image = raster.to_eight_bits(values, options.fixed_range)
    picture = _from_image(image, name, orientation, profile, options)
    picture.notices = raster.notices(values, options.fixed_range)
    if values.is_deep or not values.has_colours:
        picture.mode = f"{values.values.dtype.name}x{values.bands}"
        picture.full_depth = values
    return picture


def _from_image(
    image: Image.Image, name: str, orientation: int, profile: bytes | None, options: EncodeOptions
) -> DecodedImage:
    repairs: list[str] = []
    pixels = _finish(image, profile if options.color == "srgb" else None, options, repairs)
    upright = geometry.turned(Size(*image.size), orientation)
    return DecodedImage(pixels, upright, orientation, name, image.mode, repairs=repairs)


def _finish(
    image: Image.Image, profile: bytes | None, options: EncodeOptions, repairs: list[str]
) -> np.ndarray:
    def convert(band: Image.Image) -> np.ndarray:
        if profile:
            converted = colour.to_srgb(band, profile)
            if converted is None and _BAD_PROFILE not in repairs:
                repairs.append(_BAD_PROFILE)
            band = converted or band
        return colour.to_channels(band, options.channels, options.background)

    return colour.in_bands(image, convert)


@contextlib.contextmanager
def _rejecting_failures(name: str) -> Iterator[None]:
    try:
        yield
    except (RejectedError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise RejectedError("too_many_pixels", f"{error} See --max_pixels.") from None
    except Image.UnidentifiedImageError:
        raise RejectedError("damaged", f"its {name} header cannot be read") from None
    # Decoders raise anything from SyntaxError to struct.error. They read from memory here, so no
    # storage fault can be among these.
    except Exception as error:
        reason = "unsupported" if "unsupported" in str(error).lower() else "damaged"
        raise RejectedError(reason, f"{name}: {error}") from None


def _check_pixels(size: Size, options: EncodeOptions, bands: int = 1) -> None:
    """Each four bands count as one image, or a small file could ask for any amount of memory."""
    if size.width * size.height * math.ceil(bands / 4) > options.max_pixels:
        what = f"{size} with {bands} bands" if bands > 4 else size
        raise RejectedError(
            "too_many_pixels", f"{what} is over --max_pixels {options.max_pixels}; raise that"
        )


def _exif(block: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(block)
    return exif


def _orientation(read_exif: Callable[[], Image.Exif]) -> int:
    # Unreadable EXIF is common, and viewers show such a photo as it is stored.
    with contextlib.suppress(Exception), pillow.quiet():
        value = read_exif().get(ExifTags.Base.Orientation)
        return value if isinstance(value, int) and 1 <= value <= 8 else 1
    return 1
