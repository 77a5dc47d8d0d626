"""Finds the length of each record, from the manifest, from `--index` files or from the shards.

In each function, `files` is the object whose `stat` and `read` access the data set's files.
"""

import contextlib
import functools
import io
import logging
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.dataset import framing, published
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.storage.range_reader import RangeReader

_log = logging.getLogger(__name__)
_SCAN_BUFFER_BYTES = 2 * 2**20


def _read_columns(path: str, files: Any, names: list[str]) -> Any:
    """Returns these columns of a manifest file as an Arrow table, without reading the others."""
    import pyarrow as pa
    from pyarrow import parquet

    entry = files.stat(path)
    if not entry:
        raise published.damaged_shard(path, "it is missing")
    with contextlib.suppress(pa.ArrowException, OSError):
        stream = RangeReader(functools.partial(files.read, path), entry.size)
        file = parquet.ParquetFile(stream, page_checksum_verification=True)
        table = file.read(names, use_threads=False)
        if table.num_columns == len(names):
            return table
    raise published.damaged_shard(path, "it cannot be read")


def manifest_columns(paths: Sequence[str], files: Any, names: list[str]) -> Iterator[Any]:
    """Yields these columns of each manifest file. Files in a bucket are read in parallel."""
    read = functools.partial(_read_columns, files=files, names=names)
    if paths and "://" in paths[0]:
        return storage.parallel_map(read, paths)
    return map(read, paths)


def manifest_lengths(
    paths: Sequence[str], files: Any, size_index: int, size_count: int
) -> np.ndarray:
    """Returns the byte length of each record at one stored size, from these manifest files.

    A written row lists `size_count` records, one for each size, and `size_index` selects one.
    """
    lengths: list[np.ndarray] = [np.empty(0, np.int64)]
    if paths:
        for table in manifest_columns(paths, files, ["records.list.element.length"]):
            for chunk in table.column(0).chunks:
                at_all_sizes = np.from_dlpack(chunk.flatten().field(0))
                lengths.append(at_all_sizes[size_index::size_count])
    return np.concatenate(lengths)


def shard_lengths(folder: str, shards: Sequence[Shard], files: Any) -> np.ndarray:
    """Returns the byte length of each record in these shards, for a data set without a manifest.

    A shard is scanned unless it has a valid index file. A damaged shard raises a `DataError`.
    """
    if "://" in folder and not all(shard.index for shard in shards):
        _log.info("%s has no manifest, so its shards are read once to find the records.", folder)
    read = functools.partial(_lengths_in_shard, folder, files)
    return np.concatenate(list(storage.parallel_map(read, shards)))


def _lengths_in_shard(folder: str, files: Any, shard: Shard) -> np.ndarray:
    """Returns the framed length of each record, from the shard's index file or else by a scan.

    Raises an error if the scan finds the shard damaged.
    """
    lengths = _lengths_from_index_file(folder, files, shard)
    if lengths is not None:
        return lengths
    path = storage.join(folder, shard.path)
    try:
        with _open_for_scan(path, shard.bytes, files) as stream:
            lengths = np.fromiter(framing.framed_lengths(stream), np.int64)
    except framing.FramingError as error:
        raise published.damaged_shard(path, str(error)) from None
    if not _match_shard(lengths, shard):
        raise published.damaged_shard(path, f"it has {len(lengths):,} records, not {shard.count:,}")
    return lengths


def _lengths_from_index_file(folder: str, files: Any, shard: Shard) -> np.ndarray | None:
    """Returns the lengths in a shard's index file, or None if that file is missing or wrong."""
    if not shard.index:
        return None
    path = storage.join(folder, shard.index)
    if not files.stat(path):
        return None
    try:
        # Each line holds a record's offset and its length.
        lengths = np.array(files.read(path).split()[1::2], np.int64)
    except ValueError:
        return None
    return lengths if _match_shard(lengths, shard) else None


def _match_shard(lengths: np.ndarray, shard: Shard) -> bool:
    return len(lengths) == shard.count and lengths.sum() == shard.bytes


def _open_for_scan(path: str, size: int, files: Any) -> IO[bytes]:
    if "://" not in path:
        return open(path, "rb", buffering=0)
    reader = RangeReader(functools.partial(files.read, path), size)
    return io.BufferedReader(reader, _SCAN_BUFFER_BYTES)
