"""What `reading` does in numpy, in TensorFlow's operations: arrays, parsing and pixels."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from beam_pipeline.reading import fields
from beam_pipeline.reading.arrays import Array, Arrays
from beam_pipeline.reading.decoder import ImageDecoder, Placement, cut

# Plain bilinear sampling is several times faster, and skips no pixel up to this reduction.
_MOST_PLAIN_SHRINK = 1.5
# The default makes red and blue a level darker than every other decoder does.
_DCT = "INTEGER_ACCURATE"


class Tensors(Arrays):
    def __init__(self) -> None:
        for name in Arrays.__annotations__:
            setattr(self, name, getattr(tf, name))

    def cast(self, values: Array, dtype: str) -> Array:
        return tf.cast(values, dtype)

    def mirror(self, values: Array, axis: int) -> Array:
        return tf.reverse(values, [axis])

    def add_saturating(self, image: Array, change: Array) -> Array:
        step = tf.cast(tf.abs(change), tf.uint8)
        return tf.cond(
            change > 0,
            lambda: tf.minimum(image, 255 - step) + step,
            lambda: tf.maximum(image, step) - step,
        )

    def cond(self, test: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return tf.cond(test, if_true, if_false)

    def pad(self, values: Array, widths: Array, filler: Any) -> Array:
        return tf.pad(values, widths, constant_values=filler)

    def fill_up(self, values: Array, length: int, filler: Any = 0) -> Array:
        widths = [[0, length - tf.shape(values)[0]]] + [[0, 0]] * (values.shape.rank - 1)
        return tf.ensure_shape(self.pad(values, widths, filler), [length, *values.shape[1:]])

    def from_bytes(self, raw: Array, dtype: str, shape: Sequence[int]) -> Array:
        return tf.reshape(tf.io.decode_raw(raw, tf.as_dtype(dtype)), shape)

    def to_number(self, text: Array) -> Array:
        return tf.strings.to_number(text, tf.int64)


def parse(record: tf.Tensor, keys: Sequence[str]) -> dict[str, tf.Tensor]:
    def spec(key: str) -> Any:
        if key in fields.SINGLE_KEYS:
            return tf.io.FixedLenFeature([], tf.string)
        dtype = fields.KEY_DTYPES.get(key, "string")
        return tf.io.FixedLenSequenceFeature([], tf.as_dtype(dtype), allow_missing=True)

    return tf.io.parse_single_example(record, {key: spec(key) for key in keys})


class TensorDecoder(ImageDecoder):
    xp = Tensors()

    def decode(self, encoded: Array) -> Array:
        if self.stats.image_format == "png":
            return tf.io.decode_png(encoded, self.stats.channels)
        return tf.io.decode_jpeg(encoded, self.stats.channels, dct_method=_DCT)

    def decode_window(self, encoded: Array, draws: Array) -> tuple[Array, Placement]:
        if self.stats.image_format == "png":
            image = self.decode(encoded)
            where = self.place(tf.shape(image)[:2], draws)
            return cut(image, where), where
        # Known sides turn most of the geometry into constants.
        known = self.stored and tf.constant([self.stored.height, self.stored.width])
        where = self.place(tf.io.extract_jpeg_shape(encoded)[:2] if known is None else known, draws)
        window = tf.concat([where.corner, where.window], axis=0)
        channels = self.stats.channels
        return tf.io.decode_and_crop_jpeg(encoded, window, channels, dct_method=_DCT), where

    def resize(self, image: Array, where: Placement) -> Array:
        def resize(antialias: bool) -> tf.Tensor:
            return tf.image.resize(image, where.scaled, antialias=antialias)

        if self.stored and self.size:
            shrink = max(a / b for a, b in zip(self.stored, self.size, strict=True))
            resized = resize(shrink > _MOST_PLAIN_SHRINK)
        else:
            far = tf.reduce_min(where.scale) < 1 / _MOST_PLAIN_SHRINK
            resized = tf.cond(far, lambda: resize(True), lambda: resize(False))
        return tf.cast(resized + 0.5, tf.uint8)

    def with_sides(self, image: Array) -> Array:
        return tf.ensure_shape(image, [*self.sides, self.stats.channels])

    def masks(self, encoded: Array, where: Placement | None, sides: Any, filler: int) -> Array:
        def decode(one: tf.Tensor) -> tf.Tensor:
            mask = tf.io.decode_png(one, channels=1)
            if where:
                mask = tf.image.resize(cut(mask, where), where.scaled, method="nearest")
                mask = self.framed(mask, where, filler)
            return tf.ensure_shape(mask[..., 0], sides)

        masks = tf.map_fn(decode, encoded, fn_output_signature=tf.TensorSpec(sides, tf.uint8))
        return tf.reshape(masks, [-1, *sides])
