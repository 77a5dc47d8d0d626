"""Predicts for `plan` what a run would write, from the selected rows and without reading images.

The counts are exact unless reading the images holds a surprise, such as a damaged file.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import changes, manifest
from beam_pipeline.dataset.manifest import MISSING, OLD, STORED, WRITTEN
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.sample import tables
from beam_pipeline.selection.lineage import is_from_data_set

# For each annotation count of `WriteStats`, the column whose sum it holds.
_ANNOTATION_COLUMNS = {
    "held/masks": "masks",
    "held/class_masks": "has_class_mask",
    "held/captions": "captions",
}


@dataclass
class Forecast:
    """The predicted totals of a run, which can be merged in any order."""

    # The images, the classes and the annotations of each split.
    totals: WriteStats = field(default_factory=WriteStats)
    # In an update: the number of images with each change, and under `WRITTEN` the number in all.
    changes: Counter[str] = field(default_factory=Counter)

    def add(self, rows: pa.Table) -> None:
        """Counts the pending rows that have no known problem."""
        rows = tables.with_columns(rows, {"split": manifest.splits_of(rows)})
        rows = rows.filter(manifest.is_pending(rows) & ~tables.is_known(rows["reason"]))
        codes, splits = tables.codes(rows["split"])
        for code, split_rows in tables.partition(rows, codes):
            split = splits[code]
            self.totals.count_images(split, split_rows)
            object_labels = compute.list_flatten(split_rows["object_labels"])
            for label, count in tables.counts(object_labels).items():
                self.totals.counts[split, f"object/{label}"] += count
            for key, column in _ANNOTATION_COLUMNS.items():
                self.totals.counts[split, key] += compute.sum(split_rows[column]).as_py() or 0
        if f"{OLD}id" in rows.column_names:
            self.changes.update(_count_changes(rows))

    def merge(self, other: Self) -> None:
        """Adds the forecast for other rows."""
        self.totals.merge(other.totals)
        self.changes.update(other.changes)


def _count_changes(rows: pa.Table) -> dict[str, int]:
    """Returns the number of images with each change from the base, and the number `WRITTEN`.

    It first fills in the rows as encoding probably would.
    """
    old = tables.select_prefixed(rows, OLD)
    # A file that the base left out after reading it would be left out again.
    was_left_out = manifest.was_selected(old) & ~manifest.is_written(old)
    was_missing = tables.is_in(old["reason"], [MISSING])
    stays_out = changes.is_same_file(old, rows) & was_left_out & ~was_missing
    is_written = ~stays_out

    # Where the old row has no digest to compare, annotations that are still there count as kept.
    new_digests = rows["annotations_digest"]
    old_digests = old["annotations_digest"]
    may_be_same = tables.are_equal(new_digests, old_digests) | ~tables.is_known(old_digests)
    keeps_annotations = tables.is_known(new_digests) & may_be_same
    kept_digests = compute.coalesce(old["stored_annotations_digest"], new_digests)
    stored_digests = compute.if_else(keeps_annotations, kept_digests, new_digests)

    predicted = tables.set_where(
        rows, is_written, status=WRITTEN, stored_annotations_digest=stored_digests
    )
    checksums = manifest.joined_rows(rows, STORED)["picture_checksums"]
    predicted = tables.set_where(predicted, is_from_data_set(rows), picture_checksums=checksums)
    counts = changes.count(changes.between(old, predicted).filter(is_written))
    return counts | {WRITTEN: int(np.sum(is_written))}
