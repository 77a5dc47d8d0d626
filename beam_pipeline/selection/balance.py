"""Moves whole clusters of images between splits, until each split has its share of every class.

The search is local. From a given start, it makes the move that lowers a cost the most, and repeats
that until no move helps. The largest clusters may also trade places. The cost has three terms, and
each outweighs the next:

1. No split may be empty.
2. The size of each split must be within three quarters of an average cluster of its target.
3. The count of each class, and each size, should be close to its target. The measure is Pearson's
   chi-squared, with some more weight on the rare classes.

Because of the second term, a split ends within the largest cluster of its target, if it has or can
get a cluster that may move.
"""

from typing import NamedTuple

import numpy as np

# In a table of counts, this column has the number of images. Each other column is a class.
SIZE = 0

# The search looks at this many clusters at a time, so its time grows linearly with their number.
_WINDOW = 256
_MOST_SWEEPS = 12
# A search among few clusters often ends short of the best result, so it is tried from more starts.
_FEW_CLUSTERS = 100
_MORE_STARTS = 7
_TOLERANCE_IN_CLUSTERS = 0.75
_COST_OF_EMPTY_SPLIT = 1e15
_COST_PER_IMAGE_BEYOND_TOLERANCE = 1e5
# How much the sizes count, against all classes together. From 2 on, an error in one class could
# cost less than the first of the two moves that mend it.
_SIZE_WEIGHT = 1.5
# A target below this counts as this, so that a very rare class does not outweigh all others.
_SMALLEST_TARGET = 1.0
# Costs are rounded before they are compared, because their last bits depend on the processor.
_DECIMALS = 9


class ClusterCounts(NamedTuple):
    """A sparse table of counts, with a row for each cluster. The largest clusters come first."""

    # Each of these has one value for each count that is not 0, in the order of the clusters.
    clusters: np.ndarray
    columns: np.ndarray
    counts: np.ndarray


def balance(
    contents: ClusterCounts, start: np.ndarray, fixed: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Returns the index of a split for each cluster.

    Args:
        contents: What each cluster holds. Every cluster has at least one image.
        start: The split that each cluster starts in. A cluster leaves it only for a lower cost.
        fixed: The counts of the images that cannot move, with a row for each split.
        targets: The wanted counts, in the same shape.
    """
    if not len(start):
        return start
    search = _Search(contents, start, fixed, targets)
    # Single images go first, because they can restore the counts exactly and with the fewest moves.
    search.improve(first=int(np.count_nonzero(search.sizes > 1)))
    search.improve(first=0)
    if len(start) > _FEW_CLUSTERS or search.sizes.mean() < 2:
        return search.splits
    for shift in range(1, 1 + _MORE_STARTS):
        other = _Search(contents, np.roll(search.splits, shift), fixed, targets)
        other.improve(first=0)
        if other.cost() < search.cost():
            search = other
    return search.splits


class _Search:
    """The split of each cluster, and how far that leaves each split's counts from their targets."""

    def __init__(
        self, contents: ClusterCounts, start: np.ndarray, fixed: np.ndarray, targets: np.ndarray
    ) -> None:
        self._contents = contents
        self.splits = start.copy()
        self.sizes = contents.counts[contents.columns == SIZE].astype(float)
        self._target_sizes = targets[:, SIZE]
        self._tolerance = max(1.0, _TOLERANCE_IN_CLUSTERS * self.sizes.mean())

        # The counts of each split less its targets.
        self._excess = fixed - targets
        np.add.at(self._excess, (start[contents.clusters], contents.columns), contents.counts)

        self._weights = _weights(targets)

    def cost(self) -> float:
        """Returns the cost of the present splits."""
        beyond_tolerance, is_empty = self._size_faults(np.arange(len(self._excess)), 0.0)
        cost = _COST_OF_EMPTY_SPLIT * is_empty.sum()
        cost += _COST_PER_IMAGE_BEYOND_TOLERANCE * round(beyond_tolerance.sum(), 6)
        return cost + round((self._excess**2 * self._weights).sum(), _DECIMALS)

    def improve(self, first: int) -> None:
        """Moves the clusters from the index `first` on, until none of them can lower the cost."""
        for _ in range(_MOST_SWEEPS):
            has_moved = False
            for start in range(first, len(self.splits), _WINDOW):
                if not self._excess.any():
                    return
                has_moved |= self._improve_window(start, may_swap=start == 0)
            if not has_moved:
                return

    def _improve_window(self, start: int, may_swap: bool) -> bool:
        """Makes the best moves among the clusters of one window. Returns whether it made any."""
        splits = self.splits[start : start + _WINDOW]
        sizes = self.sizes[start : start + _WINDOW]
        columns, counts = self._dense_counts(start, len(splits))
        weights = self._weights[:, columns]
        squares = counts**2 @ weights.T
        rows = np.arange(len(splits))

        has_moved = False
        while True:
            # Adding n to an excess e changes its square by n * n + 2 * n * e.
            products = 2 * counts @ (self._excess[:, columns] * weights).T
            to_leave = squares[rows, splits] - products[rows, splits]
            move_costs = squares + products + to_leave[:, None]
            move_costs[rows, splits] = np.inf

            moves = self._best_move(move_costs, splits, sizes)
            if may_swap and not moves:
                moves = self._best_swap(move_costs, splits, sizes, counts, weights)
            if not moves:
                return has_moved
            for row, split in moves:
                self._excess[splits[row], columns] -= counts[row]
                self._excess[split, columns] += counts[row]
                splits[row] = split
            has_moved = True

    def _dense_counts(self, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the columns that these clusters use, and the clusters' counts in those."""
        contents = self._contents
        entries = slice(*np.searchsorted(contents.clusters, [start, start + length]))
        columns, positions = np.unique(contents.columns[entries], return_inverse=True)
        counts = np.zeros((length, len(columns)))
        counts[contents.clusters[entries] - start, positions] = contents.counts[entries]
        return columns, counts

    def _best_move(
        self, move_costs: np.ndarray, splits: np.ndarray, sizes: np.ndarray
    ) -> list[tuple[int, int]]:
        """Returns a list with the (row, split) that lowers the cost the most, or an empty list."""
        all_splits = np.arange(move_costs.shape[1])
        size_costs = self._size_cost(splits[:, None], all_splits[None, :], sizes[:, None])
        best = _lowest_below_zero(move_costs + size_costs)
        return [best] if best else []

    def _best_swap(
        self,
        move_costs: np.ndarray,
        splits: np.ndarray,
        sizes: np.ndarray,
        counts: np.ndarray,
        weights: np.ndarray,
    ) -> list[tuple[int, int]]:
        """Returns the two moves of the swap that lowers the cost the most, or an empty list."""
        # What two clusters have in common cancels out, though each move alone is charged for it.
        in_common = (counts * weights[splits]) @ counts.T
        one_way = move_costs[:, splits] - 2 * in_common
        size_costs = self._size_cost(splits[:, None], splits[None, :], sizes[:, None] - sizes)
        best = _lowest_below_zero(one_way + one_way.T + size_costs)
        if not best:
            return []
        first, second = best
        return [(first, splits[second]), (second, splits[first])]

    def _size_cost(self, source: np.ndarray, target: np.ndarray, images: np.ndarray) -> np.ndarray:
        """Returns how the first two terms of the cost change if images go from source to target."""
        beyond_tolerance: np.ndarray | float = 0.0
        emptied: np.ndarray | float = 0.0
        for splits, change in ((source, -images), (target, images)):
            beyond_before, was_empty = self._size_faults(splits, 0.0)
            beyond_after, is_empty = self._size_faults(splits, change)
            beyond_tolerance = beyond_tolerance + beyond_after - beyond_before
            emptied = emptied + is_empty - was_empty
        # Without rounding, the large factor would turn a rounding error into a gain.
        size_cost = _COST_PER_IMAGE_BEYOND_TOLERANCE * np.round(beyond_tolerance, 6)
        return size_cost + _COST_OF_EMPTY_SPLIT * emptied

    def _size_faults(
        self, splits: np.ndarray, change: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns how far beyond the tolerance a change puts splits, and which it leaves empty."""
        excess = self._excess[splits, SIZE] + change
        beyond_tolerance = np.maximum(0, np.abs(excess) - self._tolerance)
        return beyond_tolerance, excess + self._target_sizes[splits] < 0.5


def _weights(targets: np.ndarray) -> np.ndarray:
    """Returns what the square of each count's excess costs."""
    totals = targets.sum(axis=0)
    class_totals = np.delete(totals, SIZE)
    class_totals = class_totals[class_totals > 0]
    if not len(class_totals):
        return np.ones(targets.shape)
    factors = np.sqrt(class_totals.mean() / np.maximum(totals, 1))
    factors[SIZE] = _SIZE_WEIGHT * class_totals.sum() / totals[SIZE]
    return factors / np.maximum(targets, _SMALLEST_TARGET)


def _lowest_below_zero(costs: np.ndarray) -> tuple[int, int] | None:
    """Returns the row and the column of the lowest cost, or None if no cost is negative."""
    row, column = divmod(int(np.round(costs, _DECIMALS).argmin()), costs.shape[1])
    if costs[row, column] < -(10**-_DECIMALS):
        return row, column
    return None
