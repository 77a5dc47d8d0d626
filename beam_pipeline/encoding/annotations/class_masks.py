"""An image with a class id in each pixel."""

import contextlib
from collections import Counter
from collections.abc import Callable

import numpy as np
from PIL import Image

from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.encoding.annotations import mask_kinds
from beam_pipeline.encoding.image import budget, colour, pillow
from beam_pipeline.sample import Blob, Box, RejectedError, frames, geometry, image_formats, masks
from beam_pipeline.sample.geometry import Geometry, Size
from beam_pipeline.sample.schema import Schema

# What segmentation losses ignore.
PADDING = 255
_PLACES = np.array([2**16, 2**8, 1], np.int32)


def decode_and_classify(file: Blob, data: bytes, options: EncodeOptions) -> tuple[np.ndarray, str]:
    """Returns a mask's class ids, and its `mask_kinds` name unless the user mapped its values."""
    if options.mask_values and options.mask_values != mask_kinds.BINARY:
        return decode_ids(file, data, options), ""
    values = decode_ids(file, data, options._replace(mask_values={}))
    kind = mask_kinds.kind_of(values)
    if options.mask_values:
        values = (values >= mask_kinds.LOWEST_WHITE).astype(np.uint8)
    return values, kind


def decode_ids(file: Blob, data: bytes, options: EncodeOptions) -> np.ndarray:
    bit_depth = data[24] if data.startswith(b"\x89PNG") and data[24:] else 8
    return _guarded(file, data, options, lambda band: _class_ids(band, bit_depth, options))


def decode_segments(file: Blob, data: bytes, options: EncodeOptions) -> np.ndarray:
    """A panoptic PNG has the id of each pixel's segment in its colour, red being the low byte."""
    return _guarded(file, data, options, lambda i: np.asarray(i.convert("RGB")) @ _PLACES[::-1])


def of_segments(segments: np.ndarray, objects: tuple[Box, ...], schema: Schema) -> np.ndarray:
    """Each pixel gets the label of its object. One of no segment gets 0."""
    ids = np.zeros(segments.shape, np.uint8)
    for each in objects:
        if (label := schema.object_ids[schema.class_index[each.label]]) >= PADDING:
            raise RejectedError("bad_class_mask", f"{each.label} is {label}; a mask holds 0 to 254")
        ids[segments == masks.segment_of(each.mask)] = label
    return ids


def _guarded(
    file: Blob, data: bytes, options: EncodeOptions, read: Callable[[Image.Image], np.ndarray]
) -> np.ndarray:
    if file.size > options.max_file_bytes:
        raise RejectedError("bad_class_mask", f"{file.uri} is over --max_file_bytes")
    if (name := image_formats.format_of(data)) not in ("PNG", "GIF", "TIFF", "BMP"):
        raise RejectedError("bad_class_mask", f"{file.uri} is not a PNG, GIF, TIFF or BMP")
    try:
        image = pillow.guarded(lambda: _opened(data, str(name), options), options.max_pixels)
        with budget.MemoryReservation(options.max_pixels) as reservation, contextlib.closing(image):
            reservation.set(image.width * image.height)
            return pillow.guarded(lambda: colour.in_bands(_levels(image), read), options.max_pixels)
    except MemoryError:
        raise
    # Decoders raise anything from SyntaxError to struct.error, and read from memory here.
    except Exception as error:
        cause = "it is damaged" if isinstance(error, Image.UnidentifiedImageError) else error
        raise RejectedError("bad_class_mask", f"{file.uri}: {cause}") from None


def _opened(data: bytes, name: str, options: EncodeOptions) -> Image.Image:
    image = pillow.open_image(data, name)
    if image.width * image.height > options.max_pixels:
        raise ValueError("it has more pixels than --max_pixels")
    # Loading skips the checksums of a PNG's pixel data.
    pillow.open_image(data, name).verify()
    return image


def _levels(image: Image.Image) -> Image.Image:
    if image.format == "GIF" and image.mode == "P":
        # An encoder numbers a GIF's greys as it likes, so there the level is the value.
        colours = np.asarray(shown := image.convert("RGB"))
        return shown.convert("L") if (colours == colours[..., :1]).all() else image
    return image


def _class_ids(image: Image.Image, bit_depth: int, options: EncodeOptions) -> np.ndarray:
    ids = _mapped(image, _values(image, bit_depth), options.mask_values)
    if ids.min() < 0:
        row, column = np.argwhere(ids < 0)[0]
        code = bytes(np.asarray(image)[row, column, :3]).hex()
        raise ValueError(f"it holds colours; map them, as in --mask_values '#{code}=1'")
    if ids.max() > 255:
        raise ValueError(f"it has the class id {ids.max()}; map it to 0 to 255 with --mask_values")
    return ids.astype(np.uint8)


def _values(image: Image.Image, bit_depth: int) -> np.ndarray:
    """A palette's indices, or grey levels. A colour has none, and gets -1."""
    values = np.asarray(image)
    if values.ndim == 3:
        if bit_depth == 16:
            raise ValueError("it holds 16-bit colours; save the class ids as a grey or palette PNG")
        is_grey = (values[..., :3] == values[..., :1]).all(axis=2) | (values.shape[2] == 2)
        return np.where(is_grey, values[..., 0].astype(np.int32), -1)
    if image.mode == "F" or values.min() < 0:
        if not (values >= 0).all() or (values % 1).any():
            raise ValueError("it holds values that are no whole numbers from 0")
        return values.astype(np.int64)
    if image.mode == "1":
        return (values != 0).astype(np.uint8)
    # Pillow stretches these to 0..255, as for a picture.
    return values // (255 // (2**bit_depth - 1)) if image.mode == "L" else values


def _mapped(image: Image.Image, values: np.ndarray, mapping: dict[str, int]) -> np.ndarray:
    """Pairs see the file's own values, so two can swap. Of several that fit, the narrowest wins."""
    ids, codes = values.copy(), None
    for old, new in sorted(mapping.items(), key=lambda pair: (-len(_span(pair[0])), pair[0])):
        if old.startswith("#"):
            codes = np.asarray(image.convert("RGB")) @ _PLACES if codes is None else codes
            ids[codes == int(old[1:], 16)] = new
        else:
            ids[(values >= _span(old).start) & (values < _span(old).stop)] = new
    return ids


def _span(key: str) -> range:
    low, _, high = key.partition("-")
    return range(0) if key.startswith("#") else range(int(low), int(high or low) + 1)


def count_pixels(stored: np.ndarray, where: Geometry) -> dict[str, int]:
    counts = np.bincount(stored.ravel(), minlength=PADDING + 1)
    counts[PADDING] -= stored.size - where.content.width * where.content.height
    return {f"pixels/{value}": int(counts[value]) for value in np.flatnonzero(counts)}


def orientation_of(ids: np.ndarray, upright: Size, orientation: int, counts: Counter[str]) -> int:
    """A mask is of the upright image, unless its shape shows otherwise."""
    size = Size(*ids.shape[::-1])
    for turn in (1, orientation):
        if frames.same_shape(size, expected := geometry.turned(upright, turn)):
            counts["repair/class_mask_rescaled"] += size != expected
            counts["repair/class_mask_turned_upright"] += turn != 1
            return turn
    raise RejectedError("bad_class_mask", f"the mask is {size}, and the image {upright}")
