"""Reads and writes shards in each container: TFRecord, ArrayRecord, WebDataset and Parquet.

Each container has a module with a `FORMAT`, which is imported on first use.

Whatever the container, the rest of the package sees a shard as a sequence of *serialized records*.
A serialized record is a framed TFRecord or, in a WebDataset, one record's tar members. Part files
hold serialized records, shards are cut by their lengths, and the manifest locates each record by
its offset and length in that sequence.

A TFRecord or WebDataset file consists of just that sequence. An ArrayRecord or Parquet file is read
by row, and `_RowIndex` rebuilds the serialized records for a range of offsets.

A *payload* is a record as a serialized `tf.train.Example`, without any framing.
"""

import functools
import importlib
import io
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol

from beam_pipeline import storage
from beam_pipeline.dataset import example, framing, layout
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.dataset.stats import Feature, Stats
from beam_pipeline.errors import RESTORE, ChangedError, DataError, NotFoundError
from beam_pipeline.sample.schema import Schema
from beam_pipeline.storage.range_reader import RangeReader

if TYPE_CHECKING:
    import numpy as np

# A function that returns a file's bytes from a start offset up to an end offset.
ReadRange = Callable[[int, int], bytes]
# How many of a shard's first bytes `ShardFormat.lacks_checksums` needs.
HEAD_BYTES = 512
_REMOTE_BUFFER_BYTES = 4 * 2**20
_LOCAL_BUFFER_BYTES = 2**20
_CONTAINER_BY_SUFFIX = {suffix: name for name, suffix in layout.SUFFIXES.items()}


class RecordKinds(NamedTuple):
    """A description of all the records of a data set, for the files that declare a schema."""

    layout: str
    classes: tuple[str, ...]
    label_offset: int
    multi_label: bool
    image_format: str
    # The description of each standard key.
    features: dict[str, Feature]
    # The number of written images.
    records: int
    # Whether the data set has format 1 or 2. Those gave Parquet no `text` column, and WebDataset no
    # `_info.json`.
    is_older: bool = False

    @classmethod
    def of(cls, stats: Stats) -> "RecordKinds":
        """Returns the description of a published data set's records."""
        return cls(
            layout=stats.layout,
            classes=tuple(stats.classes),
            label_offset=stats.label_offset,
            multi_label=stats.multi_label,
            image_format=stats.image_format,
            features=stats.features,
            records=stats.counts.written,
            is_older=stats.format_version <= 2,
        )


class Framing(NamedTuple):
    """The functions that write and read one kind of serialized record.

    The functions that return payloads raise FramingError if a record is damaged.
    """

    # Turns a record's features into a serialized record.
    serialize_record: Callable[[example.Features, Schema], bytes]
    # Returns the payload of exactly one serialized record.
    payload: Callable[[Any], bytes]
    # Yields the payloads in a buffered stream. At each yield, the stream is at that record's end.
    payloads: Callable[[IO[bytes]], Iterator[bytes]]
    # Moves a stream to the first record that starts at or after an offset, or else to its end.
    find: Callable[[IO[bytes], int], None]


class RowFile(Protocol):
    """An open shard that is read by row. Opening or reading a damaged one raises FramingError."""

    # The length of each row's payload.
    lengths: "np.ndarray"

    def read_rows(self, start: int, stop: int) -> list[bytes]:
        """Returns the payloads of the rows from `start` up to, but not including, `stop`."""
        ...


class ShardFormat(NamedTuple):
    """Everything that differs between one container and another."""

    framing: Framing
    # Returns the text of each file with which the container's usual tools open the data set.
    side_files: Callable[[Stats], dict[str, str]]
    # Set if older shards of this container have no checksums in their records. It takes a shard's
    # first `HEAD_BYTES` bytes, and returns whether that is such a shard.
    lacks_checksums: Callable[[bytes], bool] | None = None
    # Set if such older records can be copied to a new shard. It yields a stream's serialized
    # records in pieces, with checksums added.
    add_checksums: Callable[[IO[bytes]], Iterator[bytes]] | None = None
    # The bytes after the last record, in a file that is a plain sequence of serialized records.
    trailer: bytes = b""
    # Set for a container that is read by row. It writes payloads as one shard file.
    write: Callable[[IO[bytes], Iterable[bytes], RecordKinds], None] | None = None
    # Set for a container that is read by row. It opens a shard, given a reader and the file's size.
    open_rows: Callable[[ReadRange, int], RowFile] | None = None
    # Raises UsageError if the library that writes this container is not installed.
    check_library: Callable[[], object] = lambda: None
    # Returns what each shard declares about the whole data set, such as its schema. An update
    # cannot keep a shard if this value changes.
    declares: Callable[[RecordKinds], object] = lambda kinds: None


@functools.cache
def named(name: str) -> ShardFormat:
    """Returns the format of the container with this name, and imports its module if needed."""
    return importlib.import_module(f"{__name__}.{name}").FORMAT


def of(path: str) -> ShardFormat:
    """Returns the format of a shard from its suffix. Any unknown suffix gives TFRecord.

    A part file has such an unknown suffix, so `read` returns its bytes as they are. They are the
    serialized records of whichever container the part is meant for.
    """
    _, suffix = posixpath.splitext(path)
    return named(_CONTAINER_BY_SUFFIX.get(suffix, layout.TFRECORD))


def read(path: str, start: int, end: int, version: str = "", files: Any = storage) -> bytes:
    """Returns a byte range of a shard's sequence of serialized records.

    `files` is an object with a `stat` and a `read` like those of `storage`. Raises ChangedError if
    a version is given and the shard has another, and DataError if the shard's rows cannot be read.
    """
    if not of(path).open_rows:
        # Another library's `read` may have no parameter for a version.
        if version:
            return files.read(path, start, end, version)
        return files.read(path, start, end)
    try:
        version = version or _current_version(path, files)
        return _row_index(path, version, files).read(start, end)
    except FramingError as error:
        raise damaged_shard(path, str(error)) from None


def open_records(path: str, length: int, version: str = "") -> IO[bytes]:
    """Opens a buffered, seekable stream of a shard's serialized records.

    `length` is their total length, as `Shard.record_bytes` gives it.
    """
    raw_stream = RangeReader(functools.partial(read, path, version=version), length)
    buffer_size = _REMOTE_BUFFER_BYTES if storage.is_remote(path) else _LOCAL_BUFFER_BYTES
    return io.BufferedReader(raw_stream, buffer_size)


def _current_version(path: str, files: Any) -> str:
    entry = files.stat(path)
    if not entry:
        raise NotFoundError(f"Cannot read {path}: there is no such file.\nCheck the path.")
    return entry.version


class _RowIndex:
    """A view of a `RowFile` as a sequence of TFRecords, at the offsets that the manifest gives."""

    def __init__(self, file: RowFile) -> None:
        # This import is lazy, so that `inspect` starts without numpy.
        import numpy as np

        self._file = file
        # The offset of each row, followed by the total length.
        self._starts = np.concatenate([[0], np.cumsum(file.lengths + framing.OVERHEAD)])

    def read(self, start: int, end: int) -> bytes:
        first_row = int(self._starts.searchsorted(start, "right")) - 1
        stop_row = int(self._starts[:-1].searchsorted(end))
        data = b"".join(map(framing.frame_payload, self._file.read_rows(first_row, stop_row)))
        data_offset = self._starts[first_row]
        return data[start - data_offset : end - data_offset]


@functools.lru_cache(maxsize=1024)
def _row_index(path: str, version: str, files: Any) -> _RowIndex:
    """Opens a shard for reading by row, and returns the index of its rows.

    Raises `ChangedError` if the file is gone or is not at `version`, or if its container has no
    rows.
    """
    open_rows = of(path).open_rows
    entry = files.stat(path)
    if not (open_rows and entry and entry.is_at(version)):
        raise ChangedError.at(path)

    def read_range(start: int, end: int) -> bytes:
        if version:
            return files.read(path, start, end, version)
        return files.read(path, start, end)

    return _RowIndex(open_rows(read_range, entry.size))


def damaged_shard(path: str, cause: str) -> DataError:
    """Returns the error for a damaged shard, with the cause and how to restore the file."""
    return DataError(f"{path} is damaged: {cause}.\n{RESTORE}")
