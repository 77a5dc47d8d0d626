"""Turns a serialized record into an example with TensorFlow's own operations.

The fields and the geometry come from `reading`, which is written for numpy and TensorFlow alike.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from beam_pipeline.reading import augment, fields
from beam_pipeline.reading.arrays import Array, Arrays, Example, convert_channels
from beam_pipeline.reading.fields import FILLERS, FieldMaker
from beam_pipeline.reading.objects import formatted
from beam_pipeline.reading.placement import Placement, moved_annotations, place
from beam_pipeline.reading.recipe import BRIGHTNESS_DRAW, CROP_DRAWS, TURN_DRAWS, Recipe

# Plain bilinear sampling is several times faster, and skips no pixel up to this reduction.
_MAX_SHRINK_WITHOUT_ANTIALIAS = 1.5
# TensorFlow's default method makes red and blue a level darker than every other decoder does.
_DCT_METHOD = "INTEGER_ACCURATE"
# For each field that has pixels: the axis of its rows, and the axis order that transposes it.
_ROW_AXES = {"image": 0, "class_mask": 0, "masks": 1}
_TRANSPOSED_AXES = {"image": [1, 0, 2], "class_mask": [1, 0], "masks": [0, 2, 1]}


class Tensors(Arrays):
    """The operations of `Arrays`, on TensorFlow tensors."""

    def __init__(self) -> None:
        for name in Arrays.__annotations__:
            setattr(self, name, getattr(tf, name))

    def cast(self, values: Array, dtype: str) -> Array:
        """Converts the values to another dtype."""
        return tf.cast(values, dtype)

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


def parse(record: tf.Tensor, maker: fields.FieldMaker) -> dict[str, tf.Tensor]:
    """Parses a serialized `tf.train.Example`, and returns a tensor for each of the maker's keys."""

    def spec(key: str) -> Any:
        if key in fields.SINGLE_KEYS:
            return tf.io.FixedLenFeature([], tf.string)
        dtype = fields.key_dtype(key) or "string"
        return tf.io.FixedLenSequenceFeature([], tf.as_dtype(dtype), allow_missing=True)

    pairs = list(zip(maker.keys, maker.stored_keys, strict=True))
    parsed = tf.io.parse_single_example(record, {stored: spec(key) for key, stored in pairs})
    return {key: parsed[stored] for key, stored in pairs}


class TensorDecoder:
    """A function from a serialized record and its random numbers to an example with `names`.

    Of the recipe's augmentations, it knows "crop", "turn", "flip_vertical", "flip" and
    "brightness".
    """

    def __init__(self, recipe: Recipe, names: Sequence[str]) -> None:
        self._xp = Tensors()
        self._recipe = recipe
        self._names = names
        self._make_fields = FieldMaker(
            self._xp, recipe.stats, recipe.vocabulary, recipe.parsed_names
        )

    def __call__(self, record: tf.Tensor, draws: tf.Tensor) -> Example:
        """Returns the decoded and augmented example."""
        example = self._make_fields(parse(record, self._make_fields))
        if "image" in example:
            example = self._decoded(example, draws[CROP_DRAWS])
            example = self._turned(example, draws[TURN_DRAWS])
            if self._recipe.augmentations.brightness:
                change = augment.brightness_change(self._xp, draws[BRIGHTNESS_DRAW])
                example["image"] = _brightened(example["image"], change)
        sides = self._recipe.sides if "image" in example else (1, 1)
        example |= formatted(self._xp, example, self._recipe.box_format, sides)
        return {name: example[name] for name in self._names}

    def _decoded(self, example: Example, draws: tf.Tensor) -> Example:
        """Returns the example with its image and masks decoded, and fitted to the output size."""
        xp = self._xp
        recipe = self._recipe
        example = dict(example)
        if recipe.keeps_whole_image:
            image = self._decode(example["image"])
            placement = None
        else:
            image, placement = self._decode_window(example["image"], draws)
            image = self._add_margins(self._resize(image, placement), placement, 0)
            example |= moved_annotations(xp, example, placement, recipe.sides)
        image = tf.ensure_shape(image, [*recipe.sides, recipe.stats.channels])
        example["image"] = convert_channels(xp, image, recipe.channels)
        if "masks" in example:
            masks = self._masks(example["masks"], placement, 0)
            example["masks"] = xp.pad_first_axis(masks, recipe.vocabulary.max_objects)
        if "class_mask" in example:
            no_class = FILLERS["class_mask"]
            masks = self._masks(example["class_mask"], placement, no_class)
            # An image without a class mask gets one in which no pixel has a class.
            example["class_mask"] = xp.pad_first_axis(masks, 1, no_class)[0]
        return example

    def _turned(self, example: Example, draws: tf.Tensor) -> Example:
        """Returns the example with the flips and turns that the draws choose."""
        recipe = self._recipe
        height, width = recipe.sides
        turns = augment.choose_turns(recipe.augmentations, height == width, draws)
        pixels = {name: example[name] for name in _ROW_AXES if name in example}
        steps: list[Callable[[str, tf.Tensor], tf.Tensor]] = [
            lambda name, values: tf.transpose(values, _TRANSPOSED_AXES[name]),
            lambda name, values: tf.reverse(values, [_ROW_AXES[name]]),
            lambda name, values: tf.reverse(values, [_ROW_AXES[name] + 1]),
        ]
        for is_taken, step in zip(turns, steps, strict=True):
            if is_taken is not None:
                pixels = _changed_if(is_taken, pixels, step)
        annotations = augment.turned_annotations(self._xp, example, turns, recipe.keypoint_mirrors)
        return example | pixels | annotations

    def _decode(self, encoded: tf.Tensor) -> tf.Tensor:
        """Decodes a whole PNG or JPEG to uint8 [height, width, stored channels]."""
        stats = self._recipe.stats
        if stats.image_format == "png":
            return tf.io.decode_png(encoded, stats.channels)
        return tf.io.decode_jpeg(encoded, stats.channels, dct_method=_DCT_METHOD)

    def _decode_window(self, encoded: tf.Tensor, draws: tf.Tensor) -> tuple[tf.Tensor, Placement]:
        """Returns the pixels of the window that the fit and the crop choose, and its placement."""
        recipe = self._recipe
        if recipe.stats.image_format == "png":
            image = self._decode(encoded)
            placement = place(self._xp, recipe, tf.shape(image)[:2], draws)
            return _window_of(image, placement), placement
        # Sides that are known while tracing turn most of the geometry into constants.
        if recipe.stored:
            stored_sides = tf.constant([recipe.stored.height, recipe.stored.width])
        else:
            stored_sides = tf.io.extract_jpeg_shape(encoded)[:2]
        placement = place(self._xp, recipe, stored_sides, draws)
        window = tf.concat([placement.corner, placement.window], axis=0)
        channels = recipe.stats.channels
        image = tf.io.decode_and_crop_jpeg(encoded, window, channels, dct_method=_DCT_METHOD)
        return image, placement

    def _resize(self, image: tf.Tensor, placement: Placement) -> tf.Tensor:
        """Returns a decoded window resized bilinearly, with antialiasing if it shrinks much."""

        def resize(antialias: bool) -> tf.Tensor:
            return tf.image.resize(image, placement.scaled, antialias=antialias)

        stored = self._recipe.stored
        size = self._recipe.size
        if stored and size:
            shrink = max(old / new for old, new in zip(stored, size, strict=True))
            resized = resize(shrink > _MAX_SHRINK_WITHOUT_ANTIALIAS)
        else:
            needs_antialias = tf.reduce_min(placement.scale) < 1 / _MAX_SHRINK_WITHOUT_ANTIALIAS
            resized = tf.cond(needs_antialias, lambda: resize(True), lambda: resize(False))
        # The cast truncates, so adding a half rounds.
        return tf.cast(resized + 0.5, tf.uint8)

    def _add_margins(self, image: tf.Tensor, placement: Placement, filler: int) -> tf.Tensor:
        """Returns a resized window padded with `filler` up to the output size."""
        if self._recipe.fit != "pad":
            return image
        after = self._recipe.sides - placement.scaled - placement.margin
        widths = tf.stack([placement.margin, after], axis=1)
        # The channel axis gets no padding.
        widths = tf.concat([widths, [[0, 0]]], axis=0)
        return tf.pad(image, widths, constant_values=filler)

    def _masks(self, encoded: tf.Tensor, placement: Placement | None, filler: int) -> tf.Tensor:
        """Decodes PNG masks to uint8 [count, height, width].

        With a placement, they are cropped, resized and padded as their image was.
        """
        sides = self._recipe.sides

        def decode(png: tf.Tensor) -> tf.Tensor:
            mask = tf.io.decode_png(png, channels=1)
            if placement:
                window = _window_of(mask, placement)
                mask = tf.image.resize(window, placement.scaled, method="nearest")
                mask = self._add_margins(mask, placement, filler)
            return tf.ensure_shape(mask[..., 0], sides)

        masks = tf.map_fn(decode, encoded, fn_output_signature=tf.TensorSpec(sides, tf.uint8))
        return tf.reshape(masks, [-1, *sides])


def _window_of(image: tf.Tensor, placement: Placement) -> tf.Tensor:
    start = placement.corner
    end = placement.corner + placement.window
    return image[start[0] : end[0], start[1] : end[1]]


def _changed_if(
    condition: tf.Tensor, example: Example, change: Callable[[str, tf.Tensor], tf.Tensor]
) -> Example:
    """Returns the example with `change` applied to each field, if the condition holds."""
    return tf.cond(
        condition,
        lambda: {name: change(name, values) for name, values in example.items()},
        lambda: example,
    )


def _brightened(image: tf.Tensor, change: tf.Tensor) -> tf.Tensor:
    """Returns a uint8 image plus a whole number, limited to 0 to 255. Alpha stays as it is."""
    step = tf.cast(tf.abs(change), tf.uint8)
    brightened = tf.cond(
        change > 0,
        lambda: tf.minimum(image, 255 - step) + step,
        lambda: tf.maximum(image, step) - step,
    )
    if image.shape[-1] == 4:
        return tf.concat([brightened[..., :3], image[..., 3:]], -1)
    return brightened
