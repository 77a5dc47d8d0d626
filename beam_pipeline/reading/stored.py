"""Some splits of one data set at one size, as a run of numbered records of one version."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.values import parse_size
from beam_pipeline.dataset import containers, example, framing, layout, published
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import RESTORE, ChangedError, DataError, NotFoundError
from beam_pipeline.reading import index
from beam_pipeline.sample.geometry import Size

# Reading over a gap is cheaper than another request. Reads end at multiples of the longest.
_LONGEST_GAP, _LONGEST_READ = 2**17, 8 * 2**20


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


class ByteRange(NamedTuple):
    """One read. `base` is where its shard begins in the run of all shards."""

    shard: int
    base: int
    start: int
    end: int
    numbers: list[int]


class StoredSet:
    """`files` has the `stat` and the `read` of `storage`."""

    def __init__(
        self, folder: str, splits: Sequence[str], wanted: Size | None, files: Any = storage
    ) -> None:
        self.folder, self.splits, self.files = folder, splits, files
        self.stats_file = self._read_stats_file() or b""
        self.stats = published.read_stats(folder, files)
        self.size = stored_size(self.stats, wanted)
        for split in splits:
            if split not in self.stats.splits:
                names = ", ".join(self.stats.splits)
                raise DataError(f"{folder} has no split {split!r}.\nChoose from {names}.")
        if problems := self.stats.miscounts():
            raise DataError(f"{storage.join(folder, layout.STATS)}: {problems[0]}.\n{RESTORE}")
        self.shards = [s for split in splits for s in self.stats.shards_of(split, self.size)]
        self.count, self.bytes = (
            sum(getattr(s, n) for s in self.shards) for n in ("count", "record_bytes")
        )
        with self._of_one_version():
            self.versions = list(storage.parallel_map(self._version, self.shards))
        # The number and the version of each shard that `check_older_shard` has passed.
        self.checked: set[tuple[int, str]] = set()
        self._shard_starts = np.cumsum([0, *(shard.record_bytes for shard in self.shards)])

    @property
    def _framing(self) -> containers.Framing:
        return containers.named(self.stats.container).framing

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.stats_file).hexdigest()[:16]

    def path(self, shard: Shard) -> str:
        return storage.join(self.folder, shard.path)

    def _read_stats_file(self) -> bytes | None:
        path = storage.join(self.folder, layout.STATS)
        with contextlib.suppress(NotFoundError):
            return self.files.read(path) if self.files.stat(path) else None
        return None

    def check_unchanged(self) -> None:
        """`stats.json` goes before any other file. If it is there, so was all that was read."""
        if self._read_stats_file() != self.stats_file:
            raise published.replaced(self.folder) from None

    @contextlib.contextmanager
    def _of_one_version(self) -> Iterator[None]:
        try:
            yield
        except (DataError, NotFoundError):
            self.check_unchanged()
            raise
        self.check_unchanged()

    def _version(self, shard: Shard) -> str:
        if (entry := self.files.stat(path := self.path(shard))) is None:
            raise DataError(f"{path} is missing.\n{RESTORE}")
        if entry.size != shard.bytes:
            if self.files is storage:
                published.refuse_gzipped(path)
            raise DataError(
                f"{path} has {entry.size:,} bytes, and {layout.STATS} says {shard.bytes:,}.\n"
                + RESTORE
            )
        return entry.version

    def check_older_shards(self) -> None:
        """Checks now each shard whose records have no checksums, which `read` would do later.

        Otherwise every worker process and every reading thread would do it again.
        """
        numbers = range(len(self.shards))
        list(storage.parallel_map(lambda n: self._check_once(n, self.versions[n]), numbers))

    def _check_once(self, number: int, version: str) -> None:
        may_lack_checksums = containers.named(self.stats.container).lacks_checksums
        if may_lack_checksums and (number, version) not in self.checked:
            with self._of_one_version():
                published.check_older_shard(self.folder, self.shards[number], self.files)
            self.checked.add((number, version))

    @property
    def is_indexed(self) -> bool:
        """Whether `offsets` can be had without going through the shards."""
        return bool(self.stats.manifest) or all(shard.index for shard in self.shards)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Where each record begins in the run of all shards, and where the last one ends."""
        with self._of_one_version():
            if self.stats.manifest:
                size = list(self.stats.sizes).index(self.size)
                lengths = index.manifest_lengths(
                    self._manifest, self.files, size, len(self.stats.sizes)
                )
            else:
                lengths = index.shard_lengths(self.folder, self.shards, self.files)
            offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            firsts = np.cumsum([0, *(shard.count for shard in self.shards)])
            if len(lengths) != self.count or (offsets[firsts] != self._shard_starts).any():
                raise published.damaged_shard(self.folder, "its manifest does not fit its shards")
        return offsets

    @property
    def _manifest(self) -> list[str]:
        pairs = itertools.product(self.splits, self.stats.manifest)
        return [storage.join(self.folder, n) for s, n in pairs if layout.is_manifest_of(n, s)]

    def column(self, name: str) -> list[Any]:
        """The `id` or the `labels` of each record."""
        if self.stats.manifest:
            with self._of_one_version():
                return index.manifest_column(self._manifest, self.files, name)
        ranges = self.ranges(np.arange(self.count))
        payloads = (p for each in ranges for p in self.payloads(each, self.read(each)).values())
        records = (Record(example.parse(payload)) for payload in payloads)
        return [each.id if name == "id" else each.labels(self.stats) for each in records]

    def ranges(self, numbers: np.ndarray) -> list[ByteRange]:
        """A few reads that hold all of these records."""
        if not len(wanted := np.unique(numbers)):
            return []
        starts, ends = self.offsets[wanted], self.offsets[wanted + 1]
        shards = np.searchsorted(self._shard_starts, starts, "right") - 1
        is_apart = (starts[1:] - ends[:-1] > _LONGEST_GAP) | (
            np.diff(shards + starts // _LONGEST_READ) > 0
        )
        bounds = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(wanted)]
        found = []
        for first, last in itertools.pairwise(bounds):
            base = int(self._shard_starts[shard := int(shards[first])])
            start, end = int(starts[first]) - base, int(ends[last - 1]) - base
            found.append(ByteRange(shard, base, start, end, wanted[first:last].tolist()))
        return found

    def read(self, wanted: ByteRange) -> bytes:
        shard, version = self.shards[wanted.shard], self.versions[wanted.shard]
        path = self.path(shard)
        self._check_once(wanted.shard, version)
        if version:
            with contextlib.suppress(ChangedError):
                return containers.read(path, wanted.start, wanted.end, version, self.files)
        # The shard may only have been touched.
        with self._of_one_version():
            if version:
                self._check_once(wanted.shard, self._version(shard))
            return containers.read(path, wanted.start, wanted.end, files=self.files)

    def payload(self, wanted: ByteRange, data: bytes, number: int) -> bytes:
        start, end = (self.offsets[number : number + 2] - wanted.base).tolist()
        try:
            return self._framing.payload(
                memoryview(data)[start - wanted.start : end - wanted.start]
            )
        except framing.FramingError as error:
            path = self.path(self.shards[wanted.shard])
            raise published.damaged_shard(path, f"the record at byte {start:,} {error}") from None

    def payloads(self, wanted: ByteRange, data: bytes) -> dict[int, bytes]:
        return {number: self.payload(wanted, data, number) for number in wanted.numbers}
