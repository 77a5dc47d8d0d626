"""Reads the table of `attach --table`: an id in each row, and numbers, texts or arrays beside it.

The table may be CSV, TSV, JSON, JSONL or Parquet. It is streamed, so it need not fit in memory.
"""

import contextlib
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sample import column_types, tables
from beam_pipeline.sources.formats import loose_table
from beam_pipeline.sources.formats.parsing import delimited
from beam_pipeline.sources.formats.parsing.json_stream import is_json, json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.storage import csv_file
from beam_pipeline.storage.base import is_hidden

_log = logging.getLogger(__name__)

# What pandas calls an index without a name in Parquet. In CSV, its header is blank.
INDEX = "__index_level_0__"
# A chunk ends after this many rows, or once it has about this many bytes or numbers.
_CHUNK_ROWS = 100_000
_CHUNK_BYTES = 32 * 2**20
_CHUNK_NUMBERS = 10**6
# Spellings of numbers that `column_types` takes for text, but that no code has.
_OTHER_FLOAT = re.compile(r"(?i)[-+]?(inf(inity)?|\d+\.\d*(e[-+]?\d+)?|\de[-+]\d+)")
_GAP_BETWEEN_ITEMS = re.compile(r"(?<=[\d.\]])\s+(?=[-\d\[])")
_BARE_POINT = re.compile(r"(?<=\d)\.(?!\d)")


class Cells(NamedTuple):
    """One column of a chunk, without its empty cells."""

    is_known: np.ndarray
    # One item for each known cell.
    values: np.ndarray


class ValueTable(Protocol):
    """A table whose rows can be read several times. Errors in it raise DataError."""

    path: str
    names: list[str]

    def chunks(self, names: Sequence[str], id_name: str = "") -> Iterator[pa.Table]:
        """Yields these columns, some rows at a time. The column `id_name` is left as text."""

    def first_texts(self, count: int) -> dict[str, list[str]]:
        """Returns the first cells of each column that could hold ids, as text."""


def open_table(path: str, encoding: str | None, is_id: Callable[[str], bool]) -> ValueTable:
    """Opens a file, or a folder of Parquet files. `is_id` tells whether a text is an image's id."""
    entry = storage.stat(path)
    if not entry:
        names = [file.name for file in storage.walk(path) if file.name.endswith(".parquet")]
        paths = [storage.join(path, name) for name in names if not is_hidden(name)]
        if not paths:
            raise DataError(f"There is no table at {path}.\nCheck the spelling of --table.")
        return _Parquet(path, paths)
    if not entry.size:
        raise DataError(f"{path} is empty, or is a pipe.\nGive --table a file that has rows.")
    start = storage.read(path, 0, 4)
    if start == b"PAR1" or path.lower().endswith(".parquet"):
        return _Parquet(path, [path])
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\x93NUM", b"\xd0\xcf\x11\xe0")):
        raise DataError(
            f"{path} is not a table in plain text or Parquet.\nUnpack it, or save it as CSV."
        )
    file = TextFile(path, encoding)
    return _Json(file) if is_json(path) else _Delimited(file, is_id)


class _Parquet:
    def __init__(self, path: str, paths: list[str]) -> None:
        self.path = path
        self._paths = paths
        with self._opened(paths[0]) as file:
            self._schema = file.schema_arrow
        self.names = self._schema.names
        if len(set(self.names)) < len(self.names):
            raise DataError(f"{path} has two columns of the same name.\nRename one.")

    def chunks(self, names: Sequence[str], id_name: str = "") -> Iterator[pa.Table]:
        for path in self._paths:
            with self._opened(path) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                size = sum(group.total_byte_size for group in groups)
                rows = min(_CHUNK_ROWS, 1 + _CHUNK_BYTES * file.metadata.num_rows // (1 + size))
                for batch in file.iter_batches(rows, columns=list(names), use_threads=False):
                    columns = {name: _plain(batch[name]) for name in names}
                    if id_name:
                        columns[id_name] = columns[id_name].cast(pa.string())
                    yield pa.table(columns)

    def first_texts(self, count: int) -> dict[str, list[str]]:
        names = [field.name for field in self._schema if not field.type.num_fields]
        for rows in self.chunks(names):
            return {name: list(map(str, rows[name][:count].to_pylist())) for name in names}
        return {}

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[Any]:
        from pyarrow import parquet

        try:
            with storage.open_stream(path) as stream:
                # With a buffer, a large row group is not held in memory as a whole.
                yield parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError, KeyError) as error:
            raise DataError(
                f"{path} cannot be read as Parquet ({error}).\nWrite the table again."
            ) from None


def _plain(column: pa.Array) -> pa.Array:
    """Returns a column of one of Arrow's rarer types as numbers or text."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if pa.types.is_decimal(kind):
        return column.cast(pa.string()).cast(pa.float64())
    is_text = pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
    if is_text or pa.types.is_temporal(kind):
        return column.cast(pa.string())
    return column


class _Json:
    def __init__(self, file: TextFile) -> None:
        self.path = file.path
        self._file = file
        # A row may leave out a key, so only all rows together show the columns.
        self.names = list(dict.fromkeys(name for _, row in json_rows(file) for name in row))

    def chunks(self, names: Sequence[str], id_name: str = "") -> Iterator[pa.Table]:
        rows = (row for _, row in json_rows(self._file))
        for chunk in _in_chunks(rows):
            columns = {}
            for name in names:
                cells = [row.get(name) for row in chunk]
                if name == id_name:
                    cells = [None if cell is None else tables.as_text(str(cell)) for cell in cells]
                columns[name] = _as_column(cells, name, self.path)
            yield pa.table(columns)

    def first_texts(self, count: int) -> dict[str, list[str]]:
        rows = [row for _, row in itertools.islice(json_rows(self._file), count)]
        return {
            name: [str(row[name]) for row in rows if isinstance(row.get(name), str | int)]
            for name in self.names
        }


def _count_numbers(value: Any) -> int:
    """Returns about how many numbers a row or a cell holds."""
    if isinstance(value, dict):
        return sum(map(_count_numbers, value.values()))
    if isinstance(value, list) and value:
        return len(value) * _count_numbers(value[0])
    return 1 + len(value) // 8 if isinstance(value, str) else 1


def _in_chunks(rows: Iterator[Any]) -> Iterator[list[Any]]:
    for first in rows:
        count = min(_CHUNK_ROWS, _CHUNK_NUMBERS // max(1, _count_numbers(first)))
        yield [first, *itertools.islice(rows, count)]


def _as_column(cells: list[Any], name: str, path: str) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise _unusable(name, path, f"has values of different types ({error})") from None


class _Delimited:
    def __init__(self, file: TextFile, is_id: Callable[[str], bool]) -> None:
        self.path = file.path
        table = loose_table.open_table(file, is_id)
        dialect = table.dialect
        assert dialect
        header = list(dialect.header)
        if not table.has_header:
            # pandas writes no name above an index.
            first_line = next(file.lines())
            if dialect.skipped != 1 or not first_line.startswith(dialect.separator):
                raise DataError(
                    f"{file.path} has no header, so its columns have no names.\n"
                    "Add a first line such as: id,score"
                )
            header = delimited.cells_of(first_line, dialect.separator)
        header[0] = header[0] or INDEX
        self._table = table._replace(dialect=dialect._replace(header=tuple(header)))
        self._decimal_comma = dialect.decimal_comma
        self.names = [name for name in header if name]
        if file.notice().suspicious:
            _log.warning("%s was read as %s. --encoding names another.", file.path, file.encoding)

    def chunks(self, names: Sequence[str], id_name: str = "") -> Iterator[pa.Table]:
        kinds = self._kinds([name for name in names if name != id_name]) | {id_name: "text"}
        for chunk in _in_chunks(self._rows()):
            columns = {}
            for name in names:
                cells = [self._parse(row[name], kinds[name]) for row in chunk]
                columns[name] = _as_column(cells, name, self.path)
            yield pa.table(columns)

    def first_texts(self, count: int) -> dict[str, list[str]]:
        rows = list(itertools.islice(self._rows(), count))
        return {name: [csv_file.unguarded(row[name]) for row in rows] for name in self.names}

    def _rows(self) -> Iterator[dict[str, str]]:
        for _, row in self._table.rows():
            yield {name: "".join(cell) for name, cell in row.items()}

    def _kinds(self, names: list[str]) -> dict[str, str]:
        """Returns the narrowest type that holds all cells of each column."""
        counts: dict[str, Counter[str]] = {name: Counter() for name in names}
        first_text: dict[str, str] = {}
        for row in self._rows() if names else ():
            for name in names:
                kind = self._kind_of(row[name])
                counts[name][kind] += 1
                if kind == "text":
                    first_text.setdefault(name, row[name])
        kinds = {}
        for name, count in counts.items():
            found = count.keys() - {"missing"}
            if not found or found == {"int", "float"}:
                found = {"float"}
            kinds[name] = found.pop() if len(found) == 1 else "text"
            if count["float"] + count["array"] > count["text"] > 0:
                _log.warning(
                    "The column %r of %s is text, because it has a cell %r among its numbers. "
                    "Leave a cell empty if it has no value.",
                    name,
                    self.path,
                    first_text[name][:60],
                )
        return kinds

    def _kind_of(self, cell: str) -> str:
        if not cell:
            return "missing"
        if cell.lower() in ("true", "false"):
            return "bool"
        if cell[0] == "[":
            return "text" if _parse_array(cell) is None else "array"
        number = self._with_point(cell)
        kind = column_types.type_of(number)
        return "float" if kind == "text" and _OTHER_FLOAT.fullmatch(number) else kind

    def _with_point(self, cell: str) -> str:
        return cell.replace(",", ".") if self._decimal_comma else cell

    def _parse(self, cell: str, kind: str) -> Any:
        if not cell:
            return None
        if kind == "text":
            return csv_file.unguarded(cell)
        if cell.lower() in column_types.MISSING:
            return None
        if kind == "bool":
            return cell.lower() == "true"
        if kind == "array":
            return _parse_array(cell)
        return column_types.typed(self._with_point(cell), kind)


def _parse_array(cell: str) -> list[Any] | None:
    """Returns the numbers in a cell such as `[1, 2.5]` or numpy's `[1. 2.5]`, or else None."""
    if not re.fullmatch(r"[-+\d\s.,eE\[\]]+", cell):
        return None
    if "," not in cell:
        cell = _BARE_POINT.sub(".0", _GAP_BETWEEN_ITEMS.sub(",", cell))
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    return None


def cells_of(column: pa.ChunkedArray, name: str, path: str) -> Cells:
    """Returns a column's values as one array. A null or a NaN in a cell of its own is no value."""
    is_known = tables.is_known(column)
    if pa.types.is_floating(column.type):
        is_known = is_known & ~np.isnan(column.to_numpy(zero_copy_only=False))
    items = column.filter(is_known).combine_chunks()
    count = len(items)
    if not count:
        return Cells(is_known, np.zeros(0))
    if isinstance(items.type, pa.FixedShapeTensorType):
        return Cells(is_known, items.to_numpy_ndarray())
    shape = []
    while isinstance(items.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        lengths = compute.unique(compute.list_value_length(items)).to_pylist()
        if len(lengths) > 1 or not lengths[0]:
            found = " and ".join(map(str, lengths[:2]))
            raise _unusable(name, path, f"has lists of the length {found}")
        shape.append(lengths[0])
        items = items.flatten()
    kind = items.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    if not is_number and (shape or kind != pa.string()):
        raise _unusable(name, path, f"has values of the type {column.type}")
    if items.null_count:
        raise _unusable(name, path, "has a list with a null in it")
    return Cells(is_known, items.to_numpy(zero_copy_only=False).reshape(count, *shape))


def _unusable(name: str, path: str, problem: str) -> DataError:
    return DataError(
        f"The column {name!r} of {path} {problem}.\nA column holds numbers, texts, or arrays of "
        "numbers that all have one shape. To leave it out, name the others with --keep_columns."
    )
