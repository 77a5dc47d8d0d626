"""Reads a few records of a data set of any size, by byte range and within a byte budget."""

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

# A probe is one step of the search for an id. It reads a few records around a guessed offset.
_RECORDS_PER_PROBE = 4
_MOST_PROBES = 24
_LARGEST_READ = 4 * 2**20


class _BudgetSpentError(Exception):
    pass


class ReadBudget:
    """A number of bytes that may still be read."""

    def __init__(self, size: int) -> None:
        self.left = size

    def take(self, wanted: int) -> int:
        """Deducts up to `wanted` bytes, and returns how many were granted.

        If no bytes are left, this raises an error, which `Peek` takes as the end of its records.
        """
        if wanted and not self.left:
            raise _BudgetSpentError
        granted = min(wanted, self.left)
        self.left -= granted
        return granted


class _LocatedRecord(NamedTuple):
    # The offset at which the record ends.
    end: int
    record: Record


class Peek:
    """A reader for the shards of one split at one size, which needs no index.

    Offsets count bytes as if the shards were laid end to end. Reading ends without an error when
    the budget is spent.
    """

    def __init__(self, folder: str, shards: list[Shard], budget: ReadBudget) -> None:
        self._folder = folder
        self._shards = shards
        self._budget = budget
        self._total_bytes = sum(shard.record_bytes for shard in shards)
        record_count = sum(shard.count for shard in shards)
        self._mean_record_bytes = self._total_bytes // max(1, record_count) + 1
        self._checked_paths: set[str] = set()

    def first(self, expected: int) -> Iterator[Record]:
        """Yields records from the start, which are a fair sample because their order is random.

        Each request fetches about `expected` records. That number does not limit the result.
        """
        return (located.record for located in self._records_from(0, expected))

    def find(self, image_id: str, seed: int) -> Record | None:
        """Returns the record with this id, or None if the search does not find it in its budget.

        Records are sorted by a uniform hash of the seed and their id, so an interpolation search
        needs only a few probes.
        """
        target_key = hashing.position("order", seed, image_id)
        # The record starts in [low, high), and its sort key is between low_key and high_key.
        low = 0
        high = self._total_bytes
        low_key = -1
        high_key = 2**hashing.BITS
        for _ in range(_MOST_PROBES):
            if low >= high:
                break
            guess = low + (high - low) * (target_key - low_key) // (high_key - low_key)
            probe_start = max(low, guess - self._mean_record_bytes * _RECORDS_PER_PROBE // 2)
            records = self._records_from(probe_start, _RECORDS_PER_PROBE + 1)
            for _ in range(_RECORDS_PER_PROBE):
                located = next(records, None)
                if located is None:
                    high = max(low, probe_start)
                    break
                if located.record.id == image_id:
                    return located.record
                sort_key = hashing.position("order", seed, located.record.id)
                if sort_key > target_key:
                    high = max(low, probe_start)
                    high_key = sort_key
                    break
                low = located.end
                low_key = sort_key
        return None

    def _records_from(self, offset: int, expected: int) -> Iterator[_LocatedRecord]:
        """Yields the records that start at or after `offset`, until the budget is spent."""
        buffer_size = min(_LARGEST_READ, self._mean_record_bytes * expected)
        shard_start = 0
        with contextlib.suppress(_BudgetSpentError):
            for shard in self._shards:
                if offset < shard_start + shard.record_bytes:
                    path = storage.join(self._folder, shard.path)
                    if path not in self._checked_paths:
                        published.check_older_shard(self._folder, shard)
                        self._checked_paths.add(path)
                    read = functools.partial(_read_within_budget, path, self._budget)
                    stream = io.BufferedReader(RangeReader(read, shard.record_bytes), buffer_size)
                    if offset > shard_start:
                        containers.of(path).framing.find(stream, offset - shard_start)
                    for features in published.parse_records(stream, path):
                        yield _LocatedRecord(shard_start + stream.tell(), Record(features))
                shard_start += shard.record_bytes


def _read_within_budget(path: str, budget: ReadBudget, start: int, end: int) -> bytes:
    """Returns as much of a byte range as the budget grants, which may be no bytes.

    `storage.open_stream` is no use here, because it reads megabytes ahead and does not count them.
    """
    count = budget.take(end - start)
    data = containers.read(path, start, start + count)
    if len(data) < count:
        raise published.damaged_shard(path, f"it is shorter than {start + count:,} bytes")
    return data
