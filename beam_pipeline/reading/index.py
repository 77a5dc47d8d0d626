"""The lengths of records: from the manifest, from `--index` files, or from the shards."""

import contextlib
import functools
import io
import logging
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.dataset import framing, published
from beam_pipeline.dataset.manifest import WRITTEN
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.storage.range_reader import RangeReader

_log = logging.getLogger(__name__)
_SCAN_BUFFER = 2 * 2**20


def _columns(path: str, files: Any, names: list[str]) -> Any:
    """Only their bytes are read."""
    import pyarrow as pa
    from pyarrow import parquet

    if entry := files.stat(path):
        with contextlib.suppress(pa.ArrowException, OSError):
            stream = RangeReader(functools.partial(files.read, path), entry.size)
            file = parquet.ParquetFile(stream, page_checksum_verification=True)
            table = file.read(names, use_threads=False)
            if table.num_columns == len(names):
                return table
    raise published.damaged_shard(path, "it cannot be read" if entry else "it is missing")


def _each(paths: Sequence[str], files: Any, names: list[str]) -> Iterator[Any]:
    read = functools.partial(_columns, files=files, names=names)
    return storage.parallel_map(read, paths) if "://" in paths[0] else map(read, paths)


def manifest_lengths(paths: Sequence[str], files: Any, size: int, sizes: int) -> np.ndarray:
    tables = _each(paths, files, ["records.list.element.length"]) if paths else ()
    chunks = (chunk for table in tables for chunk in table.column(0).chunks)
    lengths = [np.from_dlpack(chunk.flatten().field(0))[size::sizes] for chunk in chunks]
    return np.concatenate([np.empty(0, np.int64), *lengths])


def manifest_column(paths: Sequence[str], files: Any, name: str) -> list[Any]:
    """Of the written rows."""
    return [
        value
        for table in _each(paths, files, ["status", name])
        for status, value in zip(*(each.to_pylist() for each in table.columns), strict=True)
        if status == WRITTEN
    ]


def shard_lengths(folder: str, shards: Sequence[Shard], files: Any) -> np.ndarray:
    if "://" in folder and not all(shard.index for shard in shards):
        _log.info("%s has no manifest, so its shards are read once to find the records.", folder)
    read = functools.partial(_of_shard, folder, files)
    return np.concatenate(list(storage.parallel_map(read, shards)))


def _of_shard(folder: str, files: Any, shard: Shard) -> np.ndarray:
    if shard.index and files.stat(index := storage.join(folder, shard.index)):
        with contextlib.suppress(ValueError):
            lengths = np.array(files.read(index).split()[1::2], np.int64)
            if (len(lengths), lengths.sum()) == (shard.count, shard.bytes):
                return lengths
    path = storage.join(folder, shard.path)
    try:
        with _opened(path, shard.bytes, files) as stream:
            lengths = np.fromiter(framing.framed_lengths(stream), np.int64)
    except framing.FramingError as error:
        raise published.damaged_shard(path, str(error)) from None
    if (len(lengths), lengths.sum()) != (shard.count, shard.bytes):
        raise published.damaged_shard(path, f"it has {len(lengths):,} records, not {shard.count:,}")
    return lengths


def _opened(path: str, size: int, files: Any) -> IO[bytes]:
    if "://" not in path:
        return open(path, "rb", buffering=0)
    return io.BufferedReader(RangeReader(functools.partial(files.read, path), size), _SCAN_BUFFER)
