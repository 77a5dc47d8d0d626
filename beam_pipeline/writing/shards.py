"""Plans shards from the totals of parts, and copies their byte ranges into staged files."""

import bisect
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple, Self

from beam_pipeline import storage
from beam_pipeline.config.views import EncodeOptions, WriteOptions
from beam_pipeline.dataset import framing, layout, side_files
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.layout import ShardLayout
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.encoding.parts import DamagedPartError, Part, Span
from beam_pipeline.storage.crc import Crc32c
from beam_pipeline.storage.range_reader import RangeReader
from beam_pipeline.writing import cuts
from beam_pipeline.writing.transaction import Transaction

_CHUNK = 16 * 2**20


class Sharding(NamedTuple):
    layout: ShardLayout
    num_shards: int | None
    shard_size: int
    hosts: int = 1
    indexed: bool = False

    @classmethod
    def of(cls, options: WriteOptions, stored: EncodeOptions) -> Self:
        files = ShardLayout(stored.layout, stored.size_names)
        return cls(files, options.num_shards, options.shard_size, options.hosts, options.index)

    def shard_count(self, total_bytes: int, records: int) -> int:
        wanted = cuts.wanted_shards(total_bytes, self.num_shards, self.shard_size, self.hosts)
        return cuts.possible_shards(wanted, records, self.hosts)


class ShardPlan(NamedTuple):
    path: str
    split: str
    size: str
    records: int
    spans: list[Span]
    indexed: bool

    @property
    def bytes(self) -> int:
        return sum(span.end - span.start for span in self.spans)


def plan_shards(split: str, parts: Iterable[Part], sharding: Sharding) -> Iterator[ShardPlan]:
    """Each size is balanced by itself."""
    filled = sorted((part for part in parts if part.count), key=lambda part: part.key)
    for size in range(len(sharding.layout.sizes)) if filled else ():
        yield from _plan_size(split, filled, size, sharding)


def _plan_size(split: str, parts: list[Part], size: int, sharding: Sharding) -> Iterator[ShardPlan]:
    counts, sizes = [part.count for part in parts], [part.bytes(size) for part in parts]
    shards = sharding.shard_count(sum(sizes), sum(counts))

    def read_lengths(places: list[int]) -> Iterator[list[int]]:
        return storage.overlapped(lambda place: parts[place].read_lengths(size), places)

    spans = [span for part in parts for span in part.spans[size]]
    starts = [0, *itertools.accumulate(span.end - span.start for span in spans)]
    name = sharding.layout.sizes[size]
    bounds = itertools.pairwise(cuts.plan_cuts(counts, sizes, shards, read_lengths))
    for number, (first, last) in enumerate(bounds):
        records = last.records - first.records
        path = sharding.layout.shard_path(name, split, number, shards, records)
        inside = _slice(spans, starts, first.offset, last.offset)
        yield ShardPlan(path, split, name, records, inside, sharding.indexed)


def _slice(spans: list[Span], starts: list[int], start: int, end: int) -> list[Span]:
    inside = []
    for place in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end)):
        span = spans[place]
        shift = span.start - starts[place]
        bounds = max(span.start, start + shift), min(span.end, end + shift)
        inside.append(span if bounds == (span.start, span.end) else Span(span.path, *bounds))
    return inside


def stage_shard(transaction: Transaction, plan: ShardPlan) -> list[Shard | StagedFile]:
    """Every byte is checked on its way through, so a published shard is whole."""
    crc, lengths = Crc32c(), []
    with transaction.staging() as (path, file):
        for span in plan.spans:
            if span.crc and not plan.indexed:
                _copy_whole(span, file, crc)
            else:
                lengths += _copy_records(span, file, crc)
        size = file.tell()
    files = [StagedFile(name=plan.path, path=path, size=size, crc32c=crc.hex())]
    index = layout.index_path(plan.path) if plan.indexed else None
    if index:
        files.append(transaction.stage(index, side_files.record_index(lengths)))
    shard = Shard(
        path=plan.path,
        split=plan.split,
        size=plan.size,
        count=plan.records,
        bytes=size,
        crc32c=crc.hex(),
        index=index,
    )
    return [shard, *files]


def _copy(span: Span, target: IO[bytes], crc: Crc32c, start: int, end: int) -> bytes:
    chunk = storage.read(span.path, span.start + start, span.start + end)
    if len(chunk) != end - start:
        raise DamagedPartError.at(span.path)
    target.write(chunk)
    crc.update(chunk)
    return chunk


def _chunk_size(span: Span) -> int:
    return min(span.end - span.start, _CHUNK if storage.is_remote(span.path) else 2**20)


def _copy_whole(span: Span, target: IO[bytes], crc: Crc32c) -> None:
    own, length, step = Crc32c(), span.end - span.start, _chunk_size(span)
    for start in range(0, length, step):
        own.update(_copy(span, target, crc, start, min(length, start + step)))
    if own.hex() != span.crc:
        raise DamagedPartError.at(span.path)


def _copy_records(span: Span, target: IO[bytes], crc: Crc32c) -> list[int]:
    """Checks each by its own checksums, and gives their lengths."""
    reader = RangeReader(functools.partial(_copy, span, target, crc), span.end - span.start)
    try:
        stream = io.BufferedReader(reader, _chunk_size(span))
        return [len(payload) for payload in framing.read_payloads(stream)]
    except framing.FramingError:
        raise DamagedPartError.at(span.path) from None
