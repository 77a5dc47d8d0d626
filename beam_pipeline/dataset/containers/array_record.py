"""The ArrayRecord container, which Grain reads.

Google's library writes the shards, but it can read only whole files on a local disk. So this module
reads byte ranges by itself. That is simple, because each record is one uncompressed Riegeli chunk.

A chunk has a HighwayHash, which only that library can check. So each record also starts with a
CRC-32C of the rest of the record. That checksum is a protobuf field that `tf.train.Example` does
not define, so parsers skip it.

A stored record therefore has three parts: the checksum, a prefix (see `_prefix`) and the payload.
"""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import google_crc32c
import numpy as np

from beam_pipeline.dataset import example
from beam_pipeline.dataset.containers import ReadRange, RecordKinds, ShardFormat, tfds, tfrecord
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.dataset.stats import stored_features
from beam_pipeline.errors import StorageError, UsageError

# Random access needs one record per chunk, and compressing JPEGs again would save nothing.
_WRITER_OPTIONS = "group_size:1,uncompressed"
_COPY_BUFFER_BYTES = 2**20

# A Riegeli file is divided into blocks. Each starts with a header, even in the middle of a chunk.
_BLOCK_BYTES = 2**16
_BLOCK_HEADER_BYTES = 24
# The file's signature comes before the first chunk.
_FIRST_CHUNK_OFFSET = 64
# The last block starts with a small chunk that gives the footer's offset. It fits in this length.
_POSTSCRIPT_BYTES = 256

# A chunk has a header, and then its data: one byte for the compression, a varint for the length of
# the list of record sizes, that list as varints, and finally the records.
_CHUNK_HEADER_BYTES = 40
_SIZES_LENGTH_OFFSET = _CHUNK_HEADER_BYTES + 1
# Two fields of a chunk's header.
_DATA_SIZE_FIELD = slice(8, 16)
_CHUNK_TYPE_FIELD = slice(24, 25)
_SIMPLE_CHUNK_TYPE = b"r"
_MAX_VARINT_BYTES = 10

# Protobuf's tag for field 15 with a value of four bytes. An Example's only field has the tag 0x0a.
_CHECKSUM_TAG = b"\x7d"
# The length of the tag and the value together.
_CHECKSUM_BYTES = 5


def _import_writer_class() -> Any:
    """Returns `ArrayRecordWriter`, or raises `UsageError` if its package is not installed."""
    try:
        from array_record.python.array_record_module import ArrayRecordWriter
    except ImportError:
        raise UsageError(
            "--container array_record needs the array_record extra.\n"
            "pip install 'shardwright[array-record]'"
        ) from None
    return ArrayRecordWriter


def _prefix(kinds: RecordKinds) -> bytes:
    """Returns an Example with an empty list for each key that some records lack.

    TFDS needs every key in every record, so this is put before each payload. All records get the
    same prefix, so that a payload's length can still be computed from its stored length.
    """
    optional_dtypes = {
        key: feature.dtype
        for key, feature in stored_features(kinds.features, kinds.layout).items()
        if feature.records < kinds.records
    }
    return example.with_empty_lists(optional_dtypes)


def _prefix_length(record: bytes) -> int:
    """Returns the length of the prefix in a record without its checksum, or 0 if it has none."""
    # An Example is one tag byte, a varint length and that many bytes. If anything follows the first
    # Example, that Example is the prefix.
    length = next(_parse_varints(record[1 : 1 + _MAX_VARINT_BYTES]))
    end = 1 + _varint_bytes(length) + length
    return end if end < len(record) else 0


def _checksum_field(data: bytes) -> bytes:
    return _CHECKSUM_TAG + google_crc32c.value(data).to_bytes(4, "little")


def _strip_checksum(record: bytes) -> bytes:
    """Returns the bytes after a record's checksum. Raises ValueError if the checksum is wrong."""
    data = record[_CHECKSUM_BYTES:]
    if record[:_CHECKSUM_BYTES] != _checksum_field(data):
        raise ValueError("wrong checksum")
    return data


def _lacks_checksums(head: bytes) -> bool:
    """Returns whether a shard's first record starts with anything other than a checksum."""
    sizes_length_offset = _FIRST_CHUNK_OFFSET + _SIZES_LENGTH_OFFSET
    # The chunk lists only one size, so the length of that list is a varint of one byte.
    record_offset = sizes_length_offset + 1 + head[sizes_length_offset]
    return not head.startswith(_CHECKSUM_TAG, record_offset)


def _write(file: IO[bytes], payloads: Iterable[bytes], kinds: RecordKinds) -> None:
    """Writes the payloads as an ArrayRecord shard, each behind a checksum and a prefix."""
    prefix = _prefix(kinds)
    # The library writes only to a path, so it is given the /dev/fd path of a temporary file. That
    # file has no name of its own, so nothing is left behind if the process is killed.
    with tempfile.TemporaryFile() as temporary:
        try:
            writer_class = _import_writer_class()
            writer = writer_class(f"/dev/fd/{temporary.fileno()}", _WRITER_OPTIONS)
            for payload in payloads:
                record = prefix + payload
                writer.write(_checksum_field(record) + record)
            writer.close()
        except RuntimeError as error:
            raise StorageError(
                f"Cannot write a shard in {tempfile.gettempdir()}: {error}\n"
                "Free some space, or set TMPDIR."
            ) from None
        temporary.seek(0)
        shutil.copyfileobj(temporary, file, _COPY_BUFFER_BYTES)


def _parse_varints(data: bytes) -> Iterator[int]:
    """Yields consecutive varints. Each byte has seven bits of data, and a top bit for "more"."""
    value = 0
    shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = 0
            shift = 0
        elif shift > 63:
            raise ValueError("too long")


def _varint_bytes(number: int) -> int:
    """Returns the length of a positive number's varint."""
    return (number.bit_length() + 6) // 7


def _chunk_records(data: bytes, offset: int) -> list[bytes]:
    """Returns the records of the chunk that `data` starts with, at this offset in the file.

    Raises ValueError or StopIteration if the bytes are not such a chunk.
    """
    # Cut out the block headers.
    block_starts = range(-offset % _BLOCK_BYTES, len(data), _BLOCK_BYTES)
    piece_starts = [0, *(start + _BLOCK_HEADER_BYTES for start in block_starts)]
    piece_ends = [*block_starts, len(data)]
    chunk = b"".join(data[start:end] for start, end in zip(piece_starts, piece_ends, strict=True))

    varint = chunk[_SIZES_LENGTH_OFFSET : _SIZES_LENGTH_OFFSET + _MAX_VARINT_BYTES]
    sizes_length = next(_parse_varints(varint))
    sizes_start = _SIZES_LENGTH_OFFSET + _varint_bytes(sizes_length)
    sizes_end = sizes_start + sizes_length
    sizes = _parse_varints(chunk[sizes_start:sizes_end])
    record_bounds = list(itertools.accumulate(sizes, initial=sizes_end))

    chunk_end = _CHUNK_HEADER_BYTES + int.from_bytes(chunk[_DATA_SIZE_FIELD], "little")
    if chunk[_CHUNK_TYPE_FIELD] != _SIMPLE_CHUNK_TYPE or record_bounds[-1] != chunk_end:
        raise ValueError("no chunk")
    return [chunk[start:end] for start, end in itertools.pairwise(record_bounds)]


def _read_index(read: ReadRange, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets of all chunks and then of the footer, and each record's stored length."""
    last_block = max(0, size - _BLOCK_BYTES)
    postscript = _chunk_records(read(last_block, last_block + _POSTSCRIPT_BYTES), last_block)[0]
    # The messages here have only varint fields, so they parse as tag, value, tag, value and so on.
    _, footer_offset, *_ = _parse_varints(postscript)
    if not _FIRST_CHUNK_OFFSET < footer_offset < last_block:
        raise ValueError("no footer")

    # After its first record, the footer has one message for each chunk. Its fields are the chunk's
    # offset, the length of its record, and its record count, which is 1.
    messages = _chunk_records(read(footer_offset, last_block), footer_offset)[1:]
    fields = [list(_parse_varints(message)) for message in messages]
    offsets = np.array([values[1] for values in fields] + [footer_offset], np.int64)
    lengths = [values[3] for values in fields]

    # Each chunk must end where the next begins, or a damaged entry could lead to another record.
    block_headers_before = -(-offsets // _BLOCK_BYTES)  # Divides and rounds up.
    actual_sizes = np.diff(offsets - _BLOCK_HEADER_BYTES * block_headers_before).tolist()
    sizes_start = _SIZES_LENGTH_OFFSET + 1
    expected_sizes = [sizes_start + _varint_bytes(length) + length for length in lengths]
    if offsets[0] != _FIRST_CHUNK_OFFSET or actual_sizes != expected_sizes:
        raise ValueError("the chunks do not follow one another")
    return offsets, np.array(lengths, np.int64)


class _RowFile:
    """The `RowFile` of an ArrayRecord shard."""

    def __init__(self, read: ReadRange, size: int) -> None:
        self._read = read
        try:
            self._offsets, self._stored_lengths = _read_index(read, size)
        except (ValueError, LookupError, StopIteration, OverflowError):
            raise FramingError("its index cannot be read") from None
        head = read(0, int(self._offsets[1]))
        self._has_checksums = not _lacks_checksums(head)
        first_record = self._parse_record(head[_FIRST_CHUNK_OFFSET:], 0)
        try:
            self._prefix_length = _prefix_length(first_record)
        except (ValueError, StopIteration):
            raise FramingError("record 1 cannot be read") from None
        # Every record has as many bytes before its payload as the first record has.
        checksum_length = int(self._stored_lengths[0]) - len(first_record)
        self.lengths = self._stored_lengths - checksum_length - self._prefix_length

    def read_rows(self, start: int, stop: int) -> list[bytes]:
        """Returns the payloads of the rows from `start` up to `stop`, read as one byte range."""
        bounds = self._offsets[start : stop + 1].tolist()
        data_offset = bounds[0]
        data = self._read(data_offset, bounds[-1])
        payloads = []
        for row, (chunk_start, chunk_end) in enumerate(itertools.pairwise(bounds), start):
            chunk = data[chunk_start - data_offset : chunk_end - data_offset]
            payloads.append(self._parse_record(chunk, row)[self._prefix_length :])
        return payloads

    def _parse_record(self, chunk: bytes, row: int) -> bytes:
        """Returns the record in one row's chunk, checked and without its checksum."""
        with contextlib.suppress(ValueError, StopIteration):
            [record] = _chunk_records(chunk, int(self._offsets[row]))
            if len(record) == self._stored_lengths[row]:
                return _strip_checksum(record) if self._has_checksums else record
        raise FramingError(f"record {row + 1:,} cannot be read")


FORMAT = ShardFormat(
    framing=tfrecord.FRAMING,
    side_files=tfds.side_files,
    lacks_checksums=_lacks_checksums,
    declares=_prefix,
    write=_write,
    open_rows=_RowFile,
    check_library=_import_writer_class,
)
