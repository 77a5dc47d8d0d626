"""A PNG with a class id in each pixel."""

import io
from collections import Counter

import numpy as np
from PIL import Image

from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.encoding.image import pillow
from beam_pipeline.sample import Blob, RejectedError, frames, geometry
from beam_pipeline.sample.geometry import Size

# What segmentation losses ignore.
PADDING = 255


def decode_ids(file: Blob, data: bytes, options: EncodeOptions) -> np.ndarray:
    if file.size > options.max_file_bytes:
        raise RejectedError("bad_class_mask", f"{file.uri} is over --max_file_bytes")
    try:
        return pillow.guarded(lambda: _decode(data, options.max_pixels), options.max_pixels)
    except Image.UnidentifiedImageError:
        raise RejectedError("bad_class_mask", f"{file.uri} is not a PNG") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RejectedError("bad_class_mask", f"{file.uri}: {error}") from None


def _decode(data: bytes, max_pixels: int) -> np.ndarray:
    image = Image.open(io.BytesIO(data), formats=["PNG"])
    if image.width * image.height > max_pixels:
        raise ValueError("it has more pixels than --max_pixels")
    # Loading skips the checksums of the pixel data.
    Image.open(io.BytesIO(data), formats=["PNG"]).verify()
    ids, bit_depth = np.asarray(image), data[24]
    if ids.ndim == 3:
        if bit_depth == 16 or (ids.shape[2] > 2 and (ids[..., 1:3] != ids[..., :1]).any()):
            raise ValueError("it holds colours; save the class ids as a grey or palette PNG")
        ids = ids[..., 0]
    if image.mode == "1":
        return (ids != 0).astype(np.uint8)
    if image.mode == "L" and bit_depth < 8:
        # Pillow stretches these to 0..255, as for a picture.
        return ids // (255 // (2**bit_depth - 1))
    if ids.max() > 255:
        raise ValueError(f"it has the class id {ids.max()}, and records hold ids up to 255")
    return ids.astype(np.uint8)


def orientation_of(ids: np.ndarray, upright: Size, orientation: int, counts: Counter[str]) -> int:
    """A mask is of the upright image, unless its shape shows otherwise."""
    size = Size(*ids.shape[::-1])
    for turn in (1, orientation):
        if frames.same_shape(size, expected := geometry.turned(upright, turn)):
            counts["repair/class_mask_rescaled"] += size != expected
            counts["repair/class_mask_turned_upright"] += turn != 1
            return turn
    raise RejectedError("bad_class_mask", f"the mask is {size}, and the image {upright}")
