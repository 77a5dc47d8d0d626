"""Implements the array operations, parsing and decoding of `reading` in TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from beam_pipeline.reading import fields
from beam_pipeline.reading.arrays import Array, Arrays
from beam_pipeline.reading.decoder import ImageDecoder, Placement, crop_window

# Plain bilinear sampling is several times faster, and skips no pixel up to this reduction.
_MAX_SHRINK_WITHOUT_ANTIALIAS = 1.5
# TensorFlow's default method makes red and blue a level darker than every other decoder does.
_DCT_METHOD = "INTEGER_ACCURATE"


class Tensors(Arrays):
    """The operations of `Arrays`, on TensorFlow tensors."""

    def __init__(self) -> None:
        for name in Arrays.__annotations__:
            setattr(self, name, getattr(tf, name))

    def cast(self, values: Array, dtype: str) -> Array:
        """Converts the values to another dtype."""
        return tf.cast(values, dtype)

    def mirror(self, values: Array, axis: int) -> Array:
        """Returns the values reversed along an axis."""
        return tf.reverse(values, [axis])

    def add_saturating(self, image: Array, change: Array) -> Array:
        """Returns a uint8 image plus a whole number, limited to the range 0 to 255."""
        step = tf.cast(tf.abs(change), tf.uint8)
        return tf.cond(
            change > 0,
            lambda: tf.minimum(image, 255 - step) + step,
            lambda: tf.maximum(image, step) - step,
        )

    def cond(self, test: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Returns the result of `if_true` or of `if_false`, as the tensor `test` decides."""
        return tf.cond(test, if_true, if_false)

    def pad(self, values: Array, widths: Array, filler: Any) -> Array:
        """Returns the tensor padded with `filler`. `widths` has a (before, after) pair per axis."""
        return tf.pad(values, widths, constant_values=filler)

    def pad_first_axis(self, values: Array, length: int, filler: Any = 0) -> Array:
        """Returns the tensor with its first axis padded with `filler` to the static `length`."""
        widths = [[0, length - tf.shape(values)[0]]] + [[0, 0]] * (values.shape.rank - 1)
        return tf.ensure_shape(self.pad(values, widths, filler), [length, *values.shape[1:]])

    def from_bytes(self, raw: Array, dtype: str, shape: Sequence[int]) -> Array:
        """Interprets raw bytes as a tensor of the given dtype and shape."""
        return tf.reshape(tf.io.decode_raw(raw, tf.as_dtype(dtype)), shape)

    def to_number(self, text: Array) -> Array:
        """Parses decimal text as an int64."""
        return tf.strings.to_number(text, tf.int64)


def parse(record: tf.Tensor, keys: Sequence[str]) -> dict[str, tf.Tensor]:
    """Parses a serialized `tf.train.Example`, and returns a tensor for each of the keys."""

    def spec(key: str) -> Any:
        if key in fields.SINGLE_KEYS:
            return tf.io.FixedLenFeature([], tf.string)
        dtype = fields.KEY_DTYPES.get(key, "string")
        return tf.io.FixedLenSequenceFeature([], tf.as_dtype(dtype), allow_missing=True)

    return tf.io.parse_single_example(record, {key: spec(key) for key in keys})


class TensorDecoder(ImageDecoder):
    """An `ImageDecoder` that decodes and resizes with TensorFlow's operations."""

    xp = Tensors()

    def decode(self, encoded: Array) -> Array:
        """Decodes a whole PNG or JPEG to uint8 [height, width, stored channels]."""
        if self.stats.image_format == "png":
            return tf.io.decode_png(encoded, self.stats.channels)
        return tf.io.decode_jpeg(encoded, self.stats.channels, dct_method=_DCT_METHOD)

    def decode_window(self, encoded: Array, draws: Array) -> tuple[Array, Placement]:
        """Returns the pixels of the window that the fit and the crop choose, and its placement."""
        if self.stats.image_format == "png":
            image = self.decode(encoded)
            placement = self.place(tf.shape(image)[:2], draws)
            return crop_window(image, placement), placement
        # Sides that are known while tracing turn most of the geometry into constants.
        if self.stored:
            stored_sides = tf.constant([self.stored.height, self.stored.width])
        else:
            stored_sides = tf.io.extract_jpeg_shape(encoded)[:2]
        placement = self.place(stored_sides, draws)
        window = tf.concat([placement.corner, placement.window], axis=0)
        channels = self.stats.channels
        return tf.io.decode_and_crop_jpeg(
            encoded, window, channels, dct_method=_DCT_METHOD
        ), placement

    def resize(self, image: Array, placement: Placement) -> Array:
        """Returns a decoded window resized bilinearly, with antialiasing if it shrinks much."""

        def resize(antialias: bool) -> tf.Tensor:
            return tf.image.resize(image, placement.scaled, antialias=antialias)

        if self.stored and self.size:
            shrink = max(old / new for old, new in zip(self.stored, self.size, strict=True))
            resized = resize(shrink > _MAX_SHRINK_WITHOUT_ANTIALIAS)
        else:
            needs_antialias = tf.reduce_min(placement.scale) < 1 / _MAX_SHRINK_WITHOUT_ANTIALIAS
            resized = tf.cond(needs_antialias, lambda: resize(True), lambda: resize(False))
        # The cast truncates, so adding a half rounds.
        return tf.cast(resized + 0.5, tf.uint8)

    def finalize_image(self, image: Array) -> Array:
        """Returns the image with its static shape set to the output size."""
        return tf.ensure_shape(image, [*self.sides, self.stats.channels])

    def masks(self, encoded: Array, placement: Placement | None, sides: Any, filler: int) -> Array:
        """Decodes PNG masks to uint8 [count, *sides].

        With a placement, they are cropped, resized and padded as their image was.
        """

        def decode(png: tf.Tensor) -> tf.Tensor:
            mask = tf.io.decode_png(png, channels=1)
            if placement:
                mask = tf.image.resize(
                    crop_window(mask, placement), placement.scaled, method="nearest"
                )
                mask = self.add_margins(mask, placement, filler)
            return tf.ensure_shape(mask[..., 0], sides)

        masks = tf.map_fn(decode, encoded, fn_output_signature=tf.TensorSpec(sides, tf.uint8))
        return tf.reshape(masks, [-1, *sides])
