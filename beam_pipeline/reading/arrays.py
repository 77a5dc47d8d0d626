"""The array operations in which fields, geometry and augmentation are written, once.

They have TensorFlow's names. Here they are numpy's; `training.data.tensors` has the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# An array of either library.
Array = Any
Example = dict[str, Array]


def _gather(values: np.ndarray, indices: Array, axis: int = 0) -> np.ndarray:
    """`np.take` lets go of the GIL, which for a few values costs more than the work."""
    return values[(*[slice(None)] * (axis % values.ndim), indices)]


def _packed(view: np.ndarray) -> np.ndarray:
    """A copy. Channel by channel is five times as fast as pixel by pixel."""
    if view.shape[-1] > 4:
        return view.copy()
    packed = np.empty(view.shape, view.dtype)
    for channel in range(view.shape[-1]):
        packed[..., channel] = view[..., channel]
    return packed


class Arrays:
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
    transpose: Any = staticmethod(lambda values, axes: _packed(values.transpose(axes)))
    where: Any = staticmethod(np.where)

    def cast(self, values: Array, dtype: str) -> Array:
        return np.asarray(values).astype(dtype)

    def floats(self, values: Array) -> Array:
        return self.cast(values, "float32")

    def mirror(self, values: Array, axis: int) -> Array:
        flipped = np.flip(values, axis)
        return _packed(flipped) if axis else flipped.copy()

    def add_saturating(self, image: Array, change: Array) -> Array:
        """To uint8. `change` is a whole number."""
        up, down = max(0, int(change)), max(0, -int(change))
        # A step down is one that wraps around.
        return np.clip(image, np.uint8(down), np.uint8(255 - up)) + np.uint8((up - down) % 256)

    def cond(self, test: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return if_true() if test else if_false()

    def pad(self, values: Array, widths: Array, filler: Any) -> Array:
        return np.pad(values, widths, constant_values=filler)

    def fill_up(self, values: Array, length: int, filler: Any = 0) -> Array:
        """The first axis. More values than `length` is an error, never a loss."""
        filled = np.full((length, *values.shape[1:]), filler, values.dtype)
        filled[: len(values)] = values
        return filled

    def from_bytes(self, raw: Array, dtype: str, shape: Sequence[int]) -> Array:
        return np.frombuffer(raw, dtype).reshape(shape).copy()

    def to_number(self, text: Array) -> Array:
        return np.int64(text)
