"""A few records of a data set of any size, read by byte range within a budget."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.dataset import containers, published
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.sample import hashing
from beam_pipeline.storage.range_reader import RangeReader

_RECORDS_PER_PROBE, _MOST_PROBES = 4, 24
_LARGEST_READ = 4 * 2**20


class _SpentError(Exception):
    pass


class Budget:
    def __init__(self, size: int) -> None:
        self.left = size

    def take(self, wanted: int) -> int:
        if wanted and not self.left:
            raise _SpentError
        granted = min(wanted, self.left)
        self.left -= granted
        return granted


class _Placed(NamedTuple):
    end: int
    record: Record


class Peek:
    """The shards of one split at one size, as one run of bytes."""

    def __init__(self, folder: str, shards: list[Shard], budget: Budget) -> None:
        self._folder = folder
        self._shards = shards
        self._budget = budget
        self._bytes = sum(shard.record_bytes for shard in shards)
        self._mean = self._bytes // max(1, sum(shard.count for shard in shards)) + 1
        self._checked: set[str] = set()

    def first(self, expected: int) -> Iterator[Record]:
        """Records from the start, which are a fair sample. `expected` sizes the requests."""
        return (placed.record for placed in self._from(0, expected))

    def find(self, image_id: str, seed: int) -> Record | None:
        """Records lie in the order of a uniform hash of their ids, so a few probes find one."""
        target = hashing.position("order", seed, image_id)
        # The record starts in [low, high).
        low, high, low_hash, high_hash = 0, self._bytes, -1, 2**hashing.BITS
        for _ in range(_MOST_PROBES):
            if low >= high:
                break
            guess = low + (high - low) * (target - low_hash) // (high_hash - low_hash)
            probe = max(low, guess - self._mean * _RECORDS_PER_PROBE // 2)
            records = self._from(probe, _RECORDS_PER_PROBE + 1)
            for _ in range(_RECORDS_PER_PROBE):
                if (placed := next(records, None)) is None:
                    high = max(low, probe)
                    break
                if placed.record.id == image_id:
                    return placed.record
                place = hashing.position("order", seed, placed.record.id)
                if place > target:
                    high, high_hash = max(low, probe), place
                    break
                low, low_hash = placed.end, place
        return None

    def _from(self, offset: int, expected: int) -> Iterator[_Placed]:
        """From the first record that starts at or after `offset`, until the budget is spent."""
        base, ahead = 0, min(_LARGEST_READ, self._mean * expected)
        with contextlib.suppress(_SpentError):
            for shard in self._shards:
                if offset < base + shard.record_bytes:
                    path = storage.join(self._folder, shard.path)
                    if path not in self._checked:
                        published.check_older_shard(self._folder, shard)
                        self._checked.add(path)
                    read = functools.partial(_read_counted, path, self._budget)
                    stream = io.BufferedReader(RangeReader(read, shard.record_bytes), ahead)
                    if offset > base:
                        containers.of(path).framing.find(stream, offset - base)
                    for features in published.parse_records(stream, path):
                        yield _Placed(base + stream.tell(), Record(features))
                base += shard.record_bytes


def _read_counted(path: str, budget: Budget, start: int, end: int) -> bytes:
    """`storage.open_stream` reads megabytes ahead, and counts nothing."""
    count = budget.take(end - start)
    data = containers.read(path, start, start + count)
    if len(data) < count:
        raise published.damaged_shard(path, f"it is shorter than {start + count:,} bytes")
    return data
