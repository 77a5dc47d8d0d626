"""Parquet as Hugging Face's `datasets` writes it, in row groups small enough to read at random."""

import base64
import functools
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
_FAILURES = (pa.ArrowException, OSError, ValueError, LookupError, TypeError, ArithmeticError)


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


class _View:
    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size = read, size
        try:
            self.metadata = parquet.ParquetFile(RangeReader(read, size)).metadata
            self._format, packed = self.metadata.metadata[_OURS.encode()].decode().split()
            self._lengths = np.frombuffer(base64.b64decode(packed), "<u4")
        except _FAILURES:
            raise FramingError("its footer cannot be read") from None
        self._starts = np.concatenate([[0], np.cumsum(self._lengths, dtype=np.int64)])
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        self._first_rows = np.cumsum([0, *(group.num_rows for group in groups)])

    def __call__(self, start: int, end: int) -> bytes:
        starts, firsts, made = self._starts, self._first_rows, []
        first, after = starts.searchsorted(start, "right") - 1, starts[:-1].searchsorted(end)
        try:
            for group in range(firsts.searchsorted(first, "right") - 1, firsts.searchsorted(after)):
                low, high = max(first - firsts[group], 0), after - firsts[group]
                for row in _row_group(self, group).slice(low, high - low).to_pylist():
                    features = rows.to_features(_unwrapped(row), self._format)
                    made.append(framing.frame(example.serialize(features)))
        except _FAILURES:
            made = []
        if list(map(len, made)) != self._lengths[first:after].tolist():
            raise FramingError(f"its rows from {first + 1:,} on cannot be read")
        return b"".join(made)[start - starts[first] : end - starts[first]]

    def read_group(self, number: int) -> Any:
        """In one request."""
        group = self.metadata.row_group(number)
        first, last = group.column(0), group.column(group.num_columns - 1)
        start = first.data_page_offset
        data = self._read(start, last.data_page_offset + last.total_compressed_size)
        held = RangeReader(lambda low, high: data[low - start : high - start], self._size)
        file = parquet.ParquetFile(held, metadata=self.metadata, page_checksum_verification=True)
        return file.read_row_group(number, use_threads=False)


_row_group = functools.lru_cache(maxsize=16)(_View.read_group)

FORMAT = ShardFormat(
    tfrecord.FRAMING,
    lambda stats: card.side_files(stats, rows.types(RecordKinds.of(stats))),
    has_checksums=True,
    write=_write,
    view=_View,
    declares=rows.types,
)
