"""Reads one host's records in the order of its batches, ahead of time and in long byte ranges."""

import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.reading import order
from beam_pipeline.reading.examples import DRAWS
from beam_pipeline.reading.order import RecordGroup, ShuffledOrder
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.reading.stored import ByteRange, StoredSet
from beam_pipeline.threads import look_ahead, working_ahead

_REQUESTS_AT_ONCE = 32
_LOCAL_READS_AT_ONCE = 2
# The window that is being consumed, and the next one.
_WINDOWS_AT_ONCE = 2

# A function that reads a byte range of a data set, either directly or through a cache.
ReadRange = Callable[[StoredSet, ByteRange], bytes]
# Rows that are read together: their positions in the order, and their record numbers.
_Window = tuple[np.ndarray, np.ndarray]
# A window whose reads have started: its rows' positions, data set indices and serialized records.
_StartedWindow = tuple[np.ndarray, np.ndarray, Iterator[bytes]]


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a feed, which are not decoded yet."""

    # Each row's serialized record.
    records: Sequence[bytes | memoryview]
    # The index of each row's data set in the source.
    sets: np.ndarray
    # Each row's position in the order. With the key, it decides the row's random numbers.
    positions: np.ndarray
    key: int

    def __len__(self) -> int:
        """Returns the number of rows."""
        return len(self.records)

    def __iter__(self) -> Iterator[Any]:
        """Yields the records, their data sets and their random numbers."""
        return iter((self.records, self.sets, order.draws(self.key, self.positions, DRAWS)))

    def rows(self, start: int, end: int) -> "Chunk":
        """Returns the rows from `start` up to `end`."""
        part = slice(start, end)
        return Chunk(self.records[part], self.sets[part], self.positions[part], self.key)


@dataclass
class Feed:
    """The sequence of records that one host reads, for training or for an evaluation.

    The fields are the arguments of `Records.batches`. Invalid values raise a `UsageError`, and
    too few images or labels raise a `DataError`.
    """

    source: RecordSource
    batch_size: int
    training: bool
    seed: int
    host: int
    hosts: int
    start_step: int
    balance: bool
    # Whether images without a label are left out.
    labelled_only: bool = False

    def __post_init__(self) -> None:
        for name in ("batch_size", "seed", "host", "hosts", "start_step"):
            setattr(self, name, operator.index(getattr(self, name)))
        self._check_arguments()
        source = self.source
        unlabelled = source.unlabelled()
        if (self.balance or self.labelled_only) and unlabelled == source.count:
            raise DataError(
                f"No image of {', '.join(source.splits)} in {source.name} has a label.\n"
                "Choose another split."
            )
        # In a multi-label data set, having no label is a valid answer, so such an image stays.
        if not unlabelled or source.vocabulary.multi_label:
            self.labelled_only = False
        # The number of images in an epoch, on all hosts together.
        self.count = source.count
        if self.labelled_only or self.balance:
            self.count -= unlabelled
        if self.training and self.count < self.hosts:
            raise DataError(
                f"{source.name} has {self.count} images for {self.hosts} hosts.\nUse fewer hosts."
            )

    def _check_arguments(self) -> None:
        """Raises `UsageError` for an argument out of range, or for `balance` in evaluation."""
        if self.batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {self.batch_size}.")
        if not 0 <= self.host < self.hosts:
            raise UsageError(f"host must be from 0 to hosts - 1, not {self.host} of {self.hosts}.")
        if self.start_step < 0:
            raise UsageError(f"start_step must be at least 0, not {self.start_step}.")
        if self.balance and not self.training:
            raise UsageError("balance is for training. Evaluation gives each record once.")

    @property
    def steps(self) -> int:
        """Returns the number of batches in an epoch, which is the same on every host."""
        global_batch_size = self.batch_size * self.hosts
        return (self.count + global_batch_size - 1) // global_batch_size

    @property
    def share(self) -> range:
        """Returns the positions that this host reads in an evaluation, from `start_step` on."""
        start = self.count * self.host // self.hosts
        end = self.count * (self.host + 1) // self.hosts
        return range(start, end)[self.start_step * self.batch_size :]

    @property
    def padding(self) -> int:
        """Returns how many blank rows give this host as many full batches as every other host."""
        steps_left = max(0, self.steps - self.start_step)
        return steps_left * self.batch_size - len(self.share)

    def _groups(self) -> list[RecordGroup]:
        """Returns the groups of records that training draws from in turn, each by its weight."""
        source = self.source
        if self.balance and not source.is_weighted:
            return self._class_groups(range(len(source.sets)), source.count)
        groups: list[RecordGroup] = []
        for set_index, (stored, weight) in enumerate(zip(source.sets, source.weights, strict=True)):
            if self.balance:
                groups += self._class_groups([set_index], weight)
                continue
            start = source.starts[set_index]
            members: np.ndarray | range = range(start, start + stored.count)
            if self.labelled_only:
                label_counts = list(map(len, stored.column("labels")))
                members = start + np.flatnonzero(label_counts)
            if len(members):
                groups.append(RecordGroup(members, weight, is_dense=True))
        return groups

    def _class_groups(self, set_indices: Iterable[int], weight: float) -> list[RecordGroup]:
        """Returns a list with one group for each class of these data sets.

        The groups share `weight` equally.
        """
        by_class = collections.defaultdict(list)
        for set_index in set_indices:
            column = self.source.sets[set_index].column("labels")
            for number, labels in enumerate(column, self.source.starts[set_index]):
                for name in labels:
                    by_class[name].append(number)
        return [
            RecordGroup(np.array(by_class[name]), weight / len(by_class), is_dense=False)
            for name in sorted(by_class)
        ]

    def any_row(self) -> Chunk:
        """Reads the first stored record, from which a host without rows can learn their shapes."""
        [(set_index, byte_range)] = self.source.ranges(np.zeros(1, np.int64))
        stored = self.source.sets[set_index]
        records = list(stored.payloads(byte_range, stored.read(byte_range)).values())
        return Chunk(records, np.array([set_index]), np.zeros(1, np.int64), key=0)

    def open_chunks(self, read: ReadRange = StoredSet.read) -> Callable[..., Iterator[Chunk]]:
        """Reads the index, and returns a function `chunks(size, repetition, step)`.

        That function yields chunks of `size` rows, beginning at `step`, which may be `start_step`
        or any later step. Each `repetition` number has another shuffled order. With the batch size
        as `size`, each chunk is one batch, which `Chunk.rows` can divide among workers.
        """
        source = self.source
        groups = self._groups()
        for stored in source.sets:
            _ = stored.offsets  # Reads the index once, before any thread needs it.
            stored.check_older_shards()
        global_batch_size = self.batch_size * self.hosts
        smallest_window = global_batch_size if self.training else 1
        window_size = order.window_size(source.record_bytes, smallest_window)
        draws_by_weight = self.balance or (self.training and source.is_weighted)
        if len(source.sets) > 1 and not draws_by_weight:
            all_members = np.concatenate([group.members for group in groups])
            groups = [RecordGroup(all_members, weight=1, is_dense=True)]
        shuffled = None
        if self.training:
            shuffled = ShuffledOrder(groups, self.count, global_batch_size, window_size)

        def rows(key: int, step: int) -> Iterator[tuple[bytes, int, int]]:
            """Yields each record from `step` on, with its data set's index and its position."""
            windows: Iterator[_Window]
            if shuffled:
                windows = map(self._host_rows, shuffled.windows(key, step * global_batch_size))
            else:
                share = self.share[(step - self.start_step) * self.batch_size :]
                windows = _windows_in_order(groups[0].members, share, window_size)
            for positions, set_indices, records in _read_ahead(source, windows, read):
                yield from zip(records, set_indices.tolist(), positions.tolist(), strict=True)
                del records  # Otherwise three windows would be in memory at once.

        def chunks(size: int, repetition: int, step: int) -> Iterator[Chunk]:
            key = order.key_of(self.seed, repetition)
            remaining = rows(key, step)
            while chunk_rows := list(itertools.islice(remaining, size)):
                records, set_indices, positions = zip(*chunk_rows, strict=True)
                yield Chunk(records, np.array(set_indices, np.int32), np.array(positions), key)

        return chunks

    def _host_rows(self, window: _Window) -> _Window:
        """Returns the rows of a window that belong to this host's batches."""
        positions, numbers = window
        is_for_host = positions // self.batch_size % self.hosts == self.host
        return positions[is_for_host], numbers[is_for_host]


def _windows_in_order(
    members: np.ndarray | range, share: range, window_size: int
) -> Iterator[_Window]:
    for start in share[::window_size]:
        end = min(start + window_size, share.stop)
        yield np.arange(start, end), np.asarray(members[start:end])


def _read_ahead(
    source: RecordSource, windows: Iterator[_Window], read: ReadRange
) -> Iterator[_StartedWindow]:
    """Yields each window's records, while the reads of the next window are already under way."""
    is_remote = any("://" in stored.folder for stored in source.sets)
    threads = _REQUESTS_AT_ONCE if is_remote else _LOCAL_READS_AT_ONCE

    def start_reads(window: _Window) -> _StartedWindow:
        """Starts a window's reads, and returns its positions, data set indices and records.

        The records are an iterator that waits for each read.
        """
        positions, numbers = window
        # The read that holds each record, by the index of its data set and its number in that set.
        reads: dict[tuple[int, int], tuple[ByteRange, Future[bytes]]] = {}
        for set_index, byte_range in source.ranges(numbers):
            future = pool.submit(read, source.sets[set_index], byte_range)
            for number in byte_range.numbers:
                reads[set_index, number] = (byte_range, future)

        def wait_for_record(set_index: int, number: int) -> bytes:
            byte_range, future = reads[set_index, number]
            return source.sets[set_index].payload(byte_range, future.result(), number)

        set_indices = source.set_of(numbers)
        numbers_in_sets = numbers - source.starts[set_indices]
        records = map(wait_for_record, set_indices.tolist(), numbers_in_sets.tolist())
        return positions, set_indices, records

    with working_ahead(threads, "read") as pool:
        yield from look_ahead(start_reads, windows, _WINDOWS_AT_ONCE)
