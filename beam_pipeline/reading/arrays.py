"""The array operations that let fields, geometry and augmentation be written only once.

That code calls the operations on an object named `xp`. This module implements them with numpy,
and `training.data.tensors` implements them with TensorFlow.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

# A numpy array or a TensorFlow tensor.
Array = Any
# The fields of one record, by name.
Example = dict[str, Array]

# The weights of red, green and blue in a grey value.
_LUMA = [0.2989, 0.587, 0.114]


def _gather(values: np.ndarray, indices: Array, axis: int = 0) -> np.ndarray:
    """Returns the values at these indices along an axis, as `np.take` does.

    `np.take` releases the GIL, which for a few values costs more than the work itself.
    """
    if axis == 0:
        return values[indices]
    earlier_axes = [slice(None)] * (axis % values.ndim)
    return values[(*earlier_axes, indices)]


class Arrays:
    """The array operations in numpy."""

    # Each annotated attribute must have the name of a TensorFlow function, because the TensorFlow
    # subclass replaces it with that function.
    abs: Any = np.abs
    concat: Any = staticmethod(np.concatenate)
    gather: Any = staticmethod(_gather)
    maximum: Any = np.maximum
    minimum: Any = np.minimum
    reduce_all: Any = staticmethod(np.all)
    reduce_any: Any = staticmethod(np.any)
    reduce_min: Any = staticmethod(np.min)
    reduce_prod: Any = staticmethod(np.prod)
    reshape: Any = staticmethod(np.reshape)
    round: Any = staticmethod(np.round)
    stack: Any = staticmethod(np.stack)
    where: Any = staticmethod(np.where)

    def cast(self, values: Array, dtype: str) -> Array:
        """Converts values to an array of this type. A float is truncated to become an integer."""
        return np.asarray(values).astype(dtype)

    def floats(self, values: Array) -> Array:
        """Converts values to a float32 array."""
        return self.cast(values, "float32")

    def pad(self, values: Array, widths: Array, filler: Any) -> Array:
        """Returns the array padded with `filler`. `widths` has a (before, after) pair per axis."""
        return np.pad(values, widths, constant_values=filler)

    def pad_first_axis(self, values: Array, length: int, filler: Any = 0) -> Array:
        """Returns the array with its first axis padded with `filler` up to `length`.

        More than `length` values raise an error, so that none is silently lost.
        """
        filled = np.full((length, *values.shape[1:]), filler, values.dtype)
        filled[: len(values)] = values
        return filled

    def from_bytes(self, raw: Array, dtype: str, shape: Sequence[int]) -> Array:
        """Returns a copy of raw bytes as an array of this type and shape."""
        return np.frombuffer(raw, dtype).reshape(shape).copy()

    def to_number(self, text: Array) -> Array:
        """Parses decimal text as an int64."""
        return np.int64(text)


def convert_channels(xp: Arrays, image: Array, channels: int) -> Array:
    """Returns a uint8 image converted to this number of channels, by way of RGB."""
    stored_channels = image.shape[-1]
    if stored_channels == channels:
        return image
    if stored_channels == 1:
        image = xp.concat([image] * 3, axis=-1)
    elif stored_channels == 4:
        # The background is white, as it is by default in a conversion.
        alpha = xp.floats(image[..., 3:]) / 255
        image = xp.cast(xp.floats(image[..., :3]) * alpha + 255 * (1 - alpha) + 0.5, "uint8")
    if channels == 4:
        return xp.pad(image, [[0, 0], [0, 0], [0, 1]], 255)
    if channels == 1:
        grey = sum(
            xp.floats(image[..., channel : channel + 1]) * weight
            for channel, weight in enumerate(_LUMA)
        )
        return xp.cast(grey + 0.5, "uint8")
    return image
