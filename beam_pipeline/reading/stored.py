"""Reads the records of one data set by number, and never mixes two versions of that data set."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.values import parse_size
from beam_pipeline.dataset import containers, example, framing, layout, published
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import RESTORE, ChangedError, DataError, NotFoundError
from beam_pipeline.reading import index
from beam_pipeline.sample.geometry import Size

if TYPE_CHECKING:
    import pyarrow as pa

    from beam_pipeline.dataset.attached import Values

# These columns of the manifest need no upgrade.
_COLUMNS_OF_ALL_FORMATS = {"id", "split", "labels", "sha256"}
# Reading through a gap of up to this many bytes is cheaper than making another request.
_LONGEST_GAP = 2**17
# The gaps that are read for a view add up to at most this share of the wanted bytes.
_VIEW_GAP_SHARE = 0.25
# Parquet is read in whole row groups, which end once they have this many bytes.
_LONGEST_PARQUET_GAP = 2**20
# A new read starts whenever the records pass a multiple of this many bytes.
_LONGEST_READ = 8 * 2**20


def fixed_size(stats: Stats, name: str) -> Size | None:
    """Returns the width and height of all images at a stored size, or None if they vary."""
    size = stats.sizes[name]
    if size.width and size.height:
        return Size(size.width, size.height)
    return None


def stored_size(stats: Stats, wanted: Size | None) -> str:
    """Returns the name of the stored size from which to read images of the wanted size.

    That is the smallest size that covers the wanted one, or the largest size if none does. For
    None it is the first size.
    """
    names = list(stats.sizes)
    if wanted is None or len(names) == 1:
        return names[0]
    sizes = {name: fixed_size(stats, name) or parse_size(name) for name in names}
    names.sort(key=lambda name: sizes[name].width * sizes[name].height)
    for name in names:
        if sizes[name].width >= wanted.width and sizes[name].height >= wanted.height:
            return name
    return names[-1]


class ByteRange(NamedTuple):
    """The bytes of one shard that are fetched in one read."""

    # The shard's index in `StoredSet.shards`.
    shard: int
    # Where that shard begins if all shards are laid end to end.
    base: int
    # The range within the shard.
    start: int
    end: int
    # The numbers of the wanted records in the range.
    numbers: list[int]


class StoredSet:
    """Some splits of one data set at one stored size, as a sequence of numbered records.

    `wanted` is the image size that the caller needs, and selects the stored size. `files` accesses
    the files, and has the `stat` and `read` functions of `storage`. The constructor raises a
    `DataError` if a split or a shard is missing, or a shard has the wrong size.
    """

    def __init__(
        self, folder: str, splits: Sequence[str], wanted: Size | None, files: Any = storage
    ) -> None:
        self.folder = folder
        self.splits = splits
        self.files = files
        # The bytes of `stats.json`, which identify this version of the data set.
        self.stats_file = self._read_stats_file() or b""
        self.stats = published.read_stats(folder, files)
        self.size = stored_size(self.stats, wanted)
        for split in splits:
            if split not in self.stats.splits:
                names = ", ".join(self.stats.splits)
                raise DataError(f"{folder} has no split {split!r}.\nChoose from {names}.")
        problems = self.stats.miscounts()
        if problems:
            raise DataError(f"{storage.join(folder, layout.STATS)}: {problems[0]}.\n{RESTORE}")
        self.shards: list[Shard] = []
        for split in splits:
            self.shards += self.stats.shards_of(split, self.size)
        self.count = sum(shard.count for shard in self.shards)
        self.bytes = sum(shard.record_bytes for shard in self.shards)
        with self._ensuring_unchanged():
            # The version that storage reports for each shard's file.
            self.versions = list(storage.parallel_map(self._stat_shard, self.shards))
        # The index and the version of each shard that has passed `check_older_shard`.
        self.checked: set[tuple[int, str]] = set()
        self._attached_columns: dict[str, pa.Array] = {}
        self._shard_starts = np.cumsum([0, *(shard.record_bytes for shard in self.shards)])

    @property
    def _framing(self) -> containers.Framing:
        """Returns the way in which this data set's container frames its records."""
        return containers.named(self.stats.container).framing

    @property
    def digest(self) -> str:
        """Returns a short hash of `stats.json`, which identifies this version of the data set."""
        return hashlib.sha256(self.stats_file).hexdigest()[:16]

    @functools.cached_property
    def version(self) -> str:
        """Returns the hash of the records. For an older data set, this reads all the shards."""
        from beam_pipeline.dataset.version import of_records

        with self._ensuring_unchanged():
            return of_records(self.folder, self.stats)

    def path(self, shard: Shard) -> str:
        """Returns the full path or address of a shard."""
        return storage.join(self.folder, shard.path)

    def _read_stats_file(self) -> bytes | None:
        path = storage.join(self.folder, layout.STATS)
        with contextlib.suppress(NotFoundError):
            if self.files.stat(path):
                return self.files.read(path)
        return None

    def check_unchanged(self) -> None:
        """Raises a `DataError` if the data set has been replaced since it was opened.

        A replacement removes `stats.json` before any other file. So if that file is unchanged,
        everything that was read so far belongs to this version.
        """
        if self._read_stats_file() != self.stats_file:
            raise published.replaced_error(self.folder) from None

    @contextlib.contextmanager
    def _ensuring_unchanged(self) -> Iterator[None]:
        """Calls `check_unchanged` after the block, even if a file seemed damaged or missing."""
        try:
            yield
        except (DataError, NotFoundError):
            self.check_unchanged()
            raise
        self.check_unchanged()

    def _stat_shard(self, shard: Shard) -> str:
        """Checks that a shard's file exists with the right size, and returns the file's version."""
        path = self.path(shard)
        entry = self.files.stat(path)
        if entry is None:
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
        """Verifies the checksum of each shard whose records have no checksums of their own.

        `read` would do this on demand, but then every worker process and every reading thread
        would repeat the work.
        """

        def check(shard_index: int) -> None:
            self._check_once(shard_index, self.versions[shard_index])

        list(storage.parallel_map(check, range(len(self.shards))))

    def _check_once(self, shard_index: int, version: str) -> None:
        may_lack_checksums = containers.named(self.stats.container).lacks_checksums
        if may_lack_checksums and (shard_index, version) not in self.checked:
            with self._ensuring_unchanged():
                published.check_older_shard(self.folder, self.shards[shard_index], self.files)
            self.checked.add((shard_index, version))

    @property
    def is_indexed(self) -> bool:
        """Returns whether `offsets` can be computed without scanning the shards."""
        return bool(self.stats.manifest) or all(shard.index for shard in self.shards)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Returns where each record begins, and where the last one ends.

        The offsets count bytes as if all shards were laid end to end. The first use reads the
        manifest, the index files or the shards, and raises a `DataError` if they are damaged.
        """
        with self._ensuring_unchanged():
            if self.stats.manifest:
                sizes = list(self.stats.sizes)
                lengths = index.manifest_lengths(
                    self._manifest_paths, self.files, sizes.index(self.size), len(sizes)
                )
            else:
                lengths = index.shard_lengths(self.folder, self.shards, self.files)
            offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            first_records = np.cumsum([0, *(shard.count for shard in self.shards)])
            if len(lengths) != self.count or (offsets[first_records] != self._shard_starts).any():
                raise published.damaged_shard(self.folder, "its manifest does not fit its shards")
        return offsets

    @property
    def _manifest_files(self) -> list[str]:
        """Returns the names of the manifest files of the chosen splits, split by split."""
        names = []
        for split in self.splits:
            names += [name for name in self.stats.manifest if layout.is_manifest_of(name, split)]
        return names

    @property
    def _manifest_paths(self) -> list[str]:
        return [storage.join(self.folder, name) for name in self._manifest_files]

    def column(self, name: str) -> list[Any]:
        """Returns one column of `table` as a list."""
        return self.table([name])[name].to_pylist()

    def table(self, names: Sequence[str]) -> "pa.Table":
        """Returns these columns of `columns.schema_of`, with a row for each record, in order.

        An attached column is null where an image has no value. The shards are read once if there
        is no manifest, or if an older one lacks a user's column.
        """
        # These load pyarrow, which a process that only decodes never needs.
        from beam_pipeline.dataset import columns

        attached = [name for name in names if name in self.stats.attached]
        own_names = [name for name in names if name not in attached]
        if attached and "id" not in own_names:
            own_names.append("id")
        if not self.stats.manifest or columns.only_in_records(self.stats, names):
            rows = self._scanned_table.select(own_names)
        else:
            rows = self._read_table(own_names)
        for name in attached:
            if name not in self._attached_columns:
                with self._ensuring_unchanged():
                    self._attached_columns[name] = self.attached_values(name).column(rows["id"])
            rows = rows.append_column(name, self._attached_columns[name])
        return rows.select(names)

    def attached_values(self, name: str) -> "Values":
        """Opens an attached column, as it was when this data set was opened."""
        from beam_pipeline.dataset.attached import Values

        with self._ensuring_unchanged():
            return Values(self.folder, self.stats, name, self.files)

    @functools.cached_property
    def _scanned_table(self) -> "pa.Table":
        from beam_pipeline.dataset import columns

        names = columns.schema_of(self.stats).names
        return self._read_table([name for name in names if name not in self.stats.attached])

    def _read_table(self, names: Sequence[str]) -> "pa.Table":
        import pyarrow as pa
        from pyarrow import compute

        from beam_pipeline.dataset import columns, manifest, migration

        stats = self.stats
        with_status = list(dict.fromkeys(["status", *names]))
        pieces: Iterator[pa.Table]
        with self._ensuring_unchanged():
            if not stats.manifest:
                pieces = (columns.typed(rows, stats, with_status) for rows in self._derived_rows())
            elif migration.is_needed(stats) and not set(names) <= _COLUMNS_OF_ALL_FORMATS:
                pieces = columns.read_columns(self.folder, stats, with_status, self._manifest_files)
            else:
                pieces = index.manifest_columns(self._manifest_paths, self.files, with_status)
            written = []
            for rows in pieces:
                # `equal` would make Arrow import pandas, which takes longer than all the rest.
                is_written = compute.starts_with(rows["status"], manifest.WRITTEN)
                written.append(rows.select(with_status).filter(is_written))
            if sum(map(len, written)) != self.count:
                raise published.damaged_shard(self.folder, "its manifest does not fit its shards")
        return pa.concat_tables(written or [columns.schema_of(stats).empty_table()]).select(names)

    def _derived_rows(self) -> Iterator["pa.Table"]:
        """Yields a table of manifest rows for each shard, from its records."""
        from beam_pipeline.dataset import derived_rows, manifest

        start = 0
        for shard in self.shards:
            records = self.records(np.arange(start, start + shard.count))
            rows = [derived_rows.row_of(record, self.stats, shard.split) for record in records]
            yield manifest.from_dicts(rows)
            start += shard.count

    def records(self, numbers: np.ndarray) -> Iterator[Record]:
        """Reads and parses the records with these numbers, and yields them in stored order."""
        for byte_range in self.ranges(numbers):
            for payload in self.payloads(byte_range, self.read(byte_range)).values():
                yield Record(example.parse(payload))

    def locate(self, numbers: np.ndarray) -> np.ndarray:
        """Returns a row for each record: the index of its shard, and its start and end there."""
        starts = self.offsets[numbers]
        shard_indices = np.searchsorted(self._shard_starts, starts, "right") - 1
        bases = self._shard_starts[shard_indices]
        return np.column_stack([shard_indices, starts - bases, self.offsets[numbers + 1] - bases])

    def ranges(self, numbers: np.ndarray, is_view: bool = False) -> list[ByteRange]:
        """Returns a few byte ranges that together hold these records, in stored order.

        A view gets more and shorter ranges, so that it reads little besides its own records.
        """
        wanted = np.unique(numbers)
        if not len(wanted):
            return []
        starts = self.offsets[wanted]
        ends = self.offsets[wanted + 1]
        shard_indices = np.searchsorted(self._shard_starts, starts, "right") - 1
        gaps = starts[1:] - ends[:-1]
        follows_long_gap = gaps > _LONGEST_GAP
        if is_view and self.stats.container == "parquet":
            # Two ranges in one row group would each fetch all of it.
            follows_long_gap = gaps > _LONGEST_PARQUET_GAP
        elif is_view:
            shortest_first = np.argsort(gaps, kind="stable")
            allowance = _VIEW_GAP_SHARE * (ends - starts).sum()
            follows_long_gap[shortest_first] |= np.cumsum(gaps[shortest_first]) > allowance
        # Neither term ever decreases, so the sum grows at a new shard or a new multiple.
        crosses_boundary = np.diff(shard_indices + starts // _LONGEST_READ) > 0
        range_starts = np.flatnonzero(follows_long_gap | crosses_boundary) + 1
        byte_ranges = []
        for first, stop in itertools.pairwise([0, *range_starts.tolist(), len(wanted)]):
            shard_index = int(shard_indices[first])
            base = int(self._shard_starts[shard_index])
            byte_range = ByteRange(
                shard=shard_index,
                base=base,
                start=int(starts[first]) - base,
                end=int(ends[stop - 1]) - base,
                numbers=wanted[first:stop].tolist(),
            )
            byte_ranges.append(byte_range)
        return byte_ranges

    def read(self, wanted: ByteRange) -> bytes:
        """Returns the bytes of a range, or raises a `DataError` if the data set was replaced."""
        shard = self.shards[wanted.shard]
        version = self.versions[wanted.shard]
        path = self.path(shard)
        self._check_once(wanted.shard, version)
        if version:
            with contextlib.suppress(ChangedError):
                return containers.read(path, wanted.start, wanted.end, version, self.files)
        # The file has no version, or a new one. It may only have been touched, so `stats.json`
        # decides whether this is still the same data set.
        with self._ensuring_unchanged():
            if version:
                self._check_once(wanted.shard, self._stat_shard(shard))
            return containers.read(path, wanted.start, wanted.end, files=self.files)

    def payload(self, wanted: ByteRange, data: bytes, number: int) -> bytes:
        """Returns one serialized record out of `data`, which `read(wanted)` returned.

        A damaged record raises a `DataError` that names its shard.
        """
        start, end = (self.offsets[number : number + 2] - wanted.base).tolist()
        framed = memoryview(data)[start - wanted.start : end - wanted.start]
        try:
            return self._framing.payload(framed)
        except framing.FramingError as error:
            path = self.path(self.shards[wanted.shard])
            raise published.damaged_shard(path, f"the record at byte {start:,} {error}") from None

    def payloads(self, wanted: ByteRange, data: bytes) -> dict[int, bytes]:
        """Returns each wanted serialized record of a range by its number, as `payload` does."""
        return {number: self.payload(wanted, data, number) for number in wanted.numbers}
