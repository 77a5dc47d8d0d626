"""Assigns images to splits so that no group, and no set of copies, lies in two of them.

A *cluster* is all the images that are connected by being in one group or by being copies of each
other. A cluster gets its split in the first of these ways that applies:

1. It has a *fixed* image, whose split the input states or the base has published.
2. It has a *remembered* image, which the base once assigned but does not hold now.
3. It is *free*, and `balance` chooses.

This runs twice. Before encoding it knows only the groups, and afterwards also the copies.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset.manifest import RowClasses
from beam_pipeline.sample import hashing, tables
from beam_pipeline.selection import components
from beam_pipeline.selection.balance import SIZE, ClusterCounts, balance

# Stands for no split, no group or no set of copies.
NONE = -1
# In a table of counts, images without a class count as one more class, and the others follow.
_UNLABELLED = SIZE + 1


class Images(NamedTuple):
    """The images to assign. Each array has one value for each image."""

    # The index of the split so far, or `NONE`. The splits that have shares come first.
    splits: np.ndarray
    is_fixed: np.ndarray
    is_remembered: np.ndarray
    # Whether the image counts towards the shares.
    is_counted: np.ndarray
    # Whether the image is left out if it belongs in two splits at once.
    is_optional: np.ndarray
    # A number for the image's group, and one for its set of copies. Either may be `NONE`.
    groups: np.ndarray
    copies: np.ndarray
    # A seeded hash, which makes every choice that is otherwise open.
    keys: np.ndarray
    classes: RowClasses


class Assignment(NamedTuple):
    """The result of `assign`."""

    # The index of each image's split.
    splits: np.ndarray
    # Which optional images belong in two splits at once, and so must be left out.
    is_torn: np.ndarray
    # The number of counted images in each split that has a share, and the wanted number.
    sizes: np.ndarray
    target_sizes: np.ndarray
    # The indices of the counted images in the largest free cluster.
    largest: np.ndarray


def split_indices(splits: tables.Column, first: Iterable[str]) -> tuple[np.ndarray, list[str]]:
    """Returns the index of each split or `NONE`, and the names, which start with `first`."""
    names = list(first)
    names += sorted(set(tables.values(compute.unique(splits).drop_null())) - set(names))
    return tables.find(splits, pa.array(names, pa.string())), names


def assign(images: Images, shares: np.ndarray, to_restore: np.ndarray | None = None) -> Assignment:
    """Gives each cluster one split, such that each split gets its share of every class.

    `shares` has the relative size of each split. `to_restore` may give a split or `NONE` for each
    image. Its counts are then the targets, so no image moves unless a cluster requires it.
    """
    splits, is_torn = _follow_fixed(images)
    is_counted = images.is_counted & ~is_torn

    is_open = splits == NONE
    clusters = components.connected(
        np.where(is_open, images.groups, NONE), np.where(is_open, images.copies, NONE)
    )
    remembered = _commonest(clusters, np.where(images.is_remembered, images.splits, NONE))
    splits = np.where(is_open, remembered, splits)
    is_free = splits == NONE

    fixed = _count(images, np.where(is_counted, splits, NONE), len(shares))
    if to_restore is None:
        free = _count(images, np.where(is_counted & is_free, 0, NONE), 1)
        targets = np.outer(shares / shares.sum(), fixed.sum(axis=0) + free[0])
    else:
        targets = _count(images, np.where(is_torn, NONE, to_restore), len(shares))

    is_movable = is_free & is_counted
    split_by_root = _starting_splits(images, clusters, is_movable, shares)
    roots, contents = _contents(images, clusters, is_movable)
    split_by_root[roots] = balance(contents, split_by_root[roots], fixed, targets)
    splits = np.where(is_free, split_by_root[clusters], splits)

    return Assignment(
        splits=splits,
        is_torn=is_torn,
        sizes=np.bincount(splits[is_counted], minlength=len(shares))[: len(shares)],
        target_sizes=targets[:, SIZE],
        largest=np.flatnonzero(is_movable & np.isin(clusters, roots[:1])),
    )


def _follow_fixed(images: Images) -> tuple[np.ndarray, np.ndarray]:
    """Returns the split that the fixed images give to each image or `NONE`, and which are torn.

    A split spreads from group to copies and from copies to group, until it meets another split.
    An image is torn if its copies are fixed in several splits, or lie in another than its group.
    """
    splits = np.where(images.is_fixed, images.splits, NONE)
    is_torn = np.zeros(len(splits), bool)
    clusters = components.connected(images.groups, images.copies)
    has_fixed = np.isin(clusters, clusters[images.is_fixed])
    has_others = np.isin(clusters, clusters[~images.is_fixed])
    rows = np.flatnonzero(has_fixed & has_others)

    fixed = splits[rows]
    groups = components.first_with_same(images.groups[rows])
    copies = components.first_with_same(images.copies[rows])
    of_group = _commonest(groups, fixed)
    of_copies = _commonest(copies, fixed)
    group_is_divided = is_divided(groups, fixed)
    copies_are_divided = is_divided(copies, fixed)
    while True:
        from_copies = _commonest(groups, np.where(copies_are_divided, NONE, of_copies))
        of_group = np.where(of_group == NONE, from_copies, of_group)
        is_reached = (of_copies == NONE) & (of_group != NONE)
        if not is_reached.any():
            break
        of_copies = np.where(of_copies == NONE, _commonest(copies, of_group), of_copies)

    # A group that lies in several splits already cannot be mended, so its images follow copies.
    follows_group = (of_group != NONE) & ~group_is_divided
    splits[rows] = np.where(fixed == NONE, np.where(follows_group, of_group, of_copies), fixed)
    is_torn[rows] = copies_are_divided | (follows_group & (of_group != of_copies))
    return splits, is_torn & images.is_optional & ~images.is_fixed


def _commonest(roots: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Returns for each row the commonest split among the rows with its root, or `NONE`.

    Of equally common splits, the one with the lowest index wins.
    """
    voters = np.flatnonzero(splits != NONE)
    split_count = splits.max(initial=0) + 1
    pairs, votes = np.unique(roots[voters] * split_count + splits[voters], return_counts=True)
    pair_roots, pair_splits = np.divmod(pairs, split_count)
    most_votes_first = np.lexsort((-votes, pair_roots))
    _, firsts = np.unique(pair_roots[most_votes_first], return_index=True)
    winners = most_votes_first[firsts]
    split_by_root = np.full(len(roots), NONE)
    split_by_root[pair_roots[winners]] = pair_splits[winners]
    return split_by_root[roots]


def is_divided(roots: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Returns for each row whether the rows with its root have several splits, besides `NONE`."""
    has_split = splits != NONE
    any_split_by_root = np.full(len(roots), NONE)
    any_split_by_root[roots[has_split]] = splits[has_split]
    differs = has_split & (splits != any_split_by_root[roots])
    return np.isin(roots, roots[differs])


def _starting_splits(
    images: Images, clusters: np.ndarray, is_movable: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Returns the split in which each free cluster starts, at the index of the cluster's root."""
    # A cluster starts where its image with the lowest key is, which is a random choice by share.
    lowest_keys = np.full(len(clusters), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest_keys, clusters[is_movable], images.keys[is_movable])
    is_leader = is_movable & (images.keys == lowest_keys[clusters])
    starts = images.splits.copy()
    starts[clusters[is_leader]] = images.splits[is_leader]

    # If most images are single, they can make room for the clusters. A cluster then starts where
    # most of it is. That moves the fewest images, and keeps large clusters out of small splits.
    sizes = np.bincount(clusters[is_movable], minlength=len(clusters))
    if 2 * np.count_nonzero(sizes == 1) > sizes.sum():
        is_in_large = is_movable & (sizes[clusters] > 2)
        commonest = _commonest(clusters, np.where(is_in_large, images.splits, NONE))
        starts = np.where(sizes > 2, commonest, starts)

    # The lowest of several keys tends to be small, so only its low bits are evenly spread.
    half_bits = hashing.BITS // 2
    fractions = lowest_keys % 2**half_bits / 2**half_bits
    drawn = np.searchsorted(np.cumsum(shares[:-1]) / shares.sum(), fractions, "right")
    has_share = (starts != NONE) & (starts < len(shares))
    return np.where(has_share, starts, drawn)


def _entries(images: Images, is_wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the image and the column of everything that the wanted images add to the counts."""
    classes = images.classes
    wanted = np.flatnonzero(is_wanted)
    is_unlabelled = is_wanted.copy()
    is_unlabelled[classes.rows] = False
    unlabelled = np.flatnonzero(is_unlabelled)
    has_wanted_image = is_wanted[classes.rows]
    rows = [wanted, unlabelled, classes.rows[has_wanted_image]]
    columns = [
        np.full(len(wanted), SIZE),
        np.full(len(unlabelled), _UNLABELLED),
        classes.codes[has_wanted_image] + _UNLABELLED + 1,
    ]
    return np.concatenate(rows), np.concatenate(columns)


def _column_count(images: Images) -> int:
    return _UNLABELLED + 1 + len(images.classes.names)


def _count(images: Images, splits: np.ndarray, split_count: int) -> np.ndarray:
    """Returns a table of counts, with a row for each of the first `split_count` splits."""
    rows, columns = _entries(images, (splits != NONE) & (splits < split_count))
    width = _column_count(images)
    counts = np.bincount(splits[rows] * width + columns, minlength=split_count * width)
    return counts.reshape(split_count, width).astype(float)


def _contents(
    images: Images, clusters: np.ndarray, is_wanted: np.ndarray
) -> tuple[np.ndarray, ClusterCounts]:
    """Returns the roots of the wanted images' clusters, largest first, and what each one holds."""
    sizes = np.bincount(clusters[is_wanted], minlength=len(clusters))
    roots = np.flatnonzero(sizes)
    roots = roots[np.lexsort((images.keys[roots], -sizes[roots]))]
    rank_by_root = np.zeros(len(clusters), int)
    rank_by_root[roots] = np.arange(len(roots))

    rows, columns = _entries(images, is_wanted)
    width = _column_count(images)
    cells, counts = np.unique(rank_by_root[clusters[rows]] * width + columns, return_counts=True)
    ranks, columns = np.divmod(cells, width)
    return roots, ClusterCounts(clusters=ranks, columns=columns, counts=counts)
