"""The Parquet container, in the form that Hugging Face's `datasets` writes.

The row groups are small, so that single records can be read quickly.

Each page has a checksum, but the footer has none. So the footer is checked against the places that
repeat its information: its own second copy of the schema, and the list of the records' lengths.
"""

import base64
import functools
import io
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from beam_pipeline.dataset import example, framing, keys
from beam_pipeline.dataset.containers import (
    ReadRange,
    RecordKinds,
    ShardFormat,
    card,
    rows,
    tfrecord,
)
from beam_pipeline.dataset.containers.rows import IMAGE, ClassLabel, Row
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.storage.range_reader import RangeReader

# A row group ends when it reaches either of these limits.
_GROUP_ROWS = 100
_GROUP_BYTES = 2**20
# The key of Shardwright's own metadata in the footer. Its value is the image format, a space, and
# the length of each row as a framed TFRecord, packed as `_LENGTH_DTYPE` and encoded in Base64.
_METADATA_KEY = "shardwright"
_LENGTH_DTYPE = "<u4"
# How Hugging Face stores an image.
_IMAGE_STRUCT = pa.struct({"bytes": pa.binary(), "path": pa.string()})
# The exceptions that reading a damaged file can raise.
_DAMAGE_ERRORS = (
    pa.ArrowException,
    OSError,
    ValueError,
    LookupError,
    TypeError,
    ArithmeticError,
    AttributeError,
)
# Before version 18, pyarrow wrote a copy of each column's metadata after the column.
_MAX_BYTES_BETWEEN_COLUMNS = 256


def _column_types(kinds: RecordKinds) -> dict[str, Any]:
    """Returns the rows' columns, and `text`, which is where text-to-image trainers look."""
    types = rows.column_types(kinds)
    if keys.CAPTION in kinds.features and not kinds.is_older:
        types["text"] = "string"
    return types


def _arrow_type(column_type: Any) -> Any:
    """Returns the Arrow type in which a column, which may be nested, is stored."""
    if isinstance(column_type, dict):
        return pa.struct({name: _arrow_type(field) for name, field in column_type.items()})
    if isinstance(column_type, list):
        return pa.list_(_arrow_type(column_type[0]))
    if isinstance(column_type, ClassLabel):
        return pa.int64()
    if column_type == IMAGE:
        return _IMAGE_STRUCT
    return pa.type_for_alias(column_type)


def _hugging_face_type(column_type: Any) -> Any:
    """Returns a column's type in the JSON form of Hugging Face's `features`."""
    if isinstance(column_type, dict):
        return {name: _hugging_face_type(field) for name, field in column_type.items()}
    if isinstance(column_type, list):
        return {"feature": _hugging_face_type(column_type[0]), "_type": "Sequence"}
    if isinstance(column_type, ClassLabel):
        return {"names": column_type.names, "_type": "ClassLabel"}
    if column_type == IMAGE:
        return {"_type": "Image"}
    return {"dtype": column_type, "_type": "Value"}


def _write(file: IO[bytes], payloads: Iterable[bytes], kinds: RecordKinds) -> None:
    """Writes the payloads to `file` as a Parquet shard, with one row for each.

    The file's metadata holds the Hugging Face features, the image format and the records' lengths.
    """
    types = _column_types(kinds)
    class_numbers = rows.class_numbers(kinds.classes)
    metadata = {"huggingface": json.dumps({"info": {"features": _hugging_face_type(types)}})}
    schema = pa.schema(_arrow_type(types), metadata)
    lengths: list[int] = []
    # Without compression, dictionaries and statistics, the bytes are the same on every machine.
    # Encoded images would gain nothing from any of them.
    with parquet.ParquetWriter(
        file,
        schema,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for group in _group_payloads(payloads):
            lengths += [len(payload) + framing.OVERHEAD for payload in group]
            group_rows = [
                _wrap_images(rows.to_row(features, class_numbers, kinds.multi_label))
                for features in map(example.parse, group)
            ]
            for row in group_rows:
                row["text"] = rows.first_caption(row)
            writer.write_table(pa.Table.from_pylist(group_rows, schema))
        packed_lengths = base64.b64encode(np.array(lengths, _LENGTH_DTYPE).tobytes()).decode()
        writer.add_key_value_metadata({_METADATA_KEY: f"{kinds.image_format} {packed_lengths}"})


def _group_payloads(payloads: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yields the payloads of each row group."""
    group = []
    group_bytes = 0
    for payload in payloads:
        group.append(payload)
        group_bytes += len(payload)
        if group_bytes >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
            yield group
            group = []
            group_bytes = 0
    if group:
        yield group


def _wrap_images(row: Row) -> Row:
    """Puts the bytes of each image and mask into an `_IMAGE_STRUCT`, and returns the same row."""
    row["image"] = {"bytes": row["image"], "path": row["id"]}
    if row["class_mask"]:
        row["class_mask"] = {"bytes": row["class_mask"]}
    row["objects"]["mask"] = [{"bytes": png} for png in row["objects"]["mask"]]
    return row


def _unwrap_images(row: Row) -> Row:
    """Undoes `_wrap_images` on a row that was read from a file, and returns the same row."""
    for name in ("image", "class_mask"):
        struct = row.get(name)
        row[name] = struct["bytes"] if struct else struct
    if "mask" in row.get("objects", ()):
        row["objects"]["mask"] = [mask["bytes"] for mask in row["objects"]["mask"]]
    return row


class _RowFile:
    """The `RowFile` of a Parquet shard."""

    def __init__(self, read: ReadRange, size: int) -> None:
        self._read = read
        self._size = size
        try:
            file = parquet.ParquetFile(RangeReader(read, size))
            self.metadata = file.metadata
            key_values = self.metadata.metadata
            self._image_format, packed_lengths = key_values[_METADATA_KEY.encode()].decode().split()
            framed_lengths = np.frombuffer(base64.b64decode(packed_lengths), _LENGTH_DTYPE)
            self.lengths = framed_lengths.astype(np.int64) - framing.OVERHEAD
            groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
            # The index of each group's first row, followed by the number of rows.
            self._group_starts = np.cumsum([0, *(group.num_rows for group in groups)])
            schema_bytes = base64.b64decode(key_values[b"ARROW:schema"])
            second_schema = pa.ipc.read_schema(pa.py_buffer(schema_bytes))
            is_consistent = (
                file.schema_arrow.equals(second_schema)
                and self._image_format in ("jpeg", "png")
                and self._group_starts[-1] == len(self.lengths)
                and all(0 < group.total_byte_size < size for group in groups)
            )
        except _DAMAGE_ERRORS:
            is_consistent = False
        if not is_consistent:
            raise FramingError("its footer cannot be read")

    def read_rows(self, start: int, stop: int) -> list[bytes]:
        """Returns the payloads that are rebuilt from the rows from `start` up to `stop`.

        Raises `FramingError` if the rows are damaged, or do not give the recorded lengths.
        """
        payloads = []
        try:
            first_group = self._group_starts.searchsorted(start, "right") - 1
            stop_group = self._group_starts.searchsorted(stop)
            for group in range(first_group, stop_group):
                start_in_group = max(start - self._group_starts[group], 0)
                stop_in_group = stop - self._group_starts[group]
                table = _read_group_cached(self, group)
                for row in table.slice(start_in_group, stop_in_group - start_in_group).to_pylist():
                    features = rows.to_features(_unwrap_images(row), self._image_format)
                    payloads.append(example.serialize(features))
        except _DAMAGE_ERRORS:
            payloads = []  # The check below reports this.
        if list(map(len, payloads)) != self.lengths[start:stop].tolist():
            raise FramingError(f"its rows from {start + 1:,} on cannot be read")
        return payloads

    def read_group(self, number: int) -> Any:
        """Reads one row group in one request, and returns it as a validated table."""
        group = self.metadata.row_group(number)
        # Nothing is compressed, so a buffer of this size is filled once and holds every column.
        buffer_size = group.total_byte_size + group.num_columns * _MAX_BYTES_BETWEEN_COLUMNS
        stream = io.BufferedReader(RangeReader(self._read, self._size), buffer_size)
        file = parquet.ParquetFile(stream, metadata=self.metadata, page_checksum_verification=True)
        table = file.read_row_group(number, use_threads=False)
        table.validate(full=True)
        # This check must come after the read, because pyarrow's `column` aborts the whole process
        # if the metadata is invalid.
        previous_end = 0
        for column in map(group.column, range(group.num_columns)):
            if column.data_page_offset < previous_end:
                raise ValueError("the columns overlap")
            previous_end = column.data_page_offset + column.total_compressed_size
        return table


# All open files share this one cache, so its memory does not grow with the number of shards.
_read_group_cached = functools.lru_cache(maxsize=16)(_RowFile.read_group)


def _side_files(stats: Stats) -> dict[str, str]:
    return card.side_files(stats, _column_types(RecordKinds.of(stats)))


FORMAT = ShardFormat(
    framing=tfrecord.FRAMING,
    side_files=_side_files,
    write=_write,
    open_rows=_RowFile,
    declares=_column_types,
)
