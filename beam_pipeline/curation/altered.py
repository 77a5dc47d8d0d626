"""Proposes the pairs of images that may be cropped, tilted or recoloured copies of each other.

No fixed cosine marks a copy, because blood cells are all closer to each other than a photo is to
its own crop. So a pair's distance is divided by the distance from its two images to their farthest
neighbours. That *relative distance* is near 1 for two look-alikes, and far below it for a copy.
"""

from typing import NamedTuple

import numpy as np

from beam_pipeline.curation import colour_grids
from beam_pipeline.curation.nearest import Neighbours
from beam_pipeline.sample import tables

# This is added to every distance, so that rounding errors among equal vectors do not count.
_NOISE = 1e-3
# How much a difference in framing weighs against the relative distance.
_FRAMING_WEIGHT = 2.5
# The framing is compared for this many of the closest pairs. If more than that are under the
# relative distance `_CLOSE`, it is compared for those, up to as many as there are images.
_MOST_PAIRS = 100_000
_CLOSE = 0.8
_PAIRS_AT_ONCE = 50_000


class Candidates(NamedTuple):
    """Pairs of rows that may be copies, with the likeliest first."""

    # The shape is (2, pairs).
    pairs: np.ndarray
    # The relative distance, plus more if the images are framed differently. For a copy it is
    # usually under 0.6, and for two look-alikes over 1.
    doubts: np.ndarray


def one_of_each(sets: np.ndarray, is_usable: np.ndarray, ids: tables.Column) -> np.ndarray:
    """Returns one usable row of each set of known copies, in the order of their ids.

    The other copies would only crowd out an image's true neighbours. The order makes the search
    independent of how the data set is shuffled.
    """
    by_id = np.argsort(tables.sorted_codes(ids), kind="stable")
    by_id = by_id[is_usable[by_id]]
    _, firsts = np.unique(sets[by_id], return_index=True)
    return by_id[np.sort(firsts)]


def find_candidates(neighbours: Neighbours, colours: np.ndarray, most_doubt: float) -> Candidates:
    """Returns the pairs with less than this doubt. `colours` has the colour grid of every row."""
    pairs, distances = _closest_pairs(neighbours, most_doubt)
    doubts = distances.copy()
    for start in range(0, len(doubts), _PAIRS_AT_ONCE):
        batch = slice(start, start + _PAIRS_AT_ONCE)
        agreement = colour_grids.agreement(*colours[pairs[:, batch]])
        doubts[batch] += _FRAMING_WEIGHT * (1 - agreement)
    order = np.argsort(doubts, kind="stable")
    order = order[doubts[order] < most_doubt]
    return Candidates(pairs[:, order], doubts[order])


def _closest_pairs(neighbours: Neighbours, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns pairs of rows, each once, and their relative distances, which are under `limit`."""
    row_count, neighbour_count = neighbours.indices.shape
    if not neighbour_count:
        return np.zeros((2, 0), np.int64), np.zeros(0, np.float32)
    farthest = np.min(neighbours.cosines, axis=1, where=neighbours.indices >= 0, initial=1)
    scales = np.sqrt(np.maximum(0, 1 - farthest) + _NOISE)
    keys = []
    distances = []
    for rank in range(neighbour_count):
        first = np.flatnonzero(neighbours.indices[:, rank] >= 0)
        second = neighbours.indices[first, rank]
        distance = np.maximum(0, 1 - neighbours.cosines[first, rank]) + _NOISE
        relative = distance / (scales[first] * scales[second])
        key = np.minimum(first, second) * row_count + np.maximum(first, second)
        keys.append(key[relative < limit])
        distances.append(relative[relative < limit])
    all_keys = np.concatenate(keys)
    all_distances = np.concatenate(distances)
    del keys, distances

    # A pair is found at most twice, once from each side.
    close_count = int(np.count_nonzero(all_distances < _CLOSE))
    most_pairs = max(_MOST_PAIRS, min(close_count, row_count))
    closest = np.argsort(all_distances, kind="stable")[: 2 * most_pairs]
    _, firsts = np.unique(all_keys[closest], return_index=True)
    closest = closest[np.sort(firsts)[:most_pairs]]
    indices = np.stack(np.divmod(all_keys[closest], row_count))
    return neighbours.rows[indices], all_distances[closest]
