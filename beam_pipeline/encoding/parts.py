"""Writes and reads part files, the work files that hold one unit's records until shards are cut.

A part file holds, in this order:

1. the unit's serialized records at the first size, then those at the second size, and so on;
2. a footer with the unit's manifest rows, and the length and checksum of each size's records;
3. a trailer with the offset of the footer.

A record that is reused from a base or an input is not copied in. Its row only points at it.
"""

import contextlib
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import zstandard
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.manifest import DROPPED
from beam_pipeline.errors import AlreadyExistsError, DataError, NotFoundError
from beam_pipeline.sample import hashing, tables
from beam_pipeline.storage import disk
from beam_pipeline.storage.crc import Crc32c

_TRAILER = struct.Struct("<Q")
_CHUNK_BYTES = 2**20
# The records of a later size wait in memory up to this many bytes, and then in a temporary file.
_SPILL_IN_MEMORY = 8 * 2**20
# A part's stem is a hash of this many values of its origin.
_VALUES_IN_STEM = 3

# The reason and the detail, by row index, for rows whose records stay out of the shards.
Dropped = dict[int, tuple[str, str]]
# A callback that appends one image's serialized records, one for each size, to a part.
AddRecords = Callable[[Sequence[bytes]], None]
# A function that gives a part's records to the callback, in order, and returns the part's rows
# with their `spans`.
Fill = Callable[[AddRecords], pa.Table]


class DamagedPartError(DataError):
    """A part file is incomplete, or does not match its checksums."""

    @classmethod
    def for_path(cls, path: str) -> "DamagedPartError":
        """Returns the error for the part file at `path`, with its message."""
        return cls(f"The work file {path} is damaged.\nRun the same command again to remake it.")


class Span(NamedTuple):
    """A byte range of consecutive records, in a part file or in an existing shard."""

    path: str
    start: int
    end: int
    # The CRC32C, which is known only if the span is all of a part's records of one size.
    crc: str = ""
    # The file's version if it is an existing shard, such as the base's. Empty for a part file.
    version: str = ""
    # The number of records.
    records: int = 1

    @property
    def length(self) -> int:
        """Returns the number of bytes."""
        return self.end - self.start

    def damaged(self) -> DataError:
        """Returns the error to raise if the span's bytes are wrong, with the fix for its file."""
        if not self.version:
            return DamagedPartError.for_path(self.path)
        return DataError(
            f"{self.path} is damaged.\nRestore it. Or, if it belongs to the base, delete it and "
            "run the same command, which then encodes its images from their sources."
        )


def spans_in_part(records: Sequence[bytes]) -> list[dict[str, Any]]:
    """Returns the `spans` column of a row whose serialized records are in the part file itself."""
    return [{"path": "", "version": "", "length": len(record)} for record in records]


class Footer(NamedTuple):
    """The end of a part file, which describes its contents."""

    rows: pa.Table
    # For each size, the total bytes of the records that are in the part file itself.
    held: list[int]
    # For each size, the CRC32C of those bytes.
    crcs: list[str]

    def to_bytes(self) -> bytes:
        """Returns the compressed footer, followed by the trailer."""
        metadata = {"held": " ".join(map(str, self.held)), "crcs": " ".join(self.crcs)}
        data = tables.to_bytes(self.rows.replace_schema_metadata(metadata))
        compressed = zstandard.ZstdCompressor(1, write_checksum=True).compress(data)
        return compressed + _TRAILER.pack(sum(self.held))

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Self:
        """Parses the result of `to_bytes`. Raises DamagedPartError for `path` if that fails."""
        try:
            rows = tables.from_bytes(zstandard.decompress(data[: -_TRAILER.size]))
        except (zstandard.ZstdError, ValueError, MemoryError):
            raise DamagedPartError.for_path(path) from None
        metadata = rows.schema.metadata
        lengths = metadata[b"held"].decode().split()
        crcs = metadata[b"crcs"].decode().split()
        return cls(rows.replace_schema_metadata(), list(map(int, lengths)), crcs)

    @property
    def written_rows(self) -> np.ndarray:
        """Returns the indices of the rows that have records."""
        return np.flatnonzero(manifest.is_written(self.rows))

    def spans(self, path: str, is_kept: np.ndarray) -> list[list[Span]]:
        """Returns for each size the byte ranges of the kept records of the part file at `path`.

        `is_kept` has a value for each of the `written_rows`.
        """
        # Row after row, this has one location for each size.
        locations = compute.list_flatten(self.rows["spans"].take(self.written_rows))
        locations = locations.combine_chunks()
        size_count = len(self.crcs)
        spans_by_size = []
        for size, crc in enumerate(self.crcs):
            start = sum(self.held[:size])
            end = start + self.held[size]
            size_spans = _merge_adjacent(locations[size::size_count], is_kept, path, start)
            if len(size_spans) == 1:
                span = size_spans[0]
                if (span.path, span.start, span.end) == (path, start, end):
                    size_spans = [span._replace(crc=crc)]
            spans_by_size.append(size_spans)
        return spans_by_size

    def rows_with_dropped(self, dropped: Dropped) -> pa.Table:
        """Returns all rows, with those in `dropped` marked as dropped and their change cleared."""
        if not dropped:
            return self.rows
        updates: list[dict[str, Any]] = [{}] * len(self.rows)
        is_dropped = np.zeros(len(self.rows), bool)
        for index, (reason, detail) in dropped.items():
            updates[index] = {"status": DROPPED, "reason": reason, "detail": detail}
            is_dropped[index] = True
        rows = manifest.with_values(self.rows, updates)
        return tables.set_where(rows, is_dropped, change=None)


def _merge_adjacent(
    locations: pa.StructArray, is_kept: np.ndarray, part_path: str, first_offset: int
) -> list[Span]:
    """Returns a list of spans, one for each run of kept records that are adjacent in a file.

    A location without a path is in the part file, where such records begin at `first_offset`.
    """
    path_codes, paths = tables.codes(locations.field("path"))
    lengths = tables.numbers(locations.field("length"))
    is_in_part = tables.is_in(locations.field("path"), [""])
    starts_in_part = first_offset + np.cumsum(lengths * is_in_part) - lengths
    starts = np.where(is_in_part, starts_in_part, tables.numbers(locations.field("offset")))
    kept = np.flatnonzero(is_kept)
    if not len(kept):
        return []
    path_codes = path_codes[kept]
    starts = starts[kept]
    ends = starts + lengths[kept]

    follows_previous = (path_codes[1:] == path_codes[:-1]) & (starts[1:] == ends[:-1])
    run_firsts = np.flatnonzero(np.append(True, ~follows_previous))
    run_counts = np.diff(run_firsts, append=len(kept))
    run_lasts = run_firsts + run_counts - 1
    runs = zip(
        path_codes[run_firsts].tolist(),
        starts[run_firsts].tolist(),
        ends[run_lasts].tolist(),
        tables.values(locations.field("version").take(kept[run_firsts])),
        run_counts.tolist(),
        strict=True,
    )
    return [
        Span(path=paths[code] or part_path, start=start, end=end, version=version, records=count)
        for code, start, end, version, count in runs
    ]


def part_stem(*origin: Any) -> str:
    """Returns the start of a part's file name, which is a hash of the first three values.

    In a conversion those are the spec's digest, the unit's digest and the unit's first number.
    A run knows them before it begins, and so can recognise the parts that it may reuse.
    """
    return hashing.digest(*origin[:_VALUES_IN_STEM])


class PartsFolder(NamedTuple):
    """The folder for a run's part files, with an optional faster folder on the local disk."""

    path: str
    # Whether an earlier run left any parts in `path`.
    has_parts: bool
    # If `path` is in a bucket: a local folder that takes new parts instead.
    local: str = ""
    # The local folder is used only while its disk has at least this many bytes free.
    least_free: int = 0

    def path_of(self, *origin: Any) -> str:
        """Returns the path of an existing part with this origin, or else where to write it.

        `origin` is all that the part's bytes depend on. The name is a hash of it, which is how a
        rerun finds the part.
        """
        name = part_stem(*origin)
        if len(origin) > _VALUES_IN_STEM:
            name += f"-{hashing.digest(*origin)}"
        name += ".part"
        shared_path = storage.join(self.path, name)
        if not self.local:
            return shared_path
        local_path = storage.join(self.local, name)
        if storage.stat(local_path):
            return local_path
        if self.has_parts and storage.stat(shared_path):
            return shared_path
        if disk.free_bytes(self.local) < self.least_free:
            return shared_path
        return local_path

    def ensure(self, path: str, sizes: int, fill: Fill) -> tuple[Footer, bool]:
        """Writes a part with `fill`, unless an intact one exists. `sizes` is the number of sizes.

        Returns the part's footer, and whether the part existed already.
        """
        is_local = not path.startswith(self.path)
        if self.has_parts or is_local:
            footer = reusable_part(path)
            if footer is not None:
                return footer, True
        return write_part(path, sizes, fill), False


def write_part(path: str, sizes: int, fill: Fill) -> Footer:
    """Writes a part and returns its footer. If another attempt finishes first, its part is used."""
    try:
        # Not durable: a part is checked against its footer before a later run trusts it.
        with storage.writer(path, durable=False) as file:
            footer = _write_records(file, sizes, fill)
            file.write(footer.to_bytes())
    except AlreadyExistsError:
        existing = reusable_part(path)
        if existing is None:
            raise DamagedPartError.for_path(path) from None
        return existing
    return footer


def _write_records(file: IO[bytes], sizes: int, fill: Fill) -> Footer:
    """Writes the records of `fill` grouped by size, and returns the footer that describes them."""
    lengths = [0] * sizes
    crcs = [Crc32c() for _ in range(sizes)]
    with contextlib.ExitStack() as stack:
        # The first size goes straight to the file. The others wait until it is complete.
        spill_files = [
            stack.enter_context(tempfile.SpooledTemporaryFile(_SPILL_IN_MEMORY))
            for _ in range(sizes - 1)
        ]
        targets = (file, *spill_files)

        def add(records: Sequence[bytes]) -> None:
            for size, record in enumerate(records):
                targets[size].write(record)
                crcs[size].update(record)
                lengths[size] += len(record)

        rows = fill(add)
        for spill_file in spill_files:
            spill_file.seek(0)
            shutil.copyfileobj(spill_file, file, _CHUNK_BYTES)
    published_columns = [*manifest.SCHEMA.names, *manifest.user_columns(rows)]
    return Footer(rows.select([*published_columns, "spans"]), lengths, [crc.hex() for crc in crcs])


def reusable_part(path: str) -> Footer | None:
    """Returns the footer of an intact part, or None. A damaged part is deleted."""
    try:
        with storage.open_stream(path) as file:
            return _verify_part(file, path)
    except NotFoundError:
        return None
    except DamagedPartError:
        storage.delete(path)
        return None


def _verify_part(file: IO[bytes], path: str) -> Footer:
    """Reads a whole part and returns its footer. Raises DamagedPartError if they disagree."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(max(0, file_size - _TRAILER.size))
    footer_start = int.from_bytes(file.read(_TRAILER.size), "little")
    file.seek(min(footer_start, file_size))
    footer = Footer.from_bytes(file.read(), path)
    file.seek(0)
    for remaining, expected_crc in zip(footer.held, footer.crcs, strict=True):
        crc = Crc32c()
        while chunk := file.read(min(_CHUNK_BYTES, remaining)):
            crc.update(chunk)
            remaining -= len(chunk)
        if crc.hex() != expected_crc or footer_start != sum(footer.held):
            raise DamagedPartError.for_path(path)
    return footer
