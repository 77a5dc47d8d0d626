"""Reads and writes the manifest's Parquet files."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import derived_rows, keys, manifest, migration
from beam_pipeline.dataset.manifest import RECORD_LOCATION, SCHEMA
from beam_pipeline.dataset.stats import Feature, Stats
from beam_pipeline.errors import RESTORE, DataError, NotFoundError
from beam_pipeline.sample import column_types, tables

ROWS_PER_FILE = 50_000
_ROWS_PER_GROUP = 5000
# The Parquet columns with few distinct values. A dictionary would only slow down the others.
_DICTIONARY_COLUMNS = [
    "status",
    "reason",
    "split",
    "source_format",
    "record_keys",
    "change",
    "labels.list.element",
    "object_labels.list.element",
    "stat_counts.key_value.key",
    "records.list.element.size",
    "records.list.element.shard",
]
# The type name of a user's column, by the dtype of its feature in the records.
_TYPE_NAMES = {"int64": "int", "float": "float", "bytes": "text"}
_NUMERIC_ARROW_TYPES = {"int": pa.int64(), "float": pa.float64()}


class ShardStarts(NamedTuple):
    """The shards of one split at one size, and where each begins among that split's records."""

    size: str
    paths: list[str]
    # The byte offset of each shard, if the records of all the shards were concatenated.
    starts: list[int]

    def record_locations(self, first: int, lengths: Sequence[int] | np.ndarray) -> pa.Array:
        """Returns the `RECORD_LOCATION` of each of some consecutive records with these lengths.

        `first` is the byte offset of the first record, counted in the same way as `starts`.
        """
        record_lengths = np.array(lengths, np.int64)
        offsets = first + np.cumsum(record_lengths) - record_lengths
        shard_indexes = np.searchsorted(self.starts, offsets, "right") - 1
        sizes = pa.repeat(self.size, len(record_lengths))
        shard_paths = pa.array(self.paths, pa.string()).take(shard_indexes)
        offsets_in_shards = offsets - np.array(self.starts, np.int64)[shard_indexes]
        return pa.StructArray.from_arrays(
            (sizes, shard_paths, offsets_in_shards, record_lengths), fields=list(RECORD_LOCATION)
        )


def with_record_locations(rows: pa.Table, locations_by_size: Sequence[pa.Array]) -> pa.Table:
    """Returns the rows with their `records` column filled in.

    `locations_by_size` has one array for each size, with a location for each written row. Any other
    row gets an empty list.
    """
    size_count = len(locations_by_size)
    list_lengths = np.where(manifest.is_written(rows), size_count, 0)
    list_offsets = np.cumsum(np.append(0, list_lengths), dtype=np.int32)
    if locations_by_size:
        # Reorder the locations from size by size to row by row.
        row_by_row = np.arange(list_offsets[-1]).reshape(size_count, -1).T.ravel()
        locations = pa.concat_arrays(locations_by_size).take(row_by_row)
    else:
        locations = pa.array([], RECORD_LOCATION)
    return tables.with_columns(rows, {"records": pa.ListArray.from_arrays(list_offsets, locations)})


def column_types_of(features: Mapping[str, Feature]) -> dict[str, str]:
    """Returns "int", "float" or "text" for the name of each user's column among these features."""
    return {
        key.removeprefix(keys.COLUMN_PREFIX): _TYPE_NAMES[feature.dtype]
        for key, feature in features.items()
        if key.startswith(keys.COLUMN_PREFIX)
    }


def to_parquet(pieces: Iterable[pa.Table], user_columns: Mapping[str, str]) -> bytes:
    """Returns the bytes of one manifest file that holds the rows of all these tables.

    `user_columns` is a result of `column_types_of`. Only about one row group of rows is held in
    memory at a time. The bytes do not depend on how the rows are divided among the tables.
    """
    from pyarrow import parquet  # Imported here, so that worker processes need not load it.

    unwritten = _as_published(SCHEMA.empty_table(), user_columns)
    sink = pa.BufferOutputStream()
    with parquet.ParquetWriter(
        sink,
        unwritten.schema,
        compression="zstd",
        use_dictionary=_DICTIONARY_COLUMNS,
        write_statistics=["status"],
        write_page_checksum=True,
    ) as writer:
        for rows in pieces:
            unwritten = pa.concat_tables([unwritten, _as_published(rows, user_columns)])
            while len(unwritten) > _ROWS_PER_GROUP:
                writer.write_table(unwritten[:_ROWS_PER_GROUP].combine_chunks())
                unwritten = unwritten[_ROWS_PER_GROUP:]
        writer.write_table(unwritten.combine_chunks())
    return sink.getvalue().to_pybytes()


def _as_published(rows: pa.Table, user_columns: Mapping[str, str]) -> pa.Table:
    """Returns only the published columns, and the user's columns with their own names and types."""
    columns = {field.name: rows[field.name].cast(field.type) for field in SCHEMA}
    for name, type_name in user_columns.items():
        key = keys.COLUMN_PREFIX + name
        texts = rows[key] if key in rows.column_names else pa.nulls(len(rows), pa.string())
        columns[manifest.published_name(key)] = _parse_column(texts, type_name)
    return pa.table({name: tables.escaped(column) for name, column in columns.items()})


def _parse_column(texts: tables.Column, type_name: str) -> tables.Column:
    """Returns a column of text as numbers if `type_name` is numeric, and otherwise unchanged.

    Text that is not a number becomes null.
    """
    if type_name not in _NUMERIC_ARROW_TYPES:
        return texts

    def parse_number(text: str | None) -> Any:
        # The images of a dropped class did not help to decide the column's type, so their text may
        # not be a number.
        with contextlib.suppress(ValueError):
            if text:
                return column_types.typed(text, type_name)
        return None

    return pa.array(map(parse_number, tables.values(texts)), _NUMERIC_ARROW_TYPES[type_name])


def read_manifest(
    folder: str,
    stats: Stats,
    columns: Sequence[str] | None = None,
    *,
    files: Sequence[str] | None = None,
    complete: Collection[str] = (),
) -> Iterator[pa.Table]:
    """Yields the rows of a data set of any format, in the current schema, one table at a time.

    Each table fits in memory, and its written rows are consecutive records of one split. If the
    data set has no manifest, the rows are derived from its shards.

    Args:
        folder: The data set's folder.
        stats: The data set's stats.
        columns: The columns to read. The default is all of them, including the user's.
        files: One item of `independent_pieces`, to read only those files.
        complete: Columns that are worth reading the shards for, if the manifest lacks them.

    Raises:
        DataError: A file of the manifest is missing or damaged.
    """
    pieces: Iterator[pa.Table]
    if stats.manifest:
        names = stats.manifest if files is None else files
        pieces = (_read_file(folder, name, stats, columns, complete) for name in names)
    else:
        pieces = derived_rows.derive(folder, stats, ROWS_PER_FILE, complete)
    for rows in pieces:
        yield rows if columns is None else rows.select(columns)


def independent_pieces(stats: Stats) -> list[list[str]]:
    """Returns values for the `files` of `read_manifest` that cover all rows, for parallel reading.

    A data set without a manifest has just one such value, an empty list.
    """
    if not stats.manifest:
        return [[]]
    return [[name] for name in stats.manifest]


def _read_file(
    folder: str,
    file_name: str,
    stats: Stats,
    columns: Sequence[str] | None,
    complete: Collection[str],
) -> pa.Table:
    """Returns the rows of one manifest file in the current schema.

    `read_manifest` describes `columns` and `complete`. The table has all columns if `complete` is
    not empty, or if the file needs an upgrade.
    """
    from pyarrow import parquet

    path = storage.join(folder, file_name)
    # Completing or upgrading a column needs other columns, such as the records' locations.
    needs_all_columns = complete or migration.is_needed(stats)
    columns_to_read = None if needs_all_columns else columns
    with _reporting_damage(path):
        file = parquet.ParquetFile(
            pa.BufferReader(storage.read(path)), page_checksum_verification=True
        )
        rows = file.read(columns_to_read, use_threads=False)
        rows.validate(full=True)
        rows = migration.upgraded(rows, folder, stats, complete)
        names = columns_to_read or SCHEMA.names
        arrays = {name: rows[name].cast(manifest.type_of(name)) for name in names}
    # The remaining columns are the user's. They become text again, under their record keys.
    for name in rows.column_names:
        if name not in arrays:
            key = keys.COLUMN_PREFIX + name.removeprefix(keys.COLUMN_PREFIX)
            arrays[key] = rows[name].cast(pa.string())
    return derived_rows.fill_from_shards(pa.table(arrays), folder, stats, complete)


@contextlib.contextmanager
def _reporting_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (NotFoundError, pa.ArrowException, OSError, KeyError, ValueError) as error:
        cause = "missing" if isinstance(error, NotFoundError) else "damaged"
        raise DataError(f"{path} is {cause}.\n{RESTORE}") from None
