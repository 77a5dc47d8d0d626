"""Reads and writes the manifest's Parquet files."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import derived_rows, keys, manifest, migration
from beam_pipeline.dataset.manifest import PLACE, SCHEMA
from beam_pipeline.dataset.stats import Feature, Stats
from beam_pipeline.errors import RESTORE, DataError, NotFoundError
from beam_pipeline.sample import column_types, tables

ROWS_PER_FILE, _ROWS_PER_GROUP = 50_000, 5000
# A dictionary would only slow down the columns whose values all differ.
_REPETITIVE = ["status", "reason", "split", "source_format", "record_keys", "change"]
_REPETITIVE += ["labels.list.element", "object_labels.list.element", "stat_counts.key_value.key"]
_REPETITIVE += ["records.list.element.size", "records.list.element.shard"]
_TYPE_NAMES = {"int64": "int", "float": "float", "bytes": "text"}
_ARROW_TYPES = {"int": pa.int64(), "float": pa.float64()}


class ShardStarts(NamedTuple):
    """Where shards begin in the run of one split's records at one size."""

    size: str
    paths: list[str]
    starts: list[int]

    def places(self, first: int, lengths: Sequence[int] | np.ndarray) -> pa.Array:
        """Returns the places of consecutive records, from the byte `first` on."""
        own = np.array(lengths, np.int64)
        offsets = first + np.cumsum(own) - own
        shards = np.searchsorted(self.starts, offsets, "right") - 1
        fields = (
            pa.repeat(self.size, len(own)),
            pa.array(self.paths, pa.string()).take(shards),
            offsets - np.array(self.starts, np.int64)[shards],
            own,
        )
        return pa.StructArray.from_arrays(fields, fields=list(PLACE))


def with_places(rows: pa.Table, places: Sequence[pa.Array]) -> pa.Table:
    """Fills in `records`. For each size, `places` has those of the written rows."""
    ends = np.cumsum(np.append(0, manifest.is_written(rows) * len(places)), dtype=np.int32)
    values = pa.array([], PLACE)
    if places:
        row_by_row = np.arange(ends[-1]).reshape(len(places), -1).T.ravel()
        values = pa.concat_arrays(places).take(row_by_row)
    return tables.with_columns(rows, {"records": pa.ListArray.from_arrays(ends, values)})


def column_types_of(features: Mapping[str, Feature]) -> dict[str, str]:
    """Returns the type of each user's column that records with these features have, by its name."""
    return {
        key.removeprefix(keys.COLUMN_PREFIX): _TYPE_NAMES[feature.dtype]
        for key, feature in features.items()
        if key.startswith(keys.COLUMN_PREFIX)
    }


def to_parquet(pieces: Iterable[pa.Table], user_columns: Mapping[str, str]) -> bytes:
    """Returns one file of the manifest. `user_columns` has each one's type, by its name.

    Only a row group is held at a time. The bytes do not depend on how the rows come.
    """
    from pyarrow import parquet  # Worker processes are spared it.

    waiting = _as_published(SCHEMA.empty_table(), user_columns)
    sink = pa.BufferOutputStream()
    with parquet.ParquetWriter(
        sink,
        waiting.schema,
        compression="zstd",
        use_dictionary=_REPETITIVE,
        write_statistics=["status"],
        write_page_checksum=True,
    ) as writer:
        for rows in pieces:
            waiting = pa.concat_tables([waiting, _as_published(rows, user_columns)])
            while len(waiting) > _ROWS_PER_GROUP:
                writer.write_table(waiting[:_ROWS_PER_GROUP].combine_chunks())
                waiting = waiting[_ROWS_PER_GROUP:]
        writer.write_table(waiting.combine_chunks())
    return sink.getvalue().to_pybytes()


def _as_published(rows: pa.Table, user_columns: Mapping[str, str]) -> pa.Table:
    columns = {field.name: rows[field.name].cast(field.type) for field in SCHEMA}
    for name, type_name in user_columns.items():
        key = keys.COLUMN_PREFIX + name
        texts = rows[key] if key in rows.column_names else pa.nulls(len(rows), pa.string())
        columns[key if manifest.clashes(name) else name] = _typed(texts, type_name)
    return pa.table({name: tables.escaped(column) for name, column in columns.items()})


def _typed(texts: tables.Column, type_name: str) -> tables.Column:
    if type_name not in _ARROW_TYPES:
        return texts

    def number(text: str | None) -> Any:
        # An image that was dropped with its class had no say in the column's type.
        with contextlib.suppress(ValueError):
            return column_types.typed(text, type_name) if text else None
        return None

    return pa.array(map(number, tables.values(texts)), _ARROW_TYPES[type_name])


def read_manifest(
    folder: str,
    stats: Stats,
    columns: Sequence[str] | None = None,
    *,
    files: Sequence[str] | None = None,
    complete: Collection[str] = (),
) -> Iterator[pa.Table]:
    """Yields the rows of any data set in today's schema, in pieces that fit in memory.

    The written rows of a piece are consecutive in one split.

    Args:
        columns: Those to read. The default is all of them, the user's included.
        files: One of `independent_pieces`, to read only that.
        complete: Columns that are worth reading the shards for, where the manifest lacks them.
    """
    pieces: Iterator[pa.Table]
    if stats.manifest:
        names = stats.manifest if files is None else files
        pieces = (_read_rows(folder, name, stats, columns, complete) for name in names)
    else:
        pieces = derived_rows.derive(folder, stats, ROWS_PER_FILE, complete)
    for rows in pieces:
        yield rows if columns is None else rows.select(columns)


def independent_pieces(stats: Stats) -> list[list[str]]:
    """Returns lists of the manifest's files that can be read at the same time."""
    return [[name] for name in stats.manifest] or [[]]


def _read_rows(
    folder: str, name: str, stats: Stats, columns: Sequence[str] | None, complete: Collection[str]
) -> pa.Table:
    from pyarrow import parquet

    path = storage.join(folder, name)
    # Completing a column takes others, such as the places of the records.
    needed = None if complete or migration.is_needed(stats) else columns
    with _reporting_damage(path):
        file = parquet.ParquetFile(
            pa.BufferReader(storage.read(path)), page_checksum_verification=True
        )
        rows = file.read(needed, use_threads=False)
        rows.validate(full=True)
        rows = migration.upgraded(rows, folder, stats, complete)
        ours = {name: rows[name].cast(manifest.type_of(name)) for name in needed or SCHEMA.names}
    for name in rows.column_names:
        if name not in ours:
            key = keys.COLUMN_PREFIX + name.removeprefix(keys.COLUMN_PREFIX)
            ours[key] = rows[name].cast(pa.string())
    return derived_rows.completed(pa.table(ours), folder, stats, complete)


@contextlib.contextmanager
def _reporting_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (NotFoundError, pa.ArrowException, OSError, KeyError, ValueError) as error:
        cause = "missing" if isinstance(error, NotFoundError) else "damaged"
        raise DataError(f"{path} is {cause}.\n{RESTORE}") from None
