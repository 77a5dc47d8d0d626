"""The kinds of shard file. A module for each has a `FORMAT`, which is imported on first use.

The manifest locates a record by its offset and length in a run of *frames*, one for each record.
Parts hold frames, and shards are cut by their bytes. A TFRecord or WebDataset file is those
frames. An ArrayRecord or Parquet file is read by row, and `_RowIndex` finds the row of an offset.
"""

import functools
import importlib
import io
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from beam_pipeline import storage
from beam_pipeline.dataset import example, framing, layout
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.dataset.stats import Feature, Stats
from beam_pipeline.errors import RESTORE, ChangedError, DataError, NotFoundError
from beam_pipeline.sample.schema import Schema
from beam_pipeline.storage.range_reader import RangeReader

# The bytes from one offset up to another.
Read = Callable[[int, int], bytes]
_CHUNK = 4 * 2**20
HEAD_BYTES = 512


class RecordKinds(NamedTuple):
    """What the records of a data set hold, for files that declare it."""

    classes: tuple[str, ...]
    label_offset: int
    multi_label: bool
    image_format: str
    features: dict[str, Feature]
    records: int

    @classmethod
    def of(cls, stats: Stats) -> "RecordKinds":
        known = stats.label_offset, stats.multi_label, stats.image_format
        return cls(tuple(stats.classes), *known, stats.features, stats.counts.written)


class Framing(NamedTuple):
    """Its readers raise FramingError."""

    frame: Callable[[example.Features, Schema], bytes]
    # Exactly one frame, to its serialized `tf.train.Example`.
    payload: Callable[[Any], bytes]
    # Of a buffered stream, which stands at the end of each as it is given.
    payloads: Callable[[IO[bytes]], Iterator[bytes]]
    # Moves a stream to the first frame from an offset on, or to its end.
    find: Callable[[IO[bytes], int], None]


class RowFile(Protocol):
    """A shard that is read by row. Opening it and reading it raise FramingError."""

    # The length of each row as a serialized `tf.train.Example`.
    lengths: np.ndarray

    def read_rows(self, first: int, after: int) -> list[bytes]:
        """Returns a range of rows, each as a serialized `tf.train.Example`."""
        ...


class ShardFormat(NamedTuple):
    framing: Framing
    # The files that let its own ecosystem open the data set.
    side_files: Callable[[Stats], dict[str, str]]
    # Set if older shards of this kind have no checksum in their records. Given a shard's first
    # `HEAD_BYTES` bytes, it says whether that is such a shard.
    lacks_checksums: Callable[[bytes], bool] | None = None
    # Set if such frames can be copied to a new shard. It reads a stream's frames and adds the sums.
    add_checksums: Callable[[IO[bytes]], Iterator[bytes]] | None = None
    # What follows the frames, where the file is those.
    trailer: bytes = b""
    # Where it is not: this writes payloads; and that opens the file, given its size.
    write: Callable[[IO[bytes], Iterable[bytes], RecordKinds], None] | None = None
    open_rows: Callable[[Read, int], RowFile] | None = None
    # Raises UsageError if its library is lacking.
    check_library: Callable[[], object] = lambda: None
    # What a shard says of the whole data set. It cannot stay when that changes.
    declares: Callable[[RecordKinds], object] = lambda kinds: None


@functools.cache
def named(name: str) -> ShardFormat:
    return importlib.import_module(f"{__name__}.{name}").FORMAT


def of(path: str) -> ShardFormat:
    """Of a shard. A part has the frames of the shards that it is for."""
    return named(_NAMES.get(posixpath.splitext(path)[1], layout.TFRECORD))


_NAMES = {suffix: name for name, suffix in layout.SUFFIXES.items()}


def read(path: str, start: int, end: int, version: str = "", files: Any = storage) -> bytes:
    """Returns some bytes of a shard's frames. `files` has a `stat` and a `read`."""
    if not of(path).open_rows:
        return files.read(path, start, end, *filter(None, [version]))
    try:
        return _row_index(path, version or _entry(path, files).version, files).frames(start, end)
    except FramingError as error:
        raise damaged_shard(path, str(error)) from None


def open_records(path: str, length: int, version: str = "") -> IO[bytes]:
    """`length` is `Shard.record_bytes`."""
    frames = RangeReader(functools.partial(read, path, version=version), length)
    return io.BufferedReader(frames, _CHUNK if storage.is_remote(path) else 2**20)


def _entry(path: str, files: Any) -> Any:
    if not (entry := files.stat(path)):
        raise NotFoundError(f"Cannot read {path}: there is no such file.\nCheck the path.")
    return entry


class _RowIndex:
    """Finds the rows of a file by the offsets that the manifest records for them."""

    def __init__(self, file: RowFile) -> None:
        self._file = file
        self._starts = np.concatenate([[0], np.cumsum(file.lengths + framing.OVERHEAD)])

    def frames(self, start: int, end: int) -> bytes:
        first = int(self._starts.searchsorted(start, "right")) - 1
        after = int(self._starts[:-1].searchsorted(end))
        data = b"".join(map(framing.frame, self._file.read_rows(first, after)))
        return data[start - self._starts[first] : end - self._starts[first]]


@functools.lru_cache(maxsize=1024)
def _row_index(path: str, version: str, files: Any) -> _RowIndex:
    open_rows, entry = of(path).open_rows, files.stat(path)
    if not (open_rows and entry and entry.is_at(version)):
        raise ChangedError.at(path)

    def read_bytes(start: int, end: int) -> bytes:
        return files.read(path, start, end, *filter(None, [version]))

    return _RowIndex(open_rows(read_bytes, entry.size))


def damaged_shard(path: str, cause: str) -> DataError:
    return DataError(f"{path} is damaged: {cause}.\n{RESTORE}")
