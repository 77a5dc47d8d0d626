"""Turns the manifest's columns into fields, which are arrays with a row for each record."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import columns, keys, manifest
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample import tables

# A float64 holds every whole number up to this one exactly.
_LARGEST_EXACT_FLOAT = 2**53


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


def read(sets: Sequence[StoredSet], name: str) -> np.ndarray:
    """Returns one column for all records of these data sets.

    A missing number is NaN, and a missing text is "". Lists are padded with "". Raises a
    `DataError` if the column holds text in one data set and numbers in another.
    """
    try:
        pieces = [stored.table([name]) for stored in sets]
        column = pa.concat_tables(pieces, promote_options="permissive")[name]
    except pa.ArrowException:
        folders = " and ".join(stored.folder for stored in sets)
        raise DataError(
            f"The column {name!r} has different types in {folders}.\nRead them one by one."
        ) from None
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
