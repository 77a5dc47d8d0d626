"""Decodes an image to a static size, and moves its boxes, masks and keypoints with it."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.data.fields import FILLERS, Example, padded

# A random crop keeps at least this share of each side.
_LEAST_CROP = 0.75
# Plain bilinear sampling is several times faster, and skips no pixel up to this reduction.
_MOST_PLAIN_SHRINK = 1.5
# The default makes red and blue a level darker than every other decoder does.
_DCT = "INTEGER_ACCURATE"


class _Placement(NamedTuple):
    """A window of the stored image, and where it lands. Each is (y, x) in whole pixels."""

    stored: tf.Tensor
    corner: tf.Tensor
    window: tf.Tensor
    scaled: tf.Tensor
    margin: tf.Tensor

    @property
    def scale(self) -> tf.Tensor:
        return _floats(self.scaled) / _floats(self.window)

    @property
    def shift(self) -> tf.Tensor:
        return _floats(self.margin) - _floats(self.corner) * self.scale


def _floats(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, tf.float32)


def _pixels(values: tf.Tensor) -> tf.Tensor:
    return tf.maximum(1, tf.cast(tf.round(values), tf.int32))


@dataclass(frozen=True)
class ImageDecoder:
    stats: Stats
    stored: Size | None
    size: Size
    channels: int
    fit: str
    random_crop: bool

    @property
    def _sides(self) -> list[int]:
        return [self.size.height, self.size.width]

    def __call__(self, example: Example, seed: tf.Tensor) -> Example:
        example = dict(example)
        if self.stored == self.size and not self.random_crop:
            where = None
            image = self._decode(example["image"])
        else:
            image, where = self._decode_window(example["image"], seed)
            image = self._pad(self._resize(image, where), where, 0)
            example |= self._moved(example, where)
        image = tf.ensure_shape(image, [*self._sides, self.stats.channels])
        example["image"] = _with_channels(image, self.channels)
        if "masks" in example:
            example["masks"] = padded(self._masks(example["masks"], where), self.stats.max_objects)
        if "class_mask" in example:
            filler = FILLERS["class_mask"]
            masks = self._masks(example["class_mask"], where, filler)
            example["class_mask"] = padded(masks, 1, filler)[0]
        return example

    def _decode(self, encoded: tf.Tensor) -> tf.Tensor:
        if self.stats.image_format == "png":
            return tf.io.decode_png(encoded, self.stats.channels)
        return tf.io.decode_jpeg(encoded, self.stats.channels, dct_method=_DCT)

    def _decode_window(self, encoded: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, _Placement]:
        if self.stats.image_format == "png":
            image = self._decode(encoded)
            where = self._place(tf.shape(image)[:2], seed)
            return _cut(image, where), where
        # Known sides turn most of the geometry into constants.
        known = self.stored and tf.constant([self.stored.height, self.stored.width])
        sides = tf.io.extract_jpeg_shape(encoded)[:2] if known is None else known
        where = self._place(sides, seed)
        window = tf.concat([where.corner, where.window], axis=0)
        return tf.io.decode_and_crop_jpeg(
            encoded, window, self.stats.channels, dct_method=_DCT
        ), where

    def _place(self, stored: tf.Tensor, seed: tf.Tensor) -> _Placement:
        target, window = _floats(self._sides), _floats(stored)
        if self.fit == "crop":
            window = target * tf.reduce_min(window / target)
        position = tf.constant([0.5, 0.5])
        if self.random_crop:
            draws = tf.random.stateless_uniform([3], seed)
            window *= _LEAST_CROP + (1 - _LEAST_CROP) * draws[0]
            position = draws[1:]
        window = tf.minimum(_pixels(window), stored)
        room = stored - window
        corner = tf.minimum(room, tf.cast(position * (_floats(room) + 0.99), tf.int32))
        scaled = tf.constant(self._sides)
        if self.fit == "pad":
            scaled = _pixels(_floats(window) * tf.reduce_min(target / _floats(window)))
        return _Placement(stored, corner, window, scaled, (self._sides - scaled) // 2)

    def _resize(self, image: tf.Tensor, where: _Placement) -> tf.Tensor:
        def resize(antialias: bool) -> tf.Tensor:
            return tf.image.resize(image, where.scaled, antialias=antialias)

        if self.stored:
            shrink = max(a / b for a, b in zip(self.stored, self.size, strict=True))
            resized = resize(shrink > _MOST_PLAIN_SHRINK)
        else:
            far = tf.reduce_min(where.scale) < 1 / _MOST_PLAIN_SHRINK
            resized = tf.cond(far, lambda: resize(True), lambda: resize(False))
        return tf.cast(resized + 0.5, tf.uint8)

    def _pad(self, image: tf.Tensor, where: _Placement, filler: int) -> tf.Tensor:
        if self.fit != "pad":
            return image
        sides = tf.stack([where.margin, self._sides - where.scaled - where.margin], axis=1)
        return tf.pad(image, tf.concat([sides, [[0, 0]]], axis=0), constant_values=filler)

    def _masks(self, encoded: tf.Tensor, where: _Placement | None, filler: int = 0) -> tf.Tensor:
        def decode(one: tf.Tensor) -> tf.Tensor:
            mask = tf.io.decode_png(one, channels=1)
            if where:
                mask = tf.image.resize(_cut(mask, where), where.scaled, method="nearest")
                mask = self._pad(mask, where, filler)
            return tf.ensure_shape(mask[..., 0], self._sides)

        masks = tf.map_fn(decode, encoded, fn_output_signature=tf.TensorSpec(self._sides, tf.uint8))
        return tf.reshape(masks, [-1, *self._sides])

    def _moved(self, example: Example, where: _Placement) -> Example:
        target = _floats(self._sides)
        # In shares of the image, as boxes and keypoints are.
        scale, shift = _floats(where.stored) * where.scale / target, where.shift / target
        low, high = _floats(where.margin) / target, _floats(where.margin + where.scaled) / target
        moved = {}
        if "boxes" in example:
            corners = tf.reshape(example["boxes"], [-1, 2, 2]) * scale + shift
            corners = tf.clip_by_value(corners, low, high)
            seen = tf.reduce_all(corners[:, 1] > corners[:, 0], axis=1)
            moved["boxes"] = tf.where(seen[:, None], tf.reshape(corners, [-1, 4]), 0.0)
            if "box_labels" in example:
                moved["box_labels"] = tf.where(seen, example["box_labels"], FILLERS["box_labels"])
        if "keypoints" in example:
            points = example["keypoints"][..., :2] * scale + shift
            visibility = example["keypoints"][..., 2:]
            inside = tf.reduce_all(tf.abs(points - 0.5) <= 0.5 + 1e-6, axis=-1, keepdims=True)
            points = tf.concat([points, visibility], axis=-1)
            moved["keypoints"] = tf.where(inside & (visibility > 0), points, 0.0)
        if "area" in example:
            moved["area"] = example["area"] * tf.reduce_prod(where.scale)
        if "scale" in example:
            moved["scale"] = example["scale"] * where.scale[::-1]
        if "offset" in example:
            moved["offset"] = example["offset"] * where.scale[::-1] + where.shift[::-1]
        return moved


def _cut(image: tf.Tensor, where: _Placement) -> tf.Tensor:
    start, end = where.corner, where.corner + where.window
    return image[start[0] : end[0], start[1] : end[1]]


def _with_channels(image: tf.Tensor, channels: int) -> tf.Tensor:
    if image.shape[-1] == channels:
        return image
    if image.shape[-1] == 1:
        image = tf.image.grayscale_to_rgb(image)
    elif image.shape[-1] == 4:
        # On white, as the converter flattens by default.
        alpha = _floats(image[..., 3:]) / 255
        image = tf.cast(_floats(image[..., :3]) * alpha + 255 * (1 - alpha) + 0.5, tf.uint8)
    if channels == 4:
        return tf.pad(image, [[0, 0], [0, 0], [0, 1]], constant_values=255)
    return tf.image.rgb_to_grayscale(image) if channels == 1 else image
