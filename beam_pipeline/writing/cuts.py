"""How many shards a split gets, and at which records it is cut."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

# Given the places of some parts, the record lengths of each.
ReadLengths = Callable[[list[int]], Iterable[Sequence[int]]]


class Cut(NamedTuple):
    """How many records, and how many bytes, lie before it."""

    records: int
    offset: int


def wanted_shards(total_bytes: int, num_shards: int | None, shard_size: int, hosts: int) -> int:
    if num_shards:
        return -(-num_shards // hosts) * hosts
    return max(1, round(total_bytes / shard_size / hosts)) * hosts


def possible_shards(wanted: int, records: int, hosts: int) -> int:
    """No shard may be empty. The count stays a multiple of the hosts where it can."""
    return wanted if records >= wanted else records // hosts * hosts or records


def plan_cuts(
    counts: Sequence[int], sizes: Sequence[int], shards: int, read_lengths: ReadLengths
) -> list[Cut]:
    """`shards` + 1 cuts through parts of the given record counts and byte sizes.

    Each is at the record boundary nearest to an equal share, so that a shard is within one record
    of the mean. Only the parts that a cut falls in have their lengths read.
    """
    first_records = [0, *itertools.accumulate(counts)]
    first_bytes = [0, *itertools.accumulate(sizes)]
    records, total = first_records[-1], first_bytes[-1]

    def boundaries(starts: list[int], positions: list[int]) -> Iterable[tuple[int, list[int], int]]:
        """For each of the ascending positions: its part, that part's record offsets, and itself."""
        by_part = itertools.groupby(positions, lambda at: bisect.bisect_right(starts, at) - 1)
        groups = {part: list(inside) for part, inside in by_part}
        for part, lengths in zip(groups, read_lengths(list(groups)), strict=True):
            offsets = list(itertools.accumulate(lengths, initial=first_bytes[part]))
            yield from ((part, offsets, at) for at in groups[part])

    cuts = [Cut(0, 0)]
    targets = [total * number // shards for number in range(1, shards)]
    for part, offsets, target in boundaries(first_bytes, targets):
        after = bisect.bisect_right(offsets, target)
        nearest = after - (target - offsets[after - 1] <= offsets[after] - target)
        cuts.append(Cut(first_records[part] + nearest, offsets[nearest]))
    cuts.append(Cut(records, total))

    # A record larger than a shard draws several cuts to itself. Those move apart.
    moved: dict[int, int] = {}
    previous = 0
    for number in range(1, shards):
        previous = min(max(cuts[number].records, previous + 1), records - (shards - number))
        if previous != cuts[number].records:
            moved[previous] = number
    for part, offsets, record in boundaries(first_records, list(moved)):
        cuts[moved[record]] = Cut(record, offsets[record - first_records[part]])
    return cuts
