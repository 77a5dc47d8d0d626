"""Plans shards from the totals of parts: which byte ranges go into each."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from beam_pipeline import storage
from beam_pipeline.config.views import EncodeOptions, WriteOptions
from beam_pipeline.dataset.layout import ShardLayout
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.encoding.parts import Part, Span
from beam_pipeline.writing import cuts


class Sharding(NamedTuple):
    layout: ShardLayout
    num_shards: int | None
    shard_size: int
    hosts: int = 1
    indexed: bool = False

    @classmethod
    def of(cls, options: WriteOptions, stored: EncodeOptions) -> Self:
        files = ShardLayout(stored.layout, stored.size_names, stored.container)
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
    # The shard of a base that it is, byte for byte.
    same_as: Shard | None = None

    @property
    def bytes(self) -> int:
        return sum(span.length for span in self.spans)


class _Piece(NamedTuple):
    span: Span
    part: Part
    # How many of the part's records precede it.
    first: int


class _Run(NamedTuple):
    """Consecutive records: one shard to keep, or some to cut."""

    pieces: list[_Piece]
    same_as: Shard | None

    @property
    def bytes(self) -> int:
        return sum(piece.span.length for piece in self.pieces)

    @property
    def records(self) -> int:
        return sum(piece.span.records for piece in self.pieces)


def plan_shards(
    split: str, parts: Iterable[Part], sharding: Sharding, keep: Mapping[str, Shard] | None = None
) -> Iterator[ShardPlan]:
    """Each size is balanced by itself. A shard in `keep` stays one if all of it is still there."""
    filled = sorted((part for part in parts if part.count), key=lambda part: part.key)
    for size, name in enumerate(sharding.layout.sizes if filled else ()):
        runs = _runs(_pieces(filled, size), keep or {})
        counts = _shard_counts(runs, sharding, keep or {})
        made = [
            (records, spans, run.same_as)
            for run, count in zip(runs, counts, strict=True)
            for records, spans in _cut(run, count, size)
        ]
        for number, (records, spans, same_as) in enumerate(made):
            path = sharding.layout.shard_path(name, split, number, len(made), records)
            yield ShardPlan(path, split, name, records, spans, sharding.indexed, same_as)


def _pieces(parts: list[Part], size: int) -> Iterator[_Piece]:
    for part in parts:
        firsts = itertools.accumulate((span.records for span in part.spans[size]), initial=0)
        yield from map(_Piece, part.spans[size], itertools.repeat(part), firsts)


def _runs(pieces: Iterable[_Piece], keep: Mapping[str, Shard]) -> list[_Run]:
    runs: list[_Run] = []
    for path, group in itertools.groupby(pieces, lambda piece: piece.span.path):
        run = _Run(list(group), keep.get(path))
        if run.same_as and run.bytes == run.same_as.record_bytes:
            runs.append(run)
        elif runs and not runs[-1].same_as:
            runs[-1].pieces.extend(run.pieces)
        else:
            runs.append(run._replace(same_as=None))
    return runs


def _shard_counts(runs: list[_Run], sharding: Sharding, keep: Mapping[str, Shard]) -> list[int]:
    if not (kept := next((run.same_as for run in runs if run.same_as), None)):
        return [sharding.shard_count(runs[0].bytes, runs[0].records)]
    # The mean would fall with each small shard that is appended.
    usual = max(
        s.record_bytes for s in keep.values() if (s.split, s.size) == (kept.split, kept.size)
    )
    counts = [min(run.records, max(1, round(run.bytes / usual))) for run in runs]
    missing = -sum(counts) % sharding.hosts
    for place, run in sorted(enumerate(runs), key=lambda pair: -pair[1].bytes):
        if not run.same_as and counts[place] + missing <= run.records:
            counts[place] += missing
            break
    return counts


def _cut(run: _Run, shards: int, size: int) -> Iterator[tuple[int, list[Span]]]:
    spans = [piece.span for piece in run.pieces]

    def lengths_in(place: int) -> list[int]:
        span, part, first = run.pieces[place]
        return part.read_lengths(size)[first : first + span.records]

    counts, sizes = [span.records for span in spans], [span.length for span in spans]
    found = cuts.plan_cuts(counts, sizes, shards, lambda at: storage.parallel_map(lengths_in, at))
    starts = [0, *itertools.accumulate(sizes)]
    for first, last in itertools.pairwise(found):
        yield last.records - first.records, _slice(spans, starts, first.offset, last.offset)


def _slice(spans: list[Span], starts: list[int], start: int, end: int) -> list[Span]:
    inside = []
    for place in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end)):
        span = spans[place]
        shift = span.start - starts[place]
        low, high = max(span.start, start + shift), min(span.end, end + shift)
        is_whole = (low, high) == (span.start, span.end)
        inside.append(span if is_whole else span._replace(start=low, end=high, crc=""))
    return inside
