"""Turns a data set's columns into fields, which have a row for each record."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import attached, columns, keys, manifest
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample import tables

# A float64 holds every whole number up to this one exactly.
_LARGEST_EXACT_FLOAT = 2**53
# A column of arrays is held in memory up to this size. Single items are then much faster.
_MOST_BYTES_IN_MEMORY = 32 * 2**20


def available(stats: Stats, taken: Sequence[str]) -> dict[str, str]:
    """Returns the column for each field name that is not `taken`.

    A user's column whose name is taken goes by its record key instead.
    """
    user_keys = columns.user_keys(stats)
    by_field = {}
    for column in columns.schema_of(stats).names:
        if column not in taken:
            by_field[column] = column
        elif column in user_keys:
            by_field[keys.COLUMN_PREFIX + column] = column
    return by_field


class ColumnField:
    """The values of one column for all records of some data sets, by record number.

    Numbers and text are held in memory. Arrays are read from their files when they are taken,
    unless they are few. The constructor raises a `DataError` if the data sets' types conflict.

    Attributes:
        shape: The shape of one record's value.
        dtype: The type of the values.
    """

    shape: tuple[int, ...]
    dtype: np.dtype

    def __init__(self, sets: Sequence[StoredSet], name: str) -> None:
        self._sets = sets
        self._name = name
        self._starts = np.cumsum([0, *(stored.count for stored in sets)])
        self._in_memory: np.ndarray | None = None
        described = [stored.stats.attached.get(name) for stored in sets]
        shapes = {tuple(column.shape) if column else () for column in described}
        if len(shapes) > 1:
            raise _conflict_error(sets, name)
        [self.shape] = shapes
        if self.shape:
            self.dtype = np.result_type(*(column.dtype for column in described if column))
            self._open_arrays()
        else:
            self._read_scalars()

    def _read_scalars(self) -> None:
        """Reads a column that has a number, a text or a list of texts for each record."""
        name = self._name
        pieces = []
        masks = []
        for stored in self._sets:
            column = stored.table([name])[name]
            is_missing = np.zeros(stored.count, bool)
            if name in stored.stats.attached:
                is_missing = ~tables.is_known(column)
                column = _without_nulls(column)
            pieces.append(pa.table({name: column}))
            masks.append(is_missing)
        self._is_missing = np.concatenate(masks)
        try:
            joined = pa.concat_tables(pieces, promote_options="permissive")[name]
        except pa.ArrowException:
            raise _conflict_error(self._sets, name) from None
        self._in_memory = _to_numpy(joined, self._sets, name)
        self.shape = self._in_memory.shape[1:]
        self.dtype = self._in_memory.dtype

    def _open_arrays(self) -> None:
        self._files = [stored.attached_values(self._name) for stored in self._sets]
        pairs = zip(self._files, self._sets, strict=True)
        # The position of each record's value among those of its data set.
        self._positions = np.concatenate(
            [values.find(stored.table(["id"])["id"]) for values, stored in pairs]
        )
        self._is_missing = self._positions < 0
        count = len(self._positions)
        if count * self.bytes_to_read <= _MOST_BYTES_IN_MEMORY:
            in_memory = np.zeros((count, *self.shape), self.dtype)
            in_memory[~self._is_missing] = self.take(np.flatnonzero(~self._is_missing))
            self._in_memory = in_memory

    @property
    def bytes_to_read(self) -> int:
        """Returns the size of one record's value, or 0 if all values are in memory."""
        if self._in_memory is not None:
            return 0
        return math.prod(self.shape) * self.dtype.itemsize

    def check_complete(self, numbers: np.ndarray) -> None:
        """Raises a `DataError` if one of these records lacks its value of an attached column."""
        missing = numbers[self._is_missing[numbers]]
        if not len(missing):
            return
        set_indices = self._set_of(missing)
        index = set_indices[0]
        stored = self._sets[index]
        example = stored.table(["id"])["id"][int(missing[0] - self._starts[index])].as_py()
        count = int(np.count_nonzero(set_indices == index))
        raise attached.missing_error(stored.folder, stored.stats, self._name, count, example)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the values of records that have passed `check_complete`."""
        if self._in_memory is not None:
            return self._in_memory[numbers]
        if len(self._sets) == 1:
            return self._read_arrays(0, numbers)
        result = np.empty((len(numbers), *self.shape), self.dtype)
        set_indices = self._set_of(numbers)
        for index in np.unique(set_indices):
            result[set_indices == index] = self._read_arrays(index, numbers[set_indices == index])
        return result

    def _read_arrays(self, set_index: int, numbers: np.ndarray) -> np.ndarray:
        try:
            return self._files[set_index].take(self._positions[numbers])
        except DataError:
            self._sets[set_index].check_unchanged()
            raise

    def _set_of(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, numbers, "right") - 1


def _conflict_error(sets: Sequence[StoredSet], name: str) -> DataError:
    folders = " and ".join(stored.folder for stored in sets)
    return DataError(
        f"The column {name!r} has different types in {folders}.\nRead them one by one."
    )


def _without_nulls(column: pa.ChunkedArray) -> pa.Array:
    """Returns an attached column with fillers, which keep its type and are never served."""
    is_known = tables.is_known(column)
    if is_known.all() or pa.types.is_string(column.type):
        return column
    values = np.zeros(len(column), column.type.to_pandas_dtype())
    values[is_known] = column.drop_null().to_numpy()
    return pa.array(values)


def _to_numpy(column: pa.ChunkedArray, sets: Sequence[StoredSet], name: str) -> np.ndarray:
    """Returns a column as an array. A missing number is NaN, and a missing text is "".

    Lists are padded with "".
    """
    if pa.types.is_list(column.type):
        return _padded_lists(column)
    if pa.types.is_integer(column.type):
        has_gaps = column.null_count or any(_has_gaps(stored.stats, name) for stored in sets)
        if has_gaps:
            # Long numbers are codes, and NaN is not worth losing their last digits.
            is_exact = np.abs(tables.numbers(column)).max(initial=0) <= _LARGEST_EXACT_FLOAT
            column = column.cast(pa.float64() if is_exact else pa.string())
    if pa.types.is_string(column.type):
        column = column.fill_null("")
    return column.to_numpy()


def _has_gaps(stats: Stats, name: str) -> bool:
    """Returns whether a user's column lacks a value in any split, so that all get the same type."""
    key = columns.user_keys(stats).get(name)
    return key is not None and stats.features[key].records < stats.counts.written


def _padded_lists(column: pa.ChunkedArray) -> np.ndarray:
    lengths = manifest.list_lengths(column)
    padded = np.full((len(column), lengths.max(initial=0)), "", object)
    is_item = np.arange(padded.shape[1]) < lengths[:, None]
    padded[is_item] = tables.values(column.combine_chunks().flatten())
    return padded
