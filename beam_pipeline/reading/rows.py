"""Turns serialized records into the rows of a batch, or into single items, with numpy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from beam_pipeline.errors import UsageError
from beam_pipeline.reading import order, pixels
from beam_pipeline.reading.examples import DRAWS, Preparation
from beam_pipeline.reading.feed import Chunk

# The shape of one row and the dtype, for each field of a batch. Text has the dtype object.
Layout = dict[str, tuple[tuple[int, ...], np.dtype]]


class RowMaker:
    """The work that turns a chunk of records into rows: decoding, augmenting and transforming.

    It holds no index and does no I/O. Threads can share it, and `cloudpickle` can send it to a
    process. A row depends only on its record, the chunk's key and its position.
    """

    def __init__(
        self, preparation: Preparation, transform: Callable[..., Any] | None = None
    ) -> None:
        self._preparers = preparation.for_each_set(pixels.parse, pixels.NumpyDecoder)
        self._transform = transform

    def layout(self, chunk: Chunk) -> Layout:
        """Returns the shape of one row and the dtype of each field, by making the first row."""
        [item] = self._dicts(chunk.rows(0, 1))
        arrays = {name: np.asarray(value) for name, value in item.items()}
        return {
            name: (array.shape, np.dtype(object) if array.dtype.kind in "US" else array.dtype)
            for name, array in arrays.items()
        }

    def fill(self, chunk: Chunk, out: dict[str, np.ndarray]) -> None:
        """Writes the chunk's rows into `out[name][: len(chunk)]`, for each name of the layout.

        The chunk must start at an even row of its batch, and the arrays must be C-contiguous.
        """
        for row, item in enumerate(self._dicts(chunk)):
            for name, value in item.items():
                if np.shape(value) != out[name].shape[1:]:
                    raise UsageError(
                        f"The values of {name!r} differ in shape, so they cannot be batched.\n"
                        "Pass image_size, or make the transform give one shape."
                    )
                out[name][row] = value

    def items(self, chunk: Chunk) -> list[Any]:
        """Returns each record as a dict of its own, or as what the transform makes of that."""
        all_draws = order.draws(chunk.key, chunk.positions, DRAWS)
        items = [
            self._preparers[set_index](record, draws)
            for set_index, record, draws in zip(chunk.sets, chunk.records, all_draws, strict=True)
        ]
        for item in items:
            if "captions" in item:
                # PyTorch can collate lists of strings, but not arrays of strings.
                item["captions"] = item["captions"].tolist()
        if not self._transform:
            return items
        # With `map`, a StopIteration from the transform would silently cut the list short.
        return [self._transform(item) for item in items]

    def _dicts(self, chunk: Chunk) -> list[dict[str, Any]]:
        items = self.items(chunk)
        if not isinstance(items[0], dict):
            raise UsageError(f"For batches, the transform must give a dict, not {type(items[0])}.")
        return items
