"""Finds the k-th smallest sort key of a class, so that exactly k of its images go to one split.

A *stratum* is a set of images that are ranked together, such as a class. Its sort keys are gathered
on one worker, at about 20 bytes an image, while the rows stay where they are. The thresholds cut
the stratum into ranges of keys, and the index of a range is the *target* of the images in it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline.sample import tables

_IMAGES_PER_BUCKET = 500_000
# Stands in place of a target for an image that is not pinned to one.
FREE = -1

# A function that takes a stratum, its number of free images, and the number pinned to each target.
# It returns, for each target but the first, how many free images come before that target.
RanksOf = Callable[[str, int, Counter[int]], list[int]]


class Thresholds(dict[str, np.ndarray]):
    """The sort keys at which a new target starts, for each stratum."""

    merge = dict.update


class Ranked(NamedTuple):
    """A table of rows, with a second table that places them in their strata."""

    rows: pa.Table
    # One entry for each stratum that a row is in, which may be none or several. The columns are:
    #   row: the index in `rows`
    #   stratum: the stratum's name
    #   sort_key: a hash of the image's id
    #   pinned: the index of a target that is settled already, or `FREE`
    ranks: pa.Table


def make_ranked(
    rows: pa.Table,
    indices: np.ndarray,
    strata: tables.Column,
    sort_keys: np.ndarray,
    pinned: np.ndarray | int = FREE,
) -> Ranked:
    """Returns the rows with a `ranks` table that has the other arguments as its columns."""
    columns = {
        "row": indices,
        "stratum": strata,
        "sort_key": sort_keys,
        "pinned": np.full(len(indices), pinned, np.int32),
    }
    return Ranked(rows, pa.table(columns))


def partition(ranked: Ranked, images: int) -> Iterator[tuple[int, pa.Table]]:
    """Yields the `ranks` as `(bucket, table)` pairs, so that each stratum is whole in one bucket.

    `images` is the size of the whole input, which decides the number of buckets.
    """
    ranks = ranked.ranks.drop_columns("row")
    codes, strata = tables.codes(ranks["stratum"])
    stratum_hashes = tables.quick_hashes(tables.array(strata, pa.string()))
    bucket_count = 1 + images // _IMAGES_PER_BUCKET
    ranks = tables.with_columns(ranks, {"stratum": ranks["stratum"].dictionary_encode()})
    return tables.partition(ranks, stratum_hashes[codes] % bucket_count)


def find(bucket: Iterable[pa.Table], ranks_of: RanksOf) -> Thresholds:
    """Returns the thresholds of each stratum in one bucket from `partition`.

    For each count from `ranks_of`, the threshold is the sort key that has that many free images
    below it.
    """
    ranks = tables.concat(bucket)
    strata = ranks["stratum"].combine_chunks()
    stratum_names = tables.values(strata.dictionary)
    sort_keys = ranks["sort_key"].to_numpy()
    pinned = ranks["pinned"].to_numpy()
    thresholds = Thresholds()
    for code, indices in tables.group_rows(tables.numbers(strata.indices)):
        stratum = stratum_names[code]
        pins = pinned[indices]
        pin_values, pin_counts = np.unique(pins, return_counts=True)
        count_by_target = Counter(dict(zip(pin_values, pin_counts, strict=True)))
        free_count = int(count_by_target.pop(FREE, 0))
        cut_ranks = ranks_of(stratum, free_count, count_by_target)

        free_keys = np.sort(sort_keys[indices[pins == FREE]])
        # A cut after the last image needs no threshold.
        thresholds[stratum] = free_keys[[rank for rank in cut_ranks if rank < len(free_keys)]]
    return thresholds


def targets(ranks: pa.Table, thresholds: Thresholds) -> np.ndarray:
    """Returns each entry's pinned target, or else how many thresholds its sort key has reached."""
    codes, strata = tables.codes(ranks["stratum"])
    sort_keys = ranks["sort_key"].to_numpy()
    reached = np.zeros(len(ranks), int)
    for code, indices in tables.group_rows(codes):
        reached[indices] = np.searchsorted(thresholds[strata[code]], sort_keys[indices], "right")
    pinned = ranks["pinned"].to_numpy()
    return np.where(pinned == FREE, reached, pinned)
