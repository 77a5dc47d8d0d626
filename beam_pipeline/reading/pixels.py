"""Parses records and decodes their images with numpy. Each slow step releases the GIL."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg
from PIL import PngImagePlugin

from beam_pipeline.dataset import example
from beam_pipeline.reading import fields
from beam_pipeline.reading.arrays import Array, Arrays
from beam_pipeline.reading.decoder import ImageDecoder, Placement, crop_window
from beam_pipeline.sample.geometry import Rect, Size
from beam_pipeline.sample.resampling import resample


def parse(record: bytes, keys: Sequence[str]) -> dict[str, Any]:
    """Returns the values of these keys in a serialized record.

    Text is decoded. A key in `fields.SINGLE_KEYS` gives one value, and any other key an array.
    """
    values: dict[str, Any] = example.parse_keys(record, keys)
    for key, items in values.items():
        if key in fields.TEXT_KEYS:
            items = [item.decode(errors="replace") for item in items]
        if key in fields.SINGLE_KEYS:
            values[key] = items[0]
        else:
            values[key] = np.array(items, fields.KEY_DTYPES.get(key, object))
    return values


def _decode_png(encoded: bytes) -> np.ndarray:
    # `Image.open` would refuse a huge image as a decompression bomb, even though the user allowed
    # that image in the conversion.
    pixels = np.array(PngImagePlugin.PngImageFile(io.BytesIO(encoded)))
    return pixels.reshape(*pixels.shape[:2], -1)


class NumpyDecoder(ImageDecoder):
    """The image decoder for numpy arrays."""

    xp = Arrays()

    def decode(self, encoded: Array) -> Array:
        """Decodes a whole PNG or JPEG to uint8 [height, width, stored channels]."""
        if self.stats.image_format == "png":
            return _decode_png(encoded)
        return simplejpeg.decode_jpeg(encoded, "GRAY" if self.stats.channels == 1 else "RGB")

    def decode_window(self, encoded: Array, draws: Array) -> tuple[Array, Placement]:
        """Decodes the whole image, and returns the chosen window with its placement."""
        image = self.decode(encoded)
        placement = self.place(np.array(image.shape[:2], np.int32), draws)
        return crop_window(image, placement), placement

    def resize(self, image: Array, placement: Placement) -> Array:
        """Returns a decoded window resized bilinearly to the placement's `scaled` size."""
        height, width = image.shape[:2]
        new_height, new_width = placement.scaled.tolist()
        return resample(image, Rect(0, 0, width, height), Size(new_width, new_height), "bilinear")

    def finalize_image(self, image: Array) -> Array:
        """Returns the image as a contiguous, writable array, because PyTorch requires that."""
        return image if image.flags.carray else image.copy()

    def masks(self, encoded: Array, placement: Placement | None, sides: Any, filler: int) -> Array:
        """Returns PNG masks as uint8 [count, *sides], placed like the image.

        They are resized with nearest-neighbour sampling.
        """
        masks = np.empty((len(encoded), *sides), np.uint8)
        for index, mask in enumerate(map(_decode_png, encoded)):
            if placement:
                rows, columns = map(_nearest_indices, placement.window, placement.scaled)
                resized = crop_window(mask, placement)[rows][:, columns]
                mask = self.add_margins(resized, placement, filler)
            masks[index] = mask[..., 0]
        return masks


def _nearest_indices(old_length: int, new_length: int) -> np.ndarray:
    """Returns the old index that each new pixel copies when an axis is resized.

    The arithmetic is in float32, so that it picks exactly the pixels that TensorFlow picks.
    """
    step = np.float32(old_length) / np.float32(new_length)
    centres = (np.arange(new_length, dtype="float32") + 0.5) * step
    return np.minimum(centres.astype(int), old_length - 1)
