"""Puts one column of a table into the order of the records, and writes what is new in it.

Readers take runs of neighbouring records, so their values must be neighbours too. A column may not
fit in memory, so each chunk of it is sorted and spilled to a file, and the chunks are then merged.
"""

import functools
import io
import math
import tempfile
from collections.abc import Callable
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import attached
from beam_pipeline.dataset.attached_list import AttachedColumn
from beam_pipeline.errors import DataError
from beam_pipeline.sources.value_table import Cells
from beam_pipeline.storage.local import explained
from beam_pipeline.writing import attach, value_files
from beam_pipeline.writing.attach import Attachment

# The chunks are merged for this many images at a time, or for this many bytes of values.
_MOST_IMAGES = 250_000
_MOST_BYTES = 32 * 2**20


class _Chunk(NamedTuple):
    # The numbers of its images, in ascending order.
    numbers: np.ndarray
    # Returns the values of a slice of those.
    read: Callable[[slice], np.ndarray]


class TableColumn:
    """The values that a table has for one column.

    `images` has the id and the key of each image, in stored order. `numbers` has the index there of
    each row of the table, which is negative for a row that does not count.
    """

    def __init__(
        self,
        run: Attachment,
        images: pa.Table,
        name: str,
        numbers: np.ndarray,
        spill_file: IO[bytes],
    ) -> None:
        self.name = name
        self._run = run
        self._images = images
        self._spill_file = spill_file
        self._chunks: list[_Chunk] = []
        # A column without files, whose type holds all values so far.
        self._type: AttachedColumn | None = None
        self._is_repeated = np.bincount(numbers[numbers >= 0], minlength=len(images)) > 1
        self._first_values: dict[int, np.ndarray] = {}

    @property
    def has_values(self) -> bool:
        """Returns whether the table has a value for any image."""
        return bool(self._chunks)

    def add(self, numbers: np.ndarray, cells: Cells) -> None:
        """Takes a chunk of the column, with its rows' `numbers`. Raises DataError at a fault."""
        numbers = numbers[cells.is_known]
        rows = np.flatnonzero(numbers >= 0)
        rows = rows[np.argsort(numbers[rows], kind="stable")]
        if not len(rows):
            return
        numbers = numbers[rows]
        values = self._run.checked(self.name, cells.values[rows], len(rows))
        column = self._run.column_for(values)
        self._type = self._run.common_type(self.name, self._type or column, column)
        is_first = self._is_first(numbers, values)
        self._chunks.append(_Chunk(numbers[is_first], self._spill(values[is_first])))

    def _is_first(self, numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Returns which rows are their image's first. Raises DataError if a later one differs."""
        is_first = np.ones(len(numbers), bool)
        for row in np.flatnonzero(self._is_repeated[numbers]):
            number = int(numbers[row])
            is_first[row] = number not in self._first_values
            first_value = self._first_values.setdefault(number, np.array(values[row]))
            if not is_first[row] and not np.array_equal(first_value, values[row]):
                raise DataError(
                    f"{self._run.source.name} has several rows for "
                    f"{self._images['id'][number].as_py()!r}, with different values of "
                    f"{self.name!r}.\nKeep one row for each image."
                )
        return is_first

    def _spill(self, values: np.ndarray) -> Callable[[slice], np.ndarray]:
        """Moves arrays to the spill file, and returns the function that reads them back."""
        if values.ndim == 1:
            return values.__getitem__
        file = self._spill_file
        item_type = np.dtype((values.dtype, values.shape[1:]))
        with explained("write in", tempfile.gettempdir()):
            offset = file.seek(0, io.SEEK_END)
            file.write(values.tobytes())
            file.flush()

        def read(rows: slice) -> np.ndarray:
            file.seek(offset + rows.start * item_type.itemsize)
            return np.frombuffer(
                file.read((rows.stop - rows.start) * item_type.itemsize), item_type
            )

        return read

    def fit_to_published(self) -> bool:
        """Widens the type to hold the published values, and returns False if those are obsolete.

        A table that replaces all of them may give the column another type. Raises DataError if it
        replaces only some, by values that cannot share a column with the others.
        """
        old = self._run.stats.attached.get(self.name)
        assert self._type
        if not old or old.type_name == self._type.type_name:
            return True
        numbers = np.concatenate([chunk.numbers for chunk in self._chunks])
        if self._old_values:
            replaced = self._old_values.find(self._images["id"].take(numbers)) >= 0
            if replaced.sum() == old.count:
                return False
        common = self._type.holding(old)
        if not common:
            folder = self._run.folder
            raise DataError(
                f"The column {self.name!r} of {folder} holds {old.type_name}, and "
                f"{self._run.source.name} gives {self._type.type_name} for some of its images.\n"
                f"To start the column afresh, run:\n  {attach.remove_command(folder, self.name)}"
            )
        self._type = common
        return True

    def write(self) -> np.ndarray:
        """Writes the values that differ from the published ones, and returns their images."""
        assert self._type
        item_bytes = math.prod(self._type.shape) * np.dtype(self._type.numpy_dtype).itemsize
        step = min(_MOST_IMAGES, 1 + _MOST_BYTES // item_bytes)
        written = []
        for first in range(0, len(self._images), step):
            numbers, values = self._between(first, first + step)
            is_new = ~self._is_unchanged(numbers, values)
            self._run.write(self._images.take(numbers[is_new]), {self.name: values[is_new]})
            written.append(numbers[is_new])
        return np.concatenate(written)

    def _between(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of those images in a range that have values, and the values."""
        assert self._type
        slices = [slice(*np.searchsorted(chunk.numbers, [first, stop])) for chunk in self._chunks]
        pairs = list(zip(self._chunks, slices, strict=True))
        numbers = np.concatenate([chunk.numbers[rows] for chunk, rows in pairs])
        values = np.concatenate([chunk.read(rows) for chunk, rows in pairs])
        order = np.argsort(numbers)
        return numbers[order], values[order].astype(self._type.numpy_dtype, copy=False)

    def _is_unchanged(self, numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
        old = self._run.stats.attached.get(self.name)
        assert self._type
        if not old or old.type_name != self._type.type_name or not self._old_values:
            return np.zeros(len(numbers), bool)
        positions = self._old_values.find(self._images["id"].take(numbers))
        is_same = positions >= 0
        are_equal = self._old_values.take(positions[is_same]) == values[is_same]
        is_same[is_same] = are_equal.all(axis=tuple(range(1, values.ndim)))
        return is_same

    @functools.cached_property
    def _old_values(self) -> attached.Values | None:
        """Returns the published values, unless files are lost or belong to other shards."""
        run = self._run
        old = run.stats.attached[self.name]
        readers = value_files.open_files(self.name, value_files.Offer(run.folder, old))
        if len(readers) < len(old.files) or old.shards != run.stats.shards_digest:
            return None
        return attached.Values(run.folder, run.stats, self.name)
