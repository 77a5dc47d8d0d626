"""Records to numpy arrays. Each step that takes time lets go of the GIL."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg
from PIL import PngImagePlugin

from beam_pipeline.dataset import example
from beam_pipeline.reading import fields
from beam_pipeline.reading.arrays import Array, Arrays
from beam_pipeline.reading.decoder import ImageDecoder, Placement, cut
from beam_pipeline.sample.geometry import Rect, Size
from beam_pipeline.sample.resampling import resample


def parse(record: bytes, keys: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = example.parse_keys(record, keys)
    for key, items in values.items():
        if key in fields.TEXT_KEYS:
            items = [item.decode(errors="replace") for item in items]
        is_single = key in fields.SINGLE_KEYS
        values[key] = items[0] if is_single else np.array(items, fields.KEY_DTYPES.get(key, object))
    return values


def _png(encoded: bytes) -> np.ndarray:
    """Not `Image.open`, which would refuse as a bomb what the converter was told to accept."""
    pixels = np.array(PngImagePlugin.PngImageFile(io.BytesIO(encoded)))
    return pixels.reshape(*pixels.shape[:2], -1)


class NumpyDecoder(ImageDecoder):
    xp = Arrays()

    def decode(self, encoded: Array) -> Array:
        if self.stats.image_format == "png":
            return _png(encoded)
        return simplejpeg.decode_jpeg(encoded, "GRAY" if self.stats.channels == 1 else "RGB")

    def decode_window(self, encoded: Array, draws: Array) -> tuple[Array, Placement]:
        image = self.decode(encoded)
        where = self.place(np.array(image.shape[:2], np.int32), draws)
        return cut(image, where), where

    def resize(self, image: Array, where: Placement) -> Array:
        (height, width), size = image.shape[:2], Size(*where.scaled[::-1].tolist())
        return resample(image, Rect(0, 0, width, height), size, "bilinear")

    def with_sides(self, image: Array) -> Array:
        # PyTorch takes only arrays that it may write to.
        return image if image.flags.carray else image.copy()

    def masks(self, encoded: Array, where: Placement | None, sides: Any, filler: int) -> Array:
        masks = np.empty((len(encoded), *sides), np.uint8)
        for number, mask in enumerate(map(_png, encoded)):
            if where:
                rows, columns = map(_nearest, where.window, where.scaled)
                mask = self.framed(cut(mask, where)[rows][:, columns], where, filler)
            masks[number] = mask[..., 0]
        return masks


def _nearest(before: int, after: int) -> np.ndarray:
    """In float32, to pick the very pixels that TensorFlow does."""
    centres = (np.arange(after, dtype="float32") + 0.5) * (np.float32(before) / np.float32(after))
    return np.minimum(centres.astype(int), before - 1)
