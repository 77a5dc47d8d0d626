"""Part files: a unit's framed records, size after size, and then a footer that has its rows."""

import contextlib
import shutil
import struct
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import zstandard
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import manifest, spans
from beam_pipeline.dataset.manifest import DROPPED
from beam_pipeline.errors import AlreadyExistsError, DataError, NotFoundError
from beam_pipeline.sample import hashing, tables
from beam_pipeline.selection.units import UnitKey
from beam_pipeline.storage import disk
from beam_pipeline.storage.crc import Crc32c

# Where the footer starts.
_TRAILER = struct.Struct("<Q")
_CHUNK = 2**20
_SPILL_IN_MEMORY = 8 * 2**20

# The reason and the detail for rows whose records stay out of the shards.
Dropped = dict[int, tuple[str, str]]
# This takes one image's framed record of each size.
AddRecords = Callable[[Sequence[bytes]], None]
# This makes a part's records, in order, and returns its rows with their `spans`.
Fill = Callable[[AddRecords], pa.Table]


class DamagedPartError(DataError):
    @classmethod
    def at(cls, path: str) -> "DamagedPartError":
        return cls(f"The work file {path} is damaged.\nRun the same command again to remake it.")


class Span(NamedTuple):
    path: str
    start: int
    end: int
    # Known if it is all of a part's records of one size.
    crc: str = ""
    # Set if it lies in a shard of the base.
    version: str = ""
    records: int = 1

    @property
    def length(self) -> int:
        return self.end - self.start

    def damaged(self) -> DataError:
        if not self.version:
            return DamagedPartError.at(self.path)
        return DataError(
            f"{self.path} is damaged.\nRestore it. Or, if it is the base's, delete it, and the "
            "same command encodes its images from their sources."
        )


def own_spans(frames: Sequence[bytes]) -> list[dict[str, Any]]:
    """Returns the `spans` of a row whose records are in the part file itself."""
    return [{"path": "", "version": "", "length": len(frame)} for frame in frames]


class Footer(NamedTuple):
    rows: pa.Table
    # For each size, these are the length and the checksum of the records in the part itself.
    held: list[int]
    crcs: list[str]

    def to_bytes(self) -> bytes:
        about = {"held": " ".join(map(str, self.held)), "crcs": " ".join(self.crcs)}
        data = tables.to_bytes(self.rows.replace_schema_metadata(about))
        packed = zstandard.ZstdCompressor(1, write_checksum=True).compress(data)
        return packed + _TRAILER.pack(sum(self.held))

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Self:
        try:
            rows = tables.from_bytes(zstandard.decompress(data[: -_TRAILER.size]))
        except (zstandard.ZstdError, ValueError, MemoryError):
            raise DamagedPartError.at(path) from None
        held, crcs = (rows.schema.metadata[name].decode().split() for name in (b"held", b"crcs"))
        return cls(rows.replace_schema_metadata(), list(map(int, held)), crcs)

    def rows_without(self, dropped: Dropped) -> pa.Table:
        """Returns the rows, with these marked as dropped."""
        if not dropped:
            return self.rows
        found: list[dict[str, Any]] = [{}] * len(self.rows)
        for row, (reason, detail) in dropped.items():
            found[row] = {"status": DROPPED, "reason": reason, "detail": detail}
        rows = manifest.filled(self.rows, found)
        return tables.set_where(rows, np.array(list(map(bool, found))), change=None)


@dataclass(frozen=True)
class Part:
    """A part file as the planner sees it: totals, and nothing for each record."""

    path: str
    key: UnitKey
    footer_start: int
    dropped: Dropped
    rows: int
    # Of the records that go into shards: their count, and for each size their byte ranges.
    count: int
    spans: list[list[Span]]

    @classmethod
    def of(cls, path: str, key: UnitKey, footer: Footer, dropped: Dropped | None = None) -> "Part":
        written, dropped = np.flatnonzero(manifest.is_written(footer.rows)), dropped or {}
        is_kept = ~np.isin(written, list(dropped))
        places = compute.list_flatten(footer.rows["spans"].take(written)).combine_chunks()
        by_size = []
        for size, crc in enumerate(footer.crcs):
            start, end = sum(footer.held[:size]), sum(footer.held[: size + 1])
            found = _joined(places[size :: len(footer.crcs)], is_kept, path, start)
            is_whole = len(found) == 1 and found[0][:3] == (path, start, end)
            by_size.append([found[0]._replace(crc=crc)] if is_whole else found)
        return cls(
            path, key, sum(footer.held), dropped, len(footer.rows), int(is_kept.sum()), by_size
        )

    def bytes(self, size: int) -> int:
        return sum(span.length for span in self.spans[size])

    def without(self, more: Dropped) -> tuple["Part", pa.Table]:
        """Returns the part with these left out as well, and its rows."""
        footer, dropped = self._footer(), more | self.dropped
        return Part.of(self.path, self.key, footer, dropped), footer.rows_without(dropped)

    def read_rows(self) -> pa.Table:
        return self._footer().rows_without(self.dropped)

    def read_lengths(self, size: int) -> list[int]:
        return spans.lengths(self.read_rows(), len(self.spans))[:, size].tolist()

    def _footer(self) -> Footer:
        return Footer.from_bytes(storage.read(self.path, self.footer_start), self.path)


def _joined(places: pa.StructArray, is_kept: np.ndarray, part: str, first: int) -> list[Span]:
    """Makes one span of the records that follow one another. The part's own begin at `first`."""
    files, paths = tables.codes(places.field("path"))
    lengths, is_own = (
        tables.numbers(places.field("length")),
        tables.is_in(places.field("path"), [""]),
    )
    own_starts = first + np.cumsum(lengths * is_own) - lengths
    starts = np.where(is_own, own_starts, tables.numbers(places.field("offset")))
    kept = np.flatnonzero(is_kept)
    if not len(kept):
        return []
    files, starts, ends = files[kept], starts[kept], (starts + lengths)[kept]
    follows = (files[1:] == files[:-1]) & (starts[1:] == ends[:-1])
    firsts = np.flatnonzero(np.append(True, ~follows))
    counts = np.diff(firsts, append=len(kept))
    versions = tables.values(places.field("version").take(kept[firsts]))
    columns = files[firsts], starts[firsts], ends[firsts + counts - 1], counts
    return [
        Span(paths[file] or part, start, end, "", version, count)
        for version, file, start, end, count in zip(
            versions, *(c.tolist() for c in columns), strict=True
        )
    ]


def part_stem(*origin: Any) -> str:
    """Of the spec, the unit and its first number. A run knows its parts by it before it begins."""
    return hashing.digest(*origin[:3])


class PartsFolder(NamedTuple):
    path: str
    # Whether an earlier run left any there.
    has_parts: bool
    # For a bucket: a local folder that takes new parts, while its disk has more than this free.
    local: str = ""
    least_free: int = 0

    def path_of(self, *origin: Any) -> str:
        """The name is a hash of all that the bytes depend on, which is how a rerun finds it."""
        name = part_stem(*origin) + (f"-{hashing.digest(*origin)}" if origin[3:] else "") + ".part"
        shared = storage.join(self.path, name)
        if not self.local:
            return shared
        if storage.stat(local := storage.join(self.local, name)):
            return local
        is_there = self.has_parts and storage.stat(shared)
        return shared if is_there or disk.free_bytes(self.local) < self.least_free else local

    def ensure(self, path: str, sizes: int, fill: Fill) -> tuple[Footer, bool]:
        """Returns a part's footer, and whether an earlier run made it. If not, `fill` makes it."""
        footer = reusable_part(path) if self.has_parts or not path.startswith(self.path) else None
        return footer or _write_part(path, sizes, fill), footer is not None


def _write_part(path: str, sizes: int, fill: Fill) -> Footer:
    """The first attempt to finish makes the file. Any other gets that one's footer."""
    try:
        # Not durable: a part is checked against its footer before a later run trusts it.
        with storage.writer(path, durable=False) as file:
            footer = _write_body(file, sizes, fill)
            file.write(footer.to_bytes())
    except AlreadyExistsError:
        if (existing := reusable_part(path)) is None:
            raise DamagedPartError.at(path) from None
        return existing
    return footer


def _write_body(file: IO[bytes], sizes: int, fill: Fill) -> Footer:
    held, crcs = [0] * sizes, [Crc32c() for _ in range(sizes)]
    with contextlib.ExitStack() as stack:
        spill_files = [
            stack.enter_context(tempfile.SpooledTemporaryFile(_SPILL_IN_MEMORY))
            for _ in range(sizes - 1)
        ]
        targets = file, *spill_files

        def add(frames: Sequence[bytes]) -> None:
            for size, frame in enumerate(frames):
                targets[size].write(frame)
                crcs[size].update(frame)
                held[size] += len(frame)

        rows = fill(add)
        for spill_file in spill_files:
            spill_file.seek(0)
            shutil.copyfileobj(spill_file, file, _CHUNK)
    published = [*manifest.SCHEMA.names, *manifest.user_columns(rows)]
    return Footer(rows.select([*published, "spans"]), held, [crc.hex() for crc in crcs])


def reusable_part(path: str) -> Footer | None:
    """The footer of a part that is there and whole. A damaged one is removed."""
    try:
        with storage.open_stream(path) as file:
            return _check_part(file, path)
    except NotFoundError:
        return None
    except DamagedPartError:
        storage.delete(path)
        return None


def _check_part(file: IO[bytes], path: str) -> Footer:
    size = file.seek(0, 2)
    file.seek(max(0, size - _TRAILER.size))
    start = int.from_bytes(file.read(_TRAILER.size), "little")
    file.seek(min(start, size))
    footer = Footer.from_bytes(file.read(), path)
    file.seek(0)
    for remaining, expected in zip(footer.held, footer.crcs, strict=True):
        crc = Crc32c()
        while chunk := file.read(min(_CHUNK, remaining)):
            crc.update(chunk)
            remaining -= len(chunk)
        if crc.hex() != expected or start != sum(footer.held):
            raise DamagedPartError.at(path)
    return footer
