"""Provides general operations on Arrow tables and columns.

`dataset.manifest` defines the columns of the tables that travel through the pipeline.

A file name need not be UTF-8, and Python then keeps its bytes as surrogates. Arrow does not check
the bytes of a text column, so `array` and `values` pass such names through unchanged. They must be
`escaped` before they are published, or compared with what was published.
"""

import io
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import zstandard
from pyarrow import compute

Column: TypeAlias = pa.Array | pa.ChunkedArray

# From this many rows on, it pays to set all-null columns aside before an operation.
_MIN_ROWS_TO_SKIP_NULL_COLUMNS = 3000
# Up to this many columns are set one by one. For more, it is faster to build a new table.
_MAX_COLUMNS_SET_ONE_BY_ONE = 4
# `as_key` puts these ASCII control characters between the items of a list, and between columns.
_ITEM_SEPARATOR = "\x1f"
_COLUMN_SEPARATOR = "\x1e"
# 2**64 divided by the golden ratio, the usual factor for multiplicative hashing.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


def array(items: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Returns Python values as a column of this type."""
    try:
        return pa.array(items, kind)
    except UnicodeEncodeError:
        # Arrow refuses surrogates in text, so the column is built as bytes and viewed as text.
        encoded = _convert_nested(items, str, _bytes_if_not_utf8)
        return pa.array(encoded, _with_bytes_for_text(kind)).view(kind)


def _bytes_if_not_utf8(text: str) -> str | bytes:
    return text if text == as_text(text) else text.encode(errors="surrogatepass")


def values(column: Column) -> list[Any]:
    """Returns a column as Python values."""
    is_whole_numbers = pa.types.is_integer(column.type) and not column.null_count
    try:
        if column.type == pa.string() or is_whole_numbers:
            # This is several times faster than `to_pylist`.
            return column.to_numpy(zero_copy_only=False).tolist()
        return column.to_pylist()
    except (UnicodeDecodeError, pa.ArrowException):
        encoded = column.cast(_with_bytes_for_text(column.type)).to_pylist()
        return _convert_nested(encoded, bytes, lambda data: data.decode(errors="surrogatepass"))


def dicts(table: pa.Table) -> list[dict[str, Any]]:
    """Returns each row as a dict."""
    rows = zip(*map(values, table.columns), strict=True)
    return [dict(zip(table.column_names, row, strict=True)) for row in rows]


def as_text(value: Any) -> Any:
    """Returns a string, or nested strings, with a backslash escape for each non-UTF-8 byte."""
    return _convert_nested(value, str, lambda text: text.encode(errors="backslashreplace").decode())


def escaped(column: Column) -> Column:
    """Returns a column with its non-UTF-8 bytes escaped, as the manifest and records store it."""
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return pa.array(as_text(values(column)), column.type)
    return column


def _convert_nested(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Returns `value` with `convert` applied to each item of the type `kind`.

    Items are found at any depth of lists, tuples and dicts.
    """
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return dict(_convert_nested(list(value.items()), kind, convert))
    if isinstance(value, list | tuple):
        return type(value)(_convert_nested(item, kind, convert) for item in value)
    return value


def _with_bytes_for_text(kind: pa.DataType) -> pa.DataType:
    """Returns the same Arrow type with binary in place of string, also inside nested types."""
    if pa.types.is_map(kind):
        return pa.map_(pa.binary(), kind.item_type)
    if pa.types.is_list(kind):
        return pa.list_(_with_bytes_for_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_bytes_for_text(field.type) for field in kind})
    return pa.binary() if kind == pa.string() else kind


def as_bytes(column: Column) -> np.ndarray:
    """Returns a string column as a numpy array of `bytes` objects. A null becomes empty."""
    return column.cast(pa.binary()).fill_null(b"").to_numpy(zero_copy_only=False)


def numbers(column: Column) -> np.ndarray:
    """Returns an integer column as a numpy array. A null becomes 0."""
    if column.null_count:
        column = column.fill_null(0)
    return column.to_numpy(zero_copy_only=False)


def mask(column: Column) -> np.ndarray:
    """Returns a boolean column as a numpy array. A null becomes False."""
    if column.null_count:
        column = column.fill_null(False)
    return column.to_numpy(zero_copy_only=False)


def is_known(column: Column) -> np.ndarray:
    """Returns a boolean array that is True where the column is not null."""
    if column.null_count in (0, len(column)):
        return np.full(len(column), not column.null_count)
    return column.is_valid().to_numpy(zero_copy_only=False)


def is_in(column: Column, wanted: Iterable[str | None]) -> np.ndarray:
    """Returns a boolean array that is True where a string is in `wanted`. None matches a null."""
    return mask(compute.is_in(column, array(list(wanted), pa.string())))


def are_equal(first: Column, second: Column) -> np.ndarray:
    """Returns a boolean for each row that says whether the two columns are equal there.

    The columns hold strings, or lists of strings. Two nulls are equal.
    """
    first = escaped(as_key(first))
    second = escaped(as_key(second))
    is_equal = mask(compute.equal(first, second))
    are_both_null = ~(is_known(first) | is_known(second))
    return is_equal | are_both_null


def as_key(*columns: Column) -> Column:
    """Returns a column that joins each row's values into one string, to compare or hash rows by.

    With a single column, a null stays null. With several, a null counts as an empty string.
    """
    texts = []
    for column in columns:
        if pa.types.is_list(column.type):
            texts.append(compute.binary_join(column, _ITEM_SEPARATOR))
        else:
            texts.append(column.cast(pa.string()))
    if len(texts) == 1:
        return texts[0]
    return compute.binary_join_element_wise(*texts, _COLUMN_SEPARATOR, null_handling="replace")


def codes(column: Column) -> tuple[np.ndarray, list[Any]]:
    """Returns each row's index into the column's distinct values, and those distinct values."""
    distinct = compute.unique(column)
    return numbers(compute.index_in(column, distinct)).astype(np.int64), values(distinct)


def sorted_codes(column: Column) -> np.ndarray:
    """Returns each row's index among the column's sorted, distinct values. A null gives -1.

    It takes far less memory than `codes` if most values are distinct.
    """
    # Older versions of Arrow cannot rank an empty column.
    if not len(column):
        return np.zeros(0, np.int64)
    ranks = compute.rank(column, tiebreaker="dense").to_numpy().astype(np.int64)
    return np.where(is_known(column), ranks - 1, -1)


def counts(column: Column) -> dict[Any, int]:
    """Returns how often each value occurs in a column."""
    value_counts = compute.value_counts(column)
    return dict(zip(*map(values, value_counts.flatten()), strict=True))


def find(column: Column, among: Column) -> np.ndarray:
    """Returns for each string the index of its first occurrence in `among`, or -1 if it has none.

    Nulls match nothing.
    """
    indices = compute.index_in(escaped(column), escaped(among), skip_nulls=True)
    return indices.fill_null(-1).to_numpy(zero_copy_only=False).astype(np.int64)


def take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Returns the rows at these indices. The index -1 gives a row of nulls."""
    indices = pa.array(rows, mask=rows < 0)
    taken = _drop_null_columns(table).take(indices)
    return _restore_null_columns(taken, table.schema, len(rows))


def take_in_order(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Returns the rows at these ascending indices. Unlike `take`, it allows over 2 GB of text."""
    is_wanted = np.zeros(len(table), bool)
    is_wanted[rows] = True
    return table.filter(is_wanted)


def keep(table: pa.Table, wanted: np.ndarray) -> pa.Table:
    """Returns the rows for which the boolean array `wanted` is True."""
    return table if wanted.all() else take(table, np.flatnonzero(wanted))


def _drop_null_columns(table: pa.Table) -> pa.Table:
    """Returns a large table without its all-null columns, and a small table unchanged.

    At most stages, most columns hold only nulls, and Arrow would spend time on each of them.
    """
    length = len(table)
    if length < _MIN_ROWS_TO_SKIP_NULL_COLUMNS:
        return table
    indices = [index for index, column in enumerate(table.columns) if column.null_count < length]
    # At least one column stays, so that the table keeps its length.
    return table.select(indices or [0])


def _restore_null_columns(table: pa.Table, schema: pa.Schema, length: int) -> pa.Table:
    """Returns the table with an all-null column for each field of `schema` that it lacks."""
    if table.num_columns == len(schema):
        return table
    columns = dict(zip(table.column_names, table.columns, strict=True))
    fields = zip(schema.names, schema.types, strict=True)
    arrays = [columns[name] if name in columns else pa.nulls(length, kind) for name, kind in fields]
    return pa.Table.from_arrays(arrays, schema=schema)


def with_columns(table: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """Returns the table with these columns added. A column of the same name is replaced."""
    if len(columns) > _MAX_COLUMNS_SET_ONE_BY_ONE:
        existing = dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(existing | dict(columns))
    for name, column in columns.items():
        if isinstance(column, np.ndarray):
            column = pa.array(column)
        index = table.schema.get_field_index(name)
        if index < 0:
            table = table.append_column(name, column)
        else:
            table = table.set_column(index, name, column)
    return table


def set_where(table: pa.Table, where: np.ndarray, **columns: Any) -> pa.Table:
    """Returns the table with new values in the rows where the boolean array `where` is True.

    Each keyword names a column, and gives either one value or a whole column to take values from.
    """
    if not where.any():
        return table
    condition = pa.array(where)
    changed = {}
    for name, new in columns.items():
        if not isinstance(new, Column):
            new = pa.scalar(new, table[name].type)
        changed[name] = compute.if_else(condition, new, table[name])
    return with_columns(table, changed)


def choose(where: np.ndarray, chosen: pa.Table, others: pa.Table) -> pa.Table:
    """Returns each row from `chosen` where `where` is True, and otherwise from `others`."""
    if not where.any():
        return others
    # In the concatenated table, the rows of `chosen` come after all rows of `others`.
    offsets = np.where(where, len(where), 0)
    return take(concat([others, chosen]), np.arange(len(where)) + offsets)


def with_prefix(table: pa.Table, prefix: str) -> dict[str, Column]:
    """Returns a table's columns by their prefixed names, ready to be added to another table."""
    return {prefix + name: table[name] for name in table.column_names}


def select_prefixed(table: pa.Table, prefix: str) -> pa.Table:
    """Returns the columns whose names start with `prefix`, with the prefix removed."""
    names = [name for name in table.column_names if name.startswith(prefix)]
    return table.select(names).rename_columns([name.removeprefix(prefix) for name in names])


def concat(tables: Iterable[pa.Table]) -> pa.Table:
    """Returns the tables joined end to end. A column that only some have is null for the others."""
    joined = pa.concat_tables(list(tables), promote_options="default")
    contiguous = _drop_null_columns(joined).combine_chunks()
    return _restore_null_columns(contiguous, joined.schema, len(joined))


def group_rows(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each distinct key, in ascending order, with the indices of the rows that have it."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def partition(table: pa.Table, keys: np.ndarray) -> Iterator[tuple[int, pa.Table]]:
    """Yields each distinct key, in ascending order, with a table of the rows that have it."""
    groups = list(group_rows(keys))
    if len(groups) > 1:
        table = take(table, np.concatenate([rows for _, rows in groups]))
    start = 0
    for key, rows in groups:
        yield key, table.slice(start, len(rows))
        start += len(rows)


def quick_hashes(column: Column, seed: int = 0) -> np.ndarray:
    """Returns a fast 32-bit hash of each string, which is the same on every worker.

    These hashes must not decide anything about the records that are written. `sample.hashing` has
    the hashes that may.
    """
    checksums = np.fromiter(map(zlib.crc32, as_bytes(escaped(column))), np.uint64, len(column))
    # The checksums of similar names are related, and multiplying mixes them.
    mixed = (checksums + np.uint64(seed % 2**32)) * np.uint64(_HASH_MULTIPLIER)
    return (mixed >> np.uint64(32)).astype(np.int64)


def partition_by_hash(
    table: pa.Table, column: Column, buckets: int
) -> Iterator[tuple[int, pa.Table]]:
    """Yields (bucket number, rows) pairs, where rows that are equal in `column` share a bucket."""
    keys = quick_hashes(column) % buckets if buckets > 1 else np.zeros(len(table), int)
    return partition(table, keys)


def to_bytes(table: pa.Table) -> bytes:
    """Returns a table's serialized schema, followed by its columns in Arrow's stream format.

    The all-null columns of a large table are left out, and `from_bytes` restores them.
    """
    sink = pa.BufferOutputStream()
    non_null = _drop_null_columns(table)
    sink.write(table.schema.serialize())
    with pa.ipc.new_stream(sink, non_null.schema) as writer:
        writer.write_table(non_null)
    return sink.getvalue().to_pybytes()


def from_bytes(data: bytes) -> pa.Table:
    """Returns the table that `to_bytes` serialized."""
    source = pa.BufferReader(data)
    schema = pa.ipc.read_schema(pa.ipc.read_message(source))
    non_null = pa.ipc.open_stream(source).read_all()
    return _restore_null_columns(non_null, schema, len(non_null))


class _Pickler(pickle.Pickler):
    """A pickler that serializes tables with `to_bytes`.

    Arrow's own pickling would store a whole table for a slice of it, and each column separately.
    """

    dispatch_table = {pa.Table: lambda table: (from_bytes, (to_bytes(table),))}  # noqa: RUF012


def pack(value: Any) -> bytes:
    """Returns any value, which may hold tables, pickled and compressed for another worker."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return zstandard.compress(buffer.getbuffer(), 1)


def unpack(data: bytes) -> Any:
    """Returns the value that `pack` packed."""
    return pickle.loads(zstandard.decompress(data))
