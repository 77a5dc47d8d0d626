"""Chooses the records of a view: those in some slices of the splits for which a condition holds."""

from collections.abc import Sequence

import numpy as np

from beam_pipeline.dataset.conditions import Condition
from beam_pipeline.dataset.slices import SplitSlice
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample import hashing, tables


def in_view(stored: StoredSet, slices: Sequence[SplitSlice], where: str | None) -> np.ndarray:
    """Returns whether each record of a data set is in the view.

    A slice does not depend on the condition, so two slices that are apart stay apart under any
    conditions.
    """
    is_kept = np.zeros(stored.count, bool)
    start = 0
    for split in stored.splits:
        count = stored.stats.splits[split].count
        parts = [part for part in slices if part.split == split]
        numbers = np.arange(start, start + count)
        # A split is stored in a shuffled order, unless images were appended to it.
        if stored.stats.is_appended and not any(part.is_whole for part in parts):
            numbers = _shuffled(numbers, stored)
        for part in parts:
            ranks = part.ranks(count)
            is_kept[numbers[ranks.start : ranks.stop]] = True
        start += count
    if where is not None:
        condition = Condition.of(where, stored.folder, stored.stats)
        rows = stored.table(condition.columns)
        if condition.attached_columns:
            # Only the images in the slices need to have values.
            is_kept[is_kept] = condition.mask(rows.filter(is_kept))
        else:
            is_kept &= condition.mask(rows)
    return is_kept


def _shuffled(numbers: np.ndarray, stored: StoredSet) -> np.ndarray:
    """Returns record numbers in the order into which a conversion would shuffle their images."""
    ids = tables.as_bytes(stored.table(["id"])["id"])[numbers]
    sort_keys = hashing.positions("order", stored.stats.options.get("seed", 0), ids)
    return numbers[np.argsort(sort_keys, kind="stable")]
