"""The manifest as Parquet. Worker processes never import this: pyarrow would cost each 60 MB."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from beam_pipeline import storage
from beam_pipeline.dataset import derived_rows
from beam_pipeline.dataset.manifest import WRITTEN, ManifestRow
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import RESTORE, DataError, NotFoundError

ROWS_PER_FILE, _ROWS_PER_GROUP = 50_000, 5000
RECORDS = "records"
# The manifests of earlier releases lack this column.
_ADDED_LATER = "picture_checksums"

_TEXT, _NUMBER = pa.string(), pa.int64()
_PLACE = pa.struct([("size", _TEXT), ("shard", _TEXT), ("offset", _NUMBER), ("length", _NUMBER)])
_TYPES = {
    int: _NUMBER,
    int | None: _NUMBER,
    float | None: pa.float64(),
    Sequence[str]: pa.list_(_TEXT),
}
SCHEMA = pa.schema(
    [
        *((name, _TYPES.get(kind, _TEXT)) for name, kind in ManifestRow.__annotations__.items()),
        (RECORDS, pa.list_(_PLACE)),
    ]
)
# A dictionary would only slow down the columns whose values all differ.
_REPETITIVE = ["status", "reason", "split", "labels.list.element", "source_format", "record_keys"]
_REPETITIVE += ["change"]
_REPETITIVE += [f"{RECORDS}.list.element.{name}" for name in ("size", "shard")]


class ShardStarts(NamedTuple):
    """Where shards begin in the run of one split's records at one size."""

    size: str
    paths: list[str]
    starts: list[int]

    def places(self, first: int, lengths: Sequence[int]) -> pa.Array:
        """Of consecutive records, from the byte `first` on."""
        own = np.array(lengths, np.int64)
        offsets = first + np.cumsum(own) - own
        shards = np.searchsorted(self.starts, offsets, "right") - 1
        fields = (
            pa.repeat(self.size, len(own)),
            pa.array(self.paths, _TEXT).take(shards),
            offsets - np.array(self.starts, np.int64)[shards],
            own,
        )
        return pa.StructArray.from_arrays(fields, fields=list(_PLACE))


def as_table(columns: Sequence[Sequence[Any]], places: Sequence[pa.Array] = ()) -> pa.Table:
    """From the columns of `ManifestRow`, and for each size the places of the written rows."""
    arrays = [_array(values, field.type) for values, field in zip(columns, SCHEMA, strict=False)]
    return with_places(pa.table(arrays, ManifestRow._fields), places)


def of_rows(rows: Sequence[ManifestRow], places: Sequence[pa.Array] = ()) -> pa.Table:
    return as_table(list(zip(*rows, strict=True)), places)


def _array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if values.count(values[0]) == len(values) and kind == _TEXT and str(values[0]).isascii():
        return pa.repeat(pa.scalar(values[0], kind), len(values))
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # A file name need not be UTF-8.
        return pa.array(map(as_text, values), kind)


def as_text(value: Any) -> Any:
    """As the manifest and the records spell it."""
    if isinstance(value, list | tuple):
        return list(map(as_text, value))
    return value and value.encode(errors="backslashreplace").decode()


def as_list(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Several times faster than `to_pylist`, where it can be."""
    if column.type == _TEXT or (pa.types.is_integer(column.type) and not column.null_count):
        return column.to_numpy(zero_copy_only=False).tolist()
    return column.to_pylist()


def is_written(table: pa.Table) -> np.ndarray:
    return compute.equal(table["status"], WRITTEN).to_numpy()


def with_places(table: pa.Table, places: Sequence[pa.Array]) -> pa.Table:
    ends = np.cumsum(np.append(0, is_written(table) * len(places)), dtype=np.int32)
    values = pa.array([], _PLACE)
    if places:
        row_by_row = np.arange(ends[-1]).reshape(len(places), -1).T.ravel()
        values = pa.concat_arrays(places).take(row_by_row)
    columns = [table[name] for name in ManifestRow._fields]
    return pa.table([*columns, pa.ListArray.from_arrays(ends, values)], schema=SCHEMA)


def to_parquet(tables: Iterable[pa.Table]) -> bytes:
    """Only a row group is held at a time. The bytes do not depend on how the rows come."""
    sink = pa.BufferOutputStream()
    with parquet.ParquetWriter(
        sink,
        SCHEMA,
        compression="zstd",
        use_dictionary=_REPETITIVE,
        write_statistics=["status"],
        write_page_checksum=True,
    ) as writer:
        waiting = SCHEMA.empty_table()
        for table in tables:
            waiting = pa.concat_tables([waiting, table])
            while len(waiting) > _ROWS_PER_GROUP:
                writer.write_table(waiting[:_ROWS_PER_GROUP].combine_chunks())
                waiting = waiting[_ROWS_PER_GROUP:]
        writer.write_table(waiting.combine_chunks())
    return sink.getvalue().to_pybytes()


def read_manifest(
    folder: str, stats: Stats, columns: Sequence[str] = SCHEMA.names
) -> Iterator[pa.Table]:
    """In pieces that fit in memory. The written rows of a piece are consecutive in one split."""
    for name in stats.manifest:
        yield read_file(storage.join(folder, name), columns)
    if not stats.manifest:
        for rows, places in derived_rows.derive(folder, stats, ROWS_PER_FILE):
            yield of_rows(rows, [pa.array(each, _PLACE) for each in places]).select(columns)


def read_file(path: str, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
    wanted = pa.schema(map(SCHEMA.field, columns))
    try:
        file = parquet.ParquetFile(
            pa.BufferReader(storage.read(path)), page_checksum_verification=True
        )
        table = file.read(columns, use_threads=False)
        if _ADDED_LATER not in file.schema_arrow.names:
            table = table.append_column(_ADDED_LATER, pa.nulls(len(table), _TEXT))
        table = table.select(columns).cast(wanted)
        table.validate(full=True)
    except (NotFoundError, pa.ArrowException, OSError, KeyError, ValueError) as error:
        cause = "missing" if isinstance(error, NotFoundError) else "damaged"
        raise DataError(f"{path} is {cause}.\n{RESTORE}") from None
    return table
