"""Joins linked images into connected components, with array operations only."""

import numpy as np


def join(roots: np.ndarray, pairs: np.ndarray) -> None:
    """Merges, in place, the components of the two images in each pair.

    `roots` holds for each image the lowest row index in its component. `pairs` holds row indices,
    and has the shape (2, number of pairs).
    """
    while True:
        pair_roots = roots[pairs]
        pair_roots = pair_roots[:, pair_roots[0] != pair_roots[1]]
        if not pair_roots.size:
            return
        # Point the higher root of each pair at the lower root.
        np.minimum.at(roots, pair_roots.max(axis=0), pair_roots.min(axis=0))
        # Follow the pointers until every image points straight at a root again.
        grandparents = roots[roots]
        while (grandparents != roots).any():
            roots[:] = grandparents
            grandparents = roots[roots]


def first_with_same(codes: np.ndarray) -> np.ndarray:
    """Returns for each row the lowest row index that has the same code.

    A negative code means none, so such a row gets its own index.
    """
    rows = np.arange(len(codes))
    coded = np.flatnonzero(codes >= 0)
    first_by_code = np.full(codes.max(initial=0) + 1, len(codes))
    np.minimum.at(first_by_code, codes[coded], coded)
    rows[coded] = first_by_code[codes[coded]]
    return rows


def connected(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns each row's root, where rows are linked if they share a code in either array."""
    roots = first_with_same(first)
    partners = first_with_same(second)
    linked = np.flatnonzero(partners != np.arange(len(partners)))
    join(roots, np.stack([linked, partners[linked]]))
    return roots


def sizes(roots: np.ndarray) -> np.ndarray:
    """Returns for each row how many rows its component has."""
    return np.bincount(roots, minlength=1)[roots]
