"""The assignment of clusters to splits, on arrays."""

import itertools

import numpy as np
import pytest

from beam_pipeline.dataset.manifest import RowClasses
from beam_pipeline.selection import clusters
from beam_pipeline.selection.clusters import NONE


def images_of(groups, has_class, rng, **fields):
    """`has_class` has a row for each image and a column for each class."""
    count = len(groups)
    nothing = np.zeros(count, bool)
    defaults = {
        "splits": np.full(count, NONE),
        "is_fixed": nothing,
        "is_remembered": nothing,
        "is_counted": ~nothing,
        "is_optional": nothing,
        "groups": np.array(groups),
        "copies": np.full(count, NONE),
        "keys": rng.integers(0, 2**64, count, np.uint64),
        "classes": RowClasses(*np.nonzero(has_class), [str(n) for n in range(has_class.shape[1])]),
    }
    return clusters.Images(**defaults | fields)


def counts_by_split(splits, has_class, split_count):
    return np.eye(split_count)[splits].T @ has_class


@pytest.mark.parametrize("seed", range(40))
def test_clusters_stay_whole_and_sizes_are_within_the_largest(seed):
    rng = np.random.default_rng(seed)
    sizes = np.ceil(rng.lognormal(rng.uniform(0, 2), rng.uniform(0, 1), rng.integers(6, 400)))
    groups = np.repeat(np.arange(len(sizes)), sizes.astype(int))
    has_class = rng.random((len(groups), rng.integers(1, 40))) < 0.1
    shares = [np.ones(5), np.array([0.9, 0.05, 0.05]), np.array([0.8, 0.2])][seed % 3]
    splits = clusters.assign(images_of(groups, has_class, rng), shares).splits

    assert len(set(zip(groups, splits, strict=True))) == len(sizes)
    counts = np.bincount(splits, minlength=len(shares))
    assert np.abs(counts - len(groups) * shares / shares.sum()).max() <= sizes.max()
    assert counts.all()


@pytest.mark.parametrize("seed", range(10))
def test_a_perfect_division_of_a_few_groups_is_found(seed):
    rng = np.random.default_rng(seed)
    # Each of three folds gets 30 images of each class, cut at random into three groups.
    cuts = np.sort(rng.integers(1, 30, (3, 2, 3)), axis=1)
    contents = np.diff(cuts, axis=1, prepend=0, append=30).reshape(9, 3)
    groups = np.repeat(np.arange(9), contents.sum(axis=1))
    labels = np.concatenate([np.repeat(np.arange(3), row) for row in contents])
    has_class = np.eye(3)[labels]
    splits = clusters.assign(images_of(groups, has_class, rng), np.ones(3)).splits
    assert (counts_by_split(splits, has_class, 3) == 30).all()


def test_sizes_hold_where_each_class_is_one_group():
    groups = np.repeat(np.arange(500), 6)
    images = images_of(groups, np.eye(500)[groups], np.random.default_rng(0))
    assert np.bincount(clusters.assign(images, np.array([0.8, 0.2])).splits).tolist() == [2400, 600]


@pytest.mark.parametrize("seed", range(10))
def test_single_images_restore_each_class_exactly_and_few_move(seed):
    rng = np.random.default_rng(seed)
    count, linked = 3000, 300
    has_class = np.eye(12)[rng.integers(0, 12, count)]
    provisional = rng.choice(3, count, p=[0.8, 0.1, 0.1])
    copies = np.full(count, NONE)
    copies[:linked] = rng.integers(0, 100, linked)
    images = images_of(np.full(count, NONE), has_class, rng, splits=provisional, copies=copies)
    splits = clusters.assign(images, np.array([0.8, 0.1, 0.1]), provisional).splits

    assert len(set(zip(copies[:linked], splits, strict=False))) == len(set(copies[:linked]))
    wanted = counts_by_split(provisional, has_class, 3)
    assert (counts_by_split(splits, has_class, 3) == wanted).all()
    assert np.count_nonzero(splits != provisional) < linked / 2


def test_a_split_spreads_through_groups_and_copies_until_it_meets_another():
    # Each row is an image: its fixed split, its group, its copies, and the expected result.
    table = [
        (0, 1, 1, 0),
        (1, 2, 2, 1),
        (NONE, 3, 2, 1),  # A copy of the second image, in a new group.
        (NONE, 3, 3, 1),  # It follows that group.
        (NONE, 4, 3, 1),  # A copy of that one, in another new group.
        (NONE, 1, 2, "torn"),  # Its group is in one split, and its copy in the other.
        (0, NONE, 5, 0),
        (1, NONE, 5, 1),
        (NONE, NONE, 5, "torn"),  # Its copies are in both splits.
    ]
    rng = np.random.default_rng(0)
    for order in itertools.islice(iter(lambda: rng.permutation(len(table)).tolist(), None), 10):
        fixed, groups, copies, expected = zip(*(table[row] for row in order), strict=True)
        is_fixed = np.array(fixed) != NONE
        fields = {"splits": np.array(fixed), "copies": np.array(copies), "is_fixed": is_fixed}
        images = images_of(groups, np.ones((len(table), 1)), rng, is_optional=~is_fixed, **fields)
        result = clusters.assign(images, np.ones(2))
        pairs = zip(result.splits, result.is_torn, strict=True)
        assert tuple("torn" if is_torn else split for split, is_torn in pairs) == expected
