"""Part files: a unit's framed records, size after size, and then a footer that indexes them."""

import contextlib
import itertools
import json
import struct
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.errors import AlreadyExistsError, DataError, NotFoundError
from beam_pipeline.sample import Reject, fast_json, hashing
from beam_pipeline.selection.units import UnitKey
from beam_pipeline.storage.crc import Crc32c

# Where the footer starts.
_TRAILER = struct.Struct("<Q")
_CHUNK = 2**20
_SPOOL_IN_MEMORY = 8 * 2**20


class DamagedPartError(DataError):
    @classmethod
    def at(cls, path: str) -> "DamagedPartError":
        return cls(f"The work file {path} is damaged.\nRun the same command again to remake it.")


class Span(NamedTuple):
    path: str
    start: int
    end: int


class Encoded(NamedTuple):
    """What became of one sample."""

    row: ManifestRow | Reject
    # A framed record for each size.
    frames: Sequence[bytes] = ()
    contents: str = ""
    cpu_seconds: float = 0


@dataclass
class Footer:
    # For each size, the framed length of each record.
    lengths: list[list[int]]
    rows: list[ManifestRow]
    rejects: list[Reject]
    body_crc: str
    # A digest of the files that were read.
    contents: str

    @property
    def start(self) -> int:
        return sum(map(sum, self.lengths))


@dataclass(frozen=True)
class Part:
    """A part file as the planner sees it: totals, and nothing for each record."""

    path: str
    key: UnitKey
    footer_start: int
    skipped: frozenset[int]
    count: int
    # For each size, the byte ranges that go into shards.
    spans: list[list[Span]]

    @classmethod
    def of(
        cls, path: str, key: UnitKey, footer: Footer, skipped: frozenset[int] = frozenset()
    ) -> "Part":
        spans: list[list[Span]] = []
        offset = 0
        for lengths in footer.lengths:
            spans.append([])
            for skip, run in itertools.groupby(enumerate(lengths), lambda item: item[0] in skipped):
                start, offset = offset, offset + sum(length for _, length in run)
                if not skip:
                    spans[-1].append(Span(path, start, offset))
        return cls(path, key, footer.start, skipped, len(footer.rows) - len(skipped), spans)

    def bytes(self, size: int) -> int:
        return sum(span.end - span.start for span in self.spans[size])

    def read_footer(self) -> Footer:
        return _parse_footer(storage.read(self.path, self.footer_start), self.path)

    def read_lengths(self, size: int) -> list[int]:
        lengths = self.read_footer().lengths[size]
        return [length for index, length in enumerate(lengths) if index not in self.skipped]


class PartsFolder(NamedTuple):
    path: str
    # Whether an earlier run left any there.
    has_parts: bool

    def path_of(self, *origin: Any) -> str:
        """The name is a hash of all that the bytes depend on, which is how a rerun finds it."""
        return storage.join(self.path, f"{hashing.digest(*origin)}.part")

    def ensure(self, path: str, sizes: int, items: Iterable[Encoded]) -> tuple[Footer, bool]:
        """Also tells whether an earlier run made it. `items` are then left unread."""
        footer = reusable_part(path) if self.has_parts else None
        return footer or _write_part(path, sizes, items), footer is not None


def _write_part(path: str, sizes: int, items: Iterable[Encoded]) -> Footer:
    """The first attempt to finish makes the file. Any other gets that one's footer."""
    try:
        # Not durable: a part is checked against its footer before a later run trusts it.
        with storage.writer(path, durable=False) as file:
            footer = _write_body(file, sizes, items)
            file.write(zlib.compress(fast_json.dumps([*vars(footer).values()]), level=1))
            file.write(_TRAILER.pack(footer.start))
    except AlreadyExistsError:
        if (existing := reusable_part(path)) is None:
            raise DamagedPartError.at(path) from None
        return existing
    return footer


def _write_body(file: IO[bytes], sizes: int, items: Iterable[Encoded]) -> Footer:
    footer, crc, hashes = Footer([[] for _ in range(sizes)], [], [], "", ""), Crc32c(), []
    with contextlib.ExitStack() as stack:
        spools = [
            stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY))
            for _ in range(sizes - 1)
        ]
        for row, frames, contents, _ in items:
            hashes.append(contents)
            if isinstance(row, Reject):
                footer.rejects.append(row)
                continue
            footer.rows.append(row)
            crc.update(frames[0])
            for frame, target, lengths in zip(frames, (file, *spools), footer.lengths, strict=True):
                target.write(frame)
                lengths.append(len(frame))
        for spool in spools:
            spool.seek(0)
            while chunk := spool.read(_CHUNK):
                crc.update(chunk)
                file.write(chunk)
    footer.body_crc, footer.contents = crc.hex(), hashing.digest(hashes)
    return footer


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
    remaining = int.from_bytes(file.read(_TRAILER.size), "little")
    if remaining >= size:
        raise DamagedPartError.at(path)
    file.seek(0)
    crc = Crc32c()
    while chunk := file.read(min(_CHUNK, remaining)):
        crc.update(chunk)
        remaining -= len(chunk)
    footer = _parse_footer(file.read(), path)
    if footer.body_crc != crc.hex():
        raise DamagedPartError.at(path)
    return footer


def _parse_footer(data: bytes, path: str) -> Footer:
    try:
        lengths, rows, rejects, *digests = json.loads(zlib.decompress(data[: -_TRAILER.size]))
    except zlib.error:
        raise DamagedPartError.at(path) from None
    return Footer(lengths, [ManifestRow(*r) for r in rows], [Reject(*r) for r in rejects], *digests)
