"""Reads one host's records in the order of its batches, ahead of time and in long byte ranges."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.reading import order
from beam_pipeline.reading.order import RecordGroup, ShuffledOrder
from beam_pipeline.reading.source import RecordSource, as_array
from beam_pipeline.reading.stored import ByteRange, StoredSet
from beam_pipeline.threads import look_ahead, working_ahead

_REQUESTS_AT_ONCE = 32
_LOCAL_READS_AT_ONCE = 2
# The window that is being consumed, and the next one.
_WINDOWS_AT_ONCE = 2
# A window is made smaller if its attached arrays would take more memory than this.
_ARRAY_BYTES_IN_A_WINDOW = 128 * 2**20

# A function that reads a byte range of a data set, either directly or through a cache.
ReadRange = Callable[[StoredSet, ByteRange], bytes]
# Rows that are read together: their positions in the order, and their record numbers.
_Window = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a feed, which are not decoded yet."""

    # Each row's serialized record, as its shard frames it. Its checksum is not checked yet.
    records: Sequence[bytes | memoryview]
    # The index of each row's data set in the source.
    sets: np.ndarray
    # The index of each record's shard, and its offset there.
    origins: np.ndarray
    # Each row's position in the order. With the key, it decides the row's random numbers.
    positions: np.ndarray
    key: int
    # The rows of each field that comes from a column.
    columns: dict[str, np.ndarray]

    def __len__(self) -> int:
        """Returns the number of rows."""
        return len(self.records)

    def rows(self, start: int, end: int) -> "Chunk":
        """Returns the rows from `start` up to `end`."""
        part = slice(start, end)
        return Chunk(
            records=self.records[part],
            sets=self.sets[part],
            origins=self.origins[part],
            positions=self.positions[part],
            key=self.key,
            columns={name: values[part] for name, values in self.columns.items()},
        )


def _joined(chunks: list[Chunk]) -> Chunk:
    """Returns consecutive chunks as one."""
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(
        records=[record for chunk in chunks for record in chunk.records],
        sets=np.concatenate([chunk.sets for chunk in chunks]),
        origins=np.concatenate([chunk.origins for chunk in chunks]),
        positions=np.concatenate([chunk.positions for chunk in chunks]),
        key=chunks[0].key,
        columns={
            name: np.concatenate([chunk.columns[name] for chunk in chunks])
            for name in chunks[0].columns
        },
    )


class _Reads:
    """The reads that hold some rows' records, which may still be under way.

    `start(function, *arguments)` begins a call, and returns a function that waits for its result.
    """

    def __init__(
        self,
        source: RecordSource,
        window: _Window,
        read: ReadRange,
        start: Callable[..., Callable[[], Any]],
    ) -> None:
        self._positions, numbers = window
        self._sets = source.set_of(numbers)
        self._columns = {name: start(field.take, numbers) for name, field in source.columns.items()}
        self._waits: list[Callable[[], bytes]] = []
        # The number of the first record of each read, and where that read starts in its shard.
        firsts = []
        starts = []
        for set_index, byte_range in source.ranges(numbers):
            self._waits.append(start(read, source.sets[set_index], byte_range))
            firsts.append(source.starts[set_index] + byte_range.numbers[0])
            starts.append(byte_range.start)
        read_indices = np.searchsorted(firsts, numbers, "right") - 1
        locations = source.locate(numbers)
        self._origins = locations[:, :2]
        # For each row: the index of its read, and where its record starts and ends in that read.
        within_read = locations[:, 1:] - np.array(starts, np.int64)[read_indices, None]
        self._spans = np.column_stack([read_indices, within_read])

    def __len__(self) -> int:
        return len(self._positions)

    def chunk(self, start: int, end: int, key: int) -> Chunk:
        """Waits for the rows from `start` up to `end`, whose records are views and not copies."""
        part = slice(start, end)
        spans = self._spans[part].tolist()
        views = {index: memoryview(self._waits[index]()) for index in {span[0] for span in spans}}
        return Chunk(
            records=[views[index][first:stop] for index, first, stop in spans],
            sets=self._sets[part],
            origins=self._origins[part],
            positions=self._positions[part],
            key=key,
            columns={name: wait()[part] for name, wait in self._columns.items()},
        )


def read_records(source: RecordSource, numbers: np.ndarray) -> Chunk:
    """Reads the records with these numbers now. Requests to a bucket overlap."""
    requests: list[Callable[[], Any]] = []
    results: list[Any] = []

    def start(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        requests.append(functools.partial(function, *arguments))
        return functools.partial(results.__getitem__, len(requests) - 1)

    reads = _Reads(source, (numbers, numbers), StoredSet.read, start)
    if len(requests) > 1 and source.is_remote:
        results += storage.parallel_map(operator.call, requests)
    else:
        results += map(operator.call, requests)
    return reads.chunk(0, len(numbers), key=0)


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
    # Whether images without a label, or without a target, are left out.
    labelled_only: bool = False

    def __post_init__(self) -> None:
        for name in ("batch_size", "seed", "host", "hosts", "start_step"):
            setattr(self, name, operator.index(getattr(self, name)))
        self._check_arguments()
        source = self.source
        self._check_not_empty()
        unlabelled = source.unlabelled() if self.balance or self.labelled_only else 0
        if unlabelled and unlabelled == source.count:
            what = "target" if source.has_target else "label"
            raise DataError(
                f"No image of {', '.join(source.splits)} in {source.name} has a {what}.\n"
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
        if self.balance and self.source.has_target:
            raise UsageError(f"balance needs classes, and {self.source.name} has a numeric target.")

    def _check_not_empty(self) -> None:
        """Raises `DataError` if a view has no records, or none of a data set that has a share."""
        source = self.source
        if not source.is_view:
            return
        counts = np.bincount(source.set_of(source.numbers), minlength=len(source.sets))
        needs_all_sets = self.training and source.is_weighted
        if not source.count or (needs_all_sets and not counts.all()):
            raise DataError(
                f"The view has no record of {', '.join(source.splits)} in "
                f"{source.sets[counts.argmin()].folder}.\nWiden its condition or its slice."
            )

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
        numbers = source.labelled() if self.labelled_only else source.numbers
        if not (self.training and source.is_weighted):
            return [RecordGroup(numbers, weight=1, is_dense=True)]
        numbers = as_array(numbers)
        set_indices = source.set_of(numbers)
        groups: list[RecordGroup] = []
        for set_index, weight in enumerate(source.weights):
            members = numbers[set_indices == set_index]
            if self.balance:
                groups += self._class_groups([set_index], weight)
            elif len(members):
                groups.append(RecordGroup(members, weight, is_dense=True))
        return groups

    def _class_groups(self, set_indices: Iterable[int], weight: float) -> list[RecordGroup]:
        """Returns a list with one group for each class of these data sets.

        The groups share `weight` equally.
        """
        source = self.source
        by_class = collections.defaultdict(list)
        for set_index in set_indices:
            labels = source.sets[set_index].column("labels")
            start = int(source.starts[set_index])
            for number in source.numbers_of(set_index).tolist():
                for name in labels[number - start]:
                    by_class[name].append(number)
        return [
            RecordGroup(np.array(by_class[name]), weight / len(by_class), is_dense=False)
            for name in sorted(by_class)
        ]

    def any_row(self) -> Chunk:
        """Reads the first record, from which a host without rows can learn their shapes."""
        return read_records(self.source, as_array(self.source.numbers[:1]))

    def open_chunks(self, repetition: int, read: ReadRange) -> Iterator[Chunk]:
        """Reads the index, and returns a chunk for each batch from `start_step` on, lazily.

        Each `repetition` number has another shuffled order.
        """
        source = self.source
        groups = self._groups()
        for stored in source.sets:
            _ = stored.offsets  # Reads the index once, before any thread needs it.
            stored.check_older_shards()
        global_batch_size = self.batch_size * self.hosts
        smallest_window = global_batch_size if self.training else 1
        window_size = order.window_size(source.record_bytes, smallest_window)
        array_bytes = sum(field.bytes_to_read for field in source.columns.values())
        if array_bytes * window_size > _ARRAY_BYTES_IN_A_WINDOW:
            window_size = max(smallest_window, _ARRAY_BYTES_IN_A_WINDOW // array_bytes)

        key = order.key_of(self.seed, repetition)
        windows: Iterator[_Window]
        if self.training:
            shuffled = ShuffledOrder(groups, self.count, global_batch_size, window_size)
            start = self.start_step * global_batch_size
            windows = shuffled.windows(key, start, self.host, self.hosts)
        else:
            windows = _windows_in_order(groups[0].members, self.share, window_size)
        return _cut(_read_ahead(source, windows, read), self.batch_size, key)


def _windows_in_order(
    members: np.ndarray | range, share: range, window_size: int
) -> Iterator[_Window]:
    for start in share[::window_size]:
        end = min(start + window_size, share.stop)
        yield np.arange(start, end), as_array(members[start:end])


def _read_ahead(
    source: RecordSource, windows: Iterator[_Window], read: ReadRange
) -> Iterator[_Reads]:
    """Yields each window's reads, while those of the next window are already under way."""
    threads = _REQUESTS_AT_ONCE if source.is_remote else _LOCAL_READS_AT_ONCE

    def start(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        return pool.submit(function, *arguments).result

    start_window = functools.partial(_Reads, source, read=read, start=start)
    with working_ahead(threads, "read") as pool:
        yield from look_ahead(start_window, windows, _WINDOWS_AT_ONCE)


def _cut(windows: Iterator[_Reads], size: int, key: int) -> Iterator[Chunk]:
    """Yields the rows of the windows in chunks of `size`. The last chunk may be shorter."""
    parts = []
    missing = size
    for reads in windows:
        start = 0
        while start < len(reads):
            part = reads.chunk(start, start + missing, key)
            parts.append(part)
            start += len(part)
            missing -= len(part)
            if not missing:
                yield _joined(parts)
                parts = []
                missing = size
        del reads  # Otherwise three windows would be in memory at once.
    if parts:
        yield _joined(parts)
