"""Finds the k-th smallest hash of a class, so that exactly k of its images can go to one split.

The hashes of a class meet on one worker, at about 20 bytes an image. The rows stay where they are.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline.sample import tables

_IMAGES_PER_BUCKET = 500_000
FREE = -1

# Given a stratum, the number of its free images and the number pinned to each target, this returns
# the ranks at which the next target starts.
RanksOf = Callable[[str, int, Counter[int]], list[int]]


class Thresholds(dict[str, np.ndarray]):
    """The thresholds of each stratum: of images that are ranked together, such as a class."""

    merge = dict.update


class Ranked(NamedTuple):
    """Rows, with the places that they have in their strata."""

    rows: pa.Table
    # Each `row` has none, one or several. The members of a group share a `place`. `pinned` is the
    # number of a target that is settled already, or `FREE`.
    ranks: pa.Table


def ranked(
    rows: pa.Table,
    numbers: np.ndarray,
    strata: tables.Column,
    places: np.ndarray,
    pinned: np.ndarray | int = FREE,
) -> Ranked:
    targets = np.full(len(numbers), pinned, np.int32)
    return Ranked(
        rows, pa.table({"row": numbers, "stratum": strata, "place": places, "pinned": targets})
    )


def partition(items: Ranked, images: int) -> Iterator[tuple[int, pa.Table]]:
    """Divides ranks among buckets, so that each stratum is whole in one."""
    ranks = items.ranks.drop_columns("row")
    codes, strata = tables.codes(ranks["stratum"])
    buckets = tables.quick_hashes(tables.array(strata, pa.string()))
    ranks = tables.with_columns(ranks, {"stratum": ranks["stratum"].dictionary_encode()})
    return tables.partition(ranks, buckets[codes] % (1 + images // _IMAGES_PER_BUCKET))


def find(bucket: Iterable[pa.Table], ranks_of: RanksOf) -> Thresholds:
    """Returns, for each rank, the place below which that many lie, as nearly as groups allow."""
    ranks, found = tables.concat(bucket), Thresholds()
    strata = ranks["stratum"].combine_chunks()
    places, pinned = ranks["place"].to_numpy(), ranks["pinned"].to_numpy()
    names = tables.values(strata.dictionary)
    for code, members in tables.group_rows(tables.numbers(strata.indices)):
        counts = Counter(dict(zip(*np.unique(pinned[members], return_counts=True), strict=True)))
        wanted = ranks_of(names[code], int(counts.pop(FREE, 0)), counts)
        distinct, weights = np.unique(places[members[pinned[members] == FREE]], return_counts=True)
        firsts = np.searchsorted(np.cumsum(weights) - weights / 2, wanted)
        found[names[code]] = distinct[firsts[firsts < len(distinct)]]
    return found


def targets(ranks: pa.Table, thresholds: Thresholds) -> np.ndarray:
    """Returns the number of the target of each rank: how many thresholds its place has reached."""
    codes, strata = tables.codes(ranks["stratum"])
    places, found = ranks["place"].to_numpy(), np.zeros(len(ranks), int)
    for code, members in tables.group_rows(codes):
        found[members] = np.searchsorted(thresholds[strata[code]], places[members], "right")
    pinned = ranks["pinned"].to_numpy()
    return np.where(pinned == FREE, found, pinned)
