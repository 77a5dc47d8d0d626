"""Finds a data set's files, checks them, and deals their records out among hosts."""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.dataset import layout, published
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.sample.geometry import Size

RESTORE = "Restore it, or convert again with --overwrite."


class Piece(NamedTuple):
    """A run of records in one shard."""

    path: str
    skip: int
    take: int


def _tensorflow_opens(folder: str) -> bool:
    """TensorFlow's bucket client has a fixed host, so it would pass an emulator by."""
    if not storage.is_remote(folder):
        return True
    return (
        not os.environ.get("STORAGE_EMULATOR_HOST") and "gs" in tf.io.gfile.get_registered_schemes()
    )


def read_stats(folder: str) -> Stats:
    if "://" not in folder or not _tensorflow_opens(folder):
        return published.read_stats(folder)
    path = storage.join(folder, layout.STATS)
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            return Stats.from_json(file.read(), path)
    except tf.errors.NotFoundError:
        raise DataError(
            f"{folder} has no {layout.STATS}, so it is not a finished data set.\n"
            "Give the folder that was the --output of `shardwright convert`."
        ) from None
    except tf.errors.OpError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: str, error: tf.errors.OpError) -> StorageError:
    return StorageError(
        f"Cannot read {path}: {error.message}\nCheck the path and this machine's credentials."
    )


def fixed_size(stats: Stats, name: str) -> Size | None:
    """The sides of every image of a stored size, or None if they vary."""
    size = stats.sizes[name]
    return Size(size.width, size.height) if size.width and size.height else None


def stored_size(stats: Stats, wanted: Size | None) -> str:
    """The size to read: the wanted one, else the smallest that covers it, else the largest."""
    names = list(stats.sizes)
    if wanted is None or len(names) == 1:
        return names[0]
    sides = {name: fixed_size(stats, name) or _nominal(name) for name in names}
    names.sort(key=lambda name: sides[name].width * sides[name].height)
    covering = (n for n in names if all(a >= b for a, b in zip(sides[n], wanted, strict=True)))
    return next(covering, names[-1])


def _nominal(name: str) -> Size:
    width, _, height = name.partition("x")
    return Size(int(width), int(height))


def shards_of(folder: str, stats: Stats, splits: Sequence[str], size: str) -> list[Shard]:
    for split in splits:
        if split not in stats.splits:
            raise DataError(
                f"{folder} has no split {split!r}.\nChoose from {', '.join(stats.splits)}."
            )
    shards = [shard for split in splits for shard in stats.shards_of(split, size)]
    if problems := stats.miscounts():
        raise DataError(f"{storage.join(folder, layout.STATS)}: {problems[0]}.\n{RESTORE}")
    list(storage.overlapped(functools.partial(_check, folder), shards))
    return shards


def _check(folder: str, shard: Shard) -> None:
    path = storage.join(folder, shard.path)
    length = _length(path)
    if length is None:
        raise DataError(f"{path} is missing.\n{RESTORE}")
    if length != shard.bytes:
        raise DataError(
            f"{path} has {length:,} bytes, and {layout.STATS} says {shard.bytes:,}.\n{RESTORE}"
        )


def _length(path: str) -> int | None:
    if not _tensorflow_opens(path):
        return entry.size if (entry := storage.stat(path)) else None
    try:
        return tf.io.gfile.stat(path).length
    except tf.errors.NotFoundError:
        return None
    except tf.errors.OpError as error:
        raise _unreadable(path, error) from None


def share(folder: str, shards: Sequence[Shard], host: int, hosts: int) -> list[Piece]:
    """A host's run of the records. Runs differ by one record at most, whatever the shards."""
    total = sum(shard.count for shard in shards)
    start, end = total * host // hosts, total * (host + 1) // hosts
    pieces, first = [], 0
    for shard in shards:
        low, high = max(start, first), min(end, first + shard.count)
        if low < high:
            pieces.append(Piece(_openable(folder, shard), low - first, high - low))
        first += shard.count
    return pieces


def _openable(folder: str, shard: Shard) -> str:
    path = storage.join(folder, shard.path)
    return path if _tensorflow_opens(path) else _local_copy(path, shard.crc32c)


@functools.cache
def _local_copy(path: str, checksum: str) -> str:
    """The checksum keeps a copy from standing in for a shard that was replaced since."""
    folder = tempfile.mkdtemp(prefix="shardwright-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = os.path.join(folder, os.path.basename(path))
    with storage.open_stream(path) as source, storage.writer(copy, durable=False) as target:
        shutil.copyfileobj(source, target)
    return copy
