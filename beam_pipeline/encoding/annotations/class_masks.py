"""Decodes class masks, which are images that hold a class id in each pixel."""

import contextlib
from collections import Counter
from collections.abc import Callable

import numpy as np
from PIL import Image

from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.encoding.annotations import mask_kinds
from beam_pipeline.encoding.image import budget, colour, pillow
from beam_pipeline.encoding.image.decode import PNG_BIT_DEPTH_OFFSET
from beam_pipeline.sample import Blob, Box, RejectedError, frames, image_formats, masks
from beam_pipeline.sample.geometry import Geometry, Size, oriented_size
from beam_pipeline.sample.schema import Schema

# The class id of the padding around an image. Segmentation losses ignore it.
PADDING = 255
# Multiplying a colour by these gives it as one number, 0xRRGGBB.
_RGB_WEIGHTS = np.array([2**16, 2**8, 1], np.int32)
# Stands for a pixel that has a colour, and so no value that could be a class id.
_COLOURED = -1


def decode_and_classify(file: Blob, data: bytes, options: EncodeOptions) -> tuple[np.ndarray, str]:
    """Returns a mask's class ids, and its kind from `mask_kinds`.

    The kind is "" if the user gave a mapping of the values with --mask_values.
    """
    if options.mask_values and options.mask_values != mask_kinds.BINARY:
        return decode_ids(file, data, options), ""
    values = decode_ids(file, data, options._replace(mask_values={}))
    kind = mask_kinds.kind_of(values)
    if options.mask_values:
        values = (values >= mask_kinds.LOWEST_WHITE).astype(np.uint8)
    return values, kind


def decode_ids(file: Blob, data: bytes, options: EncodeOptions) -> np.ndarray:
    """Returns a mask's class ids as height x width bytes, with --mask_values applied.

    Raises RejectedError if the file cannot be read, or holds values that are no class ids.
    """
    bit_depth = 8
    if data.startswith(b"\x89PNG") and len(data) > PNG_BIT_DEPTH_OFFSET:
        bit_depth = data[PNG_BIT_DEPTH_OFFSET]
    return _decode_mask(file, data, options, lambda strip: _class_ids(strip, bit_depth, options))


def decode_segments(file: Blob, data: bytes, options: EncodeOptions) -> np.ndarray:
    """Returns the segment id of each pixel of a COCO panoptic PNG.

    The id is encoded in the pixel's colour, with red as the low byte.
    """

    def segment_ids(strip: Image.Image) -> np.ndarray:
        return np.asarray(strip.convert("RGB")) @ _RGB_WEIGHTS[::-1]

    return _decode_mask(file, data, options, segment_ids)


def ids_from_segments(segments: np.ndarray, objects: tuple[Box, ...], schema: Schema) -> np.ndarray:
    """Returns a class mask in which each pixel has its segment's label, or 0 if it has no object.

    Raises RejectedError for a label that is too large for a mask.
    """
    ids = np.zeros(segments.shape, np.uint8)
    for instance in objects:
        class_id = schema.object_ids[schema.class_index[instance.label]]
        if class_id >= PADDING:
            detail = f"{instance.label} is {class_id}; a mask holds 0 to 254"
            raise RejectedError("bad_class_mask", detail)
        ids[segments == masks.segment_of(instance.mask)] = class_id
    return ids


def _decode_mask(
    file: Blob, data: bytes, options: EncodeOptions, convert: Callable[[Image.Image], np.ndarray]
) -> np.ndarray:
    """Returns `convert` of the decoded mask. Any failure but MemoryError rejects the image."""
    if file.size > options.max_file_bytes:
        raise RejectedError("bad_class_mask", f"{file.uri} is over --max_file_bytes")
    format_name = image_formats.format_of(data)
    if format_name not in ("PNG", "GIF", "TIFF", "BMP"):
        raise RejectedError("bad_class_mask", f"{file.uri} is not a PNG, GIF, TIFF or BMP")
    try:
        image = pillow.call_with_pixel_limit(
            lambda: _open_and_verify(data, str(format_name), options), options.max_pixels
        )
        with budget.MemoryReservation(options.max_pixels) as reservation, contextlib.closing(image):
            reservation.set(image.width * image.height)
            return pillow.call_with_pixel_limit(
                lambda: colour.convert_in_strips(_grey_gif_as_levels(image), convert),
                options.max_pixels,
            )
    except MemoryError:
        raise
    # Decoders raise anything from SyntaxError to struct.error. They read from memory here, so no
    # storage fault can be among these.
    except Exception as error:
        cause = "it is damaged" if isinstance(error, Image.UnidentifiedImageError) else error
        raise RejectedError("bad_class_mask", f"{file.uri}: {cause}") from None


def _open_and_verify(data: bytes, format_name: str, options: EncodeOptions) -> Image.Image:
    """Returns the opened mask. Raises an error if it is damaged or over --max_pixels."""
    image = pillow.open_image(data, format_name)
    if image.width * image.height > options.max_pixels:
        raise ValueError("it has more pixels than --max_pixels")
    # Loading alone would skip the checksums of a PNG's pixel data.
    pillow.open_image(data, format_name).verify()
    return image


def _grey_gif_as_levels(image: Image.Image) -> Image.Image:
    """Converts an all-grey GIF to its grey levels, and returns any other image as it is.

    A GIF encoder orders its palette as it likes, so the indices of greys mean nothing.
    """
    if image.format == "GIF" and image.mode == "P":
        rgb_image = image.convert("RGB")
        colours = np.asarray(rgb_image)
        if (colours == colours[..., :1]).all():
            return rgb_image.convert("L")
    return image


def _class_ids(image: Image.Image, bit_depth: int, options: EncodeOptions) -> np.ndarray:
    """Returns the 8-bit class id of each pixel, after --mask_values is applied.

    Raises ValueError for a colour that is not mapped, or for an id over 255.
    """
    values = _pixel_values(image, bit_depth)
    ids = _apply_mask_values(image, values, options.mask_values)
    if ids.min() <= _COLOURED:
        row, column = np.argwhere(ids <= _COLOURED)[0]
        hex_colour = bytes(np.asarray(image)[row, column, :3]).hex()
        raise ValueError(f"it holds colours; map them, as in --mask_values '#{hex_colour}=1'")
    if ids.max() > 255:
        raise ValueError(f"it has the class id {ids.max()}; map it to 0 to 255 with --mask_values")
    return ids.astype(np.uint8)


def _pixel_values(image: Image.Image, bit_depth: int) -> np.ndarray:
    """Returns each pixel's palette index or grey level, or `_COLOURED` if it has neither."""
    values = np.asarray(image)
    if values.ndim == 3:
        if bit_depth == 16:
            raise ValueError("it holds 16-bit colours; save the class ids as a grey or palette PNG")
        is_grey_with_alpha = values.shape[2] == 2
        is_grey = (values[..., :3] == values[..., :1]).all(axis=2) | is_grey_with_alpha
        return np.where(is_grey, values[..., 0].astype(np.int32), _COLOURED)
    if image.mode == "F" or values.min() < 0:
        if not (values >= 0).all() or (values % 1).any():
            raise ValueError("it holds values that are negative or not whole numbers")
        return values.astype(np.int64)
    if image.mode == "1":
        return (values != 0).astype(np.uint8)
    if image.mode == "L":
        # Pillow stretches grey levels of fewer than 8 bits to 0 to 255. This undoes that.
        return values // (255 // (2**bit_depth - 1))
    return values


def _apply_mask_values(
    image: Image.Image, values: np.ndarray, mapping: dict[str, int]
) -> np.ndarray:
    """Returns the values with each value, range or colour in `mapping` replaced by its class id.

    Every entry is matched against the file's own values, so two values can be swapped. Where
    several entries match, the narrowest range wins, because it is applied last.
    """
    ids = values.copy()
    colours = None
    widest_first = sorted(mapping.items(), key=lambda item: (-len(_value_range(item[0])), item[0]))
    for key, class_id in widest_first:
        if key.startswith("#"):
            if colours is None:
                colours = np.asarray(image.convert("RGB")) @ _RGB_WEIGHTS
            ids[colours == int(key[1:], 16)] = class_id
        else:
            matched = _value_range(key)
            ids[(values >= matched.start) & (values < matched.stop)] = class_id
    return ids


def _value_range(key: str) -> range:
    """Returns the values that a key such as "7" or "1-127" matches. A colour matches none."""
    if key.startswith("#"):
        return range(0)
    low, _, high = key.partition("-")
    return range(int(low), int(high or low) + 1)


def count_pixels(stored: np.ndarray, geometry: Geometry) -> dict[str, int]:
    """Returns a stored mask's pixel counts by the key "pixels/<class id>", without the padding."""
    counts = np.bincount(stored.ravel(), minlength=PADDING + 1)
    counts[PADDING] -= stored.size - geometry.content.width * geometry.content.height
    return {f"pixels/{value}": int(counts[value]) for value in np.flatnonzero(counts)}


def find_orientation(
    ids: np.ndarray, upright_size: Size, image_orientation: int, counts: Counter[str]
) -> int:
    """Returns the EXIF orientation that makes a mask fit its upright image.

    A mask counts as upright already, unless only the image's own orientation fits its shape.
    Adds any repair to `counts`, and raises RejectedError if the mask fits in neither way.
    """
    height, width = ids.shape
    size = Size(width, height)
    for orientation in (1, image_orientation):
        expected_size = oriented_size(upright_size, orientation)
        if frames.same_shape(size, expected_size):
            if size != expected_size:
                counts["repair/class_mask_rescaled"] += 1
            if orientation != 1:
                counts["repair/class_mask_turned_upright"] += 1
            return orientation
    raise RejectedError("bad_class_mask", f"the mask is {size}, and the image {upright_size}")
