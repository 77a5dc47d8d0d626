"""Chooses the records of a view: those in some slices of the splits for which a condition holds."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute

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
        numbers = slice(start, start + count)
        if any(part.is_whole for part in parts):
            is_kept[numbers] = True
        elif parts and count:
            ranks = _ranks(stored, start, count)
            for part in parts:
                wanted = part.ranks(count)
                is_kept[numbers] |= (wanted.start <= ranks) & (ranks < wanted.stop)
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


def _ranks(stored: StoredSet, start: int, count: int) -> np.ndarray:
    """Returns the place of each of a split's records in the order through which slices count.

    The records of a group all get the place of its middle, so that no slice divides a group.
    """
    groups = pa.nulls(count, pa.string())
    if stored.stats.manifest:
        groups = stored.table(["group"])["group"].slice(start, count)
    # A split is stored in a shuffled order, unless images were appended to it.
    if groups.null_count == count and not stored.stats.is_appended:
        return np.arange(count)
    names = compute.coalesce(groups, stored.table(["id"])["id"].slice(start, count))
    seed = stored.stats.options.get("seed", 0)
    sort_keys = hashing.positions("order", seed, tables.as_bytes(names))
    _, codes, sizes = np.unique(sort_keys, return_inverse=True, return_counts=True)
    middles = np.cumsum(sizes) - sizes + sizes // 2
    return middles[codes]
