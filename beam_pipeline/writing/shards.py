"""Plans the shards of a split: which byte ranges of which parts are copied into each shard."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from beam_pipeline import storage
from beam_pipeline.config.views import EncodeOptions, WriteOptions
from beam_pipeline.dataset.layout import ShardLayout
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.encoding.parts import Span
from beam_pipeline.writing import cuts


class Sharding(NamedTuple):
    """The options that decide the names and the number of shards."""

    layout: ShardLayout
    # The number of shards for each split. If it is None, `shard_size` in bytes decides.
    num_shards: int | None
    shard_size: int
    # The number of shards is a multiple of this where possible.
    hosts: int = 1
    # Whether each shard gets an index file.
    indexed: bool = False

    @classmethod
    def of(cls, options: WriteOptions, encode_options: EncodeOptions) -> Self:
        """Returns the sharding that a conversion's options ask for."""
        layout = ShardLayout(
            encode_options.layout, encode_options.size_names, encode_options.container
        )
        return cls(
            layout=layout,
            num_shards=options.num_shards,
            shard_size=options.shard_size,
            hosts=options.hosts,
            indexed=options.index,
        )

    def shard_count(self, total_bytes: int, records: int) -> int:
        """Returns the number of shards for a split of this size, so that none is empty."""
        wanted = cuts.wanted_shards(total_bytes, self.num_shards, self.shard_size, self.hosts)
        return cuts.possible_shards(wanted, records, self.hosts)


class ShardPlan(NamedTuple):
    """The name of one shard, and the byte ranges that its records are copied from."""

    path: str
    split: str
    # The name of the image size.
    size: str
    records: int
    spans: list[Span]
    indexed: bool
    # The shard of the base that has exactly these records, if that shard can be kept.
    same_as: Shard | None = None

    @property
    def bytes(self) -> int:
        """Returns the total length of the shard's serialized records."""
        return sum(span.length for span in self.spans)


class _Piece(NamedTuple):
    """One span of a part's records."""

    span: Span
    part: Part
    # How many of the part's records precede the span.
    first_record: int


class _Run(NamedTuple):
    """Consecutive records: either one shard of the base to keep, or records to cut into shards."""

    pieces: list[_Piece]
    # The shard to keep, or None.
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
    """Yields a plan for each shard of a split, one image size after the other.

    Each image size is balanced separately. `keep` holds shards of the base by their full paths.
    Such a shard stays as it is if all of its records are still in the split.
    """
    keep = keep or {}
    filled = sorted((part for part in parts if part.count), key=lambda part: part.position)
    if not filled:
        return
    for size_index, size_name in enumerate(sharding.layout.sizes):
        runs = _group_into_runs(_pieces(filled, size_index), keep)
        shard_counts = _shard_counts(runs, sharding, keep)
        # A shard's name includes the total number of shards, so all are cut before any is named.
        contents = []
        for run, shard_count in zip(runs, shard_counts, strict=True):
            for records, spans in _cut_run(run, shard_count, size_index):
                contents.append((records, spans, run.same_as))
        for number, (records, spans, same_as) in enumerate(contents):
            yield ShardPlan(
                path=sharding.layout.shard_path(size_name, split, number, len(contents), records),
                split=split,
                size=size_name,
                records=records,
                spans=spans,
                indexed=sharding.indexed,
                same_as=same_as,
            )


def _pieces(parts: list[Part], size_index: int) -> Iterator[_Piece]:
    """Yields a `_Piece` for each span of each part, at the size with this index."""
    for part in parts:
        first_record = 0
        for span in part.spans[size_index]:
            yield _Piece(span, part, first_record)
            first_record += span.records


def _group_into_runs(pieces: Iterable[_Piece], keep: Mapping[str, Shard]) -> list[_Run]:
    """Returns a run for each complete shard in `keep`, and one for each stretch between those."""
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
    """Returns a list with the number of shards to cut each run into."""
    kept = next((run.same_as for run in runs if run.same_as), None)
    if not kept:
        # With no shard to keep, all records form a single run.
        return [sharding.shard_count(runs[0].bytes, runs[0].records)]

    # New shards aim at the size of the base's largest. The mean would fall with every small shard
    # that is appended.
    target_bytes = max(
        shard.record_bytes
        for shard in keep.values()
        if shard.split == kept.split and shard.size == kept.size
    )
    counts = []
    for run in runs:
        wanted = max(1, round(run.bytes / target_bytes))
        counts.append(min(run.records, wanted))

    # To reach a multiple of the hosts, the largest new run that has enough records is cut further.
    missing = -sum(counts) % sharding.hosts
    for index, run in sorted(enumerate(runs), key=lambda pair: -pair[1].bytes):
        if not run.same_as and counts[index] + missing <= run.records:
            counts[index] += missing
            break
    return counts


def _cut_run(run: _Run, shard_count: int, size_index: int) -> Iterator[tuple[int, list[Span]]]:
    """Yields the number of records and the spans of each shard that a run is cut into."""

    def record_lengths(piece_index: int) -> list[int]:
        span, part, first_record = run.pieces[piece_index]
        return part.read_lengths(size_index)[first_record : first_record + span.records]

    def read_lengths(piece_indices: list[int]) -> Iterable[list[int]]:
        return storage.parallel_map(record_lengths, piece_indices)

    spans = [piece.span for piece in run.pieces]
    record_counts = [span.records for span in spans]
    span_lengths = [span.length for span in spans]
    boundaries = cuts.plan_cuts(record_counts, span_lengths, shard_count, read_lengths)
    starts = [0, *itertools.accumulate(span_lengths)]
    for start, end in itertools.pairwise(boundaries):
        yield end.records - start.records, _slice_spans(spans, starts, start.offset, end.offset)


def _slice_spans(spans: list[Span], starts: list[int], start: int, end: int) -> list[Span]:
    """Returns the spans that hold the bytes from `start` to `end` of a run, trimmed to those.

    `starts` gives the offset in the run at which each span begins.
    """
    first = bisect.bisect_right(starts, start) - 1
    after_last = bisect.bisect_left(starts, end)
    sliced = []
    for index in range(first, after_last):
        span = spans[index]
        # This turns an offset in the run into an offset in the span's file.
        shift = span.start - starts[index]
        low = max(span.start, start + shift)
        high = min(span.end, end + shift)
        if low == span.start and high == span.end:
            sliced.append(span)
        else:
            # The checksum is that of the whole span, so it does not apply to a part of it.
            sliced.append(span._replace(start=low, end=high, crc=""))
    return sliced
