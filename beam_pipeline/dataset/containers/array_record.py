"""ArrayRecord, for Grain. Google's library writes it, but reads only whole files on a disk.

So ranges are read here. That takes little, as each record is an uncompressed Riegeli chunk.

A chunk has a HighwayHash, which only that library can check. So each record also starts with a
CRC-32C of the rest of it. That is a protobuf field which `tf.train.Example` does not define, and
which parsers therefore skip.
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
from beam_pipeline.dataset.containers import Read, RecordKinds, ShardFormat, tfds, tfrecord
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.errors import StorageError, UsageError

# Random access needs the first, and compressing JPEGs again saves nothing.
_OPTIONS = "group_size:1,uncompressed"
# A block's header interrupts whatever lies across its start.
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 2**16, 24, 40
# The file's signature comes before the first chunk.
_FIRST_CHUNK = 64
# Protobuf's tag for field 15 with four bytes. An Example's only field has the tag 0x0a.
_CHECKSUM_TAG, _CHECKSUM_BYTES = b"\x7d", 5


def _writer() -> Any:
    try:
        from array_record.python.array_record_module import ArrayRecordWriter
    except ImportError:
        raise UsageError(
            "--container array_record needs the array_record extra.\n"
            "pip install 'shardwright[array-record]'"
        ) from None
    return ArrayRecordWriter


def _prefix(kinds: RecordKinds) -> bytes:
    """TFDS wants every key in every record. All get the same start, so their lengths still tell."""
    rare = {key: each.dtype for key, each in kinds.features.items() if each.records < kinds.records}
    return example.with_empty_lists(rare)


def _prefix_length(record: bytes) -> int:
    length = next(_numbers(record[1:11]))
    end = 1 + _varint_bytes(length) + length
    return end if end < len(record) else 0


def _checksum(data: bytes) -> bytes:
    return _CHECKSUM_TAG + google_crc32c.value(data).to_bytes(4, "little")


def _checked(record: bytes) -> bytes:
    """Returns what follows a record's checksum. Raises ValueError if that does not match."""
    data = record[_CHECKSUM_BYTES:]
    if record[:_CHECKSUM_BYTES] != _checksum(data):
        raise ValueError("wrong checksum")
    return data


def _lacks_checksums(head: bytes) -> bool:
    """Whether the first record starts with anything but a checksum."""
    # A chunk's data starts with its compression, the length of its sizes, and its one size.
    sizes_length = _FIRST_CHUNK + _CHUNK_HEADER + 1
    return not head.startswith(_CHECKSUM_TAG, sizes_length + 1 + head[sizes_length])


def _write(file: IO[bytes], payloads: Iterable[bytes], kinds: RecordKinds) -> None:
    prefix = _prefix(kinds)
    # The library wants a path. A file with no name of its own leaves nothing after a kill.
    with tempfile.TemporaryFile() as written:
        try:
            writer = _writer()(f"/dev/fd/{written.fileno()}", _OPTIONS)
            for payload in payloads:
                record = prefix + payload
                writer.write(_checksum(record) + record)
            writer.close()
        except RuntimeError as error:
            raise StorageError(
                f"Cannot write a shard in {tempfile.gettempdir()}: {error}\n"
                "Free some space, or set TMPDIR."
            ) from None
        written.seek(0)
        shutil.copyfileobj(written, file, 2**20)


def _numbers(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield value
            value = shift = 0
        elif shift > 63:
            raise ValueError("too long")


def _varint_bytes(number: int) -> int:
    return -(-number.bit_length() // 7)


def _records(data: bytes, offset: int) -> list[bytes]:
    """Of the chunk that `data` starts with, which lies at that offset in the file."""
    blocks = range(-offset % _BLOCK, len(data), _BLOCK)
    pieces = zip([0, *(at + _BLOCK_HEADER for at in blocks)], [*blocks, len(data)], strict=True)
    chunk = b"".join(data[start:end] for start, end in pieces)
    length = next(_numbers(chunk[_CHUNK_HEADER + 1 : _CHUNK_HEADER + 11]))
    start = _CHUNK_HEADER + 1 + _varint_bytes(length)
    ends = list(
        itertools.accumulate(_numbers(chunk[start : start + length]), initial=start + length)
    )
    if chunk[24:25] != b"r" or ends[-1] != _CHUNK_HEADER + int.from_bytes(chunk[8:16], "little"):
        raise ValueError("no chunk")
    return [chunk[start:end] for start, end in itertools.pairwise(ends)]


def _read_index(read: Read, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each chunk's offset followed by the footer's, and each record's length."""
    last = max(0, size - _BLOCK)
    _, footer, *_ = _numbers(_records(read(last, last + 256), last)[0])
    if not _FIRST_CHUNK < footer < last:
        raise ValueError("no footer")
    # Each is a protobuf of the chunk's offset, its record's length, and the count 1.
    entries = [list(_numbers(each))[1:4:2] for each in _records(read(footer, last), footer)[1:]]
    offsets = np.array([offset for offset, _ in entries] + [footer], np.int64)
    lengths = [length for _, length in entries]
    # Each chunk must end where the next begins, or a damaged entry could lead to another record.
    without_block_headers = offsets - _BLOCK_HEADER * -(-offsets // _BLOCK)
    chunk_sizes = [_CHUNK_HEADER + 2 + _varint_bytes(length) + length for length in lengths]
    if offsets[0] != _FIRST_CHUNK or np.diff(without_block_headers).tolist() != chunk_sizes:
        raise ValueError("the chunks do not follow one another")
    return offsets, np.array(lengths, np.int64)


class _RowFile:
    def __init__(self, read: Read, size: int) -> None:
        self._read = read
        try:
            self._offsets, self._stored_lengths = _read_index(read, size)
        except (ValueError, LookupError, StopIteration, OverflowError):
            raise FramingError("its index cannot be read") from None
        head = read(0, int(self._offsets[1]))
        self._has_checksums = not _lacks_checksums(head)
        first_record = self._record(head[_FIRST_CHUNK:], 0)
        try:
            self._prefix_length = _prefix_length(first_record)
        except (ValueError, StopIteration):
            raise FramingError("record 1 cannot be read") from None
        # Every record has as many bytes before its payload as the first.
        checksum_length = int(self._stored_lengths[0]) - len(first_record)
        self.lengths = self._stored_lengths - checksum_length - self._prefix_length

    def read_rows(self, first: int, after: int) -> list[bytes]:
        bounds = self._offsets[first : after + 1].tolist()
        data = self._read(bounds[0], bounds[-1])
        payloads = []
        for number, (low, high) in enumerate(itertools.pairwise(bounds), first):
            record = self._record(data[low - bounds[0] : high - bounds[0]], number)
            payloads.append(record[self._prefix_length :])
        return payloads

    def _record(self, chunk: bytes, number: int) -> bytes:
        with contextlib.suppress(ValueError, StopIteration):
            (record,) = _records(chunk, int(self._offsets[number]))
            if len(record) == self._stored_lengths[number]:
                return _checked(record) if self._has_checksums else record
        raise FramingError(f"record {number + 1:,} cannot be read")


FORMAT = ShardFormat(
    tfrecord.FRAMING,
    tfds.side_files,
    lacks_checksums=_lacks_checksums,
    declares=_prefix,
    write=_write,
    open_rows=_RowFile,
    check_library=_writer,
)
