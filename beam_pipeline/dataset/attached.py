"""Reads and encodes the files that hold the values of attached columns.

`attached.json` lists the columns, and each has Parquet files of its own. They hold one row for each
written image that has a value: its id, the key of what the value was made from, and the value. So
readers join by id. The keys let the next commit tell which values still hold.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.attached_list import TEXT, AttachedColumn, ValueFile
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, NotFoundError
from beam_pipeline.sample import hashing, tables
from beam_pipeline.storage.range_reader import RangeReader

KEY = "image_key"
# A row group is the least that can be read, so it is small.
_GROUP_BYTES = 2**18
_ID_HASH_BYTES = 16


def condition_type(column: AttachedColumn) -> pa.DataType:
    """Returns a column's type in a condition, where an array only tells whether it is there."""
    if column.shape:
        return pa.bool_()
    if column.dtype == TEXT:
        return pa.string()
    return pa.from_numpy_dtype(np.dtype(column.dtype))


def fill_command(folder: str, column: AttachedColumn) -> str:
    """Returns the command that gives a column the values that it lacks."""
    return shlex.join(["shardwright", "attach", folder, *column.source.arguments])


def missing_error(folder: str, stats: Stats, name: str, count: int, example: str) -> DataError:
    """Returns the error for `count` wanted images without a value, one of which is `example`."""
    column = stats.attached[name]
    how = "To compute the missing values, run:"
    if column.source.kind == "table":
        how = "Add their rows to the table, and run:"
    in_sql = name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
    return DataError(
        f"The column {name!r} of {folder} has no value for {count:,} of the images that were asked "
        f"for, such as {example}.\n{how}\n  {fill_command(folder, column)}\n"
        f"To use only the images that have one, start the condition with: {in_sql} IS NOT NULL"
    )


def to_parquet(name: str, ids: tables.Column, keys: tables.Column, values: np.ndarray) -> bytes:
    """Returns the bytes of a file of the column `name`. An array is stored as one flat list."""
    from pyarrow import parquet

    column = pa.array(values.ravel(), pa.string() if values.dtype == object else None)
    if values.ndim > 1:
        column = pa.FixedSizeListArray.from_arrays(column, math.prod(values.shape[1:]))
    table = pa.table({"id": ids, KEY: keys, name: column}).combine_chunks()
    sink = pa.BufferOutputStream()
    parquet.write_table(
        table,
        sink,
        row_group_size=max(1, _GROUP_BYTES * len(table) // table.nbytes),
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return sink.getvalue().to_pybytes()


def hash_sum(ids: tables.Column, values: np.ndarray) -> str:
    """Returns the sum of a hash of each id with its value, in hex. It ignores their order."""
    if values.dtype == object:
        contents: Any = (text.encode() for text in values)
    else:
        contents = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    digests = (hashlib.sha256(content).digest() for content in contents)
    pairs = map(bytes.__add__, digests, tables.as_bytes(ids))
    return f"{int(hashing.positions('attached', 0, pairs).sum()):x}"


class FileReader:
    """One file of a column. Every method raises DataError if the file is missing or damaged."""

    def __init__(
        self, folder: str, name: str, column: AttachedColumn, file: ValueFile, files: Any = storage
    ) -> None:
        self.path = storage.join(folder, file.path)
        self.column = column
        self.file = file
        self.folder = folder
        self._name = name
        # A module cannot be pickled.
        self._files = None if files is storage else files
        self._footer: Any = None

    def index(self, names: Sequence[str] = ("id", KEY)) -> pa.Table:
        """Returns the id and the key of each row, or only the columns in `names`."""
        with self._opened() as reader:
            rows = reader.read(list(names), use_threads=False).select(names)
            rows.validate(full=True)
            if len(rows) != self.file.count:
                raise ValueError("it has other rows")
            return rows

    def group_starts(self) -> np.ndarray:
        """Returns the first row of each row group."""
        with self._opened() as reader:
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            return np.cumsum([0, *(group.num_rows for group in groups)])[:-1]

    def group(self, number: int) -> np.ndarray:
        """Returns the values in one row group."""
        with self._opened() as reader:
            # Arrow would take a dot in the column's name for a path, so it is chosen by number.
            rows = reader.reader.read_row_group(number, column_indices=[2], use_threads=False)
            values = rows[self._name].combine_chunks()
            if self.column.shape:
                values = values.flatten()
            return values.to_numpy(zero_copy_only=False).reshape(len(rows), *self.column.shape)

    def values(self) -> np.ndarray:
        """Returns all values in the file."""
        return np.concatenate([self.group(number) for number in range(len(self.group_starts()))])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        from pyarrow import parquet

        files = self._files or storage
        try:
            stream = RangeReader(functools.partial(files.read, self.path), self.file.bytes)
            reader = parquet.ParquetFile(
                stream, metadata=self._footer, page_checksum_verification=True
            )
            self._footer = reader.metadata
            yield reader
        except (NotFoundError, pa.ArrowException, OSError, KeyError, ValueError):
            command = fill_command(self.folder, self.column)
            if files.stat(self.path):
                raise DataError(
                    f"{self.path} is damaged.\nRestore it. Or delete it, and run:\n  {command}"
                ) from None
            raise DataError(
                f"{self.path} is missing.\nIf the column {self._name!r} was changed meanwhile, "
                f"start again. Otherwise restore the file, or run:\n  {command}"
            ) from None


class IdIndex:
    """Finds the number that belongs to an id. It holds 24 bytes for each, however long it is.

    `pieces` has pairs of ids and their numbers. Of a repeated id, the first number counts.
    """

    def __init__(self, pieces: Iterable[tuple[tables.Column, np.ndarray]]) -> None:
        hashes = [np.zeros(0, f"S{_ID_HASH_BYTES}")]
        numbers = [np.zeros(0, np.int64)]
        for piece_ids, piece_numbers in pieces:
            hashes.append(_hashes(piece_ids))
            numbers.append(piece_numbers)
        self._hashes, first_indexes = np.unique(np.concatenate(hashes), return_index=True)
        self._numbers = np.concatenate(numbers)[first_indexes]

    def find(self, ids: tables.Column, default: int = -1) -> np.ndarray:
        """Returns the number of each id, or the default for one that is unknown."""
        if not len(self._hashes):
            return np.full(len(ids), default)
        hashes = _hashes(ids)
        ranks = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return np.where(self._hashes[ranks] == hashes, self._numbers[ranks], default)


def _hashes(ids: tables.Column) -> np.ndarray:
    digests = (hashlib.sha256(name).digest() for name in tables.as_bytes(ids))
    return np.fromiter(digests, f"S{_ID_HASH_BYTES}", len(ids))


class Values:
    """The values of one attached column, by position. Only the ids are held in memory.

    `files` is as for `published.read_stats`. Every method raises DataError if a file is damaged, or
    if the column has been removed or given other values since `stats` was read.
    """

    def __init__(self, folder: str, stats: Stats, name: str, files: Any = storage) -> None:
        self._column = stats.attached[name]
        if self._column.shards != stats.shards_digest:
            raise DataError(
                f"{storage.join(folder, layout.ATTACHED_LIST)} describes another version of the "
                f"data set.\nIf an update is running, start again. Otherwise run:\n"
                f"  {fill_command(folder, self._column)}"
            )
        self._readers = [
            FileReader(folder, name, self._column, file, files) for file in self._column.files
        ]
        self._map: Any = storage.parallel_map if "://" in folder else map
        file_ids = self._map(lambda reader: reader.index(["id"])["id"], self._readers)
        bounds = itertools.accumulate((file.count for file in self._column.files), initial=0)
        positions = itertools.starmap(np.arange, itertools.pairwise(bounds))
        self._index = IdIndex(zip(file_ids, positions, strict=True))
        # The file and the number of each row group, and the position of its first value.
        self._groups: list[tuple[FileReader, int]] = []
        starts = []
        position = 0
        for reader in self._readers:
            for number, start in enumerate(reader.group_starts()):
                self._groups.append((reader, number))
                starts.append(position + start)
            position += reader.file.count
        self._starts = np.array(starts, np.int64)

    def find(self, ids: tables.Column) -> np.ndarray:
        """Returns the position of each image's value, or -1 if it has none."""
        return self._index.find(ids)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Returns the values at these positions. It reads only the row groups that hold them."""
        if (positions < 0).any():
            raise ValueError("A missing value cannot be taken.")
        result = np.empty((len(positions), *self._column.shape), self._column.numpy_dtype)
        group_indexes = np.searchsorted(self._starts, positions, "right") - 1

        def fill(group: tuple[int, np.ndarray]) -> None:
            index, rows = group
            reader, number = self._groups[index]
            result[rows] = reader.group(number)[positions[rows] - self._starts[index]]

        if len(positions):
            list(self._map(fill, tables.group_rows(group_indexes)))
        return result

    def chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the position of each row group's first value, and the group's values, in order."""
        values = self._map(lambda group: group[0].group(group[1]), self._groups)
        return zip(self._starts.tolist(), values, strict=True)

    def column(self, ids: tables.Column) -> pa.Array:
        """Returns each image's value with the type of `condition_type`, or null if it has none."""
        positions = self.find(ids)
        is_missing = positions < 0
        if self._column.shape:
            return pa.array(~is_missing, mask=is_missing)
        values = pa.array(self.take(positions[~is_missing]), condition_type(self._column))
        return values.take(pa.array(np.cumsum(~is_missing) - 1, mask=is_missing))
