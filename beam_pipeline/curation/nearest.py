"""Finds the nearest neighbours of each embedding, in bounded time and memory.

A small set is compared in full. A large one is first divided by k-means, and each vector is then
compared with those in the few nearest cells, much as in SemDeDup (Abbas et al., arXiv 2303.09540).
FAISS does that work one cell at a time, so that no second copy of the vectors is ever held.
"""

import math
from typing import NamedTuple

import numpy as np

from beam_pipeline.curation.embeddings import Embeddings
from beam_pipeline.imports import is_installed
from beam_pipeline.sample import tables

NEIGHBOURS = 16
INSTALL_INDEX = "pip install 'shardwright[search]'"
_MOST_WITHOUT_INDEX = 20_000
_SIMILARITIES_AT_ONCE = 4_000_000
_VECTORS_AT_ONCE = 8192
# How many of the nearest cells are searched for each vector.
_PROBES = 6
_TRAINING_VECTORS_PER_CELL = 32
_TRAINING_STEPS = 8
# K-means cannot divide a crowd of equal vectors. A cell of more than this is cut into pieces.
_LARGEST_CELL = 10_000


class Neighbours(NamedTuple):
    """The nearest neighbours of some rows, with the nearest first."""

    rows: np.ndarray
    # These two have a line for each of `rows`. Where neighbours are lacking, the index is -1.
    # The neighbours' indices in `rows`.
    indices: np.ndarray
    cosines: np.ndarray


def can_search(count: int) -> bool:
    """Returns whether `search` has what it needs for this many rows."""
    return count <= _MOST_WITHOUT_INDEX or is_installed("faiss")


def search(embeddings: Embeddings, rows: np.ndarray) -> Neighbours:
    """Finds the most similar embeddings for each of `rows`, among the others in `rows`.

    Each row gets up to `NEIGHBOURS` of them. The search of a large set is approximate.
    """
    if len(rows) <= _MOST_WITHOUT_INDEX:
        return search_in_full(embeddings, rows, np.arange(len(rows)))
    return _search_in_cells(embeddings, rows)


def search_in_full(embeddings: Embeddings, rows: np.ndarray, among: np.ndarray) -> Neighbours:
    """Compares each of `rows` with all those at the indices `among`, and returns the nearest."""
    count = max(0, min(NEIGHBOURS, len(among) - 1))
    indices = np.zeros((len(rows), count), np.int64)
    cosines = np.zeros((len(rows), count), np.float32)
    if not count:
        return Neighbours(rows, indices, cosines)
    others = embeddings.vectors(rows[among]).T
    step = max(1, _SIMILARITIES_AT_ONCE // len(among))
    for start in range(0, len(rows), step):
        batch = np.arange(start, min(len(rows), start + step))
        distances = -(embeddings.vectors(rows[batch]) @ others)
        distances[batch[:, None] == among] = np.inf
        nearest = np.argpartition(distances, count - 1)[:, :count]
        order = np.argsort(np.take_along_axis(distances, nearest, 1), kind="stable")
        nearest = np.take_along_axis(nearest, order, 1)
        indices[batch] = among[nearest]
        cosines[batch] = -np.take_along_axis(distances, nearest, 1)
    return Neighbours(rows, indices, cosines)


def _search_in_cells(embeddings: Embeddings, rows: np.ndarray) -> Neighbours:
    import faiss

    probes = _nearest_cells(embeddings, rows)
    members_by_cell = dict(tables.group_rows(probes[:, 0]))
    best = faiss.ResultHeap(len(rows), NEIGHBOURS, keep_max=True)
    for cell, entries in tables.group_rows(probes.ravel()):
        members = members_by_cell.get(cell, entries[:0])
        visitors = entries // _PROBES
        pieces = math.ceil(len(members) / _LARGEST_CELL)
        for piece in range(pieces):
            among = members[members % pieces == piece]
            queries = visitors[visitors % pieces == piece]
            if not len(among):
                continue
            others = embeddings.vectors(rows[among])
            count = min(len(among), NEIGHBOURS + 1)
            for start in range(0, len(queries), _VECTORS_AT_ONCE):
                batch = queries[start : start + _VECTORS_AT_ONCE]
                vectors = embeddings.vectors(rows[batch])
                cosines, found = faiss.knn(vectors, others, count, faiss.METRIC_INNER_PRODUCT)
                found = among[found]
                # A vector is not its own neighbour.
                cosines[found == batch[:, None]] = -np.inf
                best.add_result_subset(batch, cosines, found)
    best.finalize()
    return Neighbours(rows, best.I, best.D)


def _nearest_cells(embeddings: Embeddings, rows: np.ndarray) -> np.ndarray:
    """Divides the vectors into cells, and returns the `_PROBES` nearest cells of each."""
    import faiss

    # With this many cells, finding a vector's cells takes about as long as searching them.
    cell_count = max(_PROBES, round(2 * math.sqrt(len(rows))))
    sample = np.random.default_rng(0).permutation(rows)[: cell_count * _TRAINING_VECTORS_PER_CELL]
    k_means = faiss.Kmeans(
        embeddings.width,
        cell_count,
        niter=_TRAINING_STEPS,
        spherical=True,
        min_points_per_centroid=1,
    )
    k_means.train(embeddings.vectors(sample))
    probes = np.zeros((len(rows), _PROBES), np.int32)
    for start in range(0, len(rows), _VECTORS_AT_ONCE):
        batch = slice(start, start + _VECTORS_AT_ONCE)
        _, probes[batch] = k_means.index.search(embeddings.vectors(rows[batch]), _PROBES)
    return probes
