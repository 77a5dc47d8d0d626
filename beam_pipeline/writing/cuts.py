"""Computes how many shards a split gets, and at which records it is cut into them."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

# Takes the indices of some parts, and returns the lengths of the records in each of those parts.
ReadLengths = Callable[[list[int]], Iterable[Sequence[int]]]


class Cut(NamedTuple):
    """A boundary between two shards, given as the records and the bytes that lie before it."""

    records: int
    offset: int


def wanted_shards(total_bytes: int, num_shards: int | None, shard_size: int, hosts: int) -> int:
    """Returns the number of shards that the options ask for, which is a multiple of `hosts`.

    That is `num_shards` rounded up if it is given, and otherwise what is nearest to `shard_size`.
    """
    if num_shards:
        shards_per_host = (num_shards + hosts - 1) // hosts
    else:
        shards_per_host = max(1, round(total_bytes / shard_size / hosts))
    return shards_per_host * hosts


def possible_shards(wanted: int, records: int, hosts: int) -> int:
    """Returns `wanted`, or fewer shards if some would be empty.

    The result stays a multiple of `hosts`, unless there are fewer records than hosts.
    """
    if records >= wanted:
        return wanted
    if records < hosts:
        return records
    return records // hosts * hosts


def plan_cuts(
    counts: Sequence[int], sizes: Sequence[int], shards: int, read_lengths: ReadLengths
) -> list[Cut]:
    """Returns the `shards + 1` cuts, with both ends, that divide consecutive parts evenly by bytes.

    `counts` and `sizes` give the records and the bytes of each part. Each cut is at the record
    boundary nearest to its ideal offset, so that a shard is within one record of the mean size.
    Record lengths are read only for the parts that a cut falls in.
    """
    first_records = [0, *itertools.accumulate(counts)]
    first_bytes = [0, *itertools.accumulate(sizes)]
    total_records = first_records[-1]
    total_bytes = first_bytes[-1]

    def locate(positions: list[int], starts: list[int]) -> Iterator[tuple[int, int, list[int]]]:
        """Yields each position with its part and the byte offsets of that part's records.

        The positions ascend, and count either bytes or records. `starts` says where each part
        begins, in the same unit.
        """

        def part_at(position: int) -> int:
            return bisect.bisect_right(starts, position) - 1

        by_part = {part: list(group) for part, group in itertools.groupby(positions, part_at)}
        for part, lengths in zip(by_part, read_lengths(list(by_part)), strict=True):
            offsets = list(itertools.accumulate(lengths, initial=first_bytes[part]))
            for position in by_part[part]:
                yield position, part, offsets

    cuts = [Cut(0, 0)]
    targets = [total_bytes * number // shards for number in range(1, shards)]
    for target, part, offsets in locate(targets, first_bytes):
        after = bisect.bisect_right(offsets, target)
        before = after - 1
        is_before_nearer = target - offsets[before] <= offsets[after] - target
        nearest = before if is_before_nearer else after
        cuts.append(Cut(first_records[part] + nearest, offsets[nearest]))
    cuts.append(Cut(total_records, total_bytes))

    # Next to a record that is larger than a shard, several cuts can fall on the same boundary.
    # They are moved apart, so that no shard is empty.
    moved_cuts: dict[int, int] = {}  # From the record that a cut moves to, to the cut's index.
    record = 0
    for number in range(1, shards):
        earliest = record + 1
        latest = total_records - (shards - number)
        record = min(max(cuts[number].records, earliest), latest)
        if record != cuts[number].records:
            moved_cuts[record] = number
    for record, part, offsets in locate(list(moved_cuts), first_records):
        cuts[moved_cuts[record]] = Cut(record, offsets[record - first_records[part]])
    return cuts
