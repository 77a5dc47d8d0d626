"""Chooses the records of a view: those in some slices of the splits for which a condition holds."""

from collections.abc import Sequence

import numpy as np

from beam_pipeline.dataset import columns
from beam_pipeline.dataset.conditions import Condition
from beam_pipeline.dataset.slices import SplitSlice
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample import hashing, tables


def in_view(stored: StoredSet, slices: Sequence[SplitSlice], where: str | None) -> np.ndarray:
    """Returns whether each record of a data set is in the view.

    A slice does not depend on the condition, so two slices that are apart stay apart under any
    conditions.
    """
    condition = None if where is None else Condition(where, columns.schema_of(stored.stats))
    names = ["id"] if any(not part.is_whole for part in slices) else []
    if condition:
        names += [name for name in condition.columns if name not in names]
    rows = stored.table(names)
    is_kept = np.zeros(stored.count, bool)
    start = 0
    for split in stored.splits:
        count = stored.stats.splits[split].count
        parts = [part for part in slices if part.split == split]
        if any(part.is_whole for part in parts):
            is_kept[start : start + count] = True
        else:
            shuffled = start + _shuffled(rows["id"][start : start + count], stored)
            for part in parts:
                ranks = part.ranks(count)
                is_kept[shuffled[ranks.start : ranks.stop]] = True
        start += count
    if condition:
        is_kept &= condition.mask(rows)
    return is_kept


def _shuffled(ids: tables.Column, stored: StoredSet) -> np.ndarray:
    """Returns the indices of a split's records in the order into which a conversion shuffles them.

    That is mostly the stored order, so a slice is read in long ranges. It differs for the images
    that `update --append` put at the end, which must have their share of every slice.
    """
    seed = stored.stats.options.get("seed", 0)
    return np.argsort(hashing.positions("order", seed, tables.as_bytes(ids)), kind="stable")
