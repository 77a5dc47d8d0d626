"""Finds a data set's files, checks them, and deals their records out among hosts."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.config.values import parse_size
from beam_pipeline.dataset import layout, published
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import DataError, NotFoundError, StorageError
from beam_pipeline.sample.geometry import Size
from beam_pipeline.storage.base import Entry
from beam_pipeline.training.data.guard import VersionGuard

RESTORE = "Restore it, or convert again with --overwrite."


class Piece(NamedTuple):
    """A run of records in one shard."""

    path: str
    skip: int
    take: int


class _TensorFlowFiles:
    """TensorFlow reads the shards, and may know schemes and credentials that `storage` does not."""

    def stat(self, path: str) -> Entry | None:
        with contextlib.suppress(NotFoundError), _explained(path):
            return Entry(path, tf.io.gfile.stat(path).length, "")
        return None

    def read(self, path: str) -> bytes:
        with _explained(path), tf.io.gfile.GFile(path, "rb") as file:
            return file.read()


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        kind = NotFoundError if isinstance(error, tf.errors.NotFoundError) else StorageError
        fix = "Check the path and this machine's credentials."
        raise kind(f"Cannot read {path}: {error.message}\n{fix}") from None


def _tensorflow_opens(path: str) -> bool:
    """TensorFlow's bucket client has a fixed host, so it would pass an emulator by."""
    is_known = path.partition("://")[0] in tf.io.gfile.get_registered_schemes()
    return not storage.is_address(path) or (is_known and not os.getenv("STORAGE_EMULATOR_HOST"))


def _files(path: str) -> Any:
    return _TensorFlowFiles() if "://" in path and _tensorflow_opens(path) else storage


def read_stats(folder: str) -> Stats:
    return published.read_stats(folder, _files(folder))


def read_stats_file(folder: str) -> bytes | None:
    with contextlib.suppress(NotFoundError):
        return _files(folder).read(storage.join(folder, layout.STATS))
    return None


def version_guard(
    folder: str, content: bytes | None, shards: Sequence[Shard]
) -> VersionGuard | None:
    """`content` is that of `stats.json`, from before all else was read. Copies need no guard."""
    if content is None or read_stats_file(folder) != content:
        raise published.replaced(folder)
    path = storage.join(folder, layout.STATS)
    each = sum(shard.bytes for shard in shards) // max(1, sum(shard.count for shard in shards))
    return VersionGuard(folder, path, content, max(1, each)) if _tensorflow_opens(path) else None


def fixed_size(stats: Stats, name: str) -> Size | None:
    """The sides of every image of a stored size, or None if they vary."""
    size = stats.sizes[name]
    return Size(size.width, size.height) if size.width and size.height else None


def stored_size(stats: Stats, wanted: Size | None) -> str:
    """The size to read: the wanted one, else the smallest that covers it, else the largest."""
    names = list(stats.sizes)
    if wanted is None or len(names) == 1:
        return names[0]
    sides = {name: fixed_size(stats, name) or parse_size(name) for name in names}
    names.sort(key=lambda name: sides[name].width * sides[name].height)
    covering = (n for n in names if all(a >= b for a, b in zip(sides[n], wanted, strict=True)))
    return next(covering, names[-1])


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
    if (entry := _files(path).stat(path)) is None:
        raise DataError(f"{path} is missing.\n{RESTORE}")
    if entry.size != shard.bytes:
        raise DataError(
            f"{path} has {entry.size:,} bytes, and {layout.STATS} says {shard.bytes:,}.\n{RESTORE}"
        )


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
    storage.copy(path, copy, durable=False)
    return copy
