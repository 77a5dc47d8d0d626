"""One host's records, in the order of its batches, read ahead in long ranges."""

import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.reading import order
from beam_pipeline.reading.examples import DRAWS
from beam_pipeline.reading.order import RecordGroup, ShuffledOrder
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.reading.stored import ByteRange, StoredSet
from beam_pipeline.threads import look_ahead, working_ahead

_REQUESTS_AT_ONCE, _LOCAL_READS_AT_ONCE = 32, 2

ReadRange = Callable[[StoredSet, ByteRange], bytes]


class Chunk(NamedTuple):
    """Consecutive rows: each one's record, the place of its set, and its random numbers."""

    records: list[bytes]
    sets: np.ndarray
    draws: np.ndarray


@dataclass
class Feed:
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
        rules = [
            (self.batch_size >= 1, f"batch_size must be at least 1, not {self.batch_size}."),
            (
                0 <= self.host < self.hosts,
                f"host must be from 0 to hosts - 1, not {self.host} of {self.hosts}.",
            ),
            (self.start_step >= 0, f"start_step must be at least 0, not {self.start_step}."),
            (
                self.training or not self.balance,
                "balance is for training. Evaluation gives each record once.",
            ),
        ]
        for holds, message in rules:
            if not holds:
                raise UsageError(message)
        source, unlabelled = self.source, self.source.unlabelled()
        if (self.balance or self.labelled_only) and unlabelled == source.count:
            raise DataError(
                f"No image of {', '.join(source.splits)} in {source.name} has a label.\n"
                "Choose another split."
            )
        # Where an image may have several labels, having none is an answer, so it stays.
        self.labelled_only &= bool(unlabelled) and not source.vocabulary.multi_label
        # The images of an epoch, on all hosts.
        self.count = source.count - unlabelled * (self.labelled_only or self.balance)
        if self.training and self.count < self.hosts:
            raise DataError(
                f"{source.name} has {self.count} images for {self.hosts} hosts.\nUse fewer hosts."
            )

    @property
    def steps(self) -> int:
        """In an epoch, on every host."""
        return -(-self.count // (self.batch_size * self.hosts))

    @property
    def share(self) -> range:
        """Of an evaluation: this host's run of the records, from the first step on."""
        start, end = (self.count * host // self.hosts for host in (self.host, self.host + 1))
        return range(start, end)[self.start_step * self.batch_size :]

    @property
    def padding(self) -> int:
        """The rows that give an evaluation the same steps on every host."""
        return max(0, self.steps - self.start_step) * self.batch_size - len(self.share)

    def _groups(self) -> list[RecordGroup]:
        """Returns the groups of records that training draws from in turn, each by its weight."""
        source, groups = self.source, list[RecordGroup]()
        if self.balance and not source.is_weighted:
            return self._class_groups(range(len(source.sets)), source.count)
        for place, (stored, weight) in enumerate(zip(source.sets, source.weights, strict=True)):
            if self.balance:
                groups += self._class_groups([place], weight)
                continue
            start = source.starts[place]
            members: np.ndarray | range = range(start, start + stored.count)
            if self.labelled_only:
                members = start + np.flatnonzero(list(map(len, stored.column("labels"))))
            groups += [RecordGroup(members, weight, True)] if len(members) else []
        return groups

    def _class_groups(self, places: Iterable[int], weight: float) -> list[RecordGroup]:
        """Returns a group for each class of these data sets. They share the weight equally."""
        by_class = collections.defaultdict(list)
        for place in places:
            column = self.source.sets[place].column("labels")
            for number, labels in enumerate(column, self.source.starts[place]):
                for name in labels:
                    by_class[name].append(number)
        return [
            RecordGroup(np.array(by_class[name]), weight / len(by_class), False)
            for name in sorted(by_class)
        ]

    def opened(self, read: ReadRange = StoredSet.read) -> Callable[..., Iterator[Chunk]]:
        """Reads the index. Gives a function that can start at any later step too."""
        source, groups = self.source, self._groups()
        for stored in source.sets:
            _ = stored.offsets
            stored.check_older_shards()
        batch = self.batch_size * self.hosts
        window = order.window_size(source.record_bytes, batch if self.training else 1)
        if len(source.sets) > 1 and not self.balance and not (self.training and source.is_weighted):
            groups = [RecordGroup(np.concatenate([group.members for group in groups]), 1, True)]
        shuffled = ShuffledOrder(groups, self.count, batch, window) if self.training else None

        def rows(key: int, step: int) -> Iterator[tuple[bytes, int, np.ndarray]]:
            windows: Iterator[tuple[np.ndarray, np.ndarray]]
            if shuffled:
                windows = map(self._own_rows, shuffled.windows(key, step * batch))
            else:
                share = self.share[(step - self.start_step) * self.batch_size :]
                windows = _in_order(groups[0].members, share, window)
            for positions, places, records in _read_ahead(source, windows, read):
                yield from zip(records, places, order.draws(key, positions, DRAWS), strict=True)
                del records  # Or three windows would be held at once.

        def chunks(size: int, repetition: int, step: int) -> Iterator[Chunk]:
            remaining = rows(order.key_of(self.seed, repetition), step)
            while some := list(itertools.islice(remaining, size)):
                records, places, draws = zip(*some, strict=True)
                yield Chunk(list(records), np.array(places, np.int32), np.array(draws))

        return chunks

    def _own_rows(self, window: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        positions, numbers = window
        is_own = positions // self.batch_size % self.hosts == self.host
        return positions[is_own], numbers[is_own]


def _in_order(
    members: np.ndarray | range, share: range, window: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start in share[::window]:
        end = min(start + window, share.stop)
        yield np.arange(start, end), np.asarray(members[start:end])


def _read_ahead(
    source: RecordSource, windows: Iterator[tuple[np.ndarray, np.ndarray]], read: ReadRange
) -> Iterator[tuple[np.ndarray, np.ndarray, Iterator[bytes]]]:
    """Each window's positions, sets and records. The next one's reads are under way meanwhile."""
    is_remote = any("://" in stored.folder for stored in source.sets)
    threads = _REQUESTS_AT_ONCE if is_remote else _LOCAL_READS_AT_ONCE

    def start(
        positions: np.ndarray, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Iterator[bytes]]:
        reads: dict[tuple[int, int], tuple[ByteRange, Future[bytes]]] = {}
        for place, wanted in source.ranges(numbers):
            started = wanted, pool.submit(read, source.sets[place], wanted)
            reads |= dict.fromkeys(((place, number) for number in wanted.numbers), started)
        places = source.set_of(numbers)

        def record(place: int, number: int) -> bytes:
            wanted, data = reads[place, number]
            return source.sets[place].payload(wanted, data.result(), number)

        return (
            positions,
            places,
            map(record, places.tolist(), (numbers - source.starts[places]).tolist()),
        )

    with working_ahead(threads, "read") as pool:
        yield from look_ahead(lambda window: start(*window), windows, 2)
