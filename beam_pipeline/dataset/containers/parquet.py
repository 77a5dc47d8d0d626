"""Parquet as Hugging Face's `datasets` writes it, in row groups small enough to read at random.

Each page has a checksum, but the footer has none. So what the footer says is compared with
whatever else says the same: its second copy of the schema, and the lengths of the rows' frames.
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

from beam_pipeline.dataset import example, framing
from beam_pipeline.dataset.containers import Read, RecordKinds, ShardFormat, card, rows, tfrecord
from beam_pipeline.dataset.containers.rows import IMAGE, ClassLabel, Row
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.storage.range_reader import RangeReader

_MOST_ROWS, _GROUP_BYTES = 100, 2**20
# In the footer: the image format, and the length of each row's frame.
_OURS = "shardwright"
_PICTURE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_FAILURES = (
    pa.ArrowException,
    OSError,
    ValueError,
    LookupError,
    TypeError,
    ArithmeticError,
    AttributeError,
)
# Before version 18, pyarrow wrote a copy of each column's metadata after the column.
_MOST_BYTES_BETWEEN_COLUMNS = 256


def _arrow(kind: Any) -> Any:
    if isinstance(kind, dict):
        return pa.struct({name: _arrow(each) for name, each in kind.items()})
    if isinstance(kind, list):
        return pa.list_(_arrow(kind[0]))
    if isinstance(kind, ClassLabel):
        return pa.int64()
    return _PICTURE if kind == IMAGE else pa.type_for_alias(kind)


def _declared(kind: Any) -> Any:
    if isinstance(kind, dict):
        return {name: _declared(each) for name, each in kind.items()}
    if isinstance(kind, list):
        return {"feature": _declared(kind[0]), "_type": "Sequence"}
    if isinstance(kind, ClassLabel):
        return {"names": kind.names, "_type": "ClassLabel"}
    return {"_type": "Image"} if kind == IMAGE else {"dtype": kind, "_type": "Value"}


def _write(file: IO[bytes], payloads: Iterable[bytes], kinds: RecordKinds) -> None:
    types, classes, lengths = rows.types(kinds), rows.class_numbers(kinds.classes), list[int]()
    declared = {"huggingface": json.dumps({"info": {"features": _declared(types)}})}
    schema = pa.schema(_arrow(types), declared)
    # The same bytes on every machine. Pictures gain nothing from any of these.
    plain: Any = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with parquet.ParquetWriter(file, schema, write_page_checksum=True, **plain) as writer:
        for group in _groups(payloads):
            lengths += (len(payload) + framing.OVERHEAD for payload in group)
            made = (rows.to_row(example.parse(p), classes, kinds.multi_label) for p in group)
            writer.write_table(pa.Table.from_pylist(list(map(_wrapped, made)), schema))
        packed = base64.b64encode(np.array(lengths, "<u4").tobytes()).decode()
        writer.add_key_value_metadata({_OURS: f"{kinds.image_format} {packed}"})


def _groups(payloads: Iterable[bytes]) -> Iterator[list[bytes]]:
    group, size = [], 0
    for payload in payloads:
        group.append(payload)
        if (size := size + len(payload)) >= _GROUP_BYTES or len(group) == _MOST_ROWS:
            yield group
            group, size = [], 0
    yield from [group] if group else ()


def _wrapped(row: Row) -> Row:
    row["image"] = {"bytes": row["image"], "path": row["id"]}
    row["class_mask"] = row["class_mask"] and {"bytes": row["class_mask"]}
    row["objects"]["mask"] = [{"bytes": png} for png in row["objects"]["mask"]]
    return row


def _unwrapped(row: Row) -> Row:
    for name in ("image", "class_mask"):
        row[name] = row.get(name) and row[name]["bytes"]
    if "mask" in row.get("objects", ()):
        row["objects"]["mask"] = [each["bytes"] for each in row["objects"]["mask"]]
    return row


class _RowFile:
    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size = read, size
        try:
            file = parquet.ParquetFile(RangeReader(read, size))
            self.metadata = file.metadata
            noted = self.metadata.metadata
            self._format, packed = noted[_OURS.encode()].decode().split()
            frame_lengths = np.frombuffer(base64.b64decode(packed), "<u4")
            self.lengths = frame_lengths.astype(np.int64) - framing.OVERHEAD
            groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
            self._first_rows = np.cumsum([0, *(group.num_rows for group in groups)])
            second_copy = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(noted[b"ARROW:schema"])))
            is_consistent = (
                file.schema_arrow.equals(second_copy)
                and self._format in ("jpeg", "png")
                and self._first_rows[-1] == len(self.lengths)
                and all(0 < group.total_byte_size < size for group in groups)
            )
        except _FAILURES:
            is_consistent = False
        if not is_consistent:
            raise FramingError("its footer cannot be read")

    def read_rows(self, first: int, after: int) -> list[bytes]:
        firsts, payloads = self._first_rows, []
        try:
            for group in range(firsts.searchsorted(first, "right") - 1, firsts.searchsorted(after)):
                low, high = max(first - firsts[group], 0), after - firsts[group]
                for row in _row_group(self, group).slice(low, high - low).to_pylist():
                    features = rows.to_features(_unwrapped(row), self._format)
                    payloads.append(example.serialize(features))
        except _FAILURES:
            payloads = []
        if list(map(len, payloads)) != self.lengths[first:after].tolist():
            raise FramingError(f"its rows from {first + 1:,} on cannot be read")
        return payloads

    def read_group(self, number: int) -> Any:
        """Reads one row group, in one request."""
        group = self.metadata.row_group(number)
        # Nothing is compressed, so a buffer of this size is filled once and holds every column.
        length = group.total_byte_size + group.num_columns * _MOST_BYTES_BETWEEN_COLUMNS
        held = io.BufferedReader(RangeReader(self._read, self._size), length)
        file = parquet.ParquetFile(held, metadata=self.metadata, page_checksum_verification=True)
        table = file.read_row_group(number, use_threads=False)
        table.validate(full=True)
        # Only after reading: pyarrow's `column` aborts the process on metadata that is invalid.
        end = 0
        for column in map(group.column, range(group.num_columns)):
            if column.data_page_offset < end:
                raise ValueError("the columns overlap")
            end = column.data_page_offset + column.total_compressed_size
        return table


_row_group = functools.lru_cache(maxsize=16)(_RowFile.read_group)

FORMAT = ShardFormat(
    tfrecord.FRAMING,
    lambda stats: card.side_files(stats, rows.types(RecordKinds.of(stats))),
    write=_write,
    open_rows=_RowFile,
    declares=rows.types,
)
