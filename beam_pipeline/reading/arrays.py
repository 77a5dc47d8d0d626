"""The array operations that let fields, geometry and augmentation be written only once.

That code calls the operations on an object named `xp`. This module implements them with numpy,
and `training.data.tensors` implements them with TensorFlow.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# A numpy array or a TensorFlow tensor.
Array = Any
# The fields of one record, by name.
Example = dict[str, Array]

# A last axis that is longer than this does not hold colour channels.
_MOST_CHANNELS = 4


def _gather(values: np.ndarray, indices: Array, axis: int = 0) -> np.ndarray:
    """Returns the values at these indices along an axis, as `np.take` does.

    `np.take` releases the GIL, which for a few values costs more than the work itself.
    """
    earlier_axes = [slice(None)] * (axis % values.ndim)
    return values[(*earlier_axes, indices)]


def _contiguous_copy(view: np.ndarray) -> np.ndarray:
    """Returns a contiguous copy of an image.

    An image with few channels is copied channel by channel, which is five times as fast as pixel by
    pixel.
    """
    if view.shape[-1] > _MOST_CHANNELS:
        return view.copy()
    copy = np.empty(view.shape, view.dtype)
    for channel in range(view.shape[-1]):
        copy[..., channel] = view[..., channel]
    return copy


class Arrays:
    """The array operations in numpy."""

    # Each annotated attribute must have the name of a TensorFlow function, because the TensorFlow
    # subclass replaces it with that function.
    abs: Any = np.abs
    clip_by_value: Any = staticmethod(np.clip)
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
    transpose: Any = staticmethod(lambda values, axes: _contiguous_copy(values.transpose(axes)))
    where: Any = staticmethod(np.where)

    def cast(self, values: Array, dtype: str) -> Array:
        """Converts values to an array of this type. A float is truncated to become an integer."""
        return np.asarray(values).astype(dtype)

    def floats(self, values: Array) -> Array:
        """Converts values to a float32 array."""
        return self.cast(values, "float32")

    def mirror(self, values: Array, axis: int) -> Array:
        """Returns a copy that is reversed along an axis."""
        flipped = np.flip(values, axis)
        if axis == 0:
            return flipped.copy()
        return _contiguous_copy(flipped)

    def add_saturating(self, image: Array, change: Array) -> Array:
        """Returns a uint8 image plus a whole number, limited to the range 0 to 255."""
        increase = max(0, int(change))
        decrease = max(0, -int(change))
        # In uint8, a decrease is an addition that wraps around.
        addend = np.uint8((increase - decrease) % 256)
        return np.clip(image, np.uint8(decrease), np.uint8(255 - increase)) + addend

    def cond(self, test: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Returns the result of `if_true` or of `if_false`, depending on a boolean array value."""
        return if_true() if test else if_false()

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
