"""General operations on Arrow tables. `dataset.manifest` says which columns ours have.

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
_FEWEST_ROWS_TO_THIN, _FEW_COLUMNS = 3000, 4


def array(items: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Returns Python values as a column of this type."""
    try:
        return pa.array(items, kind)
    except UnicodeEncodeError:
        return pa.array(_convert(items, str, _for_arrow), _with_bytes_for_text(kind)).view(kind)


def _for_arrow(text: str) -> str | bytes:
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
        return _convert(encoded, bytes, lambda data: data.decode(errors="surrogatepass"))


def dicts(table: pa.Table) -> list[dict[str, Any]]:
    """Returns each row as a dict."""
    rows = zip(*map(values, table.columns), strict=True)
    return [dict(zip(table.column_names, row, strict=True)) for row in rows]


def as_text(value: Any) -> Any:
    """Returns a text, or a list of them, with an escape for each byte that is not UTF-8."""
    return _convert(value, str, lambda text: text.encode(errors="backslashreplace").decode())


def escaped(column: Column) -> Column:
    """Returns a column as the manifest and the records spell it."""
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return pa.array(as_text(values(column)), column.type)
    return column


def _convert(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Converts each value of one type, however deep it lies in lists and dicts."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return dict(_convert(list(value.items()), kind, convert))
    if isinstance(value, list | tuple):
        return type(value)(_convert(each, kind, convert) for each in value)
    return value


def _with_bytes_for_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_map(kind):
        return pa.map_(pa.binary(), kind.item_type)
    if pa.types.is_list(kind):
        return pa.list_(_with_bytes_for_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_bytes_for_text(field.type) for field in kind})
    return pa.binary() if kind == pa.string() else kind


def as_bytes(column: Column) -> np.ndarray:
    """Returns each text of a column as bytes. A null becomes empty."""
    return column.cast(pa.binary()).fill_null(b"").to_numpy(zero_copy_only=False)


def numbers(column: Column) -> np.ndarray:
    """Returns a column of whole numbers for numpy. A null becomes 0."""
    return (column.fill_null(0) if column.null_count else column).to_numpy(zero_copy_only=False)


def mask(column: Column) -> np.ndarray:
    """Returns a column of booleans for numpy. A null becomes False."""
    return (column.fill_null(False) if column.null_count else column).to_numpy(zero_copy_only=False)


def is_known(column: Column) -> np.ndarray:
    """Returns which values are not null."""
    if column.null_count in (0, len(column)):
        return np.full(len(column), not column.null_count)
    return column.is_valid().to_numpy(zero_copy_only=False)


def is_in(column: Column, wanted: Iterable[str | None]) -> np.ndarray:
    """Returns which texts are among the wanted ones."""
    return mask(compute.is_in(column, array(list(wanted), pa.string())))


def are_equal(first: Column, second: Column) -> np.ndarray:
    """Compares two columns of texts, or of lists of texts, row by row. Two nulls are equal."""
    first, second = (escaped(as_key(column)) for column in (first, second))
    return mask(compute.equal(first, second)) | ~(is_known(first) | is_known(second))


def as_key(*columns: Column) -> Column:
    """Joins columns into one text for each row, so that they can be compared or hashed."""
    texts = [
        compute.binary_join(column, "\x1f")
        if pa.types.is_list(column.type)
        else column.cast(pa.string())
        for column in columns
    ]
    if len(texts) == 1:
        return texts[0]
    return compute.binary_join_element_wise(*texts, "\x1e", null_handling="replace")


def codes(column: Column) -> tuple[np.ndarray, list[Any]]:
    """Numbers the different values of a column. Returns each row's number, and the values."""
    distinct = compute.unique(column)
    return numbers(compute.index_in(column, distinct)).astype(np.int64), values(distinct)


def counts(column: Column) -> dict[Any, int]:
    """Returns how often each value occurs in a column."""
    counted = compute.value_counts(column)
    return dict(zip(*map(values, counted.flatten()), strict=True))


def find(column: Column, among: Column) -> np.ndarray:
    """Returns the first row of `among` that has each text, or -1. Nulls match nothing."""
    found = compute.index_in(escaped(column), escaped(among), skip_nulls=True)
    return found.fill_null(-1).to_numpy(zero_copy_only=False).astype(np.int64)


def take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Returns the rows with these numbers. For -1, that is a row of nulls."""
    numbers = pa.array(rows, mask=rows < 0)
    return _with_nulls(_without_nulls(table).take(numbers), table.schema, len(rows))


def keep(table: pa.Table, wanted: np.ndarray) -> pa.Table:
    """Returns the wanted rows."""
    return table if wanted.all() else take(table, np.flatnonzero(wanted))


def _without_nulls(table: pa.Table) -> pa.Table:
    """Most columns hold only nulls at most times, and Arrow would go through each of those."""
    length = len(table)
    if length < _FEWEST_ROWS_TO_THIN:
        return table
    return table.select(
        [n for n, column in enumerate(table.columns) if column.null_count < length] or [0]
    )


def _with_nulls(table: pa.Table, schema: pa.Schema, length: int) -> pa.Table:
    if table.num_columns == len(schema):
        return table
    columns = dict(zip(table.column_names, table.columns, strict=True))
    pairs = zip(schema.names, schema.types, strict=True)
    made = [columns[name] if name in columns else pa.nulls(length, kind) for name, kind in pairs]
    return pa.Table.from_arrays(made, schema=schema)


def with_columns(table: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """Returns the table with these columns added, or put in place of those of the same name."""
    if len(columns) > _FEW_COLUMNS:
        return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | dict(columns))
    for name, column in columns.items():
        column = pa.array(column) if isinstance(column, np.ndarray) else column
        if (place := table.schema.get_field_index(name)) < 0:
            table = table.append_column(name, column)
        else:
            table = table.set_column(place, name, column)
    return table


def set_where(table: pa.Table, where: np.ndarray, **columns: Any) -> pa.Table:
    """Returns the table with new values in some rows. Each is one value, or a whole column."""
    if not where.any():
        return table
    condition, changed = pa.array(where), {}
    for name, new in columns.items():
        if not isinstance(new, Column):
            new = pa.scalar(new, table[name].type)
        changed[name] = compute.if_else(condition, new, table[name])
    return with_columns(table, changed)


def choose(where: np.ndarray, chosen: pa.Table, others: pa.Table) -> pa.Table:
    """Returns each row from `chosen` if `where` says so, and else from `others`."""
    if not where.any():
        return others
    return take(concat([others, chosen]), np.arange(len(where)) + len(where) * where)


def with_prefix(table: pa.Table, prefix: str) -> dict[str, Column]:
    """Returns a table's columns under longer names, so that they can join another table."""
    return {prefix + name: table[name] for name in table.column_names}


def section(table: pa.Table, prefix: str) -> pa.Table:
    """Returns the columns that `with_prefix` added, under their own names."""
    names = [name for name in table.column_names if name.startswith(prefix)]
    return table.select(names).rename_columns([name.removeprefix(prefix) for name in names])


def concat(tables: Iterable[pa.Table]) -> pa.Table:
    """Joins tables end to end. A column that only some of them have is null for the others."""
    joined = pa.concat_tables(list(tables), promote_options="default")
    return _with_nulls(_without_nulls(joined).combine_chunks(), joined.schema, len(joined))


def group_rows(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each different key, in order, with the numbers of the rows that have it."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def partition(table: pa.Table, keys: np.ndarray) -> Iterator[tuple[int, pa.Table]]:
    """Yields each different key, in order, with the rows that have it."""
    groups = list(group_rows(keys))
    if len(groups) > 1:
        table = take(table, np.concatenate([rows for _, rows in groups]))
    start = 0
    for key, rows in groups:
        yield key, table.slice(start, len(rows))
        start += len(rows)


def quick_hashes(column: Column, seed: int = 0) -> np.ndarray:
    """Returns 32 bits for each text, the same on every worker. They may decide no record."""
    checksums = np.fromiter(map(zlib.crc32, as_bytes(escaped(column))), np.uint64, len(column))
    # The checksums of similar names are related, and multiplying mixes them.
    mixed = (checksums + np.uint64(seed % 2**32)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(32)).astype(np.int64)


def by_hash(table: pa.Table, column: Column, buckets: int) -> Iterator[tuple[int, pa.Table]]:
    """Divides rows among buckets, so that those with the same text in a column meet."""
    keys = quick_hashes(column) % buckets if buckets > 1 else np.zeros(len(table), int)
    return partition(table, keys)


def to_bytes(table: pa.Table) -> bytes:
    """Returns a table's schema, and then its columns that hold values, in Arrow's stream format."""
    sink, filled = pa.BufferOutputStream(), _without_nulls(table)
    sink.write(table.schema.serialize())
    with pa.ipc.new_stream(sink, filled.schema) as writer:
        writer.write_table(filled)
    return sink.getvalue().to_pybytes()


def from_bytes(data: bytes) -> pa.Table:
    source = pa.BufferReader(data)
    schema = pa.ipc.read_schema(pa.ipc.read_message(source))
    filled = pa.ipc.open_stream(source).read_all()
    return _with_nulls(filled, schema, len(filled))


class _Pickler(pickle.Pickler):
    # Arrow's own way would pickle all of a table for a slice of it, and each column on its own.
    dispatch_table = {pa.Table: lambda table: (from_bytes, (to_bytes(table),))}  # noqa: RUF012


def pack(value: Any) -> bytes:
    """Returns any value, which may hold tables, as compressed bytes for another worker."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return zstandard.compress(buffer.getbuffer(), 1)


def unpack(data: bytes) -> Any:
    return pickle.loads(zstandard.decompress(data))
