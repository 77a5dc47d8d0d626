"""Finds which of a run's images are copies of each other, and which of them `--duplicates` drops.

Copies are known only after the images were read and encoded. The perceptual hashes are searched in
buckets, each of which yields *links* between the numbers of alike images. One worker then joins the
links of all buckets.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from beam_pipeline.curation import near
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.manifest import DUPLICATE, LEAK, NEAR_DUPLICATE
from beam_pipeline.encoding.parts import Dropped
from beam_pipeline.sample import tables
from beam_pipeline.sample.split_names import TEST, VALIDATION
from beam_pipeline.selection import components

# About how many hashes one worker holds while it looks for near-duplicates.
_HASHES_PER_BUCKET = 2_000_000
# In the key of a bucket, this band number means that the bucket is searched in all bands.
_EVERY_BAND = -1

# Among the copies of an image, the copy in the split with the lowest rank is kept.
_SPLIT_RANKS = {TEST: 0, VALIDATION: 1}
# The rank of train and of every fold.
TRAINING = 2
# The rank of an image that may yet go to any split.
UNDECIDED = 3
# With the id of the original, this is the `detail` of an image that was dropped by its embedding.
# Later updates read it from the manifest, so it must not change.
ALTERED_COPY = "it is an altered copy of"


def partition_hashes(rows: pa.Table, images: int) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    """Yields ((band, bucket number), rows) pairs for `find_links`.

    If one worker can hold the hashes of all `images` in the run, there is a single bucket.
    Otherwise each row is sent to the buckets that the values of its bands decide.
    """
    rows = rows.select(["number", *near.COLUMNS])
    bucket_count = 1 + images // _HASHES_PER_BUCKET
    if bucket_count == 1:
        yield (_EVERY_BAND, 0), rows
        return
    hashes = near.PerceptualHashes.of(rows)
    rows = rows.filter(hashes.is_usable)
    for band in range(near.BANDS):
        buckets = (hashes.band_values(band)[hashes.is_usable] % bucket_count).astype(int)
        as_is, transposed = buckets.T
        is_elsewhere = transposed != as_is
        both = tables.concat([rows, rows.filter(is_elsewhere)])
        for bucket, bucket_rows in tables.partition(
            both, np.append(as_is, transposed[is_elsewhere])
        ):
            yield (band, bucket), bucket_rows


def find_links(key: tuple[int, int], bucket: Iterable[pa.Table]) -> np.ndarray:
    """Returns pairs of numbers, of shape (2, pairs), that connect a bucket's near-duplicates."""
    band, _ = key
    numbers_by_table = []

    def noting_numbers() -> Iterator[pa.Table]:
        for rows in bucket:
            numbers_by_table.append(rows["number"].to_numpy().copy())
            yield rows

    hashes = near.PerceptualHashes.of_tables(noting_numbers())
    numbers = np.concatenate(numbers_by_table)
    bands = range(near.BANDS) if band == _EVERY_BAND else [band]
    roots = near.find_copies(hashes, np.argsort(numbers), bands)
    linked = np.flatnonzero(roots != np.arange(len(roots)))
    return np.stack([numbers[linked], numbers[roots[linked]]])


class Copies(NamedTuple):
    """The sets of copies among some rows. Each array has the lowest row index of each row's set."""

    # The sets of identical files.
    identical: np.ndarray
    # The sets of identical files and near-duplicates.
    alike: np.ndarray
    # Pairs of rows, with the shape (2, pairs), that are cropped, tilted or recoloured copies.
    # Unlike the sets above, they are not transitive.
    altered: np.ndarray = np.zeros((2, 0), np.int64)

    @classmethod
    def of(cls, rows: pa.Table, links: Iterable[np.ndarray]) -> Self:
        """Returns the sets among rows that are sorted by `number`, given all `find_links`."""
        identical = components.first_with_same(tables.sorted_codes(rows["sha256"]))
        alike = identical.copy()
        numbers = rows["number"].to_numpy()
        for pairs in links:
            components.join(alike, np.searchsorted(numbers, pairs))
        return cls(identical, alike)


def split_ranks(splits: tables.Column) -> np.ndarray:
    """Returns 0 for each test image, 1 for each validation image, and `TRAINING` for any other."""
    ranks = np.full(len(splits), TRAINING)
    for split, rank in _SPLIT_RANKS.items():
        ranks[tables.is_in(splits, [split])] = rank
    return ranks


def keep_priority_keys(
    ranks: np.ndarray, is_new: np.ndarray, pixels: np.ndarray, rows: pa.Table
) -> list[np.ndarray]:
    """Returns sort keys that put the copy to keep first, with the most important key first.

    Args:
        ranks: The `split_ranks` of the images. A held-out copy is preferred.
        is_new: Whether the base lacks the image. A copy that the base already has is preferred.
        pixels: The number of useful pixels. After a labelled copy, a large, sharp one is preferred.
        rows: The `labels` of the images, and their `id`, which breaks ties.
    """
    id_ranks = tables.sorted_codes(rows["id"])
    return [ranks, is_new, manifest.list_lengths(rows["labels"]) == 0, -pixels, id_ranks]


def best_of_each(sets: np.ndarray, priority_keys: list[Any]) -> np.ndarray:
    """Returns for each row the index of the row that is first by these keys in its set."""
    # `lexsort` sorts by its last key first.
    best_first = np.lexsort((*priority_keys[::-1], sets))
    _, starts = np.unique(sets[best_first], return_index=True)
    _, set_indices = np.unique(sets, return_inverse=True)
    return best_first[starts][set_indices]


def to_drop(rows: pa.Table, copies: Copies, mode: str, ranks: np.ndarray) -> Dropped:
    """Returns the written rows that this value of --duplicates drops, given their `split_ranks`."""
    kinds = []
    if mode in ("drop_near", "drop_leaks"):
        kinds.append((copies.alike, NEAR_DUPLICATE, "it looks like"))
    if mode != "report":
        kinds.append((copies.identical, DUPLICATE, "it is the same file as"))

    # For an image that has several kinds of copy, the reason for the closest kind wins.
    drops = _altered_to_drop(rows, copies, mode, ranks)
    for roots, reason, relation in kinds:
        members = np.flatnonzero(tables.mask(rows["written"]) & (components.sizes(roots) > 1))
        member_rows = tables.take_in_order(rows, members)
        best = best_of_each(roots[members], _priority_keys(member_rows, ranks[members]))
        kept = members[best]
        is_dropped = members != kept
        if mode == "drop_leaks":
            is_dropped = (ranks[members] == TRAINING) & (ranks[kept] < TRAINING)
            reason = LEAK
        kept_ids = tables.values(member_rows["id"].take(best[is_dropped]))
        for row, kept_id in zip(members[is_dropped].tolist(), kept_ids, strict=True):
            drops[row] = (reason, f"{relation} {kept_id}")
    return drops


def _priority_keys(rows: pa.Table, ranks: np.ndarray) -> list[np.ndarray]:
    return keep_priority_keys(ranks, tables.mask(rows["is_new"]), rows["pixels"].to_numpy(), rows)


def _altered_to_drop(rows: pa.Table, copies: Copies, mode: str, ranks: np.ndarray) -> Dropped:
    """Returns the written rows to drop because they are altered copies of an image that stays."""
    sets = copies.alike
    members = np.flatnonzero(tables.mask(rows["written"]) & np.isin(sets, sets[copies.altered]))
    if not len(members):
        return {}
    member_rows = tables.take_in_order(rows, members)
    keys = _priority_keys(member_rows, ranks[members])
    ids = dict(zip(members.tolist(), tables.values(member_rows["id"]), strict=True))
    members_by_set = {root: members[indices] for root, indices in tables.group_rows(sets[members])}

    drops: Dropped = {}
    worse, better, _ = order_pairs(sets, copies.altered, members, keys)
    for copy, original in zip(worse.tolist(), better.tolist(), strict=True):
        if copy in drops or original in drops:
            continue
        reason = NEAR_DUPLICATE
        dropped = members_by_set[sets[copy]]
        if mode == "drop_leaks":
            reason = LEAK
            dropped = dropped[(ranks[dropped] == TRAINING) & (ranks[original] < TRAINING)]
        for row in dropped.tolist():
            drops.setdefault(row, (reason, f"{ALTERED_COPY} {ids[original]}"))
    return drops


def order_pairs(
    sets: np.ndarray, pairs: np.ndarray, members: np.ndarray, priority_keys: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tells the copy from the original in each pair of rows, where a set's best row stands for it.

    Args:
        sets: The set of known copies that each row belongs to.
        pairs: Pairs of rows, with the shape (2, pairs).
        members: The rows that may stand for a set. A pair is left out if one of its sets has none.
        priority_keys: The `keep_priority_keys` of `members`.

    Returns:
        The copies, their originals, and their indices in `pairs`. The best original comes first.
    """
    best_first = members[np.lexsort(priority_keys[::-1])]
    place_by_set = np.full(len(sets), len(members))
    np.minimum.at(place_by_set, sets[best_first], np.arange(len(members)))
    better, worse = np.sort(place_by_set[sets[pairs]], axis=0)
    order = np.lexsort((worse, better))
    order = order[(better[order] < worse[order]) & (worse[order] < len(members))]
    return best_first[worse[order]], best_first[better[order]], order
